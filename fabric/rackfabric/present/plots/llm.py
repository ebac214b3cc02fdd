"""The plot of a model's accuracy."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from rackfabric.calibration.model_runs import ModelValidation
from rackfabric.present.plots.style import (
    GREY,
    label,
    line_style,
    new_figure,
)


def accuracy(validation: ModelValidation, names: Mapping[str, str], title: str) -> Figure:
    """Draw predicted over measured for each figure, by system."""
    found = dict.fromkeys(point.figure for point in validation.points)
    figures = ([figure for figure in names if figure in found] or list(found))[:3]
    figure, panels = new_figure(title, columns=len(figures), size=(3 + 3.4 * len(figures), 4.6))
    systems = sorted({point.system for point in validation.points})
    for axes, key in zip(panels, figures, strict=True):
        for number, system in enumerate(systems):
            own = [
                (p.measured, 1 + p.error) for p in validation.points if (p.figure, p.system) == (key, system)
            ]
            axes.plot(
                *np.reshape(own, (-1, 2)).T,
                linestyle="",
                markersize=5,
                alpha=0.8,
                label=label(system),
                **line_style(number),
            )
        axes.axhline(1, color=GREY, linewidth=0.8)
        unit = {"_s": " (s)", "es": " (bytes)", "pu": " a GPU"}[key[-2:]]
        axes.set(xscale="log", yscale="log", xlabel=f"measured {names.get(key, key)}{unit}")
        low, high = axes.get_ylim()
        axes.set_ylim(min(low, 0.45), max(high, 2.2))
        axes.yaxis.set_major_locator(LogLocator(base=2))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            axis.set_minor_formatter(NullFormatter())
    panels[0].set_ylabel("predicted / measured")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    return figure
