"""The shipped presets against their vendors' figures and published measurements."""

import pytest

import rackfabric
from rackfabric.base.files import shipped
from rackfabric.calibration.refit import (
    AMD_PARAMETERS,
    AMPERE,
    BLACKWELL,
    COPIED_FIGURES,
    HOPPER,
    INSTINCT,
    NETWORK_PARAMETERS,
    NVIDIA_PARAMETERS,
    shipped_figures,
)
from rackfabric.cost.materials import count_parts
from rackfabric.topology.presets import is_label, read_topology

PARAMETERS = (*NVIDIA_PARAMETERS, *AMD_PARAMETERS, *NETWORK_PARAMETERS)

# GPUs in a domain, scale-up GB/s and scale-out Gb/s for one GPU, HBM GB, and BF16 TFLOP/s.
SYSTEMS = {
    "helios": (72, 1800, 2400, 432, 5030),
    "mi355x": (8, 535.5, 400, 288, 2500),
    "mi300x": (8, 448, 400, 192, 1300),
    "vera-rubin-nvl72": (72, 36 * 41.67, 1600, 288, 4000),
    "gb300-nvl72": (72, 900, 800, 288, 2500),
    "gb200-nvl72": (72, 900, 400, 186, 2500),
    "b200": (8, 900, 400, 180, 2250),
    "h200": (8, 450, 400, 141, 989),
    "h100": (8, 450, 400, 80, 989),
    "h800": (8, 200, 400, 80, 989),
    "a100": (8, 300, 200, 80, 312),
    "polaris": (4, 300, 200, 40, 312),
    "gh200": (4, 450, 200, 96, 989),
    "b300": (8, 900, 800, 288, 2250),
    "mi325x": (8, 448, 400, 256, 1300),
    # With all pairs sending, a PCIe switch's link to the host carries 12 pairs, and a GPU sends to 7.
    "rtx-pro-6000": (8, 46 * 7 / 12, 400, 96, 504),
    "l40s": (8, 23 * 7 / 12, 200, 48, 362),
}


def one(name, collective, size="16 GiB", racks=1, ranks=None, **keywords):
    return rackfabric.bench(rackfabric.load_cluster(name, racks, **keywords), collective, size, ranks=ranks)[
        0
    ]


@pytest.mark.parametrize("name", SYSTEMS)
def test_a_preset_has_its_vendors_rates(name):
    gpus, scale_up, scale_out, hbm, flops = SYSTEMS[name]
    cluster = rackfabric.load_cluster(name)
    assert cluster.gpus == gpus
    assert (cluster.settings.gpu.hbm_capacity, cluster.settings.gpu.bf16_flops) == (hbm * 1e9, flops * 1e12)
    assert one(name, "all-to-all", ideal=True).busbw_bytes_per_s == pytest.approx(scale_up * 1e9)
    across = one(name, "send-recv", racks=2, ranks=2, ideal=True)
    assert across.busbw_bytes_per_s == pytest.approx(scale_out * 1e9 / 8)


@pytest.mark.parametrize("name", shipped.names("topologies"))
def test_every_figure_says_where_it_comes_from(name):
    for key, figure in read_topology(name).figures.items():
        assert is_label(key) or (figure.status != "user" and figure.source), key


@pytest.mark.parametrize("name", ["b300", "mi325x", "l40s", "rtx-pro-6000"])
def test_a_preset_without_sweeps_says_so_and_has_its_own_price(name):
    cluster = rackfabric.load_cluster(name, 2)
    efficiency = cluster.topology.figures["scale_up.efficiency"]
    assert "sweep was fitted" in cluster.settings.caveat
    assert efficiency.status == "assumed" and efficiency.range
    gpus = rackfabric.describe(cluster).materials.items[-1]
    assert gpus.power_w and gpus.price_range


@pytest.mark.parametrize(("name", "most", "nics"), [("polaris", 560, 2), ("gh200", 2688, 4)])
@pytest.mark.slow
def test_a_real_machine_builds_at_any_size(name, most, nics):
    for nodes in (*range(1, most, most // 40), most):
        assert count_parts(rackfabric.load_cluster(name, nodes)).nics == nodes * nics


def fitted_keys(name):
    of_other_fits = ("gpu.", "library.expert_", "library.dispatch_", "library.combine_")
    figures = shipped_figures(name).items()
    return {key for key, figure in figures if figure.status == "fitted" and not key.startswith(of_other_fits)}


@pytest.mark.parametrize("name", COPIED_FIGURES)
def test_unmeasured_hardware_borrows_its_library_and_says_so(name):
    lender, own = COPIED_FIGURES[name]
    figures, lent = shipped_figures(name), shipped_figures(lender)
    borrowed = {p.key for p in PARAMETERS if lender in p.scope and not p.scales} - set(own)
    assert borrowed
    for key in borrowed:
        assert (figures[key].value, figures[key].status) == (lent[key].value, "assumed"), key
    assert name == "uec" or figures["caveat"].value.startswith("No ")


@pytest.mark.parametrize("name", [*AMPERE, *HOPPER, *BLACKWELL, *INSTINCT])
def test_the_figures_marked_fitted_are_those_of_the_fit_and_they_are_few(name):
    own = {p.key for p in PARAMETERS if name in p.scope and not p.scales}
    assert fitted_keys(name) == own | fitted_keys(read_topology(name).settings().scale_out.transport)
    assert len(fitted_keys(name)) <= 20


def test_vera_rubin_has_the_rates_of_its_first_production_system_and_those_of_its_launch_in_range():
    cluster = rackfabric.load_cluster("vera-rubin-nvl72")
    settings, figures = cluster.settings, cluster.topology.figures
    assert 72 * 36 * 2 * settings.scale_up.link_rate == pytest.approx(216e12, rel=0.001)
    assert 72 * settings.gpu.hbm_rate == pytest.approx(1400e12, rel=0.003)
    assert (figures["scale_up.link_rate"].range[1], figures["gpu.hbm_rate"].range[1]) == (
        "50 GB/s",
        "22 TB/s",
    )


def test_helios_moves_3_2_terabytes_a_second_both_ways_in_a_rack():
    assert 2 * one("helios", "send-recv", "16 GB", ranks=2).algbw_bytes_per_s == pytest.approx(
        3.2e12, rel=0.02
    )


def test_one_helios_nic_moves_190_gigabytes_a_second_both_ways():
    result = one("helios", "send-recv", "16 GB", racks=2, ranks=2, settings={"scale_out.nics_per_gpu": 1})
    assert 2 * result.algbw_bytes_per_s == pytest.approx(190e9, rel=0.02)


@pytest.mark.parametrize("link_mb", [13.5, 18, 35, 70, 140, 278, 555])
def test_helios_follows_amds_four_gpu_all_to_all(link_mb):
    result = one("helios", "all-to-all", link_mb * 1e6 * 4 / 3, ranks=4)
    assert result.time_s == pytest.approx(35e-6 + link_mb * 1e6 / 1592e9, rel=0.1)


# From Stas Bekman's Machine Learning Engineering, which informs the priors but is no fitted sweep.
@pytest.mark.parametrize(
    ("name", "collective", "size", "racks", "ranks", "busbw"),
    [
        ("h200", "all-reduce", "16 GiB", 1, 8, 480.0),
        ("h200", "all-gather", "16 GiB", 1, 8, 361.4),
        ("b200", "all-reduce", "8 GiB", 1, 8, 838.0),
        ("b200", "all-reduce", "16 GiB", 4, 32, 381.8),
        ("mi300x", "all-reduce", "4 GiB", 1, 8, 312.9),
        ("mi300x", "all-reduce", "4 GiB", 1, 2, 47.7),
    ],
)
def test_plateaus_match_published_ones(name, collective, size, racks, ranks, busbw):
    assert one(name, collective, size, racks, ranks).busbw_bytes_per_s == pytest.approx(busbw * 1e9, rel=0.08)


def test_eight_h100s_beat_their_links_but_four_do_not():
    eight, four = one("h100", "all-reduce"), one("h100", "all-reduce", ranks=4)
    assert (eight.algorithm, eight.busbw_bytes_per_s > 450e9) == ("in-switch", True)
    assert four.busbw_bytes_per_s == pytest.approx(367e9, rel=0.03)


def test_two_servers_report_more_than_their_nics_carry_but_sixteen_do_not():
    two, sixteen = (one("h100", "all-reduce", racks=racks).busbw_bytes_per_s for racks in (2, 16))
    assert two > 8 * 50e9 > sixteen


@pytest.mark.parametrize("ranks", [2, 4])
def test_part_of_a_mesh_gets_only_its_own_links(ranks):
    part, whole = (one("mi355x", "all-reduce", ranks=n).busbw_bytes_per_s for n in (ranks, 8))
    assert part / whole == pytest.approx((ranks - 1) / 7, rel=0.05)
