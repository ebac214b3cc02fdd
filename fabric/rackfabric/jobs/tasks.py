"""What the engine runs: jobs, made of tasks that wait for one another. Ranks count within a job."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rackfabric.arrays import Ints
from rackfabric.traffic import AllPairs, Pairs


@dataclass(frozen=True, eq=False)
class Compute:
    """Work that uses no link."""

    time_s: float


@dataclass(frozen=True, eq=False)
class Collective:
    """One collective that every row of `groups` runs at once, in step, `repeat` times back to back.

    Tasks that share one of these objects, or its `groups`, share the work of routing it. That is how
    replicas fold: a training step names each distinct collective once, on all its groups.
    `lockstep` asks for paced sharing unless the user chose otherwise.
    """

    name: str
    groups: Ints
    size_bytes: float
    algorithm: str = "auto"
    repeat: int = 1
    lockstep: bool = False


@dataclass(frozen=True, eq=False)
class Exchange:
    """Transfers that start together, `repeat` times back to back. Each is its amount x `scale_bytes`.

    A `posted` exchange's kernel addresses all peers at once, as expert-parallel libraries do, and so does
    not pay the collective library's cost for each further peer.
    """

    pattern: Pairs | AllPairs
    scale_bytes: float = 1.0
    repeat: int = 1
    lockstep: bool = False
    posted: bool = False


Work = Compute | Collective | Exchange


@dataclass(frozen=True, slots=True, eq=False)
class Task:
    """Work that starts when the tasks numbered in `after` have ended.

    `late_s` holds some ranks back by so long from that moment. While a transfer runs it `takes` a share
    of its `processor` from the compute tasks that name the same one.
    """

    name: str
    work: Work
    after: tuple[int, ...] = ()
    late_s: Mapping[int, float] | None = None
    processor: int | None = None
    takes: float = 0.0


@dataclass(frozen=True, eq=False)
class Job:
    """Tasks on some GPUs. `gpus[rank]` is a rank's GPU number in the cluster."""

    name: str
    gpus: Ints
    tasks: list[Task] = field(default_factory=list)
    start_s: float = 0.0
    late_s: Mapping[int, float] | None = None  # ranks that join so long after the start

    def add(self, task: Task) -> int:
        """Append a task and return its number."""
        self.tasks.append(task)
        return len(self.tasks) - 1
