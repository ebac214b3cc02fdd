"""A plan's tables: the choice and its rivals, the choice in each phase, the targets and the bills."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from math import isclose

from rackfabric.cost.tables import bill_table
from rackfabric.studies.answers import (
    Cells,
    cell,
    figure_text,
    heading_of,
    point_in_words,
    table_of,
    value_in_words,
)
from rackfabric.studies.planning.decision import ENDS, LEAST_CHANGE_SHOWN, Decision, JudgedDesign
from rackfabric.studies.planning.sensitivity import DRAWS, Effect
from rackfabric.studies.planning.space import DesignSpace
from rackfabric.studies.planning.targets import DEFAULT_WITHIN, RANKINGS, Targets
from rackfabric.view.table import Table

_MOST_MISSES_SHOWN = 5
_MOST_JOBS_SHOWN, _MOST_JOBS_SHOWN_AT_EACH = 4, 3
_LEAST_WINS_SHOWN = 0.005


def plan_tables(decision: Decision) -> list[Table]:
    tables = [
        *_design_tables(decision),
        _targets_table(decision.space),
        _wins_table(decision),
        _sensitivity_table(decision),
    ]
    bills = decision.distinct_bills()
    for across, bill in bills.items():
        title = f"Bill of materials: {point_in_words(decision.subject.point)}"
        if len(bills) > 1:
            title += f", {point_in_words(decision.space.across[across])}"
        tables.append(bill_table(bill, title))
    return [table for table in tables if table.rows]


def _design_tables(decision: Decision) -> Iterator[Table]:
    """Yield the best designs or the nearest, all the designs, and the subject at each value of `across`."""
    ranking, compared = decision.ranking, _comparison(decision)

    def table(title: str, numbers: Iterable[int], with_verdicts: bool) -> Table:
        rows = []
        for design in (decision.designs[number] for number in numbers):
            cells: Cells = {"": decision.letters[design.number], **compared(design)}
            rows.append(
                (design.point, cells | {"verdict": _verdict(decision, design) if with_verdicts else None})
            )
        return table_of(title, decision.space.choices, rows, leading=2)

    if decision.chosen:
        title = "The choice, then the runners-up" if decision.runners_up else "The choice"
        yield table(title, [design.number for design in (decision.chosen, *decision.runners_up)], False)
    else:
        nearest = sorted(ranking.order, key=lambda number: ranking.verdicts[number].excess)
        rows = []
        for design in (decision.designs[number] for number in nearest[:_MOST_MISSES_SHOWN]):
            heading, score = next(iter(compared(design).items()))
            cells = {"": decision.letters[design.number], heading: score, "stopped by": design.stopped_by}
            rows.append((design.point, cells))
        yield table_of("The nearest designs", decision.space.choices, rows, leading=2)
    if len(decision.designs) > 1:
        yield table(
            f"All {len(decision.designs):,} designs, and why each won or lost", decision.letters, True
        )
    yield from _tables_at_each(decision)


def _verdict(decision: Decision, design: JudgedDesign) -> str:
    if design is decision.chosen:
        return "the choice"
    return (
        decision.misses_in_brief(design.number)
        or f"meets the targets; {lead_in_words(decision, design.number)}"
    )


def lead_in_words(decision: Decision, rival: int) -> str:
    """Say how a design that meets the targets compares with the choice, by the figure that ranks them."""
    table, ratio = decision.study.plan, decision.ratios.get(rival)
    if ratio is None:
        return f"has no {heading_of(table.ranked_by)} to rank by"
    if not table.ranks_by_tokens and isclose(ratio.low, 1) and isclose(ratio.high, 1):
        return "the same cost"
    if ratio.is_too_close:
        return "too close to call" if table.ranks_by_tokens else "too close to call in cost"
    if (ratio.value > 1) != (RANKINGS[table.ranked_by] > 0):
        return "better, but by too little for its higher price"
    if table.ranked_by in ("tokens_per_s", "training_days"):
        return (ratio if table.ranked_by == "tokens_per_s" else ratio.inverse).speed_in_words()
    return ratio.change_in_words(
        "dearer in all" if table.ranked_by == "total_cost" else "dearer", "less efficient"
    )


def _speed_keys(designs: Sequence[JudgedDesign]) -> dict[str, str]:
    """Return the figure that tells each workload's speed, by its name. It is empty with only one workload."""
    keys: dict[str, str] = {}
    for name, figures in (pair for design in designs for pair in design.workloads.items()):
        keys[name] = "tokens_per_s" if "tokens_per_s" in figures else keys.get(name, "time_s")
    return keys


def _comparison(decision: Decision) -> Callable[[JudgedDesign], Cells]:
    """Return the function that gives the cells by which designs are compared, the ranking figure first."""
    table, prices, jobs = decision.study.plan, decision.study.prices, _speed_keys(decision.designs)
    totals, is_discounted = ["total_cost", "cost", "total_power_w"], table.grows and not table.ranks_by_tokens
    costs = totals if decision.cost_key == "total_cost" else ["cost", "power_w"]

    def by_score(design: JudgedDesign) -> Cells:
        heading = heading_of(table.ranked_by) + (", discounted" if is_discounted else "")
        return {
            heading: figure_text(table.ranked_by, design.figure("score"), prices),
            **design.cells(totals, prices),
        }

    def by_cost_and_speed(design: JudgedDesign) -> Cells:
        if 0 < len(jobs) <= _MOST_JOBS_SHOWN:
            speeds: Cells = {}
            for job, key in jobs.items():
                speeds |= design.cells([key], prices, job)
        else:
            speeds = design.cells(["time_s", "busbw_bytes_per_s", "tokens_per_s"], prices)
        if len(decision.space.conditions) > 1:
            speeds = {f"worst {heading}": text for heading, text in speeds.items()}
        return design.cells(costs, prices) | speeds | design.cells(["of_target"], prices)

    return by_score if table.ranked_by != "total_cost" or is_discounted else by_cost_and_speed


def _tables_at_each(decision: Decision) -> Iterator[Table]:
    """Yield the subject's figures at each value of `across` and, if it grows, what each phase takes."""
    subject, prices, axes = decision.subject, decision.study.prices, list(decision.space.across[0])
    at_each = decision.at_each[subject.number]
    if not axes and not decision.layouts(subject.number, 0):
        return
    jobs: dict[str | None, str] = dict(list(_speed_keys(at_each).items())[:_MOST_JOBS_SHOWN_AT_EACH])
    if not jobs:
        jobs[None] = "tokens_per_s" if any(at.figure("tokens_per_s") for at in at_each) else "time_s"
    rows = []
    for across, at in enumerate(at_each):
        cells = at.cells(["total_cost", "total_power_w"], prices)
        for job, key in jobs.items():
            cells |= at.cells([key, "training_days"], prices, job)
        cells |= {"layout": decision.layouts(subject.number, across), "stopped by": at.stopped_by}
        rows.append((at.point, cells))
    yield table_of(f"At each size and load: {point_in_words(subject.point)}", axes, rows)
    if not decision.study.plan.grows:
        return

    def spending(at: JudgedDesign) -> Cells:
        job, key = next(iter(jobs.items()))
        return {
            "spent now": cell(at.figure("spend"), prices.money),
            "network so far": cell(at.figure("cost"), prices.money),
            "cables moved": cell(at.figure("cables_moved"), "{:,}".format),
            "stranded": cell(at.figure("stranded_cost"), prices.money),
            **at.cells([key], prices, job),
        }

    rows = [(at.point, spending(at)) for way in decision.ways_to_grow() for at in way]
    yield table_of("The ways to grow", [decision.growth_axis, *axes], rows)
    rows = [(at.point, {key: at.figure(key) for key in ("bought", "moved", "stranded")}) for at in at_each]
    yield table_of("What each phase buys, moves and strands", axes, rows)


def _targets_table(space: DesignSpace) -> Table:
    table, prices = space.table, space.study.prices

    def asked(targets: Targets, within: float | None) -> Iterator[str]:
        for key, value in targets.speeds().items():
            bound = "at most" if key == "time_s" else "at least"
            yield f"{heading_of(key)} {bound} {figure_text(key, value, prices)}"
        if within is not None:
            fastest = "the fastest design within the limits" if table.caps() else "the fastest design"
            yield f"at most {100 * within:.4g}% slower than on {fastest}"

    each = "each workload, alone" if table.alone else "each workload"
    rows = [
        [each, line] for line in asked(table, DEFAULT_WITHIN if table.has_default_target else table.within)
    ]
    rows += [[name, line] for name, job in table.job.items() for line in asked(job, job.within)]
    rows += [[heading_of(k), f"at most {figure_text(k, cap, prices)}"] for k, cap in table.caps().items()]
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
            "total cost" if effect.input.affects == "cost" else "time",
            *("cannot run" if change is None else f"{change:+.1%}" for change in effect.changes),
            "; ".join(flips) or "same",
            effect.input.figure if effect.input.affects == "time" else "",
        ]

    rows = [row(effect) for effect in decision.effects if decision.matters(effect)]
    title = "Each uncertain figure over its range"
    if rest := len(decision.effects) - len(rows):
        title += f" ({rest} more change under {LEAST_CHANGE_SHOWN:.2%})"
    return Table(title, ["figure", "range", "changes", "at low", "at high", "choice", "setting"], rows)
