"""Jobs, faults and late ranks on one clock. Every expected time is hand arithmetic."""

import networkx as nx
import numpy as np
import pytest
from pytest import approx
from scipy.sparse import csc_array

import rackfabric
from rackfabric.collectives.traffic import Pairs
from rackfabric.engine import usage
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.simulation import run_jobs
from rackfabric.engine.timeline import gpu_finish_s
from rackfabric.jobs.tasks import Collective, Exchange, PlacedJob, Task
from rackfabric.questions.run import prepare
from rackfabric.questions.scenario.source import read_scenario

SHARINGS = ["fair", "paced"]
SEND = {"collective": "broadcast", "size": "1 GB", "algorithm": "direct"}
RING = {"collective": "all-reduce", "size": "7.2 GB", "algorithm": "ring"}
RING_S = 71 / 9 * 1e-3


def line(*bandwidths):
    graph = nx.Graph()
    graph.add_nodes_from(range(len(bandwidths) + 1), kind="gpu")
    graph.add_edges_from((k, k + 1, {"bandwidth": rate}) for k, rate in enumerate(bandwidths))
    return graph


def run(jobs, faults=(), **cluster):
    scenario = {"job": jobs, "fault": list(faults), "cluster": {"ideal": True, **cluster}}
    return rackfabric.run(scenario).jobs


@pytest.mark.parametrize("sharing", SHARINGS)
@pytest.mark.parametrize(("start", "ends_ms"), [("0 ms", [20, 20]), ("5 ms", [15, 20]), ("10 ms", [10, 20])])
def test_two_jobs_share_one_link(sharing, start, ends_ms):
    jobs = run(
        [{"steps": [SEND]}, {"steps": [SEND], "start": start}], topology=line("100 GB/s"), sharing=sharing
    )
    assert [job.end_s * 1e3 for job in jobs] == approx(ends_ms)
    assert [job.slowdown for job in jobs] == approx([(job.end_s - job.start_s) / 10e-3 for job in jobs])
    assert jobs[0].bottleneck == "scale-up: 0->1"


@pytest.mark.parametrize("sharing", SHARINGS)
def test_a_small_job_beside_a_large_one_gets_half_the_link(sharing):
    # 1 GB at 50 GB/s; the other 3 GB then have it all.
    jobs = run(
        [{"steps": [SEND]}, {"steps": [SEND | {"size": "4 GB"}]}], topology=line("100 GB/s"), sharing=sharing
    )
    assert [job.end_s for job in jobs] == approx([20e-3, 50e-3])


@pytest.mark.parametrize("sharing", SHARINGS)
def test_a_job_of_three_flows_gets_three_quarters(sharing):
    # Ranks 1 to 3 send 1 GB each to rank 0, and so does a second job: four flows at 25 GB/s.
    incast = {"steps": [{"pattern": "incast", "size": "1 GB"}]}
    other = {"ranks": [1, 0], "steps": [SEND | {"size": "2 GB"}]}
    jobs = run([incast, other], topology=line("100 GB/s", "1 TB/s", "1 TB/s"), sharing=sharing)
    assert [job.end_s for job in jobs] == approx([40e-3, 50e-3])


def test_a_pipeline_and_fair_flows_share_a_link():
    chain = {"steps": [SEND | {"algorithm": "ring"}]}
    jobs = run([chain, {"steps": [SEND], "start": "5 ms"}], topology=line("100 GB/s"), sharing="fair")
    assert [job.end_s for job in jobs] == approx([15e-3, 20e-3])


@pytest.mark.parametrize("sharing", SHARINGS)
def test_doubling_every_transfer_to_one_rank_doubles_all_to_all(tmp_path, sharing):
    matrix = np.full((144, 144), 10_000_000)
    matrix[:, 5] *= 2
    np.savetxt(tmp_path / "m.csv", matrix, fmt="%d", delimiter=",")
    jobs = [{"steps": [{"traffic": str(tmp_path / "m.csv")}]}]
    [job] = run(jobs, racks=2, sharing=sharing, routing={"relay": "needed"})
    assert job.end_s == approx(4.8e-3)
    assert job.bottleneck.startswith("nic: rack0/gpu5")


def test_compute_overlaps_communication_and_repeats_wait_for_both():
    steps = [
        {"name": "forward", "compute": "1 ms"},
        {"name": "backward", "compute": "5 ms"},
        RING | {"name": "gradients", "after": "forward"},
    ]
    [job] = run([{"steps": steps, "repeat": 3, "start": "2 ms"}])
    assert job.end_s == approx(2e-3 + 3 * (1e-3 + RING_S))
    assert [step.start_s for step in job.steps[:4]] == approx([2e-3, 3e-3, 3e-3, 3e-3 + RING_S])


def test_a_step_may_wait_for_one_listed_after_it_and_for_all_its_repeats():
    steps = [{"compute": "1 ms", "after": "b"}, {"name": "b", "compute": "2 ms", "repeat": 3, "after": []}]
    assert run([{"steps": steps}])[0].end_s == approx(7e-3)


def test_overlapping_process_groups_contend():
    # Alone, rings of 8 take 2 x 7/8 x 1 ms and rings of 9 take 2 x 8/9 x 1 ms; they share every link.
    groups = {"tp": {"size": 8}, "dp": {"size": 9, "stride": 8}}
    steps = [RING | {"size": "1.8 GB", "group": group, "after": []} for group in groups]
    [job] = run([{"groups": groups, "steps": steps}])
    assert [step.end_s for step in job.steps] == approx([2 * 1.75e-3, 1.75e-3 + 16 / 9 * 1e-3])


@pytest.mark.parametrize("sharing", SHARINGS)
def test_a_ring_waits_for_its_latest_rank(sharing):
    [job] = run([{"steps": [RING, RING], "late": {"5": "3 ms", "6-9": "1 ms"}}], sharing=sharing)
    assert job.end_s == approx(3e-3 + 2 * RING_S)


def test_fair_flows_do_not_wait_for_a_late_rank_that_they_do_not_touch():
    # Rank 0 feeds rank 1 alone for 4 ms (0.4 GB), shares for 12 ms, and feeds rank 2 alone for 4 ms.
    scenario = {
        "cluster": {"topology": line("100 GB/s", "100 GB/s"), "ideal": True, "sharing": "fair"},
        "job": [{"steps": [SEND | {"late": {"2": "4 ms"}}]}],
    }
    timeline = prepare(read_scenario(scenario)).simulate_jobs().timeline
    assert gpu_finish_s(timeline.jobs[0], 3) == approx([20e-3, 16e-3, 20e-3])


@pytest.mark.parametrize("sharing", SHARINGS)
@pytest.mark.parametrize("algorithm", ["ring", "direct"])
@pytest.mark.parametrize(
    ("fault", "end_s"),
    [
        ({"at": "0 ms"}, RING_S * 1.2),
        ({"at": "0 ms", "reroute_delay": "1 ms"}, RING_S * 1.2),
        ({"at": "2 ms"}, 2e-3 + (RING_S - 2e-3) * 1.2),
        ({"at": "2 ms", "reroute_delay": "1 ms"}, 3e-3 + (RING_S - 2e-3) * 1.2),
        ({"at": "2 ms", "repair": "5 ms"}, RING_S + 3e-3 / 6),
        # Stalled from 2 to 3 ms, then at 10/12 until the routes take the tray back at 6 ms.
        ({"at": "2 ms", "repair": "5 ms", "reroute_delay": "1 ms"}, RING_S + 1e-3 + 3e-3 / 6),
        ({"at": "1 s"}, RING_S),
    ],
)
def test_flows_under_way_move_when_a_switch_tray_fails(sharing, algorithm, fault, end_s):
    steps = [RING | {"algorithm": algorithm}]
    [job] = run([{"steps": steps}], [{"fail": "rack0/switch-tray1", **fault}], sharing=sharing)
    assert job.end_s == approx(end_s)


def test_stripes_follow_a_slow_link_until_they_are_rerouted():
    # 0.45 GB in the first 0.25 ms, 0.45 GB at half rate until 0.75 ms, the rest over 35.5 links.
    fault = {"degrade": "rack0/gpu0/link0=0.5", "at": "0.25 ms", "reroute_delay": "0.5 ms"}
    [job] = run([{"ranks": "0-1", "steps": [SEND | {"size": "1.8 GB"}]}], [fault])
    assert job.end_s == approx(0.75e-3 + 0.9e9 / (35.5 * 50e9))
    assert "rack0/gpu0/link0" in job.bottleneck


def test_a_part_that_was_slow_for_most_of_a_step_is_named_though_it_is_repaired():
    fault = {"degrade": {"rack0/gpu40": 0.1}, "at": "9 ms", "repair": "38 ms"}
    [job] = run([{"steps": [RING | {"repeat": 2}]}], [fault])
    assert job.end_s == approx(2 * RING_S + 0.9 * 29e-3)
    assert ["gpu40" in step.bottleneck for step in job.steps] == [False, True]


@pytest.mark.parametrize("sharing", SHARINGS)
def test_a_ring_that_needs_less_than_its_share_of_the_nics_is_not_slowed(sharing):
    # The rings put 1/72 of their traffic, 25 GB/s, on the 300 GB/s of NICs that the other job fills.
    other = {"ranks": [0, 72], "steps": [{"collective": "send-recv", "size": "300 GB"}]}
    assert run([{"steps": [RING]}, other], racks=2, sharing=sharing)[0].slowdown == approx(1)


def test_under_fair_sharing_groups_do_not_wait_for_one_another():
    step = RING | {"size": "1.8 GB", "group": "pairs", "late": {"0": "10 ms"}}
    [job] = run([{"groups": {"pairs": ["0-1", "2-3"]}, "steps": [step, {"compute": "1 ms"}]}], sharing="fair")
    assert [step.end_s for step in job.steps] == approx([11e-3, 1e-3, 12e-3])


@pytest.mark.parametrize(("late", "end_s"), [("20 ms", 21e-3), ("0.5 ms", 2e-3)])
def test_a_rank_late_for_its_job_holds_up_the_first_step_that_needs_it(late, end_s):
    steps = [RING | {"size": "1.8 GB", "ranks": ranks} for ranks in ("0-1", "2-3")]
    assert run([{"late": {"3": late}, "steps": steps}])[0].end_s == approx(end_s)


def test_a_barrier_does_not_cross_a_dead_fabric_that_routes_have_not_noticed():
    job, fault = (
        {"start": "2 ms", "steps": [{"collective": "barrier"}]},
        {"fail": "plane*", "at": "1 ms", "reroute_delay": "10 ms"},
    )
    assert run([job], [fault | {"repair": "5 ms"}], racks=2)[0].end_s == approx(5e-3)
    with pytest.raises(rackfabric.NoAnswerError, match="cannot reach"):
        run([job], [fault], racks=2)


@pytest.mark.parametrize("sharing", SHARINGS)
def test_a_cut_exchange_of_many_flows_names_ranks(sharing):
    with pytest.raises(rackfabric.NoAnswerError, match=r"rank \d+ .* cannot reach rank"):
        run(
            [{"steps": [{"collective": "all-to-all", "size": "1 GB"}]}],
            racks=2,
            fail="plane*",
            sharing=sharing,
        )


@pytest.mark.parametrize("sharing", SHARINGS)
@pytest.mark.parametrize(("at", "end_s"), [("4 ms", 36e-3), ("0 ms", 40e-3)])
def test_a_cut_that_is_repaired_only_delays(sharing, at, end_s):
    [job] = run(
        [{"steps": [SEND]}],
        [{"fail": "0->1", "at": at, "repair": "30 ms"}],
        topology=line("100 GB/s"),
        sharing=sharing,
    )
    assert job.end_s == approx(end_s)


@pytest.mark.parametrize("at", ["0 ms", "4 ms"])
def test_a_cut_that_stays_names_the_ranks(at):
    with pytest.raises(rackfabric.NoAnswerError, match=r"job 'job0', step 'broadcast'.*rank 0 .* rank 1"):
        run([{"steps": [SEND]}], [{"fail": "0->1", "at": at}], topology=line("100 GB/s"))


def test_a_job_dies_with_its_gpu_and_no_other_does():
    fault = {"fail": "rack0/tray1", "at": "1 ms", "repair": "2 ms"}
    with pytest.raises(rackfabric.NoAnswerError, match=r"ranks 2-5 .*rack0/gpu4"):
        run([{"ranks": "2-9", "steps": [{"compute": "5 ms"}]}], [fault])
    assert run([{"ranks": "8-15", "steps": [RING]}], [fault])[0].end_s == approx(7e-3)


def test_a_dependency_cycle_names_its_steps():
    steps = [
        {"name": "a", "compute": "1 ms", "after": "c"},
        {"name": "b", "compute": "1 ms"},
        {"name": "c", "compute": "1 ms"},
    ]
    with pytest.raises(rackfabric.NoAnswerError, match="cycle") as error:
        run([{"steps": steps}])
    assert any(f"'{x}' waits for '{y}'" in str(error.value) for x, y in ["ac", "cb", "ba"])


def test_a_short_transfer_late_in_a_long_run_still_ends():
    [job] = run([{"start": "1000 d", "steps": [RING | {"size": "8 B"}, SEND | {"size": "8 B"}]}])
    assert job.end_s == approx(8.64e7)


def random_jobs(rng, gpus):
    jobs = []
    for number in range(3):
        ranks = rng.permutation(gpus)[: rng.integers(2, 9)]
        tasks = []
        for k in range(3):
            name = str(rng.choice(["all-reduce", "all-to-all", "broadcast", "gather", "send-recv"]))
            work = Collective(
                name, np.arange(len(ranks))[None, :], float(rng.uniform(1e8, 1e9)), "direct" if k else "auto"
            )
            tasks.append(Task(name, work, tuple(np.flatnonzero(rng.random(k) < 0.5).tolist())))
        jobs.append(PlacedJob(f"j{number}", ranks, tasks, float(rng.uniform(0, 2e-3))))
    return jobs


@pytest.mark.parametrize("seed", range(8))
def test_sharing_conserves_bytes_and_overfills_no_link(seed):
    rng = np.random.default_rng(seed)
    settings = {"rack.gpus": 4, "scale_out.switch_ports": 8, "scale_out.oversubscription": "3:1"}
    cluster = rackfabric.load_cluster(
        "helios", 3, settings=settings, fail=["scale-up-links@5"], ideal=True, seed=seed
    )
    jobs, planner = random_jobs(rng, cluster.gpus), Planner(cluster, SHARINGS[seed % 2])
    together = run_jobs(planner, jobs, detailed=True)
    alone = [run_jobs(planner, [job]) for job in jobs]
    carried = usage.link_bytes(cluster, together.sent)
    assert carried == approx(
        sum(usage.link_bytes(cluster, timeline.sent) for timeline in alone), rel=1e-9, abs=1e-3
    )
    assert carried.sum() > 0
    assert (
        max(peak.max() for peak in usage.LinkUsage(cluster, together).over_time().peak.values()) <= 1 + 1e-9
    )


@pytest.mark.parametrize("seed", range(4))
def test_many_jobs_of_one_flow_agree_with_the_public_solver(seed):
    rng = np.random.default_rng(seed)
    rates = rng.integers(10, 100, 5) * 1e9
    ends = np.sort([rng.choice(6, 2, replace=False) for _ in range(12)])
    sizes, starts = rng.uniform(1e8, 1e9, 12), rng.uniform(0, 0.02, 12)
    crosses = (ends[:, 0] <= np.arange(5)[:, None]) & (np.arange(5)[:, None] < ends[:, 1])
    expected = rackfabric.solver.finish_times(csc_array(crosses * 1.0), rates, sizes, starts)
    cluster = rackfabric.load_cluster(line(*(f"{rate} B/s" for rate in rates)), ideal=True)
    jobs = [
        PlacedJob("j", pair, [Task("t", Exchange(Pairs.of(0, 1, size)))], start)
        for pair, size, start in zip(ends, sizes, starts, strict=True)
    ]
    for sharing in SHARINGS:
        assert [job.end_s for job in run_jobs(Planner(cluster, sharing), jobs).jobs] == approx(
            expected, rel=1e-9
        )
