"""The charts of a queue: the racks over time, the waits by size, and the slowdowns."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from rackfabric.base.arrays import Floats
from rackfabric.base.units import format_time
from rackfabric.questions.queue.figures import QueueFigures, pace_in_words, sizes_in_words
from rackfabric.view.chart import Axis, Bars, Chart, Heatmap, Line, Panel
from rackfabric.view.style import BLUE, GREY, ORANGE, Dash
from rackfabric.view.table import Row
from rackfabric.view.words import time_unit

_COLUMNS, _MOST_ROWS, _TICKS = 256, 64, 8
_MOST_POINTS = 400
_MARGIN = 0.02  # beside the slowdowns, so that a curve shows even if they are all alike


def _round_step(length: float) -> float:
    steps = 10 ** np.floor(np.log10(length / _TICKS)) * np.array([1, 2, 5, 10])
    return float(steps[length / steps <= _TICKS][0])


def _occupancy(figures: QueueFigures) -> Floats:
    """Return racks x spans of time: the share of each rack's GPUs that jobs hold."""
    stays, rack_gpus = figures.run.history.stays, np.bincount(figures.run.cluster.domain)
    pieces = [len(stay.racks) for stay in stays]
    rack = np.array([rack for stay in stays for rack in stay.racks])
    gpus = np.array([gpus for stay in stays for gpus in stay.gpus])
    changes = np.zeros((len(rack_gpus), _COLUMNS + 2))
    for sign, times_s in ((1, [stay.start_s for stay in stays]), (-1, [stay.end_s for stay in stays])):
        at = (np.repeat(times_s, pieces) - figures.submit_s[0]) / (figures.span_s or 1) * _COLUMNS
        column = at.astype(np.int64)
        np.add.at(changes, (rack, column), sign * gpus * (1 - at + column))
        np.add.at(changes, (rack, column + 1), sign * gpus * (at - column))
    held: Floats = changes.cumsum(axis=1)[:, :_COLUMNS] / rack_gpus[:, None]
    return held


def occupancy_chart(figures: QueueFigures, overall: Row) -> Chart:
    held = _occupancy(figures)
    racks, count = len(held), min(len(held), _MOST_ROWS)
    edges = np.arange(count + 1) * racks // count
    rows = np.add.reduceat(held, edges[:-1]) / np.diff(edges)[:, None]
    unit, per_s = time_unit(figures.span_s)
    length = figures.span_s * per_s or 1.0
    times = np.arange(0, length, _round_step(length)).tolist()
    x = Axis(
        f"time from the first submission ({unit})",
        ticks={at / length * _COLUMNS - 0.5: f"{at:g}" for at in times},
        categories=[f"{(column + 0.5) * length / _COLUMNS:.4g}" for column in range(_COLUMNS)],
    )
    shown = range(0, racks, max(int(_round_step(racks)), 1))
    noun = figures.run.cluster.settings.domain_noun
    y = Axis(
        noun,
        ticks={(rack + 0.5) * count / racks - 0.5: str(rack) for rack in shown},
        categories=[f"{a}" if b == a + 1 else f"{a} to {b - 1}" for a, b in pairwise(edges.tolist())],
    )
    heatmap = Heatmap(
        np.clip(100 * rows, 0, 100).round(1).astype(np.float32), f"% of the {noun}'s GPUs held", high=100
    )
    title = (
        f"Jobs use {overall['utilization']:.0%} of the GPUs' time, and {overall['stranded']:.0%} is idle "
        "while jobs wait"
    )
    return Chart(title, [Panel("", x, y, [heatmap])], size_inches=(6.8, 3.7))


def waits_chart(sizes: Sequence[Row], overall: Row) -> Chart:
    longest = max(sizes, key=lambda row: row["wait_p99_s"])
    unit, per_s = time_unit(longest["wait_p99_s"])
    marks = [
        Bars(
            name,
            [place + shift for place in range(len(sizes))],
            [row[key] * per_s for row in sizes],
            thickness=0.38,
            colour=colour,
            hatch=hatch,
            texts=[format_time(row[key]) for row in sizes],
        )
        for name, key, shift, colour, hatch in (
            ("median", "wait_p50_s", -0.2, BLUE, ""),
            ("longest 1 in 100", "wait_p99_s", 0.2, ORANGE, "//"),
        )
    ]
    title = "Hardly any job waits" if overall["wait_mean_s"] else "No job waits"
    if wait_s := longest["wait_p99_s"]:
        size = f"{sizes_in_words(longest)} GPU{'' if longest['most_gpus'] == 1 else 's'}"
        title = f"Jobs of {size} wait longest: 1 in 100 waits {format_time(wait_s)} or more"
    y = Axis("GPUs of a job", categories=list(map(sizes_in_words, sizes)))
    return Chart(title, [Panel("", Axis(f"wait ({unit})", low=0), y, marks)])


def slowdowns_chart(figures: QueueFigures, overall: Row) -> Chart:
    """Chart the share of the work that is slowed by more than each factor, with and without neighbours."""
    marks, work = [], figures.work_gpu_s + 1e-30
    styles: list[tuple[str, str, Dash]] = [("in all", BLUE, "solid"), ("without neighbours", GREY, "dash")]
    for slowdowns, (name, colour, dash) in zip(figures.slowdowns, styles, strict=True):
        values, place = np.unique(slowdowns.round(3), return_inverse=True)
        above = 1 - np.cumsum(np.bincount(place, work)) / work.sum()
        kept = np.unique(np.linspace(0, len(values) - 1, _MOST_POINTS).astype(np.int64))
        x = np.r_[values[0] - _MARGIN, values[kept], values[-1] + _MARGIN]
        y = np.r_[1.0, np.maximum(above[kept], 0), 0.0]
        marks.append(Line(name, x, y, colour=colour, dash=dash, is_step=True))
    x_axis = Axis("slowdown: a job's time, over its time alone and well placed")
    y_axis = Axis("share of the work that is slowed more", unit="share", low=-0.03, high=1.03)
    return Chart(pace_in_words(overall), [Panel("", x_axis, y_axis, marks, legend="inside")])
