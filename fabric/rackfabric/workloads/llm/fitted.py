"""What was fitted to published training and serving runs, and the error bands that follow from the fit.

`benchmarks/llm_fit.py` writes `fitted.json`. The GPUs' own fitted efficiencies are in their presets.
"""

import json
from collections.abc import Callable
from functools import cache
from math import exp, hypot, log
from pathlib import Path
from typing import Any

from rackfabric.base.units import parse_share
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.settings import Gpu

FITTED_FILE = Path(__file__).with_name("fitted.json")
UNNAMED = "unnamed"  # stands for the training framework when the user names none


@cache
def fitted() -> dict[str, Any]:
    figures: dict[str, Any] = json.loads(FITTED_FILE.read_text(encoding="utf-8"))
    return figures


def slowness_of(software: str | None, trains_experts: bool = False) -> float:
    """Return the factor on kernel times of a training framework or an inference engine.

    Frameworks differ far more on mixtures of experts than on dense models, so each has a factor for both.
    """
    factors = fitted()["slowness with experts" if trains_experts else "slowness"]
    return float(factors.get("typical", 1.0) * factors.get(software, 1.0))


def band_factors(
    cluster: Cluster, kind: str, kernels_s: Callable[[Gpu], float], network_share: float
) -> tuple[float, float]:
    """Return the factors that turn a predicted time into the two ends of its error band.

    The band of each `kind` of figure comes from the errors on runs that were left out of the fit. Each
    assumed figure of the cluster that has a range widens it, as an independent error. `kernels_s` times the
    kernels on a given GPU, and `network_share` is the share of the time spent waiting for transfers.
    """
    if cluster.ideal:
        return 1.0, 1.0
    gpu, settings = cluster.settings.gpu, cluster.settings
    nominal_s = kernels_s(gpu)
    log_errors = [[log(end) for end in fitted()["bands"][kind]]]
    for key, figure in cluster.topology.figures.items():
        table, _, name = key.partition(".")
        if figure.range and table == "gpu":
            ends = (getattr(Gpu.model_validate({name: end}), name) for end in figure.range)
            ratios = [kernels_s(gpu.model_copy(update={name: end})) / nominal_s for end in ends]
            log_errors.append([log(network_share + (1 - network_share) * ratio) for ratio in ratios])
        elif figure.range and key == "scale_up.efficiency":
            ratios = [settings.scale_up.efficiency / parse_share(end) for end in figure.range]
            log_errors.append([log(1 - network_share + network_share * ratio) for ratio in ratios])
    below = hypot(*(min(*ends, 0) for ends in log_errors))
    above = hypot(*(max(*ends, 0) for ends in log_errors))
    return exp(-below), exp(above)
