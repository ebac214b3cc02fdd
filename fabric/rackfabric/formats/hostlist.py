"""Slurm's host lists, such as `a[001-016,020],b7`."""

import re
from itertools import product
from math import prod

from rackfabric.base import limits
from rackfabric.base.errors import InputError
from rackfabric.base.units import quoted

_NAME = re.compile(r"(?:[^,\[\]\s]|\[[^\[\]]*\])++")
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


def natural_order(name: str) -> tuple[str, ...]:
    """Return a key that sorts node2 before node10."""
    return tuple(piece.zfill(20) if piece.isdigit() else piece for piece in re.split(r"([0-9]+)", name))
