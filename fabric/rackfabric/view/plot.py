"""Draw a `Chart` with matplotlib. Importing this imports matplotlib, so do it only when one is drawn."""

import io
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from math import ceil
from textwrap import fill
from typing import Any

import matplotlib as mpl
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from rackfabric.base.errors import note, printable
from rackfabric.view.chart import Box, Chart, Heatmap, Panel, Wires
from rackfabric.view.plot_marks import draw_mark, legend_entry, plain
from rackfabric.view.scale import Scale, legend_colours, scales_of, size_inches
from rackfabric.view.style import GREY

_DOTS_AN_INCH = 110
_STYLE: dict[Any, Any] = {
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10.5,
    "axes.titlelocation": "left",
    "axes.titley": 1.0,  # Finding room for a title measures every tick again.
    "grid.color": "#E3E6EA",
    "font.size": 10,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "image.cmap": "viridis",
    "savefig.dpi": _DOTS_AN_INCH,
    "svg.fonttype": "none",
    "svg.hashsalt": "rackfabric",  # with no dates either, equal input gives equal bytes
    "text.hinting": "no_hinting",  # Hinting takes a seventh of the time to draw, and spaces letters unevenly.
    "text.parse_math": False,  # users' text stays text
    "text.usetex": False,
}
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "png": {"pil_kwargs": {"compress_level": 3}},
    "svg": {"metadata": {"Date": None}},
    "pdf": {"metadata": {"CreationDate": None}},
}
_LETTERS_AN_INCH = 11  # of a tick's name
_LETTER_INCHES_A_POINT = 0.0072  # a letter's mean width, for each point of the font's size
_HANDLE_LETTERS = 8  # A legend's marker and gaps are as wide as so many letters.
_MOST_LARGE_ENTRIES = 12
_KEY_WIDTH = 58
_COLOUR_BAR_INCHES = 0.8
_CAVEAT_LINE_INCHES, _MARGIN_INCHES = 0.13, 0.05


class _NotebookFigure(Figure):
    """A notebook shows a plain figure as a picture only after pyplot has been imported."""

    def _repr_png_(self) -> bytes:
        with mpl.rc_context(_STYLE):
            return _saved(self, "png")


def figure_of(chart: Chart, caveats: Iterable[str] = ()) -> Figure:
    """Return a chart as a figure, with the caveats under it, for the user to change or save."""
    with mpl.rc_context(_STYLE), _noting_missing_letters():
        figure = _drawn(chart, caveats)
        figure.draw_without_rendering()  # Ticks are made only now, and take the style then in force.
    return figure


def picture_of(chart: Chart, file_format: str, caveats: Iterable[str] = ()) -> bytes:
    """Return a chart as a PNG, SVG or PDF file, with the caveats under it."""
    with mpl.rc_context(_STYLE):
        return _saved(_drawn(chart, caveats), file_format)


def _drawn(chart: Chart, caveats: Iterable[str]) -> Figure:
    columns = chart.columns or len(chart.panels)
    rows = ceil(len(chart.panels) / columns)
    width, height = size_inches(chart)
    figure = _NotebookFigure(figsize=(width, height), layout="constrained")
    title = fill(printable(chart.title)[:300], int(width * 9.3))
    figure.suptitle(title, x=0.01, ha="left", weight="bold", size=12)
    grid = figure.add_gridspec(rows, columns, height_ratios=[p.height for p in chart.panels[::columns]])

    for number, (panel, (x, y)) in enumerate(zip(chart.panels, scales_of(chart), strict=True)):
        axes = figure.add_subplot(grid[number])
        axes.set_autoscale_on(False)
        _set_up_axes(axes, panel, x, y, (width - 0.8) / columns)
        for mark in panel.marks:
            draw_mark(axes, mark, x, y)
        if panel.legend not in ("shared", "none") and (own := _legend([panel])):
            places: dict[str, dict[str, Any]] = {
                "right": {"loc": "upper left", "bbox_to_anchor": (1, 1)},
                "inside": {"loc": "best", "frameon": True, "edgecolor": "none", "ncols": ceil(len(own) / 8)},
            }
            axes.legend(list(own.values()), list(own), **places[panel.legend])
    shared = _legend([panel for panel in chart.panels if panel.legend == "shared"])
    _add_foot(figure, shared, printable(" ".join(caveats)))
    return figure


def _add_foot(figure: Figure, legend: dict[str, Artist], caveat: str) -> None:
    """Lengthen the figure by a legend and a caveat. Beside the panels, they would not fit a phone."""
    width, height = map(float, figure.get_size_inches())
    caveat = fill(caveat, int(width * 17))
    caveat_inches = foot_inches = _MARGIN_INCHES + _CAVEAT_LINE_INCHES * len(caveat.splitlines())
    if legend:
        letters = max(len(line) for name in legend for line in name.splitlines()) + _HANDLE_LETTERS
        points = 9.5 if len(legend) <= _MOST_LARGE_ENTRIES else 8
        rows = ceil(len(legend) / max(int(width / (letters * points * _LETTER_INCHES_A_POINT)), 1))
        columns = ceil(len(legend) / rows)
        drawn = figure.legend(
            [*legend.values()], [*legend], loc="lower center", ncols=columns, fontsize=points
        )
        foot_inches += drawn.get_window_extent().height / figure.dpi + _MARGIN_INCHES
        drawn.set_bbox_to_anchor((0.5, caveat_inches / (height + foot_inches)))
    height += foot_inches
    figure.set_size_inches(width, height)
    figure.set_layout_engine("constrained", rect=(0, foot_inches / height, 1, 1 - foot_inches / height))
    if caveat:
        figure.supxlabel(caveat, x=0.01, y=_MARGIN_INCHES / height, ha="left", size=7.5, color=GREY)


def _is_diagram(panel: Panel) -> bool:
    return any(isinstance(mark, Box | Wires) for mark in panel.marks)


def _set_up_axes(axes: Axes, panel: Panel, x: Scale, y: Scale, width_inches: float) -> None:
    axes.set_title(plain(panel.title))
    if x.is_log:
        axes.set_xscale("log")
    if y.is_log:
        axes.set_yscale("log")
    if _is_diagram(panel):
        axes.set_axis_off()
    else:
        has_heatmap = any(isinstance(mark, Heatmap) for mark in panel.marks)
        if has_heatmap:  # Its colour bar and the names of its rows take their room from the panel.
            width_inches -= _COLOUR_BAR_INCHES + max(map(len, y.ticks.values()), default=0) / _LETTERS_AN_INCH
        names, rotation = _fitted_names(x, width_inches, may_wrap=not has_heatmap)
        axes.set_xticks(list(x.ticks), names, rotation=rotation)
        axes.set_yticks(list(y.ticks), list(map(plain, y.ticks.values())))
        for axis, scale in ((axes.xaxis, x), (axes.yaxis, y)):
            axis.set_label_text(plain(scale.axis.label))
            axis.set_minor_locator(NullLocator())
            axis.grid(scale.has_grid and not has_heatmap)
    axes.set(xlim=(x.start, x.end), ylim=(y.start, y.end))


def _fitted_names(x: Scale, width_inches: float, may_wrap: bool) -> tuple[list[str], int]:
    """Return the names of the x ticks, wrapped if that makes them fit, and else the angle to turn them by."""
    names = list(map(plain, x.ticks.values()))
    room = max(int(width_inches * _LETTERS_AN_INCH / max(len(names), 1)), 1)
    if max(map(len, names), default=0) <= room or not (x.axis.categories or x.axis.ticks):
        return names, 0
    if x.axis.categories and len(names) <= 6 and may_wrap:
        return [fill(name, room) for name in names], 0
    return names, 45 if max(map(len, names)) <= 8 and len(names) <= 20 else 90


def _legend(panels: Sequence[Panel]) -> dict[str, Artist]:
    colours, entries = legend_colours(panels), dict[str, Artist]()
    for mark in (mark for panel in panels for mark in panel.marks):
        if (name := getattr(mark, "name", "")) and name not in entries:
            own = colours.get(name, set())
            entries[name] = legend_entry(mark, min(own) if len(own) == 1 else GREY)
    for line in (line for panel in panels for line in panel.key):
        entries[fill(line, _KEY_WIDTH)] = Line2D([], [], linestyle="")
    # matplotlib would hide an entry that starts with `_`.
    return {re.sub("^_", " _", plain(name)): entry for name, entry in entries.items()}


def _saved(figure: Figure, file_format: str) -> bytes:
    file = io.BytesIO()
    with _noting_missing_letters(are_drawn=file_format != "svg"):
        if layout := figure.get_layout_engine():  # Laid out here, it is drawn once and not twice.
            figure.set_dpi(_DOTS_AN_INCH)
            layout.execute(figure)
            figure.set_layout_engine(None)
        figure.savefig(file, format=file_format, **_SAVE_OPTIONS[file_format])
    return file.getvalue()


@contextmanager
def _noting_missing_letters(are_drawn: bool = True) -> Iterator[None]:
    """Turn matplotlib's warning for each missing letter into one note. SVG uses the viewer's fonts."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph .* missing")
        yield
    others = [warning for warning in caught if not re.match(r"Glyph [0-9]+", str(warning.message))]
    for warning in others:
        warnings.warn(warning.message, stacklevel=3)
    if are_drawn and len(others) < len(caught):
        note(
            "The plots' font lacks some letters of your names, and draws boxes for them. The charts in "
            "report.html, and --plot with an .svg file, use your own fonts."
        )
