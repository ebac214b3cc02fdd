"""The colours, markers and dashes that all charts share."""

from typing import Literal, TypedDict, get_args

# Okabe and Ito's palette, which holds up under colour blindness. Series differ by marker too.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000", "#B5A800")
BLUE, ORANGE, GREEN, RED, PINK, SKY_BLUE, BLACK, YELLOW = COLOURS
GREY, PALE_GREY = "#6B7580", "#B4BCC5"

# The names are plotly's.
Marker = Literal["circle", "square", "triangle-up", "diamond", "triangle-down", "cross", "x", "line-ns"]
Dash = Literal["solid", "dash", "dashdot", "dot"]
MARKERS: tuple[Marker, ...] = get_args(Marker)[:-1]  # The last is a tick, which suits no series.
DASHES: tuple[Dash, ...] = get_args(Dash)
HATCHES = ("", "//", "..", "xx")


class SeriesStyle(TypedDict):
    colour: str
    marker: Marker


def series_style(number: int) -> SeriesStyle:
    """Return the colour and marker of the numbered series, as keywords for a `Line` or `Points`."""
    return {"colour": COLOURS[number % len(COLOURS)], "marker": MARKERS[number % len(MARKERS)]}
