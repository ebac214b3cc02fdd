"""Traces of inference requests, as CSV, JSON lines or a JSON array. The content tells which."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rackfabric.base import limits
from rackfabric.base.arrays import Floats, Ints
from rackfabric.base.errors import InputError, at_line
from rackfabric.base.files.json_yaml import parse_json
from rackfabric.base.files.shipped import resolve
from rackfabric.base.files.table import CsvTable, find_header, fold_name, parse_table, table_of_records
from rackfabric.base.files.text import read_text
from rackfabric.base.files.times import read_moments
from rackfabric.base.units import format_time

_TIME, _INPUT, _OUTPUT = "timestamp_s", "context_tokens", "generated_tokens"
_COLUMNS = {
    _TIME: ("arrival", "arrival_time", "arrived_at", "time", "start_time", "created", "created_at"),
    _INPUT: (
        *("input_tokens", "input_length", "input_len", "prompt_tokens", "prompt_len", "request_tokens"),
        *("num_prefill_tokens", "isl"),
    ),
    _OUTPUT: (
        *("output_tokens", "output_length", "output_len", "completion_tokens", "response_tokens"),
        *("num_decode_tokens", "osl"),
    ),
}
_MOONCAKE_HEADINGS = ["timestamp", "inputlength", "outputlength"]


class Requests(NamedTuple):
    """Requests in the order of their arrival, the first at 0. `read_as` says how a file's times were read."""

    arrival_s: Floats
    input_tokens: Ints
    output_tokens: Ints
    read_as: str = ""

    @property
    def in_words(self) -> str:
        """A sentence from which users can tell whether the times were understood."""
        count, span_s = len(self.arrival_s), float(self.arrival_s[-1])
        pace = f"over {format_time(span_s)}, {count / span_s:.3g} a second" if span_s else "all at once"
        arrive = "request arrives" if count == 1 else "requests arrive"
        return f"With the trace's times read as {self.read_as or 's'}, {count:,} {arrive} {pace}."


def read_requests(name: str | Path, base: Path | None = None, time_format: str | None = None) -> Requests:
    """Return the requests in a file, whose path is relative to `base`."""
    path = resolve(name, base)
    text = read_text(path)
    if is_json := text.lstrip().startswith(("{", "[")):
        table = table_of_records(*_records(text, path), path, _COLUMNS)
    else:
        table = parse_table(text, path, find_header(text, path, _COLUMNS), _COLUMNS)
    if len(table) > limits.MAX_REQUESTS:
        raise InputError(
            f"{path}: {len(table):,} requests; the limit is {limits.MAX_REQUESTS:,}. Shorten it."
        )
    moments = read_moments(table, _TIME, time_format, "time_format", _usual_unit(table, is_json))
    order = np.argsort(moments.times_s, kind="stable")
    arrival_s = moments.times_s[order] - moments.times_s.min()
    return Requests(arrival_s, _tokens(table, _INPUT)[order], _tokens(table, _OUTPUT)[order], moments.read_as)


def _usual_unit(table: CsvTable, is_json: bool) -> str | None:
    """Return the unit of a bare number, or None if the file's other signs disagree.

    Mooncake's traces are JSON lines in whole milliseconds. The public tables count seconds.
    """
    is_mooncake = [fold_name(table.heading(name)) for name in _COLUMNS] == _MOONCAKE_HEADINGS
    is_whole = all(cell.removesuffix(".0").isdigit() for cell in table.text(_TIME))
    if is_mooncake:
        return "ms" if is_json or is_whole else None
    return None if is_json and is_whole else "s"


def _tokens(table: CsvTable, column: str) -> Ints:
    counts = table.integers(column)
    if len(wrong := np.flatnonzero((counts < 0) | (counts > limits.MAX_TOKENS))):
        raise InputError(f"{table.where(wrong[0], column)}: give a number from 0 to {limits.MAX_TOKENS:,}.")
    return np.maximum(counts, 1)  # An empty prompt still has a start token, and an empty answer an end token.


def _records(text: str, path: Path) -> tuple[list[Any], list[int] | None]:
    """Return the requests of a JSON array, or those of JSON lines with each one's line."""
    if text.lstrip().startswith("["):
        return parse_json(text, path), None
    lines = {number: line for number, line in enumerate(text.split("\n"), start=1) if line.strip()}
    records = []
    for number, line in lines.items():
        try:
            records.append(parse_json(line, path))
        except InputError:
            where = at_line(path, number)
            raise InputError(f"{where}: not valid JSON. Give one whole request on each line.") from None
    return records, list(lines)
