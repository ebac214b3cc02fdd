"""Fit figures of some presets to measured times: robust least squares on log time, held by priors."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rackfabric import progress
from rackfabric.arrays import Floats
from rackfabric.calibration.predict import Curve
from rackfabric.calibration.score import band_numbers
from rackfabric.topology.settings import Settings

# How far one published sweep lies from another of the same set-up, for large, medium and small sizes.
_SCATTER = np.array([0.02, 0.12, 0.25])
_STEP = 1e-4
_MOST_EVALUATIONS = 60


@dataclass(frozen=True)
class Unknown:
    """A figure, expected within a factor of e^`spread` of `prior`, for the sweeps with a tag in `scope`.

    If it `scales`, it is instead a factor on earlier unknowns, such as one harness's on the launch cost.
    """

    key: str
    scope: tuple[str, ...]
    prior: float
    spread: float
    scales: tuple[str, ...] = ()

    @property
    def is_share(self) -> bool:
        return self.key.endswith(("efficiency", "scaling", "cost"))

    @property
    def bounds(self) -> tuple[float, float]:
        return (0.01, 100.0) if self.scales else (0.01, 1.0) if self.is_share else (1e-9, 1.0)

    def applies_to(self, tags: Collection[str]) -> bool:
        return any(tag in self.scope for tag in tags)

    def written(self, value: float, digits: int = 3) -> float | str:
        """Return a value as a preset holds it."""
        rounded = float(f"{value if self.is_share else value * 1e6:.{digits}g}")
        return rounded if self.is_share else f"{rounded:g} us"


@dataclass(frozen=True, eq=False)
class Evidence:
    """One sweep, of which each band of sizes counts `weight` times as much as a prior."""

    tags: tuple[str, ...]
    curve: Curve
    size_bytes: Floats
    time_s: Floats
    weight: float

    @cached_property
    def _scales(self) -> tuple[Floats, Floats]:
        band = band_numbers(self.size_bytes)
        return _SCATTER[band], self.weight / np.bincount(band)[band]

    def residuals(self, figures: Mapping[str, float]) -> Floats:
        """Return numbers whose squares grow like the error's square, and past the scatter like the error."""
        predicted_s = self.curve.times_s(with_figures(self.curve.cluster.settings, figures), self.size_bytes)
        scatter, weight = self._scales
        error = np.log(predicted_s / self.time_s) / scatter
        residuals: Floats = error * np.sqrt(2 * weight / (1 + np.hypot(1, error)))
        return residuals


def with_figures(settings: Settings, figures: Mapping[str, float]) -> Settings:
    """Return settings with figures such as `library.launch` changed, without checking them again."""
    tables: dict[str, dict[str, float]] = {}
    for key, value in figures.items():
        table, _, name = key.partition(".")
        tables.setdefault(table, {})[name] = value
    changed = {table: getattr(settings, table).model_copy(update=new) for table, new in tables.items()}
    return settings.model_copy(update=changed)


def figures_of(tags: Collection[str], unknowns: Sequence[Unknown], values: Floats) -> dict[str, float]:
    """Return the figures that hold for a sweep with these tags."""
    figures: dict[str, float] = {}
    for unknown, value in zip(unknowns, values.tolist(), strict=True):
        if unknown.applies_to(tags):
            figures |= {key: figures[key] * value for key in unknown.scales} or {unknown.key: value}
    return figures


class _Problem:
    """The residuals, as a function of the logarithms of the unknowns."""

    def __init__(self, unknowns: Sequence[Unknown], evidence: Sequence[Evidence]) -> None:
        self.unknowns, self.evidence = unknowns, evidence
        self.prior = np.log([unknown.prior for unknown in unknowns])
        self.spread = np.array([unknown.spread for unknown in unknowns])
        self.lowest, self.highest = np.log([unknown.bounds for unknown in unknowns]).T

    def _of(self, sweep: Evidence, logs: Floats) -> Floats:
        return sweep.residuals(figures_of(sweep.tags, self.unknowns, np.exp(logs)))

    def residuals(self, logs: Floats) -> Floats:
        return np.concatenate(
            [*(self._of(e, logs) for e in self.evidence), (logs - self.prior) / self.spread]
        )

    def jacobian(self, logs: Floats) -> Floats:
        """Differentiate each sweep only by the figures that apply to it, and in the forms that win."""
        blocks = []
        for whole in self.evidence:
            figures = figures_of(whole.tags, self.unknowns, np.exp(logs))
            settings = with_figures(whole.curve.cluster.settings, figures)
            sweep = replace(whole, curve=whole.curve.of_winners(settings, whole.size_bytes))
            here = self._of(sweep, logs)
            block = np.zeros((len(here), len(logs)))
            for column, unknown in enumerate(self.unknowns):
                if unknown.applies_to(sweep.tags):
                    lower = logs - _STEP * (np.arange(len(logs)) == column)
                    block[:, column] = (here - self._of(sweep, lower)) / _STEP
            blocks.append(block)
        return np.vstack([*blocks, np.diag(1 / self.spread)])


def fit(
    unknowns: Sequence[Unknown], evidence: Sequence[Evidence], guesses: Sequence[Floats] = (), more: int = 0
) -> Floats:
    """Return the most likely value of each unknown. One that no sweep tells stays at its prior.

    The time is the least of several algorithms' and protocols', so there are local minima. A search starts
    at each of `guesses`, or else at the priors, and at `more` seeded points around the first.
    """
    from scipy.optimize import least_squares

    problem = _Problem(unknowns, evidence)
    reach = np.array([0.15 if unknown.is_share else 0.8 for unknown in unknowns])
    starts = [np.log(guess) for guess in guesses] or [problem.prior]
    starts += list(starts[0] + np.random.default_rng(0).normal(size=(more, len(unknowns))) * reach)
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
                x_scale=reach,
                max_nfev=_MOST_EVALUATIONS,
            )
        )
    return np.exp(min(found, key=lambda search: search.cost).x)
