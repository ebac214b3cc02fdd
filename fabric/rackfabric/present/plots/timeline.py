"""Figures of a run over time."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from rackfabric.base.arrays import Floats
from rackfabric.base.units import format_time
from rackfabric.engine.timeline import JobRun, TaskRun, Timeline
from rackfabric.engine.usage import OverTime
from rackfabric.jobs.tasks import Collective
from rackfabric.present.plots import style
from rackfabric.topology.cluster import Fault
from rackfabric.topology.wiring import TIERS

_MOST_ROWS = 32
_MOST_JOBS = 8
Lanes = Sequence[Sequence[TaskRun]]


def gantt_and_utilization(
    jobs: Sequence[tuple[str, Lanes]], used: OverTime, faults: Sequence[Fault], title: str
) -> Figure:
    each = max(_MOST_ROWS // len(jobs), 1)
    rows = [(name if k == 0 else "", lane) for name, lanes in jobs for k, lane in enumerate(lanes[:each])][
        :_MOST_ROWS
    ]
    height = 0.7 + 0.3 * len(rows)
    figure, (gantt, below) = style.new_figure(title, rows=2, size=(10.5, 3.6 + height))
    gantt.get_gridspec().set_height_ratios([height, 2.3])  # type: ignore[union-attr]
    end_s = float(used.edges_s[-1])
    unit, scale = style.time_unit(end_s)
    _gantt(gantt, rows, scale, end_s)
    hidden = sum(len(lanes) for _, lanes in jobs) - len(rows)
    gantt.set_xlabel(f"time ({unit})")
    gantt.set_title("Steps" + (f" ({hidden:,} more rows are in trace.json)" if hidden else ""))

    for tier, peak in used.peak.items():
        colour = style.COLOURS[TIERS.index(tier)]
        below.stairs(
            peak * 100,
            used.edges_s * scale,
            color=colour,
            linewidth=1.8,
            label=f"{tier}, busiest link",
            baseline=None,
        )
        below.stairs(
            used.mean[tier] * 100,
            used.edges_s * scale,
            color=colour,
            alpha=0.22,
            fill=True,
            label=f"{tier}, mean",
        )
    below.set(
        title="Link utilization", xlabel=f"time ({unit})", ylabel="payload (% of raw rate)", ylim=(0, 105)
    )
    for number, fault in enumerate(fault for fault in faults[:_MOST_JOBS] if fault.at_s < end_s):
        span = fault.at_s * scale, min(fault.repair_s, end_s) * scale
        text = f"{style.label(fault.name, 24)} " + (f"at {fault.factor:.0%}" if fault.factor else "dead")
        dashes = ("--", ":", "-.")[number % 3]
        below.plot(np.repeat(span, 2), [0, 102, 102, 0], dashes, color=style.COLOURS[3], label=text)
    if used.peak:
        below.legend(loc="upper left", bbox_to_anchor=(1, 1))
    for axes in (gantt, below):
        axes.set_xlim(0, end_s * scale or 1)
    return figure


def _kind(run: TaskRun) -> str:
    work = run.task.work
    return work.name if isinstance(work, Collective) else "traffic" if run.plan else "compute"


def _gantt(axes: Axes, rows: Sequence[tuple[str, Sequence[TaskRun]]], scale: float, end_s: float) -> None:
    colours = {"compute": "#B4BCC5"}
    for row, (_, lane) in enumerate(rows):
        spans, names = defaultdict(list), defaultdict(list)
        for run in lane:
            kind, time_s = _kind(run), run.end_s - run.start_s
            colours.setdefault(kind, style.COLOURS[(5, 1, 2, 4, 3, 7, 0)[(len(colours) - 1) % 7]])
            spans[kind].append((run.start_s * scale, time_s * scale))
            name = style.label(run.task.name, 30)
            names[kind].append(f"{name}: {format_time(time_s)}, from {format_time(run.start_s)}")
            if time_s > end_s * (len(name) + 1) / 125:
                axes.text((run.start_s + time_s / 2) * scale, row, name, ha="center", va="center", size=8)
        for kind, bars in spans.items():
            drawn = axes.broken_barh(
                bars,
                (row - 0.4, 0.8),
                facecolor=colours[kind],
                edgecolor="white",
                linewidth=0.6 * (len(lane) < 120),
                label=kind,
            )
            style.name_points(drawn, names[kind])
    axes.set_yticks(range(len(rows)), [style.label(name, 24) for name, _ in rows])
    axes.set_ylim(len(rows) - 0.45, -0.55)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="y", visible=False)
    shown = {_kind(run) for _, lane in rows for run in lane}
    axes.legend(
        handles=[Patch(color=c, label=k) for k, c in colours.items() if k in shown],
        loc="upper left",
        bbox_to_anchor=(1, 1),
    )


def _flow_times_s(job: JobRun) -> tuple[Floats, Floats]:
    """Return the completion times of a job's flows, and how many flows took each."""
    times_s, counts = [np.zeros(0)], [np.zeros(0)]
    for phase_run in (phase_run for run in job.tasks for phase_run in run.phases):
        if phase_run.finish_s is not None:
            times_s.append(phase_run.finish_s - phase_run.start_s)
            counts.append(np.ones(len(phase_run.finish_s)))
            continue
        times_s.append(np.array([phase_run.end_s - phase_run.start_s]))
        counts.append(np.array([phase_run.load.phase.flows]))
    return np.concatenate(times_s), np.concatenate(counts)


def completion_times(timeline: Timeline, title: str) -> Figure:
    figure, (axes,) = style.new_figure(f"Flow completion times: {title}", size=(9, 4.6))
    jobs = [(job.job.name, *_flow_times_s(job)) for job in timeline.jobs[:_MOST_JOBS]]
    longest_s = max(times_s.max(initial=0) for _, times_s, _ in jobs)
    unit, scale = style.time_unit(longest_s)
    share = np.linspace(0, 1, 1001)
    for number, (name, times_s, counts) in enumerate(jobs):
        if len(times_s):
            quantiles = np.quantile(times_s, share, weights=counts, method="inverted_cdf") * scale
            text = f"{style.label(name, 30)}: {counts.sum():,.0f} flows"
            axes.plot(
                quantiles,
                share * 100,
                label=text,
                markevery=[500, 990],
                linewidth=1.8,
                **style.line_style(number),
            )
    axes.set(
        xlabel=f"time in transfer ({unit})",
        ylabel="flows finished (%)",
        xlim=(0, longest_s * scale * 1.05 or 1),
    )
    axes.set_title(
        "Markers: median and 99th percentile. Paced flows all end together."
        if longest_s
        else "No data crossed the network."
    )
    if longest_s:
        figure.legend(loc="outside right center")
    return figure
