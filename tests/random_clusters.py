"""Small seeded clusters of every design, with random faults. Switches are small so that tiers appear."""

from contextlib import suppress
from functools import cache

import networkx as nx
import numpy as np

from rackfabric.base.errors import InputError
from rackfabric.topology.cluster import load_cluster
from rackfabric.topology.presets import read_topology

DESIGNS = ("rail-optimized", "fat-tree", "rail-only", "dragonfly")


@cache
def helios():
    """Helios with tuned software, which has every algorithm and way of relaying."""
    return read_topology("helios").overridden({"library.software": "tuned"})


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def random_settings(rng, design):
    """Return settings of a design, which may or may not fit its switches."""
    gpus, racks, nics, breakout = pick(rng, 1, 2, 3, 4, 4, 6), int(rng.integers(2, 9)), *rng.integers(1, 3, 2)
    settings = {
        "racks": racks,
        "rack.gpus": gpus,
        "rack.gpus_per_tray": 2,
        "scale_out.design": design,
        "scale_out.nics_per_gpu": int(nics),
        "scale_out.breakout": int(breakout),
        "scale_out.planes": int(pick(rng, 1, nics, nics * breakout)),
        "scale_out.switch_ports": pick(rng, 4, 5, 6, 8, 8, 12, 32),
        "scale_out.oversubscription": pick(rng, "1:1", "1:1", "1:1", "2:1", "3:1", "1:1,2:1", "3:2,3:1"),
    }
    if rng.random() < 0.4:
        settings["scale_up.design"] = "mesh"
    else:
        switches = int(rng.integers(1, 4))
        settings["scale_up.switches"] = switches
        settings["scale_up.links_per_switch"] = rng.integers(1, 3, switches).tolist()
    if rng.random() < 0.2:
        settings["scale_out.pods"] = int(rng.integers(1, 4))
    if rng.random() < 0.2 and design != "dragonfly":
        settings["scale_out.tiers"] = int(rng.integers(1, 4))
    if rng.random() < 0.25:
        settings["rack.populated"] = rng.integers(1, gpus + 1, racks).tolist()
    elif rng.random() < 0.25:
        settings["vpods.a"] = rng.choice(racks * gpus, racks * gpus // 2, replace=False).tolist()
    return settings


def random_design(rng, design, **fixed):
    while True:
        with suppress(InputError):
            return load_cluster(helios(), settings=random_settings(rng, design) | fixed, seed=3)


def random_graph(rng):
    """Return a multigraph of GPUs and switches, perhaps with one-way links, and perhaps not connected."""
    gpus, switches = int(rng.integers(2, 9)), int(rng.integers(5))
    graph = pick(rng, nx.MultiGraph, nx.MultiDiGraph)()
    graph.add_nodes_from((f"g{i}" for i in range(gpus)), kind="gpu")
    graph.add_nodes_from((f"s{i}" for i in range(switches)), kind="switch")
    for _ in range(len(graph) * (4 if graph.is_directed() else 2)):
        graph.add_edge(
            *rng.choice(list(graph), 2, replace=False).tolist(), bandwidth=f"{rng.integers(1, 9)} GB/s"
        )
    return graph


def random_routing(rng, scale_out=True):
    routing = {"routing.scale_up": pick(rng, "topology-aware", "even", "hashed")}
    if scale_out:
        routing["routing.scale_out"] = pick(rng, "spray", "spray", "even", "ecmp")
        routing["routing.relay"] = pick(rng, "needed", "needed", "needed", "never")
        if routing["routing.scale_out"] == "ecmp":
            routing["routing.connections"] = pick(rng, 1, 3)
    return routing


def with_random_faults(cluster, rng):
    """Fail and slow down some links, switches and NICs, from hardly any to about half."""
    parts = ["scale-up-links", "scale-out-links", "scale-out-links", "rack*/gpu*/nic*", "rack*/switch*"]
    parts += ["plane*/leaf*", "plane*/spine*", "plane*/core*", "rack*/gpu*", "s*"]
    for name in rng.choice(parts, rng.integers(5)).tolist():
        with suppress(InputError):  # not every design has every part
            cluster = cluster.damaged([f"{name}@{pick(rng, '1', '1', '2', '10%', '25%', '50%')}"])
    for name in parts[:2]:
        with suppress(InputError):
            cluster = cluster.damaged(degrade={f"{name}@30%": 0.5, f"{name.upper()}@1": 0.3})
    return cluster


def random_cluster(seed):
    """Return a damaged cluster under random routing policies. Every fifth is an imported graph."""
    rng = np.random.default_rng(seed)
    if seed % 5 == 4:
        cluster = load_cluster(random_graph(rng), settings=random_routing(rng, scale_out=False))
    else:
        cluster = random_design(rng, DESIGNS[seed % 5], **random_routing(rng))
    return with_random_faults(cluster, rng)
