"""What a scenario file may say."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from rackfabric import limits
from rackfabric.collectives.catalog import ALGORITHMS, COLLECTIVES
from rackfabric.engine.planner import SHARINGS
from rackfabric.errors import InputError
from rackfabric.files.schema import Model, Share, Size, Time, fold_key, one_of, one_or_many, read_sizes
from rackfabric.jobs.totals import Totals
from rackfabric.llm.tables import ServeTable, TrainTable
from rackfabric.topology.cluster import shares_by_name

Names = Annotated[list[str], BeforeValidator(one_or_many)]
Numbers = str | list[int]
Shares = Annotated[dict[str, Share], BeforeValidator(shares_by_name)]
Positive = Annotated[int, Field(ge=1, le=10**9)]
Repeat = Annotated[int, Field(ge=1, le=limits.MAX_TASKS)]
CollectiveName = Annotated[str, one_of("collective", *COLLECTIVES)]
AlgorithmName = Annotated[str, one_of("algorithm", *ALGORITHMS)]


def _answering(guesses: dict[tuple[str, ...], str]) -> Any:
    """Return a validator that meets keys which people guess with the way to say what they mean."""

    def check(data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            for advice in (advice for keys, advice in guesses.items() if fold_key(key) in keys):
                raise InputError(f"unknown key {key!r}: {advice}.")
        return data

    return model_validator(mode="before")(check)


def exactly_one(table: Model, *keys: str) -> str:
    """Return which of `keys` the table gives."""
    given = [key for key in keys if getattr(table, key) is not None]
    if len(given) != 1:
        found = f"it has {' and '.join(given)}" if given else "it has none"
        raise InputError(f"give exactly one of {', '.join(keys)}; {found}.")
    return given[0]


class ClusterTable(Model):
    """The keys of `[cluster]` that are not settings of the topology."""

    topology: Any = "helios"
    ideal: bool = False
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    sharing: Annotated[str, one_of("sharing", *SHARINGS)] = "auto"
    tolerance: Annotated[Share, Field(lt=1)] = 0.0
    fail: Names = Field(default_factory=list)
    degrade: Shares = Field(default_factory=dict)


class FaultTable(Model):
    """Parts that die or slow down at a set time."""

    fail: Names = Field(default_factory=list)
    degrade: Shares = Field(default_factory=dict)
    at: Time = 0.0
    repair: Time | None = None
    reroute_delay: Time | None = None

    _guesses = _answering(
        {("part", "name", "target", "factor", "to"): 'write fail = "NAME" or degrade = "NAME=0.5"'}
    )

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not self.fail and not self.degrade:
            raise InputError('name a part, as fail = "rack0/switch3" or degrade = "rack0/gpu5/nic1=0.5".')
        if self.repair is not None and self.repair <= self.at:
            raise InputError("`repair` is a time on the same clock as `at`, and must come after it.")
        return self


class StridedGroups(Model):
    """All ranks in groups of `size`, whose members are `stride` apart."""

    size: Positive
    stride: Positive = 1


_MOE_KEYS = {"tokens", "hidden", "experts", "top_k", "skew", "bytes_per_value"}
# For each kind of step: the keys that it needs, and those that it may have.
STEP_KEYS: dict[str, tuple[set[str], set[str]]] = {
    "compute": (set(), set()),
    "barrier": (set(), {"algorithm", "ranks", "group"}),
    "collective": ({"size"}, {"algorithm", "ranks", "group"}),
    "traffic": (set(), {"ranks", "group"}),
    "incast": ({"size"}, {"target", "ranks", "group"}),
    "permutation": ({"size"}, {"ranks", "group"}),
    "moe-dispatch": ({"tokens", "hidden", "experts", "top_k"}, _MOE_KEYS | {"ranks", "group"}),
    "moe-combine": ({"tokens", "hidden", "experts", "top_k"}, _MOE_KEYS | {"ranks", "group"}),
}


class StepTable(Model):
    name: str | None = None
    after: Names | None = None
    repeat: Repeat = 1
    late: dict[str, Time] = Field(default_factory=dict)
    compute: Time | None = None
    collective: CollectiveName | None = None
    traffic: str | None = None
    pattern: (
        Annotated[str, one_of("pattern", "moe-dispatch", "moe-combine", "incast", "permutation")] | None
    ) = None
    size: Size | None = None
    algorithm: AlgorithmName = "auto"
    ranks: Numbers | None = None
    group: str | None = None
    target: Annotated[int, Field(ge=0)] = 0
    tokens: Positive = 1
    hidden: Positive = 1
    experts: Annotated[int, Field(ge=1, le=1_000_000)] = 1
    top_k: Positive = 1
    skew: Annotated[float, Field(ge=0, le=10)] = 0.0
    bytes_per_value: Annotated[float, Field(gt=0, le=16)] = 2.0

    _guesses = _answering(
        {
            (
                "needs",
                "depends_on",
                "depends",
                "deps",
                "wait_for",
            ): 'name earlier steps with after = ["NAME"]',
            ("matrix", "flows", "file", "csv"): 'give a file of flows, or a matrix, as traffic = "FILE.csv"',
            ("root",): 'the root is the first of the step\'s ranks, as in ranks = "5,0-4"',
            ("incast", "permutation", "moe"): 'write pattern = "incast", "permutation" or "moe-dispatch"',
        }
    )

    @model_validator(mode="before")
    @classmethod
    def _names_its_kind_rightly(cls, data: Any) -> Any:
        given = data if isinstance(data, dict) else {}
        if fold_key(given.get("collective")).replace("_", "") == "alltoallv":
            raise InputError(
                'for all-to-all-v, give the flows in place of a collective: traffic = "FILE.csv".'
            )
        for key in ("traffic", "collective"):
            if given.get(key) in ("incast", "permutation", "moe-dispatch", "moe-combine"):
                raise InputError(f'write pattern = "{given[key]}" in place of `{key}`.')
        if isinstance(given.get("ranks"), int):
            raise InputError('the ranks of a step are listed, not counted: ranks = "0-3".')
        return data

    @property
    def kind(self) -> str:
        return self.collective or self.pattern or ("traffic" if self.traffic is not None else "compute")

    @model_validator(mode="after")
    def _has_the_keys_of_its_kind(self) -> Self:
        key = exactly_one(self, "collective", "compute", "traffic", "pattern")
        needed, allowed = STEP_KEYS.get(self.kind, STEP_KEYS["collective"])
        if self.kind == "barrier" and not self.size:
            allowed = allowed | {"size"}
        for missing in sorted(needed - self.model_fields_set):
            raise InputError(f"a step of {self.kind} needs `{missing}`. Add it.")
        for extra in sorted(
            self.model_fields_set - needed - allowed - {key, "name", "after", "repeat", "late"}
        ):
            raise InputError(f"`{extra}` has no meaning in a step of {self.kind}. Remove it.")
        if self.ranks is not None and self.group is not None:
            raise InputError("give `ranks` or `group`, not both.")
        return self


class JobTable(Model):
    name: str | None = None
    ranks: int | Numbers | None = None  # a count to be placed, or GPU numbers
    placement: Annotated[str, one_of("placement", "packed", "scattered", "random", "listed")] | None = None
    vpod: str | None = None
    start: Annotated[Time, Field(le=limits.MAX_START_S)] = 0.0
    repeat: Repeat = 1
    late: dict[str, Time] = Field(default_factory=dict)
    groups: dict[str, StridedGroups | Numbers | list[Numbers]] = Field(default_factory=dict)
    steps: Annotated[list[StepTable], Field(min_length=1)] | None = None
    train: TrainTable | None = None
    serve: ServeTable | None = None

    _guesses = _answering(
        {("gpus", "size", "count"): 'give a count as ranks = 72, or GPUs as ranks = "0-71"'}
    )

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if exactly_one(self, "steps", "train", "serve") != "steps" and self.groups:
            raise InputError("`groups` are for steps; a model's layout makes its own. Remove them.")
        if self.placement and (self.placement == "listed") != isinstance(self.ranks, str | list):
            raise InputError(
                'a listed job gives its GPUs, as ranks = "0-71"; a packed, scattered or random one gives '
                "their count, as ranks = 72."
            )
        return self


class BenchTable(Model):
    """A size sweep, as the `bench` command runs it, on the scenario's cluster or a variation of it."""

    collective: CollectiveName
    size: Annotated[list[float], BeforeValidator(read_sizes)] | None = None
    sizes: Annotated[list[float], BeforeValidator(read_sizes)] | None = None
    algorithm: Annotated[list[str], BeforeValidator(one_or_many), Field(min_length=1)] = ["auto"]  # noqa: RUF012
    ranks: int | None = None
    label: str | None = None
    cluster: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _has_sizes(self) -> Self:
        if self.collective != "barrier":
            exactly_one(self, "size", "sizes")
        return self


class ScenarioTable(Model):
    title: str = ""
    finding: str = ""
    plots: Names = Field(default_factory=list)
    cluster: dict[str, Any] = Field(default_factory=dict)
    fault: Annotated[
        list[FaultTable], BeforeValidator(one_or_many), Field(max_length=limits.MAX_TIMED_FAULTS)
    ] = Field(default_factory=list)
    job: Annotated[list[JobTable], BeforeValidator(one_or_many), Field(max_length=limits.MAX_JOBS)] = Field(
        default_factory=list
    )
    bench: Annotated[list[BenchTable], BeforeValidator(one_or_many), Field(max_length=limits.MAX_JOBS)] = (
        Field(default_factory=list)
    )

    _guesses = _answering(
        {
            (
                "routing",
                "scale_up",
                "scale_out",
                "library",
            ): "it goes under [cluster], as in [cluster.routing]",
            ("seed", "ideal", "sharing", "racks", "topology", "fail"): "it goes under [cluster]",
            ("vpod", "vpods"): 'under [cluster], write vpods = { NAME = "0-35" }',
        }
    )

    @model_validator(mode="after")
    def _has_something_to_run(self) -> Self:
        if not self.job and not self.bench:
            raise InputError(
                "there is nothing to run. Add a [[job]] or a [[bench]]; `rackfabric init` writes an example."
            )
        if self.fault and not self.job:
            raise InputError(
                "a [[fault]] acts on jobs, and there is none. For a [[bench]], use `fail` in [cluster]."
            )
        return self

    @model_validator(mode="after")
    def _is_within_the_limits(self) -> Self:
        """Refuse what can be counted before any job is built."""
        Totals().add(steps=sum(job.repeat * step.repeat for job in self.job for step in job.steps or ()))
        names = sum(len(fault.fail) + len(fault.degrade) for fault in self.fault)
        if names > limits.MAX_TIMED_FAULTS:
            raise InputError(
                f"the faults have {names:,} names, over the limit of {limits.MAX_TIMED_FAULTS:,}. "
                'Name many parts at once with a pattern, such as "rack[0-15]/switch3".'
            )
        return self
