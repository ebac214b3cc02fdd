"""Uneven paced traffic, split by the size of its flows, for when it meets another job.

As one column, a phase with a few large flows trickles its many small ones out over its whole time. Really
those go first, in a burst that holds the neighbours back. A few columns, each of flows of about one size,
keep that effect at a cost that still follows the links.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from rackfabric.base.arrays import Floats, Ints, distinct
from rackfabric.collectives.traffic import AllPairs, Pairs
from rackfabric.engine.load import Load
from rackfabric.routing.loads import summed_loads

if TYPE_CHECKING:
    from scipy.sparse import csc_array

_MOST_CLASSES = 12
_ALIKE = 1.1  # sizes within this ratio are one class
_WIDEST = 200.0  # flows this much smaller than the largest are all of the smallest class


class SizeClasses(Load):
    """A load whose flows stand for classes. `sizes` is the mean flow of each, for one byte of the phase."""

    def __init__(self, load: Load) -> None:
        super().__init__(load.router, load.phase, load.routed, load.legs_s)
        patterns = (leg.pattern.scaled(leg.times) for leg in load.phase.legs)
        self._classes = [part for p in patterns if isinstance(p, Pairs | AllPairs) for part in _by_size(p)]
        self.is_uneven = len(self._classes) > len(load.phase.legs)

    @cached_property
    def _columns(self) -> tuple[Floats, Floats]:
        """Return each class's mean flow, and classes x rows of its load. Flows inside domains go apart."""
        sizes, columns, domain = [], [], self.router.cluster.domain
        for pattern in self._classes:
            parts = pattern, pattern.within(domain)
            (whole, inside), (all_bytes, near_bytes), (flows, near_flows) = (
                [summed_loads(self.router, part).at(self.rows) for part in parts],
                [part.crossing().leaves.sum() for part in parts],
                [part.counted().crossing().leaves.sum() for part in parts],
            )
            across = np.where(whole - inside > 1e-9 * whole, whole - inside, 0.0)
            for load, sent, count in (
                (inside, near_bytes, near_flows),
                (across, all_bytes - near_bytes, flows - near_flows),
            ):
                if count and load.any():
                    sizes.append(sent / count)
                    columns.append(load / sizes[-1])
        return np.array(sizes), np.array(columns)

    @property
    def sizes(self) -> Floats:
        return self._columns[0]

    @cached_property
    def flow_usage(self) -> "csc_array[np.float64]":
        from scipy.sparse import csc_array

        return csc_array(self._columns[1].T)


def _by_size(pattern: Pairs | AllPairs) -> Iterator[Pairs | AllPairs]:
    if isinstance(pattern, Pairs):
        size_class = _classes(pattern.amount, _MOST_CLASSES)
        for number in range(size_class.max(initial=-1) + 1):
            yield Pairs.of(pattern.source, pattern.target, pattern.amount * (size_class == number))
        return
    both_vary = all(_classes(side, 2).max() > 0 for side in (pattern.sends, pattern.receives))
    most = round(_MOST_CLASSES**0.5) + 1 if both_vary else _MOST_CLASSES
    senders, receivers = _classes(pattern.sends, most), _classes(pattern.receives, most)
    for sender in range(senders.max() + 1):
        for receiver in range(receivers.max() + 1):
            sends, receives = pattern.sends * (senders == sender), pattern.receives * (receivers == receiver)
            yield replace(pattern, sends=sends, receives=receives)


def _classes(sizes: Floats, most: int) -> Ints:
    """Number up to `most` classes, which are equally wide on a log scale, from 0. A size of 0 gets -1."""
    numbers, some = np.full(len(sizes), -1), sizes > 0
    if some.any():
        below = np.log(np.minimum(sizes.max() / sizes[some], _WIDEST))
        width = max(below.max() / most * (1 + 1e-9), np.log(_ALIKE))
        numbers[some] = distinct((below / width).astype(np.int64))[1]
    return numbers
