"""The schema of a scenario file: the keys that each of its tables may have."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from rackfabric.base import limits
from rackfabric.base.errors import InputError
from rackfabric.base.files.schema import (
    Model,
    Names,
    Share,
    Time,
    advice_for,
    exactly_one,
    fold_key,
    one_of,
    one_or_many,
    read_sizes,
    table_of,
    validate,
)
from rackfabric.base.options import SHARINGS
from rackfabric.collectives.names import COLLECTIVES, EXPERT_EXCHANGES
from rackfabric.cost.prices import Amount
from rackfabric.jobs.tables import JobSettings, StepTable
from rackfabric.topology.cluster import Cluster, shares_by_name
from rackfabric.topology.presets import each_once, flatten
from rackfabric.workloads.options import ExpertShapeOptions, ReplayOptions, ServeJobOptions, TrainJobOptions
from rackfabric.workloads.queue.options import QueueOptions

Shares = Annotated[dict[str, Share], BeforeValidator(shares_by_name)]


class ClusterTable(Model):
    """The keys of `[cluster]` that are not settings of the topology."""

    topology: Any = "helios"
    fabric: str | Path | None = None
    ideal: bool = False
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    sharing: Annotated[str, one_of("sharing", *SHARINGS)] = "auto"
    tolerance: Annotated[Share, Field(lt=1)] = 0.0
    fail: Names = Field(default_factory=list)
    degrade: Shares = Field(default_factory=dict)


@dataclass(frozen=True)
class ClusterSpec:
    """A `[cluster]` table, or changes to one: its own `options`, and the topology's `settings` by dotted key.

    The settings are validated when the cluster is built, because what they may be depends on the topology.
    """

    options: ClusterTable = field(default_factory=ClusterTable)
    settings: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, table: object) -> "ClusterSpec":
        if not isinstance(table, Mapping):
            raise InputError("this must be a table, written [cluster].")
        options, settings = [], []
        for key, value in table.items():
            if fold_key(key) in ClusterTable.model_fields:
                options.append((fold_key(key), value))
            else:
                settings += [(name, figure.value) for name, figure in flatten({key: value})]
        return cls(validate(ClusterTable, each_once(options), ""), each_once(settings))

    def __bool__(self) -> bool:
        return bool(self.options.model_fields_set or self.settings)

    def written(self) -> dict[str, Any]:
        """Return the table with only the keys that were given. `parse` reads it back."""
        return self._given_options() | dict(self.settings)

    def changed_by(self, changes: "ClusterSpec") -> "ClusterSpec":
        """Return this cluster with the keys that `changes` gives. Their faults add to its own."""
        options = changes._given_options()
        if "fail" in options:
            options["fail"] = self.options.fail + options["fail"]
        if "degrade" in options:
            options["degrade"] = self.options.degrade | options["degrade"]
        return ClusterSpec(self.options.model_copy(update=options), {**self.settings, **changes.settings})

    def with_hardware_of(self, cluster: Cluster) -> "ClusterSpec":
        """Return a description of `cluster`, faults included, that keeps only `sharing` and `tolerance`."""
        kept = {key: value for key, value in self._given_options().items() if key in ("sharing", "tolerance")}
        hardware = {
            "topology": cluster.topology,
            "fail": [fault.name for fault in cluster.faults if not fault.factor],
            "degrade": {fault.name: fault.factor for fault in cluster.faults if fault.factor},
            "ideal": cluster.ideal,
            "seed": cluster.seed,
        }
        return ClusterSpec.parse(kept | hardware)

    def _given_options(self) -> dict[str, Any]:
        return {key: value for key, value in self.options if key in self.options.model_fields_set}


class FaultTable(Model):
    """Parts that die or slow down at a set time."""

    fail: Names = Field(default_factory=list)
    degrade: Shares = Field(default_factory=dict)
    at: Time = 0.0
    repair: Time | None = None
    reroute_delay: Time | None = None

    _guesses = advice_for(
        {("part", "name", "target", "factor", "to"): 'write fail = "NAME" or degrade = "NAME=0.5"'}
    )

    @model_validator(mode="after")
    def _names_a_part_and_ends_after_it_starts(self) -> Self:
        if not self.fail and not self.degrade:
            raise InputError('name a part, as fail = "rack0/switch3" or degrade = "rack0/gpu5/nic1=0.5".')
        if self.repair is not None and self.repair <= self.at:
            raise InputError("`repair` is a time on the same clock as `at`, and must come after it.")
        return self


class FaultTables(Model):
    """The timed faults of `simulate`, which takes them without a scenario."""

    fault: Annotated[
        list[FaultTable], BeforeValidator(one_or_many), Field(max_length=limits.MAX_TIMED_FAULTS)
    ] = Field(default_factory=list)


class ModelTable(Model):
    model: str


class TraceTable(Model):
    trace: str


class QueueSource(TraceTable):
    recorded_on: dict[str, Any] | None = None  # the `[cluster]` for which the trace's durations hold


class BenchSettings(Model):
    collective: Annotated[str, one_of("collective", *COLLECTIVES, *EXPERT_EXCHANGES)]
    size: Annotated[list[float], BeforeValidator(read_sizes)] | None = None
    sizes: Annotated[list[float], BeforeValidator(read_sizes)] | None = None
    algorithm: Annotated[list[Any], BeforeValidator(one_or_many), Field(min_length=1)] = ["auto"]  # noqa: RUF012
    ranks: int | None = None
    label: str | None = None
    cluster: Annotated[ClusterSpec, PlainValidator(ClusterSpec.parse)] | None = None
    # One value or several, which `bench` reads and checks.
    tokens: Any = None
    dispatcher: Any = None

    @model_validator(mode="after")
    def _has_sizes(self) -> Self:
        if self.collective not in ("barrier", *EXPERT_EXCHANGES):
            exactly_one(self, "size", "sizes")
        return self


if TYPE_CHECKING:
    BenchTable = BenchSettings
    ReplayTable = TraceTable
    TrainTable = ModelTable
    ServeTable = ModelTable
    QueueTable = QueueSource
else:
    # Each is a subclass, because pickle finds a class by its name in a module.
    class BenchTable(table_of(ExpertShapeOptions, BenchSettings)):
        """What the `bench` command runs, on the scenario's cluster or a variation of it."""

    class ReplayTable(table_of(ReplayOptions, TraceTable)):
        """A job's `replay` table."""

    class TrainTable(table_of(TrainJobOptions, ModelTable)):
        """A job's `train` table."""

    class ServeTable(table_of(ServeJobOptions, ModelTable)):
        """A job's `serve` table."""

    class QueueTable(table_of(QueueOptions, QueueSource)):
        """A scenario's `[queue]`."""


WORKLOAD_TABLES: dict[str, type[Model]] = {"train": TrainTable, "serve": ServeTable, "replay": ReplayTable}


class JobTable(JobSettings):
    steps: Annotated[list[StepTable], BeforeValidator(one_or_many), Field(min_length=1)] | None = None
    train: TrainTable | None = None
    serve: ServeTable | None = None
    replay: ReplayTable | None = None

    _guesses = advice_for(
        {("gpus", "size", "count"): 'give a count as ranks = 72, or GPUs as ranks = "0-71"'}
    )

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        exactly_one(self, "steps", *WORKLOAD_TABLES)
        return self


class Heading(Model):
    """The top-level keys that affect only how results are priced and presented."""

    title: str = ""
    finding: str = ""
    plots: Names = Field(default_factory=list)
    prices: Any = None
    training_tokens: Annotated[Amount, Field(gt=0)] | None = None


_Tables = Annotated[list[dict[Any, Any]], BeforeValidator(one_or_many)]
_SETTING_TABLES = ("routing", "scale_up", "scale_out", "library")
STUDY_TABLES = ("vary", "plan", "resilience")


class ScenarioFile(Heading):
    """The top level of a scenario or study. The tables in it are validated one at a time, by `Scenario`."""

    cluster: Any = Field(default_factory=dict)
    job: Annotated[_Tables, Field(max_length=limits.MAX_JOBS)] = Field(default_factory=list)
    bench: Annotated[_Tables, Field(max_length=limits.MAX_JOBS)] = Field(default_factory=list)
    fault: Annotated[_Tables, Field(max_length=limits.MAX_TIMED_FAULTS)] = Field(default_factory=list)
    storage: dict[Any, Any] | None = None
    queue: dict[Any, Any] | None = None
    vary: Any = None
    plan: Any = None
    resilience: Any = None

    _guesses = advice_for(
        {
            _SETTING_TABLES: "it goes under [cluster], as in [cluster.routing]",
            ("seed", "ideal", "sharing", "racks", "topology", "fail"): "it goes under [cluster]",
            ("vpod", "vpods"): 'under [cluster], write vpods = { NAME = "0-35" }',
        }
    )
