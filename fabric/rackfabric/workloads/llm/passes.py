"""A pass through some layers as kernels and transfers, and how it is written as tasks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from rackfabric.base.arrays import Ints
from rackfabric.jobs.tasks import Collective, Kernels, KernelTime, Task, Transfer

COMPUTE = "compute"
After = tuple[int, ...]  # the numbers of the tasks that something waits for


class Operation(NamedTuple):
    """Some kernels or a transfer. `kind` is compute, or the parallelism that a transfer serves."""

    kind: str
    name: str
    work: KernelTime | Transfer


Together = tuple[Operation, ...]  # operations that start together; what follows waits for them all
Pass = tuple[Together, ...]


def computing(name: str, time: KernelTime) -> Together:
    return (Operation(COMPUTE, name, time),) if time.time_s > 0 else ()


def moving(kind: str, name: str, transfers: Iterable[Transfer]) -> Together:
    return tuple(Operation(kind, name, transfer) for transfer in transfers)


def collective(kind: str, name: str, groups: Ints, size_bytes: float, repeat: int = 1) -> Together:
    """Return a collective on all its groups, or nothing where there is nothing to move."""
    if groups.shape[1] == 1 or not size_bytes or not repeat:
        return ()
    work = Collective(name, groups, size_bytes, repeat=repeat, lockstep=True)
    return (Operation(kind, f"{kind}-parallel {name}", work),)


def in_turn(*parts: Together) -> Pass:
    return tuple(together for together in parts if together)


@dataclass(frozen=True, slots=True, eq=False)
class ModelTask(Task):
    """A task with its operation's `kind`, its `lane`, and whether it is `overlapped` with kernels."""

    kind: str = COMPUTE
    lane: int = 0
    overlapped: bool = False


class TaskWriter:
    """Collects a model's tasks. A lane is some ranks that work in step, such as a pipeline stage's."""

    def __init__(self, lanes: Sequence[Ints]) -> None:
        self.tasks: list[ModelTask] = []
        # Equal kernels are one object, so that the engine works out their load once.
        self._kernels = cache(lambda time, lane: Kernels(time, lanes[lane]))

    def add(self, operations: Pass, after: After, lane: int, in_background: bool = False) -> After:
        """Append a pass, and return the tasks with which it ends."""
        for together in operations:
            overlapped, first = in_background or together[0].kind == COMPUTE, len(self.tasks)
            for kind, name, work in together:
                if isinstance(work, KernelTime):
                    self.tasks.append(ModelTask(name, self._kernels(work, lane), after, lane=lane))
                else:
                    self.tasks.append(ModelTask(name, work, after, None, kind, lane, overlapped))
            after = tuple(range(first, len(self.tasks)))
        return after

    def add_step(self, operations: Pass, after: After, lane: int, overlapped: bool) -> After:
        """Append kernels and then their transfers, or both at once if they are `overlapped`."""
        if not overlapped:
            return self.add(operations, after, lane)
        return self.add(operations[:1], after, lane) + self.add(operations[1:], after, lane, True)
