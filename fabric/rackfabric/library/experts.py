"""What the kernels of expert-parallel libraries cost, such as DeepEP's and MORI's.

They bypass the collective library: a kernel posts to all its peers at once, so it pays nothing for each
peer, and it has no protocols. `benchmarks/experts_fit.py` fits their figures, and gives their usual error.
"""

import numpy as np

from rackfabric.collectives.names import COMBINE
from rackfabric.library.timing import BULK, Efficiency, HopCost, Mode
from rackfabric.topology.settings import Settings

# The range of measured / predicted time that holds four in five of the runs left out of the fit: of those in
# which the floors are a small share of the time, and of those in which they are a large one.
SMALL_SHARE, LARGE_SHARE = 0.1, 0.5
_FACTORS_IF_SMALL, _FACTORS_IF_LARGE = (0.88, 1.11), (0.59, 1.93)


def expert_kernel_cost(settings: Settings, exchange: str) -> Mode:
    """Return the costs of one dispatch or combine."""
    library, scale_out = settings.library, settings.scale_out
    return Mode(
        protocol=BULK,
        efficiency=Efficiency(
            settings.scale_up.efficiency * library.expert_efficiency,
            (scale_out.efficiency if scale_out else 1.0) * library.expert_network_efficiency,
        ),
        launch_s=library.combine_floor if exchange == COMBINE else library.dispatch_floor,
        step=HopCost(across_s=library.expert_network_floor),
        chunk_s=library.expert_chunk,
    )


def floor_share(mode: Mode, crosses: bool, time_s: float) -> float:
    """Return the share of one exchange's time that does not depend on its tokens."""
    return (mode.launch_s + (mode.step.across_s if crosses else 0.0)) / time_s


def usual_log_errors(share: float) -> tuple[float, float]:
    """Return the ends of the band at a `floor_share`. Libraries differ far more in floors than in rates."""
    ends = np.log([_FACTORS_IF_SMALL, _FACTORS_IF_LARGE]).T
    low, high = (float(np.interp(share, (SMALL_SHARE, LARGE_SHARE), end)) for end in ends)
    return low, high
