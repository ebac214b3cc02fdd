"""The routing policies. A transfer is striped over links in proportion to the weights that these give.

A policy gets each link's healthy rate, and its health: the share of that rate that is left.
"""

import numpy as np

from rackfabric.base.arrays import Floats


def by_capacity(rate_bytes_per_s: Floats, health: Floats) -> Floats:
    """A slow link gets less, as under topology-aware DMA and packet spraying."""
    return rate_bytes_per_s * health


def evenly_weighted(rate_bytes_per_s: Floats, health: Floats) -> Floats:
    """Every working link gets the same, however slow it is."""
    return np.sign(health)


SCALE_UP_POLICIES = {
    "topology-aware": by_capacity,
    "even": evenly_weighted,
    "hashed": evenly_weighted,
}
SCALE_OUT_POLICIES = {
    "spray": by_capacity,
    "adaptive": by_capacity,
    "even": evenly_weighted,
    "ecmp": evenly_weighted,
}
