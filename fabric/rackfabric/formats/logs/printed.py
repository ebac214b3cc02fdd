"""Parse the table that nccl-tests and rccl-tests print, ignoring the output of launchers and libraries."""

import re
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path

from rackfabric.base import limits, progress
from rackfabric.base.errors import InputError, at_line, located
from rackfabric.formats.logs.causes import StatedCause, stated_cause
from rackfabric.formats.logs.environment import EnvironmentTracker
from rackfabric.formats.logs.run import (
    BRACKETED_LABEL,
    NUMBER,
    ONLY_IN_PLACE,
    LoggedGpu,
    LoggedRun,
    LogRow,
    collective_of,
    incomplete_row_note,
    wrong_count,
)
from rackfabric.formats.logs.stamp import parse_exit_status, parse_stamp

# mpirun tags each write. A row is written in three parts, so tags also fall inside it.
_TAG = re.compile(r"(?:\w{3} \w{3} \d\d? [\d:]{8} \d{4})?(?:\[[\w,.:@-]{1,80}\]){0,3} ?<std(?:out|err)>:?")
_MAX_LABEL_WORDS = 8
_AGGREGATED = re.compile(r"\bagg iters: ?([1-9][0-9]{0,5})\b")
_SIZES = re.compile(r"maxBytes ([0-9]{1,19}) step: ([1-9][0-9]{0,18})\((factor|bytes)\)")
_FAILING_HOST = re.compile(r"([^\s:\]>]{1,100})(?: pid \d+)?: Test ")
_TYPE = r"u?int\d{0,2}|u?char|half|b?float\d{0,2}|double|bf16|b?fp?(?:4|8|16|32|64)\w{0,8}|float8\w{1,8}"
# The start of a row of results: its size, count and data type.
_ROW = re.compile(rf"(?<![\w.])([0-9]{{1,19}}) ([0-9]{{1,19}}) ({_TYPE})(?![a-z0-9_])", re.IGNORECASE)
_ROW_FIELD = re.compile(r"-1|0|N/A|none|sum|prod|max|min|avg|mulsum")
# The start of a debug message, and the word that it is joined to.
_DEBUG_START = re.compile(
    r"(?<!\S)(\S{0,300}?)(?::\d{1,9}:\d{1,9} \[\d|\[\d{4}-\d\d-\d\d |\[\d{10}\.|[NR]CCL version)"
)
_DEVICE = re.compile(
    r"\bRank ?([0-9]{1,7}) (?:Group ?([0-9]{1,7}) )?(?:Pid ?\d+ )?on (\S.{0,99}?) "
    r"device ?([0-9]{1,4}) ?(?:\[(\S{0,30})\])?(.*)",
    re.IGNORECASE,
)
# The lines that mark the parts of a run. Each group's name is a kind of line.
_MARKER = re.compile(
    r"(?P<starting>Collective test starting: ?(?P<test>\w{1,40}))"
    r"|(?P<concluded>Collective test concluded: ?(?P<ended>\w{1,40}))"
    r"|(?P<banner>\bnThreads?:? \d+ nGpus)"
    r"|(?P<header>\b(?:size count|bytes N) type\b.*)"
    r"|(?P<units>\(elements\).{0,20}?\((?P<unit>[mun]?s)\))"
    r"|(?P<bounds>Out of bounds values ?: ?(?P<wrong>\d+))"
    r"|(?P<average>Avg bus bandwidth)"
    r"|(?P<failure>\bTest (?:\w+ )?(?:failure|timeout)|Segmentation fault|CANCELLED AT)"
    r"|(?P<in_place>\b(?:out.of|in).place\b)",
    re.IGNORECASE,
)
_PROGRAM = re.compile(r"\b([a-z_]{1,30}_perf)(?:_mpi)?(?![\w.-])")
_COMMUNICATOR = re.compile(r"\bnranks ([0-9]{1,7})\b(?: nNodes ([0-9]{1,7}))?", re.IGNORECASE)
# Most lines of a long log are debug messages. One that has none of these is skipped at once.
_MORE_THAN_DEBUG = re.compile(r"#|Rank|ranks|float|double|half|int[0-9\s]|char|f8|fp8|f16")
_SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}


@dataclass(frozen=True, slots=True)
class _PartialRow:
    """A row whose first columns have been printed, and whose results may follow some lines later."""

    line: int
    start: re.Match[str]  # Its size, count and data type.
    label: str  # The text before it on its line.
    fields: list[str]


def parse_printed(text: str, path: str | Path) -> list[LoggedRun]:
    """Return the runs in a printed log, in order."""
    reader = _PrintedLogReader(path)
    if text.count("\\n") > text.count("\n"):  # The log was kept as a string inside another log.
        text = text.replace("\\n", " \n")
    lines = text.count("\n")
    if lines > limits.MAX_LOG_LINES:
        raise InputError(
            f"{path}: the log has more lines than the limit of {limits.MAX_LOG_LINES:,}. "
            "Remove its debug lines, as with grep -v 'NCCL INFO'."
        )
    for number, line in enumerate(text.split("\n"), start=1):
        reader.read(number, line)
        if not number % 50_000:
            progress.detail("Reading a log", number, lines)
    reader.drop_partial_row()
    reader.runs[-1].stated_causes |= reader.stated_causes
    return reader.runs


def interleaved_error(where: str) -> InputError:
    """Return the error for two runs that wrote to one log at once."""
    return InputError(
        f"{where}: the rows of two or more runs are interleaved, and cannot be told apart. The launcher "
        "probably started separate jobs instead of one: build the tests with MPI=1, "
        "or give each run its own log."
    )


class _PrintedLogReader:
    """Reads a log line by line. Patterns may match anywhere in a line, so prefixes on lines do no harm."""

    def __init__(self, path: str | Path) -> None:
        self.runs = [LoggedRun(1)]
        self.stated_causes: set[StatedCause] = set()  # Those after a run's end, which are about the next.
        self._path = path
        self._line = 0
        self._line_kinds: set[str] = set()  # The kinds of line that the current run has had.
        self._mentioned: set[str] = set()
        self._environment = EnvironmentTracker()
        self._partial_row: _PartialRow | None = None
        self._unit_s = _SECONDS["us"]
        self._in_place_only = False
        # Two signs that another run was still going when this one began.
        self._earlier_lacks_header = False
        self._previous_lacks_footer = False

    @property
    def _run(self) -> LoggedRun:
        return self.runs[-1]

    def read(self, number: int, line: str) -> None:
        self._environment.read(line)
        self._run.errors.read(line)
        if cause := stated_cause(line):
            (self.stated_causes if "footer" in self._line_kinds else self._run.stated_causes).add(cause)
        if "# rackfabric " in line:
            self._read_stamp(number, line)
            return
        only_debug = "NCCL INFO" in line and not self._partial_row and not _MORE_THAN_DEBUG.search(line)
        if only_debug or not line.strip():
            return
        self._line = number
        line = " ".join(line.replace("|", " ").split())
        if "<std" in line:
            line = " ".join(_TAG.sub(" ", line).split())
        starts = list(_ROW.finditer(line))
        label = line[: starts[0].start()].strip() if starts else ""
        for start, following in zip(starts, [*starts[1:], None], strict=False):
            self._start_row(start, line[start.end() : following and following.start()], label)
        if starts:
            return
        line = line[:1000]
        if self._partial_row:
            self._continue_row(self._partial_row, line)
        if device := _DEVICE.search(line):
            self._read_device(device)
        elif marker := _MARKER.search(line):
            self._read_marker(marker)
        elif "NCCL INFO" in line:
            self._read_communicator(line)
        elif "_perf" in line:
            self._mentioned.update(filter(None, map(collective_of, _PROGRAM.findall(line))))

    def _read_stamp(self, number: int, line: str) -> None:
        self._line = number
        with located(at_line(self._path, number)):
            stamp = parse_stamp(line)
        if stamp:
            if self._line_kinds:
                self._line_kinds.add("footer")  # The script has ended the run before this one.
            self._record_line("stamp")
            self._run.stamp, self._run.test = stamp, stamp.program
        elif parse_exit_status(line):
            self._run.stopped_at_line = self._run.stopped_at_line or number
            self._environment.apply_all(self._run)  # The run may have printed nothing of its own.

    def _record_line(self, kind: str, *later_kinds: str) -> None:
        """Record a line of this `kind`. Start a new run if this one already has that or a later kind."""
        if self._line_kinds & {kind, *later_kinds, "footer"}:
            self.drop_partial_row()
            previous = self._run
            ended = "footer" in self._line_kinds or previous.stopped_at_line is not None
            # A table that has no banner of its own belongs to the earlier banner that has no table.
            if kind in ("header", "row") and self._earlier_lacks_header:
                raise interleaved_error(at_line(self._path, self._line))
            self._earlier_lacks_header |= not ended and not previous.columns and not previous.rows
            self._previous_lacks_footer = kind != "header" and not ended and bool(previous.columns)
            if "footer" not in self._line_kinds and not previous.rows:
                self._environment.apply_reported(previous)
            self.runs.append(LoggedRun(self._line, stated_causes=self.stated_causes))
            self._line_kinds, self.stated_causes = set(), set()
        self._line_kinds.add(kind)
        self._environment.apply_all(self._run)
        self._apply_mentioned()

    def _apply_mentioned(self) -> None:
        """Give the tests that earlier lines named to the current run, unless it already has rows."""
        if self._mentioned and not self._run.rows:
            self._run.mentioned, self._mentioned = self._mentioned, set()

    def _read_marker(self, marker: re.Match[str]) -> None:
        kind = marker.lastgroup
        if kind == "starting":
            self._record_line("starting", "banner", "header", "row")
            self._run.test = _test_name(marker["test"]) or self._run.test
        elif kind == "concluded":
            self._run.test = self._run.test or _test_name(marker["ended"])
            self._run.has_footer = True
            self._line_kinds.add("footer")
        elif kind == "banner":
            self._record_line("banner", "header", "row")
            if aggregated := _AGGREGATED.search(marker.string):
                self._run.aggregated = int(aggregated[1])
            if sizes := _SIZES.search(marker.string):
                self._run.max_size_bytes = int(sizes[1])
                # Sizes are cut to whole elements for each rank, so a row may be a little below its step.
                most, step = 0.99 * int(sizes[1]), int(sizes[2])
                self._run.last_size_bytes = (
                    1.02 * most / max(step, 2) if sizes[3] == "factor" else most - step
                )
        elif kind == "header":
            self._record_line("header", "row")
            self._run.columns = marker["header"].lower().split()
            is_of_2017 = self._run.columns[0] == "bytes"
            self._unit_s = _SECONDS["ms" if is_of_2017 else "us"]
        elif kind == "units":
            self._unit_s = _SECONDS[marker["unit"].lower()]
        elif kind == "in_place":
            self._in_place_only = marker.string.lower().count("place") == 1 and marker[0].lower()[0] == "i"
        elif kind == "failure":
            self._run.stopped_at_line = self._run.stopped_at_line or self._line
            if host := _FAILING_HOST.search(marker.string):
                self._run.failing_host = self._run.failing_host or host[1]
        else:
            self._read_footer(marker)

    def _read_footer(self, marker: re.Match[str]) -> None:
        is_second_average = marker["average"] and "average" in self._line_kinds
        if is_second_average and (self._earlier_lacks_header or self._previous_lacks_footer):
            raise interleaved_error(at_line(self._path, self._line))
        self._environment.apply_reported(self._run)
        self._line_kinds.update(("footer", "average") if marker["average"] else ("footer",))
        self._run.has_footer = True
        if (marker["wrong"] or "").strip("0"):
            self._run.wrong_results = True

    def _read_device(self, match: re.Match[str]) -> None:
        rank = int(match[1])
        # An excerpt may lack the banners, so a list that starts again after a header or a crash is a new run.
        may_start_again = "header" in self._line_kinds or self._run.stopped_at_line is not None
        if (rank in self._run.devices and may_start_again) or self._line_kinds & {"row", "footer"}:
            self._record_line("device", "row")
        self._line_kinds.add("device")
        name = _before_debug(match[6], keep_field=False).strip()
        name = "".join(c for c in name[:60] if c.isprintable())
        gpu = LoggedGpu(match[3], int(match[4]), match[5] or "", name, int(match[2] or 0))
        with located(at_line(self._path, self._line)):
            self._run.add_device(rank, gpu)

    def _read_communicator(self, line: str) -> None:
        """Take the numbers of ranks and nodes from NCCL's message about a new communicator."""
        if not self._run.rows and (match := _COMMUNICATOR.search(line)):
            self._run.rank_claims = [int(match[1])]
            self._run.node_claim = int(match[2]) if match[2] else self._run.node_claim

    def _start_row(self, start: re.Match[str], rest: str, label: str) -> None:
        self.drop_partial_row()
        starts_again = bool(self._run.rows) and int(start[1]) <= self._run.rows[-1].size_bytes
        if starts_again and self._environment.has_command:
            self._line_kinds.add("footer")  # An excerpt may have only commands and rows.
        if "footer" in self._line_kinds:
            self._record_line("row")
        if self._previous_lacks_footer and "header" not in self._line_kinds:
            raise interleaved_error(at_line(self._path, self._line))
        if self._in_place_only and not self._run.rows:
            self._run.notes.append(ONLY_IN_PLACE)
        self._apply_mentioned()
        if "row" not in self._line_kinds:
            self._environment.apply_all(self._run)
        self._environment.apply_reported(self._run)
        self._line_kinds.add("row")
        self._partial_row = _PartialRow(self._line, start, label, _fields(rest, label))
        self._finish_row(self._partial_row)

    def _continue_row(self, partial_row: _PartialRow, line: str) -> None:
        """Finish a row that a debug message interrupted, if this line ends with its results."""
        results: list[str] = []
        for field in reversed(_fields(line, partial_row.label)):
            if not (NUMBER.fullmatch(field) or field == "N/A"):
                break
            results.insert(0, field)
        if len(results) >= 4:
            width = _out_of_place_width(self._run.columns, results)
            results = results[-next(n for n in (2 * width, width, 4) if len(results) >= n) :]
            self._finish_row(replace(partial_row, fields=partial_row.fields + results))

    def _finish_row(self, partial_row: _PartialRow) -> None:
        if row := _parse_row(partial_row, self._run.columns, self._unit_s):
            self._run.rows.append(row)
            self._partial_row = None

    def drop_partial_row(self) -> None:
        """Give up on a row whose results never came."""
        if self._partial_row:
            self._run.notes.append(incomplete_row_note(self._partial_row.line))
        self._partial_row = None


def _test_name(program: str) -> str | None:
    """Return the program's name, or None if it was renamed so that it no longer identifies a test."""
    return program if "_perf" in program.lower() or collective_of(program) else None


def _before_debug(text: str, *, keep_field: bool = True) -> str:
    """Return the part of a line before any debug message that interrupts it.

    The message starts with a host name, which may be joined to the row's last field with no space between.
    """
    debug = _DEBUG_START.search(text)
    if not debug:
        return text
    field = _ROW_FIELD.match(debug[1]) if keep_field else None
    return text[: debug.start()] + (field[0] if field else "")


def _fields(text: str, label: str) -> list[str]:
    """Return a row's fields, without the repeats of `label`, which is what came before the row on its line.

    A launcher may put a label such as "[0]" or "3:" before each write, joined to the field before it. Another
    program may have put a time stamp before that, once a line, so any ending of `label` counts too.
    """
    text = _before_debug(text[:1000])
    if label.endswith(tuple("]):>")):
        words = label.split()[-_MAX_LABEL_WORDS:]
        for first in range(len(words)):
            text = f"{text} ".replace(" ".join(words[first:]) + " ", " ")
    # A word with a colon is another label or a time stamp.
    return [field.replace(",", ".") for field in BRACKETED_LABEL.sub(" ", text).split() if ":" not in field]


def _out_of_place_width(columns: list[str], results: list[str]) -> int:
    """Return how many fields the out-of-place results take: 4, or 8 with the timing spread that -I prints."""
    times = [index for index, name in enumerate(columns) if name == "time"]
    if len(times) == 2:
        return max(times[1] - times[0], 4)
    # With no header, the eighth field tells: i_cv% has decimals, and a count of wrong values has none.
    has_spread = len(results) >= 8 and re.fullmatch(r"\d+\.\d*", results[7]) and "." not in results[3]
    return 8 if "i_min" in columns or len(results) >= 16 or (has_spread and not columns) else 4


def _parse_row(partial_row: _PartialRow, columns: list[str], unit_s: float) -> LogRow | None:
    """Return the row of `[redop] [root] time algbw busbw wrong ...`, or None if it is not all there."""
    size_bytes, count, data_type = partial_row.start.groups()
    fields, redop, root = partial_row.fields, "", None
    if fields and fields[0].isalpha():
        redop, fields = fields[0].lower(), fields[1:]
    if _starts_with_root(fields, columns):
        root, fields = int(fields[0]), fields[1:]
    if len(fields) < 3 or not NUMBER.fullmatch(fields[0]):
        return None
    if not int(size_bytes):  # Zero bytes in no time are printed as nan GB/s.
        fields = [fields[0], "0.00", "0.00", *fields[3:]]
    cut_short = len(fields) == 3 and not re.search(r"\.\d\d", fields[2])
    if cut_short or not (NUMBER.fullmatch(fields[1]) and NUMBER.fullmatch(fields[2])):
        return None
    width = _out_of_place_width(columns, fields)
    checks = [wrong_count(field) for field in fields[3 : 2 * width : width]]
    if columns and not {"#wrong", "wrong"} & set(columns):
        # The old column is the largest rounding error, and the footer says whether it is too large.
        has_old_column = {"error", "res"} & set(columns)
        checks = [None if check is None else 0.0 for check in checks] if has_old_column else []
    elif not columns and (len(fields) in (6, 7) or (len(fields) == 8 and _is_truncated_spread(fields))):
        checks = []
    wrong, wrong_in_place = [*checks, None, None][:2]
    return LogRow(
        line=partial_row.line,
        size_bytes=int(size_bytes),
        time_s=float(Decimal(fields[0]) * Decimal(str(unit_s))),
        algbw=Decimal(fields[1]),
        busbw=Decimal(fields[2]),
        data_type=data_type.lower(),
        count=int(count),
        redop=redop,
        root=root,
        wrong=wrong,
        wrong_in_place=wrong_in_place,
        has_in_place=len(checks) == 2 and (wrong_in_place is not None or fields[3 + width] == "N/A"),
    )


def _is_truncated_spread(fields: list[str]) -> bool:
    """Return whether the fifth to seventh fields are i_min, i_max and i_p99, of a row cut off in i_cv%."""
    if not all(map(NUMBER.fullmatch, fields[4:7])):
        return False
    time, algbw, least, most, p99 = (float(fields[index]) for index in (0, 1, 4, 5, 6))
    # In-place results would have the same product of time and algbw.
    is_not_in_place = abs(least * most - time * algbw) > time * algbw / 10
    return is_not_in_place and least <= p99 <= most and least <= time <= most


def _starts_with_root(fields: list[str], columns: list[str]) -> bool:
    if not fields or not re.fullmatch("-?[0-9]{1,7}", fields[0]):
        return False
    if columns and "root" not in columns:
        return fields[0] == "-1"
    # A long time also prints as a whole number. But a time is followed by only two fields with decimals
    # (algbw and busbw), whereas a root is followed by three.
    return int(fields[0]) <= 0 or len(fields) < 4 or "." not in fields[1] or "." in fields[3]
