"""What the results of training and serving have in common."""

from dataclasses import replace

import pytest

from rackfabric import Job, Serving, Training, load_cluster, train
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.simulation import run_alone

GPT = {
    "model_type": "gpt2",
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
    "n_positions": 1024,
    "vocab_size": 50257,
}


@pytest.mark.parametrize("workload", [Training(GPT, tp=2), Serving(GPT, tokens=1)], ids=["train", "serve"])
def test_a_job_fits_only_in_the_memory_that_other_jobs_leave(workload):
    [run] = run_alone(Planner(load_cluster("h100")), Job(workload=workload)).jobs
    own_bytes = run.summary().memory_bytes_per_gpu
    assert run.job.memory_bytes == own_bytes
    roomy, full = (replace(run, others_memory_bytes=80e9 - own_bytes + n).summary() for n in (-1, 1))
    assert roomy.fits and not roomy.warnings
    assert not full.fits and "of other jobs" in full.warnings[0]


def test_a_row_is_flat():
    result = train(load_cluster("h100"), GPT, tp=2, recompute_modules="activations, norms")
    [row] = result.rows
    assert all(isinstance(value, str | int | float | None) for value in row.values())
    assert row["exposed_tensor_s"] == result.exposed_by_parallelism_s["tensor"]
    assert row["memory_weights_bytes"] == result.memory_by_use_bytes["weights"]
    assert row["recompute_modules"] == "norms,activations"
