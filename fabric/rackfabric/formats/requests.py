"""Traces of inference requests: Azure's CSV and Mooncake's JSON lines, told apart by their content."""

from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rackfabric.base import limits
from rackfabric.base.arrays import Floats, Ints
from rackfabric.base.errors import InputError, at_line
from rackfabric.base.files.json_yaml import parse_json
from rackfabric.base.files.shipped import resolve
from rackfabric.base.files.table import CsvTable, find_header, fold_name, parse_table
from rackfabric.base.files.text import read_text
from rackfabric.base.units import quoted

_COLUMNS = {
    "timestamp": ("arrival", "arrival_s", "time_s"),
    "context_tokens": ("input_tokens", "input_length", "prompt_tokens"),
    "generated_tokens": ("output_tokens", "output_length"),
}
_MAX_BY_JSON_KEY = {"timestamp": 1e18, "input_length": limits.MAX_TOKENS, "output_length": limits.MAX_TOKENS}


class Requests(NamedTuple):
    """Requests in the order of their arrival, the first at 0."""

    arrival_s: Floats
    input_tokens: Ints
    output_tokens: Ints


def read_requests(name: str | Path, base: Path | None = None) -> Requests:
    """Return the requests in a file, whose path is relative to `base`."""
    path = resolve(name, base)
    text = read_text(path)
    parse = _from_json_lines if text.lstrip().startswith("{") else _from_csv
    arrival_s, inputs, outputs = parse(text, path)
    if len(arrival_s) > limits.MAX_REQUESTS:
        raise InputError(
            f"{path}: {len(arrival_s):,} requests; the limit is {limits.MAX_REQUESTS:,}. Shorten it."
        )
    if np.ptp(arrival_s) > limits.MAX_START_S:
        raise InputError(f"{path}: the requests are over ten years apart. Check the timestamps.")
    order = np.argsort(arrival_s, kind="stable")
    # An empty prompt still has a start token, and an empty answer an end token.
    return Requests(
        arrival_s[order] - arrival_s.min(), np.maximum(inputs[order], 1), np.maximum(outputs[order], 1)
    )


def _from_csv(text: str, path: Path) -> tuple[Floats, Ints, Ints]:
    table = parse_table(text, path, find_header(text, path, _COLUMNS), _COLUMNS)
    return _times_s(table), _tokens(table, "context_tokens"), _tokens(table, "generated_tokens")


def _tokens(table: CsvTable, column: str) -> Ints:
    counts = table.integers(column)
    if len(wrong := np.flatnonzero((counts < 0) | (counts > limits.MAX_TOKENS))):
        raise InputError(f"{table.where(wrong[0], column)}: give a number from 0 to {limits.MAX_TOKENS:,}.")
    return counts


def _times_s(table: CsvTable) -> Floats:
    """Return the timestamps, which are dates with a time of day, or numbers of seconds."""
    cells = table.text("timestamp")
    if ":" not in cells[0]:
        return table.numbers("timestamp")
    times_s = []
    for row, cell in enumerate(cells):
        try:
            moment = datetime.fromisoformat(cell)
        except ValueError:
            raise InputError(
                f"{table.where(row, 'timestamp')}: {quoted(cell)} is not a time such as "
                "2023-11-16 18:15:46.68, or a number of seconds."
            ) from None
        times_s.append(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())
    return np.array(times_s)


def _from_json_lines(text: str, path: Path) -> tuple[Floats, Ints, Ints]:
    lines = enumerate(text.splitlines(), start=1)
    rows = [_json_request(line, at_line(path, number)) for number, line in lines if line.strip()]
    time_ms, inputs, outputs = np.array(rows, np.float64).T
    return time_ms / 1e3, inputs.astype(np.int64), outputs.astype(np.int64)


def _json_request(line: str, where: str) -> list[float]:
    try:
        record = parse_json(line, where)
    except InputError:
        raise InputError(f"{where}: not valid JSON. Give one whole request on each line.") from None
    values = {fold_name(key): value for key, value in record.items()} if isinstance(record, dict) else {}
    row = []
    for key, most in _MAX_BY_JSON_KEY.items():
        value = values.get(fold_name(key))
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= most:
            raise InputError(f"{where}: {key} must be a number from 0 to {most:,.0f}, without quotes.")
        row.append(value)
    return row
