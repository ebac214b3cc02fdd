"""The weights and the rates of columns that each move as a whole."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rackfabric.base.arrays import Floats, Ints, distinct, expand, offsets, sum_by
from rackfabric.engine.connections import parts
from rackfabric.engine.contention import Column
from rackfabric.engine.peaks import ROUNDING
from rackfabric.engine.planning.load import Load

_DENSE_ENTRIES = 20_000  # Up to this size a dense matrix is faster, since SciPy costs much for each call.


def steady_rates(columns: list[Column]) -> list[float]:
    """Return the units a second of columns that run together; 0 on a dead link.

    A column's weight depends on the columns that it competes with. So if some jobs turn out to share no full
    row, each connected part is solved again with weights of its own.
    """
    rates = _rates_together(columns)
    if len({column.job for column in columns}) == 1 or not all(rates):
        return rates
    contention, (rows, shares) = columns[0].contention, _shares(columns, rates)
    full = contention.mask_of(rows[shares >= 1 - ROUNDING])
    while len(apart := list(parts(columns, columns, full))) > 1:
        rate = {c: r for part in apart for c, r in zip(part, _rates_together(part), strict=True)}
        rates_apart = [rate[column] for column in columns]
        overfilled = contention.mask_of(rows[_shares(columns, rates_apart)[1] > 1 + ROUNDING])
        if not overfilled & ~full:
            return rates_apart
        full |= overfilled
    return rates


def _shares(columns: Sequence[Column], rates: Sequence[float]) -> tuple[Ints, Floats]:
    """Return the rows of some columns, and the share of each that they take at these rates."""
    rows, row = distinct(np.concatenate([column.footprint.rows for column in columns]))
    shares = [column.footprint.busy_s * rate for column, rate in zip(columns, rates, strict=True)]
    return rows, sum_by(row, np.concatenate(shares), 0)


def _rates_together(columns: Sequence[Column]) -> list[float]:
    # Four in five of a training step's combinations fill no row together, and so need no weights.
    alone = [column.rate_alone for column in columns]
    if len(columns) == 1 or (all(alone) and _shares(columns, alone)[1].max() <= 1 + 1e-13):
        return alone

    from scipy.sparse import csc_array

    from rackfabric.solver.reference import max_min_rates

    weight = weights(columns, columns)
    if len({column.job for column in columns}) > 1:
        weight = {column: own * job_weight(column) for column, own in weight.items()}
    moving = [column for column in weight if np.isfinite(column.footprint.busy_s).all()]
    rate = dict.fromkeys(weight, 0.0)
    if moving:
        counts = Counter(columns)
        rows, busy_s = zip(*map(entries_in_step, moving), strict=True)
        lengths = np.array([len(own) for own in rows])
        used, row = distinct(np.concatenate(rows))
        scale = np.repeat([weight[column] * counts[column] for column in moving], lengths)
        data, shape = np.concatenate(busy_s) * scale, (len(used), len(moving))
        usage: Any
        if len(used) * len(moving) <= _DENSE_ENTRIES:
            usage = np.zeros(shape)
            usage[row, expand(lengths)[0]] = data
        else:
            usage = csc_array((data, row, offsets(lengths)), shape)
        for column, level in zip(moving, max_min_rates(usage, np.ones(len(used))).tolist(), strict=True):
            rate[column] = level * weight[column]
    return [rate[column] for column in columns]


def job_weight(column: Column) -> float:
    """A job's weight is a traffic class, so it does not apply to kernels."""
    return column.job.weight if isinstance(column.load, Load) else 1.0


def weights(wanted: Iterable[Column], together: Sequence[Column]) -> dict[Column, float]:
    """Return the weight that gives each wanted column the share that its flows would get at its bottleneck.

    The bottleneck is the column's row that is most in demand, so it depends on what runs `together`. A ring
    is one large flow on scale-up, but many small flows on the NICs.
    """
    counts = Counter(together)
    lengths = np.array([len(column.footprint.rows) for column in counts])
    first, owner = offsets(lengths)[:-1], np.repeat(np.arange(len(counts)), lengths)
    busy_s = np.concatenate([column.footprint.busy_s for column in counts])
    busy_s[np.isinf(np.maximum.reduceat(busy_s, first))[owner]] = 1.0
    wants = busy_s / np.maximum.reduceat(busy_s, first)[owner]
    row = distinct(np.concatenate([column.footprint.rows for column in counts]))[1]
    demand = sum_by(row, wants * np.array(list(counts.values()))[owner], 0)[row] + 1e-6 * wants
    is_most = demand >= np.maximum.reduceat(demand, first)[owner] * (1 - 1e-11)
    most = np.minimum.reduceat(np.where(is_most, np.arange(len(row)), len(row)), first) - first
    bottleneck = dict(zip(counts, most.tolist(), strict=True))
    peers, found = max(column.load.peers for column in counts), {}
    for column in wanted:
        key = int(column.footprint.places[bottleneck[column]]), peers
        if key not in column.weights:
            column.weights[key] = column.load.weight(*key)
        found[column] = column.weights[key]
    return found


def entries_in_step(column: Column) -> tuple[Ints, Floats]:
    """Return the rows of a column that moves as a whole, and the seconds that one unit keeps each busy."""
    rows, busy_s = column.footprint.rows, column.footprint.busy_s
    if column.limit_row is None:
        return rows, busy_s
    return np.append(rows, column.limit_row), np.append(busy_s, 1 / column.most_rate)
