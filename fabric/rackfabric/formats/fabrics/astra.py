"""ASTRA-sim's network YAML: dimensions of rings, switches and full meshes, the innermost first."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from rackfabric.base.errors import InputError, choose
from rackfabric.base.files.where import located
from rackfabric.base.files.yaml import parse_yaml
from rackfabric.base.notes import note
from rackfabric.base.units import parse_number, quoted

_KEYS = ("topology", "npus_count", "bandwidth", "latency")


class Dimension(NamedTuple):
    """`size` GPUs on a "ring", a "line" or a "switch", or "fullyconnected". The figures are one link's."""

    shape: str
    size: int
    rate_bytes_per_s: float
    latency_s: float


def is_astra(text: str) -> bool:
    return bool(re.search(r"(?im)^[ \t]*npus_count[ \t]*:", text[:65_536]))


def parse_astra(text: str, path: str | Path) -> list[Dimension]:
    given = parse_yaml(text, path)
    with located(path):
        table = (
            {str(key).lower(): value for key, value in given.items()} if isinstance(given, Mapping) else {}
        )
        lists = [table.get(key) for key in _KEYS]
        if not all(isinstance(own, list) and own and len(own) == len(lists[0]) for own in lists):  # type: ignore[arg-type]
            raise InputError(f"{', '.join(_KEYS)} must be four lists of equal length.")
        dimensions = []
        for shape, *figures in zip(*lists, strict=True):
            size, gibibytes, nanoseconds = map(parse_number, figures)
            if size < 1 or size % 1 or gibibytes <= 0 or nanoseconds < 0:
                raise InputError("a count must be whole, a bandwidth above 0, and a latency 0 or more.")
            known = choose("topology", str(shape), ("ring", "switch", "fullyconnected"))
            dimensions.append(Dimension(known, int(size), gibibytes * 2**30, nanoseconds * 1e-9))
    if unused := sorted(table.keys() - set(_KEYS)):
        note(f"{path}: these keys are not used: {', '.join(map(quoted, unused[:8]))}.")
    return dimensions
