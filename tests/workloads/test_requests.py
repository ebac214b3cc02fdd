"""Serving requests on the engine's step times."""

from pathlib import Path

import numpy as np
import pytest
from pytest import approx

import rackfabric
from rackfabric import InputError, NoAnswerError, load_cluster, serve
from rackfabric.base.options import checked
from rackfabric.formats.requests import read_requests
from rackfabric.jobs.job import JobSite
from rackfabric.workloads.llm.models import read_model
from rackfabric.workloads.options import ServeJobOptions
from rackfabric.workloads.serving.load import load_of
from rackfabric.workloads.serving.service import Service

SAMPLES = Path(__file__).resolve().parents[3] / "shared" / "samples" / "requests"
LLAMA, H100 = "llama-3.1-70b", load_cluster("h100")
SHORT = {"context": 512, "output_tokens": 64}
CSV = "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.5,300,40\n2023-11-16 18:15:48.0,500,7\n"
LINES = '{"timestamp": 1500, "input_length": 500, "output_length": 7}\n'
LINES += '{"timestamp": 0, "input_length": 300, "output_length": 40}\n'


@pytest.mark.parametrize(
    "load", [{"concurrency": 48}, {"arrival_rate": 12}, {"concurrency": 48, "prefill_gpus": 4}]
)
def test_littles_law_holds(load):
    result = serve(H100, LLAMA, tp=4, length_spread=0.5, **SHORT, **load)
    assert result.concurrency == approx(result.requests_per_s * result.end_to_end_s, rel=0.03)
    assert result.concurrency == approx(load.get("concurrency", result.concurrency))
    assert result.requests_per_s == approx(load.get("arrival_rate", result.requests_per_s), rel=0.08)
    assert result.time_to_first_token_median_s <= result.time_to_first_token_p99_s


def test_a_lone_request_takes_what_a_fixed_batch_of_one_does():
    alone = serve(H100, LLAMA, tp=8, concurrency=1, context=1000, output_tokens=49, request_cost="0 s")
    assert alone.time_to_first_token_s == approx(serve(H100, LLAMA, tp=8, context=1000).prefill_s, rel=0.02)
    assert alone.time_per_token_s == approx(
        serve(H100, LLAMA, tp=8, batch=1, context=1024).time_per_token_s, rel=0.01
    )


def test_results_can_be_hashed():
    results = [serve(H100, LLAMA, all_plots=False, **load) for load in ({}, {}, {"concurrency": 1, **SHORT})]
    assert len(set(results)) == 2


def test_an_ideal_lone_token_reads_the_weights_once():
    # All but the input embedding, in BF16, at 3.35 TB/s on each of 8 GPUs.
    result = serve(load_cluster("h100", ideal=True), LLAMA, tp=8, concurrency=1, context=8, output_tokens=8)
    assert result.time_per_token_s == approx(2 * (70.55e9 - 128256 * 8192) / 8 / 3.35e12, rel=0.01)


@pytest.mark.parametrize(
    ("system", "racks", "model", "layout"),
    [
        ("h100", 1, LLAMA, {"tp": 8}),
        ("h200", 2, "deepseek-v3", {"tp": 1, "ep": 16, "overlap": True}),
        ("helios", 1, "qwen3-235b-a22b", {"tp": 4, "ep": 2, "expert_tp": 1, "pp": 3}),
    ],
)
def test_interpolated_steps_are_those_of_the_engine(system, racks, model, layout):
    cluster, options = load_cluster(system, racks), checked(ServeJobOptions, layout | {"concurrency": 1})
    steps = Service(
        JobSite(cluster, np.arange(cluster.gpus)), read_model(model), options, load_of(options)
    ).decode_steps
    rng, errors = np.random.default_rng(0), []
    for prefills in [False, True] * 10:
        shape = (
            float(np.exp(rng.uniform(1, 9 if prefills else 6))),
            rng.uniform(0, 0.02),
            prefills,
            rng.uniform(0.1, 1),
        )
        errors.append(
            abs(steps.by_attention(0, shape[0], *shape[2:])(shape[1]) / steps.simulated_s(*shape)[0] - 1)
        )
    assert np.median(errors) < 0.01 and max(errors) < 0.05


def test_a_rate_beyond_the_capacity_is_said_to_be():
    calm, swamped = (serve(H100, LLAMA, tp=8, arrival_rate=rate, requests=600, **SHORT) for rate in (5, 200))
    assert not calm.warnings and "faster than they are served" in swamped.warnings[0]
    assert swamped.requests_per_s < 100


def test_caches_wait_for_a_thin_network():
    # A prompt's cache is 80 layers x 8 heads x 256 values x 2 bytes x 8,192 tokens, over 8 NICs of 10 Gb/s.
    pools = {"tp": 8, "prefill_racks": 1, "context": 8192, "output_tokens": 8, "concurrency": 1}
    thin, wide = (
        serve(load_cluster("h100", 2, ideal=True, settings={"scale_out.nic_rate": rate}), LLAMA, **pools)
        for rate in ("10 Gb/s", "400 Gb/s")
    )
    size_bytes = 80 * 8 * 256 * 2 * 8192
    assert thin.time_to_first_token_s - wide.time_to_first_token_s == approx(
        size_bytes / 10e9 - size_bytes / 400e9, rel=0.01
    )


def test_caches_on_their_way_slow_the_experts_that_share_their_nics():
    cluster = load_cluster("h200", 3)
    layout = {"tp": 1, "ep": 16, "prefill_racks": 1, "prefill_ep": 8, "expert_skew": 0}
    options = checked(ServeJobOptions, layout | {"concurrency": 1})
    steps = Service(
        JobSite(cluster, np.arange(24)), read_model("deepseek-v3"), options, load_of(options)
    ).decode_steps
    attention_s = steps.attention_by_context(128)(1000)
    assert steps.by_attention(0, 128, False, sending=8)(attention_s) > 1.02 * steps.token_s(128, 1000)


def test_a_slow_gpu_slows_only_its_own_replica():
    healthy, slow = (
        serve(load_cluster("h100", degrade=degrade), LLAMA, tp=4, concurrency=2, **SHORT)
        for degrade in ({}, {"rack0/gpu0": 0.5})
    )
    assert slow.per_token_percentiles_s[5] == approx(healthy.time_per_token_s, rel=0.02)
    assert slow.time_per_token_p99_s > 1.7 * healthy.time_per_token_s


def test_drafts_give_their_expected_tokens_a_step():
    plain, never, often = (
        serve(H100, LLAMA, tp=8, batch=1, **drafts).time_per_token_s
        for drafts in ({}, {"draft_tokens": 2, "acceptance": 0}, {"draft_tokens": 2, "acceptance": 0.5})
    )
    assert never / often == approx(1 + 0.5 + 0.25) and plain < never < 1.15 * plain


def test_stages_divide_the_weights_and_whole_experts_need_no_exchange():
    one, two = (serve(H100, LLAMA, tp=4, pp=pp, batch=8) for pp in (1, 2))
    assert two.weight_bytes_per_gpu == approx(one.weight_bytes_per_gpu / 2, rel=0.01)
    assert one.time_per_token_s < two.time_per_token_s < 1.02 * one.time_per_token_s
    cut, whole = (serve(H100, "qwen3-235b-a22b", tp=8, ep=1, expert_tp=etp, batch=8) for etp in (8, 1))
    assert (whole.weight_bytes_per_gpu, whole.network_s) == approx((cut.weight_bytes_per_gpu, cut.network_s))


@pytest.mark.slow
def test_a_search_meets_its_limits_and_no_plain_layout_beats_it():
    best = serve(H100, LLAMA, max_time_per_token="30 ms", max_time_to_first_token="1 s", **SHORT)
    assert best.time_per_token_s <= 0.03 and best.time_to_first_token_s <= 1
    for tp in (4, 8):
        for concurrency in (8, 16, 32, 64):
            other = serve(H100, LLAMA, tp=tp, concurrency=concurrency, **SHORT)
            assert other.time_per_token_s > 0.03 or other.tokens_per_s < 1.05 * best.tokens_per_s
    for_users, for_gpus = np.array([point[:2] for point in best.curve]).T
    assert (np.diff(for_users) < 0).all() and (np.diff(for_gpus) > 0).all()
    assert best.plot().axes[0].lines[0].get_xydata() == approx(np.column_stack([for_users, for_gpus]))
    with pytest.raises(NoAnswerError, match="A lone request takes at least"):
        serve(H100, LLAMA, max_time_per_token="1 ms")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"concurrency": 4, "arrival_rate": 2}, "each decide the load"),
        ({"output_tokens": 4}, "output_tokens is for serving requests"),
        ({"arrival_rate": 0}, "at least 0.001"),
        ({"arrival_rate": float("nan")}, "Give a number"),
        ({"trace": "t.csv", "context": 9}, "Leave context out"),
        ({"concurrency": 100, "requests": 10}, "too few for the concurrency"),
        ({"max_time_per_token": "soon"}, "max_time_per_token"),
        ({"acceptance": 0.5}, "Give draft_tokens too"),
        ({"prefill_tp": 2}, "Give prefill_racks or prefill_gpus"),
        ({"expert_tp": 1}, "has no experts"),
    ],
)
def test_options_that_make_no_sense_together_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        serve(H100, LLAMA, **options)


@pytest.mark.parametrize(
    "text",
    [CSV, LINES, "\ufeffMy trace\r\n" + CSV.lower().replace(",", ";").replace("\n", "\r\n"), "\n" + LINES],
)
def test_both_kinds_of_trace_give_the_same_requests(tmp_path, text):
    (tmp_path / "trace").write_text(text, encoding="utf-8")
    assert [column.tolist() for column in read_requests(tmp_path / "trace")[:3]] == [
        [0, 1.5],
        [300, 500],
        [40, 7],
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV.replace("500", "-1"), "line 3: context_tokens"),
        (CSV.replace("48.0", "x"), "line 3: TIMESTAMP"),
        (LINES[:-9], "line 2: not valid JSON"),
        (LINES.replace(" 500,", ' "a",'), "line 1: "),
    ],
)
def test_a_bad_request_is_named(tmp_path, text, message):
    (tmp_path / "trace").write_text(text)
    with pytest.raises(InputError, match=message):
        read_requests(tmp_path / "trace")


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="the sample traces are not beside the checkout")
@pytest.mark.parametrize("name", ["azure-2023-conversation.csv", "mooncake-conversation.jsonl"])
def test_a_public_trace_is_served_whole(name):
    assert serve(load_cluster(), LLAMA, tp=4, trace=str(SAMPLES / name)).requests == 2000


def test_a_scenario_finds_its_trace_beside_it(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "t.csv").write_text(CSV)
    text = f'[[job]]\nranks = 8\nserve = {{ model = "{LLAMA}", trace = "t.csv" }}\n'
    (tmp_path / "in" / "s.toml").write_text(text)
    assert rackfabric.run(tmp_path / "in" / "s.toml").jobs[0].figures["output_tokens"] == 23.5


@pytest.mark.slow
def test_the_command_shows_both_latencies_and_draws_them(cli):
    command = (
        "serve",
        LLAMA,
        "-t",
        "h100",
        "--concurrency",
        "8",
        "--context",
        "256",
        "--output-tokens",
        "16",
    )
    answer = cli(*command, "--format", "json").json
    assert answer["time_per_token_low_s"] < answer["time_per_token_s"] < answer["time_per_token_high_s"]
    assert "99th percentile" in cli(*command, "--out", "r").out
    assert Path("r/report.html").is_file()


@pytest.mark.slow
def test_long_answers_are_served_until_the_run_has_settled():
    result = serve(load_cluster(), "llama-3.1-70b", arrival_rate=10, context=512, output_tokens=8000)
    assert result.tokens_per_s == approx(10 * 8000, rel=0.05) and not result.warnings
    cut_short = serve(
        load_cluster(), "llama-3.1-70b", arrival_rate=10, context=512, output_tokens=8000, requests=900
    )
    assert "has not settled" in cut_short.warnings[0]


@pytest.mark.slow
def test_no_concurrency_gets_more_than_the_prefill_pool_can_give():
    cluster, layout = load_cluster("h100", 2), {"tp": 4, "prefill_gpus": 8}
    rates = [serve(cluster, "llama-3.1-70b", concurrency=n, **layout).tokens_per_s for n in (128, 366, 1000)]
    assert rates == approx([rates[0]] * 3, rel=0.025)


@pytest.mark.slow
def test_a_search_finds_the_light_load_that_meets_a_tight_limit():
    limits = {"max_time_per_token": "50 ms", "max_time_to_first_token": "300 ms"}
    assert serve(load_cluster("h100", 2), "llama-3.1-70b", **limits).time_to_first_token_s <= 0.3
    with pytest.raises(InputError, match="Leave requests out"):
        serve(load_cluster("h100", 2), "llama-3.1-70b", requests=20, **limits)


@pytest.mark.slow
def test_a_large_cluster_serves_as_copies_of_a_part():
    job = {"serve": {"model": "llama-3.1-70b", "tp": 8, "context": 32768, "max_time_per_token": "8 ms"}}
    part, whole = (rackfabric.run({"job": [job]}, cluster={"racks": n}).jobs[0].figures for n in (4, 10))
    assert whole["tokens_per_s"] == approx(2.5 * part["tokens_per_s"], rel=0.02)
    assert whole["decode_gpus"] + whole["prefill_gpus"] + whole["idle_gpus"] == 720


def test_requests_that_wait_for_room_in_the_cache_are_noted():
    result = serve(load_cluster("h100"), "llama-3.1-70b", tp=2, concurrency=64, context=16000)
    assert result.fullest_cache_share < 0.99 and "cache fills up" in " ".join(result.warnings)
