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
from rackfabric.base.units import format_rate, format_size, format_time
from rackfabric.collectives.matrices import Algorithm, algorithm_name
from rackfabric.collectives.names import COLLECTIVES, EXPERT_EXCHANGES
from rackfabric.engine.planning.planner import Planner
from rackfabric.questions.cluster_summary import cluster_charts, setting_in_words, summary_of, where
from rackfabric.questions.curves import BenchResult, Curve, beside_healthy, beside_other_software, curves
from rackfabric.questions.details.experts import expert_charts, with_expert_words
from rackfabric.questions.details.run import RunDetails
from rackfabric.questions.details.sweeps import sweep_charts
from rackfabric.questions.expert_curves import ExpertResult, expert_curves
from rackfabric.questions.gains import why_faults_help
from rackfabric.questions.notes import gains_of_bench, transfer_notes, unused_compute_notes
from rackfabric.questions.what_if import cost_of_faults, faults_in_words, headroom, other_software_name
from rackfabric.topology.cluster import Cluster, load_cluster
from rackfabric.view.answer import Answer, KeyFigure
from rackfabric.view.chart import Chart
from rackfabric.view.detail import MOST_GPUS_WITH_ALL_PLOTS, Detail
from rackfabric.view.result import ResultList, with_answer
from rackfabric.view.table import Row, Table
from rackfabric.view.words import band_in_words, counted
from rackfabric.workloads.options import ExpertBenchOptions

_DEFAULT_SIZE, _DEFAULT_SIZES = "1 GB", "1KiB:16GiB"
_MOST_EXPLAINED, _MOST_MAPS = 4, 12
_NOTABLE = 1.01
_OPTIONAL_COLUMNS = ("launch", "latency", "transfer", "sharing", "algbw (GB/s)", "bottleneck")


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
        A name such as "ring"; "auto" for the fastest; or "all" for the results of each, one after another.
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
    found = _curves(planner, collective, given, _DEFAULT_SIZE, [algorithm], options, cluster.name)
    found = list(map(beside_healthy, found))
    detail = Detail.for_python(options["all_plots"], cluster.gpus)
    if options["all_plots"] is False:
        return bench_results(found, detail, each_size_plots=False)
    return bench_results(list(map(beside_other_software, found)), detail)


def _curves(
    planner: Planner,
    name: str,
    sizes: Sizes | None,
    default_sizes: str,
    algorithms: Sequence[str | Algorithm],
    options: Mapping[str, Any],
    label: str,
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
    sizes_bytes = [] if sizes is None else read_sizes(sizes)
    names, notes = list(dict.fromkeys(topologies)), []
    clusters = [load_cluster(name, **cluster_options) for name in names]
    labels = [cluster.name for cluster in clusters]
    found: list[Curve] = []
    for cluster, label in zip(clusters, labels if len(set(labels)) == len(labels) else names, strict=True):
        planner = Planner(cluster, options["sharing"], options["tolerance"])
        own = _curves(planner, collective, sizes, _DEFAULT_SIZES, algorithms, options, label)
        found += (beside_other_software(beside_healthy(curve)) for curve in own)
    if any(sizes_bytes) and found[0].largest.collective == "barrier":
        notes.append("A barrier moves no data, so it has one time whatever the size.")
    answer = bench_answer(found, detail)
    return replace(answer, warnings=[*notes, *answer.warnings])


def bench_answer(found: Sequence[Curve], detail: Detail, title: str | None = None) -> Answer:
    """Return the answer for some curves. Its details of links and ranks are of the first's largest size."""
    first, largest = found[0], found[0].largest
    clusters = list(dict.fromkeys(curve.planner.cluster for curve in found))
    others = "".join(f", {cluster.name}" for cluster in clusters[1:])
    title = title or f"{largest.collective} on {where(clusters[0])}{others}"

    @cache
    def details(curve: Curve) -> RunDetails:
        cluster, result = curve.planner.cluster, curve.largest
        run_title = f"{result.collective} of {format_size(result.size_bytes)} on {where(cluster)}"
        if curve.label not in (result.collective, cluster.name):
            run_title = f"{curve.label}: {run_title}"
        return RunDetails(cluster, curve.largest_run(detailed=detail.files), run_title, detail)

    mapped = (
        found[: _MOST_MAPS if clusters[0].gpus <= MOST_GPUS_WITH_ALL_PLOTS else 1] if detail.files else []
    )
    is_of_experts = largest.collective in EXPERT_EXCHANGES
    charts: dict[str, Chart | Callable[[], Chart]] = {
        **(expert_charts if is_of_experts else sweep_charts)(found, title),
        "links": lambda: details(first).charts()["links"](),
        "flows": lambda: details(first).charts()["flows"](),
        **cluster_charts(clusters[0]),
    }
    labelled = [(curve.label, result) for curve in found for result in curve.results]
    approximations = in_order(name for _, result in labelled for name in result.approximations)
    is_comparison = len(found) > 1
    side_by_side = [_side_by_side(found)] if is_comparison else None
    has_sweeps = any(len(curve.results) > 1 for curve in found)
    answer = Answer(
        title=title,
        finding=_fastest_and_slowest(found) if is_comparison else _finding(first),
        reasons=[_named_finding(curve) for curve in found[:_MOST_EXPLAINED]] if is_comparison else [],
        key_figures=_key_figures(found),
        data={
            "results": [{"label": label, **vars(result)} for label, result in labelled],
            "approximations": approximations,
        },
        rows=[{"label": label, **result.rows[0]} for label, result in labelled],
        tables=side_by_side if side_by_side and not has_sweeps else list(map(_sweep_table, found)),
        short_tables=side_by_side,
        charts=detail.build(charts),
        files=details(first).files() if detail.files else {},
        load_maps=[own for curve in mapped for own in details(curve).load_maps(is_timed=False)],
        clusters=[summary_of(cluster, detail) for cluster in clusters],
        inputs={"sharing": first.planner.sharing, "tolerance": first.planner.tolerance},
        warnings=_notes(found, approximations),
        cost_of_faults=_cost_of_faults(found),
    )
    return with_expert_words(answer, found) if is_of_experts else answer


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
    subject = f"the {result.collective}" if len(found) == 1 else worst.label
    if len(worst.results) > 1 and isinstance(result, ExpertResult):
        subject += f" with {counted(result.tokens, 'token')}"
    elif len(worst.results) > 1:
        subject += f" of {format_size(result.size_bytes)}"
    return cost_of_faults(
        subject,
        result.time_s,
        result.healthy_time_s,
        lambda: why_faults_help(worst.planner.cluster, worst.largest_run()),
    )


def _finding(curve: Curve) -> list[str]:
    result, bottleneck = curve.largest, curve.largest_point.bottleneck
    what = f"{format_size(result.size_bytes)} {result.collective}" if result.size_bytes else result.collective
    time = format_time(result.time_s)
    if bottleneck is None:
        return [f"{what} takes {time} with {result.algorithm}; no data crosses the network."]
    parts = curve.planner.cluster.part_label(bottleneck.in_words)
    limit = parts if result.limited_by == "bandwidth" else result.limited_by
    if result.limited_by == "bandwidth" and result.time_s > _NOTABLE * (result.healthy_time_s or inf):
        limit = f"the damage, whose load falls on {limit}"
    sentences = [
        f"{what} takes {time} with {result.algorithm} ({format_rate(result.busbw_bytes_per_s)} busbw).",
        f"That is {result.fraction_of_bound:.0%} of the bandwidth bound, and the limit is {limit}.",
    ]
    if band := band_in_words(result.time_low_s, result.time_high_s):
        sentences.append(f"Expect {band}.")
        if result.band_widened_by:
            widest = setting_in_words(result.band_widened_by)
            sentences.append(f"The uncertain {widest} widens the likely range most.")
    sentences += headroom(result.software, "it", result.time_s, result.other_software_time_s)
    return sentences


def _named_finding(curve: Curve) -> str:
    text = " ".join(_finding(curve))
    return text if curve.label == curve.largest.collective else f"{curve.label}: {text}"


def _fastest_and_slowest(found: Sequence[Curve]) -> list[str]:
    best = max(found, key=lambda curve: curve.largest.busbw_bytes_per_s)
    worst = min(found, key=lambda curve: curve.largest.busbw_bytes_per_s)
    highest, lowest = (format_rate(curve.largest.busbw_bytes_per_s) for curve in (best, worst))
    if highest == lowest:
        return [f"All {len(found)} cases reach a bus bandwidth of {highest}."]
    return [
        f"The highest bus bandwidth is that of {best.label}, at {highest}.",
        f"The lowest is that of {worst.label}, at {lowest}.",
    ]


def _key_figures(found: Sequence[Curve]) -> list[KeyFigure]:
    figures = []
    for curve in found[:_MOST_EXPLAINED]:
        result = curve.largest
        label = f"{curve.label}, {format_size(result.size_bytes)}"
        figures.append(KeyFigure.of_time(label, result.time_s, result.time_low_s, result.time_high_s))
    if len(found) == 1 and (only := found[0].largest).transfer_s:
        times_s = only.time_s, only.time_low_s, only.time_high_s
        figures.append(KeyFigure.of_rate("bus bandwidth", only.busbw_bytes_per_s, times_s, format_rate))
        figures.append(KeyFigure("share of the bandwidth bound", f"{only.fraction_of_bound:.0%}"))
        if only.other_software_time_s:
            label = f"time with {other_software_name(only.software)}"
            figures.append(KeyFigure.of_time(label, only.other_software_time_s))
    return figures


def _sweep_table(curve: Curve) -> Table:
    title = f"{curve.label}, {counted(len(curve.gpus), 'rank')}"
    columns = _columns(curve.results)
    columns["bottleneck"] = list(map(curve.planner.cluster.part_label, columns["bottleneck"]))
    return replace(_table(title, columns, _OPTIONAL_COLUMNS), is_series=True)


def _side_by_side(found: Sequence[Curve]) -> Table:
    """Return a row for the largest size of each curve."""
    cases = {"case": [curve.label for curve in found], "ranks": [f"{len(curve.gpus):,}" for curve in found]}
    return _table("", cases | _columns([curve.largest for curve in found]), [*_OPTIONAL_COLUMNS, "ranks"])


def _table(title: str, columns: Mapping[str, list[str]], optional: Sequence[str]) -> Table:
    return Table(title, list(columns), list(zip(*columns.values(), strict=True)), optional)


def _columns(results: Sequence[BenchResult]) -> dict[str, list[str]]:
    """Return the cells under each heading. The error band and the times to compare may be absent."""
    columns = {
        "size": [format_size(r.size_bytes) for r in results],
        "time": [format_time(r.time_s) for r in results],
    }
    if any(r.time_high_s > r.time_low_s for r in results):
        columns["likely"] = [band_in_words(r.time_low_s, r.time_high_s) for r in results]
    beside_s = {
        "healthy": [r.healthy_time_s for r in results],
        other_software_name(results[0].software): [r.other_software_time_s for r in results],
    }
    for name, times_s in beside_s.items():
        if None not in times_s:
            columns[name] = [format_time(time_s or 0.0) for time_s in times_s]
    return columns | {
        "algbw (GB/s)": [_in_gigabytes(r.algbw_bytes_per_s) for r in results],
        "busbw (GB/s)": [_in_gigabytes(r.busbw_bytes_per_s) for r in results],
        "of bound": [f"{r.fraction_of_bound:.1%}" for r in results],
        "launch": [format_time(r.launch_s) for r in results],
        "latency": [format_time(r.latency_s) for r in results],
        "transfer": [format_time(r.transfer_s) for r in results],
        "algorithm": [r.algorithm for r in results],
        "sharing": [r.sharing for r in results],
        "bottleneck": [r.bottleneck if r.limited_by == "bandwidth" else r.limited_by for r in results],
    }


def _in_gigabytes(bytes_per_s: float) -> str:
    """Return GB/s to four digits, or to two for the smallest sizes."""
    return f"{float(f'{bytes_per_s / 1e9:.{2 if bytes_per_s < 1e8 else 4}g}'):,g}"
