"""Fit a preset's efficiencies and library costs to a cluster's own logs."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from rackfabric.base import limits
from rackfabric.base.arrays import Floats
from rackfabric.base.errors import InputError
from rackfabric.base.files import shipped
from rackfabric.base.files.toml import FORMAT_VERSION, dumps, read_toml
from rackfabric.base.files.where import located
from rackfabric.base.files.write import write_text
from rackfabric.base.options.common import ClusterChanges, LogOptions, SharingOptions
from rackfabric.base.options.declare import pick, takes_options
from rackfabric.calibration.compare import Comparison, compare_matched
from rackfabric.calibration.fit import Observation, Parameter, figures_of, fit
from rackfabric.calibration.matching import Logs, MatchedSweep, match_setups, paths_of, read_logs
from rackfabric.calibration.predict import PredictOptions, Predictor
from rackfabric.calibration.score import band_numbers, is_scored
from rackfabric.library.band import ends_of, usual_factors
from rackfabric.results import Result, Row, with_source
from rackfabric.topology.presets import GRAPH_SUFFIXES, flatten, read_topology
from rackfabric.topology.settings import Settings
from rackfabric.topology.software import SOFTWARE

_FITTED = ("launch", "step", "ramp", "message", "efficiency", "scaling", "cost")
_OURS = ("ours",)  # Every sweep has this one tag, so every parameter applies to them all.
_NETWORK = "scale_out.efficiency"
# These efficiencies get wider priors than the rest, so the fit blames a slow cluster on its links first.
_SHARE_SPREADS = {
    "scale_up.efficiency": 0.5,
    _NETWORK: 1.0,
    "library.low_latency_efficiency": 0.5,
    "library.network_exchange_efficiency": 0.5,
}
_WEIGHT, _MOST_WEIGHT = 8.0, 1e5
_MOST_ROUNDS = 8
_CLOSE_ENOUGH = 0.003  # Runs of one benchmark differ by more than this.
_NARROWEST_BAND = 0.5  # of the usual one. A fit flatters itself, and other collectives were not measured.
_NO_EFFECT = 1e-3  # A change that moves no predicted time by more than this is not written.


@dataclass(frozen=True)
class Change:
    """One setting that the fit changed, with its values written as in a topology file."""

    setting: str
    before: float | str
    after: float | str


@dataclass(frozen=True)
class Calibration(Result):
    """The figures that the logs moved, and the logs against the preset `before` and `after`."""

    changes: list[Change]
    before: Comparison
    after: Comparison

    @property
    def rows(self) -> list[Row]:
        pairs = zip(self.before.points, self.after.points, strict=True)
        return [{**vars(new), "predicted_before_s": old.predicted_s} for old, new in pairs]

    @property
    def settings(self) -> dict[str, float | str]:
        """The new figures, for `load_cluster(..., settings=...)`."""
        return {change.setting: change.after for change in self.changes}


class _CalibrateArguments(LogOptions, ClusterChanges, SharingOptions):
    pass


@takes_options
def calibrate(
    logs: Logs,
    topology: str | Path | None = None,
    *,
    output: str | Path | None = None,
    **options: Unpack[_CalibrateArguments],
) -> Calibration:
    """Fit a preset to a cluster's own benchmark logs.

    Figures in `settings` are held as given, and go into the file too. `fail` and `degrade` say what was
    broken while the logs were taken, and do not.

    Parameters
    ----------
    logs
        One file or several, with the output of nccl-tests or rccl-tests: text, CSV or JSON.
    topology
        A preset's name or a file. By default each log takes the preset of the GPU that it names.
    output
        Where to write a topology file that extends the preset with the fitted figures.
    **options
        Those of `compare`, but for `ideal`.

    Examples
    --------
    >>> header = "# size count type redop root time algbw busbw #wrong time algbw busbw #wrong"
    >>> row = "1800000000 450000000 float none -1 2000 900 900 0 2000 900 900 0"
    >>> _ = Path("slow.log").write_text(f"{header}\\n{row}\\n")
    >>> fitted = calibrate("slow.log", "helios", collective="send-recv", ranks=2, nodes=1)
    >>> round(fitted.settings["scale_up.efficiency"], 1)
    0.5
    """
    paths, held = paths_of(logs), {key: figure.value for key, figure in flatten(options["settings"] or {})}
    if not isinstance(options["fail"], str):
        options["fail"] = list(options["fail"])  # It is used twice, and may be an iterator.
    predictor_with = partial(Predictor, read_topology, **pick(PredictOptions, options))
    predictor = predictor_with(settings=held)
    sweeps = read_logs(paths, options["collective"], options["ranks"], options["nodes"])
    named = None if topology is None else str(topology)
    matched = match_setups(sweeps, named, options["racks"], predictor.topology)
    system = _one_system(matched)
    if output is not None:
        _check_output(Path(output), [*paths, *_files_of(system)])
    before = compare_matched(matched, predictor)
    changes = _fit_changes(matched, predictor, held)
    fitted = {change.setting: change.after for change in changes}
    changes += _narrower_band(matched, predictor_with(settings=held | fitted), held)
    after = compare_matched(matched, predictor_with(settings=held | {c.setting: c.after for c in changes}))
    if SOFTWARE in predictor.topology(system).figures:  # The figures are those of this software.
        held = {SOFTWARE: predictor.topology(system).settings().software} | held
    if output is not None:
        has_caveat = bool(predictor.topology(system).settings().caveat)
        write_text(output, _preset_text(_parent(system, Path(output)), held, changes, paths, has_caveat))
    return with_source(Calibration(changes, before, after), output)


def _one_system(matched: list[MatchedSweep]) -> str:
    if len(matched) > limits.MAX_CALIBRATED_SWEEPS:
        raise InputError(f"{len(matched):,} sweeps; the limit is {limits.MAX_CALIBRATED_SWEEPS}. Give fewer.")
    systems = list(dict.fromkeys(one.setup.system for one in matched))
    if len(systems) > 1:
        raise InputError(
            f"the logs point to different presets ({', '.join(systems)}). Give one cluster's logs, or -t."
        )
    return systems[0]


def _files_of(system: str) -> list[Path]:
    """Return a topology's file, and those that it extends."""
    files = [shipped.find("topologies", system)]
    while files[-1].suffix.lower() not in GRAPH_SUFFIXES:
        parents = [name for key, name in read_toml(files[-1]).items() if key.lower() == "extends"]
        if not parents:
            break
        files.append(shipped.find("topologies", parents[0], files[-1].parent))
    return files


def _check_output(output: Path, inputs: list[Path]) -> None:
    if output.suffix.lower() in GRAPH_SUFFIXES:
        raise InputError(
            f"{output}: the result is TOML, and would be read as GraphML. End its name in .toml."
        )
    if any(os.path.realpath(output) == os.path.realpath(path) for path in inputs):
        raise InputError(f"{output}: this is one of the inputs. Write the result to another file.")


def _parameters(settings: Settings, held: Mapping[str, Any], all_cross: bool) -> list[Parameter]:
    """Return a parameter for each efficiency and library cost that the user has not fixed in `held`.

    Each prior is centred on the present value. A value of 0 gets a very wide prior instead. `all_cross` says
    that every sweep spans several scale-up domains.
    """
    now = {
        f"library.{name}": value
        for name, value in settings.library
        if isinstance(value, float) and name.endswith(_FITTED)
    }
    now["scale_up.efficiency"] = settings.scale_up.efficiency
    if settings.scale_out:
        now[_NETWORK] = settings.scale_out.efficiency
    parameters = []
    for key, value in now.items():
        parameter = Parameter(key, _OURS, value, 1.0)
        if not value:
            prior = parameter.bounds[0] * (1 if parameter.is_share else 30)
            parameter = replace(parameter, prior=prior, spread=3.0)
        elif parameter.is_share:
            parameter = replace(parameter, spread=_SHARE_SPREADS.get(key, 0.1))
        if all_cross and value and not ("scale_out" in key or "network" in key):
            # No log isolates a single domain. Servers differ less between sites than networks do, so
            # narrow the priors of everything except the network.
            parameter = replace(parameter, spread=parameter.spread / 3)
        if key not in held:
            parameters.append(parameter)
    return parameters


def _fit_changes(matched: list[MatchedSweep], predictor: Predictor, held: Mapping[str, Any]) -> list[Change]:
    observations = []
    for one in matched:
        scored = is_scored(one.setup.collective, one.sweep.size_bytes)
        size_bytes, time_s = one.sweep.size_bytes[scored], one.sweep.time_s[scored]
        with located(one.sweep.source):
            routed = predictor.routed(one.setup, size_bytes)
        observations.append(Observation(_OURS, routed, size_bytes, time_s, weight=1.0))
    settings = observations[0].routed.cluster.settings
    parameters = _parameters(settings, held, all(one.setup.domains > 1 for one in matched))
    figures = _drop_ineffective(_search(parameters, observations), observations) if parameters else {}

    def present(key: str) -> float:
        table, _, name = key.partition(".")
        return float(getattr(getattr(settings, table), name))

    return [
        Change(p.key, p.written(present(p.key), 4), p.written(figures[p.key], 4))
        for p in parameters
        if p.key in figures
    ]


def _narrower_band(
    matched: list[MatchedSweep], predictor: Predictor, held: Mapping[str, Any]
) -> list[Change]:
    """Return the share of the usual error band that holds nine in ten of the logs' rows, and their scale."""
    needed = []
    for one in matched:
        setup, sweep = one.setup, one.sweep
        scored = is_scored(setup.collective, sweep.size_bytes)
        ratios = sweep.time_s[scored] / predictor.times_s(setup, sweep.size_bytes)[scored]
        for size_bytes, ratio in zip(sweep.size_bytes[scored].tolist(), ratios.tolist(), strict=True):
            ends = ends_of(usual_factors(), setup.collective, sweep.ranks, setup.domains, size_bytes)
            needed.append(abs(np.log(ratio)) / max(abs(np.log(ends[ratio > 1])), _NO_EFFECT))
    library = predictor.topology(matched[0].setup.system).settings().library
    share = round(float(np.clip(np.quantile(needed, 0.9), _NARROWEST_BAND, 1)), 2)
    changes = [
        Change("library.band_share", library.band_share, share),
        Change("library.calibrated_ranks", library.calibrated_ranks, max(one.setup.ranks for one in matched)),
    ]
    return [change for change in changes if change.setting not in held and change.after != change.before]


def _search(parameters: list[Parameter], observations: list[Observation]) -> dict[str, float]:
    """Fit in rounds. The closer one round fits the logs, the more the next trusts them over the priors."""
    bands = sum(len(np.unique(band_numbers(sweep.size_bytes))) for sweep in observations)
    measured_s = np.concatenate([sweep.time_s for sweep in observations])
    max_restarts = min(20 // len(observations), 5)
    guesses = _slower_guesses(parameters, _NETWORK, (1, 3, 9))
    weight, restarts = _WEIGHT, 0
    for _ in range(_MOST_ROUNDS):
        values = fit(parameters, [replace(sweep, weight=weight) for sweep in observations], guesses, restarts)
        guesses = [values]
        figures = figures_of(_OURS, parameters, values)
        if np.abs(_times_s(figures, observations) / measured_s - 1).max() < _CLOSE_ENOUGH:
            break
        misfit = sum(float((sweep.residuals(figures) ** 2).sum()) for sweep in observations) / bands
        new_weight = _WEIGHT / max(misfit, _WEIGHT / _MOST_WEIGHT)
        if new_weight >= 2 * weight:
            weight, restarts = new_weight, 0
        elif restarts < max_restarts:  # The fit has stopped improving, so try more starting points.
            restarts = max_restarts
            guesses += _slower_guesses(parameters, "scale_up.efficiency", (1, 1.3, 1.7))
            guesses += _slower_guesses(parameters, _NETWORK, (1.5,))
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


def _parent(system: str, output: Path) -> str:
    """Return how a file at `output` names the topology that it extends."""
    path = shipped.find("topologies", system)
    if path.parent == shipped.folder("topologies"):
        return path.stem
    relative = Path(os.path.relpath(path.resolve(), output.resolve().parent)).as_posix()
    return relative if "/" in relative else f"./{relative}"


def _preset_text(
    parent: str, held: Mapping[str, Any], changes: list[Change], logs: list[Path], has_caveat: bool
) -> str:
    names = ", ".join(log.name for log in logs[:5]) + (f" and {len(logs) - 5} more" if len(logs) > 5 else "")
    top = {"format_version": FORMAT_VERSION, "extends": parent, "description": f"{parent}, fitted to {names}"}
    if has_caveat:
        top["caveat"] = f"Calibrated on {names}. Figures that those logs do not exercise are still assumed."
    tables: dict[str, Any] = {}
    fitted = {c.setting: {"value": c.after, "status": "fitted", "source": names} for c in changes}
    for key, value in {**held, **fitted}.items():
        table, _, name = key.partition(".")
        if name:
            tables.setdefault(table, {})[name] = value
        else:
            top[key] = value
    return "# Written by `rackfabric calibrate`. Use it with -t.\n\n" + dumps(top | tables)
