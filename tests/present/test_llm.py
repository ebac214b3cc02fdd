"""What `train` and `serve` draw and tabulate. Sizes are worked out by hand; most times are the JSON's."""

import json
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

from present.reading import bars, heights, quantity, texts, tick_labels, title, unit_of, widths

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


@pytest.fixture(autouse=True)
def model_file(cli):
    Path("model.json").write_text(json.dumps(MODEL))


def parts_s(step):
    """Return the parts of a step in the JSON that take any time, by the names that people see."""
    parts = {
        "compute": step["compute_s"],
        "compute lost to collectives": step["interference_s"],
        "pipeline bubble": step["bubble_s"],
    }
    parts |= {f"exposed {kind}-parallel": s for kind, s in step["exposed_by_parallelism_s"].items()}
    return {name: time_s for name, time_s in parts.items() if time_s}


def test_a_training_step_shows_where_its_time_and_memory_go(results):
    found = results("train model.json -t h100 --tp 2 --pp 2 --global-batch 8")
    step, (times, memory) = found.json(), found.figures["step"].axes
    expected_s = parts_s(step)
    shares = [f"{time_s / step['step_time_s']:.1%}" for time_s in expected_s.values()]
    assert len(expected_s) == 6  # compute, interference, the bubble, and three kinds of transfer
    drawn_s = np.array(widths(times.patches)) * unit_of(times.get_xlabel())
    assert dict(zip(tick_labels(times.yaxis), drawn_s, strict=True)) == approx(expected_s)
    assert drawn_s.sum() == approx(step["step_time_s"])
    assert texts(times) == shares
    rows = found.columns("Where the time goes", "part", "time", "of the step")
    assert {part: quantity(time) for part, time, _ in rows} == approx(expected_s, rel=1e-3)
    assert [share for *_, share in rows] == shares

    # A GPU holds a quarter of the model: 2 bytes a weight, 2 a gradient, and 12 for Adam over 2 replicas.
    quarter, activations = PARAMETERS / 4e9, step["memory_by_use_bytes"]["activations"] / 1e9
    sizes = {"weights": 2 * quarter, "gradients": 2 * quarter, "optimizer": 6 * quarter}
    sizes |= {"activations": activations, "total": 10 * quarter + activations}
    assert (memory.get_xlabel(), title(memory)) == ("memory (GB)", "The fullest GPU fits")
    drawn = dict(zip(tick_labels(memory.yaxis), widths(memory.patches), strict=True))
    assert drawn == approx(sizes | {"HBM": 80}, rel=1e-3)
    assert found.columns("The fullest GPU, of 80.0 GB", "use", "size", "of HBM") == [
        [use, f"{size:.1f} GB", f"{size / 80:.0%}"] for use, size in sizes.items()
    ]

    summary = dict(found.columns("", "figure", "value"))
    tokens_per_s = 8 * 4096 / step["step_time_s"]
    assert summary["parameters"] == f"{PARAMETERS:,}"
    assert summary["layout"].startswith("TP 2 x PP 2 x DP 2")
    assert (summary["a step"], summary["a replica"]) == (
        "8 sequences of 4,096 tokens",
        "4 micro-batches of 1",
    )
    assert (summary["tokens/s a GPU"], summary["MFU"]) == (f"{tokens_per_s / 8:,.0f}", f"{step['mfu']:.1%}")
    assert f"{tokens_per_s:,.0f} tokens/s" in found.finding


def test_a_search_shows_each_layout_as_a_bar_of_its_parts_and_as_a_row(results):
    found = results("train model.json --set rack.gpus=4 --search --cp 1 --top 5")
    layouts, [axes] = found.json()["layouts"], found.figures["layouts"].axes
    assert len(layouts) == 5 and any(layout["pp"] > 1 for layout in layouts)
    unit_s = unit_of(axes.get_xlabel())
    for row, (layout, name) in enumerate(zip(layouts, tick_labels(axes.yaxis), strict=True)):
        assert name.endswith(f"DP {layout['dp']}")
        parts = {part: bar[row] for part, bar in bars(axes).items() if bar[row].get_width()}
        assert {part: bar.get_width() * unit_s for part, bar in parts.items()} == approx(parts_s(layout))
        ends = np.cumsum(widths(parts.values()))
        assert [bar.get_x() for bar in parts.values()] == approx([0, *ends[:-1]])
        assert quantity(texts(axes)[row]) == approx(layout["step_time_s"], rel=1e-3)

    def column(heading):
        return [quantity(cell) for [cell] in found.columns(f"{found.json()['considered']:,} cuts", heading)]

    keys = {
        "TP": "tp",
        "PP": "pp",
        "DP": "dp",
        "micro": "micro_batch",
        "chunks": "interleave",
        "ZeRO": "zero",
    }
    keys |= {"step": "step_time_s", "tokens/s": "tokens_per_s", "memory": "memory_bytes_per_gpu"}
    for heading, key in (keys | {"MFU": "mfu_with_idle"}).items():
        assert column(heading) == approx([layout[key] for layout in layouts], rel=5e-3), heading
    for heading, key in {"exposed": "exposed_communication_s", "bubble": "bubble_s"}.items():
        assert column(heading) == approx([each[key] / each["step_time_s"] for each in layouts], abs=6e-4)


def test_ideal_decoding_of_small_batches_takes_as_long_as_reading_the_weights_and_the_caches(results):
    found = results("serve model.json --ideal --set rack.gpus=4 --tp 1 --batch 8")
    # A token reads the weights, but for the embedding, and each sequence's cache, at 23.3 TB/s.
    batches = np.array([1, 2, 4, 8])
    times_s = (2 * (PARAMETERS - 32000 * 8192) + batches * CACHE_BYTES) / 23.3e12
    axes = found.figures["throughput"].axes[0]
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("time per token (ms)", "tokens/s a GPU")
    assert axes.lines[0].get_xydata()[:4] == approx(
        np.column_stack([times_s * 1e3, batches / times_s]), rel=0.01
    )
    rows = found.columns("Decoding", "batch", "time per token", "tokens/s a user", "tokens/s a GPU")[:4]
    assert np.vectorize(quantity)(rows) == approx(
        np.column_stack([batches, times_s, 1 / times_s, batches / times_s]), rel=0.01
    )
    summary = dict(found.columns("", "figure", "value"))
    assert quantity(summary["decode"].split()[0]) == approx(4 * 8 / times_s[3], rel=0.01)
    assert summary["weights a GPU"] == f"{2 * PARAMETERS / 1e9:.1f} GB of 432.0 GB"
    largest = (432 * 10**9 - 2 * PARAMETERS) // CACHE_BYTES
    assert summary["KV cache a GPU"] == f"{8 * CACHE_BYTES / 1e9:.1f} GB; the largest batch is {largest:,}"


def test_decoding_shows_what_a_token_waits_for_at_each_batch(results):
    found = results("serve model.json -t h100 --tp 2")
    curve, axes = found.json()["curve"], found.figures["throughput"].axes[1]
    assert tick_labels(axes.xaxis) == [f"{point['batch']:,}" for point in curve]
    below = np.zeros(len(curve))
    for label, heading, key in [
        ("HBM", "HBM", "hbm_s"),
        ("compute", "compute", "compute_s"),
        ("network", "network", "network_s"),
        ("kernel launches", "launches", "launch_s"),
    ]:
        shares = np.array([point[key] / point["time_per_token_s"] for point in curve])
        assert shares.any()
        assert heights(bars(axes)[label]) == approx(100 * shares)
        assert [bar.get_y() for bar in bars(axes)[label]] == approx(below)
        assert found.columns("Decoding", heading) == [[f"{share:.0%}"] for share in shares]
        below += 100 * shares
    assert below == approx(100)
