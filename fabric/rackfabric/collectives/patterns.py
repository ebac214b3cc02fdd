"""Uneven traffic from a few numbers: incast and permutation. Amounts are bytes."""

import numpy as np

from rackfabric.base.errors import InputError
from rackfabric.collectives.traffic import Pairs


def incast(ranks: int, size_bytes: float, target: int = 0) -> Pairs:
    """Every other rank sends `size_bytes` to one."""
    if not 0 <= target < ranks:
        raise InputError(f"target is {target}, but the ranks run from 0 to {ranks - 1}.")
    return Pairs.of(np.arange(ranks), target, size_bytes)


def permutation(ranks: int, size_bytes: float, rng: np.random.Generator) -> Pairs:
    """Every rank sends `size_bytes` to one other, chosen at random, and receives from one."""
    cycle = rng.permutation(ranks)
    return Pairs.of(cycle, np.roll(cycle, 1), size_bytes)
