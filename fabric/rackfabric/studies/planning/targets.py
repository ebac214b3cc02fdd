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
_NOT_FOR_A_QUEUE = (*_SPEEDS, "job", "alone")
# A plan ranks designs by their price, or by what the money buys: a model's tokens or a queue's GPU-hours.
_PRICES = ("total_cost", "ownership_cost")
_OF_A_MODEL = (
    "cost_per_million_tokens",
    "training_cost",
    "training_days",
    "tokens_per_joule",
    "tokens_per_s",
)
GPU_HOUR_COST = "cost_per_gpu_hour"
_MORE_IS_BETTER = ("busbw_bytes_per_s", "tokens_per_s", "tokens_per_joule", "goodput", "utilization")
_Money = Annotated[Amount, Field(gt=0)]
_Watts = Annotated[Power, Field(gt=0)]


def sign_of(key: str) -> int:
    """Return 1 for a figure of which less is better, and -1 for one of which more is."""
    return -1 if key in _MORE_IS_BETTER else 1


def _not_in_percent(slowdown: Any) -> Any:
    if isinstance(slowdown, str) and slowdown.strip().endswith("%"):
        raise InputError("a slowdown is a ratio of times, not a percentage. For 10% longer, write 1.1.")
    return slowdown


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
    rank_by: Annotated[str, one_of("figure to rank by", *_PRICES, *_OF_A_MODEL, GPU_HOUR_COST)] | None = None
    racks: Annotated[str, one_of("way to find the racks", "most")] | None = None
    phases: Annotated[
        list[Annotated[int, Field(ge=1, le=limits.MAX_RACKS)]],
        BeforeValidator(one_or_many),
        Field(max_length=20),
    ] = Field(default_factory=list)
    growth: Annotated[str, one_of("growth", "both", "as-you-go", "final-spine")] | None = None
    discount: Share = 0.1
    slowdown_p99: Annotated[float, BeforeValidator(_not_in_percent), Field(gt=0)] | None = None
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
    def ranks_by_output(self) -> bool:
        """Whether the figure to rank by is of tokens or GPU-hours, and so already rewards speed."""
        return self.ranked_by not in _PRICES

    @property
    def ranks_by_training(self) -> bool:
        return self.ranked_by in ("training_cost", "training_days")

    @property
    def grows(self) -> bool:
        return len(self.phases) > 1

    def queue_targets(self) -> dict[str, float]:
        return {key: value for name, key in _QUEUE_TARGETS.items() if (value := getattr(self, name))}

    def caps(self) -> dict[str, float]:
        """Return the limits that are set, keyed by the figure of the bill that each applies to."""
        return {key: value for name, key in _CAPS.items() if (value := getattr(self, name)) is not None}

    @property
    def has_target(self) -> bool:
        return bool(self.queue_targets()) or not all(each.is_empty for each in (self, *self.job.values()))

    @property
    def has_default_target(self) -> bool:
        """Whether nothing in the plan asks for speed, so that the slowest design would win."""
        return not self.has_target and not self.ranks_by_output

    def within_for(self, workload: str) -> float | None:
        if self.has_default_target:
            return DEFAULT_WITHIN
        of_job = self.job.get(workload, self).within
        return self.within if of_job is None else of_job

    def speeds_for(self, workload: str) -> dict[str, float]:
        return self.speeds() | self.job.get(workload, self).speeds()


def read_plan(given: Any, currency: str, training_tokens: float | None, has_queue: bool) -> PlanTable:
    table = validate(PlanTable, given, "plan")
    with located("plan"):
        check_currency(given, currency)
        if has_queue:
            return _for_queue(table)
        if of_a_queue := [name for name in _QUEUE_TARGETS if getattr(table, name) is not None]:
            raise InputError(f"{of_a_queue[0]} is for a [queue], and there is none.")
        if table.rank_by == GPU_HOUR_COST:
            raise InputError(f"{GPU_HOUR_COST} is for a [queue], and there is none.")
        if table.ranks_by_training and not training_tokens:
            raise InputError(
                f'{table.ranked_by} needs training_tokens = "15T", or so, at the top of the file.'
            )
    return table


def _for_queue(table: PlanTable) -> PlanTable:
    unused = [key for key in _NOT_FOR_A_QUEUE if getattr(table, key)]
    if unused or table.rank_by in _OF_A_MODEL:
        raise InputError(
            f"{unused[0] if unused else table.rank_by} does not apply to a [queue]. Its targets are "
            f"{', '.join(_QUEUE_TARGETS)} and within, and it ranks by {GPU_HOUR_COST} or total_cost."
        )
    return table.model_copy(update={"rank_by": table.rank_by or GPU_HOUR_COST})


def time_per_work(figures: Mapping[str, Any]) -> float:
    """Return what a workload's speed is compared by: a token's time, a queue's mean slowdown, or its time.

    A model's step time will not do, because a larger cluster may run a larger batch. Nor will a queue's
    length, which its arrivals mostly set.
    """
    if figures.get("tokens_per_s"):
        return 1 / float(figures["tokens_per_s"])
    return float(figures.get("slowdown_mean") or figures["time_s"])
