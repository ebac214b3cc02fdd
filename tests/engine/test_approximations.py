"""Approximations are local and declared, and no threshold is a cliff. `fair` sharing is the reference."""

import numpy as np
import pytest
from pytest import approx
from scipy.sparse import coo_array

import rackfabric
from rackfabric.base.approximations import THRESHOLDS
from rackfabric.engine import symmetry

ALL_TO_ALL = {"collective": "all-to-all", "size": "1 GB"}
MOE = {"pattern": "moe-dispatch", "tokens": 5000, "hidden": 7168, "experts": 256, "top_k": 8}
MOE["dispatcher"] = "per-expert"
FAT_TREE = {"scale_out.design": "fat-tree", "scale_out.oversubscription": "3:1"}
H100 = {"topology": "h100", "racks": 40, "scale_out.switch_ports": 32}
SMALL_RACKS = FAT_TREE | {"rack.gpus": 12, "scale_out.switch_ports": 32, "software": "today"}


def run(jobs, **cluster):
    return rackfabric.run({"cluster": cluster, "job": jobs}, all_plots=False).jobs


def times_s(jobs, **cluster):
    return np.array([job.time_s for job in run(jobs, **cluster)])


def test_many_small_jobs_elsewhere_and_later_change_nothing():
    pair = [
        {"ranks": "0-31", "late": {"0": "20 ms"}, "steps": [ALL_TO_ALL]},
        {"ranks": "16-47", "steps": [ALL_TO_ALL]},
    ]
    tiny = {"start": "1 h", "steps": [{"collective": "all-reduce", "size": "1 kB"}]}
    others = [tiny | {"ranks": f"{first}-{first + 151}"} for first in range(64, 1600, 152)]
    cluster = FAT_TREE | {"topology": "h100", "racks": 217, "scale_out.oversubscription": "4:1"}
    exact_s = times_s(pair, **cluster, sharing="fair")
    assert len(others) == 11
    assert times_s(pair + others, **cluster)[:2] == approx(exact_s, rel=1e-9)


@pytest.mark.slow
def test_one_rank_more_does_not_make_a_whole_job_wait_for_its_late_rank():
    jobs = [
        {"ranks": "0-158", "late": {"0": "20 ms"}, "steps": [ALL_TO_ALL | {"algorithm": "direct"}]},
        {"ranks": "8-23", "steps": [ALL_TO_ALL]},
    ]
    assert THRESHOLDS.fair_flows < 159 * 158
    default, exact = run(jobs, racks=3), run(jobs, racks=3, sharing="fair")
    assert exact[1].slowdown > 1.4
    assert [job.time_s for job in default] == approx([job.time_s for job in exact], rel=0.005)
    assert ("aggregated-flows" in default[0].approximations, exact[0].approximations) == (True, [])


def crowd(seed, jobs, ranks):
    rng = np.random.default_rng(seed)
    return [
        {"ranks": ranks, "placement": "random", "start": f"{rng.uniform(0, 10):.3f} ms", "repeat": 3}
        | {
            "steps": [
                {"compute": f"{rng.uniform(1, 3):.3f} ms"},
                ALL_TO_ALL | {"size": int(rng.uniform(2e8, 9e8))},
            ]
        }
        for _ in range(jobs)
    ]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_a_crowd_is_within_a_few_per_cent_of_fair_and_says_that_it_is_aggregated(seed, monkeypatch):
    jobs, cluster = crowd(seed, 30, 12), SMALL_RACKS | {"racks": 30}
    exact, default = run(jobs, **cluster, sharing="fair"), run(jobs, **cluster)
    exact_s = np.array([job.time_s for job in exact])
    assert np.median([job.slowdown for job in exact]) > 1.1
    assert [job.time_s for job in default] == approx(exact_s, rel=1e-9)
    assert not any(job.approximations for job in exact + default)
    monkeypatch.setattr(THRESHOLDS, "contending_flows", 500)
    for rough in (run(jobs, **cluster), run(jobs, **cluster, sharing="paced")):
        errors = np.abs([job.time_s for job in rough] / exact_s - 1)
        assert np.median(errors) < 0.03 and errors.max() < 0.08
        assert any("aggregated-flows" in job.approximations for job in rough)


def random_step(rng):
    size = float(rng.uniform(2e8, 1e9))
    moe = MOE | {"tokens": int(size / 1e5)}
    steps = [
        {"collective": "all-to-all", "size": size, "algorithm": "direct"},
        {"collective": "all-reduce", "size": size, "algorithm": "direct"},
        {"collective": "all-reduce", "size": size, "algorithm": "ring"},
        {"pattern": "permutation", "size": size},
        {"pattern": "incast", "size": size / 10},
        moe | {"skew": float(rng.uniform(0, 1))},
    ]
    return steps[rng.integers(len(steps))]


def random_jobs(rng, gpus, count):
    """Return jobs that split some GPUs among them. Some have a late rank."""
    jobs = []
    for ranks in np.array_split(rng.permutation(gpus), count):
        late = {"0": f"{rng.uniform(0, 3):.3f} ms"} if rng.random() < 0.3 else {}
        start = f"{rng.uniform(0, 1):.3f} ms"
        jobs.append(
            {"ranks": sorted(ranks.tolist()), "start": start, "late": late, "steps": [random_step(rng)]}
        )
    return jobs


@pytest.mark.parametrize("seed", range(12))
def test_jobs_that_share_no_full_link_change_nothing(seed, monkeypatch):
    # The others are in racks of their own, or else start later. They meet these jobs only above the leaves.
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(THRESHOLDS, "contending_flows", [0, 300, 10**9][seed % 3])
    cluster = SMALL_RACKS | {"racks": 40, "sharing": "paced" if seed % 4 == 0 else "auto"}
    own = random_jobs(rng, np.r_[0:24, 456:480], 3)
    elsewhere = random_jobs(rng, np.r_[24:48, 432:456], 3)
    later = [job | {"start": "1 s"} for job in random_jobs(rng, np.r_[0:36, 444:480], 3)]
    assert times_s(own + elsewhere + later, **cluster)[:3] == approx(times_s(own, **cluster), rel=1e-9)


@pytest.mark.parametrize("seed", [1, 3, 4, 5, 7, 10, 12, 13])
@pytest.mark.slow
def test_neighbours_that_could_fill_an_uplink_but_hold_each_other_back_change_nothing(seed, monkeypatch):
    # Each rack's uplinks carry as much as the NICs of 4 of its 12 GPUs. The job has 2 GPUs in each rack, and
    # the neighbours all share 1, so no uplink is ever full. Their separate peaks add up to 5 or 6.
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(THRESHOLDS, "fair_flows", [0, 10**9][seed % 2])
    monkeypatch.setattr(THRESHOLDS, "contending_flows", [0, 10**9][seed // 2 % 2])
    cluster = SMALL_RACKS | {"racks": 8, "sharing": "paced" if seed % 5 == 0 else "auto"}
    firsts, ring = 12 * np.arange(8), {"collective": "all-reduce", "algorithm": "ring"}

    def steps(count):
        rings = [ring | {"size": rng.uniform(1e9, 4e9), "ranks": "0-5"}]
        return [(random_step(rng) if seed < 12 and n else rings[0]) | {"after": []} for n in range(count)]

    own = {"ranks": np.sort(np.r_[firsts, firsts + 1]).tolist(), "weight": 1 + seed % 3}
    own["steps"] = [*steps(2), ring | {"size": rng.uniform(1e9, 4e9), "after": []}]
    neighbours = [
        {"ranks": (firsts + 2).tolist(), "start": f"{rng.uniform(0, 1):.3f} ms", "steps": steps(2)}
        for _ in range(3 + seed % 2)
    ]
    together, [alone] = run([own, *neighbours], **cluster), run([own], **cluster)
    assert together[1].slowdown > 1.5
    assert [s.end_s for s in together[0].steps] == approx([s.end_s for s in alone.steps], rel=1e-9)


def test_aggregated_neighbours_on_the_same_gpus_do_not_overfill_an_uplink():
    # As above, the uplinks carry 4 GPUs' traffic, and get that of 2 + 1.
    firsts, cluster = 12 * np.arange(8), SMALL_RACKS | {"racks": 8, "sharing": "paced"}
    step = ALL_TO_ALL | {"algorithm": "direct"}
    own = {"ranks": np.sort(np.r_[firsts, firsts + 1]).tolist(), "steps": [step]}
    neighbours = [{"ranks": (firsts + 2).tolist(), "steps": [step]}] * 5
    assert times_s([own, *neighbours], **cluster)[0] == approx(times_s([own], **cluster)[0], rel=1e-9)


@pytest.mark.parametrize("seed", [4, 5])
def test_aggregated_neighbours_with_different_busiest_links_do_not_overfill_an_uplink(seed):
    # As above. Each neighbour has its hot experts on other GPUs.
    rng = np.random.default_rng(seed)
    firsts, cluster = 12 * np.arange(8), SMALL_RACKS | {"racks": 8, "sharing": "paced"}
    own = {
        "ranks": np.sort(np.r_[firsts, firsts + 1]).tolist(),
        "steps": [ALL_TO_ALL | {"algorithm": "direct"}],
    }
    jobs = [own] + [
        {
            "ranks": rng.permutation(firsts + 2).tolist(),
            "steps": [MOE | {"skew": rng.uniform(0.1, 0.6), "tokens": 20_000}],
        }
        for _ in range(4 + seed)
    ]
    paced_s = times_s(jobs, **cluster)
    assert paced_s[0] == approx(times_s([own], **cluster)[0], rel=1e-9)
    assert paced_s == approx(times_s(jobs, **cluster | {"sharing": "fair"}), rel=0.03)


def sparse_job(seed, ranks, peers):
    rng = np.random.default_rng(seed)
    source = np.repeat(np.arange(ranks), peers)
    target = (source + rng.integers(1, ranks, len(source))) % ranks
    job = rackfabric.Job("sparse", ranks=ranks)
    job.traffic(coo_array((rng.lognormal(16, 1, len(source)), (source, target)), (ranks, ranks)))
    return job


@pytest.mark.parametrize("seed", range(3))
def test_a_large_sparse_matrix_moves_in_time_steps_within_one_per_cent_of_fair(seed, monkeypatch):
    monkeypatch.setattr(THRESHOLDS, "fair_flows", 1000)
    monkeypatch.setattr(
        THRESHOLDS, "stepped_flows", [2000, 10**9][seed % 2]
    )  # It is sparse, so that is no limit.
    monkeypatch.setattr("rackfabric.engine.planning.load._FLOWS_AT_ONCE", [1500, 10**9][seed % 2])
    cluster = rackfabric.load_cluster("helios", racks=5, software="today", settings=FAT_TREE)
    rival = rackfabric.Job("rival", ranks=list(range(60, 84)), start="0.5 ms")
    rival.collective("all-to-all", "1 GB", algorithm="direct")
    fault = {"degrade": "rack1/gpu*=0.5", "at": "1 ms"}

    def first(sharing, others=(), faults=()):
        jobs = [sparse_job(seed, 280, 16), *others]
        return rackfabric.simulate(cluster, jobs, faults, sharing=sharing, all_plots=False).jobs[0]

    case = [{}, {"others": [rival]}, {"faults": [fault]}][seed]
    stepped, exact = first("auto", **case), first("fair", **case)
    assert stepped.time_s == approx(exact.time_s, rel=0.01)
    assert (stepped.approximations, exact.approximations) == (["time-steps"], [])


@pytest.mark.parametrize("seed", range(3))
def test_merging_interchangeable_flows_changes_no_time(seed, monkeypatch):
    jobs, cluster = crowd(seed, 4, 24), SMALL_RACKS | {"racks": 8, "sharing": "fair"}
    jobs[0]["steps"].append({"collective": "all-reduce", "size": "1 GB", "algorithm": "ring", "after": []})
    jobs.append({"ranks": [0, 13, 50], "start": "6 ms", "steps": [ALL_TO_ALL]})  # on the others' GPUs
    jobs[:4] = [
        job | {"ranks": sorted(ranks.tolist())}
        for job, ranks in zip(jobs, np.random.default_rng(seed).permutation(96).reshape(4, -1), strict=False)
    ]
    for job in jobs[:4]:
        del job["placement"]
    kinds, found = [], symmetry._find_kinds
    monkeypatch.setattr(symmetry, "_find_kinds", lambda *given: kinds.append(found(*given)) or kinds[-1])
    merged_s = times_s(jobs, **cluster)
    assert any(kinds)
    monkeypatch.setattr(symmetry, "_FEWEST_FLOWS", 10**9)
    assert merged_s == approx(times_s(jobs, **cluster), rel=1e-9)


@pytest.mark.parametrize("skewed_jobs", [0, 6])
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_crossing_a_threshold_moves_no_time_by_more_than_three_per_cent(seed, skewed_jobs, monkeypatch):
    jobs, cluster = crowd(seed, 12, 48), FAT_TREE | {"racks": 8, "software": "today"}
    for job, skew in zip(jobs[::2], np.random.default_rng(seed).uniform(0, 0.6, skewed_jobs), strict=False):
        job["steps"][1] = MOE | {"skew": float(skew)}
    below_s = times_s(jobs, **cluster)
    for threshold in ("fair_flows", "fair_entries", "contending_flows", "contending_entries"):
        with monkeypatch.context() as patch:
            patch.setattr(THRESHOLDS, threshold, 0)
            above_s = times_s(jobs, **cluster)
        assert above_s == approx(below_s, rel=0.03) and above_s != approx(below_s, rel=1e-6)


@pytest.mark.parametrize("is_skewed", [False, True])
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_large_jobs_take_about_as_long_on_either_side_of_the_limit_on_flows(seed, is_skewed, monkeypatch):
    rng, jobs = np.random.default_rng(seed), []
    for number in range(2 + seed % 2):
        step = ALL_TO_ALL | {"size": int(rng.uniform(2e8, 9e8)), "algorithm": "direct"}
        jobs.append(
            {
                "ranks": 160,
                "placement": str(rng.choice(["random", "packed"])),
                "start": f"{rng.uniform(0, 1):.3f} ms",
                "late": {"0": "2 ms"} if rng.random() < 0.3 else {},
                "steps": [MOE | {"skew": rng.random()} if number == 0 and is_skewed else step],
            }
        )
    cluster = FAT_TREE | {"racks": 7, "software": "today", "seed": seed}
    above_s = times_s(jobs, **cluster)
    monkeypatch.setattr(THRESHOLDS, "fair_flows", 160 * 159)
    assert above_s == approx(times_s(jobs, **cluster), rel=0.03)


@pytest.mark.parametrize("placement", ["packed", "random"])
@pytest.mark.parametrize("skew", [0.1, 0.3])
@pytest.mark.parametrize("cluster", [{"racks": 7}, H100])
def test_too_many_unequal_flows_are_aggregated_even_alone(cluster, skew, placement):
    jobs = [{"ranks": 160, "placement": placement, "steps": [MOE | {"skew": skew}]}]
    [default], [exact] = (
        run(jobs, **FAT_TREE | cluster, software="today", sharing=sharing) for sharing in ("auto", "fair")
    )
    assert default.time_s == approx(exact.time_s, rel=0.03)
    assert default.approximations == ["aggregated-flows"]


@pytest.mark.parametrize(
    ("cluster", "degraded"),
    [({"racks": 7}, "rack0/gpu*"), ({"racks": 7}, "rack6/gpu0"), (H100, "plane0/leaf0/link*")],
)
@pytest.mark.slow
def test_unequal_flows_keep_their_progress_through_a_fault(cluster, degraded):
    jobs = [{"ranks": 160, "steps": [MOE | {"skew": 0.3}]}]
    cluster = FAT_TREE | cluster | {"software": "today"}
    fault = {"degrade": f"{degraded}=0.5", "at": f"{0.5 * times_s(jobs, **cluster)[0]} s"}

    def time_s(sharing):
        scenario = {"cluster": cluster | {"sharing": sharing}, "job": jobs, "fault": [fault]}
        return rackfabric.run(scenario, all_plots=False).jobs[0].time_s

    assert time_s("auto") == approx(time_s("fair"), rel=0.03)


def test_a_paced_transfer_of_unequal_flows_says_so():
    step = MOE | {"skew": 1}
    assert run([{"steps": [step]}], sharing="paced")[0].approximations == ["paced"]
    assert run([{"steps": [step]}], sharing="fair")[0].approximations == []
    assert run([{"steps": [ALL_TO_ALL]}], sharing="paced")[0].approximations == []


def test_a_ring_says_that_it_competes_as_one_flow_only_if_it_does():
    ring = {"ranks": "0-7", "steps": [{"collective": "all-reduce", "size": "1 GB", "algorithm": "ring"}]}
    assert run([ring, ring])[0].approximations == ["weighted-flow"]
    assert run([ring, ring | {"ranks": "8-15"}])[0].approximations == []


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_aggregated_flows_follow_faults_and_late_ranks(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    jobs = [job | {"late": {"1": "4 ms"} if rng.random() < 0.3 else {}} for job in crowd(seed, 8, 36)]
    slow = {"degrade": f"rack{seed}/gpu*=0.5", "at": "8 ms", "repair": "15 ms"}
    dead = {"fail": "plane0/spine0", "at": "11 ms", "reroute_delay": "1 ms"}
    cluster = FAT_TREE | {"racks": 6, "software": "today", "seed": seed}

    def ends_s(sharing):
        scenario = {
            "cluster": cluster | {"sharing": sharing},
            "job": jobs,
            "fault": [slow, dead][: 1 + seed % 2],
        }
        return [job.time_s for job in rackfabric.run(scenario, all_plots=False).jobs]

    monkeypatch.setattr(THRESHOLDS, "fair_flows", 0)
    assert ends_s("auto") == approx(ends_s("fair"), rel=0.08)


@pytest.mark.parametrize("delay_ms", [0, 5])
def test_flows_that_one_uplink_holds_back_leave_room_on_their_other_uplinks(delay_ms):
    # Four leaves have 128 GPUs and 800 GB/s each. On the first, `held` has 64 x 96 flows and `hog` 64 x 128,
    # so `held` gets 3/7. That leaves 4/7 of the second leaf's rate for the 32 x 32 flows of 1 MB of `small`.
    cluster = {"topology": "h100", "racks": 256, "rack.gpus": 2, "ideal": True, **FAT_TREE}
    cluster["library.pxn_from_ranks"] = 0  # Each pair then has a flow of its own.
    cluster |= {"scale_out.switch_ports": 144, "scale_out.oversubscription": "8:1"}
    direct = ALL_TO_ALL | {"algorithm": "direct"}
    jobs = [
        {"ranks": "0-63,128-223", "steps": [direct]},
        {"ranks": "64-127,256-383", "steps": [direct | {"size": "4 GB"}]},
        {"ranks": "224-255,384-415", "start": f"{delay_ms} ms", "steps": [direct | {"size": "64 MB"}]},
    ]
    held, _, small = run(jobs, **cluster)
    assert "aggregated-flows" in held.approximations
    assert held.time_s == approx(64 * 96 * 1e9 / 160 / (800e9 * 3 / 7))
    assert small.time_s == approx(1024e6 / (800e9 * 4 / 7))


@pytest.mark.slow
@pytest.mark.parametrize("faults", [[], [{"degrade": "plane0/leaf2=0.5", "at": "3 ms", "repair": "8 ms"}]])
def test_flows_that_cross_no_crowded_uplink_are_not_held_back_with_the_rest(faults):
    # Today's all-to-all has flows of two sizes, so it has zones. Its flows between leaves 1 and 2 take all
    # that the first job makes the others leave there, and so the last job gets little.
    cluster = {"topology": "h100", "racks": 320, "rack.gpus": 2, **FAT_TREE}
    cluster |= {"scale_out.switch_ports": 144, "scale_out.oversubscription": "8:1"}
    direct = ALL_TO_ALL | {"algorithm": "direct"}
    jobs = [
        {"ranks": "0-55,384-439,512-567", "steps": [direct]},
        {"ranks": "56-111,184-239,312-367,440-495", "steps": [direct | {"size": "4 GB"}]},
        {"ranks": "240-255,368-383", "start": "2 ms", "steps": [direct | {"size": "50 MB"}]},
    ]
    default, exact = (
        rackfabric.run(
            {"job": jobs, "fault": faults}, cluster=cluster | {"sharing": way}, all_plots=False
        ).jobs
        for way in ("auto", "fair")
    )
    assert "aggregated-flows" in default[1].approximations and exact[2].slowdown > 5
    assert [job.time_s for job in default] == approx([job.time_s for job in exact], rel=0.02)
