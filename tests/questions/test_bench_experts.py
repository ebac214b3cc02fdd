import json
import pickle

import pytest
from pytest import approx

from rackfabric import InputError, Job, bench, load_cluster, run, simulate, sweep

SHAPE = {"hidden": 7168, "experts": 256, "top_k": 8}
TOKENS_BYTES = 4096 * 7168 * 2


def one(cluster, name="moe-dispatch", **options):
    [result] = bench(cluster, name, **{**SHAPE, "tokens": 4096, "all_plots": False, **options})
    return result


@pytest.mark.parametrize("name", ["moe-dispatch", "moe-combine"])
@pytest.mark.parametrize(
    ("dispatcher", "on_nic", "printed"),
    [
        ("per-expert", 4, 8),
        ("all-to-all", 4, 8),
        ("per-gpu", 6.523 / 2, 6.523),
        ("per-domain", 0.9965, 1.993),
        ("all-domains", 1, 2),
    ],
)
def test_two_ideal_servers_by_hand(name, dispatcher, on_nic, printed):
    result = one(load_cluster("h100", 2, ideal=True), name, dispatcher=dispatcher)
    assert result.time_s == approx(on_nic * TOKENS_BYTES / 50e9, rel=1e-4)  # 4.70 ms down to 1.17 ms
    assert (result.wire_bytes_per_s, result.printed_bytes_per_s) == approx(
        (50e9, 50e9 * printed / on_nic), 1e-4
    )
    assert result.dispatcher == result.algorithm == dispatcher


def test_forwarding_runs_beside_the_network_and_can_be_the_limit():
    # Each H800 hands two GPUs' tokens to 7 others, each of which needs 6.523 / 16 of them, at 200 GB/s.
    result = one(load_cluster("h800", 2, ideal=True))
    assert result.time_s == approx(2 * 7 * 6.523 / 16 * TOKENS_BYTES / 200e9, rel=1e-4)
    assert result.scale_up_bytes_per_s == approx(200e9)


def test_the_default_is_no_slower_than_a_user_reports_for_deepep():
    job = Job()
    job.pattern("moe-dispatch", tokens=4096, **SHAPE)
    [step] = simulate(load_cluster("h200", 2), job, all_plots=False).jobs[0].steps
    assert 1.17e-3 < step.time_s < 2.86e-3 and step.algorithm == "per-domain"
    assert step.size_bytes == approx(16 * (0.9965 + 2 * 7 * 6.523 / 16) * TOKENS_BYTES, rel=1e-4)


def test_faults_and_neighbours_act_on_it():
    slow = one(load_cluster("h100", 2, ideal=True, degrade={"rack0/gpu0/nic0": 0.5}))
    assert (slow.time_s, slow.healthy_time_s) == approx((2 * 1.1703e-3, 1.1703e-3), rel=1e-3)
    shared = load_cluster("h100", 2, ideal=True, settings={"scale_out.gpus_per_nic": 2})
    jobs = [Job(ranks=range(first, 16, 2)) for first in (0, 1)]
    for job in jobs:
        job.pattern("moe-dispatch", tokens=4096, **SHAPE)
    assert [job.slowdown for job in simulate(shared, jobs, all_plots=False).jobs] == approx([2, 2])


def test_a_study_varies_the_dispatcher():
    step = {"pattern": "moe-dispatch", "tokens": 4096, **SHAPE}
    study = {"cluster": {"topology": "h100", "racks": 2, "ideal": True}, "job": [{"steps": [step]}]}
    rows = sweep(study | {"vary": {"dispatcher": ["per-domain", "per-expert"]}}, workers=1)
    assert [row["time_s"] for row in rows] == approx([1.17e-3, 4.70e-3], rel=1e-3)


def test_a_model_gives_its_shape_and_its_precision():
    cluster = load_cluster("h100")
    [out], [back] = (
        bench(cluster, name, model="deepseek-v3", tokens=1) for name in ("moe-dispatch", "moe-combine")
    )
    assert (out.size_bytes, back.size_bytes, out.top_k, out.experts) == (7392, 14336, 8, 256)


def test_a_sweep_has_its_plots_and_can_be_pickled():
    results = pickle.loads(pickle.dumps(bench(load_cluster("h100", 2), "moe-combine", tokens=["1:4", 100])))
    assert [result.tokens for result in results] == [1, 2, 4, 100]
    wire, printed, *_ = results.answer.chart("bandwidth").panels[0].marks
    assert (wire.x, printed.name) == ([1, 2, 4, 100], "as DeepEP prints it")
    assert printed.y == approx([2 * rate for rate in wire.y])
    assert results.answer.chart("latency").panels[0].marks[0].y == [result.time_s for result in results]


def test_the_command_compares_dispatchers(cli):
    shape = "--hidden 7168 --top-k 8 --experts 256 --bytes-per-value 1"
    flags = f"-t h100 --racks 2 --ideal {shape} --tokens 1,2 --tokens 8192 --dispatcher all --format json"
    results = cli("bench", "moe-dispatch", *flags.split()).json["results"]
    assert len(results) == 15
    assert (results[2]["time_s"], results[8]["time_s"]) == approx((1.17e-3, 4.70e-3), rel=1e-3)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("moe-dispatch", {"hidden": 64}, "top_k is missing"),
        ("moe-dispatch", {"model": "llama-3.1-70b"}, "has no experts"),
        ("moe-dispatch", {"tokens": "4,096"}, "no commas inside"),
        ("moe-dispatch", {"tokens": 0}, "tokens is 0"),
        ("moe-dispatch", {"tokens": "8:2"}, "must rise"),
        ("moe-dispatch", {"tokens": []}, "numbers of tokens"),
        ("moe-dispatch", {"bytes_per_value": 0}, "above zero"),
        ("moe-dispatch", {"dispatcher": "deepep"}, "per-domain"),
        ("moe-dispatch", {"sizes": "1 MB"}, "no size or algorithm"),
        ("moe-combine", {"hidden": 8, "experts": 8, "top_k": 6, "domain_limit": 1}, "leaves only 4 of the 8"),
        ("all-to-all", {"tokens": 8}, "tokens is for moe-dispatch"),
    ],
)
def test_bad_input_gets_one_message(name, options, message):
    with pytest.raises(InputError, match=message):
        bench(load_cluster("h100", 2), name, **options)


def test_a_sweep_varies_the_tokens_and_the_dispatcher_of_a_scenarios_bench():
    vary = {"dispatcher": ["per-expert", "all-domains"], "tokens": [2048, 4096]}
    study = {"bench": [{"collective": "moe-dispatch", **SHAPE}], "vary": vary}
    rows = sweep(study, cluster={"topology": "h100", "racks": 2, "ideal": True}, workers=1)
    # A NIC of 50 GB/s carries 4 copies of each token, or 1.
    assert [row["time_s"] for row in rows] == approx([n * TOKENS_BYTES / 50e9 for n in (2, 4, 0.5, 1)], 1e-4)
    assert not any("largest size" in note for note in rows.answer.warnings)


def test_a_scenario_benches_experts_beside_collectives_and_finds_a_model_beside_itself(tmp_path):
    config = {"model_type": "mixtral", "hidden_size": 1024, "intermediate_size": 2048, "vocab_size": 1000}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 8}
    (tmp_path / "own.json").write_text(
        json.dumps(config | {"num_local_experts": 16, "num_experts_per_tok": 2})
    )
    (path := tmp_path / "both.toml").write_text(
        'cluster = { topology = "h100", racks = 2, ideal = true }\n'
        '[[bench]]\ncollective = "moe-combine"\nmodel = "own.json"\n'
        'tokens = "500:1000"\ndispatcher = "per-expert"\n'
        '[[bench]]\ncollective = "all-to-all"\nsizes = ["1 MB", "1 GB"]\n'
    )
    combine_s = 1000 * 1024 * 2 / 50e9  # One of a token's two experts is in the other server.
    result = run(path)
    assert [one.time_s for one in result.benches["moe-combine"]] == approx([combine_s / 2, combine_s])
    assert "40.96 us" in result.answer.finding[0] and "all-to-all takes 10 ms" in result.answer.finding[1]
    swept = sweep(path, workers=1)
    assert swept[0]["moe-combine.time_s"] == approx(combine_s)
    assert any("Put `tokens` in [vary]" in note for note in swept.answer.warnings)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"collective": "moe-dispatch", "size": "1 MB"}, "no size or algorithm"),
        ({"collective": "moe-dispatch", "tokens": 1.5}, "tokens is 1.5"),
        ({"collective": "all-to-all", "size": "1 MB", "top_k": 2}, "top_k is for moe-dispatch"),
    ],
)
def test_a_scenarios_bench_refuses_what_the_command_does(table, message):
    with pytest.raises(InputError, match=rf"bench\[0\].*{message}"):
        run({"bench": [table]})
