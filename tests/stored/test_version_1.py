"""Files of format version 1 keep their meaning. The files in v1/ are never edited."""

import json
import shutil
from pathlib import Path

from pytest import approx

import rackfabric
from rackfabric.studies.checkpoint import Checkpoint

V1 = Path(__file__).with_name("v1")


def test_scenario_and_topology():
    # From 1 ms: 1 late, 2 computing, 1.5 GB at 100 GB/s, 0.5 GB at 25 GB/s, and 0.3 GB at 100 GB/s.
    result = rackfabric.run(V1 / "scenario.toml", cluster={"routing.relay": "needed"})
    assert result.jobs[0].end_s == approx((1 + 1 + 2 + 15 + 20 + 3) * 1e-3)
    assert result.benches["line"][0].time_s == approx(20e-3)


def test_graph():
    assert rackfabric.bench(rackfabric.load_cluster(V1 / "graph.graphml"), "send-recv", 1e9)[
        0
    ].time_s == approx(11e-3)


def test_study_and_prices():
    # Two NICs of two ports make four planes of one switch, for 16 NICs in all.
    chosen = rackfabric.plan(V1 / "study.toml", workers=1).chosen
    assert (chosen["scale_out.nics_per_gpu"], chosen["cost"]) == (2, 4 * 500 + 16 * 10)


def test_checkpoint(tmp_path):
    saved = Checkpoint(Path(shutil.copy(V1 / "cases.jsonl", tmp_path))).outcomes
    assert sorted(outcome["time_s"] for outcome in saved.values()) == approx([1 / 150, 1 / 100, 1 / 50])


def test_results_keep_their_keys(cli):
    def keys(data, path=""):
        if isinstance(data, list):
            return {key for item in data for key in keys(item, path)}
        items = data.items() if isinstance(data, dict) else ()
        return {path} | {key for name, value in items for key in keys(value, f"{path}/{name}")}

    stored = json.loads((V1 / "results.json").read_text())
    assert keys(stored) <= keys(cli("run", V1 / "scenario.toml", "--format", "json").json)


def test_a_preset_that_the_first_release_calibrated_gives_its_times_in_one_domain():
    cluster = rackfabric.load_cluster(V1 / "calibrated.toml")
    stored = json.loads((V1 / "calibrated-times.json").read_text())
    for collective, times_s in stored.items():
        results = rackfabric.bench(cluster, collective, "64MiB,256MiB,8GiB")
        assert [result.time_s for result in results] == approx(times_s, rel=0.03), collective
