"""Both renderers draw what a chart says, on axes that hold all of it."""

import json
import pickle
from dataclasses import dataclass
from math import nan
from xml.etree import ElementTree

import numpy as np
import pytest

from rackfabric import InputError
from rackfabric.view.answer import Answer
from rackfabric.view.chart import (
    Area,
    Axis,
    Bars,
    Box,
    Chart,
    Heatmap,
    Label,
    Line,
    Panel,
    Points,
    Rule,
    Spans,
    Strip,
    Wires,
)
from rackfabric.view.detail import EVERYTHING, Detail
from rackfabric.view.plot import figure_of, picture_of
from rackfabric.view.report.chart_tables import table_of_panel
from rackfabric.view.report.charts import panels_of
from rackfabric.view.result import Result, ResultList, with_answer
from rackfabric.view.scale import scales_of
from rackfabric.view.style import GREY, ORANGE, RED

SIZES = [2**10, 2**20, 2**30]
LINES = Panel(
    "Lines",
    Axis("size", unit="bytes", is_log=True),
    Axis("time", unit="seconds", is_log=True),
    [
        Line("ring", SIZES, [1e-5, 1e-4, 1e-2], marker="circle"),
        Area("band", SIZES, [1e-9, 5e-5, 5e-3], [2e-5, 2e-4, 1e3], follows="ring"),
        Line("_tree $x$ <b>", SIZES, [2e-5, nan, 3e-2], colour=ORANGE, is_step=True),
        Rule("ceiling", 0.05, dash="dash", colour=RED),
        Rule("ceiling", 0.04, dash="dash", colour=ORANGE),
        Rule("", 2**15, is_vertical=True, text="ring from here"),
        Strip("", 2**10, 2**15, height=0.04, opacity=1),
        Points("best", [2**20], [1e-4], marker_size=14, is_hollow=True),
        Label("A", 2**20, 1e-4, offset=(10, 10), is_bold=True),
    ],
    key=["A: the best"],
)
BARS = Panel(
    "Bars",
    Axis("time (ms)"),
    Axis(categories=["first", "second", "third"]),
    [
        Bars("launch", [0, 1, 2], [1, 2, nan], texts=["", "", "no result"]),
        Bars("transfer", [0, 1], [3, 8], starts=[1, 2], colour=ORANGE, hatch="//", texts=["4 ms", "10 ms"]),
    ],
    legend="inside",
)
COLUMNS = Panel(
    "Columns",
    Axis(categories=["one", "two"]),
    Axis("share", unit="share"),
    [
        Bars(
            "",
            [0, 1],
            [0.5, nan],
            is_horizontal=False,
            texts=["half", "-"],
            whiskers=([0.4, nan], [0.7, nan]),
        )
    ],
)
GANTT = Panel(
    "Steps",
    Axis("time (ms)", low=0, high=10),
    Axis(categories=["job", ""]),
    [
        Spans(
            "compute",
            [0, 0, 1],
            [0, 5, 1],
            [5, 0.01, 9],
            per_second=1e3,
            texts=["forward", "tiny", "backward"],
        )
    ],
    legend="right",
)
EVERY_SERIES = Chart("Every kind", [LINES, BARS, COLUMNS, GANTT], columns=2)


def svg_texts(chart):
    return {text.strip() for text in ElementTree.fromstring(picture_of(chart, "svg")).itertext()}


def scale_of(axis, marks):
    return scales_of(Chart("", [Panel("", axis, Axis(), marks)]))[0][0]


def test_a_picture_has_every_text_as_it_was_written():
    texts = svg_texts(EVERY_SERIES)
    assert texts >= {"Every kind", "_tree $x$ <b>", "A: the best", "1 MiB", "100 us", "no result", "20%"}
    assert texts >= {"ring from here", "forward", "backward", "third"}
    assert "tiny" not in texts  # a thousandth of the axis has no room for it


@pytest.mark.slow
def test_equal_charts_give_equal_files():
    assert picture_of(EVERY_SERIES, "svg") == picture_of(EVERY_SERIES, "svg")


def test_a_figure_has_the_charts_values():
    lines, bars, *_ = figure_of(EVERY_SERIES).axes
    assert lines.lines[0].get_xydata().tolist() == [[2**10, 1e-5], [2**20, 1e-4], [2**30, 1e-2]]
    assert [(bar.get_x(), bar.get_width()) for bar in bars.containers[1]] == [(1, 3), (2, 8)]


def test_the_report_has_the_charts_values_and_says_them_on_hover():
    lines, bars, _, gantt = json.loads(json.dumps(panels_of(EVERY_SERIES), allow_nan=False))
    ring, band, tree = lines["series"][:3]
    assert (ring["y"], tree["y"], band["follows"]) == ([1e-5, 1e-4, 1e-2], [2e-5, None, 3e-2], "ring")
    assert ring["hover"][1] == "ring\nsize: 1 MiB\ntime: 100 us"
    assert bars["series"][1]["hover"][1] == "transfer\ntime (ms): 8\nsecond"
    assert gantt["series"][0]["hover"][2] == "backward\n9 ms, from 1 ms"


def test_in_the_report_bars_keep_their_hatching_their_legend_entry_and_their_whiskers():
    assert panels_of(EVERY_SERIES)[1]["series"][1]["hatch"] == "/"
    panel = Panel("", Axis("rate"), Axis(categories=["a"]), [Bars("today", [0], [5], whiskers=([4], [7]))])
    [drawn], [(x, y)] = panels_of(Chart("", [panel])), scales_of(Chart("", [panel]))
    assert [series["kind"] for series in drawn["series"] if series.get("isInLegend")] == ["bars"]
    assert table_of_panel(panel, x, y)[0].rows == [["today", "5 (4 to 7)", "a"]]


def test_a_name_of_several_colours_has_one_grey_entry_in_the_legend():
    listed = [series for series in panels_of(EVERY_SERIES)[0]["series"] if series.get("isInLegend")]
    assert [series["colour"] for series in listed if series["name"] == "ceiling"] == [GREY]


def test_a_diagram_is_a_picture_in_the_report_and_a_heatmap_has_its_cells():
    box = Box("gpu0", 0.5, 0.5, colour=ORANGE, size=(0.2, 0.2), is_highlighted=True, name="damaged")
    wires = Wires(np.array([[[0, 0], [1.0, 1]]]), has_arrows=True)
    diagram = Chart("", [Panel("", Axis(low=0, high=1), Axis(low=0, high=1), [box, wires])])
    heatmap = Chart("", [Panel("", Axis(), Axis(), [Heatmap(np.array([[1, nan], [2, 3]]), "GB/s")])])
    assert panels_of(diagram) == []
    assert panels_of(heatmap)[0]["series"][0]["values"] == [[1, None], [2, 3]]
    percents = Chart("", [Panel("", Axis(), Axis(), [Heatmap(np.zeros((2, 2)), "%", high=100)])])
    assert [panels_of(chart)[0]["series"][0]["high"] for chart in (heatmap, percents)] == [3, 100]
    assert {"gpu0", "damaged"} <= svg_texts(diagram) and "GB/s" in svg_texts(heatmap)


def test_bars_start_at_zero_and_a_band_does_not_stretch_its_axis():
    (_, times), (lengths, rows), *_ = scales_of(EVERY_SERIES)
    assert 1e-6 < times.start < 1e-5 and 0.05 < times.end < 0.1
    assert lengths.start == 0 and lengths.end > 10
    assert rows.start > rows.end  # the first category is on top


@pytest.mark.parametrize("seed", range(5))
def test_an_axis_holds_all_its_points_and_has_ticks(seed):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        is_log = bool(rng.integers(2))
        values = 10 ** rng.uniform(-9, 9) * 10 ** rng.uniform(
            0, rng.uniform(0, 9) ** 3 / 81, rng.integers(1, 5)
        )
        scale = scale_of(Axis(is_log=is_log), [Points("", values, values)])
        assert scale.start < values.min() <= values.max() < scale.end
        assert 2 <= len(scale.ticks) <= 11 and len(set(scale.ticks.values())) == len(scale.ticks)


@pytest.mark.parametrize("values", [[], [0.0], [nan]])
@pytest.mark.parametrize("is_log", [False, True])
def test_an_axis_with_nothing_to_show_still_has_a_range(values, is_log):
    scale = scale_of(Axis(is_log=is_log, low=0), [Line("", values, values)])
    assert scale.start == 0 < scale.end and not scale.is_log


def test_only_the_charts_that_are_asked_for_are_built():
    def built(detail):
        charts = detail.build(
            {"main": lambda: EVERY_SERIES, "cheap": EVERY_SERIES, "per-link": lambda: EVERY_SERIES}
        )
        return [name for name, chart in charts.items() if chart]

    assert built(Detail()) == ["cheap"]
    assert built(Detail.for_python(False, 72)) == built(Detail.for_python(None, 10_001)) == ["main", "cheap"]
    assert built(Detail(named_plots=frozenset(["Per Link"]))) == ["cheap", "per-link"]
    assert built(Detail.for_python(None, 72)) == built(EVERYTHING) == ["main", "cheap", "per-link"]


@dataclass(frozen=True)
class Timed(Result):
    time_s: float


@pytest.mark.parametrize("result", [Timed(1.0), ResultList([1.0])])
def test_a_pickled_result_keeps_its_answer(result):
    answer = Answer("Title", ["One."], {}, [], [], charts={"main": EVERY_SERIES, "links": None})
    with pytest.raises(InputError, match="Plot the whole result"):
        pickle.loads(pickle.dumps(result)).plot()
    copy = pickle.loads(pickle.dumps(with_answer(result, answer)))
    assert copy == result and copy.plot().get_suptitle() == "Every kind" and "One." in copy._repr_html_()
    with pytest.raises(InputError, match="all_plots=True"):
        copy.plot("links")
