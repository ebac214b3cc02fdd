"""Move each uncertain figure and price to the ends of its range, one at a time, and choose again."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any

from rackfabric.cost.materials import Bill
from rackfabric.errors import InputError
from rackfabric.scenario.source import cluster_options
from rackfabric.studies.cases import Outcome
from rackfabric.studies.planning.space import Condition, Outcomes, Space, Standing, Verdict, fastest_of
from rackfabric.studies.planning.targets import pace
from rackfabric.topology.presets import Figure
from rackfabric.units import format_time, parse_share, parse_time

_DEARER_CONTENDERS = 3
_PRICES = {"switch": "switch prices", "optic": "optic prices", "nic": "NIC prices", "cable": "cable prices"}
_Range = tuple[str, Any, Any]  # a setting and its two ends


@dataclass(frozen=True)
class Effect:
    """What a figure at each end of its range does to a design's `affects`, and which design then wins.

    A change is a share of the time or cost; None is a design that no longer runs, or that no design wins.
    """

    figure: str
    affects: str
    ends: tuple[Any, Any]
    changes: tuple[float | None, float | None]
    winners: tuple[int | None, int | None]

    @property
    def size(self) -> float:
        return max(inf if change is None else abs(change) for change in self.changes)


def contenders_in(standing: Standing, most: int) -> list[int]:
    """Return the designs that a moved figure is likeliest to make the choice, cheapest first."""
    excess = {d: standing.verdicts[d].excess for d in standing.affordable}
    able = [design for design in standing.affordable if excess[design] < inf]
    if len(able) <= most:
        return able
    meeting = standing.meeting
    cheaper = able[: able.index(meeting[0])] if meeting else able
    safest = [min(meeting, key=excess.__getitem__)] if meeting else []
    likely = [*meeting[:1], *safest, *meeting[1:_DEARER_CONTENDERS], *sorted(cheaper, key=excess.__getitem__)]
    kept = list(dict.fromkeys(likely))[:most]
    return [design for design in able if design in kept]


@dataclass
class _Move:
    """One setting at one end of its range, and the cases run so far with it there."""

    changes: Mapping[int, Mapping[str, Any]]  # for each design; empty for one without that figure
    outcomes: dict[int, dict[Condition, Outcome]] = field(default_factory=dict)


def figure_effects(
    space: Space,
    outcomes: Mapping[int, Outcomes],
    standing: Standing,
    subject: int,
    contenders: Sequence[int],
) -> list[Effect]:
    """Return the effects on the design `subject`. Only the cases that decide a winner are run."""
    is_relative = any(space.table.within_for(name) is not None for _, name in standing.fastest)
    yardsticks = sorted({(d, Condition(n)) for (n, _), (_, d) in standing.fastest.items() if is_relative})
    ranges = {d: _ranges(space, d) for d in [subject, *contenders, *(d for d, _ in yardsticks)]}
    distinct = {repr(found): found for own in ranges.values() for found in own}
    moves = [
        _Move({design: {found[0]: end} if found in own else {} for design, own in ranges.items()})
        for found in distinct.values()
        for end in found[1:]
    ]

    def verdict(move: _Move, design: int) -> Verdict | None:
        if design not in move.outcomes:
            return None
        moved = {d: {c: move.outcomes[d][c] for e, c in yardsticks if e == d} for d, _ in yardsticks}
        return space.verdict(move.outcomes[design], standing.bills[design], fastest_of(moved, moved))

    def undecided(move: _Move) -> Iterator[tuple[int, Condition]]:
        for design in contenders:
            so_far, before = verdict(move, design), standing.verdicts[design]
            if so_far is None and before.misses:
                yield design, before.worst  # Most likely it misses there again, and needs no more.
            elif so_far is None or not so_far.misses:
                yield from ((design, c) for c in space.conditions if c not in move.outcomes.get(design, {}))
                return

    first = [*yardsticks, *((subject, condition) for condition in space.conditions)]
    needed = [(move, *case) for move in moves for case in first]
    while needed:
        found = space.run([(d, c, move.changes[d]) for move, d, c in needed], "moving assumed figures")
        for (move, design, condition), outcome in zip(needed, found, strict=True):
            move.outcomes.setdefault(design, {})[condition] = outcome
        needed = [(move, *case) for move in moves for case in undecided(move)]

    def winner(move: _Move) -> int | None:
        return next((d for d in contenders if (own := verdict(move, d)) and not own.misses), None)

    def change(move: _Move) -> float | None:
        return _change(outcomes[subject], move.outcomes[subject])

    return [
        Effect(key, "time", (low, high), (change(down), change(up)), (winner(down), winner(up)))
        for (key, low, high), down, up in zip(distinct.values(), moves[::2], moves[1::2], strict=True)
    ]


def _change(before: Outcomes, after: Outcomes) -> float | None:
    """Return the largest change in any workload's time."""
    changes = [0.0]
    for condition, outcome in before.items():
        for name, figures in outcome.get("workloads", {}).items():
            if name not in after[condition].get("workloads", {}):
                return None
            changes += (
                [pace(after[condition]["workloads"][name]) / pace(figures) - 1] if pace(figures) else []
            )
    largest: float = max(changes, key=abs)
    return round(largest, 12) + 0.0


def _ranges(space: Space, design: int) -> list[_Range]:
    """Return the uncertain figures of a design's topology, less those that the study sets itself."""
    scenario = space.study.at(space.point(design))
    cluster = scenario.table["cluster"]
    options = cluster_options(cluster)
    computes = any("steps" not in job for job in scenario.table.get("job", ()))
    return [
        (key, *ends)
        for key, figure in scenario.files.topology(options.topology).figures.items()
        if key not in cluster and (computes or not key.startswith("gpu.") or "hbm" in key)
        if (ends := figure.range or (None if options.ideal else _default_range(key, figure)))
    ]


def _default_range(key: str, figure: Figure) -> tuple[Any, Any] | None:
    """An assumed efficiency with no range of its own moves by 15%, and a time by a factor of two."""
    with suppress(InputError):
        if figure.status == "assumed" and key.endswith("efficiency"):
            share = parse_share(figure.value)
            return round(share * 0.85, 3), round(min(share * 1.15, 1.0), 3)
        if figure.status == "assumed" and (time_s := parse_time(figure.value)):
            return format_time(time_s / 2), format_time(time_s * 2)
    return None


def price_effects(
    space: Space, outcomes: Mapping[int, Outcomes], standing: Standing, subject: int
) -> Iterator[Effect]:
    """Prices change no time, so every design is judged again and none is run."""
    items = [item for bill in standing.bills if bill for item in bill.items if item.price_range]
    before = standing.bills[subject]
    for kind in dict.fromkeys(item.kind for item in items) if before else ():
        ends = [[bill and _repriced(bill, kind, end) for bill in standing.bills] for end in (0, 1)]
        cost = "total_cost" if kind == "gpu" else "cost"
        low, high = (getattr(b[subject], cost) / (getattr(before, cost) or inf) - 1 for b in ends)
        down, up = (next(iter(Standing.of(space, outcomes, bills).meeting), None) for bills in ends)
        changes = (low, high) if getattr(before, cost) else (0.0, 0.0)
        yield Effect(_PRICES.get(kind, "GPU prices"), "cost", ("low", "high"), changes, (down, up))


def _repriced(bill: Bill, kind: str, end: int) -> Bill:
    moved = (item for item in bill.items if item.kind == kind)
    more = sum(item.count * (item.price_range[end] - item.unit_price) for item in moved if item.price_range)
    return replace(bill, cost=bill.cost + more * (kind != "gpu"), total_cost=bill.total_cost + more)
