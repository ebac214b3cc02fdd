"""What the engine runs: placed jobs, made of tasks that wait for one another. Ranks count within a job."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from rackfabric.base import limits
from rackfabric.base.arrays import Ints, distinct
from rackfabric.base.errors import InputError
from rackfabric.collectives.experts import Dispatcher
from rackfabric.collectives.matrices import Algorithm
from rackfabric.collectives.traffic import AllPairs, Pairs
from rackfabric.topology.cluster import Cluster


@dataclass(frozen=True, eq=False)
class Delay:
    """A wait of all the job's ranks. It uses no resource, so nothing slows it."""

    time_s: float


@dataclass(slots=True, unsafe_hash=True)  # Never changed. Frozen, it would take three times as long to make.
class KernelTime:
    """How long some kernels take, one after another, on a healthy GPU that does nothing else."""

    compute_s: float = 0.0  # the kernels that arithmetic bounds
    hbm_s: float = 0.0  # the kernels that HBM bounds
    launch_s: float = 0.0  # the fixed costs of all of them
    hidden_compute_s: float = 0.0  # the arithmetic within `hbm_s`, which shows only on a slow GPU
    hbm_bytes: float = 0.0  # read and written by all of them

    @property
    def time_s(self) -> float:
        return self.compute_s + self.hbm_s + self.launch_s

    def __add__(self, other: "KernelTime") -> "KernelTime":
        return KernelTime(
            self.compute_s + other.compute_s,
            self.hbm_s + other.hbm_s,
            self.launch_s + other.launch_s,
            self.hidden_compute_s + other.hidden_compute_s,
            self.hbm_bytes + other.hbm_bytes,
        )

    def __rmul__(self, times: float) -> "KernelTime":
        return KernelTime(
            times * self.compute_s,
            times * self.hbm_s,
            times * self.launch_s,
            times * self.hidden_compute_s,
            times * self.hbm_bytes,
        )

    def __sub__(self, other: "KernelTime") -> "KernelTime":
        return self + -1 * other


@dataclass(frozen=True, eq=False)
class Kernels:
    """Kernels that each of `ranks` runs on its GPU. The ranks work in step, at the pace of the slowest."""

    time: KernelTime
    ranks: Ints


@dataclass(frozen=True, eq=False)
class Collective:
    """One collective that every row of `groups` runs at once, in step, `repeat` times back to back.

    Tasks that share one of these objects, or its `groups`, share the work of routing it. So a training
    step names each distinct collective once, on all its groups. `lockstep` asks for paced sharing unless
    the user chose otherwise. A transfer `in_graph` was recorded beforehand, so the host does not launch it.
    A dispatch or a combine has a `Dispatcher` for its algorithm, and one rank's tokens for its size.
    """

    name: str
    groups: Ints
    size_bytes: float
    algorithm: str | Algorithm | Dispatcher = "auto"
    repeat: int = 1
    lockstep: bool = False
    in_graph: bool = False

    @property
    def ranks(self) -> Ints:
        return self.groups.ravel()

    @property
    def senders(self) -> Ints:
        return self.ranks


class StoreTransfer(Collective):
    """Each group writes `size_bytes` to the shared store in a "checkpoint", or reads it in a "restore"."""

    @property
    def writes(self) -> bool:
        return self.name == "checkpoint"


@dataclass(frozen=True, eq=False)
class Exchange:
    """Transfers that start together, `repeat` times back to back. Each is its amount x `scale_bytes`."""

    pattern: Pairs | AllPairs
    scale_bytes: float = 1.0
    repeat: int = 1
    lockstep: bool = False
    in_graph: bool = False

    @cached_property
    def ranks(self) -> Ints:
        return distinct(self.pattern.endpoints)[0]

    @property
    def senders(self) -> Ints:
        return self.pattern.source if isinstance(self.pattern, Pairs) else self.pattern.member


Transfer = Collective | Exchange
Work = Delay | Kernels | Transfer


@dataclass(slots=True, eq=False)
class Task:
    """Work that starts when the tasks numbered in `after` have ended. `late_s` holds some ranks back."""

    name: str
    work: Work
    after: tuple[int, ...] = ()
    late_s: Mapping[int, float] | None = None


class Extrapolation(NamedTuple):
    """A long job that is cut short takes its tasks' time, plus `times` what they take beyond `other_form`.

    `times` is negative if the other form is the longer one. With `like`, that form is not simulated: each of
    its tasks lasts as long as the job's own task of that number did.

    That holds only while nothing disturbs the job. Otherwise the engine runs the job that `whole` returns.
    """

    other_form: "PlacedJob"
    times: float
    whole: "Callable[[], PlacedJob]"
    # Given the extrapolated run, it returns a job to run in its place if that run was too short to tell.
    longer: "Callable[[Any], PlacedJob | None]" = lambda _: None
    like: Sequence[int] = ()


@dataclass(frozen=True, eq=False)
class PlacedJob:
    """A job as the engine takes it. `gpus[rank]` is a rank's GPU number in the cluster."""

    name: str
    gpus: Ints
    tasks: list[Task]
    start_s: float = 0.0
    late_s: Mapping[int, float] | None = None  # ranks that join so long after the start
    working_ranks: Ints | None = None  # if some ranks are idle, whose death it then survives
    # Each is called once, with the time, when the numbered task ends. It may append to `tasks`.
    on_end: dict[int, Callable[[float], None]] = field(default_factory=dict)
    summarize: Callable[[Any], Any] | None = None  # from the engine's run to a workload's own result
    extrapolation: Extrapolation | None = None
    weight: float = 1.0  # its share of a contended link, against other jobs' weights
    memory_bytes: float = 0.0  # the HBM that it holds on each working GPU while it runs
    # If its GPUs are free only once other jobs have ended, `gpus` and `tasks` are provisional. This function
    # then gives the job as it runs, from the cluster as it is at its start and the running jobs' GPUs.
    place_at_start: "Callable[[Cluster, Sequence[Ints]], PlacedJob] | None" = None
    # Called with an `engine.driver.DrivenJob` whenever the job starts. The job lasts until it finishes that.
    driver: Callable[[Any], object] | None = None

    @property
    def working_gpus(self) -> Ints:
        return self.gpus if self.working_ranks is None else self.gpus[self.working_ranks]


@dataclass
class Totals:
    """What all jobs of a run ask for together, so that many modest ones cannot add up past a limit."""

    steps: int = 0
    dependencies: int = 0
    ranks: int = 0

    def add(self, steps: int = 0, dependencies: int = 0, ranks: int = 0) -> None:
        """Count these too, and raise InputError if a total is then past its limit."""
        self.steps += steps
        self.dependencies += dependencies
        self.ranks += ranks
        if self.steps > limits.MAX_TASKS:
            raise InputError(
                f"the jobs and their repeats make {self.steps:,} steps, over the limit of "
                f"{limits.MAX_TASKS:,}. Repeat less."
            )
        if self.dependencies > limits.MAX_DEPENDENCIES:
            raise InputError(
                f"the steps have {self.dependencies:,} dependencies, over the limit of "
                f"{limits.MAX_DEPENDENCIES:,}. Repeat less, or move groups in step with --sharing auto."
            )
        if self.ranks > limits.MAX_NAMED_RANKS:
            raise InputError(
                f"`groups`, `late` and the steps' `ranks` name more ranks in all than the limit of "
                f"{limits.MAX_NAMED_RANKS:,}. Name fewer; steps that share a `group` count it once."
            )
