"""The charts of a sweep: lines if a varied key has three or more numeric values, and bars otherwise."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import ceil, nan
from textwrap import fill
from typing import NamedTuple

import numpy as np

from rackfabric.base import units
from rackfabric.base.arrays import Floats
from rackfabric.base.errors import InputError
from rackfabric.studies.answers import (
    ChartedFigure,
    PointFigures,
    axis_in_words,
    choice_in_words,
    grouped_bars,
    point_in_words,
    titled,
    value_in_words,
)
from rackfabric.studies.cases import DOES_NOT_FIT, OK
from rackfabric.studies.grid import Choice, GridAxis
from rackfabric.studies.planning.targets import GPU_HOUR_COST
from rackfabric.studies.ratios import LEAST_DIFFERENCE, percent_text
from rackfabric.studies.study import Study
from rackfabric.view.chart import Area, Axis, Chart, Line, Mark, Panel
from rackfabric.view.style import DASHES, series_style
from rackfabric.view.words import counted, shortened

_MOST_PANELS = 6
_MOST_SERIES = 16
_MOST_GROUPS_SIDE_BY_SIDE = 3  # Panels with more groups of bars lie above each other.
_MOST_TICKS = 16
_MOST_BARS_WITH_TEXT = 24
_LOG_X_RATIO, _LOG_Y_RATIO = 8, 100  # An axis whose values span such a ratio is logarithmic.
_LABEL_WIDTH = 30  # letters along a y axis
_LEAST_TOP_SLOWDOWN = 1.25  # On a shorter axis, a few per cent would look like a cliff.
_PARSERS = (units.parse_ratio, units.parse_number, units.parse_size, units.parse_time, units.parse_rate)
_SPELT_OUT = {f"{kind[0]}p": f"{kind} parallel size" for kind in ("tensor", "pipeline", "context", "expert")}
_LOAD_KEYS = ("concurrency", "arrival_rate", "max_time_per_token")
# The mean, the least and the greatest value over the seeds, as three rows with a column for each x value.
_SeriesValues = dict[str, Floats]


class _Quantity(NamedTuple):
    """What a chart shows: a figure as it is, for each GPU, or relative to the least value of its series."""

    figure: ChartedFigure
    is_per_gpu: bool = False
    is_relative: bool = False

    def value(self, case: PointFigures) -> float:
        return self.figure.value(case) / ((case.figure("gpus") or nan) if self.is_per_gpu else 1)


@dataclass(frozen=True)
class _Arrangement:
    """Where a chart shows each varied key. Seeds are averaged, unless nothing else varies."""

    x: GridAxis | None
    positions: Floats | None  # the values of `x` as numbers; None means that bars are drawn
    panels: GridAxis | None  # has a panel for each value
    series: list[GridAxis]  # each combination of their values is one line, or one group of bars
    averages_seeds: bool

    @classmethod
    def of(cls, grid_axes: Sequence[GridAxis]) -> "_Arrangement":
        """Put the numeric key with the most values on the x axis, or the first key if none is numeric."""
        varied = [axis for axis in grid_axes if len(axis.choices) > 1] or list(grid_axes)
        varied = [axis for axis in varied if not axis.is_seed] or varied
        numeric = [axis for axis in varied if len(axis.choices) > 2 and _as_numbers(axis) is not None]
        x = max(numeric, key=lambda axis: len(axis.choices)) if numeric else next(iter(varied), None)
        rest = [axis for axis in varied if axis is not x]
        panels = rest.pop() if len(rest) > 1 and len(rest[-1].choices) <= _MOST_PANELS else None
        averages_seeds = any(axis.is_seed and axis is not x for axis in grid_axes)
        return cls(x, _as_numbers(x) if x and numeric else None, panels, rest, averages_seeds)


def _as_numbers(grid_axis: GridAxis) -> Floats | None:
    """Return a key's values as numbers, or None if they are not all quantities of one kind."""
    for parse in _PARSERS:
        with suppress(InputError):
            return np.array([parse(choice.shown) for choice in _plotted(grid_axis)])
    return None


def sweep_charts(study: Study, every_case: Sequence[PointFigures]) -> dict[str, Chart]:
    """Return the charts that the cases have figures for."""
    cases = [case for case in every_case if all(choice.is_plotted for choice in case.point.values())]
    if not any(case.figure("status") == OK for case in cases):
        return {}
    charts: dict[str, Chart] = {}
    arrangement = _Arrangement.of(study.axes)

    def has(key: str) -> bool:
        return any(case.figure(key) for case in cases)

    def differs(key: str) -> bool:
        return len({case.figure(key) for case in cases} - {None}) > 1

    def add(name: str, key: str) -> None:
        charts[name] = _chart(cases, arrangement, _Quantity(ChartedFigure.of(key, cases, study.prices)))

    if has(GPU_HOUR_COST):
        add("tenants", GPU_HOUR_COST)
    if study.has_queue:
        add("slowdowns", "slowdown_p99")
        add("waits", "wait_p99_s")
    add("time", "time_s")
    if study.axes and has("time_s") and not study.has_queue:
        relative = ChartedFigure("time_s", "time, as a multiple of the fastest in its series")
        charts["slowdown"] = _chart(cases, arrangement, _Quantity(relative, is_relative=True))
    if has("busbw_bytes_per_s"):
        add("busbw", "busbw_bytes_per_s")
    if has("tokens_per_s"):
        add("tokens", "tokens_per_s")
    if has("tokens_per_s_per_gpu") and differs("gpus"):
        add("tokens-per-gpu", "tokens_per_s_per_gpu")
    if has("time_to_first_token_p99_s") and differs("tokens_per_s_per_user"):
        charts["tradeoff"] = _tradeoff_chart(study.axes, cases)
    if differs("cost_per_million_tokens"):
        add("cost-of-tokens", "cost_per_million_tokens")
    if differs("tokens_per_joule"):
        add("tokens-a-joule", "tokens_per_joule")
    for name, key in (("cost", "cost"), ("power", "power_w")):
        if differs(key):
            figure = ChartedFigure.of(key, cases, study.prices)
            per_gpu = figure._replace(name=f"{figure.name} for each GPU")
            charts[name] = _chart(cases, arrangement, _Quantity(per_gpu, is_per_gpu=True))
    return titled(charts, study)


def _peak_in_words(
    quantity: _Quantity, x: GridAxis | None, by_panel: Sequence[tuple[str, _SeriesValues]]
) -> str:
    """Return a chart's title: where its figure is highest, and how far above the lowest."""
    x_names = [choice_in_words(x, choice) for choice in _plotted(x)] if x else [""]
    drawn = {
        (at_x, name, panel): mean
        for panel, series in by_panel
        for name, values in series.items()
        for at_x, mean in zip(x_names, values[0].tolist(), strict=True)
        if not np.isnan(mean)
    }
    figure, least, most = quantity.figure, min(drawn.values()), max(drawn.values())
    subject = "Time" if quantity.is_relative else figure.name[0].upper() + figure.name[1:]
    if most <= least * (1 + LEAST_DIFFERENCE):
        if quantity.is_relative:
            return "Time is the same throughout each series"
        cases = " in every case" if len(drawn) > 1 else ""
        return f"{figure.label[0].upper()}{figure.label[1:]} is {_value_text(most)}{cases}"
    # A key on which the peak does not depend is not named.
    peaks = [where for where, value in drawn.items() if value * (1 + LEAST_DIFFERENCE) >= most]
    names = [
        name
        for part, name in enumerate(peaks[0])
        if {where[part] for where in peaks} != {where[part] for where in drawn}
    ]
    title = f"{subject} peaks with {', '.join(filter(None, names or peaks[0]))}"
    if not least:
        return title
    gap = (
        f"{most / least:,.1f} times"
        if most >= 2 * least
        else f"{percent_text(100 * (most / least - 1))}% above"
    )
    return f"{title}: {gap} the lowest{' of its series' if quantity.is_relative else ''}"


def _plotted(grid_axis: GridAxis) -> list[Choice]:
    return [choice for choice in grid_axis.choices if choice.is_plotted]


def _value_text(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"


def _split_into_panels(
    cases: Sequence[PointFigures], by: GridAxis | None
) -> Iterator[tuple[str, Sequence[PointFigures]]]:
    """Yield the title and the cases of each panel."""
    if by is None:
        yield "", cases
        return
    for choice in _plotted(by):
        yield shortened(choice_in_words(by, choice)), [case for case in cases if case.point[by] is choice]


def _chart(cases: Sequence[PointFigures], arrangement: _Arrangement, quantity: _Quantity) -> Chart:
    values = np.array([quantity.value(case) for case in cases])
    least, most = np.nanmin(values), np.nanmax(values)
    is_log = not quantity.is_relative and least > 0 and most > _LOG_Y_RATIO * least
    starts_at_zero = not is_log and (not quantity.is_relative or arrangement.positions is None)
    label = fill(shortened(quantity.figure.label, 70), _LABEL_WIDTH)
    if arrangement.averages_seeds:
        label += "\nmean and range over seeds"

    split = list(_split_into_panels(cases, arrangement.panels))
    by_panel = [(name, _series(panel_cases, arrangement, quantity)) for name, panel_cases in split]
    is_crowded = arrangement.positions is None and len(by_panel[0][1]) > _MOST_GROUPS_SIDE_BY_SIDE
    columns = 1 if is_crowded else 2 if len(split) == 4 else min(len(split), 3)
    is_flat = not any((own > _LEAST_TOP_SLOWDOWN).any() for _, series in by_panel for own in series.values())
    high = _LEAST_TOP_SLOWDOWN if quantity.is_relative and is_flat else None
    panels: list[Panel] = []
    for panel_title, series in by_panel:
        drawn = dict(list(series.items())[:_MOST_SERIES])
        if arrangement.x and arrangement.positions is not None:
            x, marks = _lines(drawn, arrangement.x, arrangement.positions)
        else:
            x, marks = _bars(drawn, arrangement.x)
        is_leftmost = len(panels) % columns == 0
        y = Axis(
            label if is_leftmost else "", is_log=bool(is_log), low=0 if starts_at_zero else None, high=high
        )
        key = [f"{len(series) - len(drawn)} more not drawn"] if len(series) > len(drawn) else []
        too_large = sum(case.figure("status") == DOES_NOT_FIT for case in cases)
        if too_large and not panels and not quantity.is_per_gpu:
            key.append(f"not drawn: {counted(too_large, 'case')} too large for HBM")
        panels.append(Panel(panel_title, x, y, marks, key=key))
    size_inches = _width_inches(columns), 1.2 + 2.9 * ceil(len(panels) / columns)
    title = _peak_in_words(quantity, arrangement.x, by_panel)
    return Chart(title, panels, columns=columns, size_inches=size_inches, shares_y=True)


def _width_inches(columns: int) -> float:
    """A narrower chart has larger letters on a phone."""
    return max(6.4, 2 + 2.4 * columns)


def _series(cases: Sequence[PointFigures], arrangement: _Arrangement, quantity: _Quantity) -> _SeriesValues:
    """Return the values of each series, by its name. NaN means no result."""
    x = arrangement.x
    x_choices: Sequence[Choice | None] = _plotted(x) if x else [None]
    found: dict[tuple[Choice, ...], dict[Choice | None, list[float]]] = defaultdict(lambda: defaultdict(list))
    for case in cases:
        at_x = found[tuple(case.point[grid_axis] for grid_axis in arrangement.series)]
        if case.figure(quantity.figure.key) is not None:
            at_x[case.point[x] if x else None].append(quantity.value(case))

    series = {}
    for choices, at_x in found.items():
        name = point_in_words(dict(zip(arrangement.series, choices, strict=True))) if choices else ""
        by_x = (at_x[choice] or [nan] for choice in x_choices)
        values = np.array([(sum(seeds) / len(seeds), min(seeds), max(seeds)) for seeds in by_x]).T
        if quantity.is_relative and (values[0] > 0).any():
            values /= values[0][values[0] > 0].min()
        series[name] = values
    # Series that differ only in their workload have the same network, so one line shows its cost or power.
    first = next(iter(series.values()))
    if quantity.is_per_gpu and all(np.array_equal(first, other, equal_nan=True) for other in series.values()):
        return {"": first}
    return series


def _line(name: str, x: Floats, y: Floats, number: int) -> Line:
    """Each series has smaller hollow markers than the last, so that overlapping series stay visible."""
    size, dash = max(11 - 2 * number, 5), DASHES[number % len(DASHES)]
    return Line(name, x, y, marker_size=size, is_hollow=True, dash=dash, **series_style(number))


def _lines(series: _SeriesValues, grid_axis: GridAxis, positions: Floats) -> tuple[Axis, list[Mark]]:
    order = np.argsort(positions)
    x = positions[order]
    marks: list[Mark] = []
    for number, (whole_name, values) in enumerate(series.items()):
        mean, least, most = values[:, order]
        line = _line(shortened(whole_name) if len(series) > 1 else "", x, mean, number)
        marks.append(line)
        if (most > least).any():
            marks.append(Area("", x, least, most, colour=line.colour, sets_limits=True, follows=line.name))

    is_log = bool(x[0] > 0 and x[-1] / x[0] >= _LOG_X_RATIO)
    along = np.log(x) if is_log else x
    named = [0]
    for place in range(1, len(x)):
        if along[place] - along[named[-1]] >= (along[-1] - along[0]) / _MOST_TICKS:
            named.append(place)
    ticks = {float(x[k]): shortened(value_in_words(_plotted(grid_axis)[order[k]].shown), 14) for k in named}
    label = _SPELT_OUT.get(grid_axis.name) or shortened(axis_in_words(grid_axis))
    return Axis(label, is_log=is_log, ticks=ticks), marks


def _bars(series: _SeriesValues, grid_axis: GridAxis | None) -> tuple[Axis, list[Mark]]:
    """Return a group of bars for each series, with one bar for each value of `grid_axis`.

    With only one series, or too many values to colour, each value is a group instead.
    """
    names = [choice_in_words(grid_axis, choice) for choice in _plotted(grid_axis)] if grid_axis else [""]
    groups = list(series)
    values = np.array(list(series.values()))  # groups x (mean, least, greatest) x names
    if len(groups) == 1 or len(names) > _MOST_SERIES:
        values, groups, names = values.T, names, groups
    has_room = len(groups) * len(names) <= _MOST_BARS_WITH_TEXT

    def text(value: float) -> str:
        if np.isnan(value):
            return "no result"
        return _value_text(value) if has_room else ""

    marks: list[Mark] = []
    for number, name in enumerate(names):
        mean, least, most = values[:, :, number].T
        label, texts = shortened(name) if len(names) > 1 else "", list(map(text, mean))
        whiskers = (least, most) if (most > least).any() else None
        marks.append(
            grouped_bars(label, number, len(names), mean, is_horizontal=False, texts=texts, whiskers=whiskers)
        )
    return Axis(categories=[shortened(group, 30 if len(groups) > 6 else 48) for group in groups]), marks


def _tradeoff_chart(grid_axes: Sequence[GridAxis], cases: Sequence[PointFigures]) -> Chart:
    """Chart what each GPU serves against what each user gets. Along a line, only the load varies."""
    ran = [case for case in cases if case.figure("tokens_per_s_per_user")]
    others = [axis for axis in grid_axes if any(key.word not in _LOAD_KEYS for key in axis.keys)]
    split_by = others.pop() if len(others) > 1 and len(others[-1].choices) <= 3 else None
    names = list(dict.fromkeys(point_in_words(case.point, others) for case in ran))
    key = [f"{len(names) - _MOST_SERIES} more not drawn"] if len(names) > _MOST_SERIES else []

    panels: list[Panel] = []
    for panel_title, panel_cases in _split_into_panels(ran, split_by):
        points = defaultdict(list)
        for case in panel_cases:
            per_gpu = case.figure("tokens_per_s") / case.figure("gpus")
            points[point_in_words(case.point, others)].append((case.figure("tokens_per_s_per_user"), per_gpu))
        lines = []
        for number, name in enumerate(names[:_MOST_SERIES]):
            x, y = np.reshape(sorted(points[name]), (-1, 2)).T
            lines.append(_line(shortened(name, 50), x, y, number))
        y_axis = Axis("" if panels else "tokens/s for each GPU", low=0)
        panels.append(Panel(panel_title, Axis("tokens/s for each user", low=0), y_axis, lines, key=key))
    best = max(ran, key=lambda case: case.figure("tokens_per_s") / case.figure("gpus"))
    title = f"A GPU serves most with {point_in_words(best.point)}"
    return Chart(title, panels, size_inches=(_width_inches(len(panels)), 4.1))
