"""ASTRA-sim's network YAML: dimensions of rings, switches and full meshes, the innermost first."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from rackfabric.base.errors import InputError, choose, located, note
from rackfabric.base.files.json_yaml import parse_yaml
from rackfabric.base.units import parse_number, quoted_list

_SIGNATURE = re.compile(r"(?im)^[ \t]*npus_count[ \t]*:")
_KEYS = ("topology", "npus_count", "bandwidth", "latency")


class Dimension(NamedTuple):
    """`size` GPUs in the `shape` "ring", "line", "switch" or "fullyconnected". The figures are per link."""

    shape: str
    size: int
    rate_bytes_per_s: float
    latency_s: float


def parse_astra(text: str, path: str | Path) -> list[Dimension] | None:
    """Return the network's dimensions, or None if the text is in another format."""
    if not _SIGNATURE.search(text[:65_536]):
        return None
    given = parse_yaml(text, path)
    table = {str(key).lower(): value for key, value in given.items()} if isinstance(given, Mapping) else {}
    with located(path):
        lists = [table.get(key, []) for key in _KEYS]
        if not all(isinstance(items, list) and items and len(items) == len(lists[0]) for items in lists):
            raise InputError(f"{', '.join(_KEYS)} must be four lists of equal length.")
        dimensions = []
        for shape, *figures in zip(*lists, strict=True):
            size, gibibytes_per_s, latency_ns = map(parse_number, figures)
            if size < 1 or size % 1 or gibibytes_per_s <= 0 or latency_ns < 0:
                raise InputError("a count must be whole, a bandwidth above 0, and a latency 0 or more.")
            known = choose("topology", str(shape), ("ring", "switch", "fullyconnected"))
            dimensions.append(Dimension(known, int(size), gibibytes_per_s * 2**30, latency_ns * 1e-9))
    if unused := sorted(table.keys() - set(_KEYS)):
        note(f"{path}: these keys are not used: {quoted_list(unused)}.")
    return dimensions
