"""Choose the links for which aggregated streams have copies of their classes. aggregation.py tells why."""

from collections import Counter
from collections.abc import Callable
from itertools import chain
from operator import attrgetter

import numpy as np

from rackfabric.base.arrays import Ints
from rackfabric.engine.aggregation import NO_ROWS
from rackfabric.engine.solving import SolverStreams
from rackfabric.engine.streams import Stream

_MOST_ROUNDS = 8  # A new copy speeds its stream up, which may fill another link. After so many, copy all.
_bits_at_gpus = attrgetter("footprint.bits_at_gpus")


def choose_copies(group: list[Stream], solving: SolverStreams, put_back: Callable[[], None]) -> None:
    """Copy only the full links of a stream that shares a GPU's link, and all links of the others.

    The streams of the `group` are connected, and in the solver. `put_back` returns them to it.
    """
    bits = list(chain.from_iterable(map(_bits_at_gpus, group))) if len(group) > 1 else []
    if len(set(bits)) == len(bits) and not solving.partly_copied:
        return
    copying = [stream for stream in group if stream.aggregated is not None and stream.aggregated.may_copy]
    used_twice = {bit for bit, users in Counter(bits).items() if users > 1}

    sharing_gpus, uncopied = [], dict[Stream, Ints]()
    for stream in copying:
        assert stream.aggregated is not None
        if not used_twice.isdisjoint(stream.column.footprint.bits_at_gpus):
            sharing_gpus.append(stream)
            if not len(stream.aggregated.uncopied):
                left_bytes = solving.left_now(stream)
                if len(rows := stream.aggregated.rows_in_step(left_bytes)):
                    uncopied[stream] = rows
        elif len(stream.aggregated.uncopied):
            uncopied[stream] = NO_ROWS

    for rounds in range(_MOST_ROUNDS + 2):
        for stream, rows in uncopied.items():
            solving.take_out(stream)
            stream.copy_all_but(rows)
        if uncopied:
            put_back()
        uncopied = {}
        for stream in sharing_gpus:
            assert stream.aggregated is not None
            if len(rows := stream.aggregated.uncopied) and len(full := solving.full_rows(rows)):
                uncopied[stream] = np.setdiff1d(rows, full) if rounds < _MOST_ROUNDS else NO_ROWS
        if not uncopied:
            return
