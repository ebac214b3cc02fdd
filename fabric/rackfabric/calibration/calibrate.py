"""Fit a preset's efficiencies and library costs to a cluster's own logs."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rackfabric import limits
from rackfabric.arrays import Floats
from rackfabric.calibration.compare import Comparison, compare_placed
from rackfabric.calibration.fit import Evidence, Unknown, figures_of, fit, with_figures
from rackfabric.calibration.placing import Logs, Placed, paths_of, place, read_logs
from rackfabric.calibration.predict import Predictor
from rackfabric.calibration.score import band_numbers, is_scored
from rackfabric.errors import InputError
from rackfabric.files import shipped
from rackfabric.files.toml import FORMAT_VERSION, dumps, read_toml
from rackfabric.files.where import located
from rackfabric.files.write import write_text
from rackfabric.topology.presets import flatten, read_topology
from rackfabric.topology.settings import Settings

_OURS = ("ours",)
_GRAPH_SUFFIXES = (".graphml", ".xml")
_NETWORK = "scale_out.efficiency"
# A slow cluster is put down to its links before its library.
_SHARE_SPREADS = {"scale_up.efficiency": 0.5, _NETWORK: 1.0, "library.low_latency_efficiency": 0.5}
_WEIGHT, _MOST_WEIGHT = 8.0, 1e5
_MOST_ROUNDS = 8
_CLOSE_ENOUGH = 0.003  # Runs of one benchmark differ by more than this.
_NO_EFFECT = 1e-3  # A change that moves no predicted time by more than this is not written.


@dataclass(frozen=True)
class Change:
    """One figure, as a preset writes it."""

    setting: str
    before: float | str
    after: float | str


@dataclass(frozen=True)
class Calibration:
    """The figures that the logs moved, and the logs against the preset `before` and `after`."""

    changes: list[Change]
    before: Comparison
    after: Comparison

    @property
    def settings(self) -> dict[str, float | str]:
        """The new figures, for `load_cluster(..., settings=...)`."""
        return {change.setting: change.after for change in self.changes}


def calibrate(
    logs: Logs,
    topology: str | Path | None = None,
    *,
    output: str | Path | None = None,
    collective: str | None = None,
    ranks: int | None = None,
    nodes: int | None = None,
    racks: int | None = None,
    settings: Mapping[str, Any] | None = None,
    fail: Iterable[str] = (),
    degrade: Mapping[str, float | str] | None = None,
    sharing: str = "auto",
    seed: int = 0,
) -> Calibration:
    """Fit a preset to nccl-tests or rccl-tests logs, and write a topology file that extends it to `output`.

    Figures in `settings` are held as given, and go into the file too. `fail` and `degrade` say what was
    broken while the logs were taken, and do not. The other keywords are those of `compare`.
    """
    paths, held = paths_of(logs), {key: figure.value for key, figure in flatten(settings or {})}
    faults = [fail] if isinstance(fail, str) else list(fail)
    predictor_with = partial(Predictor, read_topology, sharing, fail=faults, degrade=degrade, seed=seed)
    predictor = predictor_with(settings=held)
    sweeps = read_logs(paths, collective, ranks, nodes)
    placed = place(sweeps, None if topology is None else str(topology), racks, predictor.topology)
    system = _one_system(placed)
    if output is not None:
        _check_output(Path(output), [*paths, *_files_of(system)])
    before = compare_placed(placed, predictor)
    changes = _fitted(placed, predictor, held)
    after = compare_placed(placed, predictor_with(settings=held | {c.setting: c.after for c in changes}))
    if output is not None:
        has_caveat = bool(predictor.topology(system).settings().caveat)
        write_text(output, _preset_text(_parent(system, Path(output)), held, changes, paths, has_caveat))
    return Calibration(changes, before, after)


def _one_system(placed: list[Placed]) -> str:
    if len(placed) > limits.MAX_CALIBRATED_SWEEPS:
        raise InputError(f"{len(placed):,} sweeps; the limit is {limits.MAX_CALIBRATED_SWEEPS}. Give fewer.")
    systems = list(dict.fromkeys(one.setup.system for one in placed))
    if len(systems) > 1:
        raise InputError(
            f"the logs point to different presets ({', '.join(systems)}). Give one cluster's logs, or -t."
        )
    return systems[0]


def _files_of(system: str) -> list[Path]:
    """Return a topology's file, and those that it extends."""
    files = [shipped.find("topologies", system)]
    while files[-1].suffix.lower() not in _GRAPH_SUFFIXES:
        parents = [name for key, name in read_toml(files[-1]).items() if key.lower() == "extends"]
        if not parents:
            break
        files.append(shipped.find("topologies", parents[0], files[-1].parent))
    return files


def _check_output(output: Path, inputs: list[Path]) -> None:
    if output.suffix.lower() in _GRAPH_SUFFIXES:
        raise InputError(
            f"{output}: the result is TOML, and would be read as GraphML. End its name in .toml."
        )
    if any(os.path.realpath(output) == os.path.realpath(path) for path in inputs):
        raise InputError(f"{output}: this is one of the inputs. Write the result to another file.")


def _unknowns(settings: Settings, held: Mapping[str, Any], all_cross: bool) -> list[Unknown]:
    """Every efficiency and cost, expected near its present value. One that is 0 may become anything."""
    now = {f"library.{name}": value for name, value in settings.library if isinstance(value, float)}
    now["scale_up.efficiency"] = settings.scale_up.efficiency
    if settings.scale_out:
        now[_NETWORK] = settings.scale_out.efficiency
    unknowns = []
    for key, value in now.items():
        unknown = Unknown(key, _OURS, value, 1.0)
        if not value:
            unknown = replace(unknown, prior=unknown.bounds[0] * (1 if unknown.is_share else 30), spread=3.0)
        elif unknown.is_share:
            unknown = replace(unknown, spread=_SHARE_SPREADS.get(key, 0.1))
        if all_cross and value and not ("scale_out" in key or "network" in key):
            # Servers are alike and networks are not, so with no log of one domain, suspect the network.
            unknown = replace(unknown, spread=unknown.spread / 3)
        if key not in held:
            unknowns.append(unknown)
    return unknowns


def _fitted(placed: list[Placed], predictor: Predictor, held: Mapping[str, Any]) -> list[Change]:
    evidence = []
    for one in placed:
        moves = is_scored(one.setup.collective, one.sweep.size_bytes)
        with located(one.sweep.source):
            curve = predictor.curve(one.setup)
        evidence.append(Evidence(_OURS, curve, one.sweep.size_bytes[moves], one.sweep.time_s[moves], 1.0))
    settings = evidence[0].curve.cluster.settings
    unknowns = _unknowns(settings, held, all(one.setup.domains > 1 for one in placed))
    figures = _telling(_search(unknowns, evidence), evidence) if unknowns else {}

    def present(key: str) -> float:
        table, _, name = key.partition(".")
        return float(getattr(getattr(settings, table), name))

    return [
        Change(u.key, u.written(present(u.key), 4), u.written(figures[u.key], 4))
        for u in unknowns
        if u.key in figures
    ]


def _search(unknowns: list[Unknown], evidence: list[Evidence]) -> dict[str, float]:
    """Fit in rounds. The better the model turns out to follow the logs, the less the priors hold it."""
    bands = sum(len(np.unique(band_numbers(sweep.size_bytes))) for sweep in evidence)
    measured_s = np.concatenate([sweep.time_s for sweep in evidence])
    several = min(20 // len(evidence), 5)
    guesses = _slower(unknowns, _NETWORK, (1, 3, 9))
    weight, more = _WEIGHT, 0
    for _ in range(_MOST_ROUNDS):
        values = fit(unknowns, [replace(sweep, weight=weight) for sweep in evidence], guesses, more)
        guesses = [values]
        figures = figures_of(_OURS, unknowns, values)
        if np.abs(_times_s(figures, evidence) / measured_s - 1).max() < _CLOSE_ENOUGH:
            break
        misfit = sum(float((sweep.residuals(figures) ** 2).sum()) for sweep in evidence) / bands
        earned = _WEIGHT / max(misfit, _WEIGHT / _MOST_WEIGHT)
        if earned >= 2 * weight:
            weight, more = earned, 0
        elif more < several:  # No more progress from here, so look further afield.
            more = several
            guesses += _slower(unknowns, "scale_up.efficiency", (1, 1.3, 1.7)) + _slower(
                unknowns, _NETWORK, (1.5,)
            )
        else:
            break
    return figures


def _slower(unknowns: list[Unknown], key: str, factors: Iterable[float]) -> list[Floats]:
    """Return the priors with one efficiency lowered. Links that limit nothing give a search no slope."""
    return [np.array([u.prior / (factor if u.key == key else 1) for u in unknowns]) for factor in factors]


def _times_s(figures: Mapping[str, float], evidence: list[Evidence]) -> Floats:
    return np.concatenate(
        [e.curve.times_s(with_figures(e.curve.cluster.settings, figures), e.size_bytes) for e in evidence]
    )


def _telling(figures: dict[str, float], evidence: list[Evidence]) -> dict[str, float]:
    """Return the figures without those that the logs say nothing about."""
    fitted_s = _times_s(figures, evidence)
    for key in list(figures):
        fewer = {other: value for other, value in figures.items() if other != key}
        if np.abs(_times_s(fewer, evidence) / fitted_s - 1).max() < _NO_EFFECT:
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
