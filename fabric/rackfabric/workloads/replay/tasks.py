"""Join the ranks' traces into one job's tasks, by matching each group's transfers in order."""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from graphlib import CycleError, TopologicalSorter

import numpy as np

from rackfabric.base.arrays import Ints
from rackfabric.base.errors import InputError
from rackfabric.collectives.traffic import Pairs
from rackfabric.engine.planning.planner import Planner
from rackfabric.formats.traces.recording import Node, RankTrace, Transfer
from rackfabric.jobs.tasks import Collective, Delay, Exchange, Kernels, KernelTime, Task, Work
from rackfabric.topology.cluster import load_cluster
from rackfabric.topology.gpu_names import preset_of_gpu
from rackfabric.workloads.options import ReplayOptions

COMPUTE, HOST, LATE_START, UNEXPLAINED, UNTRACED = (
    "compute",
    "host",
    "late start",
    "unexplained",
    "untraced ranks",
)
_NOTHING = Delay(0.0)
_BUFFERED_SEND_BYTES = 2**19  # NCCL's chunk for a peer. A send that fits in it ends before it is received.
# If the recording's hardware is unknown, a transfer is taken to have needed no longer than on 10G Ethernet.
_SLOWEST_LATENCY_S, _SLOWEST_BYTES_PER_S = 200e-6, 1.25e9


@dataclass
class MatchedTransfer:
    """A transfer's task, each traced rank's record of it, and the tasks after which each came to it."""

    task: int
    parts: dict[int, Transfer] = field(default_factory=dict)
    arrivals: dict[int, list[int]] = field(default_factory=dict)


class ReplayTasks:
    """The tasks of a recording of `ranks` ranks. Ranks that have no trace compute as the busiest one does."""

    def __init__(self, traces: Mapping[int, RankTrace], ranks: int, options: ReplayOptions) -> None:
        self._traces, self._ranks, self._options = traces, ranks, options
        self._replica_offsets = np.arange(options["replicas"])[:, None] * ranks
        self._untraced = np.setdiff1d(np.arange(ranks), list(traces))
        self._cached_work: dict[Hashable, Work] = {}  # so that equal transfers are planned once
        self._as_recorded_s: dict[Hashable, float] = {}
        self.late_starts_s = _late_starts_s(traces)
        self._build(sends_wait=True)
        if any(task.name == "send" for task in self.tasks) and self._has_cycle():
            self._build(sends_wait=False)
            self.notes.append(
                "Sends are taken not to wait for their receivers, since the ranks would deadlock."
            )

    def _build(self, sends_wait: bool) -> None:
        traces, self._sends_wait = self._traces, sends_wait
        self.unread = sum((trace.unread for trace in traces.values()), Counter[str]())
        self.notes = list(dict.fromkeys(note for trace in traces.values() for note in trace.notes))
        self._names: list[str] = []
        self._works: list[Work] = []
        self._after: list[list[int]] = []
        self.matched: dict[Hashable, MatchedTransfer] = {}
        busiest = max(sorted(traces), key=lambda rank: sum(node.kernels_s for node in traces[rank].nodes))
        for rank, late_s in self.late_starts_s.items():
            stands_for = np.union1d(self._untraced, [rank]) if rank == busiest else np.array([rank])
            self._add_rank(rank, (self._replica_offsets + stands_for).ravel(), late_s)
        for matched in self.matched.values():
            self._works[matched.task] = self._transfer(matched.parts)
            if wait_s := self._options["compute_scale"] * self._wait_for_untraced_s(matched):
                self._after[matched.task] = [self._add(UNTRACED, Delay(wait_s), self._after[matched.task])]
        each = zip(self._names, self._works, self._after, strict=True)
        self.tasks = [Task(name, work, tuple(sorted(set(after)))) for name, work, after in each]

    def _has_cycle(self) -> bool:
        try:
            TopologicalSorter(dict(enumerate(self._after))).prepare()
        except CycleError:
            return True
        return False

    def _add(self, name: str, work: Work, after: list[int] | None = None) -> int:
        self._names.append(name)
        self._works.append(work)
        self._after.append(after or [])
        return len(self._works) - 1

    def _add_rank(self, rank: int, stands_for: Ints, late_s: float) -> None:
        """Add a traced rank's nodes. Its kernels run on all the ranks that it `stands_for`."""
        nodes, seen = self._traces[rank].nodes, Counter[Hashable]()
        start = [self._add(LATE_START, Delay(late_s))] if late_s else []
        added = [
            self._add_transfer(rank, node.transfer, seen)
            if node.transfer
            else (self._add_local(node, stands_for), None)
            for node in nodes
        ]
        for node, (task, matched) in zip(nodes, added, strict=True):
            before = [added[number][0] for number in node.after] or start
            self._after[task] += before
            if matched:
                matched.arrivals[rank] = before

    def _add_local(self, node: Node, ranks: Ints) -> int:
        gpu, host = self._options["compute_scale"], self._options["host_scale"]
        if node.unexplained_s:
            return self._add(UNEXPLAINED, Delay(node.unexplained_s))
        if node.kernels_s * gpu and not node.beside:
            return self._add(COMPUTE, Kernels(KernelTime(compute_s=gpu * node.kernels_s), ranks))
        if node.launches_s:  # After this wait, the kernels can run back to back and end when they really do.
            launched_s, before_s, gaps_s = np.array(node.launches_s).T
            return self._add(HOST, Delay(float((host * launched_s - gpu * before_s - gaps_s).max())))
        return self._add(COMPUTE if node.beside else HOST, Delay(gpu * node.kernels_s + host * node.host_s))

    def _add_transfer(
        self, rank: int, transfer: Transfer, seen: Counter[Hashable]
    ) -> tuple[int, MatchedTransfer | None]:
        """Return the task that ends a rank's part in a transfer, and the transfer if it awaits the rank."""
        is_pair = transfer.name in ("send", "recv")
        if is_pair and transfer.peer is None:
            others = set(self._members(transfer)) - {rank}
            if len(others) == 1:
                transfer = transfer._replace(peer=others.pop())
            else:
                self.unread["sends and receives name no peer, and keep their recorded time"] += 1
        if transfer.name == "unknown" or (is_pair and transfer.peer is None):
            return self._add(UNEXPLAINED, Delay(transfer.recorded_s)), None
        if not all(0 <= member < self._ranks for member in (*transfer.group, transfer.peer or 0)):
            raise InputError(
                f"rank {rank} has a {transfer.name} with a rank outside the job's {self._ranks:,}."
            )
        ends = (rank, transfer.peer) if transfer.name == "send" else (transfer.peer, rank)
        between = ("pair", *ends, transfer.tag) if is_pair else self._members(transfer)
        counted = between, is_pair and transfer.name  # A rank may send to itself, and then receives too.
        seen[counted] += 1
        if (key := (between, seen[counted])) not in self.matched:
            self.matched[key] = MatchedTransfer(self._add("send" if is_pair else transfer.name, _NOTHING))
        matched = self.matched[key]
        matched.parts[rank] = transfer
        is_buffered = not self._sends_wait or transfer.size_bytes <= _BUFFERED_SEND_BYTES
        if transfer.name == "recv" and is_buffered and transfer.peer in self._traces:
            return self._add("recv", _NOTHING, [matched.task]), None
        return matched.task, matched

    def _members(self, transfer: Transfer) -> tuple[int, ...]:
        return tuple(sorted(transfer.group or range(self._ranks)))

    def _transfer(self, parts: Mapping[int, Transfer]) -> Work:
        rank, first = min(parts.items(), key=lambda part: part[1].name != "send")
        if first.peer is not None:
            if len(parts) < 2 and first.peer in self._traces and first.peer != rank:
                self.unread["sends or receives have no match in their peer's trace, which does not wait"] += 1
            ends = (rank, first.peer) if first.name == "send" else (first.peer, rank)
            source, target = (self._replica_offsets + end for end in ends)
            return self._cached_work.setdefault(
                (*ends, first.size_bytes), Exchange(Pairs.of(source, target, first.size_bytes))
            )
        group = self._members(first)
        if len({part.name for part in parts.values()}) > 1:
            raise InputError(
                "the ranks' collectives do not come in the same order. Give traces of the same steps."
            )
        if len(parts) < len(self._traces.keys() & group):
            self.unread["collectives are missing from some ranks' traces, which do not wait for them"] += 1
        if any(part.splits_bytes for part in parts.values()):
            return self._uneven(first.group or group, parts)
        size_bytes = _size_bytes(parts, len(group))
        if (key := (first.name, *group, size_bytes)) not in self._cached_work:
            groups = self._groups(np.array(group))
            self._cached_work[key] = Collective(first.name, groups, size_bytes, lockstep=True)
        return self._cached_work[key]

    def _uneven(self, group: tuple[int, ...], parts: Mapping[int, Transfer]) -> Work:
        """Return an all-to-all's own flows. A rank that has no trace sends as the others do on average."""
        rows = {
            rank: part.splits_bytes or (part.size_bytes / len(group),) * len(group)
            for rank, part in parts.items()
        }
        if any(len(row) != len(group) for row in rows.values()):
            raise InputError("an all-to-all's splits are not one for each rank. Give traces of the same job.")
        mean = np.mean(list(rows.values()), axis=0)
        sent_bytes = np.array([rows.get(rank, mean) for rank in group])
        np.fill_diagonal(sent_bytes, 0)
        source, target = np.nonzero(sent_bytes)
        ranks = self._replica_offsets + np.array(group)
        return Exchange(Pairs.of(ranks[:, source], ranks[:, target], sent_bytes[source, target]))

    def _groups(self, group: Ints) -> Ints:
        """Return the group in every replica. The first traced group of a stride stands for the untraced."""
        size, stride = len(group), int(group[1] - group[0]) if len(group) > 1 else 1
        is_regular = stride > 0 and (np.diff(group) == stride).all() and self._ranks % (size * stride) == 0
        rows = group[None, :]
        if is_regular and len(self._untraced) and min(self._traces) in group:
            alike = np.arange(self._ranks).reshape(-1, size, stride).swapaxes(1, 2).reshape(-1, size)
            is_untraced = np.isin(alike, self._untraced).all(axis=1) & ~np.isin(alike, group).any(axis=1)
            rows = np.concatenate([rows, alike[is_untraced]])
        copies = self._replica_offsets[:, :, None] + rows
        if self._options["join_replicas"] and is_regular and size * stride == self._ranks:
            return copies.swapaxes(0, 1).reshape(len(rows), -1)
        return copies.reshape(-1, size)

    def _wait_for_untraced_s(self, matched: MatchedTransfer) -> float:
        """Return the last traced rank's wait for the rest: its kernel's time, less the transfer's own."""
        rank, first = next(iter(matched.parts.items()))
        members = self._members(first) if first.peer is None else (rank, first.peer)
        recorded_s = min(part.recorded_s for part in matched.parts.values())
        if not recorded_s or self._traces.keys() >= set(members):
            return 0.0
        size_bytes = _size_bytes(matched.parts, len(members))
        if (planner := self._recorded_on) is None:
            return max(recorded_s - _SLOWEST_LATENCY_S - 2 * size_bytes / _SLOWEST_BYTES_PER_S, 0.0)
        name = first.name if first.peer is None else "send-recv"
        if (key := (name, *members, size_bytes)) not in self._as_recorded_s:
            work = Collective(name, np.array([members]), size_bytes, lockstep=True)
            self._as_recorded_s[key] = planner.plan(work, np.arange(self._ranks)).time_s
        return max(recorded_s - self._as_recorded_s[key], 0.0)

    @cached_property
    def _recorded_on(self) -> Planner | None:
        """The preset that has the trace's GPU, so that no wait depends on the cluster of the replay."""
        if (preset := preset_of_gpu(next(iter(self._traces.values())).device)) is None:
            return None
        return Planner(load_cluster(preset, -(-self._ranks // load_cluster(preset).gpus)))


def _size_bytes(parts: Mapping[int, Transfer], ranks: int) -> float:
    """A trace has one rank's input, and nccl-tests counts all ranks' inputs of a gather."""
    largest = max(parts.values(), key=lambda part: part.size_bytes)
    return largest.size_bytes * (ranks if "gather" in largest.name else 1)


def _late_starts_s(traces: Mapping[int, RankTrace]) -> dict[int, float]:
    """Return how long after the first each rank started.

    The hosts' clocks may disagree, so a rank is only as late as its first collective bears out too.
    """
    leads_s = {rank: trace.lead_s for rank, trace in traces.items() if trace.lead_s is not None}
    if len(leads_s) < len(traces):
        return dict.fromkeys(traces, 0.0)
    first_s, longest_s = min(trace.start_s for trace in traces.values()), max(leads_s.values())
    return {rank: min(trace.start_s - first_s, longest_s - leads_s[rank]) for rank, trace in traces.items()}
