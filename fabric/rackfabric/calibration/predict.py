"""Predict a set-up's times with the ordinary engine. This module never sees the measured times."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple, Unpack

import numpy as np

from rackfabric.base import progress
from rackfabric.base.arrays import Bools, Floats
from rackfabric.base.errors import InputError, choose
from rackfabric.base.files.where import located
from rackfabric.base.options.common import SHARINGS, ClusterOptions, SharingOptions
from rackfabric.base.options.declare import pick
from rackfabric.calibration.table import Setup
from rackfabric.engine.load import Load
from rackfabric.engine.planner import Planner
from rackfabric.jobs.tasks import Collective
from rackfabric.library import choice, timing
from rackfabric.library.forms import Form
from rackfabric.questions.bench import BenchResult, sweep_sizes
from rackfabric.routing.router import CutError
from rackfabric.topology.cluster import Cluster, load_cluster
from rackfabric.topology.library import NCCL_ALGORITHMS, allowed_by
from rackfabric.topology.presets import Topology, flatten
from rackfabric.topology.settings import Settings
from rackfabric.topology.software import SOFTWARE

_KEPT_PLANNERS = 4  # A table's sweeps of one cluster mostly follow one another.


class _Routed(NamedTuple):
    form: Form
    loads: list[Load]
    taken: dict[str, Bools]  # for each protocol, the sizes at which the library may take it


@dataclass(frozen=True, eq=False)
class RoutedSetup:
    """A set-up that is routed once, so that a fit can time it repeatedly with different settings.

    Neither today's routes nor the tuner's choice depend on efficiencies or library costs. So `times_s` gives
    the planner's answer under paced sharing, but for all sizes at once. `calls` are aggregated into one.
    """

    cluster: Cluster
    size_bytes: Floats
    calls: int
    forms: list[_Routed]

    def times_s(self, settings: Settings) -> Floats:
        best_s: Floats = self._each_s(settings).min(axis=0) / self.calls
        return best_s

    def with_fastest_forms(self, settings: Settings) -> "RoutedSetup":
        """Return a copy with only the forms that are the fastest for at least one size."""
        return replace(self, forms=[self.forms[n] for n in np.unique(self._each_s(settings).argmin(axis=0))])

    def _each_s(self, settings: Settings) -> Floats:
        """Return a forms x sizes array of times, each with its fastest protocol."""
        cluster, size_bytes = replace(self.cluster, settings=settings), self.size_bytes
        times_s = np.full((len(self.forms), len(size_bytes)), np.inf)
        for best_s, (form, loads, taken) in zip(times_s, self.forms, strict=True):
            for mode in timing.modes(cluster, form):
                if mode.protocol in taken:
                    time_s = mode.launch_s + sum(
                        timing.latency_s(mode, load, size_bytes) + size_bytes * load.paced_s(mode.efficiency)
                        for load in loads
                    )
                    np.minimum(best_s, time_s, out=best_s, where=taken[mode.protocol])
        return times_s


class PredictOptions(ClusterOptions, SharingOptions):
    """How the clusters of measurements are built and run."""


class Predictor:
    """Builds each set-up's cluster from `topology_of(system)`."""

    def __init__(self, topology_of: Callable[[str], Topology], **given: Unpack[PredictOptions]) -> None:
        options = pick(PredictOptions, given)
        settings, fail = options["settings"], options["fail"]
        self._changed = dict(flatten(settings or {}))
        if "racks" in self._changed:
            raise InputError(
                "settings: racks cannot be set here, as each measurement has its own. Remove it."
            )
        # Measurements come from the libraries that exist.
        self.topology = cache(
            lambda system: with_software(topology_of(system), options["software"]).overridden(settings or {})
        )
        self._sharing = choose("sharing", options["sharing"], SHARINGS)
        parts = [fail] if isinstance(fail, str) else list(fail)
        self._load = partial(
            load_cluster,
            fabric=options["fabric"],
            fail=parts,
            degrade=options["degrade"],
            ideal=options["ideal"],
            seed=options["seed"],
        )
        self._planner = lru_cache(maxsize=_KEPT_PLANNERS)(self._new_planner)

    def planner(self, setup: Setup) -> Planner:
        return self._planner(setup if setup.forced else replace(setup, ranks=0, collective="", groups=()))

    def _new_planner(self, setup: Setup) -> Planner:
        topology = self.topology(setup.system)
        settings, gbps_per_gpu = topology.settings(), setup.scale_out_gbps_per_gpu
        told = _forced_settings(setup, settings)
        if gbps_per_gpu and (out := settings.scale_out) and not self._load.keywords["fabric"]:
            told["scale_out.nic_rate"] = f"{gbps_per_gpu * out.gpus_per_nic / out.nics_per_gpu!r} Gb/s"
            if out.breakout:  # "4x200" would no longer add up to the NIC's rate
                told["scale_out.breakout"] = out.breakout
        if setup.in_network and settings.scale_out:
            told["scale_out.in_switch_reduction"] = True

        def planner_with(told: dict[str, Any]) -> Planner:
            changes = {key: value for key, value in told.items() if key not in self._changed}
            return Planner(self._load(topology.overridden(changes), setup.domains), self._sharing)

        planner = planner_with(told)
        if "library.nccl_algo" in told:
            try:
                gpus = planner.cluster.spread_ranks(setup.ranks)
                sweep_sizes(planner, setup.collective, [2.0**20], "auto", gpus, setup.groups)
            except InputError:
                # The run did happen, so its NCCL fell back on a ring, as those before 2.24 do.
                return planner_with(told | {"library.nccl_algo": "ring"})
        return planner

    def results(self, setup: Setup, size_bytes: Floats) -> list[BenchResult]:
        """Return what `bench` gives for each size. Aggregated calls run as one, and share its time."""
        planner, calls = self.planner(setup), setup.aggregated
        gpus, sizes_bytes = planner.cluster.spread_ranks(setup.ranks), (size_bytes * calls).tolist()
        with progress.watched_by(None):
            results = sweep_sizes(planner, setup.collective, sizes_bytes, "auto", gpus, setup.groups)
        results = [_one_of(result, calls) for result in results] if calls > 1 else results
        return results * len(size_bytes) if setup.collective == "barrier" else results

    def times_s(self, setup: Setup, size_bytes: Floats) -> Floats:
        return times_of(self.results(setup, size_bytes))

    def routed(self, setup: Setup, size_bytes: Floats) -> RoutedSetup:
        planner = self.planner(setup)
        cluster, gpus = planner.cluster, planner.cluster.spread_ranks(setup.ranks)
        work = Collective(setup.collective, np.array(setup.groups or [range(setup.ranks)]), 1.0)
        routes, relays = planner.routes, planner.relays_of(gpus)
        planner.plan(work, gpus, relays)  # If no form can run, this raises an error that says why.
        size_bytes = size_bytes * setup.aggregated * (setup.collective != "barrier")
        forms = planner.forms(work, gpus)
        ways = [(form, mode.protocol) for form, _ in forms for mode in timing.modes(cluster, form)]
        chosen = [choice.chosen(cluster, ways, size) for size in size_bytes.tolist()]
        routed = []
        for form, schedule in forms:
            taken = {way[1]: np.array([way in own for own in chosen]) for way in ways if way[0] == form}
            if taken := {protocol: sizes for protocol, sizes in taken.items() if sizes.any()}:
                efficiency = timing.modes(cluster, form)[0].efficiency
                with suppress(CutError):
                    loads = [routes.for_bandwidth(phase, relays, efficiency) for phase in schedule.phases]
                    routed.append(_Routed(form, loads, taken))
        return RoutedSetup(cluster, size_bytes, setup.aggregated, routed)


def with_software(topology: Topology, asked: str | None) -> Topology:
    """Choose the software. A topology that has today's already, or has no library, keeps its own settings."""
    has_library = "library.algorithms" in topology.figures
    is_needed = asked or (has_library and topology.settings().software != "today")
    return topology.overridden({SOFTWARE: asked or "today"}) if is_needed else topology


def _forced_settings(setup: Setup, settings: Settings) -> dict[str, Any]:
    """Return the settings for what a run's environment and options forced on the library."""
    forced, told = dict(setup.forced), dict[str, Any]()
    with located("NCCL_ALGO"):
        allowed = set(allowed_by(forced.get("NCCL_ALGO", ""), setup.collective, NCCL_ALGORITHMS))
    barred = {
        "NCCL_NVLS_ENABLE": ("nvls", "nvlstree"),
        "NCCL_COLLNET_ENABLE": ("collnetdirect", "collnetchain"),
    }
    allowed -= {name for variable, names in barred.items() if forced.get(variable) == "0" for name in names}
    if "NCCL_ALGO" not in forced and forced.get("NCCL_NVLS_ENABLE", "0") == "0":
        allowed &= allowed_by(settings.library.nccl_algo, setup.collective, NCCL_ALGORITHMS)
    if forced.keys() & {"NCCL_ALGO", *barred}:
        told["library.nccl_algo"] = ",".join(sorted(allowed))
    if "NCCL_PROTO" in forced:
        told["library.nccl_proto"] = forced["NCCL_PROTO"]
    if "NCCL_PXN_DISABLE" in forced:
        told["library.pxn_from_ranks"] = 2 if forced["NCCL_PXN_DISABLE"] == "0" else 0
    if setup.aggregated > 1 and settings.library.algorithms == "rccl":  # Its direct kernels take no groups.
        told |= {f"library.direct_{name}_limit": 0 for name in ("all_reduce", "all_gather", "reduce_scatter")}
    return told


def _one_of(result: BenchResult, calls: int) -> BenchResult:
    times_s: dict[str, Any] = {
        key: value / calls
        for key, value in asdict(result).items()
        if key.endswith("_s") and "per" not in key and value
    }
    return replace(result, size_bytes=result.size_bytes / calls, **times_s)


def times_of(results: Iterable[BenchResult]) -> Floats:
    return np.array([result.time_s for result in results])


def int_if_whole(size_bytes: float) -> float:
    """Return a size that JSON and CSV will write without a decimal point, if it needs none."""
    return int(size_bytes) if size_bytes.is_integer() else size_bytes
