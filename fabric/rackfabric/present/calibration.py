"""Turn the results of `validate`, `compare`, `calibrate` and `fit` into answers."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rackfabric.base.units import format_size
from rackfabric.calibration.acceptance import Acceptance
from rackfabric.calibration.calibrate import Calibration
from rackfabric.calibration.compare import ComparedSweep, Comparison, Verdict
from rackfabric.calibration.held_out import judgements
from rackfabric.calibration.refit import Figures, HeldOut
from rackfabric.calibration.score import BAND_SIZES, BANDS, Score, scores
from rackfabric.calibration.validate import Validation
from rackfabric.present.answer import Answer, Table, counted, drawn_by
from rackfabric.present.describe import where
from rackfabric.results import source_of
from rackfabric.topology.presets import read_topology

_SCORE_COLUMNS = [f"{band}: {what}" for band in BANDS for what in ("median", "p90")]
_SCORE_TITLE = "Error by size: " + "; ".join(f"{band} is {sizes}" for band, sizes in BAND_SIZES.items())
_CREDIT = (
    "These are published sweeps, each credited in rackfabric/calibration/data/sources.csv. The presets were "
    "fitted to them: `rackfabric fit --held-out` gives the error on publishers left out of the fit."
)
_WIDE_BAND = (
    " Where the least is under half of the expected, published runs differ that much. There, also hold the "
    "parts of the cluster against one another, or calibrate on one that you trust."
)
_WORST_SHOWN = 8
_POOR_FIT = 0.15
_CAUSES = {"launch": "the launch cost (host and harness)", "latency": "the latency of each step"}


def _score_cells(found: Sequence[Score]) -> list[str]:
    by_band = {score.band: [f"{score.median_error:.1%}", f"{score.p90_error:.1%}"] for score in found}
    return [cell for band in BANDS for cell in by_band.get(band, ["-", "-"])]


def _medians(found: Sequence[Score]) -> str:
    return ", ".join(f"{score.median_error:.1%} for {score.band}" for score in found) + " sizes"


def _dicts(items: Iterable[Any]) -> list[dict[str, Any]]:
    return [dict(vars(item)) for item in items]


def validation_answer(validation: Validation) -> Answer:
    table: Path | None = source_of(validation)
    sweeps = validation.sweeps
    title = f"Predictions against {table.name if table else 'published measurements'}"
    by_system = [
        [name, str(sum(sweep.system == name for sweep in sweeps)), *_score_cells(found)]
        for name, found in validation.scores_by_system.items()
    ]
    band = validation.scores[0].band
    worst = sorted((s for s in sweeps if band in s.errors), key=lambda s: -s.errors[band])[:_WORST_SHOWN]
    rows, scored = validation.rows, sum(bool(sweep.errors) for sweep in sweeps)
    return Answer(
        title=title,
        finding=f"Over {counted(scored, 'sweep')}, the median error is {_medians(validation.scores)}. "
        f"{validation.in_band:.0%} of the points lie within their error band.",
        data={
            "in_band": validation.in_band,
            "scores": _dicts(validation.scores),
            "scores_by_system": {name: _dicts(found) for name, found in validation.scores_by_system.items()},
            "sweeps": _dicts(sweeps),
            "points": rows,
        },
        rows=rows,
        tables=[
            Table(
                _SCORE_TITLE,
                ["system", "sweeps", *_SCORE_COLUMNS],
                [*by_system, ["all", str(len(sweeps)), *_score_cells(validation.scores)]],
            ),
            Table(
                f"The worst sweeps at {band} sizes: mean error",
                ["sweep", *BANDS],
                [
                    [s.sweep_id, *(f"{s.errors[b]:.1%}" if b in s.errors else "-" for b in BANDS)]
                    for s in worst
                ],
            ),
        ],
        figures={"accuracy": drawn_by("calibration", "accuracy", validation, title)},
        clusters=validation._clusters,
        warnings=[] if table else [_CREDIT],
    )


def _named(sweep: ComparedSweep) -> str:
    ranks = f"{sweep.groups} groups of " * (sweep.groups > 1) + f"{sweep.ranks} ranks"
    return f"{sweep.collective}, {ranks} in {counted(sweep.racks, 'domain')} of {sweep.topology}"


def _suspect(verdict: Verdict) -> str:
    return _CAUSES.get(verdict.limit, verdict.limit)


def _wrong_cluster_message(comparison: Comparison) -> str | None:
    """Return a message if a log is too fast to come from the cluster it was compared with, or else None."""
    sweep = next((sweep for sweep in comparison.sweeps if sweep.beats_the_links), None)
    if sweep is None:
        return None
    return (
        f"The log of {_named(sweep)} ({sweep.source}) is faster than those links allow, so that is not the "
        "cluster that was measured. Check -t, --nodes, --racks and scale_out.nic_rate."
    )


def _default_preset(comparison: Comparison) -> str:
    sweep = next((sweep for sweep in comparison.sweeps if sweep.by_default), None)
    if sweep is None:
        return ""
    return (
        f"A log names no known GPU, so it gets no verdict, and is only set beside {sweep.topology}. Give -t. "
    )


def _verdict(comparison: Comparison) -> str:
    if mismatch := _wrong_cluster_message(comparison):
        return f"The cluster does not pass. {mismatch}"
    short = [(v, sweep) for sweep in comparison.sweeps for v in sweep.verdicts if v.falls_short]
    if not short:
        judged = any(sweep.verdicts for sweep in comparison.sweeps)
        return (
            "The cluster keeps up with the prediction: no sizes are slower than its error band."
            if judged
            else ""
        )
    verdict, sweep = min(short, key=lambda pair: (BANDS.index(pair[0].band), -pair[0].time_ratio))
    failed = len({id(sweep) for _, sweep in short})
    return (
        f"The cluster falls short in {failed} of {counted(len(comparison.sweeps), 'sweep')}. "
        f"At {verdict.band} sizes, {_named(sweep)} takes {verdict.time_ratio:.2f} times as long as "
        f"predicted. {_advice(verdict, sweep, comparison)}"
    )


def _advice(verdict: Verdict, sweep: ComparedSweep, comparison: Comparison) -> str:
    """Suggest where to look for the slowness, which need not be at the predicted bottleneck."""
    if verdict.limit in _CAUSES:
        return f"Look first at {_suspect(verdict)}."
    alone = [v for s in comparison.sweeps if s.racks == 1 for v in s.verdicts if v.band == verdict.band]
    if sweep.racks == 1 or any(v.falls_short for v in alone):
        return "Look first at the scale-up links: a run within one domain is slow."
    between = "the NICs and the network between domains (is scale_out.nic_rate yours?)"
    if alone:
        return f"Runs within one domain keep up, so look at {between}."
    return f"Look first at {between}; a log from one domain would rule out the scale-up links."


def _points_table(sweep: ComparedSweep) -> Table:
    times = ["measured (us)", "predicted (us)", "slowest allowed (us)", "error"]
    columns = ["size", *times, "measured busbw (GB/s)", "predicted (GB/s)", "algorithm", ""]
    rows = [
        [
            format_size(point.size_bytes),
            *(f"{time_s * 1e6:.1f}" for time_s in (point.measured_s, point.predicted_s, point.high_s)),
            "-" if point.error is None else f"{point.error:+.1%}",
            f"{point.measured_busbw_bytes_per_s / 1e9:.2f}",
            f"{point.predicted_busbw_bytes_per_s / 1e9:.2f}",
            point.algorithm,
            "slow" if point.falls_short else "",
        ]
        for point in sweep.points
    ]
    return Table(f"{_named(sweep)} ({sweep.source})", columns, rows)


def _verdicts_table(comparison: Comparison) -> Table:
    rows = [
        [
            _named(s),
            v.band,
            f"{v.time_ratio:.2f}",
            f"{v.allowed_ratio:.2f}",
            "FALLS SHORT" if v.falls_short else "ok",
            _suspect(v),
        ]
        for s in comparison.sweeps
        for v in s.verdicts
    ]
    return Table(
        "Verdict",
        ["sweep", "sizes", "measured / predicted time", "allowed", "verdict", "predicted limit"],
        rows,
    )


def _notes(comparison: Comparison) -> list[str]:
    """Return each note once, naming its log if it is not true of every sweep."""
    sweeps = comparison.sweeps
    everywhere = set.intersection(*(set(sweep.notes) for sweep in sweeps))
    named = (note if note in everywhere else f"{s.source}: {note}" for s in sweeps for note in s.notes)
    too_fast = (
        f"{s.source}: faster than the links of {s.topology} allow." for s in sweeps if s.beats_the_links
    )
    return list(dict.fromkeys([*named, *too_fast]))


def _summary(sweep: ComparedSweep) -> dict[str, Any]:
    kept = {key: value for key, value in vars(sweep).items() if key not in ("points", "notes")}
    return kept | {"verdicts": _dicts(sweep.verdicts)}


def comparison_answer(comparison: Comparison) -> Answer:
    title, rows = "Measured against predicted", comparison.rows
    return Answer(
        title=title,
        finding=(_default_preset(comparison) + _verdict(comparison)).strip(),
        data={
            "passed": comparison.passed,
            "scores": _dicts(comparison.scores),
            "sweeps": list(map(_summary, comparison.sweeps)),
            "points": rows,
        },
        rows=rows,
        tables=[
            table
            for table in (*map(_points_table, comparison.sweeps), _verdicts_table(comparison))
            if table.rows
        ],
        short=[table for table in [_verdicts_table(comparison)] if table.rows] or None,
        figures={"logs": drawn_by("calibration", "logs", {"predicted": comparison}, title)},
        clusters=comparison._clusters,
        warnings=_notes(comparison),
    )


def calibration_answer(calibration: Calibration) -> Answer:
    before, after, output = calibration.before, calibration.after, source_of(calibration)
    title = f"Calibration of {before.sweeps[0].topology}"
    rows = calibration.rows
    moved = ", ".join(
        f"{old.median_error:.1%} to {new.median_error:.1%} for {new.band}"
        for old, new in zip(before.scores, after.scores, strict=True)
    )
    stages = {"before": before, "after": after}
    advice = f"Use the result with -t {output}." if output else "Add -o mine.toml to keep the result."
    if "library.band_share" not in calibration.settings:
        advice += " The error band is no narrower, since the logs still need all of it."
    if mismatch := _wrong_cluster_message(after):
        advice = f"Do not use the result. {mismatch}"
    return Answer(
        title=title,
        finding=f"{_default_preset(after)}The median error goes from {moved} sizes. {advice}",
        data={
            "changes": _dicts(calibration.changes),
            **{f"scores_{stage}": _dicts(found.scores) for stage, found in stages.items()},
            "points": rows,
        },
        rows=rows,
        tables=[
            Table(
                _SCORE_TITLE, ["", *_SCORE_COLUMNS], [[k, *_score_cells(v.scores)] for k, v in stages.items()]
            ),
            Table(
                "Figures that the logs moved",
                ["setting", "before", "after"],
                [[c.setting, str(c.before), str(c.after)] for c in calibration.changes],
            ),
        ],
        figures={"logs": drawn_by("calibration", "logs", stages, title)},
        clusters=after._clusters,
        warnings=[*_notes(after), *_fit_warnings(calibration)],
    )


def _fit_warnings(calibration: Calibration) -> Iterable[str]:
    for change in calibration.changes:
        is_link = change.setting in ("scale_up.efficiency", "scale_out.efficiency")
        if is_link and float(change.after) < 0.7 * float(change.before):
            yield (
                f"{change.setting} fell to {change.after}. That suggests a fault or slower hardware: "
                "check the link rates, and give the right ones with --set."
            )
    for sweep in calibration.after.sweeps:
        if not sweep.beats_the_links and sweep.errors.get("large", 0.0) > _POOR_FIT:
            yield (
                f"The fit still misses {_named(sweep)} by {sweep.errors['large']:.0%} at large sizes: "
                "no figures explain it together with the rest."
            )
    bands = {score.band for score in calibration.after.scores}
    for band, figures in (("small", "launch and step costs"), ("large", "efficiencies")):
        if band not in bands:
            yield f"The logs have no {band} sizes ({BAND_SIZES[band]}), so the fitted {figures} are loose."
    if len(calibration.after.sweeps) < 3:
        yield "A few sweeps cannot tell the figures apart. Add other collectives and node counts."


def fit_answer(figures: Figures) -> Answer:
    presets = {name: read_topology(name).figures for name in figures}
    rows = [
        {"preset": name, "setting": key, "shipped": presets[name][key].value, "fitted": value}
        for name, own in figures.items()
        for key, value in own.items()
    ]
    differing = sum(row["shipped"] != row["fitted"] for row in rows)
    shown = ("a100", "h100", "b200", "polaris", "mi300x", "mi355x")
    keys = dict.fromkeys(key for own in figures.values() for key in own)
    return Answer(
        title="The presets, fitted to the published sweeps",
        finding=f"{differing} of {len(rows)} figures differ from those that are shipped.",
        data={"figures": rows},
        rows=rows,
        tables=[
            Table("", ["setting", *shown], [[k, *(str(figures[s].get(k, "-")) for s in shown)] for k in keys])
        ],
    )


def held_out_answer(held_out: Sequence[HeldOut]) -> Answer:
    overall = scores(sweep.errors for sweep in held_out)
    publishers = sorted({sweep.publisher for sweep in held_out}, key=str.lower)
    groups = {name: [s for s in held_out if s.publisher == name] for name in publishers} | {"all": held_out}
    rows = [
        [name, str(len(own)), *_score_cells(scores(s.errors for s in own))] for name, own in groups.items()
    ]
    judged = judgements(held_out)
    weighed = [
        [
            j.sweeps,
            j.sizes,
            str(j.publishers),
            f"{j.median_error:.1%}",
            f"{j.median_bias:+.1%}",
            f"{j.in_band:.0%}",
        ]
        for j in judged
    ]
    columns = ["sweeps", "sizes", "publishers", "median error", "median bias", "points in the band"]
    return Answer(
        title="Each publisher, predicted by a fit that left it out",
        finding=f"The median error is {_medians(overall)}.",
        data={
            "scores": _dicts(overall),
            "publishers_weighed_equally": _dicts(judged),
            "sweeps": [
                {"sweep_id": s.sweep_id, "publisher": s.publisher, "errors": s.errors} for s in held_out
            ],
        },
        rows=[{"sweep_id": s.sweep_id, "publisher": s.publisher, **s.errors} for s in held_out],
        tables=[
            Table(_SCORE_TITLE, ["publisher", "sweeps", *_SCORE_COLUMNS], rows),
            Table("With every publisher weighing the same", columns, weighed),
        ],
    )


def acceptance_answer(sheet: Acceptance) -> Answer:
    cluster = source_of(sheet).cluster()
    scales = list(dict.fromkeys(test.scale for test in sheet.tests))
    figures = [
        [
            t.scale,
            f"{t.ranks:,}",
            t.collective,
            format_size(t.size_bytes),
            *(f"{rate / 1e9:.1f}" for rate in (t.expected_busbw_bytes_per_s, t.least_busbw_bytes_per_s)),
        ]
        for t in sheet.tests
    ]
    return Answer(
        title=f"Acceptance tests for {where(cluster)}",
        finding=(
            f"Run {counted(len(sheet.tests), 'test')} at {counted(len(scales), 'scale')}, the smaller ones "
            "on every part of the cluster in turn. Each must reach its least bus bandwidth, the slow end "
            "of the error band. `rackfabric compare *.log`, with the same -t and --set, judges the logs by "
            "the same figures. The commands are in the report, and --details prints them."
            + _WIDE_BAND
            * any(2 * t.least_busbw_bytes_per_s < t.expected_busbw_bytes_per_s for t in sheet.tests)
        ),
        data={"tests": sheet.rows},
        rows=sheet.rows,
        tables=[
            Table(
                "Bus bandwidth",
                ["scale", "ranks", "collective", "size", "expected (GB/s)", "least (GB/s)"],
                figures,
            ),
            Table(
                "Commands, with the hosts to test in the file `hosts`",
                ["command"],
                [[t.command] for t in sheet.tests],
            ),
        ],
        figures={
            "acceptance": drawn_by(
                "calibration", "acceptance", sheet, f"Acceptance tests for {where(cluster)}"
            )
        },
        clusters=[cluster],
    )
