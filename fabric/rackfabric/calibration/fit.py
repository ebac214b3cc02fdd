"""Fit figures to measured times, by robust least squares on log time with a prior on each figure.

This is the method. log_fit.py applies it to one cluster's logs, and refit.py to the published sweeps.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from rackfabric.base import progress
from rackfabric.base.arrays import Floats
from rackfabric.calibration.predict import RoutedSetup
from rackfabric.calibration.sweeps import size_class_numbers
from rackfabric.topology.settings import figure_kind, figure_type

# The typical relative difference between two published sweeps of one set-up: large, medium, small sizes.
_SCATTER = np.array([0.02, 0.12, 0.25])
_STEP = 1e-4  # of a parameter's logarithm, for finite differences
_MOST_EVALUATIONS = 60


@dataclass(frozen=True)
class Parameter:
    """A figure to fit. It is expected to lie within a factor of e^`spread` of `prior`.

    It applies to the sweeps that have a tag in `scope`. If `scales` names earlier parameters, this one is
    instead a factor that multiplies them, such as one publisher's factor on the launch cost.
    """

    key: str
    scope: tuple[str, ...]
    prior: float
    spread: float
    scales: tuple[str, ...] = ()

    @property
    def is_share(self) -> bool:
        return figure_kind(self.key) in ("efficiency", "share")

    @property
    def is_of_network(self) -> bool:
        """Whether only sweeps between domains determine this parameter."""
        cost = figure_type(self.key).cost
        return bool(cost and cost.of_network)

    @property
    def bounds(self) -> tuple[float, float]:
        if self.scales:
            return 0.01, 100.0
        return (0.01, 1.0) if self.is_share else (1e-9, 1.0)

    def applies_to(self, tags: Collection[str]) -> bool:
        return any(tag in self.scope for tag in tags)

    def written(self, value: float, digits: int = 3) -> float | str:
        """Return a value in the form that a preset file uses."""
        rounded = float(f"{min(value, 1.0) if self.is_share else value * 1e6:.{digits}g}")
        return rounded if self.is_share else f"{rounded:g} us"


@dataclass(frozen=True, eq=False)
class FittedSweep:
    """One measured sweep to fit to. Each of its size classes counts `weight` times as much as a prior.

    `known` figures come from an earlier fit.
    """

    tags: tuple[str, ...]
    routed: RoutedSetup
    size_bytes: Floats
    time_s: Floats
    weight: float
    known: Mapping[str, float] = field(default_factory=dict)

    @cached_property
    def _scatter_and_weight(self) -> tuple[Floats, Floats]:
        size_class = size_class_numbers(self.size_bytes)
        return _SCATTER[size_class], self.weight / np.bincount(size_class)[size_class]

    def residuals(self, figures: Mapping[str, float]) -> Floats:
        """Return pseudo-Huber residuals, which limit the influence of outliers.

        Their squares grow quadratically with errors smaller than the usual scatter, and linearly beyond.
        """
        scatter, weight = self._scatter_and_weight
        error = np.log(self.routed.times_s({**self.known, **figures}) / self.time_s) / scatter
        residuals: Floats = error * np.sqrt(2 * weight / (1 + np.hypot(1, error)))
        return residuals


def figures_of(tags: Collection[str], parameters: Sequence[Parameter], values: Floats) -> dict[str, float]:
    """Return the figures that hold for a sweep with these tags."""
    figures: dict[str, float] = {}
    for parameter, value in zip(parameters, values.tolist(), strict=True):
        if parameter.applies_to(tags):
            scaled = {key: figures[key] * value for key in parameter.scales if key in figures}
            figures |= scaled if parameter.scales else {parameter.key: value}
    return figures


def fit(
    parameters: Sequence[Parameter],
    observations: Sequence[FittedSweep],
    guesses: Sequence[Floats] = (),
    restarts: int = 0,
) -> Floats:
    """Return the most likely value of each parameter. A parameter that affects no sweep stays at its prior.

    A predicted time is the minimum over several algorithms and protocols, so the problem has local minima.
    The search therefore starts from each of `guesses` (by default, the priors), and also from `restarts`
    seeded random points around the first.
    """
    from scipy.optimize import least_squares

    prior, spread = np.log([p.prior for p in parameters]), np.array([p.spread for p in parameters])
    lowest, highest = np.log([parameter.bounds for parameter in parameters]).T
    step_scale = np.array([0.15 if parameter.is_share else 0.8 for parameter in parameters])

    def residuals(logs: Floats) -> Floats:
        of_sweeps = [one.residuals(figures_of(one.tags, parameters, np.exp(logs))) for one in observations]
        return np.concatenate([*of_sweeps, (logs - prior) / spread])

    def jacobian(logs: Floats) -> Floats:
        return np.vstack([*(_jacobian(one, parameters, logs) for one in observations), np.diag(1 / spread)])

    starts = [np.log(guess) for guess in guesses] or [prior]
    starts += list(starts[0] + np.random.default_rng(0).normal(size=(restarts, len(parameters))) * step_scale)
    found, bounds = [], (lowest, highest)
    for done, start in enumerate(np.clip(starts, lowest + 1e-3, highest - 1e-3)):
        progress.report("fits", done, len(starts))
        search = least_squares(
            residuals, start, jacobian, bounds, ftol=1e-5, x_scale=step_scale, max_nfev=_MOST_EVALUATIONS
        )
        found.append(search)
    return np.exp(min(found, key=lambda search: search.cost).x)


def _jacobian(sweep: FittedSweep, parameters: Sequence[Parameter], logs: Floats) -> Floats:
    """Return the derivatives of a sweep's residuals by the parameters' logarithms, by finite differences.

    To save time, it varies each figure once, however many parameters act on it, and times only the sweep's
    fastest ways.
    """
    figures = figures_of(sweep.tags, parameters, np.exp(logs))
    sweep = replace(sweep, routed=sweep.routed.with_fastest_ways({**sweep.known, **figures}))
    here = sweep.residuals(figures)
    columns_of: dict[str, list[int]] = {}
    for column, parameter in enumerate(parameters):
        if parameter.applies_to(sweep.tags):
            scaled = {key: [*columns_of[key], column] for key in parameter.scales if key in columns_of}
            columns_of |= scaled if parameter.scales else {parameter.key: [column]}
    block = np.zeros((len(here), len(logs)))
    for key, columns in columns_of.items():
        lower = sweep.residuals(figures | {key: figures[key] * np.exp(-_STEP)})
        block[:, columns] += (here - lower)[:, None] / _STEP
    return block
