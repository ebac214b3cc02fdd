"""Infer a benchmark's collective and number of ranks from the numbers in its table."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from rackfabric.formats.logs.run import Row

ANY_RANKS = range(1, 10**7)
_IN_PIECES = ("all-gather", "reduce-scatter", "all-to-all", "gather", "scatter")
_TYPE_BYTES = {"char": 1, "uchar": 1, "half": 2, "int": 4, "uint": 4, "float": 4, "double": 8}


@dataclass(frozen=True, slots=True)
class Clues:
    """The clues in one sweep's rows to its collective and its number of ranks."""

    pieces: int | None  # size / (count * bytes per element), which is either 1 or the number of ranks.
    factor: tuple[float, float]  # The least and the most that busbw / algbw can be, given their rounding.
    reduces: bool
    rooted: bool
    checks_in_place: bool | None  # None where nothing was checked at all.
    old_columns: Sequence[str]  # The header, in versions where each collective had its own.


def gather_clues(rows: Sequence[Row], columns: Sequence[str]) -> Clues:
    """Return the clues in `rows` and their header, `columns`. At least one row must have a size above 0."""
    largest = max(rows, key=lambda row: row.size_bytes)
    counted_bytes = (largest.count or 0) * _type_bytes(largest.data_type)
    whole = counted_bytes and largest.size_bytes % counted_bytes == 0
    checked = [row for row in rows if row.wrong is not None and row.has_in_place]
    return Clues(
        pieces=largest.size_bytes // counted_bytes if whole else None,
        factor=_factor(rows),
        reduces=largest.redop not in ("", "none"),
        rooted=largest.root is not None and largest.root >= 0,
        checks_in_place=any(row.wrong_in_place is not None for row in checked) if checked else None,
        old_columns=columns if "error" in columns and not {"redop", "root"} <= set(columns) else (),
    )


def possible_ranks(collective: str, clues: Clues) -> range:
    """Return the numbers of ranks on which the collective would print these counts and bandwidths."""
    least, most = clues.factor
    if collective in _IN_PIECES:
        if clues.pieces is None:
            return _ranks_with_share(least, most)
        # Old versions print the bus bandwidth of a gather in both columns, so the factor proves nothing.
        return range(clues.pieces, clues.pieces + 1) if clues.pieces > 1 or least <= 0 else range(0)
    if clues.pieces not in (None, 1):
        return range(0)
    if collective == "all-reduce":
        return _ranks_with_share(least / 2, most / 2)
    return ANY_RANKS if least <= 1 <= most else range(0)


def looks_like(collective: str, clues: Clues) -> bool:
    """Tell whether the redop, root and check columns are those that the collective's test prints."""
    # Neither of these two can work in place, so their tests leave that half unchecked.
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
    return clues.reduces == (collective in ("all-reduce", "reduce-scatter", "reduce"))


def is_consistent(row: Row) -> bool:
    """Return whether a row's algbw equals its size over its time. If not, the row is corrupt."""
    if row.size_bytes <= 0 or row.time_s <= 0:
        return row.size_bytes == 0 and row.time_s >= 0
    expected = row.size_bytes / row.time_s / 1e9
    least, most = _bounds(row.algbw)
    slack = 1.02 + 1e-8 / row.time_s  # Times are printed to 0.01 us at best.
    counted_bytes = (row.count or 0) * _type_bytes(row.data_type)
    # Old versions leave a rank's own piece out of the algbw of a gather.
    without_own = 1 - counted_bytes / row.size_bytes if 0 < counted_bytes < row.size_bytes else 1
    return any(least <= rate * slack and rate <= most * slack for rate in (expected, expected * without_own))


def _type_bytes(data_type: str) -> int:
    bits = re.search("8|16|32|64", data_type)
    return int(bits[0]) // 8 if bits else _TYPE_BYTES.get(data_type, 0)


def _bounds(printed: Decimal) -> tuple[float, float]:
    """Return the range of values that round to the printed number."""
    half_step = 0.5 * 10.0 ** int(printed.as_tuple().exponent) + 1e-9 * abs(float(printed))
    return float(printed) - half_step, float(printed) + half_step


def _factor(rows: Sequence[Row]) -> tuple[float, float]:
    """Return the range of busbw / algbw that is consistent with all the rows."""
    spans = []
    for row in rows:
        (algbw_least, algbw_most), (busbw_least, busbw_most) = _bounds(row.algbw), _bounds(row.busbw)
        if algbw_least > 0:
            spans.append((busbw_least / algbw_most, busbw_most / algbw_least))
    if not spans:
        return 0.0, math.inf
    least, most = max(span[0] for span in spans), min(span[1] for span in spans)
    if least <= most:
        return least, most
    # Some row was edited or cut, so go by the middle one of the three most precise.
    best = sorted(sorted(spans, key=lambda span: span[1] - span[0])[:3])
    return best[len(best) // 2]


def _ranks_with_share(least: float, most: float) -> range:
    """Return every n for which (n - 1) / n lies between the bounds."""
    if least >= 1:
        return range(0)
    stop = math.floor(1 / (1 - most)) + 1 if most < 1 else ANY_RANKS.stop
    return range(max(math.ceil(1 / (1 - least)), 1), min(stop, ANY_RANKS.stop))
