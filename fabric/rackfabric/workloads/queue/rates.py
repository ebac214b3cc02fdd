"""A scenario's `[resilience]` table: how often parts fail, and how jobs checkpoint and restart."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, NamedTuple, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from rackfabric.base import limits
from rackfabric.base.errors import InputError
from rackfabric.base.files.schema import Model, Names, Share, Time, exactly_one, one_of, one_or_many
from rackfabric.base.units import DAY_S, HOUR_S, format_time, quoted
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.parts import Parts

_LINK = 1.28e6 * HOUR_S, "Alibaba HPN, SIGCOMM 2024: 0.057% of NIC-to-leaf links fail a month"
_LEAF = 1.43e6 * HOUR_S, "Alibaba HPN, SIGCOMM 2024: 0.051% of leaves crash a month"
_DEFAULT_MTBF_S = {
    "scale-up-links": (_LINK[0], "assumed: as a scale-out link"),
    "rack*/switch*": (_LEAF[0], "assumed: as a leaf"),
    "rack*/gpu*/nic*": (3.0e6 * HOUR_S, "Llama 3, arXiv 2407.21783: 7 stops in 54 days on 16,384 NICs"),
    "scale-out-links": _LINK,
    "plane*/leaf*": _LEAF,
    "plane*/spine*": (_LEAF[0], "assumed: as a leaf"),
    "plane*/core*": (_LEAF[0], "assumed: as a leaf"),
    "plane*/border*": (_LEAF[0], "assumed: as a leaf"),
}
# A run over time adds what else stopped Llama 3's training: 16,384 GPUs for 54 days, in arXiv 2407.21783.
_LLAMA_GPU_S = 16_384 * 54 * DAY_S
_FLAP_MTBF_S, _FLAP_S = 1e5 * HOUR_S, 10.0
_TRIALS_OVER_TIME = 40  # A run over time needs only the trials' mean speed, so a few will do.
_SWITCH_TRAYS = "rack*/switch-tray*"
CUT = "cut"  # The effect of a part without which the fabric is cut: the job waits for its repair.


class PartKind(NamedTuple):
    """The parts that match a `pattern`. Each group of `together` neighbours fails at once, as one part."""

    pattern: str
    together: int = 1

    @property
    def name(self) -> str:
        return self.pattern if self.together == 1 else f"{self.pattern}, {self.together} at a time"

    def parts_of(self, cluster: Cluster) -> Parts:
        parts = cluster.find_parts(self.pattern)
        return replace(parts, part=parts.part // self.together)


TRAYS, SERVERS = PartKind("rack*/tray*"), PartKind("rack*")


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

    @property
    def kind(self) -> PartKind:
        return PartKind(self.name, self.together)


@dataclass(frozen=True)
class FailureRate:
    """How often each part of a kind fails, and the share of the time that it is `down`.

    With `is_per_gpu`, the MTBF is for one GPU, so a part that holds several fails more often.
    """

    kind: PartKind
    down: float
    mtbf_s: float | None
    repair_s: float | None
    source: str
    cause: str = ""
    effect: str | None = None
    is_per_gpu: bool = False

    @classmethod
    def from_mtbf(cls, kind: PartKind, mtbf_s: float, repair_s: float, source: str) -> "FailureRate":
        return cls(kind, repair_s / (mtbf_s + repair_s), mtbf_s, repair_s, source)

    @property
    def may_stop_the_job(self) -> bool:
        return self.effect in (None, "stop")


class ResilienceTable(Model):
    trials: Annotated[int, Field(ge=1, le=limits.MAX_CASES)] = 1000
    repair: Time = float(DAY_S)
    part: Annotated[list[PartTable], BeforeValidator(one_or_many)] = Field(default_factory=list)
    singles: Names | None = None

    duration: Annotated[Time, Field(gt=0)] | None = None
    checkpoint_interval: Annotated[Time, Field(gt=0)] | None = None
    checkpoint_write: Time = 60.0
    restart: Time = 600.0
    checkpoint: Annotated[str, one_of("way to checkpoint", "stall", "overlap")] = "stall"

    needs_duration: ClassVar[bool] = True

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if len({(part.kind, part.cause) for part in self.part}) < len(self.part):
            raise InputError(
                "two [[resilience.part]] tables have the same name. Keep one, or give each its own `cause`."
            )
        keys = ("checkpoint_interval", "checkpoint_write", "restart", "checkpoint")
        over_time: list[str] = [key for key in keys if key in self.model_fields_set]
        over_time += ["effect" for part in self.part if part.effect]
        if over_time and self.needs_duration and not self.duration:
            raise InputError(
                f'{over_time[0]} is for a run over time. Give its duration too, such as "30 days".'
            )
        return self

    @property
    def overlaps(self) -> bool:
        return self.checkpoint == "overlap"

    def assumptions(self, has_store: bool, parts_fail: bool = True) -> list[str]:
        """Return notes on the defaults that are used. Jobs may write checkpoints though no parts fail."""
        notes = []
        if parts_fail and not self.part:
            scope = "" if self.duration else " They cover the network and not the GPUs."
            notes.append(
                f"The failure rates are defaults, measured on other hardware.{scope} Give your own in "
                "[[resilience.part]]."
            )
        # A share of time `down` needs a repair time only in a run over time.
        lacks_repair = any(part.repair is None and (part.mtbf or self.duration) for part in self.part)
        keys = ["repair"] if lacks_repair or not self.part else []
        if self.duration:
            keys += ["restart"] if has_store else ["checkpoint_write", "restart"]
        if not parts_fail:
            keys = [] if has_store else ["checkpoint_write"]
        if assumed := [key for key in keys if key not in self.model_fields_set]:
            times = ", ".join(f"{key} = {format_time(getattr(self, key))}" for key in assumed)
            notes.append(f"Assumed: {times}. Set your own in [resilience].")
        if has_store:
            notes.append(
                "A training job's checkpoints go to the store at their real size. Any other job's take "
                f"checkpoint_write, {format_time(self.checkpoint_write)}."
            )
        return notes

    @property
    def trial_count(self) -> int:
        return _TRIALS_OVER_TIME if self.duration and "trials" not in self.model_fields_set else self.trials

    def rates(self) -> list[FailureRate]:
        """Return the study's own rates or, if it gives none, the defaults."""
        if self.part:
            return list(map(self._rate_of, self.part))
        network = [
            FailureRate.from_mtbf(PartKind(pattern), mtbf_s, self.repair, source)
            for pattern, (mtbf_s, source) in _DEFAULT_MTBF_S.items()
        ]
        return network + self._default_rates_over_time() if self.duration else network

    def rates_of(self, counts: Mapping[PartKind, tuple[int, int]]) -> list[FailureRate]:
        """Return the rates of the parts that a design has, each with the MTBF of one whole part.

        `counts` has the number of parts of each kind, and the GPUs that they hold in all.
        """
        rates = []
        for rate in self.rates():
            # The default rates list both kinds of host. A design with trays has no servers.
            if rate.kind not in counts or (rate.is_per_gpu and rate.kind == SERVERS and TRAYS in counts):
                continue
            parts, gpus = counts[rate.kind]
            if self.duration and rate.down == 1 and gpus:
                raise InputError(f"{quoted(rate.kind.name)} is always down. Put it in `fail`, in [cluster].")
            if rate.is_per_gpu and rate.mtbf_s and rate.repair_s is not None:
                mtbf_s = rate.mtbf_s * parts / gpus
                rate = replace(rate, mtbf_s=mtbf_s, down=rate.repair_s / (mtbf_s + rate.repair_s))
            rates.append(rate)
        return rates

    def _rate_of(self, part: PartTable) -> FailureRate:
        if part.mtbf is None:
            rate = FailureRate(part.kind, part.down or 0.0, None, None, "the study")
        else:
            repair_s = self.repair if part.repair is None else part.repair
            rate = FailureRate.from_mtbf(part.kind, part.mtbf, repair_s, "the study")
        return replace(rate, cause=part.cause, effect=part.effect)

    def _default_rates_over_time(self) -> list[FailureRate]:
        def llama(kind: PartKind, stops: int, repair_s: float, cause: str) -> FailureRate:
            source = f"Llama 3: {stops} stops in 54 days on 16,384 GPUs"
            rate = FailureRate.from_mtbf(kind, _LLAMA_GPU_S / stops, repair_s, source)
            return replace(rate, cause=cause, is_per_gpu=True)

        gpus = PartKind("rack*/gpu*")
        flaps = FailureRate.from_mtbf(PartKind("scale-out-links"), _FLAP_MTBF_S, _FLAP_S, "assumed")
        return [
            llama(gpus, 220, self.repair, "GPU or HBM"),
            llama(gpus, 54, 0.0, "software"),
            *(llama(hosts, 103, self.repair, "hosts, and all else") for hosts in (TRAYS, SERVERS)),
            replace(flaps, cause="link flaps", effect="stall"),
        ]

    def single_kinds(self) -> list[PartKind]:
        """Return the kinds whose parts are to be failed one at a time."""
        if self.singles is not None:
            return list(dict.fromkeys(map(PartKind, self.singles)))
        if self.part:
            return list(dict.fromkeys(part.kind for part in self.part))
        return list(map(PartKind, [*_DEFAULT_MTBF_S, _SWITCH_TRAYS]))

    def kinds_named_by_the_user(self) -> list[PartKind]:
        return [*(part.kind for part in self.part), *map(PartKind, self.singles or ())]


class QueueFailuresTable(ResilienceTable):
    """The `[resilience]` of a scenario with a `[queue]`, which runs for as long as its jobs do."""

    needs_duration: ClassVar[bool] = False


def random_stream(seed: int, name: str) -> np.random.Generator:
    """Return the draws of one kind of failure. They depend on no other kind, and on no process."""
    return np.random.default_rng([seed, zlib.crc32(ascii(name).encode())])
