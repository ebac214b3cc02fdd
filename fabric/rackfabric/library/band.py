"""The error band of a predicted transfer, meant to hold four in five measurements of healthy clusters.

The band starts from the model's errors on publishers that were left out of the presets' fit. They are in
`band.json`, which `rackfabric fit --held-out --write` makes. Calibration narrows the band. The range of each
assumed figure widens it, as an independent error.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from math import exp, hypot, log
from pathlib import Path
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

from rackfabric.base.units import parse_rate, parse_share, parse_time
from rackfabric.collectives.names import EXPERT_EXCHANGES
from rackfabric.library import experts
from rackfabric.library.interface import Form, library_of
from rackfabric.library.timing import STORAGE, Efficiency, Mode, RoutedPhase, call_time_s
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.settings import Settings, figure_type, with_figures
from rackfabric.topology.software import LibrarySettings
from rackfabric.topology.transports import DEFAULT_TRANSPORT, TRANSPORTS

BAND_FILE = Path(__file__).with_name("band.json")
HELD_SHARE = 0.8
A_FEW_DOMAINS, AT_SCALE, AT_SCALE_RANKS = "a few domains", "at scale", 96
# In rings and trees between domains latency still counts at 1 GiB, so very large sizes are a class there.
_SIZE_CLASSES: Sequence[tuple[str, int]] = (
    ("very large", 2 * 2**30),
    ("large", 64 * 2**20),
    ("medium", 2**20),
    ("small", 0),
)
_NARROWING_BYTES = (2**29, 2**32)  # Between these sizes, the band narrows gradually.
_SENDS = ("all-to-all", "send-recv", "gather", "scatter", "traffic")
_NOTICEABLE = 0.2  # of the band's whole width
_LINK_RATES = ("scale_up.link_rate", "scale_out.nic_rate")


class Call(NamedTuple):
    """What the model's usual error depends on."""

    collective: str
    ranks: int
    domains: int
    transport: str
    size_bytes: float


class ErrorKind(NamedTuple):
    """A group of predictions whose errors are alike. Its text is its key in `band.json`."""

    transport: str  # empty in one domain
    scale: str
    collective: str
    size: str

    def __str__(self) -> str:
        return ", ".join(filter(None, self))


def kind_of(call: Call) -> ErrorKind:
    collective = "sends" if call.collective in _SENDS else "rings and trees"
    has_very_large = call.domains > 1 and collective != "sends"
    size_classes = _SIZE_CLASSES if has_very_large else _SIZE_CLASSES[1:]
    size = next(name for name, least_bytes in size_classes if call.size_bytes >= least_bytes)
    if call.domains == 1:
        return ErrorKind("", "one domain", collective, size)
    scale = AT_SCALE if call.ranks >= AT_SCALE_RANKS else A_FEW_DOMAINS
    return ErrorKind(call.transport, scale, collective, size)


KINDS = {
    kind_of(Call(collective, ranks, domains, transport, size_bytes))
    for collective in ("all-reduce", "all-to-all")
    for ranks, domains in ((2, 1), (2, 2), (AT_SCALE_RANKS, 2))
    for transport in TRANSPORTS
    for _, size_bytes in _SIZE_CLASSES
}


@cache
def usual_factors() -> dict[str, list[float]]:
    """Return the usual range of measured time / predicted time, for each kind of prediction."""
    factors: dict[str, list[float]] = json.loads(BAND_FILE.read_text(encoding="utf-8"))
    return factors


def ends_of(factors: Mapping[str, Sequence[float]], call: Call) -> tuple[float, float]:
    """Return the low and the high factor for one prediction, from a table such as `usual_factors()`."""
    first_bytes, last_bytes = _NARROWING_BYTES
    size_bytes = min(max(call.size_bytes, first_bytes), last_bytes)
    share = log(size_bytes / first_bytes) / log(last_bytes / first_bytes)
    wide = factors[str(kind_of(call._replace(size_bytes=min(call.size_bytes, first_bytes))))]
    narrow = factors[str(kind_of(call._replace(size_bytes=last_bytes)))]
    return wide[0] * (narrow[0] / wide[0]) ** share, wide[1] * (narrow[1] / wide[1]) ** share


class PlannedCall(Protocol):
    """What the band needs to know of a plan. `size_bytes` and `time_s` include every repeat."""

    @property
    def form(self) -> Form: ...
    @property
    def mode(self) -> Mode: ...
    @property
    def loads(self) -> Sequence[RoutedPhase]: ...
    @property
    def in_graph(self) -> bool: ...
    @property
    def repeat(self) -> int: ...
    @property
    def size_bytes(self) -> float: ...
    @property
    def time_s(self) -> float: ...
    @property
    def bound_s(self) -> float: ...


# The modes at the ends of a cluster's ranges take a quarter of a small run to find, so its bands share them.
_ModesAtEnds = dict[tuple[Form, str, bool], dict[str, tuple[Mode, Mode]]]
_MODES_AT_ENDS: WeakKeyDictionary[Cluster, _ModesAtEnds] = WeakKeyDictionary()


Errors = dict[str, tuple[float, float]]
"""For each independent source of error, the change in log(time) at its first end and at its second.

A source is a setting's key, whose ends are those of its `range`, or the model's own error for a kind of
transfer, whose name starts with `MODEL_ERROR`. Transfers that name the same source share that error.
"""
MODEL_ERROR = "model error"


def band_factors(errors: Errors) -> tuple[float, float]:
    """Return the band's ends as multiples of the time. Independent errors add in quadrature."""
    below = hypot(*(min(*ends, 0.0) for ends in errors.values()))
    above = hypot(*(max(*ends, 0.0) for ends in errors.values()))
    return exp(-below), exp(above)


def scaled_to(errors: Errors, low: float, high: float) -> Errors:
    """Scale the errors that shorten a time and those that lengthen it, so that the band has these factors."""
    down, up = (
        log_of(wanted) / log(found) if found != 1 else 0.0
        for wanted, found in zip((low, high), band_factors(errors), strict=True)
    )
    return {
        source: (first * (down if first < 0 else up), second * (down if second < 0 else up))
        for source, (first, second) in errors.items()
    }


def log_of(factor: float) -> float:
    return log(max(factor, 1e-30))  # A range may end at no time at all.


def widest_figure(errors: Errors) -> str | None:
    """Return the key of the figure whose range widens the band most, if one does so noticeably."""
    widths = {key: abs(first - second) for key, (first, second) in errors.items()}
    noticeable = _NOTICEABLE * hypot(*widths.values())
    ranges = [key for key in widths if not key.startswith(MODEL_ERROR) and widths[key] > noticeable]
    return max(ranges, key=widths.__getitem__, default=None)


class Band:
    """Gives the errors of the plans on one cluster."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._modes_at_ends = _MODES_AT_ENDS.setdefault(cluster, {})
        self._errors: dict[PlannedCall, Errors] = {}

    def factors(self, plan: PlannedCall) -> tuple[float, float]:
        """Return the band's ends as multiples of the plan's time."""
        return band_factors(self.errors(plan))

    def errors(self, plan: PlannedCall) -> Errors:
        """Return what each source of error does to the plan's time. Ideal links and a store are exact.

        Together they never take the time below its bound.
        """
        if self._cluster.ideal or not plan.time_s or plan.mode.protocol == STORAGE:
            return {}
        if plan not in self._errors:
            errors = self._model_error(plan) | self._errors_of_ranges(plan)
            (low, high), least = band_factors(errors), min(plan.bound_s / plan.time_s, 1.0)
            self._errors[plan] = scaled_to(errors, least, high) if low < least else errors
        return self._errors[plan]

    def _model_error(self, plan: PlannedCall) -> Errors:
        if plan.form.collective in EXPERT_EXCHANGES:
            floors = experts.floor_share(plan.mode, plan.form.crosses, plan.time_s / plan.repeat)
            return {f"{MODEL_ERROR}: expert kernels": experts.usual_log_errors(floors)}
        form, settings = plan.form, self._cluster.settings
        transport = settings.scale_out.transport if settings.scale_out else DEFAULT_TRANSPORT
        call = Call(form.collective, form.ranks, form.domains, transport, _call_bytes(plan))
        (low, high), share = ends_of(usual_factors(), call), _calibrated_share(settings.library, form)
        low, high = low**share, high**share
        if form.collective in _SENDS:  # No other algorithm could take their place, so their links bound them.
            at_line_rate_s = plan.size_bytes * sum(load.paced_s(Efficiency()) for load in plan.loads)
            low = max(low, min(at_line_rate_s / plan.time_s, 1.0))
        return {f"{MODEL_ERROR}: {kind_of(call)._replace(size='')}": (log(low), log(high))}

    def _errors_of_ranges(self, plan: PlannedCall) -> Errors:
        way, central_s = (plan.form, plan.mode.protocol, plan.in_graph), _time_in_s(plan.mode, plan)
        if way not in self._modes_at_ends:
            self._modes_at_ends[way] = {}
            for key, clusters in self._at_ends_of_ranges.items():
                first, second = (library_of(cluster).cost(*way) for cluster in clusters)
                if not first == second == plan.mode:
                    self._modes_at_ends[way][key] = first, second
        return {
            key: (log(_time_in_s(first, plan) / central_s), log(_time_in_s(second, plan) / central_s))
            for key, (first, second) in self._modes_at_ends[way].items()
        }

    @cached_property
    def _at_ends_of_ranges(self) -> dict[str, list[Cluster]]:
        """For each figure that has a range and affects transfers, the cluster at both ends of that range."""
        cluster = self._cluster
        return {
            key: [replace(cluster, settings=_with_value(cluster.settings, key, end)) for end in figure.range]
            for key, figure in cluster.topology.figures.items()
            if figure.range and (key in _LINK_RATES or figure_type(key).cost)
        }


def _call_bytes(plan: PlannedCall) -> float:
    """Return the size of one call. For listed traffic it is the most that one GPU sends or receives."""
    size_bytes = plan.size_bytes / plan.repeat
    if plan.form.collective != "traffic":
        return size_bytes
    moved = (leg.pattern.crossing() for load in plan.loads for leg in load.phase.legs)
    return size_bytes * max((float(max(gpus.leaves.max(), gpus.enters.max())) for gpus in moved), default=0.0)


def _calibrated_share(library: LibrarySettings, form: Form) -> float:
    """Return the share of the usual error that a calibration leaves. It tells less beyond its logs' scale."""
    if not library.calibrated_ranks:
        return library.band_share
    if form.crosses and library.calibrated_domains == 1:
        return 1.0
    reach = min(log(max(library.calibrated_ranks, 2)) / log(max(form.ranks, 2)), 1.0)
    return float(library.band_share ** (reach**2))


def _time_in_s(mode: Mode, plan: PlannedCall) -> float:
    """Return the time of one of a plan's calls, on the plan's routes but with the costs of `mode`."""
    time_s = call_time_s(mode, plan.loads, plan.size_bytes / plan.repeat)
    return max(time_s, 1e-30)  # A range may end at no cost at all, which has no logarithm.


def _with_value(settings: Settings, key: str, written: object) -> Settings:
    """Return the settings with one figure changed to a value as a file writes it, such as "2 us"."""
    if key in _LINK_RATES:
        # Routes keep their links' rates, so a change of rate is applied as a change of efficiency.
        table, _, name = key.partition(".")
        network = getattr(settings, table)
        efficiency = network.efficiency * parse_rate(written) / getattr(network, name)
        return with_figures(settings, {f"{table}.efficiency": efficiency})
    parse = parse_time if figure_type(key).kind == "time" else parse_share
    return with_figures(settings, {key: parse(written)})
