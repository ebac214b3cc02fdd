"""A recorded job as the workload of a job."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar, Unpack

from rackfabric.base.errors import InputError
from rackfabric.base.options.declare import checked, takes_options
from rackfabric.collectives.traffic import Pairs
from rackfabric.engine.timeline import JobRun
from rackfabric.formats.traces.read import read_recording
from rackfabric.formats.traces.recording import Recording
from rackfabric.jobs.job import Site
from rackfabric.jobs.tasks import Collective, Exchange, Kernels, PlacedJob
from rackfabric.results import Result, Row, flat_row
from rackfabric.workloads.replay.options import ReplayOptions
from rackfabric.workloads.replay.tasks import JobTasks


@dataclass(frozen=True)
class ReplayResult(Result):
    """A recorded job on a cluster.

    `measured_s` runs from the first kernel to the last, on the rank where that is longest, and is None if the
    trace does not tell. `communication_s` is a rank's predicted time in transfers, without waiting for other
    ranks, and `compute_s` its time in kernels: both are means over the ranks. `transfers` has a row for each
    kind. `warnings` tell what was not understood.
    """

    trace: str
    recorded_on: str
    topology: str
    software: str
    ranks: int
    recorded_ranks: int
    traced_ranks: int
    steps: int
    compute_scale: float
    host_scale: float
    measured_s: float | None
    predicted_s: float
    communication_s: float
    compute_s: float
    transfers: tuple[Row, ...]
    warnings: tuple[str, ...]

    @property
    def rows(self) -> list[Row]:
        return [flat_row(self)]


@takes_options
class Replay:
    """A recorded job, as the `workload` of a `Job`. It takes the first of the job's GPUs.

    Parameters
    ----------
    trace
        A PyTorch profiler trace or a Chakra trace, gzipped or not, or a folder with one for each rank.
    **options
        Those of `replay`.

    Examples
    --------
    >>> from rackfabric import Job
    >>> job = Job("recorded", workload=Replay("traces/", compute_scale=0.5))  # doctest: +SKIP
    """

    kind: ClassVar[str] = "replay"

    def __init__(self, trace: str | Path | Recording, **options: Unpack[ReplayOptions]) -> None:
        self._options = checked(ReplayOptions, options)
        self._recording = trace if isinstance(trace, Recording) else read_recording(trace)
        told, given = self._recording.ranks, self._options["recorded_ranks"]
        if told and given not in (None, told):
            raise InputError(f"recorded_ranks is {given:,}, and the trace is of {told:,}. Leave it out.")
        self._recorded_ranks = told or given or 0
        self.ranks = self._recorded_ranks * self._options["replicas"]  # 0 if it takes all that it is given

    def group_sizes(self, ranks: int) -> Sequence[int]:
        return (self._recorded_ranks or 1,)

    def placed_on(self, site: Site) -> PlacedJob:
        replicas = self._options["replicas"]
        ranks = self._recorded_ranks or max(len(site.gpus) // replicas, 1)
        if ranks * replicas > len(site.gpus):
            raise InputError(
                f"the trace takes {ranks * replicas:,} GPUs, and there are {len(site.gpus):,}. Add racks."
            )
        built = JobTasks(self._recording.traces, ranks, self._options)
        summarize = partial(self._summary, site, ranks, built)
        return PlacedJob("", site.gpus[: ranks * replicas], built.tasks, summarize=summarize)

    def _summary(self, site: Site, ranks: int, built: JobTasks, run: JobRun) -> ReplayResult:
        traces, gpus, rounds = self._recording.traces, len(run.job.gpus), len(run.tasks) // len(built.tasks)
        kinds: dict[str, Row] = {}
        compute_s = 0.0
        for task in run.tasks:
            work = task.task.work
            if isinstance(work, Kernels):
                compute_s += task.time_s * len(work.ranks) / gpus / rounds
            elif task.plan and isinstance(work, Collective | Exchange):
                share = len(work.senders) / gpus / rounds
                pairs = work.pattern if isinstance(work, Exchange) else None
                size_bytes = pairs.amount.max(initial=0) if isinstance(pairs, Pairs) else task.plan.size_bytes
                row = kinds.setdefault(
                    task.task.name, {"name": task.task.name, "count": 0, "size_bytes": 0, "time_s": 0}
                )
                for key, amount in (("count", 1), ("size_bytes", size_bytes), ("time_s", task.time_s)):
                    row[key] += float(share * amount)
        first, warnings = traces[min(traces)], self._warnings(ranks, built)
        communication_s = float(sum(row["time_s"] for row in kinds.values()))
        if compute_s + communication_s < run.time_s / rounds / 2:
            warnings.append(
                "The GPUs mostly wait for a host to launch their work, so a faster GPU or network gains "
                "little. host_scale (--host-scale) makes the hosts faster."
            )
        return ReplayResult(
            trace=self._recording.origin,
            recorded_on=first.device,
            topology=site.cluster.name,
            software=site.cluster.settings.software,
            ranks=gpus,
            recorded_ranks=ranks,
            traced_ranks=len(built.traces),
            steps=first.steps,
            compute_scale=self._options["compute_scale"],
            host_scale=self._options["host_scale"],
            measured_s=max((trace.measured_s for trace in traces.values() if trace.measured_s), default=None),
            predicted_s=run.time_s / rounds,
            communication_s=communication_s,
            compute_s=compute_s,
            transfers=tuple(kinds.values()),
            warnings=tuple(warnings),
        )

    def _warnings(self, ranks: int, built: JobTasks) -> list[str]:
        warnings = [f"{count:,} {what}." for what, count in built.unread.items()]
        warnings += dict.fromkeys(note for trace in built.traces.values() for note in trace.notes)
        if not self._recorded_ranks:
            warnings.append(
                f"The trace does not tell its job's size, so {ranks:,} ranks are taken. Give recorded_ranks."
            )
        if not built.is_whole:
            warnings.append(
                f"Not every rank has a trace, so all act as rank {min(built.traces)} did. Time that it spent "
                "waiting for slower ranks is not predicted."
            )
        if self._options["replicas"] > 1 and self._options["join_replicas"]:
            warnings.append(
                "The outermost groups are taken to be data-parallel, and take in all the replicas."
            )
        return warnings
