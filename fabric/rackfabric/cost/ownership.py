"""What the money buys: the cost of owning a cluster over its life, and that cost for each token."""

from collections.abc import Mapping
from typing import Any

from rackfabric.cost.materials import Bill
from rackfabric.cost.prices import Prices

_JOULES_IN_A_KWH, _DAY_S = 3.6e6, 86_400


def ownership_cost(bill: Bill, prices: Prices) -> float:
    """Return the purchase, and the site's electricity at full power for the whole life."""
    own = prices.ownership
    return (
        bill.total_cost + bill.total_power_w * own.pue * own.life / _JOULES_IN_A_KWH * own.electricity_per_kwh
    )


def token_figures(
    bill: Bill | None, prices: Prices, job: Mapping[str, Any], share: float, training_tokens: float | None
) -> dict[str, float]:
    """Return what a model's tokens cost, if the job with these figures bears a `share` of the cluster."""
    if bill is None or not (tokens_per_s := job.get("tokens_per_s")):
        return {}
    cost_per_token = share * ownership_cost(bill, prices) / prices.ownership.life / tokens_per_s
    figures = {"cost_per_million_tokens": 1e6 * cost_per_token}
    if bill.total_power_w:
        figures["tokens_per_joule"] = tokens_per_s / (share * bill.total_power_w)
    if training_tokens and "step_time_s" in job:
        figures["training_days"] = training_tokens / tokens_per_s / _DAY_S
        figures["training_cost"] = training_tokens * cost_per_token
    return figures
