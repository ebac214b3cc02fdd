"""Kernels in the engine: faults, other jobs and transfers reach them as they reach links."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from pytest import approx

import rackfabric
from rackfabric import Job, NoAnswerError, Serving, Training, load_cluster, simulate
from rackfabric.base import limits
from rackfabric.collectives.traffic import Pairs
from rackfabric.jobs.tasks import Delay, Exchange, Kernels, KernelTime, PlacedJob, Task

MS = 1.8e9  # bytes that an ideal Helios GPU sends within its rack in 1 ms
RACK = load_cluster(ideal=True)
LLAMA = "llama-3.1-70b"
TINY = {
    "model_type": "llama",
    "num_hidden_layers": 4,
    "hidden_size": 4096,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "vocab_size": 1000,
}


@dataclass
class Written:
    """A workload whose tasks are written out by hand."""

    tasks: list[Task]
    kind = "written"

    def placed_on(self, site):
        return PlacedJob("", site.gpus, list(self.tasks))


def kernels(ranks=(0,), after=(), hbm_bytes=0.0, **parts_ms):
    time = KernelTime(**{f"{part}_s": ms / 1e3 for part, ms in parts_ms.items()}, hbm_bytes=hbm_bytes)
    return Task("kernels", Kernels(time, np.array(ranks)), after)


def send(source, target, size_bytes, after=()):
    pairs = Pairs.of(np.array([source]), np.array([target]), np.array([size_bytes]))
    return Task("send", Exchange(pairs), after)


def delay(ms):
    return Task("delay", Delay(ms / 1e3))


def job_of(*tasks, ranks="0-3", **settings):
    return Job(ranks=ranks, workload=Written(list(tasks)), **settings)


def ends_ms(*jobs, faults=(), cluster=RACK, **options):
    """Return when each task ends, job after job."""
    result = simulate(cluster, jobs, faults, **options)
    return [step.end_s * 1e3 for job in result.jobs for step in job.steps]


@pytest.mark.parametrize(
    ("parts_ms", "degrade", "ms"),
    [
        ({"compute": 4, "hbm": 2, "launch": 1}, "rack0/gpu3=0.5", 7),  # not one of its GPUs
        ({"compute": 4, "hbm": 2, "launch": 1}, "rack0/gpu1/link*=0.5", 7),
        ({"compute": 4, "hbm": 2, "launch": 1}, "rack0/gpu1=0.5", 14),
        ({"compute": 4, "hbm": 2, "launch": 1}, "rack0/gpu1/compute=0.5", 8 + 2 + 1),
        ({"compute": 4, "hbm": 2}, ["rack0/gpu1=0.5", "rack0/gpu1/compute=0.5"], 16 + 4),
        ({"compute": 4, "hbm": 2}, ["rack0/gpu0=0.5", "rack0/gpu1/compute=0.25"], max(8 + 4, 16 + 2)),
        # The arithmetic of a kernel that HBM bounds shows only once it is the slower of the two.
        ({"hbm": 6, "hidden_compute": 2}, "rack0/gpu1/compute=0.5", 6),
        ({"hbm": 6, "hidden_compute": 2}, "rack0/gpu1/compute=0.25", 8),
        ({"hbm": 6, "hidden_compute": 2}, "rack0/gpu1=0.25", 24),
    ],
)
def test_kernels_go_at_the_pace_of_their_slowest_gpu(parts_ms, degrade, ms):
    job = job_of(kernels([0, 1], **parts_ms))
    assert ends_ms(job, faults=[{"degrade": degrade}]) == approx([ms])
    assert ends_ms(job, cluster=load_cluster(ideal=True, degrade=degrade)) == approx([ms])


def test_kernels_run_on_the_gpus_of_their_ranks():
    job = job_of(kernels([0], compute=4), kernels([1], compute=4), ranks=[9, 0])
    assert ends_ms(job, faults=[{"degrade": "rack0/gpu9=0.5"}]) == approx([8, 4])


@pytest.mark.parametrize(
    ("when", "ms"),
    [
        ({"at": "4 ms"}, 4 + 6 * 2),
        ({"at": "4 ms", "repair": "8 ms"}, 8 + 4),  # 4 + 2 ms of the work are done at the repair
        ({"repair": "6 ms"}, 6 + 7),
        ({"at": "4 ms", "reroute_delay": "5 ms"}, 4 + 6 * 2),  # Kernels have no routes to wait for.
        ({"at": "11 ms"}, 10),
    ],
)
def test_a_fault_in_mid_kernel_slows_only_the_work_done_under_it(when, ms):
    fault = {"degrade": "rack0/gpu0/compute=0.5"} | when
    assert ends_ms(job_of(kernels(compute=10)), faults=[fault]) == approx([ms])


def test_the_same_kernels_take_their_new_time_after_a_fault():
    first = kernels(compute=2)
    job = job_of(first, Task("again", first.work, (0,)), Task("again", first.work, (1,)))
    assert ends_ms(job, faults=[{"degrade": "rack0/gpu0=0.5", "at": "3 ms"}]) == approx([2, 5, 9])


@pytest.mark.parametrize("seed", range(10))
def test_kernels_end_when_the_integral_of_their_speed_reaches_their_work(seed):
    rng, faults, speed = np.random.default_rng(seed), [], np.ones(60)  # in each millisecond
    for _ in range(4):
        at, repair = np.sort(rng.choice(20, 2, replace=False))
        left = rng.uniform(0.2, 0.9)
        faults.append({"degrade": {"rack0/gpu0/compute": left}, "at": f"{at} ms", "repair": f"{repair} ms"})
        speed[at:repair] *= left
    work_ms = rng.uniform(1, 4, 3)
    tasks = [kernels(compute=ms, after=(n - 1,) if n else ()) for n, ms in enumerate(work_ms)]
    expected_ms = np.interp(work_ms.cumsum(), [0, *speed.cumsum()], range(61))
    assert ends_ms(job_of(*tasks), faults=faults) == approx(expected_ms)


@pytest.mark.parametrize("part", ["rack0/gpu0", "rack0/gpu0/compute"])
def test_a_gpu_that_dies_in_mid_kernel_stops_its_job_even_if_it_is_repaired(part):
    with pytest.raises(NoAnswerError, match=r"at 4 ms.*rack0/gpu0 is dead"):
        ends_ms(job_of(kernels(compute=10)), faults=[{"fail": part, "at": "4 ms", "repair": "5 ms"}])


def test_kernels_wait_only_for_their_own_late_ranks():
    job = job_of(kernels([0], compute=4), kernels([1, 2], compute=4), late={2: "3 ms"})
    assert ends_ms(job) == approx([4, 7])


@pytest.mark.parametrize(
    ("second", "ms"),
    [
        ({}, [14, 8]),  # Each has half the GPU until the 4 ms are done, and 6 of the 10 are then left.
        ({"start": "8 ms"}, [12, 14]),
        ({"ranks": "1-4"}, [14, 8]),  # One GPU in common holds up both.
        ({"ranks": "2-5"}, [10, 4]),
    ],
)
def test_two_jobs_take_equal_turns_on_a_gpu(second, ms):
    jobs = job_of(kernels([0, 1], compute=10)), job_of(kernels([0, 1], hbm=4), **second)
    assert ends_ms(*jobs) == approx(ms)


@pytest.mark.parametrize("seed", range(10))
def test_jobs_on_one_gpu_end_as_under_processor_sharing(seed):
    work_ms = np.random.default_rng(seed).uniform(1, 9, 5)
    # When a job ends, each other has done as much work, or all of its own.
    expected_ms = [np.minimum(work_ms, ms).sum() for ms in work_ms]
    assert ends_ms(*(job_of(kernels(compute=ms)) for ms in work_ms)) == approx(expected_ms)


@pytest.mark.parametrize("sharing", ["fair", "paced"])
@pytest.mark.parametrize(
    ("hbm_rate", "work", "ms"),
    [
        # Both get 0.5 TB/s until the transfer's 5 GB are through, and the kernels' other 5 GB then take 5 ms.
        ("1 TB/s", {"hbm": 10, "hbm_bytes": 10e9}, [15, 10]),
        # Kernels that arithmetic bounds take 0.2 TB/s, and leave 0.8 TB/s to the transfer.
        ("1 TB/s", {"compute": 10, "hbm_bytes": 2e9}, [10, 5 / 0.8]),
        # 1 TB/s of kernels and 1.8 TB/s of links do not fill this HBM.
        ("3 TB/s", {"compute": 10, "hbm_bytes": 10e9}, [10, 5 / 1.8]),
    ],
)
def test_kernels_share_hbm_with_a_transfer_only_as_far_as_they_use_it(hbm_rate, work, ms, sharing):
    cluster = load_cluster(ideal=True, settings={"gpu.hbm_rate": hbm_rate, "gpu.data_mover": "dma"})
    assert ends_ms(job_of(kernels(**work), send(0, 1, 5e9)), cluster=cluster, sharing=sharing) == approx(ms)


@pytest.mark.parametrize(
    ("data_mover", "others", "ms"),
    [
        ("dma", [send(0, 1, 4 * MS)], 9),
        ("compute-units", [send(0, 1, 4 * MS)], 10),  # A quarter of 4 ms is lost.
        ("compute-units", [delay(2), send(0, 1, 4 * MS, after=(0,))], 10),
        ("compute-units", [send(0, 1, 20 * MS)], 12),  # All 9 ms run at three quarters.
        ("compute-units", [send(0, 1, 2 * MS), send(0, 2, 6 * MS)], 11),  # Two cost as one does, for 8 ms.
        ("compute-units", [send(2, 3, 4 * MS)], 9),
    ],
)
def test_a_transfer_on_compute_units_slows_the_kernels_of_its_senders(data_mover, others, ms):
    cluster = load_cluster(ideal=True, settings={"gpu.data_mover": data_mover, "gpu.collective_share": 0.25})
    assert ends_ms(job_of(*others, kernels(compute=9)), cluster=cluster)[-1] == approx(ms)
    assert ends_ms(job_of(kernels(compute=9)), job_of(*others), cluster=cluster)[0] == approx(ms)


def test_a_compute_step_is_a_plain_delay_that_neither_feels_nor_slows_anything():
    plain = Job(ranks="0-3")
    plain.compute("5 ms")
    slow = {"degrade": "rack0/gpu0=0.5"}
    assert ends_ms(plain, job_of(kernels(compute=4)), faults=[slow]) == approx([5, 8])


def llama_s(*faults, jobs=1, **cluster):
    job = {"ranks": "0-71", "train": {"model": LLAMA, "tp": 8}}
    result = rackfabric.run({"cluster": cluster, "job": [job] * jobs, "fault": list(faults)})
    return np.array([job.time_s for job in result.jobs])


@pytest.fixture(scope="module")
def healthy_s():
    return rackfabric.train(load_cluster(), LLAMA, tp=8).step_time_s


@pytest.mark.parametrize("degrade", ["rack0/gpu3=0.5", "rack0/gpu3/compute=0.5"])
def test_a_slow_gpu_costs_a_training_step_the_same_in_the_cluster_and_as_a_fault_at_0_s(degrade, healthy_s):
    [step_s] = llama_s(degrade=degrade)
    assert llama_s({"degrade": degrade, "at": "0 s"}) == approx([step_s], rel=1e-9)
    # Most of a step is arithmetic, and nothing can take more than twice as long.
    assert 1.5 < step_s / healthy_s <= 2


def test_two_training_jobs_on_the_same_gpus_each_take_about_twice_as_long(healthy_s):
    assert llama_s(jobs=2) / healthy_s == approx([1.9, 1.9], abs=0.3)


LONG = {"tp": 2, "pp": 4, "global_batch": 400}
EIGHT = load_cluster(settings={"rack.gpus": 8})


@pytest.mark.slow
def test_a_long_step_is_extrapolated_alike_by_train_and_by_a_scenario(saved):
    alone = rackfabric.train(EIGHT, TINY, **LONG)
    job = {"ranks": 8, "placement": "packed", "train": {"model": str(saved(json.dumps(TINY))), **LONG}}
    [in_scenario] = rackfabric.run({"job": [job]}, cluster=EIGHT).jobs
    whole = rackfabric.train(EIGHT, TINY, **LONG, extrapolate=False)
    assert (alone.extrapolated, in_scenario.figures["extrapolated"], whole.extrapolated) == (
        True,
        True,
        False,
    )
    assert (in_scenario.time_s, in_scenario.figures["step_time_s"]) == approx(
        [alone.step_time_s] * 2, rel=1e-9
    )
    for part in ("step_time_s", "compute_s", "bubble_s", "exposed_communication_s"):
        assert getattr(alone, part) == approx(getattr(whole, part), rel=1e-3), part


@pytest.mark.slow
def test_a_fault_late_in_a_long_step_is_not_extrapolated_away():
    # With the whole rack at half speed from half time on, the second half takes twice as long.
    cluster = load_cluster(ideal=True, settings={"rack.gpus": 8})
    job = Job(ranks="0-7", workload=Training(TINY, **LONG))
    step_s = simulate(cluster, job).jobs[0].time_s
    [slowed] = simulate(cluster, job, [{"degrade": "rack0/gpu*=0.5", "at": f"{step_s / 2} s"}]).jobs
    assert (slowed.time_s, slowed.figures["extrapolated"]) == (approx(1.5 * step_s, rel=0.01), False)


@pytest.mark.slow
def test_a_scenario_takes_a_step_of_more_tasks_than_the_engine_would_run():
    def step_s(micro_batches):
        train = {"model": LLAMA, "tp": 2, "pp": 4, "global_batch": micro_batches}
        return rackfabric.run({"job": [{"ranks": "0-7", "train": train}]}, cluster=EIGHT).jobs[0].time_s

    # Every micro-batch is at least a task on each stage, and adds the same time once the pipeline is full.
    many = limits.MAX_TASKS
    each_s = (step_s(40) - step_s(20)) / 20
    assert step_s(many) == approx(step_s(20) + (many - 20) * each_s, rel=1e-3)


@pytest.mark.parametrize("command", ["train", "serve"])
def test_out_writes_a_trace_of_a_models_kernels_and_transfers(command, cli, monkeypatch):
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)  # Rasterising is slow.
    Path("tiny.json").write_text(json.dumps(TINY))
    found = cli(
        command, "tiny.json", "--set", "rack.gpus=4", "--tp", 2, "--out", "out", "--format", "json"
    ).json
    events = json.loads(Path("out/trace.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    assert {event["cat"] for event in slices} == {"compute", "communication"}
    keys = ["step_time_s"] if command == "train" else ["time_to_first_token_s", "time_per_token_s"]
    end_us = max(event["ts"] + event["dur"] for event in slices)
    assert end_us == approx(1e6 * sum(found[key] for key in keys), abs=0.01)


def served(*faults, others=(), cluster=EIGHT):
    job = Job(ranks="0-7", workload=Serving(TINY, tp=1, batch=8, tokens=2))
    return simulate(cluster, [job, *others], faults).jobs[0].figures


@pytest.mark.parametrize("slow_gpus", [1, 3])
def test_a_fault_slows_only_the_serving_replicas_that_it_touches(slow_gpus):
    healthy, degrade = served(), f"rack0/gpu[1-{slow_gpus}]=0.5"
    damaged = load_cluster(settings={"rack.gpus": 8}, degrade=degrade)
    for slowed in (served({"degrade": degrade}), served(cluster=damaged)):
        # Each slow replica of the eight gives half its tokens. The time per token is the slowest one's.
        assert slowed["tokens_per_s"] == approx(healthy["tokens_per_s"] * (8 - slow_gpus / 2) / 8)
        assert slowed["time_per_token_s"] == approx(2 * healthy["time_per_token_s"])


def test_another_job_slows_only_the_serving_replicas_whose_gpus_it_shares():
    busy = job_of(kernels([0, 1], compute=1000), ranks="2-3")
    assert served(others=[busy])["tokens_per_s"] == approx(served()["tokens_per_s"] * 7 / 8)
