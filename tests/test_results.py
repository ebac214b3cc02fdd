"""Every public result plots itself, gives rows that pandas takes, and shows itself in a notebook.

Two ideal racks of 4 GPUs swap 3 GB over NICs of 100 GB/s: 30 ms, divided by the number of NICs.
"""

import copy
import gc
import json
import pickle
import weakref
from dataclasses import asdict
from html import escape

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import rackfabric
from calibration.made_logs import write_log
from present.reading import bars, line, texts, tick_labels, unit_of, widths
from rackfabric import InputError, Job, load_cluster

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
    job.collective("send-recv", "3 GB")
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
    "bench": lambda _: rackfabric.bench(CLUSTER, "send-recv", ["3 GB", "6 GB"], ranks=2),
    "one size": lambda _: rackfabric.bench(CLUSTER, "send-recv", ["3 GB", "6 GB"], ranks=2)[1],
    "describe": lambda _: rackfabric.describe(CLUSTER),
    "simulate": simulated,
    "run": lambda _: rackfabric.run(
        SWAP | {"bench": [{"collective": "send-recv", "size": "6 GB", "ranks": 2, "label": MARKUP}]}
    ),
    "train": lambda _: rackfabric.train(CLUSTER, MODEL, tp=2),
    "search_layouts": lambda _: rackfabric.search_layouts(CLUSTER, MODEL, pp=1, cp=1, top=2),
    "serve": lambda _: rackfabric.serve(CLUSTER, MODEL, tp=1, batch=1),
    "sweep": lambda _: rackfabric.sweep(DESIGNS, workers=1),
    "plan": lambda _: rackfabric.plan(DESIGNS | {"plan": {"time": "20 ms", "contenders": 0}}, workers=1),
    "resilience": lambda _: rackfabric.resilience(
        SWAP | {"resilience": {"trials": 4, "part": [PLANE]}}, workers=1
    ),
    "validate": validated,
    "compare": lambda folder: rackfabric.compare(log_in(folder), topology="helios", ideal=True),
    "acceptance": lambda _: rackfabric.acceptance("h100", 2),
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


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("bench", {"size_bytes": [3e9, 6e9], "time_s": [10e-3, 20e-3]}),
        ("one size", {"size_bytes": [6e9], "time_s": [20e-3]}),
        # Each of the three planes costs $212,480: see tests/present/test_studies.py.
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
        ("bench", "300.00"),
        ("one size", "300.00"),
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


def test_a_bench_plots_its_bandwidth_or_the_plot_that_is_named(made):
    result = made("bench")
    assert result.plot().axes[0].lines[0].get_xydata() == approx(np.array([[3e9, 300], [6e9, 300]]))
    assert result.plot("latency").axes[0].lines[0].get_ydata() == approx([10e-3, 20e-3])
    with pytest.raises(InputError, match="Did you mean 'latency'"):
        result.plot("latncy")


def test_one_size_of_a_bench_plots_the_parts_of_its_own_time(made):
    [axes] = made("one size").plot().axes
    drawn = {part: widths(bar) for part, bar in bars(axes).items()}
    assert drawn == {"launch": [0], "latency": [0], "transfer": approx([20])}


def test_a_description_plots_the_racks_wiring(made):
    rack, _ = made("describe").plot().axes
    assert texts(rack) == [f"gpu{n}" for n in range(4)] + [f"switch{n}" for n in range(12)]


def spans_ms(figure):
    """Return the start and the end of each step in a timeline."""
    gantt, links = figure.axes
    boxes = [path.get_extents() for steps in gantt.collections for path in steps.get_paths()]
    return np.array([box.intervalx for box in boxes]) * unit_of(links.get_xlabel()) * 1e3


@pytest.mark.parametrize(("name", "expected_ms"), [("simulate", [[0, 5], [5, 15]]), ("run", [[0, 10]])])
def test_jobs_plot_their_steps_over_time(made, name, expected_ms):
    assert spans_ms(made(name).plot()) == approx(np.array(expected_ms))


def test_a_training_step_plots_parts_that_add_up_to_its_time(made):
    result = made("train")
    times, memory = result.plot().axes
    assert sum(widths(times.patches)) * unit_of(times.get_xlabel()) == approx(result.step_time_s)
    # Half of the weights, at 2 bytes each.
    drawn_gb = dict(zip(tick_labels(memory.yaxis), widths(memory.patches), strict=True))
    assert drawn_gb["weights"] == approx(PARAMETERS / 1e9, rel=1e-3)


def test_a_search_plots_a_bar_for_each_layout_and_each_layout_plots_its_own_timeline(made):
    result = made("search_layouts")
    [axes] = result.plot().axes
    drawn_s = np.sum([widths(bar) for bar in bars(axes).values()], axis=0) * unit_of(axes.get_xlabel())
    assert drawn_s == approx([layout.step_time_s for layout in result.layouts])
    second = result.layouts[1]
    assert spans_ms(second.plot("timeline")).max() == approx(second.step_time_s * 1e3)


def test_serving_plots_tokens_against_the_time_for_each(made):
    # One sequence's token reads the weights but for the embedding, and 4,096 keys and values in 2 layers.
    token_s = 2 * (PARAMETERS - 1000 * 4096 + 4096 * 2 * 2 * 4096) / 23.3e12
    axes = made("serve").plot().axes[0]
    expected = [token_s / unit_of(axes.get_xlabel()), 1 / token_s]
    assert axes.lines[0].get_xydata()[0] == approx(expected, rel=0.01)


def test_a_sweep_plots_time_against_what_it_varies(made):
    [axes] = made("sweep").plot().axes
    assert axes.lines[0].get_xydata() == approx(np.array([[1, 30], [2, 15], [3, 10]]))


def test_a_plan_plots_time_against_cost(made):
    [axes] = made("plan").plot().axes
    assert line(axes, "the fastest for each cost") == approx(
        np.array([[212_480, 424_960, 637_440], [30, 15, 10]])
    )


def test_resilience_plots_what_a_single_failure_costs(made):
    _, singles = made("resilience").plot().axes
    assert widths(singles.patches) == approx([50])  # Two NICs of three take 50% longer.


def test_a_validation_plots_predicted_against_measured_time(made):
    times, _ = made("validate").plot().axes
    assert line(times, "helios") * 1e6 == approx(np.array([[125, 2000], [100, 1000]]))


@pytest.mark.parametrize(
    ("name", "label", "gb_per_s"),
    [("compare", "predicted", [1800] * 3), ("calibrate", "after", SIZES / HALF_RATE_S / 1e9)],
)
def test_logs_are_plotted_with_their_prediction(made, name, label, gb_per_s):
    rates, _ = made(name).plot().axes
    assert line(rates, label) == approx(np.array([SIZES, gb_per_s]), rel=0.01)


def test_a_result_plots_its_faults_after_its_cluster_is_gone():
    cluster = load_cluster(ideal=True, degrade={"rack0/gpu0/link*": 0.5}, fail=["rack0/switch-tray0"])
    job = {"ranks": "0-1", "steps": [{"collective": "send-recv", "size": "3 GB"}]}
    result, gone = rackfabric.run({"job": [job]}, cluster=cluster), weakref.ref(cluster)
    del cluster
    gc.collect()
    assert gone() is None
    # Half of five sixths of 1.8 TB/s is 750 GB/s.
    assert spans_ms(result.plot()) == approx(np.array([[0, 4]]))


@pytest.mark.parametrize("name", ["bench", "one size", "simulate", "train", "serve", "sweep", "plan"])
@pytest.mark.parametrize("copied", [copy.deepcopy, lambda result: pickle.loads(pickle.dumps(result))])
def test_a_copy_keeps_the_numbers_and_says_that_it_cannot_be_plotted(made, name, copied):
    twin = copied(made(name))
    assert (twin, twin.rows, twin._repr_html_()) == (made(name), made(name).rows, None)
    with pytest.raises(InputError, match="Plot the original"):
        twin.plot()


def test_what_a_result_keeps_for_its_plots_is_not_among_its_fields(made):
    result = made("simulate")
    assert set(asdict(result)) == set(vars(result)) == {"jobs", "benches"}
