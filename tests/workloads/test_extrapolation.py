"""Extrapolating a long training step depends only on what touches the job, and is no cliff."""

import numpy as np
import pytest
from pytest import approx

from rackfabric import Job, Training, load_cluster, simulate, train
from rackfabric.base import limits
from rackfabric.base.approximations import THRESHOLDS
from rackfabric.base.errors import InputError

DENSE = {
    "model_type": "llama",
    "num_hidden_layers": 8,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "intermediate_size": 8192,
    "vocab_size": 32_000,
}
MIXTURE = DENSE | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
FAT_TREE = {"scale_out.design": "fat-tree", "scale_out.switch_ports": 16, "routing.scale_out": "spray"}
# Eight racks of four GPUs, and two racks to a leaf. The long job is on the first three racks.
SETTINGS = FAT_TREE | {"rack.gpus": 4, "scale_out.nics_per_gpu": 1, "software": "today"}
CLUSTER = load_cluster(racks=8, settings=SETTINGS)


@pytest.fixture(autouse=True)
def every_step_is_long(monkeypatch):
    monkeypatch.setattr(THRESHOLDS, "training_tasks", 0)


def long_job(seed, **options):
    """Return a job of more than five rounds on 12 GPUs, in a random layout."""
    rng = np.random.default_rng(seed)
    tp, pp = [(1, 2), (2, 2), (1, 3), (2, 3), (4, 3), (1, 4), (2, 1)][rng.integers(7)]
    dp = 12 // (tp * pp)
    layout = {
        "tp": tp,
        "pp": pp,
        "ep": 2 if dp % 2 == 0 and rng.random() < 0.5 else 1,
        "interleave": int(rng.integers(1, 3)) if pp > 1 else 1,
        "zero": int(rng.integers(4)),
        "seq_len": int(rng.choice([512, 4096])),
        "global_batch": dp * int(rng.integers(5 * pp + 1, 9 * pp)),
    }
    return Job("long", "0-11", workload=Training(MIXTURE if layout["ep"] > 1 else DENSE, **layout | options))


def sender(ranks, size="1 GB", start=0.0):
    job = Job(ranks=ranks, start=start)
    job.collective("all-to-all", size)
    return job


def first_of(jobs, faults=(), cluster=CLUSTER):
    return simulate(cluster, jobs, faults, all_plots=False).jobs[0]


@pytest.mark.parametrize("seed", range(1, 5))
@pytest.mark.slow
def test_unrelated_jobs_and_faults_change_nothing(seed):
    job = long_job(seed)
    alone = first_of([job])
    during, after = f"{0.7 * alone.time_s} s", f"{1.001 * alone.time_s} s"
    unrelated = {
        "a job on other leaves": ([sender("16-31")], []),
        "a job on the same leaf, whose uplinks cannot fill": ([sender([12, 16], "100 GB")], []),
        # With the rack's fourth GPU too, the two jobs' eight NICs would just fill the eight uplinks.
        "an all-to-all on the same leaf, likewise": ([sender("13-31", "100 GB")], []),
        "a later job on the same GPUs": ([sender("0-11", start=after)], []),
        "a fault on other GPUs": ([], [{"fail": "rack7/gpu0", "at": during}]),
        "a repair on other GPUs": ([], [{"degrade": "rack7/gpu*=0.5", "repair": during}]),
        "a later fault on its GPUs": ([], [{"fail": "rack0/gpu0", "at": after}]),
    }
    assert "extrapolated" in alone.approximations
    for name, (jobs, faults) in unrelated.items():
        beside = first_of([job, *jobs], faults)
        assert (beside.time_s, beside.slowdown) == approx((alone.time_s, 1), rel=1e-9), name
        assert "extrapolated" in beside.approximations, name


@pytest.mark.parametrize("seed", range(12))
def test_crossing_the_threshold_moves_the_time_by_less_than_3_percent(seed, monkeypatch):
    extrapolated = first_of([long_job(seed)])
    monkeypatch.setattr(THRESHOLDS, "training_tasks", limits.MAX_TASKS)
    whole = first_of([long_job(seed)])
    assert [job.figures["extrapolated"] for job in (extrapolated, whole)] == [True, False]
    assert extrapolated.time_s == approx(whole.time_s, rel=0.03)


@pytest.mark.parametrize(
    ("nic_rate", "layout"),
    [
        ("50 Gb/s", {"pp": 6, "interleave": 2, "global_batch": 2 * 41}),  # Larger rounds hide the sends.
        ("10 Gb/s", {"tp": 2, "pp": 3, "interleave": 1, "global_batch": 2 * 100}),  # Queues fill slowly.
    ],
)
@pytest.mark.slow
def test_a_pipeline_that_waits_for_its_sends_is_within_3_percent_too(nic_rate, layout):
    slow = load_cluster(racks=3, settings=SETTINGS | {"scale_out.nic_rate": nic_rate})
    model = DENSE | {"num_hidden_layers": 12}
    quick, whole = (
        train(slow, model, **layout, extrapolate=allowed, all_plots=False) for allowed in (True, False)
    )
    assert quick.step_time_s == approx(whole.step_time_s, rel=0.03)


@pytest.mark.slow
def test_a_job_that_comes_late_in_the_step_meets_it_whole():
    step_s = first_of([long_job(0)]).time_s
    rival = sender("0-11", "10 GB", start=0.8 * step_s)
    met, whole = (first_of([long_job(0, extrapolate=allowed), rival]) for allowed in (True, False))
    assert met.slowdown > 1.001
    assert "extrapolated" not in met.approximations
    assert (met.time_s, met.slowdown) == approx((whole.time_s, whole.slowdown), rel=1e-9)


@pytest.mark.slow
def test_an_extrapolated_job_holds_its_gpus_to_its_end():
    step_s = first_of([long_job(0)]).time_s
    assert first_of([long_job(0), sender(32, start=1.01 * step_s)]).time_s == approx(step_s, rel=1e-9)
    with pytest.raises(InputError, match="free"):
        first_of([long_job(0), sender(32, start=0.95 * step_s)])


@pytest.mark.slow
def test_a_step_over_the_limit_of_tasks_runs_beside_a_job_on_other_links():
    job = long_job(0, global_batch=12 * limits.MAX_TASKS)
    assert first_of([job, sender("16-31")]).time_s == approx(first_of([job]).time_s, rel=1e-9)
    with pytest.raises(InputError, match=r"job\[0\].*touches its GPUs or links"):
        first_of([job, sender("0-11")])


def test_a_third_round_taken_from_the_first_two_gives_the_whole_steps_parts():
    layout = {"tp": 2, "pp": 2, "interleave": 2, "global_batch": 2 * 12, "ranks": 8, "all_plots": False}
    quick, whole = (train(CLUSTER, DENSE, **layout, extrapolate=allowed) for allowed in (True, False))
    assert quick.extrapolated and quick.compute_s == approx(whole.compute_s)
    assert quick.step_time_s == approx(whole.step_time_s, rel=1e-3)
    [twice] = simulate(CLUSTER, [Job(ranks=8, repeat=2, workload=Training(DENSE, **quick.options))]).jobs
    assert twice.time_s == approx(2 * quick.step_time_s)
