"""The published measurements, which benchmarks/llm_accuracy.py lists with their sources."""

import runpy
from pathlib import Path
from statistics import fmean

import pytest

import rackfabric
from rackfabric.engine.planner import Planner
from rackfabric.llm.models import read_model
from rackfabric.llm.training.bounds import StepBounds
from rackfabric.llm.training.defaults import TrainOptions

PUBLISHED = runpy.run_path(str(Path(__file__).resolve().parents[2] / "benchmarks" / "llm_accuracy.py"))


def predicted_s(run):
    if run.options["pp"] <= 16:
        return run.predicted_s()
    # The four deepest pipelines take 15 s each to simulate, which the benchmark does. Their floor has the
    # same compute and collectives, and lacks only the sends and the waits that they cause.
    planner, shape = Planner(rackfabric.load_cluster(run.topology, run.gpus // 8)), read_model(run.model)
    return StepBounds(planner, shape, "bf16").of_step_s(TrainOptions(**run.options).filled(shape, run.gpus))


def test_training_runs_are_within_10_percent_on_average_and_15_at_worst():
    errors = {run.name: abs(predicted_s(run) / run.measured_s - 1) for run in PUBLISHED["RUNS"]}
    assert len(errors) == 12
    assert fmean(errors.values()) <= 0.10 and max(errors.values()) <= 0.15, errors


@pytest.mark.parametrize("ranks", [16, 32, 64, 128, 256])
def test_deepep_decode_times_are_within_25_percent(ranks):
    assert PUBLISHED["deepep_us"](ranks) == pytest.approx(PUBLISHED["DEEPEP_US"][ranks], rel=0.25)


def test_the_shipped_findings_hold():
    def tokens(name, *keys):
        return {
            tuple(row[key] for key in keys): row["tokens_per_s"] for row in rackfabric.sweep(name, workers=1)
        }

    training = tokens("llama-405b-training", "system", "precision")
    assert training["Helios", "bf16"] / training["Vera Rubin NVL72", "bf16"] == pytest.approx(1.3, abs=0.06)
    assert training["Helios", "bf16"] / training["MI355X", "bf16"] == pytest.approx(2.2, abs=0.1)
    decoding = tokens("deepseek-v3-decoding", "system", "batch")
    for system in ("Helios", "Vera Rubin NVL72"):
        assert 4 < decoding[system, 256] / decoding["MI355X", 256] < 5
    spread = tokens("experts-across-racks", "racks", "scale_out.nics_per_gpu")
    for racks in (2, 4, 8):
        assert 0.18 < 1 - spread[racks, 3] / spread[1, 3] < 0.34
        assert 0.4 < 1 - spread[racks, 1] / spread[1, 1] < 0.6
