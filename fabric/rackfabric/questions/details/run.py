"""A run in detail: charts of its steps, links and flows, and files of every link, rank and step."""

from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from functools import cached_property
from heapq import heappop, heappush
from itertools import cycle
from typing import Any

import numpy as np

from rackfabric.base import limits
from rackfabric.base.arrays import Floats
from rackfabric.base.files.write import json_text
from rackfabric.base.units import format_time
from rackfabric.engine import usage
from rackfabric.engine.timeline import JobRun, TaskRun, Timeline, gpu_finish_s
from rackfabric.engine.usage import OverTime, TierUsage
from rackfabric.jobs.tasks import Collective
from rackfabric.questions.details.load_map import load_map
from rackfabric.topology.cluster import Cluster, Fault
from rackfabric.topology.wiring import TIERS
from rackfabric.view import style
from rackfabric.view.answer import Columns
from rackfabric.view.chart import Area, Axis, Bars, Chart, Label, Line, Mark, Panel, Points, Spans
from rackfabric.view.detail import Detail
from rackfabric.view.style import BLUE, GREEN, ORANGE, PINK, RED, SKY_BLUE, YELLOW
from rackfabric.view.words import counted, shortened, time_unit

_MOST_ROWS = 32
_MOST_JOBS = 8
_MOST_POINTS = 1000  # of a distribution
_TIER_COLOURS = dict(zip(TIERS, style.COLOURS, strict=False))
_TRANSFER_COLOURS = SKY_BLUE, ORANGE, GREEN, PINK, RED, YELLOW, BLUE
_FAULT_DASHES: tuple[style.Dash, ...] = ("dash", "dot", "dashdot")
_UTILIZATION = "payload (% of raw rate)"


class RunDetails:
    """Builds the parts of an `Answer` that come from a timeline. `not_drawn` are names of tasks."""

    def __init__(
        self, cluster: Cluster, timeline: Timeline, title: str, detail: Detail, not_drawn: Container[str] = ()
    ) -> None:
        self._cluster, self._timeline, self._title = cluster, timeline, title
        self._detail, self._not_drawn = detail, not_drawn

    @cached_property
    def _usage(self) -> usage.LinkUsage:
        return usage.LinkUsage(self._cluster, self._timeline)

    @cached_property
    def _over_time(self) -> usage.OverTime:
        return self._usage.over_time()

    def charts(self) -> dict[str, Callable[[], Chart]]:
        """Return the charts for `Detail.build`."""
        timeline, title = self._timeline, self._title
        return {
            "timeline": lambda: _timeline_chart(timeline, self._over_time, title, self._not_drawn),
            "links": lambda: _links_chart(self._usage.by_tier(), title),
            "flows": lambda: _flows_chart(timeline, title),
        }

    def files(self) -> dict[str, str | Columns]:
        """Return the files for `--out`, or none if they are not wanted."""
        if not self._detail.files:
            return {}
        return {"links.csv": self._links(), "ranks.csv": self._ranks(), "trace.json": self._trace()}

    def load_maps(self, is_timed: bool = True) -> list[dict[str, Any]]:
        """Return the report's map, if it is wanted. It shows the run moment by moment if it `is_timed`."""
        return [load_map(self._cluster, self._timeline, self._title, is_timed)] if self._detail.files else []

    def _links(self) -> Columns:
        cluster, wiring = self._cluster, self._cluster.wiring
        link_bytes = usage.link_bytes(cluster, self._timeline.sent)
        utilization = usage.utilization(cluster, link_bytes, self._timeline.end_s)
        link = np.arange(len(link_bytes))
        if len(link) > limits.MAX_WRITTEN_LINKS:
            link = np.sort(np.argsort(-utilization, kind="stable")[: limits.MAX_WRITTEN_LINKS])
        bundle, names = wiring.links.bundle[link], np.array(wiring.node_names, dtype=object)
        capacity_bytes_per_s = wiring.links.rate_bytes_per_s[link] * cluster.link_health[link]
        return {
            "link": wiring.link_names(link),
            "source": names[wiring.bundles.source[bundle]].tolist(),
            "target": names[wiring.bundles.target[bundle]].tolist(),
            "tier": np.array(TIERS, dtype=object)[wiring.link_tier[link]].tolist(),
            "capacity_bytes_per_s": capacity_bytes_per_s.tolist(),
            "bytes": link_bytes[link].tolist(),
            "utilization": utilization[link].tolist(),
        }

    def _ranks(self) -> Columns:
        columns: dict[str, list[Any]] = {"job": [], "rank": [], "gpu": [], "finish_s": []}
        for run in self._timeline.jobs:
            gpus = run.job.gpus.tolist()
            columns["job"] += [run.job.name] * len(gpus)
            columns["rank"] += range(len(gpus))
            columns["gpu"] += map(self._cluster.wiring.node_name, gpus)
            columns["finish_s"] += gpu_finish_s(run, self._cluster.gpus)[gpus].tolist()
        return columns

    def _trace(self) -> str:
        """Return the Trace Event format, in us: a process for each job, and counters for the tiers."""
        events: list[dict[str, Any]] = [_process_event(1, "link utilization")]
        for process, job in enumerate(self._timeline.jobs, start=2):
            events.append(_process_event(process, job.job.name))
            for thread, lane in enumerate(_lanes(job), start=1):
                ids = {"pid": process, "tid": thread}
                events.append({"ph": "M", "name": "thread_name", **ids, "args": {"name": f"lane {thread}"}})
                events += [_task_event(run) | ids for run in lane]
        for tier, peaks in self._over_time.peak.items():
            for time_s, peak in zip(self._over_time.edges_s.tolist(), [*peaks.tolist(), 0.0], strict=True):
                counter = {"busiest link": peak}
                events.append({"ph": "C", "name": tier, "pid": 1, "ts": time_s * 1e6, "args": counter})
        return json_text({"displayTimeUnit": "ms", "traceEvents": events})


def _process_event(number: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": "process_name", "pid": number, "args": {"name": name}}


def _task_event(run: TaskRun) -> dict[str, Any]:
    # Whole nanoseconds, as Perfetto keeps them, so that rounding cannot make neighbours overlap.
    start_ns, end_ns = round(run.start_s * 1e9), round(run.end_s * 1e9)
    return {
        "ph": "X",
        "name": run.task.name,
        "cat": "communication" if run.plan else "compute",
        "ts": start_ns / 1e3,
        "dur": (end_ns - start_ns) / 1e3,
        "args": {"algorithm": run.plan.algorithm, "sharing": run.plan.sharing} if run.plan else {},
    }


def _lanes(job: JobRun, left_out: Container[str] = ()) -> list[list[TaskRun]]:
    """Return a job's tasks in rows in which none overlap, each task in the first row with room."""
    rows: list[list[TaskRun]] = []
    busy: list[tuple[float, int]] = []  # a heap of rows by the end of their last task
    free: list[int] = []  # a heap of rows that have room
    shown = (run for run in job.tasks if run.task.name not in left_out)
    for run in sorted(shown, key=lambda run: (run.start_s, run.end_s)):
        while busy and busy[0][0] <= run.start_s:
            heappush(free, heappop(busy)[1])
        if not free:
            free.append(len(rows))
            rows.append([])
        row = heappop(free)
        rows[row].append(run)
        heappush(busy, (run.end_s, row))
    return rows


def _timeline_chart(timeline: Timeline, used: OverTime, title: str, not_drawn: Container[str]) -> Chart:
    """Return a Gantt chart of the steps, above the utilization of each tier."""
    jobs = [(run, _lanes(run, not_drawn)) for run in _last_to_end(timeline, _MOST_ROWS)]
    jobs = [(run, own or [[]] if run.failure else own) for run, own in jobs]
    rows_per_job = _MOST_ROWS // len(jobs)
    rows = [(None if k else run, lane) for run, own in jobs for k, lane in enumerate(own[:rows_per_job])]
    hidden = sum(len(own) for _, own in jobs) - len(rows)
    end_s = float(used.edges_s[-1])
    unit, scale = time_unit(end_s)
    time_axis = Axis(f"time ({unit})", low=0, high=end_s * scale or 1)
    height = 0.7 + 0.3 * len(rows)
    names = Axis(categories=[shortened(run.job.name, 24) if run else "" for run, _ in rows])
    heading = f"Steps ({hidden:,} more rows are in trace.json)" if hidden else "Steps"
    if len(jobs) < len(timeline.jobs):
        heading = f"Steps of the last {len(jobs)} jobs to end (trace.json has all {len(timeline.jobs):,})"
    spans = _step_spans([lane for _, lane in rows], scale)
    if stopped := {row: run for row, (run, _) in enumerate(rows) if run and run.failure}:
        spans.append(_stopped_spans(stopped, end_s, scale))
    steps = Panel(heading, time_axis, names, spans, height=height)
    marks = [*_utilization_marks(used, scale), *_fault_marks(timeline.faults, end_s, scale)]
    percent = Axis(_UTILIZATION, low=0, high=105)
    links = Panel("Link utilization", time_axis, percent, marks, height=2.0)
    point = f"the last step ends at {format_time(max(run.last_task_end_s for run in timeline.jobs))}"
    if count := sum(1 for run in timeline.jobs if run.failure):
        point = f"a fault stops {counted(count, 'job')}, and {point}"
    return Chart(f"{title}: {point}", [steps, links], columns=1, size_inches=(7.5, 3.3 + height))


def _last_to_end(timeline: Timeline, most: int) -> list[JobRun]:
    """Return at most so many of the jobs, those that end last, in their own order."""
    latest = np.argsort([-run.end_s for run in timeline.jobs], kind="stable")[:most]
    return [timeline.jobs[number] for number in sorted(latest)]


def _step_spans(rows: Sequence[Sequence[TaskRun]], scale: float) -> list[Mark]:
    by_kind: dict[str, list[tuple[int, TaskRun]]] = defaultdict(list, compute=[])
    for row, lane in enumerate(rows):
        for run in lane:
            work = run.task.work
            kind = work.name if isinstance(work, Collective) else "traffic" if run.plan else "compute"
            by_kind[kind].append((row, run))
    return [
        Spans(
            kind,
            [row for row, _ in runs],
            [run.start_s * scale for _, run in runs],
            [run.time_s * scale for _, run in runs],
            per_second=scale,
            colour=_TRANSFER_COLOURS[(number - 1) % len(_TRANSFER_COLOURS)] if number else style.PALE_GREY,
            texts=[shortened(run.task.name, 30) for _, run in runs],
        )
        for number, (kind, runs) in enumerate(by_kind.items())
        if runs
    ]


def _stopped_spans(rows: Mapping[int, JobRun], end_s: float, scale: float) -> Spans:
    """Mark each stopped job from the end of its last whole step, to its stop or the chart's edge."""
    runs = rows.values()
    return Spans(
        "lost to a fault",
        list(rows),
        [run.last_task_end_s * scale for run in runs],
        [(min(run.end_s, end_s) - run.last_task_end_s) * scale for run in runs],
        per_second=scale,
        colour=RED,
        texts=[f"stopped at {format_time(run.end_s)}" for run in runs],
    )


def _utilization_marks(used: OverTime, scale: float) -> list[Mark]:
    marks: list[Mark] = []
    edges, floor = used.edges_s * scale, np.zeros(len(used.edges_s))
    for tier, dash in zip(used.peak, cycle(style.DASHES)):
        colour = _TIER_COLOURS[tier]
        # A step line needs a value at the last edge too.
        peak, mean = (100 * np.concatenate((v, v[-1:])) for v in (used.peak[tier], used.mean[tier]))
        name = f"{tier}, busiest link"
        marks.append(Line(name, edges, peak, colour=colour, dash=dash, width=1.8, is_step=True))
        marks.append(Area("mean", edges, floor, mean, colour=colour, is_step=True, follows=name))
    return marks


def _fault_marks(faults: Sequence[Fault], end_s: float, scale: float) -> list[Mark]:
    """Outline the time for which each fault held. Many faults share one line along the top."""
    faults = [fault for fault in faults if fault.at_s <= end_s]
    spans = [(fault.at_s * scale, min(fault.repair_s, end_s) * scale) for fault in faults]
    if len(faults) > len(_FAULT_DASHES):
        x = [at for span in spans for at in (*span, np.nan)]
        name = f"while one of {len(faults):,} faults holds"
        return [Line(name, x, [102] * len(x), colour=RED, marker="line-ns", marker_size=6, width=2.5)]
    marks: list[Mark] = []
    for fault, (start, end), dash in zip(faults, spans, _FAULT_DASHES, strict=False):
        name = f"{shortened(fault.name, 24)} {f'at {fault.factor:.0%}' if fault.factor else 'dead'}"
        marks.append(Line(name, [start, start, end, end], [0, 102, 102, 0], colour=RED, dash=dash))
    return marks


def _links_chart(tiers: Sequence[TierUsage], title: str) -> Chart:
    """Return each tier's mean and peak utilization over the whole run, beside that of all its links."""
    rows, colours = list(range(len(tiers))), [_TIER_COLOURS[tier.name] for tier in tiers]
    means, peaks = [100 * tier.mean for tier in tiers], [100 * tier.peak for tier in tiers]
    bars: list[Mark] = [
        Bars("", rows, means, thickness=0.55, colour=colours),
        Points("busiest link", peaks, rows, colour=style.BLACK, marker="diamond"),
    ]
    bars += [Label(f"{means[k]:.0f}% mean, {peaks[k]:.0f}% peak", peaks[k] + 2.5, k) for k in rows]
    curves: list[Mark] = []
    for row, tier in enumerate(tiers):
        levels, shares = _thinned(tier.levels, tier.shares)
        x, y = 100 * np.concatenate(([0.0], shares)), 100 * np.concatenate((levels, levels[-1:]))
        dash = style.DASHES[row % len(style.DASHES)]
        curves.append(Line(tier.name, x, y, colour=colours[row], dash=dash, width=2, is_step=True))
    ticks = {float(percent): str(percent) for percent in range(0, 101, 20)}
    payload = Axis("payload over the run (% of raw rate)", low=0, high=150, ticks=ticks)
    names = Axis(categories=[f"{tier.name}\n{tier.links:,} links" for tier in tiers])
    by_tier = Panel("By tier", payload, names, bars, legend="inside")
    axes = Axis("links of the tier (%)"), Axis(_UTILIZATION, low=-2, high=105)
    by_link = Panel("Every link, busiest first", *axes, curves, legend="right")
    point = "no link is used"
    if any(peaks):
        busiest = max(tiers, key=lambda tier: tier.peak)
        point = f"the busiest link, in the {busiest.name} tier, is {max(peaks):.3g}% used"
    return Chart(f"{title}: {point}", [by_tier, by_link], size_inches=(11, 4.2))


def _thinned(values: Floats, shares: Floats) -> tuple[Floats, Floats]:
    """Return only the points of a distribution that a plot can show. `shares` are cumulative."""
    is_last = np.ones(len(values), np.bool_)  # of the values that are equal but for rounding
    is_last[:-1] = np.abs(values[1:] - values[:-1]) > 1e-9 * values[:-1]
    values, shares = values[is_last], shares[is_last]
    if len(values) <= _MOST_POINTS:
        return values, shares
    kept = np.unique(shares.searchsorted(np.linspace(0, shares[-1], _MOST_POINTS)))
    return values[kept], shares[kept]


def _flows_chart(timeline: Timeline, title: str) -> Chart:
    """Return the cumulative distribution of each job's flow completion times."""
    jobs = [(run.job.name, *_flow_times_s(run)) for run in _last_to_end(timeline, _MOST_JOBS)]
    longest_s = max((float(times_s[-1]) for _, times_s, _ in jobs if len(times_s)), default=0.0)
    unit, scale = time_unit(longest_s)
    marks: list[Mark] = []
    for number, (job, times_s, finished) in enumerate(jobs):
        if not len(times_s):
            continue
        name, look = f"{shortened(job, 30)}: {finished[-1]:,.0f} flows", style.series_style(number)
        times, percents = times_s * scale, 100 * (finished / finished[-1])
        marked = times[percents.searchsorted([50, 99])]
        times, percents = _thinned(times, percents)
        x, y = np.concatenate((times[:1], times)), np.concatenate(([0.0], percents))
        dash = style.DASHES[number % len(style.DASHES)]
        marks.append(Line(name, x, y, colour=look["colour"], dash=dash, width=1.8, is_step=True))
        marks.append(Points(name, marked, [50, 99], marker_size=6, **look))
    heading = "Markers: median and 99th percentile. Paced flows all end together."
    point = f"the longest flow takes {format_time(longest_s)}" if longest_s else "no data crosses the network"
    if len(jobs) < len(timeline.jobs):
        point = f"in the last {len(jobs)} jobs to end, {point}"
    x_axis = Axis(f"time in transfer ({unit})", low=0, high=longest_s * scale * 1.05 or 1)
    panel = Panel(heading, x_axis, Axis("flows finished (%)"), marks)
    return Chart(f"{title}: {point}", [panel], size_inches=(7, 4.2))


def _flow_times_s(job: JobRun) -> tuple[Floats, Floats]:
    """Return the completion times of a job's flows in order, and how many flows had ended by each."""
    paced, fair_s = [], []
    for phase in (phase for run in job.tasks for phase in run.phases):
        if (finish_s := phase.finish_s) is None:
            paced.append(phase)
        else:
            fair_s.append(finish_s - phase.start_s)
    times_s = np.concatenate(([run.end_s - run.start_s for run in paced], *fair_s))
    counts = np.ones(len(times_s))
    counts[: len(paced)] = [run.load.phase.flows for run in paced]
    order = times_s.argsort()
    return times_s[order], counts[order].cumsum()
