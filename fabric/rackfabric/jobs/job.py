"""`Job`: some ranks and what they do. Scenario files, benchmarks and language models all build one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Annotated, Any, Protocol, TypedDict, Unpack

from rackfabric.base.arrays import Ints
from rackfabric.base.errors import InputError
from rackfabric.base.files.schema import validate
from rackfabric.base.files.text import FileCache
from rackfabric.base.options import Option, takes_options
from rackfabric.base.units import quoted
from rackfabric.collectives.matrices import Algorithm
from rackfabric.jobs.tables import JobSettings, StepTable
from rackfabric.jobs.tasks import PlacedJob
from rackfabric.topology.cluster import Cluster, Fault

Ranks = str | Iterable[int]
Duration = str | float


@dataclass(frozen=True, eq=False)
class Step:
    """The handle of a step, which later steps give as `after`."""

    table: StepTable
    after: "tuple[Step | str, ...] | None" = None  # None is the step before
    then: Callable[[float], object] | None = None

    def __repr__(self) -> str:
        return f"<Step {self.table.name or self.table.kind}>"


@dataclass(frozen=True, eq=False)
class JobSite:
    """Where a workload runs: rank r on `gpus[r]`, beside other jobs and under timed faults."""

    cluster: Cluster
    gpus: Ints
    other_jobs_gpus: Sequence[Ints] = ()
    faults: Sequence[Fault] = ()
    sharing: str = "auto"


class Workload(Protocol):
    """Work, such as a language model's, whose tasks depend on where it runs."""

    @property
    def kind(self) -> str:
        """Its key in a scenario's job, for messages."""

    def group_sizes(self, ranks: int) -> Sequence[int]:
        """Return the sizes of the groups of consecutive ranks to keep inside a rack, most important first."""

    def placed_on(self, site: JobSite) -> PlacedJob:
        """Return one round of its tasks. The job gives them their name, start and repeats."""


class StepOptions(TypedDict, total=False):
    name: Annotated[str | None, Option("The step's name, in results and for `after`.", left_out="its kind")]
    after: Annotated[
        Step | str | Iterable[Step | str] | None,
        Option("The steps that it waits for, as handles or names; [] is none.", left_out="the step before"),
    ]
    repeat: Annotated[int, Option("How many times it runs, one after another.", default=1)]
    late: Annotated[Mapping[Any, Duration] | None, Option('Ranks that are late for it, as {"0-3": "1 ms"}.')]
    then: Annotated[
        Callable[[float], object] | None,
        Option(
            "A function that is called with the time when the step ends, once in each simulation. It may add "
            "steps to this job."
        ),
    ]


class TransferOptions(StepOptions, total=False):
    ranks: Annotated[
        Ranks | None, Option("The job's ranks that take part. The first is the root.", left_out="all")
    ]
    group: Annotated[
        str | Mapping[str, int] | Iterable[Ranks] | None,
        Option("Groups that all run it at once: a name from the job's `groups`, or the groups themselves."),
    ]


class Job:
    """Steps that some GPUs take together. Add steps with the methods, then pass the job to `simulate`.

    Parameters
    ----------
    name
        The job's name in results. By default it is job0, job1 and so on.
    ranks
        GPU numbers, as "0-71" or a list, or a count of free, working GPUs. By default all GPUs.
    workload
        A `Training`, a `Serving` or a `Replay`, in place of steps.
    hosts
        On a real fabric, the hosts whose GPUs it takes, as "node[01-16]", in place of `ranks`.
    placement
        For a count of ranks: "aligned" to keep groups whole (the default with a workload), "packed" (the
        default without), "scattered" evenly over the racks, or "random".
    vpod
        The vPod that the job runs in.
    start
        When the job starts, as "2 ms" or in seconds.
    repeat
        Rounds of all its steps, each after the whole of the one before.
    late
        Ranks that join late, and how long after the start, as {"0-3": "1 ms"}.
    groups
        Process groups by name. Each is {"size": 8, "stride": 1}, a list of ranks, or a list of such lists.
    weight
        The job's share of a contended link against other jobs' weights, as a traffic class gives.

    Examples
    --------
    >>> from rackfabric import load_cluster, simulate
    >>> job = Job("mine", ranks="0-1")
    >>> first = job.compute("5 ms")
    >>> last = job.collective("send-recv", "1.8 GB", after=[first])
    >>> round(simulate(load_cluster(ideal=True), [job]).jobs[0].time_s, 9)
    0.006
    """

    def __init__(
        self,
        name: str | None = None,
        ranks: int | Ranks | None = None,
        *,
        workload: Workload | None = None,
        hosts: str | None = None,
        placement: str | None = None,
        vpod: str | None = None,
        start: Duration = 0.0,
        repeat: int = 1,
        late: Mapping[Any, Duration] | None = None,
        groups: Mapping[str, Any] | None = None,
        weight: float = 1.0,
    ) -> None:
        where = {"ranks": ranks, "hosts": hosts, "placement": placement, "vpod": vpod, "groups": groups or {}}
        when = {"start": _with_units(start), "repeat": repeat, "late": _with_units(late or {})}
        self.settings = validate(JobSettings, {"name": name, "weight": weight, **where, **when}, "Job")
        if workload is not None and not hasattr(workload, "placed_on"):
            raise InputError(
                f"Job: workload must be a Training, a Serving or a Replay, not {quoted(workload)}."
            )
        self.workload = workload
        self.steps: list[Step] = []
        self.files = FileCache()

    def __repr__(self) -> str:
        does = self.workload.kind if self.workload else f"{len(self.steps):,} steps"
        return f"<Job {self.settings.name or '(unnamed)'}: {does}>"

    @takes_options
    def compute(self, time: Duration, **options: Unpack[StepOptions]) -> Step:
        """Add a plain delay of all ranks, and return its handle. Faults and other jobs do not lengthen it.

        Parameters
        ----------
        time
            How long it takes, as "5 ms" or in seconds.
        **options
            `name`, `after`, `repeat`, `late` and `then`.

        Examples
        --------
        >>> Job().compute("5 ms", name="forward")
        <Step forward>
        """
        return self._add("compute", {"compute": _with_units(time), **options})

    @takes_options
    def collective(
        self,
        collective: str,
        size: str | float | None = None,
        *,
        algorithm: str | Algorithm | None = None,
        **options: Unpack[TransferOptions],
    ) -> Step:
        """Add a collective, and return its handle.

        Parameters
        ----------
        collective
            Its name, such as "all-reduce".
        size
            Its size as nccl-tests counts it, as "7.2 GB" or in bytes. A barrier has none.
        algorithm
            A name such as "ring", or your own function as for `bench`. By default the fastest.
        **options
            `name`, `after`, `repeat`, `late`, `then`, `ranks` and `group`.

        Examples
        --------
        >>> Job().collective("all-gather", "1 GB", group={"size": 8})
        <Step all-gather>
        """
        keys = {"collective": collective, "size": size, "algorithm": algorithm}
        return self._add("collective", {**keys, **options})

    @takes_options
    def traffic(
        self, flows: Any, *, start_unit: str | None = None, **options: Unpack[TransferOptions]
    ) -> Step:
        """Add transfers that all start together, and return their handle.

        Parameters
        ----------
        flows
            A square NumPy or SciPy array of bytes with a row for each sender, or the path of a file of flows.
        start_unit
            The unit of a file's start times, if it does not say: "s", "ms", "us", "ns" or "ps".
        **options
            `name`, `after`, `repeat`, `late`, `then`, `ranks` and `group`.

        Examples
        --------
        >>> Job(ranks=2).traffic([[0, 1e9], [0, 0]])
        <Step traffic>
        """
        return self._add("traffic", {"traffic": flows, "start_unit": start_unit, **options})

    @takes_options
    def checkpoint(self, size: str | float, **options: Unpack[TransferOptions]) -> Step:
        """Add a write to the cluster's shared store, and return its handle.

        Parameters
        ----------
        size
            What the ranks write in all, as "600 GB" or in bytes.
        **options
            `name`, `after`, `repeat`, `late`, `then`, `ranks` and `group`.

        Examples
        --------
        >>> Job().checkpoint("600 GB")
        <Step checkpoint>
        """
        return self._add("checkpoint", {"checkpoint": size, **options})

    @takes_options
    def restore(self, size: str | float, **options: Unpack[TransferOptions]) -> Step:
        """Add a read from the cluster's shared store, and return its handle.

        Parameters
        ----------
        size
            What the ranks read in all, as "600 GB" or in bytes.
        **options
            `name`, `after`, `repeat`, `late`, `then`, `ranks` and `group`.

        Examples
        --------
        >>> Job().restore("600 GB")
        <Step restore>
        """
        return self._add("restore", {"restore": size, **options})

    def pattern(self, pattern: str, **keys: Any) -> Step:
        """Add generated traffic, and return its handle.

        Parameters
        ----------
        pattern
            "incast", "permutation", "weight-sync", "moe-dispatch" or "moe-combine".
        **keys
            The pattern's keys as in a scenario file, such as `size`, and the options of `traffic`.

        Examples
        --------
        >>> Job().pattern("incast", size="1 GB", target=3)
        <Step incast>
        """
        return self._add("pattern", {"pattern": pattern, **keys})

    def _add(self, method: str, keys: dict[str, Any]) -> Step:
        after, then = keys.pop("after", None), keys.pop("then", None)
        keys["late"], where = _with_units(keys.get("late")), f"Job.{method}"
        if after is not None:
            after = (after,) if isinstance(after, str) or not isinstance(after, Iterable) else tuple(after)
            if not all(isinstance(before, Step | str) for before in after):
                raise InputError(f"{where}: after takes the handles that steps return, or steps' names.")
        if then is not None and not callable(then):
            raise InputError(f"{where}: then must be a function that takes the time, not {quoted(then)}.")
        table = validate(StepTable, {key: value for key, value in keys.items() if value is not None}, where)
        self.steps.append(Step(table, after, then))
        return self.steps[-1]


def _with_units(time: Any) -> Any:
    """Return a time, or a dict of times, with numbers as seconds. A file must give every time's unit."""
    if isinstance(time, Mapping):
        return {key: _with_units(value) for key, value in time.items()}
    return f"{float(time)!r} s" if isinstance(time, Real) and not isinstance(time, bool) else time
