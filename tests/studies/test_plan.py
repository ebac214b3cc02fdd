import json
import re
from itertools import product

import numpy as np
import pytest
from pytest import approx

from rackfabric import InputError, NoAnswerError, describe, load_cluster, plan, run

NICS = "scale_out.nics_per_gpu"
CHOICES = {
    NICS: [1, 2, 3],
    "scale_out.design": ["fat-tree", "rail-optimized"],
    "scale_out.oversubscription": ["1:1", "3:1"],
}
SMALL = {"rack.gpus": 8, "scale_out.switch_ports": 16, "racks": 4, "routing.relay": "needed"}
JOB = {"steps": [{"collective": "all-to-all", "size": "1 GB", "algorithm": "direct"}]}


def planned(study, **table):
    return plan(study | {"plan": {"contenders": 0, **table}}, workers=1)


def brute(settings, fail=()):
    """Return one design's cost, power and time, with no study code."""
    bill = describe(load_cluster(settings=SMALL | settings)).materials
    try:
        time_s = run({"job": [JOB]}, cluster=SMALL | settings | {"fail": list(fail)}).jobs[0].end_s
    except NoAnswerError:
        time_s = np.inf
    return bill.cost, bill.power_w, time_s


@pytest.mark.slow
def test_plan_picks_what_brute_force_picks(tmp_path):
    designs = [dict(zip(CHOICES, values, strict=True)) for values in product(*CHOICES.values())]
    whole = np.array([brute(design) for design in designs])
    damaged_s = np.maximum(whole[:, 2], [brute(design, ["plane0/spine0"])[2] for design in designs])
    cost, power_w, whole_s = whole.T
    rng, picks = np.random.default_rng(0), set()
    for survive in [[], ["plane0/spine0"]] * 9:
        time_s = damaged_s if survive else whole_s
        target_s, budget, most_w = (
            rng.uniform(2e-3, 12e-3),
            rng.uniform(0.5, 1.2) * cost.max(),
            0.9 * power_w.max(),
        )
        table = {"time": f"{target_s} s", "budget": budget, "power": f"{most_w} W", "survive": survive}
        study = {"cluster": SMALL, "job": [JOB], "vary": CHOICES, "plan": table | {"contenders": 0}}
        result = plan(study, workers=1, checkpoint=tmp_path / "cases.jsonl")

        meets = (time_s <= target_s) & (cost <= budget) & (power_w <= most_w)
        ranked = sorted(np.flatnonzero(meets), key=lambda n: (cost[n], round(time_s[n], 12)))
        assert [row["meets"] for row in result.designs] == meets.tolist()
        assert [row["number"] for row in filter(None, [result.chosen, *result.runners_up])] == ranked[:6]
        pareto_front = {
            (c, round(t, 12))
            for c, t in zip(cost, time_s, strict=True)
            if t < np.inf and not any((cost <= c) & (time_s < t - 1e-12) | (cost < c) & (time_s <= t + 1e-12))
        }
        assert [(row["cost"], round(row["time_s"], 12)) for row in result.pareto] == sorted(pareto_front)
        picks.add(ranked[0] if ranked else None)
    assert len(picks) >= 4 and None in picks


@pytest.mark.parametrize(
    ("table", "nics"),
    [
        ({"time": "30 ms"}, 1),
        ({"time": "29 ms"}, 2),
        ({"busbw": "250 GB/s"}, 3),
        ({"within": "50%"}, 2),
        ({}, 3),
        ({"time": "30 ms", "survive": "plane0"}, 2),
        ({"time": "30 ms", "survive": [["plane0", "plane1"]]}, 3),
        ({"time": "1 s", "job": {"swap": {"time": "15 ms"}}}, 2),
    ],
)
def test_each_kind_of_target(exchange, table, nics):
    assert planned(exchange, **table).chosen[NICS] == nics


def test_with_only_a_budget_it_is_the_fastest_that_the_budget_buys(exchange):
    assert planned(exchange, budget=planned(exchange).designs[1]["cost"]).chosen[NICS] == 2


def test_a_size_is_a_condition_and_not_a_choice(exchange):
    exchange["vary"]["size"] = ["1 GB", "6 GB"]
    result = planned(exchange, time="30 ms")
    assert (len(result.designs), result.chosen[NICS]) == (3, 2)
    assert "with size 6 GB, swap takes 60 ms, against 30 ms" in result.designs[0]["stopped_by"]
    assert planned(exchange, time="30 ms", across=[]).chosen["size"] == "1 GB"


def test_jobs_share_the_fabric_unless_they_are_to_run_alone(exchange):
    exchange["job"].append(exchange["job"][0] | {"name": "twin"})
    assert planned(exchange, time="30 ms").chosen[NICS] == 2
    assert planned(exchange, time="30 ms", alone=True).chosen[NICS] == 1


def test_tokens_a_second_choose_the_racks_and_a_layout_that_overflows_hbm_is_out():
    job = {"train": {"model": "llama-3.1-70b", "global_batch": 16, "recompute": "none"}}
    study = {"cluster": {"rack.gpus": 8}, "job": [job], "vary": {"racks": [1, 2], "tp": [1, 8]}}
    one_rack = run({"job": [{"train": job["train"] | {"tp": 8}}]}, cluster={"rack.gpus": 8}).jobs[0]
    result = planned(study, tokens_per_s=1.5 * one_rack.figures["tokens_per_s"])
    assert [row["meets"] for row in result.designs[:2]] == [False, False] and result.chosen["racks"] == 2
    assert "does not fit HBM" in result.designs[0]["stopped_by"]


def test_no_design_meets_it_so_the_nearest_is_shown_with_what_stops_it(cli, written, exchange):
    outcome = cli("plan", written(exchange | {"plan": {"time": "5 ms", "contenders": 0}}), "--format", "json")
    found = json.loads(outcome.out)
    assert (outcome.status, found["chosen"], found["nearest"][NICS]) == (3, None, 3)
    assert "swap takes 10 ms, against 5 ms (bottleneck nic:" in outcome.err
    printed = cli("plan", "study.toml")
    assert printed.status == 3 and (printed.out + printed.err).count("The nearest is") == 1


@pytest.fixture
def uncertain(exchange, tmp_path):
    """The exchange on hardware whose only uncertain figure is the NICs' efficiency: 0.5, 0.8 or 1."""
    (tmp_path / "own.toml").write_text(
        """
        rack.gpus = 4
        scale_up = { switches = 1, links_per_switch = 1, link_rate = "1 TB/s" }
        scale_out.nic_rate = "100 GB/s"
        scale_out.efficiency = { value = 0.8, status = "assumed", range = [0.5, 1.0] }
        """
    )
    return exchange | {"cluster": {"topology": str(tmp_path / "own.toml"), "racks": 2}}


def test_a_figure_over_its_range_changes_the_choice_both_ways(uncertain):
    # 30 ms / efficiency / NICs within 29 ms takes 3 NICs at 0.5 and 2 at 0.8; within 31 ms, one at 1.
    [effect] = [
        e for e in planned(uncertain, time="29 ms", contenders=9).sensitivity if e["affects"] == "time"
    ]
    assert (effect["change_at_low"], effect["change_at_high"]) == approx((0.6, -0.2))
    assert (effect["choice_at_low"], effect["choice_at_high"]) == (2, 1)
    result = planned(uncertain, time="31 ms", contenders=9)
    [effect] = [e for e in result.sensitivity if e["affects"] == "time"]
    assert (result.chosen["number"], effect["choice_at_high"], result.survives) == (1, 0, False)


def test_a_choice_that_survives_and_effects_largest_first(uncertain):
    result = planned(uncertain, within="60%", contenders=9)
    assert (result.chosen[NICS], result.survives) == (2, True)
    sizes = [max(abs(e["change_at_low"]), abs(e["change_at_high"])) for e in result.sensitivity]
    assert len(sizes) == 5 and sizes == sorted(sizes, reverse=True)


def test_dearer_parts_can_break_the_budget(uncertain):
    chosen = planned(uncertain, time="1 s").chosen
    result = planned(uncertain, time="1 s", budget=chosen["cost"], contenders=9)
    [nics] = [effect for effect in result.sensitivity if effect["figure"] == "NIC prices"]
    assert nics["change_at_high"] == approx(8 * (3500 - 2000) / chosen["total_cost"])
    assert (nics["choice_at_low"], nics["choice_at_high"], result.survives) == (0, None, False)


def test_a_design_cannot_lose_a_part_that_it_lacks_and_the_plan_says_so(exchange):
    result = planned(exchange, time="30 ms", survive=["plane2"])
    assert result.chosen[NICS] == 1 and "plane2 is no part of 2 of the designs" in result.warnings[0]
    assert "The choice is one of them" in result.warnings[0]
    assert "The choice" not in planned(exchange, time="29 ms", survive=["plane1"]).warnings[0]


def test_a_discount_that_the_ranking_does_not_use_is_named():
    job = {"serve": {"model": "llama-3.1-70b", "tp": 1, "batch": 8, "tokens": 1}}
    study = {"cluster": {"rack.gpus": 2, "ideal": True}, "job": [job]}
    result = planned(study, rank_by="tokens_per_s", phases=[1, 2], discount="20%")
    assert "`discount` is not used" in " ".join(result.answer.notes)


def test_a_misspelt_choice_is_not_dropped_in_silence(exchange):
    exchange["vary"]["scale_out.design"] = ["rail-onyl", "fat-tree"]
    (warning,) = planned(exchange, time="30 ms").warnings
    assert "3 of the 6 designs cannot be built" in warning and "rail-onyl" in warning


def test_a_misspelt_condition_is_bad_input_and_not_a_missed_target(exchange):
    exchange["vary"]["size"] = ["3 GB", "3 GX"]
    with pytest.raises(InputError, match="'3 GX' has an unknown unit"):
        planned(exchange, time="30 ms")


@pytest.mark.parametrize(
    ("own", "message"),
    [({"scale_out": {"nics_per_gpu": 3}}, "would not vary"), ({"racks": 1}, "not run on the design")],
)
def test_a_bench_is_not_timed_on_one_design_and_priced_on_another(exchange, own, message):
    exchange["bench"] = [{"collective": "all-to-all", "size": "1 GB", "cluster": own}]
    with pytest.raises(InputError, match=message):
        planned(exchange)


def test_the_smallest_job_does_not_win(exchange):
    # Ranks 0 and 1 share a rack; 0 and 4 need two NICs to swap 3 GB in 15 ms.
    exchange["job"] = [{"steps": [{"collective": "send-recv", "size": "3 GB"}]}]
    exchange["vary"]["ranks"] = ["0,1", "0,4"]
    assert planned(exchange, time="15 ms").chosen[NICS] == 2


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"tme": "1 ms"}, "Did you mean 'time'"),
        ({"time": 5}, "has no unit"),
        ({"budget": "-3"}, "negative"),
        ({"budget": 0}, "than 0"),
        ({"budget": "€3M"}, "budget: '€3M' is not in USD"),
        ({"survive": ["plain0"]}, "survive: unknown part 'plain0'"),
        ({"job": {"swop": {"time": "1 s"}}}, "Did you mean 'swap'"),
        ({"tokens_per_s": 5}, "it takes a train or serve job"),
        ({"across": ["racks"]}, "unknown varied key 'racks'"),
    ],
)
def test_a_slip_in_the_plan_is_refused(exchange, table, message):
    with pytest.raises(InputError, match=re.escape(message)):
        planned(exchange, **table)


@pytest.mark.slow
def test_run_plans_then_tries_failures_on_the_choice(cli, written, uncertain, tmp_path):
    study = uncertain | {"finding": "Mine.", "plan": {"time": "20 ms"}, "resilience": {"trials": 5}}
    found = cli("run", written(study), "--out", "out", "--format", "json").json
    assert found["chosen"][NICS] == 2 and [row[NICS] for row in found["resilience"]["rows"]] == [2]
    plots = {path.stem for path in (tmp_path / "out").glob("*.png")}
    assert plots == {"pareto", "sensitivity", "failures", "singles"}
    page = (tmp_path / "out" / "report.html").read_text()
    assert page.index('<p class="finding">The cheapest design') < page.index('<p class="why">Mine.</p>')
    assert "Mine." not in cli("sweep", written(study)).out
