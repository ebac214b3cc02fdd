"""What `train` and `serve` chart and tabulate. Sizes are worked out by hand; most times are the result's."""

import pickle

import numpy as np
import pytest
from pytest import approx

from rackfabric import InputError, load_cluster, search_layouts, serve, train
from rackfabric.view.chart import Bars, Label, Line, Points, Rule, Strip

MODEL = {
    "model_type": "llama",
    "num_hidden_layers": 4,
    "hidden_size": 8192,
    "intermediate_size": 32768,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
}
# A layer has two square matrices, keys and values of 8 x 128, three feed-forward matrices and two norms.
# Outside the layers are the embedding, the output matrix and one norm.
PARAMETERS = 4 * 8192 * (2 * 8192 + 2 * 1024 + 3 * 32768 + 2) + 8192 * (2 * 32000 + 1)
CACHE_BYTES = 4096 * 4 * 2 * 1024 * 2  # of a sequence: tokens x layers x keys and values, in BF16


UNITS = {"": 1, "s": 1, "ms": 1e-3, "us": 1e-6, "%": 0.01, "GB": 1e9}


def quantity(cell):
    number, _, unit = cell.replace("%", " %").partition(" ")
    return float(number.replace(",", "")) * UNITS[unit]


def unit_of(axis):
    return UNITS[axis.label.rpartition("(")[2].rstrip(")")]


def marks(panel, kind):
    return [mark for mark in panel.marks if isinstance(mark, kind)]


def columns(result, title, *headings):
    [table] = [t for t in result.answer.tables if t.title.startswith(title) and headings[0] in t.columns]
    return [[row[table.columns.index(heading)] for heading in headings] for row in table.rows]


def parts_s(step):
    """Return the parts of a step that take any time, by the names that people see."""
    parts = {
        "compute": step.compute_s,
        "compute lost to collectives": step.interference_s,
        "pipeline bubble": step.bubble_s,
    }
    parts |= {f"exposed {kind}-parallel": s for kind, s in step.exposed_by_parallelism_s.items()}
    return {name: time_s for name, time_s in parts.items() if time_s}


def test_a_training_step_shows_where_its_time_and_memory_go():
    step = train(load_cluster("h100"), MODEL, tp=2, pp=2, global_batch=8)
    times, memory = step.answer.chart("step").panels
    expected_s = parts_s(step)
    shares = [f"{time_s / step.step_time_s:.1%}" for time_s in expected_s.values()]
    assert len(expected_s) == 6  # compute, interference, the bubble, and three kinds of transfer
    drawn_s = np.array(times.marks[0].lengths) * unit_of(times.x)
    assert dict(zip(times.y.categories, drawn_s, strict=True)) == approx(expected_s)
    assert drawn_s.sum() == approx(step.step_time_s)
    assert times.marks[0].texts == shares
    rows = columns(step, "Where the time goes", "part", "time", "of the step")
    assert {part: quantity(time) for part, time, _ in rows} == approx(expected_s, rel=1e-3)
    assert [share for *_, share in rows] == shares

    # A GPU holds a quarter of the model: 2 bytes a weight, 2 a gradient, and 12 for Adam over 2 replicas.
    quarter, activations = PARAMETERS / 4e9, step.memory_by_use_bytes["activations"] / 1e9
    sizes = {"weights": 2 * quarter, "gradients": 2 * quarter, "optimizer": 6 * quarter}
    sizes |= {"activations": activations, "total": 10 * quarter + activations}
    assert (memory.x.label, memory.title) == ("memory (GB)", "The fullest GPU fits")
    drawn = dict(zip(memory.y.categories, memory.marks[0].lengths, strict=True))
    assert drawn == approx(sizes | {"HBM": 80}, rel=1e-3)
    assert columns(step, "The fullest GPU, of 80.0 GB", "use", "size", "of HBM") == [
        [use, f"{size:.1f} GB", f"{size / 80:.0%}"] for use, size in sizes.items()
    ]

    summary = dict(columns(step, "", "figure", "value"))
    tokens_per_s = 8 * 4096 / step.step_time_s
    assert summary["parameters"] == f"{PARAMETERS:,}"
    assert summary["layout"].startswith("TP 2 x PP 2 x DP 2")
    assert summary["a step"] == "8 sequences of 4,096 tokens"
    assert summary["a replica"] == "4 micro-batches of 1"
    assert (summary["tokens/s a GPU"], summary["MFU"]) == (f"{tokens_per_s / 8:,.0f}", f"{step.mfu:.1%}")
    assert f"{tokens_per_s:,.0f} tokens/s" in step.answer.headline


def test_a_search_shows_each_layout_as_a_bar_of_its_parts_and_as_a_row():
    found = search_layouts(load_cluster(settings={"rack.gpus": 4}), MODEL, cp=1, top=5)
    layouts, [panel] = found.layouts, found.answer.chart("layouts").panels
    assert len(layouts) == 5 and any(layout.pp > 1 for layout in layouts)
    for row, (layout, name) in enumerate(zip(layouts, panel.y.categories, strict=True)):
        assert name.endswith(f"DP {layout.dp}")
        parts = [bars for bars in marks(panel, Bars) if bars.lengths[row]]
        assert {bars.name: bars.lengths[row] * unit_of(panel.x) for bars in parts} == approx(parts_s(layout))
        ends = np.cumsum([bars.lengths[row] for bars in parts])
        assert [bars.starts[row] for bars in parts] == approx([0, *ends[:-1]])
        assert quantity(marks(panel, Label)[row].text) == approx(layout.step_time_s, rel=1e-3)
        assert layout.answer.chart().title.endswith(name)

    def column(heading):
        return [quantity(cell) for [cell] in columns(found, f"{found.considered:,} combinations", heading)]

    fields = {"TP": "tp", "PP": "pp", "DP": "dp", "micro": "micro_batch", "chunks": "interleave"}
    fields |= {"ZeRO": "zero", "step": "step_time_s", "tokens/s": "tokens_per_s", "MFU": "mfu"}
    for heading, field in (fields | {"memory": "memory_bytes_per_gpu"}).items():
        assert column(heading) == approx([getattr(layout, field) for layout in layouts], rel=5e-3), heading
    for heading, field in {"exposed": "exposed_communication_s", "bubble": "bubble_s"}.items():
        assert column(heading) == approx([getattr(one, field) / one.step_time_s for one in layouts], abs=6e-4)


def test_ideal_decoding_of_small_batches_takes_as_long_as_reading_the_weights_and_the_caches():
    result = serve(load_cluster(ideal=True, settings={"rack.gpus": 4}), MODEL, tp=1, batch=8)
    # A token reads the weights, but for the embedding, and each sequence's cache, at 23.3 TB/s.
    batches = np.array([1, 2, 4, 8])
    times_s = (2 * (PARAMETERS - 32000 * 8192) + batches * CACHE_BYTES) / 23.3e12
    panel = result.answer.chart("throughput").panels[0]
    assert (panel.x.label, panel.y.label) == ("time per token (ms)", "tokens/s a GPU")
    [line] = marks(panel, Line)
    assert line.x[:4] == approx(times_s * 1e3, rel=0.01)
    assert line.y[:4] == approx(batches / times_s, rel=0.01)
    rows = columns(result, "Decoding", "batch", "time per token", "tokens/s a user", "tokens/s a GPU")[:4]
    assert np.vectorize(quantity)(rows) == approx(
        np.column_stack([batches, times_s, 1 / times_s, batches / times_s]), rel=0.01
    )
    summary = dict(columns(result, "", "figure", "value"))
    assert quantity(summary["decode"].split()[0]) == approx(4 * 8 / times_s[3], rel=0.01)
    assert summary["weights a GPU"] == f"{2 * PARAMETERS / 1e9:.1f} GB of 432.0 GB"
    largest = (432 * 10**9 - 2 * PARAMETERS) // CACHE_BYTES
    assert summary["KV cache a GPU"] == f"{8 * CACHE_BYTES / 1e9:.1f} GB; the largest batch is {largest:,}"


def test_decoding_shows_what_a_token_waits_for_at_each_batch():
    result = serve(load_cluster("h100"), MODEL, tp=2)
    curve, panel = result.curve, result.answer.chart("throughput").panels[1]
    assert panel.x.categories == [f"{point.batch:,}" for point in curve]
    bars, below = {mark.name: mark for mark in panel.marks}, np.zeros(len(curve))
    for name, heading, field in [
        ("HBM", "HBM", "hbm_s"),
        ("compute", "compute", "compute_s"),
        ("network", "network", "network_s"),
        ("launches and the host", "launches", "launch_s"),
    ]:
        shares = np.array([getattr(point, field) / point.time_per_token_s for point in curve])
        assert shares.any()
        assert bars[name].lengths == approx(100 * shares)
        assert bars[name].starts == approx(below)
        assert columns(result, "Decoding", heading) == [[f"{share:.0%}"] for share in shares]
        below += 100 * shares
    assert below == approx(100)


def test_a_batch_that_does_not_fit_is_a_hollow_point():
    largest = (80 * 10**9 - 2 * PARAMETERS) // CACHE_BYTES
    panel = serve(load_cluster("h100"), MODEL, tp=1, batch=largest + 1).answer.chart().panels[0]
    [hollow] = [points for points in marks(panel, Points) if points.is_hollow]
    assert hollow.captions == [f"a batch of {largest + 1:,}"] and "hollow does not fit" in panel.title


def test_requests_show_their_latencies_and_a_search_its_tradeoff():
    result = serve(load_cluster("h100"), MODEL, tp=8, output_tokens=8, max_time_per_token="20 ms")
    assert list(result.answer.charts) == ["tradeoff", "latencies", "timeline", "links", "flows"]
    best = result.answer.chart().panels[0].marks[-1]
    assert (*best.x, *best.y) == approx((1 / result.time_per_token_s, result.tokens_per_s / 8))
    panel = result.answer.chart("latencies").panels[1]
    [line], [mean], [band] = (marks(panel, kind) for kind in (Line, Rule, Strip))
    drawn_s = np.array([line.x[line.y.index(99)], mean.at, band.low, band.high]) * unit_of(panel.x)
    assert drawn_s == approx(
        [
            result.time_per_token_p99_s,
            result.time_per_token_s,
            result.time_per_token_low_s,
            result.time_per_token_high_s,
        ]
    )
    [_, [median]] = columns(result, "", "median")
    assert quantity(median) == approx(result.time_per_token_median_s, rel=1e-3)
    assert "interpolated-steps" in result.approximations


@pytest.mark.parametrize(
    ("ask", "options"),
    [
        (train, {"tp": 2}),
        (search_layouts, {"pp": 1, "cp": 1, "top": 2}),
        (serve, {}),
        (serve, {"concurrency": 4}),
    ],
)
def test_a_pickled_result_keeps_its_figures_and_every_chart(ask, options):
    result = ask(load_cluster("h100"), MODEL, **options)
    copy = pickle.loads(pickle.dumps(result))
    assert copy == result and copy.answer.json() == result.answer.json()
    assert all(copy.answer.chart(name).panels for name in result.answer.charts)


@pytest.mark.parametrize(("ask", "options"), [(train, {}), (serve, {}), (serve, {"concurrency": 4})])
def test_without_all_plots_the_figures_are_the_same_and_only_the_main_chart_is_made(ask, options):
    full, quick = (ask(load_cluster("h100"), MODEL, **options, all_plots=on) for on in (True, False))
    assert quick == full and quick.answer.chart().panels
    with pytest.raises(InputError, match="all_plots=True"):
        quick.plot("timeline")
