"""The sentences, key figures and tables of `bench`, for sweeps of sizes and of tokens alike."""

from collections.abc import Mapping, Sequence
from typing import cast

from rackfabric.base.units import format_rate, format_size, format_time
from rackfabric.questions.cluster_summary import setting_in_words
from rackfabric.questions.curves import BenchResult, Curve
from rackfabric.questions.expert_curves import ExpertResult
from rackfabric.questions.what_if import other_software_name
from rackfabric.view.answer import KeyFigure
from rackfabric.view.table import Table
from rackfabric.view.words import band_in_words, counted, first_few, shortened

_MOST_EXPLAINED = 4
_MOST_TIED_NAMED = 2
# A narrow terminal leaves these columns out, in this order.
_OPTIONAL = (
    *("launch", "latency", "transfer", "sharing", "algbw (GB/s)", "scale-up (GB/s)", "dispatcher"),
    *("ranks", "bottleneck", "algorithm"),
)


def amount(result: BenchResult) -> str:
    """Return "16 GiB", or "128 tokens" for a dispatch or a combine."""
    if isinstance(result, ExpertResult):
        return counted(result.tokens, "token")
    return format_size(result.size_bytes)


def by_kind(curves: Sequence[Curve]) -> list[list[Curve]]:
    """Keep a scenario's sweeps of sizes apart from its sweeps of tokens. The first curve's kind leads."""
    kinds = dict.fromkeys(type(curve.largest) for curve in curves)
    return [[curve for curve in curves if type(curve.largest) is kind] for kind in kinds]


def finding(curves: Sequence[Curve]) -> list[str]:
    """Return the sentences on one curve, or those that compare several."""
    if len(kinds := by_kind(curves)) > 1:
        return [sentence for own in kinds for sentence in finding(own)[:1]]
    if len(curves) == 1:
        return _one_finding(curves[0])
    return _by_time(curves) if isinstance(curves[0].largest, ExpertResult) else _by_bandwidth(curves)


def reasons(curves: Sequence[Curve]) -> list[str]:
    """Return the findings of the first few curves of a comparison."""
    if len(curves) == 1:
        return []
    return [f"{curve.label}: {' '.join(_one_finding(curve))}" for curve in curves[:_MOST_EXPLAINED]]


def _one_finding(curve: Curve) -> list[str]:
    result, bottleneck = curve.largest, curve.largest_point.bottleneck
    time = format_time(result.time_s)
    if isinstance(result, ExpertResult):
        verb = "takes" if result.tokens == 1 else "take"
        takes = f"With the {result.dispatcher} dispatcher, {amount(result)} a GPU {verb} {time}"
    else:
        what = f"{amount(result)} {result.collective}" if result.size_bytes else result.collective
        takes = f"{what} takes {time} with {result.algorithm}"
    if bottleneck is None:
        return [f"{takes}; no data crosses the network."]
    limit = _limit(curve, result, bottleneck.in_words)
    if isinstance(result, ExpertResult):
        wire, printed = map(format_rate, (result.wire_bytes_per_s, result.printed_bytes_per_s))
        links = "NICs" if result.domains > 1 else "links"
        sentences = [
            f"{takes}; the limit is {limit}.",
            f"A GPU's {links} carry {wire}, which DeepEP would print as {printed}.",
        ]
    else:
        sentences = [
            f"{takes} ({format_rate(result.busbw_bytes_per_s)} busbw).",
            f"That is {result.fraction_of_bound:.0%} of the bandwidth bound, and the limit is {limit}.",
        ]
    if band := band_in_words(result.time_low_s, result.time_high_s):
        sentences.append(f"Expect {band}.")
        if result.band_widened_by:
            widest = setting_in_words(result.band_widened_by)
            sentences.append(f"The uncertain {widest} widens the likely range most.")
    return sentences


def _limit(curve: Curve, result: BenchResult, links: str) -> str:
    return curve.planner.cluster.part_label(links) if result.limited_by == "bandwidth" else result.limited_by


def _by_bandwidth(curves: Sequence[Curve]) -> list[str]:
    """Compare by bus bandwidth, which holds across collectives and numbers of ranks."""
    ranked = sorted(curves, key=lambda curve: -curve.largest.busbw_bytes_per_s)
    rates = {curve.label: format_rate(curve.largest.busbw_bytes_per_s) for curve in ranked}
    (highest, best), (lowest, worst) = _first_and_last(rates)
    if highest == lowest:
        return [f"All {len(curves)} cases reach a bus bandwidth of {highest}."]
    return [
        f"The highest bus bandwidth is that of {best}, at {highest}.",
        f"The lowest is that of {worst}, at {lowest}.",
    ]


def _by_time(curves: Sequence[Curve]) -> list[str]:
    """Compare by time, because a dispatcher that sends more copies has a higher rate and is no faster."""
    ranked = sorted(curves, key=lambda curve: curve.largest.time_s)
    times = {curve.label: format_time(curve.largest.time_s) for curve in ranked}
    (fastest, best), (slowest, worst) = _first_and_last(times)
    amounts = {amount(curve.largest) for curve in curves}
    at = f"At {amounts.pop()} a GPU" if len(amounts) == 1 else "At the most tokens of each case"
    if fastest == slowest:
        return [f"{at}, all {len(curves)} cases take {fastest}."]
    return [f"{at}, the shortest time is {fastest}, with {best}.", f"The longest is {slowest}, with {worst}."]


def _first_and_last(figures: Mapping[str, str]) -> list[tuple[str, str]]:
    """Return the first and the last of the cases' figures, each with the cases that have it."""
    values = list(figures.values())
    tied = ((end, [shortened(c) for c in figures if figures[c] == end]) for end in (values[0], values[-1]))
    return [(end, first_few(cases, _MOST_TIED_NAMED, " and ")) for end, cases in tied]


def key_figures(curves: Sequence[Curve]) -> list[KeyFigure]:
    figures = []
    for curve in curves[:_MOST_EXPLAINED]:
        result, label = curve.largest, f"{shortened(curve.label)}, {amount(curve.largest)}"
        figures.append(KeyFigure.of_time(label, result.time_s, result.time_low_s, result.time_high_s))
    if len(curves) == 1 and (only := curves[0].largest).transfer_s:
        times_s = only.time_s, only.time_low_s, only.time_high_s
        figures.append(KeyFigure.of_rate(rate_name(only), only.busbw_bytes_per_s, times_s, format_rate))
        figures.append(KeyFigure("share of the bandwidth bound", f"{only.fraction_of_bound:.0%}"))
        if only.other_software_time_s:
            label = f"time with {other_software_name(only.software)}"
            figures.append(KeyFigure.of_time(label, only.other_software_time_s))
    return figures


def rate_name(result: BenchResult) -> str:
    """Return what `busbw_bytes_per_s` is called."""
    return "rate on a GPU's wires" if isinstance(result, ExpertResult) else "bus bandwidth"


def sweep_table(curve: Curve) -> Table:
    title = ": ".join(filter(None, [f"{curve.label}, {counted(len(curve.gpus), 'rank')}", _shape(curve)]))
    limits = [_limit(curve, result, result.bottleneck) for result in curve.results]
    return _table(title, _columns(curve.results) | {"bottleneck": limits}, is_series=True)


def side_by_side(curves: Sequence[Curve]) -> Table:
    """Return a row for the largest size of each curve."""
    cases = {"case": [curve.label for curve in curves], "ranks": [f"{len(c.gpus):,}" for c in curves]}
    limits = [_limit(curve, curve.largest, curve.largest.bottleneck) for curve in curves]
    shapes = set(map(_shape, curves))
    title = shapes.pop() if len(shapes) == 1 else ""
    return _table(title, cases | _columns([c.largest for c in curves]) | {"bottleneck": limits})


def _shape(curve: Curve) -> str:
    """Return the experts and the tokens' width, or nothing for a collective."""
    if not isinstance(r := curve.largest, ExpertResult):
        return ""
    return f"{r.top_k:,} of {r.experts:,} experts a token, {r.hidden:,} values of {r.bytes_per_value:.3g} B"


def _table(title: str, columns: Mapping[str, list[str]], is_series: bool = False) -> Table:
    optional = [name for name in _OPTIONAL if name in columns]
    return Table(title, list(columns), list(zip(*columns.values(), strict=True)), optional, is_series)


def _columns(results: Sequence[BenchResult]) -> dict[str, list[str]]:
    """Return the cells under each heading."""
    if isinstance(results[0], ExpertResult):
        exchanges = cast(Sequence[ExpertResult], results)
        return {
            "tokens": [f"{r.tokens:,}" for r in exchanges],
            **_time_columns(results),
            "wire (GB/s)": [_in_gigabytes(r.wire_bytes_per_s) for r in exchanges],
            "as DeepEP prints": [_in_gigabytes(r.printed_bytes_per_s) for r in exchanges],
            "scale-up (GB/s)": [_in_gigabytes(r.scale_up_bytes_per_s) for r in exchanges],
            "dispatcher": [r.dispatcher for r in exchanges],
        }
    return {
        "size": [format_size(r.size_bytes) for r in results],
        **_time_columns(results),
        "algbw (GB/s)": [_in_gigabytes(r.algbw_bytes_per_s) for r in results],
        "busbw (GB/s)": [_in_gigabytes(r.busbw_bytes_per_s) for r in results],
        "of bound": [f"{r.fraction_of_bound:.1%}" for r in results],
        "launch": [format_time(r.launch_s) for r in results],
        "latency": [format_time(r.latency_s) for r in results],
        "transfer": [format_time(r.transfer_s) for r in results],
        "algorithm": [r.algorithm for r in results],
        "sharing": [r.sharing for r in results],
    }


def _time_columns(results: Sequence[BenchResult]) -> dict[str, list[str]]:
    """Return the time and, where any result has them, the error band and the times to compare it with."""
    columns = {"time": [format_time(r.time_s) for r in results]}
    if any(r.time_high_s > r.time_low_s for r in results):
        columns["likely"] = [band_in_words(r.time_low_s, r.time_high_s) for r in results]
    beside_s = {"healthy": [r.healthy_time_s for r in results]}
    for software in dict.fromkeys(r.software for r in results):
        others_s = [r.other_software_time_s if r.software == software else None for r in results]
        beside_s[other_software_name(software)] = others_s
    for name, times_s in beside_s.items():
        if any(times_s):
            columns[name] = ["-" if time_s is None else format_time(time_s) for time_s in times_s]
    return columns


def _in_gigabytes(bytes_per_s: float) -> str:
    """Return GB/s to four digits, or to two for the smallest sizes."""
    return f"{float(f'{bytes_per_s / 1e9:.{2 if bytes_per_s < 1e8 else 4}g}'):,g}"
