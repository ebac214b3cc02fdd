"""Join the ranks of a recording into one job's tasks. A group's collectives are matched in order."""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import numpy as np

from rackfabric.base.arrays import Ints
from rackfabric.base.errors import InputError
from rackfabric.collectives.traffic import Pairs
from rackfabric.formats.traces.recording import Node, RankTrace, Transfer
from rackfabric.jobs.tasks import Collective, Delay, Exchange, Kernels, KernelTime, Task, Work
from rackfabric.workloads.replay.options import ReplayOptions

_NOTHING = Delay(0.0)


@dataclass
class _Meeting:
    """One transfer, and the nodes of the ranks that take part."""

    task: int
    parts: dict[int, Transfer] = field(default_factory=dict)


class JobTasks:
    """The tasks of a recording of `ranks` ranks. With fewer traces than that, the busiest stands for all."""

    def __init__(self, traces: Mapping[int, RankTrace], ranks: int, options: ReplayOptions) -> None:
        self._ranks, self._options = ranks, options
        self._copies = np.arange(options["replicas"])[:, None] * ranks
        self.is_whole = len(traces) == ranks
        busiest = max(sorted(traces), key=lambda rank: sum(node.kernels_s for node in traces[rank].nodes))
        self.traces = dict(traces) if self.is_whole else {busiest: traces[busiest]}
        self.unread = sum((trace.unread for trace in self.traces.values()), Counter[str]())
        self._names: list[str] = []
        self._works: list[Work] = []
        self._after: list[list[int]] = []
        self._meetings: dict[Hashable, _Meeting] = {}
        self._known: dict[Hashable, Work] = {}  # so that equal transfers are planned once
        for rank, trace in self.traces.items():
            self._add_rank(rank, trace.nodes)
        for meeting in self._meetings.values():
            self._works[meeting.task] = self._transfer(meeting.parts)
        each = zip(self._names, self._works, self._after, strict=True)
        self.tasks = [Task(name, work, tuple(sorted(set(after)))) for name, work, after in each]

    def _add(self, name: str, work: Work) -> int:
        self._names.append(name)
        self._works.append(work)
        self._after.append([])
        return len(self._works) - 1

    def _add_rank(self, rank: int, nodes: list[Node]) -> None:
        own = (self._copies + (rank if self.is_whole else np.arange(self._ranks))).ravel()
        seen: Counter[Hashable] = Counter()
        tasks = [
            self._meet(rank, node.transfer, seen) if node.transfer else self._alone(node, own)
            for node in nodes
        ]
        for node, task in zip(nodes, tasks, strict=True):
            self._after[task] += (tasks[before] for before in node.after)

    def _alone(self, node: Node, ranks: Ints) -> int:
        gpu, host = self._options["compute_scale"], self._options["host_scale"]
        if node.kernels_s * gpu and not node.beside:
            return self._add("compute", Kernels(KernelTime(compute_s=gpu * node.kernels_s), ranks))
        if node.launches_s:  # The kernels end as late as if they all started together at this time.
            launched_s, before_s = np.array(node.launches_s).T
            return self._add("host", Delay(float((host * launched_s - gpu * before_s).max())))
        return self._add(
            "compute" if node.beside else "host", Delay(gpu * node.kernels_s + host * node.host_s)
        )

    def _meet(self, rank: int, transfer: Transfer, seen: Counter[Hashable]) -> int:
        """Return the task that ends when this rank's part in a transfer does."""
        is_pair = transfer.name in ("send", "recv")
        if transfer.name == "unknown":
            return self._add("unknown", _NOTHING)
        if is_pair and not self.is_whole:
            self.unread["sends and receives need their peers' traces, and take no time"] += 1
            return self._add(transfer.name, _NOTHING)
        if not all(0 <= member < self._ranks for member in (*transfer.group, transfer.peer * is_pair)):
            raise InputError(
                f"rank {rank} has a {transfer.name} with a rank outside the job's {self._ranks:,}."
            )
        ends = (rank, transfer.peer) if transfer.name == "send" else (transfer.peer, rank)
        between = (
            ("pair", *ends, transfer.tag) if is_pair else tuple(sorted(transfer.group or range(self._ranks)))
        )
        seen[between] += 1
        if (key := (between, seen[between])) not in self._meetings:
            self._meetings[key] = _Meeting(self._add("send" if is_pair else transfer.name, _NOTHING))
        meeting = self._meetings[key]
        meeting.parts[rank] = transfer
        if transfer.name != "recv":
            return meeting.task
        arrived = self._add("recv", _NOTHING)  # A send does not wait for its receiver.
        self._after[arrived].append(meeting.task)
        return arrived

    def _transfer(self, parts: Mapping[int, Transfer]) -> Work:
        rank, first = min(parts.items(), key=lambda part: part[1].name != "send")
        if first.name in ("send", "recv"):
            if len(parts) < 2:
                self.unread["sends or receives have no match, and take no time"] += 1
                return _NOTHING
            pairs = Pairs.of(self._copies + rank, self._copies + first.peer, first.size_bytes)
            return self._known.setdefault((rank, first), Exchange(pairs))
        group = sorted(first.group or range(self._ranks))
        if len({part.name for part in parts.values()}) > 1:
            raise InputError(
                "the ranks' collectives do not come in the same order. Give traces of the same steps."
            )
        if self.is_whole and len(parts) < len(group):
            self.unread["collectives are missing from some ranks' traces, which do not wait for them"] += 1
        # nccl-tests counts what all ranks put in, where that is gathered.
        size_bytes = max(part.size_bytes for part in parts.values()) * (
            len(group) if "gather" in first.name else 1
        )
        if (key := (first.name, *group, size_bytes)) not in self._known:
            self._known[key] = Collective(
                first.name, self._groups(np.array(group)), size_bytes, lockstep=True
            )
        return self._known[key]

    def _groups(self, group: Ints) -> Ints:
        """Return a group in every copy and, if one rank stands for all, the other groups like it."""
        size, stride = len(group), int(group[1] - group[0]) if len(group) > 1 else 1
        is_regular = stride > 0 and (np.diff(group) == stride).all() and self._ranks % (size * stride) == 0
        rows = group[None, :]
        if is_regular and not self.is_whole:
            rows = np.arange(self._ranks).reshape(-1, size, stride).swapaxes(1, 2).reshape(-1, size)
        copies = self._copies[:, :, None] + rows
        if self._options["join_replicas"] and is_regular and size * stride == self._ranks:
            return copies.swapaxes(0, 1).reshape(len(rows), -1)
        return copies.reshape(-1, size)
