import csv
import io
import re

import networkx as nx
import pytest
from pytest import approx

from rackfabric import InputError, plan, resilience, run, sweep

NICS = "scale_out.nics_per_gpu"


def times_ms(study, **options):
    return [row["time_s"] and row["time_s"] * 1e3 for row in sweep(study, workers=1, **options)]


def test_a_row_for_each_combination_with_the_last_key_fastest(exchange):
    exchange["vary"]["size"] = ["3 GB", "6 GB"]
    rows = sweep(exchange, workers=1)
    assert [(row[NICS], row["size"]) for row in rows] == [(n, s) for n in (1, 2, 3) for s in ("3 GB", "6 GB")]
    assert [row["time_s"] for row in rows] == approx([0.03, 0.06, 0.015, 0.03, 0.01, 0.02])
    assert [row["size_bytes"] for row in rows[:2]] == [3e9, 6e9]
    assert rows[0]["busbw_bytes_per_s"] == approx(100e9)


def test_a_design_that_cannot_be_built_or_is_cut_is_a_row_with_its_reason(exchange):
    exchange["vary"] = {NICS: [1, 4], "fail": [[], ["plane0"]]}
    rows = sweep(exchange, workers=1)
    assert [row["status"] for row in rows] == ["ok", "no answer", "cannot be built", "cannot be built"]
    assert "cut" in rows[1]["reason"] and "takes 1 to 3" in rows[2]["reason"]
    assert rows[1]["time_s"] is None and rows[1]["cost"] == rows[0]["cost"]
    assert len({tuple(row) for row in rows}) == 1


@pytest.mark.parametrize(
    "key",
    [
        "size",
        "Size",
        "job.size",
        "job.swap.size",
        "job[0].steps[1].size",
        "job.swap.send.size",
        "steps.send.size",
    ],
)
def test_a_step_key_by_any_of_its_names(exchange, key):
    exchange["job"][0]["steps"][0]["name"] = "send"
    exchange["job"][0]["steps"].insert(0, {"compute": "1 ms"})
    exchange["vary"] = {key: ["3 GB", "6 GB"]}
    assert times_ms(exchange) == approx([11, 21])


def test_a_named_job_alone_takes_its_key(exchange):
    exchange["job"].append({"name": "Wait", "steps": [{"compute": "5 ms"}]})
    exchange["vary"] = {"job.wait.repeat": [1, 4], "job.swap.start": ["2 ms"]}
    rows = sweep(exchange, workers=1)
    assert [row["time_s"] for row in rows] == approx([0.012, 0.02])
    assert [row["swap.time_s"] for row in rows] == approx([0.01, 0.01])


def test_keys_that_vary_together(exchange):
    exchange["vary"] = {
        "build": [{"label": "thin", NICS: 1}, {"scale_out": {"nics_per_gpu": 2}, "size": "1 GB"}]
    }
    rows = sweep(exchange, workers=1)
    assert [(row["build"], row[NICS]) for row in rows] == [("thin", 1), (f"{NICS}=2, size=1 GB", 2)]
    assert [row["time_s"] for row in rows] == approx([0.03, 0.005])


def test_a_group_of_keys_that_is_named_as_a_result_hides_nothing(exchange):
    exchange["vary"] = {"software": [{"label": "thin", NICS: 1}]}
    [row] = sweep(exchange, workers=1)
    assert (row["software"], row["result.software"]) == ("thin", "today")


def test_ranges_of_sizes_and_seeds(exchange):
    exchange["vary"] = {"size": "3GB:12GB", "seed": "0-1"}
    assert times_ms(exchange) == approx([10, 10, 20, 20, 40, 40])


def test_every_row_is_what_run_gives_for_that_design():
    job = {
        "steps": [{"collective": "all-reduce", "size": "8 MB"}, {"pattern": "permutation", "size": "8 MB"}]
    }
    vary = {"topology": ["h100", "mi300x"], "racks": [2, 3], "seed": [1, 2], "algorithm": ["ring", "tree"]}
    cluster = {"routing.scale_out": "ecmp"}
    for row in sweep({"cluster": cluster, "job": [job], "vary": vary}, workers=1):
        job["steps"][0]["algorithm"] = row["algorithm"]
        alone = run(
            {"job": [job]}, cluster=cluster | {key: row[key] for key in ("topology", "racks", "seed")}
        )
        assert row["time_s"] == alone.jobs[0].end_s


def test_a_parallel_layout_varies_and_one_that_does_not_divide_is_a_row():
    job = {"train": {"model": "llama-3.1-70b", "global_batch": 8}}
    rows = sweep({"cluster": {"rack.gpus": 8}, "job": [job], "vary": {"tp": [8, 5]}}, workers=1)
    assert (rows[0]["tp"], rows[0]["dp"]) == (8, 1)
    assert rows[0]["tokens_per_s"] == approx(8 * 4096 / rows[0]["time_s"])
    assert rows[1]["status"] == "cannot be built" and "tp is 5" in rows[1]["reason"]


def test_a_bench_varies_in_size():
    bench = {"collective": "all-reduce", "sizes": "1KB:1MB", "algorithm": "ring"}
    study = {"cluster": {"ideal": True}, "bench": [bench], "vary": {"size": ["7.2 GB"]}}
    assert times_ms(study) == approx([2 * 71 / 72 * 7.2 / 1.8])


def test_graphs_vary():
    def pair(rate):
        graph = nx.Graph([("a", "b", {"bandwidth": rate})])
        nx.set_node_attributes(graph, "gpu", "kind")
        return graph

    job = {"steps": [{"collective": "send-recv", "size": "1 GB"}]}
    assert times_ms({"job": [job], "vary": {"topology": [pair("1 GB/s"), pair("4 GB/s")]}}) == approx(
        [1000, 250]
    )


def test_spraying_is_run_once_however_many_connections_ecmp_tries(exchange, ran):
    exchange["vary"] = {"routing.scale_out": ["spray", "ecmp"], "routing.connections": [1, 2, 4]}
    assert times_ms(exchange)[:3] == approx([10, 10, 10])
    assert len(ran) == 4


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ({"scale_out.nic_per_gpu": [1, 2]}, "Did you mean 'scale_out.nics_per_gpu'"),
        ({"job.swop.size": ["1 GB"]}, "Did you mean 'job.swap.size'"),
        ({"tp": [1, 2]}, "no job, step or bench here takes `tp`"),
        ({"build": [{"rackz": 2}]}, "build: unknown key 'rackz'"),
        ({"topology": ["helios", "heliso"]}, "Did you mean 'helios'"),
        ({"racks": 2}, "give a list"),
        ({"racks": []}, "the list is empty"),
        ({"racks": [2, 2]}, "listed twice"),
        ({"racks": [float("nan")]}, "not a finite number"),
        ({"racks": [2], "nodes": [3]}, "vary the same thing"),
        ({"seed": "0-999", "racks": "1-1000"}, "1,000,000 cases, over the limit"),
        ({"routing.connections": [2, 4]}, "has no meaning when routing.scale_out is spray"),
        ([1, 2], "must be a table"),
    ],
)
def test_a_slip_in_vary_is_one_error_and_no_rows(exchange, vary, message):
    with pytest.raises(InputError, match=re.escape(message)):
        sweep(exchange | {"vary": vary}, workers=1)


def test_a_slip_in_a_job_is_refused_before_the_grid_is_packed(exchange, monkeypatch):
    monkeypatch.delattr("rackfabric.studies.cases.SnapshotBuilder.build")
    exchange["job"][0]["steps"][0]["size"] = "3 GX"
    with pytest.raises(InputError, match="unknown unit"):
        sweep(exchange | {"vary": {"seed": "1-20000", "repeat": [1, 2]}})


def test_a_slip_in_the_scenario_is_one_error_and_no_rows(exchange):
    exchange["job"][0]["steps"][0]["size"] = "3 furlongs"
    with pytest.raises(InputError, match=r"job\[0\].steps\[0\].size"):
        sweep(exchange, workers=1)


STUDY = """
[cluster]
racks = 2
[[job]]
ranks = "0,72"
steps = [{ collective = "send-recv", size = "3 GB" }]
[vary]
scale_out.nics_per_gpu = [1, 3]
"""


@pytest.mark.parametrize("command", ["sweep", "run"])
def test_unquoted_dotted_keys_on_the_command_line(cli, tmp_path, cache, command):
    (tmp_path / "s.toml").write_text(STUDY)
    rows = cli(command, "s.toml", "--ideal", "--format", "json").json["rows"]
    assert [(row[NICS], row["time_s"]) for row in rows] == [(1, approx(0.03)), (3, approx(0.01))]
    assert not list(cache.iterdir())


def test_an_option_holds_a_varied_key_and_adds_its_faults(cli, tmp_path):
    (tmp_path / "s.toml").write_text(STUDY)
    out = cli("sweep", "s.toml", "--ideal", "--set", f"{NICS}=2", "--fail", "plane0", "--format", "csv").out
    [row] = csv.DictReader(io.StringIO(out))
    assert (row[NICS], float(row["time_s"])) == ("2", approx(0.03))


def test_an_option_cannot_set_a_key_that_varies_with_others(cli, written, exchange):
    outcome = cli("sweep", written(exchange | {"vary": {"build": [{"racks": 2}]}}), "--racks", 3)
    assert outcome.status == 2 and "racks varies with build" in outcome.err


def test_a_sweep_with_no_result_shows_why_and_exits_3(cli, written, exchange):
    outcome = cli("sweep", written(exchange), "--fail", "plane*", "--plot", "p.png")
    assert outcome.status == 3 and outcome.out.count("the fabric is cut") == 3


def test_an_unknown_plot_is_refused_before_any_case_runs(cli, written, exchange, ran):
    outcome = cli("sweep", written(exchange | {"plots": ["slowdwn"]}))
    assert outcome.status == 2 and "Did you mean 'slowdown'" in outcome.err and not ran


def test_a_plain_scenario_is_one_row_without_the_plots_that_it_lists_for_run(cli, written, exchange):
    del exchange["vary"]
    [row] = cli("sweep", written(exchange | {"plots": ["links"]}), "--format", "json").json["rows"]
    assert row["time_s"] == approx(0.01)


@pytest.mark.parametrize(
    "vary",
    [
        {"library.software": ["today", "tuned"]},
        {"library.algorithms": ["all", "rccl"]},
        {"stack": [{"library.software": "tuned"}, {NICS: 2}]},
    ],
)
@pytest.mark.parametrize("ask", [sweep, plan, resilience])
def test_a_study_names_all_the_software_that_it_predicts_for(exchange, ask, vary):
    tables = {"vary": vary, "plan": {"contenders": 0}, "resilience": {"trials": 1, "singles": []}}
    assert ask(exchange | tables, workers=1).answer.json()["software"] == "today and tuned"


def test_a_plan_names_the_software_of_every_condition(exchange):
    exchange["vary"] = {"library.software": ["today", "tuned"]}
    exchange["plan"] = {"across": ["library.software"], "contenders": 0}
    assert plan(exchange, workers=1).answer.json()["software"] == "today and tuned"


def test_an_option_does_not_replace_a_group_of_keys_that_has_its_name(exchange):
    exchange["vary"] = {"seed": [{NICS: 1}, {NICS: 3}]}
    assert [row["time_s"] for row in sweep(exchange, workers=1, cluster={"seed": 5})] == approx([0.03, 0.01])
