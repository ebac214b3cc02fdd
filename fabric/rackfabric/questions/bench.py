"""`bench`: time one collective over some sizes, and say what limits it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from math import inf
from typing import Any, Unpack

from rackfabric.base.approximations import Approximation, in_order
from rackfabric.base.errors import InputError, choose
from rackfabric.base.files.schema import Sizes, read_sizes
from rackfabric.base.options import BenchOptions, PlotOptions, declared_in, takes_options
from rackfabric.collectives.matrices import Algorithm, algorithm_name
from rackfabric.collectives.names import COLLECTIVES, EXPERT_EXCHANGES
from rackfabric.engine.planning.planner import Planner
from rackfabric.questions.cluster_summary import Exercised, cluster_charts, summary_of, where
from rackfabric.questions.curves import BenchResult, Curve, beside_healthy, beside_other_software, curves
from rackfabric.questions.details import sweep_words
from rackfabric.questions.details.run import RunDetails
from rackfabric.questions.details.sweeps import sweep_charts
from rackfabric.questions.expert_curves import expert_curves
from rackfabric.questions.gains import why_faults_help
from rackfabric.questions.notes import gains_of_bench, transfer_notes, unused_compute_notes
from rackfabric.questions.what_if import cost_of_faults, faults_in_words
from rackfabric.topology.cluster import Cluster, load_cluster
from rackfabric.view.answer import Answer
from rackfabric.view.chart import Chart
from rackfabric.view.detail import MOST_GPUS_WITH_ALL_PLOTS, Detail
from rackfabric.view.result import ResultList, with_answer
from rackfabric.view.table import Row
from rackfabric.view.words import shortened
from rackfabric.workloads.options import ExpertBenchOptions

_DEFAULT_SIZE, _DEFAULT_SIZES = "1 GB", "1KiB:16GiB"
_MOST_MAPS = 12


class PythonBenchOptions(BenchOptions, PlotOptions, ExpertBenchOptions):
    """The keywords of `bench`."""


class BenchResults(ResultList[BenchResult]):
    """A list with a result for each size."""

    @property
    def rows(self) -> list[Row]:
        return [row for result in self for row in result.rows]


@takes_options
def bench(
    cluster: Cluster,
    collective: str,
    sizes: Sizes = _DEFAULT_SIZE,
    *,
    algorithm: str | Algorithm = "auto",
    **options: Unpack[PythonBenchOptions],
) -> BenchResults:
    """Time one collective, and return a list with a result for each size.

    `all_plots=False` also leaves out `other_software_time_s`, which takes a second simulation.

    Parameters
    ----------
    cluster
        A cluster from `load_cluster`.
    collective
        Its name, such as "all-reduce". "moe-dispatch" and "moe-combine" take `tokens` in place of sizes.
    sizes
        One size, as "1 GB" or in bytes; a doubling range, as "1KiB:16GiB"; or a list.
    algorithm
        A name such as "ring"; "auto" for the library's choice; or "all" for the results of each in turn.
        Or your own function. It takes a group, with a count of `ranks` and each rank's rack in `domain`,
        and returns a matrix for each phase: what each rank (row) sends to each, in shares of the size.
    **options
        `ranks`, `sharing`, `tolerance` and `all_plots`, and those of a dispatch or a combine.

    Examples
    --------
    >>> from rackfabric import load_cluster
    >>> [result] = bench(load_cluster(ideal=True), "all-reduce", "7.2 GB", algorithm="ring")
    >>> round(result.time_s * 1e3, 3)
    7.889
    """
    planner = Planner(cluster, options["sharing"], options["tolerance"])
    given = None if sizes is _DEFAULT_SIZE else sizes
    found = bench_curves(planner, collective, given, [algorithm], options, cluster.name)
    found = list(map(beside_healthy, found))
    detail = Detail.for_python(options["all_plots"], cluster.gpus)
    if options["all_plots"] is False:
        return bench_results(found, detail, each_size_plots=False)
    return bench_results(list(map(beside_other_software, found)), detail)


def bench_curves(
    planner: Planner,
    name: str,
    sizes: Sizes | None,
    algorithms: Sequence[str | Algorithm],
    options: Mapping[str, Any],
    label: str,
    default_sizes: str = _DEFAULT_SIZE,
) -> list[Curve]:
    """Return the curves of a collective, or of a dispatch or a combine. Each refuses the other's options."""
    name = choose("collective", name, (*COLLECTIVES, *EXPERT_EXCHANGES))
    if name in EXPERT_EXCHANGES:
        if sizes is not None or list(algorithms) != ["auto"]:
            raise InputError(f"{name} has no size or algorithm. Give tokens and a dispatcher instead.")
        return expert_curves(planner, name, options, options["ranks"], label)
    if given := [key for key in declared_in(ExpertBenchOptions) if options.get(key) is not None]:
        raise InputError(f"{given[0]} is for moe-dispatch and moe-combine, not for {name}. Leave it out.")
    sizes_bytes = read_sizes(default_sizes if sizes is None else sizes)
    return curves(planner, name, sizes_bytes, algorithms, options["ranks"], label)


def bench_results(found: Sequence[Curve], detail: Detail, each_size_plots: bool = True) -> BenchResults:
    """Return the curves' results as one list that has its answer. Each size may have its own answer too."""
    results = BenchResults(result for curve in found for result in curve.results)
    with_answer(results, bench_answer(found, detail))
    if len(results) == 1:
        with_answer(results[0], results.answer)
    elif each_size_plots:
        for curve in found:
            for point in curve.points:
                with_answer(point.result, bench_answer([replace(curve, points=[point])], detail))
    return results


def bench_topologies(
    topologies: Sequence[str],
    cluster_options: Mapping[str, Any],
    collective: str,
    sizes: Sizes | None,
    algorithms: Sequence[str],
    options: Mapping[str, Any],
    detail: Detail,
) -> Answer:
    """Answer the command, which can compare topologies. `cluster_options` are those of `load_cluster`."""
    names = list(dict.fromkeys(topologies))
    clusters = [load_cluster(name, **cluster_options) for name in names]
    labels = [cluster.name for cluster in clusters]
    found: list[Curve] = []
    for cluster, label in zip(clusters, labels if len(set(labels)) == len(labels) else names, strict=True):
        planner = Planner(cluster, options["sharing"], options["tolerance"])
        own = bench_curves(planner, collective, sizes, algorithms, options, label, _DEFAULT_SIZES)
        found += (beside_other_software(beside_healthy(curve)) for curve in own)
    answer = bench_answer(found, detail)
    if found[0].largest.collective == "barrier" and sizes is not None and any(read_sizes(sizes)):
        note = "A barrier moves no data, so it has one time whatever the size."
        return replace(answer, warnings=[note, *answer.warnings])
    return answer


def bench_answer(found: Sequence[Curve], detail: Detail, title: str | None = None) -> Answer:
    """Return the answer for some curves. Its details of links and ranks are of the first's largest size."""
    first = found[0]
    clusters = list(dict.fromkeys(curve.planner.cluster for curve in found))
    others = "".join(f" and {cluster.name}" for cluster in clusters[1:])
    title = title or f"{first.largest.collective} on {where(clusters[0])}{others}"

    @cache
    def details(curve: Curve) -> RunDetails:
        cluster, result = curve.planner.cluster, curve.largest
        run_title = f"{result.collective} of {sweep_words.amount(result)} on {where(cluster)}"
        if curve.label not in (result.collective, cluster.name):
            run_title = f"{shortened(curve.label)} ({run_title})"
        return RunDetails(cluster, curve.largest_run(detailed=detail.files), run_title, detail)

    charts: dict[str, Chart | Callable[[], Chart]] = {
        **sweep_charts(sweep_words.by_kind(found)[0], title),
        "links": lambda: details(first).charts()["links"](),
        "flows": lambda: details(first).charts()["flows"](),
        **cluster_charts(clusters[0]),
    }
    labelled = [(curve.label, result) for curve in found for result in curve.results]
    approximations = in_order(name for _, result in labelled for name in result.approximations)
    side_by_side = list(map(sweep_words.side_by_side, sweep_words.by_kind(found))) if len(found) > 1 else None
    has_sweeps = any(len(curve.results) > 1 for curve in found)
    mapped = _mapped(found) if detail.files else []
    exercised = Exercised(
        kernels=False,
        experts=any(result.collective in EXPERT_EXCHANGES for _, result in labelled),
        scale_out=any(cluster.racks > 1 or cluster.faults for cluster in clusters),
    )
    return Answer(
        title=title,
        finding=sweep_words.finding(found),
        reasons=sweep_words.reasons(found),
        key_figures=sweep_words.key_figures(found),
        data={
            "results": [{"label": label, **vars(result)} for label, result in labelled],
            "approximations": approximations,
        },
        rows=[{"label": label, **result.rows[0]} for label, result in labelled],
        tables=side_by_side if side_by_side and not has_sweeps else list(map(sweep_words.sweep_table, found)),
        short_tables=side_by_side,
        charts=detail.build(charts),
        files=details(first).files() if detail.files else {},
        load_maps=[own for curve in mapped for own in details(curve).load_maps(is_timed=False)],
        clusters=[summary_of(cluster, detail, exercised.uses) for cluster in clusters],
        inputs={"sharing": first.planner.sharing, "tolerance": first.planner.tolerance},
        warnings=_notes(found, approximations),
        cost_of_faults=_cost_of_faults(found),
    )


def _mapped(found: Sequence[Curve]) -> list[Curve]:
    """Return the curves that get a load map: the first of each collective, and others that cost little."""
    firsts = {curve.largest.collective: curve for curve in reversed(found)}.values()
    return [
        curve
        for number, curve in enumerate(found)
        if curve in firsts or (number < _MOST_MAPS and curve.planner.cluster.gpus <= MOST_GPUS_WITH_ALL_PLOTS)
    ]


def _notes(found: Sequence[Curve], approximations: Sequence[Approximation]) -> list[str]:
    results = [result for curve in found for result in curve.results]
    notes = transfer_notes(results, approximations, found[0].planner.tolerance)
    notes += {name: note for curve in found[::-1] for name, note in gains_of_bench(curve).items()}.values()
    notes += unused_compute_notes(fault for curve in found for fault in curve.planner.cluster.faults)
    notes += [
        f"{algorithm_name(curve.algorithm)} beats the bandwidth bound, so it sends too little to be correct."
        for curve in found
        if callable(curve.algorithm) and curve.largest.fraction_of_bound > 1 + 1e-9
    ]
    notes += [note for curve in found for note in curve.planner.library.notes_on(curve.largest.collective)]
    return list(dict.fromkeys(notes))


def _cost_of_faults(found: Sequence[Curve]) -> str:
    """Return what the faults cost the curve that they slow most. A comparison of faults says nothing."""
    if len({tuple(faults_in_words(curve.planner.cluster.faults).values()) for curve in found}) > 1:
        return ""
    worst = max(found, key=lambda curve: curve.largest.time_s / (curve.largest.healthy_time_s or inf))
    result = worst.largest
    subject = f"the {result.collective}" if len(found) == 1 else shortened(worst.label)
    if len(worst.results) > 1:
        subject += f" of {sweep_words.amount(result)}"
    return cost_of_faults(
        subject,
        result.time_s,
        result.healthy_time_s,
        lambda: why_faults_help(worst.planner.cluster, worst.largest_run()),
    )
