"""The look that all figures share. Draw inside `rendered` or `styled`, which apply it."""

import io
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from textwrap import fill, shorten
from typing import Any
from weakref import WeakKeyDictionary

import matplotlib as mpl
import numpy as np
from cycler import cycler
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from rackfabric.base.arrays import Floats
from rackfabric.base.notes import note
from rackfabric.base.printable import printable
from rackfabric.base.units import format_size, format_time

# Okabe and Ito's palette, which holds up under colour blindness. Lines differ by marker too.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000", "#B5A800")
MARKERS = ("o", "s", "^", "D", "v", "P", "X")
GREY = "#6B7580"
_STYLE: dict[Any, Any] = {
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10.5,
    "axes.titlelocation": "left",
    "axes.titley": 1.0,  # Finding room for a title measures every tick again.
    "grid.color": "#E3E6EA",
    "font.size": 9.5,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "lines.markersize": 4,
    "image.cmap": "viridis",
    "savefig.dpi": 110,
    "svg.fonttype": "none",
    "svg.hashsalt": "rackfabric",  # with no dates either, equal input gives equal bytes
    "text.hinting": "no_hinting",  # Hinting takes a seventh of the time to draw, and spaces letters unevenly.
    "text.parse_math": False,  # users' text stays text
    "text.usetex": False,
}
_POINT_NAMES: WeakKeyDictionary[Artist, list[str]] = WeakKeyDictionary()
_NO_DATE: dict[str, dict[str, None]] = {"png": {}, "svg": {"Date": None}, "pdf": {"CreationDate": None}}


class _NotebookFigure(Figure):
    """A notebook shows a plain figure as a picture only after pyplot has been imported."""

    def _repr_png_(self) -> bytes:
        return rendered(lambda: self, "png")


def shared_style() -> AbstractContextManager[None]:
    return mpl.rc_context(_STYLE)


@contextmanager
def _noting_missing_letters(are_drawn: bool = True) -> Iterator[None]:
    """An SVG file leaves its text to the viewer's fonts, so nothing is missing there."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph .* missing")
        yield
    found = [(re.match(r"Glyph ([0-9]+)", str(warning.message)), warning) for warning in caught]
    for warning in (warning for glyph, warning in found if not glyph):
        warnings.warn(warning.message, stacklevel=3)
    if are_drawn and any(glyph for glyph, _ in found):
        note(
            "The plots' font lacks some letters of your names, and draws boxes for them. The charts in "
            "report.html, and --plot with an .svg file, use your own fonts."
        )


def with_caveats(figure: Figure, caveats: Iterable[str]) -> Figure:
    if text := printable(" ".join(caveats)):
        figure.supxlabel(fill(text, int(figure.get_figwidth() * 17)), x=0.01, ha="left", size=7.5, color=GREY)
    return figure


def rendered(draw: Callable[[], Figure], file_format: str, caveats: Iterable[str] = ()) -> bytes:
    """Draw a figure in the shared style, put the caveats under it, and return it as a file."""
    with shared_style():
        return saved(with_caveats(draw(), caveats), file_format)


def saved(figure: Figure, file_format: str) -> bytes:
    file, quick = io.BytesIO(), {"pil_kwargs": {"compress_level": 3}} if file_format == "png" else {}
    with _noting_missing_letters(are_drawn=file_format != "svg"):
        if layout := figure.get_layout_engine():  # Laid out here, it is drawn once and not twice.
            figure.set_dpi(_STYLE["savefig.dpi"])
            layout.execute(figure)
            figure.set_layout_engine(None)
        figure.savefig(file, format=file_format, metadata=_NO_DATE[file_format], **quick)  # type: ignore[arg-type]
    return file.getvalue()


def styled(draw: Callable[[], Figure], caveats: Iterable[str]) -> Figure:
    """Return a figure as `rendered` draws it, for the user to change or save."""
    with shared_style(), _noting_missing_letters():
        figure = with_caveats(draw(), caveats)
        figure.draw_without_rendering()  # Ticks are made only now, and take the style then in force.
    return figure


def new_figure(
    title: str, columns: int = 1, rows: int = 1, size: tuple[float, float] | None = None
) -> tuple[Figure, list[Axes]]:
    """Return a titled figure, which needs no display, and its panels row by row. `size` is in inches."""
    figure = _NotebookFigure(figsize=size or (3 + 4.2 * columns, 1.4 + 3.1 * rows), layout="constrained")
    figure.suptitle(
        fill(printable(title)[:300], int(figure.get_figwidth() * 10)),
        x=0.01,
        ha="left",
        weight="bold",
        size=11.5,
    )
    return figure, list(figure.subplots(rows, columns, squeeze=False).ravel())


def label(text: object, width: int = 48) -> str:
    """Return users' text fit for a plot. matplotlib would hide a legend entry that starts with `_`."""
    plain = printable(text)
    if len(plain) > width:
        plain = (
            shorten(plain, width, placeholder="...") if " " in plain[:width] else f"{plain[: width - 3]}..."
        )
    return f" {plain}" if plain.startswith("_") else plain


def name_points(artist: Artist, names: Iterable[str]) -> None:
    """Say what each point or shape of an artist is, for the report to show on hover."""
    _POINT_NAMES[artist] = list(map(printable, names))


def names_of_points(artist: object) -> list[str] | None:
    return _POINT_NAMES.get(artist) if isinstance(artist, Artist) else None


def line_style(number: int) -> dict[str, Any]:
    """Return the colour and marker of the numbered line."""
    return {"color": COLOURS[number % len(COLOURS)], "marker": MARKERS[number % len(MARKERS)]}


def legend_line(text: str, **style: Any) -> Line2D:
    return Line2D([], [], label=label(text), **style)


def size_axis(axes: Axes) -> None:
    """Make the x axis one of message sizes."""
    axes.set_xscale("log", base=2)
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(
        LogLocator(base=32 if high / low > 4096 else 4 if high / low > 32 else 2, numticks=12)
    )
    _tick_with(axes.xaxis, format_size)
    axes.set_xlabel("size")


def log_time_axis(axes: Axes, name: str = "time") -> None:
    """Make the y axis a logarithmic one of seconds."""
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    steps = (
        (1,)
        if high / low > 100
        else (1, 2, 5)
        if high / low > 4
        else (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 7, 8, 9)
    )
    axes.yaxis.set_major_locator(LogLocator(subs=steps))
    _tick_with(axes.yaxis, format_time)
    axes.set_ylabel(name)


def time_unit(longest_s: float) -> tuple[str, float]:
    """Return the unit that suits a linear axis of times, and how many of it make a second."""
    return ("s", 1.0) if longest_s >= 2 else ("ms", 1e3) if longest_s >= 2e-3 else ("us", 1e6)


def _tick_with(axis: Axis, written: Callable[[float], str]) -> None:
    axis.set_major_formatter(FuncFormatter(lambda value, _: written(value)))
    axis.set_minor_locator(NullLocator())


def error_band(
    axes: Axes, size_bytes: Sequence[float], ends: Floats, colour: str, name: str | None = None
) -> None:
    """Shade between the two rows of `ends`. It does not stretch the axes: the lines decide their limits."""
    from matplotlib.patches import Polygon

    outline = np.column_stack((np.append(size_bytes, size_bytes[::-1]), np.append(ends[0], ends[1][::-1])))
    axes.add_artist(Polygon(outline, facecolor=colour, alpha=0.15, linewidth=0, label=name))
