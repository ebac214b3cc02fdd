"""One run of a benchmark as its log states it, before anything is inferred, and its readers' helpers."""

import re
from dataclasses import dataclass, field
from decimal import Decimal

from rackfabric.base.errors import InputError
from rackfabric.formats.logs.causes import ErrorTracker, StatedCause
from rackfabric.formats.logs.stamp import Stamp

COLLECTIVES = (
    "all-reduce",
    "all-gather",
    "reduce-scatter",
    "all-to-all",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
    "send-recv",
)
ONLY_IN_PLACE = "The log has only in-place times, so those are used."
_BY_LETTERS = {name.replace("-", ""): name for name in COLLECTIVES}
NUMBER = re.compile(r"-?[0-9]{1,19}(?:\.[0-9]{0,20})?(?:e[-+]?[0-9]{1,2})?", re.IGNORECASE)
BRACKETED_LABEL = re.compile(r"\[[\w,.:@-]{1,80}\]:?")  # A launcher's label, such as [1,0].
_COLOUR = re.compile(r"(?:\x1b|\\e|\\033|\\u001b|\^\[|\u241b)\[[0-9;?]{0,30}[A-Za-z]")


@dataclass(frozen=True, slots=True)
class LogRow:
    """One size's out-of-place result. Bandwidths stay as printed, in GB/s, to keep their precision."""

    line: int
    size_bytes: int
    time_s: float
    algbw: Decimal
    busbw: Decimal
    data_type: str = ""
    count: int | None = None
    redop: str = ""
    root: int | None = None
    wrong: float | None = None  # None where the result was not checked.
    wrong_in_place: float | None = None
    has_in_place: bool = False


@dataclass(frozen=True, slots=True)
class LoggedGpu:
    """One line of the list of ranks."""

    host: str
    number: int
    bus: str = ""
    name: str = ""
    group: int = 0


@dataclass(slots=True)
class LoggedRun:
    """What a log says about one run."""

    line: int
    test: str | None = None  # The program's own name for itself.
    mentioned: set[str] = field(default_factory=set)  # The collectives of tests named on earlier lines.
    devices: dict[int, LoggedGpu] = field(default_factory=dict)
    # Other counts of ranks (likeliest first) and of nodes that the log states. They may be wrong.
    rank_claims: list[int] = field(default_factory=list)
    node_claim: int | None = None
    columns: list[str] = field(default_factory=list)
    rows: list[LogRow] = field(default_factory=list)
    aggregated: int = 1  # How many calls were grouped into one launch.
    forced: dict[str, str] = field(default_factory=dict)  # NCCL's variables, and what `software.py` finds.
    states_environment: bool = False  # It lists every variable, so the lines around it add none.
    wrong_results: bool = False
    stopped_at_line: int | None = None
    failing_host: str = ""  # The first to report the failure.
    errors: ErrorTracker = field(default_factory=ErrorTracker)
    max_size_bytes: int = 0  # By the banner.
    last_size_bytes: float = 0  # The least that the last row's size can be, by the banner.
    has_footer: bool = False
    stamp: Stamp | None = None
    stated_causes: set[StatedCause] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)

    def add_device(self, rank: int, gpu: LoggedGpu) -> None:
        """Add a line of the list of ranks. A split run numbers its ranks across all its groups."""
        if rank in self.devices:
            raise InputError(
                f"rank {rank} is listed twice for one run, so the log was edited, or several runs are "
                "interleaved in it. Build the tests with MPI=1, and give each run its own log."
            )
        self.devices[rank] = gpu


def collective_of(test: str) -> str | None:
    """Return the collective that a test such as all_reduce_perf or AllReduce runs, if it is a known one."""
    return _BY_LETTERS.get(re.sub(r"_perf.*|[-_ ]", "", test.lower()))


def incomplete_row_note(line: int) -> str:
    return f"The row at line {line} is incomplete, and is left out."


def wrong_count(text: str) -> float | None:
    """Return the number in a cell of the #wrong column, or None for N/A."""
    return float(text) if NUMBER.fullmatch(text) else None


def without_colours(text: str) -> str:
    """Return text without a terminal's colour codes, even those that another log has escaped."""
    return _COLOUR.sub("", text)
