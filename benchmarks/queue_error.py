"""Measure the two approximations of a queue's traffic against the engine. Run it with `crowds` or `alike`.

crowds  Each job's pace among its neighbours, against all the jobs run step by step from random phases.
alike   Jobs that share a timing, against each timed on its own GPUs.
"""

import sys
from dataclasses import replace

import numpy as np

import rackfabric
from rackfabric import Job, Training, load_cluster
from rackfabric.base.approximations import THRESHOLDS
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.simulation import run_jobs
from rackfabric.jobs.placed import place_jobs
from rackfabric.workloads.queue.neighbours import Sender, slowed_by_neighbours
from rackfabric.workloads.queue.templates import Template
from rackfabric.workloads.queue.timings import Timings

STEPS, PHASES = 6, 8


def job_of(rng: np.random.Generator, models: bool) -> Job:
    if models and rng.random() < 0.5:
        return Job(workload=Training("llama-3.1-70b", tp=1, zero=3))
    job = Job()
    job.compute(rng.uniform(0.1, 0.9))
    if rng.random() < 0.5:
        job.collective("all-reduce", rng.uniform(2e9, 20e9))
    else:
        job.collective("all-to-all", rng.uniform(0.5e9, 4e9))
    return job


def crowd_errors(seed: int) -> list[tuple[float, float]]:
    """Return each job's slowdown by its neighbours: in a queue, and step by step."""
    rng = np.random.default_rng(seed)
    ratio, count = str(rng.choice(["3:1", "7:1"])), int(rng.integers(2, 5))
    thin = {"design": "fat-tree", "oversubscription": ratio, "nics_per_gpu": 1, "switch_ports": 32}
    cluster = load_cluster(racks=4, settings={"rack.gpus": 24, "scale_out": thin})
    timings, senders = Timings(Planner(cluster), exact=True), []
    for number in range(count):
        racks = np.sort(rng.choice(4, rng.integers(2, 5), replace=False))
        gpus = (24 * racks[:, None] + np.arange(24 // count) + 24 // count * number).ravel()
        senders.append(Sender(*timings.on(Template(f"job{number}", job_of(rng, seed % 2 == 1), True), gpus)))
    predicted = slowed_by_neighbours(senders, timings)

    planner, steps_s = Planner(cluster), np.array([sender.timing.step_s for sender in senders])
    span_s, jobs = STEPS * (steps_s * predicted).max(), []
    for sender, step_s in zip(senders, steps_s * predicted, strict=True):
        jobs.append(sender.timing.template.on(sender.timing.gpus))
        jobs[-1].settings = jobs[-1].settings.model_copy(update={"repeat": int(1.3 * span_s / step_s) + 2})
    placed, measured = place_jobs(cluster, jobs), np.zeros(count)
    for _ in range(PHASES):
        starts_s = rng.random(count) * steps_s * predicted
        runs = run_jobs(planner, [replace(j, start_s=s) for j, s in zip(placed, starts_s, strict=True)]).jobs
        for number, (run, job) in enumerate(zip(runs, jobs, strict=True)):
            rounds = run.rounds(len(run.tasks) // job.settings.repeat)
            among_all = [
                r for r in rounds if starts_s.max() <= r.start_s and r.end_s <= min(o.end_s for o in runs)
            ]
            measured[number] += np.mean([r.time_s for r in among_all]) / steps_s[number] / PHASES
    return list(zip(predicted.tolist(), measured.tolist(), strict=True))


def crowds() -> None:
    pairs = []
    for seed in range(16):
        pairs += (found := crowd_errors(seed))
        print(seed, "  ".join(f"{ours:.3f} against {theirs:.3f}" for ours, theirs in found), flush=True)
    errors = np.abs([ours / theirs - 1 for ours, theirs in pairs])
    print(f"{len(errors)} jobs: median {np.median(errors):.1%}, worst {errors.max():.1%}, ", end="")
    print(f"{(errors <= 0.05).mean():.0%} within 5%")


def alike() -> None:
    thin = {"scale_out.nics_per_gpu": 1, "scale_out.oversubscription": "7:1"}
    for name, settings in (("3 NICs, 1:1", {}), ("1 NIC, 7:1", thin)):
        results = []
        for THRESHOLDS.queued_placements in (0, 10**6):
            scenario = {"cluster": {"racks": 32, **settings}, "queue": {"trace": "kalos"}}
            results.append(rackfabric.queue(scenario, duration="2 days", failures="none"))
        print(name, *(f"{r.figures['slowdown_mean']:.3f} (p99 {r.slowdown_p99:.3f})" for r in results))


if __name__ == "__main__":
    {"crowds": crowds, "alike": alike}[sys.argv[1]]()
