"""Read a drawn figure's panels back as data for the page's charts, so that each plot is defined only once."""

from collections.abc import Callable, Iterator, Sequence
from math import isfinite
from typing import TYPE_CHECKING, Any

import numpy as np

from rackfabric.base.arrays import Floats

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

Chart = dict[str, Any]
_Series = dict[str, Any]
_MOST_POINTS = 40_000  # A figure with more stays a picture.
_MOST_TEXTS = 80
_PIXELS_AN_INCH, _FOR_THE_AXIS = 92, 60
_DASHES = {"-": "solid", "--": "dash", ":": "dot", "-.": "dashdot"}
_MARKERS = {"o": "circle", "s": "square", "^": "triangle-up", "D": "diamond", "v": "triangle-down"}
_MARKERS |= {"P": "cross", "X": "x", "x": "x-thin", "|": "line-ns", "*": "star", ".": "circle"}
_ANCHORS = {"center": "middle", "center_baseline": "middle", "baseline": "bottom"}


def charts_of(figure: "Figure") -> list[Chart]:
    """Return a chart for each panel, or none for a drawing or a map of pixels."""
    panels = [axes for axes in figure.axes if axes.get_visible()]
    if any(axes.images or not axes.axison for axes in panels):
        return []
    charts = [_Panel(axes).chart() for axes in panels]
    points = sum(len(series["x"]) for chart in charts for series in chart["series"])
    return charts if points <= _MOST_POINTS else []


def _colour(colour: Any, alpha: float | None = None) -> str:
    from matplotlib.colors import to_rgba

    *parts, opacity = to_rgba(colour, alpha)
    return f"rgba({','.join(str(round(255 * part)) for part in parts)},{opacity:.2g})"


def _numbers(values: Any) -> list[float | None]:
    return [float(f"{value:.9g}") if isfinite(value) else None for value in np.ravel(values).tolist()]


def _name(artist: Any) -> str:
    name = str(artist.get_label() or "")
    return "" if name.startswith("_") else name.strip()


def _strokes(line: Any) -> tuple[str, str]:
    return _MARKERS.get(str(line.get_marker()), ""), _DASHES.get(str(line.get_linestyle()), "")


def _outlines(shapes: Sequence[Floats]) -> Floats:
    """Join shapes into one line, with a gap after each."""
    return np.concatenate([part for shape in shapes for part in (shape, np.full((1, 2), np.nan))])


def _axis(axis: "Axis") -> dict[str, Any]:
    limits, every = [float(limit) for limit in axis.get_view_interval()], list(axis.get_majorticklocs())
    names = axis.get_major_formatter().format_ticks(every)
    shown = [
        (float(at), name) for at, name in zip(every, names, strict=True) if min(limits) <= at <= max(limits)
    ]
    return {
        "label": axis.get_label_text(),
        "isLog": axis.get_scale() == "log",
        "range": limits,
        "ticks": [at for at, _ in shown],
        "names": [name for _, name in shown],
        "hasGrid": any(line.get_visible() for line in axis.get_gridlines()[:1]),
    }


def _reader(axis: "Axis", shown: dict[str, Any]) -> Callable[[float], str]:
    """Return what puts a value of an axis into words: its row's name, or the number with its unit."""
    from matplotlib.ticker import FixedLocator, FuncFormatter

    label, formatter = shown["label"].partition("\n")[0].partition(";")[0], axis.get_major_formatter()
    has_names = isinstance(axis.get_major_locator(), FixedLocator)
    has_names &= not all(name.replace(".", "").isdigit() for name in shown["names"]) or not label

    def read(value: float) -> str:
        if has_names and shown["ticks"]:
            written = shown["names"][int(np.abs(np.array(shown["ticks"]) - value).argmin())].replace(
                "\n", ", "
            )
        elif isinstance(formatter, FuncFormatter) and not isinstance(axis.get_major_locator(), FixedLocator):
            written = formatter(value)
        else:
            written = f"{value:,.0f}" if abs(value) >= 1e5 else f"{value:.6g}"
        return f"{label}: {written}" if label else str(written)

    return read


class _Panel:
    def __init__(self, axes: "Axes") -> None:
        self._axes, self._x, self._y = axes, _axis(axes.xaxis), _axis(axes.yaxis)
        self._read_x, self._read_y = _reader(axes.xaxis, self._x), _reader(axes.yaxis, self._y)

    def chart(self) -> Chart:
        axes = self._axes
        series = [*self._bars(), *self._areas(), *self._lines(), *self._points()]
        # A band or a ceiling has no name of its own, and is hidden with the series whose colour it has.
        named = {
            str(own["colour"]).rpartition(",")[0]: own["name"] for own in reversed(series) if own["name"]
        }
        for own in series:
            own["group"] = own["name"] or named.get(str(own["colour"]).rpartition(",")[0], "")
        inches = axes.get_position().height * axes.figure.bbox.height / axes.figure.dpi
        return {
            "title": axes.get_title("left"),
            "height": round(inches * _PIXELS_AN_INCH) + _FOR_THE_AXIS,
            "x": self._x,
            "y": self._y,
            "series": series,
            "texts": list(self._texts()),
            # Legend entries with nothing drawn explain the letters on the plot.
            "key": [_name(line) for line in axes.lines if _name(line) and not any(_strokes(line))],
        }

    def _in_data(self, artist: "Artist", points: Any) -> Floats:
        transform, given = artist.get_transform(), np.asarray(points, np.float64).reshape(-1, 2)
        if transform is self._axes.transData:
            return given
        moved: Floats = (transform - self._axes.transData).transform(given)
        return moved

    def _series(self, kind: str, artist: Any, points: Floats, colour: Any, **more: Any) -> _Series:
        x, y = map(_numbers, points.T if len(points) else [[np.nan]] * 2)
        return {"kind": kind, "name": _name(artist), "x": x, "y": y, "colour": colour, **more}

    def _hover(self, artist: Any, points: Floats) -> list[str]:
        from rackfabric.present.plots.style import names_of_points

        names = names_of_points(artist) or [_name(artist)] * len(points)
        return [
            f"{name}\n{self._read_x(x)}\n{self._read_y(y)}".strip() if isfinite(x + y) else ""
            for name, (x, y) in zip(names, points.tolist(), strict=True)
        ]

    def _bars(self) -> Iterator[_Series]:
        from matplotlib.container import BarContainer

        for bars in (own for own in self._axes.containers if isinstance(own, BarContainer) and len(own)):
            way = slice(None, None, 1 if bars.orientation == "horizontal" else -1)
            corners, sizes = np.array([[b.get_xy(), (b.get_width(), b.get_height())] for b in bars]).swapaxes(
                0, 1
            )
            (base, edge), (length, width) = corners.T[way], sizes.T[way]
            points = np.column_stack((length, edge + width / 2)[way])
            colours = [_colour(bar.get_facecolor()) for bar in bars]
            yield self._series(
                "bars",
                bars,
                points,
                colours[0] if len(set(colours)) == 1 else colours,
                base=_numbers(base),
                width=_numbers(width),
                orientation=str(bars.orientation)[0],
                hover=self._hover(bars, points),
            )

    def _areas(self) -> Iterator[_Series]:
        from matplotlib.collections import PolyCollection

        from rackfabric.present.plots.style import names_of_points

        in_bars = {bar for bars in self._axes.containers for bar in bars if hasattr(bar, "get_xy")}
        for patch in (patch for patch in self._axes.patches if patch not in in_bars):
            points = self._in_data(patch, patch.get_path().vertices)
            if patch.get_fill():
                yield self._series("area", patch, points, _colour(patch.get_facecolor()), edge=0)
            else:
                look = {"dash": "solid", "size": 0, "hover": self._hover(patch, points)}
                yield self._series("line", patch, points, _colour(patch.get_edgecolor()), **look)
        for shapes in self._axes.collections:
            if isinstance(shapes, PolyCollection) and shapes.get_paths():
                each = [self._in_data(shapes, path.vertices) for path in shapes.get_paths()]
                colour, names = _colour(shapes.get_facecolor()[0]), names_of_points(shapes)
                yield self._series("area", shapes, _outlines(each), colour, edge=0.5 * bool(names))
                if names:
                    middles = np.array([(shape.min(axis=0) + shape.max(axis=0)) / 2 for shape in each])
                    yield self._series("line", shapes, middles, colour, size=1, hover=list(names))

    def _lines(self) -> Iterator[_Series]:
        for line in self._axes.lines:
            points = self._in_data(line, line.get_path().vertices)
            is_data = line.get_transform() is self._axes.transData and len(points)
            if is_dense := isinstance(marked := line.get_markevery(), list):
                dots, look = points[marked], {"name": "", "marker": "circle", "size": 7}
                colour = _colour(line.get_color())
                yield self._series("line", line, dots, colour, hover=self._hover(line, dots)) | look
            step = max(len(points) // 100, 1) if len(points) > 500 else 1
            points = np.vstack((points[:-1:step], points[-1:]))
            marker, dash = _strokes(line)
            marker = "" if is_dense else marker
            if marker or dash:
                yield self._series(
                    "line",
                    line,
                    points,
                    _colour(line.get_color(), line.get_alpha()),
                    dash=dash,
                    marker=marker
                    + "-open" * (bool(marker) and line.get_markerfacecolor() in ("none", "white")),
                    size=1.4 * line.get_markersize(),
                    hover=self._hover(line, points)
                    if is_data and line.get_drawstyle() == "default"
                    else None,
                )

    def _points(self) -> Iterator[_Series]:
        from matplotlib.collections import LineCollection, PathCollection

        for dots in self._axes.collections:
            colours = np.array([*dots.get_facecolor(), *dots.get_edgecolor()])
            if isinstance(dots, PathCollection) and len(colours):
                points, is_ring = np.asarray(dots.get_offsets(), np.float64), not len(dots.get_facecolor())
                look = {
                    "marker": "circle-open" if is_ring else "circle",
                    "size": 1.4 * dots.get_sizes()[0] ** 0.5,
                }
                hover = None if is_ring else self._hover(dots, points)
                yield self._series("line", dots, points, _colour(colours[0]), hover=hover, **look)
            elif isinstance(dots, LineCollection) and (segments := dots.get_segments()):
                points = _outlines([self._in_data(dots, segment) for segment in segments])
                yield self._series("line", dots, points, _colour(colours[-1]), dash="solid", size=0)

    def _texts(self) -> Iterator[dict[str, Any]]:
        from matplotlib.text import Annotation

        for text in [text for text in self._axes.texts if text.get_text().strip()][:_MOST_TEXTS]:
            shift = text.get_position() if isinstance(text, Annotation) else (0, 0)
            x, y = text.xy if isinstance(text, Annotation) else self._in_data(text, text.get_position())[0]
            if isinstance(text, Annotation) and (
                text.xycoords != "data" or text.anncoords != "offset points"
            ):
                continue
            side = text.get_verticalalignment()
            look = {"xanchor": text.get_horizontalalignment(), "yanchor": _ANCHORS.get(side, side)}
            if isfinite(x + y):
                yield {
                    "text": text.get_text(),
                    "x": float(x),
                    "y": float(y),
                    "isOptional": text.get_horizontalalignment() == "center" and len(text.get_text()) > 2,
                    "look": look
                    | {
                        "xshift": float(shift[0]),
                        "yshift": float(shift[1]),
                        "textangle": -text.get_rotation(),
                    },
                }
