"""Every public result is data: a pickled copy plots itself, shows itself in a notebook, and gives rows.

Two ideal racks of 4 GPUs swap 3 GB over NICs of 100 GB/s: 30 ms, divided by the number of NICs.
"""

import io
import json
import pickle
from dataclasses import asdict
from html import escape
from types import FunctionType

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import rackfabric
from calibration.made_logs import write_log
from rackfabric import Cluster, Job, load_cluster
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.timeline import Timeline
from rackfabric.routing.router import Router

MARKUP = "<i>R&D</i>"
NICS = "scale_out.nics_per_gpu"
HARDWARE = {"rack.gpus": 4, "routing.relay": "needed", "name": MARKUP}
CLUSTER = load_cluster(racks=2, ideal=True, settings=HARDWARE)
SWAP = {
    "title": MARKUP,
    "cluster": {"racks": 2, "ideal": True, **HARDWARE},
    "job": [{"name": MARKUP, "ranks": [0, 4], "steps": [{"collective": "send-recv", "size": "3 GB"}]}],
}
DESIGNS = SWAP | {"vary": {NICS: [1, 2, 3]}}
MODEL = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 4096,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "vocab_size": 1000,
}
# A layer has four square matrices, three feed-forward ones and two norms. Two embeddings and a norm follow.
PARAMETERS = 2 * 4096 * (4 * 4096 + 3 * 8192 + 2) + 4096 * (2 * 1000 + 1)
SIZES = 2 ** np.arange(30, 33)
HALF_RATE_S = 33e-6 + SIZES / 0.9e12  # The preset's fixed costs are about 33 us.
PLANE = {"name": "plane0", "mtbf": "1 h", "repair": "1 h"}


def simulated(folder):
    job = Job(MARKUP, ranks=[0, 4])
    job.compute("5 ms", name=MARKUP)
    job.collective("send-recv", "3 GB", then=lambda _: None)
    return rackfabric.simulate(CLUSTER, job)


def validated(folder):
    table = folder / "measured.csv"
    table.write_text(
        "sweep_id,system,domains,ranks,collective,bytes,time_us\n"
        f"{MARKUP},helios,1,2,send-recv,180000000,125\n{MARKUP},helios,1,2,send-recv,1800000000,2000\n"
    )
    return rackfabric.validate(table, ideal=True)


def log_in(folder):
    return [write_log(folder / "R&D.log", "send-recv", 2, 1, HALF_RATE_S, SIZES, gpu="MI455X")]


def replayed(folder):
    kernel = {"ph": "X", "cat": "kernel", "name": "gemm", "ts": 0, "dur": 5000}
    (folder / "trace.json").write_text(json.dumps({"traceEvents": [kernel]}))
    return rackfabric.replay(CLUSTER, folder / "trace.json")


MAKERS = {
    "replay": replayed,
    "queue": lambda _: rackfabric.queue("kalos", duration="1 h", traffic="none"),
    "bench": lambda _: rackfabric.bench(CLUSTER, "send-recv", ["3 GB", "6 GB"], ranks=2),
    "one size": lambda _: rackfabric.bench(CLUSTER, "send-recv", ["3 GB", "6 GB"], ranks=2)[1],
    "own algorithm": lambda _: rackfabric.bench(
        CLUSTER, "send-recv", "3 GB", ranks=2, algorithm=lambda _: [[[0, 1], [1, 0]]]
    )[0],
    "describe": lambda _: rackfabric.describe(CLUSTER),
    "simulate": simulated,
    "run": lambda _: rackfabric.run(
        SWAP | {"bench": [{"collective": "send-recv", "size": "6 GB", "ranks": 2, "label": MARKUP}]}
    ),
    "train": lambda _: rackfabric.train(CLUSTER, MODEL, tp=2),
    "search_layouts": lambda _: rackfabric.search_layouts(CLUSTER, MODEL, pp=1, cp=1, top=2),
    "serve": lambda _: rackfabric.serve(CLUSTER, MODEL, tp=1, batch=1),
    "serve under a load": lambda _: rackfabric.serve(CLUSTER, MODEL, tp=1, arrival_rate=5, requests=20),
    "sweep": lambda _: rackfabric.sweep(DESIGNS, workers=1),
    "plan": lambda _: rackfabric.plan(DESIGNS | {"plan": {"time": "20 ms", "contenders": 0}}, workers=1),
    "resilience": lambda _: rackfabric.resilience(
        SWAP | {"resilience": {"trials": 4, "part": [PLANE]}}, workers=1
    ),
    "validate": validated,
    "compare": lambda folder: rackfabric.compare(log_in(folder), topology="helios", ideal=True),
    "acceptance": lambda _: rackfabric.acceptance("h100", 2),
    "diagnose": lambda folder: rackfabric.diagnose(log_in(folder), "helios"),
    "calibrate": lambda folder: rackfabric.calibrate(log_in(folder), topology="helios"),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Return a function that gives one of the results, each made only once."""
    folder, results = tmp_path_factory.mktemp("results"), {}

    def result(name):
        if name not in results:
            results[name] = MAKERS[name](folder)
        return results[name]

    return result


def test_every_public_function_that_returns_a_result_is_covered_here():
    functions = {name for name in rackfabric.__all__ if name.islower()} - {"__version__", "solver"}
    assert functions - MAKERS.keys() == {
        "export_htsim",
        "init",
        "list_shipped",
        "load_cluster",
        "write_report",
    }


class DataPickler(pickle.Pickler):
    """Refuses what a result must not hold. NumPy's own functions rebuild its arrays."""

    def reducer_override(self, value):
        assert not isinstance(value, Cluster | Planner | Timeline)
        assert not isinstance(value, FunctionType) or value.__module__.startswith(("numpy", "copyreg"))
        return NotImplemented


@pytest.mark.parametrize("name", MAKERS)
def test_a_pickled_copy_plots_and_shows_itself_without_simulating(made, name, monkeypatch):
    result, file = made(name), io.BytesIO()
    DataPickler(file).dump(result)
    assert file.tell() < 200_000

    def refuse(*_, **__):
        raise AssertionError("showing a result must not simulate")

    for needed_to_simulate in (Planner, Router):
        monkeypatch.setattr(needed_to_simulate, "__init__", refuse)
    copy = pickle.loads(file.getvalue())
    assert (copy, copy.rows) == (result, result.rows)
    assert "<table>" in copy._repr_html_() == result._repr_html_()
    # The cluster's own plots are the same for every result, and slow to draw.
    for plot in copy.answer.charts.keys() - (set() if name == "describe" else {"cluster", "pairs"}):
        assert copy.plot(plot).axes, plot


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("bench", {"size_bytes": [3e9, 6e9], "time_s": [10e-3, 20e-3]}),
        ("one size", {"size_bytes": [6e9], "time_s": [20e-3]}),
        # Each of the three planes costs $212,480: a leaf, 8 NICs, 8 fibres and 16 optics.
        ("describe", {"gpus": [8], "scale_out_bytes_per_s": [8 * 300e9], "cost": [3 * 212_480]}),
        ("replay", {"predicted_s": [5e-3]}),
        ("simulate", {"ranks": [2], "time_s": [15e-3]}),
        ("run", {"time_s": [10e-3, 20e-3], "size_bytes": [np.nan, 6e9]}),
        ("train", {"dp": [4], "parameters": [PARAMETERS], "exposed_pipeline_s": [0]}),
        ("search_layouts", {"rank": [1, 2], "parameters": [PARAMETERS] * 2}),
        ("serve", {"replicas": [8], "weight_bytes_per_gpu": [2 * PARAMETERS]}),
        ("sweep", {NICS: [1, 2, 3], "time_s": [30e-3, 15e-3, 10e-3]}),
        ("plan", {NICS: [1, 2, 3], "meets": [False, True, True]}),
        ("resilience", {"time_s": [10e-3], "cannot_run": [0]}),
        ("validate", {"predicted_s": [1e-4, 1e-3], "error": [-0.2, -0.5]}),
        ("compare", {"predicted_s": SIZES / 1.8e12, "measured_s": HALF_RATE_S}),
        ("calibrate", {"predicted_s": HALF_RATE_S, "predicted_before_s": 33e-6 + SIZES / (0.89 * 1.8e12)}),
    ],
)
def test_rows_make_a_flat_data_frame(made, name, columns):
    rows = made(name).rows
    frame = pd.DataFrame(rows)
    for column, values in columns.items():
        assert frame[column].tolist() == approx(list(values), rel=5e-3, nan_ok=True), column
    assert [key for row in rows for key, cell in row.items() if not pd.api.types.is_scalar(cell)] == []


def test_a_model_jobs_row_has_the_models_figures_beside_the_jobs():
    job = Job("chat", ranks="0-3", workload=rackfabric.Serving(MODEL, tp=2, tokens=1))
    [row] = rackfabric.simulate(CLUSTER, job).rows
    assert (row["name"], row["ranks"], row["replicas"], row["parameters"]) == ("chat", 4, 2, PARAMETERS)


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("bench", ">300<"),
        ("one size", ">300<"),
        ("describe", "$637,440"),
        ("simulate", "15 ms"),
        ("run", "10 ms"),
        ("train", "MFU"),
        ("search_layouts", "MFU"),
        ("serve", f"{2 * PARAMETERS / 1e9:.1f} GB of 432.0 GB"),
        ("sweep", "30 ms"),
        ("plan", "$424,960"),
        ("resilience", "1.500"),
        ("validate", "35.0%"),
        ("compare", "1800.00"),
        ("calibrate", "scale_up.efficiency"),
    ],
)
def test_a_notebook_shows_tables_with_the_users_text_escaped(made, name, shown):
    html = made(name)._repr_html_()
    assert shown in html[html.index("<table>") :]
    assert "<i>" not in html and "R&D" not in html
    if name != "calibrate":  # which shows nothing that the user wrote
        assert ("R&amp;D.log" if name == "compare" else escape(MARKUP)) in html


def test_a_notebook_cuts_a_long_table_and_says_where_the_rest_is():
    html = rackfabric.bench(CLUSTER, "send-recv", list(range(1, 64)), ranks=2)._repr_html_()
    assert html.split("</table>")[0].count("<tr>") == 1 + 60
    assert "3 more rows are in `rows`" in html


def test_what_a_result_keeps_for_its_plots_is_not_among_its_fields(made):
    result = made("simulate")
    assert set(asdict(result)) == set(vars(result)) == {"jobs", "benches"}
