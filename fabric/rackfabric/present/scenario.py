"""A scenario's run as an answer."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from math import inf

from rackfabric.base.errors import choose
from rackfabric.base.files.where import located
from rackfabric.base.units import format_rate, format_size, format_time
from rackfabric.present.answer import Answer, KeyFigure, Table, counted, limit_in_words, sentences
from rackfabric.present.bench import bench_answer
from rackfabric.present.describe import cluster_figures, where
from rackfabric.present.materials import bill_table, price_notes
from rackfabric.present.traces import Details
from rackfabric.questions.bench import Curve
from rackfabric.questions.job_results import JobResult, RunResult
from rackfabric.questions.run import scenario_bill
from rackfabric.questions.simulate import RunSource, TimedFault
from rackfabric.results import source_of
from rackfabric.topology.cluster import Cluster

_MOST_STEPS_SHOWN = 60
_MOST_JOBS_EXPLAINED, _MOST_KEY_FIGURES = 8, 4


def run_answer(result: RunResult, curves: Sequence[Curve]) -> Answer:
    """Return the answer to a scenario, or to jobs that were simulated without one."""
    source: RunSource = source_of(result)
    scenario, cluster, jobs = source.scenario, source.recipe.cluster(), result.jobs
    if scenario is None:
        return _jobs_answer(result, cluster, f"{counted(len(jobs), 'job')} on {where(cluster)}")
    table = scenario.checked()
    title = table.title or f"{scenario.name} on {where(cluster)}"
    answer = _jobs_answer(result, cluster, title) if jobs else bench_answer(curves, title)
    if jobs and curves:
        benches = bench_answer(curves, title)
        answer = replace(
            answer,
            finding=f"{answer.finding} {benches.finding}",
            reasons=benches.reasons,
            short=[*answer.main_tables, *benches.main_tables],
            data={**answer.data, **benches.data},
            tables=[*answer.tables, *benches.tables],
            figures={**answer.figures, **benches.figures, **answer.figures},
            clusters=list(dict.fromkeys([*answer.clusters, *benches.clusters])),
            warnings=list(dict.fromkeys([*answer.warnings, *benches.warnings])),
        )
    answer = replace(answer, data={"jobs": [], **answer.data}, inputs={"scenario": scenario.table})
    if priced := scenario_bill(scenario, cluster):
        answer = replace(
            answer,
            data={**answer.data, "materials": asdict(priced[0])},
            tables=[*answer.tables, bill_table(priced[0])],
            warnings=[*answer.warnings, *price_notes(priced[0].illustrative)],
        )
    with located(scenario.origin):
        return as_authored(answer, table.finding, table.plots)


def as_authored(answer: Answer, finding: str, plots: Sequence[str]) -> Answer:
    """Put a file's own `finding` before the computed one, and its `plots` first."""
    with located("plots"):
        first = [choose("plot", name, answer.figures) for name in plots]
    figures = {name: answer.figures[name] for name in [*first, *answer.figures]}
    lead = min(len(sentences(finding)), answer.lead) or answer.lead
    return replace(answer, finding=f"{finding} {answer.finding}".strip(), figures=figures, lead=lead)


def _jobs_answer(result: RunResult, cluster: Cluster, title: str) -> Answer:
    source: RunSource = source_of(result)
    jobs, details = result.jobs, Details(cluster, source.timeline, title)
    return Answer(
        title=title,
        finding=_finding(jobs, source.faults),
        key_figures=[
            KeyFigure.of_time(f"time of job {job.name}", job.time_s, job.time_low_s, job.time_high_s)
            for job in sorted(jobs, key=lambda job: -job.end_s)[:_MOST_KEY_FIGURES]
        ],
        data={"jobs": [asdict(job) for job in jobs]},
        rows=result.rows,
        tables=[
            table
            for table in (_jobs_table(jobs), _blame_table(jobs), _steps_table(jobs), _figures_table(jobs))
            if table.rows
        ],
        figures=details.figures() | cluster_figures(cluster),
        files=details.files(),
        load_map=details.load_map,
        clusters=[cluster],
        warnings=source.notes,
    )


def _finding(jobs: Sequence[JobResult], faults: Sequence[TimedFault]) -> str:
    last, worst = max(jobs, key=lambda job: job.end_s), max(jobs, key=lambda job: job.slowdown)
    ends = "ends last, at" if len(jobs) > 1 else "ends at"
    text = [
        f"Job {last.name} {ends} {format_time(last.end_s)}; its bottleneck is "
        f"{limit_in_words(last.bottleneck)}."
    ]
    if during := sorted((fault for fault in faults if fault.at_s < last.end_s), key=lambda fault: fault.at_s):
        text.append(_faults_in_words(during))
    if worst.slowdown > 1.0005:
        text.append(
            f"Job {worst.name} suffers most from the others: {worst.slowdown:.2f} times its time alone."
        )
    elif len(jobs) > 1:
        text.append("No job slows another.")
    if last.time_high_s > last.time_low_s and not last.figures:
        whom = last.name if len(text) > 1 else "it"
        text.append(
            f"Expect {whom} to take {format_time(last.time_low_s)} to {format_time(last.time_high_s)}."
        )
    return " ".join(text)


def _faults_in_words(faults: Sequence[TimedFault]) -> str:
    first = faults[0]
    state = f"runs at {first.factor:.0%}" if first.factor else "is dead"
    until = "on" if first.repair_s == inf else f"to {format_time(first.repair_s)}"
    others = f", and there {'is' if len(faults) == 2 else 'are'} {counted(len(faults) - 1, 'more fault')}"
    return (
        f"Meanwhile {first.name} {state} from {format_time(first.at_s)} {until}{others * (len(faults) > 1)}."
    )


def _jobs_table(jobs: Sequence[JobResult]) -> Table:
    rows = [
        [
            job.name,
            f"{job.ranks:,}",
            *map(format_time, (job.start_s, job.end_s, job.time_s)),
            f"{job.slowdown:.3f}",
            job.bottleneck,
        ]
        for job in jobs
    ]
    return Table("Jobs", ["job", "ranks", "start", "end", "time", "slowdown", "bottleneck"], rows)


def _blame_table(jobs: Sequence[JobResult]) -> Table:
    rows = [
        [
            job.name,
            part,
            format_time(time_s),
            f"{time_s / job.time_s:.1%}",
            f"{job.gain_if_doubled_s[part] / job.time_s:.1%}",
        ]
        for job in sorted(jobs, key=lambda job: -job.end_s)[:_MOST_JOBS_EXPLAINED]
        for part, time_s in job.time_split_s.items()
    ]
    cut = f" (the last {_MOST_JOBS_EXPLAINED} jobs to end)" if len(jobs) > _MOST_JOBS_EXPLAINED else ""
    return Table(
        f"The critical path{cut}", ["job", "part", "time", "of the job", "saved at twice the speed"], rows
    )


def _steps_table(jobs: Sequence[JobResult]) -> Table:
    each = max(_MOST_STEPS_SHOWN // len(jobs), 1)
    rows = [
        [
            job.name,
            step.name,
            format_time(step.start_s),
            format_time(step.time_s),
            format_time(step.delay_s) if step.delay_s else "",
            format_size(step.size_bytes) if step.size_bytes else "",
            format_rate(step.busbw_bytes_per_s) if step.busbw_bytes_per_s else "",
            *(text or "" for text in (step.algorithm, step.sharing, step.bottleneck)),
        ]
        for job in jobs
        for step in job.steps[:each]
    ]
    cut = (
        f" (the first {each} of a job; JSON has them all)"
        if any(len(job.steps) > each for job in jobs)
        else ""
    )
    columns = [
        "job",
        "step",
        "start",
        "time",
        "of it delay",
        "size",
        "busbw",
        "algorithm",
        "sharing",
        "bottleneck",
    ]
    return Table(f"Steps{cut}", columns, rows, spare=["sharing", "bottleneck"])


def _figures_table(jobs: Sequence[JobResult]) -> Table:
    rows = [[job.name, *_in_words(key, value)] for job in jobs for key, value in job.figures.items()]
    return Table("Figures", ["job", "figure", "value"], rows)


def _in_words(key: str, value: float | str | bool) -> tuple[str, str]:
    """Return a figure's name without its unit, and its value with it."""
    words = key.replace("_per_s", " a second").replace("_per_gpu", " a GPU").replace("_", " ")
    if isinstance(value, bool | str):
        return words, value if isinstance(value, str) else "yes" if value else "no"
    if words.endswith(" s"):
        return words.removesuffix(" s"), format_time(value)
    if " bytes" in words:
        return words.replace(" bytes", ""), format_size(float(f"{value:.4g}"))
    return words, f"{value:,.0f}" if abs(value) >= 1e5 else f"{value:,.6g}"
