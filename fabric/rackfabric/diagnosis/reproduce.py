"""Simulate a suspect's fault: whether it gives what was measured, and what mending it would gain."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from math import ceil
from typing import Any

import numpy as np

from rackfabric.base import progress
from rackfabric.base.arrays import Ints
from rackfabric.base.errors import RackfabricError
from rackfabric.calibration.fleet import Fleet
from rackfabric.calibration.tiers import ON_UPLINKS, Tiers, busy_shares
from rackfabric.diagnosis.commands import SIZE_BYTES
from rackfabric.diagnosis.observations import Observation
from rackfabric.diagnosis.suspects import Suspect, place_name
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.simulation import run_jobs
from rackfabric.jobs.job import Job
from rackfabric.jobs.placed import place_jobs
from rackfabric.questions.cluster_summary import summary_of
from rackfabric.questions.curves import time_alone_s
from rackfabric.questions.details.load_map import load_map
from rackfabric.topology.cluster import Cluster, load_cluster
from rackfabric.topology.wiring import SiteNames
from rackfabric.view.answer import ClusterSummary
from rackfabric.view.detail import Detail

_Test = tuple[str, float, Ints, Sequence[Sequence[int]]]  # a collective, its size, its GPUs and its groups
_LEAST_ON_MAP = 0.01  # A dead part would stop the run that the map shows.


class FaultSimulator:
    """Runs on the fleet's `modelled_tiers`, and does nothing if there are none."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._healthy_s = cache(_whole_cluster_s)

    @cached_property
    def _planner(self) -> Planner | None:
        tiers = self._fleet.modelled_tiers if self._fleet.system else None
        # A gain is set by the slowest link, which pacing finds too, and ten times sooner.
        return Planner(tiers.cluster, "paced") if tiers else None

    def simulated(self, suspect: Suspect, worst: Observation) -> Suspect:
        if suspect.kind == "between":
            return self._between(suspect, worst)
        if suspect.stops_runs or not (suspect.degrade and self._planner):
            return suspect
        suspect = self._with_gains(suspect, self._planner)
        if (setup := worst.setup) and (gpus := self._gpus_of(worst)) is not None and len(gpus) == setup.ranks:
            setup = replace(setup, cluster_racks=self._planner.cluster.racks, gpus=tuple(gpus.tolist()))
            test = setup.collective, worst.size_bytes, gpus, setup.groups
            suspect = _with_simulated_share(suspect, self._fleet.predictor.planner(setup), test)
        return suspect

    def _with_gains(self, suspect: Suspect, healthy: Planner) -> Suspect:
        damaged = _damaged(healthy, suspect.degrade)
        all_reduce, all_to_all = (
            round(_whole_cluster_s(damaged, name) / self._healthy_s(healthy, name) - 1, 3)
            for name in ("all-reduce", "all-to-all")
        )
        return replace(suspect, all_reduce_gain=all_reduce, all_to_all_gain=all_to_all)

    def _between(self, suspect: Suspect, worst: Observation) -> Suspect:
        """Put each group under its own leaf, and thin the uplinks until a pair across them is as slow."""
        if not (setup := worst.setup) or setup.domains == 1 or setup.ranks != len(worst.slots):
            return suspect
        topology = self._fleet.predictor.topology(setup.system)
        settings = topology.settings()
        if not ((rack := settings.rack) and (out := settings.scale_out)):
            return suspect
        groups = suspect.parts, suspect.other_parts
        fewer, more = sorted(ceil(len(hosts) / rack.host_count) for hosts in groups)
        leaf_ports = more * rack.gpus * out.ports_per_plane / out.gpus_per_nic / out.ports_per_nic
        apart: dict[str, int | str] = {
            "racks": more + fewer,
            "scale_out.design": "fat-tree",
            "scale_out.tiers": 2,
            "scale_out.built_for_racks": 2 * more,  # Otherwise the racks would be spread evenly.
            "scale_out.switch_ports": ceil(leaf_ports * (1 + 1 / out.leaf_ratio)),
        }
        healthy = Planner(load_cluster(topology, settings=apart), "paced")
        pair = (np.array(worst.gpu_hosts) != worst.hosts[0]) * (more + fewer - 1) * rack.gpus + worst.slots
        test = setup.collective, worst.size_bytes, pair, setup.groups
        if not (busy := busy_shares(healthy, Tiers(healthy.cluster), *test)[ON_UPLINKS, 0]):
            return suspect
        degrade = {"plane*/leaf0/link*": float(f"{suspect.rate_left * busy:.3g}")}
        suspect = replace(suspect, settings=apart, degrade=degrade)
        return _with_simulated_share(self._with_gains(suspect, healthy), healthy, test)

    def _gpus_of(self, test: Observation) -> Ints | None:
        tiers = self._fleet.modelled_tiers
        positions = list(map(self._fleet.modelled_position, test.gpu_hosts))
        if not tiers or not positions or None in positions:
            return None
        return tiers.hosts.gpus_at(np.array(positions), np.array(test.slots))

    def load_maps(self, suspects: Sequence[Suspect]) -> list[dict[str, Any]]:
        """Return the map of an all-to-all on the cluster with every suspect's fault."""
        suspects = [suspect for suspect in suspects if not suspect.settings]
        shares = {part: max(left, _LEAST_ON_MAP) for s in suspects for part, left in s.degrade.items()}
        if not (shares and self._planner):
            return []
        try:
            damaged, job = _damaged(self._planner, shares), Job("all-to-all")
            job.collective("all-to-all", SIZE_BYTES)
            timeline = run_jobs(damaged, place_jobs(damaged.cluster, [job]), detailed=True)
        except RackfabricError:  # The suspects stand without their map.
            return []
        cluster, title = self._with_host_names(damaged.cluster), "the suspects, under an all-to-all"
        return [load_map(cluster, timeline, title, is_timed=False)]

    def _with_host_names(self, cluster: Cluster) -> Cluster:
        """Return the cluster with its hosts named as in the logs, as a fabric's file would name them."""
        wiring, tiers = cluster.wiring, self._fleet.modelled_tiers
        if wiring.site or not (tiers and (known := self._fleet.modelled_hosts)):
            return cluster
        positions = range(len(tiers.hosts))
        hosts = tuple(known.get(n) or place_name(tiers, n).replace("/", "-") for n in positions)
        # A server's own switches go by its name too.
        owners = {} if tiers.has_trays else {f"rack{number}": host for number, host in enumerate(hosts)}
        parts = (name.partition("/") for name in wiring.node_names[cluster.gpus :])
        switches = tuple(f"{owners.get(owner, owner)}/{switch}" for owner, _, switch in parts)
        names = SiteNames(hosts, tiers.host_gpus, ("",) * tiers.leaves.size, switches)
        return replace(cluster, wiring=replace(wiring, site=names))

    def summaries(self, detail: Detail) -> list[ClusterSummary]:
        return [summary_of(self._planner.cluster, detail)] if self._planner else []


def _damaged(planner: Planner, degrade: Mapping[str, float]) -> Planner:
    return planner.under(planner.cluster.damaged(degrade=dict(degrade)))


def _with_simulated_share(suspect: Suspect, healthy: Planner, test: _Test) -> Suspect:
    share = _time_s(healthy, test) / _time_s(_damaged(healthy, suspect.degrade), test)
    return replace(suspect, simulated_share=round(share, 3))


def _whole_cluster_s(planner: Planner, collective: str) -> float:
    return _time_s(planner, (collective, SIZE_BYTES, np.arange(planner.cluster.gpus), ()))


def _time_s(planner: Planner, test: _Test) -> float:
    collective, size_bytes, gpus, groups = test
    with progress.watched_by(None):
        return time_alone_s(planner, collective, float(size_bytes), "auto", gpus, groups)
