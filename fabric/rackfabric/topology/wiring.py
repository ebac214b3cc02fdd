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

from rackfabric import limits
from rackfabric.arrays import AT_ONCE, Floats, Ints, distinct, distinct_pairs, expand, offsets
from rackfabric.errors import InputError
from rackfabric.topology.stretches import Stretches

_T = TypeVar("_T")
TIERS = ("scale-up", "nic", "leaf-spine", "spine-core", "group-local", "group-global", "between-halls")
SCALE_UP, NIC, LEAF_SPINE, SPINE_CORE, GROUP_LOCAL, GROUP_GLOBAL, BETWEEN_HALLS = range(len(TIERS))


@dataclass(frozen=True)
class Nodes:
    """Consecutive nodes of one role. Node i is named `{owner}{owners[i]}/{role}{numbers[i]}`."""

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
    So many leaves share the cables of a stage that is `shared_by` them, and each counts on only its part.
    """

    tier: int
    first_lower: int
    upper: Ints
    first_bundle: int
    latency_s: float
    above: "Stage | Graph | None" = None
    shared_by: int = 1


@dataclass(frozen=True)
class Mesh:
    """Full meshes: the bundle from a GPU to slot j of its server is `first_bundle + gpu * slots + j`."""

    first_bundle: int
    slots: int


@dataclass(frozen=True)
class Graph:
    """Identical copies of any graph whose nodes all forward. A copy's bundles are sorted by source.

    If its nodes have a `level`, paths go up and then down.
    """

    first_node: int
    nodes: int
    first_bundle: int
    bundles: int
    copies: int = 1
    level: Ints | None = None


@dataclass(frozen=True)
class SiteNames:
    """A real fabric's own names: of its hosts, of each one's adapters in turn, and of the last nodes."""

    hosts: tuple[str, ...]
    host_gpus: int
    adapters: tuple[str, ...]
    switches: tuple[str, ...]


@dataclass(frozen=True)
class Bundles:
    source: Ints
    target: Ints
    tier: Ints
    latency_s: Stretches
    link_count: Ints


@dataclass(frozen=True)
class Links:
    """`reverse` is the other direction of the cable, or the link itself if there is none.

    `port` is the link's number at its source, or -1 if the cable is named from its other end.
    """

    bundle: Ints
    rate_bytes_per_s: Stretches
    reverse: Ints
    port: Ints


@dataclass(frozen=True)
class Wiring:
    """Everything that is cabled. GPUs meet over scale-out only if their `rail` is the same.

    Where `gpus_per_nic` GPUs share NICs, the first of them is their holder. Every GPU has a row in
    `scale_out`, but only a holder's bundles have links, and the others use those.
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
        """Return a table of the healthy cluster. It is built once, and every fault state uses it."""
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
        """Return the links of some bundles, and for each link its bundle's place in `bundles`."""
        place, nth = expand(self.bundles.link_count[bundles])
        return self.first_link[bundles][place] + nth, place

    def bundle_parts(self) -> Iterator[tuple[slice, slice, float | None]]:
        """Yield all bundles in parts of bounded size: they, their links, and these links' rate if they have
        one in common. On a large cluster most do, and nothing need then be worked out link by link.
        """
        count = len(self.bundles.tier)
        for start in range(0, count, AT_ONCE):
            stop = min(start + AT_ONCE, count)
            links = slice(int(self.first_link[start]), int(self.first_link[stop]))
            yield slice(start, stop), links, self.links.rate_bytes_per_s.only_value(links)

    def nic_holder(self, gpus: Ints) -> Ints:
        """Return the GPU to which the NICs of each of these are cabled."""
        return gpus if self.gpus_per_nic == 1 else gpus - self.gpus.numbers[gpus] % self.gpus_per_nic

    def nic_users(self, holders: Ints) -> tuple[Ints, Ints]:
        """Return the GPUs that use the NICs of some holders, and for each its holder's place in `holders`."""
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
        """Group ascending bundles into sides, which have one owner, level and direction.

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
        stages = []
        for shape in (self.scale_up, self.scale_out):
            level: Stage | Mesh | Graph | None = shape
            while isinstance(level, Stage):
                stages.append(level)
                level = level.above
        return stages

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
            return f"{self.site.hosts[node // self.site.host_gpus]}/gpu{node % self.site.host_gpus}"
        if self.site and nodes.owner == "plane":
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
        return source + self.port_name(int(self.bundles.tier[bundle]), port)

    def link_names(self, links: Ints) -> list[str]:
        """Return `link_name` of many links. Regular names are put together from their two halves."""
        if self.site or self.given_names or self.gpus_per_nic > 1:
            return list(map(self.link_name, links.tolist()))
        named = np.where(self.links.port[links] < 0, self.links.reverse[links], links)
        nodes, node = distinct(self.bundles.source[self.links.bundle[named]])
        tiers, ports, port = distinct_pairs(self.link_tier[named], self.links.port[named])
        starts = np.array(list(map(self.node_name, nodes.tolist())), dtype=object)
        ends = np.array(list(map(self.port_name, tiers.tolist(), ports.tolist())), dtype=object)
        return list((starts[node] + ends[port]).tolist())

    def port_name(self, tier: int, port: int) -> str:
        if tier != NIC:
            return f"/link{port}"
        nic, lane = divmod(port, self.ports_per_nic)
        return f"/nic{nic}" if self.ports_per_nic == 1 else f"/nic{nic}/port{lane}"


@dataclass
class WiringBuilder:
    """Collects nodes and cables, a whole tier at a time."""

    nodes: list[Nodes] = field(default_factory=list)
    _bundles: list[Bundles] = field(default_factory=list)
    _links: list[tuple[Stretches, Ints | range, Ints]] = field(default_factory=list)
    bundle_count: int = 0
    link_count: int = 0

    def add_nodes(self, role: str, owner: str, counts: Ints) -> int:
        """Add `counts[k]` nodes to each owner k, and return the first one's number."""
        first = sum(map(len, self.nodes))
        self.nodes.append(Nodes(role, first, owner, *expand(counts)))
        return first

    def add_stage(
        self,
        tier: int,
        first_lower: int,
        upper: Ints,
        cables: Ints,
        rate_bytes_per_s: Floats | float,
        latency_s: float,
    ) -> Stage:
        """Join lower node `first_lower + i` to `upper[i, j]` with `cables[i, j]` duplex cables.

        The rate is that of all the cables, or of each.
        """
        stage = Stage(tier, first_lower, upper, self.bundle_count, latency_s)
        rows, lanes = upper.shape
        cables = np.broadcast_to(cables, upper.shape)
        if isinstance(rate_bytes_per_s, np.ndarray):  # These are single adapters, some of which are missing.
            port = np.nonzero(cables)[1].astype(np.int32)
        elif tier == NIC:
            # Consecutive ports go to consecutive planes, so that one NIC reaches as many as it can.
            lane, nth = expand(cables[0])
            port = np.tile((nth * lanes + lane).astype(np.int32), np.count_nonzero(cables[:, 0]))
        elif np.ptp(ports := cables.sum(axis=1)) == 0:
            port = np.tile(np.arange(ports[0], dtype=np.int32), rows)
        else:
            port = expand(ports)[1]
        lower = np.repeat(np.arange(first_lower, first_lower + rows, dtype=np.int32), lanes)
        if isinstance(rate_bytes_per_s, np.ndarray):
            rates = Stretches.of(rate_bytes_per_s)
        else:
            rates = Stretches.constant(rate_bytes_per_s, len(port))
        count, latencies_s = cables.ravel(), Stretches.constant(latency_s, upper.size)
        # What is the same for all stays a view, and the two directions share their arrays until `finish`.
        tiers = np.broadcast_to(np.int8(tier), upper.size)
        up, down = (range(self.link_count + n, self.link_count + n + len(port)) for n in (0, len(port)))
        self._add(Bundles(lower, upper.ravel(), tiers, latencies_s, count), rates, down, port)
        self._add(
            Bundles(upper.ravel(), lower, tiers, latencies_s, count),
            rates,
            up,
            np.broadcast_to(-1, len(port)),
        )
        return stage

    def add_graph(self, bundles: Bundles, rate_bytes_per_s: Floats) -> None:
        """Add bundles sorted by source. A link's reverse is the one as far into the opposite bundle."""
        bundle, nth = expand(bundles.link_count)
        source, target = bundles.source[bundle], bundles.target[bundle]
        pair = distinct_pairs(np.minimum(source, target), np.maximum(source, target))[2]
        cable = distinct_pairs(pair, nth)[2]
        link = np.arange(len(bundle))
        both = np.bincount(cable, weights=link).astype(np.int64)[cable]
        reverse = np.where(np.bincount(cable)[cable] == 2, both - link, link)
        self.add(bundles, rate_bytes_per_s, reverse, port=link - np.searchsorted(source, source))

    def add(self, bundles: Bundles, rate_bytes_per_s: Floats, reverse: Ints, port: Ints) -> None:
        self._add(bundles, Stretches.of(rate_bytes_per_s), reverse + self.link_count, port)

    def _add(self, bundles: Bundles, rate_bytes_per_s: Stretches, reverse: Ints | range, port: Ints) -> None:
        self._bundles.append(bundles)
        self._links.append((rate_bytes_per_s, reverse, port))
        self.bundle_count += len(bundles.source)
        self.link_count += len(port)

    def finish(self) -> tuple[tuple[Nodes, ...], Bundles, Links]:
        b, (rates, reverses, ports) = self._bundles, zip(*self._links, strict=True)
        bundles = Bundles(
            np.concatenate([x.source for x in b], dtype=np.int32),
            np.concatenate([x.target for x in b], dtype=np.int32),
            np.concatenate([x.tier for x in b], dtype=np.int8),
            Stretches.joined([x.latency_s for x in b]),
            np.concatenate([x.link_count for x in b], dtype=np.int32),
        )
        bundle, reverse, first = np.empty(self.link_count, np.int32), np.empty(self.link_count, np.int32), 0
        for own in reverses:
            listed = np.arange(own.start, own.stop, dtype=np.int32) if isinstance(own, range) else own
            reverse[first : (first := first + len(own))] = listed
        first = 0
        for start in range(0, self.bundle_count, AT_ONCE):
            counts = bundles.link_count[start : start + AT_ONCE]
            numbers = np.repeat(np.arange(start, start + len(counts), dtype=np.int32), counts)
            bundle[first : (first := first + len(numbers))] = numbers
        fits_16_bits = all(own.max(initial=0) < 2**15 for own in ports)
        port: Ints = np.concatenate(ports, dtype="i2" if fits_16_bits else "i4")
        links = Links(bundle, Stretches.joined(rates), reverse, port)
        return tuple(self.nodes), bundles, links


def check_link_count(links: int) -> None:
    if links > limits.MAX_LINKS:
        raise InputError(
            f"this cluster has at least {links:,} links, over the limit of {limits.MAX_LINKS:,}. "
            "Use fewer racks, links or NIC ports."
        )


def evenly(total: int, parts: int) -> Ints:
    """Return `parts` whole numbers that add up to `total` and differ by at most 1."""
    return np.diff(offsets(np.full(parts, total)) // parts)
