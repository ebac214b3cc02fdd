"""A plan's tables: all the designs, the choice in each phase, the targets and the bills."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from rackfabric.cost.tables import bill_table
from rackfabric.studies.answers import (
    QUEUE_COLUMNS,
    Cells,
    cell,
    figure_text,
    heading_of,
    point_in_words,
    table_of,
    value_in_words,
)
from rackfabric.studies.grid import Point
from rackfabric.studies.planning.decision import ENDS, Decision, JudgedDesign, stranded_parts_key
from rackfabric.studies.planning.finding import lead_in_words, target_in_words
from rackfabric.studies.planning.sensitivity import DRAWS, Effect
from rackfabric.studies.planning.space import DesignSpace
from rackfabric.studies.planning.targets import DEFAULT_WITHIN, GPU_HOUR_COST, Targets
from rackfabric.studies.ratios import LEAST_DIFFERENCE
from rackfabric.view.table import Table

_MOST_JOBS_SHOWN, _MOST_JOBS_SHOWN_AT_EACH = 4, 3
_LEAST_WINS_SHOWN = 0.005


def plan_tables(decision: Decision) -> list[Table]:
    tables = [
        _designs_table(decision),
        *_tables_at_each(decision),
        _targets_table(decision.space),
        _misses_table(decision),
        _wins_table(decision),
        _sensitivity_table(decision),
    ]
    bills = decision.distinct_bills()
    for across, bill in bills.items():
        title = f"Bill of materials: {decision.space.name_of(decision.subject.number)}"
        if len(bills) > 1:
            title += f", {point_in_words(decision.space.across[across])}"
        tables.append(bill_table(bill, title))
    return [table for table in tables if table.rows]


def _designs_table(decision: Decision) -> Table:
    compared, rows = _comparison(decision), []
    for number, letter in decision.letters.items():
        design = decision.designs[number]
        rows.append((design.point, {"": letter, **compared(design), "verdict": _verdict(decision, design)}))
    title = "Why each design won or lost" if len(rows) > 1 else "The design"
    table = table_of(title, decision.space.choices, rows, leading=2)
    # To leave room for the verdict, a narrow terminal may drop all but the first two figures.
    figures = table.columns[2 + len(decision.space.choices) : -1]
    return replace(table, optional=figures[2:][::-1])


def _misses_table(decision: Decision) -> Table:
    """Spell out the misses that the designs' table only counts."""
    rows: list[tuple[Point, Cells]] = [
        (design.point, {"": letter, "misses": design.stopped_by})
        for number, letter in decision.letters.items()
        if (design := decision.designs[number]).stopped_by and len(decision.misses_in_brief(number)) > 1
    ]
    return table_of("Designs that miss several targets", decision.space.choices, rows, leading=1)


def _verdict(decision: Decision, design: JudgedDesign) -> str:
    if design is decision.chosen:
        return "the choice"
    if not (misses := decision.misses_in_brief(design.number)):
        return f"meets the targets; {lead_in_words(decision, design.number)}"
    return f"{misses[0]}; {len(misses) - 1} more missed" if misses[1:] else misses[0]


def _speed_keys(designs: Sequence[JudgedDesign]) -> dict[str, str]:
    """Return the figure that tells each workload's speed, by its name. It is empty with only one workload."""
    keys: dict[str, str] = {}
    for name, figures in (pair for design in designs for pair in design.workloads.items()):
        keys[name] = "tokens_per_s" if "tokens_per_s" in figures else keys.get(name, "time_s")
    return keys


def _comparison(decision: Decision) -> Callable[[JudgedDesign], Cells]:
    """Return the function that gives the cells by which designs are compared, the ranking figure first."""
    table, prices, jobs = decision.study.plan, decision.study.prices, _speed_keys(decision.designs)
    totals, is_discounted = ["total_cost", "cost", "total_power_w"], table.grows and not table.ranks_by_output
    has_queue = decision.study.has_queue
    of_queue = [*table.queue_targets(), *QUEUE_COLUMNS, GPU_HOUR_COST, "total_cost"]
    costs = totals if decision.cost_key == "total_cost" else ["cost", "power_w"]

    def by_score(design: JudgedDesign) -> Cells:
        heading = heading_of(table.ranked_by) + (", discounted" if is_discounted else "")
        score = figure_text(table.ranked_by, design.figure("score"), prices)
        others = design.cells(of_queue if has_queue else totals, prices)
        return {heading: score} | {other: text for other, text in others.items() if other != heading}

    def by_cost_and_speed(design: JudgedDesign) -> Cells:
        if 0 < len(jobs) <= _MOST_JOBS_SHOWN:
            speeds: Cells = {}
            for job, key in jobs.items():
                speeds |= design.cells([key], prices, job)
        else:
            speeds = design.cells(["time_s", "busbw_bytes_per_s", "tokens_per_s"], prices)
        if len(decision.space.conditions) > 1:
            speeds = {f"worst {heading}": text for heading, text in speeds.items()}
        return design.cells([costs[0], "of_target"], prices) | speeds | design.cells(costs[1:], prices)

    return by_score if table.ranked_by != "total_cost" or is_discounted or has_queue else by_cost_and_speed


def _tables_at_each(decision: Decision) -> Iterator[Table]:
    """Yield the subject's figures at each value of `across` and, if it grows, what each phase takes."""
    subject, prices, axes = decision.subject, decision.study.prices, list(decision.space.across[0])
    at_each = decision.at_each[subject.number]
    if not axes and not decision.layouts(subject.number, 0):
        return
    jobs: dict[str | None, str] = dict(list(_speed_keys(at_each).items())[:_MOST_JOBS_SHOWN_AT_EACH])
    if decision.study.has_queue:
        jobs[None] = GPU_HOUR_COST
    elif not jobs:
        jobs[None] = "tokens_per_s" if any(at.figure("tokens_per_s") for at in at_each) else "time_s"
    rows = []
    for across, at in enumerate(at_each):
        cells = at.cells(["total_cost", "total_power_w"], prices)
        for job, key in jobs.items():
            cells |= at.cells([key, "training_days"], prices, job)
        if decision.study.has_queue:
            cells |= at.cells(QUEUE_COLUMNS, prices)
        cells |= {"layout": decision.layouts(subject.number, across), "stopped by": at.stopped_by}
        rows.append((at.point, cells))
    yield table_of(f"At each size and load: {decision.space.name_of(subject.number)}", axes, rows)
    if (growth_axis := decision.space.growth_axis) is None:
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
    yield table_of("The ways to grow", [growth_axis, *axes], rows)
    keys = {"bought": "bought", "moved": "moved", "stranded": stranded_parts_key(decision.study)}
    rows = [(at.point, {heading: at.figure(key) for heading, key in keys.items()}) for at in at_each]
    yield table_of("What each phase buys, moves and strands", axes, rows)


def _targets_table(space: DesignSpace) -> Table:
    table, prices = space.table, space.study.prices

    def asked(targets: Targets, within: float | None) -> Iterator[str]:
        yield from (target_in_words(key, value, prices) for key, value in targets.speeds().items())
        if within is not None:
            fastest = "the fastest design within the limits" if table.caps() else "the fastest design"
            yield f"at most {100 * within:.4g}% slower than on {fastest}"

    each = "each workload, alone" if table.alone else "each workload"
    rows = [
        [each, line] for line in asked(table, DEFAULT_WITHIN if table.has_default_target else table.within)
    ]
    rows += [["the queue", target_in_words(k, value, prices)] for k, value in table.queue_targets().items()]
    rows += [[name, line] for name, job in table.job.items() for line in asked(job, job.within)]
    rows += [[heading_of(k), f"at most {figure_text(k, cap, prices)}"] for k, cap in table.caps().items()]
    rows += [["still met after losing", " and ".join(failure)] for failure in table.survive]
    rows += [
        [
            f"met for every {axis.heading or axis.name}",
            ", ".join(value_in_words(choice.shown) for choice in axis.choices),
        ]
        for axis in space.across[0]
    ]
    return Table("Targets", ["for", "target"], rows)


def _wins_table(decision: Decision) -> Table:
    rows = [
        [decision.space.name_of(number), f"{share:.0%}"]
        for number, share in decision.wins.items()
        if share >= _LEAST_WINS_SHOWN
    ]
    title = f"Who wins when all the {decision.inputs_in_words} are drawn together, {DRAWS} times"
    return Table(title, ["design", "wins"], rows)


def _sensitivity_table(decision: Decision) -> Table:
    def row(effect: Effect) -> list[str]:
        name_of = decision.space.name_of
        flips = (
            f"at {ENDS[end]}: {name_of(winner)} (from about {value_in_words(effect.flips[end])})"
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
        title += f" ({rest} more change under {LEAST_DIFFERENCE:.2%})"
    return Table(title, ["figure", "range", "changes", "at low", "at high", "choice", "setting"], rows)
