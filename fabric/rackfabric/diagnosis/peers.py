"""Hold each test against its peers, which are the tests of the same kind, and them against the model."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import exp, hypot, log

import numpy as np

from rackfabric.base.arrays import Floats, Ints
from rackfabric.calibration.tiers import ON_NICS, ON_SCALE_UP
from rackfabric.diagnosis.observations import Observation

# The scatter of equal tests on sound hardware, as a share of their rate: what a few tests are taken to have,
# how many tests that guess is worth, and the least that any number of tests is believed to have.
_USUAL_NOISE, _GUESS_WEIGHT, _LEAST_NOISE = 0.03, 6, 0.02
_WINDOW = 2.5  # standard deviations
_MAD_TO_DEVIATION = 1.4826
# The library's paths set the rate of these, so they may be slow on sound hardware.
_FILLING_FEW_LINKS = ("send-recv", "broadcast", "reduce", "gather", "scatter")


@dataclass(frozen=True, eq=False)
class Peers:
    """Tests of one kind. `rows` are their indices among all observations."""

    rows: Ints
    tests: Sequence[Observation]

    @cached_property
    def log_shares(self) -> Floats:
        """The logarithm of each rate over its prediction, or of the rate itself if there is none."""
        return np.log([test.rate / (test.expected or 1.0) for test in self.tests])

    @cached_property
    def _level_and_noise(self) -> tuple[float, float]:
        """The median and the standard deviation of the sound tests' `log_shares`.

        Most tests may be slow, so the search starts near the fastest, and moves to the middle of those near.
        """
        values = np.sort(self.log_shares)
        # Among five tests or more, the fastest may be an outlier.
        start = len(values) - 1 if len(values) < 5 else min(int(0.9 * len(values)), len(values) - 2)
        level, noise = values[start], 0.04
        if self.is_predicted:
            passing = values[values > log(self.least_share)]
            if np.median(values) > -noise:  # A few tests that beat the model do not make the others slow.
                level = min(level, values[values >= min(0.0, values[-1])][0])
            elif len(passing) > 2 and passing[len(passing) // 2] > level + 0.2:
                level = passing[len(passing) // 2]
        for _ in range(6):
            near = values[np.abs(values - level) <= _WINDOW * noise]
            level = near[len(near) // 2]
            scatter = _MAD_TO_DEVIATION * np.median(np.abs(near - level))
            squares = len(near) * scatter**2 + _GUESS_WEIGHT * _USUAL_NOISE**2
            noise = max((squares / (len(near) + _GUESS_WEIGHT)) ** 0.5, _LEAST_NOISE)
        # The estimate has an error of its own, and too small a one would raise alarms.
        return float(level), float(noise * (1 + (len(near) + _GUESS_WEIGHT) ** -0.5))

    @property
    def is_predicted(self) -> bool:
        return bool(self.tests[0].expected)

    @property
    def share(self) -> float:
        """The usual rate over the predicted one."""
        return exp(self._level_and_noise[0])

    @property
    def least_share(self) -> float:
        return self.tests[0].least / self.tests[0].expected

    @property
    def is_low(self) -> bool:
        """Whether even the usual test misses its pass mark."""
        return self.is_predicted and self.share < self.least_share

    @cached_property
    def busy(self) -> Floats:
        """How busy a usual test keeps each tier."""
        return np.asarray(np.median([test.busy.max(axis=1, initial=0) for test in self.tests[:50]], axis=0))

    @property
    def tier(self) -> int:
        return ON_NICS if self.busy[ON_NICS] else ON_SCALE_UP

    @property
    def filled_in_a_host(self) -> float:
        """How many GPUs' worth of its tier a test fills in each host."""
        return float(self.tests[0].busy[self.tier].sum()) / max(len(self.tests[0].hosts), 1)

    def vouches_for(self, other: "Peers") -> bool:
        """Tell whether these tests show that the tier which another kind needs is sound in most hosts."""
        perftest, name = self.tests[0].perftest, self.tests[0].name
        fills = (
            perftest.uses_gpu_memory and perftest.is_both_ways if perftest else name not in _FILLING_FEW_LINKS
        )
        if not (fills and self.is_predicted and not self.is_low and self.tier == other.tier):
            return False
        # Had the tier as little left as the other kind suggests, these tests would have missed their mark.
        return bool(self.busy[self.tier] * self.least_share > other.busy[self.tier] * other.share)

    @property
    def may_be_slow_by_itself(self) -> bool:
        return self.tests[0].name in _FILLING_FEW_LINKS

    def against_peers(self) -> tuple[Floats, float]:
        """Return the logarithm of each test's share of the usual rate, and the noise of that."""
        return self.log_shares - self._level_and_noise[0], self._level_and_noise[1]

    def against_model(self) -> tuple[Floats, float]:
        """Return the same against the prediction. The pass mark lies 3.5 deviations of its error below."""
        return self.log_shares, hypot(_USUAL_NOISE, log(self.least_share) / 3.5)

    @property
    def is_alone(self) -> bool:
        """Whether all the tests ran on the same GPUs, so that none has a peer."""
        first = self.tests[0]
        gpus = sorted(zip(first.gpu_hosts, first.slots, strict=True)), first.adapter
        return all((sorted(zip(t.gpu_hosts, t.slots, strict=True)), t.adapter) == gpus for t in self.tests)


def peers_of(observations: Sequence[Observation]) -> list[Peers]:
    """Group the tests that gave a result."""
    rows: dict[Hashable, list[int]] = {}
    for row, test in enumerate(observations):
        if not test.failure:
            rows.setdefault(test.kind, []).append(row)
    return [Peers(np.array(own), [observations[row] for row in own]) for own in rows.values()]


def held_against_model(kinds: Sequence[Peers]) -> list[Peers]:
    """Return the kinds whose peers are no guide: there are none, or one fault may have slowed them all."""
    low = [
        kind
        for kind in kinds
        if kind.is_low and not kind.may_be_slow_by_itself and any(other.vouches_for(kind) for other in kinds)
    ]
    return low + [kind for kind in kinds if kind.is_predicted and not kind.is_low and kind.is_alone]


def against_references(
    kinds: Sequence[Peers], on_model: Collection[Peers], count: int
) -> tuple[Floats, Floats]:
    """Return the logarithm of each observation's share of its reference, and its noise.

    The reference is the prediction for the kinds `on_model`, and else the peers. An observation that failed,
    or has neither, gets so large a noise that it does not count.
    """
    drop, noise = np.zeros(count), np.full(count, 1e3)
    for kind in kinds:
        if kind in on_model:
            drop[kind.rows], noise[kind.rows] = kind.against_model()
        elif len(kind.rows) > 1:
            drop[kind.rows], noise[kind.rows] = kind.against_peers()
    return drop, noise
