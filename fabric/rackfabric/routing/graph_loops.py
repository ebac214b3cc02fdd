"""The compiled loops of routing on a general graph. Edges are sorted by source; `first_out` indexes them."""

import numpy as np

from rackfabric.base.arrays import Floats, Ints
from rackfabric.base.compiled import compiled


@compiled
def shortest_paths(
    goal: int,
    first_out: Ints,
    first_in: Ints,
    incoming: Ints,
    source: Ints,
    target: Ints,
    weight: Floats,
    edge_latency_s: Floats,
) -> tuple[Ints, Floats, Floats, Floats]:
    """Return the nodes nearest `goal` first, each edge's share, and each node's width and latency.

    A node weighs each next hop by the lesser of its edge and what that hop can carry onward. "Onward"
    ends at the node's funnel, the first node that all its paths pass (its post-dominator): what lies
    beyond is the same for every choice, and counting it would hide the differences before it.
    """
    nodes = len(first_out) - 1
    order = np.empty(nodes, np.int64)
    hops = np.full(nodes, -1, np.int64)
    funnel = np.zeros(nodes, np.int64)
    to_funnel, width, latency_s = np.zeros(nodes), np.zeros(nodes), np.zeros(nodes)
    share = np.zeros(len(weight))
    order[0], hops[goal], width[goal] = goal, 0, np.inf
    done, found = 0, 1
    while done < found:
        node = order[done]
        done += 1
        for k in range(first_in[node], first_in[node + 1]):
            edge = incoming[k]
            if weight[edge] > 0 and hops[source[edge]] < 0:
                hops[source[edge]] = hops[node] + 1
                order[found] = source[edge]
                found += 1
        if node == goal:
            continue

        meet = -1
        for edge in range(first_out[node], first_out[node + 1]):
            step = target[edge]
            if weight[edge] > 0 and hops[step] == hops[node] - 1:
                share[edge] = weight[edge]
                latency_s[node] = max(latency_s[node], edge_latency_s[edge] + latency_s[step])
                if meet < 0:
                    meet = step
                while meet != step:
                    if hops[meet] >= hops[step]:
                        meet = funnel[meet]
                    else:
                        step = funnel[step]
        for edge in range(first_out[node], first_out[node + 1]):
            step = target[edge]
            while share[edge] > 0 and step != meet:
                share[edge] = min(share[edge], to_funnel[step])
                step = funnel[step]
            to_funnel[node] += share[edge]
        for edge in range(first_out[node], first_out[node + 1]):
            share[edge] /= to_funnel[node]
        funnel[node] = meet
        width[node] = min(to_funnel[node], width[meet])
    return order[:found], share, width, latency_s


@compiled
def push(
    order: Ints, share: Floats, first_out: Ints, target: Ints, start: Ints, amount: Floats, runs: Ints
) -> tuple[Ints, Ints, Floats]:
    """Send each run of amounts from its start nodes to the goal; return (run, edge, load) entries."""
    held = np.zeros(len(first_out) - 1)
    runs_out, edges_out, loads_out = [0], [0], [0.0]  # the first entry only tells numba the types
    for run in range(len(runs) - 1):
        for k in range(runs[run], runs[run + 1]):
            held[start[k]] += amount[k]
        for place in range(len(order) - 1, 0, -1):
            node = order[place]
            if held[node] > 0:
                for edge in range(first_out[node], first_out[node + 1]):
                    if share[edge] > 0:
                        held[target[edge]] += held[node] * share[edge]
                        runs_out.append(run)
                        edges_out.append(edge)
                        loads_out.append(held[node] * share[edge])
                held[node] = 0
    return np.array(runs_out)[1:], np.array(edges_out)[1:], np.array(loads_out)[1:]


@compiled
def choose(share: Floats, first_out: Ints, nodes: Ints, draws: Floats) -> Ints:
    """Return one next edge for each node, with the odds of the shares."""
    chosen = np.empty(len(nodes), np.int64)
    for k in range(len(nodes)):
        left = draws[k]
        for edge in range(first_out[nodes[k]], first_out[nodes[k] + 1]):
            if share[edge] > 0 and left >= 0:
                chosen[k] = edge
                left -= share[edge]
    return chosen
