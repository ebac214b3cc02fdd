"""The figure of failure trials: how often each slowdown is passed, and the worst single failures."""

from collections import defaultdict

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from rackfabric.present.plots import style
from rackfabric.present.studies.shared import named
from rackfabric.studies.failures.resilience import ResilienceResult
from rackfabric.studies.study import Row, Study

_MOST_DESIGNS = 8
_MOST_KINDS = 10
_DASHES = ("-", "--", "-.", ":")


def failure_figure(study: Study, result: ResilienceResult, title: str) -> Figure:
    trials, singles = _by_design(study, result.trials), _by_design(study, result.singles)
    designs = list(trials)[:_MOST_DESIGNS]
    figure, panels = style.new_figure(title, 1 + bool(singles), size=(12 if singles else 8.5, 5))
    for number, design in enumerate(designs):
        _exceedance(panels[0], trials[design], design, number)
    if singles:
        _singles(panels[1], [singles.get(design, []) for design in designs])
    if len(trials) > 1:
        more = len(trials) - len(designs)
        panels[0].legend(title=f"{more} more not drawn" * bool(more), frameon=True, framealpha=0.85)
    return figure


def _by_design(study: Study, rows: list[Row]) -> dict[str, list[Row]]:
    found = defaultdict(list)
    for row in rows:
        found[named(row, study.axes)].append(row)
    return dict(found)


def _exceedance(axes: Axes, trials: list[Row], design: str, number: int) -> None:
    """A trial that cannot run is slower than any, so its share is where the curve ends."""
    slower = 100 * (np.sort([row["slowdown"] for row in trials if row["slowdown"] is not None]) - 1)
    x = np.append(np.min(slower, initial=0), slower)
    floor = 50 / len(trials)
    share = np.maximum(100 * (1 - np.arange(len(x)) / len(trials)), floor)
    look = {"color": style.line_style(number)["color"], "linestyle": _DASHES[number % len(_DASHES)]}
    axes.step(x, share, where="post", label=style.label(design, 60), **look)
    if len(slower) < len(trials):
        axes.annotate("cannot run", (x[-1], share[-1]), size=8, ha="right", va="top", color=look["color"])
    axes.set_yscale("log")
    axes.set_ylim(floor * 1.2, 130)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.yaxis.set_minor_formatter(FuncFormatter(lambda *_: ""))
    axes.set_xlabel("extra time over that with nothing down (%)")
    axes.set_ylabel("share of moments that are worse (%)")
    axes.set_title("At a random moment")


def _singles(axes: Axes, designs: list[list[Row]]) -> None:
    worst = [{row["kind"]: row["slowdown"] for row in reversed(rows)} for rows in designs]
    kinds = sorted(
        dict.fromkeys(kind for own in worst for kind in own),
        key=lambda kind: -max(own.get(kind, 1) or np.inf for own in worst),
    )[:_MOST_KINDS]
    height = 0.8 / len(designs)
    for number, own in enumerate(worst):
        places = np.arange(len(kinds)) + (number + 0.5) * height - 0.4
        slower = [100 * ((own.get(kind) or 1) - 1) for kind in kinds]
        look = {"color": style.line_style(number)["color"], "hatch": ("", "//", "..", "xx")[number % 4]}
        bars = axes.barh(places, slower, height, edgecolor="white", **look)
        texts = [
            "" if k not in own else f"{s:.1f}" if own[k] else "cannot run"
            for k, s in zip(kinds, slower, strict=True)
        ]
        axes.bar_label(bars, texts, size=7.5 if len(designs) < 4 else 6, padding=2)
    axes.set_yticks(range(len(kinds)), [style.label(kind, 30) for kind in kinds])
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.grid(axis="y", visible=False)
    axes.set_xlabel("extra time over that with nothing down (%)")
    axes.set_title("The worst single failure of each kind")
