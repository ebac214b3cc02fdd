"""Traces of inference requests: Azure's CSV and Mooncake's JSON lines, told apart by their content."""

from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rackfabric.base import limits
from rackfabric.base.arrays import Floats, Ints
from rackfabric.base.errors import InputError
from rackfabric.base.files.json import parse_json
from rackfabric.base.files.shipped import resolve
from rackfabric.base.files.table import Table, find_header, fold_name, parse_table
from rackfabric.base.files.text import read_text
from rackfabric.base.files.where import at_line
from rackfabric.base.units import quoted

_COLUMNS = {
    "timestamp": ("arrival", "arrival_s", "time_s"),
    "context_tokens": ("input_tokens", "input_length", "prompt_tokens"),
    "generated_tokens": ("output_tokens", "output_length"),
}
_KEYS = ("timestamp", "input_length", "output_length")


class Requests(NamedTuple):
    """Requests in the order of their arrival, the first at 0."""

    arrival_s: Floats
    input_tokens: Ints
    output_tokens: Ints


def read_trace(name: str | Path, base: Path | None = None) -> Requests:
    path = resolve(name, base)
    text = read_text(path)
    if text.lstrip().startswith("{"):
        arrival_s, inputs, outputs = _from_json_lines(text, path)
    else:
        table = parse_table(text, path, find_header(text, path, _COLUMNS), _COLUMNS)
        arrival_s, inputs, outputs = _times_s(table), *(_tokens(table, name) for name in list(_COLUMNS)[1:])
    if len(arrival_s) > limits.MAX_REQUESTS:
        raise InputError(
            f"{path}: {len(arrival_s):,} requests; the limit is {limits.MAX_REQUESTS:,}. Shorten it."
        )
    if np.ptp(arrival_s) > limits.MAX_START_S:
        raise InputError(f"{path}: the requests are over ten years apart. Check the timestamps.")
    order = np.argsort(arrival_s, kind="stable")
    # Even an empty prompt has its first token, and even an empty answer its last.
    return Requests(
        arrival_s[order] - arrival_s.min(), np.maximum(inputs[order], 1), np.maximum(outputs[order], 1)
    )


def _tokens(table: Table, column: str) -> Ints:
    counts = table.integers(column)
    if len(wrong := np.flatnonzero((counts < 0) | (counts > limits.MAX_TOKENS))):
        raise InputError(f"{table.where(wrong[0], column)}: give a number from 0 to {limits.MAX_TOKENS:,}.")
    return counts


def _times_s(table: Table) -> Floats:
    """A time is a date with a time of day, or a number of seconds."""
    cells = table.text("timestamp")
    if ":" not in cells[0]:
        return table.numbers("timestamp")
    times_s = []
    for row, cell in enumerate(cells):
        try:
            moment = datetime.fromisoformat(cell)
        except ValueError:
            raise InputError(
                f"{table.where(row, 'timestamp')}: {quoted(cell)} is not a time such as 2023-11-16 "
                "18:15:46.68, "
                "or a number of seconds."
            ) from None
        times_s.append(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())
    return np.array(times_s)


def _from_json_lines(text: str, path: Path) -> tuple[Floats, Ints, Ints]:
    rows = []
    for number, line in enumerate(text.splitlines(), 1):
        if line.strip():
            try:
                record = parse_json(line, path)
            except InputError:
                raise InputError(
                    f"{at_line(path, number)}: not valid JSON. Give one whole request on each line."
                ) from None
            named = (
                {fold_name(key): value for key, value in record.items()} if isinstance(record, dict) else {}
            )
            row = [named.get(fold_name(key)) for key in _KEYS]
            for key, value, most in zip(
                _KEYS, row, (1e18, limits.MAX_TOKENS, limits.MAX_TOKENS), strict=True
            ):
                if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= most:
                    raise InputError(
                        f"{at_line(path, number)}: {key} must be a number from 0 to {most:,.0f}, "
                        "without quotes."
                    )
            rows.append(row)
    time_ms, inputs, outputs = np.array(rows, np.float64).T
    return time_ms / 1e3, inputs.astype(np.int64), outputs.astype(np.int64)
