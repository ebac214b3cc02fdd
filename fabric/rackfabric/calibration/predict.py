"""Predict a set-up's times with the ordinary engine. This module never reads the measured times."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, NamedTuple, Unpack

import numpy as np

from rackfabric.base import progress
from rackfabric.base.arrays import Bools, Floats, Ints
from rackfabric.base.errors import InputError, choose, located
from rackfabric.base.options import SHARINGS, ClusterOptions, SharingOptions, pick
from rackfabric.calibration.sweeps import Setup
from rackfabric.engine.planning.load import Load
from rackfabric.engine.planning.planner import Planner
from rackfabric.jobs.tasks import Collective
from rackfabric.library.interface import Way, library_class, library_of
from rackfabric.library.timing import call_time_s
from rackfabric.questions.curves import BenchResult, sweep_sizes
from rackfabric.routing.router import CutError
from rackfabric.topology.cluster import Cluster, load_cluster
from rackfabric.topology.presets import Topology, flatten
from rackfabric.topology.settings import Settings, with_figures
from rackfabric.topology.software import ALGORITHMS, NCCL_ALGORITHMS, SOFTWARE, allowed_by
from rackfabric.topology.transports import TRANSPORT

_KEPT_PLANNERS = 4  # A table's sweeps of one cluster mostly follow one another.
_ALGORITHM = "library.nccl_algo"
_TIMES = ("time_s", "launch_s", "latency_s", "transfer_s", "bound_s", "time_low_s", "time_high_s")


class _RoutedWay(NamedTuple):
    way: Way
    loads: list[Load]
    is_allowed: Bools  # the sizes at which the library may take it


@dataclass(frozen=True, eq=False)
class RoutedSetup:
    """A set-up that is routed once, so that a fit can time it repeatedly with different figures.

    Neither today's routes nor the tuner's choice depend on efficiencies or library costs. So `times_s` gives
    the planner's answer under paced sharing, but for all sizes at once. `calls` are grouped into one launch.
    """

    cluster: Cluster
    size_bytes: Floats
    calls: int
    ways: list[_RoutedWay]

    def times_s(self, figures: Mapping[str, float]) -> Floats:
        best_s: Floats = self._times_of_ways_s(figures).min(axis=0) / self.calls
        return best_s

    def with_fastest_ways(self, figures: Mapping[str, float]) -> "RoutedSetup":
        """Return a copy with only the ways that are the fastest for at least one size."""
        fastest = np.unique(self._times_of_ways_s(figures).argmin(axis=0))
        return replace(self, ways=[self.ways[number] for number in fastest])

    def _times_of_ways_s(self, figures: Mapping[str, float]) -> Floats:
        """Return a ways x sizes array of times."""
        library = library_of(replace(self.cluster, settings=with_figures(self.cluster.settings, figures)))
        times_s = np.full((len(self.ways), len(self.size_bytes)), np.inf)
        for row, (way, loads, is_allowed) in zip(times_s, self.ways, strict=True):
            np.copyto(row, call_time_s(library.cost(*way), loads, self.size_bytes), where=is_allowed)
        return times_s


class PredictOptions(ClusterOptions, SharingOptions):
    """How the clusters of measurements are built and run."""


def predict_options(given: Mapping[str, Any]) -> PredictOptions:
    """Return the options with their defaults. `fail` may be an iterator, so it is listed for repeated use."""
    options = pick(PredictOptions, given)
    if not isinstance(options["fail"], str):
        options["fail"] = list(options["fail"])
    return options


class Predictor:
    """Builds each set-up's cluster from `topology_of(system)`."""

    def __init__(self, topology_of: Callable[[str], Topology], **given: Unpack[PredictOptions]) -> None:
        options = predict_options(given)
        changes = options["settings"] or {}
        self._changed = dict(flatten(changes))
        if "racks" in self._changed:
            raise InputError(
                "settings: racks cannot be set here, as each measurement has its own. Remove it."
            )
        # Measurements were taken with today's software, so that is the default here.
        self.topology = cache(
            lambda system: with_software(topology_of(system), options["software"]).overridden(changes)
        )
        self.settings = cache(lambda system: self.topology(system).settings())
        self._has_fabric = bool(options["fabric"])
        self._sharing = choose("sharing", options["sharing"], SHARINGS)
        # `topology` has applied the settings and the software.
        self._cluster_options = pick(ClusterOptions, {**options, "settings": None, "software": None})
        self._planner = lru_cache(maxsize=_KEPT_PLANNERS)(self._new_planner)

    def planner(self, setup: Setup) -> Planner:
        """Return a planner for the set-up's cluster, with the settings that its measurement implies."""
        implied = _implied_settings(setup, self.settings(setup.system), self._has_fabric)
        implied = {key: value for key, value in implied.items() if key not in self._changed}
        cluster = setup.system, setup.cluster_racks or setup.domains
        planner = self._planner(*cluster, tuple(implied.items()))
        if _ALGORITHM in implied:
            try:
                gpus = gpus_of(setup, planner.cluster)
                sweep_sizes(planner, setup.collective, [2.0**20], "auto", gpus, setup.groups)
            except InputError:
                # The run did happen, so NCCL fell back on a ring, as versions before 2.24 do.
                return self._planner(*cluster, tuple((implied | {_ALGORITHM: "ring"}).items()))
        return planner

    def _new_planner(self, system: str, racks: int, implied: tuple[tuple[str, Any], ...]) -> Planner:
        topology = self.topology(system).overridden(dict(implied))
        return Planner(load_cluster(topology, racks, **self._cluster_options), self._sharing)

    def results(self, setup: Setup, size_bytes: Floats) -> list[BenchResult]:
        """Return what `bench` gives for each size. Aggregated calls share a time."""
        planner, calls = self.planner(setup), setup.aggregated
        gpus, sizes_bytes = gpus_of(setup, planner.cluster), (size_bytes * calls).tolist()
        with progress.watched_by(None):
            results = sweep_sizes(planner, setup.collective, sizes_bytes, "auto", gpus, setup.groups)
        results = [_per_call(result, calls) for result in results] if calls > 1 else results
        return results * len(size_bytes) if setup.collective == "barrier" else results

    def times_s(self, setup: Setup, size_bytes: Floats) -> Floats:
        return times_of(self.results(setup, size_bytes))

    def routed(self, setup: Setup, size_bytes: Floats) -> RoutedSetup:
        planner = self.planner(setup)
        cluster, gpus = planner.cluster, gpus_of(setup, planner.cluster)
        work = Collective(setup.collective, np.array(setup.groups or [range(setup.ranks)]), 1.0)
        routes, relays = planner.routes, planner.relays_of(gpus)
        planner.plan(work, gpus, relays)  # If no form can run, this raises an error that says why.
        size_bytes = size_bytes * (0 if setup.collective == "barrier" else setup.aggregated)
        forms, library = planner.forms(work, gpus), planner.library
        ways = [Way(form, protocol) for form, _ in forms for protocol in library.protocols(form)]
        chosen_at_each_size = [library.choose(ways, size) for size in size_bytes.tolist()]
        routed = []
        for form, schedule in forms:
            protocols, allowed = library.protocols(form), {}
            for protocol in protocols:
                at_sizes = np.array([Way(form, protocol) in chosen for chosen in chosen_at_each_size])
                if at_sizes.any():
                    allowed[protocol] = at_sizes
            if allowed:
                efficiency = library.cost(form, protocols[0]).efficiency
                with suppress(CutError):
                    loads = [routes.for_bandwidth(phase, relays, efficiency) for phase in schedule.phases]
                    routed += [_RoutedWay(Way(form, name), loads, at) for name, at in allowed.items()]
        return RoutedSetup(cluster, size_bytes, setup.aggregated, routed)


def gpus_of(setup: Setup, cluster: Cluster) -> Ints:
    return np.array(setup.gpus) if setup.gpus else cluster.spread_ranks(setup.ranks)


def with_software(topology: Topology, asked: str | None) -> Topology:
    """Apply the software `asked` for, or by default today's. A topology with no library keeps none."""
    has_library = ALGORITHMS in topology.figures
    is_needed = asked or (has_library and topology.settings().software != "today")
    return topology.overridden({SOFTWARE: asked or "today"}) if is_needed else topology


def _implied_settings(setup: Setup, settings: Settings, has_fabric: bool) -> dict[str, Any]:
    """Return the changes to a preset's `settings` that a measurement implies."""
    implied, out = _forced_settings(setup, settings), settings.scale_out
    if (gbps_per_gpu := setup.scale_out_gbps_per_gpu) and out and not has_fabric:
        implied["scale_out.nic_rate"] = f"{gbps_per_gpu * out.gpus_per_nic / out.nics_per_gpu!r} Gb/s"
        if out.breakout:  # "4x200" would no longer add up to the NIC's rate
            implied["scale_out.breakout"] = out.breakout
    # A calibration has measured this very network, so no transport's usual figures replace its own.
    if setup.transport and out and not settings.library.calibrated_ranks:
        implied[TRANSPORT] = setup.transport
    if setup.library_version:
        implied["library.version"] = setup.library_version
    if setup.in_network and out:
        implied["scale_out.in_switch_reduction"] = True
    return implied


def _forced_settings(setup: Setup, settings: Settings) -> dict[str, Any]:
    """Return the settings for what a run's environment and options forced on the library."""
    forced, implied = dict(setup.forced), dict[str, Any]()
    with located("NCCL_ALGO"):
        allowed = set(allowed_by(forced.get("NCCL_ALGO", ""), setup.collective, NCCL_ALGORITHMS))
    # A switch matters only where the hardware has what it turns on or off.
    switches: dict[str, tuple[str, ...]] = {}
    if settings.scale_up.in_switch_reduction:
        switches["NCCL_NVLS_ENABLE"] = ("nvls", "nvlstree")
    if setup.in_network or (settings.scale_out and settings.scale_out.in_switch_reduction):
        switches["NCCL_COLLNET_ENABLE"] = ("collnetdirect", "collnetchain")
    allowed -= {name for variable, names in switches.items() if forced.get(variable) == "0" for name in names}
    if "NCCL_ALGO" not in forced and forced.get("NCCL_NVLS_ENABLE", "0") == "0":
        allowed &= allowed_by(settings.library.nccl_algo, setup.collective, NCCL_ALGORITHMS)
    if forced.keys() & {"NCCL_ALGO", *switches}:
        implied[_ALGORITHM] = ",".join(sorted(allowed))
    if "NCCL_PROTO" in forced:
        implied["library.nccl_proto"] = forced["NCCL_PROTO"]
    if "NCCL_PXN_DISABLE" in forced:
        implied["library.pxn_from_ranks"] = 2 if forced["NCCL_PXN_DISABLE"] == "0" else 0
    if (peer_channels := forced.get("NCCL_NCHANNELS_PER_NET_PEER", "")).isdecimal() and int(peer_channels):
        implied["library.peer_channels"] = int(peer_channels)
    if setup.aggregated > 1:
        implied |= library_class(settings).GROUPED_CALL_SETTINGS
    return implied


def _per_call(result: BenchResult, calls: int) -> BenchResult:
    """Return one call's share of the size and the times of grouped calls."""
    times_s: dict[str, Any] = {name: getattr(result, name) / calls for name in _TIMES}
    return replace(result, size_bytes=result.size_bytes / calls, **times_s)


def times_of(results: Iterable[BenchResult]) -> Floats:
    return np.array([result.time_s for result in results])


def int_if_whole(size_bytes: float) -> float:
    """Return a size that JSON and CSV will write without a decimal point, if it needs none."""
    return int(size_bytes) if size_bytes.is_integer() else size_bytes
