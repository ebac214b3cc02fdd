"""What the answers of all studies have in common."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rackfabric.base.units import format_power, format_rate, format_time
from rackfabric.cost.prices import Prices
from rackfabric.present.answer import Answer, Table
from rackfabric.present.materials import price_notes, prices_table
from rackfabric.results import Row
from rackfabric.studies.grid import Axis, Point, assignments
from rackfabric.studies.study import Study
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.presets import Figure as Setting

MOST_ROWS_SHOWN = 200
_COUNTED = {"nics_per_gpu": "NICs per GPU", "gpus_per_nic": "GPUs per NIC", "rack.gpus": "GPUs per rack"}


@dataclass(frozen=True)
class Column:
    key: str
    heading: str
    written: Callable[[Any], str] = str


def figure_columns(prices: Prices) -> dict[str, Column]:
    """Return how to show each figure that studies compare."""
    columns = [
        Column("time_s", "time", format_time),
        Column("busbw_bytes_per_s", "busbw", format_rate),
        Column("tokens_per_s", "tokens/s", "{:,.0f}".format),
        Column("cost", "network cost", prices.money),
        Column("power_w", "network power", format_power),
        Column("total_cost", "total cost", prices.money),
        Column("total_power_w", "total power", format_power),
        Column("ownership_cost", "cost to own", prices.money),
        Column("cost_per_million_tokens", "a million tokens", prices.money),
        Column("tokens_per_joule", "tokens a joule", "{:.3g}".format),
        Column("training_days", "days to train", "{:,.1f}".format),
        Column("training_cost", "cost to train", prices.money),
    ]
    return {column.key: column for column in columns}


def cell(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def axis_columns(axes: Iterable[Axis]) -> list[Column]:
    return [Column(axis.name, short_name(axis), cell) for axis in axes]


def short_name(axis: Axis) -> str:
    """Return a varied key in words. A label that the study gave stays as it is."""
    key = axis.name.removeprefix("cluster.").removeprefix("scale_out.")
    if axis.name not in axis.choices[0].sets:
        return key
    return _COUNTED.get(key) or key.replace("scale_up", "scale-up").replace("_", " ").replace(".", " ")


def named(row: Row, axes: Iterable[Axis]) -> str:
    """Return a design in words, such as "2 NICs per GPU, oversubscription 4:1"."""
    return ", ".join(choice_name(axis, row[axis.name]) for axis in axes) or "the design as written"


def choice_name(axis: Axis, shown: object) -> str:
    is_label = axis.name not in axis.choices[0].sets
    is_word = isinstance(shown, str) and shown[:1].isalpha() and shown not in ("none", "auto")
    speaks_for_itself = is_word or (is_label and isinstance(shown, str))
    if short_name(axis) in _COUNTED.values() and isinstance(shown, int):
        return f"{shown} {short_name(axis).replace('s per', ' per') if shown == 1 else short_name(axis)}"
    return cell(shown) if speaks_for_itself else f"{short_name(axis)} {cell(shown)}"


def table_of(title: str, columns: Sequence[Column], rows: Sequence[Row]) -> Table:
    """Return the rows as a table, without the columns that are empty in all of them."""
    shown = rows[:MOST_ROWS_SHOWN]
    kept = [column for column in columns if any(row.get(column.key) is not None for row in shown)]
    cells = [["-" if row.get(c.key) is None else c.written(row[c.key]) for c in kept] for row in shown]
    if len(rows) > len(shown):
        title += f" (the first {len(shown)} of {len(rows):,}; JSON and CSV have all)"
    return Table(title, [column.heading for column in kept], cells)


def clusters_of(study: Study, points: Iterable[Point], marked: bool = True) -> list[Cluster]:
    """Return one cluster for each topology among `points`, which must all be buildable.

    If `marked`, the settings that the study varies show "varied" in place of a value.
    """

    def system(point: Point) -> tuple[int, ...]:
        return tuple(
            hash(value) if isinstance(value, str | bool) else id(value)
            for key, value in assignments(point.values())
            if key.cluster in ("topology", "ideal")
        )

    first: dict[tuple[int, ...], Point] = {}
    for point in points:
        first.setdefault(system(point), point)
    return [_marked(study.cluster(p), study.axes if marked else ()) for p in first.values()]


def _marked(cluster: Cluster, axes: Iterable[Axis]) -> Cluster:
    figures = dict(cluster.topology.figures)
    for key in (key.cluster for axis in axes for key in axis.keys):
        if key in figures:
            figures[key] = Setting(value="varied", source="see the tables")
    return replace(cluster, topology=replace(cluster.topology, figures=figures))


def with_inputs(answer: Answer, study: Study, priced: bool = True) -> Answer:
    inputs: Mapping[str, Any] = {"scenario": {**study.scenario.table, **study.scenario.study}}
    if not priced:
        return replace(answer, inputs=inputs)
    return replace(
        answer,
        inputs={**inputs, "prices": study.prices.model_dump()},
        data={**answer.data, "currency": study.prices.currency},
        warnings=[*answer.warnings, *price_notes(study.prices.illustrative)],
        assumed=[prices_table(study.prices)],
    )
