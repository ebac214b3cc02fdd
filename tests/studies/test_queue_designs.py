"""One design of a queue has one answer, whether an option or `[vary]` makes it.

A step computes for 8 ms and sends 1.8 GB between two servers, in 18 ms with one NIC and 6 ms with three.
So a job that lasts 140 s on three NICs takes 260 s on one.
"""

import json
from pathlib import Path

import pytest
from pytest import approx

from rackfabric import InputError, load_cluster, plan, queue, sweep

NICS = "scale_out.nics_per_gpu"
TOPOLOGY = """
rack.gpus = 4
scale_up = { switches = 1, links_per_switch = 1, link_rate = "1 TB/s" }
scale_out = { nic_rate = "100 GB/s", nics_per_gpu = 3 }
routing.relay = "never"
"""
PART = {"price": 1, "power": "0 W", "rate": "800 Gb/s"}
FIXED_PRICES = {
    "gpu": {"price": 100, "power": "0 W"},
    "nic": [PART],
    "optic": [PART],
    "switch": [PART | {"ports": 128}],
    "fibre": {"price": 1},
}
CLUSTER = 'cluster = { topology = "own.toml", racks = 2 }\n'
QUEUE = """
queue.trace = "jobs.csv"
[[job]]
steps = [{ compute = "8 ms" }, { collective = "send-recv", size = "1.8 GB", ranks = "0,7" }]
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own.toml").write_text(TOPOLOGY)
    Path("jobs.csv").write_text("submit_s,gpus,duration_s\n0,8,140\n")
    Path("one.toml").write_text(CLUSTER + QUEUE)
    Path("bare.toml").write_text(QUEUE)
    Path("study.toml").write_text(f"{CLUSTER}{QUEUE}[vary]\n{NICS} = [1, 3]\n[plan]\n")


@pytest.mark.parametrize(
    "command", ["queue one.toml", "run one.toml", "queue bare.toml -t own.toml --racks 2"]
)
def test_an_option_changes_the_design_and_not_where_the_durations_hold(cli, command):
    words = [*command.split(), "--set", f"{NICS}=1"]
    assert cli(*words, "--format", "json").json["jobs"][0]["end_s"] == approx(260)
    assert "durations hold on 2 servers of own, with no setting changed." in cli(*words).prose


def test_python_and_studies_agree_with_the_option():
    assert queue("one.toml", cluster={NICS: 1}).jobs[0]["end_s"] == approx(260)
    assert [row["time_s"] for row in sweep("study.toml", workers=1)] == approx([260, 140])
    held = plan("study.toml", cluster={NICS: 1}, workers=1)
    assert held.chosen["time_s"] == approx(260)
    assert "durations hold on 2 servers of own" in " ".join(held.answer.notes)


def test_a_whole_cluster_or_recorded_on_says_where_the_durations_hold():
    result = queue("one.toml", cluster=load_cluster("own.toml", racks=2, settings={NICS: 1}))
    assert result.jobs[0]["end_s"] == approx(140) and "as it was given" in " ".join(result.answer.notes)
    recorded = f'queue.recorded_on = {{ topology = "own.toml", racks = 2, {NICS} = 1 }}'
    Path("one.toml").write_text(CLUSTER + recorded + QUEUE)
    result = queue("one.toml", cluster={NICS: 2})
    assert result.jobs[0]["end_s"] == approx(140 * 17 / 26)
    assert f"2 servers of own with {NICS}=1." in " ".join(result.answer.notes)


def test_designs_tie_if_only_the_last_jobs_end_parts_them():
    # Under fcfs the last job waits behind the second, and ends at 1,010 s. With backfill all ends at 1,005.
    Path("jobs.csv").write_text("submit_s,gpus,duration_s\n0,4,1000\n0,8,5\n990,1,5\n")
    study = {"queue": {"trace": "jobs.csv", "traffic": "none"}, "vary": {"policy": ["backfill", "fcfs"]}}
    result = plan(study, cluster={"topology": "own.toml", "racks": 2}, workers=1)
    [late] = result.runners_up
    assert (late["policy"], late["ratio"], late["ratio_low"]) == approx(("fcfs", 1010 / 1005, 1))
    assert "too close to call" in result.answer.headline
    assert "when the last job ends" in " ".join(result.answer.notes)


def test_a_design_that_slows_its_tenants_is_not_surely_cheaper():
    # The last job takes next to no time. On one NIC the first runs 260 s for 140 in time that was idle.
    Path("jobs.csv").write_text("submit_s,gpus,duration_s\n0,8,140\n1000,8,0.001\n")
    result = plan("study.toml", prices=FIXED_PRICES, workers=1)
    [full] = result.runners_up
    assert result.chosen[NICS] == 1 and full["ratio"] > 1.01
    assert full["ratio_low"] == approx(full["ratio"] * 140 / 260, rel=1e-3)
    assert "too close to call" in result.answer.headline


def test_a_plan_claims_no_test_of_prices_that_have_no_range():
    result = plan("study.toml", prices=FIXED_PRICES, workers=1)
    assert (result.wins, result.survives) == ([], None)
    assert not [figure for figure in result.answer.key_figures if "wins" in figure.label]
    assert "not tested, as no price has a range" in " ".join(result.answer.notes)


@pytest.mark.parametrize(
    ("table", "drawn"),
    [
        ({"trace": "jobs.csv"}, []),
        ({"trace": "jobs.csv", "failures": "random"}, ["failures"]),
        ({"trace": "kalos", "duration": "1 h"}, ["jobs"]),
    ],
)
def test_other_seeds_are_advised_only_for_what_is_drawn(table, drawn):
    doubts = plan({"queue": table | {"traffic": "none"}}, workers=1).answer.doubts
    advice = [f"Each design met one draw of {name}. Vary `seed` to try others." for name in drawn]
    assert [doubt for doubt in doubts if "seed" in doubt] == advice


def test_a_design_that_lost_can_be_opened_and_all_its_misses_are_told(cli):
    networks = f'network = [{{ label = "full" }}, {{ label = "1 NIC", {NICS} = 1 }}]'
    targets = '[plan]\nslowdown_p99 = 1.1\ngoodput = "90%"'
    Path("study.toml").write_text(f"{CLUSTER}{QUEUE}[vary]\n{networks}\nsegment = [0, 4]\n{targets}")
    assert "--set NAME=VALUE" in cli("queue", "study.toml", "--segment", 4).prose
    held = ["--set", "segment=4", "--set", "network=1 NIC", "--workers", 1, "--format", "json"]
    [design] = json.loads(cli("run", "study.toml", *held).out)["designs"]
    assert (design["network"], design["segment"], design["time_s"]) == approx(("1 NIC", 4, 260))
    with pytest.raises(InputError, match="Choose from: full, 1 NIC"):
        plan("study.toml", cluster={"network": "thin"})

    tables = plan("study.toml", cluster={"segment": 4}, workers=1).answer.tables
    assert tables[0].rows[1][-1] == "p99 slowdown is 1.86, against 1.10; 1 more missed"
    [[*_, misses]] = next(table.rows for table in tables if "miss several" in table.title)
    assert misses == "p99 slowdown is 1.86, against 1.10; goodput is 53.8%, against 90.0%"


def test_a_slowdown_in_percent_is_told_its_ratio():
    with pytest.raises(InputError, match=r"slowdown_p99.* write 1\.1\."):
        plan({"queue": {"trace": "jobs.csv"}, "plan": {"slowdown_p99": "10%"}})
