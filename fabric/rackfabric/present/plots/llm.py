"""Plots of training steps and of decoding."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from rackfabric.base.units import format_time
from rackfabric.calibration.model_runs import ModelValidation
from rackfabric.present.plots.style import (
    COLOURS,
    GREY,
    label,
    line_style,
    new_figure,
    time_unit,
)
from rackfabric.workloads.serving.requests import PERCENTILES, RequestsResult
from rackfabric.workloads.serving.result import ServeResult
from rackfabric.workloads.training.result import TrainResult

_PALE = "#B9C0C8"  # for idle time: the pipeline bubble, and kernel launches
_PART_COLOURS = (COLOURS[0], COLOURS[5], _PALE, *COLOURS[1:5], COLOURS[7])
_LIMITS = {"hbm": "HBM", "compute": "compute", "network": "network"}


def _named_bars(axes: Axes, values: Mapping[str, float], texts: list[str], colours: list[str]) -> None:
    axes.bar_label(axes.barh(list(values), list(values.values()), color=colours), texts, padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.3)
    axes.grid(False, axis="y")


def step(parts_s: Mapping[str, float], result: TrainResult, title: str) -> Figure:
    """Draw where one step's time and one GPU's memory go."""
    figure, (times, memory) = new_figure(title, columns=2, size=(10.5, 3.9))
    unit, scale = time_unit(result.step_time_s)
    shown = {name: time_s for name, time_s in parts_s.items() if time_s}
    _named_bars(
        times,
        {name: time_s * scale for name, time_s in shown.items()},
        [f"{time_s / result.step_time_s:.1%}" for time_s in shown.values()],
        [colour for name, colour in zip(parts_s, _PART_COLOURS, strict=True) if name in shown],
    )
    times.set(xlabel=f"time ({unit})", title=f"A step of {format_time(result.step_time_s)}")
    sizes = {use: size / 1e9 for use, size in result.memory_by_use_bytes.items()}
    sizes |= {"total": result.memory_bytes_per_gpu / 1e9, "HBM": result.hbm_bytes / 1e9}
    colours = [COLOURS[5]] * (len(sizes) - 2) + [COLOURS[0 if result.fits else 3], GREY]
    _named_bars(memory, sizes, [f"{size:,.0f}" for size in sizes.values()], colours)
    memory.set(xlabel="memory (GB)", title=f"The fullest GPU {'fits' if result.fits else 'does not fit'}")
    return figure


def steps(cases: Mapping[str, Mapping[str, float]], title: str) -> Figure:
    """Draw each layout's training step as one bar, divided into the parts of its time."""
    figure, [axes] = new_figure(title, size=(10, 2.2 + 0.32 * len(cases)))
    parts_s = np.array([list(parts.values()) for parts in cases.values()])
    unit, scale = time_unit(parts_s.sum(axis=1).max())
    ends, place = np.cumsum(parts_s, axis=1) * scale, np.arange(len(cases))
    for number, (name, colour) in enumerate(zip(next(iter(cases.values())), _PART_COLOURS, strict=True)):
        if (width := parts_s[:, number] * scale).any():
            axes.barh(place, width, left=ends[:, number] - width, color=colour, label=name)
    for row, total_s in enumerate(parts_s.sum(axis=1).tolist()):
        axes.annotate(
            format_time(total_s), (total_s * scale, row), (4, 0), textcoords="offset points", va="center"
        )
    axes.set_yticks(place, [label(name, 60) for name in cases])
    axes.set(xlabel=f"step time ({unit})", xlim=(0, ends.max() * 1.14), ylim=(len(cases) - 0.4, -0.6))
    axes.grid(False, axis="y")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def throughput(result: ServeResult, title: str) -> Figure:
    """Draw throughput against latency as the batch grows, and what each token's time is made of."""
    figure, (rates, shares) = new_figure(title, columns=2)
    curve = result.curve
    unit, scale = time_unit(max(point.time_per_token_s for point in curve))
    x, y = np.array([(point.time_per_token_s * scale, point.tokens_per_s_per_gpu) for point in curve]).T
    rates.plot(x, y, color=GREY, linewidth=1)
    last_y, names = -np.inf, {key: f"limited by {name}" for key, name in _LIMITS.items()}
    for point, at in zip(curve, zip(x.tolist(), y.tolist(), strict=True), strict=True):
        style = line_style(list(_LIMITS).index(point.limited_by))
        rates.plot(
            *at,
            **style,
            markersize=7,
            fillstyle="full" if point.fits else "none",
            label=names.pop(point.limited_by, None),
        )
        if abs(at[1] - last_y) > 0.05 * y.max():  # labels any closer would touch
            rates.annotate(f"{point.batch:,}", at, (-7, 3), textcoords="offset points", ha="right", size=8)
            last_y = at[1]
    rates.legend(loc="lower right")
    rates.set(
        xlabel=f"time per token ({unit})",
        ylabel="tokens/s a GPU",
        xlim=(0, x.max() * 1.08),
        ylim=(0, y.max() * 1.1),
    )
    heading = "Throughput against latency, by batch"
    rates.set_title(heading if result.fits else f"{heading}; hollow does not fit")

    below = np.zeros(len(curve))
    for colour, (key, name) in zip(
        (*COLOURS[:3], _PALE), (*_LIMITS.items(), ("launch", "kernel launches")), strict=True
    ):
        share = np.array([100 * getattr(point, f"{key}_s") / point.time_per_token_s for point in curve])
        shares.bar([f"{point.batch:,}" for point in curve], share, bottom=below, color=colour, label=name)
        below += share
    shares.set(xlabel="batch (sequences a replica)", ylabel="share of a token's time (%)", ylim=(0, 100))
    shares.set_title("What a token waits for")
    shares.tick_params(axis="x", labelrotation=60 if len(curve) > 9 else 0)
    shares.grid(False)
    shares.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def latencies(result: RequestsResult, title: str) -> Figure:
    """Draw the share of the requests that are within each latency."""
    figure, panels = new_figure(title, columns=2)
    shown = {
        "time to the first token": (result.first_token_percentiles_s, "time_to_first_token"),
        "time for each later token": (result.per_token_percentiles_s, "time_per_token"),
    }
    for axes, (name, (times_s, key)) in zip(panels, shown.items(), strict=True):
        mean_s, low_s, high_s = (getattr(result, f"{key}{word}_s") for word in ("", "_low", "_high"))
        unit, scale = time_unit(max(times_s))
        axes.plot(np.array(times_s) * scale, PERCENTILES, color=COLOURS[0], label="requests")
        axes.axvline(mean_s * scale, color=GREY, linestyle="--", label="mean")
        axes.axvspan(
            low_s * scale, high_s * scale, color=GREY, alpha=0.12, linewidth=0, label="the mean's error band"
        )
        axes.set(xlabel=f"{name} ({unit})", ylabel="requests within it (%)", xlim=(0, None), ylim=(0, 102))
    panels[0].legend(loc="lower right")
    return figure


def tradeoff(result: RequestsResult, title: str) -> Figure:
    """Draw what each GPU serves against what each user gets, with the best layout at each point."""
    figure, [axes] = new_figure(title, size=(10.5, 4.8))
    x, y = np.array([point[:2] for point in result.curve]).T
    axes.plot(x, y, color=GREY, linewidth=1)
    for number, layout in enumerate(dict.fromkeys(point.layout for point in result.curve)):
        own = np.array([point.layout == layout for point in result.curve])
        axes.plot(x[own], y[own], linestyle="", markersize=7, label=layout, **line_style(number))
    gpus = result.prefill_gpus + result.decode_gpus + result.idle_gpus
    chosen = result.tokens_per_s_per_user, result.tokens_per_s / gpus
    axes.plot(
        *chosen, "o", markersize=14, fillstyle="none", color="black", label="the best within the limits"
    )
    axes.set(xlabel="tokens/s for each user", ylabel="tokens/s for each GPU", xlim=(0, None), ylim=(0, None))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8)
    return figure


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
