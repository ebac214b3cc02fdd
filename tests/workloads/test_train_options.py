"""Folding, sharding, precision and ways to save memory, against hand arithmetic."""

import numpy as np
import pytest
from pytest import approx

from rackfabric import InputError, load_cluster, train
from rackfabric.workloads.training.layout import TrainLayout

LLAMA, QWEN, PARAMETERS = "llama-3.1-70b", "qwen3-235b-a22b", 70_553_706_496
IDEAL, H100 = load_cluster(ideal=True), load_cluster("h100", 8)


def step(model=LLAMA, cluster=IDEAL, **options):
    return train(cluster, model, ranks=64, **{"recompute": "none"} | options)


def test_groups_are_those_of_megatrons_folding():
    layout = TrainLayout(gpus=16, seq_len=8, global_batch=16, tp=2, cp=2, ep=4, expert_tp=1, fsdp=2)
    firsts = {
        kind: layout.groups(0, kind)[0].tolist()
        for kind in ("tensor", "context", "expert", "shards", "copies", "expert shards")
    }
    assert firsts == {
        "tensor": [0, 1],
        "context": [0, 2],
        "expert": [0, 1, 2, 3],
        "shards": [0, 2, 4, 6],
        "copies": [0, 8],
        "expert shards": [0, 4],
    }


def test_experts_may_span_more_gpus_than_there_are_replicas():
    with pytest.raises(InputError, match="With --expert-tp 1, experts fold"):
        step(QWEN, tp=4, ep=64)
    folded, cut = step(QWEN, tp=4, ep=64, expert_tp=1), step(QWEN, tp=4, ep=16)
    assert folded.dp == 16 and folded.memory_by_use_bytes["weights"] == approx(
        cut.memory_by_use_bytes["weights"]
    )
    assert folded.exposed_by_parallelism_s["tensor"] < cut.exposed_by_parallelism_s["tensor"] / 2


@pytest.mark.parametrize("fsdp", [8, 64])
def test_state_is_sharded_over_the_fsdp_degree(fsdp):
    result = step(tp=1, fsdp=fsdp)
    assert result.zero == 3 and result.memory_by_use_bytes["optimizer"] == approx(12 * PARAMETERS / fsdp)


def test_a_pipeline_keeps_its_gathered_weights():
    kept, dropped = (step(pp=4, zero=3, global_batch=256, reshard=how) for how in ("auto", "always"))
    assert kept.memory_by_use_bytes["weights"] == approx(2 * PARAMETERS / 4, rel=0.04)
    assert dropped.memory_by_use_bytes["weights"] < kept.memory_by_use_bytes["weights"] / 4


def test_fp32_gradients_take_twice_the_memory_and_the_traffic():
    slow = load_cluster(ideal=True, settings={"scale_up.link_rate": "1 Gb/s"})
    narrow, wide = (step(cluster=slow, tp=1, zero=0, gradient_precision=name) for name in ("bf16", "fp32"))
    assert wide.memory_by_use_bytes["gradients"] == approx(4 * PARAMETERS)
    # An all-reduce sends 2 x 63/64 of the bytes, over 36 links of 125 MB/s.
    assert wide.step_time_s - narrow.step_time_s == approx(2 * 63 / 64 * 2 * PARAMETERS / 4.5e9, rel=0.01)


def test_narrow_products_keep_less_and_mxfp8_casts_more():
    bf16, fp8, mxfp8 = (step(tp=8, precision=name) for name in ("bf16", "fp8", "mxfp8"))
    saved = bf16.memory_by_use_bytes["activations"] - fp8.memory_by_use_bytes["activations"]
    assert saved == approx(80 * 4096 * (2 * 8192 + 28672) / 8)  # a byte of two norms and of the activation
    assert fp8.compute_s < mxfp8.compute_s < bf16.compute_s


def test_recomputed_layers_cost_their_share_of_full_recomputation():
    none, some, full = (
        step(tp=8),
        step(tp=8, recompute=None, recompute_layers=20),
        step(tp=8, recompute="full"),
    )
    assert some.recompute == "partial"
    assert some.compute_s - none.compute_s == approx((full.compute_s - none.compute_s) / 4)


def test_recomputed_modules_drop_their_activations():
    none, some = step(tp=8), step(tp=8, recompute=None, recompute_modules="Feed-Forward")
    saved = none.memory_by_use_bytes["activations"] - some.memory_by_use_bytes["activations"]
    assert saved == approx(79 * 4096 * 3 * 28672 * 2 / 8)  # One layer is whole while it is worked on.
    with pytest.raises(InputError, match="unknown module"):
        step(recompute=None, recompute_modules="everything")


def test_auto_recomputes_the_least_that_fits():
    layout = {"cluster": H100, "tp": 8, "seq_len": 8192, "micro_batch": 4, "global_batch": 64}
    auto = step(recompute="auto", **layout)
    assert auto.fits and not step(**layout).fits and 1 < auto.recompute_layers < 80
    fewer = {"recompute_modules": auto.recompute_modules, "recompute_layers": auto.recompute_layers - 1}
    assert not step(recompute=None, **fewer, **layout).fits


def test_offloading_waits_for_a_slow_host():
    slow = load_cluster(ideal=True, settings={"gpu.host_rate": "1 GB/s"})
    none, offloaded = (step(cluster=slow, tp=8, global_batch=8, offload_layers=n) for n in (None, 40))
    size_bytes = none.memory_by_use_bytes["activations"] - offloaded.memory_by_use_bytes["activations"]
    assert offloaded.compute_s == approx(2 * size_bytes * 40 / 39 / 1e9, rel=0.01)
    with pytest.raises(InputError, match="needs the rate to the host"):
        step(offload_layers=1)


def test_overlap_hides_the_expert_exchange_and_skew_slows_the_step():
    plain, overlapped, skewed = (
        step(QWEN, ep=64, global_batch=128, **more)
        for more in ({}, {"overlap_experts": True}, {"expert_skew": 0.3})
    )
    assert plain.exposed_by_parallelism_s["expert"] > 0 == overlapped.exposed_by_parallelism_s["expert"]
    # Popularities of i^-0.26 have that spread. The busiest GPU holds the hottest expert and a middling one.
    popularity = np.arange(1, 129) ** -0.26 / np.mean(np.arange(1, 129) ** -0.26)
    assert popularity.std() == approx(0.3, abs=0.01)
    ratio = skewed.exposed_by_parallelism_s["expert"] / plain.exposed_by_parallelism_s["expert"]
    assert ratio == approx((popularity[0] + popularity[64]) / 2, rel=0.03)


def test_the_default_interleave_is_the_most_that_megatron_runs():
    assert [step(pp=4, tp=8, global_batch=batch).interleave for batch in (16, 10)] == [5, 1]
    assert "not a multiple of its 4 stages" in step(pp=4, tp=8, global_batch=10, interleave=5).warnings[0]


@pytest.mark.slow
def test_llama_405b_fits_and_is_near_its_published_step_with_the_defaults():
    result = train(load_cluster("h100", 1024), "llama-3.1-405b", tp=8, pp=16, seq_len=8192, global_batch=2048)
    assert result.fits and result.interleave == 8
    assert result.step_time_s == approx(12.5, rel=0.15)
    assert result.step_time_low_s < 12.5 < result.step_time_high_s


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recompute_layers": 500}, "a stage has 94 layers"),
        ({"offload_layers": 95}, "a stage has 94 layers"),
        ({"overlap_experts": True}, "needs another micro-batch"),
    ],
)
def test_options_with_nothing_to_act_on_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        train(load_cluster(), "qwen3-235b-a22b", ep=8, **options)
