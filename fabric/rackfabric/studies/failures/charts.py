"""The charts of a resilience study: slowdowns at random moments, single failures, and a run over time."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, groupby
from math import inf, nan
from textwrap import fill

import numpy as np

from rackfabric.studies.answers import grouped_bars, point_in_words
from rackfabric.studies.failures.designs import TriedDesign, best_over_time
from rackfabric.studies.failures.over_time import LongRun
from rackfabric.studies.study import Study
from rackfabric.view.chart import Axis, Bars, Chart, Label, Line, Mark, Panel, Points
from rackfabric.view.style import BLACK, COLOURS, DASHES, HATCHES, Marker, series_style
from rackfabric.view.words import counted, shortened
from rackfabric.workloads.queue.rates import PartKind

# The fields of `TimeShares`, in words.
TIME_USES = ("useful", "slowed", "checkpoints", "lost work", "restarts", "waiting for parts")
_MOST_DESIGNS = 8
_MOST_KINDS = 10
_LEAST_SLOWDOWN = 1.005  # of a single failure that gets a bar
_BAR_INCHES = 0.2
_SLOWDOWN_LABEL = "slowdown against a healthy cluster (%)"
# A pattern for only some parts of a kind stays as it was written.
_PATTERNS_IN_WORDS = {
    "rack*": "a rack",
    "rack*/gpu*": "a GPU",
    "rack*/gpu*/nic*": "a NIC",
    "rack*/gpu*/link*": "a scale-up cable",
    "scale-up-links": "a scale-up cable",
    "scale-out-links": "a scale-out cable",
    "rack*/switch*": "a scale-up switch",
    "rack*/switch-tray*": "a switch tray",
    "plane*": "a plane",
    "plane*/leaf*": "a leaf switch",
    "plane*/spine*": "a spine switch",
    "plane*/core*": "a core switch",
    "plane*/border*": "a border switch",
}


def failure_charts(study: Study, tried: Sequence[TriedDesign], title: str) -> dict[str, Chart]:
    """The first chart takes the study's `title`, and each of the others that of its panel."""
    axes, drawn, panels = study.axes, tried[:_MOST_DESIGNS], {}
    names = [point_in_words(design.point, axes) for design in drawn]
    key = [f"{len(tried) - len(drawn)} more not drawn"] if len(tried) > len(drawn) else []
    if runs := [design.long_run for design in drawn if design.long_run]:
        best, best_run = best_over_time(tried)
        whose = [f"for {shortened(point_in_words(best.point, axes), 40)}"] if len(tried) > 1 else []
        panels["goodput"] = _time_uses_panel(runs, names)
        panels["checkpoints"] = _intervals_panel(runs, names, key)
        panels["spares"] = _spares_panel(best_run, whose)
    panels["failures"] = _exceedance_panel(drawn, names, key)
    if any(design.singles for design in drawn):
        panels["singles"] = _singles_panel(drawn, names)
    first = next(name for name in (*study.heading.plots, *panels) if name in panels)
    charts = {}
    for name, panel in panels.items():
        bars = len(panel.y.categories) * len(drawn) if name == "singles" else 0
        size_inches = 6.8, max(4.2, 1.5 + _BAR_INCHES * bars)
        heading, shown = (title, panel) if name == first else (panel.title, replace(panel, title=""))
        charts[name] = Chart(heading, [shown], size_inches=size_inches)
    return charts


def _exceedance_panel(designs: Sequence[TriedDesign], names: Sequence[str], key: Sequence[str]) -> Panel:
    """Chart, for each slowdown, the percentage of trials that are slower than it.

    A trial that cannot run counts as infinitely slow, so the curve ends at the percentage of such trials.
    """
    trials = len(designs[0].trials)
    floor = 50 / trials  # A logarithmic axis has no zero, so a curve leaves it at half a trial.
    marks: list[Mark] = []
    for number, (design, name) in enumerate(zip(designs, names, strict=True)):
        slower = 100 * (np.array(design.slowdowns) - 1)
        x = np.append(np.min(slower, initial=0), slower)
        y = np.maximum(100 * (1 - np.arange(len(x)) / trials), floor)
        colour, dash = COLOURS[number], DASHES[number % len(DASHES)]
        marks.append(Line(shortened(name, 60), x, y, colour=colour, dash=dash, is_step=True))
        if design.stopped_trials:
            label = Label("cannot run", x[-1], y[-1], offset=(0, -7), colour=colour)
            marks.append(replace(label, align="right") if x[-1] > 0 else label)
    y_axis = Axis("share of moments that are worse (%)", is_log=True, low=1.2 * floor, high=130)
    title, x_axis = "The slowdown at a random moment", Axis(_SLOWDOWN_LABEL)
    return Panel(title, x_axis, y_axis, marks, legend="shared" if len(designs) > 1 else "none", key=key)


def _singles_panel(designs: Sequence[TriedDesign], names: Sequence[str]) -> Panel:
    """Chart each design's worst failure of each kind of part. One that stops the work has no bar."""
    # The failures come worst first, so reading them backwards leaves the worst of each kind.
    worst = [
        {single.kind: single.slowdown or inf for single in reversed(design.singles)} for design in designs
    ]
    most = {kind: max(each.get(kind, 1) for each in worst) for slowdowns in worst for kind in slowdowns}
    ranked = sorted(most, key=lambda kind: -most[kind])
    kinds = ([kind for kind in ranked if most[kind] >= _LEAST_SLOWDOWN] or ranked)[:_MOST_KINDS]
    key = [f"not drawn: {counted(len(ranked) - len(kinds), 'milder kind')}"] if ranked != kinds else []

    def bar(slowdown: float | None) -> tuple[float, str]:
        if slowdown is None:  # The design has no such part.
            return nan, ""
        if slowdown == inf:
            return nan, "cannot run"
        return round(100 * (slowdown - 1), 9) + 0.0, f"{100 * (slowdown - 1):z.1f}%"

    marks = []
    for number, slowdowns in enumerate(worst):
        lengths, texts = zip(*(bar(slowdowns.get(kind)) for kind in kinds), strict=True)
        name = shortened(names[number], 60) if len(designs) > 1 else ""
        marks.append(grouped_bars(name, number, len(designs), lengths, texts=texts))
    y_axis = Axis(categories=list(map(_kind_in_words, kinds)))
    return Panel("The worst single failure of each kind", Axis(_SLOWDOWN_LABEL), y_axis, marks, key=key)


def _kind_in_words(kind: PartKind) -> str:
    words = _PATTERNS_IN_WORDS.get(kind.pattern) if kind.together == 1 else None
    return words or shortened(kind.name, 30)


def _time_uses_panel(runs: Sequence[LongRun], names: Sequence[str]) -> Panel:
    percents = 100 * np.array([run.shares for run in runs]).T
    starts, positions = np.cumsum(percents, axis=0) - percents, list(range(len(runs)))
    marks = [
        Bars(use, positions, lengths, starts=start, thickness=0.6, colour=colour, hatch=hatch)
        for use, lengths, start, colour, hatch in zip(TIME_USES, percents, starts, COLOURS, cycle(HATCHES))
    ]
    y_axis = Axis(categories=[fill(shortened(name, 60), 22) for name in names])
    return Panel("Where the time goes", Axis("share of the run (%)", high=100), y_axis, marks)


def _intervals_panel(runs: Sequence[LongRun], names: Sequence[str], key: Sequence[str]) -> Panel:
    marks = []
    for number, (run, name) in enumerate(zip(runs, names, strict=True)):
        intervals_s, goodputs = np.array(run.intervals).T
        marks.append(Line(shortened(name, 40), intervals_s / 60, 100 * goodputs, **series_style(number)))
    x_axis, y_axis = Axis("work between checkpoints (min)", is_log=True), Axis("goodput (%)")
    title = "How often to checkpoint"
    return Panel(title, x_axis, y_axis, marks, legend="shared" if len(runs) > 1 else "none", key=key)


def _spares_panel(run: LongRun, key: Sequence[str]) -> Panel:
    marks: list[Mark] = []
    for number, (gpus, options) in enumerate(groupby(run.spares, lambda option: option.spare_gpus_a_rack)):
        racks, shares = np.array([(option.spare_racks, option.useful_share_of_gpus) for option in options]).T
        marks.append(Line(f"{gpus} spare GPUs a rack", racks, 100 * shares, **series_style(number)))
    for verdict, name in (("best", "the best"), ("tie", "a tie with it")):
        if own := [(o.spare_racks, 100 * o.useful_share_of_gpus) for o in run.spares if o.verdict == verdict]:
            x, y = zip(*own, strict=True)
            marker: Marker = "circle" if verdict == "best" else "square"
            marks.append(Points(name, x, y, colour=BLACK, marker=marker, marker_size=11, is_hollow=True))
    x_axis, y_axis = Axis("spare racks", unit="count"), Axis("useful share of all GPUs bought (%)")
    return Panel("Which spares pay", x_axis, y_axis, marks, key=key)
