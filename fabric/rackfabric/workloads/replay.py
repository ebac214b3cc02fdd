"""Replay a recorded job: join its ranks' traces into tasks, by matching each group's collectives in order."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import ClassVar, Unpack

import numpy as np

from rackfabric.base.arrays import Ints
from rackfabric.base.errors import InputError
from rackfabric.base.options import checked, takes_options
from rackfabric.collectives.traffic import Pairs
from rackfabric.engine.timeline import JobRun
from rackfabric.formats.traces import read_recording
from rackfabric.formats.traces.recording import Node, RankTrace, Recording, Transfer
from rackfabric.jobs.job import JobSite
from rackfabric.jobs.tasks import Collective, Delay, Exchange, Kernels, KernelTime, PlacedJob, Task, Work
from rackfabric.view.table import Row
from rackfabric.workloads.options import ReplayOptions
from rackfabric.workloads.results import WorkloadResult


@dataclass(frozen=True, kw_only=True)
class ReplayResult(WorkloadResult):
    """A recorded job on a cluster.

    `measured_s` runs from the first kernel to the last, on the rank where that is longest, and is None if the
    trace does not tell. `communication_s` is a rank's predicted time in transfers, without waiting for other
    ranks, and `compute_s` its time in kernels: both are means over the ranks. `transfers` has a row for each
    kind. `warnings` tell what was not understood.
    """

    trace: str
    recorded_on: str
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


_NOTHING = Delay(0.0)


@dataclass
class _MatchedTransfer:
    """One transfer's task, and each rank's record of that transfer."""

    task: int
    parts: dict[int, Transfer] = field(default_factory=dict)


class _ReplayTasks:
    """The tasks of a recording of `ranks` ranks. If any rank has no trace, all ranks copy the busiest."""

    def __init__(self, traces: Mapping[int, RankTrace], ranks: int, options: ReplayOptions) -> None:
        self._ranks, self._options = ranks, options
        self._replica_offsets = np.arange(options["replicas"])[:, None] * ranks
        self.has_all_traces = len(traces) == ranks
        busiest = max(sorted(traces), key=lambda rank: sum(node.kernels_s for node in traces[rank].nodes))
        self.traces = dict(traces) if self.has_all_traces else {busiest: traces[busiest]}
        self.unread = sum((trace.unread for trace in self.traces.values()), Counter[str]())
        self._names: list[str] = []
        self._works: list[Work] = []
        self._after: list[list[int]] = []
        self._matched: dict[Hashable, _MatchedTransfer] = {}
        self._cached_work: dict[Hashable, Work] = {}  # so that equal transfers are planned once
        for rank, trace in self.traces.items():
            self._add_rank(rank, trace.nodes)
        for matched in self._matched.values():
            self._works[matched.task] = self._transfer(matched.parts)
        each = zip(self._names, self._works, self._after, strict=True)
        self.tasks = [Task(name, work, tuple(sorted(set(after)))) for name, work, after in each]

    def _add(self, name: str, work: Work) -> int:
        self._names.append(name)
        self._works.append(work)
        self._after.append([])
        return len(self._works) - 1

    def _add_rank(self, rank: int, nodes: list[Node]) -> None:
        own = (self._replica_offsets + (rank if self.has_all_traces else np.arange(self._ranks))).ravel()
        seen: Counter[Hashable] = Counter()
        tasks = [
            self._match(rank, node.transfer, seen) if node.transfer else self._add_local(node, own)
            for node in nodes
        ]
        for node, task in zip(nodes, tasks, strict=True):
            self._after[task] += (tasks[before] for before in node.after)

    def _add_local(self, node: Node, ranks: Ints) -> int:
        gpu, host = self._options["compute_scale"], self._options["host_scale"]
        if node.kernels_s * gpu and not node.beside:
            return self._add("compute", Kernels(KernelTime(compute_s=gpu * node.kernels_s), ranks))
        if node.launches_s:  # After this wait, the kernels can run back to back and end when they really do.
            launched_s, before_s = np.array(node.launches_s).T
            return self._add("host", Delay(float((host * launched_s - gpu * before_s).max())))
        delay = Delay(gpu * node.kernels_s + host * node.host_s)
        return self._add("compute" if node.beside else "host", delay)

    def _match(self, rank: int, transfer: Transfer, seen: Counter[Hashable]) -> int:
        """Return the task that ends when this rank's part in a transfer does."""
        is_pair = transfer.name in ("send", "recv")
        if transfer.name == "unknown":
            return self._add("unknown", _NOTHING)
        if is_pair and not self.has_all_traces:
            self.unread["sends and receives need their peers' traces, and take no time"] += 1
            return self._add(transfer.name, _NOTHING)
        members = (*transfer.group, transfer.peer) if is_pair else transfer.group
        if not all(0 <= member < self._ranks for member in members):
            raise InputError(
                f"rank {rank} has a {transfer.name} with a rank outside the job's {self._ranks:,}."
            )
        ends = (rank, transfer.peer) if transfer.name == "send" else (transfer.peer, rank)
        between = ("pair", *ends, transfer.tag) if is_pair else self._members(transfer)
        seen[between] += 1
        if (key := (between, seen[between])) not in self._matched:
            self._matched[key] = _MatchedTransfer(self._add("send" if is_pair else transfer.name, _NOTHING))
        matched = self._matched[key]
        matched.parts[rank] = transfer
        if transfer.name != "recv":
            return matched.task
        arrived = self._add("recv", _NOTHING)  # A send does not wait for its receiver.
        self._after[arrived].append(matched.task)
        return arrived

    def _members(self, collective: Transfer) -> tuple[int, ...]:
        return tuple(sorted(collective.group or range(self._ranks)))

    def _transfer(self, parts: Mapping[int, Transfer]) -> Work:
        rank, first = min(parts.items(), key=lambda part: part[1].name != "send")
        if first.name in ("send", "recv"):
            if len(parts) < 2:
                self.unread["sends or receives have no match, and take no time"] += 1
                return _NOTHING
            offsets = self._replica_offsets
            pairs = Pairs.of(offsets + rank, offsets + first.peer, first.size_bytes)
            return self._cached_work.setdefault((rank, first), Exchange(pairs))
        group = self._members(first)
        if len({part.name for part in parts.values()}) > 1:
            raise InputError(
                "the ranks' collectives do not come in the same order. Give traces of the same steps."
            )
        if self.has_all_traces and len(parts) < len(group):
            self.unread["collectives are missing from some ranks' traces, which do not wait for them"] += 1
        size_bytes = max(part.size_bytes for part in parts.values())
        if "gather" in first.name:  # A trace has one rank's input, and nccl-tests counts all ranks' inputs.
            size_bytes *= len(group)
        if (key := (first.name, *group, size_bytes)) not in self._cached_work:
            groups = self._groups(np.array(group))
            self._cached_work[key] = Collective(first.name, groups, size_bytes, lockstep=True)
        return self._cached_work[key]

    def _groups(self, group: Ints) -> Ints:
        """Return the group in every replica. If all ranks copy one rank, add every group of its stride."""
        size, stride = len(group), int(group[1] - group[0]) if len(group) > 1 else 1
        is_regular = stride > 0 and (np.diff(group) == stride).all() and self._ranks % (size * stride) == 0
        rows = group[None, :]
        if is_regular and not self.has_all_traces:
            rows = np.arange(self._ranks).reshape(-1, size, stride).swapaxes(1, 2).reshape(-1, size)
        copies = self._replica_offsets[:, :, None] + rows
        if self._options["join_replicas"] and is_regular and size * stride == self._ranks:
            return copies.swapaxes(0, 1).reshape(len(rows), -1)
        return copies.reshape(-1, size)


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
        in_trace, given = self._recording.ranks, self._options["recorded_ranks"]
        if in_trace and given not in (None, in_trace):
            raise InputError(f"recorded_ranks is {given:,}, and the trace is of {in_trace:,}. Leave it out.")
        self._recorded_ranks = in_trace or given or 0
        self.ranks = self._recorded_ranks * self._options["replicas"]  # 0 if the trace does not tell

    def group_sizes(self, ranks: int) -> Sequence[int]:
        return (self._recorded_ranks or 1,)

    def placed_on(self, site: JobSite) -> PlacedJob:
        replicas = self._options["replicas"]
        ranks = self._recorded_ranks or max(len(site.gpus) // replicas, 1)
        if ranks * replicas > len(site.gpus):
            raise InputError(
                f"the trace takes {ranks * replicas:,} GPUs, and there are {len(site.gpus):,}. Add racks."
            )
        replayed = _ReplayTasks(self._recording.traces, ranks, self._options)
        summarize = partial(self._summary, site, ranks, replayed)
        return PlacedJob("", site.gpus[: ranks * replicas], replayed.tasks, summarize=summarize)

    def _summary(self, site: JobSite, ranks: int, replayed: _ReplayTasks, run: JobRun) -> ReplayResult:
        traces, gpus = self._recording.traces, len(run.job.gpus)
        rounds = len(run.tasks) // len(replayed.tasks)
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
                name = task.task.name
                row = kinds.setdefault(name, {"name": name, "count": 0, "size_bytes": 0, "time_s": 0})
                for key, amount in (("count", 1), ("size_bytes", size_bytes), ("time_s", task.time_s)):
                    row[key] += float(share * amount)
        first, warnings = traces[min(traces)], self._warnings(ranks, replayed)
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
            traced_ranks=len(replayed.traces),
            steps=first.steps,
            compute_scale=self._options["compute_scale"],
            host_scale=self._options["host_scale"],
            measured_s=max((trace.measured_s for trace in traces.values() if trace.measured_s), default=None),
            predicted_s=run.time_s / rounds,
            communication_s=communication_s,
            compute_s=compute_s,
            transfers=tuple(kinds.values()),
            approximations=tuple(run.approximations),
            warnings=tuple(warnings),
        )

    def _warnings(self, ranks: int, replayed: _ReplayTasks) -> list[str]:
        warnings = [f"{count:,} {what}." for what, count in replayed.unread.items()]
        warnings += dict.fromkeys(note for trace in replayed.traces.values() for note in trace.notes)
        if not self._recorded_ranks:
            warnings.append(
                f"The trace does not tell its job's size, so {ranks:,} ranks are taken. Give recorded_ranks."
            )
        if not replayed.has_all_traces:
            warnings.append(
                f"Not every rank has a trace, so all act as rank {min(replayed.traces)} did. Time that it "
                "spent waiting for slower ranks is not predicted."
            )
        if self._options["replicas"] > 1 and self._options["join_replicas"]:
            warnings.append(
                "The outermost groups are taken to be data-parallel, and take in all the replicas."
            )
        return warnings
