"""A run in detail: its charts, its load map, and files of every link, every rank and every step."""

from collections.abc import Callable, Container
from functools import cached_property
from typing import Any

import numpy as np

from rackfabric.base import limits
from rackfabric.base.files.write import json_text
from rackfabric.engine import usage
from rackfabric.engine.timeline import TaskRun, Timeline, gpu_finish_s
from rackfabric.questions.details.charts import flows_chart, lanes, links_chart, timeline_chart
from rackfabric.questions.details.load_map import load_map
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.wiring import TIERS
from rackfabric.view.answer import Columns
from rackfabric.view.chart import Chart
from rackfabric.view.detail import Detail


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
            "timeline": lambda: timeline_chart(timeline, self._over_time, title, self._not_drawn),
            "links": lambda: links_chart(self._usage.by_tier(), title),
            "flows": lambda: flows_chart(timeline, title),
        }

    def files(self) -> dict[str, str | Columns]:
        """Return the files for `--out`, or none if they are not wanted."""
        if not self._detail.files:
            return {}
        return {"links.csv": self._links(), "ranks.csv": self._ranks(), "trace.json": self._trace()}

    def load_map(self, is_timed: bool = True) -> dict[str, Any] | None:
        """Return the report's map, if it is wanted. It shows the run moment by moment if it `is_timed`."""
        return load_map(self._cluster, self._timeline, self._title, is_timed) if self._detail.files else None

    def _links(self) -> Columns:
        cluster, wiring = self._cluster, self._cluster.wiring
        link_bytes = usage.link_bytes(cluster, self._timeline.sent)
        utilization = usage.utilization(cluster, link_bytes, self._timeline.end_s)
        link = np.arange(len(link_bytes))
        if len(link) > limits.MAX_WRITTEN_LINKS:
            link = np.sort(np.argsort(-utilization, kind="stable")[: limits.MAX_WRITTEN_LINKS])
        bundle, names = wiring.links.bundle[link], np.array(wiring.node_names, dtype=object)
        return {
            "link": wiring.link_names(link),
            "source": names[wiring.bundles.source[bundle]].tolist(),
            "target": names[wiring.bundles.target[bundle]].tolist(),
            "tier": np.array(TIERS, dtype=object)[wiring.link_tier[link]].tolist(),
            "capacity_bytes_per_s": (
                wiring.links.rate_bytes_per_s[link] * cluster.link_health[link]
            ).tolist(),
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
            for thread, lane in enumerate(lanes(job), start=1):
                ids = {"pid": process, "tid": thread}
                events.append({"ph": "M", "name": "thread_name", **ids, "args": {"name": f"lane {thread}"}})
                events += [_task_event(run) | ids for run in lane]
        for tier, peaks in self._over_time.peak.items():
            for time_s, peak in zip(self._over_time.edges_s.tolist(), [*peaks.tolist(), 0.0], strict=True):
                events.append(
                    {"ph": "C", "name": tier, "pid": 1, "ts": time_s * 1e6, "args": {"busiest link": peak}}
                )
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
