"""Fit a preset's figures, and the width of its error band, to one cluster's logs."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from rackfabric.base.arrays import Floats
from rackfabric.base.errors import located
from rackfabric.calibration.fit import FittedSweep, Parameter, figures_of, fit
from rackfabric.calibration.predict import Predictor
from rackfabric.calibration.sweeps import MeasuredSweep, size_class_numbers
from rackfabric.library.band import HELD_SHARE, ends_of, usual_factors
from rackfabric.topology.settings import transfer_figures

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

    The error on fitted rows is too low, and the logs lack some set-ups. So the share that holds four in five
    of their rows is averaged with the whole band, which counts as much as one set-up of the logs.
    """
    settings = predictor.settings(sweeps[0].setup.system)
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
