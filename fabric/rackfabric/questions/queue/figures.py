"""The figures of a queue that has run. Every command and study reads them here."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rackfabric.base.arrays import Floats, Ints, ratio, sum_by
from rackfabric.base.units import HOUR_S
from rackfabric.cost.materials import Bill, ownership_cost
from rackfabric.cost.prices import Prices
from rackfabric.questions.queue.simulate import QueueRun
from rackfabric.view.table import Row
from rackfabric.workloads.queue.tenant import TimeShares

_CAUSES = {"placement": "placement and hardware", "neighbours": "neighbours"}  # of a slowdown, in words
_LARGEST_OF_CLASS = (1, 8, 72, 256, 512, 1024, 4096)
_FEWEST_JOBS_TO_TELL, _MOMENTS = 20, 4000
# A backlog under this many standard deviations of the work that arrives is a few large jobs, and no trend.
_LEAST_BACKLOG = 1 / 3


def _percentiles(wait_s: Floats, slowdowns: Floats) -> Row:
    waits = {f"wait_p{percent}_s": float(np.percentile(wait_s, percent)) for percent in (50, 99)}
    return waits | {f"slowdown_p{percent}": float(np.percentile(slowdowns, percent)) for percent in (50, 99)}


@dataclass(frozen=True)
class QueueFigures:
    run: QueueRun

    def _column(self, name: str) -> Floats:
        return np.array([getattr(tenant, name) for tenant in self.run.tenants], np.float64)

    @cached_property
    def gpus(self) -> Ints:
        return self._column("gpus").astype(np.int64)

    @cached_property
    def submit_s(self) -> Floats:
        return self._column("submit_s")

    @cached_property
    def wait_s(self) -> Floats:
        return self._column("start_s") - self.submit_s

    @cached_property
    def restart_wait_s(self) -> Floats:
        """Each job's time back in the queue, after failures."""
        waited_s = self._column("end_s") - self._column("start_s") - self._column("held_s")
        return np.where(self._column("interruptions") > 0, np.maximum(waited_s, 0.0), 0.0).round(6)

    @cached_property
    def work_gpu_s(self) -> Floats:
        return self._column("duration_s") * self.gpus

    @cached_property
    def span_s(self) -> float:
        return float(self._column("end_s").max() - self.submit_s[0])

    @cached_property
    def _lasts_s(self) -> Floats:
        """How long each state of the history lasts."""
        return np.diff(self.run.history.times_s, append=self.run.history.times_s[-1])

    @cached_property
    def slowdowns(self) -> tuple[Floats, Floats]:
        """Each job's time at work over its duration, and the same without its neighbours."""
        work_s = self._column("duration_s") + self._column("lost_work_s")
        # The clock's sums leave rounding errors, which must not read as a slowdown.
        whole, alone = (
            np.where(work_s > 0, ratio(self._column(name), work_s), 1.0).round(6)
            for name in ("working_s", "working_alone_s")
        )
        return whole, alone

    @cached_property
    def uses_gpu_s(self) -> dict[str, float]:
        """What became of all the GPUs' time, from the first submission to the last end."""
        history, cluster, lasts_s = self.run.history, self.run.cluster, self._lasts_s
        times_s = np.array([tenant.times_s(tenant.end_s) for tenant in self.run.tenants])
        held = TimeShares(*(self.gpus @ times_s).tolist())
        dead = int((~cluster.is_working).sum())
        idle = np.maximum(cluster.gpus - dead - np.add(history.used, history.down), 0)
        stranded_s = float(idle * np.greater(history.waiting, 0) @ lasts_s)
        whole, alone = self.slowdowns
        by_placement_s = float((alone - 1) @ self.work_gpu_s)
        by_neighbours_s = float((whole - alone) @ self.work_gpu_s)
        return {
            "useful": held.useful,
            "placement": by_placement_s,
            "neighbours": by_neighbours_s,
            "checkpoints": held.checkpoints,
            "failures": held.lost + held.restarting + float(self._column("stalled_s") @ self.gpus),
            "repairs": float(np.add(history.down, dead) @ lasts_s),
            "stranded": stranded_s,
            "idle": float(idle @ lasts_s) - stranded_s,
        }

    @cached_property
    def goodput(self) -> float:
        """The useful share of the jobs' time from start to end. As in `resilience`, waits for GPUs count."""
        under_way_s = float((self._column("held_s") + self.restart_wait_s) @ self.gpus)
        return self.uses_gpu_s["useful"] / under_way_s if under_way_s else 1.0

    @cached_property
    def offered_load(self) -> float | None:
        arriving_s = float(np.ptp(self.submit_s))
        return float(self.work_gpu_s.sum()) / self.run.cluster.gpus / arriving_s if arriving_s else None

    @cached_property
    def is_overloaded(self) -> bool:
        """Whether a backlog lasts to the last arrival, and work arrives faster than it is done meanwhile.

        The backlog's own trend tells little, since a few large jobs move it more than weeks of overload do.
        """
        if len(self.gpus) < _FEWEST_JOBS_TO_TELL or not self.offered_load:
            return False
        history, work = self.run.history, self.work_gpu_s
        moments_s = np.linspace(self.submit_s[0], self.submit_s[-1], _MOMENTS + 1)[1:]
        start_s = self._column("start_s")
        arrived, started = (
            sum_by(moments_s.searchsorted(times_s), work * (start_s > self.submit_s), _MOMENTS + 1).cumsum()
            for times_s in (self.submit_s, start_s)
        )
        backlog = ((arrived - started) / np.linalg.norm(work))[:_MOMENTS].round(9)
        if self.offered_load > 1.01 and backlog[-1]:
            return True
        last = backlog[-_MOMENTS // 4 :]
        if not last.all() or last.mean() < _LEAST_BACKLOG:
            return False
        # The deeper the backlog, the nearer the cluster is to the most that it can do.
        used = np.array(history.used)[np.searchsorted(history.times_s, moments_s, "right") - 1]
        useful = self.uses_gpu_s["useful"] / float(self._column("held_s") @ self.gpus)
        return bool(np.average(used, weights=backlog) * useful < self.offered_load * self.run.cluster.gpus)

    def overall(self) -> Row:
        """Return the figures of the whole queue. All but the cost, so that a study can be priced again."""
        available_s, uses = self.span_s * self.run.cluster.gpus or np.inf, self.uses_gpu_s
        held_s, (slowdowns, _) = float(self._column("held_s") @ self.gpus), self.slowdowns
        # Hardware that is better than the trace's own makes jobs faster, so a cause may be negative.
        cause = max(_CAUSES, key=lambda cause: abs(uses[cause])) if abs(slowdowns - 1).max() > 0.005 else None
        # Once the last job has started, GPUs fall idle only because the trace has ended.
        history = self.run.history
        is_tail = np.array(history.times_s) >= self._column("start_s").max()
        tail_s = float(self._lasts_s[is_tail] @ (1 - np.array(history.used)[is_tail] / self.run.cluster.gpus))
        return {
            "job_count": len(self.gpus),
            "never_fit_count": len(self.run.never_fit),
            "never_fit_sizes": len({job.gpus for job in self.run.never_fit}),
            "offered_load": self.offered_load,
            "overloaded": self.is_overloaded,
            "time_s": self.span_s,
            "idle_at_end": tail_s / (self.span_s or np.inf),
            "utilization": held_s / available_s,
            "stranded": uses["stranded"] / available_s,
            "goodput": self.goodput,
            "useful_share": uses["useful"] / available_s,
            "wait_mean_s": float(self.wait_s.mean()),
            **_percentiles(self.wait_s, slowdowns),
            "slowdown_max": float(slowdowns.max()),
            "slowdown_mean": float(np.average(slowdowns, weights=self.work_gpu_s + 1e-30)),
            "slowdown_cause": cause,
            "interruptions": int(self._column("interruptions").sum()),
            "restart_wait_s": float(self.restart_wait_s.sum()),
        }

    def by_size(self) -> list[Row]:
        size_class, rows = np.searchsorted(_LARGEST_OF_CLASS, self.gpus), []
        for own in (size_class == number for number in np.unique(size_class)):
            row: Row = {"fewest_gpus": int(self.gpus[own].min()), "most_gpus": int(self.gpus[own].max())}
            row["jobs"] = int(own.sum())
            row["share_of_work"] = float(self.work_gpu_s[own].sum() / (self.work_gpu_s.sum() or np.inf))
            rows.append(row | _percentiles(self.wait_s[own], self.slowdowns[0][own]))
        return rows

    def jobs(self) -> list[Row]:
        run, (whole, alone) = self.run, self.slowdowns
        return [
            {
                "id": name,
                "gpus": tenant.gpus,
                "submit_s": tenant.submit_s,
                "start_s": tenant.start_s,
                "end_s": tenant.end_s,
                "racks": tenant.racks,
                "slowdown": slowdown,
                "slowdown_alone": slowdown_alone,
                "duration_s": tenant.duration_s,
                "interruptions": tenant.interruptions,
                "template": template,
            }
            for name, tenant, slowdown, slowdown_alone, template in zip(
                run.ids, run.tenants, whole.tolist(), alone.tolist(), run.templates, strict=True
            )
        ]


def cost_per_gpu_hour(figures: Row, gpus: int, bill: Bill | None, prices: Prices) -> float | None:
    """Return what owning the cluster costs for each useful GPU-hour. The jobs bear the idle time too."""
    if bill is None or not figures["useful_share"]:
        return None
    return float(
        ownership_cost(bill, prices) / prices.ownership.life * HOUR_S / gpus / figures["useful_share"]
    )


def pace_in_words(overall: Row) -> str:
    """Tell by how much jobs are slowed, weighted by their work, and the main cause."""
    if not (cause := overall["slowdown_cause"]):
        return "No job is slowed"
    change = overall["slowdown_mean"] - 1
    how = f"{change:.1%} longer than they would alone and well placed"
    if change < 0:
        how = f"{-change:.1%} less time than the trace gives"
    return f"Jobs take {how}, mostly because of {_CAUSES[cause]}"


def sizes_in_words(size_class: Row) -> str:
    fewest, most = size_class["fewest_gpus"], size_class["most_gpus"]
    return f"{fewest:,}" if fewest == most else f"{fewest:,} to {most:,}"
