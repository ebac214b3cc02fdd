"""The lines that the acceptance script writes around a run: where it was to run, and how it ended.

They name the hosts even of a run that printed nothing, and tell where in the cluster each rank was.
"""

import re
from dataclasses import dataclass

from rackfabric.base import limits
from rackfabric.base.errors import InputError
from rackfabric.base.units import parse_numbers

RUN_MARK, EXIT_MARK = "# rackfabric run:", "# rackfabric exit status:"
# It starts a file that lies among the logs until the script ends, so that a part never passes for the whole.
UNFINISHED_MARK = "# rackfabric: the acceptance tests have not ended"
_RUN = re.compile(rf"{RUN_MARK} (\w{{1,40}}) racks=([1-9][0-9]{{0,5}}) gpus=([0-9,:-]+) hosts=(.*)")
_EXIT = re.compile(rf"{EXIT_MARK} ([0-9]{{1,3}})")


@dataclass(frozen=True, slots=True)
class Stamp:
    """Rank r of `program` was to run on `hosts[r]`, on GPU number `gpus[r]` of a cluster of `racks`."""

    program: str
    racks: int
    gpus: tuple[int, ...]
    hosts: tuple[str, ...]


def parse_stamp(line: str) -> Stamp | None:
    if not (match := _RUN.search(line)):
        return None
    gpus, hosts = parse_numbers(match[3], below=limits.MAX_LISTED_NUMBERS), match[4].strip().split(",")
    if len(gpus) != len(hosts):
        raise InputError(f"the line lists {len(gpus):,} GPUs and {len(hosts):,} hosts. Was it edited?")
    return Stamp(match[1], int(match[2]), tuple(gpus), tuple(hosts))


def parse_exit_status(line: str) -> int:
    """Return the exit status that the line records, or 0 if it records none."""
    return int(match[1]) if (match := _EXIT.search(line)) else 0
