"""Rows and columns of totals, which are known by their sums, whatever they are called."""

import re
from collections.abc import Sequence

import numpy as np

from rackfabric.base.errors import InputError
from rackfabric.base.files import cells
from rackfabric.base.units import parse_size

_ROUNDING, _MOST_ROUNDING = 1e-3, 0.03


def is_sum(total: str, parts: Sequence[str], grid: cells.Grid) -> bool:
    """Tell whether a cell is the sum of two or more others. Empty cells count as 0."""
    try:
        texts = ["0" if cell in ("", "-") else cell for cell in (total, *parts)]
        values = cells.read_numbers(texts, parse_size, grid, str)
    except InputError:
        return False
    # A total such as 2.1 GB has been rounded to its last digit.
    digits = re.match(r"([0-9]+)[.,]([0-9]{1,2})(?![0-9])", total)
    rounding = min(1 / max(int(digits[1] + digits[2]), 1), _MOST_ROUNDING) if digits else 0.0
    return len(parts) > 1 and bool(np.isclose(values[0], values[1:].sum(), rtol=_ROUNDING + rounding, atol=0))
