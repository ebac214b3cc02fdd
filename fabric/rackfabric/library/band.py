"""The error band of a predicted transfer, meant to hold nine measurements in ten.

It starts from the errors on publishers that were left out of the presets' fit, in `band.json`, which
`rackfabric fit --held-out --write` makes. Calibration narrows it. The ranges of assumed figures widen it,
each as an independent error.
"""

import json
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from math import exp, hypot, log
from pathlib import Path
from typing import NamedTuple

from rackfabric.base.units import parse_rate, parse_share, parse_time
from rackfabric.engine.plan import Plan
from rackfabric.library import timing
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.settings import Settings, with_figures

BAND_FILE = Path(__file__).with_name("band.json")
AT_SCALE_RANKS = 96
# Between domains latency still counts at 1 GiB, so there the very large sizes are a kind of their own.
_SIZES = (("very large", 2 * 2**30), ("large", 64 * 2**20), ("medium", 2**20), ("small", 0))
_NARROWING_BYTES = (2**29, 2**32)
_SENDS = ("all-to-all", "send-recv", "gather", "scatter", "traffic")
# A link's rate acts on a time as its network's efficiency does.
_RATES = {"scale_up.link_rate": "scale_up", "scale_out.nic_rate": "scale_out"}


class Kind(NamedTuple):
    """Predictions whose errors are alike."""

    scale: str
    collective: str
    size: str

    def __str__(self) -> str:
        return ", ".join(self)


def kind_of(collective: str, ranks: int, domains: int, size_bytes: float) -> Kind:
    return Kind(
        "one domain" if domains == 1 else "at scale" if ranks >= AT_SCALE_RANKS else "a few domains",
        "sends" if collective in _SENDS else "rings and trees",
        next(name for name, least_bytes in _SIZES[domains == 1 :] if size_bytes >= least_bytes),
    )


KINDS = {
    kind_of(collective, ranks, domains, size_bytes)
    for collective in ("all-reduce", "all-to-all")
    for ranks, domains in ((2, 1), (2, 2), (AT_SCALE_RANKS, 2))
    for _, size_bytes in _SIZES
}


@cache
def usual_factors() -> dict[str, list[float]]:
    """Return, for each kind, the least and the most that measured / predicted time usually is."""
    factors: dict[str, list[float]] = json.loads(BAND_FILE.read_text(encoding="utf-8"))
    return factors


def ends_of(
    factors: Mapping[str, Sequence[float]], collective: str, ranks: int, domains: int, size_bytes: float
) -> tuple[float, float]:
    """Return the two `factors` of one prediction. They narrow gradually to those of very large sizes."""
    kind, (first_bytes, last_bytes) = kind_of(collective, ranks, domains, size_bytes), _NARROWING_BYTES
    low, high = factors[str(kind)]
    if domains == 1 or not first_bytes < size_bytes < last_bytes:
        return low, high
    share = log(size_bytes / first_bytes) / log(last_bytes / first_bytes)
    wide, narrow = (factors[str(kind._replace(size=size))] for size in ("large", "very large"))
    return wide[0] * (narrow[0] / wide[0]) ** share, wide[1] * (narrow[1] / wide[1]) ** share


class Band:
    """Gives the factors by which a plan's time on one cluster may be too long or too short."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._modes: dict[Hashable, list[timing.Mode]] = {}
        self._known: dict[Plan, tuple[float, float]] = {}

    def factors(self, plan: Plan) -> tuple[float, float]:
        """Return the band's ends as multiples of the plan's time. An ideal cluster is exact."""
        if self._cluster.ideal or not plan.time_s:
            return 1.0, 1.0
        if plan not in self._known:
            self._known[plan] = self._factors(plan)
        return self._known[plan]

    def _factors(self, plan: Plan) -> tuple[float, float]:
        form, library = plan.form, self._cluster.settings.library
        usual = ends_of(
            usual_factors(), form.collective, form.ranks, form.domains, plan.size_bytes / plan.repeat
        )
        # Beyond the scale of its logs, a calibration is worth less.
        share = library.band_share ** (1 if form.ranks <= library.calibrated_ranks else 0.5)
        below, above = ([share * abs(log(factor))] for factor in usual)
        usual_s = self._repriced_s(self._cluster, plan)
        for ends in self._at_ends_of_ranges:
            changes = [log(self._repriced_s(cluster, plan) / usual_s) for cluster in ends]
            below.append(min(*changes, 0.0))
            above.append(max(*changes, 0.0))
        return exp(-hypot(*below)), exp(hypot(*above))

    def _repriced_s(self, cluster: Cluster, plan: Plan) -> float:
        """Return the time of one call with the plan's own algorithm, protocol and routes."""
        if (key := (cluster, plan.form, plan.in_graph)) not in self._modes:
            self._modes[key] = list(timing.modes(cluster, plan.form, plan.in_graph))
        mode = next(mode for mode in self._modes[key] if mode.protocol == plan.mode.protocol)
        size_bytes, loads = plan.size_bytes / plan.repeat, [phase.load for phase in plan.phases]
        moving_s = sum(
            timing.latency_s(mode, load, size_bytes) + size_bytes * load.paced_s(mode.efficiency)
            for load in loads
        )
        return max(mode.launch_s + moving_s, 1e-30)

    @cached_property
    def _at_ends_of_ranges(self) -> list[list[Cluster]]:
        """For each figure that has a range and bears on transfers, the cluster at its two ends."""
        cluster, found = self._cluster, []
        for key, figure in cluster.topology.figures.items():
            if (
                figure.range
                and (ends := [_changed(cluster.settings, key, end) for end in figure.range]) != [None] * 2
            ):
                found.append([replace(cluster, settings=settings) for settings in ends if settings])
        return found


def _changed(settings: Settings, key: str, value: object) -> Settings | None:
    table, _, name = key.partition(".")
    if key in _RATES:
        network = getattr(settings, table)
        return with_figures(
            settings, {f"{table}.efficiency": network.efficiency * parse_rate(value) / getattr(network, name)}
        )
    if name.endswith(("efficiency", "scaling", "cost")) and table in ("library", *_RATES.values()):
        return with_figures(settings, {key: parse_share(value)})
    if table == "library" and name.endswith(("launch", "step", "message", "ramp")):
        return with_figures(settings, {key: parse_time(value)})
    return None
