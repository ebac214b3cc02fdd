"""Find JSON or CSV results in the output of a job, among labels, commands and debug lines."""

import re
from dataclasses import dataclass

from rackfabric.formats.logs.labels import unlabelled_lines

_JSON_START = re.compile(r'^([^{"\n]{0,200}?)\[?\{[ \t]*+(?:"|\r?\n[^{"]{0,2000}+")', re.MULTILINE)
_JSON_KEY = re.compile(r'"(?:results|busBw|env|args)"\s*:', re.IGNORECASE)
_CSV_START = re.compile(r"^([^\n]{0,200}?[ \t\]>:])numCycle, ?collective,", re.MULTILINE)
_PRINTED_HEADER = re.compile(r"size[ \t|]++count[ \t|]++type\b")
_DEBUG_LINE = re.compile(r'[^"]{0,500}?(?:[NR]CCL (?:INFO|WARN|version)|UCX +(?:WARN|ERROR|INFO))')


@dataclass(frozen=True)
class Embedded:
    """Results with each line in its place, and the log's numbered lines that mention NCCL's variables."""

    text: str
    mentions: list[tuple[int, str]]


def find_json(text: str) -> Embedded | None:
    """Return the JSON in a log. A printed table goes before it, since launchers print JSON of their own."""
    key = _JSON_KEY.search(text)
    start = key and _JSON_START.search(text, 0, key.end())
    if not start or _PRINTED_HEADER.search(text):
        return None
    return _embedded(text, start[1])


def find_csv(text: str) -> Embedded:
    """Return the CSV of rccl-tests without a launcher's labels, and any other text as it is."""
    start = _CSV_START.search(text) if "numCycle" in text else None
    return _embedded(text, start[1]) if start else Embedded(text, _mentions(text))


def _embedded(text: str, label: str) -> Embedded:
    lines = unlabelled_lines(text, "" if label.strip() == "[" else label)
    kept = (line if line and not _is_debug(line) else "" for line in lines)
    return Embedded("\n".join(kept), _mentions(text))


def _is_debug(line: str) -> bool:
    return ("CCL " in line or "UCX " in line) and bool(_DEBUG_LINE.match(line))


def _mentions(text: str) -> list[tuple[int, str]]:
    lines = enumerate(text.split("\n"), start=1) if "NCCL_" in text else ()
    return [(number, line) for number, line in lines if "NCCL_" in line and not _is_json_string(line)]


def _is_json_string(line: str) -> bool:
    return '"' in line[: line.index("NCCL_")] and line.rstrip().endswith(('",', '"', "}", "]"))
