"""Sensitivity analysis: set each uncertain figure or price to each end of its range, and choose again."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any

from rackfabric.cost.materials import Bill
from rackfabric.errors import InputError
from rackfabric.scenario.source import cached_topology, cluster_options
from rackfabric.studies.cases import Outcome
from rackfabric.studies.planning.space import Condition, DesignSpace, Outcomes, Ranking, Verdict, fastest_of
from rackfabric.studies.planning.targets import time_per_work
from rackfabric.topology.presets import Figure
from rackfabric.units import format_time, parse_share, parse_time

_CHEAPEST_FEASIBLE = 3
_PRICES = {"switch": "switch prices", "optic": "optic prices", "nic": "NIC prices", "cable": "cable prices"}
_Range = tuple[str, Any, Any]  # a setting and its two ends


@dataclass(frozen=True)
class Effect:
    """What happens when one figure is set to the low and to the high end of its range.

    `affects` is "time" or "cost", and `changes` are the relative changes in it, or None where the design no
    longer runs. `winners` are the designs chosen at each end, or None where no design meets the targets.
    """

    figure: str
    affects: str
    ends: tuple[Any, Any]
    changes: tuple[float | None, float | None]
    winners: tuple[int | None, int | None]

    @property
    def size(self) -> float:
        return max(inf if change is None else abs(change) for change in self.changes)


def contenders_in(ranking: Ranking, most: int) -> list[int]:
    """Return up to `most` designs that are the likeliest to win when a figure changes, cheapest first."""
    excess = {d: ranking.verdicts[d].excess for d in ranking.affordable}
    runnable = [design for design in ranking.affordable if excess[design] < inf]
    if len(runnable) <= most:
        return runnable
    feasible = ranking.feasible
    cheaper = runnable[: runnable.index(feasible[0])] if feasible else runnable
    safest = [min(feasible, key=excess.__getitem__)] if feasible else []
    near_misses = sorted(cheaper, key=excess.__getitem__)
    likely = [*feasible[:1], *safest, *feasible[1:_CHEAPEST_FEASIBLE], *near_misses]
    kept = list(dict.fromkeys(likely))[:most]
    return [design for design in runnable if design in kept]


@dataclass
class _Variant:
    """One setting moved to one end of its range, and the outcomes of the cases run with it so far."""

    changes: Mapping[int, Mapping[str, Any]]  # for each design; empty for one without that figure
    outcomes: dict[int, dict[Condition, Outcome]] = field(default_factory=dict)


def figure_effects(
    space: DesignSpace,
    outcomes: Mapping[int, Outcomes],
    ranking: Ranking,
    subject: int,
    contenders: Sequence[int],
) -> list[Effect]:
    """Return the effect of each uncertain figure on the design `subject`, and on which design wins.

    Other designs are run only as far as is needed to find the winner.
    """
    is_relative = any(space.table.within_for(name) is not None for _, name in ranking.fastest)
    # A `within` target is relative to the fastest designs, so those must be run again too.
    baselines = sorted({(d, Condition(n)) for (n, _), (_, d) in ranking.fastest.items() if is_relative})
    ranges = {d: _ranges(space, d) for d in [subject, *contenders, *(d for d, _ in baselines)]}
    distinct = {repr(found): found for own in ranges.values() for found in own}
    variants = [
        _Variant({design: {found[0]: end} if found in own else {} for design, own in ranges.items()})
        for found in distinct.values()
        for end in found[1:]
    ]

    def verdict(variant: _Variant, design: int) -> Verdict | None:
        if design not in variant.outcomes:
            return None
        moved = {d: {c: variant.outcomes[d][c] for e, c in baselines if e == d} for d, _ in baselines}
        return space.verdict(variant.outcomes[design], ranking.bills[design], fastest_of(moved, moved))

    def undecided(variant: _Variant) -> Iterator[tuple[int, Condition]]:
        for design in contenders:
            so_far, before = verdict(variant, design), ranking.verdicts[design]
            if so_far is None and before.misses:
                yield design, before.worst  # It probably misses here again, which rules it out.
            elif so_far is None or not so_far.misses:
                yield from (
                    (design, c) for c in space.conditions if c not in variant.outcomes.get(design, {})
                )
                return

    first = [*baselines, *((subject, condition) for condition in space.conditions)]
    needed = [(variant, *case) for variant in variants for case in first]
    while needed:
        found = space.run([(d, c, variant.changes[d]) for variant, d, c in needed], "moving assumed figures")
        for (variant, design, condition), outcome in zip(needed, found, strict=True):
            variant.outcomes.setdefault(design, {})[condition] = outcome
        needed = [(variant, *case) for variant in variants for case in undecided(variant)]

    def winner(variant: _Variant) -> int | None:
        return next((d for d in contenders if (own := verdict(variant, d)) and not own.misses), None)

    def change(variant: _Variant) -> float | None:
        return _change(outcomes[subject], variant.outcomes[subject])

    return [
        Effect(key, "time", (low, high), (change(down), change(up)), (winner(down), winner(up)))
        for (key, low, high), down, up in zip(distinct.values(), variants[::2], variants[1::2], strict=True)
    ]


def _change(before: Outcomes, after: Outcomes) -> float | None:
    """Return the largest change in any workload's time."""
    changes = [0.0]
    for condition, outcome in before.items():
        for name, figures in outcome.get("workloads", {}).items():
            if name not in after[condition].get("workloads", {}):
                return None
            if time_before := time_per_work(figures):
                changes.append(time_per_work(after[condition]["workloads"][name]) / time_before - 1)
    largest: float = max(changes, key=abs)
    return round(largest, 12) + 0.0


def _ranges(space: DesignSpace, design: int) -> list[_Range]:
    """Return the uncertain figures of a design's topology, less those that the study sets itself."""
    scenario = space.study.at(space.point(design))
    cluster = scenario.table["cluster"]
    options = cluster_options(cluster)
    computes = any("steps" not in job for job in scenario.table.get("job", ()))
    return [
        (key, *ends)
        for key, figure in cached_topology(options.topology, scenario.files).figures.items()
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
    space: DesignSpace, outcomes: Mapping[int, Outcomes], ranking: Ranking, subject: int
) -> Iterator[Effect]:
    """Yield the effect of each kind of price. Prices do not affect times, so nothing is simulated again."""
    items = [item for bill in ranking.bills if bill for item in bill.items if item.price_range]
    before = ranking.bills[subject]
    for kind in dict.fromkeys(item.kind for item in items) if before else ():
        ends = [[bill and _repriced(bill, kind, end) for bill in ranking.bills] for end in (0, 1)]
        cost = "total_cost" if kind == "gpu" else "cost"
        low, high = (getattr(b[subject], cost) / (getattr(before, cost) or inf) - 1 for b in ends)
        down, up = (next(iter(Ranking.of(space, outcomes, bills).feasible), None) for bills in ends)
        changes = (low, high) if getattr(before, cost) else (0.0, 0.0)
        yield Effect(_PRICES.get(kind, "GPU prices"), "cost", ("low", "high"), changes, (down, up))


def _repriced(bill: Bill, kind: str, end: int) -> Bill:
    moved = (item for item in bill.items if item.kind == kind)
    more = sum(item.count * (item.price_range[end] - item.unit_price) for item in moved if item.price_range)
    network_cost = bill.cost if kind == "gpu" else bill.cost + more
    return replace(bill, cost=network_cost, total_cost=bill.total_cost + more)
