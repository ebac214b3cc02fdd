"""A study's `[resilience]` table, and the parts that are down in each trial."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from rackfabric.base import limits
from rackfabric.base.errors import InputError
from rackfabric.base.files.schema import Model, Names, Share, Time, exactly_one, one_of, one_or_many

_HOUR_S = 3600.0
_LINK = 1.28e6 * _HOUR_S, "Alibaba HPN, SIGCOMM 2024: 0.057% of NIC-to-leaf links fail a month"
_LEAF = 1.43e6 * _HOUR_S, "Alibaba HPN, SIGCOMM 2024: 0.051% of leaves crash a month"
_DEFAULT_MTBF_S = {
    "scale-up-links": (_LINK[0], "assumed: as a scale-out link"),
    "rack*/switch*": (_LEAF[0], "assumed: as a leaf"),
    "rack*/gpu*/nic*": (3.0e6 * _HOUR_S, "Llama 3, arXiv 2407.21783: 7 stops in 54 days on 16,384 NICs"),
    "scale-out-links": _LINK,
    "plane*/leaf*": _LEAF,
    "plane*/spine*": (_LEAF[0], "assumed: as a leaf"),
    "plane*/core*": (_LEAF[0], "assumed: as a leaf"),
    "plane*/border*": (_LEAF[0], "assumed: as a leaf"),
}
# A run over time adds what else stopped Llama 3's training: 16,384 GPUs for 54 days, in arXiv 2407.21783.
_LLAMA_GPU_S = 16_384 * 54 * 24 * _HOUR_S
TRAYS, SERVERS = "rack*/tray*", "rack*"
_FLAP_MTBF_S, _FLAP_S = 100_000 * _HOUR_S, 10.0
_MOMENTS = 40  # the default trials of a run over time, which need give only a mean
_DEFAULT_SINGLES = ("rack*/switch-tray*",)

CUT = "cut"  # The effect of a part without which the fabric is cut: the job waits for its repair.

FailedParts = tuple[tuple[str, tuple[int, ...]], ...]  # (name pattern, indices of its failed parts) pairs


class PartTable(Model):
    """The parts that match `name`, with either their `mtbf` or the fraction of time that each is `down`."""

    name: str
    mtbf: Annotated[Time, Field(gt=0)] | None = None
    repair: Time | None = None
    down: Share | None = None
    together: Annotated[int, Field(ge=1, le=limits.MAX_RACKS)] = 1
    effect: Annotated[str, one_of("effect", "stop", "stall", "slow")] | None = None
    cause: str = ""

    @model_validator(mode="after")
    def _has_one_rate(self) -> Self:
        if exactly_one(self, "mtbf", "down") == "down" and self.repair is not None:
            raise InputError("`repair` goes with `mtbf`; `down` already counts it. Remove one.")
        return self


@dataclass(frozen=True)
class FailureRate:
    """How often the parts of a pattern fail. An `mtbf_s` that is `per_gpu` falls with a part's GPUs."""

    name: str
    down: float
    mtbf_s: float | None
    repair_s: float | None
    source: str
    cause: str = ""
    effect: str | None = None
    per_gpu: bool = False


def _rate(name: str, mtbf_s: float, repair_s: float, source: str, **more: Any) -> FailureRate:
    return FailureRate(name, repair_s / (mtbf_s + repair_s), mtbf_s, repair_s, source, **more)


class ResilienceTable(Model):
    trials: Annotated[int, Field(ge=1, le=limits.MAX_CASES)] = 1000
    repair: Time = 24 * _HOUR_S
    part: Annotated[list[PartTable], BeforeValidator(one_or_many)] = Field(default_factory=list)
    singles: Names | None = None

    duration: Annotated[Time, Field(gt=0)] | None = None
    checkpoint_interval: Annotated[Time, Field(gt=0)] | None = None
    checkpoint_write: Time = 60.0
    restart: Time = 600.0

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if len({(part.name, part.together, part.cause) for part in self.part}) < len(self.part):
            raise InputError(
                "two [[resilience.part]] tables have the same name. Keep one, or give each its own `cause`."
            )
        timed: list[str] = [
            key
            for key in ("checkpoint_interval", "checkpoint_write", "restart")
            if key in self.model_fields_set
        ]
        timed += ["effect" for part in self.part if part.effect]
        if timed and not self.duration:
            raise InputError(f'{timed[0]} is for a run over time. Give its duration too, such as "30 days".')
        return self

    @property
    def moments(self) -> int:
        """The random moments at which the jobs are timed."""
        return _MOMENTS if self.duration and "trials" not in self.model_fields_set else self.trials

    def rates(self) -> list[FailureRate]:
        own = [self._rate_of(part) for part in self.part]
        network = [
            _rate(name, mtbf_s, self.repair, source) for name, (mtbf_s, source) in _DEFAULT_MTBF_S.items()
        ]
        return own or network + (self._rates_over_time() if self.duration else [])

    def _rate_of(self, part: PartTable) -> FailureRate:
        name = part.name if part.together == 1 else f"{part.name}, {part.together} at a time"
        if part.mtbf is None:
            return FailureRate(name, part.down or 0.0, None, None, "the study", part.cause, part.effect)
        repair_s = self.repair if part.repair is None else part.repair
        return _rate(name, part.mtbf, repair_s, "the study", cause=part.cause, effect=part.effect)

    def _rates_over_time(self) -> list[FailureRate]:
        def llama(name: str, stops: int, repair_s: float, cause: str) -> FailureRate:
            source = f"Llama 3: {stops} stops in 54 days on 16,384 GPUs"
            return _rate(name, _LLAMA_GPU_S / stops, repair_s, source, cause=cause, per_gpu=True)

        return [
            llama("rack*/gpu*", 220, self.repair, "GPU or HBM"),
            llama("rack*/gpu*", 54, 0.0, "software"),
            *(llama(name, 103, self.repair, "hosts, and all else") for name in (TRAYS, SERVERS)),
            _rate("scale-out-links", _FLAP_MTBF_S, _FLAP_S, "assumed", cause="link flaps", effect="stall"),
        ]

    def single_patterns(self) -> list[str]:
        """Return the name patterns whose parts are to be failed one at a time."""
        rated = [rate.name for rate in self.rates() if self.part or not rate.cause]
        if not self.part:
            rated += _DEFAULT_SINGLES
        return list(dict.fromkeys(rated if self.singles is None else self.singles))

    def users_patterns(self) -> list[str]:
        return [*(self._rate_of(part).name for part in self.part), *(self.singles or ())]


def draw_trials(
    rates: Sequence[FailureRate], counts: Mapping[str, int], trials: int, seed: int
) -> list[FailedParts]:
    """Return the parts that are down at each of `trials` independent random moments.

    Raising `trials` adds new draws and leaves the earlier ones unchanged.
    """
    present = [rate for rate in rates if rate.name in counts]
    expected = trials * sum(rate.down * counts[rate.name] for rate in present)
    if expected > limits.MAX_DRAWN_FAILURES:
        raise InputError(
            f"these rates put about {expected:,.0f} parts down over all trials, over the limit of "
            f"{limits.MAX_DRAWN_FAILURES:,}. Use fewer trials, or lower rates."
        )
    streams = [
        np.random.default_rng([seed, zlib.crc32(ascii(rate.name + rate.cause).encode())]) for rate in present
    ]

    def one(rate: FailureRate, rng: np.random.Generator) -> tuple[str, tuple[int, ...]]:
        count = counts[rate.name]
        down = rng.binomial(count, rate.down)
        return rate.name, tuple(sorted(rng.choice(count, down, replace=False).tolist())) if down else ()

    return [tuple(pair for pair in map(one, present, streams) if pair[1]) for _ in range(trials)]
