"""`plan`: the best design that meets a study's targets, as flat rows and as an answer."""

from dataclasses import asdict, dataclass, replace
from typing import Unpack

from rackfabric.base.approximations import in_order
from rackfabric.base.files.write import csv_text
from rackfabric.base.options import PricedStudyOptions, takes_options
from rackfabric.base.units import format_power
from rackfabric.cost.materials import Bill
from rackfabric.cost.prices import Prices
from rackfabric.cost.tables import cable_files
from rackfabric.questions.scenario.source import ScenarioSource
from rackfabric.studies.answers import (
    StudyRun,
    as_authored,
    cluster_summaries,
    figure_text,
    gain_notes,
    heading_of,
    idle_notes,
    point_in_words,
    value_in_words,
    with_inputs,
    with_same_columns,
)
from rackfabric.studies.failures.resilience import resilience_at
from rackfabric.studies.planning.charts import plan_charts
from rackfabric.studies.planning.decision import ENDS, LEAST_CHANGE_SHOWN, Decision, JudgedDesign, decide
from rackfabric.studies.planning.ranking import costliest
from rackfabric.studies.planning.rivals import widest_speed_gap
from rackfabric.studies.planning.sensitivity import Effect
from rackfabric.studies.planning.tables import lead_in_words, plan_tables
from rackfabric.studies.planning.targets import DEFAULT_WITHIN, RANKINGS
from rackfabric.studies.queues import plan_queues
from rackfabric.studies.runner import Runner
from rackfabric.studies.study import Study, open_study
from rackfabric.view.answer import Answer, Columns, KeyFigure
from rackfabric.view.detail import Detail
from rackfabric.view.result import Result, with_answer
from rackfabric.view.table import Row
from rackfabric.view.words import counted

_MOST_FLIPS_NAMED = 2
_SCORE_PHRASES = {
    "total_cost": "{} in all",
    "ownership_cost": "{} to own",
    "cost_per_million_tokens": "{} for a million tokens",
    "training_cost": "{} for the training run",
    "training_days": "{} days for the training run",
    "tokens_per_joule": "{} tokens a joule",
    "tokens_per_s": "{} tokens a second",
}


@dataclass(frozen=True)
class PlanResult(Result):
    """Designs are flat rows: their `number`, the choices, cost, power and their worst figures.

    `chosen` is the cheapest, or the best by `rank_by`, that `meets` every target. If none does it is None,
    and `nearest` says what it is `stopped_by`. `sensitivity` has a row for each uncertain figure and kind of
    price, the largest effect first; `survives` tells whether `chosen` wins at both ends of them all. `wins`
    says how often each design wins when all are drawn together. `at_each` has a row for each design at each
    value of `across`, and phase. `tuned` has the `number` and `score` of the design that would win with tuned
    software, and its `saving`; it is None unless the plan is for today's software.
    """

    chosen: Row | None
    nearest: Row | None
    runners_up: list[Row]
    pareto: list[Row]
    designs: list[Row]
    sensitivity: list[Row]
    survives: bool | None
    warnings: list[str]
    wins: list[Row]
    at_each: list[Row]
    tuned: Row | None

    @property
    def rows(self) -> list[Row]:
        return self.designs


@takes_options
def plan(study: ScenarioSource, **options: Unpack[PricedStudyOptions]) -> PlanResult:
    """Return the cheapest of the designs in a study's `[vary]` that meets its `[plan]`.

    Parameters
    ----------
    study
        A shipped study's name, a TOML file, or the same tables as a dict.
    **options
        `cluster`, `workers`, `scheduler`, `checkpoint` and `prices`.

    Examples
    --------
    >>> job = {"ranks": "0,72", "steps": [{"collective": "send-recv", "size": "1 GB"}]}
    >>> study = {"job": [job], "vary": {"scale_out.nics_per_gpu": [1, 2, 3]}, "plan": {"time": "5 ms"}}
    >>> plan(study, cluster={"racks": 2, "ideal": True}).chosen["scale_out.nics_per_gpu"]
    2
    """
    with open_study(study, "plan", options) as (opened, runner):
        return run_plan(opened, runner, Detail()).result


def run_plan(study: Study, runner: Runner, detail: Detail) -> StudyRun[PlanResult]:
    if study.has_queue:
        found, answer, why_not = plan_queues(study, runner, detail)
        untested: Row = {"pareto": [], "sensitivity": [], "survives": None, "wins": [], "tuned": None}
        return StudyRun(with_answer(PlanResult(**found, **untested, warnings=[]), answer), why_not)
    decision = decide(study, runner)
    result = _plan_result(decision)
    answer = _answer(decision, result, detail)
    if decision.chosen is None:
        why_no_answer = f"no design meets the targets. {_nearest_in_words(decision)}"
        return StudyRun(with_answer(result, answer), why_no_answer)
    if study.tries_failures_on_choice:
        answer = _with_failures(answer, decision, runner, detail)
    # A plan leads with its choice, so the author's finding only explains it.
    answer = replace(answer, reasons=[study.heading.finding] if study.heading.finding else [])
    return StudyRun(with_answer(result, as_authored(answer, study, finding="")), None)


def _with_failures(answer: Answer, decision: Decision, runner: Runner, detail: Detail) -> Answer:
    """Try failures on the chosen design. Of a cluster that grows, only the last phase is tried."""
    space = decision.space
    last_phase = max(len(space.table.phases) - 1, 0)
    at_each = decision.at_each[decision.subject.number]
    points = [at.point for across, at in enumerate(at_each) if space.phase_of(across) == last_phase]
    failures = resilience_at(space.study, points, runner, detail).answer
    opening = "With random failures in the last phase:" if space.table.grows else "With random failures:"
    return replace(
        answer,
        finding=[*answer.finding, f"{opening} {failures.finding[0]}", *failures.finding[1:]],
        data={**answer.data, "resilience": failures.data},
        tables=[*answer.tables, *failures.tables],
        charts={**answer.charts, **failures.charts},
        files={**answer.files, **failures.files},
        warnings=[*answer.warnings, *failures.warnings],
    )


def _plan_result(decision: Decision) -> PlanResult:
    rows = with_same_columns([design.row() for design in decision.designs])
    subject = rows[decision.subject.number]
    at_each = [
        at.row(layout=decision.layouts(at.number, across))
        for of_design in decision.at_each
        for across, at in enumerate(of_design)
    ]
    return PlanResult(
        chosen=subject if decision.chosen else None,
        nearest=None if decision.chosen else subject,
        runners_up=[rows[design.number] for design in decision.runners_up],
        pareto=[rows[design.number] for design in decision.pareto_front],
        designs=rows,
        sensitivity=list(map(_effect_row, decision.effects)),
        survives=decision.survives,
        warnings=list(decision.warnings),
        wins=[{"number": number, "share": share} for number, share in decision.wins.items()],
        at_each=with_same_columns(at_each),
        tuned=decision.tuned and {**decision.tuned._asdict(), "saving": _tuned_saving(decision)},
    )


def _tuned_saving(decision: Decision) -> float | None:
    """Return by how much the best score would be better with tuned software."""
    if not (decision.chosen and decision.tuned) or None in (
        decision.chosen.figure("score"),
        decision.tuned.score,
    ):
        return None
    sign = RANKINGS[decision.study.plan.ranked_by]
    return max(0.0, float(sign * (decision.chosen.figure("score") - decision.tuned.score)))


def _effect_row(effect: Effect) -> Row:
    uncertain = effect.input
    row: Row = {"figure": uncertain.figure, "system": uncertain.system, "affects": uncertain.affects}
    row |= zip(ENDS, uncertain.ends, strict=True)
    for name, pair in (("change", effect.changes), ("choice", effect.winners), ("flips", effect.flips)):
        row |= {f"{name}_at_{end}": value for end, value in zip(ENDS, pair, strict=True)}
    return row


def _answer(decision: Decision, result: PlanResult, detail: Detail) -> Answer:
    """`result` has the flat rows for the JSON and the CSV files. All else is made from the `decision`."""
    study, table, ranking, subject = decision.study, decision.study.plan, decision.ranking, decision.subject
    best = "cheapest" if table.ranked_by == "total_cost" else "best"
    default_title = f"{study.scenario.name}: the {best} of {counted(len(decision.designs), 'design')}"
    title = study.heading.title or default_title

    bills = ranking.bills[subject.number]
    bill = costliest(bills)
    designs = (subject.number, *ranking.order)
    built = (at for design in designs for at in decision.at_each[design] if at.figure("cost") is not None)
    clusters = cluster_summaries(study, (at.point for at in built), detail)
    key_figures = _key_figures(decision, bill) if decision.chosen and bill else []
    doubts = []
    if any(figure.band for figure in key_figures):
        doubts.append(
            "Targets are held against the predicted times. A real cluster may lie anywhere in the likely "
            "range, so leave a margin in a target that you must meet."
        )
    if {cluster.software for cluster in clusters} == {"tuned"}:
        doubts.append("Today's software may lead to another choice. To see it, add `--software today`.")
    runs = [measured for by_condition in ranking.measurements.values() for measured in by_condition.values()]
    most_idle = max(decision.at_each[subject.number], key=lambda at: at.figure("cluster_idle_cost") or 0)
    idle = idle_notes(most_idle, point_in_words(most_idle.point), study.prices)
    gains = gain_notes(
        (decision.space.point(design, condition.across), measured)
        for design in designs
        for condition, measured in ranking.measurements[design].items()
    )
    files: dict[str, str | Columns] = {}
    if detail.files:
        if len(bills) > 1:
            files["at-each.csv"] = csv_text(result.at_each)
        files |= _cable_lists(decision)
    answer = Answer(
        title=title,
        finding=_finding(decision),
        key_figures=key_figures,
        data={
            **{key: value for key, value in vars(result).items() if key != "warnings"},
            "ranked_by": table.ranked_by,
            "materials": bill and asdict(bill),
            "materials_at_each": [each and asdict(each) for each in bills],
            "approximations": in_order(name for measured in runs for name in measured.approximations),
        },
        rows=result.designs,
        tables=plan_tables(decision),
        charts=plan_charts(decision, title),
        files=files,
        clusters=clusters,
        warnings=[*decision.warnings, *idle, *gains, *_notes_on_defaults(decision)],
        doubts=doubts,
    )
    return with_inputs(answer, study, detail, billed=runs)


def _cable_lists(decision: Decision) -> dict[str, Columns]:
    """Return the subject's cable list for each of its different bills."""
    study, different = decision.study, decision.distinct_bills()
    files: dict[str, Columns] = {}
    for across in different:
        cluster = study.at(decision.space.point(decision.subject.number, across)).build_cluster()
        stem = f"cables-{cluster.racks}-racks" if len(different) > 1 else "cables"
        if f"{stem}.csv" in files:
            stem += f"-{across}"
        files |= cable_files(f"{stem}.csv", cluster, study.prices)
    return files


def _nearest_in_words(decision: Decision) -> str:
    return f"The nearest is {point_in_words(decision.subject.point)}: {decision.subject.stopped_by}."


def _finding(decision: Decision) -> list[str]:
    flips = _flips_in_words(decision)
    if (chosen := decision.chosen) is None:
        sentences = ["No design meets the targets.", _nearest_in_words(decision)]
        return [*sentences, *([f"One would with {flips}."] if flips else []), *_tuned_in_words(decision)]

    prices, ranked_by = decision.study.prices, decision.study.plan.ranked_by

    def described(design: JudgedDesign) -> str:
        figures = f"{prices.money(design.figure('total_cost'))} in all"
        if ranked_by != "total_cost" and (score := figure_text(ranked_by, design.figure("score"), prices)):
            figures = f"{_SCORE_PHRASES[ranked_by].format(score)} and {figures}"
        return f"{point_in_words(design.point)}, at {figures}"

    best = "The cheapest design that meets the targets" if ranked_by == "total_cost" else "The best design"
    sentences = [f"{best} is {described(chosen)}."]
    if decision.runners_up:
        second = decision.runners_up[0]
        sentences.append(f"The runner-up is {described(second)}{_gap_in_words(decision, second)}.")
    if decision.survives:
        sentences.append(
            f"The choice survives each of {len(decision.effects)} uncertain figures over its range."
        )
    elif decision.effects:
        sentences.append(f"The choice would change with {flips}.")
    sentences += _tuned_in_words(decision)
    cost, power = prices.money(chosen.figure("cost")), format_power(chosen.figure("power_w"))
    sentences.append(f"The chosen network costs {cost} and draws {power}.")
    meeting = sum(design.meets for design in decision.designs)
    sentences.append(f"Of {counted(len(decision.designs), 'design')}, {meeting:,} would meet the targets.")
    if decision.effects:
        sentences.append(
            "When all the uncertain figures are drawn at random, the choice wins "
            f"{decision.wins.get(chosen.number, 0):.0%} of the time."
        )
    return sentences


def _gap_in_words(decision: Decision, rival: JudgedDesign) -> str:
    """Say how far a rival is behind the choice and, if only cost ranks them, how its speed compares."""
    lead = lead_in_words(decision, rival.number).removesuffix(" in all")
    gap = widest_speed_gap(decision.ranking, rival.number, decision.subject.number)
    if decision.study.plan.ranks_by_tokens or gap is None:
        return f": {lead}"
    name, condition, speed = gap
    if speed.is_too_close:
        return f": {lead}; in speed it is too close to call"
    where = f"for {name}" if rival.workloads else "", decision.space.described(condition)
    return " ".join(filter(None, [f": {lead}, and {speed.speed_in_words()}", *where]))


def _tuned_in_words(decision: Decision) -> list[str]:
    if (tuned := decision.tuned) is None:
        return []
    table, prices, saving = decision.study.plan, decision.study.prices, _tuned_saving(decision)
    if tuned.number is None:
        return [] if table.ranks_by_tokens else ["None would with tuned software either."]
    score = _SCORE_PHRASES[table.ranked_by].format(figure_text(table.ranked_by, tuned.score, prices))
    is_same = tuned.number == decision.ranking.winner
    name = "the choice" if is_same else decision.name_of(tuned.number)
    if saving is None:
        return [f"With tuned software, {name} would meet them, at {score}."]
    share = saving / (decision.subject.figure("score") or 1)
    if is_same and share <= LEAST_CHANGE_SHOWN:
        return ["Tuned software would save nothing here."]
    if not table.ranks_by_tokens:
        return [f"Tuned software would save {prices.money(saving)}: {name} would then do, at {score}."]
    verb = "save" if RANKINGS[table.ranked_by] > 0 else "gain"
    return [f"Tuned software would {verb} {share:.1%}: {name} would then come to {score}."]


def _flips_in_words(decision: Decision) -> str:
    """List the first few values of uncertain inputs at which the choice changes."""

    def flip(effect: Effect, end: int, winner: int | None) -> str:
        name = decision.input_name(effect)
        if effect.input.is_quantity:
            text = f"{name} {('below', 'above')[end]} about {value_in_words(effect.flips[end])}"
        else:
            text = f"{ENDS[end]} {name}"
        return f"{text} (no design would then do)" if winner is None else text

    flips = [
        flip(effect, end, winner)
        for effect in decision.effects
        for end, winner in decision.new_winners(effect).items()
    ]
    listed = ", or with ".join(flips[:_MOST_FLIPS_NAMED])
    if len(flips) > _MOST_FLIPS_NAMED:
        listed += f", or in {counted(len(flips) - _MOST_FLIPS_NAMED, 'other case')}"
    return listed


def _key_figures(decision: Decision, bill: Bill) -> list[KeyFigure]:
    chosen, table, prices = decision.subject, decision.study.plan, decision.study.prices
    values = {key: chosen.figure(key) for key in ("total_cost", "cost", "total_power_w")}
    if table.ranked_by != "total_cost":
        values = {table.ranked_by: chosen.figure("score"), **values}
    figures = [
        KeyFigure(heading_of(key), text, _cost_range(key, bill, prices))
        for key, value in values.items()
        if (text := figure_text(key, value, prices))
    ]
    if chosen.figure("time_high_s") and not table.ranks_by_tokens:
        times_s = (chosen.figure(key) for key in ("time_s", "time_low_s", "time_high_s"))
        figures.append(KeyFigure.of_time("time of the longest job", *times_s))
    if decision.wins:
        share = decision.wins.get(chosen.number, 0)
        figures.append(KeyFigure("wins when the uncertain figures are drawn", f"{share:.0%}"))
    return figures


def _cost_range(key: str, bill: Bill, prices: Prices) -> str:
    """Return a cost with all prices at the low end of their ranges and at the high end, if those differ."""
    if key not in ("cost", "total_cost"):
        return ""
    items = [item for item in bill.items if key == "total_cost" or item.kind != "gpu"]
    low, high = (
        getattr(bill, key)
        + sum(item.count * item.price_range[end] - item.cost for item in items if item.price_range)
        for end in (0, 1)
    )
    return f"{prices.money(low)} to {prices.money(high)} over the prices' ranges" if high > low else ""


def _notes_on_defaults(decision: Decision) -> list[str]:
    table, notes = decision.study.plan, []
    if table.has_default_target:
        notes.append(
            f"No speed target is given, so it is to be within {DEFAULT_WITHIN:.0%} of the fastest design. "
            "Give `time`, `busbw`, `tokens_per_s` or `within` in [plan]."
        )
    racks = decision.study.scenario.cluster.settings.get("racks")
    if racks and (table.racks or (table.phases and racks not in table.phases)):
        notes.append(f"The plan sets the racks itself, so the cluster's {racks} are not used.")
    if table.grows and not table.ranks_by_tokens and "discount" not in table.model_fields_set:
        notes.append(
            f"Money spent a phase later is assumed to be worth {table.discount:.0%} less. "
            "Set `discount` in [plan]."
        )
    if len(decision.designs) == 1:
        notes.append("There is one design to choose from. List the choices in [vary].")
    return notes
