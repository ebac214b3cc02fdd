"""Routing on any graph: hop by hop over shortest paths, one destination at a time."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from rackfabric.base import progress
from rackfabric.base.arrays import Bools, Floats, Ints, offsets
from rackfabric.routing import graph_loops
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
        # A switch with no such way, as one spine has none to another, takes any.
        return self._shortest(goal, weight * (allowed | (paths.width[self._source] == 0)))

    def _up_then_down(self, goal: int, level: Ints, works: Bools) -> Bools:
        """Tell which bundles to use: down from every switch that has the goal below it, and else not down."""
        goes_down, is_above = level[self._source] > level[self._target], np.arange(len(level)) == goal
        for _ in range(int(level.max() - level[goal])):
            is_above[self._source[works & goes_down & is_above[self._target]]] = True
        return np.where(is_above[self._source], goes_down & is_above[self._target], ~goes_down)

    def _shortest(self, goal: int, weight: Floats) -> _ShortestPaths:
        return _ShortestPaths(
            *graph_loops.shortest_paths(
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
            run, bundle, load = graph_loops.push(
                paths.order, paths.share, self._first_out, self._target, source, amount, runs
            )
            recorder.add(first + bundle, load, transfers.flow[index[run]])

    def pin(self, transfers: Transfers, hashes: Hashes, recorder: LoadRecorder) -> None:
        for paths, first, index, node in self._by_target(transfers):
            salted = hashes[index]
            while len(index):
                salted = rehash(salted, node)
                bundle = graph_loops.choose(paths.share, self._first_out, node, uniform(salted))
                link = self._resources.pick_link(first + bundle, uniform(rehash(salted, self.graph.nodes)))
                recorder.add(link, transfers.amount[index], transfers.flow[index])
                under_way = self._target[bundle] != paths.order[0]
                index, salted, node = index[under_way], salted[under_way], self._target[bundle[under_way]]
