"""`sweep` and `plan` over a queue.

Two jobs each take both racks of 4 GPUs, one after the other. A step computes for 8 ms and sends 1.8 GB across
the racks, which takes 18, 9 or 6 ms with 1, 2 or 3 NICs. A job lasts 140 s on the study's own 3 NICs, and so
260 s on one and 170 s on two.
"""

import numpy as np
import pytest
from pytest import approx

from rackfabric import InputError, plan, sweep

NICS = "scale_out.nics_per_gpu"
LIFE_H = 5 * 365 * 24
FREE = {"price": 0, "power": "0 W"}
RATED = FREE | {"rate": "800 Gb/s"}
# The 8 GPUs cost $100 each, and each NIC $10, or $5 to $60. So the designs cost $880, $960 and $1,040.
PRICES = {
    "gpu": FREE | {"price": 100},
    "nic": [RATED | {"price": 10, "range": [5, 60]}],
    "switch": [RATED | {"ports": 128}],
    "optic": [RATED],
    "fibre": {"price": 0},
}
HOUR_COSTS = np.array([880 * 260, 960 * 170, 1040 * 140]) / 140 / 8 / LIFE_H


@pytest.fixture
def cloud(tmp_path):
    (tmp_path / "jobs.csv").write_text("submit_s,gpus,duration_s\n0,8,140\n0,8,140\n")
    (tmp_path / "own.toml").write_text(
        """
        rack.gpus = 4
        scale_up = { switches = 1, links_per_switch = 1, link_rate = "1 TB/s" }
        scale_out.nic_rate = "100 GB/s"
        scale_out.efficiency = { value = 1.0, status = "assumed", range = [0.5, 1.0] }
        """
    )
    steps = [{"compute": "8 ms"}, {"collective": "send-recv", "size": "1.8 GB", "ranks": "0,7"}]
    return {
        "cluster": {"topology": str(tmp_path / "own.toml"), "racks": 2, NICS: 3, "routing.relay": "never"},
        "job": [{"steps": steps}],
        "queue": {"trace": str(tmp_path / "jobs.csv")},
        "vary": {NICS: [1, 2, 3]},
        "prices": PRICES,
    }


def planned(study, **table):
    return plan(study | {"plan": table}, workers=1)


def test_a_sweep_and_a_plan_compare_queues_alike(cloud):
    rows, result = sweep(cloud, workers=1), planned(cloud)
    assert [row["time_s"] for row in rows] == approx([520, 340, 280], rel=1e-4)
    assert [row["cost_per_gpu_hour"] for row in rows] == approx(HOUR_COSTS, rel=1e-4)
    for key in ("cost_per_gpu_hour", "ratio", "ratio_low", "ratio_high", "slowdown_p99", "utilization"):
        assert [row[key] for row in result.designs] == approx([row[key] for row in rows])
    # With NICs at $60, two cost $1,760 and three $2,240, so two give the cheaper hour.
    assert rows[1]["ratio_low"] == approx(1760 * 170 / (2240 * 140), rel=1e-4)
    assert "too close to call for 3 NICs per GPU against 2 NICs" in " ".join(rows.answer.finding)
    assert "The runner-up is 2 NICs per GPU" in result.answer.headline
    assert "too close to call" in result.answer.headline
    [prices] = result.sensitivity
    assert (result.chosen[NICS], prices["figure"], prices["choice_at_high"]) == (3, "NIC prices", 1)
    assert "tested against the prices alone" in " ".join(result.answer.notes)
    assert rows.answer.chart().panels[0].marks[0].y == approx(HOUR_COSTS, rel=1e-4)


def test_a_plan_states_its_target_and_why_each_design_lost(cloud):
    result = planned(cloud, slowdown_p99=1.3, rank_by="total_cost")
    answer = result.answer
    assert (result.chosen[NICS], result.chosen["slowdown_p99"]) == approx((2, 17 / 14))
    assert "Its p99 slowdown is 1.21 (target 1.30)" in answer.headline
    [table] = answer.main_tables
    assert [(*row[:3], row[-1].partition(";")[0]) for row in table.rows] == [
        ("A", "$960", "2", "the choice"),
        ("B", "$1,040", "3", "meets the targets"),
        ("C", "$880", "1", "p99 slowdown is 1.86, against 1.30"),
    ]
    [ranking], [slowdowns] = (answer.chart(name).panels for name in ("tenants", "slowdowns"))
    assert ranking.key == ["target: p99 slowdown at most 1.30"]
    assert ranking.marks[-1].texts == ["$880, p99 slowdown 1.86"]
    assert (slowdowns.marks[0].name, slowdowns.marks[0].low) == (
        "beyond the target: p99 slowdown at most 1.30",
        1.3,
    )


def test_a_bar_within_its_target_names_the_other_target_that_its_design_missed(cloud):
    [panel] = planned(cloud, slowdown_p99=2, goodput="60%").answer.chart("slowdowns").panels
    assert panel.marks[-1].texts == ["1.86, goodput 53.8%"]  # 26 / 14, and 14 / 26


@pytest.mark.parametrize(
    ("table", "nics"),
    [
        ({"wait_p99": "3 min"}, 2),  # The second job waits for the first.
        ({"goodput": "50%"}, 1),  # The useful shares are 14 / 26, 14 / 17 and 1.
        ({"goodput": "60%"}, 2),
        ({"within": "25%"}, 2),
        ({}, 3),  # within 5% of the fastest
        ({"slowdown_p99": 1.3, "survive": "plane0"}, 3),
        ({"slowdown_p99": 2, "total_budget": 850}, None),
        ({"wait_p99": "1 min"}, None),
    ],
)
def test_each_kind_of_target(cloud, table, nics):
    chosen = planned(cloud, rank_by="total_cost", contenders=0, **table).chosen
    assert (chosen and chosen[NICS]) == nics


def test_a_figure_moves_on_the_recorded_cluster_too(cloud):
    # At half the efficiency a step takes 8 + 18 ms on two NICs, and 8 + 12 ms on the recorded three.
    result = planned(cloud, slowdown_p99=1.25, rank_by="total_cost", contenders=3)
    [effect] = (effect for effect in result.sensitivity if effect["affects"] == "time")
    assert effect["change_at_low"] == approx(26 / 20 / (17 / 14) - 1, rel=1e-3)
    assert (effect["choice_at_low"], effect["choice_at_high"], result.survives) == (2, 1, False)
    # The second job then waits 182 s, and no longer 170.
    result = planned(cloud, wait_p99="175 s", rank_by="total_cost", contenders=3)
    assert [e["choice_at_low"] for e in result.sensitivity if e["affects"] == "time"] == [2]


def test_tuned_software_runs_the_same_jobs_on_fewer_nics(cloud):
    # Tuned software relays the one sender's bytes through all four NICs of its rack: 4.5 ms, against 18.
    cloud["cluster"] = {"racks": 2, "rack.gpus": 4, NICS: 3}
    result = planned(cloud, slowdown_p99=1.3, rank_by="total_cost")
    assert result.chosen[NICS] == 2 and result.tuned == {"number": 0, "score": 880, "saving": 80}
    cloud["queue"]["traffic"] = "none"
    assert planned(cloud, slowdown_p99=1.3).tuned is None


def test_a_queue_that_grows_keeps_its_stranded_share_beside_its_spending(cloud):
    cloud["vary"], cloud["queue"]["traffic"] = {}, "none"
    first, second = planned(cloud, phases=[3, 4], growth="as-you-go").at_each
    # On 3 racks, 4 of the 12 GPUs are idle while the second job waits, which is half the time.
    assert (first["stranded"], second["stranded"]) == approx((1 / 6, 0))
    assert (first["spend"], second["spend"], second["stranded_parts"]) == (12 * 130, 4 * 130, None)


def test_a_design_misses_if_it_turns_away_sizes_or_is_overloaded_where_another_is_not(tmp_path):
    (path := tmp_path / "mix.csv").write_text("gpus,jobs,mean_duration_s\n8,50,90\n80,1,9\n500,5,90\n")
    study = {"queue": {"trace": str(path), "duration": "1 h", "traffic": "none"}}
    study["vary"] = {"racks": [1, 2], "load": ["20%", "40%"]}
    designs = planned(study, wait_p99="1 d").designs
    assert {(row["racks"], row["meets"]) for row in designs} == {(1, False), (2, True)}
    assert all(row["never_fit_count"] for row in designs) and "can never fit" in designs[0]["stopped_by"]
    assert "racks 2" in sweep(study, workers=1).answer.finding[0]

    # A job of 72 GPUs and 15 s arrives every 10 s.
    path.write_text("submit_s,gpus,duration_s\n" + "".join(f"{10 * n},72,15\n" for n in range(40)))
    study["vary"] = {"racks": [1, 2]}
    one, two = planned(study).designs
    assert one["score"] < two["score"] and two["meets"] and "is overloaded" in one["stopped_by"]
    alone = planned(study | {"vary": {}})
    assert alone.chosen and "but the queue is overloaded" in alone.answer.headline
    assert "No Helios rack measurement" in " ".join(alone.answer.notes)


def test_the_band_of_a_plans_ratio_holds_the_spread_over_seeds(tmp_path):
    (path := tmp_path / "mix.csv").write_text("gpus,jobs,mean_duration_s\n8,5,600\n40,2,600\n")
    study = {"queue": {"trace": str(path), "duration": "2 h", "load": "50%", "traffic": "none"}}
    result = planned(study | {"vary": {"policy": ["backfill", "fcfs"], "seed": [0, 1, 2]}}, contenders=0)
    best, other = result.chosen, result.runners_up[0]
    costs = np.reshape([row["cost_per_gpu_hour"] for row in result.at_each], (2, 3))
    logs = np.log(costs[other["number"]] / costs[best["number"]])
    margin = 4.303 * logs.std(ddof=1) / 3**0.5  # Student's t for three draws
    assert other["ratio"] == approx(np.exp(logs.mean())) and margin > 0.01
    assert other["ratio_low"] <= other["ratio"] * np.exp(-0.999 * margin)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"plan": {"time": "1 s"}}, r"time does not apply to a \[queue\]"),
        ({"plan": {"alone": True}}, "alone does not apply"),
        ({"plan": {"rank_by": "tokens_per_s"}}, "tokens_per_s does not apply"),
        ({"training_tokens": "1T", "job": [{"train": {"model": "llama-3.1-70b"}}]}, "outside a queue"),
        ({"plan": {}, "plots": ["busbw"]}, "unknown plot"),
    ],
)
def test_what_has_no_meaning_for_a_queue_is_refused(cloud, changes, message):
    with pytest.raises(InputError, match=message):
        plan(cloud | changes, workers=1)
