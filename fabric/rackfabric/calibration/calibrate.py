"""`calibrate`: fit a preset to a cluster's own logs, and write the result as a topology file."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Unpack

from rackfabric.base import limits
from rackfabric.base.errors import InputError
from rackfabric.base.files import shipped
from rackfabric.base.files.existing import write_output
from rackfabric.base.files.toml import FORMAT_VERSION, dumps, read_toml
from rackfabric.base.options import ClusterChanges, LogOptions, SharingOptions, takes_options
from rackfabric.calibration.compare import (
    compare_evidence,
    left_out_table,
    read_logs,
    unknown_gpu_sentences,
    wrong_cluster_sentences,
)
from rackfabric.calibration.evidence import Evidence, Logs
from rackfabric.calibration.fleet import Fleet
from rackfabric.calibration.log_charts import curve_charts
from rackfabric.calibration.log_fit import BAND_SHARE, LINK_EFFICIENCIES, Change, band_changes, fitted_changes
from rackfabric.calibration.predict import predict_options
from rackfabric.calibration.sweeps import SIZES_IN_WORDS, MeasuredSweep, score_table
from rackfabric.calibration.verdicts import Comparison, sweep_in_words
from rackfabric.engine.planning.packets import has_packet_effects
from rackfabric.topology.presets import GRAPH_SUFFIXES, Figure, Topology, flatten
from rackfabric.topology.settings import Settings, figure_kind, transfer_figures
from rackfabric.topology.software import LIBRARY_CHOICES, NONE, SOFTWARE
from rackfabric.topology.transports import TRANSPORT
from rackfabric.view.answer import Answer
from rackfabric.view.detail import Detail
from rackfabric.view.result import Result, with_answer
from rackfabric.view.table import Row, Table
from rackfabric.view.words import counted, first_few

_MOST_LOGS_NAMED = 5
_POOR_FIT = 0.15  # a sweep's mean error at large sizes
_SUSPECT_EFFICIENCY = 0.7  # of the preset's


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
        """The figures that moved, for `load_cluster(..., settings=...)`."""
        return _new_values(self.changes)


class CalibrateOptions(LogOptions, ClusterChanges, SharingOptions):
    pass


@takes_options
def calibrate(
    logs: Logs,
    topology: str | Path | None = None,
    *,
    output: str | Path | None = None,
    **options: Unpack[CalibrateOptions],
) -> Calibration:
    """Fit a preset to a cluster's own benchmark logs.

    Figures in `settings` are not fitted, and go into the file as given. `fail` and `degrade` say what was
    broken while the logs were taken, and are not stored.

    Parameters
    ----------
    logs
        Files or folders with the output of nccl-tests or rccl-tests: text, CSV or JSON.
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
    return calibrate_to_logs(logs, topology, output, options, Detail())


def calibrate_to_logs(
    logs: Logs,
    topology: str | Path | None,
    output: str | Path | None,
    given: Mapping[str, Any],
    detail: Detail,
) -> Calibration:
    """Do what `calibrate` does, with the `detail` that a command asks for."""
    options, evidence = predict_options(given), _fittable(read_logs(logs, given))
    fixed = {key: figure.value for key, figure in flatten(options["settings"] or {})}
    racks = given.get("racks")

    def fleet_with(changes: list[Change]) -> Fleet:
        # A fabric's flaws were there during the runs. Repaired, they would be fitted as a low efficiency.
        return Fleet(evidence, topology, {**options, "settings": fixed | _new_values(changes)}, as_built=True)

    fleet = fleet_with([])
    sweeps = [fleet.measured(sweep, racks) for sweep in evidence.sweeps]
    system = _one_system(sweeps)
    if output is not None:
        _check_output(Path(output), [*evidence.paths, *_files_of(system)])

    before = compare_evidence(evidence, fleet, racks, Detail())
    if before.unread:
        raise InputError(before.unread[0])
    changes = _told_by_logs(sweeps, fleet.settings(system), fixed)
    predictor = fleet_with(changes).predictor
    changes += fitted_changes(sweeps, predictor, fixed)
    changes += band_changes(sweeps, fleet_with(changes).predictor, fixed)
    fleet = fleet_with(changes)
    after = compare_evidence(evidence, fleet, racks, detail)
    if output is not None:
        parent = _parent(system, Path(output))
        text = _file_text(parent, predictor.topology(system), fixed, changes, evidence.paths)
        output = write_output(output, text)
    calibration = Calibration(changes, before, after)
    needs_whole_band = BAND_SHARE not in fixed and fleet.settings(system).library.band_share >= 1
    finding = _finding(calibration, output, needs_whole_band)
    return with_answer(calibration, _answer(calibration, finding, evidence.left_out))


def _fittable(evidence: Evidence) -> Evidence:
    """Return the evidence with its failed runs left out. A file that cannot be read stops the fit."""
    failures = [f"{run.source}: the run failed: it {run.reason}." for run in evidence.failed]
    if evidence.unread or not evidence.sweeps:
        raise InputError(evidence.unread[0] if evidence.unread else f"{failures[0]} Run it again.")
    if (count := len(evidence.sweeps)) > limits.MAX_CALIBRATED_SWEEPS:
        raise InputError(f"{count:,} sweeps; the limit is {limits.MAX_CALIBRATED_SWEEPS}. Give fewer.")
    # The rows that a run printed before it failed are still a sweep.
    # A fit needs no whole sheet: it may well be to the part of the cluster that is trusted.
    return replace(evidence, failed=[], missing=[], left_out=[*failures, *evidence.left_out])


def _new_values(changes: list[Change]) -> dict[str, float | str]:
    return {change.setting: change.after for change in changes}


def _told_by_logs(sweeps: list[MeasuredSweep], settings: Settings, fixed: Mapping[str, Any]) -> list[Change]:
    """Return the transport and the library's version, where the logs agree on others than the preset's."""
    changes = []
    transports = sorted({sweep.setup.transport for sweep in sweeps} - {""})
    if transports and settings.scale_out and TRANSPORT not in fixed and not settings.library.calibrated_ranks:
        if len(transports) > 1:
            raise InputError(f"the logs ran on {' and '.join(transports)}. Give those of one network.")
        changes.append(Change(TRANSPORT, settings.scale_out.transport, transports[0]))
    versions = {sweep.setup.library_version for sweep in sweeps} - {""}
    if len(versions) == 1 and "library.version" not in fixed:
        changes.append(Change("library.version", settings.library.version, versions.pop()))
    return [change for change in changes if change.after != change.before]


def _one_system(sweeps: list[MeasuredSweep]) -> str:
    systems = list(dict.fromkeys(sweep.setup.system for sweep in sweeps))
    if len(systems) > 1:
        raise InputError(
            f"the logs point to different presets ({', '.join(systems)}). Give one cluster's logs, or -t."
        )
    return systems[0]


# The topology file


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


def _parent(system: str, output: Path) -> str:
    """Return how a file at `output` names the topology that it extends."""
    path = shipped.find("topologies", system)
    if path.parent == shipped.folder("topologies"):
        return path.stem
    relative = Path(os.path.relpath(path.resolve(), output.resolve().parent)).as_posix()
    return relative if "/" in relative else f"./{relative}"


def _file_text(
    parent: str, base: Topology, fixed: Mapping[str, Any], changes: list[Change], logs: list[Path]
) -> str:
    """Return a topology file that extends `parent`. `base` is that parent as the fit started from it."""
    log_names = first_few([log.name for log in logs], _MOST_LOGS_NAMED)
    entries: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "extends": parent,
        "description": f"{parent}, fitted to {log_names}",
    }
    settings = base.settings()
    if settings.caveat:
        entries["caveat"] = (
            f"Calibrated on {log_names}. Figures that those logs do not exercise are still assumed."
        )
    if SOFTWARE in base.figures:  # The fitted figures hold only for this software.
        entries[SOFTWARE] = settings.software
    if has_packet_effects(base, settings):  # They were on in the fit, so its efficiency does not hold them.
        entries["scale_out.packet_effects"] = {"value": True, "status": "derived", "source": "on in the fit"}
    entries |= fixed
    for change in changes:
        entries[change.setting] = {"value": change.after, "status": "fitted", "source": log_names}

    unmoved = {key: figure for key, figure in _underlying_figures(base, parent).items() if key not in entries}
    entries |= {key: figure.model_dump(exclude_defaults=True) for key, figure in unmoved.items()}
    cited = " ".join(figure.source for figure in unmoved.values())
    entries |= {f"sources.{key}": text for key, text in base.sources.items() if key in cited}

    tables: dict[str, Any] = {}
    for key, value in entries.items():
        table, _, name = key.partition(".")
        if name:
            tables.setdefault(table, {})[name] = value
        else:
            tables[key] = value
    return (
        "# Written by `rackfabric calibrate`. Use it with -t.\n"
        "# It repeats the figures that the logs did not move, so that a later preset cannot change the fit.\n"
        f"\n{dumps(tables)}"
    )


def _underlying_figures(base: Topology, name: str) -> dict[str, Figure]:
    """Return the figures on which a fit rests: the library's, and the networks' rates and delays.

    Values that the user wrote are left out. No release changes those, and an edit of one should take effect.
    """
    figures = {}
    for key, figure in base.figures.items():
        is_of_library = key.startswith("library.") and key not in LIBRARY_CHOICES
        if is_of_library or (key.startswith(("scale_up.", "scale_out.")) and figure_kind(key)):
            figures[key] = figure
    # What the preset leaves out is stored too, since a later preset may add it.
    settings = base.settings()
    costs = transfer_figures(settings)
    for key, value in (costs | {f"library.{field}": value for field, value in settings.library}).items():
        if key not in figures and key not in LIBRARY_CHOICES:
            if value is None:
                value = NONE
            elif figure_kind(key) == "time":
                value = f"{value:g} s"
            source = f"left out of {name}, so no cost" if key in costs else f"left out of {name}"
            figures[key] = Figure(value=value, status="derived", source=source)
    return {key: figure for key, figure in figures.items() if figure.status != "user"}


# The answer


def _answer(calibration: Calibration, finding: list[str], left_out: list[str]) -> Answer:
    before, after, rows = calibration.before, calibration.after, calibration.rows
    stages, old, new = {"before": before, "after": after}, before.scores[0], after.scores[0]
    gain = (
        f"The fit takes the error at {new.band} sizes from {old.median_error:.1%} to {new.median_error:.1%}"
    )
    changes = [[change.setting, str(change.before), str(change.after)] for change in calibration.changes]
    return Answer(
        title=f"Calibration of {before.sweeps[0].topology}",
        finding=finding,
        data={
            "changes": list(map(asdict, calibration.changes)),
            "scores_before": list(map(asdict, before.scores)),
            "scores_after": list(map(asdict, after.scores)),
            "points": rows,
        },
        rows=rows,
        tables=[
            score_table([""], [([name], comparison.scores) for name, comparison in stages.items()]),
            Table("Figures that the logs moved", ["setting", "before", "after"], changes),
            *([left_out_table(left_out)] if left_out else []),
        ],
        charts=curve_charts({name: comparison.sweeps for name, comparison in stages.items()}, gain),
        clusters=after.answer.clusters,
        warnings=[*_fit_warnings(calibration), *after.answer.warnings],
    )


def _finding(calibration: Calibration, output: str | Path | None, needs_whole_band: bool) -> list[str]:
    errors = ", ".join(
        f"{old.median_error:.1%} to {new.median_error:.1%} for {new.band}"
        for old, new in zip(calibration.before.scores, calibration.after.scores, strict=True)
    )
    finding = [*unknown_gpu_sentences(calibration.after), f"The median error goes from {errors} sizes."]
    if wrong_cluster := wrong_cluster_sentences(calibration.after):
        return [*finding, "Do not use the result.", *wrong_cluster]
    finding.append(f"Use the result with -t {output}." if output else "Add -o mine.toml to keep the result.")
    if needs_whole_band:
        finding.append("The error band is no narrower, since the logs still need all of it.")
    return finding


def _fit_warnings(calibration: Calibration) -> Iterator[str]:
    for change in calibration.changes:
        is_of_links = change.setting in LINK_EFFICIENCIES
        if is_of_links and float(change.after) < _SUSPECT_EFFICIENCY * float(change.before):
            yield (
                f"{change.setting} fell to {change.after}. That suggests a fault or slower hardware: "
                "check the link rates, and give the right ones with --set."
            )
    plausible = (sweep for sweep in calibration.after.sweeps if not sweep.beats_the_links)
    if missed := [sweep for sweep in plausible if sweep.errors.get("large", 0.0) > _POOR_FIT]:
        worst = max(missed, key=lambda sweep: sweep.errors["large"])
        yield (
            f"The fit still misses {counted(len(missed), 'sweep')} at large sizes, which no figures explain "
            f"together with the rest. The worst, by {worst.errors['large']:.0%}, is {sweep_in_words(worst)} "
            f"({worst.source})."
        )
    measured_classes = {score.band for score in calibration.after.scores}
    for size_class, figures in (("small", "launch and step costs"), ("large", "efficiencies")):
        if size_class not in measured_classes:
            sizes = SIZES_IN_WORDS[size_class]
            yield f"The logs have no {size_class} sizes ({sizes}), so the fitted {figures} are loose."
    if len(calibration.after.sweeps) < 3:
        yield "A few sweeps cannot tell the figures apart. Add other collectives and node counts."
