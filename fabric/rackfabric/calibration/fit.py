"""Fit figures to measured times, by robust least squares on log time with a prior on each figure.

`fit` is the method. `fitted_changes` and `band_changes` apply it to one cluster's logs.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from rackfabric.base import progress
from rackfabric.base.arrays import Floats
from rackfabric.base.errors import located
from rackfabric.calibration.predict import Predictor, RoutedSetup
from rackfabric.calibration.sweeps import MeasuredSweep, size_class_numbers
from rackfabric.library.band import HELD_SHARE, ends_of, usual_factors
from rackfabric.topology.settings import figure_kind, figure_type, transfer_figures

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


# One cluster's logs

_SCALE_UP_EFFICIENCY, _SCALE_OUT_EFFICIENCY = "scale_up.efficiency", "scale_out.efficiency"
LINK_EFFICIENCIES = _SCALE_UP_EFFICIENCY, _SCALE_OUT_EFFICIENCY
BAND_SHARE = "library.band_share"

_TAGS = ("logs",)  # Every sweep has this one tag, so every parameter applies to them all.
# The spreads of the priors, in natural logarithms.
_TIME_SPREAD, _SHARE_SPREAD, _ZERO_COST_SPREAD = 1.0, 0.1, 3.0
# These efficiencies get wider priors than the rest, so the fit blames a slow cluster on its links first.
_WIDER_SPREADS = {
    _SCALE_UP_EFFICIENCY: 0.5,
    _SCALE_OUT_EFFICIENCY: 1.0,
    "library.low_latency_efficiency": 0.5,
    "library.network_exchange_efficiency": 0.5,
}
_FIRST_WEIGHT, _MOST_WEIGHT = 8.0, 1e5  # of each size class of a sweep, where a prior weighs 1
_MOST_ROUNDS = 8
_CLOSE_ENOUGH = 0.003  # Runs of one benchmark differ by more than this.
_NO_EFFECT = 1e-3  # A figure is left as it was if its fitted value moves no time by more than this.
_LEAST_BAND_SHARE = 0.3  # Runs of one benchmark on one cluster differ by about this share of the band.
_DIGITS = 4


@dataclass(frozen=True)
class Change:
    """One setting that the fit changed, with its values written as in a topology file."""

    setting: str
    before: float | str
    after: float | str


def fitted_changes(sweeps: list[MeasuredSweep], predictor: Predictor, fixed: Collection[str]) -> list[Change]:
    """Return the figures that the logs move. The keys in `fixed` are not fitted."""
    observations = []
    for sweep in sweeps:
        size_bytes, time_s = sweep.size_bytes[sweep.scored], sweep.time_s[sweep.scored]
        with located(sweep.where):
            routed = predictor.routed(sweep.setup, size_bytes)
        observations.append(FittedSweep(_TAGS, routed, size_bytes, time_s, weight=1.0))
    present = transfer_figures(observations[0].routed.cluster.settings)
    has_one_domain = any(sweep.setup.domains == 1 for sweep in sweeps)
    parameters = [
        _parameter(key, value, has_one_domain) for key, value in present.items() if key not in fixed
    ]
    if not parameters:
        return []
    fitted = _drop_ineffective(_search(parameters, observations), observations)
    return [
        Change(p.key, p.written(present[p.key], _DIGITS), p.written(fitted[p.key], _DIGITS))
        for p in parameters
        if p.key in fitted
    ]


def _parameter(key: str, value: float, has_one_domain: bool) -> Parameter:
    """Centre a prior on a figure's present value. `has_one_domain` says that some log stays in one domain."""
    parameter = Parameter(key, _TAGS, value, _TIME_SPREAD)
    if not value:
        # Zero has no logarithm, so the prior is a very wide one around a small value.
        prior = parameter.bounds[0] * (1 if parameter.is_share else 30)
        return replace(parameter, prior=prior, spread=_ZERO_COST_SPREAD)
    spread = _WIDER_SPREADS.get(key, _SHARE_SPREAD) if parameter.is_share else _TIME_SPREAD
    if not has_one_domain and not parameter.is_of_network:
        # No log tells a slow server from a slow network. Servers differ less between sites, so trust them.
        spread /= 3
    return replace(parameter, spread=spread)


def _search(parameters: list[Parameter], observations: list[FittedSweep]) -> dict[str, float]:
    """Fit in rounds. The closer one round fits the logs, the more the next trusts them over the priors.

    So erratic logs cannot drag a figure that only a few of their rows show.
    """
    size_classes = sum(len(np.unique(size_class_numbers(sweep.size_bytes))) for sweep in observations)
    measured_s = np.concatenate([sweep.time_s for sweep in observations])
    most_restarts = min(20 // len(observations), 5)
    guesses = _slower_guesses(parameters, _SCALE_OUT_EFFICIENCY, (1, 3, 9))
    weight, restarts = _FIRST_WEIGHT, 0
    for _ in range(_MOST_ROUNDS):
        values = fit(parameters, [replace(sweep, weight=weight) for sweep in observations], guesses, restarts)
        guesses = [values]
        figures = figures_of(_TAGS, parameters, values)
        if np.abs(_times_s(figures, observations) / measured_s - 1).max() < _CLOSE_ENOUGH:
            break
        misfit = sum(float((sweep.residuals(figures) ** 2).sum()) for sweep in observations) / size_classes
        new_weight = _FIRST_WEIGHT / max(misfit, _FIRST_WEIGHT / _MOST_WEIGHT)
        if new_weight >= 2 * weight or (weight == _FIRST_WEIGHT and new_weight <= weight / 2):
            weight, restarts = new_weight, 0
        elif restarts < most_restarts:  # The fit has stopped improving, so try more starting points.
            restarts = most_restarts
            guesses += _slower_guesses(parameters, _SCALE_UP_EFFICIENCY, (1, 1.3, 1.7))
            guesses += _slower_guesses(parameters, _SCALE_OUT_EFFICIENCY, (1.5,))
        else:
            break
    return figures


def _slower_guesses(parameters: list[Parameter], key: str, factors: Iterable[float]) -> list[Floats]:
    """Return starting points: the priors, with the efficiency `key` divided by each of `factors`.

    The efficiency of a link that is not the bottleneck has zero gradient, so a search that starts at the
    priors may never lower it.
    """
    return [np.array([p.prior / (factor if p.key == key else 1) for p in parameters]) for factor in factors]


def _times_s(figures: Mapping[str, float], observations: list[FittedSweep]) -> Floats:
    return np.concatenate([sweep.routed.times_s(figures) for sweep in observations])


def _drop_ineffective(figures: dict[str, float], observations: list[FittedSweep]) -> dict[str, float]:
    """Return the fitted figures, leaving out those that make no difference to the predicted times."""
    fitted_s = _times_s(figures, observations)
    for key in list(figures):
        fewer = {other: value for other, value in figures.items() if other != key}
        if np.abs(_times_s(fewer, observations) / fitted_s - 1).max() < _NO_EFFECT:
            figures = fewer
    return figures


def band_changes(sweeps: list[MeasuredSweep], predictor: Predictor, fixed: Collection[str]) -> list[Change]:
    """Return the share of the usual error band that the logs justify, and their scale.

    A fit flatters itself, and the logs lack some set-ups. So the share that holds four in five of their rows
    is averaged with the whole band, which counts as much as one set-up of the logs.
    """
    settings = predictor.topology(sweeps[0].setup.system).settings()
    transport = settings.scale_out.transport if settings.scale_out else ""
    needed_shares = []
    for sweep in sweeps:
        ratios = sweep.time_s / np.where(sweep.scored, predictor.times_s(sweep.setup, sweep.size_bytes), 1.0)
        for row, call in enumerate(sweep.calls(transport)):
            if sweep.scored[row]:
                end = ends_of(usual_factors(), call)[int(ratios[row] > 1)]
                needed_shares.append(abs(np.log(ratios[row])) / max(abs(np.log(end)), _NO_EFFECT))
    setups = len({(sweep.setup.collective, sweep.setup.ranks, sweep.setup.domains) for sweep in sweeps})
    share = np.sqrt((setups * np.quantile(needed_shares, HELD_SHARE) ** 2 + 1) / (setups + 1))
    library = settings.library
    changes = [
        Change(BAND_SHARE, library.band_share, round(float(np.clip(share, _LEAST_BAND_SHARE, 1)), 2)),
        Change("library.calibrated_ranks", library.calibrated_ranks, max(s.setup.ranks for s in sweeps)),
        Change(
            "library.calibrated_domains", library.calibrated_domains, max(s.setup.domains for s in sweeps)
        ),
    ]
    return [change for change in changes if change.setting not in fixed and change.after != change.before]
