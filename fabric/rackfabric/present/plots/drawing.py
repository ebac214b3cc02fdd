"""A drawing of one rack and of the network between racks, made from the cluster's own wiring."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from rackfabric.base.arrays import Bools, Ints, sum_by
from rackfabric.base.units import format_rate
from rackfabric.present.answer import counted
from rackfabric.present.plots import style
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.wiring import NIC, SCALE_UP

Places = Mapping[int, tuple[float, float]]  # where each node is drawn, by its number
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
_DAMAGED = style.COLOURS[3]
_MOST_IN_A_ROW = 10
_MOST_GRAPH_NODES = 300


def draw_cluster(cluster: Cluster) -> Figure:
    """Draw the first rack and, if there is a scale-out network, its first plane."""
    title = f"{cluster.name}: {counted(cluster.gpus, 'GPU')}"
    if not cluster.topology.graph:
        title += f" in {counted(cluster.racks, 'rack')}"
    has_scale_out = cluster.wiring.scale_out is not None
    is_wide = bool(cluster.wiring.role("switch")) and not cluster.topology.graph
    columns, rows = (1, 1 + has_scale_out) if is_wide else (1 + has_scale_out, 1)
    size = (11.5, 0.8 + 3.3 * rows) if is_wide else (12.5 if has_scale_out else 8, 7)
    figure, panels = style.new_figure(title, columns, rows, size)
    for axes in panels:
        axes.set_axis_off()
    damaged = _damaged_nodes(cluster)
    if cluster.settings.scale_up.design == "pcie":
        _pcie_server(panels[0], cluster, damaged)
    elif cluster.wiring.role("switch") and not cluster.topology.graph:
        _switched_rack(panels[0], cluster, damaged)
    else:
        _graph(panels[0], cluster, damaged)
    if has_scale_out:
        _plane(panels[1], cluster, damaged)
    if cluster.faults:
        figure.legend(
            handles=[Rectangle((0, 0), 1, 1, fill=False, ec=_DAMAGED, lw=2, label="has a dead or slow link")],
            loc="outside upper right",
        )
    return figure


def _damaged_nodes(cluster: Cluster) -> Bools:
    """Return which nodes to outline as damaged.

    A fault in a cable marks the node in the cable's name: `rack0/gpu5/link7` marks `rack0/gpu5`.
    """
    wiring = cluster.wiring
    damaged = np.zeros(wiring.node_count, np.bool_)
    for parts in (fault.parts for fault in cluster.faults):
        nodes = parts.member if parts.of_nodes else wiring.bundles.source[wiring.links.bundle[parts.member]]
        damaged[nodes] = True
        if not parts.of_nodes:  # A shared NIC marks all its GPUs.
            damaged[
                wiring.nic_users(nodes[(wiring.link_tier[parts.member] == NIC) & (nodes < cluster.gpus)])[0]
            ] = True
    return damaged


def _box(
    axes: Axes,
    place: tuple[float, float],
    size: tuple[float, float],
    text: str,
    role: str,
    damaged: bool,
    is_narrow: bool = False,
) -> None:
    corner = (place[0] - size[0] / 2, place[1] - size[1] / 2)
    edge, width = (_DAMAGED, 2.0) if damaged else (style.GREY, 0.6)
    box = Rectangle(corner, *size, facecolor=_FILLS[role], edgecolor=edge, linewidth=width, zorder=2)
    axes.add_artist(box).set_in_layout(False)
    if text:
        axes.text(
            *place,
            text,
            ha="center",
            va="center",
            size=7.5,
            zorder=3,
            rotation=90 * is_narrow,
            in_layout=False,
        )


def _cables(
    axes: Axes, source: Ints, target: Ints, places: Places, colour: str = style.GREY, alpha: float = 0.45
) -> None:
    """Draw one line between each pair of connected nodes, if both are in `places`."""
    shown = np.isin(source, list(places)) & np.isin(target, list(places))
    pairs = sorted(set(zip(source[shown].tolist(), target[shown].tolist(), strict=True)))
    axes.add_collection(
        LineCollection(
            [(places[a], places[b]) for a, b in pairs], colors=colour, linewidths=0.7, alpha=alpha, zorder=1
        )
    )


def _switched_rack(axes: Axes, cluster: Cluster, damaged: Bools) -> None:
    """Draw the first rack's GPUs in a row and its switches above them, with GPU 0's cables in blue."""
    wiring, settings = cluster.wiring, cluster.settings
    gpus = np.flatnonzero(wiring.gpus.owners == 0)[:144]
    all_switches = wiring.nodes[1]
    switches = all_switches.first + np.flatnonzero(all_switches.owners == 0)[:72]
    ports: dict[int, tuple[float, float]] = {}  # where cables meet each box
    in_a_tray = (settings.rack.gpus_per_tray if settings.rack else None, settings.scale_up.switches_per_tray)
    for y, (role, nodes, each) in enumerate(zip(("gpu", "switch"), (gpus, switches), in_a_tray, strict=True)):
        # Half a box's width is left between trays.
        places = np.arange(len(nodes)) + 0.5 * (np.arange(len(nodes)) // (each or len(nodes))) + 0.5
        width, is_narrow = 1 / (places[-1] + 0.5), len(nodes) > 20
        size = min(0.92 * width, 0.07), 0.24 if is_narrow else 0.14
        for k, (node, x) in enumerate(zip(nodes.tolist(), (places * width).tolist(), strict=True)):
            ports[node] = x, y + (0.5 - y) * size[1]
            is_named = not is_narrow or damaged[node] or k % (each or 4) == 0  # one in each tray, if crowded
            _box(axes, (x, y), size, f"{role}{k}" * bool(is_named), role, damaged[node], is_narrow)
    bundles = wiring.bundles
    up = (bundles.tier == SCALE_UP) & (bundles.source < cluster.gpus)
    _cables(axes, bundles.source[up], bundles.target[up], ports, alpha=0.25 if len(gpus) > 20 else 0.6)
    from_gpu0 = up & (bundles.source == 0)
    _cables(axes, bundles.source[from_gpu0], bundles.target[from_gpu0], ports, style.COLOURS[0], alpha=1)
    counts = sorted(set(bundles.link_count[from_gpu0].tolist()))
    rate = settings.scale_up.link_rate or 0.0
    axes.set(xlim=(-0.005, 1.005), ylim=(-0.15, 1.15))
    heading = "Scale-up, rack 0" + ", tray by tray" * any(in_a_tray) + ". The cables of gpu0 are blue"
    axes.set_title(
        f"{heading}\n"
        f"Each GPU has {' or '.join(map(str, counts))} x {rate * 8 / 1e9:g} Gb/s "
        f"to each of {counted(len(switches), 'switch')}: "
        f"{format_rate(rate * int(bundles.link_count[from_gpu0].sum()))}"
    )


def _pcie_server(axes: Axes, cluster: Cluster, damaged: Bools) -> None:
    """Draw the first server as a tree: a row of GPUs, their PCIe switches above, and the host on top."""
    wiring, up = cluster.wiring, cluster.settings.scale_up
    rows = [nodes for nodes in wiring.nodes if nodes.owner == "rack"]
    places: dict[int, tuple[float, float]] = {}
    for y, nodes in enumerate(rows):
        own = (nodes.first + np.flatnonzero(nodes.owners == 0)[:_MOST_GRAPH_NODES]).tolist()
        for k, node in enumerate(own):
            places[node] = ((k + 0.5) / len(own), float(y))
            size = (min(0.88 / len(own), 0.14), 0.2)
            _box(axes, places[node], size, f"{nodes.role}\n{k}" * (len(own) <= 16), nodes.role, damaged[node])
    inside = wiring.bundles.tier == SCALE_UP
    _cables(axes, wiring.bundles.source[inside], wiring.bundles.target[inside], places)
    axes.set(xlim=(0, 1), ylim=(-0.35, len(rows) - 0.65))
    to_host = f", and each switch {format_rate(up.host_rate or up.link_rate or 0)} to the host"
    axes.set_title(
        f"Scale-up, rack 0: PCIe\nEach GPU has {format_rate(up.link_rate or 0)}{to_host * (len(rows) > 2)}"
    )


def _graph(axes: Axes, cluster: Cluster, damaged: Bools) -> None:
    """Draw a full mesh as a circle, or an imported graph with connected nodes near each other."""
    import networkx as nx

    wiring, bundles = cluster.wiring, cluster.wiring.bundles
    cabled = (bundles.tier == SCALE_UP) & (bundles.link_count > 0)
    graph: nx.Graph[int] = nx.Graph()
    graph.add_node(0)
    graph.add_edges_from(zip(bundles.source[cabled].tolist(), bundles.target[cabled].tolist(), strict=True))
    near = graph.subgraph(list(nx.single_source_shortest_path_length(graph, 0))[:_MOST_GRAPH_NODES])
    angles = np.linspace(0, 2 * np.pi, len(near), endpoint=False)
    places = dict(
        zip(sorted(near), zip(np.sin(angles).tolist(), np.cos(angles).tolist(), strict=True), strict=True)
    )
    if cluster.topology.graph and len(near) > 2:
        places = {node: (float(x), float(y)) for node, (x, y) in nx.kamada_kawai_layout(near).items()}
    _cables(axes, bundles.source[cabled], bundles.target[cabled], places, alpha=0.7)
    one_way = wiring.links.bundle[wiring.links.reverse == np.arange(len(wiring.link_tier))]
    for a, b in zip(bundles.source[one_way].tolist(), bundles.target[one_way].tolist(), strict=True):
        if a in places and b in places:
            axes.annotate(
                "", places[b], places[a], arrowprops={"arrowstyle": "-|>", "color": style.GREY, "shrinkB": 14}
            )
    for node, place in places.items():
        name = wiring.node_name(node) if wiring.given_names else f"gpu{node}"
        role, edge = "gpu" if node < cluster.gpus else "switch", _DAMAGED if damaged[node] else style.GREY
        frame = {
            "boxstyle": "round" if role == "gpu" else "square",
            "fc": _FILLS[role],
            "ec": edge,
            "lw": 2.0 if damaged[node] else 0.6,
        }
        axes.text(
            *place,
            style.label(name, 14) if len(places) <= 80 else " ",
            ha="center",
            va="center",
            size=7.5,
            bbox=frame,
        )
    axes.set(xlim=(-1.15, 1.15), ylim=(-1.15, 1.15))
    if not cluster.topology.graph:
        axes.set_title(
            "Scale-up, rack 0: a full mesh\n"
            f"Each pair has one link of {format_rate(cluster.settings.scale_up.link_rate or 0)}"
        )
    else:
        shown = f"; the {len(near)} nodes nearest GPU 0 are shown" if len(near) < wiring.node_count else ""
        axes.set_title(f"GPUs are round and blue, switches square and yellow{shown}")


def _plane(axes: Axes, cluster: Cluster, damaged: Bools) -> None:
    """Draw the first scale-out plane: a row of racks, and above it a row for each tier of switches."""
    wiring, out = cluster.wiring, cluster.settings.scale_out
    assert out is not None
    # A whole rack is drawn as one box, which is identified by the node number of its first GPU.
    first_gpu = np.flatnonzero(wiring.gpus.numbers == 0)
    box_of = np.concatenate((first_gpu[wiring.gpus.owners], np.arange(cluster.gpus, wiring.node_count)))
    box_damaged = sum_by(box_of, damaged.astype(np.float64), wiring.node_count) > 0
    rows = [("rack", first_gpu)] + [
        (n.role, n.first + np.flatnonzero(n.owners == 0)) for n in wiring.nodes if n.owner == "plane"
    ]
    places: dict[int, tuple[float, float]] = {}
    for y, (role, nodes) in enumerate(rows):
        numbers: list[int | None] = list(range(len(nodes)))
        if len(nodes) > _MOST_IN_A_ROW:
            numbers = [*numbers[: _MOST_IN_A_ROW - 3], None, *numbers[-2:]]
        for k, number in enumerate(numbers):
            place = ((k + 0.5) * _MOST_IN_A_ROW / len(numbers), float(y))
            if number is None:
                axes.text(*place, ". . .", ha="center", va="center")
                continue
            places[int(nodes[number])] = place
            _box(axes, place, (0.88, 0.1 * len(rows)), f"{role}\n{number}", role, box_damaged[nodes[number]])
        axes.text(-0.15, y, f"{len(nodes):,}\nin all", ha="right", va="center", weight="bold")
    bundles = wiring.bundles
    cabled = (bundles.tier >= NIC) & (bundles.link_count > 0) & (bundles.source < bundles.target)
    source, target = box_of[bundles.source[cabled]], box_of[bundles.target[cabled]]
    _cables(axes, source, target, places)
    if out.design == "dragonfly":
        _arcs(axes, source, target, {node: place for node, place in places.items() if node >= cluster.gpus})
    axes.set(
        xlim=(-0.9, _MOST_IN_A_ROW + 0.1),
        ylim=(-0.35, len(rows) - (0.1 if out.design == "dragonfly" else 0.65)),
    )
    ratios = ", ".join(f"{ratio:g}:1" for ratio in out.oversubscription)
    users = "Each GPU has" if out.gpus_per_nic == 1 else f"Every {out.gpus_per_nic} GPUs share"
    axes.set_title(
        f"Scale-out, plane 0 of {out.plane_count}: {out.design}, {ratios}\n"
        f"{users} {out.nics_per_gpu} x {out.nic_rate * 8 / 1e9:g} Gb/s; "
        f"switches have {out.switch_ports} ports"
    )


def _arcs(axes: Axes, source: Ints, target: Ints, places: Places) -> None:
    """Draw the cables between switches in the same row as arcs, since straight lines would overlap."""
    shown = np.isin(source, list(places)) & np.isin(target, list(places))
    angle = np.linspace(0, np.pi, 30)
    for a, b in zip(source[shown].tolist(), target[shown].tolist(), strict=True):
        (left, y), (right, _) = places[a], places[b]
        x = (left + right) / 2 + (right - left) / 2 * np.cos(angle)
        axes.plot(
            x, y + (right - left) / 12 * np.sin(angle), color=style.GREY, linewidth=0.7, alpha=0.5, zorder=1
        )
