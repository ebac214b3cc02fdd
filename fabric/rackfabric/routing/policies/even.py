"""Give every working link the same weight, however slow it is."""

import numpy as np

from rackfabric.base.arrays import Floats


def link_weights(rate_bytes_per_s: Floats, health: Floats) -> Floats:
    return np.sign(health)
