"""The details of a timeline as files and figures: every link, every rank, and a trace for Perfetto."""

from collections.abc import Callable, Container, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rackfabric.base import limits
from rackfabric.base.arrays import Floats
from rackfabric.base.files.write import json_text, write_columns, write_text
from rackfabric.engine import usage
from rackfabric.engine.timeline import JobRun, TaskRun, Timeline, gpu_finish_s
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.wiring import TIERS

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Details:
    """Works out each view of a timeline only when it is asked for."""

    def __init__(
        self, cluster: Cluster, timeline: Callable[[], Timeline], title: str, not_drawn: Container[str] = ()
    ) -> None:
        self._not_drawn = not_drawn  # names of tasks
        self._cluster, self._make_timeline, self._title = cluster, timeline, title

    @cached_property
    def _timeline(self) -> Timeline:
        return self._make_timeline()

    @cached_property
    def _link_bytes(self) -> Floats:
        return usage.link_bytes(self._cluster, self._timeline.sent)

    @cached_property
    def _utilization(self) -> Floats:
        return usage.utilization(self._cluster, self._link_bytes, self._timeline.end_s)

    @cached_property
    def _over_time(self) -> usage.OverTime:
        return usage.over_time(self._cluster, self._timeline)

    def files(self) -> dict[str, Callable[[Path], None]]:
        return {
            "links.csv": self._write_links,
            "ranks.csv": self._write_ranks,
            "trace.json": self._write_trace,
        }

    def load_map(self, is_timed: bool = True) -> dict[str, Any]:
        from rackfabric.questions.details.load_map import load_map

        return load_map(self._cluster, self._timeline, self._title, is_timed)

    def figures(self) -> dict[str, Callable[[], "Figure"]]:
        return {"timeline": self.timeline_figure, "links": self.links_figure, "flows": self.flows_figure}

    def links_figure(self) -> "Figure":
        from rackfabric.present.plots.links import tier_utilization

        return tier_utilization(self._cluster, self._utilization, self._title)

    def timeline_figure(self) -> "Figure":
        from rackfabric.present.plots.timeline import gantt_and_utilization

        return gantt_and_utilization(
            [(run.job.name, lanes(run, self._not_drawn)) for run in self._timeline.jobs],
            self._over_time,
            self._timeline.faults,
            self._title,
        )

    def flows_figure(self) -> "Figure":
        from rackfabric.present.plots.timeline import completion_times

        return completion_times(self._timeline, self._title)

    def _write_links(self, path: Path) -> None:
        wiring = self._cluster.wiring
        link = np.arange(len(self._link_bytes))
        if len(link) > limits.MAX_WRITTEN_LINKS:
            link = np.sort(np.argsort(-self._utilization, kind="stable")[: limits.MAX_WRITTEN_LINKS])
        bundle, names = wiring.links.bundle[link], np.array(wiring.node_names, dtype=object)
        columns = {
            "link": wiring.link_names(link),
            "source": names[wiring.bundles.source[bundle]].tolist(),
            "target": names[wiring.bundles.target[bundle]].tolist(),
            "tier": np.array(TIERS, dtype=object)[wiring.link_tier[link]].tolist(),
            "capacity_bytes_per_s": (
                wiring.links.rate_bytes_per_s.whole() * self._cluster.link_health.whole()
            )[link].tolist(),
            "bytes": self._link_bytes[link].tolist(),
            "utilization": self._utilization[link].tolist(),
        }
        write_columns(path, columns)

    def _write_ranks(self, path: Path) -> None:
        columns: dict[str, list[Any]] = {"job": [], "rank": [], "gpu": [], "finish_s": []}
        for run in self._timeline.jobs:
            gpus = run.job.gpus.tolist()
            columns["job"] += [run.job.name] * len(gpus)
            columns["rank"] += range(len(gpus))
            columns["gpu"] += map(self._cluster.wiring.node_name, gpus)
            columns["finish_s"] += gpu_finish_s(run, self._cluster.gpus)[gpus].tolist()
        write_columns(path, columns)

    def _write_trace(self, path: Path) -> None:
        """Write the Trace Event format, in us: a process for each job, and counters for the tiers."""
        events: list[dict[str, Any]] = [_process(1, "link utilization")]
        for process, job in enumerate(self._timeline.jobs, start=2):
            events.append(_process(process, job.job.name))
            for thread, lane in enumerate(lanes(job), start=1):
                where = {"pid": process, "tid": thread}
                events.append({"ph": "M", "name": "thread_name", **where, "args": {"name": f"lane {thread}"}})
                events += [_slice(run) | where for run in lane]
        for tier, peaks in self._over_time.peak.items():
            for time_s, peak in zip(self._over_time.edges_s.tolist(), [*peaks.tolist(), 0.0], strict=True):
                events.append(
                    {"ph": "C", "name": tier, "pid": 1, "ts": time_s * 1e6, "args": {"busiest link": peak}}
                )
        write_text(path, json_text({"displayTimeUnit": "ms", "traceEvents": events}))


def _process(number: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": "process_name", "pid": number, "args": {"name": name}}


def _slice(run: TaskRun) -> dict[str, Any]:
    # Whole nanoseconds, as Perfetto keeps them, so that rounding cannot make neighbours overlap.
    start_ns, end_ns = round(run.start_s * 1e9), round(run.end_s * 1e9)
    details = {"algorithm": run.plan.algorithm, "sharing": run.plan.sharing} if run.plan else {}
    category = "communication" if run.plan else "compute"
    return {
        "ph": "X",
        "name": run.task.name,
        "cat": category,
        "ts": start_ns / 1e3,
        "dur": (end_ns - start_ns) / 1e3,
        "args": details,
    }


def lanes(job: JobRun, left_out: Container[str] = ()) -> Sequence[Sequence[TaskRun]]:
    """Return a job's tasks in rows in which none overlap, each task in the first row with room."""
    rows: list[list[TaskRun]] = []
    shown = (run for run in job.tasks if run.task.name not in left_out)
    for run in sorted(shown, key=lambda run: (run.start_s, run.end_s)):
        row = next((row for row in rows if row[-1].end_s <= run.start_s), None)
        if row is None:
            rows.append([run])
        else:
            row.append(run)
    return rows
