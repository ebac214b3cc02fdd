"""Fit preset figures to measured times, by robust least squares on log time with a prior on each figure."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rackfabric.base import progress
from rackfabric.base.arrays import Floats
from rackfabric.calibration.predict import RoutedSetup
from rackfabric.calibration.score import size_class_numbers
from rackfabric.topology.settings import figure_kind, figure_type, with_figures

# The typical relative difference between two published sweeps of one set-up: large, medium, small sizes.
_SCATTER = np.array([0.02, 0.12, 0.25])
_STEP = 1e-4  # of a parameter's logarithm, for finite differences
_MOST_EVALUATIONS = 60


@dataclass(frozen=True)
class Parameter:
    """A figure to fit. It is expected to lie within a factor of e^`spread` of `prior`.

    It applies to the sweeps that have a tag in `scope`. If `scales` names earlier parameters, this one is
    instead a factor that multiplies them, such as one publisher's factor on the launch cost.

    `is_fitted_between_domains` marks a cost that is no network's, but that sweeps in one domain cannot tell.
    """

    key: str
    scope: tuple[str, ...]
    prior: float
    spread: float
    scales: tuple[str, ...] = ()
    is_fitted_between_domains: bool = False

    @property
    def is_share(self) -> bool:
        return figure_kind(self.key) in ("efficiency", "share")

    @property
    def is_of_network(self) -> bool:
        """Whether only sweeps between domains determine this parameter."""
        costs = (figure_type(key).cost for key in self.scales or (self.key,))
        return self.is_fitted_between_domains or any(cost and cost.of_network for cost in costs)

    @property
    def bounds(self) -> tuple[float, float]:
        if self.scales:
            return 0.01, 100.0
        return (0.01, 1.0) if self.is_share else (1e-9, 1.0)

    def applies_to(self, tags: Collection[str]) -> bool:
        return any(tag in self.scope for tag in tags)

    def written(self, value: float, digits: int = 3) -> float | str:
        """Return a value in the form that a preset file uses."""
        rounded = float(f"{value if self.is_share else value * 1e6:.{digits}g}")
        return rounded if self.is_share else f"{rounded:g} us"


@dataclass(frozen=True, eq=False)
class Observation:
    """One measured sweep to fit to. Each of its size classes counts `weight` times as much as a prior."""

    tags: tuple[str, ...]
    routed: RoutedSetup
    size_bytes: Floats
    time_s: Floats
    weight: float

    @cached_property
    def _scatter_and_weight(self) -> tuple[Floats, Floats]:
        size_class = size_class_numbers(self.size_bytes)
        return _SCATTER[size_class], self.weight / np.bincount(size_class)[size_class]

    def predicted_s(self, figures: Mapping[str, float]) -> Floats:
        return self.routed.times_s(with_figures(self.routed.cluster.settings, figures))

    def residuals(self, figures: Mapping[str, float]) -> Floats:
        """Return pseudo-Huber residuals, which limit the influence of outliers.

        Their squares grow quadratically with errors smaller than the usual scatter, and linearly beyond.
        """
        scatter, weight = self._scatter_and_weight
        error = np.log(self.predicted_s(figures) / self.time_s) / scatter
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


class _Problem:
    """The least-squares problem: residuals as a function of the logarithms of the parameters."""

    def __init__(self, parameters: Sequence[Parameter], observations: Sequence[Observation]) -> None:
        self.parameters, self.observations = parameters, observations
        self.prior = np.log([parameter.prior for parameter in parameters])
        self.spread = np.array([parameter.spread for parameter in parameters])
        self.lowest, self.highest = np.log([parameter.bounds for parameter in parameters]).T

    def _sweep_residuals(self, sweep: Observation, logs: Floats) -> Floats:
        return sweep.residuals(figures_of(sweep.tags, self.parameters, np.exp(logs)))

    def residuals(self, logs: Floats) -> Floats:
        of_sweeps = [self._sweep_residuals(sweep, logs) for sweep in self.observations]
        return np.concatenate([*of_sweeps, (logs - self.prior) / self.spread])

    def jacobian(self, logs: Floats) -> Floats:
        """Return the Jacobian by finite differences.

        To save time, each sweep uses only the parameters that apply to it and only its fastest forms.
        """
        blocks = []
        for original in self.observations:
            figures = figures_of(original.tags, self.parameters, np.exp(logs))
            settings = with_figures(original.routed.cluster.settings, figures)
            fastest = original.routed.with_fastest_forms(settings)
            sweep = replace(original, routed=fastest)
            here = self._sweep_residuals(sweep, logs)
            block = np.zeros((len(here), len(logs)))
            for column, parameter in enumerate(self.parameters):
                if parameter.applies_to(sweep.tags):
                    lower = logs - _STEP * (np.arange(len(logs)) == column)
                    block[:, column] = (here - self._sweep_residuals(sweep, lower)) / _STEP
            blocks.append(block)
        return np.vstack([*blocks, np.diag(1 / self.spread)])


def fit(
    parameters: Sequence[Parameter],
    observations: Sequence[Observation],
    guesses: Sequence[Floats] = (),
    restarts: int = 0,
) -> Floats:
    """Return the most likely value of each parameter. A parameter that affects no sweep stays at its prior.

    A predicted time is the minimum over several algorithms and protocols, so the problem has local minima.
    The search therefore starts from each of `guesses` (by default, the priors), and also from `restarts`
    seeded random points around the first.
    """
    from scipy.optimize import least_squares

    problem = _Problem(parameters, observations)
    step_scale = np.array([0.15 if parameter.is_share else 0.8 for parameter in parameters])
    starts = [np.log(guess) for guess in guesses] or [problem.prior]
    starts += list(starts[0] + np.random.default_rng(0).normal(size=(restarts, len(parameters))) * step_scale)
    found = []
    for done, start in enumerate(starts):
        progress.report("fits", done, len(starts))
        found.append(
            least_squares(
                problem.residuals,
                np.clip(start, problem.lowest + 1e-3, problem.highest - 1e-3),
                problem.jacobian,
                (problem.lowest, problem.highest),
                ftol=1e-5,
                x_scale=step_scale,
                max_nfev=_MOST_EVALUATIONS,
            )
        )
    return np.exp(min(found, key=lambda search: search.cost).x)
