"""Remove what launchers and terminals add to a program's output: labels, tags and colours."""

import re

_COLOUR = re.compile(r"(?:\x1b|\\e|\\033|\\u001b|\^\[|\u241b)\[[0-9;?]{0,30}[A-Za-z]")
# mpirun tags each write, and a row is written in three parts.
_TAG = re.compile(r"(?:\w{3} \w{3} \d\d? [\d:]{8} \d{4})?(?:\[[\w,.:@-]{1,80}\]){0,3} ?<std(?:out|err)>:?")
_BRACKETED = re.compile(r"\[[\w,.:@-]{1,80}\]:?")
_MOST_WORDS = 8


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
        parts = label.split()[-_MOST_WORDS:]
        for first in range(len(parts)):
            words = f"{words} ".replace(" ".join(parts[first:]) + " ", " ")
    return _BRACKETED.sub(" ", words)


def unlabelled_lines(text: str, label: str) -> list[str | None]:
    """Return each line without its label, or None if it has no such label. Numbers in a label may change."""
    if not label.strip():
        return list(text.split("\n"))
    pieces = re.split(r"\s*\d+", label.strip())
    start = re.compile(r"\s*+" + r"\s*+\d++".join(map(re.escape, pieces)))
    # Long output is written in blocks, so a label may fall anywhere. Only one in brackets can be told there.
    inner = label.split()[-1]
    is_distinct = _BRACKETED.match(inner)
    inner += " " if label.endswith(" ") and inner.endswith("]") else ""
    lines = (line[found.end() :] if (found := start.match(line)) else None for line in text.split("\n"))
    return [line.replace(inner, "") if line and is_distinct else line for line in lines]
