"""The `aligned` placement: groups stay whole inside a domain, under as few leaves as will hold the job."""

from collections.abc import Iterator, Sequence
from math import gcd

import numpy as np

from rackfabric.base.arrays import Floats, Ints, distinct, expand, offsets, sum_by
from rackfabric.jobs.allocator import fewest_to_hold, free_gpus
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.wiring import NIC, SCALE_UP, Stage

_LEAST_FILL = 2 / 3  # of a domain. Equal parts of a large group are not worth leaving more of it empty.


def aligned_gpus(cluster: Cluster, free: Ints, count: int, group_sizes: Sequence[int]) -> Ints:
    """Return `count` of the `free` GPUs, in rank order.

    `group_sizes` are those of groups of consecutive ranks, the most important first. Each is kept whole if
    it can be beside those before it, and is otherwise cut into the largest equal parts that can.
    """
    if count == len(free):
        return free
    if len(shares := _shares_of_halls(cluster, free, count, group_sizes)):
        hall = cluster.hall[free]
        return np.concatenate(
            [
                aligned_gpus(cluster, free[hall == n], int(shares[n]), group_sizes)
                for n in np.flatnonzero(shares)
            ]
        )
    health = gpu_health(cluster)
    healthiest = free[health[free] == health.max()]
    block, largest = 1, int(np.bincount(cluster.domain[free]).max())
    for size in group_sizes:
        parts = [
            part
            for part in _multiples_within(block, size, largest)
            if part == block or size <= largest or part >= _LEAST_FILL * largest
        ]
        block = next(part for part in parts if _holds(cluster, free, part, count))
    usable = healthiest if _holds(cluster, healthiest, block, count) else free
    room = np.bincount(cluster.domain[usable], minlength=int(cluster.domain.max()) + 1) // block
    blocks = -(-count // block)
    taken = _evenly(room * _fewest_domains(cluster, room, blocks), blocks) * block
    return _within_domains(cluster, free, taken, health)[:count]


def _shares_of_halls(cluster: Cluster, free: Ints, count: int, group_sizes: Sequence[int]) -> Ints:
    """Return the ranks for each hall, so that the largest groups stay whole; none if one hall holds them."""
    room = np.bincount(cluster.hall[free]) if cluster.settings.halls.count > 1 else np.array([len(free)])
    for size in sorted(group_sizes, reverse=True) if count > room.max() else ():
        if count % size == 0 and (room // size).sum() * size >= count:
            is_used = np.isin(np.arange(len(room)), fewest_to_hold(room // size, count // size))
            return _evenly(room // size * is_used, count // size) * size
    return room[:0]


def stranded_gpus(cluster: Cluster, gpus: Ints, others: Sequence[Ints], group_size: int) -> int:
    """Count the free, working GPUs in a job's domains that are too few there for one more whole group."""
    used = np.bincount(cluster.domain[gpus], minlength=int(cluster.domain.max()) + 1)
    left = np.bincount(cluster.domain[free_gpus(cluster, [gpus, *others])], minlength=len(used))
    return int((left[used > 0] % gcd(group_size, *np.unique(used).tolist())).sum())


def _multiples_within(block: int, size: int, largest: int) -> Iterator[int]:
    """Yield the multiples of `block` that divide `size`, from `largest` down, and last `block` itself."""
    yield from (b for b in range(min(size, largest), block, -1) if size % b == 0 and b % block == 0)
    yield block


def _holds(cluster: Cluster, gpus: Ints, block: int, count: int) -> bool:
    return bool((np.bincount(cluster.domain[gpus]) // block).sum() * block >= count)


def gpu_health(cluster: Cluster) -> Floats:
    """Score each GPU from 0 to 1: its arithmetic counts most, then its scale-up links, then its NICs."""
    wiring, links = cluster.wiring, cluster.link_health
    score = cluster.compute_health.whole().copy()
    gpu = wiring.bundles.source[wiring.links.bundle[links.rows]]
    for tier, weight in ((SCALE_UP, 1e-3), (NIC, 1e-6)):
        own = (gpu < cluster.gpus) & (wiring.link_tier[links.rows] == tier)
        lost = sum_by(gpu[own], 1 - links.values[own], cluster.gpus)
        score *= (1 - weight) ** (lost[wiring.nic_holder(np.arange(cluster.gpus))] if tier == NIC else lost)
    return score


def _fewest_domains(cluster: Cluster, room: Ints, blocks: int) -> Ints:
    """Return 1 for the domains to use and 0 for the rest: the fewest pods, then leaves, then domains."""
    node, stage = np.unique(cluster.domain, return_index=True)[1], cluster.wiring.scale_out
    levels = [np.arange(len(room))]
    while isinstance(stage, Stage):  # A domain is taken to hang under the switches of its first GPU.
        node = stage.upper[node - stage.first_lower, 0]
        levels.append(distinct(node)[1])
        stage = stage.above if isinstance(stage.above, Stage) else None
    chosen = np.ones(len(room), np.int64)
    # A job that one domain holds does not care which switches are above it.
    for owner in levels[::-1] if blocks > room.max() else levels[:1]:
        held = np.bincount(owner, weights=room * chosen)
        fewest = fewest_to_hold(held, blocks)
        whole = fewest[:-1]
        # The last one is the fullest that will do, which keeps empty ones for later jobs. Several domains
        # get equal parts, so there it must not be smaller than its part.
        rest = blocks - held[whole].sum()
        if owner is levels[0] and len(whole):
            rest = min(max(rest, blocks // (len(whole) + 1)), held[fewest[-1]])
        held[whole] = 0
        chosen *= np.isin(owner, np.append(whole, np.where(held >= rest, held, np.inf).argmin()))
    return chosen


def _evenly(room: Ints, blocks: int) -> Ints:
    """Deal `blocks` out in turn to the domains that still have room. Equal parts make the fastest rails."""
    domain, turn = expand(room)
    return np.bincount(domain[np.argsort(turn, kind="stable")[:blocks]], minlength=len(room))


def _within_domains(cluster: Cluster, free: Ints, taken: Ints, health: Floats) -> Ints:
    """Return the healthiest `taken[d]` free GPUs of each domain d, first GPUs first.

    A spare takes the rank of the GPU that it replaces, so that all the others stay on their rails.
    """
    domain = cluster.domain

    def first_of_each(gpus: Ints, order: Ints) -> Ints:
        gpus = gpus[order]
        place = np.arange(len(gpus)) - offsets(np.bincount(domain[gpus]))[domain[gpus]]
        first: Ints = gpus[place < taken[domain[gpus]]]
        return first

    chosen = first_of_each(free, np.lexsort((-health[free], domain[free])))
    if_healthy = np.union1d(free, np.flatnonzero(health == 0))
    ranked = first_of_each(if_healthy, np.argsort(domain[if_healthy], kind="stable"))
    spares = np.setdiff1d(chosen, ranked)
    ranked[~np.isin(ranked, chosen)] = spares[np.argsort(domain[spares], kind="stable")]
    return ranked
