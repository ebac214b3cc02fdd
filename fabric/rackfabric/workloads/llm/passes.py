"""A pass through a model's layers as a sequence of kernels and transfers, and its tasks for the engine."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from rackfabric.base.arrays import Ints
from rackfabric.jobs.tasks import Collective, Kernels, KernelTime, Task, Transfer

COMPUTE = "compute"
Dependencies = tuple[int, ...]  # the indices of the tasks that a later task waits for


class Operation(NamedTuple):
    """Some kernels or a transfer. `kind` is compute, or the parallelism that a transfer serves."""

    kind: str
    name: str
    work: KernelTime | Transfer


ConcurrentOps = tuple[Operation, ...]  # start together; the next ones wait for them all
Pass = tuple[ConcurrentOps, ...]


def compute_ops(name: str, time: KernelTime) -> ConcurrentOps:
    return (Operation(COMPUTE, name, time),) if time.time_s > 0 else ()


def transfer_ops(kind: str, name: str, transfers: Iterable[Transfer]) -> ConcurrentOps:
    return tuple(Operation(kind, name, transfer) for transfer in transfers)


def collective_ops(kind: str, name: str, groups: Ints, size_bytes: float, repeat: int = 1) -> ConcurrentOps:
    """Return one collective that every row of `groups` runs, or no operation if it would move nothing."""
    if groups.shape[1] == 1 or not size_bytes or not repeat:
        return ()
    work = Collective(name, groups, size_bytes, repeat=repeat, lockstep=True)
    return (Operation(kind, f"{kind}-parallel {name}", work),)


def in_sequence(*parts: ConcurrentOps) -> Pass:
    """Return the pass that runs `parts` one after another. Empty parts are dropped."""
    return tuple(part for part in parts if part)


@dataclass(slots=True, eq=False)
class ModelTask(Task):
    """A task with its operation's `kind`, its `lane`, and whether it is `overlapped` with kernels."""

    kind: str = COMPUTE
    lane: int = 0
    overlapped: bool = False


class TaskWriter:
    """Collects a model's tasks. A lane is a set of ranks that work in lockstep, such as a stage."""

    def __init__(self, lanes: Sequence[Ints]) -> None:
        self.tasks: list[ModelTask] = []
        # Equal kernels are one object, so that the engine works out their load once.
        self._kernels = cache(lambda time, lane: Kernels(time, lanes[lane]))

    def add(
        self, operations: Pass, after: Dependencies, lane: int, in_background: bool = False
    ) -> Dependencies:
        """Append a pass, and return the tasks with which it ends."""
        for concurrent in operations:
            overlapped = in_background or concurrent[0].kind == COMPUTE
            first = len(self.tasks)
            for kind, name, work in concurrent:
                if isinstance(work, KernelTime):
                    self.tasks.append(ModelTask(name, self._kernels(work, lane), after, lane=lane))
                else:
                    self.tasks.append(ModelTask(name, work, after, None, kind, lane, overlapped))
            after = tuple(range(first, len(self.tasks)))
        return after
