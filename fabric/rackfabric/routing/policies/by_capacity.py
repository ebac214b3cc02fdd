"""Stripe by capacity, as topology-aware DMA and packet spraying do: a slow link gets less."""

from rackfabric.base.arrays import Floats


def link_weights(rate_bytes_per_s: Floats, health: Floats) -> Floats:
    return rate_bytes_per_s * health
