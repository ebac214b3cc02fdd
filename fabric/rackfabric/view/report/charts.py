"""Turn a `Chart` into the data that charts.js hands to plotly.js: one object for each panel."""

from collections.abc import Iterator, Mapping, Sequence
from math import ceil, floor, isfinite, log2
from typing import Any

import numpy as np

from rackfabric.base.errors import printable
from rackfabric.base.units import format_size, format_time
from rackfabric.view.chart import (
    Area,
    Bars,
    Chart,
    Heatmap,
    Label,
    Line,
    Mark,
    Panel,
    PictureMark,
    Points,
    Rule,
    Series,
    Spans,
    Strip,
    Values,
)
from rackfabric.view.scale import Scale, bar_extents, legend_colours, scales_of, size_inches, spans_with_room
from rackfabric.view.style import BLACK, GREY

Json = dict[str, Any]
_MOST_POINTS = 40_000  # A chart with more is shown as a picture.
_MOST_POINTS_OF_A_CURVE = 500  # A longer one is thinned, unless its points are marked.
_MOST_TEXTS = 80
_MOST_POINTS_JOINED, _MOST_HOVERS_JOINED = 2_000, 8
_COINCIDING_SHARE = 0.012  # of an axis: about a marker's width
_PIXELS_AN_INCH, _PIXELS_A_POINT = 92, 1.4
_INCHES_FOR_TITLES = 0.7


def panels_of(chart: Chart) -> list[Json]:
    """Return each panel's data, or nothing if the chart must be shown as a picture."""
    marks = [mark for panel in chart.panels for mark in panel.marks]
    if any(isinstance(mark, PictureMark) for mark in marks) or sum(map(_point_count, marks)) > _MOST_POINTS:
        return []
    rows = chart.panels[:: chart.columns or len(chart.panels)]
    _, inches = size_inches(chart)
    pixels = (inches - _INCHES_FOR_TITLES) * _PIXELS_AN_INCH / sum(panel.height for panel in rows)
    return [
        _panel(panel, x, y, round(pixels * panel.height))
        for panel, (x, y) in zip(chart.panels, scales_of(chart), strict=True)
    ]


def _point_count(mark: Mark) -> int:
    if isinstance(mark, Heatmap):
        return 2 * mark.values.size
    if isinstance(mark, Spans | Bars):
        return 5 * len(mark.lengths)
    return len(_thinned(mark)[0]) if isinstance(mark, Line | Points) else 1


def _panel(panel: Panel, x: Scale, y: Scale, height_pixels: int) -> Json:
    series = [mark for mark in panel.marks if isinstance(mark, Series | Heatmap)]
    traces = [
        {
            "name": printable(getattr(mark, "name", "")),
            "follows": printable(getattr(mark, "follows", "")),
            **trace,
        }
        for mark in series
        for trace in _traces(mark, x, y)
    ]
    _join_hovers_that_coincide(traces, x, y)
    # The last trace of each name stands for it in the legend. A name of several colours gets a grey one.
    mixed = {printable(name) for name, colours in legend_colours([panel]).items() if len(colours) > 1}
    firsts = {trace["name"]: trace for trace in reversed(traces) if trace["name"] in mixed}
    empty = {"x": [None], "y": [None], "colour": GREY, "follows": "", "hover": None}
    traces += [trace | empty for trace in reversed(firsts.values())]
    listed = {trace["name"]: trace for trace in traces if trace["name"]}
    for trace in listed.values():
        trace["isInLegend"] = True
    return {
        "title": panel.title,
        "height": height_pixels,
        "x": _axis(x),
        "y": _axis(y),
        "series": traces,
        "texts": [text for mark in panel.marks for text in _texts(mark, x, y)][:_MOST_TEXTS],
        "key": list(panel.key),
    }


def _axis(scale: Scale) -> Json:
    return {
        "label": printable(scale.axis.label, keep="\n"),
        "isLog": scale.is_log,
        "range": [scale.start, scale.end],
        "unit": scale.axis.unit,
        "ticks": _ticks(scale.ticks),
        "zoomedTicks": _zoomed_ticks(scale),
        "hasGrid": scale.has_grid,
        "mayThin": scale.axis.ticks is None and not scale.axis.categories,  # They are only round numbers.
    }


def _ticks(names: Mapping[float, str]) -> list[tuple[float, str]]:
    return [(float(at), printable(name, keep="\n")) for at, name in names.items()]


def _zoomed_ticks(scale: Scale) -> list[tuple[float, str]] | None:
    """Return the ticks to choose from on a zoomed axis, or None if plotly.js can write them."""
    axis = scale.axis
    if axis.categories:
        return _ticks({float(at): name for at, name in enumerate(axis.categories) if name})
    if axis.unit == "bytes" and scale.is_log:
        powers = range(floor(log2(scale.start)), ceil(log2(scale.end)) + 1)
        return _ticks({2.0**power: format_size(2.0**power) for power in powers})
    return None if axis.ticks is None else _ticks(axis.ticks)


def _join_hovers_that_coincide(traces: Sequence[Json], x: Scale, y: Scale) -> None:
    """Let a point's hover text tell of all the points that it covers, the lowest first."""
    points = [
        (trace, at)
        for trace in traces
        if trace["kind"] == "line"
        for at, text in enumerate(trace.get("hover") or ())
        if text
    ]
    if not 1 < len(points) <= _MOST_POINTS_JOINED:
        return
    texts = [trace["hover"][at] for trace, at in points]
    xs, ys = (scale.shares([trace[name][at] for trace, at in points]) for name, scale in (("x", x), ("y", y)))
    is_near = (np.abs(xs[:, None] - xs) < _COINCIDING_SHARE) & (np.abs(ys[:, None] - ys) < _COINCIDING_SHARE)
    for (trace, at), row in zip(points, is_near, strict=True):
        near = list(dict.fromkeys(texts[k] for k in sorted(np.flatnonzero(row), key=lambda k: ys[k])))
        if len(near) > _MOST_HOVERS_JOINED:
            near[_MOST_HOVERS_JOINED:] = [f"and {len(near) - _MOST_HOVERS_JOINED} more: see the table"]
        if len(near) > 1:
            trace["hover"][at] = "\n".join(text.replace("\n", "; ") for text in near)


def _numbers(values: Values) -> list[float | None]:
    return [float(f"{value:.9g}") if isfinite(value) else None for value in np.ravel(values).tolist()]


def _thinned(mark: Line | Points) -> tuple[Values, Values]:
    if isinstance(mark, Points) or mark.marker or mark.is_step or len(mark.x) <= _MOST_POINTS_OF_A_CURVE:
        return mark.x, mark.y
    kept = np.append(np.arange(0, len(mark.x) - 1, ceil(len(mark.x) / 200)), len(mark.x) - 1)
    return np.asarray(mark.x)[kept], np.asarray(mark.y)[kept]


def _reading(scale: Scale, value: float) -> str:
    """Return one line of a point's hover text, such as "size: 1 MiB"."""
    label, written = scale.axis.label.partition("\n")[0], scale.written(value).replace("\n", ", ")
    return f"{label}: {written}" if label else written


def _hover(names: Sequence[str], xs: Values, ys: Values, x: Scale, y: Scale) -> list[str]:
    return [
        printable(f"{name}\n{_reading(x, a)}\n{_reading(y, b)}", keep="\n").strip() if isfinite(a + b) else ""
        for name, a, b in zip(names, map(float, xs), map(float, ys), strict=True)
    ]


def _line(xs: Values, ys: Values, colour: str, **more: Any) -> Json:
    return {"kind": "line", "x": _numbers(xs), "y": _numbers(ys), "colour": colour, **more}


def _area(xs: Values, ys: Values, colour: str, opacity: float) -> Json:
    return {"kind": "area", "x": _numbers(xs), "y": _numbers(ys), "colour": colour, "opacity": opacity}


def _traces(mark: Series | Heatmap, x: Scale, y: Scale) -> Iterator[Json]:
    match mark:
        case Heatmap():
            yield _cells(mark, x, y)
        case Line() | Points():
            yield _curve(mark, x, y)
        case Bars():
            yield from _bars(mark, x, y)
        case Spans():
            yield _spans(mark)
        case Area():
            xs, low, high = (np.asarray(part, np.float64) for part in (mark.x, mark.low, mark.high))
            if mark.is_step:
                xs, low, high = np.repeat(xs, 2)[1:], np.repeat(low, 2)[:-1], np.repeat(high, 2)[:-1]
            known = np.isfinite(low + high)
            outline = np.append(xs[known], xs[known][::-1]), np.append(low[known], high[known][::-1])
            yield _area(*outline, mark.colour, mark.opacity)
        case Rule():
            across = [y.start, y.end] if mark.is_vertical else [x.start, x.end]
            xs_and_ys = ([mark.at] * 2, across) if mark.is_vertical else (across, [mark.at] * 2)
            yield _line(*xs_and_ys, mark.colour, dash=mark.dash, width=1)
        case Strip():
            bottom = y.at_share(1 - mark.height)
            corners = [mark.low, mark.high, mark.high, mark.low], [bottom, bottom, y.end, y.end]
            yield _area(*corners, mark.colour, mark.opacity)


def _cells(cells: Heatmap, x: Scale, y: Scale) -> Json:
    rows, columns = (
        [_reading(s, at) for at in range(n)] for s, n in zip((y, x), cells.values.shape, strict=True)
    )
    hover = [
        [
            printable(f"{row}\n{column}\n{value:.4g} {cells.unit}", keep="\n")
            for column, value in zip(columns, values, strict=True)
        ]
        for row, values in zip(rows, cells.values.tolist(), strict=True)
    ]
    values = list(map(_numbers, cells.values))
    return {"kind": "cells", "values": values, "high": cells.top_of_scale, "unit": cells.unit, "hover": hover}


def _curve(mark: Line | Points, x: Scale, y: Scale) -> Json:
    xs, ys = _thinned(mark)
    names = mark.captions if isinstance(mark, Points) and mark.captions else [mark.name] * len(xs)
    trace = _line(xs, ys, mark.colour, size=_PIXELS_A_POINT * mark.marker_size)
    if mark.marker:
        trace["marker"] = f"{mark.marker}-open" if mark.is_hollow else mark.marker
    if isinstance(mark, Points):
        # A large ring only points at another mark, whose own text it would hide.
        is_ring = mark.is_hollow and not mark.captions and mark.marker_size > 10
        return trace | {"opacity": mark.opacity, "hover": None if is_ring else _hover(names, xs, ys, x, y)}
    style = {"dash": mark.dash, "width": 1.2 * mark.width, "isStep": mark.is_step}
    return trace | style | {"hover": _hover(names, xs, ys, x, y)}


def _bars(bars: Bars, x: Scale, y: Scale) -> Iterator[Json]:
    xs, ys = (bars.lengths, bars.positions) if bars.is_horizontal else (bars.positions, bars.lengths)
    yield {
        "kind": "bars",
        "x": _numbers(xs),
        "y": _numbers(ys),
        "base": None if bars.starts is None else _numbers(bars.starts),
        "width": bars.thickness,
        "orientation": "h" if bars.is_horizontal else "v",
        "colour": bars.colour if isinstance(bars.colour, str) else list(bars.colour),
        "hatch": bars.hatch[:1],
        "hover": _hover([bars.name] * len(xs), xs, ys, x, y),
    }
    if bars.whiskers:  # One line, with a gap after each whisker.
        along = np.column_stack((*bars.whiskers, np.full(len(xs), np.nan)))
        across = np.repeat(bars.positions, 3)
        xs, ys = (along, across) if bars.is_horizontal else (across, along)
        yield _line(xs, ys, BLACK, dash="solid", width=1.5, name="", follows=printable(bars.name))


def _spans(spans: Spans) -> Json:
    names = spans.texts or [spans.name] * len(spans.starts)
    hover = [
        printable(
            f"{name}\n{format_time(length / spans.per_second)}, from {format_time(start / spans.per_second)}",
            keep="\n",
        )
        for name, start, length in zip(names, spans.starts, spans.lengths, strict=True)
    ]
    return {
        "kind": "bars",
        "x": _numbers(spans.lengths),
        "y": _numbers(spans.rows),
        "base": _numbers(spans.starts),
        "width": 0.8,
        "hasEdges": True,
        "orientation": "h",
        "colour": spans.colour,
        "hover": hover,
    }


def _text(text: str, x: float, y: float, is_optional: bool = False, **style: Any) -> Json:
    """An optional text is left out on a narrow screen. `style` has plotly's own names."""
    return {
        "text": printable(text, keep="\n"),
        "x": float(x),
        "y": float(y),
        "isOptional": is_optional,
        "style": style,
    }


def _texts(mark: Mark, x: Scale, y: Scale) -> Iterator[Json]:
    match mark:
        case Label() if isfinite(mark.x + mark.y):
            right, up = mark.offset
            yield _text(mark.text, mark.x, mark.y, xanchor=mark.align, xshift=right, yshift=up)
        case Rule() if mark.text:
            height = y.at_share(0.94 if mark.text_at == "top" else 0.02)
            yield _text(mark.text, mark.at, height, xanchor="right", yanchor=mark.text_at, textangle=-90)
        case Spans():
            for k in spans_with_room(mark, x):
                yield _text(
                    mark.texts[k], mark.starts[k] + mark.lengths[k] / 2, mark.rows[k], is_optional=True
                )
        case Bars():
            yield from _bar_texts(mark, x if mark.is_horizontal else y)


def _bar_texts(bars: Bars, along: Scale) -> Iterator[Json]:
    ends = np.maximum(bar_extents(bars)[1], along.start)
    if bars.whiskers:
        ends = np.fmax(ends, bars.whiskers[1])
    for text, position, length, end in zip(bars.texts, bars.positions, bars.lengths, ends, strict=False):
        if text and bars.is_horizontal:
            yield _text(text, end, position, xanchor="right" if length < 0 else "left")
        elif text and np.isnan(length):
            yield _text(text, position, end, yanchor="bottom", textangle=-90)
        elif text:
            yield _text(text, position, end, is_optional=True, yanchor="bottom")
