"""A study's `[plan]` table: the targets, the limits, and what makes a design the best."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from rackfabric.base import limits
from rackfabric.base.errors import InputError, located
from rackfabric.base.files.schema import Model, Names, Power, Rate, Share, Time, one_of, one_or_many, validate
from rackfabric.cost.prices import Amount, check_currency

DEFAULT_WITHIN = 0.05
# The keys of `[plan]` that set a target or a limit, and the figure that each applies to.
_SPEEDS = {"time": "time_s", "busbw": "busbw_bytes_per_s", "tokens_per_s": "tokens_per_s"}
_CAPS = {"budget": "cost", "power": "power_w", "total_budget": "total_cost", "total_power": "total_power_w"}
_QUEUE_TARGETS = {"slowdown_p99": "slowdown_p99", "wait_p99": "wait_p99_s", "goodput": "goodput"}
_NOT_FOR_A_QUEUE = (*_SPEEDS, "within", "job", "survive", "alone", "contenders", "discount")
# The figures that a plan can rank by: 1 where less is better, and -1 where more is.
RANKINGS = {
    **dict.fromkeys(
        ("total_cost", "ownership_cost", "cost_per_million_tokens", "training_cost", "training_days"), 1
    ),
    **dict.fromkeys(("tokens_per_joule", "tokens_per_s"), -1),
    "cost_per_gpu_hour": 1,
}
_Money = Annotated[Amount, Field(gt=0)]
_Watts = Annotated[Power, Field(gt=0)]


class Targets(Model):
    """Speed targets. `within` is how much slower a workload may be than on the fastest affordable design."""

    time: Annotated[Time, Field(gt=0)] | None = None
    busbw: Rate | None = None
    tokens_per_s: Annotated[Amount, Field(gt=0)] | None = None
    within: Share | None = None

    def speeds(self) -> dict[str, float]:
        """Return the targets that are set, keyed by the figure that each applies to."""
        return {key: value for name, key in _SPEEDS.items() if (value := getattr(self, name)) is not None}

    @property
    def is_empty(self) -> bool:
        return self.within is None and not self.speeds()


class PlanTable(Targets):
    budget: _Money | None = None
    power: _Watts | None = None
    total_budget: _Money | None = None
    total_power: _Watts | None = None
    job: dict[str, Targets] = Field(default_factory=dict)
    survive: Annotated[
        list[Annotated[Names, Field(min_length=1)]],
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    ] = Field(default_factory=list)
    alone: bool = False
    across: Names | None = None
    contenders: Annotated[int, Field(ge=0, le=10_000)] = 12
    rank_by: Annotated[str, one_of("figure to rank by", *RANKINGS)] | None = None
    racks: Annotated[str, one_of("way to find the racks", "most")] | None = None
    phases: Annotated[
        list[Annotated[int, Field(ge=1, le=limits.MAX_RACKS)]],
        BeforeValidator(one_or_many),
        Field(max_length=20),
    ] = Field(default_factory=list)
    growth: Annotated[str, one_of("growth", "both", "as-you-go", "final-spine")] | None = None
    discount: Share = 0.1
    slowdown_p99: Annotated[float, Field(gt=0)] | None = None
    wait_p99: Annotated[Time, Field(gt=0)] | None = None
    goodput: Share | None = None

    @model_validator(mode="after")
    def _sizes_make_sense(self) -> Self:
        if any(later <= earlier for earlier, later in pairwise(self.phases)):
            raise InputError("phases are the racks in all at each stage, so each must be more than the last.")
        for key in ("growth", "discount"):
            if key in self.model_fields_set and not self.phases:
                raise InputError(f"{key} is for a cluster that grows. Give `phases` too, as [16, 64].")
        if self.racks and self.phases:
            raise InputError("racks and phases both say how many racks there are. Keep one.")
        if self.racks and not self.caps():
            raise InputError('racks = "most" needs a limit. Give total_power, total_budget, power or budget.')
        return self

    @property
    def ranked_by(self) -> str:
        return self.rank_by or ("tokens_per_s" if self.racks else "total_cost")

    @property
    def ranks_by_tokens(self) -> bool:
        """Whether the figure to rank by is a language model's, which already rewards speed."""
        return self.ranked_by not in ("total_cost", "ownership_cost")

    @property
    def ranks_by_training(self) -> bool:
        return self.ranked_by in ("training_cost", "training_days")

    @property
    def grows(self) -> bool:
        return len(self.phases) > 1

    def queue_targets(self) -> dict[str, float]:
        return {key: value for name, key in _QUEUE_TARGETS.items() if (value := getattr(self, name))}

    def for_queue(self) -> Self:
        rank_by = self.rank_by or "cost_per_gpu_hour"
        unused = [key for key in _NOT_FOR_A_QUEUE if key in self.model_fields_set and getattr(self, key)]
        if unused or rank_by not in ("cost_per_gpu_hour", "total_cost", "ownership_cost"):
            raise InputError(
                f"plan: {(unused or [rank_by])[0]} does not apply to a [queue]. Its targets are "
                f"{', '.join(_QUEUE_TARGETS)}, and it ranks by cost_per_gpu_hour or total_cost."
            )
        return self.model_copy(update={"rank_by": rank_by})

    def without_queue(self) -> Self:
        keys = [*self.queue_targets(), *{"cost_per_gpu_hour"} & {self.ranked_by}]
        if keys:
            raise InputError(f"plan: {keys[0].removesuffix('_s')} is for a [queue], and there is none.")
        return self

    def caps(self) -> dict[str, float]:
        """Return the limits that are set, keyed by the figure of the bill that each applies to."""
        return {key: value for name, key in _CAPS.items() if (value := getattr(self, name)) is not None}

    @property
    def has_default_target(self) -> bool:
        """Whether nothing in the plan asks for speed, so that the slowest design would win."""
        return self.is_empty and all(job.is_empty for job in self.job.values()) and not self.ranks_by_tokens

    def within_for(self, workload: str) -> float | None:
        if self.has_default_target:
            return DEFAULT_WITHIN
        of_job = self.job.get(workload, self).within
        return self.within if of_job is None else of_job

    def speeds_for(self, workload: str) -> dict[str, float]:
        return self.speeds() | self.job.get(workload, self).speeds()


def read_plan(given: Any, currency: str, training_tokens: float | None) -> PlanTable:
    table = validate(PlanTable, given, "plan")
    with located("plan"):
        check_currency(given, currency)
        if table.ranks_by_training and not training_tokens:
            raise InputError(
                f'{table.ranked_by} needs training_tokens = "15T", or so, at the top of the file.'
            )
    return table


def time_per_work(figures: Mapping[str, Any]) -> float:
    """Return seconds per token if the workload has tokens, and otherwise its total time.

    Step times alone cannot be compared, because a larger cluster may run a larger batch.
    """
    return 1 / float(figures["tokens_per_s"]) if figures.get("tokens_per_s") else float(figures["time_s"])
