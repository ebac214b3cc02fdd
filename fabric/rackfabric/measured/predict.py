"""Predict a set-up's times with the ordinary engine. Nothing here is given a measured time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from rackfabric import limits, progress
from rackfabric.arrays import Floats
from rackfabric.engine import timing
from rackfabric.engine.load import Load
from rackfabric.engine.planner import Planner
from rackfabric.errors import InputError
from rackfabric.measured.table import Setup
from rackfabric.routing.router import CutError
from rackfabric.runs.bench import BenchResult, sweep_sizes
from rackfabric.topology.cluster import Cluster, load_cluster
from rackfabric.topology.presets import Topology
from rackfabric.topology.settings import Settings
from rackfabric.workloads.tasks import Collective

_KEPT_PLANNERS = 4  # A table's sweeps of one cluster mostly follow one another.


@dataclass(frozen=True, eq=False)
class Curve:
    """A set-up routed once, so that a fit can price it again and again with other figures.

    Routes do not depend on efficiencies or library costs, so this is the planner's own answer under paced
    sharing, for all sizes at once.
    """

    cluster: Cluster
    forms: list[tuple[timing.Form, list[Load]]]

    def times_s(self, settings: Settings, size_bytes: Floats) -> Floats:
        cluster = replace(self.cluster, settings=settings)
        best_s = np.full(len(size_bytes), np.inf)
        for form, loads in self.forms:
            moved_bytes = size_bytes * (form.collective != "barrier")
            for mode in timing.modes(cluster, form):
                time_s = mode.launch_s + sum(
                    timing.latency_s(mode, load, moved_bytes) + moved_bytes * load.paced_s(mode.efficiency)
                    for load in loads
                )
                best_s = np.minimum(best_s, time_s)
        return best_s


class Predictor:
    """Builds the cluster of each set-up from `topology_of(system)`. `options` go to `load_cluster`."""

    def __init__(
        self,
        topology_of: Callable[[str], Topology],
        sharing: str = "auto",
        build: Callable[[Topology, int], Cluster] = load_cluster,
    ) -> None:
        self._topology_of = lru_cache(maxsize=None)(topology_of)
        self._sharing, self._build = sharing, build
        self._planner = lru_cache(maxsize=_KEPT_PLANNERS)(self._new_planner)

    def planner(self, setup: Setup) -> Planner:
        return self._planner(setup.system, setup.domains, setup.scale_out_gbps_per_gpu)

    def _new_planner(self, system: str, domains: int, gbps_per_gpu: float | None) -> Planner:
        if domains > limits.MAX_RACKS:
            raise InputError(f"{domains:,} domains; the limit is {limits.MAX_RACKS:,}.")
        topology = self._topology_of(system)
        if gbps_per_gpu and (scale_out := topology.settings().scale_out):
            rate = {"scale_out.nic_rate": f"{gbps_per_gpu / scale_out.nics_per_gpu!r} Gb/s"}
            if scale_out.breakout:  # "4x200" would no longer add up to the NIC's rate
                rate["scale_out.breakout"] = str(scale_out.breakout)
            topology = topology.overridden(rate)
        return Planner(self._build(topology, domains), self._sharing)

    def results(self, setup: Setup, size_bytes: Floats) -> list[BenchResult]:
        """Return what `bench` gives for each size."""
        planner = self.planner(setup)
        gpus = planner.cluster.spread_ranks(setup.ranks)
        with progress.watched_by(None):
            results = sweep_sizes(planner, setup.collective, size_bytes.tolist(), "auto", gpus)
        return results * len(size_bytes) if setup.collective == "barrier" else results

    def times_s(self, setup: Setup, size_bytes: Floats) -> Floats:
        return np.array([result.time_s for result in self.results(setup, size_bytes)])

    def curve(self, setup: Setup) -> Curve:
        planner = self.planner(setup)
        gpus = planner.cluster.spread_ranks(setup.ranks)
        work = Collective(setup.collective, np.arange(setup.ranks)[None, :], 1.0)
        planner.plan(work, gpus)  # names the cause if no form can run
        forms = []
        for form, schedule in planner.forms(work, gpus):
            try:
                forms.append((form, [planner.load(phase) for phase in schedule.phases]))
            except CutError:
                continue
        return Curve(planner.cluster, forms)
