"""What a scenario file may say."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from rackfabric.base import limits
from rackfabric.base.errors import InputError
from rackfabric.base.files.schema import (
    Model,
    Names,
    Share,
    Time,
    advice_for,
    exactly_one,
    one_of,
    one_or_many,
    read_sizes,
    table_of,
)
from rackfabric.base.options.common import SHARINGS
from rackfabric.jobs.tables import CollectiveName, JobSettings, StepTable
from rackfabric.jobs.totals import Totals
from rackfabric.topology.cluster import shares_by_name
from rackfabric.workloads.llm.options import ServeJobOptions, TrainJobOptions
from rackfabric.workloads.replay.options import ReplayOptions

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
    def _is_whole(self) -> Self:
        if not self.fail and not self.degrade:
            raise InputError('name a part, as fail = "rack0/switch3" or degrade = "rack0/gpu5/nic1=0.5".')
        if self.repair is not None and self.repair <= self.at:
            raise InputError("`repair` is a time on the same clock as `at`, and must come after it.")
        return self


class FaultTables(Model):
    fault: Annotated[
        list[FaultTable], BeforeValidator(one_or_many), Field(max_length=limits.MAX_TIMED_FAULTS)
    ] = Field(default_factory=list)

    @model_validator(mode="after")
    def _has_few_enough_names(self) -> Self:
        names = sum(len(fault.fail) + len(fault.degrade) for fault in self.fault)
        if names > limits.MAX_TIMED_FAULTS:
            raise InputError(
                f"the faults have {names:,} names, over the limit of {limits.MAX_TIMED_FAULTS:,}. "
                'Name many parts at once with a pattern, such as "rack[0-15]/switch3".'
            )
        return self


class ModelTable(Model):
    model: str


class TraceTable(Model):
    trace: str


if TYPE_CHECKING:
    ReplayTable = TraceTable
    TrainTable = ModelTable
    ServeTable = ModelTable
else:
    ReplayTable = table_of(ReplayOptions, TraceTable)
    TrainTable, ServeTable = table_of(TrainJobOptions, ModelTable), table_of(ServeJobOptions, ModelTable)


class JobTable(JobSettings):
    steps: Annotated[list[StepTable], Field(min_length=1)] | None = None
    train: TrainTable | None = None
    serve: ServeTable | None = None
    replay: ReplayTable | None = None

    _guesses = advice_for(
        {("gpus", "size", "count"): 'give a count as ranks = 72, or GPUs as ranks = "0-71"'}
    )

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        exactly_one(self, "steps", "train", "serve", "replay")
        return self


class BenchTable(Model):
    """A size sweep, as the `bench` command runs it, on the scenario's cluster or a variation of it."""

    collective: CollectiveName
    size: Annotated[list[float], BeforeValidator(read_sizes)] | None = None
    sizes: Annotated[list[float], BeforeValidator(read_sizes)] | None = None
    algorithm: Annotated[list[Any], BeforeValidator(one_or_many), Field(min_length=1)] = ["auto"]  # noqa: RUF012
    ranks: int | None = None
    label: str | None = None
    cluster: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _has_sizes(self) -> Self:
        if self.collective != "barrier":
            exactly_one(self, "size", "sizes")
        return self


class ScenarioTable(FaultTables):
    title: str = ""
    finding: str = ""
    plots: Names = Field(default_factory=list)
    prices: Any = None
    cluster: dict[str, Any] = Field(default_factory=dict)
    job: Annotated[list[JobTable], BeforeValidator(one_or_many), Field(max_length=limits.MAX_JOBS)] = Field(
        default_factory=list
    )
    bench: Annotated[list[BenchTable], BeforeValidator(one_or_many), Field(max_length=limits.MAX_JOBS)] = (
        Field(default_factory=list)
    )

    _guesses = advice_for(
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
        return self
