"""ECMP's collisions as a statistical estimate, for exchanges with too many paths to hash one by one.

Paths choose links independently, so a link's count is nearly Poisson around its even load. It scatters
less, as a binomial does, where a path has few links to choose from.
"""

import numpy as np

from rackfabric.base.arrays import Floats, offsets, ratio, sum_by
from rackfabric.collectives.traffic import AllPairs
from rackfabric.routing.recorder import LoadRecorder, Transfers
from rackfabric.routing.router import Router
from rackfabric.topology.wiring import NIC, TIERS

_SAMPLED_PAIRS = 256


def estimate_collisions(router: Router, pattern: AllPairs, paths: int, recorder: LoadRecorder) -> None:
    """Replace the even load of each link between switches by a seeded draw. Each pair uses `paths` paths."""
    resources, wiring = router.resources, router.cluster.wiring
    links = np.flatnonzero(wiring.link_tier > NIC)
    even = recorder.total[wiring.links.bundle[links]] * resources.link_share(links)
    if not even.any():
        return
    random = np.random.default_rng(router.cluster.seed)
    path_bytes = _typical_bytes(pattern) / paths
    scatter = random.poisson(even / path_bytes) * path_bytes - even
    binomial_factor = np.sqrt(1 - _link_probability(router, _sample(pattern, random)))
    recorder.total[wiring.links.bundle[links]] = 0
    recorder.total[resources.first_link + links] += even + scatter * binomial_factor[wiring.link_tier[links]]


def _typical_bytes(pattern: AllPairs) -> float:
    """Return the size of the transfer that an average byte belongs to."""

    def moment(power: int) -> float:
        sends, receives = (sum_by(pattern.group, x**power, 0) for x in (pattern.sends, pattern.receives))
        return float(sends @ receives)

    return moment(2) / moment(1)


def _sample(pattern: AllPairs, random: np.random.Generator) -> Transfers:
    """Return one byte between each of a few of the pattern's pairs."""
    sizes = np.bincount(pattern.group)
    sender = random.integers(len(pattern.member), size=_SAMPLED_PAIRS)
    group = pattern.group[sender]
    receiver = offsets(sizes)[group] + random.integers(sizes[group])
    every = Transfers(
        pattern.member[sender], pattern.member[receiver], np.ones(len(sender)), np.arange(len(sender))
    )
    return every[pattern.sends[sender] * pattern.receives[receiver] > 0]


def _link_probability(router: Router, sample: Transfers) -> Floats:
    """Return, for each tier, the probability that a path takes the link that it took."""
    resources, out = router.resources, router.cluster.settings.scale_out
    # A link's share of a sprayed byte is the probability that a hashed path takes it.
    recorder = LoadRecorder(resources.count, _SAMPLED_PAIRS, sprays=True)
    router.route_across(sample[router.domain[sample.source] != router.domain[sample.target]], recorder)
    columns = recorder.columns()
    striped = columns.indices < resources.first_hbm
    bundle, share = columns.indices[striped], columns.data[striped]
    probability = share * (out.plane_count if out else 1) / resources.working_links[bundle]
    tier = resources.wiring.bundles.tier[bundle]
    return np.minimum(
        ratio(sum_by(tier, share * probability, len(TIERS)), sum_by(tier, share, len(TIERS))), 1.0
    )
