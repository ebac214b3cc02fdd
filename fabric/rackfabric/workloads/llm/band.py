"""The error band of a model's figure: the errors on runs left out of the fit, widened by what is assumed."""

from collections.abc import Callable
from math import exp, hypot, log

from rackfabric.base.units import parse_share
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.gpu import Gpu
from rackfabric.workloads.llm.fitted import fitted


def band_factors(
    cluster: Cluster, kind: str, kernels_s: Callable[[Gpu], float], network_share: float
) -> tuple[float, float]:
    """Return the least and the most that measured / predicted time usually is. An ideal cluster is exact.

    `kernels_s` times the kernels on a GPU, and `network_share` of the time is spent waiting for transfers.
    Each figure that has a range moves its own part, as an independent error.
    """
    if cluster.ideal:
        return 1.0, 1.0
    gpu, settings = cluster.settings.gpu, cluster.settings
    usual_s, changes = kernels_s(gpu), [[log(end) for end in fitted()["bands"][kind]]]
    for key, figure in cluster.topology.figures.items():
        table, _, name = key.partition(".")
        if figure.range and table == "gpu":
            ends = (getattr(Gpu.model_validate({name: end}), name) for end in figure.range)
            ratios = [kernels_s(gpu.model_copy(update={name: end})) / usual_s for end in ends]
            changes.append([log(network_share + (1 - network_share) * ratio) for ratio in ratios])
        elif figure.range and key == "scale_up.efficiency":
            ratios = [settings.scale_up.efficiency / parse_share(end) for end in figure.range]
            changes.append([log(1 - network_share + network_share * ratio) for ratio in ratios])
    return exp(-hypot(*(min(*ends, 0) for ends in changes))), exp(hypot(*(max(*ends, 0) for ends in changes)))
