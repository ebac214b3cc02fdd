"""A table's column of moments, for files of requests, flows and jobs: dates, epoch times or plain numbers."""

import re
from datetime import UTC, datetime
from itertools import islice
from typing import NamedTuple

import numpy as np

from rackfabric.base import limits, progress
from rackfabric.base.arrays import Floats
from rackfabric.base.errors import InputError
from rackfabric.base.files.table import CsvTable
from rackfabric.base.options import DATE_ORDERS
from rackfabric.base.units import DAY_S, HOUR_S, parse_time, quoted

_EPOCH_UNITS = ("s", "ms", "us", "ns")
_EPOCH_RANGE_S = (0.9e9, 4.1e9)  # The years 1998 to 2099.
_SERIAL_RANGE_DAYS = (36_526, 73_050)  # The years 2000 to 2099, as a spreadsheet counts days.
_SERIAL_OF_EPOCH = 25_569
_NUMBER = re.compile(r"[-+]?[\d.,' ]+(?:[eE][-+]?\d+)?")
_NUMBER_WITH_UNIT = re.compile(rf"{_NUMBER.pattern} *[^\W\d]+")
_DAY_AND_MONTH = re.compile(r"(\d\d?)([/.-])(\d\d?)\2\d\d")
_DIGITS_OF_A_DATE = re.compile(r"20\d\d[01]\d[0-3]\d ?[0-2]\d[0-5]\d[0-5]\d(\.\d+)?")
_NO_DATE = datetime(1, 1, 1)
# Spellings that dateutil refuses or misreads, each with what it is rewritten to.
_RESPELLINGS = (
    (re.compile(r"^\[(.*)\]$"), r"\1"),
    (re.compile(r"(?<=/\d{4}):| @ "), " "),  # Web servers' logs, and Kibana.
    (re.compile(r"(UTC|GMT)(?=[-+])"), ""),  # dateutil takes UTC+2 for two hours west.
    (re.compile(r"([-+]\d\d:?\d\d) ?([(\[].*| [A-Z]{3,5})$"), r"\1"),  # A zone's name after its offset.
    (re.compile(r"^(20\d\d)(\D?)([01]\d)\2(\d\d)\D{0,2}(\d\d)([-.]?)(\d\d)\6(\d\d)"), r"\1-\3-\4 \5:\7:\8"),
)
# Names such as CST, IST and BST are left out, since each has several meanings.
_ZONE_HOURS = {"PST": -8, "PDT": -7, "MST": -7, "MDT": -6, "EST": -5, "EDT": -4, "CET": 1, "CEST": 2}
_ZONE_HOURS |= {"EET": 2, "EEST": 3, "HKT": 8, "SGT": 8, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11}


class Moments(NamedTuple):
    """Times in seconds, with NaN for an empty cell, and how they were read, as in "dates".

    If they are `on_calendar`, they count from 1970. Dates without a time zone are taken as UTC.
    """

    times_s: Floats
    read_as: str
    on_calendar: bool


def read_moments(
    table: CsvTable,
    name: str,
    told: str | None,
    option: str,
    usual_unit: str | None = None,
    may_be_empty: bool = False,
) -> Moments:
    """Return a column whose name ends in `_s`.

    `told` is the unit, or the order of day and month, that the user gave with the `option`. Numbers
    take their unit from the header, else from `told`, else from their size if they are epoch times or
    a spreadsheet's dates, else from `usual_unit`.
    """
    cells = table.text(name)
    if not may_be_empty and "" in cells:
        raise InputError(f"{table.where(cells.index(''), name)}: the cell is empty. Fill it in.")
    first = list(islice(filter(None, cells), 9))  # Several, so that one bad cell is named for what it is.
    is_date = 2 * sum(map(_is_date, first)) > len(first)
    if first and not told and name not in table.header.units:
        is_date = is_date or all(map(_DIGITS_OF_A_DATE.fullmatch, filter(None, cells)))
    if told and is_date != (told in DATE_ORDERS):
        holds = "dates" if is_date else "numbers"
        raise InputError(
            f"{table.grid.path}: the times are {holds}, so {told} does not apply. Remove {option}."
        )
    if is_date:
        moments = _dates(table, name, told, option)
    else:
        moments = _numbers(table, name, told, option, usual_unit)
    known_s = moments.times_s[~np.isnan(moments.times_s)]
    if len(known_s) and np.ptp(known_s) > limits.MAX_START_S:
        raise InputError(
            f"{table.grid.path}: read as {moments.read_as}, the times are over ten years apart. "
            f"Correct them, or give {option}."
        )
    return moments


def _is_date(cell: str) -> bool:
    if _NUMBER_WITH_UNIT.fullmatch(cell):
        return False
    return not _NUMBER.fullmatch(cell) or bool(_DAY_AND_MONTH.match(cell))


def _numbers(table: CsvTable, name: str, told: str | None, option: str, usual_unit: str | None) -> Moments:
    unit, cells = table.header.units.get(name, told), table.text(name)
    if unit and told and parse_time(f"1 {unit}") != parse_time(f"1 {told}"):
        raise InputError(f"{table.grid.path}: the header gives the times in {unit}. Remove {option}.")
    if any(cell[-1:].isalpha() for cell in cells):
        times_s = table.parsed(name, lambda cell: time_in_cell_s(cell, unit))
        return Moments(times_s, "times with units", on_calendar=False)

    values = table.numbers_as_written(name, empty=np.nan)
    known = values[~np.isnan(values)]
    if not known.any():
        return Moments(values, "seconds", on_calendar=False)
    unit = unit or _unit_from_size(table, name, known, option) or usual_unit
    if unit is None:
        raise InputError(
            f"{table.where(int(np.nanargmax(values)), name)}: the time has no unit. "
            f"Put it in the header, as in {quoted(table.heading(name) + ' (ms)')}, or give {option}."
        )
    unit_s = parse_time(f"1 {unit}")
    if unit_s == DAY_S and _lie_within(known, _SERIAL_RANGE_DAYS):
        return Moments((values - _SERIAL_OF_EPOCH) * DAY_S, "a spreadsheet's dates", on_calendar=True)
    is_epoch = _lie_within(known * unit_s, _EPOCH_RANGE_S)
    return Moments(values * unit_s, f"{unit} since 1970" if is_epoch else unit, is_epoch)


def _lie_within(values: Floats, ends: tuple[float, float]) -> bool:
    return bool(ends[0] <= values.min() and values.max() <= ends[1])


def _unit_from_size(table: CsvTable, name: str, values: Floats, option: str) -> str | None:
    """Return the unit of epoch times or of a spreadsheet's dates, or None for other numbers."""
    for unit in _EPOCH_UNITS:
        if _lie_within(values * parse_time(f"1 {unit}"), _EPOCH_RANGE_S):
            return unit
    # A spreadsheet needs five decimals for a second.
    if not _lie_within(values, _SERIAL_RANGE_DAYS) or np.allclose(values, values.round(3), rtol=0, atol=1e-9):
        return None
    # No trace lasts under a second, and only days fall on whole seconds when they are multiplied out.
    as_days_s = values * DAY_S
    if np.ptp(values) < 1 or (len(values) > 2 and np.abs(as_days_s - as_days_s.round()).max() < 1e-3):
        return "d"
    raise InputError(
        f"{table.where(0, name)}: {quoted(table.text(name)[0])} may be seconds, or a spreadsheet's date. "
        f"Give {option} as s or d."
    )


def time_in_cell_s(cell: str, unit: str | None) -> float:
    """Return a cell such as "5 ms", or NaN for an empty one. A bare number is in `unit`."""
    if not cell:
        return np.nan
    return parse_time(f"{cell} {unit}" if unit and cell[-1].isdigit() else cell)


def _dates(table: CsvTable, name: str, told: str | None, option: str) -> Moments:
    from dateutil import parser

    cells, known_s = table.text(name), {"": np.nan}
    is_day_first = told == "day-first" if told else _is_day_first(table, name, option)
    for row, cell in enumerate(cells):
        if cell in known_s:
            continue
        spelled = cell[:120]
        for pattern, replacement in _RESPELLINGS:
            spelled = pattern.sub(replacement, spelled)
        try:
            moment = parser.parse(
                spelled,
                default=_NO_DATE,
                dayfirst=is_day_first and bool(_DAY_AND_MONTH.match(cell)),
                tzinfos=_offset_s,
            )
            known_s[cell] = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        except (ValueError, ArithmeticError):
            moment = _NO_DATE
        if moment.year == _NO_DATE.year:
            raise InputError(
                f"{table.where(row, name)}: {quoted(cell)} is not a date with its time. "
                "Write it like 2023-11-16 18:15:46.68, with any time zone as +01:00."
            )
        if not row % 10_000:
            progress.detail("Reading dates", row, len(cells))
    return Moments(np.array([known_s[cell] for cell in cells]), "dates", on_calendar=True)


def _offset_s(zone: str | None, offset_s: int | None) -> int | None:
    if zone and offset_s is None:
        if zone not in _ZONE_HOURS:
            raise ValueError(zone)
        return HOUR_S * _ZONE_HOURS[zone]
    return offset_s


def _is_day_first(table: CsvTable, name: str, option: str) -> bool:
    """Return the order of dates such as 01/02/2024, if the column shows it or it makes no difference."""
    matches = filter(None, map(_DAY_AND_MONTH.match, table.text(name)))
    dates = {(int(match[1]), int(match[3]), match[2]) for match in matches}
    day_first = any(first > 12 or mark == "." for first, _, mark in dates)
    month_first = any(second > 12 for _, second, _ in dates)
    if day_first and month_first:
        raise InputError(
            f"{table.grid.path}: some dates start with the day, and some with the month. Use one."
        )
    if not day_first and not month_first and len(dates) > 1:
        cell = next(cell for cell in table.text(name) if _DAY_AND_MONTH.match(cell))
        raise InputError(
            f"{table.where(table.text(name).index(cell), name)}: {quoted(cell)} may start with the day or "
            f"the month. Give {option} as {' or '.join(DATE_ORDERS)}."
        )
    return day_first
