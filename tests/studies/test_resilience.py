import re

import numpy as np
import pytest
from pytest import approx
from scipy.stats import binom

from rackfabric import InputError, resilience, run

GATHER = {"steps": [{"collective": "all-gather", "size": "1 GB"}]}
FOUR_SWITCHES = {"ideal": True, "rack.gpus": 4, "scale_up.switches": 4}


def tried(cluster, table, job=GATHER):
    return resilience({"cluster": cluster, "job": [job], "resilience": table}, workers=1)


def test_monte_carlo_agrees_with_the_binomial_closed_form():
    # Each of 4 switches is down 4 / (6 + 4) of the time. With k down the time is 4 / (4 - k) times as long.
    part = {"name": "rack0/switch*", "mtbf": "6 h", "repair": "4 h"}
    result = tried(FOUR_SWITCHES | {"fail": "plane*"}, {"trials": 4000, "part": [part]})
    [row], odds = result.rows, binom.pmf(range(5), 4, 0.4)  # 0.130, 0.346, 0.346, 0.154, 0.026
    assert row["cannot_run_low"] < 0.4**4 < row["cannot_run_high"] < 0.04
    assert [row["slowdown_p50"], row["slowdown_p95"], row["slowdown_p99"]] == approx([2, 4, 4])
    assert row["mean_speed"] == approx(0.6, abs=0.015)
    assert np.bincount([trial["parts_down"] for trial in result.trials]) / 4000 == approx(odds, abs=0.025)
    for trial in result.trials:
        down = trial["parts_down"]
        assert trial["slowdown"] == (approx(4 / (4 - down)) if down < 4 else None)


def test_spare_gpus_keep_a_counted_job_running_as_the_closed_form_says():
    table = {"trials": 1500, "part": [{"name": "rack0/gpu*", "down": "20%"}]}
    [spared] = tried(FOUR_SWITCHES, table, GATHER | {"ranks": 3}).rows
    [listed] = tried(FOUR_SWITCHES, table, GATHER | {"ranks": "0-2"}).rows
    assert spared["cannot_run_low"] < binom.sf(1, 4, 0.2) < spared["cannot_run_high"]
    assert listed["cannot_run_low"] < 1 - 0.8**3 < listed["cannot_run_high"]


def test_trials_follow_the_seed_and_more_only_add_to_fewer():
    def which(seed, trials):
        table = {"trials": trials, "part": [{"name": "rack0/switch*", "down": 0.3}]}
        return [row["which"] for row in tried(FOUR_SWITCHES | {"seed": seed}, table).trials]

    assert which(1, 30)[:20] == which(1, 20) != which(2, 20)


def test_a_trial_is_what_run_gives_with_those_parts_failed():
    cluster = {"racks": 3, "rack.gpus": 4, "scale_out.switch_ports": 8, "software": "tuned"}
    job = {"steps": [{"collective": "all-to-all", "size": "64 MB"}]}
    parts = [{"name": "scale-out-links", "down": "2%"}, {"name": "scale-up-links", "down": "0.3%"}]
    result = tried(cluster, {"trials": 8, "part": parts, "singles": []}, job)
    assert len({trial["slowdown"] for trial in result.trials}) > 2
    for trial in result.trials:
        again = run({"job": [job]}, cluster=cluster | {"fail": trial["which"].split()}).jobs[0].end_s
        assert trial["slowdown"] * result.rows[0]["time_s"] == approx(again)


def test_single_failures_are_ranked_as_by_hand():
    kinds = ["scale-up-links", "rack0/switch*", "rack0/switch-tray*", "rack0/gpu3"]
    singles = tried({"ideal": True}, {"trials": 1, "singles": kinds}).singles
    worst = {row["kind"]: row["slowdown"] for row in singles}
    assert list(worst) == kinds[::-1]
    assert list(worst.values()) == [None, approx(6 / 5), approx(12 / 11), approx(36 / 35)]
    assert sum(row["alike"] for row in singles if row["kind"] == "scale-up-links") == 72 * 36


def test_parts_that_fail_together_count_as_one():
    # Two of 4 switches leave half of the rate.
    result = tried(
        FOUR_SWITCHES, {"trials": 1, "part": [{"name": "rack0/switch*", "down": 0, "together": 2}]}
    )
    assert [(row["name"], row["count"]) for row in result.rates] == [("rack0/switch*, 2 at a time", 2)]
    assert [row["slowdown"] for row in result.singles] == approx([2, 2])


def test_a_bench_is_slowed_as_a_job_is():
    bench = {"collective": "all-gather", "size": "1 GB"}
    study = {"bench": [bench], "resilience": {"trials": 1, "singles": ["rack0/switch0"]}}
    result = resilience(study, cluster=FOUR_SWITCHES, workers=1)
    assert result.singles[0]["slowdown"] == approx(4 / 3)


def test_the_one_loaded_link_among_thousands_is_found():
    job = {"steps": [{"collective": "send-recv", "size": "1 GB", "ranks": "40,55"}]}
    worst = tried({"ideal": True}, {"trials": 1, "singles": ["scale-up-links"]}, job).singles[0]
    assert worst["part"].startswith("rack0/gpu40/") and (worst["alike"], worst["slowdown"]) == (
        72,
        approx(36 / 35),
    )


@pytest.mark.slow
def test_a_study_with_only_vary_takes_the_default_rates(cli, written, exchange):
    found = cli("resilience", written(exchange), "--format", "json").json
    assert [(row["scale_out.nics_per_gpu"], row["trials"]) for row in found["rows"]] == [
        (n, 1000) for n in (1, 2, 3)
    ]
    [leaves] = [rate for rate in found["rates"][-5:] if rate["name"] == "plane*/leaf*"]
    assert (leaves["count"], leaves["down"]) == (3, approx(24 / (1.43e6 + 24)))
    assert any("defaults" in note for note in found["notes"])


@pytest.mark.parametrize("trials", [367, 368])
def test_a_p99_with_no_upper_bound_is_said_to_have_none(cli, written, exchange, trials):
    # 0.99 ** 368 is the first power under 2.5%.
    study = exchange | {"vary": {}, "resilience": {"trials": trials, "singles": []}}
    notes = cli("resilience", written(study), "--format", "json", "--workers", "1").json["notes"]
    assert any("Too few trials" in note for note in notes) == (trials < 368)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"trials": 0}, "trials"),
        ({"part": [{"name": "rack0/swich*", "down": 0.1}]}, "unknown part 'rack0/swich*'"),
        ({"part": [{"name": "rack0/switch*"}]}, "exactly one of mtbf, down"),
        ({"part": [{"name": "rack0/switch*", "down": 0.1, "repair": "1 h"}]}, "`repair` goes with `mtbf`"),
        ({"trials": 100_000, "part": [{"name": "scale-up-links", "down": 0.5}]}, "over the limit"),
    ],
)
def test_a_slip_in_the_table_is_refused(table, message):
    with pytest.raises(InputError, match=re.escape(message)):
        tried({}, table)


def test_a_job_placed_again_keeps_its_fair_sharing():
    # Apart, ranks 2 and 3 run both rings at once, and the job takes 1 + 3 + 10 ms. Were they to wait in
    # step with the late pair, it would take 3 + 10, and losing a GPU would seem to speed it up.
    ring = {"collective": "all-reduce", "size": "1.8 GB", "algorithm": "ring"}
    steps = [
        ring | {"group": "pairs", "late": {"0": "6 ms"}},
        ring | {"ranks": "2-3", "size": "5.4 GB", "after": []},
        {"compute": "10 ms"},
    ]
    job = {"ranks": 4, "groups": {"pairs": {"size": 2}}, "steps": steps}
    study = {"job": [job], "resilience": {"trials": 1, "singles": ["rack0/gpu0"]}}
    [single] = resilience(study, cluster={"ideal": True, "sharing": "fair"}, workers=1).singles
    assert single["slowdown"] == approx(1)
