"""A run over time, against Daly's expression, queueing theory and Llama 3's record."""

from math import exp

import pytest
from pytest import approx
from scipy.optimize import minimize_scalar
from scipy.stats import poisson

from rackfabric import InputError, resilience, sweep
from rackfabric.studies.failures import charts, spares
from rackfabric.studies.failures.designs import Trial, TriedDesign

HOUR = 3600
STEP = [{"compute": "1 s"}]


@pytest.fixture(autouse=True)
def few_spares(request, monkeypatch):
    """Trying spares takes most of a run's time, so only the tests that are about them do."""
    if "spares_pay" not in request.node.name and "same_spares" not in request.node.name:
        monkeypatch.setattr(spares, "_SPARE_RACKS", (0,))
        monkeypatch.setattr(spares, "_SPARE_GROUPS", (0,))


def run_of(parts, job=None, racks=4, **table):
    job = {"ranks": 200, "steps": STEP} | (job or {})
    study = {"job": [job], "resilience": {"duration": "60 days", "part": parts, "singles": [], **table}}
    return resilience(study, cluster={"racks": racks, "ideal": True}, workers=1)


def gpus(mtbf_h, repair="1 min"):
    return [{"name": "rack*/gpu*", "mtbf": f"{mtbf_h} h", "repair": repair}]


def daly(mean_s, interval_s, write_s, restart_s):
    """Daly, Future Generation Computer Systems 22 (2006): the useful share of the time."""
    return interval_s / (mean_s * exp(restart_s / mean_s) * (exp((interval_s + write_s) / mean_s) - 1))


@pytest.mark.parametrize(
    ("mean_h", "interval_min", "write_min", "restart_min"), [(3, 60, 5, 20), (0.5, 30, 5, 15), (24, 10, 1, 0)]
)
@pytest.mark.slow
def test_with_ample_spares_goodput_is_dalys(mean_h, interval_min, write_min, restart_min):
    times = {"checkpoint_interval": interval_min, "checkpoint_write": write_min, "restart": restart_min}
    [row] = run_of(gpus(200 * mean_h), **{key: f"{value} min" for key, value in times.items()}).rows
    mean_s, write_s, restart_s = mean_h * HOUR, 60 * write_min, 60 * restart_min
    assert row["goodput"] == approx(daly(mean_s, 60 * interval_min, write_s, restart_s), rel=0.015)
    assert row["interruptions"] == approx(60 * 24 / mean_h, rel=0.02)
    best = minimize_scalar(
        lambda s: -daly(mean_s, s, write_s, restart_s), bounds=(1, mean_s), method="bounded"
    )
    assert row["best_checkpoint_interval_s"] == approx(best.x, rel=1e-3)
    assert row["goodput"] + sum(value for key, value in row.items() if key.endswith("_share")) == approx(1)


@pytest.mark.parametrize("spare", [0, 1, 3])
@pytest.mark.slow
def test_a_job_waits_while_more_gpus_are_down_than_are_spare(spare):
    [row] = run_of(gpus(288 * 12, "24 h"), {"ranks": 288 - spare}).rows  # 2 are down on average
    assert row["waiting_share"] == approx(poisson.sf(spare, 2), abs=0.01)


def test_a_group_that_fills_a_rack_needs_a_whole_spare_rack():
    job = {"ranks": 216, "groups": {"rack": {"size": 72}}}
    [row] = run_of(gpus(72 * 240, "24 h"), job).rows
    whole = exp(-0.1)  # the chance that none of a rack's GPUs is down
    assert row["group_gpus"] == 72
    assert row["waiting_share"] == approx(1 - whole**4 - 4 * whole**3 * (1 - whole), abs=0.005)


@pytest.mark.slow
def test_spares_pay_only_where_repairs_are_slow():
    quick, slow = (run_of(gpus(5000, repair), {"ranks": 288}).rows[0] for repair in ("1 s", "48 h"))
    assert (quick["best_spare_gpus_a_rack"], quick["best_spare_racks"]) == (0, 0)
    assert slow["best_spare_gpus_a_rack"] == 2  # 2.8 are down on average, and over 8 only 0.2% of the time


def test_flaps_stall_slow_parts_slow_and_parts_can_fail_together():
    flaps = [{"name": "plane0/leaf0", "mtbf": "1 h", "repair": "3 min", "effect": "stall"}]
    [row] = run_of(flaps, {"ranks": 288}, checkpoint_write="0 s").rows
    assert (row["goodput"], row["interruptions"]) == approx((0.95, 0), abs=0.003)
    gather = {"ranks": 72, "steps": [{"collective": "all-gather", "size": "1 GB"}]}
    [row] = run_of([{"name": "rack0/switch-tray0", "down": 1}], gather, racks=1).rows
    assert row["goodput"] == approx(5 / 6, abs=0.002)
    feeds = [{"name": "rack*", "mtbf": "100 h", "repair": "0 s", "together": 2}]
    assert run_of(feeds, {"ranks": 288}).rows[0]["interruptions"] == approx(2 * 60 * 24 / 100, rel=0.02)


def test_the_default_rates_give_about_llama_3s_419_interruptions():
    job = {"ranks": 16_384, "steps": STEP}
    study = {"job": [job], "resilience": {"duration": "54 days", "trials": 1, "singles": []}}
    [row] = resilience(study, cluster={"topology": "h100", "racks": 2080}, workers=1).rows
    assert row["interruptions"] == approx(419, rel=0.06) and row["waiting_share"] < 0.001


def test_keys_of_a_run_need_its_duration_and_endless_failures_are_refused():
    with pytest.raises(InputError, match="Give its duration too"):
        resilience({"job": [{"steps": STEP}], "resilience": {"restart": "1 min"}}, workers=1)
    with pytest.raises(InputError, match="failures in a run, over the limit"):
        run_of(gpus(0.001))


@pytest.mark.parametrize("seed", [0, 3])
def test_a_job_waits_for_the_repair_of_a_part_that_cuts_the_fabric(seed):
    job = {"steps": [{"collective": "all-reduce", "size": "1 GB"}]}
    part = {"name": "plane0/leaf0", "mtbf": "1000 h", "repair": "24 h"}
    table = {
        "duration": "300 days",
        "part": [part],
        "singles": [],
        "checkpoint_write": "1 us",
        "restart": "0 s",
    }
    cluster = {"racks": 2, "rack.gpus": 4, "scale_out.nics_per_gpu": 1, "seed": seed}
    [row] = resilience({"job": [job], "resilience": table}, cluster=cluster, workers=1).rows
    assert row["interruptions"] == approx(7.2, rel=0.05)
    assert row["waiting_share"] == approx(0.024, rel=0.05)
    assert row["goodput"] == approx(0.976, abs=0.002)


def test_a_part_that_is_always_down_is_no_failure_over_time():
    with pytest.raises(InputError, match="always down"):
        run_of([{"name": "rack*/gpu*", "down": "100%"}])


@pytest.mark.slow
def test_a_failure_stops_only_the_tenant_that_it_hits():
    jobs = [{"name": name, "ranks": ranks, "steps": STEP} for name, ranks in (("large", 192), ("small", 16))]
    table = {"duration": "60 days", "part": gpus(2000), "singles": [], "checkpoint_interval": "1 h"}
    result = resilience({"job": jobs, "resilience": table}, cluster={"racks": 4}, workers=1)
    [row], (large, small) = result.rows, (daly(2000 * HOUR / n, HOUR, 60, 600) for n in (192, 16))
    assert (row["large.goodput"], row["small.goodput"]) == approx((large, small), abs=0.002)
    assert row["goodput"] == approx((192 * row["large.goodput"] + 16 * row["small.goodput"]) / 208)
    best_s = row["best_checkpoint_interval_s"]
    [at_best] = [point["goodput"] for point in result.intervals if point["checkpoint_interval_s"] == best_s]
    assert at_best == approx(max(point["goodput"] for point in result.intervals)) and at_best > row["goodput"]


@pytest.mark.slow
def test_designs_that_differ_only_by_luck_tie_and_chart_and_table_name_the_same_spares():
    vary = {"use": [{"label": "a", "seed": 1}, {"label": "b", "seed": 2}, {"label": "c", "racks": 6}]}
    table = {"duration": "30 days", "part": gpus(20_000, "24 h"), "singles": [], "trials": 1}
    study = {"job": [{"ranks": 280, "steps": STEP}], "vary": vary, "resilience": table}
    result = resilience(study | {"cluster": {"racks": 4}}, workers=1)
    assert sorted(row["verdict"] for row in result.rows[:2]) == ["best", "tie"]
    assert result.rows[2]["verdict"] == "worse" and result.answer.headline.startswith("It is a tie")
    [row] = [row for row in result.rows if row["verdict"] == "best"]
    [best] = [
        option for option in result.spares if (option["use"], option["verdict"]) == (row["use"], "best")
    ]
    [mark] = [mark for mark in result.answer.chart("spares").panels[0].marks if mark.name == "the best"]
    assert (*mark.x, *mark.y) == approx((row["best_spare_racks"], 100 * best["useful_share_of_gpus"]))


@pytest.mark.slow
def test_a_models_checkpoint_takes_its_size_over_the_stores_rate():
    # Llama 70B has 70.55 billion parameters, at 14 bytes each: 98.8 s at 10 GB/s.
    job = {"ranks": 64, "train": {"model": "llama-3.1-70b", "tp": 8}}
    table = {"duration": "100 days", "part": gpus(1e9), "singles": [], "checkpoint_interval": "1000 s"}
    study = {"job": [job], "storage": {"rate": "10 GB/s"}}
    stalls, overlaps = (
        resilience(study | {"resilience": table | {"checkpoint": way, "trials": 1}}, workers=1).rows[0]
        for way in ("stall", "overlap")
    )
    assert (stalls["goodput"], overlaps["goodput"]) == approx((1000 / 1098.8, 1), abs=1e-3)


def test_a_checkpoint_that_overlaps_is_best_written_again_at_once():
    # A stop comes once in 10 h. It loses the restart, the write under way, and half an interval on average.
    result = run_of(gpus(2000), checkpoint="overlap", checkpoint_write="2 min")
    [row] = result.rows
    assert row["best_checkpoint_interval_s"] == 120
    assert row["goodput"] == approx(1 - (600 + 120 + 60) / (10 * HOUR), abs=0.001)


def test_a_service_is_given_no_checkpoint_interval():
    job = {"ranks": 8, "serve": {"model": "llama-3.1-70b", "tp": 8, "batch": 4}}
    table = {"duration": "10 days", "part": gpus(1e5), "singles": [], "trials": 1}
    result = resilience({"job": [job], "resilience": table}, workers=1)
    assert result.rows[0]["best_checkpoint_interval_s"] is None and not result.intervals
    assert "checkpoint" not in " ".join(result.answer.finding)


@pytest.mark.slow
def test_a_design_whose_model_does_not_fit_is_not_the_best():
    # Llama 405B cannot train on 8 GPUs, though so few would seldom fail.
    job = {"train": {"model": "llama-3.1-405b", "tp": 8, "pp": 1, "zero": 3}}
    table = {"duration": "10 days", "part": gpus(1e4), "singles": [], "trials": 1}
    use = [{"label": "small", "rack.gpus": 8}, {"label": "large", "rack.gpus": 64}]
    rows = resilience({"job": [job], "vary": {"use": use}, "resilience": table}, workers=1).rows
    assert rows[0]["goodput"] > rows[1]["goodput"]
    assert [(row["fits"], row["verdict"]) for row in rows] == [(False, "worse"), (True, "best")]


@pytest.mark.parametrize(
    ("topology", "idle"), [("helios", "68 idle GPUs a rack"), ("h100", "4 idle GPUs a server")]
)
def test_gpus_that_several_jobs_leave_idle_are_not_said_to_pay(topology, idle):
    table = {"duration": "10 days", "part": gpus(1e5), "singles": [], "trials": 1}
    study = {"job": [{"ranks": 2, "steps": STEP}] * 2, "resilience": table}
    result = resilience(study, cluster={"topology": topology}, workers=1)
    assert f"Spares that pay for themselves: none beyond the {idle}." in result.answer.finding


@pytest.mark.parametrize(("repair", "is_assumed"), [({}, True), ({"repair": "24 h"}, False)])
def test_a_repair_is_called_assumed_only_if_no_table_gives_it(repair, is_assumed):
    table = {"part": [{"name": "plane*", "mtbf": "1000 h", **repair}], "singles": [], "trials": 1}
    result = resilience({"job": [{"steps": STEP}], "resilience": table}, cluster={"racks": 2}, workers=1)
    assert any("repair = 1 d" in note for note in result.answer.warnings) == is_assumed


def test_each_designs_curve_counts_its_own_trials():
    def design(slowdowns):
        trials = [Trial(0, "", slowdown, None) for slowdown in slowdowns]
        return TriedDesign({}, 1.0, [], {}, [], trials, [])

    # Half the trials of each are slowed, though one design had twice as many.
    few, many = charts._exceedance_panel([design([1, 2]), design([1, 1, 2, 2])], ["few", "many"]).marks
    assert (few.y[1], many.y[2]) == (50, 50)


def judged(study, **cluster):
    """Return the result of a run in which nothing fails."""
    table = {"duration": "1 day", "part": gpus(1e12), "singles": [], "trials": 1, "checkpoint_write": "0 s"}
    return resilience(study | {"resilience": table}, cluster={"ideal": True, **cluster}, workers=1)


@pytest.mark.parametrize("kind", ["job", "bench"])
def test_a_design_twice_as_slow_does_half_the_work_for_the_same_money(kind):
    gather = {"collective": "all-gather", "size": "1 GB"}
    study = {kind: [{"steps": [gather]} if kind == "job" else gather]}
    result = judged(study | {"vary": {"degrade": [{"scale-up-links": 0.5}, {"scale-up-links": 1.0}]}})
    assert [row["work_per_cost"] for row in result.rows] == approx([0.5, 1])
    assert [row["verdict"] for row in result.rows] == ["worse", "best"]
    assert "by 50.0% in work for the money" in " ".join(result.answer.finding)


def test_jobs_count_by_their_gpus_and_not_by_their_length():
    # The first design runs 48 GPUs at half speed and 16 at full speed: 40 GPUs' work against 48 + 16 / 2.
    jobs = [{"name": name, "ranks": ranks, "steps": STEP} for name, ranks in (("a", 48), ("b", 16))]
    use = [
        {"job.a.compute": "2 ms", "job.b.compute": "1 s"},
        {"job.a.compute": "1 ms", "job.b.compute": "2 s"},
    ]
    rows = judged({"job": jobs, "vary": {"use": use}}).rows
    assert [row["work_per_cost"] for row in rows] == approx([40 / 56, 1])


def test_hardware_that_adds_no_work_loses_by_its_price():
    study = {"job": [{"ranks": 72, "steps": STEP}], "vary": {"scale_out.nics_per_gpu": [3, 1]}}
    dear, cheap = (row["ownership_cost"] for row in sweep(study, cluster={"racks": 2}, workers=1))
    rows = judged(study, racks=2).rows
    assert [(row["work_per_cost"], row["verdict"]) for row in rows] == [
        (approx(cheap / dear), "worse"),
        (1, "best"),
    ]
