"""Parse the JSON of nccl-tests, and the JSON and CSV of rccl-tests.

A JSON log includes its process's environment and arguments, which may be private. So only known fields are
read from it, and no error message quotes it.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from rackfabric.base import limits
from rackfabric.base.errors import InputError, at_line, located
from rackfabric.base.files.grid import split_grid
from rackfabric.base.files.json_yaml import parse_json
from rackfabric.base.files.table import find_header, fold_name
from rackfabric.base.units import format_size
from rackfabric.formats.logs.environment import apply_preceding_variables, forced_in_entries
from rackfabric.formats.logs.printed import parse_printed
from rackfabric.formats.logs.run import (
    BRACKETED_LABEL,
    NUMBER,
    ONLY_IN_PLACE,
    LoggedGpu,
    LoggedRun,
    LogRow,
    incomplete_row_note,
    wrong_count,
)

_Record = Mapping[str, Any]
_CSV_COLUMNS = {"collective": ("name",), "size": (), "time": (), "algbw": (), "busbw": (), "inplace": ()}
_CSV_NEEDED = {"size", "time", "algbw", "busbw"}
# In these two, the group is the label that a launcher put before the first line of results.
_JSON_START = re.compile(r'^([^{"\n]{0,200}?)\[?\{[ \t]*+(?:"|\r?\n[^{"]{0,2000}+")', re.MULTILINE)
_CSV_START = re.compile(r"^([^\n]{0,200}?[ \t\]>:])numCycle, ?collective,", re.MULTILINE)
_JSON_KEY = re.compile(r'"(?:results|busBw|env|args)"\s*:', re.IGNORECASE)
_PRINTED_HEADER = re.compile(r"size[ \t|]++count[ \t|]++type\b")
_SPACED_HEADER = re.compile(r"size ++count ++type\b")
_DEBUG_LINE = re.compile(r'[^"]{0,500}?(?:[NR]CCL (?:INFO|WARN|version)|UCX +(?:WARN|ERROR|INFO))')
_OBJECT_START = re.compile(r'^[ \t]*+(?:\[\s*+)?\{\s*+"', re.MULTILINE)
_BETWEEN_VALUES = re.compile(r"[\s,\[\]]*")
_PROGRAM = re.compile(r"(?:^|[/\\])([a-z_]{1,30}_perf)[\w.]{0,10}$")
_MAX_GPUS_PER_SERVER = 8


def parse_json_log(log: str, path: str | Path) -> list[LoggedRun] | None:
    """Return the runs in a JSON log, or None if the log has no JSON results.

    nccl-tests writes one document for each run, and rccl-tests one record for each row.
    """
    key = _JSON_KEY.search(log)
    start = key and _JSON_START.search(log, 0, key.end())
    if not start or _PRINTED_HEADER.search(log):  # Any JSON beside a printed table is the launcher's.
        return None
    text = _program_output(log, label=start[1])
    if len(text) > (most_bytes := limits.MAX_JSON_BYTES):
        raise InputError(f"{path}: the file is larger than the limit of {format_size(most_bytes)}.")
    runs, records = [], []
    notes: list[str] = []
    for line, value in _json_values(text, path, notes):
        if "results" in value:
            with located(at_line(path, line)):
                runs.append(_document_run(value, line))
        else:
            records.append((line, value))
    return apply_preceding_variables(runs + _record_runs(records, path, notes), log)


def parse_csv_log(log: str, path: str | Path) -> list[LoggedRun] | None:
    """Return the runs in a CSV log, or None if the log has no such header."""
    if _SPACED_HEADER.search(log) and "inplace" not in log[:50_000].lower():
        return None  # The search for a CSV's header took a third of the time of reading a printed log.
    start = _CSV_START.search(log) if "numCycle" in log else None
    text = _program_output(log, label=start[1]) if start else log
    header = find_header(text, path, _CSV_COLUMNS) if re.search(r"(?i)busbw", text[:50_000]) else None
    if header is None or header.separator == " " or not header.positions.keys() >= _CSV_NEEDED:
        return None
    names = [fold_name(cell) for cell in header.cells]
    if "count" in names and "collective" not in header.positions and "inplace" not in names:
        # This is the printed table, saved with another separator than spaces.
        runs = parse_printed(text.replace(header.separator, " ").replace('"', " "), path)
        return apply_preceding_variables(runs, log)
    grid = split_grid(text, path, header.separator, header.end)
    records, notes = [], []
    for index in range(len(grid)):
        row, line = grid.row(index), int(grid.lines[index])
        if [fold_name(cell) for cell in row] == names:
            continue
        if index and index == len(grid) - 1 and sum(map(bool, row)) < sum(map(bool, grid.row(index - 1))):
            notes.append(incomplete_row_note(line))
        else:
            records.append((line, _csv_record(row, names)))
    return apply_preceding_variables(_record_runs(records, path, notes), log)


def _program_output(log: str, label: str) -> str:
    """Return the lines that start with a launcher's `label`, without it. Numbers in a label may change.

    Debug lines and all others are left empty, so that each line keeps its number.
    """
    lines = log.split("\n")
    if label.strip() not in ("", "["):
        pieces = re.split(r"\s*\d+", label.strip())
        start = re.compile(r"\s*+" + r"\s*+\d++".join(map(re.escape, pieces)))
        lines = [line[found.end() :] if (found := start.match(line)) else "" for line in lines]
        # Long output is written in blocks, so a label may fall inside a line. There, only brackets reveal it.
        if BRACKETED_LABEL.match(last_word := label.split()[-1]):
            inside = f"{last_word} " if label.endswith(" ") and last_word.endswith("]") else last_word
            lines = [line.replace(inside, "") for line in lines]
    return "\n".join("" if _is_debug(line) else line for line in lines)


def _is_debug(line: str) -> bool:
    return ("CCL " in line or "UCX " in line) and bool(_DEBUG_LINE.match(line))


def _csv_record(row: list[str], names: list[str]) -> _Record:
    # rccl-tests writes the number of nodes after the collective, and leaves it out of the header.
    if "nodes" not in names and "collective" in names and "type" in names:
        at_type = row[names.index("type") :][:1]
        if at_type and at_type[0][:1].isdigit():
            after = names.index("collective") + 1
            names = [*names[:after], "nodes", *names[after:]]
    return dict(zip(names, row, strict=False))


def _json_values(text: str, path: str | Path, notes: list[str]) -> Iterator[tuple[int, _Record]]:
    """Yield each object at the top of the text, or in a list there, with its line."""
    decoder = json.JSONDecoder(strict=False, parse_float=str, parse_int=str, parse_constant=str)
    first = _OBJECT_START.search(text)
    start, end = 0, first.start() if first else 0  # Of the previous value.
    line, has_yielded = 1, False
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        if has_yielded and text[start] != "{":  # The job's other output, or a record that lost its start.
            following = _OBJECT_START.search(text, start)
            end = following.start() if following else len(text)
            if '":' in text[start:end]:
                notes.append(incomplete_row_note(line))
            continue
        try:
            value, end = decoder.raw_decode(text, start)
        except (json.JSONDecodeError, RecursionError):
            if has_yielded and "\n" not in text[start:].strip():
                notes.append(incomplete_row_note(line))
                return
            value = parse_json("\n" * (line - 1) + text[start:], path)  # Raises a message with the line.
        if not isinstance(value, dict):
            raise InputError(f"{at_line(path, line)}: expected a JSON object of results.")
        has_yielded = True
        yield line, _with_folded_keys(value)


def _with_folded_keys(value: object) -> _Record:
    return {fold_name(key): item for key, item in value.items()} if isinstance(value, dict) else {}


def _list_or_empty(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _text(record: _Record, key: str) -> str:
    value = record.get(key)
    text = str(value).strip()[:60] if isinstance(value, str | bool) else ""
    return "".join(c for c in text if c.isprintable())


def _number(record: _Record, key: str) -> Decimal:
    text = _text(record, key).replace(",", ".")
    if not NUMBER.fullmatch(text):
        raise InputError(f"{key} is missing, or is not a plain number.")
    return Decimal(text)


def _whole_number(record: _Record, key: str) -> int:
    number = _number(record, key)
    # 4.096 and 4,096 may have a separator of thousands. The tests never print a fraction here.
    if number != int(number) or re.fullmatch(r"\d+[.,]\d{3}", _text(record, key)) or not -1 <= number < 2**63:
        raise InputError(f"{key} is not a whole number. Write it with no separator of thousands.")
    return int(number)


def _optional_whole_number(record: _Record, key: str) -> int | None:
    return _whole_number(record, key) if _text(record, key) else None


def _row(line: int, record: _Record, timing: _Record) -> LogRow:
    size_bytes = _whole_number(record, "size")
    return LogRow(
        line=line,
        size_bytes=size_bytes,
        time_s=float(_number(timing, "time") / 10**6),
        algbw=_number(timing, "algbw") if size_bytes else Decimal(0),
        busbw=_number(timing, "busbw") if size_bytes else Decimal(0),
        data_type=_text(record, "type").lower(),
        count=_optional_whole_number(record, "count"),
        redop=_text(record, "redop").lower(),
        root=_optional_whole_number(record, "root"),
        wrong=wrong_count(_text(timing, "nwrong") or _text(timing, "wrong")),
    )


def _document_run(document: _Record, line: int) -> LoggedRun:
    run = LoggedRun(line)
    arguments = _list_or_empty(document.get("args"))
    program = _PROGRAM.search(arguments[0][-200:]) if arguments and isinstance(arguments[0], str) else None
    run.test = program[1] if program else None
    config = _with_folded_keys(document.get("config"))
    with located("config"):
        run.aggregated = max(_optional_whole_number(config, "aggregatediterations") or 1, 1)
        threads, gpus = (_optional_whole_number(config, key) or 1 for key in ("nthreads", "ngpus"))
        if not 1 <= (ranks_per_process := threads * gpus) <= limits.MAX_PORTS:
            raise InputError(f"nthreads times ngpus must be from 1 to {limits.MAX_PORTS:,}.")
    environment = _list_or_empty(document.get("env"))
    run.forced, run.states_environment = forced_in_entries(environment), bool(environment)
    for index, device in enumerate(map(_with_folded_keys, _list_or_empty(config.get("devices")))):
        with located(f"config.devices[{index}]"):
            gpu = LoggedGpu(
                host=_text(device, "hostname"),
                number=_optional_whole_number(device, "device") or 0,
                bus=_text(device, "devicehex"),
                name=_text(device, "deviceinfo"),
                group=_optional_whole_number(device, "group") or 0,
            )
            run.add_device(_whole_number(device, "rank"), gpu)
    _list_every_rank(run.devices, ranks_per_process)
    for index, result in enumerate(map(_with_folded_keys, _list_or_empty(document["results"]))):
        out_of_place, in_place = (_with_folded_keys(result.get(key)) for key in ("outofplace", "inplace"))
        with located(f"results[{index}]"):
            row = _row(line, result, out_of_place or in_place)
        wrong = wrong_count(_text(in_place, "nwrong"))
        run.rows.append(replace(row, wrong_in_place=wrong, has_in_place=bool(in_place and out_of_place)))
        if not out_of_place:
            run.notes = [ONLY_IN_PLACE]
    run.wrong_results = bool(wrong_count(_text(_with_folded_keys(document.get("outofbounds")), "count")))
    return run


def _list_every_rank(devices: dict[int, LoggedGpu], ranks_per_process: int) -> None:
    """nccl-tests lists only the first GPU of each process. Add the others, which follow it."""
    if len(devices) * ranks_per_process > limits.MAX_LISTED_NUMBERS:
        raise InputError(f"the run has more ranks than the limit of {limits.MAX_LISTED_NUMBERS:,}.")
    if all(rank % ranks_per_process == 0 for rank in devices):
        for rank, first in list(devices.items()):
            for nth in range(1, ranks_per_process):
                devices[rank + nth] = replace(first, number=first.number + nth, bus="")


def _record_runs(records: list[tuple[int, _Record]], path: str | Path, notes: list[str]) -> list[LoggedRun]:
    """Group consecutive records into runs, each with one collective and one number of ranks."""
    in_place = [_text(record, "inplace").lower() in ("1", "1.0", "true", "yes") for _, record in records]
    only_in_place = all(in_place)
    runs: list[LoggedRun] = []
    last = None
    for (line, record), is_in_place in zip(records, in_place, strict=True):
        with located(at_line(path, line)):
            row = _row(line, record, record)
            test = (_text(record, "name") or _text(record, "collective")).lower()
            counts = [_optional_whole_number(record, key) for key in ("ranks", "gpusperrank", "nodes")]
        if (test, counts) != last:
            runs.append(_record_run(line, test, *counts))
            last = test, counts
        runs[-1].wrong_results |= bool(row.wrong)
        if only_in_place or not is_in_place:
            runs[-1].rows.append(row)
    if runs:
        runs[-1].notes += [*notes, ONLY_IN_PLACE] if only_in_place else notes
    return runs


def _record_run(line: int, test: str, *counts: int | None) -> LoggedRun:
    ranks, gpus_per_rank, nodes = counts
    run = LoggedRun(line, test=test or None)
    if ranks:
        # "ranks" may count processes or GPUs. The bus bandwidth settles which.
        run.rank_claims = [ranks * (gpus_per_rank or 1), ranks]
        if nodes == 1 and ranks > _MAX_GPUS_PER_SERVER:
            run.notes.append(
                f"The log puts {ranks} ranks on one node, as rccl-tests also does for several nodes."
            )
        else:
            run.node_claim = nodes
    return run
