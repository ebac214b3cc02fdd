"""The parts that could be at fault, each with the tests that cross it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from rackfabric.base.arrays import Bools, Floats, Ints
from rackfabric.calibration.tiers import Tiers
from rackfabric.diagnosis.observations import Observation
from rackfabric.diagnosis.peers import Peers

PartKind = Literal[
    "host",
    "host's NICs",
    "host's scale-up",
    "GPU",
    "GPU's NICs",
    "GPU's scale-up",
    "rack's scale-up",
    "rail",
    "leaf",
    "leaf's uplinks",
    "pod's spines",
    "pod's uplinks",
    "all uplinks",
    "all pods' uplinks",
    "between",
]
WHOLE_HOST: tuple[PartKind, ...] = ("host", "host's NICs", "host's scale-up")
_LEAST_BUSY = 0.01
_MOST_SEEDS, _MOST_SPLITS = 3, 8
_MOST_DISAGREEMENT = 0.25


class Part(NamedTuple):
    """`number` is a GPU's in its host, a rack's, or a switch's node. `sides` are two groups of hosts."""

    kind: PartKind
    host: str = ""
    number: int = -1
    adapter: str = ""
    sides: tuple[tuple[str, ...], ...] = ()


@dataclass(frozen=True, eq=False)
class Candidate:
    """A part, and the tests that cross it. At r of its rate, it slows test `rows[i]` to r / `busy[i]`."""

    part: Part
    rows: Ints
    busy: Floats


def part_candidates(
    observations: Sequence[Observation], is_suspect: Bools, tiers: Tiers | None, gpus_per_nic: int
) -> list[Candidate]:
    """Return the parts that some suspect test crosses."""
    if not is_suspect.any():
        return []
    crossings: dict[tuple[object, ...], dict[int, float]] = defaultdict(dict)
    for row, test in enumerate(observations):
        for part, busy in _crossed(test, tiers, gpus_per_nic):
            if busy > _LEAST_BUSY and busy > (own := crossings[part]).get(row, 0.0):
                own[row] = busy
    suspect_rows = set(np.flatnonzero(is_suspect).tolist())
    return [
        Candidate(Part(*part), np.array(list(own)), np.array(list(own.values())))  # type: ignore[arg-type]
        for part, own in crossings.items()
        if not suspect_rows.isdisjoint(own)
    ]


def _crossed(
    test: Observation, tiers: Tiers | None, gpus_per_nic: int
) -> Iterator[tuple[tuple[object, ...], float]]:
    """Yield the fields of each part that a test crosses, and how busy it is. Plain tuples are faster."""
    scale_up, nics, uplinks, pod_uplinks = test.busy.tolist()
    for host, slot, on_scale_up, on_nics in zip(test.gpu_hosts, test.slots, scale_up, nics, strict=False):
        if not host:
            continue
        yield ("host", host), max(on_scale_up, on_nics)
        yield ("host's NICs", host), on_nics
        if test.adapter:
            yield ("GPU's NICs", host, -1, test.adapter), on_nics
            continue
        yield ("host's scale-up", host), on_scale_up
        yield ("GPU", host, slot), max(on_scale_up, on_nics)
        yield ("GPU's NICs", host, slot - slot % gpus_per_nic), on_nics
        yield ("GPU's scale-up", host, slot), on_scale_up
        yield ("rail", "", slot - slot % gpus_per_nic), on_nics
    if tiers is None or test.places is None:
        return
    levels = (level[test.places].tolist() for level in (tiers.cluster.domain, tiers.leaf, tiers.pod))
    for gpu, (rack, leaf, pod) in enumerate(zip(*levels, strict=True)):
        if tiers.has_trays:
            yield ("rack's scale-up", "", rack), scale_up[gpu]
        yield ("leaf", "", leaf), max(nics[gpu], uplinks[gpu])
        if uplinks[gpu]:
            yield ("leaf's uplinks", "", leaf), uplinks[gpu]
            if pod != leaf:  # A dragonfly has no spines.
                yield ("pod's spines", "", pod), max(uplinks[gpu], pod_uplinks[gpu])
            yield ("pod's uplinks", "", pod), pod_uplinks[gpu]
            if tiers.has_pods:
                yield ("all uplinks",), uplinks[gpu]
                yield ("all pods' uplinks",), pod_uplinks[gpu]


def between_candidates(kinds: Sequence[Peers], is_slow: Bools) -> list[Candidate]:
    """Return splits of the hosts into two groups, such that pairs are slow across and sound within.

    A thin link between two switches slows only heavy tests, so each kind of test is searched alone.
    """
    found: list[Candidate] = []
    for kind in kinds:
        pairs = {
            row: hosts
            for row, t in zip(kind.rows.tolist(), kind.tests, strict=True)
            if len(hosts := t.hosts) == 2
        }
        partners: dict[str, list[tuple[str, bool]]] = defaultdict(list)
        for row, (first, second) in pairs.items():
            partners[first].append((second, bool(is_slow[row])))
            partners[second].append((first, bool(is_slow[row])))
        seeds, failures = [row for row in pairs if is_slow[row]], 0
        while len(seeds) >= 4 and failures < _MOST_SEEDS and len(found) < _MOST_SPLITS:
            side = _two_groups(*pairs[seeds.pop(len(seeds) // 2)], partners=partners)
            across = [row for row, (a, b) in pairs.items() if side.get(a, 0) * side.get(b, 0) < 0]
            if _are_groups(side, partners) and is_slow[across].sum() >= len(side):
                sides = tuple(tuple(host for host in side if side[host] == sign) for sign in (1, -1))
                found.append(Candidate(Part("between", sides=sides), np.array(across), np.ones(len(across))))
                seeds = sorted(set(seeds) - set(across))
            else:
                failures += 1
    return found


def _two_groups(*seed: str, partners: dict[str, list[tuple[str, bool]]]) -> dict[str, int]:
    """Grow two groups, 1 and -1, from a slow pair. A host joins the group with which its tests agree."""
    side = dict(zip(seed, (1, -1), strict=True))
    for _ in range(20):
        before = dict(side)
        for host, own in partners.items():
            slow, sound = ({1: 0, -1: 0, 0: 0} for _ in range(2))
            for other, is_slow in own:
                (slow if is_slow else sound)[side.get(other, 0)] += 1
            # A host that is slow with both groups is of a third, and may stand in either for now.
            agreeing = {sign: slow[-sign] + sound[sign] for sign in (1, -1)}
            sign = max((1, -1), key=lambda sign: agreeing[sign] - sound[-sign])
            if agreeing[sign] and sound[-sign] <= _MOST_DISAGREEMENT * (sound[-sign] + slow[-sign]):
                side[host] = sign
            else:
                side.pop(host, None)
        if side == before:
            break
    return side


def _are_groups(side: dict[str, int], partners: dict[str, list[tuple[str, bool]]]) -> bool:
    """Tell whether most hosts of each side are sound with one of their own. If not, the hosts are slow."""
    for sign in (1, -1):
        hosts = [host for host in side if side[host] == sign]
        sound_within = sum(
            any(side.get(other) == sign and not slow for other, slow in partners[h]) for h in hosts
        )
        if 2 * sound_within <= len(hosts):
            return False
    return True
