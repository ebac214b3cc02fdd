"""Many jobs at once: the short cuts give what one plain problem of all their flows gives."""

import numpy as np
import pytest
from pytest import approx
from scipy.sparse import hstack

from rackfabric import Job, bench, load_cluster, run, simulate
from rackfabric.base import progress
from rackfabric.routing.loads import flow_loads
from rackfabric.routing.router import Router
from rackfabric.solver import reference

SMALL = {
    "rack.gpus": 4,
    "scale_out.design": "fat-tree",
    "scale_out.switch_ports": 8,
    "routing.relay": "needed",
}


@pytest.mark.parametrize("seed", range(24))
def test_jobs_end_as_in_one_problem_of_all_their_flows(seed):
    rng = np.random.default_rng(seed)
    settings = SMALL | {"scale_out.oversubscription": ["1:1", "3:1"][seed % 2]}
    slow = ["plane0/leaf1/link0=0.3"] * (seed % 3 == 0)
    cluster = load_cluster("helios", 6, settings=settings, degrade=slow, ideal=True)
    router, jobs, columns, sizes, starts = Router(cluster), [], [], [], []
    for number, gpus in enumerate(rng.permutation(24).reshape(6, 4)):
        matrix, start_s = rng.lognormal(20, 1, (4, 4)) * (1 - np.eye(4)), rng.uniform(0, 5e-3)
        jobs.append(Job(f"job{number}", gpus.tolist(), start=start_s))
        jobs[-1].traffic(matrix)
        source, target = np.nonzero(matrix)
        columns.append(flow_loads(router, gpus[source], gpus[target]).columns())
        sizes, starts = [*sizes, *matrix[source, target]], [*starts, *[start_s] * 12]
    capacity = router.resources.capacity.whole()
    ends_s = reference.finish_times(hstack(columns).tocsc(), capacity, np.array(sizes), np.array(starts))
    found = simulate(cluster, jobs, sharing="fair").jobs
    assert [job.end_s for job in found] == approx(ends_s.reshape(6, 12).max(axis=1), rel=1e-9)


def scattered(count, **cluster):
    job = {"ranks": 4, "placement": "random", "steps": [{"collective": "all-to-all", "size": "1 GB"}]}
    return {"cluster": {"racks": 6, **SMALL, **cluster}, "job": [job] * count}


def test_the_bar_only_moves_forward_and_every_stage_moves_it():
    seen = []
    scenario = scattered(6)
    scenario["job"] = [job | {"repeat": 5} for job in scenario["job"]]
    with progress.watched_by(lambda activity, *_: seen.append((progress.share_done(), activity))):
        run(scenario)
    shares = [share for share, _ in seen]
    assert shares == sorted(shares) and shares[-1] < 1
    for activity in ("planning", "simulating", "each job alone"):
        assert len({share for share, name in seen if name == activity}) > 3


def test_the_bar_moves_while_a_single_collective_is_routed():
    shares = []
    with progress.watched_by(
        lambda activity, *_: activity == "routing" and shares.append(progress.share_done())
    ):
        bench(load_cluster("h100", racks=4), "all-reduce", "1 GB", algorithm="halving-doubling")
    assert shares == sorted(shares) and len(set(shares)) >= 10  # It has 2 x 5 phases.


def test_planning_again_after_an_early_fault_does_not_push_the_bar_ahead():
    seen, step = [], {"collective": "all-reduce", "size": "1 GB"}
    scenario = {
        "job": [{"repeat": 300, "steps": [step]}],
        "fault": [{"fail": "rack0/gpu0/nic0", "at": "1 ms"}],
    }
    with progress.watched_by(
        lambda activity, done, _: activity == "simulating" and seen.append((done, progress.share_done()))
    ):
        run(scenario, cluster={"racks": 2, "rack.gpus": 4, "software": "tuned"})
    first, last = next(share for done, share in seen if done), seen[-1][1]
    assert first - seen[0][1] < 0.1 * (last - seen[0][1]) and first < 0.3


def test_an_aggregated_job_crowds_its_nics_with_the_flows_that_stay_under_a_leaf():
    # The large job has 96 GPUs under each of two leaves. Its 96 x 96 flows between these share 16 uplinks,
    # which takes 16/96 of each NIC. The rest goes equally to its 94 other flows and the small job's 30.
    settings = {"rack.gpus": 2, "library.pxn_from_ranks": 0}
    settings["scale_out"] = {"design": "fat-tree", "switch_ports": 144, "oversubscription": "8:1"}
    large, small = Job("large", ranks="0-95,128-223"), Job("small", ranks="0-31")
    large.collective("all-to-all", 192e7, algorithm="direct")
    small.collective("all-to-all", 32e6, algorithm="direct")
    cluster = load_cluster("h100", 128, settings=settings, ideal=True)
    jobs = simulate(cluster, [large, small], all_plots=False).jobs
    assert "aggregated-flows" in jobs[0].approximations
    assert jobs[1].time_s == approx(1e6 / (50e9 * (1 - 16 / 96) / (94 + 30)))
