"""The errors of a language model's times: those left by the fit, and those of the assumed figures."""

from collections.abc import Callable
from math import hypot, log

from rackfabric.base.units import parse_share
from rackfabric.library.band import MODEL_ERROR, Errors
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.settings import Gpu
from rackfabric.workloads.llm.fitted import fitted

_MOST_NETWORK_SHARE = 0.99


def model_errors(
    cluster: Cluster,
    model: str,
    kind: str,
    kernels_s: Callable[[Gpu], float],
    network_share: float,
    of_transfers: Errors | None = None,
) -> Errors:
    """Return the errors of a time of some `kind`, such as "dense step".

    `kernels_s` times the kernels on a given GPU, and `network_share` is the share of the time spent waiting
    for transfers. `of_transfers` is what their errors do to the time. Without it, only the range of the
    scale-up efficiency counts.
    """
    if cluster.ideal:
        return {}
    network_share = min(max(network_share, 0.0), _MOST_NETWORK_SHARE)
    kernel_share, gpu = 1 - network_share, cluster.settings.gpu
    # The error on runs left out of the fit is split in two independent parts, which leaves its band as it
    # was. So it does not cancel between designs that wait for their networks for different times.
    low, high = (log(end) / hypot(kernel_share, network_share) for end in fitted()["bands"][kind])
    errors = {
        f"{MODEL_ERROR}: {kind} of {model}, {part}": (share * low, share * high)
        for part, share in (("kernels", kernel_share), ("transfers", network_share))
    }
    nominal_s = kernels_s(gpu)
    for key, figure in cluster.topology.figures.items():
        table, _, name = key.partition(".")
        if figure.range and table == "gpu":
            ends = (getattr(Gpu.model_validate({name: end}), name) for end in figure.range)
            first, second = (kernels_s(gpu.model_copy(update={name: end})) / nominal_s for end in ends)
            errors[key] = _of_a_part(kernel_share, first, second)
        elif figure.range and key == "scale_up.efficiency" and of_transfers is None:
            first, second = (cluster.settings.scale_up.efficiency / parse_share(end) for end in figure.range)
            errors[key] = _of_a_part(network_share, first, second)
    return errors | (of_transfers or {})


def _of_a_part(share: float, first: float, second: float) -> tuple[float, float]:
    """Return the changes in log(time) if a share of the time is multiplied by each of two factors."""
    return log(1 + share * (first - 1)), log(1 + share * (second - 1))
