"""Ranks, process groups and late ranks, from the forms in which users write them."""

from collections.abc import Mapping
from typing import cast

import numpy as np

from rackfabric.base.arrays import Ints
from rackfabric.base.errors import InputError, located
from rackfabric.base.units import parse_numbers
from rackfabric.jobs.tables import Groups, Numbers, StridedGroups
from rackfabric.jobs.tasks import Totals


def listed_numbers(given: Numbers, below: int) -> Ints:
    """Return distinct numbers below a limit, from text such as "0-71" or from a list."""
    # A valid list skips the parser, which takes 5 us for each number.
    in_range = isinstance(given, list) and given and min(given) >= 0 and max(given) < below
    if in_range and len(set(given)) == len(given):
        return np.array(given, np.int64)
    return np.array(parse_numbers(given, below=below), np.int64)


def group_table(given: Groups, ranks: int, totals: Totals) -> Ints:
    """Return groups x members of ranks."""
    if isinstance(given, StridedGroups):
        if ranks % (given.size * given.stride):
            raise InputError(
                f"size x stride is {given.size * given.stride:,}, which does not divide {ranks:,} ranks."
            )
        totals.add(ranks=ranks)
        return np.arange(ranks).reshape(-1, given.size, given.stride).swapaxes(1, 2).reshape(-1, given.size)
    is_one_group = isinstance(given, str) or all(isinstance(item, int) for item in given)
    rows = []
    for group in cast(list[Numbers], [given] if is_one_group else given):
        rows.append(listed_numbers(group, ranks))
        totals.add(ranks=len(rows[-1]))
    if len({len(row) for row in rows}) > 1:
        raise InputError("groups under one name must be equally large. Give the others names of their own.")
    return np.array(rows)


def delays_by_rank(late: Mapping[str, float], ranks: int, totals: Totals) -> dict[int, float]:
    late_s: dict[int, float] = {}
    with located("late"):
        for numbers, delay_s in late.items():
            listed = parse_numbers(numbers, below=ranks)
            totals.add(ranks=len(listed))
            if late_s and (twice := late_s.keys() & listed):
                raise InputError(f"rank {min(twice)} is given two delays. Keep one.")
            late_s |= dict.fromkeys(listed, delay_s)
    return late_s
