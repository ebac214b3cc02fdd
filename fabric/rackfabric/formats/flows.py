from pathlib import Path

from rackfabric.formats.traffic import Flows, read_flows

__all__ = ["Flows", "parse_flows"]


def parse_flows(text: str, path: Path, ranks: int, start_unit: str | None) -> Flows:
    return read_flows(path, ranks, start_unit)
