"""Separate a benchmark's output from what launchers and terminals add: labels, tags, colours, debug lines."""

import re

_COLOUR = re.compile(r"(?:\x1b|\\e|\\033|\\u001b|\^\[|\u241b)\[[0-9;?]{0,30}[A-Za-z]")
# mpirun tags each write. A row is written in three parts, so tags also fall inside it.
_TAG = re.compile(r"(?:\w{3} \w{3} \d\d? [\d:]{8} \d{4})?(?:\[[\w,.:@-]{1,80}\]){0,3} ?<std(?:out|err)>:?")
_BRACKETED = re.compile(r"\[[\w,.:@-]{1,80}\]:?")
_MAX_LABEL_WORDS = 8
# In these two, the group is the label that a launcher put before the first line of results.
_JSON_START = re.compile(r'^([^{"\n]{0,200}?)\[?\{[ \t]*+(?:"|\r?\n[^{"]{0,2000}+")', re.MULTILINE)
_CSV_START = re.compile(r"^([^\n]{0,200}?[ \t\]>:])numCycle, ?collective,", re.MULTILINE)
_JSON_KEY = re.compile(r'"(?:results|busBw|env|args)"\s*:', re.IGNORECASE)
_PRINTED_HEADER = re.compile(r"size[ \t|]++count[ \t|]++type\b")
_DEBUG_LINE = re.compile(r'[^"]{0,500}?(?:[NR]CCL (?:INFO|WARN|version)|UCX +(?:WARN|ERROR|INFO))')


def without_colours(text: str) -> str:
    return _COLOUR.sub("", text)


def without_tags(line: str) -> str:
    """Return a line of words without mpirun's tags."""
    return " ".join(_TAG.sub(" ", line).split()) if "<std" in line else line


def without_label(words: str, label: str) -> str:
    """Return part of a row without the repeats of `label`, which is what came before the row on its line.

    A launcher may put a label such as "[0]" or "3:" before each write, joined to the field before it. Another
    program may have put a time stamp before that, once a line, so any ending of `label` counts too.
    """
    if label.endswith(tuple("]):>")):
        parts = label.split()[-_MAX_LABEL_WORDS:]
        for first in range(len(parts)):
            words = f"{words} ".replace(" ".join(parts[first:]) + " ", " ")
    return _BRACKETED.sub(" ", words)


def _unlabelled_lines(text: str, label: str) -> list[str | None]:
    """Return each line without its label, or None if it has no such label. Numbers in a label may change."""
    if not label.strip():
        return list(text.split("\n"))
    pieces = re.split(r"\s*\d+", label.strip())
    start = re.compile(r"\s*+" + r"\s*+\d++".join(map(re.escape, pieces)))
    # Long output is written in blocks, so a label may fall inside a line. There, only brackets reveal it.
    last_word = label.split()[-1]
    is_bracketed = _BRACKETED.match(last_word)
    if label.endswith(" ") and last_word.endswith("]"):
        last_word += " "
    lines = (line[found.end() :] if (found := start.match(line)) else None for line in text.split("\n"))
    return [line.replace(last_word, "") if line and is_bracketed else line for line in lines]


def embedded_json(text: str) -> str | None:
    """Return a log's JSON results, each line at its own line number, or None if there are none.

    A log with a printed table has none: any JSON in it is the launcher's.
    """
    key = _JSON_KEY.search(text)
    start = key and _JSON_START.search(text, 0, key.end())
    if not start or _PRINTED_HEADER.search(text):
        return None
    return _program_output(text, label=start[1])


def embedded_csv(text: str) -> str:
    """Return the CSV of rccl-tests without a launcher's labels, and any other text as it is."""
    start = _CSV_START.search(text) if "numCycle" in text else None
    return _program_output(text, label=start[1]) if start else text


def _program_output(text: str, label: str) -> str:
    """Return the lines that have the label, without it. Debug lines and all others are left empty."""
    lines = _unlabelled_lines(text, "" if label.strip() == "[" else label)
    return "\n".join(line if line and not _is_debug(line) else "" for line in lines)


def _is_debug(line: str) -> bool:
    return ("CCL " in line or "UCX " in line) and bool(_DEBUG_LINE.match(line))
