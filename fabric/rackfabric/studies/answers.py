"""What the answers of all studies share: points in words, flat rows, tables, bars and the list of inputs."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from rackfabric.base.units import HOUR_S, format_power, format_rate, format_time
from rackfabric.cost.materials import Inventory, entries_used
from rackfabric.cost.prices import Prices
from rackfabric.cost.shares import idle_in_words
from rackfabric.cost.tables import price_notes, prices_table
from rackfabric.questions.cluster_summary import summary_of
from rackfabric.questions.scenario.source import Scenario
from rackfabric.studies.grid import Choice, GridAxis, Point, assignments, point_columns, varied_settings
from rackfabric.studies.measure import Measurement
from rackfabric.studies.study import Study, uses_setting
from rackfabric.topology.presets import Figure
from rackfabric.topology.software import LIBRARY_CHOICES
from rackfabric.view.answer import Answer, ClusterSummary
from rackfabric.view.chart import Bars, Chart, Values
from rackfabric.view.detail import Detail
from rackfabric.view.style import COLOURS, HATCHES
from rackfabric.view.table import Row, Table
from rackfabric.view.words import counted, time_unit

_MOST_ROWS_SHOWN = 200
# Keys whose values are counts of something, with the words for one and for several.
_COUNTS = {
    "nics_per_gpu": ("NIC per GPU", "NICs per GPU"),
    "gpus_per_nic": ("GPU per NIC", "GPUs per NIC"),
    "rack.gpus": ("GPU per rack", "GPUs per rack"),
}
# Each figure's heading in a table, and the function that writes it, or None for a sum of money.
_FORMATS: dict[str, tuple[str, Callable[[Any], str | None] | None]] = {
    "time_s": ("time", format_time),
    "busbw_bytes_per_s": ("busbw", format_rate),
    "tokens_per_s": ("tokens/s", "{:,.0f}".format),
    "tokens_per_s_per_gpu": ("a GPU", "{:,.0f}".format),
    "time_to_first_token_s": ("first token", format_time),
    "time_per_token_s": ("each later", format_time),
    "prefill_gpus": ("prefill GPUs", str),
    "decode_gpus": ("decode GPUs", str),
    "scale_out_tiers": ("tiers", str),
    "cost": ("network cost", None),
    "power_w": ("network power", format_power),
    "total_cost": ("total cost", None),
    "total_power_w": ("total power", format_power),
    "ownership_cost": ("cost to own", None),
    "cost_per_million_tokens": ("a million tokens", None),
    "tokens_per_joule": ("tokens a joule", "{:.3g}".format),
    "training_days": ("days to train", "{:,.1f}".format),
    "training_cost": ("cost to train", None),
    "of_target": ("of time allowed", "{:.1%}".format),
    "cost_per_gpu_hour": ("a useful GPU-hour", None),
    "slowdown_p99": ("p99 slowdown", "{:.2f}".format),
    "wait_p99_s": ("p99 wait", format_time),
    "goodput": ("goodput", "{:.1%}".format),
    "utilization": ("used", "{:.1%}".format),
    "stranded": ("stranded", "{:.1%}".format),
    "overloaded": ("overloaded", lambda is_so: "yes" if is_so else None),
    "never_fit_count": ("never fit", lambda count: f"{count:,}" if count else None),
}
# Each figure's name on a chart's axis, its unit there, and the factor that converts it to that unit.
_AXES = {
    "busbw_bytes_per_s": ("bus bandwidth", "GB/s", 1e-9),
    "tokens_per_s": ("tokens/s", "thousands", 1e-3),
    "tokens_per_s_per_gpu": ("tokens/s for each GPU", "", 1),
    "cost_per_million_tokens": ("cost of a million tokens", "", 1),
    "cost_per_gpu_hour": ("cost of a useful GPU-hour", "", 1),
    "power_w": ("network power", "W", 1),
    "wait_p99_s": ("p99 wait", "hours", 1 / HOUR_S),
}
QUEUE_COLUMNS = (
    *("slowdown_p99", "wait_p99_s", "goodput", "utilization", "stranded", "overloaded", "never_fit_count"),
)
Cells = dict[str, str | None]  # a table's row: each cell's text by its heading, or None if it has no value
_Result_co = TypeVar("_Result_co", covariant=True)


class StudyRun(NamedTuple, Generic[_Result_co]):
    """A study's result, with its answer. `why_no_answer` is set if no case ran or no design will do."""

    result: _Result_co
    why_no_answer: str | None


@dataclass(frozen=True)
class PointFigures:
    """What was found at one point: the `overall` figures and, if there are several workloads, each one's.

    The figures go by the names of their columns, because each kind of workload adds figures of its own.
    """

    point: Point
    overall: Row
    workloads: Mapping[str, Row]

    def figure(self, key: str, workload: str | None = None) -> Any:
        """Return None for a figure that has no value."""
        return (self.overall if workload is None else self.workloads.get(workload, {})).get(key)

    def columns(self) -> Row:
        of_each = {
            f"{name}.{key}": value
            for name, figures in self.workloads.items()
            for key, value in figures.items()
        }
        return self.overall | of_each

    def cells(self, keys: Iterable[str], prices: Prices, workload: str | None = None) -> Cells:
        prefix = f"{workload} " if workload else ""
        return {
            prefix + heading_of(key): figure_text(key, self.figure(key, workload), prices) for key in keys
        }


def heading_of(key: str) -> str:
    return _FORMATS[key][0]


def figure_text(key: str, value: Any, prices: Prices) -> str | None:
    return cell(value, _FORMATS[key][1] or prices.money)


class ChartedFigure(NamedTuple):
    """The axis of a chart: the figure of this `key`, times `scale`, which gives it in `unit`."""

    key: str
    name: str
    unit: str = ""
    scale: float = 1.0

    @classmethod
    def of(cls, key: str, drawn: Iterable[PointFigures], prices: Prices) -> "ChartedFigure":
        if key == "time_s":
            return cls(key, "time", *time_unit(max(found.figure(key) or 0 for found in drawn)))
        name, unit, scale = _AXES.get(key, (heading_of(key), "", 1))
        is_money = _FORMATS[key][1] is None
        units = [prices.currency if is_money else unit]
        if prices.illustrative and (is_money or key in ("power_w", "tokens_per_joule")):
            units.append("illustrative")
        return cls(key, name, ", ".join(filter(None, units)), scale)

    @property
    def label(self) -> str:
        return f"{self.name} ({self.unit})" if self.unit else self.name

    def value(self, found: PointFigures) -> float:
        """A missing value is NaN, which is not drawn."""
        return np.nan if (figure := found.figure(self.key)) is None else float(figure * self.scale)


def queue_in_words(found: PointFigures, targets: Mapping[str, float], prices: Prices) -> str:
    """Say how a queue's jobs fare, beside the `targets` that are set for those figures."""
    phrases = []
    for key in dict.fromkeys(["slowdown_p99", "wait_p99_s", *targets]):
        target = f" (target {figure_text(key, targets[key], prices)})" if key in targets else ""
        phrases.append(f"{heading_of(key)} is {figure_text(key, found.figure(key), prices)}{target}")
    failings = ["the queue is overloaded"] if found.figure("overloaded") else []
    if count := found.figure("never_fit_count"):
        failings.append(f"{counted(count, 'job')} can never fit")
    but = f", but {' and '.join(failings)}" if failings else ""
    return f"Its {', '.join(phrases[:-1])} and {phrases[-1]}{but}."


def cell(value: Any, write: Callable[[Any], str | None] = str) -> str | None:
    return None if value is None else write(value)


def table_of(
    title: str, axes: Collection[GridAxis], rows: Sequence[tuple[Point, Cells]], leading: int = 0
) -> Table:
    """Return a table whose rows have their point's values after the `leading` cells.

    Any other column that has no value is left out.
    """
    shown = rows[:_MOST_ROWS_SHOWN]
    if len(rows) > len(shown):
        title += f" (the first {len(shown)} of {len(rows):,}; JSON and CSV have all)"
    filled = {heading for _, cells in shown for heading, text in cells.items() if text is not None}
    listed = list(shown[0][1]) if shown else []
    first, rest = listed[:leading], [heading for heading in listed[leading:] if heading in filled]

    def texts(cells: Cells, headings: Sequence[str]) -> list[str]:
        return ["-" if (text := cells[heading]) is None else text for heading in headings]

    lines = [
        [*texts(cells, first), *(value_in_words(point[axis].shown) for axis in axes), *texts(cells, rest)]
        for point, cells in shown
    ]
    return Table(title, [*first, *map(axis_in_words, axes), *rest], lines)


def flat_row(point: Point, figures: Row) -> Row:
    """Return the varied keys of a point, then the figures that were found there.

    A figure with the name of a varied key, such as `tp`, only repeats it. A group of keys is named by the
    user, so a figure that happens to have that name is kept as `result.NAME`.
    """
    row = point_columns(point)
    groups = {axis.name for axis in point if axis.is_group}
    for key, value in figures.items():
        row.setdefault(f"result.{key}" if key in groups else key, value)
    return row


def with_same_columns(rows: Sequence[Row], points: Iterable[Point] = ()) -> list[Row]:
    """Give the rows the same keys in the same order, those of `points` first. A missing value is None."""
    first = (name for point in points for name in point_columns(point))
    keys = dict.fromkeys([*first, *(key for row in sorted(rows, key=len, reverse=True) for key in row)])
    return [{key: row.get(key) for key in keys} for row in rows]


def value_in_words(value: object) -> str:
    """Return a value as TOML spells it, without quotes."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def _short_key(axis: GridAxis) -> str:
    return axis.name.removeprefix("cluster.").removeprefix("scale_out.")


def axis_in_words(axis: GridAxis) -> str:
    """Return a varied key in words. The name of a group of keys stays as the user wrote it."""
    if axis.heading or axis.is_group:
        return axis.heading or axis.name
    key = _short_key(axis)
    if key in _COUNTS:
        return _COUNTS[key][1]
    return key.replace("scale_up", "scale-up").replace("_", " ").replace(".", " ")


def choice_in_words(axis: GridAxis, choice: Choice) -> str:
    """Return "2 NICs per GPU", "oversubscription 4:1", or a word that needs no key, such as "rail-only"."""
    value = choice.shown
    if isinstance(value, int) and not axis.is_group and (nouns := _COUNTS.get(_short_key(axis))):
        return f"{value} {nouns[0] if value == 1 else nouns[1]}"
    if isinstance(value, str) and (axis.is_group or (value[:1].isalpha() and value not in ("none", "auto"))):
        return value
    return f"{axis_in_words(axis)} {value_in_words(value)}"


def point_in_words(point: Point, axes: Iterable[GridAxis] | None = None) -> str:
    """Return a point's choices in some or all of its axes, as "2 NICs per GPU, size 1 GB"."""
    shown = point if axes is None else axes
    return ", ".join(choice_in_words(axis, point[axis]) for axis in shown) or "the design as written"


def grouped_bars(name: str, number: int, series_count: int, lengths: Values, **options: Any) -> Bars:
    """Return the bars of one series of several, which stand side by side in each category."""
    thickness = 0.8 / series_count
    positions = np.arange(len(lengths)) + (number + 0.5) * thickness - 0.4
    colour, hatch = COLOURS[number % len(COLOURS)], HATCHES[number % len(HATCHES)]
    return Bars(name, positions, lengths, thickness=thickness, colour=colour, hatch=hatch, **options)


def as_authored(answer: Answer, study: Study, finding: str) -> Answer:
    """Put the author's plots first, of those that exist. With one design, say, no costs are compared."""
    return answer.as_authored(finding, [name for name in study.heading.plots if name in answer.charts])


def titled(charts: Mapping[str, Chart], study: Study) -> dict[str, Chart]:
    """Give the author's title to the first plot, whose point it states. The others keep their own."""
    first = next((name for name in (*study.heading.plots, *charts) if name in charts), None)
    if first is None or not study.heading.title:
        return dict(charts)
    return {**charts, first: replace(charts[first], title=study.heading.title)}


def idle_notes(found: PointFigures, whose: str, prices: Prices) -> list[str]:
    """Name the idle GPUs of a design whose tokens are priced, since those prices leave them out."""
    has_prices = any("cost_per_million_tokens" in each for each in (found.overall, *found.workloads.values()))
    if not (has_prices and (idle := found.figure("cluster_idle_gpus"))):
        return []
    words = idle_in_words(idle, found.figure("gpus"), found.figure("cluster_idle_cost"), prices.currency)
    return [f"With {whose}, {words}"]


def case_notes(cases: Sequence[tuple[Point, Measurement]]) -> list[str]:
    """Tell each note once. A reason why less hardware can be faster names the first case that has it."""
    gains: dict[str, str] = {}
    for point, measured in cases:
        for mechanism, note in measured.gains.items():
            gains.setdefault(mechanism, f"With {point_in_words(point)}: {note}" if point else note)
    return [*gains.values(), *dict.fromkeys(note for _, measured in cases for note in measured.notes)]


def with_inputs(
    answer: Answer, study: Study, detail: Detail, is_priced: bool = True, billed: Iterable[Measurement] = ()
) -> Answer:
    """Add the study's tables to an answer, and its prices if the answer depends on them.

    If the `billed` designs are given, only the prices that they use are listed.
    """
    inputs: dict[str, Any] = {"scenario": study.scenario.written()}
    if is_priced:
        inputs["prices"] = study.prices.model_dump()
        parts = (Inventory(**measured.parts) for measured in billed if measured.parts)
        used = {entry for each in parts for entry in entries_used(each, study.prices)}
        answer = replace(
            answer,
            data={**answer.data, "currency": study.prices.currency},
            warnings=[*answer.warnings, *price_notes(study.prices.illustrative)],
            assumptions=[prices_table(study.prices, used)],
        )
    return replace(answer, inputs=inputs) if detail.files else answer


def cluster_summaries(
    study: Study, points: Iterable[Point], detail: Detail, varied: Sequence[GridAxis] = ()
) -> list[ClusterSummary]:
    """Summarize the first cluster of each topology and software among `points`, all of which can be built.

    The settings of the `varied` axes show "varied" in place of that one cluster's value.
    """
    first_of_each: dict[tuple[object, ...], Point] = {}
    for point in points:
        system = tuple(
            (key.cluster, value if isinstance(value, str | bool) else id(value))
            for key, value in assignments(point.values())
            if key.cluster in ("topology", "ideal", *LIBRARY_CHOICES)
        )
        first_of_each.setdefault(system, point)

    summaries, mark = [], Figure(value="varied", source="see the tables")
    varies_faults = {"fail", "degrade"} & set(varied_settings(study.axes))
    for scenario in (own for point in first_of_each.values() for own in _on_each_cluster(study.at(point))):
        cluster = scenario.build_cluster()
        figures = dict(cluster.topology.figures)
        figures |= {key: mark for key in varied_settings(varied) if key in figures}
        marked = replace(cluster, topology=replace(cluster.topology, figures=figures))
        summary = summary_of(marked, detail, partial(uses_setting, scenario))
        summaries.append(replace(summary, faults={}) if varies_faults else summary)
    return summaries


def _on_each_cluster(scenario: Scenario) -> list[Scenario]:
    """Return a scenario on each cluster that runs something: its own, and those that its benches set."""
    of_benches = [scenario.for_bench(bench) for bench in scenario.benches if bench.cluster]
    uses_own = scenario.jobs or scenario.queue or len(of_benches) < len(scenario.benches)
    return [scenario, *of_benches] if uses_own else of_benches
