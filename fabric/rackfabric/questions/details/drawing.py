"""The charts of a cluster itself: a wiring diagram, and heat maps of what lies between each pair of GPUs."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from rackfabric.base.arrays import Bools, Floats, Ints, distinct_pairs, slices, sum_by
from rackfabric.base.units import format_rate
from rackfabric.routing.loads import flow_loads
from rackfabric.routing.router import CutError, Router
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.wiring import NIC, SCALE_UP
from rackfabric.view.chart import Axis, Box, Chart, Heatmap, Label, Mark, Panel, Wires
from rackfabric.view.style import BLUE
from rackfabric.view.words import counted, shortened

_Point = tuple[float, float]
_Places = Mapping[int, _Point]  # where each node is drawn, by its number
_FILLS = {
    "gpu": "#BFE0F5",
    "rack": "#BFE0F5",
    "switch": "#F7DDA0",
    "host": "#F5C6A0",
    "leaf": "#B5E3D4",
    "spine": "#EBC9DC",
    "core": "#F5C6A0",
    "border": "#D9D2A6",
}
_MOST_IN_A_ROW = 10
_MOST_RACK_GPUS, _MOST_RACK_SWITCHES = 144, 72
_MOST_GRAPH_NODES, _MOST_NAMED_NODES = 300, 80
_MOST_MAPPED_GPUS = 144
_SAMPLED_RACKS, _SAMPLED_GPUS_PER_RACK = 8, 12  # of a cluster that has more GPUs
_MOST_TICKS = 9
_PAIRS_AT_ONCE = 512


def cluster_chart(cluster: Cluster) -> Chart:
    """Draw the first rack and, if there is a scale-out network, its first plane."""
    title = f"{cluster.name}: {counted(cluster.gpus, 'GPU')}"
    if not cluster.topology.graph:
        title += f" in {cluster.racks_in_words}"
    has_rack_switches = bool(cluster.wiring.role("switch")) and not cluster.topology.graph
    damaged = _damaged_nodes(cluster)
    if cluster.topology.graph:
        panels = [_imported_graph(cluster, damaged)]
    elif cluster.settings.scale_up.design == "pcie":
        panels = [_pcie_server(cluster, damaged)]
    else:
        panels = [_switched_rack(cluster, damaged) if has_rack_switches else _mesh(cluster, damaged)]
    if cluster.wiring.scale_out is not None:
        panels.append(_plane(cluster, damaged))
    if has_rack_switches:  # Rows of GPUs and switches need the whole width.
        return Chart(title, panels, columns=1, size_inches=(11.5, 0.8 + 3.3 * len(panels)), section="cluster")
    return Chart(title, panels, size_inches=(12.5 if len(panels) > 1 else 8, 7), section="cluster")


def _damaged_nodes(cluster: Cluster) -> Bools:
    """Return which nodes to outline as damaged.

    A fault in a cable marks the node in the cable's name: `rack0/gpu5/link7` marks `rack0/gpu5`.
    A fault in a shared NIC marks all the GPUs that share it.
    """
    wiring = cluster.wiring
    damaged = np.zeros(wiring.node_count, np.bool_)
    for parts in (fault.parts for fault in cluster.faults):
        nodes = parts.member if parts.of_nodes else wiring.bundles.source[wiring.links.bundle[parts.member]]
        damaged[nodes] = True
        if not parts.of_nodes:
            nic_holders = nodes[(wiring.link_tier[parts.member] == NIC) & (nodes < cluster.gpus)]
            damaged[wiring.nic_users(nic_holders)[0]] = True
    return damaged


def _box(text: str, place: _Point, role: str, is_damaged: bool, size: _Point | None = None) -> Box:
    box = Box(text, *place, colour=_FILLS[role], size=size, is_round=size is None and role == "gpu")
    return replace(box, is_highlighted=True, name="has a dead or slow link") if is_damaged else box


def _lines(source: Ints, target: Ints, places: _Places) -> Floats:
    """Return one straight path between each pair of connected nodes, if both are in `places`."""
    nodes = np.array(sorted(places), np.int64)
    points = np.array([places[node] for node in nodes.tolist()]).reshape(-1, 2)
    is_shown = np.isin(source, nodes) & np.isin(target, nodes)
    first, second, _ = distinct_pairs(*(nodes.searchsorted(end[is_shown]) for end in (source, target)))
    return np.stack((points[first], points[second]), axis=1)


def _switched_rack(cluster: Cluster, damaged: Bools) -> Panel:
    """Draw the first rack's GPUs in a row and its switches above them, with GPU 0's cables in blue."""
    wiring, settings, bundles = cluster.wiring, cluster.settings, cluster.wiring.bundles
    gpus = np.flatnonzero(wiring.gpus.owners == 0)[:_MOST_RACK_GPUS]
    all_switches = wiring.nodes[1]
    switches = all_switches.first + np.flatnonzero(all_switches.owners == 0)[:_MOST_RACK_SWITCHES]
    gpu_tray = settings.rack.gpus_per_tray if settings.rack else None
    switch_tray = settings.scale_up.switches_per_tray
    rows = ("gpu", gpus, gpu_tray), ("switch", switches, switch_tray)
    ports: dict[int, _Point] = {}  # where cables meet each box
    marks: list[Mark] = []
    for y, (role, nodes, tray) in enumerate(rows):
        # Half a box's width is left between trays.
        slots = np.arange(len(nodes)) + 0.5 * (np.arange(len(nodes)) // (tray or len(nodes))) + 0.5
        width, is_crowded = 1 / float(slots[-1] + 0.5), len(nodes) > 20
        size = min(0.92 * width, 0.07), 0.24 if is_crowded else 0.14
        for k, (node, x) in enumerate(zip(nodes.tolist(), (slots * width).tolist(), strict=True)):
            ports[node] = x, y + (0.5 - y) * size[1]
            text = f"{role}{k}" if not is_crowded or damaged[node] or k % (tray or 4) == 0 else ""
            marks.append(replace(_box(text, (x, y), role, damaged[node], size), is_text_vertical=is_crowded))
    cables = wiring.scale_up_bundles(gpus)  # a row for each GPU
    source, target, opacity = bundles.source[cables], bundles.target[cables], 0.25 if len(gpus) > 20 else 0.6
    marks.append(Wires(_lines(source.ravel(), target.ravel(), ports), opacity=opacity))
    marks.append(Wires(_lines(source[0], target[0], ports), colour=BLUE, opacity=1))
    link_counts, bytes_per_s = bundles.link_count[cables[0]].tolist(), settings.scale_up.link_rate or 0.0
    by_tray = ", tray by tray" if gpu_tray or switch_tray else ""
    title = (
        f"Scale-up, {settings.domain_noun} 0{by_tray}. The cables of gpu0 are blue\n"
        f"Each GPU has {' or '.join(map(str, sorted(set(link_counts))))} x {bytes_per_s * 8 / 1e9:g} Gb/s "
        f"to each of {counted(len(switches), 'switch')}: {format_rate(bytes_per_s * sum(link_counts))}"
    )
    return Panel(title, Axis(low=-0.005, high=1.005), Axis(low=-0.15, high=1.15), marks)


def _pcie_server(cluster: Cluster, damaged: Bools) -> Panel:
    """Draw the first server as a tree: a row of GPUs, their PCIe switches above, and the host on top."""
    wiring, up = cluster.wiring, cluster.settings.scale_up
    rows = [nodes for nodes in wiring.nodes if nodes.owner == "rack"]
    places: dict[int, _Point] = {}
    marks: list[Mark] = []
    for y, nodes in enumerate(rows):
        shown = (nodes.first + np.flatnonzero(nodes.owners == 0)[:_MOST_GRAPH_NODES]).tolist()
        size = (min(0.88 / len(shown), 0.14), 0.2)
        for k, node in enumerate(shown):
            places[node] = ((k + 0.5) / len(shown), float(y))
            text = f"{nodes.role}\n{k}" if len(shown) <= 16 else ""
            marks.append(_box(text, places[node], nodes.role, damaged[node], size))
    marks.append(Wires(_lines(*_scale_up_cables(cluster), places)))
    title = f"Scale-up, {cluster.settings.domain_noun} 0: PCIe\nEach GPU has {format_rate(up.link_rate or 0)}"
    if len(rows) > 2:
        title += f", and each switch {format_rate(up.host_rate or up.link_rate or 0)} to the host"
    return Panel(title, Axis(low=0, high=1), Axis(low=-0.35, high=len(rows) - 0.65), marks)


def _scale_up_cables(cluster: Cluster) -> tuple[Ints, Ints]:
    bundles = cluster.wiring.bundles
    is_cabled = (bundles.tier == SCALE_UP) & (bundles.link_count > 0)
    return bundles.source[is_cabled], bundles.target[is_cabled]


def _mesh(cluster: Cluster, damaged: Bools) -> Panel:
    """Draw the first server's full mesh as a circle."""
    gpus = np.flatnonzero(cluster.wiring.gpus.owners == 0)[:_MOST_GRAPH_NODES].tolist()
    rate = format_rate(cluster.settings.scale_up.link_rate or 0)
    title = f"Scale-up, {cluster.settings.domain_noun} 0: a full mesh\nEach pair has one link of {rate}"
    return _graph_panel(title, cluster, _on_a_circle(gpus), damaged)


def _imported_graph(cluster: Cluster, damaged: Bools) -> Panel:
    """Draw the nodes nearest GPU 0, with connected nodes near each other."""
    import networkx as nx

    graph: nx.Graph[int] = nx.Graph()
    graph.add_node(0)
    graph.add_edges_from(zip(*(end.tolist() for end in _scale_up_cables(cluster)), strict=True))
    near = graph.subgraph(list(nx.single_source_shortest_path_length(graph, 0))[:_MOST_GRAPH_NODES])
    places = _on_a_circle(sorted(near))
    if len(near) > 2:
        # Kamada and Kawai's method is the neater, but takes 2 s for 300 nodes.
        if len(near) <= _MOST_NAMED_NODES:
            points = nx.kamada_kawai_layout(near)
        else:
            # Nodes with the same neighbours would start on one spot and never part, so each is nudged.
            start = {n: at + 0.02 * np.array(places[n]) for n, at in nx.spectral_layout(near).items()}
            points = nx.spring_layout(near, pos=start, seed=0)
        places = {node: (float(x), float(y)) for node, (x, y) in points.items()}
    title = "GPUs are round and blue, switches square and yellow"
    if len(near) < cluster.wiring.node_count:
        title += f"; the {len(near)} nodes nearest GPU 0 are shown"
    return _graph_panel(title, cluster, places, damaged)


def _on_a_circle(nodes: list[int]) -> _Places:
    angles = np.linspace(0, 2 * np.pi, len(nodes), endpoint=False)
    return dict(zip(nodes, zip(np.sin(angles).tolist(), np.cos(angles).tolist(), strict=True), strict=True))


def _graph_panel(title: str, cluster: Cluster, places: _Places, damaged: Bools) -> Panel:
    wiring, bundles = cluster.wiring, cluster.wiring.bundles
    marks: list[Mark] = [Wires(_lines(*_scale_up_cables(cluster), places), opacity=0.7)]
    one_way = wiring.links.bundle[wiring.links.reverse == np.arange(len(wiring.link_tier))]
    if len(arrows := _lines(bundles.source[one_way], bundles.target[one_way], places)):
        marks.append(Wires(arrows, opacity=1, has_arrows=True))
    for node, place in places.items():
        name = wiring.node_name(node) if wiring.given_names else f"gpu{node}"
        text = shortened(name, 14) if len(places) <= _MOST_NAMED_NODES else " "
        marks.append(_box(text, place, "gpu" if node < cluster.gpus else "switch", damaged[node]))
    return Panel(title, Axis(low=-1.15, high=1.15), Axis(low=-1.15, high=1.15), marks)


def _plane(cluster: Cluster, damaged: Bools) -> Panel:
    """Draw the first scale-out plane: a row of racks, and above it a row for each tier of switches."""
    wiring, bundles, out = cluster.wiring, cluster.wiring.bundles, cluster.settings.scale_out
    assert out is not None
    # A whole rack is drawn as one box, which is identified by the node number of its first GPU.
    first_gpu = np.flatnonzero(wiring.gpus.numbers == 0)
    box_of = np.concatenate((first_gpu[wiring.gpus.owners], np.arange(cluster.gpus, wiring.node_count)))
    box_damaged = sum_by(box_of, damaged.astype(np.float64), wiring.node_count) > 0
    rows = [("rack", first_gpu)] + [
        (n.role, n.first + np.flatnonzero(n.owners == 0)) for n in wiring.nodes if n.owner == "plane"
    ]
    places: dict[int, _Point] = {}
    marks: list[Mark] = []
    for y, (role, nodes) in enumerate(rows):
        numbers: list[int | None] = list(range(len(nodes)))
        if len(nodes) > _MOST_IN_A_ROW:
            numbers = [*numbers[: _MOST_IN_A_ROW - 3], None, *numbers[-2:]]
        for k, number in enumerate(numbers):
            place = ((k + 0.5) * _MOST_IN_A_ROW / len(numbers), float(y))
            if number is None:
                marks.append(Label(". . .", *place, align="center"))
                continue
            node = int(nodes[number])
            places[node] = place
            label = cluster.settings.domain_noun if role == "rack" else role
            marks.append(_box(f"{label}\n{number}", place, role, box_damaged[node], (0.88, 0.1 * len(rows))))
        marks.append(Label(f"{len(nodes):,}\nin all", -0.15, y, align="right", is_bold=True))
    is_cabled = (bundles.tier >= NIC) & (bundles.link_count > 0) & (bundles.source < bundles.target)
    source, target = box_of[bundles.source[is_cabled]], box_of[bundles.target[is_cabled]]
    marks.append(Wires(_lines(source, target, places)))
    if is_dragonfly := out.design == "dragonfly":
        switches = {node: place for node, place in places.items() if node >= cluster.gpus}
        marks.append(Wires(_arcs(_lines(source, target, switches)), opacity=0.5))
    ratios = ", ".join(f"{ratio:g}:1" for ratio in out.oversubscription)
    users = "Each GPU has" if out.gpus_per_nic == 1 else f"Every {out.gpus_per_nic} GPUs share"
    title = (
        f"Scale-out, plane 0 of {out.plane_count}: {out.design}, {ratios}\n"
        f"{users} {out.nics_per_gpu} x {out.nic_rate * 8 / 1e9:g} Gb/s; "
        f"switches have {out.switch_ports} ports"
    )
    top = len(rows) - (0.1 if is_dragonfly else 0.65)
    return Panel(title, Axis(low=-0.9, high=_MOST_IN_A_ROW + 0.1), Axis(low=-0.35, high=top), marks)


def _arcs(lines: Floats) -> Floats:
    """Bend the lines between switches of one row into arcs, since straight lines would overlap."""
    left, right, y = lines[:, 0, :1], lines[:, 1, :1], lines[:, 0, 1:]
    angle = np.linspace(0, np.pi, 30)
    x = (left + right) / 2 + (right - left) / 2 * np.cos(angle)
    return np.stack((x, y + (right - left) / 12 * np.sin(angle)), axis=2)


def pairs_chart(cluster: Cluster) -> Chart:
    gpus = _mapped_gpus(cluster)
    latency_s, bytes_per_s = pair_map(cluster, gpus)
    racks = cluster.wiring.gpus.owners[gpus]
    places = np.flatnonzero(np.diff(racks, prepend=-1)) if racks[-1] else np.arange(len(gpus))
    ticks = {float(place): str(gpus[place]) for place in places[:: -(-len(places) // _MOST_TICKS)]}
    names = list(map(str, gpus.tolist()))
    axes = (
        Axis("receiving GPU", ticks=ticks, categories=names),
        Axis("sending GPU", ticks=ticks, categories=names),
    )
    sample = f", {len(gpus)} of {cluster.gpus:,} GPUs" if len(gpus) < cluster.gpus else ""
    heatmaps = {  # These are most of a pickled result, and a colour needs few digits.
        "Wire latency": Heatmap((latency_s * 1e6).astype(np.float32), "us"),
        "Bandwidth of one transfer alone": Heatmap((bytes_per_s / 1e9).astype(np.float32), "GB/s, raw"),
    }
    point = "no GPU reaches another"
    if len(rates := bytes_per_s[np.isfinite(bytes_per_s)]):
        span = " to ".join(dict.fromkeys(map(format_rate, (rates.min(), rates.max()))))
        point = f"a transfer between two GPUs gets {span}"
    return Chart(
        f"{cluster.name}{sample}: {point}",
        [Panel(f"{name} (white: no path)", *axes, [heatmap]) for name, heatmap in heatmaps.items()],
        size_inches=(11, 5.1),
        section="cluster",
    )


def _mapped_gpus(cluster: Cluster) -> Ints:
    if cluster.gpus <= _MOST_MAPPED_GPUS or cluster.racks == 1:
        return np.arange(min(cluster.gpus, _MOST_MAPPED_GPUS))
    racks = np.linspace(0, cluster.racks - 1, _SAMPLED_RACKS).round()
    gpus = cluster.wiring.gpus
    stride = max((int(gpus.numbers.max()) + 1) // _SAMPLED_GPUS_PER_RACK, 1)
    return np.flatnonzero(np.isin(gpus.owners, racks) & (gpus.numbers % stride == 0))


def pair_map(cluster: Cluster, gpus: Ints) -> tuple[Floats, Floats]:
    """Return senders x receivers of wire latency, and of the raw rate of one transfer alone; NaN if cut."""
    router = Router(cluster)
    latency_s, bytes_per_s = np.full((2, len(gpus), len(gpus)), np.nan)
    is_alive = cluster.compute_health[gpus] > 0
    senders, receivers = np.nonzero(np.outer(is_alive, is_alive) & ~np.eye(len(gpus), dtype=np.bool_))
    batches = [(senders[part], receivers[part]) for part in slices(len(senders), _PAIRS_AT_ONCE)]
    while batches:
        rows, columns = batches.pop()
        try:
            recorder = flow_loads(router, gpus[rows], gpus[columns])
        except CutError as cut:
            cut_pairs = cut.source.astype(np.int64) * cluster.gpus + cut.target
            rest = np.flatnonzero(~np.isin(gpus[rows] * cluster.gpus + gpus[columns], cut_pairs))
            # If the error names only a relay's hop, the pair that needs it is found by halving.
            parts = [rest] if len(rest) < len(rows) else np.array_split(rest, 2)
            batches += [(rows[part], columns[part]) for part in parts if 0 < len(part) < len(rows)]
            continue
        usage = recorder.columns()
        latency_s[rows, columns] = recorder.latency_s.max(axis=0)
        s_per_byte = usage.data / router.resources.capacity[usage.indices]
        bytes_per_s[rows, columns] = 1 / np.maximum.reduceat(s_per_byte, usage.indptr[:-1])
    return latency_s, bytes_per_s
