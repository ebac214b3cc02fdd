"""A plan's tables: the choice and its rivals, the choice in each phase, the targets and the bills."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rackfabric.cost.growth import Growth
from rackfabric.cost.materials import Bill
from rackfabric.cost.tables import bill_table
from rackfabric.studies.planning.decision import ENDS, LEAST_CHANGE_SHOWN, Decision
from rackfabric.studies.planning.designs import DesignAt, JudgedDesign, cables_moved, counts_in_words
from rackfabric.studies.planning.sensitivity import DRAWS, Effect
from rackfabric.studies.planning.space import DesignSpace
from rackfabric.studies.planning.targets import DEFAULT_WITHIN, Targets
from rackfabric.studies.rows import (
    TableColumn,
    axis_columns,
    figure_formats,
    point_in_words,
    table_of,
    value_in_words,
    yes_or_no,
)
from rackfabric.view.table import Table

_MOST_MISSES_SHOWN = 5
_MOST_JOBS_SHOWN, _MOST_JOBS_SHOWN_AT_EACH = 4, 3
_LEAST_WINS_SHOWN = 0.005
_STOPPED_BY: TableColumn[Any] = TableColumn("stopped by", lambda judged: judged.stopped_by)


def plan_tables(decision: Decision) -> list[Table]:
    space = decision.space
    choices, figures = axis_columns(space.choices), _design_figures(decision)
    best = [decision.subject, *decision.runners_up] if decision.chosen else []
    meets: TableColumn[JudgedDesign] = TableColumn("meets", lambda design: design.meets, yes_or_no)
    # Ranking by a model's figure already weighs cost against speed.
    pareto_front = [] if space.table.ranks_by_tokens else decision.pareto_front
    tables = [
        table_of(
            "The choice, then the runners-up" if len(best) > 1 else "The choice", choices + figures, best
        ),
        *_tables_at_each(decision),
        _near_misses_table(decision, [*choices, figures[0], _STOPPED_BY]),
        table_of("Pareto front: nothing as cheap is faster", [*choices, *figures, meets], pareto_front),
        _targets_table(space),
        _wins_table(decision),
        _sensitivity_table(decision),
        *_bill_tables(decision),
    ]
    return [table for table in tables if table.rows]


def _speed_keys(judged: Sequence[JudgedDesign | DesignAt]) -> dict[str, str]:
    """Return the figure that tells each workload's speed, by its name. It is empty with only one workload."""
    keys: dict[str, str] = {}
    for name, figures in (pair for own in judged for pair in own.worst.by_workload.items()):
        keys[name] = "tokens_per_s" if "tokens_per_s" in figures else keys.get(name, "time_s")
    return keys


def _design_figures(decision: Decision) -> list[TableColumn[JudgedDesign]]:
    """Return the columns by which to compare designs, with the figure that ranks them first."""
    space, table = decision.space, decision.space.table
    formats = figure_formats(space.study.prices)
    totals = [formats[key].column() for key in ("total_cost", "cost", "total_power_w")]
    is_discounted = table.grows and not table.ranks_by_tokens
    if table.ranked_by != "total_cost" or is_discounted:
        score = formats[table.ranked_by]
        heading = f"{score.heading}, discounted" if is_discounted else score.heading
        return [TableColumn(heading, lambda design: design.score, score.written), *totals]

    money = (
        totals if decision.cost_key == "total_cost" else [formats[k].column() for k in ("cost", "power_w")]
    )
    prefix, jobs = "worst" if len(space.conditions) > 1 else "", _speed_keys(decision.designs)
    if 0 < len(jobs) <= _MOST_JOBS_SHOWN:
        speeds = [formats[key].column(job, prefix) for job, key in jobs.items()]
    else:
        speeds = [
            formats[key].column(None, prefix) for key in ("time_s", "busbw_bytes_per_s", "tokens_per_s")
        ]
    return [*money, *speeds, TableColumn("of time allowed", lambda design: design.of_target, "{:.1%}".format)]


def _near_misses_table(decision: Decision, columns: Sequence[TableColumn[JudgedDesign]]) -> Table:
    ranking = decision.ranking
    if decision.chosen is None:
        title, missed = "The nearest designs", ranking.order
    else:
        missed = ranking.order[: ranking.order.index(decision.chosen.number)]
        title = "Cheaper designs that come nearest"
        if decision.space.table.ranks_by_tokens:
            title = "Better designs that miss a target"
    nearest = sorted(missed, key=lambda number: ranking.verdicts[number].excess)[:_MOST_MISSES_SHOWN]
    return table_of(title, columns, [decision.designs[number] for number in nearest])


def _tables_at_each(decision: Decision) -> Iterator[Table]:
    """Yield the subject's figures at each value of `across` and, if it grows, what each phase takes."""
    space, at_each = decision.space, decision.subject.at_each
    formats, money = figure_formats(space.study.prices), space.study.prices.money
    across = axis_columns(space.across[0])
    if not across and not at_each[0].layouts:
        return
    jobs: dict[str | None, str] = dict(list(_speed_keys(at_each).items())[:_MOST_JOBS_SHOWN_AT_EACH])
    if not jobs:
        jobs[None] = "tokens_per_s" if any(at.figure("tokens_per_s") for at in at_each) else "time_s"
    speeds = []
    for job, key in jobs.items():
        speeds.append(formats[key].column(job))
        if key == "tokens_per_s":
            speeds.append(formats["training_days"].column(job))
    totals = [formats[key].column() for key in ("total_cost", "total_power_w")]
    layouts: TableColumn[DesignAt] = TableColumn("layout", lambda at: at.layouts)
    title = f"At each size and load: {point_in_words(decision.subject.point)}"
    yield table_of(title, [*across, *totals, *speeds, layouts, _STOPPED_BY], at_each)
    if not space.table.grows:
        return

    def of_phase(
        heading: str, value: Callable[[Growth], Any], written: Callable[[Any], str] = str
    ) -> TableColumn[DesignAt]:
        return TableColumn(heading, lambda at: value(at.growth) if at.growth else None, written)

    ways: list[TableColumn[DesignAt]] = [
        *axis_columns([decision.growth_axis]),
        *across,
        of_phase("spent now", lambda phase: phase.spend, money),
        TableColumn("network so far", lambda at: at.size.cost, money),
        of_phase("cables moved", cables_moved, "{:,}".format),
        of_phase("stranded", lambda phase: phase.stranded_cost, money),
        speeds[0],
    ]
    yield table_of("The ways to grow", ways, [at for way in decision.ways_to_grow() for at in way])
    changes = [
        of_phase("bought", lambda phase: counts_in_words(phase.bought)),
        of_phase("moved", lambda phase: counts_in_words(phase.moved)),
        of_phase("stranded", lambda phase: counts_in_words(phase.stranded)),
    ]
    yield table_of("What each phase buys, moves and strands", [*across, *changes], at_each)


def _targets_table(space: DesignSpace) -> Table:
    table, formats = space.table, figure_formats(space.study.prices)

    def asked(targets: Targets, within: float | None) -> Iterator[str]:
        for key, value in targets.speeds().items():
            bound = "at most" if key == "time_s" else "at least"
            yield f"{formats[key].heading} {bound} {formats[key].written(value)}"
        if within is not None:
            fastest = "the fastest design within the limits" if table.caps() else "the fastest design"
            yield f"at most {100 * within:.4g}% slower than on {fastest}"

    each = "each workload, alone" if table.alone else "each workload"
    rows = [
        [each, line] for line in asked(table, DEFAULT_WITHIN if table.has_default_target else table.within)
    ]
    rows += [[name, line] for name, own in table.job.items() for line in asked(own, own.within)]
    rows += [[formats[k].heading, f"at most {formats[k].written(cap)}"] for k, cap in table.caps().items()]
    rows += [["still met after losing", " and ".join(failure)] for failure in table.survive]
    rows += [
        [f"met for every {axis.name}", ", ".join(value_in_words(choice.shown) for choice in axis.choices)]
        for axis in space.across[0]
    ]
    return Table("Targets", ["for", "target"], rows)


def _wins_table(decision: Decision) -> Table:
    rows = [
        [decision.name_of(number), f"{share:.0%}"]
        for number, share in decision.wins.items()
        if share >= _LEAST_WINS_SHOWN
    ]
    title = f"Who wins when all the uncertain figures are drawn together, {DRAWS} times"
    return Table(title, ["design", "wins"], rows)


def _sensitivity_table(decision: Decision) -> Table:
    def row(effect: Effect) -> list[str]:
        flips = (
            f"at {ENDS[end]}: {decision.name_of(winner)} (from about {value_in_words(effect.flips[end])})"
            for end, winner in decision.new_winners(effect).items()
        )
        return [
            decision.input_name(effect),
            " to ".join(map(value_in_words, effect.input.ends)),
            effect.input.affects,
            *("cannot run" if change is None else f"{change:+.1%}" for change in effect.changes),
            "; ".join(flips) or "same",
            effect.input.figure if effect.input.affects == "time" else "",
        ]

    rows = [row(effect) for effect in decision.effects if decision.matters(effect)]
    title = "Each uncertain figure over its range"
    if rest := len(decision.effects) - len(rows):
        title += f" ({rest} more change under {LEAST_CHANGE_SHOWN:.2%})"
    return Table(title, ["figure", "range", "changes", "at low", "at high", "choice", "setting"], rows)


def distinct_bills(design: JudgedDesign) -> dict[int, Bill]:
    """Return a design's different bills, each by the first value of `across` at which it has that bill."""
    bills: dict[int, Bill] = {}
    for across, at in enumerate(design.at_each):
        if at.bill and at.bill not in bills.values():
            bills[across] = at.bill
    return bills


def _bill_tables(decision: Decision) -> Iterator[Table]:
    bills = distinct_bills(decision.subject)
    for across, bill in bills.items():
        title = f"Bill of materials: {point_in_words(decision.subject.point)}"
        if len(bills) > 1:
            title += f", {point_in_words(decision.space.across[across])}"
        yield bill_table(bill, title)
