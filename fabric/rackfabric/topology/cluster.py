"""A cluster: its settings, its wiring, and what is broken in it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from rackfabric.base import limits
from rackfabric.base.arrays import Bools, Ints, PatchedArray, distinct, distinct_pairs
from rackfabric.base.errors import InputError, located
from rackfabric.base.files import shipped
from rackfabric.base.options import ClusterOptions, takes_options
from rackfabric.base.units import parse_numbers, parse_share, quoted
from rackfabric.formats.fabrics import read_site
from rackfabric.formats.fabrics.site import Site
from rackfabric.topology.graphs import to_networkx, torus, wire_graph
from rackfabric.topology.parts import Parts, find_parts, parts_called
from rackfabric.topology.presets import Topology, flatten, read_topology
from rackfabric.topology.racks import wire_racks, wire_site
from rackfabric.topology.settings import Settings
from rackfabric.topology.site import PlacedSite, place, refuse_fixed_settings
from rackfabric.topology.software import SOFTWARE
from rackfabric.topology.wiring import SCALE_UP, Wiring
from rackfabric.view.words import counted

if TYPE_CHECKING:
    import networkx as nx


@dataclass(frozen=True, eq=False)
class Fault:
    """Some parts run at `factor` of their rate, 0 being dead, from `at_s` until `repair_s`."""

    name: str
    parts: Parts
    factor: float = 0.0
    at_s: float = 0.0
    repair_s: float = inf
    reroute_delay_s: float = 0.0
    is_retried: bool = False  # whether the library keeps retrying on the dead NICs, and finds no other route

    @property
    def is_permanent(self) -> bool:
        """Whether it holds from the start of a run to its end."""
        return self.at_s == 0 and self.repair_s == inf

    def holds_at(self, time_s: float) -> bool:
        return self.at_s <= time_s < self.repair_s


@dataclass(frozen=True, eq=False, repr=False)
class Cluster:
    """What `load_cluster` returns. `name`, `gpus`, `racks` and `graph` are public; the rest is not.

    Examples
    --------
    >>> load_cluster("h100", racks=4)
    <Cluster h100: 4 servers, 32 GPUs>
    """

    topology: Topology
    settings: Settings
    wiring: Wiring
    vpods: Mapping[str, Ints] = field(default_factory=dict)
    faults: tuple[Fault, ...] = ()
    ideal: bool = False
    seed: int = 0
    placed: PlacedSite | None = None  # the hosts and cables of a real fabric

    def __repr__(self) -> str:
        return f"<Cluster {self.name}: {self.racks_in_words}, {self.gpus} GPUs>"

    @property
    def name(self) -> str:
        return self.settings.name

    @property
    def gpus(self) -> int:
        return len(self.wiring.gpus)

    @property
    def racks(self) -> int:
        return int(self.wiring.gpus.owners[-1]) + 1

    @property
    def racks_in_words(self) -> str:
        """Such as "4 racks" or "8 servers"."""
        return counted(self.racks, self.settings.domain_noun)

    @cached_property
    def graph(self) -> "nx.MultiDiGraph[str]":
        """The working parts as a networkx graph, with an edge for each direction of each cable."""
        return to_networkx(self.wiring, self.link_health.whole(), self.hbm_health.whole() > 0)

    @cached_property
    def vpod(self) -> Ints:
        """Each GPU's vPod, counting from 1; 0 for a GPU in none."""

        def numbered() -> Ints:
            vpod = np.zeros(self.gpus, np.int64)
            for number, gpus in enumerate(self.vpods.values(), start=1):
                vpod[gpus] = number
            return vpod

        return self.wiring.shared("vpod", numbered)

    @cached_property
    def domain(self) -> Ints:
        """Each GPU's scale-up domain: its rack, or its vPod's part of that rack."""

        def numbered() -> Ints:
            domain = distinct_pairs(self.wiring.gpus.owners, self.vpod)[2]
            domain.flags.writeable = False  # Patterns cache their traffic between domains by this array.
            return domain

        return self.wiring.shared("domain", numbered)

    @cached_property
    def hall(self) -> Ints:
        """Each GPU's hall."""
        racks_in_a_hall = self.racks // self.settings.halls.count
        return self.wiring.shared("hall", lambda: self.wiring.gpus.owners // racks_in_a_hall)

    @cached_property
    def _faults_and_their_effects(self) -> tuple[Fault, ...]:
        """On PCIe a GPU has one link, to its host and its NICs too. Without that link it is dead."""
        if not self.faults or self.settings.scale_up.design != "pcie":
            return self.faults
        links = np.concatenate([np.zeros(0, np.int64), *(f.parts.links for f in self.faults if not f.factor)])
        ends = self.wiring.bundles.source[
            self.wiring.links.bundle[links[self.wiring.link_tier[links] == SCALE_UP]]
        ]
        gpus = np.unique(ends[ends < self.gpus])
        cut_off = Parts(self.wiring, np.arange(len(gpus)), gpus, True, self.wiring.node_name)
        return (*self.faults, Fault("GPUs without a link", cut_off))

    @cached_property
    def link_health(self) -> PatchedArray:
        """The share of its rate that each link has left."""
        return _health(
            len(self.wiring.links.bundle), [(f.parts.links, f.factor) for f in self._faults_and_their_effects]
        )

    @cached_property
    def has_damaged_scale_up(self) -> bool:
        return bool((self.wiring.link_tier[self.link_health.rows] == SCALE_UP).any())

    @cached_property
    def hbm_health(self) -> PatchedArray:
        """The share of its HBM rate that each GPU has left."""
        return _health(
            self.gpus,
            [(f.parts.gpus, f.factor) for f in self._faults_and_their_effects if not f.parts.compute_only],
        )

    @cached_property
    def compute_health(self) -> PatchedArray:
        """The share of its arithmetic that each GPU has left. A GPU with none is dead."""
        return _health(self.gpus, [(f.parts.gpus, f.factor) for f in self._faults_and_their_effects])

    @property
    def is_working(self) -> Bools:
        """Whether each GPU is alive, however slow."""
        is_working: Bools = self.compute_health.whole() > 0
        return is_working

    @property
    def part_noun(self) -> str:
        """The word that a reader sees in place of "rack" in a part's name. A user's own names stay."""
        return "rack" if self.wiring.site or self.wiring.given_names else self.settings.domain_noun

    def part_label(self, text: str) -> str:
        return parts_called(self.part_noun, text)

    def node_label(self, node: int) -> str:
        return self.part_label(self.wiring.node_name(node))

    def find_parts(self, name: str) -> Parts:
        return find_parts(self.wiring, self.settings, name, self.seed)

    def with_faults(self, faults: Iterable[Fault]) -> "Cluster":
        """Return this cluster with these faults too, all of them in force."""
        return replace(self, faults=(*self.faults, *faults))

    def without_faults(self) -> "Cluster":
        return replace(self, faults=())

    def with_software(self, software: str) -> "Cluster":
        """Return the same hardware and faults under other software."""
        topology = self.topology.overridden({SOFTWARE: software})
        return replace(self, topology=topology, settings=topology.settings())

    def damaged(
        self, fail: Iterable[str] = (), degrade: Mapping[str, float | str] | None = None
    ) -> "Cluster":
        """Return this cluster with parts, given by name, dead or slowed as well."""
        dead, slow = [fail] if isinstance(fail, str) else list(fail or ()), shares_by_name(degrade or {})
        if len(dead) + len(slow) > limits.MAX_FAULT_NAMES:
            raise InputError(
                f"fail and degrade have {len(dead) + len(slow):,} names, over the limit of "
                f"{limits.MAX_FAULT_NAMES:,}. Name many parts at once, as in 'rack*/switch3'."
            )
        faults = []
        for name in dead:
            with located("fail"):
                faults.append(Fault(name, self.find_parts(name)))
        for name, share in slow.items():
            with located(f"degrade {name!s:.60}"):
                faults.append(Fault(name, self.find_parts(name), parse_share(share)))
        return self.with_faults(faults)

    def spread_ranks(self, ranks: int | None = None) -> Ints:
        """Return the GPUs of `ranks` ranks spread evenly over the racks, first GPUs first."""
        ranks = self.gpus if ranks is None else ranks
        if isinstance(ranks, bool) or not isinstance(ranks, int | np.integer) or ranks < 1:
            raise InputError(f"ranks is {ranks!r}. Give a whole number from 1 to {self.gpus:,}.")
        if ranks > self.gpus:
            needed = counted(-(-ranks * self.racks // self.gpus), self.settings.domain_noun)
            more = f", or {needed}" if self.wiring.scale_out else ""
            raise InputError(
                f"{ranks:,} ranks do not fit the {self.gpus:,} GPUs of {self.racks_in_words} of {self.name}. "
                f"Use {self.gpus:,} ranks or fewer{more}."
            )
        order = self.wiring.shared("spread", lambda: np.argsort(self.wiring.gpus.numbers, kind="stable"))
        gpus = np.sort(order[:ranks])
        for name, members in self.vpods.items():
            if 0 < np.isin(gpus, members).sum() < ranks:
                raise InputError(
                    f"these ranks lie both in and outside vPod {name!r}, and vPods are isolated. "
                    "Use fewer ranks, or a scenario with a job in each vPod."
                )
        return gpus


def _health(count: int, slowed: list[tuple[Ints, float]]) -> PatchedArray:
    """Return the share of its rate that each part has left. `slowed` has each fault's parts and factor."""
    healthy = np.broadcast_to(1.0, count)
    if not slowed:
        return PatchedArray(healthy)
    rows, place = distinct(np.concatenate([parts for parts, _ in slowed]))
    health = np.ones(len(rows))
    np.multiply.at(health, place, np.concatenate([np.full(len(parts), left) for parts, left in slowed]))
    return PatchedArray(healthy, rows, health)


def as_cluster(given: object) -> Cluster:
    if not isinstance(given, Cluster):
        raise InputError(f"expected a cluster, not {quoted(given)}. Make one with load_cluster.")
    return given


def shares_by_name(degrade: Any) -> Any:
    """Return slow parts as a table, also if they are written `NAME=0.5`, alone or in a list."""
    if not isinstance(degrade, str | list | tuple):
        return degrade
    shares = {}
    for text in [degrade] if isinstance(degrade, str) else degrade:
        name, equals, share = str(text).rpartition("=")
        if not (equals and name.strip() and share.strip()):
            raise InputError(
                f"{quoted(text)} needs the share of its rate that is left, as in rack0/gpu5/nic1=0.5."
            )
        shares[name.strip()] = share.strip()
    return shares


@takes_options
def load_cluster(
    topology: "str | Path | nx.Graph[Any] | Topology" = "helios",
    racks: int | None = None,
    **options: Unpack[ClusterOptions],
) -> Cluster:
    """Build a cluster.

    Parameters
    ----------
    topology
        A preset's name, a TOML or GraphML file, another simulator's file, or a networkx graph.
    racks
        The number of scale-up domains: racks, or servers. By default the topology's own, or 1.
    **options
        `fabric`, `settings`, `software`, `fail`, `degrade`, `seed` and `ideal`.

    Examples
    --------
    >>> load_cluster("helios", racks=2, settings={"scale_out.nics_per_gpu": 2}).gpus
    144
    """
    settings, seed = options["settings"] or {}, options["seed"]
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or not 0 <= seed < 2**63:
        raise InputError(f"seed is {seed!r}. Give a whole number from 0 to 2^63 - 1.")
    chosen = read_topology(topology)
    if options["software"] is not None:
        chosen = chosen.overridden({SOFTWARE: options["software"]})
    chosen = chosen.overridden(settings)
    if (fabric := options["fabric"]) is not None:
        chosen = chosen.on_site(fabric if isinstance(fabric, Site) else read_site(shipped.resolve(fabric)))
    if chosen.site:
        refuse_fixed_settings(chosen.site, dict(flatten(settings)))
    if racks is not None:
        if any(key == "racks" and figure.value != racks for key, figure in flatten(settings)):
            raise InputError("the number of racks is given twice, and differently. Give it once.")
        chosen = chosen.overridden({"racks": racks})
    checked = chosen.settings()
    with located(chosen.origin):
        chosen = replace(chosen, graph=torus(checked.scale_up)) if chosen.is_torus else chosen
        if checked.scale_out and checked.scale_out.hosts and not chosen.site:
            raise InputError("scale_out.hosts chooses among those of a real fabric. Give one with --fabric.")
        placed = place(chosen.site, checked) if chosen.site else None
        if chosen.graph is not None:
            wiring = wire_graph(chosen.graph)
        else:
            wiring = wire_site(checked, placed) if placed else wire_racks(checked)
        vpods = _vpods(checked, len(wiring.gpus))
    healthy = Cluster(chosen, checked, wiring, vpods, ideal=options["ideal"], seed=int(seed), placed=placed)
    return healthy.damaged(options["fail"], options["degrade"])


def _vpods(settings: Settings, gpus: int) -> dict[str, Ints]:
    vpods: dict[str, Ints] = {}
    taken = np.zeros(gpus, np.bool_)
    for name, numbers in settings.vpods.items():
        with located(f"vpods.{name}"):
            members = np.unique(parse_numbers(numbers, below=gpus))
            if taken[members].any():
                raise InputError(f"GPU {members[taken[members]][0]} is in another vPod too. Give it to one.")
        taken[members] = True
        vpods[name] = members
    return vpods
