"""The output of perftest's bandwidth tests, such as ib_write_bw."""

import re
from dataclasses import dataclass
from pathlib import Path

from rackfabric.base.errors import at_line

_TITLE = re.compile(r"\b(?:RDMA_Write|RDMA_Read|Send) (Bidirectional )?BW Test\b")
_DEVICE = re.compile(r"\bDevice\s*:\s*(\S{1,60})")
_UNIT = re.compile(r"BW average\[(Gb|MB|MiB)/sec\]")
_ROW = re.compile(
    r"(?<!\S)([0-9]{1,19})\s+[0-9]{1,19}\s+[0-9.]{1,20}\s+([0-9]{1,9}\.[0-9]{1,9})\s+[0-9.]+\s*$"
)
_GPU_MEMORY = re.compile(
    r"--use_(?:cuda|rocm)|Picking device No|(?<!de)allocated GPU buffer|Using ROCm Device"
)
# perftest prints no host's name. Scripts around it do, in forms such as "server=a client=b".
_HOST = re.compile(r"\b(server|client)(?:[ _]?(?:host|node))?\s*[=:]\s*([^\s,;]{1,100})", re.IGNORECASE)
_FAILURE = re.compile(r"Completion with error|Failed to complete run_iter|Couldn't connect to|Unable to \w+")
_BYTES_PER_S = {"Gb": 1e9 / 8, "MB": 2.0**20, "MiB": 2.0**20}  # perftest's "MB" is a mebibyte.


@dataclass(slots=True)
class PerftestRun:
    """One test at its largest size. The rate is for one direction, and is 0 if the test gave none."""

    source: str
    hosts: tuple[str, ...]
    is_both_ways: bool
    uses_gpu_memory: bool
    adapter: str = ""
    size_bytes: int = 0
    rate_bytes_per_s: float = 0.0


def parse_perftest(text: str, path: str | Path) -> list[PerftestRun] | None:
    """Return the tests in a file, or None if it is not perftest's."""
    if " BW Test" not in text:
        return None
    runs: list[PerftestRun] = []
    hosts: dict[str, str] = {}
    unit, is_on_gpu, is_open = "", False, False
    for number, whole_line in enumerate(text.split("\n"), start=1):
        line = whole_line[:1000]
        hosts.update((role.lower(), name) for role, name in _HOST.findall(line))
        is_on_gpu |= bool(_GPU_MEMORY.search(line))
        if title := _TITLE.search(line):
            runs.append(PerftestRun(at_line(path, number), tuple(hosts.values()), bool(title[1]), is_on_gpu))
            unit, is_on_gpu, is_open = "", False, True
        elif not is_open:
            continue
        elif not unit and (device := _DEVICE.search(line)):
            runs[-1].adapter = device[1]
        elif header := _UNIT.search(line):
            unit = header[1]
            # Some versions set up the GPU after the title.
            runs[-1].uses_gpu_memory |= is_on_gpu
            is_on_gpu = False
        elif _FAILURE.search(line):
            runs[-1].rate_bytes_per_s, is_open = 0.0, False
        elif unit and (row := _ROW.search(line)) and int(row[1]) >= runs[-1].size_bytes:
            directions = 2 if runs[-1].is_both_ways else 1  # perftest adds the two up.
            runs[-1].size_bytes = int(row[1])
            runs[-1].rate_bytes_per_s = float(row[2]) * _BYTES_PER_S[unit] / directions
    return runs or None
