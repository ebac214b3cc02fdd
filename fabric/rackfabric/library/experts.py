"""What the kernels of expert-parallel libraries cost, such as DeepEP's and MORI's.

They bypass the collective library: a kernel posts to all its peers at once, so it pays nothing for each
peer, and it has no protocols. `benchmarks/experts_fit.py` fits their figures, and gives their usual error.
"""

from rackfabric.collectives.names import COMBINE
from rackfabric.library.timing import BULK, Efficiency, HopCost, Mode
from rackfabric.topology.settings import Settings

# The range of measured / predicted time that holds four in five of the runs left out of the fit.
USUAL_FACTORS = (0.65, 1.46)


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
