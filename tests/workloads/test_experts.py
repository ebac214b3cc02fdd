"""Training and serving send their tokens through the one model of expert traffic."""

import numpy as np
import pytest
from pytest import approx

from rackfabric import InputError, Job, bench, load_cluster, serve, simulate, train
from rackfabric.collectives.gating import Gating, expert_odds
from rackfabric.collectives.names import DISPATCHERS, EXPERT_EXCHANGES
from rackfabric.workloads.llm.experts import busiest_load_ratio, gating_of
from rackfabric.workloads.llm.shape import Experts

MODEL = {
    "model_type": "mixtral",
    "num_hidden_layers": 2,
    "hidden_size": 4096,
    "intermediate_size": 512,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 1024,
    "num_local_experts": 64,
    "num_experts_per_tok": 4,
}
SHAPE = {"hidden": 4096, "experts": 64, "top_k": 4}
LAYOUT = {"tp": 1, "pp": 1, "ep": 32, "seq_len": 2048, "recompute": "none"}


def exposed_s(cluster, **options):
    return train(cluster, MODEL, **LAYOUT, **options).exposed_by_parallelism_s["expert"]


def test_the_busiest_gpu_agrees_with_drawn_tokens():
    rng, ep, tokens = np.random.default_rng(2), 16, 32
    picks = rng.random((30, ep * tokens, 256)).argpartition(8)[..., :8]
    loads = [np.bincount(own.ravel() // 16).max() for own in picks]
    assert busiest_load_ratio(Gating(256, 8), ep, tokens) == approx(np.mean(loads) / (tokens * 8), rel=0.03)


@pytest.mark.parametrize("spread", [0.1, 0.6, 3])
def test_expert_skew_is_the_spread_of_the_same_popularity(spread):
    odds = expert_odds(256, 8, gating_of(Experts(256, 8, 1, frozenset()), spread).skew)
    assert odds.std() / odds.mean() == approx(spread)


@pytest.mark.parametrize("dispatcher", DISPATCHERS)
def test_a_pattern_a_benchmark_and_a_training_step_take_the_same_time(dispatcher):
    cluster, job = load_cluster("h100", 4), Job()
    keys = {**SHAPE, "tokens": 2048, "dispatcher": dispatcher, "domain_limit": 2}
    for name in EXPERT_EXCHANGES:
        job.pattern(name, **keys)
    both_s = simulate(cluster, job, all_plots=False).jobs[0].time_s
    assert sum(
        bench(cluster, name, all_plots=False, **keys)[0].time_s for name in EXPERT_EXCHANGES
    ) == approx(both_s)
    # Two layers, forward and backward. The gradients' reduction may share the links for a moment.
    assert exposed_s(cluster, dispatcher=dispatcher, domain_limit=2) == approx(4 * both_s, rel=0.05)


def test_thin_spines_slow_only_the_dispatchers_that_cross_rails():
    whole, thin = (
        load_cluster("h100", 4, settings={"scale_out": {"switch_ports": 16, "oversubscription": ratio}})
        for ratio in ("1:1", "3:1")
    )
    assert exposed_s(thin) == approx(exposed_s(whole), rel=0.02)
    assert exposed_s(thin, dispatcher="per-expert") > 1.5 * exposed_s(whole, dispatcher="per-expert")


def test_every_result_names_the_dispatcher_that_its_software_runs():
    cluster = load_cluster("h100", 4)
    assert train(cluster, MODEL, **LAYOUT).dispatcher == "per-domain"
    step = train(cluster, MODEL, **LAYOUT, framework="torchtitan")
    assert step.dispatcher == "all-to-all" and "(all-to-all)" in step.answer.headline
    for options, expected in [
        ({}, ("per-expert", "per-domain")),
        ({"engine": "trtllm"}, ("per-gpu", "per-domain")),
        ({"dispatcher": "all-domains"}, ("all-domains", "all-domains")),
        ({"prefill_dispatcher": "per-gpu", "concurrency": 32, "requests": 64}, ("per-expert", "per-gpu")),
    ]:
        served = serve(cluster, MODEL, tp=1, ep=32, context=64, **options)
        assert (served.dispatcher, served.prefill_dispatcher) == expected
        assert f"({expected[0]})" in served.answer.headline


def test_a_dense_model_has_no_dispatcher():
    for question in (train, serve):
        with pytest.raises(InputError, match=r"dispatcher is per-gpu, but llama.* has no experts"):
            question(load_cluster(), "llama-3.1-70b", tp=8, dispatcher="per-gpu")
