"""A figure's kind comes from its field's type, whatever its name."""

import pytest

from rackfabric import load_cluster
from rackfabric.topology.settings import figure_kind, transfer_figures


@pytest.mark.parametrize(
    ("key", "kind"),
    [
        ("library.ramp", "time"),
        ("library.retry_interval", "time"),
        ("scale_out.nic_latency", "time"),
        ("library.ll128_efficiency", "efficiency"),
        ("gpu.hbm_efficiency", "efficiency"),
        ("scale_out.efficiency", "efficiency"),
        ("library.own_piece_cost", "share"),
        ("library.in_switch_scaling", "share"),
        ("scale_up.link_rate", "rate"),
        ("library.direct_all_reduce_limit", None),
        ("rack.gpus", None),
        ("harness", None),
    ],
)
def test_a_figures_kind(key, kind):
    assert figure_kind(key) == kind


def test_transfer_figures_are_the_costs_that_the_cluster_has():
    h100, torus = (transfer_figures(load_cluster(name).settings) for name in ("h100", "tpu-v5p"))
    assert {"library.launch", "library.ll128_efficiency", "scale_out.efficiency"} <= h100.keys()
    assert not {"library.retry_interval", "library.band_share", "gpu.hbm_efficiency"} & h100.keys()
    assert not {"library.ll128_efficiency", "scale_out.efficiency"} & torus.keys()
