"""Figures of sweeps: lines if a varied key has three or more numeric values, and bars otherwise."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import ceil
from textwrap import fill

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, NullLocator

from rackfabric.base import units
from rackfabric.base.arrays import Floats
from rackfabric.base.errors import InputError
from rackfabric.present.plots import style
from rackfabric.present.studies.shared import cell, choice_name, named, short_name
from rackfabric.results import Row
from rackfabric.studies.grid import Axis
from rackfabric.studies.study import Study

_MOST_PANELS = 6
_MOST_SERIES = 16
_MOST_TICKS = 12
_DASHES = ("-", "--", "-.")
_HATCHES = ("", "//", "..", "xx")
_PARSERS = (units.parse_ratio, units.parse_number, units.parse_size, units.parse_time, units.parse_rate)


@dataclass(frozen=True)
class _Layout:
    """How the figure shows each varied key. Seeds are averaged, unless nothing else varies."""

    x: Axis | None  # the key on the x axis
    positions: Floats | None  # its values as numbers; None means that bars are drawn
    panels: Axis | None  # the key that gets a panel for each value
    series: list[Axis]  # the other keys: each combination of their values is one line or group of bars


def sweep_figure(study: Study, rows: Sequence[Row], kind: str, title: str) -> Figure:
    """Draw one quantity of every case. `kind` is the plot's name, such as "time" or "cost"."""
    if kind == "tradeoff":
        return _tradeoff(study, rows, title)
    layout = _lay_out(study.axes)
    panels = [choice.shown for choice in layout.panels.choices] if layout.panels else [None]
    columns = min(len(panels), 2 if len(panels) == 4 else 3)
    panel_rows = ceil(len(panels) / columns)
    figure, grid = style.new_figure(
        title, columns, panel_rows, size=(6 + 2.7 * columns, 1.7 + 3.1 * panel_rows)
    )
    name, value = _quantity(study, rows, kind)
    hidden = 0
    for axes, shown in zip(grid, panels, strict=False):
        in_panel = [row for row in rows if layout.panels is None or row[layout.panels.name] == shown]
        series = _series(in_panel, layout, value)
        if kind == "slowdown":
            series = {key: _relative_to_fastest(values) for key, values in series.items()}
        if kind in ("cost", "power"):
            series = _merged_if_equal(series)
        hidden = max(hidden, len(series) - _MOST_SERIES)
        draw = _bars if layout.positions is None else _lines
        draw(axes, dict([*series.items()][:_MOST_SERIES]), layout)
        if axes is not grid[0]:
            axes.sharey(grid[0])
        if layout.panels:
            axes.set_title(style.label(choice_name(layout.panels, shown)))
    for axes in grid[len(panels) :]:
        axes.remove()
    _scale_y(grid[: len(panels)], [value(row) for row in rows], kind, layout)
    if any(_is_seed(axis) and axis is not layout.x for axis in study.axes):
        name += "\nmean and range over seeds"
    for axes in grid[::columns]:
        axes.set_ylabel(name)
    handles, labels = grid[0].get_legend_handles_labels()
    if len(handles) > 1:
        note = f"{hidden} more not drawn" if hidden else ""
        figure.legend(handles, labels, loc="outside right center", title=note)
    return figure


def _tradeoff(study: Study, rows: Sequence[Row], title: str) -> Figure:
    """Draw what each GPU serves against what each user gets. A line runs along the key that sets the load."""
    ran = [row for row in rows if row.get("tokens_per_s_per_user")]
    loads = ("concurrency", "arrival_rate", "max_time_per_token")
    others = [axis for axis in study.axes if not axis.name.endswith(loads)]
    split = others.pop() if len(others) > 1 and len(others[-1].choices) <= 3 else None
    shown = [choice.shown for choice in split.choices] if split else [None]
    figure, panels = style.new_figure(title, len(shown), size=(6 + 2.7 * len(shown), 4.8))
    for axes, choice in zip(panels, shown, strict=True):
        lines = defaultdict(list)
        for row in (row for row in ran if not split or row[split.name] == choice):
            lines[named(row, others)].append(
                (row["tokens_per_s_per_user"], row["tokens_per_s"] / row["gpus"])
            )
        names = list(dict.fromkeys(named(row, others) for row in ran))[:_MOST_SERIES]
        for number, name in enumerate(names):
            points = np.reshape(sorted(lines[name]), (-1, 2)).T
            axes.plot(
                *points,
                label=style.label(name, 50),
                linestyle=_DASHES[number % 3],
                **style.line_style(number),
            )
        axes.set(xlabel="tokens/s for each user", xlim=(0, None), ylim=(0, None))
        axes.set_title(style.label(choice_name(split, choice)) if split else "")
    panels[0].set_ylabel("tokens/s for each GPU")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    return figure


def _is_seed(axis: Axis) -> bool:
    return [key.cluster for key in axis.keys] == ["seed"]


def _lay_out(axes: Sequence[Axis]) -> _Layout:
    """Put the numeric key with the most values on the x axis, or the first key if none is numeric."""
    varied = [axis for axis in axes if len(axis.choices) > 1] or list(axes)
    varied = [axis for axis in varied if not _is_seed(axis)] or varied
    numeric = [axis for axis in varied if _positions(axis) is not None and len(axis.choices) > 2]
    x = max(numeric, key=lambda axis: len(axis.choices)) if numeric else next(iter(varied), None)
    rest = [axis for axis in varied if axis is not x]
    panels = rest.pop() if len(rest) > 1 and len(rest[-1].choices) <= _MOST_PANELS else None
    return _Layout(x, _positions(x) if x and numeric else None, panels, rest)


def _positions(axis: Axis) -> Floats | None:
    """Return a key's values as numbers, or None if they are not all quantities of one kind."""
    for parse in _PARSERS:
        with suppress(InputError):
            return np.array([parse(choice.shown) for choice in axis.choices])
    return None


def _quantity(study: Study, rows: Sequence[Row], kind: str) -> tuple[str, Callable[[Row], float]]:
    """Return the y axis's label, and a function that gives a row's y value, or NaN if it has none."""
    unit, per_second = style.time_unit(max(row["time_s"] or 0 for row in rows))
    note = ", illustrative" if study.prices.illustrative else ""
    key, name, scale = {
        "time": ("time_s", f"time ({unit})", per_second),
        "slowdown": ("time_s", "time, as a multiple of the fastest in its series", 1),
        "busbw": ("busbw_bytes_per_s", "bus bandwidth (GB/s)", 1e-9),
        "tokens": ("tokens_per_s", "tokens/s (thousands)", 1e-3),
        "tokens-per-gpu": ("tokens_per_s_per_gpu", "tokens/s for each GPU", 1),
        "cost-of-tokens": (
            "cost_per_million_tokens",
            f"cost of a million tokens ({study.prices.currency}{note})",
            1,
        ),
        "tokens-a-joule": ("tokens_per_joule", f"tokens a joule{note}", 1),
        "cost": ("cost", f"network cost for each GPU ({study.prices.currency}{note})", 1),
        "power": ("power_w", f"network power for each GPU (W{note})", 1),
    }[kind]

    def value(row: Row) -> float:
        shared_by = row["gpus"] if kind in ("cost", "power") else 1
        return float("nan") if row.get(key) is None else float(row[key] * scale / shared_by)

    return style.label(name, 70), value


def _series(rows: Sequence[Row], layout: _Layout, value: Callable[[Row], float]) -> dict[str, Floats]:
    """Return an array for each series, with a column for each x value.

    Its three rows are the mean, the minimum and the maximum over the seeds. NaN means no result.
    """
    places = {repr(choice.shown): n for n, choice in enumerate(layout.x.choices)} if layout.x else {}
    found: dict[str, list[list[float]]] = defaultdict(lambda: [[] for _ in range(len(places) or 1)])
    for row in rows:
        name = named(row, layout.series) if layout.series else ""
        values = found[name][places[repr(row[layout.x.name])] if layout.x else 0]
        if not np.isnan(value(row)):
            values.append(value(row))
    return {
        name: np.array([(np.mean(v), min(v), max(v)) if v else [np.nan] * 3 for v in values]).T
        for name, values in found.items()
    }


def _relative_to_fastest(values: Floats) -> Floats:
    """Divide a series of times by its shortest mean time."""
    fastest = np.min(values[0], initial=np.inf, where=values[0] > 0)
    return np.asarray(values / fastest) if np.isfinite(fastest) else values


def _merged_if_equal(series: dict[str, Floats]) -> dict[str, Floats]:
    """Return one unnamed series if all are equal, as costs are when the series differ only in workload."""
    first = next(iter(series.values()))
    return {"": first} if all(np.array_equal(first, v, equal_nan=True) for v in series.values()) else series


def _lines(axes: Axes, series: dict[str, Floats], layout: _Layout) -> None:
    assert layout.x and layout.positions is not None
    order = np.argsort(layout.positions)
    x = layout.positions[order]
    for number, (name, values) in enumerate(series.items()):
        mean, least, most = values[:, order]
        # Each series has smaller hollow markers than the last, so that overlapping series stay visible.
        look = style.line_style(number)
        look.update(markerfacecolor="none", markersize=max(9 - 2 * number, 4))
        axes.plot(x, mean, label=style.label(name), linestyle=_DASHES[number % 3], **look)
        axes.fill_between(x, least, most, color=look["color"], alpha=0.15, linewidth=0)
    if x[0] > 0 and x[-1] / x[0] >= 8:
        axes.set_xscale("log")
    along = np.log(x) if axes.get_xscale() == "log" else x
    least_gap = (along[-1] - along[0]) / (_MOST_TICKS + 4)
    ticks = [0]
    for n in range(1, len(x)):
        if along[n] - along[ticks[-1]] >= least_gap:
            ticks.append(n)
    labels = [style.label(cell(layout.x.choices[order[n]].shown), 14) for n in ticks]
    crowded = sum(map(len, labels)) > (26 if layout.panels else 48)
    axes.set_xticks(x[ticks], labels, rotation=45 if crowded else 0)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel(style.label(short_name(layout.x)))


def _bars(axes: Axes, series: dict[str, Floats], layout: _Layout) -> None:
    """Draw a group of bars for each series, with one bar for each x value.

    With only one series, or too many x values to colour, each x value is a group instead.
    """
    choices = [choice_name(layout.x, choice.shown) for choice in layout.x.choices] if layout.x else [""]
    values = np.array(list(series.values()))  # series x (mean, least, greatest) x choices
    groups = list(series)
    if len(series) == 1 or len(choices) > _MOST_SERIES:
        values, groups, choices = values.T, choices, groups
    width = 0.8 / len(choices)
    for number, choice in enumerate(choices):
        mean, least, most = values[:, :, number].T
        x = np.arange(len(groups)) + (number + 0.5) * width - 0.4
        spread = np.abs([mean - least, most - mean])
        bars = axes.bar(
            x,
            mean,
            width,
            yerr=spread if np.nansum(spread) else None,
            label=style.label(choice),
            color=style.line_style(number)["color"],
            hatch=_HATCHES[number % len(_HATCHES)],
            edgecolor="white",
        )
        if values[:, 0].size <= 24:
            axes.bar_label(bars, [f"{v:,.0f}" if v >= 1000 else f"{v:.3g}" for v in mean], size=8, padding=2)
        for place in x[np.isnan(mean)]:
            axes.text(
                place, 0.02, "no result", transform=axes.get_xaxis_transform(), rotation=90, ha="center"
            )
    every = ceil(len(groups) / 40)
    crowded = len(groups) > 6
    labels = [
        style.label(group, 30) if crowded else fill(style.label(group), 60 // len(groups)) for group in groups
    ]
    axes.set_xticks(range(0, len(groups), every), labels[::every], rotation=90 if crowded else 0)
    axes.set_xlim(-0.6, len(groups) - 0.4)
    axes.grid(axis="x", visible=False)


def _scale_y(panels: Sequence[Axes], values: Sequence[float], kind: str, layout: _Layout) -> None:
    """Use a log scale for values that span over 100 times. Otherwise start at 0, except slowdown lines."""
    known = [value for value in values if not np.isnan(value)]
    wide = kind != "slowdown" and min(known) > 0 and max(known) > 100 * min(known)
    if wide:
        panels[0].set_yscale("log")
        panels[0].yaxis.set_major_formatter("{x:,.10g}")
        panels[0].yaxis.set_minor_formatter(NullFormatter())
    panels[0].margins(y=0.08)
    panels[0].autoscale(axis="y")
    if not wide and (kind != "slowdown" or layout.positions is None):
        panels[0].set_ylim(bottom=0)
