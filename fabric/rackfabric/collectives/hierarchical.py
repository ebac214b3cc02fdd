"""Rack, then rail: ranks of a domain divide the data, and each takes its share across on its own rail.

The stages are pipelined, so both networks work at once. With in-switch reduction the rack's switches do
the stages inside it.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rackfabric.base.arrays import Floats, Ints
from rackfabric.collectives import trees
from rackfabric.collectives.schedule import Layout, Leg, Phase, Schedule, Steps, pipeline
from rackfabric.collectives.traffic import AllPairs, Pairs, ThroughSwitch

_NOTHING = Phase((), Steps())


def _in_racks(layout: Layout, times: int = 1, skip_first: bool = False) -> Phase:
    """Every rank sends its domain's other ranks 1/size each."""
    rank = np.flatnonzero((layout.size[layout.domain] > 1) & (layout.domain >= skip_first))
    if not len(rank):
        return _NOTHING
    pattern = AllPairs.of(layout.domain[rank], rank, 1 / layout.size[layout.domain[rank]], 1.0)
    return Phase((Leg(pattern, times),), Steps(inside=times), Steps(inside=times * (max(layout.sizes) - 2)))


def _in_switches(layout: Layout, reduce: bool) -> Phase:
    """A rank sends its share and gets everything. To `reduce` first, it does the reverse too."""
    rank = np.flatnonzero(layout.size[layout.domain] > 1)
    if not len(rank):
        return _NOTHING
    share = 1 / layout.size[layout.domain[rank]]
    pattern = ThroughSwitch.of(layout.domain[rank], rank, reduce + share, reduce * share + 1)
    return Phase((Leg(pattern),), Steps(inside=reduce + 1))


def _on_rails(layout: Layout, sends: Floats, receives: Floats | float, times: int = 1) -> Phase:
    rail, share, ranks = layout.on_rails()
    pattern = AllPairs.of(rail, ranks, share * sends, receives)
    return Phase((Leg(pattern, times),), Steps(across=times), Steps(across=times * (layout.domains - 2)))


def _ring_on_rails(layout: Layout, owned: Floats, laps: int = 1) -> Phase:
    """A ring on each rail. A hop carries everything but what its receiver `owned` from the start."""
    _, share, ranks = layout.on_rails()
    hops = Pairs.of(np.roll(ranks, 1, axis=1), ranks, share * (1 - owned)).merged()
    return Phase((Leg(hops, laps),), layout.across(laps * (layout.domains - 1), laps * len(layout.halls)))


def _by_halls(layout: Layout, times: int) -> dict[str, Phase]:
    """Each rail divides its share within a hall, so that every byte crosses between two halls only once."""
    if len(set(layout.halls)) != 1 or layout.halls[0] == 1 or not layout.equal:
        return {}
    halls, each = len(layout.halls), layout.halls[0]
    ranks = layout.on_rails()[2].reshape(-1, halls, each)

    def exchange(groups: Ints, amount: float) -> Leg:
        rows = groups.reshape(-1, groups.shape[2])
        return Leg(AllPairs.of(np.arange(len(rows))[:, None], rows, amount, 1.0), times)

    share = 1 / layout.sizes[0] / each
    between = exchange(ranks.swapaxes(1, 2), share / halls)
    ring = Leg(Pairs.of(np.roll(ranks, 1, axis=2), ranks, share * (each - 1)), times)
    return {
        "ring by halls": Phase(
            (ring, between), layout.across(times * each, times), Steps(across=times * (halls - 2))
        ),
        "direct by halls": Phase(
            (exchange(ranks, share), between),
            layout.across(2 * times, times),
            Steps(across=times * (each + halls - 4)),
        ),
    }


def _variants(stages: Callable[[Phase], tuple[Phase, ...]], on_rails: dict[str, Phase]) -> list[Schedule]:
    return [Schedule((pipeline(*stages(phase)),), f"{name} on rails") for name, phase in on_rails.items()]


def _all_reduce_on_rails(layout: Layout) -> dict[str, Phase]:
    equal = np.full(layout.domains, 1 / layout.domains)
    variants = {
        "ring": _ring_on_rails(layout, equal, laps=2),
        "tree": trees.all_reduce_among_leaders(layout),
        "direct": _on_rails(layout, equal, 1.0, times=2),
        **_by_halls(layout, times=2),
    }
    if layout.reducing_network:
        # Each NIC sends its rail's share up once and gets the sum back, and each switch passes one copy on.
        # A single lap of a ring loads the same links, but takes a step for each domain where this takes two.
        variants["switches"] = replace(
            _ring_on_rails(layout, np.zeros(layout.domains)), steps=Steps(across=2)
        )
    return variants


def _all_gather_on_rails(layout: Layout) -> dict[str, Phase]:
    owned = layout.size / layout.ranks
    return {
        "ring": _ring_on_rails(layout, owned),
        "direct": _on_rails(layout, owned, 1.0),
        **_by_halls(layout, times=1),
    }


def _with_rail_stage(
    layout: Layout, inside: Phase, on_rails: Callable[[Layout], dict[str, Phase]]
) -> list[Schedule]:
    """Return the stage `inside` domains, pipelined with each variant of the stage on the rails."""
    if layout.domains == 1:
        return [Schedule((pipeline(inside),))]
    return _variants(lambda across: (across, inside), on_rails(layout))


def all_reduce(layout: Layout) -> list[Schedule]:
    """Reduce-scatter in the rack, all-reduce on each rail, all-gather in the rack."""
    return _with_rail_stage(layout, _in_racks(layout, times=2), _all_reduce_on_rails)


def all_gather(layout: Layout) -> list[Schedule]:
    return _with_rail_stage(layout, _in_racks(layout), _all_gather_on_rails)


def all_reduce_in_switch(layout: Layout) -> list[Schedule]:
    return _with_rail_stage(layout, _in_switches(layout, reduce=True), _all_reduce_on_rails)


def all_gather_in_switch(layout: Layout) -> list[Schedule]:
    return _with_rail_stage(layout, _in_switches(layout, reduce=False), _all_gather_on_rails)


def all_to_all(layout: Layout) -> list[Schedule]:
    """Each piece moves to the sender's neighbour on the receiver's rail, which sends them on together."""
    size = layout.size.astype(np.float64)
    across = _on_rails(layout, size / layout.ranks, size) if layout.domains > 1 else _NOTHING
    return [Schedule((pipeline(_in_racks(layout), across),))]


def broadcast(layout: Layout) -> list[Schedule]:
    """Scatter in the root's rack, broadcast on each rail, all-gather in every rack."""
    size = layout.sizes[0]
    scatter = Pairs.of(0, np.arange(size), 1 / size)
    rank = np.arange(size)
    gather = AllPairs.of(0, rank, 1 / size, (rank > 0).astype(np.float64))
    in_root_rack = (
        Phase((Leg(scatter), Leg(gather)), Steps(inside=1), Steps(inside=size - 2)) if size > 1 else _NOTHING
    )
    if layout.domains == 1:
        return [Schedule((pipeline(in_root_rack, Phase((), Steps(inside=1), Steps(inside=size - 2))),))]
    _, share, ranks = layout.on_rails()
    hops = layout.domains - 1
    on_rails = {
        "chain": Phase(
            (Leg(Pairs.of(ranks[:, :-1], ranks[:, 1:], share).merged(), depth=hops),),
            layout.across(hops, len(layout.halls) - 1),
        ),
        "tree": trees.broadcast_among_leaders(layout),
    }
    return _variants(lambda across: (in_root_rack, across, _in_racks(layout, skip_first=True)), on_rails)


BUILDERS = {
    "all-reduce": all_reduce,
    "all-gather": all_gather,
    "all-to-all": all_to_all,
    "broadcast": broadcast,
}
IN_SWITCH_BUILDERS = {"all-reduce": all_reduce_in_switch, "all-gather": all_gather_in_switch}
