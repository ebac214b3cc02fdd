"""Jobs come and go while a simulation runs. An ideal Helios GPU sends 1.8 GB within its rack in 1 ms."""

from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

import rackfabric
from rackfabric import InputError, Job, NoAnswerError, load_cluster, simulate
from rackfabric.collectives.traffic import Pairs
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.simulation import Simulation, run_jobs, run_under
from rackfabric.jobs.placed import place_jobs
from rackfabric.jobs.tasks import Delay, Exchange, Kernels, KernelTime, PlacedJob, Task
from rackfabric.questions.run import prepare
from rackfabric.questions.scenario.source import read_scenario

MS = 1.8e9
RACK = load_cluster(ideal=True)
SHARINGS = ["auto", "fair", "paced"]


def send(size_bytes):
    return Exchange(Pairs.of(0, 1, size_bytes))


def sender(size_bytes, start_ms=0.0, gpus=(0, 1), **more):
    return PlacedJob("sender", np.array(gpus), [Task("send", send(size_bytes))], start_ms / 1e3, **more)


def ends_ms(simulation):
    simulation.run()
    return [run.end_s * 1e3 for run in simulation.timeline().jobs]


@pytest.mark.parametrize("sharing", SHARINGS)
@pytest.mark.parametrize("algorithm", ["direct", "ring"])
def test_jobs_share_a_link_by_their_weights(sharing, algorithm):
    # 1.35 TB/s and 0.45 TB/s for 2 ms. The second then has 1.8 GB left, and the link to itself.
    jobs = [Job(ranks="0-1", weight=3), Job(ranks="0-1")]
    jobs[0].collective("broadcast", "2.7 GB", algorithm=algorithm)
    jobs[1].collective("broadcast", "2.7 GB", algorithm="direct")
    assert [job.end_s for job in simulate(RACK, jobs, sharing=sharing).jobs] == approx([2e-3, 3e-3])


@pytest.mark.parametrize("sharing", SHARINGS)
def test_a_job_submitted_on_the_way_shares_with_one_under_way(sharing):
    simulation = Simulation(Planner(RACK, sharing))
    simulation.submit(sender(4 * MS))
    simulation.run(until_s=1e-3)
    simulation.submit(sender(MS, start_ms=1))
    assert ends_ms(simulation) == approx([5, 3])


@pytest.mark.parametrize("sharing", SHARINGS)
def test_a_stopped_job_frees_its_links_and_its_gpus(sharing):
    # Each has half the link for 2 ms. The first job then sends its other 3 ms alone.
    simulation, doomed = Simulation(Planner(RACK, sharing)), sender(100 * MS)
    simulation.submit(sender(4 * MS))
    simulation.submit(doomed)
    simulation.events.at(2e-3, lambda: simulation.stop(doomed, "its time is up"))
    later, holders = sender(MS, start_ms=3, gpus=(2, 3)), []
    simulation.submit(replace(later, place_at_start=lambda _, held: holders.extend(held) or later))
    assert ends_ms(simulation) == approx([5, 2, 4]) and len(holders) == 1
    assert [str(run.failure) for run in simulation.timeline().jobs] == ["None", "its time is up", "None"]


def test_a_dead_gpu_stops_its_job_and_the_others_go_on():
    # The jobs halve GPU 1's link from 1 ms until GPU 0 dies at 3 ms. By then the second has sent 2 of 4 ms.
    step = {"collective": "broadcast", "size": 4 * MS, "algorithm": "direct"}
    jobs = [
        {"ranks": [0, 1], "steps": [{"compute": "1 ms"}, step, {"compute": "1 ms"}]},
        {"ranks": [2, 1], "steps": [step]},
        {"ranks": [0, 3], "start": "4 ms", "steps": [step]},
    ]
    scenario = {"cluster": {"ideal": True}, "job": jobs, "fault": [{"fail": "rack0/gpu0", "at": "3 ms"}]}
    results = rackfabric.run(scenario).jobs
    assert [job.end_s * 1e3 for job in results] == approx([3, 5, 4])
    assert [len(job.steps) for job in results] == [1, 1, 0]
    assert "at 3 ms" in results[0].stopped and "rack0/gpu0 is dead" in results[0].stopped
    assert results[1].stopped is None
    with pytest.raises(NoAnswerError, match="rack0/gpu0 is dead"):
        rackfabric.run(scenario | {"job": jobs[::2]})


def waits(ranks, start, length="1 s"):
    job = Job(ranks=ranks, start=start)
    job.compute(length)
    return job


def gpus_of(jobs):
    return [run.job.gpus.tolist() for run in run_jobs(Planner(RACK), place_jobs(RACK, jobs)).jobs]


def test_a_job_takes_the_gpus_of_one_that_has_ended():
    first, second = list(range(40)), list(range(40, 60))
    assert gpus_of([waits(40, "0 s"), waits(20, "0 s", "9 s"), waits(50, "1 s")]) == [
        first,
        second,
        first + list(range(60, 70)),
    ]
    assert gpus_of([waits(64, "1 h"), waits(64, "0 s")]) == [list(range(64))] * 2


def test_a_job_is_refused_if_its_gpus_are_still_held_at_its_start():
    with pytest.raises(InputError, match=r"at 500 ms: job\[1\].ranks: .* 64 ranks, and 8 working GPUs"):
        gpus_of([waits(64, "0 s"), waits(64, "0.5 s")])


def test_two_trainings_an_hour_apart_run_on_one_rack():
    job = {"ranks": 64, "train": {"model": "llama-3.1-70b", "zero": 3, "tp": 1}}
    first, second = rackfabric.run({"job": [job, job | {"start": "1 h"}]}).jobs
    assert (second.start_s, second.time_s) == approx((3600, first.time_s))


@pytest.mark.parametrize(
    ("second", "fits"), [({}, False), ({"start": "1 h"}, True), ({"ranks": "8-15"}, True)]
)
def test_jobs_that_share_gpus_at_one_time_share_their_memory(second, fits):
    # Each holds 68 GB of a GPU's 80.
    job = {"ranks": "0-7", "serve": {"model": "llama-3.1-405b", "tp": 8, "precision": "fp8"}}
    jobs = rackfabric.run({"cluster": {"topology": "h100", "racks": 2}, "job": [job, job | second]}).jobs
    assert [job.figures["fits"] for job in jobs] == [fits, fits]


def driven(driver, gpus=(0, 1)):
    return PlacedJob("service", np.array(gpus), [], driver=driver)


@pytest.mark.parametrize("sharing", SHARINGS)
@pytest.mark.parametrize(("busy", "end_ms"), [(0.25, 4), (0.9, 6)])
def test_others_feel_a_standing_load_up_to_its_fair_share(sharing, busy, end_ms):
    def driver(job):
        job.set_standing_load({send(MS): busy * 1e3})
        job.at(10e-3, lambda: job.finish("served"))

    service, other = run_jobs(Planner(RACK, sharing), [driven(driver), sender(3 * MS)]).jobs
    assert (service.end_s, service.result, other.end_s * 1e3) == (10e-3, "served", approx(end_ms))


def test_two_standing_works_on_the_same_routes_add_up():
    def driver(job):
        half = send(MS)
        job.set_standing_load({half: 125, replace(half): 125})
        job.at(10e-3, job.finish)

    assert run_jobs(Planner(RACK), [driven(driver), sender(3 * MS)]).jobs[1].end_s == approx(4e-3)


def test_standing_kernels_take_their_share_of_a_gpu():
    def kernels(ms):
        return Kernels(KernelTime(compute_s=ms / 1e3), np.array([0]))

    def driver(job):
        job.set_standing_load({kernels(1): 200})
        job.at(1.0, job.finish)

    other = PlacedJob("other", np.array([0]), [Task("kernels", kernels(8))])
    assert run_jobs(Planner(RACK), [driven(driver), other]).jobs[1].end_s == approx(8e-3 / 0.8)


def test_a_driver_hears_of_neighbours_and_faults_and_can_time_its_step_under_them():
    heard, step = [], sender(MS)

    def driver(job):
        job.set_standing_load({step.tasks[0].work: 100})
        job.on_change(lambda now: heard.append((job.now_s * 1e3, run_under(now, step).end_s * 1e3)))
        job.at(20e-3, job.finish)

    fault = {"degrade": "rack0/gpu0=0.25", "at": "10 ms", "repair": "12 ms"}
    prepared = prepare(
        read_scenario(
            {"job": [{"steps": [{"compute": "1 ms"}]}], "cluster": {"ideal": True}, "fault": [fault]}
        )
    )
    elsewhere = PlacedJob(
        "elsewhere", np.array([2, 3]), [Task("wait", Delay(1e-3)), Task("send", send(MS), (0,))]
    )
    run_jobs(prepared.planner, [driven(driver), sender(1.8 * MS, start_ms=5), elsewhere], prepared.faults)
    # The neighbour has 90% of the link, so it sends from 5 to 7 ms.
    assert np.array(heard) == approx(np.array([(5, 2), (7, 1), (10, 4), (12, 1)]))
