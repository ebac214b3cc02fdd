"""Put a preset's servers or racks on a real fabric: which host is where, what is assumed, and the wiring."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Any, TypeVar

import numpy as np

from rackfabric.base.errors import InputError
from rackfabric.base.units import quoted
from rackfabric.formats.fabrics.cables import PLANNED_RACK
from rackfabric.formats.fabrics.site import Cable, Site, check_size
from rackfabric.formats.hostlist import natural_order
from rackfabric.topology.builder import WiringBuilder
from rackfabric.topology.clos import nic_hop_s, switch_hop_s
from rackfabric.topology.parts import matching_names
from rackfabric.topology.settings import ScaleOut, Settings
from rackfabric.topology.wiring import LEAF_SPINE, NIC, SPINE_CORE, Graph, SiteNames, Stage

_T = TypeVar("_T")
_ROOT = "assumed-root"
_PLANNED_ADAPTER = re.compile(r"gpu([0-9]+)/")
_ROLES = ("leaf", "spine", "core")
# A fabric's file decides the design. If the file has rates, it decides the adapters and uplinks too.
_DESIGN = ("design", "tiers", "pods", "planes", "breakout", "striping", "built_for_racks")
_ADAPTERS = ("nics_per_gpu", "gpus_per_nic", "max_nics_per_gpu", "nic_rate", "oversubscription")


@dataclass(frozen=True)
class PlacedSite:
    """A real fabric with its hosts placed in racks (`domains`), and every cable known.

    `slots` has each host's adapter cables in order, with None for a missing one. `trunks` join two switches.
    """

    domains: list[list[str]]
    host_gpus: int
    slots: Mapping[str, Sequence[Cable | None]]
    trunks: Sequence[Cable]
    level: Mapping[str, int]  # of each switch, from 0 for a leaf
    notes: Sequence[str]

    @property
    def adapters(self) -> list[Cable]:
        return [cable for slots in self.slots.values() for cable in slots if cable]


def most_common(values: Iterable[_T]) -> _T:
    """Return the most common value. A tie goes to the largest."""
    return max(Counter(values).items(), key=lambda item: item[::-1])[0]


def settings_fixed_by(site: Site) -> list[str]:
    """Return the scale-out settings that the fabric's file decides."""
    return [f"scale_out.{key}" for key in (_DESIGN + _ADAPTERS if site.has_rates else _DESIGN)]


def refuse_fixed_settings(site: Site, given: Collection[str]) -> None:
    for key in given:
        if key == "scale_out.nic_rate" and site.takes_presets_rate:
            continue
        if key in settings_fixed_by(site) or key.startswith("halls.") or key == "rack.populated":
            raise InputError(
                f"{key} has no meaning with the fabric {site.origin}, which gives the wiring. Remove it."
            )


def completed(site: Site, settings: Settings) -> Site:
    """Add to a table of cables what only the preset tells: a planned rack's trays, and any missing rates."""
    assert settings.rack
    adapters, trunks, notes, host_gpus = site.adapters, site.trunks, site.notes, settings.rack.host_gpus

    def in_tray(cable: Cable) -> Cable:
        gpu = _PLANNED_ADAPTER.match(cable.adapter) if PLANNED_RACK.fullmatch(cable.start) else None
        return cable._replace(start=f"{cable.start}-tray{int(gpu[1]) // host_gpus}") if gpu else cable

    if host_gpus < settings.rack.gpus:
        adapters = tuple(map(in_tray, adapters))
    if not adapters[0].rate_bytes_per_s:
        if settings.scale_out is None:
            raise InputError(f"{site.origin} has no rates, and nor has the preset. Add a column `rate`.")
        # `plan` lists each lane of a NIC that is split, as in nic0/port1.
        lanes = len({c.adapter.rpartition("/")[2] for c in adapters if re.search(r"nic\d+/port", c.adapter)})
        rate = settings.scale_out.nic_rate / max(lanes, 1)
        adapters, trunks = (
            tuple(c._replace(rate_bytes_per_s=rate) for c in own) for own in (adapters, trunks)
        )
        notes += (f"The file has no rates, so every cable is taken to carry {rate * 8 / 1e9:g} Gb/s.",)
    return replace(site, adapters=adapters, trunks=trunks, notes=notes)


def adapter_settings(site: Site, host_gpus: int) -> dict[str, Any]:
    """Return the NICs of the usual host, as settings."""
    adapters = most_common(Counter(cable.start for cable in site.adapters).values())
    gpus_per_nic = _gpus_per_nic(site, host_gpus, adapters)
    gbps = most_common(cable.rate_bytes_per_s for cable in site.adapters) * 8 / 1e9
    return {
        # Rounding up for one extra adapter, such as one for storage, would leave the last GPUs with none.
        "scale_out.nics_per_gpu": max(round(adapters * gpus_per_nic / host_gpus), 1),
        "scale_out.gpus_per_nic": gpus_per_nic,
        "scale_out.nic_rate": f"{gbps:.10g} Gb/s",
    }


def _gpus_per_nic(site: Site, host_gpus: int, adapters: int) -> int:
    """Return how many GPUs share their NICs. `plan` names each adapter after the first of those GPUs."""
    named = {(c.start, gpu[1]) for c in site.adapters if (gpu := _PLANNED_ADAPTER.match(c.adapter))}
    if named and host_gpus % (holders := most_common(Counter(host for host, _ in named).values())) == 0:
        return host_gpus // holders
    if adapters % host_gpus and 2 * adapters % host_gpus == 0:  # such as three for each two GPUs
        return 2
    return max(
        n for n in range(1, host_gpus + 1) if host_gpus % n == 0 and (n == 1 or host_gpus // n >= adapters)
    )


def place(site: Site, settings: Settings) -> PlacedSite:
    """Put the fabric's hosts into racks, and assume the cables and rates that its file leaves out."""
    rack, out = settings.rack, settings.scale_out
    assert rack and out
    host_gpus = rack.host_gpus
    if host_gpus % out.gpus_per_nic:
        raise InputError(f"scale_out.gpus_per_nic must divide the {host_gpus} GPUs of a host.")
    count, notes = host_gpus // out.gpus_per_nic * out.nics_per_gpu, list(site.notes)
    cables_of: dict[str, list[Cable]] = defaultdict(list)
    for cable in site.adapters:
        cables_of[cable.start].append(cable)
    if out.hosts:
        names = tuple(cables_of)
        cables_of = {names[n]: cables_of[names[n]] for n in matching_names(out.hosts, names).tolist()}
        if not cables_of:
            raise InputError(f"scale_out.hosts matches no host. They have names such as {quoted(names[0])}.")
    if site.has_rates:
        slots, level, trunks = _slots(cables_of, count, notes), _levels(site), list(site.trunks)
        hosts = sorted(cables_of, key=natural_order)
    else:
        check_size(len(site.switches), 3 * count * len(cables_of))
        slots = {
            host: [own[n % len(own)]._replace(rate_bytes_per_s=out.nic_rate) for n in range(count)]
            for host, own in cables_of.items()
        }
        level, trunks = _assumed_trunks(site, out, slots, notes)
        hosts = list(cables_of)
    per_rack = rack.host_count
    blocks: Sequence[Sequence[str]] = [hosts]
    how = f"every {per_rack} in order make a rack"
    if per_rack > 1 and site.blocks:
        blocks, how = [[h for h in block if h in cables_of] for block in site.blocks], "each block is a rack"
    elif per_rack > 1 and (named := _racks_by_name(hosts, per_rack)):
        blocks, how = named, "hosts whose names differ only in the last number make a rack"
    if sum(map(len, blocks)) > len(hosts):
        raise InputError("a host is in two blocks, and can be in only one rack. Keep it in one.")
    domains = [list(block[n : n + per_rack]) for block in blocks for n in range(0, len(block), per_rack)]
    if not (site.servers and host_gpus == rack.gpus == site.servers["rack.gpus"]):
        racks = f", and {how}" if per_rack > 1 else ""
        notes.append(f"Each of the {len(hosts):,} hosts is taken to have {host_gpus} GPUs{racks}.")
    if (settings.racks or 0) > len(domains):
        raise InputError(
            f"{settings.racks:,} {settings.domain_noun}s are asked for, and the fabric has only "
            f"{len(domains):,}. Use fewer."
        )
    domains = domains[: settings.racks]
    kept = {host: slots[host] for domain in domains for host in domain}
    if last_gpus := rack.gpus % host_gpus:
        if last_gpus % out.gpus_per_nic:
            raise InputError(f"scale_out.gpus_per_nic must divide the {last_gpus} GPUs of the last tray.")
        notes.append(f"A full rack's last tray is taken to have only {last_gpus} GPUs, and their adapters.")
        for host in (domain[-1] for domain in domains if len(domain) == per_rack):
            kept[host] = slots[host][: count * last_gpus // host_gpus]
    return PlacedSite(domains, host_gpus, kept, trunks, level, notes)


def _racks_by_name(hosts: Sequence[str], per_rack: int) -> list[list[str]]:
    """Group hosts by the prefix of their names, small groups last, if the largest is exactly a rack."""
    racks: dict[str, list[str]] = defaultdict(list)
    for host in hosts:
        racks[host.rstrip("0123456789")].append(host)
    fits = max(map(len, racks.values())) == per_rack
    return sorted(racks.values(), key=lambda rack: 2 * len(rack) < per_rack) if fits else []


def _slots(cables_of: Mapping[str, list[Cable]], count: int, notes: list[str]) -> dict[str, list[Any]]:
    """Fill each host's slots in the order of its adapters' names.

    A host with adapters missing takes the slots that the same names have on a complete host.
    """
    ordered = {host: sorted(own, key=lambda c: natural_order(c.adapter)) for host, own in cables_of.items()}
    full = Counter(tuple(cable.adapter for cable in own) for own in ordered.values() if len(own) == count)
    patterns = [names for names, _ in full.most_common(8)]
    slots: dict[str, list[Any]] = {}
    for host, own in ordered.items():
        named = {cable.adapter: cable for cable in own}
        alike = (names for names in patterns if named.keys() <= set(names) or set(names) <= named.keys())
        pattern = next(alike, None) if len(own) != count and len(named) == len(own) else None
        slots[host] = [named.get(name) for name in pattern] if pattern else [*own, *[None] * count][:count]
    if extra := sum(max(len(own) - count, 0) for own in ordered.values()):
        notes.append(f"{extra:,} adapters beyond the usual {count} of a host are left out.")
    return slots


def _levels(site: Site) -> dict[str, int]:
    """Count each switch's hops from a leaf. A switch with a few adapters among many uplinks is no leaf."""
    adapters = Counter(cable.switch for cable in (*site.adapters, *site.unnamed))
    neighbours: dict[str, list[str]] = defaultdict(list)
    for cable in site.trunks:
        neighbours[cable.start].append(cable.switch)
        neighbours[cable.switch].append(cable.start)
    busiest = max(adapters.values())
    is_leaf = {
        name: not site.has_rates or 4 * count >= min(len(neighbours[name]), busiest)
        for name, count in adapters.items()
    }
    level = {name: 0 for name in site.switches if is_leaf.get(name)}
    for name in (waiting := list(level)):  # A breadth-first search: the list grows while it is walked.
        for other in neighbours[name]:
            if other not in level:
                level[other] = level[name] + 1
                waiting.append(other)
    return {name: level.get(name, 0) for name in site.switches}


def _assumed_trunks(
    site: Site, out: ScaleOut, slots: Mapping[str, Sequence[Cable]], notes: list[str]
) -> tuple[dict[str, int], list[Cable]]:
    """Give each switch enough uplinks for its downlinks, and join disconnected parts by a root switch."""
    import networkx as nx

    level = _levels(site)
    graph = nx.Graph([cable[:2] for cable in site.trunks])
    graph.add_nodes_from(site.switches)
    if len(parts := list(nx.connected_components(graph))) > 1:
        for part in parts:
            highest = max(level[name] for name in part)
            graph.add_edges_from((name, _ROOT) for name in sorted(part) if level[name] == highest)
        level[_ROOT] = max(level.values()) + 1
        notes.append(
            f"Nothing in the file joins its {len(parts):,} parts, so a switch above them is assumed."
        )
    downlinks = Counter(cable.switch for own in slots.values() for cable in own)
    trunks = []
    for name in sorted(level, key=level.__getitem__):
        above = [other for other in graph[name] if level[other] > level[name]]
        ratio = out.spine_ratio if level[name] == 1 else 1.0 if level[name] else out.leaf_ratio
        for other in above:
            count = max(ceil(downlinks[name] / ratio / len(above)), 1)
            downlinks[other] += count
            trunks += [Cable(name, other, out.nic_rate)] * count
    for first, second in (pair for pair in graph.edges if level[pair[0]] == level[pair[1]]):
        count = max(ceil(min(downlinks[first], downlinks[second]) / out.spine_ratio), 1)
        trunks += [Cable(first, second, out.nic_rate)] * count
    nics = len(next(iter(slots.values())))
    notes.append(
        f"The file has no rates or cable counts. Each host is taken to have {nics} "
        f"NICs of {out.nic_rate * 8 / 1e9:g} Gb/s, and each leaf {out.leaf_ratio:g}:1 uplinks."
    )
    return level, trunks


def add_site(builder: WiringBuilder, out: ScaleOut, placed: PlacedSite) -> tuple[Stage, SiteNames]:
    """Wire the hosts' adapters as one stage, and all the switches as a graph above it."""
    names = sorted(placed.level, key=lambda name: (placed.level[name], natural_order(name)))
    level = np.array([placed.level[name] for name in names])
    number = {name: n for n, name in enumerate(names)}
    first = sum(map(len, builder.nodes))
    for role, count in zip(_ROLES, np.bincount(np.minimum(level, 2)), strict=False):
        builder.add_nodes(role, "plane", np.array([count]))

    slots = [cable for own in placed.slots.values() for cable in own]
    switch, rate, latency_s = (
        np.array([(number[c.switch], c.rate_bytes_per_s, c.latency_s) if c else (0, 0, 0) for c in slots])
        .reshape(-1, out.nics_per_gpu, 3)
        .repeat(out.gpus_per_nic, axis=0)
        .transpose(2, 0, 1)
    )
    is_cabled = (rate > 0) & (builder.nodes[0].numbers % out.gpus_per_nic == 0)[:, None]
    upper, hop_s = first + switch.astype(np.int64), float(latency_s.max()) or nic_hop_s(out)
    nics = builder.add_stage(NIC, 0, upper, is_cabled.astype(np.int64), rate[is_cabled], hop_s)
    adapters = tuple(cable.adapter if cable else "" for cable in slots)
    site_names = SiteNames(tuple(placed.slots), placed.host_gpus, adapters, tuple(names))
    if not placed.trunks:
        return nics, site_names

    # Each cable's two directions are listed together, so that parallel links are in one order both ways.
    ends = np.array([(number[cable.start], number[cable.switch]) for cable in placed.trunks])
    source, target = ends.ravel(), ends[:, ::-1].ravel()
    rates, stated_s = np.repeat([(c.rate_bytes_per_s, c.latency_s) for c in placed.trunks], 2, axis=0).T
    is_uplink = np.minimum(level[source], level[target]) == 0
    default_s = np.where(is_uplink, switch_hop_s(out, out.spine_cable), switch_hop_s(out, out.core_cable))
    pair = source * len(names) + target
    hops_s = np.where(np.isin(pair, pair[stated_s > 0]), stated_s, default_s)
    tier, first_bundle = np.where(is_uplink, LEAF_SPINE, SPINE_CORE), builder.bundle_count
    bundles = builder.add_links(first + source, first + target, tier, rates, hops_s)
    return replace(nics, above=Graph(first, len(names), first_bundle, bundles, level=level)), site_names
