"""Slurm's host lists, such as `a[001-016,020],b7`."""

import re
from collections.abc import Iterable
from itertools import product
from math import prod

from rackfabric.base import limits
from rackfabric.base.errors import InputError
from rackfabric.base.units import quoted

_NAME = re.compile(r"(?:[^,\[\]\s]|\[[^\[\]]*\])++")
_LAST_NUMBER = re.compile(r"(|.*[^0-9])([0-9]{1,9})([^0-9]*+)", re.DOTALL)
_RANGE = re.compile(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*")


def expand_hosts(text: str) -> list[str]:
    """Return the names in order. Numbers keep their leading zeros."""
    if _NAME.sub("", text).strip(", \t"):
        raise InputError(f"the brackets of {quoted(text)} do not match. Write a list such as node[01-16,20].")
    names: list[str] = []
    for item in _NAME.findall(text):
        pieces = re.split(r"\[(.*?)\]", item)
        brackets = [_ranges(piece) for piece in pieces[1::2]]
        count = prod(sum(len(numbers) for numbers, _ in bracket) for bracket in brackets)
        if len(names) + count > limits.MAX_HOSTS:
            raise InputError(f"{quoted(text)} has more names than the limit of {limits.MAX_HOSTS:,}.")
        spelled = [[f"{n:0{width}d}" for numbers, width in bracket for n in numbers] for bracket in brackets]
        for chosen in product(*spelled):
            names.append("".join(fixed + n for fixed, n in zip(pieces[::2], (*chosen, ""), strict=True)))
    return names


def _ranges(text: str) -> list[tuple[range, int]]:
    """Return each range between two brackets, with the number of digits to pad it to."""
    found = [_RANGE.fullmatch(item) for item in text.split(",")]
    ranges = [(range(int(m[1]), int(m[2] or m[1]) + 1), len(m[1])) for m in found if m]
    if len(ranges) < len(found) or not all(numbers for numbers, _ in ranges):
        raise InputError(f"{quoted(f'[{text}]')} is no list of numbers, such as [01-16,20].")
    return ranges


def compress_hosts(names: Iterable[str]) -> str:
    """Return names as a Slurm list, in their natural order."""
    numbers: dict[tuple[str, str], list[list[str]]] = {}
    for name in sorted(set(names), key=natural_order):
        last = _LAST_NUMBER.fullmatch(name)
        spans = numbers.setdefault((last[1], last[3]) if last else (name, ","), [])
        if last and spans and f"{int(spans[-1][-1]) + 1:0{len(spans[-1][0])}d}" == last[2]:
            spans[-1][1:] = [last[2]]
        elif last:
            spans.append([last[2]])
    listed = []
    for (start, end), spans in numbers.items():
        inside = ",".join(map("-".join, spans))
        listed.append(start if not spans else f"{start}{inside if inside.isdigit() else f'[{inside}]'}{end}")
    return ",".join(listed)


def natural_order(name: str) -> tuple[str, ...]:
    """Return a key that sorts node2 before node10."""
    return tuple(piece.zfill(20) if piece.isdigit() else piece for piece in re.split(r"([0-9]+)", name))
