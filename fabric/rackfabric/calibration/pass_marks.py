"""How slow a measurement may be and still pass. `acceptance`, `compare` and `diagnose` all read it here.

The error band holds most healthy clusters, but is no pass mark. A large test that one tier limits is
predicted far better than its band says, and small sizes vary with the test program far more.
"""

from collections.abc import Sequence

import numpy as np

from rackfabric.base.arrays import Ints
from rackfabric.calibration.sweeps import SIZE_CLASSES, size_class_numbers
from rackfabric.questions.curves import BenchResult
from rackfabric.topology.cluster import Cluster

ROUNDING = 0.98  # This allows for logs rounding their times, and cutting sizes to whole elements.
ONE_TIER_SHARE = 0.9  # of its expected rate, for a test that fills one tier
ANY_TEST_SHARE = 2 / 3  # for any other test that fills links
_FILLING_BYTES, _MOST_FIXED_SHARE = 0.99 * 2**31, 0.2
_FAR_OUT = {"medium": 4.0, "small": 10.0}  # times as long as predicted
_RINGS = ("all-reduce", "all-gather", "reduce-scatter")


def fills_links(result: BenchResult) -> bool:
    """Tell whether a test is so large that its time is that of moving its bytes."""
    return (
        result.size_bytes >= _FILLING_BYTES and result.transfer_s >= (1 - _MOST_FIXED_SHARE) * result.time_s
    )


def loads_one_tier(cluster: Cluster, collective: str, gpus: Ints, groups: Sequence[Sequence[int]]) -> bool:
    """Tell whether each group stays inside a domain, or is a ring with one GPU in each domain."""
    members = gpus[np.array(groups)] if len(groups) else gpus[None, :]
    crossings = np.diff(np.sort(cluster.domain[members], axis=1), axis=1) > 0
    if not crossings.any():
        # On part of a mesh or a PCIe tree, the library's choice of paths sets the rate.
        rack, is_switched = cluster.settings.rack, cluster.settings.scale_up.design == "switched"
        is_regular = is_switched or bool(rack and members.shape[1] == rack.gpus)
        return is_regular and collective in (*_RINGS, "all-to-all")
    if cluster.settings.routing.scale_out == "ecmp" and (nics := cluster.wiring.scale_out):
        leaves = nics.upper[members, 0]
        if (leaves != leaves[:, :1]).any():
            return False  # Which flows collide is luck.
    return bool(crossings.all()) and collective in _RINGS


def slowest_allowed_s(result: BenchResult, is_one_tier: bool) -> float:
    if result.time_high_s <= result.time_s:  # An ideal prediction has no band.
        return result.time_s / ROUNDING
    beyond_band_s = result.time_high_s / ONE_TIER_SHARE
    if fills_links(result):
        return (
            result.time_s / ONE_TIER_SHARE
            if is_one_tier
            else min(beyond_band_s, result.time_s / ANY_TEST_SHARE)
        )
    size_class = SIZE_CLASSES[size_class_numbers(np.array([result.size_bytes]))[0]]
    # One healthy row in ten is beyond the band, so a verdict leaves as much room again.
    return max(
        beyond_band_s, result.time_high_s**2 / result.time_s, _FAR_OUT.get(size_class, 1) * result.time_s
    )
