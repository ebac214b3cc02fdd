"""The largest share of each resource that a transfer's flows take while they run.

Transfers whose peaks on a resource sum to at most 1 cannot fill it, and so do not contend there. In all these
functions, `busy_s` is the time that the load keeps its resources `load.rows[places]` busy.
"""

from typing import TYPE_CHECKING

import numpy as np

from rackfabric.base.arrays import Floats, Ints, distinct, expand, ratio, sum_by
from rackfabric.engine.planning.load import Usage
from rackfabric.routing.resources import NETWORK_OF_TIER
from rackfabric.topology.wiring import NIC

if TYPE_CHECKING:
    from scipy.sparse import csc_array

ROUNDING = 1e-9


def bound_for_flows(busy_s: "csc_array[np.float64]") -> Floats:
    """Return a bound on the share of each row that some flows can take, whatever their rates.

    The flows whose busiest row is the same can together do no more than fill that row. Of equally busy rows,
    the first is the sender's link, which bounds the uplinks, and the last is the receiver's.
    """
    rows, lengths = busy_s.shape[0], np.diff(busy_s.indptr)
    first, flow = busy_s.indptr[:-1][lengths > 0], expand(lengths[lengths > 0])[0]
    row = busy_s.indices.astype(np.int64)
    share = busy_s.data / np.maximum.reduceat(busy_s.data, first)[flow]
    is_busiest = share >= 1 - ROUNDING
    bounds, is_limit = [], np.zeros(rows, np.bool_)
    for limit in (
        np.minimum.reduceat(np.where(is_busiest, row, rows), first),
        np.maximum.reduceat(np.where(is_busiest, row, -1), first),
    ):
        pairs, pair = distinct(limit[flow] * rows + row)
        largest = np.zeros(len(pairs))
        np.maximum.at(largest, pair, share)
        bounds.append(sum_by(pairs % rows, largest, rows))
        is_limit[limit] = True
    return np.where(is_limit, 1.0, np.minimum(np.minimum(*bounds), 1.0))


def first_burst(load: Usage, places: Ints, busy_s: Floats) -> Floats:
    """Return the share of each row that flows take at first, while all on a network have the same rate."""
    burst, network = busy_s * load.flows_per_unit[places], NETWORK_OF_TIER[load.tiers(places)]
    on_scale_up, on_scale_out = (burst[network == number].max(initial=0) for number in (0, 1))
    return ratio(burst, np.array([on_scale_up, on_scale_out, 0.0, 0.0])[network])


def at_full_nics(load: Usage, places: Ints, busy_s: Floats) -> Floats:
    """Estimate the peak of equal flows without routing each: the load if every NIC ran flat out."""
    on_nics_s = busy_s[load.tiers(places) == NIC]
    if not len(on_nics_s):
        return np.ones(len(places))
    return np.where(load.is_between_switches(places), np.minimum(ratio(busy_s, on_nics_s.min()), 1.0), 1.0)
