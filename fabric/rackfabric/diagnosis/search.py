"""Find the fewest parts that explain the slow tests, and those that explain the failed ones.

A test runs at the pace of its slowest part. Each explanation is scored by the log-likelihood that it adds,
and must add more than chance would give the best of so many tests. The best is taken, until none is left.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from heapq import heapify, heappop, heappush
from math import exp, log
from typing import NamedTuple

import numpy as np

from rackfabric.base.arrays import Bools, Floats, Ints
from rackfabric.diagnosis.candidates import WHOLE_HOST, Candidate, Part

LEAST_DROP = log(0.9)  # Sound hosts differ by up to a tenth, as by which leaf they share.
_MARGIN = 4.5  # over the logarithm of the number of tests, which leaves about one false alarm in 200 fleets
_FLUKE = 5.0  # Any one test may be a fluke, so none counts for more than this above the threshold.
_TIE = 4.0  # An explanation that is less likely than the best by more than this is dropped.
# How far a fault's effect may be from the predicted one, as a share of it. Congestion is the less regular.
_MISFIT, _MISFIT_BETWEEN = 0.15, 0.5
# Faults may compound. A test that is slower than its worst fault predicts, but not than all its faults
# together at their full effect, has at most this loss.
_COMPOUND_LOSS = 3.5
_MOST_REFUTING = 0.15
_MOST_TRIALS = 7
# Other things equal, a whole host is likelier than one of its parts, and known wiring than a guessed split.
_PRIORS = {"host": 0.5, "between": -_TIE - 1, "rail": -1.0, "GPU": -1.0}
_CHANCE_FAILURES = 0.002, 0.05  # the least and the most share of tests that fail for no lasting reason
_INTERMITTENT_PRIOR = -4.0  # of a part that fails only now and then


class Explanation(NamedTuple):
    """One part that would explain some tests, if it had the share `left` of its rate."""

    part: Part
    left: float
    score: float


@dataclass(frozen=True, eq=False)
class Finding:
    """One cause of the tests `rows`. Its `options` cannot be told apart, and the likeliest is first."""

    options: list[Explanation]
    rows: Ints
    chance: float  # the score of there being no lasting fault
    failures: int = 0
    passes: int = 0  # of a part that fails now and then
    is_of_one_kind: bool = False  # whether the part keeps up in other kinds of test


class _Fit(NamedTuple):
    gain: float
    log_left: float


class SlowSearch:
    """`drop` is the logarithm of each test's share of its reference. `predicted` is that under the faults."""

    def __init__(self, drop: Floats, noise: Floats) -> None:
        self.drop, self._noise = np.minimum(drop, 0), noise
        self._threshold = log(len(drop) + 1) + _MARGIN
        self._chosen: dict[Candidate, float] = {}
        self._reset()

    @property
    def is_slow(self) -> Bools:
        """Which tests are slow enough to be worth explaining."""
        return (self.drop < -2 * self._noise) & (self.drop < 0.7 * LEAST_DROP)

    @property
    def is_unexplained(self) -> Bools:
        """Which tests are too slow for chance, and cross no part that was found."""
        is_far_out = (self.drop / self._noise) ** 2 / 2 > self._threshold + 2
        return is_far_out & (self.drop < LEAST_DROP) & ~self.is_crossed

    @property
    def is_crossed(self) -> Bools:
        """Which tests cross a part that was found."""
        return self._compounded < 0

    def _losses(self, rows: Ints, predicted: Floats, misfit: float) -> Floats:
        """Return the negative log-likelihood of each test, under Gaussian noise."""
        noise = self._noise[rows]
        spread = np.hypot(noise, misfit * predicted)
        losses = ((self.drop[rows] - predicted) / spread) ** 2 / 2 + np.log(spread / noise)
        return np.minimum(losses, self._threshold + _FLUKE)

    def _reset(self, without: Candidate | None = None) -> None:
        self.predicted, self._compounded = np.zeros(len(self.drop)), np.zeros(len(self.drop))
        self._loss = self._losses(np.arange(len(self.drop)), self.predicted, 0.0)
        for candidate, log_left in self._chosen.items():
            if candidate is not without:
                self._apply(candidate, log_left)

    def _apply(self, candidate: Candidate, log_left: float) -> Ints:
        """Add a fault, and return the tests that it slows."""
        predicted = log_left - np.log(candidate.busy)
        is_slowed = predicted < self.predicted[candidate.rows]
        rows: Ints = candidate.rows[is_slowed]
        self.predicted[rows] = predicted[is_slowed]
        self._loss[rows] = self._losses(rows, predicted[is_slowed], _misfit(candidate))
        # A test that its faults could slow so much together says little about other parts.
        crossed = candidate.rows
        self._compounded[crossed] += predicted.min()
        self._loss[crossed] = np.minimum(self._loss[crossed], self._most_loss(crossed))
        return rows

    def _most_loss(self, rows: Ints) -> Floats:
        """Return a bound on the loss of each test, which is finite if its faults could slow it so much."""
        compounded = self._compounded[rows]
        is_within = (compounded < 0) & (self.drop[rows] > (1 + 2 * _MISFIT) * compounded)
        return np.where(is_within, _COMPOUND_LOSS, np.inf)

    def _fit(self, candidate: Candidate) -> _Fit:
        """Return what a part would add at its best share, which is one of those that its slow tests imply."""
        rows, log_busy = candidate.rows, np.log(candidate.busy)
        drop, now = self.drop[rows], self.predicted[rows]
        implied = drop + log_busy
        trials = np.sort(implied[drop < now - 1.5 * self._noise[rows]])
        if not len(trials):
            return _Fit(0.0, 0.0)
        trials = np.append(trials[:: -(-len(trials) // _MOST_TRIALS)], trials.mean())
        predicted = trials[:, None] - log_busy
        losses = self._losses(rows, predicted, _misfit(candidate))
        # A test that other faults may have slowed further is no evidence against this one.
        losses = np.where(drop < predicted, np.minimum(losses, self._most_loss(rows)), losses)
        gains = (self._loss[rows] - losses) * (predicted < now)
        best = int(gains.sum(axis=1).argmax())
        if not (is_explained := gains[best] > 0).any():
            return _Fit(0.0, 0.0)
        # Without this, a part that many tests cross would stand in for scattered faults.
        is_refuting = (gains[best] < -_TIE) & (drop > predicted[best])
        if not candidate.part.host and is_refuting.sum() > max(_MOST_REFUTING * is_explained.sum(), 1):
            return _Fit(0.0, 0.0)
        log_left = float(implied[is_explained].mean())
        is_large = log_left - log_busy[is_explained].max() < LEAST_DROP
        return _Fit(float(gains[best].sum()) if is_large else 0.0, log_left)

    def _score(self, candidate: Candidate) -> float:
        """Return the candidate's score, or a bound on it if that is already too low."""
        if (gain := self._bound(candidate)) > self._threshold:
            gain = self._fit(candidate).gain
        return gain + _PRIORS.get(candidate.part.kind, 0.0)

    def _bound(self, candidate: Candidate) -> float:
        """Return what a part could add at most: all the loss of its tests that are slower than predicted."""
        rows = candidate.rows
        return float(self._loss[rows] @ (self.drop[rows] < self.predicted[rows] - self._noise[rows]))

    def find(self, candidates: Sequence[Candidate]) -> list[Finding]:
        """Add the faults that these candidates give, and return them."""
        earlier, crossing = set(self._chosen), _by_row(candidates, self.is_slow)
        # A fault can only lower another's score, so a score is worked out again only when it leads.
        heap = [(-self._bound(candidate) - 1, number) for number, candidate in enumerate(candidates)]
        heapify(heap)
        while heap and -heap[0][0] > self._threshold:
            candidate = candidates[number := heappop(heap)[1]]
            if (score := self._score(candidate)) <= self._threshold:
                continue
            if heap and score < -heap[0][0] - 1e-9:
                heappush(heap, (-score, number))
            else:
                self._chosen[candidate] = self._fit(candidate).log_left
                self._apply(candidate, self._chosen[candidate])
        # An early choice may have become needless, or no longer the best, beside the later ones.
        findings: list[Finding | None] = []
        for _ in range(2):
            findings = [self._reconsidered(c, crossing) for c in list(self._chosen) if c not in earlier]
        self._reset()
        return list(filter(None, findings))

    def _reconsidered(self, chosen: Candidate, crossing: dict[int, list[Candidate]]) -> Finding | None:
        """Replace a chosen fault by the best for its tests, given all the others, or drop it."""
        self._reset(without=chosen)
        rows = chosen.rows[(self.drop < self.predicted - 1.5 * self._noise)[chosen.rows]]
        del self._chosen[chosen]
        rivals = dict.fromkeys([chosen, *_crossed_by_most(rows, crossing)])
        fits = {rival: self._fit(rival) for rival in rivals if rival not in self._chosen}
        options = {
            c: Explanation(c.part, exp(f.log_left), f.gain + _PRIORS.get(c.part.kind, 0.0))
            for c, f in fits.items()
        }
        best = max(options, key=lambda candidate: options[candidate].score)
        if options[best].score <= self._threshold:
            return None
        self._chosen[best] = fits[best].log_left
        slowed = self._apply(best, fits[best].log_left)
        is_slow = self.is_slow[slowed]
        return Finding(
            _tied(options.values()), slowed[is_slow] if is_slow.any() else slowed, self._threshold - 2
        )

    def find_in_one_kind(self, candidates: Sequence[Candidate], rows: Ints) -> list[Finding]:
        """Find hosts that are slow time and again in one kind of test, though the model cannot say why."""
        narrowed = []
        is_open = np.zeros(len(self.drop), np.bool_)
        is_open[rows] = self.is_unexplained[rows]
        for candidate in candidates:
            if candidate.part.kind in WHOLE_HOST and is_open[candidate.rows].sum() > 1:
                own = np.isin(candidate.rows, rows)
                narrowed.append(replace(candidate, rows=candidate.rows[own], busy=candidate.busy[own]))
        return [replace(found, is_of_one_kind=True) for found in self.find(narrowed)] if narrowed else []


def _misfit(candidate: Candidate) -> float:
    return _MISFIT_BETWEEN if candidate.part.kind == "between" else _MISFIT


def _by_row(candidates: Sequence[Candidate], is_wanted: Bools) -> dict[int, list[Candidate]]:
    crossing: dict[int, list[Candidate]] = defaultdict(list)
    for candidate in candidates:
        for row in candidate.rows[is_wanted[candidate.rows]].tolist():
            crossing[row].append(candidate)
    return crossing


def _crossed_by_most(rows: Ints, crossing: dict[int, list[Candidate]]) -> list[Candidate]:
    """Return the candidates that at least half of some tests cross."""
    counts: dict[Candidate, int] = defaultdict(int)
    known = [row for row in rows.tolist() if row in crossing]
    for row in known:
        for candidate in crossing[row]:
            counts[candidate] += 1
    return [candidate for candidate, count in counts.items() if 2 * count >= len(known)]


def _tied(options: Iterable[Explanation]) -> list[Explanation]:
    ranked = sorted(options, key=lambda option: -round(option.score, 6))
    return [option for option in ranked if option.score > ranked[0].score - _TIE]


def find_failing(
    candidates: Sequence[Candidate], has_failed: Bools, shape: Ints, hosts: int
) -> tuple[list[Finding], Bools]:
    """Return the parts with which tests fail always or too often, and the failures that they leave.

    Some tests fail more often by themselves, so "too often" is among those with the same number in `shape`.
    """
    is_open, findings = has_failed.copy(), []
    passes = {candidate: int((~has_failed[candidate.rows]).sum()) for candidate in candidates}
    all_passes = np.bincount(shape, ~has_failed)
    while is_open.any():
        options, all_failures = {}, np.bincount(shape, is_open)
        failures = {c: count for c in candidates if (count := int(is_open[c.rows].sum()))}
        for candidate in (candidates := list(failures)):
            own = failures[candidate], passes[candidate]
            alike = np.unique(shape[candidate.rows] if own[1] else shape)
            others = int(all_failures[alike].sum()) - own[0], int(all_passes[alike].sum()) - own[1]
            if (score := _failing_score(*own, *others, hosts)) is not None:
                prior = _PRIORS.get(candidate.part.kind, 0.0)
                options[candidate] = Explanation(candidate.part, 1.0 if own[1] else 0.0, score + prior)
        if not options:
            break
        best = max(options, key=lambda candidate: options[candidate].score)
        rows = best.rows[is_open[best.rows]]
        is_explained = np.zeros(len(is_open), np.bool_)
        is_explained[rows] = True
        rivals = (option for c, option in options.items() if 2 * is_explained[c.rows].sum() > len(rows))
        chance = min(options[best].score - 1, 4.0)
        findings.append(Finding(_tied(rivals), rows, chance, failures[best], passes[best]))
        is_open[rows] = False
    return findings, is_open


def _failing_score(
    failures: int, passes: int, other_failures: int, other_passes: int, hosts: int
) -> float | None:
    """Return how much likelier a part's failures are if it is at fault, or None if chance would do."""
    least, most = _CHANCE_FAILURES
    chance = max(other_failures / max(other_failures + other_passes, 1), least)
    if not passes:
        return -failures * log(min(chance, most))
    own = failures / (failures + passes)
    if failures < 3 or own <= chance or other_passes < passes:
        return None
    gain = failures * log(own / chance) + passes * log((1 - own) / (1 - chance))
    return gain + _INTERMITTENT_PRIOR if gain > log(hosts + 1) + 3 else None
