"""Traffic that a Python user gives as matrices: one by itself, or the phases of their own algorithm."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rackfabric.base import limits
from rackfabric.base.arrays import Ints, distinct_rows
from rackfabric.base.errors import InputError, located
from rackfabric.collectives.catalog import exchange
from rackfabric.collectives.schedule import Schedule, in_step
from rackfabric.collectives.traffic import Pairs


@dataclass(frozen=True, eq=False)
class Matrix:
    """A checked copy of a square matrix, with a row for each of `ranks` senders."""

    ranks: int
    pairs: Pairs

    def among(self, ranks: int) -> Pairs:
        """Return the transfers, or raise InputError if the matrix is for another number of ranks."""
        if ranks != self.ranks:
            raise InputError(
                f"the matrix is {self.ranks:,} x {self.ranks:,}, and there are {ranks:,} ranks. "
                "Give it a row and a column for each rank."
            )
        return self.pairs


def read_matrix(given: Any) -> Matrix:
    """Return a SciPy sparse array, or anything that NumPy takes as an array, as a `Matrix`."""
    is_sparse = hasattr(given, "tocoo")
    try:
        matrix: Any = given.tocoo() if is_sparse else np.asarray(given)
    except ValueError:
        raise InputError("the rows of the matrix are not equally long. Give a square matrix.") from None
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise InputError(f"expected a square matrix, not an array of shape {matrix.shape}.")
    if matrix.dtype.kind not in "biuf":
        raise InputError(f"the matrix must hold real numbers, not values of type {matrix.dtype}.")
    _check_flow_count(matrix.nnz if is_sparse else int(np.count_nonzero(matrix)))
    source, target = (matrix.row, matrix.col) if is_sparse else np.nonzero(matrix)
    amount = np.array(matrix.data if is_sparse else matrix[source, target], np.float64)
    bad = np.flatnonzero(~((amount >= 0) & (amount <= limits.MAX_SIZE_BYTES)))
    if len(bad):
        raise InputError(
            f"the matrix has {amount[bad[0]]:g} in row {source[bad[0]]}, column {target[bad[0]]}. "
            f"Give amounts from 0 to {limits.MAX_SIZE_BYTES:g}."
        )
    return Matrix(matrix.shape[0], Pairs.of(source.astype(np.int64), target.astype(np.int64), amount))


def _check_flow_count(flows: int) -> None:
    if flows > limits.MAX_STEP_FLOWS:
        raise InputError(
            f"{flows:,} flows are over the limit of {limits.MAX_STEP_FLOWS:,} for a step. Use fewer ranks."
        )


@dataclass(frozen=True, eq=False)
class Group:
    """What a user's algorithm is told: the number of `ranks`, and in `domain` each rank's rack."""

    ranks: int
    domain: Ints


Algorithm = Callable[[Group], Iterable[Any]]


def algorithm_name(algorithm: str | Algorithm) -> str:
    return algorithm if isinstance(algorithm, str) else getattr(algorithm, "__name__", "custom")


def schedule_of(algorithm: Algorithm, groups: Ints, domain: Ints) -> Schedule:
    """Return a user's algorithm as run by every row of GPUs. Rows in the same racks share one call."""
    examples, kind = distinct_rows(domain[groups])
    with located(f"algorithm {algorithm_name(algorithm)}"):
        schedules = [_schedule(algorithm, groups[kind == number], domain) for number in range(len(examples))]
    return in_step(schedules)


def _schedule(algorithm: Algorithm, groups: Ints, domain: Ints) -> Schedule:
    ranks = groups.shape[1]
    matrices = algorithm(Group(ranks, domain[groups[0]]))
    if not isinstance(matrices, Iterable) or getattr(matrices, "ndim", None) == 2:
        raise InputError("it must return a list of matrices, one for each phase.")
    phases, flows = [], 0
    for number, matrix in enumerate(matrices):
        if number == limits.MAX_PHASES:
            raise InputError(f"it has more phases than the limit of {limits.MAX_PHASES:,}. Use fewer.")
        with located(f"phase {number}"):
            pairs = read_matrix(matrix).among(ranks)
        flows += pairs.count * len(groups)
        _check_flow_count(flows)
        if pairs.count:
            phases.append(exchange(pairs.placed(groups), domain))
    if not phases and ranks > 1:
        raise InputError("no rank sends anything to another. Return a matrix of shares for each phase.")
    return Schedule(tuple(phases))
