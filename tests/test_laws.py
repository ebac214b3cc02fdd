"""No fault and no less hardware saves time, unless the answer names the mechanism. On every preset."""

from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

from rackfabric import InputError, Job, NoAnswerError, bench, load_cluster, plan, run, simulate, sweep
from rackfabric.collectives.names import COLLECTIVES
from rackfabric.engine.planning.planner import Planner
from rackfabric.questions.curves import time_alone_s
from rackfabric.topology.presets import read_topology
from random_clusters import pick

PRESETS = sorted(path.stem for path in (Path(__file__).parents[1] / "topologies").glob("*.toml"))
RATIO, DESIGN = "scale_out.oversubscription", "scale_out.design"
preset = cache(read_topology)


def worse_clusters(name, racks, settings, gpu):
    """Yield the cluster with each of some faults, and with less of some hardware."""
    cluster = load_cluster(preset(name), racks, settings=settings)
    part, up, out = cluster.wiring.node_name(gpu), cluster.settings.scale_up, cluster.settings.scale_out
    for dead in (f"{part}/nic0", f"{part}/link0", "plane0/spine0", "scale-up-links@10%"):
        with suppress(InputError):  # Not every preset has every part.
            yield cluster.damaged([dead])
    for slow in (f"{part}/nic0", "scale-up-links@1", "scale-out-links@10%"):
        with suppress(InputError):
            yield cluster.damaged(degrade={slow: 0.5})
    less = [{"scale_up.link_rate": f"{up.link_rate / 2} B/s"}]
    if out:
        less += [
            {RATIO: "7:1"},
            {"scale_out.nic_rate": f"{out.nic_rate / 2} B/s"},
            {"scale_out.nics_per_gpu": 1},
        ]
    for change in less:
        yield load_cluster(preset(name), racks, settings=settings | change)


@pytest.mark.parametrize(
    ("name", "software"),
    [*((name, "today") for name in PRESETS), *((name, "tuned") for name in PRESETS[::3])],
)
def test_a_gain_has_a_named_mechanism(name, software):
    rng = np.random.default_rng([PRESETS.index(name), software == "today"])
    racks, settings = 1, {"library.software": software}
    if preset(name).settings().scale_out:
        racks = 2 if preset(name).settings().rack.gpus > 8 else pick(rng, 2, 3, 5)
        settings |= {DESIGN: pick(rng, "rail-optimized", "fat-tree"), RATIO: pick(rng, "1:1", "4:1")}
    cluster = load_cluster(preset(name), racks, settings=settings)
    collective, size_bytes = pick(rng, *COLLECTIVES[:-1]), pick(rng, 2**12, 2**20, 2**24, 2**30)
    gpus = cluster.spread_ranks(min(pick(rng, 2, 8, 8) * racks, cluster.gpus))

    def time_s(on):
        return time_alone_s(Planner(on), collective, size_bytes, "auto", gpus)

    healthy_s = time_s(cluster)
    assert time_s(cluster.with_software("tuned")) <= healthy_s * (1 + 1e-9)
    for worse in worse_clusters(name, racks, settings, int(pick(rng, *gpus))):
        with suppress(NoAnswerError):
            # Balancing stops within 2% of the best routes.
            if time_s(worse) < healthy_s * (0.98 if software == "tuned" else 1 - 1e-3):
                results = bench(worse, collective, size_bytes, ranks=len(gpus))
                answer = results.answer
                assert "NIC" in answer.cost_of_faults or "fewer hops" in " ".join(answer.warnings)


def test_a_dead_nic_that_moves_a_send_off_the_spines_says_so():
    cluster = load_cluster("gh200", 4, settings={DESIGN: "rail-optimized", RATIO: "4:1"})
    assert (
        "neighbour's NIC"
        in bench(cluster.damaged(["rack0/gpu3/nic0"]), "send-recv", "1GB").answer.cost_of_faults
    )
    assert (
        "neighbour"
        not in bench(cluster.damaged(["rack0/gpu1/link0"]), "send-recv", "1GB").answer.cost_of_faults
    )


def test_a_rail_only_fabric_says_that_it_forces_relays():
    def warnings(design):
        return " ".join(
            bench(load_cluster("mi300x", 4, settings={DESIGN: design}), "scatter", "1GB").answer.warnings
        )

    assert "Rail-only wiring forces" in warnings("rail-only") and "Rail-only" not in warnings("fat-tree")


@pytest.mark.parametrize("key", ["scale_up.link_rate", "scale_out.nic_rate"])
def test_a_tuner_that_picks_better_on_slower_links_is_named_by_every_command(key):
    full, (table, name) = load_cluster("b300", 2), key.split(".")
    rate = getattr(getattr(full.settings, table), name)
    fast, slow = (
        bench(on, "all-gather", "16MiB")
        for on in (full, load_cluster("b300", 2, settings={key: f"{rate / 2} B/s"}))
    )
    assert slow[0].time_s < fast[0].time_s
    forced = load_cluster("b300", 2, settings={"library.nccl_proto": "LL128"})
    forced = bench(forced, "all-gather", "16MiB")
    assert forced[0].time_s <= slow[0].time_s and not forced.answer.warnings
    [note] = fast.answer.warnings
    assert f"ring (LL128) is predicted to take {1 - forced[0].time_s / fast[0].time_s:.0%} less" in note
    job = {"steps": [{"collective": "all-gather", "size": "16MiB"}]}
    study = {"cluster": {"topology": "b300", "racks": 2}, "job": [job]}
    assert note in run(study).answer.warnings
    swept = sweep(study | {"vary": {key: [f"{rate} B/s", f"{rate / 2} B/s"]}}, workers=1)
    assert sum(note in warning for warning in swept.answer.warnings) == 1


def test_slower_nvlink_gives_a_ring_no_more_channels():
    full = load_cluster("b200", 5)
    half = load_cluster(
        "b200", 5, settings={"scale_up.link_rate": f"{full.settings.scale_up.link_rate / 2} B/s"}
    )
    for size_bytes in (2**20, 2**24, 2**28):
        fast_s, slow_s = (
            time_alone_s(Planner(on), "reduce", size_bytes, "auto", np.arange(40)) for on in (full, half)
        )
        assert fast_s <= slow_s


@pytest.mark.parametrize(
    ("cluster", "work", "vary", "words"),
    [
        (("mi300x", 4), ("scatter", "1GB", 32), {DESIGN: ["fat-tree", "rail-only"]}, "rail-only: Rail-only"),
        (("b200", 40), ("reduce", 4096, 40), {RATIO: ["1:1", "4:1"]}, "4:1: Fewer uplinks"),
    ],
)
def test_studies_say_why_the_cheaper_fabric_wins(cluster, work, vary, words):
    study = {
        "cluster": dict(zip(("topology", "racks"), cluster, strict=True)),
        "bench": [dict(zip(("collective", "size", "ranks"), work, strict=True))],
        "vary": vary,
    }
    swept = sweep(study, workers=1)
    assert swept[1]["time_s"] < swept[0]["time_s"]
    for result in (swept, plan(study | {"plan": {"contenders": 0}}, workers=1)):
        assert sum(words in warning for warning in result.answer.warnings) == 1


def test_a_chain_pays_for_a_spine_only_where_it_crosses_one():
    # At 1:1 a rail's 40 servers are on two leaves, and at 4:1 on one. So one hop of 39 crosses a spine.
    full, thin = (
        bench(load_cluster("b200", 40, settings={RATIO: r}), "reduce", 4096, ranks=40) for r in ("1:1", "4:1")
    )
    out = preset("b200").settings().scale_out
    detour_s = 2 * (out.switch_latency + out.spine_cable * out.cable_latency_per_metre)
    assert detour_s <= full[0].time_s - thin[0].time_s <= 2.001 * detour_s
    assert "fewer hops cross a spine" in " ".join(thin.answer.warnings)


def test_a_gpu_dies_with_its_pcie_link_and_reaches_its_nic_over_it():
    job = Job(ranks=[6, 14])
    job.traffic(np.array([[0, 31e9], [0, 0]]))
    cluster = load_cluster("l40s", 2, ideal=True)  # PCIe has 31 GB/s, and a NIC 25
    assert simulate(cluster, [job]).jobs[0].time_s == approx(31 / 25)
    for gpu in ("rack0/gpu6", "rack1/gpu6"):
        assert simulate(cluster.damaged(degrade={f"{gpu}/link0": 0.5}), [job]).jobs[0].time_s == approx(2)
    for part in ("rack0/gpu6/link0", "rack0/switch3"):
        with pytest.raises(NoAnswerError, match="server0/gpu6 is dead"):
            simulate(cluster.damaged([part]), [job])


@pytest.mark.parametrize(
    ("name", "racks", "ranks", "collective", "size"),
    [
        ("rtx-pro-6000", 4, 32, "all-reduce", "16MiB"),  # a ring
        ("gh200", 9, 9, "all-gather", "1MiB"),  # PAT
        ("mi300x", 2, 2, "all-gather", "1MiB"),  # LL128
        ("b300", 3, 24, "send-recv", "4KiB"),  # PXN
    ],
)
def test_tuned_software_keeps_what_is_best_in_todays(name, racks, ranks, collective, size):
    [result] = bench(
        load_cluster(name, racks, software="today", settings={RATIO: "2:1"}), collective, size, ranks=ranks
    )
    assert result.other_software_time_s <= result.time_s * (1 + 1e-9)
