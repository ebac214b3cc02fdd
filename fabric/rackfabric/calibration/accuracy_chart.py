"""The chart of `validate`, for every kind of table."""

from collections.abc import Sequence
from math import ceil, floor, log2

import numpy as np

from rackfabric.view.chart import Axis, Chart, Mark, Panel, Points, Rule
from rackfabric.view.style import series_style
from rackfabric.view.words import shortened

_MOST_SERIES = 8  # More could not be told apart.
_MOST_LARGE_POINTS = 500


def accuracy_chart(
    title: str,
    x_axis: Axis,
    x: Sequence[float],
    ratios: Sequence[float],
    series: Sequence[str],
    captions: Sequence[str],
) -> Chart:
    """Return the `ratios` of predicted to measured against x. Each point has an entry in each list."""
    y = np.array(ratios)
    names = np.array(series if len(set(series)) <= _MOST_SERIES else [""] * len(series))
    size, opacity = (5, 0.8) if len(x) <= _MOST_LARGE_POINTS else (3, 0.35)
    marks: list[Mark] = [Rule("", 1)]
    for number, name in enumerate(np.unique(names).tolist()):
        own = np.flatnonzero((names == name) & (y > 0))  # An ideal barrier takes no time.
        points = Points(
            shortened(name),
            np.array(x)[own],
            y[own],
            marker_size=size,
            opacity=opacity,
            captions=[captions[point] for point in own.tolist()],
            **series_style(number),
        )
        marks.append(points)
    # The axis always shows a factor of two each way, so that small errors look small.
    low = min(float(y.min(initial=1, where=y > 0)) / 1.1, 0.45)
    high = max(float(y.max()) * 1.1, 2.2)
    powers = range(ceil(log2(low)), floor(log2(high)) + 1)
    ticks = {2.0**power: f"{2.0**power:.3g}" for power in powers if power % ceil(len(powers) / 10) == 0}
    y_axis = Axis("predicted / measured", is_log=True, low=low, high=high, ticks=ticks)
    return Chart(title, [Panel("", x_axis, y_axis, marks)], size_inches=(7, 4.4))
