"""The output of nccl-tests and rccl-tests: printed, or as CSV or JSON.

Every reader returns the runs as the log states them. This module checks them, and splits them into sweeps.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rackfabric.base import limits
from rackfabric.base.arrays import Floats
from rackfabric.base.errors import InputError, at_line, choose
from rackfabric.base.files.text import read_text
from rackfabric.base.units import quoted
from rackfabric.formats.logs import environment, identify, printed, records, software
from rackfabric.formats.logs.causes import StatedCause
from rackfabric.formats.logs.run import (
    COLLECTIVES,
    LoggedGpu,
    LoggedRun,
    LogRow,
    collective_of,
    without_colours,
)
from rackfabric.view.words import counted

# Each takes the text and its path, and returns None for text in another format. Text that none of them
# recognises is read as a printed table, which may lie anywhere in a job's output.
_READERS: tuple[Callable[[str, str | Path], list[LoggedRun] | None], ...] = (
    records.parse_json_log,
    records.parse_csv_log,
)
_MAX_NOTES = 10


@dataclass(frozen=True)
class Participants:
    """The GPUs that a log lists, host by host, and the faults that their messages state.

    In a log of the acceptance script, `places` are their numbers in a cluster of `racks`.
    """

    gpus: tuple[LoggedGpu, ...] = ()
    places: tuple[int, ...] = ()
    racks: int = 0
    stated_causes: tuple[StatedCause, ...] = ()

    @property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys(gpu.host for gpu in self.gpus if gpu.host))


@dataclass(frozen=True, eq=False)
class Sweep:
    """One collective's measured out-of-place times over rising sizes, which may start with zeros.

    `nodes` counts hosts, and is None where neither the log nor the caller tells it. `notes` says what was
    inferred or left out, and is meant to be shown. If the run was split, `groups` of `ranks` each all ran at
    once on those hosts, with the ranks numbered host by host. `aggregated` calls were grouped into
    each launch, and `forced` holds the environment variables that forced NCCL's choices.
    `library_version` and `transport` are empty where the log does not tell them.
    """

    collective: str
    ranks: int
    nodes: int | None
    gpu_name: str | None
    size_bytes: Floats
    time_s: Floats
    source: str
    notes: tuple[str, ...] = ()
    groups: tuple[tuple[int, ...], ...] = ()
    aggregated: int = 1
    forced: tuple[tuple[str, str], ...] = ()
    participants: Participants = Participants()
    library_version: str = ""
    transport: str = ""


@dataclass(frozen=True)
class FailedRun:
    """A run that crashed, hung or computed wrong values. `collective` is None if the log does not name it.

    `error` quotes the library, and names the host that raised it. `size_bytes` is the largest size that was
    to run, and `groups` and `forced` are as in a `Sweep`. Each is empty or 0 if the log does not tell.
    """

    source: str
    collective: str | None
    reason: str
    participants: Participants
    error: str = ""
    size_bytes: int = 0
    groups: tuple[tuple[int, ...], ...] = ()
    forced: tuple[tuple[str, str], ...] = ()


@dataclass
class LogContents:
    """A log's runs. `left_out` says why each of the others is neither a sweep nor a failure."""

    sweeps: list[Sweep] = field(default_factory=list)
    failed: list[FailedRun] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)


class _LogFlags(NamedTuple):
    collective: str | None
    ranks: int | None
    nodes: int | None


def log_text(path: str | Path) -> str:
    return without_colours(read_text(path, drop_nuls=True))


def parse_log(
    text: str, path: str | Path, *, collective: str | None, ranks: int | None, nodes: int | None
) -> LogContents:
    """Return every run in a `log_text`. The keywords supply what the log does not tell.

    A run that is of another test, or contradicts a keyword, is left out. If all are, it is an error.
    """
    for flag, value, least in (("--ranks", ranks, 2), ("--nodes", nodes, 1)):
        if value is not None and value < least:
            raise InputError(f"{flag} must be {least} or more, not {value}.")
    flags = _LogFlags(collective and choose("collective", collective, COLLECTIVES), ranks, nodes)
    contents = LogContents()
    for run in _parse_runs(text, path):
        where, named, failure = at_line(path, run.line), collective_of(run.test or ""), _failure(run)
        if run.test and not named:
            # Such a test says nothing of the cluster, even by failing: hypercube_perf fails on sound servers.
            failed = " FAILED, and" if failure else ""
            contents.left_out.append(
                f"{where}: the test {quoted(run.test)}{failed} is not modelled. "
                f"Run one of: {', '.join(COLLECTIVES)}."
            )
            continue
        if failure:
            contents.failed.append(_failed_run(run, where, named, failure))
        for rows in _split(run.rows, path):
            where = at_line(path, rows[0].line)
            try:
                if not _has_wrong_values(run, rows):
                    contents.sweeps.append(_sweep(run, rows, where, flags))
            except identify.MissingFlagError as error:
                raise InputError(f"{where}: {error}") from None
            except InputError as error:
                if not failure:
                    contents.left_out.append(f"{where}: {error}")
    if contents.sweeps or contents.failed:
        return contents
    if contents.left_out:
        raise InputError(contents.left_out[0])
    raise InputError(
        f"{path}: there are no rows of results. Give the output of an nccl-tests or rccl-tests program, "
        "with its columns size, count, type, time, algbw and busbw, or its CSV or JSON."
    )


def _parse_runs(text: str, path: str | Path) -> list[LoggedRun]:
    for parse in _READERS:
        if (runs := parse(text, path)) is not None:
            return runs
    return printed.parse_printed(text, path)


def _split(rows: list[LogRow], path: str | Path) -> list[list[LogRow]]:
    """Split a run's rows wherever the sizes start again, or the type, the operation or the root changes."""

    def kind(row: LogRow) -> tuple[object, ...]:
        return row.data_type, row.redop, row.root

    parts = [rows[:1]] if rows else []
    for before, row in pairwise(rows):
        if row.size_bytes < before.size_bytes or kind(row) != kind(before):
            parts.append([])
        parts[-1].append(row)
    # Repeats of a sweep all start from the same size. If each part starts from a larger size than the one
    # before, concurrent runs were writing to the same log.
    for first, second, third in zip(parts, parts[1:], parts[2:], strict=False):
        rising = first[0].size_bytes < second[0].size_bytes < third[0].size_bytes
        if rising and kind(first[0]) == kind(second[0]) == kind(third[0]):
            raise printed.interleaved_error(at_line(path, second[0].line))
    return parts


def _sweep(run: LoggedRun, rows: list[LogRow], where: str, flags: _LogFlags) -> Sweep:
    notes = list(run.notes)
    if run.stopped_at_line:
        notes.append(f"The run failed at line {run.stopped_at_line}; the rows before that are used.")
    valid = _valid_rows(run, rows, notes)
    clues = identify.gather_clues(valid, run.columns)
    notes = _truncate_notes(notes)
    identify.check_groups(run)
    collective = identify.infer_collective(run, clues, flags.collective, flags.ranks, notes)
    ranks = identify.infer_ranks(run, identify.possible_ranks(collective, clues), flags.ranks, notes)
    groups = identify.groups_of(run, ranks, notes)
    nodes = identify.infer_nodes(run, ranks * max(len(groups), 1), flags.nodes, notes)
    forced = environment.sorted_variables(run.forced)
    if forced:
        notes.append(f"The run had {' '.join(map('='.join, forced))}, and so has the prediction.")
    notes += software.unmodelled_notes(name for name, value in run.forced.items() if value)
    if run.aggregated > 1:
        notes.append(f"The run made {run.aggregated} calls as one, and so does the prediction.")
    return Sweep(
        collective=collective,
        ranks=ranks,
        nodes=nodes,
        gpu_name=identify.gpu_name(run),
        size_bytes=np.array([row.size_bytes for row in valid], dtype=np.float64),
        time_s=np.array([row.time_s for row in valid]),
        source=where,
        notes=tuple(notes),
        groups=groups,
        aggregated=run.aggregated,
        forced=forced,
        participants=_participants(run),
        library_version=run.forced.get(software.VERSION, ""),
        transport=run.forced.get(software.TRANSPORT, ""),
    )


def _failed_run(run: LoggedRun, where: str, collective: str | None, reason: str) -> FailedRun:
    participants, stamp = _participants(run), run.stamp
    if stamp and participants.places and stamp.split > 1:
        group_of = {gpu: rank % stamp.split for rank, gpu in enumerate(stamp.gpus)}
        numbers = [group_of[place] for place in participants.places]
    else:
        numbers = [gpu.group for gpu in participants.gpus]
    groups: dict[int, list[int]] = {}
    for position, number in enumerate(numbers):
        groups.setdefault(number, []).append(position)
    is_split = len(groups) > 1 and len(set(map(len, groups.values()))) == 1
    return FailedRun(
        source=where,
        collective=collective,
        reason=reason,
        participants=participants,
        error=run.errors.error,
        size_bytes=run.max_size_bytes or (stamp.size_bytes if stamp else 0),
        groups=tuple(map(tuple, groups.values())) if is_split else (),
        forced=environment.sorted_variables(run.forced),
    )


def _participants(run: LoggedRun) -> Participants:
    """The script's names of hosts come before the log's own, which may be shortened or absent."""
    ranks, stamp, causes = identify.ranks_host_by_host(run), run.stamp, tuple(sorted(run.stated_causes))
    if stamp and not run.rows and len(ranks) != len(stamp.gpus):
        return Participants(
            tuple(LoggedGpu(host, 0) for host in stamp.hosts), stamp.gpus, stamp.racks, causes
        )
    if stamp and sorted(ranks) == list(range(len(stamp.gpus))):
        gpus = tuple(replace(run.devices[rank], host=stamp.hosts[rank]) for rank in ranks)
        return Participants(gpus, tuple(stamp.gpus[rank] for rank in ranks), stamp.racks, causes)
    listed = [run.devices[rank] for rank in ranks]
    if not listed and run.failing_host:
        listed = [LoggedGpu(run.failing_host, 0)]
    return Participants(tuple(listed), stated_causes=causes)


def _has_wrong_values(run: LoggedRun, rows: list[LogRow]) -> bool:
    return run.wrong_results or any(max(row.wrong or 0, row.wrong_in_place or 0) >= 1 for row in rows)


def _failure(run: LoggedRun) -> str | None:
    """Return how a run failed, or None if it did not."""
    if _has_wrong_values(run, run.rows):
        return "computed wrong values"
    if run.stopped_at_line:
        return f"crashed or timed out at line {run.stopped_at_line}"
    if not run.rows:
        return "hung, or its log was cut short" if run.test or run.devices or run.columns else None
    if not run.has_footer and run.rows[-1].size_bytes < run.last_size_bytes:
        return "hung before its last size, or its log was cut short"
    if run.stamp and len(run.devices) != len(run.stamp.gpus):
        return f"listed {counted(len(run.devices), 'rank')} where {len(run.stamp.gpus):,} were started"
    return None


def _valid_rows(run: LoggedRun, rows: list[LogRow], notes: list[str]) -> list[LogRow]:
    if "cputime" in run.columns:
        raise InputError("the log gives the CPU's time, not the collective's. Run the test without -C 1.")
    valid = [row for row in rows if identify.is_consistent(row) and row.size_bytes <= limits.MAX_SIZE_BYTES]
    damaged = sorted(set(rows) - set(valid), key=lambda row: row.line)
    if not any(row.size_bytes for row in rows):
        raise InputError("every size is zero. Run the test with larger sizes, as with -b 1M -e 8G -f 2.")
    if len(damaged) >= sum(row.size_bytes > 0 for row in valid):
        raise InputError("algbw is not the size over the time. Are the columns in bytes, us and GB/s?")
    notes += [
        f"The row at line {row.line} is left out: its algbw is not its size over its time." for row in damaged
    ]
    return valid


def _truncate_notes(notes: list[str]) -> list[str]:
    """Return at most `_MAX_NOTES` notes, followed by a count of the rest."""
    more = len(notes) - _MAX_NOTES
    return [*notes[:_MAX_NOTES], f"There are {more} more such notes."] if more > 0 else notes
