"""The ten collectives, the algorithms that do each, and their schedules for groups of GPUs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from pkgutil import resolve_name
from typing import Any

import numpy as np

from rackfabric.base.arrays import Ints, distinct, distinct_pairs, distinct_rows, expand, sum_by
from rackfabric.base.errors import InputError, choose
from rackfabric.collectives import direct
from rackfabric.collectives.direct import SENDS, on_rails
from rackfabric.collectives.names import ALGORITHMS, COLLECTIVES
from rackfabric.collectives.schedule import Layout, Phase, Schedule, Steps, in_step
from rackfabric.collectives.traffic import AllPairs, Pairs

Builder = Callable[[Layout], list[Schedule]]
LaidOut = list[tuple[Layout, Ints]]  # each layout, with the groups of GPUs that have it, one a row
_MOST_RANKS_CACHED = 256


# Run backwards, a collective that spreads data is one that collects it.
MIRRORED = {"reduce-scatter": "all-gather", "reduce": "broadcast", "gather": "scatter"}
_ROOTED = ("broadcast", "reduce", "scatter", "gather")


def _builders_of(collective: str) -> dict[str, Builder]:
    """Return the builder of each algorithm that does a collective."""

    def backwards(build: Builder) -> Builder:
        return lambda layout: [schedule.reversed() for schedule in build(layout)]

    builders = {}
    for algorithm, home in ALGORITHMS.items():
        own = resolve_name(f"rackfabric.collectives.{home}")
        if collective in own:
            builders[algorithm] = own[collective]
        elif MIRRORED.get(collective) in own:
            builders[algorithm] = backwards(own[MIRRORED[collective]])
        elif collective == "barrier" and "all-reduce" in own:  # an all-reduce of nothing
            builders[algorithm] = own["all-reduce"]
    return builders


BUILDERS = {collective: _builders_of(collective) for collective in COLLECTIVES}


def bus_factor(collective: str, ranks: int) -> float:
    """Return busbw / algbw as nccl-tests defines it."""
    if collective in ("broadcast", "reduce", "send-recv"):
        return 1.0
    return (2 if collective == "all-reduce" else 1) * (ranks - 1) / ranks


def algorithms_for(collective: str, algorithm: str, *, in_switch: bool) -> list[str]:
    """Return the algorithms to try: the one named, or for `auto` all that the hardware allows."""
    algorithm = choose("algorithm", algorithm, ("auto", *ALGORITHMS))
    allowed = [name for name in BUILDERS[collective] if in_switch or name != "in-switch"]
    if algorithm == "auto":
        return allowed
    if algorithm in allowed:
        return [algorithm]
    why = f"{algorithm} is not an algorithm for {collective}"
    if algorithm in BUILDERS[collective]:
        why = "in-switch needs switches that reduce (scale_up.in_switch_reduction) and striped routing"
    raise InputError(f"{why}. Choose from: auto, {', '.join(allowed)}.")


def in_hardware_order(collective: str, groups: Ints, domain: Ints) -> Ints:
    """Sort each row of GPUs, since a library finds its rails from the hardware and not from the ranks.

    A root stays first, and every domain then starts at the root's position, so that the rails still line up.
    """
    if collective == "send-recv":
        return groups
    ascending = np.sort(groups, axis=1)
    if collective not in _ROOTED:
        return ascending
    cell = distinct_pairs(np.arange(groups.size) // groups.shape[1], domain[ascending.ravel()])[2]
    position, is_root = np.empty_like(groups), ascending == groups[:, :1]
    position.flat[np.argsort(cell, kind="stable")] = expand(np.bincount(cell))[1]
    after_root = (position - position[is_root][:, None]) % groups.shape[1]
    return np.take_along_axis(ascending, np.lexsort((~is_root, after_root)), axis=1)


def lay_out(collective: str, groups: Ints, domain: Ints, hall: Ints | None = None) -> LaidOut:
    """Sort groups of GPUs, one a row, by how they are spread over domains and halls.

    `domain` gives every GPU's scale-up domain, and `hall` its hall.
    """
    if collective != "send-recv":  # "the next rank" is the user's order, wherever the ranks are
        groups = _by_domain(groups, domain)
    starts_domain = np.diff(domain[groups], axis=1, prepend=-1) != 0
    starts_hall = (
        np.zeros_like(starts_domain) if hall is None else np.diff(hall[groups], axis=1, prepend=-1) != 0
    )
    examples, kind = distinct_rows(starts_domain + 2 * starts_hall)
    laid_out = []
    for number, example in enumerate(examples.tolist()):
        sizes = np.diff(np.flatnonzero(starts_domain[example]), append=groups.shape[1])
        halls = np.diff(np.flatnonzero(starts_hall[example][starts_domain[example]]), append=len(sizes))
        own_halls = tuple(halls.tolist()) if len(halls) > 1 else ()
        laid_out.append((Layout(tuple(sizes.tolist()), halls=own_halls), groups[kind == number]))
    return laid_out


def schedules(
    collective: str, algorithm: str, laid_out: LaidOut, *, pxn: bool = False, **traits: Any
) -> list[Schedule]:
    """Return each variant of an algorithm, run at once by all the groups that were `laid_out`.

    With `pxn`, direct sends stay on the rails. `traits` are more fields of `Layout`.
    """
    if laid_out[0][0].ranks == 1:
        return [Schedule(())]
    build, variants = BUILDERS[collective][algorithm], []
    for plain, groups in laid_out:
        layout = replace(plain, **traits)
        built = _built_once(build, layout) if layout.ranks <= _MOST_RANKS_CACHED else build(layout)
        if pxn and algorithm == "direct" and collective in SENDS:
            built = [on_rails(layout, schedule) for schedule in built]
        variants.append([schedule.placed(groups) for schedule in built])
    # A group within one domain has a single variant, which runs beside each variant of the others.
    return [in_step([f[min(i, len(f) - 1)] for f in variants]) for i in range(max(map(len, variants)))]


@lru_cache(maxsize=512)
def _built_once(build: Builder, layout: Layout) -> list[Schedule]:
    """Cache schedules by layout, since jobs that are spread alike differ only in their GPUs' numbers."""
    return build(layout)


def ring_schedule(collective: str, groups: Ints, hops: Sequence[Pairs], variant: str) -> Schedule:
    """Return the ring algorithm on given rings: `hops[k]` join positions in row k of `groups`."""
    alike: dict[bytes, list[int]] = {}
    for row, own in enumerate(hops):
        alike.setdefault(own.endpoints.tobytes() + own.amount.tobytes(), []).append(row)
    build, each = BUILDERS[collective]["ring"], []
    for rows in alike.values():
        # A collective that runs backwards reverses its hops, and links may have only one direction.
        forwards = hops[rows[0]].reversed() if collective in MIRRORED else hops[rows[0]]
        each.append(build(Layout((groups.shape[1],), ring_hops=forwards))[0].placed(groups[rows]))
    return replace(in_step(each), variant=variant)


def exchange(pattern: Pairs | AllPairs, domain: Ints) -> Phase:
    """Return the one phase in which any transfers among GPUs all start together."""
    return direct.at_once(pattern, most_peers(pattern, domain)[0])


def most_peers(pattern: Pairs | AllPairs, domain: Ints) -> tuple[Steps, Steps]:
    """Return the most peers, inside its domain and outside it, that a GPU sends to, and receives from."""
    merged = pattern.merged() if isinstance(pattern, Pairs) else pattern
    return _most_targets(merged, domain), _most_targets(merged.reversed(), domain)


def _most_targets(pattern: Pairs | AllPairs, domain: Ints) -> Steps:
    if isinstance(pattern, Pairs):
        sender = distinct(pattern.source)[1]
        apart = (domain[pattern.source] != domain[pattern.target]).astype(np.float64)
        near, far = sum_by(sender, 1 - apart, 0), sum_by(sender, apart, 0)
    else:
        part = distinct_pairs(pattern.group, domain[pattern.member])[2]
        sends, receivers = pattern.sends > 0, np.sign(pattern.receives)
        in_domain, in_group = (sum_by(label, receivers, 0)[label] for label in (part, pattern.group))
        near, far = (in_domain - receivers)[sends], (in_group - in_domain)[sends]
    if far.any() and (near + far).max() == 1:  # Some send inside a domain and some across, but none both.
        return Steps(across=1)
    return Steps(int(near.max(initial=0)), int(far.max(initial=0)))


def _by_domain(groups: Ints, domain: Ints) -> Ints:
    """Bring each row's GPUs of one domain together, keeping their order and the root first."""
    after_root = (domain[groups] - domain[groups[:, :1]]) % len(domain)
    return np.take_along_axis(groups, np.argsort(after_root, axis=1, kind="stable"), axis=1)
