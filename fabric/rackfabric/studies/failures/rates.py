"""A study's `[resilience]` table, and the parts that are down in each trial."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from rackfabric import limits
from rackfabric.errors import InputError
from rackfabric.files.schema import Model, Names, Share, Time, exactly_one, one_or_many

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
}
_DEFAULT_SINGLES = ("rack*/switch-tray*",)

FailedParts = tuple[tuple[str, tuple[int, ...]], ...]  # (name pattern, indices of its failed parts) pairs


class PartTable(Model):
    """The parts that match `name`, with either their `mtbf` or the fraction of time that each is `down`."""

    name: str
    mtbf: Annotated[Time, Field(gt=0)] | None = None
    repair: Time | None = None
    down: Share | None = None

    @model_validator(mode="after")
    def _has_one_rate(self) -> Self:
        if exactly_one(self, "mtbf", "down") == "down" and self.repair is not None:
            raise InputError("`repair` goes with `mtbf`; `down` already counts it. Remove one.")
        return self


@dataclass(frozen=True)
class FailureRate:
    name: str
    down: float
    mtbf_s: float | None
    repair_s: float | None
    source: str


class ResilienceTable(Model):
    trials: Annotated[int, Field(ge=1, le=limits.MAX_CASES)] = 1000
    repair: Time = 24 * _HOUR_S
    part: Annotated[list[PartTable], BeforeValidator(one_or_many)] = Field(default_factory=list)
    singles: Names | None = None

    @model_validator(mode="after")
    def _names_each_part_once(self) -> Self:
        if len({part.name for part in self.part}) < len(self.part):
            raise InputError("two [[resilience.part]] tables have the same name. Keep one.")
        return self

    def rates(self) -> list[FailureRate]:
        def rate(name: str, mtbf_s: float, repair_s: float, source: str) -> FailureRate:
            return FailureRate(name, repair_s / (mtbf_s + repair_s), mtbf_s, repair_s, source)

        return [
            FailureRate(part.name, part.down or 0.0, None, None, "the study")
            if part.mtbf is None
            else rate(part.name, part.mtbf, self.repair if part.repair is None else part.repair, "the study")
            for part in self.part
        ] or [rate(name, mtbf_s, self.repair, source) for name, (mtbf_s, source) in _DEFAULT_MTBF_S.items()]

    def single_patterns(self) -> list[str]:
        """Return the name patterns whose parts are to be failed one at a time."""
        rated = [rate.name for rate in self.rates()]
        if not self.part:
            rated += _DEFAULT_SINGLES
        return list(dict.fromkeys(rated if self.singles is None else self.singles))

    def users_patterns(self) -> list[str]:
        return [*(part.name for part in self.part), *(self.singles or ())]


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
    streams = [np.random.default_rng([seed, zlib.crc32(ascii(rate.name).encode())]) for rate in present]

    def one(rate: FailureRate, rng: np.random.Generator) -> tuple[str, tuple[int, ...]]:
        count = counts[rate.name]
        down = rng.binomial(count, rate.down)
        return rate.name, tuple(sorted(rng.choice(count, down, replace=False).tolist())) if down else ()

    return [tuple(pair for pair in map(one, present, streams) if pair[1]) for _ in range(trials)]
