"""The data of the report's load map: a tree from halls down to links, with the state of each at every moment.

A state is one byte: the load on the busiest link in per cent, plus 128 if a part is slow or holds a fault.
A dead part's is 255. A large cluster keeps every rack's state, but the devices of only the damaged and the
busiest racks.
"""

from base64 import b64encode
from bisect import bisect_right
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rackfabric.base.arrays import Bools, Ints, offsets
from rackfabric.base.units import format_time
from rackfabric.engine import usage
from rackfabric.engine.timeline import Timeline
from rackfabric.questions.what_if import faults_in_words
from rackfabric.topology.cluster import Cluster, Fault
from rackfabric.view.words import first_few

_States = NDArray[np.uint8]  # parts x moments
_Node = dict[str, Any]
_DAMAGED, _DEAD = 128, 255
_MOST_TILES = 64
_STATES_AN_END = 3  # In the page, a cable's far end takes the room of so many states.
_MOMENTS = 4, 24  # the fewest and the most
_MOST_OPENED_DEVICES, _MOST_OPENED_STATES = 3_000, 900_000
_PLURALS = {"leaf": "leaves", "switch": "switches", "gpu": "GPUs"}


def load_map(cluster: Cluster, timeline: Timeline, title: str, is_timed: bool) -> dict[str, Any]:
    fewest, most = _MOMENTS if is_timed and timeline.end_s else (1, 1)
    spans_s = list(pairwise(usage.span_edges_s(cluster, timeline, fewest, most).tolist()))
    tree = _MapTree(cluster, *_states(cluster, timeline, spans_s))
    starts_s = [start_s for start_s, _ in spans_s]
    beginning: dict[int, list[Fault]] = {}  # the faults that begin at each moment
    for fault in sorted(timeline.faults, key=lambda fault: fault.at_s):
        if fault.at_s <= timeline.end_s:
            beginning.setdefault(bisect_right(starts_s, fault.at_s) - 1, []).append(fault)
    return {
        "title": title,
        "moments": [f"{format_time(start_s)} to {format_time(end_s)}" for start_s, end_s in spans_s],
        "root": tree.root(),
        "cableNames": list(tree.cable_names),
        "endNames": [cluster.node_label(end) for end in tree.ends],
        "faults": [
            {"moment": moment, "words": first_few(list(faults_in_words(faults).values()), 1)}
            for moment, faults in beginning.items()
        ],
    }


def _states(
    cluster: Cluster, timeline: Timeline, spans_s: list[tuple[float, float]]
) -> tuple[_States, _States]:
    """Return the state of each link's cable, which is that of its busier direction, and each GPU's damage."""
    states = np.empty((len(cluster.link_health), len(spans_s)), np.uint8)
    gpus = np.zeros((cluster.gpus, len(spans_s)), np.uint8)
    for moment, (start_s, end_s) in enumerate(spans_s):
        used = usage.utilization_during(cluster, timeline, start_s, end_s)
        loads = np.rint(100 * np.minimum(used, 1)).astype(np.uint8)
        states[:, moment] = loads = np.maximum(loads, loads[cluster.wiring.links.reverse])
        # A fault that stops the last job begins just as the last moment ends.
        before_s = np.nextafter(end_s, np.inf) if moment == len(spans_s) - 1 else end_s
        faults = [fault for fault in timeline.faults if fault.at_s < before_s and fault.repair_s > start_s]
        damaged = cluster.with_faults(faults) if faults else cluster
        health, compute = damaged.link_health, damaged.compute_health
        states[health.rows, moment] = np.where(health.values > 0, loads[health.rows] + _DAMAGED, _DEAD)
        gpus[compute.rows, moment] = np.where(compute.values > 0, _DAMAGED, _DEAD)
    return states, gpus


def _combined(states: _States, first: Ints) -> _States:
    """Combine the states of consecutive parts into one for each group. The groups start at `first`."""
    loads = np.maximum.reduceat(np.where(states == _DEAD, np.uint8(0), states % _DAMAGED), first)
    return (loads + np.maximum.reduceat(states & _DAMAGED, first)).astype(np.uint8)


def _base64(states: _States) -> str:
    return b64encode(states.tobytes()).decode()


class _MapTree:
    def __init__(self, cluster: Cluster, link_states: _States, gpu_damage: _States) -> None:
        self._cluster, self._link_states, wiring = cluster, link_states, cluster.wiring
        source = wiring.bundles.source[wiring.links.bundle]
        self._links = np.argsort(source, kind="stable")
        self._first = offsets(np.bincount(source, minlength=wiring.node_count))
        self._states = np.zeros((wiring.node_count, link_states.shape[1]), np.uint8)
        self._is_slow = np.zeros(self._states.shape, np.bool_)
        self._far_end = wiring.bundles.target[wiring.links.bundle]
        if (is_cabled := np.diff(self._first) > 0).any():
            self._find_device_states(is_cabled, gpu_damage)
        self.ends: dict[int, int] = {}
        self.cable_names: dict[tuple[str, ...], int] = {}
        self._names_by_ports: dict[bytes, tuple[str, ...]] = {}

    def _find_device_states(self, is_cabled: Bools, gpu_damage: _States) -> None:
        """A switch is dead or slow if all its links are. No device is marked for another's fault."""
        states, first, links = self._link_states, self._first[:-1][is_cabled], self._cluster.wiring.links
        least = np.zeros_like(self._states)
        least[is_cabled] = np.minimum.reduceat(states[self._links], first)
        least[: len(gpu_damage)] = gpu_damage
        is_dead, is_whole = least == _DEAD, least >= _DAMAGED
        # A cable belongs to the end after which it is named.
        is_own = ((links.port >= 0) | (links.port[links.reverse] < 0))[:, None] & ~is_whole[self._far_end]
        own_states = np.where(is_own, states, np.where(states == _DEAD, 0, states % _DAMAGED)).astype(
            np.uint8
        )
        self._states[is_cabled] = _combined(own_states[self._links], first)
        self._is_slow = is_whole & ~is_dead
        self._states[self._is_slow] |= _DAMAGED
        self._states[is_dead] = _DEAD

    def root(self) -> _Node:
        units = list(self._units())
        states = [_combined(self._states[devices], np.zeros(1, np.int64))[0] for _, _, devices in units]
        # The damaged come first, and then the busiest.
        opened, devices_left, states_left = set[int](), _MOST_OPENED_DEVICES, _MOST_OPENED_STATES
        for number in sorted(range(len(units)), key=lambda n: (-int(states[n].max()), n)):
            devices = units[number][2]
            devices_left -= len(devices)
            states_left -= int(np.diff(self._first)[devices].sum()) * (len(states[number]) + _STATES_AN_END)
            if opened and min(devices_left, states_left) < 0:
                break
            opened.add(number)
        branches: dict[str, list[_Node]] = {}
        for number, (branch, name, devices) in enumerate(units):
            node = {"name": name, "bytes": states[number]}
            inside = {"parts": list(map(self._device, devices.tolist()))} if number in opened else {}
            branches.setdefault(branch, []).append(node | inside)
        tops = [_group(branch, nodes) for branch, nodes in branches.items()]
        return _encoded(_group("the cluster", tops if len(tops) > 1 else tops[0]["parts"]))

    def _units(self) -> Iterator[tuple[str, str, Ints]]:
        """Yield the branch, name and devices of each rack, and of each block of a plane's switches."""
        cluster, wiring = self._cluster, self._cluster.wiring
        noun = cluster.settings.domain_noun
        in_racks = [nodes for nodes in wiring.nodes if nodes.owner == "rack" and not wiring.given_names]
        if in_racks:
            owners = np.concatenate([nodes.owners for nodes in in_racks])
            devices = np.concatenate([nodes.first + np.arange(len(nodes)) for nodes in in_racks])
            racks = np.split(devices[np.argsort(owners, kind="stable")], offsets(np.bincount(owners))[1:-1])
            for number, own in enumerate(racks):
                hall = f"hall {cluster.hall[own[0]]}" if cluster.settings.halls.count > 1 else f"{noun}s"
                hosts = wiring.site.hosts if wiring.site else ()
                yield hall, hosts[number] if len(hosts) == len(racks) else f"{noun}{number}", own
        for nodes in (nodes for nodes in wiring.nodes if not any(nodes is own for own in in_racks)):
            starts = np.flatnonzero(nodes.numbers % _MOST_TILES == 0).tolist()
            for start, end in pairwise([*starts, len(nodes)]):
                what = _PLURALS.get(nodes.role, f"{nodes.role}s")
                branch = what if wiring.given_names else f"plane{nodes.owners[start]}"
                name = f"{what} {nodes.numbers[start]} to {nodes.numbers[end - 1]}"
                yield branch, name, nodes.first + np.arange(start, end)

    def _device(self, node: int) -> _Node:
        wiring, links = self._cluster.wiring, self._links[self._first[node] : self._first[node + 1]]
        name, ports = wiring.node_name(node), wiring.links.port[links]
        # Most devices share one list of cable names. A switch's downlinks are named after their far ends.
        is_regular = (ports >= 0).all() and not (wiring.site or wiring.given_names or wiring.gpus_per_nic > 1)
        key = ports.tobytes() + wiring.link_tier[links].tobytes()
        if not (names := self._names_by_ports.get(key) if is_regular else None):
            names = tuple(
                self._cluster.part_label(own.removeprefix(f"{name}/")) for own in wiring.link_names(links)
            )
            self._names_by_ports[key] = names if is_regular else ()
        return {
            "name": name if wiring.site or wiring.given_names else name.partition("/")[2],
            "bytes": self._states[node],
            "slowAt": np.flatnonzero(self._is_slow[node]).tolist(),
            "cableEnds": [self.ends.setdefault(end, len(self.ends)) for end in self._far_end[links].tolist()],
            "cables": self.cable_names.setdefault(names, len(self.cable_names)),
            "cableStates": _base64(self._link_states[links]),
        }


def _group(name: str, parts: list[_Node]) -> _Node:
    """Return a node that holds some parts, in smaller groups if they are too many to show at once."""
    if len(parts) > _MOST_TILES:
        runs = [parts[start : start + _MOST_TILES] for start in range(0, len(parts), _MOST_TILES)]
        parts = [_group(f"{run[0]['name']} to {run[-1]['name']}", run) for run in runs]
    states = _combined(np.array([part["bytes"] for part in parts]), np.zeros(1, np.int64))[0]
    return {"name": name, "bytes": states, "parts": parts}


def _encoded(node: _Node) -> _Node:
    node["states"] = _base64(node.pop("bytes"))
    for part in node.get("parts", ()):
        _encoded(part)
    return node
