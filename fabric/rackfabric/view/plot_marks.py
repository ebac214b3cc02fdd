"""Draw each kind of mark on matplotlib's axes, and make its entry in a legend."""

from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle

from rackfabric.base.errors import printable
from rackfabric.view.chart import (
    Area,
    Bars,
    Box,
    Heatmap,
    Label,
    Line,
    Mark,
    Points,
    Rule,
    Spans,
    Strip,
    Wires,
)
from rackfabric.view.scale import Scale, bar_extents, spans_with_room
from rackfabric.view.style import GREY, RED, Dash, Marker

_MARKERS: dict[Marker | None, str] = {
    None: "",
    "circle": "o",
    "square": "s",
    "triangle-up": "^",
    "diamond": "D",
    "triangle-down": "v",
    "cross": "P",
    "x": "X",
    "line-ns": "|",
}
_DASHES: dict[Dash, Any] = {"solid": "-", "dash": "--", "dashdot": "-.", "dot": ":"}
_TEXT_SIZE = 9
_MOST_SPANS_WITH_EDGES = 120  # Edges would hide any more.
_LEAST_LEGEND_MARKER, _MOST_LEGEND_MARKER = 5, 12


def plain(text: str) -> str:
    return printable(text, keep="\n")


def draw_mark(axes: Axes, mark: Mark, x: Scale, y: Scale) -> None:
    match mark:
        case Line() | Points():
            axes.plot(mark.x, mark.y, label=plain(mark.name), color=mark.colour, **_line_style(mark))
        case Bars():
            _draw_bars(axes, mark, x if mark.is_horizontal else y)
        case Spans():
            _draw_spans(axes, mark, x)
        case Area():
            step: Any = "post" if mark.is_step else None
            axes.fill_between(
                mark.x, mark.low, mark.high, step=step, color=mark.colour, alpha=mark.opacity, linewidth=0
            )
        case Rule():
            _draw_rule(axes, mark)
        case Strip():
            bottom = 1 - mark.height
            axes.axvspan(mark.low, mark.high, bottom, color=mark.colour, alpha=mark.opacity, linewidth=0)
        case Label():
            weight = "bold" if mark.is_bold else "normal"
            _write(
                axes,
                mark.text,
                (mark.x, mark.y),
                mark.offset,
                ha=mark.align,
                color=mark.colour,
                weight=weight,
            )
        case Heatmap():
            image = axes.imshow(mark.values, vmin=0, vmax=mark.top_of_scale, interpolation="nearest")
            axes.set_aspect("equal" if len(set(mark.values.shape)) == 1 else "auto")
            axes.figure.colorbar(image, ax=axes, label=plain(mark.unit), shrink=0.85)
        case Box():
            _draw_box(axes, mark)
        case Wires():
            _draw_wires(axes, mark)


def legend_entry(mark: Mark, colour: str) -> Artist:
    match mark:
        case Line() | Points():
            size = min(max(mark.marker_size, _LEAST_LEGEND_MARKER), _MOST_LEGEND_MARKER)
            style: dict[str, Any] = _line_style(mark) | {"markersize": size}
            return Line2D([], [], color=colour, **style)
        case Rule():
            return Line2D([], [], color=colour, linestyle=_DASHES[mark.dash], linewidth=1)
        case Area() | Strip():
            return Patch(color=colour, alpha=max(mark.opacity, 0.25), linewidth=0)
        case Box():
            return Patch(fill=False, **_box_style(mark))
    return Patch(facecolor=colour, edgecolor="white", hatch=mark.hatch if isinstance(mark, Bars) else "")


def _line_style(mark: Line | Points) -> dict[str, Any]:
    style: dict[str, Any] = {"marker": _MARKERS[mark.marker], "markersize": mark.marker_size}
    if mark.is_hollow:
        style["markerfacecolor"] = "none"
    if isinstance(mark, Line):
        drawstyle = "steps-post" if mark.is_step else "default"
        return style | {"linestyle": _DASHES[mark.dash], "linewidth": mark.width, "drawstyle": drawstyle}
    edge = 1.5 if mark.is_hollow or mark.marker == "line-ns" else 0
    return style | {"linestyle": "", "alpha": mark.opacity, "markeredgewidth": edge, "zorder": 3}


def _write(axes: Axes, text: str, at: tuple[float, float], offset: tuple[float, float], **style: Any) -> None:
    style.setdefault("va", "center")
    style.setdefault("size", _TEXT_SIZE)
    axes.annotate(plain(text), at, offset, textcoords="offset points", annotation_clip=False, **style)


def _draw_bars(axes: Axes, bars: Bars, along: Scale) -> None:
    starts, ends = bar_extents(bars)
    if along.is_log:  # A logarithmic axis has no zero to start from.
        starts, ends = np.maximum(starts, along.start), np.maximum(ends, along.start)
    draw: Any = axes.barh if bars.is_horizontal else axes.bar
    style = {"color": bars.colour, "hatch": bars.hatch, "label": plain(bars.name)}
    # Hatching takes the edge's colour. The edge itself would hide a thin bar.
    draw(bars.positions, ends - starts, bars.thickness, starts, edgecolor="white", linewidth=0, **style)
    if bars.whiskers:
        (axes.hlines if bars.is_horizontal else axes.vlines)(bars.positions, *bars.whiskers, color="black")
        ends = np.fmax(ends, bars.whiskers[1])
    for text, position, length, end in zip(bars.texts, bars.positions, bars.lengths, ends, strict=False):
        if bars.is_horizontal:
            offset, side = ((-3, 0), "right") if length < 0 else ((3, 0), "left")
            _write(axes, text, (end, position), offset, ha=side)
        else:
            rotation = 90 if np.isnan(length) else 0
            _write(axes, text, (position, end), (0, 2), ha="center", va="bottom", rotation=rotation)


def _draw_spans(axes: Axes, spans: Spans, x: Scale) -> None:
    left, rows = np.asarray(spans.starts), np.asarray(spans.rows)
    right, top, bottom = left + spans.lengths, rows - 0.4, rows + 0.4
    corners: Any = np.array([(left, top), (right, top), (right, bottom), (left, bottom)]).transpose(2, 0, 1)
    edge = 0.6 if np.bincount(rows.astype(int), minlength=1).max() < _MOST_SPANS_WITH_EDGES else 0
    shapes = PolyCollection(corners, facecolor=spans.colour, edgecolor="white", linewidth=edge)
    axes.add_collection(shapes, autolim=False)
    for k in spans_with_room(spans, x):
        _write(axes, spans.texts[k], ((left[k] + right[k]) / 2, rows[k]), (0, 0), ha="center")


def _draw_rule(axes: Axes, rule: Rule) -> None:
    draw = axes.axvline if rule.is_vertical else axes.axhline
    draw(rule.at, color=rule.colour, linestyle=_DASHES[rule.dash], linewidth=1)
    if rule.text:
        at = rule.at, 0.94 if rule.text_at == "top" else 0.02
        along = axes.get_xaxis_transform()
        _write(axes, rule.text, at, (-1, 0), xycoords=along, rotation=90, ha="right", va=rule.text_at)


def _box_style(box: Box) -> dict[str, Any]:
    edge, width = (RED, 2.0) if box.is_highlighted else (GREY, 0.6)
    return {"facecolor": box.colour, "edgecolor": edge, "linewidth": width}


def _draw_box(axes: Axes, box: Box) -> None:
    frame = None
    if box.size:
        corner = box.x - box.size[0] / 2, box.y - box.size[1] / 2
        axes.add_artist(Rectangle(corner, *box.size, zorder=2, in_layout=False, **_box_style(box)))
    else:
        frame = {"boxstyle": "round" if box.is_round else "square", **_box_style(box)}
    if box.text or frame:
        rotation = 90 if box.is_text_vertical else 0
        style: dict[str, Any] = {"ha": "center", "va": "center", "size": 7.5, "zorder": 3, "in_layout": False}
        axes.text(box.x, box.y, plain(box.text) or " ", rotation=rotation, bbox=frame, **style)


def _draw_wires(axes: Axes, wires: Wires) -> None:
    lines = LineCollection(
        list(wires.paths), colors=wires.colour, linewidths=0.7, alpha=wires.opacity, zorder=1
    )
    axes.add_collection(lines, autolim=False)
    if wires.has_arrows:
        arrow = {"arrowstyle": "-|>", "color": wires.colour, "shrinkB": 14}
        for *_, before, last in wires.paths.tolist():
            axes.annotate("", last, before, arrowprops=arrow)
