"""Tell which approximations a plan rests on."""

from rackfabric.base.approximations import THRESHOLDS, Approximation
from rackfabric.engine.plan import Plan


def approximations_of(plan: Plan) -> list[Approximation]:
    """Return the approximations in a plan's own time, with the fabric to itself."""
    used: list[Approximation] = []
    if plan.estimated:
        used.append("estimated-ecmp")
    if plan.routing_gap > THRESHOLDS.routing_gap:
        used.append("routing-cut-short")
    return used
