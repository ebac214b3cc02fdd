"""The cluster that was measured: its preset, where each host is wired, and what each run should take."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np

from rackfabric.base.arrays import Floats, Ints
from rackfabric.base.errors import InputError, located
from rackfabric.base.options import ClusterOptions, pick
from rackfabric.base.units import quoted, quoted_list
from rackfabric.calibration.evidence import Evidence
from rackfabric.calibration.matching import matched
from rackfabric.calibration.pass_marks import loads_one_tier
from rackfabric.calibration.predict import PredictOptions, Predictor, gpus_of, predict_options
from rackfabric.calibration.sweeps import MeasuredSweep, Setup
from rackfabric.calibration.tiers import Tiers, busy_shares
from rackfabric.engine.planning.planner import Planner
from rackfabric.formats.hostlist import natural_order
from rackfabric.formats.logs import Participants, Sweep
from rackfabric.questions.audit import repaired_site
from rackfabric.questions.curves import BenchResult
from rackfabric.topology.cluster import Cluster, load_cluster
from rackfabric.topology.gpu_names import preset_of_gpu
from rackfabric.topology.presets import read_topology
from rackfabric.view.words import counted

_ANY_SERVER = "h100"  # It carries a fabric's hosts if their GPU is unknown. Its times are never used.


def as_designed(cluster: Cluster, options: PredictOptions) -> PredictOptions:
    """Return the options with a fabric's flaws repaired, which would otherwise lower what is expected."""
    site = repaired_site(cluster) if options["fabric"] else None
    changed: Any = {**options, "fabric": site} if site else options
    return predict_options(changed)


@dataclass(frozen=True, eq=False)
class Prediction:
    """What the runs that lie alike in the wiring should take. `setup` is that of the first of them."""

    setup: Setup
    planner: Planner
    results: list[BenchResult]

    @property
    def gpus(self) -> Ints:
        return gpus_of(self.setup, self.planner.cluster)

    @cached_property
    def is_one_tier(self) -> bool:
        return loads_one_tier(self.planner.cluster, self.setup.collective, self.gpus, self.setup.groups)

    def busy_shares(self, tiers: Tiers | None) -> Floats:
        """Return the `busy_shares` of the last size. Without the true `tiers`, no uplink counts."""
        setup, size_bytes = self.setup, self.results[-1].size_bytes * self.setup.aggregated
        own = tiers or Tiers(self.planner.cluster)
        shares = busy_shares(self.planner, own, setup.collective, size_bytes, self.gpus, setup.groups)
        return shares if tiers else shares * np.array([[1], [1], [0], [0]])


class Fleet:
    """The hosts that were tested, and the model of their cluster.

    `system` is None if neither the user nor a log names it. The wiring, `tiers`, is known from a fabric's
    file, from the acceptance script's stamps, or from `whole_racks`, which the hosts fill in the order of
    their names. Otherwise it is None. With `needs_wiring`, a fabric is read even if the system is unknown.
    A fabric's flaws are repaired, unless it is wanted `as_built`.
    """

    def __init__(
        self,
        evidence: Evidence,
        topology: str | Path | None,
        given: Mapping[str, Any],
        whole_racks: int | None = None,
        *,
        needs_wiring: bool = False,
        as_built: bool = False,
    ) -> None:
        self._given = None if topology is None else str(topology)
        named = list(filter(None, (preset_of_gpu(sweep.gpu_name) for sweep in evidence.sweeps)))
        self.system = self._given or (mode(named) if named else None)
        everyone, options = evidence.participants, predict_options(given)
        hosts = {gpu.host for run in everyone for gpu in run.gpus if gpu.host}
        self.hosts = sorted(hosts.union(*(run.hosts for run in evidence.perftests)), key=natural_order)
        self.notes: list[str] = []
        self.tiers: Tiers | None = None
        self._position: dict[str, int] = {}
        self._slot_of_bus = _slots_of_buses(everyone)
        self._predictions: dict[Hashable, Prediction] = {}
        self.predictor = Predictor(read_topology, **options)
        self.settings = self.predictor.settings

        racks = whole_racks
        if racks is None and (stamped := [run.racks for run in everyone if run.racks]):
            racks = mode(stamped)
        system = self.system or (_ANY_SERVER if needs_wiring and options["fabric"] else None)
        if system and options["fabric"]:
            built = load_cluster(system, **pick(ClusterOptions, options))
            racks = built.racks
            if not as_built:
                self.predictor = Predictor(read_topology, **as_designed(built, options))
        if system and racks is not None and (cluster := self._cluster(system, racks)).settings.rack:
            self.tiers = Tiers(cluster)
            self._locate(self.tiers, [run for run in everyone if run.racks == racks])
        elif whole_racks is not None:
            raise InputError("--racks needs a preset of racks or servers. Give one with -t.")

    def _cluster(self, system: str, racks: int) -> Cluster:
        return self.predictor.planner(Setup(system, racks, 0, "")).cluster

    @cached_property
    def modelled_tiers(self) -> Tiers | None:
        """The true wiring, or else the system's own for so many hosts, if it has one."""
        if self.tiers or not (self.system and (rack := self.settings(self.system).rack)):
            return self.tiers
        with suppress(InputError):
            return Tiers(self._cluster(self.system, ceil(max(len(self.hosts), 1) / rack.host_count)))
        return None

    def modelled_position(self, host: str) -> int | None:
        """Return a host's number in `modelled_tiers`."""
        return self._position.get(host) if self.tiers else self._by_name.get(host)

    @cached_property
    def modelled_hosts(self) -> dict[int, str]:
        """The name of each tested host, by its number in `modelled_tiers`."""
        return {number: host for host, number in (self._position if self.tiers else self._by_name).items()}

    @cached_property
    def _by_name(self) -> dict[str, int]:
        return {host: number for number, host in enumerate(self.hosts)}

    @property
    def gpus_per_nic(self) -> int:
        out = self.settings(self.system).scale_out if self.system else None
        return self.tiers.wiring.gpus_per_nic if self.tiers else out.gpus_per_nic if out else 1

    def knows_system(self, sweep: Sweep) -> bool:
        return bool(self._given or preset_of_gpu(sweep.gpu_name) or (self.system and sweep.gpu_name is None))

    def are_apart(self, host: str, others: Sequence[str]) -> bool:
        """Tell whether a host is in another domain than some others, as far as is known."""
        if not (self.tiers and host in self._position):
            return host not in others
        positions = [self._position[own] for own in (host, *others) if own in self._position]
        domain, *domains = self.tiers.cluster.domain[self.tiers.hosts.first_gpu[positions]].tolist()
        return domain not in domains

    def slot_of_adapter(self, host: str, adapter: str) -> int | None:
        """Return the number in its host of the GPU that an adapter serves, if the fabric names it."""
        if not (self.tiers and (site := self.tiers.wiring.site) and host in self._position and adapter):
            return None
        hosts, position, gpus = self.tiers.hosts, self._position[host], self.tiers.cluster.gpus
        first, size = int(hosts.first_gpu[position]), int(hosts.sizes[position])
        own = site.adapters[first * len(site.adapters) // gpus : (first + size) * len(site.adapters) // gpus]
        return own.index(adapter) * size // len(own) if adapter in own else None

    def _locate(self, tiers: Tiers, stamped: list[Participants]) -> None:
        count = len(tiers.hosts)
        size = f"{tiers.cluster.racks_in_words} of {tiers.cluster.name}"
        _refuse_a_host_listed_twice(stamped, tiers)
        if site := tiers.wiring.site:
            # A log has a host's name only up to its first dot.
            short = {name.lower().partition(".")[0]: number for number, name in enumerate(site.hosts)}
            exact = {name: number for number, name in enumerate(site.hosts)}
            found = {host: exact.get(host, short.get(host.lower().partition(".")[0])) for host in self.hosts}
            self._position = {host: number for host, number in found.items() if number is not None}
            if absent := [host for host in self.hosts if host not in self._position]:
                self.notes.append(f"The fabric lacks {quoted_list(absent, 4)}, so their wiring is not known.")
        elif stamped:
            host_of = dict(enumerate(tiers.hosts.of_gpu.tolist()))
            for run in stamped:
                for gpu, place in zip(run.gpus, run.places, strict=True):
                    self._position[gpu.host] = host_of.get(place, count)
            taken = set(self._position.values())
            if max(taken) >= count or len(taken) < len(self._position):
                raise InputError(
                    f"the logs' GPUs do not fit {size}. "
                    "Give the -t and --set of the acceptance sheet, and the logs of one list of hosts."
                )
        elif len(self.hosts) == count:
            self._position = self._by_name
            self.notes.append("The hosts are taken to be wired in the order of their names.")
        else:
            raise InputError(
                f"the logs name {counted(len(self.hosts), 'host')}, not the {count:,} of {size}. "
                "Leave out --racks or --nodes, or give the wiring with --fabric."
            )

    def slots(self, run: Participants) -> list[int]:
        """Return each GPU's number in its host."""
        if run.places and self.tiers and max(run.places) < self.tiers.cluster.gpus:
            return list(self.tiers.hosts.slot[list(run.places)].tolist())
        slots = [self._slot_of_bus.get((gpu.host, gpu.bus), gpu.number) for gpu in run.gpus]
        if len({(gpu.host, slot) for gpu, slot in zip(run.gpus, slots, strict=True)}) == len(slots):
            return slots
        # Each rank saw only its own GPU, and called it 0.
        seen = Counter[str]()
        for index, gpu in enumerate(run.gpus):
            slots[index] = seen[gpu.host]
            seen[gpu.host] += 1
        return slots

    def places(self, run: Participants) -> Ints | None:
        """Return each GPU's number in the cluster, if the wiring is known and has them all."""
        if not (self.tiers and run.gpus and all(gpu.host in self._position for gpu in run.gpus)):
            return None
        hosts, slots = np.array([self._position[gpu.host] for gpu in run.gpus]), np.array(self.slots(run))
        return self.tiers.hosts.gpus_at(hosts, slots)

    def places_of(self, sweep: Sweep) -> Ints | None:
        is_own = (self._given or preset_of_gpu(sweep.gpu_name) or self.system) == self.system
        is_whole = len(sweep.participants.gpus) == sweep.ranks * max(len(sweep.groups), 1)
        return self.places(sweep.participants) if is_own and is_whole else None

    def measured(self, sweep: Sweep, racks: int | None = None, system: str | None = None) -> MeasuredSweep:
        """Return a sweep where it ran. If that is unknown, or `racks` is given, it fills domains in turn."""
        system, places = self._given or system, None if racks else self.places_of(sweep)
        if places is None or self.tiers is None:
            return matched(sweep, system, racks, self.settings, None)
        cluster = self.tiers.cluster
        measured = matched(sweep, system, None, self.settings, len(set(cluster.domain[places].tolist())))
        setup = replace(measured.setup, cluster_racks=cluster.racks, gpus=tuple(places.tolist()))
        return replace(measured, setup=setup)

    def predict(self, sweep: MeasuredSweep) -> Prediction:
        setup = sweep.setup
        likeness = self.tiers.likeness(np.array(setup.gpus)) if self.tiers and setup.gpus else b""
        if (key := (replace(setup, gpus=()), sweep.size_bytes.tobytes(), likeness)) not in self._predictions:
            with located(sweep.where):
                results = self.predictor.results(setup, sweep.size_bytes)
            self._predictions[key] = Prediction(setup, self.predictor.planner(setup), results)
        return self._predictions[key]


def _refuse_a_host_listed_twice(stamped: list[Participants], tiers: Tiers) -> None:
    """Such a host has the same GPU in the places of two hosts."""
    host_of, seen = dict(enumerate(tiers.hosts.of_gpu.tolist())), dict[tuple[str, int, str], int | None]()
    for run in stamped:
        if tiers.wiring.site:  # A fabric places hosts by name, so lists in several orders do no harm.
            seen.clear()
        for gpu, place in zip(run.gpus, run.places, strict=True):
            position = host_of.get(place)
            if gpu.bus and seen.setdefault((gpu.host, gpu.number, gpu.bus), position) != position:
                raise InputError(
                    f"the logs have {quoted(gpu.host)} in two places of the list of hosts. "
                    "List each host once, and give the logs of one list."
                )


def _slots_of_buses(runs: list[Participants]) -> dict[tuple[str, str], int]:
    """A run that sees only some GPUs numbers them from 0. The host's fullest run has the true numbers."""
    fullest: dict[str, dict[str, int]] = {}
    for run in runs:
        own: dict[str, dict[str, int]] = {}
        for gpu in run.gpus:
            if gpu.bus:
                own.setdefault(gpu.host, {})[gpu.bus] = gpu.number
        for host, numbers in own.items():
            if len(set(numbers.values())) == len(numbers) > max(len(fullest.get(host, ())), 1):
                fullest[host] = numbers
    return {(host, bus): number for host, numbers in fullest.items() for bus, number in numbers.items()}
