"""The charts of a resilience study: slowdowns at random moments, single failures, and a run over time."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from math import inf, nan
from textwrap import fill

import numpy as np

from rackfabric.studies.answers import grouped_bars, point_in_words
from rackfabric.studies.failures.designs import TriedDesign, best_over_time
from rackfabric.studies.failures.over_time import LongRun
from rackfabric.studies.failures.summary import TIME_USES, rough_time, slower, spares_in_words, suffers_most
from rackfabric.studies.study import Study
from rackfabric.view.chart import Axis, Bars, Chart, Label, Line, Mark, Panel, Points, Rule
from rackfabric.view.style import BLACK, COLOURS, DASHES, HATCHES, PALE_GREY, Marker, series_style
from rackfabric.view.words import counted, shortened
from rackfabric.workloads.queue.rates import PartKind

# A colour and a hatch for each of the `TIME_USES`, which all differ in grey.
_USE_STYLES = (*zip(COLOURS, HATCHES, strict=False), (BLACK, ""), (PALE_GREY, ""))
_MOST_DESIGNS = 8
_MOST_KINDS = 10
_LEAST_SLOWDOWN = 1.005  # of a single failure that gets a bar
_LEAST_LOSS = 0.0005  # of a run's time, to be named
_BAR_INCHES = 0.2
# A pattern for only some parts of a kind stays as it was written.
_PATTERNS_IN_WORDS = {
    "rack*/tray*": "a tray",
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


def failure_charts(study: Study, tried: Sequence[TriedDesign]) -> dict[str, Chart]:
    """Each title states its chart's point: for the best design, or for the one that suffers most."""
    drawn, worst = tried[:_MOST_DESIGNS], suffers_most(tried)
    names = [point_in_words(design.point, study.axes) for design in drawn]
    left_out = [counted(len(tried) - len(drawn), "more design")] if len(tried) > len(drawn) else []

    def chart(point: str, design: TriedDesign | None, panel: Panel, not_drawn: Sequence[str]) -> Chart:
        if design and len(tried) > 1:
            point += f", in the design ({shortened(point_in_words(design.point, study.axes), 60)})"
        if not_drawn:
            panel = replace(panel, title=f"Not drawn: {' and '.join(not_drawn)}")
        bars = sum(len(mark.positions) for mark in panel.marks if isinstance(mark, Bars) and mark.texts)
        least_inches = min(1.8 + 0.6 * len(panel.y.categories), 4.2) if panel.y.categories else 4.2
        return Chart(point, [panel], size_inches=(6.8, max(least_inches, 1.5 + _BAR_INCHES * bars)))

    charts = {}
    if runs := [design.long_run for design in drawn if design.long_run]:
        best, run = best_over_time(tried)
        charts["goodput"] = chart(_goodput_point(runs), None, _time_uses_panel(runs, names), left_out)
        if interval_s := run.best_checkpoint_interval_s:
            point = f"The best checkpoint interval is {rough_time(interval_s)}"
            charts["checkpoints"] = chart(point, best, _intervals_panel(runs, names, interval_s), left_out)
        spares = spares_in_words(run.spares, best.domain_noun, names_ties=False)
        point = f"Spares that pay for themselves: {spares}"
        charts["spares"] = chart(point, best, _spares_panel(run, best.domain_noun), ())

    point = f"The work cannot run in {worst.stopped_trials:,} of {counted(len(worst.trials), 'trial')}"
    if (rare := worst.percentiles[99].value) and not worst.stopped_trials:
        point = f"At the worst moment in {min(len(worst.trials), 100)}, the work is {slower(rare)}"
    charts["failures"] = chart(point, worst, _exceedance_panel(drawn, names), left_out)

    if singles := [(design, design.singles[0]) for design in drawn if design.singles]:
        design, single = max(singles, key=lambda pair: pair[1].slowdown or inf)
        effect = "stops the work" if single.slowdown is None else f"makes the work {slower(single.slowdown)}"
        point = f"At worst, losing {_kind_in_words(single.kind, [design])} {effect}"
        panel, milder = _singles_panel(drawn, names)
        left_out = [*left_out, f"{counted(milder, 'kind')} of part with less effect"] if milder else left_out
        charts["singles"] = chart(point, design, panel, left_out)
    return charts


def _exceedance_panel(designs: Sequence[TriedDesign], names: Sequence[str]) -> Panel:
    """Chart, for each slowdown, the percentage of trials that are slower than it.

    A trial that cannot run counts as infinitely slow, so the curve ends at the percentage of such trials.
    """
    # A logarithmic axis has no zero, so a curve leaves it at half a trial.
    floor = 50 / max(len(design.trials) for design in designs)
    marks: list[Mark] = []
    for number, (design, name) in enumerate(zip(designs, names, strict=True)):
        percents = 100 * (np.array(design.slowdowns) - 1)
        x = np.append(np.min(percents, initial=0), percents)
        y = np.maximum(100 * (1 - np.arange(len(x)) / len(design.trials)), floor)
        colour, dash = COLOURS[number], DASHES[number % len(DASHES)]
        marks.append(Line(shortened(name, 60), x, y, colour=colour, dash=dash, is_step=True))
        if design.stopped_trials:
            label = Label("cannot run", x[-1], y[-1], offset=(0, -7), colour=colour)
            marks.append(replace(label, align="right") if x[-1] > 0 else label)
    y_axis = Axis("share of moments that are worse (%)", is_log=True, low=1.2 * floor, high=130)
    x_axis = Axis("slowdown at a random moment (%)")
    return Panel("", x_axis, y_axis, marks, legend="shared" if len(designs) > 1 else "none")


def _singles_panel(designs: Sequence[TriedDesign], names: Sequence[str]) -> tuple[Panel, int]:
    """Chart each design's worst failure of each kind of part, and count the milder kinds left out."""
    # The failures come worst first, so reading them backwards leaves the worst of each kind.
    worst = [
        {single.kind: single.slowdown or inf for single in reversed(design.singles)} for design in designs
    ]
    most = {kind: max(each.get(kind, 1) for each in worst) for slowdowns in worst for kind in slowdowns}
    ranked = sorted(most, key=lambda kind: -most[kind])
    kinds = ([kind for kind in ranked if most[kind] >= _LEAST_SLOWDOWN] or ranked)[:_MOST_KINDS]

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
    y_axis = Axis(categories=[_kind_in_words(kind, designs) for kind in kinds])
    return Panel("", Axis("slowdown if one such part fails, at worst (%)"), y_axis, marks), len(ranked) - len(
        kinds
    )


def _kind_in_words(kind: PartKind, designs: Sequence[TriedDesign]) -> str:
    if kind == PartKind("rack*"):
        return "a " + " or ".join(sorted({design.domain_noun for design in designs}))
    words = _PATTERNS_IN_WORDS.get(kind.pattern) if kind.together == 1 else None
    return words or shortened(kind.name, 30)


def _goodput_point(runs: Sequence[LongRun]) -> str:
    least, most = (f"{pick(run.goodput for run in runs):.1%}" for pick in (min, max))
    point = f"{most if least == most else f'From {least} to {most}'} of the time is useful"
    loss, use = max(pair for run in runs for pair in zip(run.shares[1:], TIME_USES[1:], strict=True))
    return f'{point}, and the largest loss is "{use}"' if loss >= _LEAST_LOSS else point


def _time_uses_panel(runs: Sequence[LongRun], names: Sequence[str]) -> Panel:
    percents = 100 * np.array([run.shares for run in runs]).T
    starts, positions = np.cumsum(percents, axis=0) - percents, list(range(len(runs)))
    marks = [
        Bars(use, positions, lengths, starts=start, thickness=0.6, colour=colour, hatch=hatch)
        for use, lengths, start, (colour, hatch) in zip(TIME_USES, percents, starts, _USE_STYLES, strict=True)
    ]
    y_axis = Axis(categories=[fill(shortened(name, 60), 22) for name in names])
    return Panel("", Axis("share of the run (%)", high=100), y_axis, marks)


def _intervals_panel(runs: Sequence[LongRun], names: Sequence[str], best_s: float) -> Panel:
    marks: list[Mark] = []
    for number, (run, name) in enumerate(zip(runs, names, strict=True)):
        intervals_s, goodputs = np.reshape(run.intervals, (-1, 2)).T
        marks.append(Line(shortened(name, 40), intervals_s / 60, 100 * goodputs, **series_style(number)))
    marks.append(
        Rule("", best_s / 60, is_vertical=True, dash="dot", text=rough_time(best_s), text_at="bottom")
    )
    x_axis, y_axis = Axis("work between checkpoints (min)", is_log=True), Axis("goodput (%)")
    return Panel("", x_axis, y_axis, marks, legend="shared" if len(runs) > 1 else "none")


def _spares_panel(run: LongRun, rack: str) -> Panel:
    marks: list[Mark] = []
    for number, (gpus, options) in enumerate(groupby(run.spares, lambda option: option.spare_gpus_a_rack)):
        racks, shares = np.array([(option.spare_racks, option.useful_share_of_gpus) for option in options]).T
        name = f"{counted(gpus, 'spare GPU')} in each {rack}" if gpus else "no spare GPUs"
        marks.append(Line(name, racks, 100 * shares, **(style := series_style(number))))
        if len(racks) == 1:  # A guide line lets the eye compare a lone point with the curves.
            marks.append(Rule("", 100 * shares[0], colour=style["colour"], dash="dot", follows=name))
    for verdict, name in (("best", "the best"), ("tie", "a tie with it")):
        if own := [(o.spare_racks, 100 * o.useful_share_of_gpus) for o in run.spares if o.verdict == verdict]:
            x, y = zip(*own, strict=True)
            marker: Marker = "circle" if verdict == "best" else "square"
            marks.append(Points(name, x, y, colour=BLACK, marker=marker, marker_size=11, is_hollow=True))
    x_axis = Axis(f"spare {rack}s, beside the {run.racks_in_use:,} in use", unit="count")
    return Panel("", x_axis, Axis("useful share of all GPUs bought (%)"), marks)
