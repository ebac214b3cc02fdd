"""Go from observations to findings.

First come the parts that are slower than their peers, then the kinds of test that are slow on all hosts, and
last the parts with which tests fail.
"""

from collections.abc import Sequence
from math import log

import numpy as np

from rackfabric.base.arrays import Bools
from rackfabric.calibration.fleet import Fleet
from rackfabric.diagnosis.candidates import between_candidates, part_candidates
from rackfabric.diagnosis.observations import Observation
from rackfabric.diagnosis.peers import Peers, against_references, held_against_model, peers_of
from rackfabric.diagnosis.search import Finding, SlowSearch, find_failing


class Inquiry:
    """The search for faults among some tests, and its `findings`.

    `slow_kinds` are the kinds of test that are slow on all hosts, and that no finding explains. Those that
    are `slow_by_library` are kept apart: other tests show their hardware to be sound. `shares` has each
    test's share of its usual rate.
    """

    def __init__(self, tests: Sequence[Observation], fleet: Fleet) -> None:
        self.tests, self.fleet, self.kinds = tests, fleet, peers_of(tests)
        self._has_failed = np.array([bool(test.failure) for test in tests])
        on_model = held_against_model(self.kinds)
        self._search, self.findings = self._searched(on_model)
        # Where no part explains why a whole kind is slow, its tests may still differ among themselves.
        if still_low := set(filter(self._stays_low, on_model)):
            self._search, self.findings = self._searched([kind for kind in on_model if kind not in still_low])
        low = list(filter(self._stays_low, self.kinds))
        self.slow_by_library = [
            kind for kind in low if kind.may_be_slow_by_itself and self._is_vouched_for(kind)
        ]
        self.slow_kinds = [kind for kind in low if kind not in self.slow_by_library]

        self.is_unexplained = self._search.is_unexplained
        self.all_failed = bool(self._has_failed.all()) and len({tuple(test.hosts) for test in tests}) > 2
        if not self.all_failed:
            candidates = part_candidates(tests, self._has_failed, fleet.tiers, fleet.gpus_per_nic)
            numbers = {shape: n for n, shape in enumerate(dict.fromkeys(test.shape for test in tests))}
            shapes = np.array([numbers[test.shape] for test in tests])
            failing, unexplained = find_failing(candidates, self._has_failed, shapes, len(fleet.hosts))
            self.findings += failing
            self.is_unexplained |= unexplained

    def _searched(self, on_model: Sequence[Peers]) -> tuple[SlowSearch, list[Finding]]:
        drop, noise = against_references(self.kinds, on_model, len(self.tests))
        self.shares = np.where(self._has_failed, 0.0, np.exp(drop))
        search = SlowSearch(drop, noise)
        parts = part_candidates(self.tests, search.is_slow, self.fleet.tiers, self.fleet.gpus_per_nic)
        findings = search.find([*parts, *between_candidates(self.kinds, search.is_slow)])
        for kind in self.kinds:
            if kind not in on_model:
                findings += search.find_in_one_kind(parts, kind.rows)
        return search, findings

    def _is_vouched_for(self, kind: Peers) -> bool:
        return any(other.vouches_for(kind) for other in self.kinds)

    def _stays_low(self, kind: Peers) -> bool:
        """Tell whether a kind would miss its pass mark even with the faults that were found mended."""
        if not kind.is_low:
            return False
        # A fault may cost a large test more than is predicted, which is no reason to blame the rest.
        if self._is_vouched_for(kind) and self._search.is_crossed[kind.rows].all():
            return False
        return float(np.median(kind.log_shares - self._search.predicted[kind.rows])) < log(kind.least_share)

    @property
    def is_judged(self) -> Bools:
        """Which tests failed, or have a prediction or a peer to be held against."""
        is_judged: Bools = self._has_failed.copy()
        for kind in self.kinds:
            is_judged[kind.rows] = kind.is_predicted or len(kind.rows) > 1
        return is_judged

    @property
    def is_slow(self) -> Bools:
        is_slow: Bools = self.is_unexplained | (self._search.is_slow & self._search.is_crossed)
        for kind in self.slow_kinds:
            is_slow[kind.rows] = True
        is_slow[self._has_failed] = False
        return is_slow
