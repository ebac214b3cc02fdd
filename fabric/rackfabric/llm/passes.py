"""A pass through some layers as compute and transfers, and how it is written into a job."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rackfabric.arrays import Floats, Ints
from rackfabric.jobs.tasks import Collective, Compute, Exchange, Job, Task, Work

COMPUTE = "compute"
After = tuple[int, ...]


class Part(NamedTuple):
    """Some work, and its `kind`: compute, or the parallelism that it serves."""

    kind: str
    name: str
    work: Work


Beat = tuple[Part, ...]  # parts that start together; the next beat waits for them all
Pass = tuple[Beat, ...]


def computing(name: str, time_s: float) -> Beat:
    return (Part(COMPUTE, name, Compute(time_s)),) if time_s > 0 else ()


def moving(kind: str, name: str, works: Iterable[Collective | Exchange]) -> Beat:
    return tuple(Part(kind, name, work) for work in works)


def collective(kind: str, name: str, groups: Ints, size_bytes: float, repeat: int = 1) -> Beat:
    """Return a collective on all its groups, or nothing where there is nothing to move."""
    if groups.shape[1] == 1 or not size_bytes or not repeat:
        return ()
    work = Collective(name, groups, size_bytes, repeat=repeat, lockstep=True)
    return (Part(kind, f"{kind}-parallel {name}", work),)


def in_turn(*beats: Beat) -> Pass:
    return tuple(beat for beat in beats if beat)


def slowest(healths: Sequence[Floats]) -> dict[int, float]:
    """Return the speeds of processors whose GPUs have these healths: GPUs in step wait for the slowest."""
    # A dead GPU is for the engine to report.
    return {number: float(health.min()) for number, health in enumerate(healths) if 0 < health.min() < 1}


@dataclass(frozen=True)
class Script:
    """A job as it is written, with each task's kind and whether compute may go on beside it.

    `speeds` gives the processors that are slowed, with the share of their speed that is left.
    """

    job: Job
    collective_share: float = 0.0
    speeds: Mapping[int, float] = field(default_factory=dict)
    kinds: list[str] = field(default_factory=list)
    beside: list[bool] = field(default_factory=list)

    def add(self, part: Part, after: After, processor: int, beside: bool = False) -> int:
        """Append a task on the GPUs that `processor` stands for, and return its number."""
        beside = beside and part.kind != COMPUTE
        self.kinds.append(part.kind)
        self.beside.append(beside)
        takes = self.collective_share if beside else 0.0
        work = part.work
        if processor in self.speeds and isinstance(work, Compute):
            work = Compute(work.time_s / self.speeds[processor])
        return self.job.add(Task(part.name, work, after, processor=processor, takes=takes))

    def play(self, beats: Pass, after: After, processor: int, beside: bool = False) -> After:
        """Append a pass, and return the tasks with which it ends."""
        for beat in beats:
            overlapped = beside or beat[0].kind == COMPUTE
            after = tuple([self.add(part, after, processor, overlapped) for part in beat])
        return after
