"""With no layout given, a step takes the fastest that a short search finds."""

import json

import numpy as np
import pytest
from pytest import approx

from rackfabric import load_cluster, run, search_layouts, sweep, train

DENSE = {
    "model_type": "llama",
    "num_hidden_layers": 6,
    "hidden_size": 8192,
    "num_attention_heads": 8,
    "intermediate_size": 32_768,
    "vocab_size": 32_000,
}
MIXTURE = DENSE | {"model_type": "mixtral", "intermediate_size": 8192}
MIXTURE |= {"num_local_experts": 8, "num_experts_per_tok": 2}


def step(cluster, model=DENSE, **options):
    return train(cluster, model, all_plots=False, **options)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["h100", "b200", "mi300x", "gh200"])
def test_more_memory_or_more_servers_is_never_a_loss(preset):
    rng = np.random.default_rng(list(preset.encode()))
    model, batch = [DENSE, MIXTURE][rng.integers(2)], [None, 24][rng.integers(2)]
    servers, gigabytes = int(rng.integers(2, 5)), int(rng.integers(20, 40))

    def tokens_per_s(servers, gigabytes):
        cluster = load_cluster(preset, servers, settings={"gpu.hbm_capacity": f"{gigabytes} GB"})
        result = step(cluster, model, global_batch=batch)
        assert result.fits
        return result.tokens_per_s

    least = tokens_per_s(servers, gigabytes) * (1 - 1e-9)
    assert tokens_per_s(servers + 1, gigabytes) >= least
    assert tokens_per_s(servers, 2 * gigabytes) >= least


@pytest.mark.slow
def test_deepseek_loses_nothing_by_more_memory():
    usual, larger = (load_cluster("helios", settings=more) for more in ({}, {"gpu.hbm_capacity": "500GB"}))
    assert step(larger, "deepseek-v3").tokens_per_s >= step(usual, "deepseek-v3").tokens_per_s


@pytest.mark.slow
def test_the_default_is_near_the_best_of_a_search_and_its_options_repeat_it():
    cluster = load_cluster("h100", 3)
    default, [best] = step(cluster, MIXTURE), search_layouts(cluster, MIXTURE, top=1).layouts
    assert 0.9 * best.tokens_per_s <= default.tokens_per_s <= best.tokens_per_s * (1 + 1e-9)
    assert step(cluster, MIXTURE, ranks=default.gpus, **default.options) == default


def test_a_job_in_a_scenario_takes_the_same_default():
    [job] = run({"cluster": {"topology": "h100"}, "job": [{"train": {"model": "mixtral-8x7b"}}]}).jobs
    assert job.time_s == approx(step(load_cluster("h100"), "mixtral-8x7b").step_time_s)


def test_servers_behind_a_useless_network_stay_idle():
    result = step(load_cluster("h100", 2, settings={"scale_out.nic_rate": "1 Gb/s"}))
    assert (result.gpus, result.global_batch) == (8, 8)
    assert "on 8 of 16 GPUs" in result.answer.finding[0]


def test_if_nothing_fits_the_smallest_layout_is_timed_with_a_warning():
    result = step(load_cluster("h100"), "llama-3.1-405b")
    assert (result.gpus, result.fits) == (8, False) and "does not fit" in result.warnings[0]


def test_a_search_on_some_ranks_gives_the_mfu_of_train():
    cluster, held = load_cluster("h100", 2), {"tp": 8, "pp": 1, "cp": 1, "micro_batch": 1, "ranks": 8}
    found = search_layouts(cluster, DENSE, top=1, **held)
    assert f"{step(cluster, **held).mfu:.1%} MFU" in found.answer.finding[0]


def test_a_sweeps_model_rows_have_the_time_without_their_faults(tmp_path):
    # A step on one GPU at half its speed takes twice as long.
    (model := tmp_path / "config.json").write_text(json.dumps(DENSE))
    job = {"ranks": "0", "train": {"model": str(model), "tp": 1, "seq_len": 4096}}
    study = {"cluster": {"ideal": True, "degrade": {"rack0/gpu0": 0.5}}, "job": [job]}
    [row] = sweep(study, workers=1)
    assert row["healthy_time_s"] == approx(row["time_s"] / 2, rel=1e-3)


def test_a_slow_gpu_costs_its_time_or_is_said_to_be_avoided():
    cluster = load_cluster("h100", 2, degrade={"rack1/gpu5": 0.7})
    spared, slowed = step(cluster, tp=8, ranks=8), step(cluster, tp=8)
    assert spared.healthy_time_s == approx(spared.step_time_s)
    assert "Placement avoided rack1/gpu5" in spared.answer.cost_of_faults
    assert slowed.healthy_time_s == approx(step(load_cluster("h100", 2), tp=8).step_time_s)
    assert slowed.step_time_s > 1.2 * slowed.healthy_time_s


def test_the_same_layout_is_timed_with_tuned_software_too():
    today, tuned = (load_cluster("h100", 2, settings={"software": name}) for name in ("today", "tuned"))
    assert train(today, DENSE, tp=2).other_software_time_s == approx(step(tuned, tp=2).step_time_s)
