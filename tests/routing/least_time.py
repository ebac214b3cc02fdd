"""The least time for some traffic, by a linear program on the cluster's public graph.

It shares no code with the router. A transfer may be relayed by any GPUs of its two racks. Between racks it
leaves by one NIC and enters by one, and in between it goes up a Clos and then down, or anywhere in a
dragonfly. A transfer inside a rack stays on scale-up.
"""

from collections import defaultdict

import numpy as np
from scipy.optimize import linprog
from scipy.sparse import coo_array

LEVEL = {"gpu": 0, "leaf": 1, "spine": 2, "core": 3}


def arcs_of(cluster, gpus):
    """Return (from, to, link) arcs between states of nodes, and each link's rate."""
    graph = cluster.graph
    rail_only = cluster.settings.scale_out.design == "rail-only"
    rate, tiers = defaultdict(float), {}
    for a, b, data in graph.edges(data=True):
        if all(graph.nodes[end]["kind"] == "switch" or end in gpus for end in (a, b)):
            rate[a, b] += data["bytes_per_s"]
            tiers[a, b] = data["tier"]
    at_leaves = {end for (end, _), tier in tiers.items() if tier == "nic" and end.startswith("rack")}
    rails = (
        {end.split("/")[1] for end in at_leaves} if rail_only and "spine" not in str(list(graph)) else {""}
    )
    arcs = []
    for (a, b), tier in tiers.items():
        if tier == "scale-up":
            arcs += [((a, side), (b, side), (a, b)) for side in ("sending", "receiving")]
        elif tier == "pcie":  # between a GPU and a NIC that it shares
            side = "sending" if a in gpus else "receiving"
            arcs.append(((a, side), (b, side), (a, b)))
        elif tier == "nic":
            rail = "" if rails == {""} else (a if a in at_leaves else b).split("/")[1]
            ends = (
                ((a, "sending"), (b, "up" + rail))
                if a in at_leaves
                else ((a, "down" + rail), (b, "receiving"))
            )
            arcs.append((*ends, (a, b)))
        else:
            way = "up" if LEVEL[graph.nodes[a]["role"]] <= LEVEL[graph.nodes[b]["role"]] else "down"
            arcs.append(((a, way), (b, way), (a, b)))
    if cluster.settings.scale_up.design == "pcie":  # The way to and from the NICs is over the GPU's own link.
        switch = {a: b for (a, b), tier in tiers.items() if tier == "scale-up" and a in gpus}
        arcs = [
            arc
            if tiers[arc[2]] == "scale-up"
            else (*((end[0], "NIC " + end[1]) if end[0] in gpus else end for end in arc[:2]), arc[2])
            for arc in arcs
        ]
        for gpu, own in switch.items():
            arcs.append(((gpu, "sending"), (gpu, "NIC sending"), (gpu, own)))
            arcs.append(((gpu, "NIC receiving"), (gpu, "receiving"), (own, gpu)))
    for node, data in graph.nodes(data=True):
        if data["role"] in ("leaf", "spine", "core"):
            arcs += [((node, "up" + rail), (node, "down" + rail), None) for rail in rails]
    return arcs, rate


def least_time_s(cluster, sent_bytes, ranks=None):
    """Return the least time for a matrix of bytes between `ranks`, which alone relay; None if cut."""
    names = [name for name, kind in cluster.graph.nodes(data="kind") if kind == "gpu"]
    names = names if ranks is None else [names[rank] for rank in ranks]
    arcs, rate = arcs_of(cluster, set(names))
    state, link = defaultdict(lambda: len(state)), {key: row for row, key in enumerate(rate)}
    for name in names:
        state[name, "sending"], state[name, "receiving"]
    tail, head = (np.array([state[arc[end]] for arc in arcs]) for end in (0, 1))
    real = np.array([arc[2] is not None for arc in arcs])
    row = np.array([link[arc[2]] for arc in arcs if arc[2]])

    # One flow for each receiver. Bytes and rates are scaled to about 1.
    unit_bytes, unit_rate = sent_bytes.max(), max(rate.values())
    receivers = np.flatnonzero(sent_bytes.any(axis=0))
    supply = np.zeros((len(receivers), len(state)))
    for k, receiver in enumerate(receivers):
        for sender in np.flatnonzero(sent_bytes[:, receiver]):
            near = names[sender].split("/")[0] == names[receiver].split("/")[0]
            supply[k, state[names[sender], "receiving" if near else "sending"]] += sent_bytes[
                sender, receiver
            ]
            supply[k, state[names[receiver], "receiving"]] -= sent_bytes[sender, receiver]
    flow = np.arange(len(receivers))[:, None]
    column = flow * len(arcs) + np.arange(len(arcs))
    time = column.size
    conserved = coo_array(
        (
            np.repeat([1.0, -1.0], time),
            (np.append(flow * len(state) + tail, flow * len(state) + head), np.tile(column.ravel(), 2)),
        ),
        shape=(supply.size, time + 1),
    )
    within_rate = coo_array(
        (
            np.append(np.ones(len(receivers) * len(row)), -np.array(list(rate.values())) / unit_rate),
            (
                np.append(np.tile(row, len(receivers)), np.arange(len(rate))),
                np.append(column[:, real], np.full(len(rate), time)),
            ),
        ),
        shape=(len(rate), time + 1),
    )
    cost = np.arange(time + 1) == time
    answer = linprog(cost, within_rate, np.zeros(len(rate)), conserved, supply.ravel() / unit_bytes)
    return answer.fun * unit_bytes / unit_rate if answer.success else None
