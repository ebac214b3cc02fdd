"""Which GPUs can reach which, worked out from the public graph alone."""

import numpy as np

_LEVEL = {"gpu": 0, "nic": 0.5, "leaf": 1, "spine": 2, "core": 3}


def _closure(joined):
    reach = joined | np.eye(len(joined), dtype=bool)
    for _ in range(len(joined).bit_length()):
        reach = reach @ reach
    return reach


def possible(cluster):
    """Return GPUs x GPUs of the pairs that have a way, by the rules of the manual."""
    graph, gpus = cluster.graph, cluster.gpus
    number = {name: i for i, name in enumerate(graph)}
    inside, upward = np.zeros((2, len(graph), len(graph)), bool)
    for a, b, tier in graph.edges(data="tier"):
        if tier == "scale-up":
            inside[number[a], number[b]] = True
        elif _LEVEL[graph.nodes[a]["role"]] <= _LEVEL[graph.nodes[b]["role"]]:
            upward[number[a], number[b]] = True
    if cluster.settings.rack is None:
        return _closure(inside)[:gpus, :gpus]
    up = inside[:gpus, :gpus] | inside[:gpus, gpus:] @ _closure(inside[gpus:, gpus:]) @ inside[gpus:, :gpus]
    up &= cluster.domain[:, None] == cluster.domain
    above = _closure(upward)[:gpus, gpus:]
    out = above @ above.T
    if cluster.settings.scale_out.design == "rail-only":
        slot = np.array([int(name.partition("/gpu")[2]) for name in list(graph)[:gpus]])
        slot //= cluster.settings.scale_out.gpus_per_nic
        out &= slot[:, None] == slot
    if cluster.settings.routing.relay == "never":
        return up | out
    return _closure(up) | _closure(up) @ out @ _closure(up)
