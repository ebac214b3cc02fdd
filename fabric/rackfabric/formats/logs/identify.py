"""Determine a sweep's collective, ranks and nodes from its log's text, its columns and the user's flags."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import chain

from rackfabric.base.errors import InputError
from rackfabric.formats.logs.run import COLLECTIVES, LoggedGpu, LoggedRun, LogRow, collective_of
from rackfabric.view.words import counted

_ANY_RANKS = range(1, 10**7)
# These count one rank's piece in the `count` column, and the whole buffer in `size`.
_IN_PIECES = ("all-gather", "reduce-scatter", "all-to-all", "gather", "scatter")
_REDUCING = ("all-reduce", "reduce-scatter", "reduce")
_ONE_RANK = (
    "the run had one rank, so nothing crossed a link. "
    "Run it with -g above 1, or built with MPI=1 under mpirun."
)
_TYPE_BYTES = {"char": 1, "uchar": 1, "half": 2, "int": 4, "uint": 4, "float": 4, "double": 8}


@dataclass(frozen=True, slots=True)
class ColumnClues:
    """The clues in one sweep's rows to its collective and its number of ranks."""

    pieces: int | None  # size / (count * bytes per element), which is either 1 or the number of ranks.
    bus_factor: tuple[float, float]  # The range of busbw / algbw, given their rounding.
    reduces: bool
    rooted: bool
    checks_in_place: bool | None  # None where nothing was checked at all.
    old_columns: Sequence[str]  # The header, in versions where each collective had its own.


class MissingFlagError(InputError):
    """The log lacks a fact that the user must supply with a flag."""


def infer_collective(
    run: LoggedRun, clues: ColumnClues, flag: str | None, ranks: int | None, notes: list[str]
) -> str:
    """Return the collective: the one the log names, or else the flag's, or else the only one that fits."""
    if named := collective_of(run.test or ""):
        if flag not in (None, named):
            raise InputError(f"--collective is {flag}, but the log says {named}. Leave the flag out.")
        return named
    possible = [name for name in COLLECTIVES if any(n > 1 for n in possible_ranks(name, clues))]
    likely = [name for name in possible if _matches_columns(name, clues)]
    # The number of ranks helps: only on two does all-reduce print the same bandwidths as send-recv.
    stated = _listed_ranks(run) or ranks
    if stated:
        likely = [name for name in likely if stated in possible_ranks(name, clues)] or likely
    candidates = " or ".join(likely or possible)
    if flag:
        if flag not in possible or (likely and flag not in likely and clues.reduces != (flag in _REDUCING)):
            fit = f"those of {candidates}" if possible else "not its"
            raise InputError(f"--collective is {flag}, but the columns are {fit}. Check the flag.")
        if likely and flag not in likely:
            notes.append(f"Read as {flag}, as asked, though the columns look like {candidates}.")
        return flag
    if len(likely) == 1:
        notes.append(f"The log does not name its collective; its columns are those of {likely[0]}.")
        return likely[0]
    if len(run.mentioned) == 1 and run.mentioned <= set(likely):
        notes.append(f"The collective, {min(run.mentioned)}, is taken from the command that the log shows.")
        return min(run.mentioned)
    if not possible and (_listed_ranks(run) == 1 or clues.bus_factor[0] <= 0):  # One rank's busbw is zero.
        raise InputError(_ONE_RANK)
    fit = f"fit {candidates}" if possible else "fit none"
    raise MissingFlagError(f"the log does not name its collective, and its columns {fit}. Give --collective.")


def infer_ranks(run: LoggedRun, possible: range, flag: int | None, notes: list[str]) -> int:
    """Return the number of ranks, which must be among the `possible` ones if the columns allow any."""
    possible = possible or _ANY_RANKS
    listed = _listed_ranks(run)
    stated = next((n for n in (listed, *run.rank_claims) if n and n in possible), None)
    if stated is None and len(possible) == 1:
        stated = possible[0]
        caveat = f", though its list of ranks shows {listed}" if listed else ""
        notes.append(f"The log's columns tell that there were {stated} ranks{caveat}.")
    if stated == 1:
        raise InputError(_ONE_RANK)
    if flag is not None and flag != stated:
        # The list of ranks may be truncated, so a larger --ranks is accepted if the columns allow it.
        only_listed = stated == listed and len(possible) > 1 and flag > (listed or 0)
        if flag not in possible or not (stated is None or only_listed):
            shown = stated or f"{possible[0]} to {possible[-1]}"
            raise InputError(f"--ranks is {flag}, but the log shows {shown} ranks. Check the flag.")
        if stated:
            notes.append(f"Read as {flag} ranks, as asked, though the log lists {stated}.")
        return flag
    if stated is None:
        bounded = possible[-1] < _ANY_RANKS[-1]
        span = f" (its columns allow {possible[0]} to {possible[-1]})" if bounded else ""
        raise MissingFlagError(f"the log does not tell its number of ranks{span}. Give --ranks.")
    return stated


def check_groups(run: LoggedRun) -> None:
    """Refuse a split run whose groups differ in size, since its one table is a mean over all of them."""
    sizes = Counter(device.group for device in run.devices.values()).values()
    if len(set(sizes)) > 1 and not _has_gaps(run):
        raise InputError(
            f"the run was split into groups of {min(sizes)} to {max(sizes)} ranks, and its times are a mean "
            "over them all. Choose an NCCL_TESTS_SPLIT that gives equal groups, or, if the list of ranks was "
            "cut short, give the whole log."
        )


def ranks_host_by_host(run: LoggedRun) -> list[int]:
    """Return the listed ranks, with those of each host together."""
    hosts: dict[str, list[int]] = {}
    for rank in sorted(run.devices):
        hosts.setdefault(run.devices[rank].host, []).append(rank)
    return list(chain.from_iterable(hosts.values()))


def groups_of(run: LoggedRun, ranks: int, notes: list[str]) -> tuple[tuple[int, ...], ...]:
    """Return the ranks of each group of a split run; none if it was not split, or its list does not tell.

    Ranks are numbered host by host, as a prediction places them, even if they were launched round-robin.
    """
    groups: dict[int, list[int]] = {}
    for position, rank in enumerate(ranks_host_by_host(run)):
        groups.setdefault(run.devices[rank].group, []).append(position)
    if len(groups) < 2:
        return ()
    if any(len(group) != ranks for group in groups.values()) or _has_gaps(run):
        notes.append(
            "The run was split, but its list of ranks is shortened, so one group is predicted alone. "
            "Give the whole log to predict them all at once."
        )
        return ()
    notes.append(f"The run was split into {len(groups)} groups that ran at once, and all are predicted so.")
    return tuple(map(tuple, groups.values()))


def infer_nodes(run: LoggedRun, ranks: int, flag: int | None, notes: list[str]) -> int | None:
    """Return the number of hosts: the flag's, or else the log's, or None if neither tells."""
    devices = run.devices if len(run.devices) == ranks else _first_group(run)
    groups = len({device.group for device in run.devices.values()})
    stated = run.node_claim if run.node_claim and 0 < run.node_claim <= ranks else None
    if len(devices) == ranks:
        # The same GPU twice means that containers on different hosts share a name.
        distinct = len(set(devices.values())) == ranks and all(device.host for device in devices.values())
        stated = len({device.host for device in devices.values()}) if distinct else stated
    elif stated is None and groups == 1:
        stated = _nodes_from_some_ranks(devices, ranks)
        if stated and flag is None:
            notes.append(f"The list of ranks is shortened; the part shown implies {counted(stated, 'node')}.")
    if flag is None:
        return stated
    if flag > ranks:
        raise InputError(f"--nodes is {flag}, which is more than the log's {ranks} ranks. Check the flag.")
    if stated not in (None, flag):
        notes.append(f"Read as {counted(flag, 'node')}, as asked, though the log shows {stated}.")
    return flag


def gpu_name(run: LoggedRun) -> str | None:
    """Return the name that most of the listed GPUs have."""
    names = Counter(device.name for device in run.devices.values() if device.name)
    return names.most_common(1)[0][0] if names else None


def _has_gaps(run: LoggedRun) -> bool:
    return set(run.devices) != set(range(len(run.devices)))


def _first_group(run: LoggedRun) -> dict[int, LoggedGpu]:
    first = run.devices[min(run.devices)].group if run.devices else 0
    return {rank: device for rank, device in run.devices.items() if device.group == first}


def _listed_ranks(run: LoggedRun) -> int | None:
    """Return the number of ranks in the log's list, or in its first group if the run was split."""
    group = _first_group(run)
    if len(group) < len(run.devices):
        return len(group)
    return max(group) + 1 if group else None


def _nodes_from_some_ranks(devices: dict[int, LoggedGpu], ranks: int) -> int | None:
    """Infer the number of nodes from an incomplete list of ranks.

    Each node is assumed to hold an equal block of consecutive ranks. Return None unless one block size fits.
    """
    numbered = len({device.number for device in devices.values()}) > 1
    hosts = len({device.host for device in devices.values()})

    def agrees(per_node: int) -> bool:
        placed = {(rank // per_node, device.host) for rank, device in devices.items()}
        in_order = not numbered or all(device.number == rank % per_node for rank, device in devices.items())
        return in_order and len(placed) == hosts == len({node for node, _ in placed})

    block_sizes = [n for n in range(1, min(ranks, 1024) + 1) if ranks % n == 0 and agrees(n)]
    return ranks // block_sizes[0] if len(block_sizes) == 1 and max(devices) < ranks else None


def gather_clues(rows: Sequence[LogRow], columns: Sequence[str]) -> ColumnClues:
    """Return the clues in `rows` and their header, `columns`. At least one row must have a size above 0."""
    largest = max(rows, key=lambda row: row.size_bytes)
    counted_bytes = _counted_bytes(largest)
    whole = counted_bytes and largest.size_bytes % counted_bytes == 0
    checked = [row for row in rows if row.wrong is not None and row.has_in_place]
    return ColumnClues(
        pieces=largest.size_bytes // counted_bytes if whole else None,
        bus_factor=_bus_factor(rows),
        reduces=largest.redop not in ("", "none"),
        rooted=largest.root is not None and largest.root >= 0,
        checks_in_place=any(row.wrong_in_place is not None for row in checked) if checked else None,
        old_columns=columns if "error" in columns and not {"redop", "root"} <= set(columns) else (),
    )


def possible_ranks(collective: str, clues: ColumnClues) -> range:
    """Return the numbers of ranks on which the collective would print these counts and bandwidths."""
    least, most = clues.bus_factor
    if collective in _IN_PIECES:
        if clues.pieces is None:
            return _ranks_with_share(least, most)
        # Old versions print the bus bandwidth of a gather in both columns, so their ratio proves nothing.
        return range(clues.pieces, clues.pieces + 1) if clues.pieces > 1 or least <= 0 else range(0)
    if clues.pieces not in (None, 1):
        return range(0)
    if collective == "all-reduce":
        return _ranks_with_share(least / 2, most / 2)
    return _ANY_RANKS if least <= 1 <= most else range(0)


def _matches_columns(collective: str, clues: ColumnClues) -> bool:
    """Return whether the redop, root and check columns are those that the collective's test prints."""
    # These two cannot work in place, so their tests do not check the in-place results.
    unchecked = collective in ("all-to-all", "send-recv")
    if clues.old_columns and collective in ("all-gather", "all-to-all"):
        if ("redop" in clues.old_columns) != (collective == "all-to-all"):
            return False
    elif clues.checks_in_place == unchecked and not clues.old_columns:
        return False
    if clues.rooted != (collective in ("broadcast", "reduce", "gather", "scatter")):
        return False
    if collective == "send-recv":  # Its test prints "sum", except in the old versions.
        return not (clues.old_columns and clues.reduces)
    return clues.reduces == (collective in _REDUCING)


def is_consistent(row: LogRow) -> bool:
    """Return whether a row's algbw equals its size over its time. If not, the row is corrupt."""
    if row.size_bytes <= 0 or row.time_s <= 0:
        return row.size_bytes == 0 and row.time_s >= 0
    expected = row.size_bytes / row.time_s / 1e9
    least, most = _rounding_range(row.algbw)
    slack = 1.02 + 1e-8 / row.time_s  # Times are printed to 0.01 us at best.
    counted_bytes = _counted_bytes(row)
    # Old versions leave a rank's own piece out of the algbw of a gather.
    without_own = 1 - counted_bytes / row.size_bytes if 0 < counted_bytes < row.size_bytes else 1
    return any(least <= rate * slack and rate <= most * slack for rate in (expected, expected * without_own))


def _counted_bytes(row: LogRow) -> int:
    """Return the count times the size of the data type, or 0 if either is not known."""
    bits = re.search("8|16|32|64", row.data_type)
    return (row.count or 0) * (int(bits[0]) // 8 if bits else _TYPE_BYTES.get(row.data_type, 0))


def _rounding_range(printed: Decimal) -> tuple[float, float]:
    """Return the range of values that round to the printed number."""
    half_step = 0.5 * 10.0 ** int(printed.as_tuple().exponent) + 1e-9 * abs(float(printed))
    return float(printed) - half_step, float(printed) + half_step


def _bus_factor(rows: Sequence[LogRow]) -> tuple[float, float]:
    """Return the range of busbw / algbw that is consistent with all the rows."""
    spans = []
    for row in rows:
        algbw_least, algbw_most = _rounding_range(row.algbw)
        busbw_least, busbw_most = _rounding_range(row.busbw)
        if algbw_least > 0:
            spans.append((busbw_least / algbw_most, busbw_most / algbw_least))
    if not spans:
        return 0.0, math.inf
    least, most = max(span[0] for span in spans), min(span[1] for span in spans)
    if least <= most:
        return least, most
    # Some row was edited or cut, so use the median of the three most precise rows.
    best = sorted(sorted(spans, key=lambda span: span[1] - span[0])[:3])
    return best[len(best) // 2]


def _ranks_with_share(least: float, most: float) -> range:
    """Return every n for which (n - 1) / n lies between the bounds."""
    if least >= 1:
        return range(0)
    stop = math.floor(1 / (1 - most)) + 1 if most < 1 else _ANY_RANKS.stop
    return range(max(math.ceil(1 / (1 - least)), 1), min(stop, _ANY_RANKS.stop))
