"""The sentences, tables and notes that tell what failures cost each design."""

from collections.abc import Callable, Iterator, Sequence

from rackfabric.base.sampling import SampleEstimate
from rackfabric.base.units import HOUR_S, format_time
from rackfabric.studies.answers import (
    Cells,
    cell,
    figure_text,
    heading_of,
    point_in_words,
    table_of,
)
from rackfabric.studies.failures.designs import (
    SingleFailure,
    TriedDesign,
    are_priced,
    best_over_time,
    leads_of_best,
    verdicts,
)
from rackfabric.studies.failures.over_time import LongRun
from rackfabric.studies.failures.spares import SpareOption
from rackfabric.studies.study import Study
from rackfabric.topology.parts import parts_called
from rackfabric.view.answer import KeyFigure
from rackfabric.view.table import Table
from rackfabric.view.words import counted, first_few, time_unit
from rackfabric.workloads.queue.rates import FailureRate, PartKind, ResilienceTable

_MOST_SINGLES_SHOWN, _MOST_SINGLES_OF_A_DESIGN = 30, 12
_PERCENTILE_NAMES = {50: "median", 95: "worst 1 in 20", 99: "worst 1 in 100"}
_MOST_TIES_NAMED, _MOST_TIED_SPARES_NAMED = 3, 2
# The fields of `TimeShares`, in words.
TIME_USES = ("useful", "slowed", "checkpoints", "lost work", "restarts", "waiting for parts")
_MUCH_WAITING = 0.05  # of a run's time


def finding_and_key_figures(study: Study, tried: Sequence[TriedDesign]) -> tuple[list[str], list[KeyFigure]]:
    """Return the finding and key figures: of the best long run, or else of the design that suffers most."""
    if not tried:
        return ["No design runs even with nothing down."], []
    if study.resilience.duration:
        return _long_run_finding(study, tried)
    design, subject = suffers_most(tried), "The work"
    if len(tried) > 1:
        subject = f"In the design that suffers most ({point_in_words(design.point, study.axes)}), the work"
    return _finding(subject, design), _key_figures(design)


def suffers_most(tried: Sequence[TriedDesign]) -> TriedDesign:
    return max(
        tried,
        key=lambda design: (design.cannot_run.value, design.percentiles[99].value or 0, -design.mean_speed),
    )


def _finding(subject: str, design: TriedDesign) -> list[str]:
    sentences = []
    typical, rare = design.percentiles[50].value, design.percentiles[99].value
    if typical is not None and rare is not None:
        sentences.append(
            f"{subject} is {slower(typical)} at a typical moment, and {slower(rare)} at the worst moment "
            "in 100."
        )
        subject = "It"
    trials = counted(len(design.trials), "trial")
    if design.stopped_trials:
        sentences.append(f"{subject} cannot run in {design.stopped_trials:,} of {trials}.")
    else:
        sentences.append(f"{subject} runs in all {trials}.")
    if design.singles:
        worst = design.singles[0]
        effect = "stops it" if worst.slowdown is None else f"makes it {slower(worst.slowdown)}"
        sentences.append(f"The worst single failure, {parts_called(design.part_noun, worst.part)}, {effect}.")
    return sentences


def _key_figures(design: TriedDesign) -> list[KeyFigure]:
    figures = [KeyFigure.of_time("healthy time", design.healthy_time_s)]
    for percent, label in ((50, "a typical moment"), (99, "the worst moment in 100")):
        slowdown, _, high = design.percentiles[percent]
        if slowdown is not None:
            note = f"at most {high - 1:.1%}, with 95% confidence" if high else "too few trials to be sure"
            figures.append(KeyFigure(label, slower(slowdown), note))
    share, _, high = design.cannot_run
    if share is not None and high is not None:
        note = f"at most {_percent(high)}, with 95% confidence"
        figures.append(KeyFigure("moments when it cannot run", _percent(share), note))
    return figures


def _long_run_finding(study: Study, tried: Sequence[TriedDesign]) -> tuple[list[str], list[KeyFigure]]:
    design, run = best_over_time(tried)
    opening, label, finding = "Over the run", "useful share of the time", []
    if len(tried) > 1:
        name = point_in_words(design.point, study.axes)
        opening, label = f"In the best design ({name})", f"{label}: {name}"
        if ties := [other for other, verdict in zip(tried, verdicts(tried), strict=True) if verdict == "tie"]:
            names = [f"({point_in_words(other.point, study.axes)})" for other in (design, *ties)]
            finding.append(f"It is a tie between {first_few(names, _MOST_TIES_NAMED, ' and ')}.")
            opening = "In the first"
    finding.append(
        f"{opening}, {run.goodput:.1%} of the time is useful, with about {run.interruptions:,.0f} "
        "interruptions."
    )
    if len(tried) > 1 and len(finding) == 1:
        lead = sorted(lead for lead, _ in leads_of_best(tried))[1]
        is_within_spread = run.goodput * (1 - lead) > run.goodput_range[0]
        caveat = ", though a single run may be a tie or go the other way" if is_within_spread else ""
        finding.append(f"On average it leads the next by {lead:.1%} in {_merit_name(tried)}{caveat}.")
    whose = ""
    if len(run.goodputs) > 1:
        worst, whose = min(run.goodputs, key=run.goodputs.__getitem__), " of the largest job that has one"
        finding.append(f"Job {worst} fares worst, with {run.goodputs[worst]:.1%}.")
    finding.append(f"Spares that pay for themselves: {spares_in_words(run.spares, design.domain_noun)}.")
    if interval_s := run.best_checkpoint_interval_s:
        finding.append(f"The best checkpoint interval{whose} is {rough_time(interval_s)}.")
    return finding, [
        KeyFigure(label, f"{run.goodput:.1%}"),
        KeyFigure("interruptions", f"{run.interruptions:,.0f}"),
    ]


def resilience_tables(study: Study, tried: Sequence[TriedDesign]) -> Iterator[Table]:
    if not tried:
        return
    if duration_s := study.resilience.duration:
        yield from _long_run_tables(study, tried, duration_s)
    rows = [(design.point, _slowdown_cells(design)) for design in tried]
    yield table_of("Slowdown at a random moment, with 95% confidence intervals", study.axes, rows)

    each = min(max(_MOST_SINGLES_SHOWN // len(tried), 1), _MOST_SINGLES_OF_A_DESIGN)
    rows = [(design.point, cells) for design in tried for cells in _singles_cells(design)[:each]]
    yield table_of("The worst single failures", study.axes, rows)

    first = tried[0]
    whose = f": {point_in_words(first.point, study.axes)}" if len(tried) > 1 else ""
    yield table_of(
        f"Failure rates{whose}", [], [(first.point, _rate_cells(first, rate)) for rate in first.rates]
    )


def _long_run_tables(study: Study, tried: Sequence[TriedDesign], duration_s: float) -> Iterator[Table]:
    def cells(design: TriedDesign, run: LongRun) -> Cells:
        priced = ("cost_per_million_tokens", "training_days")
        return {
            "goodput": f"{run.goodput:.1%}",
            "interruptions": f"{run.interruptions:,.1f}",
            "best interval": cell(run.best_checkpoint_interval_s, rough_time),
            "spare GPUs": f"{run.spare_gpus:,}",
            "spares that pay": spares_in_words(run.spares, design.domain_noun, names_ties=False),
            **{heading_of(key): figure_text(key, design.tokens.get(key), study.prices) for key in priced},
        }

    runs = [(design, design.long_run) for design in tried if design.long_run]
    rows = [
        (design.point, cells(design, run) | (judged if len(runs) > 1 else {}))
        for (design, run), judged in zip(runs, _verdict_cells(tried), strict=True)
    ]
    yield table_of(f"A run of {format_time(duration_s)}", study.axes, rows)
    rows = [
        (design.point, {use: f"{share:.1%}" for use, share in zip(TIME_USES, run.shares, strict=True)})
        for design, run in runs
    ]
    yield table_of("Where the time goes", study.axes, rows)
    rows = [
        (design.point, {"job": name, "goodput": f"{goodput:.1%}"})
        for design, run in runs
        for name, goodput in run.goodputs.items()
        if len(run.goodputs) > 1
    ]
    yield table_of("Each job", study.axes, rows)


def _verdict_cells(tried: Sequence[TriedDesign]) -> Iterator[Cells]:
    for (lead, _), verdict in zip(leads_of_best(tried), verdicts(tried), strict=True):
        yield {_merit_name(tried): f"{1 - lead:.1%}", "verdict": verdict}


def _merit_name(tried: Sequence[TriedDesign]) -> str:
    return "work for the money" if are_priced(tried) else "work for each GPU"


def _slowdown_cells(design: TriedDesign) -> Cells:
    return {
        "healthy time": format_time(design.healthy_time_s),
        **{
            name: _estimate_in_words(design.percentiles[percent])
            for percent, name in _PERCENTILE_NAMES.items()
        },
        "cannot run": _estimate_in_words(design.cannot_run, _percent),
        "mean speed": _percent(design.mean_speed),
    }


def _singles_cells(design: TriedDesign) -> list[Cells]:
    """Return a row for each of a design's single failures, merging those of the same kind and slowdown."""
    groups: dict[tuple[PartKind, float | None], list[SingleFailure]] = {}
    # A NIC and its cable go by one name.
    for single in {single.part: single for single in design.singles}.values():
        groups.setdefault((single.kind, single.slowdown and round(single.slowdown, 4)), []).append(single)
    return [
        {
            "part": parts_called(design.part_noun, group[0].part),
            "parts like it": f"{sum(single.alike for single in group):,}",
            "slowdown": cell(group[0].slowdown, "{:.3f}".format) or "cannot run",
        }
        for group in groups.values()
    ]


def _rate_cells(design: TriedDesign, rate: FailureRate) -> Cells:
    def in_hours(time_s: float) -> str:
        hours = time_s / HOUR_S
        return f"{hours:,.6g} h" if hours < 1e5 else f"{hours:,.0f} h"

    return {
        "parts": parts_called(design.part_noun, rate.kind.name),
        "cause": rate.cause if any(other.cause for other in design.rates) else None,
        "count": f"{design.counts[rate.kind]:,}",
        "MTBF": cell(rate.mtbf_s, in_hours),
        "repair": cell(rate.repair_s, format_time),
        "down, on average": f"{design.counts[rate.kind] * rate.down:.3g}",
        "source of the rate": rate.source,
    }


def resilience_notes(table: ResilienceTable, tried: Sequence[TriedDesign]) -> list[str]:
    notes = ["Parts fail independently, and the slowdowns are those of the trials that can run."]
    if not table.duration and any(
        design.slowdowns and design.percentiles[99].high is None for design in tried
    ):
        notes.append(
            "Too few trials ran to be sure of the worst moment in 100, which may be far worse. That "
            "takes 368. Raise `trials` in [resilience]."
        )
    runs = [design.long_run for design in tried if design.long_run]
    notes += table.assumptions(has_store=any(run.has_store for run in runs))
    if any(run.fits is False for run in runs):
        notes.append(
            "The model does not fit in HBM in some designs, so they have no tokens and no cost for them."
        )
    if any(run.shares.waiting > _MUCH_WAITING for run in runs):
        notes.append(
            f"{'In some designs, jobs' if len(runs) > 1 else 'Jobs'} wait for repairs for over "
            f"{_MUCH_WAITING:.0%} of the time. If they use every GPU, give them fewer `ranks`."
        )
    return notes


def _percent(share: float) -> str:
    """Write a share near 100% with one more digit, because its distance from 100% is what matters."""
    return f"{100 * share:.{4 if share > 0.9 else 3}g}%"


def slower(slowdown: float) -> str:
    return f"{slowdown - 1:.1%} slower" if slowdown >= 1.0005 else "no slower"


def _estimate_in_words(
    estimate: SampleEstimate, written: Callable[[float], str] = "{:.3f}".format
) -> str | None:
    value, low, high = (None if number is None else written(number) for number in estimate)
    if value is None:
        return None
    if low and high:
        return f"{value} ({low} to {high})"
    if low or high:
        return f"{value} ({low} or more)" if low else f"{value} ({high} or less)"
    return f"{value} (too few trials)"


def rough_time(time_s: float) -> str:
    """Return a time in two digits."""
    unit, per_s = time_unit(time_s)
    return f"{float(f'{time_s * per_s:.2g}'):g} {unit}"


def spares_in_words(options: Sequence[SpareOption], rack: str, names_ties: bool = True) -> str:
    """Name the best option, and those that tie with it. `rack` is the noun for one, which may be "server"."""
    # If every option leaves the same GPUs idle, nothing shows that those pay.
    compares_gpus = len({option.spare_gpus_a_rack for option in options}) > 1

    def in_words(option: SpareOption) -> str:
        spares = []
        if option.spare_gpus_a_rack and compares_gpus:
            spares.append(f"{counted(option.spare_gpus_a_rack, 'GPU')} in each {rack}")
        if option.spare_racks:
            spares.append(counted(option.spare_racks, f"whole {rack}"))
        return " and ".join(spares) or "none"

    best, *ties = (in_words(o) for verdict in ("best", "tie") for o in options if o.verdict == verdict)
    if not compares_gpus and options[0].spare_gpus_a_rack:
        best += f" beyond the {counted(options[0].spare_gpus_a_rack, 'idle GPU')} a {rack}"
    if ties and not names_ties:
        return f"{best} (a tie)"
    return f"{best} (a tie with {first_few(ties, _MOST_TIED_SPARES_NAMED, ' or ')})" if ties else best
