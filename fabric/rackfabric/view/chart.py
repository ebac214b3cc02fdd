"""Charts as plain data. `view.plot` draws one with matplotlib, and `view.report` with plotly.js.

A `Chart` is a grid of panels, and a `Panel` is two axes and some marks. A mark's `name` is its entry in the
legend; marks of one name share an entry, and a mark with no name has none. NaN is a missing value.
All text is plain: the renderers escape it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from rackfabric.base.arrays import Floats
from rackfabric.view.style import BLUE, GREY, Dash, Marker

Values = Sequence[float] | Floats


@dataclass(frozen=True)
class Axis:
    """An end that is None fits the marks. Ticks are round numbers unless `ticks` or `categories` are given.

    `unit` tells how values are written: as "1 MiB", as "3 ms", as "20%" for 0.2, or else as they are.
    `categories` name the positions 0, 1, 2 and so on, from the left or from the top. With `ticks` too, they
    show only on hover, when zoomed and in the table.
    """

    label: str = ""
    _: KW_ONLY
    unit: Literal["", "bytes", "seconds", "share", "count"] = ""
    is_log: bool = False
    low: float | None = None
    high: float | None = None
    ticks: Mapping[float, str] | None = None
    categories: Sequence[str] = ()


@dataclass(frozen=True)
class Line:
    """Points joined in order. With `is_step`, each y holds until the next x."""

    name: str
    x: Values
    y: Values
    _: KW_ONLY
    colour: str = BLUE
    marker: Marker | None = None
    marker_size: float = 4
    is_hollow: bool = False
    dash: Dash = "solid"
    width: float = 1.5
    is_step: bool = False


@dataclass(frozen=True)
class Points:
    """Markers with no line. `captions` say what each point is, for the report to show on hover."""

    name: str
    x: Values
    y: Values
    _: KW_ONLY
    colour: str = BLUE
    marker: Marker = "circle"
    marker_size: float = 5
    is_hollow: bool = False
    opacity: float = 1.0
    captions: Sequence[str] = ()


@dataclass(frozen=True)
class Bars:
    """A bar at each of `positions`, from `starts` (by default 0). Stack bars by giving their starts.

    `texts` stand beyond the bars' ends, or at the base of a bar that is missing. `whiskers` are each bar's
    least and greatest value. `colour` is one for all bars, or one for each.
    """

    name: str
    positions: Values
    lengths: Values
    _: KW_ONLY
    starts: Values | None = None
    is_horizontal: bool = True
    thickness: float = 0.7
    colour: str | Sequence[str] = BLUE
    hatch: str = ""
    texts: Sequence[str] = ()
    whiskers: tuple[Values, Values] | None = None


@dataclass(frozen=True)
class Spans:
    """The intervals of a Gantt chart, each in one of the y axis's categories. A text is shown if it fits.

    `per_second` is how many of the x axis's unit make a second.
    """

    name: str
    rows: Values
    starts: Values
    lengths: Values
    _: KW_ONLY
    per_second: float
    colour: str = BLUE
    texts: Sequence[str] = ()


@dataclass(frozen=True)
class Area:
    """The shaded area between two curves, such as an error band.

    It stretches the axes only with `sets_limits`. The report hides it along with the mark named `follows`.
    """

    name: str
    x: Values
    low: Values
    high: Values
    _: KW_ONLY
    colour: str = BLUE
    opacity: float = 0.15
    is_step: bool = False
    sets_limits: bool = False
    follows: str = ""


@dataclass(frozen=True)
class Rule:
    """A straight line across the whole panel, at one value. `text` is written along a vertical one."""

    name: str
    at: float
    _: KW_ONLY
    is_vertical: bool = False
    colour: str = GREY
    dash: Dash = "solid"
    text: str = ""
    text_at: Literal["top", "bottom"] = "top"
    follows: str = ""


@dataclass(frozen=True)
class Strip:
    """A shaded range of x. It hangs from the top of the panel, over the share `height` of it."""

    name: str
    low: float
    high: float
    _: KW_ONLY
    colour: str = GREY
    opacity: float = 0.12
    height: float = 1.0


@dataclass(frozen=True)
class Label:
    """Text at a point, moved right and up by `offset` points. `align` is the side that touches the point."""

    text: str
    x: float
    y: float
    _: KW_ONLY
    align: Literal["left", "center", "right"] = "left"
    offset: tuple[float, float] = (0, 0)
    colour: str = "#000000"
    is_bold: bool = False


@dataclass(frozen=True)
class Heatmap:
    """A matrix as coloured cells, with row 0 on top. NaN is white.

    The colour scale is in `unit`, and runs from 0 to `high`, by default the greatest value.
    """

    values: NDArray[np.floating[Any]]
    unit: str
    high: float | None = None

    @property
    def top_of_scale(self) -> float:
        return self.high or float(np.nan_to_num(self.values).max()) or 1.0


@dataclass(frozen=True)
class Box:
    """A part in a wiring diagram, centred on x and y. Without a `size`, it is as large as its text."""

    text: str
    x: float
    y: float
    _: KW_ONLY
    colour: str
    size: tuple[float, float] | None = None
    is_round: bool = False
    is_text_vertical: bool = False
    is_highlighted: bool = False
    name: str = ""


@dataclass(frozen=True)
class Wires:
    """The cables of a wiring diagram. `paths[wire, point]` is an x and a y. Arrows point at the last."""

    paths: Floats
    _: KW_ONLY
    colour: str = GREY
    opacity: float = 0.45
    has_arrows: bool = False


Series = Line | Points | Bars | Spans | Area | Rule | Strip
# The report shows a chart with one of these as a picture.
PictureMark = Box | Wires
Mark = Series | Label | Heatmap | PictureMark


@dataclass(frozen=True)
class Panel:
    """One pair of axes. A panel of boxes and wires uses only their limits, and shows no axes.

    A `shared` legend stands under the whole chart. `key` is lines of text for the legend, such as what
    the letters on the panel stand for. `height` is relative to the chart's other rows.
    """

    title: str
    x: Axis
    y: Axis
    marks: Sequence[Mark]
    _: KW_ONLY
    legend: Literal["shared", "inside", "right", "none"] = "shared"
    key: Sequence[str] = ()
    height: float = 1.0


@dataclass(frozen=True)
class Chart:
    """Panels in a grid of `columns`, by default one row. `section` is the report's section for it."""

    title: str
    panels: Sequence[Panel]
    _: KW_ONLY
    columns: int | None = None
    size_inches: tuple[float, float] | None = None
    shares_y: bool = False
    section: Literal["why", "certainty", "cluster"] = "why"

    @property
    def is_stacked(self) -> bool:
        """Whether the panels lie above each other on one x axis."""
        return self.columns == 1 and all(panel.x == self.panels[0].x for panel in self.panels)
