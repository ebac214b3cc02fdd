"""A cluster as arrays: nodes, bundles of parallel links, links, and the regular shapes that they form.

Nodes are numbered GPUs first. Links are directed; those of one bundle join the same two nodes and are
numbered together. Routing uses the shapes (`Stage`, `Mesh`, `Graph`) to avoid searching the graph.
"""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar, cast

import numpy as np

from rackfabric.base.arrays import (
    SLICE_LENGTH,
    Ints,
    RunLengthArray,
    distinct,
    distinct_pairs,
    expand,
    offsets,
)

_T = TypeVar("_T")
TIERS = ("scale-up", "nic", "leaf-spine", "spine-core", "group-local", "group-global", "between-halls")
SCALE_UP, NIC, LEAF_SPINE, SPINE_CORE, GROUP_LOCAL, GROUP_GLOBAL, BETWEEN_HALLS = range(len(TIERS))


@dataclass(frozen=True)
class Nodes:
    """Consecutive nodes of one role, such as "leaf". The `owner` is "rack" or "plane".

    Node i is named `{owner}{owners[i]}/{role}{numbers[i]}`, as in `plane0/leaf3`.
    """

    role: str
    first: int
    owner: str
    owners: Ints
    numbers: Ints

    def __len__(self) -> int:
        return len(self.numbers)


@dataclass(frozen=True)
class Stage:
    """One level of a Clos: lower node `first_lower + i` is cabled in lane j to `upper[i, j]`.

    Its bundles are the upward ones in that order, then the downward ones. `above` joins the upper nodes.
    `shared_by` is the number of leaves that share the stage's cables. Routing gives each leaf an equal part.
    """

    tier: int
    first_lower: int
    upper: Ints
    first_bundle: int
    latency_s: float
    above: "Stage | Graph | None" = None
    shared_by: int = 1

    def and_above(self) -> list["Stage"]:
        """Return this stage and those above it, lowest first."""
        return [self, *self.above.and_above()] if isinstance(self.above, Stage) else [self]


@dataclass(frozen=True)
class Mesh:
    """Full meshes: the bundle from a GPU to slot j of its server is `first_bundle + gpu * slots + j`."""

    first_bundle: int
    slots: int


@dataclass(frozen=True)
class Graph:
    """Identical copies of a graph in which every node forwards. A copy's bundles are sorted by source.

    If its nodes have a `level`, paths go up and then down.
    """

    first_node: int
    nodes: int
    first_bundle: int
    bundles: int
    copies: int = 1
    level: Ints | None = None


@dataclass(frozen=True)
class Hosts:
    """The trays or servers, numbered through the cluster. A rack's last tray may have fewer GPUs.

    `of_gpu` is each GPU's host, and `slot` its number there. `first_gpu` and `sizes` go by host.
    """

    of_gpu: Ints
    slot: Ints
    first_gpu: Ints
    sizes: Ints

    def __len__(self) -> int:
        return len(self.sizes)

    def gpus_of(self, hosts: Ints) -> Ints:
        """Return the GPUs of some hosts, host by host."""
        place, nth = expand(self.sizes[hosts])
        gpus: Ints = self.first_gpu[hosts][place] + nth
        return gpus

    def gpus_at(self, hosts: Ints, slots: Ints) -> Ints | None:
        """Return the GPU in a slot of each of some hosts, or None if a host has no such slot."""
        return self.first_gpu[hosts] + slots if (slots < self.sizes[hosts]).all() else None


@dataclass(frozen=True)
class SiteNames:
    """A real fabric's own names. `adapters` go host by host, and `switches` are the last nodes."""

    hosts: tuple[str, ...]
    host_gpus: int
    adapters: tuple[str, ...]
    switches: tuple[str, ...]


@dataclass(frozen=True)
class Bundles:
    """One entry for each bundle: the parallel links from one node to another."""

    source: Ints
    target: Ints
    tier: Ints
    latency_s: RunLengthArray
    link_count: Ints


@dataclass(frozen=True)
class Links:
    """`reverse` is the other direction of the cable, or the link itself if there is none.

    `port` is the link's number at its source, or -1 if the cable is named from its other end.
    """

    bundle: Ints
    rate_bytes_per_s: RunLengthArray
    reverse: Ints
    port: Ints


@dataclass(frozen=True)
class Wiring:
    """All nodes and cables. Two GPUs have a scale-out path only if their `rail` is the same.

    Where `gpus_per_nic` GPUs share NICs, the NICs are cabled to the first of those GPUs, called the holder.
    Every GPU has a row in `scale_out`, but only a holder's bundles have links, and the other GPUs use them.
    """

    nodes: tuple[Nodes, ...]
    bundles: Bundles
    links: Links
    scale_up: Stage | Mesh | Graph
    scale_out: Stage | None
    rail: Ints
    ports_per_nic: int = 1
    gpus_per_nic: int = 1
    given_names: tuple[str, ...] = ()
    site: SiteNames | None = None
    _shared: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def shared(self, key: Hashable, build: Callable[[], _T]) -> _T:
        """Return a cached table of the healthy cluster, which every fault state shares."""
        if key not in self._shared:
            self._shared[key] = build()
        return cast(_T, self._shared[key])

    @property
    def gpus(self) -> Nodes:
        return self.nodes[0]

    @property
    def node_count(self) -> int:
        return sum(map(len, self.nodes))

    @cached_property
    def link_tier(self) -> Ints:
        return np.repeat(self.bundles.tier, self.bundles.link_count)

    @cached_property
    def first_link(self) -> Ints:
        """Each bundle's first link."""
        first = np.zeros(len(self.bundles.link_count) + 1, np.int32)
        np.cumsum(self.bundles.link_count, dtype=np.int32, out=first[1:])
        return first

    def links_of(self, bundles: Ints) -> tuple[Ints, Ints]:
        """Return the links of some bundles, and for each link its bundle's index in `bundles`."""
        place, nth = expand(self.bundles.link_count[bundles])
        return self.first_link[bundles][place] + nth, place

    def bundle_slices(self) -> Iterator[tuple[slice, slice, float | None]]:
        """Yield the bundles in slices of bounded size, each with its links and their common rate or None.

        On a large cluster most slices have a common rate, which saves working link by link.
        """
        count = len(self.bundles.tier)
        for start in range(0, count, SLICE_LENGTH):
            stop = min(start + SLICE_LENGTH, count)
            links = slice(int(self.first_link[start]), int(self.first_link[stop]))
            yield slice(start, stop), links, self.links.rate_bytes_per_s.only_value(links)

    def hosts(self, host_gpus: int) -> Hosts:
        """Return the hosts, of which a full one has `host_gpus`. No host spans two racks."""

        def numbered() -> Hosts:
            in_rack, slot = np.divmod(self.gpus.numbers.astype(np.int64), host_gpus)
            host = distinct_pairs(self.gpus.owners, in_rack)[2]
            sizes = np.bincount(host)
            return Hosts(host, slot, offsets(sizes)[:-1], sizes)

        return self.shared(("hosts", host_gpus), numbered)

    def nic_holder(self, gpus: Ints) -> Ints:
        """Return the GPU to which the NICs of each of these are cabled."""
        return gpus if self.gpus_per_nic == 1 else gpus - self.gpus.numbers[gpus] % self.gpus_per_nic

    def nic_users(self, holders: Ints) -> tuple[Ints, Ints]:
        """Return the GPUs that use the NICs of some holders, and for each its holder's index in `holders`."""
        owners = self.gpus.owners
        left_in_rack = owners.searchsorted(owners[holders], side="right") - holders
        place, nth = expand(np.minimum(left_in_rack, self.gpus_per_nic))
        return holders[place] + nth, place

    def nic_sharers(self, gpus: Ints, side: Ints) -> Ints:
        """Return, for each of `gpus`, how many of those on the same `side` use its NICs, itself included."""
        if self.gpus_per_nic == 1:
            return np.ones(len(gpus), np.int64)
        together = distinct_pairs(side, self.nic_holder(gpus))[2]
        return np.bincount(together)[together]

    def nic_users_name(self, holder: int) -> str:
        """Return `rack0/gpu2`, or `rack0/gpu[2-3]` if those two share their NICs."""
        if self.gpus_per_nic == 1 or self.site:
            return self.node_name(holder)
        first, last = self.gpus.numbers[self.nic_users(np.array([holder]))[0][[0, -1]]]
        shared = f"rack{self.gpus.owners[holder]}/gpu[{first}-{last}]"
        return shared if last > first else self.node_name(holder)

    def scale_up_bundles(self, gpus: Ints) -> Ints:
        """Return GPUs x lanes of the bundles that leave some GPUs for their rack's switches or mesh."""
        shape = self.scale_up
        assert not isinstance(shape, Graph), "an imported graph's GPUs have no lanes"
        lanes = shape.slots if isinstance(shape, Mesh) else shape.upper.shape[1]
        return shape.first_bundle + gpus[:, None] * lanes + np.arange(lanes)

    def owner_of(self, bundles: Ints) -> Ints:
        """Return the node that each bundle belongs to: its lower end in a Clos, and else its source."""
        owner: Ints = self.bundles.source[bundles].copy()
        for stage in self._stages:
            down = bundles - stage.first_bundle - stage.upper.size
            is_down = (down >= 0) & (down < stage.upper.size)
            owner[is_down] = self.bundles.target[bundles[is_down]]
        return owner

    def sides_of(self, bundles: Ints) -> tuple[Ints, Ints, Ints]:
        """Group ascending bundles into sides. A side is one node's bundles of one level and direction.

        Return each side's first bundle, its number of bundles, and how many of those were given.
        """
        starts = self._sides
        if len(bundles) > len(starts):
            given = np.diff(bundles.searchsorted(starts.astype(bundles.dtype)))
            side, given = np.flatnonzero(given), given[given > 0]
        else:
            side, given = np.unique(starts.searchsorted(bundles, side="right") - 1, return_counts=True)
        return starts[side], starts[side + 1] - starts[side], given

    @cached_property
    def _stages(self) -> list[Stage]:
        lowest = [shape for shape in (self.scale_up, self.scale_out) if isinstance(shape, Stage)]
        return [stage for shape in lowest for stage in shape.and_above()]

    @cached_property
    def _sides(self) -> Ints:
        starts = np.concatenate(([True], self.bundles.source[1:] != self.bundles.source[:-1], [True]))
        for stage in self._stages:
            own = starts[stage.first_bundle : stage.first_bundle + 2 * stage.upper.size]
            own[:] = False
            own[:: stage.upper.shape[1]] = True
        return np.flatnonzero(starts)

    def role(self, name: str) -> Nodes | None:
        return next((nodes for nodes in self.nodes if nodes.role == name), None)

    def nodes_holding(self, node: int) -> Nodes:
        return self.nodes[bisect_right([nodes.first for nodes in self.nodes], node) - 1]

    def node_name(self, node: int) -> str:
        if self.given_names:
            return self.given_names[node]
        nodes = self.nodes_holding(node)
        if self.site and nodes.role == "gpu":
            hosts = self.hosts(self.site.host_gpus)
            return f"{self.site.hosts[hosts.of_gpu[node]]}/gpu{hosts.slot[node]}"
        if self.site and node >= self.node_count - len(self.site.switches):
            return self.site.switches[node - self.node_count]
        i = node - nodes.first
        return f"{nodes.owner}{nodes.owners[i]}/{nodes.role}{nodes.numbers[i]}"

    @cached_property
    def node_names(self) -> list[str]:
        return [self.node_name(node) for node in range(self.node_count)]

    def link_name(self, link: int) -> str:
        """Return the name by which `--fail` knows a link's cable."""
        if self.links.port[link] < 0:
            link = int(self.links.reverse[link])
        bundle, port = self.links.bundle[link], int(self.links.port[link])
        name_of = self.nic_users_name if self.bundles.tier[bundle] == NIC else self.node_name
        source = name_of(int(self.bundles.source[bundle]))
        if self.site and self.scale_out and self.bundles.tier[bundle] == NIC:
            holder = int(self.bundles.source[bundle]) // self.gpus_per_nic
            if adapter := self.site.adapters[holder * self.scale_out.upper.shape[1] + port]:
                return f"{source.partition('/')[0]}/{adapter}"
        if self.given_names:
            return f"{source}->{self.node_name(int(self.bundles.target[bundle]))}"
        return source + self._port_name(int(self.bundles.tier[bundle]), port)

    def link_names(self, links: Ints) -> list[str]:
        """Return `link_name` of many links. For speed, each node and each port is named only once."""
        if self.site or self.given_names or self.gpus_per_nic > 1:
            return list(map(self.link_name, links.tolist()))
        named = np.where(self.links.port[links] < 0, self.links.reverse[links], links)
        nodes, node = distinct(self.bundles.source[self.links.bundle[named]])
        tiers, ports, port = distinct_pairs(self.link_tier[named], self.links.port[named])
        starts = np.array(list(map(self.node_name, nodes.tolist())), dtype=object)
        ends = np.array(list(map(self._port_name, tiers.tolist(), ports.tolist())), dtype=object)
        return list((starts[node] + ends[port]).tolist())

    def _port_name(self, tier: int, port: int) -> str:
        if tier != NIC:
            return f"/link{port}"
        nic, lane = divmod(port, self.ports_per_nic)
        return f"/nic{nic}" if self.ports_per_nic == 1 else f"/nic{nic}/port{lane}"
