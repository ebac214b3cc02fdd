"""Split a pool's groups into sets that faults and other jobs disturb in the same way.

Groups do not wait for each other, so each set is simulated once for all its groups, at its own pace.
A fault or a job adds its *mark*, which is a hash, to the GPUs and switches that it touches. A GPU also takes
the marks of the switches above it. Groups whose GPUs have the same marks form a set.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from rackfabric.base.arrays import Bools, Floats, Ints, sum_by
from rackfabric.jobs.job import JobSite
from rackfabric.routing.recorder import rehash
from rackfabric.topology.wiring import SCALE_UP, Wiring
from rackfabric.workloads.serving.replicas import ReplicaGroups


class GroupSets(NamedTuple):
    """`sets[set_of[group]]` holds a group. Each stage of a pipeline counts as a group."""

    sets: Sequence[ReplicaGroups]
    set_of: list[int]


class _Hierarchy(NamedTuple):
    """Each node's level is its distance from the GPUs. A hop's two rows are the ends of some bundles."""

    level: Ints
    hops: list[Ints]  # from the GPUs up: the bundles within a level, and then those to the next
    has_uplinks: Bools  # whether traffic competes for a node's links to other switches


def split_by_disturbance(pool: ReplicaGroups, site: JobSite, sends_caches: bool) -> GroupSets:
    stages = pool.layout.pp
    groups = pool.ranks.reshape(-1, pool.layout.pipeline_gpus)
    if len(groups) > 1 and (site.cluster.faults or site.faults or site.other_jobs_gpus):
        marks = _gpu_marks(site, uses_scale_out=sends_caches or pool.crosses_domains)
        signature = _scrambled(marks[site.gpus[groups]]).sum(axis=1)
        _, first, kind = np.unique(signature, return_index=True, return_inverse=True)
        if len(first) > 1:
            number = np.argsort(np.argsort(first))[kind]  # in the order of each set's first group
            sets = [replace(pool, ranks=groups[number == n].ravel()) for n in range(len(first))]
            return GroupSets(sets, np.repeat(number, stages).tolist())
    return GroupSets([pool], [0] * (len(groups) * stages))  # The same object keeps its cached routes.


def _gpu_marks(site: JobSite, uses_scale_out: bool) -> Floats:
    cluster, wiring = site.cluster, site.cluster.wiring
    level, hops, has_uplinks = wiring.shared(
        ("hierarchy", uses_scale_out), partial(_hierarchy, wiring, uses_scale_out)
    )
    faults, bundles, nodes = (*cluster.faults, *site.faults), wiring.bundles, wiring.node_count
    own_marks = iter(_scrambled(np.arange(1.0, len(faults) + len(site.other_jobs_gpus) + 1)))

    marks = np.zeros(nodes)
    for gpus in site.other_jobs_gpus:
        marks[gpus] += next(own_marks)
    for lower, upper in hops:
        marks += _scrambled(sum_by(upper, marks[lower], nodes)) * has_uplinks

    for fault, mark in zip(faults, own_marks, strict=True):
        bundle = wiring.links.bundle[fault.parts.links]
        if not uses_scale_out:
            bundle = bundle[bundles.tier[bundle] == SCALE_UP]
        source, target = bundles.source[bundle], bundles.target[bundle]
        np.add.at(marks, np.concatenate((fault.parts.gpus, source[level[source] <= level[target]])), mark)
    for lower, upper in reversed(hops):
        marks += _scrambled(sum_by(lower, marks[upper], nodes))

    marks = marks[: cluster.gpus]
    if uses_scale_out:  # A GPU may send through another's NICs, and relay for any in its domain.
        holder = wiring.nic_holder(np.arange(cluster.gpus))
        for sharing in (holder, cluster.domain):
            marks = marks + _scrambled(sum_by(sharing, marks, 0))[sharing]
    return marks


def _hierarchy(wiring: Wiring, uses_scale_out: bool) -> _Hierarchy:
    ends = np.stack((wiring.bundles.source, wiring.bundles.target))
    if not uses_scale_out:
        ends = ends[:, wiring.bundles.tier == SCALE_UP]
    level, hops = np.full(wiring.node_count, wiring.node_count), list[Ints]()
    level[: len(wiring.gpus)] = 0
    while (leaving := ends[:, level[ends[0]] == len(hops) // 2]).size:
        now = len(hops) // 2
        hops += [leaving[:, level[leaving[1]] == now], leaving[:, level[leaving[1]] > now]]
        level[hops[-1][1]] = now + 1
    has_uplinks = np.zeros(wiring.node_count, np.bool_)
    has_uplinks[ends[0, level[ends[0]] <= level[ends[1]]]] = True
    return _Hierarchy(level, [hop for hop in hops if hop.size], has_uplinks)


def _scrambled(marks: Floats) -> Floats:
    """Return a new mark for each but 0. Marks are whole numbers below 2**28, so that their sums are exact."""
    return np.where(marks > 0, 1.0 + (rehash(marks.astype(np.uint64), 0) >> np.uint64(37)), 0.0)
