"""The library's costs, on a cluster of round figures so that each can be worked out by hand."""

import numpy as np
import pytest

import rackfabric
from rackfabric.collectives.catalog import BUILDERS
from rackfabric.engine.planning.planner import Planner
from rackfabric.jobs.tasks import Collective
from rackfabric.library import timing

US = 1e-6
PLAIN = """
rack.gpus = 8
scale_up = { switches = 1, links_per_switch = 1, link_rate = "100 GB/s", in_switch_reduction = true }
scale_out = { nic_rate = "10 GB/s" }
"""


@pytest.fixture
def timed(tmp_path):
    (tmp_path / "plain.toml").write_text(PLAIN)

    def run(collective, size, algorithm, library, racks=1, ranks=None, gpus=8):
        settings = {"library": library, "rack.gpus": gpus}
        cluster = rackfabric.load_cluster(tmp_path / "plain.toml", racks, settings=settings)
        return rackfabric.bench(cluster, collective, size, algorithm=algorithm, ranks=ranks)[0]

    return run


def test_a_ring_pays_the_launch_once_and_every_step(timed):
    result = timed("all-reduce", "8 MB", "ring", {"launch": "10 us", "scale_up_step": "2 us"})
    assert result.time_s == pytest.approx((10 + 14 * 2 + 140) * US)  # 14 MB at 100 GB/s


def test_a_ring_that_leaves_the_server_pays_more_for_local_steps_and_loses_bandwidth(timed):
    library = {"scale_out_step": "10 us", "network_ring_step": "1 us", "two_network_efficiency": 0.5}
    library["network_ring_growth"] = 4  # As in the presets, so that NCCL's own ring is the slower.
    # The longest way of 15 hops leaves the first server and comes back to it.
    assert timed("all-gather", 0, "ring", library, racks=2).time_s == pytest.approx((13 + 2 * 10) * US)
    # 15 MB leave each server, over 8 NICs at half of 10 GB/s.
    assert timed("all-gather", "16 MB", "ring", library, racks=2).transfer_s == pytest.approx(375 * US)


def test_the_low_latency_protocol_wins_until_its_lost_bandwidth_costs_more(timed):
    # 7 steps save 35 us, and half the rate costs that at 4 MB.
    library = {"scale_up_step": "6 us", "low_latency_scale_up_step": "1 us", "low_latency_efficiency": 0.5}
    small, large = (timed("all-gather", size, "ring", library) for size in ("3.2 MB", "4.8 MB"))
    assert (small.protocol, small.time_s) == ("low-latency", pytest.approx((7 + 56) * US))
    assert (large.protocol, large.time_s) == ("bulk", pytest.approx((42 + 42) * US))


def test_the_ramp_grows_as_the_root_of_the_transfer(timed):
    assert timed("send-recv", "90 MB", "direct", {"ramp": "4 us"}).time_s == pytest.approx((900 + 60) * US)


def test_copying_the_own_piece_weighs_most_on_few_ranks(timed):
    two, eight = (timed("all-gather", "8 MB", "ring", {"own_piece_cost": 0.5}, ranks=n) for n in (2, 8))
    assert (two.time_s, eight.time_s) == pytest.approx((1.5 * 40 * US, 7.5 * 10 * US))


def test_an_exchange_pays_for_each_further_peer(timed):
    library = {"scale_up_message": "1 us", "scale_out_message": "3 us"}
    assert timed("all-to-all", 0, "direct", library, racks=2).time_s == pytest.approx((7 + 7 * 3) * US)
    pair, eight = (
        timed("all-to-all", "8 MB", "direct", {"exchange_efficiency": 0.7}, ranks=n) for n in (2, 8)
    )
    assert (pair.time_s, eight.time_s) == pytest.approx((40 * US, 100 * US))


def test_in_switch_reduction_loses_a_share_for_each_doubling_past_a_server(timed):
    library = {"in_switch_efficiency": 0.75, "in_switch_scaling": 0.5, "in_switch_step": "10 us"}
    # A rank sends its buffer and its reduced share: 9 MB of 8, and 33 MB of 32.
    assert timed("all-reduce", "8 MB", "in-switch", library).time_s == pytest.approx((20 + 120) * US)
    assert timed("all-reduce", "32 MB", "in-switch", library, gpus=32).transfer_s == pytest.approx(1760 * US)


def test_nccls_tree_is_a_chain_inside_a_server(timed):
    steps = {"scale_up_step": "1 us", "scale_out_step": "10 us"}
    for algorithms, inside in (("all", 3), ("nccl", 7)):
        result = timed("all-reduce", 0, "tree", steps | {"algorithms": algorithms}, racks=4)
        assert result.time_s == pytest.approx(2 * (inside + 2 * 10) * US)


@pytest.mark.parametrize(
    ("name", "racks", "collective", "expected"),
    [
        ("h100", 1, "all-reduce", {"ring", "tree", "in-switch"}),
        ("h100", 4, "all-reduce", {"ring", "tree", "in-switch"}),
        ("h100", 4, "all-gather", {"ring"}),
        ("h100", 4, "all-to-all", {"direct"}),
        ("h100", 4, "broadcast", {"ring"}),
        ("a100", 1, "all-reduce", {"ring", "tree"}),
        ("gb200-nvl72", 2, "all-reduce", {"ring", "tree", "in-switch"}),
        ("mi300x", 1, "all-gather", {"ring", "direct"}),
    ],
)
def test_auto_keeps_to_the_algorithms_that_the_library_has(name, racks, collective, expected):
    planner = Planner(rackfabric.load_cluster(name, racks))
    gpus = np.arange(planner.cluster.gpus)
    assert {
        form.algorithm for form, _ in planner.forms(Collective(collective, gpus[None], 1.0), gpus)
    } == expected


def test_an_algorithm_that_the_library_lacks_still_runs_by_name():
    cluster = rackfabric.load_cluster("h100", 2)
    assert rackfabric.bench(cluster, "all-gather", algorithm="hierarchical")[0].algorithm == "hierarchical"


@pytest.mark.parametrize(("name", "ideal"), [("helios", False), ("vera-rubin-nvl72", False), ("h100", True)])
def test_with_every_algorithm_allowed_auto_is_the_fastest(name, ideal):
    cluster, sizes = rackfabric.load_cluster(name, 3, software="tuned", ideal=ideal), "1KiB,1MiB,64MiB,4GiB"

    def times_s(algorithm):
        return [
            r.time_s for r in rackfabric.bench(cluster, "all-reduce", sizes, algorithm=algorithm, ranks=24)
        ]

    names = [a for a in BUILDERS["all-reduce"] if a != "in-switch" or name != "helios"]
    assert times_s("auto") == pytest.approx(np.min([times_s(algorithm) for algorithm in names], axis=0))


@pytest.mark.parametrize("name", ["helios", "h100", "mi355x"])
def test_latency_is_never_below_the_softwares_and_the_time_rises_with_size(name):
    planner = Planner(rackfabric.load_cluster(name, 3))
    gpus, sizes = planner.cluster.spread_ranks(12), np.append(0, np.logspace(0, 11, 23))
    for collective in BUILDERS:
        for form, schedule in planner.forms(Collective(collective, np.arange(12)[None], 1.0), gpus):
            for protocol in planner.library.protocols(form):
                mode = planner.library.cost(form, protocol)
                for phase in schedule.phases:
                    time = timing.phase_time(mode, planner.routes.plain(phase), sizes)
                    assert time.latency_s.min() >= timing.software_latency_s(mode, phase) * (1 - 1e-9) > 0
                    assert (np.diff(time.total_s) > 0).all()


def test_ideal_costs_nothing():
    [result] = rackfabric.bench(rackfabric.load_cluster("h100", ideal=True), "all-gather", "3.6 GB")
    assert (result.launch_s, result.latency_s, result.time_s) == (0, 0, pytest.approx(7e-3))
