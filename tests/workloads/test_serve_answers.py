"""What `serve` answers by default: settled tails, one limit, the cost of faults, and the layout."""

import warnings

import numpy as np
import pytest
from pytest import approx

from rackfabric import Job, Serving, load_cluster, run, serve, simulate, sweep
from rackfabric.workloads.serving.settling import tail_interval_s

LLAMA, MIXTRAL = "llama-3.1-70b", "mixtral-8x7b"
H100 = load_cluster("h100")
SHORT = {"context": 512, "output_tokens": 64}


def served(cluster, model=LLAMA, **options):
    return serve(cluster, model, all_plots=False, **options)


def test_a_tails_interval_covers_the_exact_value_of_a_queue():
    # In an M/M/1 queue with rates 0.7 and 1, the time in the system is exponential with rate 0.3.
    rng, exact_s, covered = np.random.default_rng(0), np.log(100) / 0.3, 0
    for _ in range(100):
        work_s, gaps_s = rng.exponential([[1], [1 / 0.7]], (2, 20_000))
        walk_s = np.concatenate(([0], np.cumsum(work_s - gaps_s)[:-1]))
        low_s, high_s = tail_interval_s(walk_s - np.minimum.accumulate(walk_s) + work_s)
        covered += low_s < exact_s < high_s
    assert 80 <= covered <= 97


@pytest.mark.slow
def test_a_busy_service_runs_until_its_tail_is_the_same_for_any_seed():
    results = [served(load_cluster("h100", seed=seed), tp=8, arrival_rate=2.8) for seed in range(3)]
    tails_s = [result.time_to_first_token_p99_s for result in results]
    assert max(tails_s) < 1.25 * min(tails_s)
    for result, tail_s in zip(results, tails_s, strict=True):
        assert result.settled and "by chance" in result.answer.headline
        data = result.answer.data
        assert data["time_to_first_token_p99_low_s"] < tail_s < data["time_to_first_token_p99_high_s"]


def test_a_short_run_near_the_capacity_is_not_called_settled():
    result = served(H100, tp=8, arrival_rate=3.4, requests=600)
    assert not result.settled and "has not settled" in result.answer.headline


@pytest.mark.slow
def test_the_search_for_a_steady_state_is_bounded(monkeypatch):
    monkeypatch.setattr("rackfabric.workloads.serving.settling._MOST_ARRIVALS", 8000)
    assert "not settled after 8,000 requests" in served(H100, tp=8, arrival_rate=3.4).warnings[0]


@pytest.mark.slow
def test_a_load_just_over_the_capacity_is_said_never_to_settle():
    capacity = served(H100, tp=8, arrival_rate=10, requests=3000).requests_per_s
    result = served(H100, tp=8, arrival_rate=1.06 * capacity)
    assert (result.overloaded, result.settled, result.time_to_first_token_p99_high_s) == (True, False, None)
    assert result.answer.headline.startswith("This load never settles")


def test_a_run_tells_of_its_overloaded_service():
    job = Job("chat", workload=Serving(LLAMA, tp=8, arrival_rate=20))
    assert "faster than they are served" in " ".join(simulate(H100, [job], all_plots=False).answer.warnings)


@pytest.mark.parametrize(
    ("model", "options", "limit", "words"),
    [("deepseek-v3", {"batch": 1}, "launch", "launches and the host"), (LLAMA, {"tp": 1}, "hbm", "HBM")],
)
def test_every_command_names_the_largest_part_of_a_token(model, options, limit, words):
    result = served(load_cluster(), model, **options)
    parts_s = {name: getattr(result, f"{name}_s") for name in ("compute", "hbm", "network", "launch")}
    assert result.limited_by == max(parts_s, key=parts_s.get) == limit
    assert f"limited by {words}." in result.answer.headline and "likely" in result.answer.finding[0]
    assert [row[-1] for row in result.answer.tables[1].rows if row[0] == str(result.batch)] == [words]
    assert f"limited by {words}" in str(result.answer.chart("throughput").panels[0].marks)
    scenario = {"job": [{"serve": {"model": model, **options}}]}
    ran, [swept, _] = run(scenario), sweep(scenario | {"vary": {"racks": [1, 2]}}, workers=1).rows
    assert {ran.jobs[0].limited_by, ran.jobs[0].bottleneck, swept["limited_by"], swept["bottleneck"]} == {
        limit
    }
    assert f"is {words}." in ran.answer.headline


@pytest.mark.parametrize("load", [{}, {"concurrency": 4, **SHORT}])
def test_an_answer_is_held_against_a_healthy_cluster_and_tuned_software(load):
    slow = {"rack0/gpu3": 0.5}
    result = serve(load_cluster("h100", degrade=slow), LLAMA, tp=8, **load)
    healthy = served(H100, tp=8, **load)
    tuned = served(load_cluster("h100", software="tuned", degrade=slow), tp=8, **load)
    assert result.healthy_time_s == healthy.time_per_token_s < result.time_per_token_s
    assert result.other_software_time_s == tuned.time_per_token_s
    assert (healthy.healthy_time_s, healthy.other_software_time_s) == (None, None)
    assert result.answer.headline.startswith("Fault: rack0/gpu3 runs at 50%. So ")
    assert (
        "of a healthy cluster" in result.answer.headline and "With tuned software" in result.answer.headline
    )


def test_a_fault_that_slows_only_the_first_token_is_told():
    result = served(load_cluster("h100", 2, degrade={"rack0/gpu*/nic0": 0.01}), tp=8, prefill_racks=1)
    assert result.healthy_time_s == approx(result.time_per_token_s)
    assert "So the first token takes" in result.answer.headline


def test_a_faulty_gpu_that_no_group_uses_is_said_to_be_avoided():
    result = served(load_cluster(fail=["rack0/gpu70"]), "deepseek-v3", ep=64)
    assert "Placement avoided rack0/gpu70" in result.answer.headline


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_more_memory_or_more_servers_is_never_a_loss(seed):
    rng = np.random.default_rng(seed)
    model = ("deepseek-v3", "qwen3-235b-a22b", "llama-3.1-405b", MIXTRAL)[seed]
    system, context = rng.choice(["h100", "b200", "mi300x"]), int(rng.choice([2048, 8192, 32768]))
    servers, hbm_gb, rates = 2, 80, []
    for grows_memory in rng.permutation([True, False] * 4):
        cluster = load_cluster(str(system), servers, settings={"gpu.hbm_capacity": f"{hbm_gb} GB"})
        job = Job(workload=Serving(model, context=context, tokens=1))
        figures = simulate(cluster, [job], all_plots=False).jobs[0].figures
        rates.append(figures["tokens_per_s"] if figures["fits"] else 0)
        hbm_gb, servers = (hbm_gb + rng.integers(10, 80), servers) if grows_memory else (hbm_gb, servers + 1)
    assert rates[-1] > rates[0] and (np.diff(rates) >= -1e-9 * rates[-1]).all()


@pytest.mark.parametrize("seed", range(6))
def test_a_fixed_batch_decodes_as_the_same_requests_do(seed):
    rng = np.random.default_rng(seed)
    model, layout = [(LLAMA, {"tp": 8}), (LLAMA, {"tp": 4, "pp": 2}), (MIXTRAL, {"tp": 2, "ep": 8})][seed % 3]
    cluster, batch, context = load_cluster("h100", 2), int(rng.integers(1, 40)), int(rng.integers(64, 1024))
    fixed = served(cluster, model, batch=batch, context=context + 16, **layout)  # the mean while decoding
    # All prompts go in one step, so that no request waits for another's.
    count, at_once = batch * fixed.replicas, {"chunk_tokens": batch * context, "warm_up": False}
    load = served(
        cluster,
        model,
        concurrency=count,
        requests=count,
        context=context,
        output_tokens=33,
        **at_once,
        **layout,
    )
    assert load.time_per_token_s == approx(fixed.time_per_token_s, rel=0.03)


def test_the_answer_says_how_a_trace_was_read(tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text("timestamp,input_length,output_length\n0,300,40\n4000,500,7\n")
    told = "read as ms, 2 requests arrive over 4 s, 0.5 a second"
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        results = (
            served(H100, trace=str(trace)),
            run({"job": [{"serve": {"model": LLAMA, "trace": str(trace)}}]}),
        )
    assert all(told in " ".join(result.answer.warnings) for result in results)
