"""Simulate a suspect's fault: whether it gives what was measured, and what mending it would gain."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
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
from rackfabric.diagnosis.suspects import Suspect
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.simulation import run_jobs
from rackfabric.jobs.job import Job
from rackfabric.jobs.placed import place_jobs
from rackfabric.questions.cluster_summary import summary_of
from rackfabric.questions.curves import time_alone_s
from rackfabric.questions.details.load_map import load_map
from rackfabric.topology.cluster import load_cluster
from rackfabric.topology.site import host_gpus_of
from rackfabric.view.answer import ClusterSummary
from rackfabric.view.detail import Detail

_LEAST_ON_MAP = 0.01  # A dead part would stop the run that the map shows.


class WhatIf:
    """Runs on the fleet's `modelled_tiers`, and does nothing if there are none."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._healthy_s: dict[str, float] = {}

    @cached_property
    def _planner(self) -> Planner | None:
        tiers = self._fleet.modelled_tiers if self._fleet.system else None
        # A gain is set by the slowest link, which pacing finds too, and ten times sooner.
        return Planner(tiers.cluster, "paced") if tiers else None

    def simulated(self, suspect: Suspect, worst: Observation) -> Suspect:
        if suspect.kind == "between":
            return self._between(suspect, worst)
        if not (suspect.degrade and suspect.rate_left + suspect.measured_share and self._planner):
            return suspect
        damaged, gains = _damaged(self._planner, suspect.degrade), []
        everyone = np.arange(damaged.cluster.gpus)
        for collective in ("all-reduce", "all-to-all"):
            if collective not in self._healthy_s:
                self._healthy_s[collective] = _time_s(self._planner, collective, SIZE_BYTES, everyone)
            gains.append(
                round(_time_s(damaged, collective, SIZE_BYTES, everyone) / self._healthy_s[collective] - 1, 3)
            )
        suspect = replace(suspect, all_reduce_gain=gains[0], all_to_all_gain=gains[1])
        if (setup := worst.setup) and (gpus := self._gpus_of(worst)) is not None and len(gpus) == setup.ranks:
            healthy = self._fleet.predictor.planner(replace(setup, domains=damaged.cluster.racks))
            before_s, after_s = (
                _time_s(planner, setup.collective, worst.size_bytes, gpus, setup.groups)
                for planner in (healthy, _damaged(healthy, suspect.degrade))
            )
            suspect = replace(suspect, simulated_share=round(before_s / after_s, 3))
        return suspect

    def _between(self, suspect: Suspect, worst: Observation) -> Suspect:
        """Put each group under its own leaf, and thin the uplinks until a pair across them is as slow."""
        if not (setup := worst.setup) or setup.domains == 1 or setup.ranks != len(worst.slots):
            return suspect
        topology = self._fleet.predictor.topology(setup.system)
        settings = topology.settings()
        if not ((rack := settings.rack) and (out := settings.scale_out)):
            return suspect
        groups = suspect.parts, suspect.other_parts
        fewer, more = sorted(ceil(len(hosts) * host_gpus_of(settings) / rack.gpus) for hosts in groups)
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
        damaged, everyone = _damaged(healthy, degrade), np.arange(healthy.cluster.gpus)
        all_reduce, all_to_all = (
            _time_s(damaged, name, SIZE_BYTES, everyone) / _time_s(healthy, name, SIZE_BYTES, everyone) - 1
            for name in ("all-reduce", "all-to-all")
        )
        return replace(
            suspect,
            settings=apart,
            degrade=degrade,
            simulated_share=round(_time_s(healthy, *test) / _time_s(damaged, *test), 3),
            all_reduce_gain=round(all_reduce, 3),
            all_to_all_gain=round(all_to_all, 3),
        )

    def _gpus_of(self, test: Observation) -> Ints | None:
        tiers, positions = (
            self._fleet.modelled_tiers,
            list(map(self._fleet.modelled_position, test.gpu_hosts)),
        )
        if not tiers or not positions or None in positions or max(test.slots) >= tiers.host_gpus:
            return None
        gpus: Ints = np.array(positions) * tiers.host_gpus + test.slots
        return gpus

    def load_maps(self, suspects: Sequence[Suspect]) -> list[dict[str, Any]]:
        """Return the map of an all-to-all on the cluster with every suspect's fault."""
        shares = {
            part: max(left, _LEAST_ON_MAP)
            for suspect in suspects
            if not suspect.settings
            for part, left in suspect.degrade.items()
        }
        if shares and self._planner:
            with suppress(RackfabricError):
                damaged, job = _damaged(self._planner, shares), Job("all-to-all")
                job.collective("all-to-all", SIZE_BYTES)
                timeline = run_jobs(damaged, place_jobs(damaged.cluster, [job]), detailed=True)
                return [
                    load_map(damaged.cluster, timeline, "the suspects, under an all-to-all", is_timed=False)
                ]
        return []

    def summaries(self, detail: Detail) -> list[ClusterSummary]:
        return [summary_of(self._planner.cluster, detail)] if self._planner else []


def _damaged(planner: Planner, degrade: Mapping[str, float]) -> Planner:
    return planner.under(planner.cluster.damaged(degrade=dict(degrade)))


def _time_s(
    planner: Planner, collective: str, size_bytes: float, gpus: Ints, groups: Sequence[Sequence[int]] = ()
) -> float:
    with progress.watched_by(None):
        return time_alone_s(planner, collective, float(size_bytes), "auto", gpus, groups)
