"""What a buyer decides on: shares of the cost, ratios with their bands, and what tuning would save."""

from pathlib import Path

import numpy as np
import pytest
from pytest import approx

from rackfabric import InputError, load_cluster, plan, run, sweep, train
from rackfabric.cost.prices import SHIPPED_PRICES, parse_amount
from rackfabric.cost.shares import Tenancy, cluster_shares, idle_gpus
from rackfabric.studies.planning.space import Condition, DesignSpace
from rackfabric.studies.ratios import Estimate, Ratio
from rackfabric.studies.study import open_study
from rackfabric.view.chart import Label

LLAMA_8B = str(Path(__file__).with_name("llama-8b.json"))
NICS = "scale_out.nics_per_gpu"
MODEL = {"model": LLAMA_8B, "tp": 2, "global_batch": 4, "seq_len": 1024}
SMALL = {"rack.gpus": 4, NICS: 1}
FIVE_YEARS_S = 5 * 365 * 86_400


def planned(study, **table):
    return plan(study | {"plan": {"contenders": 0, **table}}, workers=1)


def test_jobs_split_a_gpu_only_while_they_hold_it_together():
    first, second = Tenancy(np.arange(4), 0, 2), Tenancy(np.arange(2, 6), 1, 3)
    later = Tenancy(np.arange(4), 5, 6, unused_gpus=1)
    assert cluster_shares([first, second, later], 10) == approx([0.3, 0.3, 0.5])
    assert idle_gpus([first, second, later], 10) == 3


@pytest.mark.parametrize("racks", [2, 4])
def test_each_tenant_bears_its_own_gpus_and_idle_ones_are_named(racks):
    jobs = [{"name": name, "ranks": 4, "train": MODEL} for name in "ab"]
    study = {"cluster": SMALL | {"racks": racks}, "job": jobs, "prices": str(SHIPPED_PRICES)}
    swept, ran = sweep(study, workers=1), run(study)
    [row] = swept
    cost = 1e6 * row["ownership_cost"] / racks / FIVE_YEARS_S / row["a.tokens_per_s"]
    assert row["a.cost_per_million_tokens"] == approx(cost) == ran.jobs[0].figures["cost_per_million_tokens"]
    plans = [planned(study, rank_by="cost_per_million_tokens", alone=alone) for alone in (False, True)]
    assert [result.chosen["score"] for result in plans] == approx([cost, cost])
    assert row["cluster_idle_gpus"] == 4 * racks - 8
    assert row["cluster_idle_cost"] == approx(row["total_cost"] * (racks - 2) / racks)
    for result in (swept, ran, plans[0]):
        assert ("8 of the 16 GPUs are idle" in " ".join(result.answer.notes)) == (racks == 4)


def test_a_plan_buys_no_idle_racks_to_fill_its_switch():
    study = {"cluster": SMALL, "job": [{"ranks": 8, "train": MODEL}], "vary": {"racks": [8, 2]}}
    result = planned(study, rank_by="cost_per_million_tokens")
    assert result.designs[0]["score"] < result.designs[1]["score"] and result.chosen["racks"] == 2


def test_the_band_of_a_step_holds_the_errors_of_compute_and_of_transfers():
    step = train(load_cluster("h100", 2), LLAMA_8B, tp=1, zero=3, global_batch=16, seq_len=256)
    sources = {source for source, ends in step.errors.of_time.items() if any(ends)}
    assert {"gpu.kernel_launch", f"model error: dense step of {step.model}, kernels"} < sources
    assert any(source.startswith("model error") and "dense step" not in source for source in sources)


def test_a_jobs_late_start_moves_the_band_of_its_end():
    job = {"steps": [{"collective": "all-reduce", "size": "1 GB"}]}
    study = {"cluster": {"topology": "h100"}, "job": [job], "vary": {"start": ["0 s", "1 s"]}}
    now, late = sweep(study, workers=1)
    assert (late["time_low_s"], late["time_high_s"]) == approx(
        (1 + now["time_low_s"], 1 + now["time_high_s"])
    )


def test_a_layout_that_does_not_fit_never_wins_and_is_not_drawn():
    job = {"train": {"model": "llama-3.1-70b", "recompute": "none", "global_batch": 32, "seq_len": 1024}}
    study = {"cluster": {"topology": "h100", "racks": 4}, "job": [job], "vary": {"tp": [1, 2, 8]}}
    rows = sweep(study, workers=1)
    assert [(row["status"], row["ratio"]) for row in rows] == [("does not fit", None)] * 2 + [("ok", 1)]
    assert "tp 8" in rows.answer.finding[0] and "tp 1" not in rows.answer.headline
    for name in ("time", "tokens"):
        assert np.isnan(rows.answer.chart(name).panels[0].marks[0].y).tolist() == [True, True, False]
    result = planned(study, rank_by="tokens_per_s")
    assert [row["ratio"] for row in result.designs] == [None, None, 1]
    assert len(result.answer.chart("ranking").panels[0].marks[0].lengths) == 1


def test_steps_of_unequal_batches_are_compared_by_their_tokens():
    job = {"train": {"model": LLAMA_8B, "tp": 2, "seq_len": 1024}}
    rows = sweep({"cluster": SMALL, "job": [job], "vary": {"global_batch": [2, 16]}}, workers=1)
    small, large = rows
    assert small["time_s"] < large["time_s"] and large["ratio"] == 1
    assert small["ratio"] == approx(large["tokens_per_s"] / small["tokens_per_s"])
    assert rows.answer.key_figures[0].label.endswith("fastest: global batch 16")


def test_shared_errors_cancel_and_the_others_add_in_quadrature():
    shared = {"both": (-0.5, 0.7)}
    ratio = Estimate(3, shared | {"own": (-0.3, 0.06)}).over(Estimate(2, shared | {"other": (-0.08, 0.4)}))
    assert ratio == approx((1.5, 1.5 * np.exp(-0.5), 1.5 * np.exp(0.1)))


@pytest.mark.parametrize(
    ("ratio", "words"),
    [
        ((1.05, 1.04, 1.07), "4 to 7% faster"),
        ((0.5, 0.4, 0.8), "25 to 150% slower"),
        ((1.5, 1.5, 1.5), "50% faster"),
        ((4, 4, 4), "4.0 times faster"),
        ((1.05, 0.99, 1.2), "too close to call"),
    ],
)
def test_a_ratio_in_words(ratio, words):
    assert Ratio(*ratio).speed_in_words() == words


def test_a_sweep_gives_each_row_over_the_best(exchange):
    rows = sweep(exchange, workers=1)
    assert [(row["ratio_low"], row["ratio"], row["ratio_high"]) for row in rows] == [
        approx((ratio,) * 3) for ratio in (3, 1.5, 1)
    ]
    assert (
        "With 3 NICs per GPU it is 50% faster than with 2 NICs per GPU, and 3.0 times" in rows.answer.headline
    )


def test_a_ratios_band_is_far_narrower_than_a_times_unless_the_systems_differ(exchange):
    exchange["cluster"]["ideal"] = False
    slow, _, best = sweep(exchange, workers=1)
    assert (best["ratio_low"], best["ratio"], best["ratio_high"]) == (1, 1, 1)
    assert 1 < slow["ratio_low"] < slow["ratio"] == approx(slow["time_s"] / best["time_s"])
    assert (
        np.log(slow["ratio_high"] / slow["ratio_low"]) < np.log(slow["time_high_s"] / slow["time_low_s"]) / 4
    )
    job = {"steps": [{"collective": "all-reduce", "size": "1 GB"}]}
    study = {"cluster": {"racks": 1}, "job": [job], "vary": {"topology": ["h100", "b200"]}}
    slow, best = sweep(study, workers=1)
    assert slow["ratio_high"] / slow["ratio"] > slow["time_high_s"] / slow["time_s"]


def test_designs_that_a_job_cannot_tell_apart_are_too_close_to_call():
    job = {"ranks": "0-3", "steps": [{"collective": "all-reduce", "size": "1 GB"}]}
    rows = sweep({"cluster": {"racks": 2, "rack.gpus": 4}, "job": [job], "vary": {NICS: [2, 1]}}, workers=1)
    assert (
        "too close to call for 1 NIC per GPU against 2 NICs per GPU (the same speed)" in rows.answer.headline
    )


def test_a_plans_ratio_is_of_its_score_over_the_prices_ranges(exchange):
    # 8 GPUs cost $800 and each NIC of a GPU adds $80, or $40 to $160: 960 / 880, or 880 / 840 to 1120 / 960.
    free = {"price": 0, "power": "0 W"}
    rated = free | {"rate": "800 Gb/s"}
    exchange["prices"] = {
        "gpu": free | {"price": 100},
        "nic": [rated | {"price": 10, "range": [5, 20]}],
        "switch": [rated | {"ports": 128}],
        "optic": [rated],
        "fibre": {"price": 0},
    }
    chosen, second, _ = planned(exchange, time="30 ms").designs
    assert (chosen["ratio_low"], chosen["ratio"], chosen["ratio_high"]) == (1, 1, 1)
    assert (second["ratio_low"], second["ratio"], second["ratio_high"]) == approx(
        (880 / 840, 960 / 880, 1120 / 960)
    )


def test_a_plan_says_what_tuned_software_would_save():
    # Only tuned software relays one GPU's 3 GB through the idle NICs of its rack.
    matrix = np.zeros((8, 8))
    matrix[0, 4] = 3e9
    job = {"steps": [{"traffic": matrix.tolist()}]}
    study = {"cluster": {"racks": 2, "rack.gpus": 4}, "job": [job], "vary": {NICS: [1, 2, 3]}}
    today = planned(study, time="20 ms")
    tuned = planned(study | {"cluster": study["cluster"] | {"library.software": "tuned"}}, time="20 ms")
    assert (today.chosen[NICS], tuned.chosen[NICS], tuned.tuned) == (2, 1, None)
    assert today.tuned == {"number": 0, "score": tuned.chosen["score"], "saving": approx(212_480)}
    assert "Tuned software would save $212,480: 1 NIC per GPU would then do" in " ".join(today.answer.finding)
    assert planned(study, time="1 s").tuned["saving"] == 0
    missed = planned(study, time="5 ms")
    assert missed.chosen is None and "With tuned software, 2 NICs per GPU would" in missed.answer.headline


def test_every_design_has_a_letter_and_a_reason_and_only_used_inputs_are_listed(exchange):
    exchange["vary"][NICS].append(4)
    exchange["plan"] = {"time": "20 ms", "budget": "$700,000", "contenders": 0}
    answer = plan(exchange, workers=1).answer
    [table] = [table for table in answer.tables if table.title.startswith("Why each design")]
    assert [row[:3:2] for row in table.rows] == [["A", "2"], ["B", "3"], ["C", "1"], ["D", "4"]]
    assert "against 20 ms (bottleneck nic)" in table.rows[2][-1] and "cannot run" in table.rows[3][-1]
    [panel] = answer.chart("pareto").panels
    letters = {mark.text: mark.x for mark in panel.marks if isinstance(mark, Label)}
    assert letters == {"A": 424_960, "B": 637_440, "C": 212_480}
    assert [row[0].split()[0] for row in answer.assumptions[0].rows] == [
        *("GPU,", "switch,", "NIC,", "optic,", "fibre,", "a")
    ]


def test_a_study_names_the_software_of_a_benchs_own_cluster():
    own = {"collective": "all-reduce", "size": "1 MB", "cluster": {"library.software": "tuned"}}
    study = {"cluster": SMALL, "bench": [own]}
    assert sweep(study, workers=1).answer.json()["software"] == "tuned"
    study["bench"].append({"collective": "all-gather", "size": "1 MB"})
    assert sweep(study, workers=1).answer.json()["software"] == "today and tuned"


def test_a_varied_fault_is_not_told_as_every_cases(exchange):
    exchange["vary"] = {"fail": [["plane0"], []]}
    assert sweep(exchange, workers=1).answer.json()["faults"] == []


@pytest.mark.parametrize(
    ("written", "amount"),
    [
        ("$700,000", 7e5),
        ("£1,250", 1250),
        ("700,000", 7e5),
        ("€700,000", 7e5),
        ("$1,250M", 1.25e9),
        ("$1.250", 1.25),
    ],
)
def test_a_sum_with_thousands_is_read(written, amount):
    assert parse_amount(written) == amount


@pytest.mark.parametrize("written", ["€1,250", "€700.000", "1,000M"])
def test_a_sum_that_may_have_three_decimals_is_refused(written):
    with pytest.raises(InputError, match="ambiguous"):
        parse_amount(written)


@pytest.mark.slow
def test_a_default_layout_and_its_batch_stay_when_a_design_runs_again():
    study = {"cluster": {"racks": 2}, "job": [{"ranks": 100, "train": {"model": "qwen3-235b-a22b"}}]}
    with open_study(study, "plan", {"workers": 1}) as (opened, runner):
        space = DesignSpace(opened, runner)
        found = space.run_all()[0][Condition(0)]
        [held] = space.run([(0, Condition(0), {})], "again")
        assert runner.computed == 2 and held.time_s == found.time_s


def test_a_figure_with_no_noticeable_effect_breaks_no_tie(tmp_path):
    # One switch joins the racks in either design, so they are the same network.
    (tmp_path / "own.toml").write_text(
        """
        rack.gpus = 2
        scale_up = { switches = 1, links_per_switch = 1, link_rate = "1 TB/s" }
        scale_out.nic_rate = "100 GB/s"
        scale_out.switch_latency = { value = "300 ns", range = ["150 ns", "600 ns"] }
        """
    )
    study = {
        "cluster": {"topology": str(tmp_path / "own.toml"), "racks": 2},
        "job": [{"steps": [{"collective": "all-to-all", "size": "10 GB"}]}],
        "vary": {"scale_out.design": ["fat-tree", "rail-optimized"]},
    }
    result = planned(study, time="1 s", contenders=2)
    assert result.survives and result.wins == [{"number": 0, "share": 1}]
