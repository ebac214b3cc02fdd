"""The lines that the acceptance script writes around a run: where it was to run, and how it ended.

They name the hosts even of a run that printed nothing, and tell where in the cluster each rank was.
"""

import re
from dataclasses import dataclass

from rackfabric.base import limits
from rackfabric.base.errors import InputError
from rackfabric.base.units import parse_numbers

RUN_MARK, EXIT_MARK = "# rackfabric run:", "# rackfabric exit status:"
# Each log names its run and counts those of every round, so that a part never passes for the whole.
SHEET_MARK = "# rackfabric sheet:"
_SHEET = re.compile(rf"{SHEET_MARK} run=([\w.-]{{1,100}}) rounds=((?:[\w-]{{1,80}}:[0-9]{{1,6}},?)++)")
_RUN = re.compile(
    rf"{RUN_MARK} (?P<program>\w{{1,40}}) racks=(?P<racks>[1-9][0-9]{{0,5}}) "
    r"(?:split=(?P<split>[1-9][0-9]{0,5}) )?(?:size=(?P<size>[0-9]{1,15})(?P<unit>[KMG]?) )?"
    r"gpus=(?P<gpus>[0-9,:-]+) hosts=(?P<hosts>.*)"
)
_UNIT_BYTES = {"K": 2**10, "M": 2**20, "G": 2**30}
_EXIT = re.compile(rf"{EXIT_MARK} ([0-9]{{1,3}})")


@dataclass(frozen=True, slots=True)
class Stamp:
    """Rank r of `program` was to run on `hosts[r]`, on GPU number `gpus[r]` of a cluster of `racks`.

    It is of group r % `split`. `size_bytes` is the largest size, or 0 if the line does not tell it.
    """

    program: str
    racks: int
    gpus: tuple[int, ...]
    hosts: tuple[str, ...]
    split: int
    size_bytes: int


def parse_stamp(line: str) -> Stamp | None:
    if not (match := _RUN.search(line)):
        return None
    gpus = parse_numbers(match["gpus"], below=limits.MAX_LISTED_NUMBERS)
    hosts, split = match["hosts"].strip().split(","), int(match["split"] or 1)
    if len(gpus) != len(hosts):
        raise InputError(f"the line lists {len(gpus):,} GPUs and {len(hosts):,} hosts. Was it edited?")
    size_bytes = int(match["size"] or 0) * _UNIT_BYTES.get(match["unit"], 1)
    return Stamp(match["program"], int(match["racks"]), tuple(gpus), tuple(hosts), split, size_bytes)


def run_names(round_name: str, runs: int) -> list[str]:
    """Return the names of a round's runs, which are also those of their logs."""
    return [f"{round_name}.{number:0{len(str(runs - 1))}d}" for number in range(runs)]


class SheetTally:
    """Tells which runs of the acceptance sheet are in none of the logs."""

    def __init__(self) -> None:
        self._absent: dict[str, dict[str, None]] = {}  # by a sheet's list of rounds

    def read(self, text: str) -> None:
        for name, listed in _SHEET.findall(text):
            if listed not in self._absent:
                rounds = [(own, int(runs)) for own, runs in re.findall(r"([\w-]+):([0-9]+)", listed)]
                if sum(runs for _, runs in rounds) + len(self.missing) > limits.MAX_LISTED_NUMBERS:
                    raise InputError(
                        f"its sheet has over {limits.MAX_LISTED_NUMBERS:,} runs. Was the log edited?"
                    )
                self._absent[listed] = dict.fromkeys(run for one in rounds for run in run_names(*one))
            self._absent[listed].pop(name, None)

    @property
    def missing(self) -> list[str]:
        return list(dict.fromkeys(name for names in self._absent.values() for name in names))


def parse_exit_status(line: str) -> int:
    """Return the exit status that the line records, or 0 if it records none."""
    return int(match[1]) if (match := _EXIT.search(line)) else 0
