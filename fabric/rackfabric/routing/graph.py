"""Routing on any graph: hop by hop over shortest paths, one destination at a time.

Importing this imports numba. In the compiled loops edges are sorted by source, and `first_out` indexes them.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from rackfabric.base import progress
from rackfabric.base.arrays import Bools, Floats, Ints, offsets
from rackfabric.base.compiled import compiled
from rackfabric.routing.recorder import Hashes, LoadRecorder, Transfers, rehash, uniform
from rackfabric.routing.resources import Resources
from rackfabric.topology.wiring import Graph

_PATHS_MEMORY_BYTES = 256e6


class _ShortestPaths(NamedTuple):
    order: Ints  # nodes that reach the destination, nearest first
    share: Floats  # of what a node forwards, for each of its bundles
    width: Floats
    latency_s: Floats


class GraphFabric:
    """A `Fabric` between any two nodes of one copy of a graph."""

    def __init__(self, graph: Graph, resources: Resources) -> None:
        self.graph, self._resources = graph, resources
        own = slice(graph.first_bundle, graph.first_bundle + graph.bundles)
        bundles = resources.wiring.bundles
        self._source, self._target = (
            end[own].astype(np.int64) - graph.first_node for end in (bundles.source, bundles.target)
        )
        self._latency_s = bundles.latency_s[own]
        self._first_out = offsets(np.bincount(self._source, minlength=graph.nodes))
        self._first_in = offsets(np.bincount(self._target, minlength=graph.nodes))
        self._incoming = np.argsort(self._target, kind="stable")
        # Rows are filled on demand, and a page of zeros that is never written takes no memory.
        self._measures = np.zeros((2, graph.copies * graph.nodes, graph.nodes))
        self._measured = np.zeros(graph.copies * graph.nodes, np.bool_)
        self._paths_to = lru_cache(int(_PATHS_MEMORY_BYTES / (8 * graph.bundles + 24 * graph.nodes)))(
            self._find_paths_to
        )

    def _first_bundle(self, target: int) -> int:
        return self.graph.first_bundle + target // self.graph.nodes * self.graph.bundles

    def _find_paths_to(self, target: int) -> _ShortestPaths:
        first = self._first_bundle(target)
        weight = self._resources.weight[first : first + self.graph.bundles]
        goal = target % self.graph.nodes
        if self.graph.level is None:
            return self._shortest(goal, weight)
        allowed = self._up_then_down(goal, self.graph.level, weight > 0)
        paths = self._shortest(goal, weight * allowed)
        if len(paths.order) == self.graph.nodes:
            return paths
        # A switch with no up-down path, as one spine has none to another, takes any shortest path.
        return self._shortest(goal, weight * (allowed | (paths.width[self._source] == 0)))

    def _up_then_down(self, goal: int, level: Ints, works: Bools) -> Bools:
        """Tell which bundles up-down routing allows: down if the goal is below, and else not down."""
        goes_down, is_above = level[self._source] > level[self._target], np.arange(len(level)) == goal
        for _ in range(int(level.max() - level[goal])):
            is_above[self._source[works & goes_down & is_above[self._target]]] = True
        return np.where(is_above[self._source], goes_down & is_above[self._target], ~goes_down)

    def _shortest(self, goal: int, weight: Floats) -> _ShortestPaths:
        return _ShortestPaths(
            *_shortest_paths(
                goal,
                self._first_out,
                self._first_in,
                self._incoming,
                self._source,
                self._target,
                weight,
                self._latency_s,
            )
        )

    def _measure(self, which: int, source: Ints, target: Ints) -> Floats:
        source, target = source - self.graph.first_node, target - self.graph.first_node
        new = np.unique(target[~self._measured[target]])
        for done, node in enumerate(new.tolist()):
            progress.detail("finding paths", done, len(new))
            self._measures[:, node] = self._paths_to(node)[2:]
            self._measured[node] = True
        measures: Floats = self._measures[which]
        return measures[target, source % self.graph.nodes]

    def width(self, source: Ints, target: Ints) -> Floats:
        return self._measure(0, source, target)

    def latency_s(self, source: Ints, target: Ints) -> Floats:
        return self._measure(1, source, target)

    def _by_target(self, transfers: Transfers) -> Iterator[tuple[_ShortestPaths, int, Ints, Ints]]:
        """For each destination, yield its paths, its copy's first bundle, its transfers and sources."""
        order = np.argsort(transfers.target, kind="stable")
        targets, first = np.unique(transfers.target[order] - self.graph.first_node, return_index=True)
        source = (transfers.source.astype(np.int64) - self.graph.first_node) % self.graph.nodes
        for done, (target, index) in enumerate(
            zip(targets.tolist(), np.split(order, first[1:]), strict=False)
        ):
            progress.detail("routing", done, len(targets))
            yield self._paths_to(target), self._first_bundle(target), index, source[index]

    def spread(self, transfers: Transfers, recorder: LoadRecorder) -> None:
        for paths, first, index, source in self._by_target(transfers):
            amount = transfers.amount[index]
            # Summed loads need one pass from all sources at once; columns need one for each.
            runs = np.array([0, len(index)]) if recorder.summed else np.arange(len(index) + 1)
            run, bundle, load = _push(
                paths.order, paths.share, self._first_out, self._target, source, amount, runs
            )
            recorder.add(first + bundle, load, transfers.flow[index[run]])

    def pin(self, transfers: Transfers, hashes: Hashes, recorder: LoadRecorder) -> None:
        for paths, first, index, node in self._by_target(transfers):
            salted = hashes[index]
            while len(index):
                salted = rehash(salted, node)
                bundle = _choose_edges(paths.share, self._first_out, node, uniform(salted))
                link = self._resources.pick_link(first + bundle, uniform(rehash(salted, self.graph.nodes)))
                recorder.add(link, transfers.amount[index], transfers.flow[index])
                not_there = self._target[bundle] != paths.order[0]
                index, salted, node = index[not_there], salted[not_there], self._target[bundle[not_there]]


@compiled
def _shortest_paths(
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
    ends at the node's post-dominator, the first node that all its paths pass. What lies
    beyond is the same for every choice, and counting it would hide the differences before it.
    """
    nodes = len(first_out) - 1
    order = np.empty(nodes, np.int64)
    hops = np.full(nodes, -1, np.int64)
    dominator = np.zeros(nodes, np.int64)
    to_dominator, width, latency_s = np.zeros(nodes), np.zeros(nodes), np.zeros(nodes)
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
                        meet = dominator[meet]
                    else:
                        step = dominator[step]
        for edge in range(first_out[node], first_out[node + 1]):
            step = target[edge]
            while share[edge] > 0 and step != meet:
                share[edge] = min(share[edge], to_dominator[step])
                step = dominator[step]
            to_dominator[node] += share[edge]
        for edge in range(first_out[node], first_out[node + 1]):
            share[edge] /= to_dominator[node]
        dominator[node] = meet
        width[node] = min(to_dominator[node], width[meet])
    return order[:found], share, width, latency_s


@compiled
def _push(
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
def _choose_edges(share: Floats, first_out: Ints, nodes: Ints, draws: Floats) -> Ints:
    """Return one next edge for each node, with its share as its probability."""
    chosen = np.empty(len(nodes), np.int64)
    for k in range(len(nodes)):
        left = draws[k]
        for edge in range(first_out[nodes[k]], first_out[nodes[k] + 1]):
            if share[edge] > 0 and left >= 0:
                chosen[k] = edge
                left -= share[edge]
    return chosen
