"""How a dispatcher takes tokens to their experts (dispatch), and brings the results back (combine).

Amounts are fractions of one rank's tokens. A combine is its dispatch run backwards: where a dispatch copies
a token, a combine sums the results, so that the same number of values crosses each link.
"""

from dataclasses import dataclass, replace

import numpy as np

from rackfabric.base.arrays import Floats
from rackfabric.collectives.catalog import LaidOut
from rackfabric.collectives.direct import at_once
from rackfabric.collectives.gating import Gating
from rackfabric.collectives.names import ALL_DOMAINS, ALL_TO_ALL, COMBINE, PER_EXPERT, PER_GPU
from rackfabric.collectives.schedule import Layout, Leg, Phase, Schedule, Steps, in_step
from rackfabric.collectives.traffic import AllPairs


@dataclass(frozen=True)
class Dispatcher:
    """The algorithm of a dispatch or a combine. `name` is one of `DISPATCHERS`."""

    name: str
    gating: Gating

    def schedule(self, collective: str, laid_out: LaidOut, pxn: bool = False) -> Schedule:
        """Return a dispatch or a combine, run at once by all the groups that were `laid_out`.

        With `pxn`, the collective library keeps its sends on the rails.
        """
        return in_step([self._schedule(collective, own, pxn).placed(groups) for own, groups in laid_out])

    def copies(self, layout: Layout) -> tuple[Floats, Floats]:
        """Return the copies of a token that go to each domain and to each rank, the sender's own included."""
        gating = self.gating
        gating.check_domains(layout.domains)
        if self.name in (PER_EXPERT, ALL_TO_ALL):
            to_ranks = gating.picks(layout.ranks)
        else:
            to_ranks = gating.visits(np.ones(layout.ranks, np.int64), layout.domains)
        if self.name in (PER_EXPERT, ALL_TO_ALL, PER_GPU):
            return np.add.reduceat(to_ranks, layout.first), to_ranks
        if self.name == ALL_DOMAINS:
            return np.ones(layout.domains), to_ranks
        return gating.visits(layout.size, layout.domains), to_ranks

    def _schedule(self, collective: str, layout: Layout, pxn: bool) -> Schedule:
        if layout.ranks == 1:
            return Schedule(())
        to_domains, to_ranks = self.copies(layout)
        has_relays = layout.domains > 1 and max(layout.sizes) > 1
        phase = at_once(AllPairs.of(0, np.arange(layout.ranks), 1.0, to_ranks), layout.most_peers)
        if self.name == ALL_TO_ALL and has_relays and pxn:
            # PXN relays in the sender's domain both ways, so this combine is not the dispatch backwards.
            ones = np.ones(layout.ranks)
            sends, receives = (to_ranks, ones) if collective == COMBINE else (ones, to_ranks)
            return Schedule((replace(phase, legs=_by_way_of_rails(layout, sends, receives)),), "PXN")
        if self.name not in (PER_EXPERT, ALL_TO_ALL, PER_GPU) and layout.domains > 1:
            phase = _forwarded(layout, to_domains, to_ranks) if has_relays else _on_rails(layout, to_domains)
        return Schedule((phase.reversed() if collective == COMBINE else phase,))


def _on_rails(layout: Layout, to_domains: Floats) -> Phase:
    """Each rank sends to the rank at its own position in every other domain."""
    rail, share, ranks = layout.on_rails()
    pattern = AllPairs.of(rail, ranks, share * layout.size, to_domains)
    return Phase((Leg(pattern),), Steps(across=1))


def _forwarded(layout: Layout, to_domains: Floats, to_ranks: Floats) -> Phase:
    """Tokens cross on their rails, and the rank that gets them passes them on as they arrive."""
    senders = layout.ranks / layout.size[layout.domain]  # whose tokens a rank hands out, itself included
    inside = AllPairs.of(layout.domain, np.arange(layout.ranks), senders, to_ranks)
    return Phase((*_on_rails(layout, to_domains).legs, Leg(inside)), Steps(1, 1), pipelined=True)


def _by_way_of_rails(layout: Layout, sends: Floats, receives: Floats) -> tuple[Leg, Leg]:
    """Rank i's `sends[i] * receives[j]` go to its neighbour on rank j's rail, and from there to rank j."""
    rail, share, ranks = layout.on_rails()
    on_rail = share * layout.size * receives[ranks]
    relayed = np.bincount(ranks.ravel(), (on_rail.sum(axis=1, keepdims=True) - on_rail).ravel())
    inside = AllPairs.of(layout.domain, np.arange(layout.ranks), sends, receives + relayed)
    return Leg(inside), Leg(AllPairs.of(rail, ranks, np.add.reduceat(sends, layout.first), on_rail))
