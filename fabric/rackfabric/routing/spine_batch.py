"""Leaf-to-leaf traffic, collected from many small sums and routed in a few large batches."""

import numpy as np

from rackfabric.base.arrays import Floats, Ints
from rackfabric.collectives.traffic import PAIRS_AT_ONCE, Pairs
from rackfabric.routing.clos import ClosFabric
from rackfabric.routing.recorder import LoadRecorder, Transfers


class SpineBatch:
    """Each pass through the spines has a cost of its own: batching halves the time on 1,400 damaged racks."""

    def __init__(self, nics: ClosFabric, recorder: LoadRecorder) -> None:
        self.nics, self.recorder = nics, recorder
        self._waiting: dict[float, list[Pairs]] = {}
        self._count = 0

    def add(self, enters: Ints, leaves: Ints, amount: Floats, extra_s: float) -> None:
        """Add amounts between leaves, of traffic that has `extra_s` of latency outside this network."""
        if len(amount):
            self._waiting.setdefault(extra_s, []).append(Pairs.of(enters, leaves, amount))
            self._count += len(amount)
        if self._count > 3 * PAIRS_AT_ONCE:
            self.flush()

    def flush(self) -> None:
        for extra_s, parts in self._waiting.items():
            onward, latency_s = Transfers.of(Pairs.joined(parts)), np.zeros(1)
            if self.nics.above is not None and len(onward):
                latency_s = self.nics.above.latency_s(onward.source, onward.target)
                self.recorder.note_between_leaves(onward)
                self.nics.above.spread(onward, self.recorder)
            self.recorder.add_latency(
                onward.flow, latency_s + 2 * self.nics.stage.latency_s + extra_s, scale_out=True
            )
        self._waiting, self._count = {}, 0
