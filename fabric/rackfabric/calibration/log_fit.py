"""Find the efficiencies, library costs and error band that best explain one cluster's logs."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from rackfabric.base.arrays import Floats
from rackfabric.base.errors import located
from rackfabric.calibration.fit import Observation, Parameter, figures_of, fit
from rackfabric.calibration.matching import MatchedSweep
from rackfabric.calibration.predict import Predictor
from rackfabric.calibration.score import is_scored, size_class_numbers
from rackfabric.library.band import ends_of, usual_factors
from rackfabric.topology.settings import transfer_figures

SCALE_UP_EFFICIENCY, SCALE_OUT_EFFICIENCY = "scale_up.efficiency", "scale_out.efficiency"
BAND_SHARE = "library.band_share"

_TAGS = ("logs",)  # Every sweep has this one tag, so every parameter applies to them all.
# The spreads of the priors, in natural logarithms.
_TIME_SPREAD, _SHARE_SPREAD, _ZERO_COST_SPREAD = 1.0, 0.1, 3.0
# These efficiencies get wider priors than the rest, so the fit blames a slow cluster on its links first.
_WIDER_SPREADS = {
    SCALE_UP_EFFICIENCY: 0.5,
    SCALE_OUT_EFFICIENCY: 1.0,
    "library.low_latency_efficiency": 0.5,
    "library.network_exchange_efficiency": 0.5,
}
_FIRST_WEIGHT, _MOST_WEIGHT = 8.0, 1e5  # of each size class of a sweep, where a prior weighs 1
_MOST_ROUNDS = 8
_CLOSE_ENOUGH = 0.003  # Runs of one benchmark differ by more than this.
_NO_EFFECT = 1e-3  # A figure is left as it was if its fitted value moves no time by more than this.
# The band keeps at least this share of its width: a fit flatters itself, and the logs lack some collectives.
_LEAST_BAND_SHARE = 0.5
_DIGITS = 4


@dataclass(frozen=True)
class Change:
    """One setting that the fit changed, with its values written as in a topology file."""

    setting: str
    before: float | str
    after: float | str


def fitted_changes(matched: list[MatchedSweep], predictor: Predictor, fixed: Collection[str]) -> list[Change]:
    """Return the figures that the logs move. The keys in `fixed` are not fitted."""
    observations = []
    for one in matched:
        scored = is_scored(one.setup.collective, one.sweep.size_bytes)
        size_bytes, time_s = one.sweep.size_bytes[scored], one.sweep.time_s[scored]
        with located(one.sweep.source):
            routed = predictor.routed(one.setup, size_bytes)
        observations.append(Observation(_TAGS, routed, size_bytes, time_s, weight=1.0))
    present = transfer_figures(observations[0].routed.cluster.settings)
    has_one_domain = any(one.setup.domains == 1 for one in matched)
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


def _search(parameters: list[Parameter], observations: list[Observation]) -> dict[str, float]:
    """Fit in rounds. The closer one round fits the logs, the more the next trusts them over the priors."""
    size_classes = sum(len(np.unique(size_class_numbers(sweep.size_bytes))) for sweep in observations)
    measured_s = np.concatenate([sweep.time_s for sweep in observations])
    most_restarts = min(20 // len(observations), 5)
    guesses = _slower_guesses(parameters, SCALE_OUT_EFFICIENCY, (1, 3, 9))
    weight, restarts = _FIRST_WEIGHT, 0
    for _ in range(_MOST_ROUNDS):
        values = fit(parameters, [replace(sweep, weight=weight) for sweep in observations], guesses, restarts)
        guesses = [values]
        figures = figures_of(_TAGS, parameters, values)
        if np.abs(_times_s(figures, observations) / measured_s - 1).max() < _CLOSE_ENOUGH:
            break
        misfit = sum(float((sweep.residuals(figures) ** 2).sum()) for sweep in observations) / size_classes
        new_weight = _FIRST_WEIGHT / max(misfit, _FIRST_WEIGHT / _MOST_WEIGHT)
        if new_weight >= 2 * weight:
            weight, restarts = new_weight, 0
        elif restarts < most_restarts:  # The fit has stopped improving, so try more starting points.
            restarts = most_restarts
            guesses += _slower_guesses(parameters, SCALE_UP_EFFICIENCY, (1, 1.3, 1.7))
            guesses += _slower_guesses(parameters, SCALE_OUT_EFFICIENCY, (1.5,))
        else:
            break
    return figures


def _slower_guesses(parameters: list[Parameter], key: str, factors: Iterable[float]) -> list[Floats]:
    """Return starting points: the priors, with the efficiency `key` divided by each of `factors`.

    The efficiency of a link that is not the bottleneck has zero gradient, so a search that starts at the
    priors may never lower it.
    """
    return [np.array([p.prior / (factor if p.key == key else 1) for p in parameters]) for factor in factors]


def _times_s(figures: Mapping[str, float], observations: list[Observation]) -> Floats:
    return np.concatenate([sweep.predicted_s(figures) for sweep in observations])


def _drop_ineffective(figures: dict[str, float], observations: list[Observation]) -> dict[str, float]:
    """Return the fitted figures, leaving out those that make no difference to the predicted times."""
    fitted_s = _times_s(figures, observations)
    for key in list(figures):
        fewer = {other: value for other, value in figures.items() if other != key}
        if np.abs(_times_s(fewer, observations) / fitted_s - 1).max() < _NO_EFFECT:
            figures = fewer
    return figures


def band_changes(matched: list[MatchedSweep], predictor: Predictor, fixed: Collection[str]) -> list[Change]:
    """Return the share of the usual error band that holds nine in ten of the rows, and their most ranks."""
    needed_shares = []
    for one in matched:
        setup, sweep = one.setup, one.sweep
        scored = is_scored(setup.collective, sweep.size_bytes)
        ratios = sweep.time_s[scored] / predictor.times_s(setup, sweep.size_bytes)[scored]
        for size_bytes, ratio in zip(sweep.size_bytes[scored].tolist(), ratios.tolist(), strict=True):
            low, high = ends_of(usual_factors(), setup.collective, sweep.ranks, setup.domains, size_bytes)
            usual_width = max(abs(np.log(high if ratio > 1 else low)), _NO_EFFECT)
            needed_shares.append(abs(np.log(ratio)) / usual_width)
    library = predictor.topology(matched[0].setup.system).settings().library
    share = round(float(np.clip(np.quantile(needed_shares, 0.9), _LEAST_BAND_SHARE, 1)), 2)
    changes = [
        Change(BAND_SHARE, library.band_share, share),
        Change("library.calibrated_ranks", library.calibrated_ranks, max(one.setup.ranks for one in matched)),
    ]
    return [change for change in changes if change.setting not in fixed and change.after != change.before]
