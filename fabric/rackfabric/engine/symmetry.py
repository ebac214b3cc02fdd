"""Find a transfer's flows that always have the same rate, so that the solver takes each kind only once.

The GPUs of a job that share a leaf are interchangeable, unless other work uses their own links. Colour
refinement finds such symmetry: it splits flows by the kinds of rows that they cross, and rows by the kinds of
flows that cross them, until nothing splits. Max-min rates are unique, so they are equal within a kind.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rackfabric.base.arrays import Bools, Floats, Ints, expand, groups_in_order, offsets
from rackfabric.engine.contention import Column
from rackfabric.engine.planning.load import hashed
from rackfabric.routing.recorder import Hashes, rehash

if TYPE_CHECKING:
    from scipy.sparse import csc_array

_FEWEST_FLOWS = 200  # With fewer, the search costs more than it saves.
_MOST_KINDS_SHARE = 0.7  # of the flows; likewise with more kinds


class AlikeFlows(NamedTuple):
    """`first` is one flow of each kind. `matrix` is the solver's rows x kinds, for a byte of each flow."""

    first: Ints
    kind: Ints
    matrix: "csc_array[np.float64]"

    def fits(self, left_bytes: Floats) -> bool:
        """Tell whether the flows of each kind have as much left. An earlier neighbour may have split them."""
        return bool(
            (np.abs(left_bytes[self.first][self.kind] - left_bytes) <= 1e-13 * left_bytes.max()).all()
        )


def alike_flows(column: Column) -> AlikeFlows | None:
    """Return the kinds of a column's flows, which hold while its job runs nothing else on its rows."""
    footprint = column.footprint
    if column.phase_load.phase.flows < _FEWEST_FLOWS:
        return None
    is_shared = (
        np.zeros(len(footprint.rows), np.bool_) if footprint.is_shared is None else footprint.is_shared
    )
    if (key := is_shared.tobytes()) not in footprint.alike:
        footprint.alike = {key: _find_kinds(column, is_shared)}
    alike: AlikeFlows | None = footprint.alike[key]
    return alike


def _find_kinds(column: Column, is_shared: Bools) -> AlikeFlows | None:
    from scipy.sparse import csc_array

    busy_s = column.contention.flow_busy_s(column)
    if np.isinf(busy_s.data).any():
        return None
    (rows, flows), row, flow = busy_s.shape, busy_s.indices, expand(np.diff(busy_s.indptr))[0]
    share = hashed(busy_s.data)
    row_colour = rehash((is_shared * np.arange(1, rows + 1)).astype(np.uint64), 0)
    flow_colour, kinds = hashed(column.phase_load.pairs.amount), 0
    while True:
        flow_colour = _refined(flow_colour, flow, share + row_colour[row])
        _, first, kind = np.unique(flow_colour, return_index=True, return_inverse=True)
        if len(first) > _MOST_KINDS_SHARE * flows:
            return None
        if len(first) == kinds:
            break
        row_colour, kinds = _refined(row_colour, row, share + flow_colour[flow]), len(first)
    kept = groups_in_order(row_colour)[0]
    of_kind = csc_array((np.ones(flows), np.argsort(kind), offsets(np.bincount(kind))), (flows, kinds))
    summed = csc_array(busy_s[kept] @ of_kind)
    entries = summed.data, column.footprint.rows[kept[summed.indices]], summed.indptr
    return AlikeFlows(first, kind, csc_array(entries, (column.contention.rows, kinds)))


def _refined(colour: Hashes, owner: Ints, entries: Hashes) -> Hashes:
    """Return new colours, which also depend on the set of entries that each item owns."""
    refined = rehash(colour, 1)
    np.add.at(refined, owner, rehash(entries, 2))
    return refined
