"""Predict a set-up's times with the ordinary engine. This module never sees the measured times."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any, Unpack

import numpy as np

from rackfabric import progress
from rackfabric.arrays import Floats
from rackfabric.calibration.table import Setup
from rackfabric.engine import timing
from rackfabric.engine.load import Load
from rackfabric.engine.planner import Planner
from rackfabric.errors import InputError, choose
from rackfabric.jobs.tasks import Collective
from rackfabric.options.common import SHARINGS, ClusterOptions, SharingOptions
from rackfabric.options.declare import pick
from rackfabric.questions.bench import BenchResult, sweep_sizes
from rackfabric.routing.router import CutError
from rackfabric.topology.cluster import Cluster, load_cluster
from rackfabric.topology.presets import Topology, flatten
from rackfabric.topology.settings import Settings

_KEPT_PLANNERS = 4  # A table's sweeps of one cluster mostly follow one another.


@dataclass(frozen=True, eq=False)
class RoutedSetup:
    """A set-up that is routed once, so that a fit can time it repeatedly with different settings.

    Plain routes do not depend on efficiencies or library costs, and balanced ones hardly do. So `times_s`
    gives the planner's answer under paced sharing, but for all sizes at once.
    """

    cluster: Cluster
    forms: list[tuple[timing.Form, list[Load]]]

    def times_s(self, settings: Settings, size_bytes: Floats) -> Floats:
        best_s: Floats = self._each_s(settings, size_bytes).min(axis=0)
        return best_s

    def with_fastest_forms(self, settings: Settings, size_bytes: Floats) -> "RoutedSetup":
        """Return a copy with only the forms that are the fastest for at least one of these sizes."""
        winners = np.unique(self._each_s(settings, size_bytes).argmin(axis=0))
        return RoutedSetup(self.cluster, [self.forms[number] for number in winners])

    def _each_s(self, settings: Settings, size_bytes: Floats) -> Floats:
        """Return a forms x sizes array of times, each with its fastest protocol."""
        cluster = replace(self.cluster, settings=settings)
        times_s = np.full((len(self.forms), len(size_bytes)), np.inf)
        for best_s, (form, loads) in zip(times_s, self.forms, strict=True):
            moved_bytes = np.zeros_like(size_bytes) if form.collective == "barrier" else size_bytes
            for mode in timing.modes(cluster, form):
                time_s = mode.launch_s + sum(
                    timing.latency_s(mode, load, moved_bytes) + moved_bytes * load.paced_s(mode.efficiency)
                    for load in loads
                )
                np.minimum(best_s, time_s, out=best_s)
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
        self.topology = cache(lambda system: topology_of(system).overridden(settings or {}))
        self._sharing = choose("sharing", options["sharing"], SHARINGS)
        parts = [fail] if isinstance(fail, str) else list(fail)
        self._load = partial(
            load_cluster, fail=parts, degrade=options["degrade"], ideal=options["ideal"], seed=options["seed"]
        )
        self._planner = lru_cache(maxsize=_KEPT_PLANNERS)(self._new_planner)

    def planner(self, setup: Setup) -> Planner:
        return self._planner(setup.system, setup.domains, setup.scale_out_gbps_per_gpu)

    def _new_planner(self, system: str, domains: int, gbps_per_gpu: float | None) -> Planner:
        topology = self.topology(system)
        scale_out = topology.settings().scale_out
        if gbps_per_gpu and scale_out and "scale_out.nic_rate" not in self._changed:
            rate: dict[str, Any] = {"scale_out.nic_rate": f"{gbps_per_gpu / scale_out.nics_per_gpu!r} Gb/s"}
            if scale_out.breakout:  # "4x200" would no longer add up to the NIC's rate
                rate["scale_out.breakout"] = scale_out.breakout
            topology = topology.overridden(rate)
        return Planner(self._load(topology, domains), self._sharing)

    def results(self, setup: Setup, size_bytes: Floats) -> list[BenchResult]:
        """Return what `bench` gives for each size."""
        planner = self.planner(setup)
        gpus = planner.cluster.spread_ranks(setup.ranks)
        with progress.watched_by(None):
            results = sweep_sizes(planner, setup.collective, size_bytes.tolist(), "auto", gpus)
        return results * len(size_bytes) if setup.collective == "barrier" else results

    def times_s(self, setup: Setup, size_bytes: Floats) -> Floats:
        return times_of(self.results(setup, size_bytes))

    def routed(self, setup: Setup) -> RoutedSetup:
        planner = self.planner(setup)
        gpus = planner.cluster.spread_ranks(setup.ranks)
        work = Collective(setup.collective, np.arange(setup.ranks)[None, :], 1.0)
        routes, relays = planner.routes, planner.relays_of(gpus)
        planner.plan(work, gpus, relays)  # If no form can run, this raises an error that says why.
        forms = []
        for form, schedule in planner.forms(work, gpus):
            try:
                plain = [routes.plain(phase, relays) for phase in schedule.phases]
            except CutError:
                continue
            efficiency = timing.modes(planner.cluster, form)[0].efficiency
            balanced = [routes.for_bandwidth(phase, relays, efficiency) for phase in schedule.phases]
            forms += [(form, plain)] if balanced == plain else [(form, plain), (form, balanced)]
        return RoutedSetup(planner.cluster, forms)


def times_of(results: Iterable[BenchResult]) -> Floats:
    return np.array([result.time_s for result in results])


def int_if_whole(size_bytes: float) -> float:
    """Return a size that JSON and CSV will write without a decimal point, if it needs none."""
    return int(size_bytes) if size_bytes.is_integer() else size_bytes
