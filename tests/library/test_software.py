"""Today's libraries and tuned ones. The expected values are hand arithmetic, or NCCL's and RCCL's rules."""

from pathlib import Path

import pytest
from pytest import approx

import rackfabric
from rackfabric import InputError, NoAnswerError, load_cluster
from rackfabric.collectives.names import COLLECTIVES
from rackfabric.library.interface import library_of

MIB = 2**20

PRESETS = Path(__file__).parents[2] / "topologies"


def one(name, racks, collective, size="1 GB", ranks=None, **options):
    return rackfabric.bench(load_cluster(name, racks, **options), collective, size, ranks=ranks)[0]


@pytest.mark.parametrize(
    ("name", "software", "expected"),
    [
        ("helios", "tuned", ("tuned", "all", "balanced", "dma")),
        ("helios", None, ("today", "rccl", "rails", "compute-units")),
        ("vera-rubin-nvl72", None, ("today", "nccl", "rails", "compute-units")),
        ("h100", None, ("today", "nccl", "rails", "compute-units")),
        ("mi355x", "tuned", ("tuned", "all", "balanced", "dma")),
    ],
)
def test_software_sets_algorithms_relaying_and_the_mover(name, software, expected):
    settings = load_cluster(name, software=software).settings
    assert (
        settings.software,
        settings.library.algorithms,
        settings.relay,
        settings.gpu.data_mover,
    ) == expected


def test_a_setting_beside_the_software_wins():
    assert load_cluster(software="today", settings={"routing.relay": "never"}).settings.relay == "never"


@pytest.mark.parametrize(
    ("name", "software", "settings", "library"),
    [
        ("helios", None, {}, "Rccl"),
        ("helios", "tuned", {"library.today": "nccl"}, "Tuned"),
        ("helios", "today", {"library.today": "nccl"}, "Nccl"),
        ("h100", None, {"library.today": "RCCL"}, "Rccl"),
        ("h100", None, {"library.software": "today", "library.today": "rccl"}, "Rccl"),
        ("h100", None, {"library.algorithms": "nccl", "library.today": "rccl"}, "Nccl"),
        ("h100", "tuned", {"library.algorithms": "rccl"}, "Rccl"),
        ("mi300x", "tuned", {"library.software": "today"}, "Rccl"),
    ],
)
def test_the_three_settings_choose_one_library(name, software, settings, library):
    cluster = load_cluster(name, software=software, settings=settings)
    assert type(library_of(cluster)).__name__ == library


@pytest.mark.parametrize("key", ["library.software", "library.today", "library.algorithms"])
def test_an_unknown_library_is_refused_under_the_key_that_names_it(key):
    with pytest.raises(InputError, match=f"{key}.*gloo"):
        load_cluster("h100", settings={key: "gloo"})


@pytest.mark.parametrize("ideal", [False, True])
def test_a_setting_that_the_library_ignores_gets_a_note(ideal):
    def notes(name, settings):
        return " ".join(library_of(load_cluster(name, settings=settings, ideal=ideal)).notes_on_settings())

    assert "no effect on tuned software" in notes(
        "helios", {"library.software": "tuned", "library.nccl_algo": "ring"}
    )
    assert not notes("h100", {"library.nccl_algo": "ring"})
    assert "overrides" in notes("h100", {"library.software": "today", "library.algorithms": "all"})


def test_bench_names_its_software_and_shows_the_others_time(cli):
    command = ("bench", "all-gather", "--size", "1GB", "--racks", "4")
    [tuned], [today] = (
        cli(*command, *more, "--format", "json").json["results"] for more in (("--software", "tuned"), ())
    )
    assert (tuned["software"], today["software"]) == ("tuned", "today")
    assert tuned["other_software_time_s"] == today["time_s"] > tuned["time_s"]
    assert today["other_software_time_s"] == tuned["time_s"]
    assert "Predicted for today's software" in cli(*command).out


@pytest.mark.parametrize("path", sorted(PRESETS.glob("*.toml")), ids=lambda path: path.stem)
def test_every_preset_runs_todays_software(path):
    assert load_cluster(path.stem).settings.software == "today"


def test_compared_systems_all_get_the_same_software():
    systems = [{"label": name, "topology": name} for name in ("helios", "gb300-nvl72")]
    study = {"bench": [{"collective": "all-gather", "size": "1 GB"}], "vary": {"system": systems}}
    assert [row["software"] for row in rackfabric.sweep(study, workers=1)] == ["today", "today"]


@pytest.mark.parametrize(("name", "racks"), [("helios", 2), ("h100", 4), ("mi355x", 8), ("polaris", 4)])
@pytest.mark.slow
def test_tuned_software_is_never_slower_at_large_sizes(name, racks):
    today, tuned = (load_cluster(name, racks, software=software) for software in ("today", "tuned"))
    for collective in COLLECTIVES:
        for old, new in zip(
            *(rackfabric.bench(c, collective, "64MiB,8GiB") for c in (today, tuned)), strict=True
        ):
            assert new.time_s <= 1.02 * old.time_s, collective


def test_pxn_scatters_through_all_the_roots_nics_and_a_dead_one_is_no_gain():
    # 24 of 32 pieces leave the root's server, over 8 NICs of 50 GB/s or through NVLink at 450 GB/s.
    healthy = one("h100", 4, "scatter")
    assert 31 / 32 * 1e9 / 450e9 < healthy.time_s < 0.2 * 24 / 32 * 1e9 / 50e9
    assert one("h100", 4, "scatter", fail="rack0/gpu0/nic0").time_s > healthy.time_s
    assert one("h100", 4, "scatter", settings={"library.pxn_from_ranks": 0}).time_s > 24 / 32 * 1e9 / 50e9


def test_a_gpu_without_a_nic_doubles_the_load_on_one_neighbours():
    healthy, dead = (one("h100", 4, "all-to-all", fail=fail) for fail in ([], "rack0/gpu0/nic0"))
    assert dead.transfer_s == approx(2 * healthy.transfer_s, rel=0.01)


@pytest.mark.parametrize(("ranks", "algorithm"), [(32, "in-switch"), (36, "ring")])
def test_nvls_gathers_on_up_to_32_ranks_and_reduces_on_any_number(ranks, algorithm):
    forced = {"library.nccl_algo": "allgather:nvls" if ranks <= 32 else ""}
    assert one("gb200-nvl72", 1, "all-gather", ranks=ranks, settings=forced).algorithm == algorithm
    assert one("gb200-nvl72", 1, "all-reduce", "8 GiB").algorithm == "in-switch"


def test_rccl_takes_its_direct_kernels_only_up_to_their_limit():
    assert [one("mi300x", 1, "all-reduce", size).algorithm for size in (8 * MIB, 16 * MIB)] == [
        "direct",
        "ring",
    ]
    sizes = (256 * MIB, 512 * MIB)
    assert [one("helios", 1, "all-gather", s, software="today").algorithm for s in sizes] == [
        "direct",
        "ring",
    ]


def test_rccl_gathers_hierarchically_from_8_servers_and_at_small_sizes():
    found = [
        one("mi300x", nodes, "all-gather", size * MIB).algorithm
        for nodes, size in ((4, 32), (8, 32), (8, 64))
    ]
    assert found == ["ring", "hierarchical", "ring"]


def test_pat_serves_one_rank_a_server_at_small_sizes():
    assert one("h100", 64, "all-gather", "64 KiB", ranks=64).variant == "PAT"
    assert one("h100", 64, "all-gather", "64 KiB", ranks=128).algorithm == "ring"


def test_before_version_2_30_a_peer_gets_fewer_channels_as_peers_multiply():
    # Together AI's B200 cluster gives 44, 26 and 15 GB/s on 4, 8 and 16 servers.
    old = {"library.version": "2.29.7"}
    rates = [one("b200", nodes, "send-recv", "8 GiB", settings=old).busbw_bytes_per_s for nodes in (4, 8, 16)]
    assert rates == approx([44e9, 26e9, 15e9], rel=0.12)


def test_sharp_holds_its_published_rate_at_every_scale():
    for nodes in (4, 64):  # Together AI measured 542 to 545 GB/s.
        result = one("b200", nodes, "all-reduce", "8 GiB", settings={"scale_out.in_switch_reduction": True})
        assert result.busbw_bytes_per_s == approx(543e9, rel=0.05)


def test_forced_algorithms_and_protocols_are_followed_or_refused():
    result = one(
        "h100", 4, "all-reduce", settings={"library.nccl_algo": "Tree", "library.nccl_proto": "LL128"}
    )
    assert (result.algorithm, result.protocol) == ("tree", "LL128")
    with pytest.raises(InputError, match="leave no way to run this all-gather"):
        one("h100", 4, "all-gather", settings={"library.nccl_algo": "tree"})


def run_with_dying_nic(software="today", start="0 s", **fault):
    steps = [{"compute": "2 s"}, {"collective": "all-to-all", "size": "1 GB"}]
    scenario = {
        "cluster": {"topology": "h100", "racks": 2, "software": software},
        "job": [{"start": start, "steps": steps}],
        "fault": [{"fail": "rack0/gpu0/nic0", "at": "1 s", **fault}],
    }
    return rackfabric.run(scenario).jobs[0]


def test_a_nic_that_dies_mid_run_stalls_the_job_for_30_s_and_stops_it():
    with pytest.raises(NoAnswerError, match=r"at 31.1 s: .*retries for 30.1 s"):
        run_with_dying_nic()
    assert run_with_dying_nic(repair="6 s").time_s == approx(1 + 2 * 4.3, abs=0.02)
    for job in (
        run_with_dying_nic("tuned"),
        run_with_dying_nic(start="5 s"),
        run_with_dying_nic(reroute_delay="1 s"),
    ):
        assert job.time_s == approx(2, abs=0.05)
