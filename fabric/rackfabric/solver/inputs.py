"""Checks on what a caller hands to the solver."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import coo_array, csc_array, issparse

from rackfabric.base.arrays import Bools, Floats
from rackfabric.base.errors import InputError, NoAnswerError

# With inputs in this range, no rate, load or time that the solver computes can overflow or underflow.
SMALLEST, LARGEST = 1e-80, 1e80
ALLOWED = f"0, or a number from {SMALLEST:g} to {LARGEST:g}"


def checked_usage(usage: Any) -> csc_array:
    """Return a copy of `usage` by columns, with duplicate entries summed and zeros dropped."""
    if not issparse(usage):
        usage = _numbers("usage", usage)
    if usage.ndim != 2:
        raise InputError(f"usage has shape {usage.shape}. Give a matrix of resources x flows.")
    if usage.dtype.kind not in "biuf":
        raise InputError(f"usage holds {usage.dtype} values. Give real numbers.")
    entries = _entries(usage)
    # Checked before duplicates are summed, which could hide a negative one.
    if not _allowed(entries.data).all():
        listed = coo_array(entries)
        at = np.argmin(_allowed(listed.data))
        raise InputError(f"usage[{listed.row[at]}, {listed.col[at]}] is {listed.data[at]}. Give {ALLOWED}.")
    columns = csc_array(entries)
    columns.sum_duplicates()
    columns.eliminate_zeros()
    return columns


def checked_vector(name: str, values: ArrayLike, length: int, each: str, *, finite: bool = True) -> Floats:
    """Return `values` as `length` floats, none negative or NaN."""
    vector = _numbers(name, values)
    if vector.shape != (length,):
        raise InputError(
            f"{name} has shape {vector.shape}, but usage has {length} {each}s. Give one number for each."
        )
    good = _allowed(vector) if finite else _allowed(vector) | (vector == np.inf)
    if not good.all():
        at = int(np.argmin(good))
        raise InputError(f"{name}[{at}] is {vector[at]}. Give {ALLOWED}{'' if finite else ', or inf'}.")
    return vector


def checked_tolerance(tolerance: float) -> float:
    value = _numbers("tolerance", tolerance)
    if value.shape != () or not 0 <= value < 1:
        raise InputError(f"tolerance is {tolerance!r}. Give one number from 0 (exact) to below 1, like 0.01.")
    return float(value)


def refuse_stalled_flows(usage: csc_array, capacity: Floats, size: Floats) -> None:
    """Raise if a flow with bytes to move crosses a resource that has no capacity."""
    if capacity.all():
        return
    stalled = np.flatnonzero((usage.T @ (capacity == 0) > 0) & (size > 0))
    if stalled.size:
        flow = stalled[0]
        crossed = usage.indices[usage.indptr[flow] : usage.indptr[flow + 1]]
        others = f" (nor can {stalled.size - 1} more)" if stalled.size > 1 else ""
        resource = crossed[capacity[crossed] == 0][0]
        raise NoAnswerError(
            f"flow {flow} can never finish{others}: it crosses resource {resource}, whose capacity is 0. "
            "Route it another way or leave it out."
        )


def _entries(usage: Any) -> csc_array | coo_array:
    """Return a copy in floats, with every entry as it was given."""
    try:
        entries = coo_array(usage) if isinstance(usage, np.ndarray) else usage.copy()
        if hasattr(entries, "check_format"):
            entries.check_format()  # SciPy accepts an index past the shape, and would write there.
        entries = csc_array(entries) if entries.format == "csc" else coo_array(entries)
    except ValueError as error:
        raise InputError(f"usage is not a valid sparse array: {error}.") from None
    entries.data = entries.data.astype(np.float64, copy=False)
    return entries


def _allowed(values: Floats) -> Bools:
    allowed: Bools = ((values >= SMALLEST) & (values <= LARGEST)) | (values == 0)
    return allowed


def _numbers(name: str, values: ArrayLike) -> Floats:
    try:
        given = np.asarray(values)
        # Python integers past 64 bits, fractions and decimals arrive as objects.
        if given.dtype.kind in "biufO" and values is not None:
            return given.astype(np.float64)
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"{name} is not made of real numbers. Give plain numbers, in bytes and seconds.")
