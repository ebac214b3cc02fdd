"""A file of flows as the parts of a step: flows that start at one time, after the same flows, go together."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from rackfabric.base.arrays import distinct, distinct_pairs, offsets
from rackfabric.base.errors import InputError
from rackfabric.base.limits import MAX_TIMED_PARTS
from rackfabric.collectives.traffic import AllPairs, Pairs
from rackfabric.formats.traffic import Flows, read_flows


class Part(NamedTuple):
    """Transfers that start together: `start_s` after the step does, and once the parts `after` have ended."""

    pattern: Pairs | AllPairs
    start_s: float = 0.0
    after: tuple[int, ...] = ()


def read_parts(path: Path, ranks: int, start_unit: str | None) -> list[Part]:
    flows = read_flows(path, ranks, start_unit)
    if flows.start_s is None:
        if start_unit:
            raise InputError(f"{path}: start_unit is that of a `start` column, and there is none.")
        return [Part(Pairs.of(*flows[:3]))]
    return _parts(flows, path)


def _parts(flows: Flows, path: Path) -> list[Part]:
    assert flows.start_s is not None
    after, count = flows.after or {}, len(flows.src)
    # Flows can share a part if they wait for the same ones, and the same ones wait for them.
    lists = {waits: number for number, waits in enumerate(dict.fromkeys(after.values()), start=1)}
    awaited_by: dict[int, tuple[int, ...]] = {}
    for waits, number in lists.items():
        awaited_by |= {flow: (*awaited_by.get(flow, ()), number) for flow in waits}
    roles = {own: number for number, own in enumerate(set(awaited_by.values()), start=1)}
    waits_for, role = np.zeros((2, count), np.int64)
    waits_for[list(after)] = [lists[waits] for waits in after.values()]
    role[list(awaited_by)] = [roles[own] for own in awaited_by.values()]
    part = distinct_pairs(
        distinct_pairs(np.unique(flows.start_s, return_inverse=True)[1], waits_for)[2], role
    )[2]
    if part.max() >= MAX_TIMED_PARTS:
        raise InputError(
            f"{path}: the flows start at {part.max() + 1:,} different moments, over the limit of "
            f"{MAX_TIMED_PARTS:,}. Round their start times."
        )
    members = np.split(np.argsort(part, kind="stable"), offsets(np.bincount(part))[1:-1])
    return [
        Part(
            Pairs.of(flows.src[own], flows.dst[own], flows.size_bytes[own]),
            float(flows.start_s[own[0]]),
            tuple(distinct(part[list(after[own[0]])])[0].tolist()) if own[0] in after else (),
        )
        for own in members
    ]
