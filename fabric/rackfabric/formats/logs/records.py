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
from rackfabric.base.errors import InputError
from rackfabric.base.files import cells
from rackfabric.base.files.json import parse_json
from rackfabric.base.files.table import find_header, fold_name
from rackfabric.base.files.where import at_line, located
from rackfabric.base.units import format_size
from rackfabric.formats.logs.environment import forced_by
from rackfabric.formats.logs.printed import parse_printed
from rackfabric.formats.logs.run import NUMBER, ONLY_IN_PLACE, Device, Row, Run, wrong_count

_Record = Mapping[str, Any]
_CSV_COLUMNS = {"collective": ("name",), "size": (), "time": (), "algbw": (), "busbw": (), "inplace": ()}
_CSV_NEEDED = {"size", "time", "algbw", "busbw"}
_JSON_START = re.compile(r'^[ \t]*+(?:\[\s*+)?\{\s*+"', re.MULTILINE)
_BETWEEN_VALUES = re.compile(r"[\s,\[\]]*")
_PROGRAM = re.compile(r"(?:^|[/\\])([a-z_]{1,30}_perf)[\w.]{0,10}$")
_GPUS_IN_A_SERVER = 8


def parse_json_log(text: str, path: str | Path) -> list[Run]:
    """Return the runs in a JSON log: whole documents from nccl-tests, or a record a row from rccl-tests."""
    if len(text) > limits.MAX_JSON_BYTES:
        raise InputError(
            f"{path}: the file is larger than the limit of {format_size(limits.MAX_JSON_BYTES)}."
        )
    runs, records = [], []
    notes: list[str] = []
    for line, value in _json_values(text, path, notes):
        if "results" in value:
            with located(at_line(path, line)):
                runs.append(_document_run(value, line))
        else:
            records.append((line, value))
    return runs + _record_runs(records, path, notes)


def parse_csv_log(text: str, path: str | Path) -> list[Run] | None:
    """Return the runs in a CSV log, or None if the text has no such header."""
    header = find_header(text, path, _CSV_COLUMNS) if re.search(r"(?i)busbw", text[:50_000]) else None
    if header is None or header.separator == " " or not header.places.keys() >= _CSV_NEEDED:
        return None
    names = [fold_name(cell) for cell in header.cells]
    if "count" in names and "collective" not in header.places and "inplace" not in names:
        # The printed table, with something else than spaces between its columns.
        return parse_printed(text.replace(header.separator, " ").replace('"', " "), path)
    grid = cells.split_grid(text, path, header.separator, header.end)
    records, notes = [], []
    for index in range(len(grid)):
        row, line = grid.row(index), int(grid.lines[index])
        if [fold_name(cell) for cell in row] == names:
            continue
        record = _csv_record(row, names)
        if index and index == len(grid) - 1 and sum(map(bool, row)) < sum(map(bool, grid.row(index - 1))):
            notes.append(f"The row at line {line} is incomplete, and is left out.")
        else:
            records.append((line, record))
    return _record_runs(records, path, notes)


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
    start = _JSON_START.search(text)
    decoder = json.JSONDecoder(strict=False, parse_float=str, parse_int=str, parse_constant=str)
    place, counted, line, found = start.start() if start else 0, 0, 1, False
    while (gap := _BETWEEN_VALUES.match(text, place)) and gap.end() < len(text):
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        if found and text[counted] != "{":  # The job's other output, or a record that lost its start.
            following = _JSON_START.search(text, counted)
            place = following.start() if following else len(text)
            if '":' in text[counted:place]:
                notes.append(f"The row at line {line} is incomplete, and is left out.")
            continue
        try:
            value, place = decoder.raw_decode(text, gap.end())
        except (json.JSONDecodeError, RecursionError):
            if found and "\n" not in text[counted:].strip():
                notes.append(f"The row at line {line} is incomplete, and is left out.")
                return
            value = parse_json("\n" * (line - 1) + text[counted:], path)  # Raises, naming the fault.
        if not isinstance(value, dict):
            raise InputError(f"{at_line(path, line)}: expected a JSON object of results.")
        found = True
        yield line, _folded(value)


def _folded(value: object) -> _Record:
    return {fold_name(key): item for key, item in value.items()} if isinstance(value, dict) else {}


def _listed(value: object) -> list[Any]:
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


def _whole(record: _Record, key: str) -> int:
    number = _number(record, key)
    # 4.096 and 4,096 may be thousands; the tests never print a fraction here.
    if number != int(number) or re.fullmatch(r"\d+[.,]\d{3}", _text(record, key)) or not -1 <= number < 2**63:
        raise InputError(f"{key} is not a whole number. Write it with no separator of thousands.")
    return int(number)


def _optional(record: _Record, key: str) -> int | None:
    return _whole(record, key) if _text(record, key) else None


def _row(line: int, record: _Record, timing: _Record) -> Row:
    size_bytes = _whole(record, "size")
    return Row(
        line=line,
        size_bytes=size_bytes,
        time_s=float(_number(timing, "time") / 10**6),
        algbw=_number(timing, "algbw") if size_bytes else Decimal(0),
        busbw=_number(timing, "busbw") if size_bytes else Decimal(0),
        data_type=_text(record, "type").lower(),
        count=_optional(record, "count"),
        redop=_text(record, "redop").lower(),
        root=_optional(record, "root"),
        wrong=wrong_count(_text(timing, "nwrong") or _text(timing, "wrong")),
    )


def _document_run(document: _Record, line: int) -> Run:
    run = Run(line)
    arguments = _listed(document.get("args"))
    program = _PROGRAM.search(arguments[0][-200:]) if arguments and isinstance(arguments[0], str) else None
    run.test = program[1] if program else None
    with located("config"):
        run.aggregated = max(_optional(_folded(document.get("config")), "aggregatediterations") or 1, 1)
    environment = _listed(document.get("env"))
    run.forced, run.states_environment = forced_by(environment), bool(environment)
    for index, device in enumerate(map(_folded, _listed(_folded(document.get("config")).get("devices")))):
        with located(f"config.devices[{index}]"):
            run.devices[_whole(device, "rank")] = Device(
                host=_text(device, "hostname"),
                number=_optional(device, "device") or 0,
                bus=_text(device, "devicehex"),
                name=_text(device, "deviceinfo"),
                group=_optional(device, "group") or 0,
            )
    for index, result in enumerate(map(_folded, _listed(document["results"]))):
        out_of_place, in_place = _folded(result.get("outofplace")), _folded(result.get("inplace"))
        with located(f"results[{index}]"):
            row = _row(line, result, out_of_place or in_place)
        wrong = wrong_count(_text(in_place, "nwrong"))
        run.rows.append(replace(row, wrong_in_place=wrong, has_in_place=bool(in_place and out_of_place)))
        if not out_of_place:
            run.notes = [ONLY_IN_PLACE]
    run.wrong_results = bool(wrong_count(_text(_folded(document.get("outofbounds")), "count")))
    return run


def _record_runs(records: list[tuple[int, _Record]], path: str | Path, notes: list[str]) -> list[Run]:
    """Return a run for each stretch of records with one collective and one set of ranks."""
    in_place = [_text(record, "inplace").lower() in ("1", "1.0", "true", "yes") for _, record in records]
    only_in_place = all(in_place)
    runs: list[Run] = []
    last = None
    for (line, record), is_in_place in zip(records, in_place, strict=True):
        with located(at_line(path, line)):
            row = _row(line, record, record)
            test = (_text(record, "name") or _text(record, "collective")).lower()
            counts = [_optional(record, key) for key in ("ranks", "gpusperrank", "nodes")]
        if (test, counts) != last:
            runs.append(_record_run(line, test, *counts))
            last = test, counts
        runs[-1].wrong_results |= bool(row.wrong)
        if only_in_place or not is_in_place:
            runs[-1].rows.append(row)
    if runs:
        runs[-1].notes += [*notes, ONLY_IN_PLACE] if only_in_place else notes
    return runs


def _record_run(line: int, test: str, *counts: int | None) -> Run:
    ranks, gpus_per_rank, nodes = counts
    run = Run(line, test=test or None)
    if ranks:
        # "ranks" may count processes or GPUs. The bus bandwidth settles which.
        run.rank_claims = [ranks * (gpus_per_rank or 1), ranks]
        if nodes == 1 and ranks > _GPUS_IN_A_SERVER:
            run.notes.append(
                f"The log puts {ranks} ranks on one node, as rccl-tests also does for several nodes."
            )
        else:
            run.node_claim = nodes
    return run
