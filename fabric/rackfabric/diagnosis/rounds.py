"""Derive the acceptance tests from a cluster's wiring: which GPUs run what, and which runs go at once.

Every part is in two tests with different partners, so that a slow one can be told from its partner.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from rackfabric.base.arrays import Ints
from rackfabric.calibration.tiers import Tiers
from rackfabric.diagnosis.commands import SIZE_BYTES

_T = TypeVar("_T")
_FEWEST_NEIGHBOURS = 3  # Two hosts alone cannot be told apart.
_LONGEST_RING = 64  # hosts; on a longer ring the latency counts


@dataclass(frozen=True)
class Round:
    """Runs that go at once. Each lists its GPUs by rank, and rank r of a run is in its group r % `split`.

    Rounds of one `stage` go at once too. They differ in the size of their runs, which their `suffix` tells.
    Runs that would slow one another are divided into parts, from 1, which go in turn.
    """

    base_name: str
    tier: str
    scale: str
    collective: str
    runs: Sequence[Ints]
    split: int = 1
    size_bytes: int = SIZE_BYTES
    suffix: str = ""
    part: int = 0

    @property
    def name(self) -> str:
        return self.base_name + self.suffix + (f"-part-{self.part}" if self.part else "")

    @property
    def stage(self) -> str:
        return replace(self, suffix="").name

    @property
    def groups(self) -> list[list[int]]:
        """Each group's ranks, where the ranks are on `members` in order."""
        groups, ranks = self.members.shape
        return [list(range(group * ranks, (group + 1) * ranks)) for group in range(groups)]

    @property
    def members(self) -> Ints:
        """Groups x ranks of the GPUs of all runs, which must be equally large."""
        runs = np.array(self.runs)
        return runs.reshape(len(runs), -1, self.split).swapaxes(1, 2).reshape(len(runs) * self.split, -1)


def rounds_of(tiers: Tiers) -> Iterator[Round]:
    """Yield the rounds from the scale-up links to the whole cluster. A round's runs are all of one shape."""
    cluster = tiers.cluster
    domains = _grouped(np.arange(cluster.gpus), cluster.domain)
    if 1 < tiers.host_gpus < len(domains[0]):
        hosts = _grouped(np.arange(cluster.gpus), tiers.hosts.of_gpu)
        yield from _by_shape(Round("trays", "scale-up", "one host", "all-to-all", hosts))
    for collective in ("all-reduce", "all-to-all"):
        scale_up = Round(f"scale-up-{collective}", "scale-up", "one domain", collective, domains)
        yield from _by_shape(scale_up)
    if cluster.racks > 1:
        yield from _nic_rounds(tiers)
        yield from _rail_rounds(tiers)
        yield from _spine_rounds(tiers)
        for collective in ("all-reduce", "all-to-all"):
            yield Round(f"whole-{collective}", "all", "all", collective, [np.arange(cluster.gpus)])


def _nic_rounds(tiers: Tiers) -> Iterator[Round]:
    """Pair the hosts. Each GPU exchanges with the same GPU of the other host, so only NICs carry it."""
    hosts = tiers.hosts
    # Neighbours have the same place in their racks, and so equally many GPUs.
    neighbours = [hosts.of_gpu[gpus].tolist() for gpus in _neighbours(tiers, hosts.first_gpu)]
    for turn in (0, 1):
        pairs = [pair for group in neighbours for pair in _pairs(group, turn)]
        runs = [hosts.gpus_of(np.array(pair)) for pair in pairs]
        yield from _by_shape(Round(f"nics-{turn + 1}", "nic", "a pair", "all-reduce", runs), in_pairs=True)


def _rail_rounds(tiers: Tiers) -> Iterator[Round]:
    """Run a ring over the same GPU of each host under a leaf. With the pairs, that singles out a NIC."""
    rails = _neighbours(tiers, np.unique(tiers.holder))
    runs = [ring for rail in rails for ring in np.array_split(rail, -(-len(rail) // _LONGEST_RING))]
    yield from _by_shape(Round("rails", "rail", "a leaf", "all-reduce", runs))


def _spine_rounds(tiers: Tiers) -> Iterator[Round]:
    """Pair the leaves. Every NIC under one exchanges with a NIC under the other, which fills the uplinks."""
    holders = np.unique(tiers.holder)
    holders = holders[tiers.uplinks[tiers.leaf[holders]] > 0]
    # Leaves of different rails may have no path between them.
    joined = [_grouped(own, tiers.leaf[own]) for own in _grouped(holders, tiers.wiring.rail[holders])]
    for turn in (0, 1):
        matched = [_matched(tiers, *pair) for leaves in joined for pair in _pairs(leaves, turn)]
        runs = [pairs.ravel() for pairs in matched if pairs.size]
        yield from _by_shape(
            Round(f"spines-{turn + 1}", "spine", "two leaves", "all-reduce", runs), in_pairs=True
        )
        if turn == 0 and runs and tiers.uplinks[tiers.pod].any():
            everything = np.concatenate(matched, axis=1)
            yield Round("cores", "core", "all", "all-reduce", [everything.ravel()], everything.shape[1])


def _matched(tiers: Tiers, first: Ints, second: Ints) -> Ints:
    """Return 2 x pairs of GPUs, one of each list, and in different domains."""
    count = min(len(first), len(second))
    pairs = np.array([first[:count], np.roll(second[:count], count // 2)])
    domains = tiers.cluster.domain[pairs]
    apart: Ints = pairs[:, domains[0] != domains[1]]
    return apart


def _neighbours(tiers: Tiers, gpus: Ints) -> list[Ints]:
    """Group GPUs that have one slot in their domains and one leaf. Groups that are too small are merged."""
    groups = []
    for of_slot in _grouped(gpus, tiers.wiring.gpus.numbers[gpus]):
        merged: list[Ints] = []
        for under_leaf in _grouped(of_slot, tiers.leaf[of_slot]):
            if merged and min(len(merged[-1]), len(under_leaf)) < _FEWEST_NEIGHBOURS:
                merged[-1] = np.concatenate((merged[-1], under_leaf))
            else:
                merged.append(under_leaf)
        groups += merged
    return groups


def _pairs(items: Sequence[_T], turn: int) -> list[tuple[_T, _T]]:
    """Pair the first half with the second. In turn 1 each has another partner, and an odd one out has one."""
    half, is_odd = divmod(len(items), 2)
    if turn and len(items) == 2:
        return []
    shifted = [(n + turn) if is_odd else (n + turn) % half for n in range(half)]
    return [(items[n], items[half + other]) for n, other in enumerate(shifted)]


def _grouped(items: Ints, keys: Ints) -> list[Ints]:
    order = np.argsort(keys, kind="stable")
    return np.split(items[order], np.flatnonzero(np.diff(keys[order])) + 1) if len(items) else []


def _by_shape(whole: Round, in_pairs: bool = False) -> Iterator[Round]:
    """Yield a round for each size of run, as each size has its own expected rate."""
    for size in sorted({len(run) for run in whole.runs} - {1}, reverse=True):
        runs = [run for run in whole.runs if len(run) == size]
        suffix = "" if len(runs) == len(whole.runs) else f"-{size}gpus"
        yield replace(whole, suffix=suffix, runs=runs, split=size // 2 if in_pairs else whole.split)
