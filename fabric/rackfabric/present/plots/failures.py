"""The figure of failure trials: how often each slowdown is exceeded, and the worst single failures."""

from collections import defaultdict
from itertools import groupby
from textwrap import fill

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from rackfabric.present.plots import style
from rackfabric.present.studies.goodput import USES, best_design
from rackfabric.present.studies.shared import named
from rackfabric.results import Row
from rackfabric.studies.failures.resilience import ResilienceResult
from rackfabric.studies.study import Study
from rackfabric.topology.words import parts_in_words

_MOST_DESIGNS = 8
_MOST_KINDS = 10
_DASHES = ("-", "--", "-.", ":")


def failure_figure(study: Study, result: ResilienceResult, title: str) -> Figure:
    trials, singles = _by_design(study, result.trials), _by_design(study, result.singles)
    designs = list(trials)[:_MOST_DESIGNS]
    columns, width = (2, 12) if singles else (1, 8.5)
    figure, panels = style.new_figure(title, columns, size=(width, 5))
    for number, design in enumerate(designs):
        _exceedance(panels[0], trials[design], design, number)
    if singles:
        _single_failures(panels[1], [singles.get(design, []) for design in designs])
    if len(trials) > 1:
        hidden = len(trials) - len(designs)
        panels[0].legend(title=f"{hidden} more not drawn" if hidden else "", frameon=True, framealpha=0.85)
    return figure


def goodput_figure(study: Study, result: ResilienceResult, title: str) -> Figure:
    """Draw where each design's time goes, its goodput by checkpoint interval, and the best one's spares."""
    rows = [row for row in result.rows if row.get("goodput") is not None][:_MOST_DESIGNS]
    figure, (uses, intervals, spares) = style.new_figure(title, 3, size=(14, 4.8))
    names, left = [named(row, study.axes) for row in rows], np.zeros(len(rows))
    for number, (key, words) in enumerate(USES.items()):
        shares = np.array([100 * row[key] for row in rows])
        uses.barh(range(len(rows)), shares, 0.6, left=left, label=words, color=style.COLOURS[number])
        left += shares
    uses.set_yticks(range(len(rows)), [fill(style.label(name, 60), 22) for name in names])
    uses.set(xlabel="share of the run (%)", title="Where the time goes", ylim=(len(rows) + 0.2, -0.5))
    uses.grid(axis="y", visible=False)
    uses.legend(ncols=3, loc="lower left")

    curves = _by_design(study, result.intervals)
    for number, name in enumerate(names):
        points = np.array([(row["checkpoint_interval_s"] / 60, 100 * row["goodput"]) for row in curves[name]])
        intervals.semilogx(*points.T, label=style.label(name, 40), **style.line_style(number))
    intervals.xaxis.set_major_formatter("{x:g}")
    intervals.set(
        xlabel="work between checkpoints (min)", ylabel="goodput (%)", title="How often to checkpoint"
    )
    if len(rows) > 1:
        intervals.legend()

    best = named(best_design(rows), study.axes)
    options = _by_design(study, result.spares)[best]
    for number, (gpus, group) in enumerate(groupby(options, lambda row: row["spare_gpus_a_rack"])):
        points = np.array([(row["spare_racks"], 100 * row["useful_share_of_gpus"]) for row in group])
        spares.plot(*points.T, label=f"{gpus} spare GPUs a rack", **style.line_style(number))
    spares.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    spares.set(xlabel="spare racks", ylabel="useful share of all GPUs bought (%)", title="Which spares pay")
    spares.legend(title=style.label(best, 40) * (len(rows) > 1))
    return figure


def _by_design(study: Study, rows: list[Row]) -> dict[str, list[Row]]:
    found = defaultdict(list)
    for row in rows:
        found[named(row, study.axes)].append(row)
    return dict(found)


def _exceedance(axes: Axes, trials: list[Row], design: str, number: int) -> None:
    """Draw, for each slowdown, the percentage of trials that are slower than it.

    A trial that cannot run counts as infinitely slow, so the curve ends at the percentage of such trials.
    """
    slower = 100 * (np.sort([row["slowdown"] for row in trials if row["slowdown"] is not None]) - 1)
    x = np.append(np.min(slower, initial=0), slower)
    floor = 50 / len(trials)  # half a trial stands for none, which a log axis cannot show
    share = np.maximum(100 * (1 - np.arange(len(x)) / len(trials)), floor)
    look = {"color": style.line_style(number)["color"], "linestyle": _DASHES[number % len(_DASHES)]}
    axes.step(x, share, where="post", label=style.label(design, 60), **look)
    if len(slower) < len(trials):
        axes.annotate("cannot run", (x[-1], share[-1]), size=8, ha="right", va="top", color=look["color"])
    axes.set_yscale("log")
    axes.set_ylim(floor * 1.2, 130)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.yaxis.set_minor_formatter(FuncFormatter(lambda *_: ""))
    axes.set_xlabel("slowdown against a healthy cluster (%)")
    axes.set_ylabel("share of moments that are worse (%)")
    axes.set_title("At a random moment")


def _single_failures(axes: Axes, designs: list[list[Row]]) -> None:
    """Draw a bar for each design's worst failure of each kind of part."""
    # The rows come worst first, so reading them backwards leaves the worst of each kind.
    # A slowdown of None means that the work cannot run.
    worst = [{row["kind"]: row["slowdown"] for row in reversed(rows)} for rows in designs]
    kinds = sorted(
        dict.fromkeys(kind for slowdowns in worst for kind in slowdowns),
        key=lambda kind: -max(slowdowns.get(kind, 1) or np.inf for slowdowns in worst),
    )[:_MOST_KINDS]
    height = 0.8 / len(designs)
    for number, slowdowns in enumerate(worst):
        places = np.arange(len(kinds)) + (number + 0.5) * height - 0.4
        slower = [round(100 * ((slowdowns.get(kind) or 1) - 1), 9) + 0.0 for kind in kinds]
        look = {"color": style.line_style(number)["color"], "hatch": ("", "//", "..", "xx")[number % 4]}
        bars = axes.barh(places, slower, height, edgecolor="white", **look)
        texts = [_bar_text(slowdowns, kind) for kind in kinds]
        axes.bar_label(bars, texts, size=7.5 if len(designs) < 4 else 6, padding=2)
    axes.set_yticks(range(len(kinds)), [style.label(parts_in_words(kind), 30) for kind in kinds])
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.grid(axis="y", visible=False)
    axes.set_xlabel("slowdown against a healthy cluster (%)")
    axes.set_title("The worst single failure of each kind")


def _bar_text(slowdowns: dict[str, float | None], kind: str) -> str:
    if kind not in slowdowns:
        return ""
    slowdown = slowdowns[kind]
    return "cannot run" if slowdown is None else f"{100 * (slowdown - 1):z.1f}%"
