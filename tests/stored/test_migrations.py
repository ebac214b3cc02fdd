"""A stored figure keeps the meaning that it had in the release that wrote it."""

from pathlib import Path

import pytest
from pytest import approx

import rackfabric

# As `calibrate` wrote it when a ring's least gap between steps held at every size.
FITTED_RINGS = """format_version = 1
extends = "h100"

[library.network_ring_step]
value = "50 us"
status = "fitted"
source = "all_gather.log"

[library.bulk_network_ring_step]
value = "70 us"
status = "fitted"
source = "all_gather.log"
"""


def gap_us(path, protocol):
    """Return the time of one of the 63 steps of a ring on 64 ranks, less the bytes of the last."""
    settings = {"library": {"launch": "0 us", "ramp": "0 us", "nccl_algo": "ring", "nccl_proto": protocol}}
    [result] = rackfabric.bench(rackfabric.load_cluster(path, 8, settings=settings), "all-gather", "8 MiB")
    return (result.time_s - result.transfer_s / 63) / 63 * 1e6


@pytest.mark.parametrize(
    ("more", "gaps_us"), [("", [50, 70]), ("[library]\nnetwork_ring_growth = 4\n", [200, 200])]
)
def test_fitted_ring_steps_grow_with_the_channels_only_if_their_file_says_so(tmp_path, more, gaps_us):
    (path := Path(tmp_path, "fitted.toml")).write_text(FITTED_RINGS + more)
    assert [gap_us(path, protocol) for protocol in ("ll", "simple")] == approx(gaps_us)


def test_a_copy_of_a_preset_has_no_growth_either():
    copy = rackfabric.load_cluster(Path(__file__).parent / "1.1" / "init" / "helios.toml", 2)
    assert copy.settings.library.network_ring_growth == 1
