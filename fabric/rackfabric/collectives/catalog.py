"""The ten collectives, the algorithms that do each, and their schedules for groups of GPUs."""

from collections.abc import Callable

import numpy as np

from rackfabric.arrays import Ints, distinct_pairs, distinct_rows, sum_by
from rackfabric.collectives import direct, halving, hierarchical, rings, trees
from rackfabric.collectives.schedule import Layout, Leg, Phase, Schedule, Steps, in_step
from rackfabric.errors import InputError, choose
from rackfabric.traffic import AllPairs, Pairs

Builder = Callable[[Layout], list[Schedule]]


def _backwards(builders: dict[str, Builder]) -> dict[str, Builder]:
    def reverse(build: Builder) -> Builder:
        return lambda layout: [schedule.reversed() for schedule in build(layout)]

    return {name: reverse(build) for name, build in builders.items()}


def _to_the_next(layout: Layout) -> list[Schedule]:
    rank = np.arange(layout.ranks)
    step = Steps(across=1) if layout.domains > 1 else Steps(inside=1)
    return [Schedule((Phase((Leg(Pairs.of(rank, np.roll(rank, -1), 1.0)),), step),))]


_ALL_REDUCE: dict[str, Builder] = {
    "ring": rings.all_reduce,
    "tree": trees.all_reduce,
    "halving-doubling": halving.all_reduce,
    "direct": direct.all_reduce,
    "hierarchical": hierarchical.all_reduce,
    "in-switch": hierarchical.all_reduce_in_switch,
}
_ALL_GATHER: dict[str, Builder] = {
    "ring": rings.all_gather,
    "halving-doubling": halving.all_gather,
    "direct": direct.one_exchange,
    "hierarchical": hierarchical.all_gather,
    "in-switch": hierarchical.all_gather_in_switch,
}
_BROADCAST: dict[str, Builder] = {
    "ring": rings.broadcast,
    "tree": trees.broadcast,
    "direct": direct.broadcast,
    "hierarchical": hierarchical.broadcast,
}
BUILDERS: dict[str, dict[str, Builder]] = {
    "all-reduce": _ALL_REDUCE,
    "all-gather": _ALL_GATHER,
    "reduce-scatter": _backwards(_ALL_GATHER),
    "all-to-all": {"direct": direct.one_exchange, "hierarchical": hierarchical.all_to_all},
    "broadcast": _BROADCAST,
    "reduce": _backwards(_BROADCAST),
    "gather": _backwards({"direct": direct.scatter}),
    "scatter": {"direct": direct.scatter},
    "send-recv": {"direct": _to_the_next},
    "barrier": _ALL_REDUCE | {"direct": direct.one_exchange},  # an all-reduce of nothing
}
COLLECTIVES = tuple(BUILDERS)
ALGORITHMS = ("auto", *_ALL_REDUCE)


def bus_factor(collective: str, ranks: int) -> float:
    """Return busbw / algbw as nccl-tests defines it."""
    if collective in ("broadcast", "reduce", "send-recv"):
        return 1.0
    return (2 if collective == "all-reduce" else 1) * (ranks - 1) / ranks


def algorithms_for(collective: str, algorithm: str, *, in_switch: bool) -> list[str]:
    """Return the algorithms to try: the one named, or for `auto` all that the hardware allows."""
    algorithm = choose("algorithm", algorithm, ALGORITHMS)
    allowed = [name for name in BUILDERS[collective] if in_switch or name != "in-switch"]
    if algorithm == "auto":
        return allowed
    if algorithm in allowed:
        return [algorithm]
    why = f"{algorithm} is not an algorithm for {collective}"
    if algorithm in BUILDERS[collective]:
        why = "in-switch needs switches that reduce (scale_up.in_switch_reduction) and striped routing"
    raise InputError(f"{why}. Choose from: auto, {', '.join(allowed)}.")


def schedules(
    collective: str, algorithm: str, groups: Ints, domain: Ints, *, mesh: bool = False
) -> list[Schedule]:
    """Return each form of an algorithm, run at once by every row of GPUs in `groups`.

    `domain` gives every GPU's scale-up domain. Rows that lie alike in their domains are built once.
    """
    if groups.shape[1] == 1:
        return [Schedule(())]
    if collective != "send-recv":  # "the next rank" is the user's order, however the ranks lie
        groups = _by_domain(groups, domain)
    starts_domain = np.diff(domain[groups], axis=1, prepend=-1) != 0
    examples, kind = distinct_rows(starts_domain)
    forms = []
    for number, example in enumerate(examples.tolist()):
        sizes = np.diff(np.flatnonzero(starts_domain[example]), append=groups.shape[1])
        built = BUILDERS[collective][algorithm](Layout(tuple(sizes.tolist()), mesh))
        forms.append([schedule.placed(groups[kind == number]) for schedule in built])
    # A group within one domain has a single form, which goes beside each form of the others.
    return [in_step([f[min(i, len(f) - 1)] for f in forms]) for i in range(max(map(len, forms)))]


def exchange(pattern: Pairs | AllPairs, domain: Ints) -> Phase:
    """Return the one phase in which any transfers among GPUs all start together."""
    if isinstance(pattern, Pairs):
        pairs = pattern.merged()
        apart = domain[pairs.source] != domain[pairs.target]
        near, far = (int(np.bincount(pairs.source[which]).max(initial=0)) for which in (~apart, apart))
    else:
        cell = distinct_pairs(pattern.group, domain[pattern.member])[2]
        sends, listens = pattern.sends > 0, np.sign(pattern.receives)
        in_cell, in_group = (sum_by(label, listens, 0)[label] for label in (cell, pattern.group))
        near, far = (int(peers[sends].max(initial=0)) for peers in (in_cell - listens, in_group - in_cell))
    return direct.at_once(pattern, Steps(near, far))


def _by_domain(groups: Ints, domain: Ints) -> Ints:
    """Bring each row's GPUs of one domain together, keeping their order and the root first."""
    after_root = (domain[groups] - domain[groups[:, :1]]) % len(domain)
    return np.take_along_axis(groups, np.argsort(after_root, axis=1, kind="stable"), axis=1)
