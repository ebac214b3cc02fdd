"""The errors of a language model's times: those left by the fit, and those of the assumed figures."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from math import hypot, log
from typing import NamedTuple

from rackfabric.base.units import parse_share
from rackfabric.library.band import MODEL_ERROR, Errors
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.settings import Gpu
from rackfabric.workloads.llm.fitted import fitted
from rackfabric.workloads.llm.shape import ModelShape

_MOST_NETWORK_SHARE = 0.99


class ModelKernels(NamedTuple):
    """Some kernels of a model. `time_s` times them on any GPU, and `work` holds all else that matters."""

    shape: ModelShape
    work: Hashable
    time_s: Callable[[Gpu], float]


def model_errors(
    cluster: Cluster,
    kind: str,
    kernels: ModelKernels,
    network_share: float,
    of_transfers: Errors | None = None,
) -> Errors:
    """Return the errors of a time of some `kind`, such as "dense step".

    `network_share` is the share of the time spent waiting for transfers, and `of_transfers` is what their
    errors do to the time. Without it, only the range of the scale-up efficiency counts.
    """
    if cluster.ideal:
        return {}
    network_share = min(max(network_share, 0.0), _MOST_NETWORK_SHARE)
    kernel_share, gpu = 1 - network_share, cluster.settings.gpu
    # The error on runs left out of the fit is split in two independent parts, which leaves its band as it
    # was. So it does not cancel between designs that wait for their networks for different times.
    low, high = (log(end) / hypot(kernel_share, network_share) for end in fitted()["bands"][kind])
    errors = {
        f"{MODEL_ERROR}: {kind} of {kernels.shape.name}, {part}": (share * low, share * high)
        for part, share in (("kernels", kernel_share), ("transfers", network_share))
    }
    nominal_s = _time_s(kernels, gpu)
    for key, figure in cluster.topology.figures.items():
        table, _, name = key.partition(".")
        if figure.range and table == "gpu":
            ends = (getattr(Gpu.model_validate({name: end}), name) for end in figure.range)
            first, second = (_time_s(kernels, gpu.model_copy(update={name: end})) / nominal_s for end in ends)
            errors[key] = _of_a_part(kernel_share, first, second)
        elif figure.range and key == "scale_up.efficiency" and of_transfers is None:
            first, second = (cluster.settings.scale_up.efficiency / parse_share(end) for end in figure.range)
            errors[key] = _of_a_part(network_share, first, second)
    return errors | (of_transfers or {})


def _time_s(kernels: ModelKernels, gpu: Gpu) -> float:
    known_s = _known_times_s(kernels.shape, kernels.work)
    if gpu not in known_s:
        known_s[gpu] = kernels.time_s(gpu)
    return known_s[gpu]


@lru_cache(maxsize=64)
def _known_times_s(shape: ModelShape, work: Hashable) -> dict[Gpu, float]:
    """A study's designs mostly differ in their networks alone, and so time the same kernels."""
    return {}


def _of_a_part(share: float, first: float, second: float) -> tuple[float, float]:
    """Return the changes in log(time) if a share of the time is multiplied by each of two factors."""
    return log(1 + share * (first - 1)), log(1 + share * (second - 1))
