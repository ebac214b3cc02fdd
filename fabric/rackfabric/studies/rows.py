"""How a study's results are shown: points in words, tables for people, and flat rows for programs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from rackfabric.base.units import format_power, format_rate, format_time
from rackfabric.cost.materials import Bill, ownership_cost
from rackfabric.cost.prices import Prices
from rackfabric.studies.cases import Outcome
from rackfabric.studies.grid import Choice, GridAxis, Point, columns
from rackfabric.view.table import Row, Table

MOST_ROWS_SHOWN = 200
# Keys whose values are counts of something, with the words for one and for several.
_COUNTS = {
    "nics_per_gpu": ("NIC per GPU", "NICs per GPU"),
    "gpus_per_nic": ("GPU per NIC", "GPUs per NIC"),
    "rack.gpus": ("GPU per rack", "GPUs per rack"),
}
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class DesignSize:
    """A design's size, cost and power, under the names of their columns. None means that it has no bill."""

    gpus: int | None
    scale_out_switches: int | None
    scale_out_tiers: int | None
    cost: float | None
    power_w: float | None
    total_cost: float | None
    total_power_w: float | None
    ownership_cost: float | None

    @classmethod
    def of(cls, outcome: Outcome, bill: Bill | None, prices: Prices) -> "DesignSize":
        if bill is None:
            return cls(outcome.get("gpus"), None, None, None, None, None, None, None)
        parts = outcome["parts"]
        return cls(
            gpus=outcome.get("gpus", parts["gpus"]),
            scale_out_switches=sum(parts["switches"].values()),
            scale_out_tiers=parts["tiers"],
            cost=bill.cost,
            power_w=bill.power_w,
            total_cost=bill.total_cost,
            total_power_w=bill.total_power_w,
            ownership_cost=ownership_cost(bill, prices),
        )

    @classmethod
    def largest(cls, sizes: Sequence["DesignSize"]) -> "DesignSize":
        """Return the largest of each figure."""
        by_figure = zip(*(vars(size).values() for size in sizes), strict=True)
        largest: list[Any] = [max((v for v in values if v is not None), default=None) for values in by_figure]
        return cls(*largest)


def flat_row(point: Point, figures: Row) -> Row:
    """Return the varied keys of a point, then the figures that were found there.

    A figure with the name of a varied key, such as `tp`, only repeats it. A group of keys is named by the
    user, so a figure that happens to have that name is kept as `result.NAME`.
    """
    row = columns(point)
    groups = {axis.name for axis in point if axis.is_group}
    for key, value in figures.items():
        row.setdefault(f"result.{key}" if key in groups else key, value)
    return row


def with_same_columns(rows: Sequence[Row], first: Iterable[str] = ()) -> list[Row]:
    """Return the rows with the same keys in the same order, filling missing values with None."""
    keys = dict.fromkeys([*first, *(key for row in sorted(rows, key=len, reverse=True) for key in row)])
    return [{key: row.get(key) for key in keys} for row in rows]


def value_in_words(value: object) -> str:
    """Return a value as TOML spells it, without quotes."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def _short_key(axis: GridAxis) -> str:
    return axis.name.removeprefix("cluster.").removeprefix("scale_out.")


def axis_in_words(axis: GridAxis) -> str:
    """Return a varied key in words. The name of a group of keys stays as the user wrote it."""
    if axis.is_group:
        return axis.name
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
    return ", ".join(choice_in_words(own, point[own]) for own in shown) or "the design as written"


class FoundAtPoint(Protocol):
    @property
    def point(self) -> Point: ...


@dataclass(frozen=True)
class TableColumn(Generic[_Item]):
    """`value` reads a cell's value from one of the table's items, and gives None if it has none."""

    heading: str
    value: Callable[[_Item], Any]
    written: Callable[[Any], str] = str


def axis_columns(axes: Iterable[GridAxis]) -> list[TableColumn[Any]]:
    def column(axis: GridAxis) -> TableColumn[FoundAtPoint]:
        heading = axis_in_words(axis)
        return TableColumn(heading, lambda item: item.point[axis].shown, value_in_words)

    return list(map(column, axes))


def table_of(title: str, all_columns: Sequence[TableColumn[_Item]], items: Sequence[_Item]) -> Table:
    """Return a table with a row for each item, without the columns that are empty in all of them."""
    shown = items[:MOST_ROWS_SHOWN]
    kept = [column for column in all_columns if any(column.value(item) is not None for item in shown)]
    cells = [
        ["-" if (value := column.value(item)) is None else column.written(value) for column in kept]
        for item in shown
    ]
    if len(items) > len(shown):
        title += f" (the first {len(shown)} of {len(items):,}; JSON and CSV have all)"
    return Table(title, [column.heading for column in kept], cells)


def yes_or_no(is_so: bool) -> str:
    return "yes" if is_so else "no"


class HasFigures(Protocol):
    def figure(self, key: str, workload: str | None = None) -> Any:
        """Return a figure of the whole case or design, or of one of its workloads. None means no value."""


class FigureFormat(NamedTuple):
    """How to show the figure of this `key`."""

    key: str
    heading: str
    written: Callable[[Any], str] = str

    def column(self, workload: str | None = None, prefix: str = "") -> TableColumn[Any]:
        """Return the column of this figure, for items that have figures."""

        def value(item: HasFigures) -> Any:
            return item.figure(self.key, workload)

        return TableColumn(" ".join(filter(None, [prefix, workload, self.heading])), value, self.written)


def figure_formats(prices: Prices) -> dict[str, FigureFormat]:
    """Return how to show each figure that studies compare."""
    formats = [
        FigureFormat("time_s", "time", format_time),
        FigureFormat("busbw_bytes_per_s", "busbw", format_rate),
        FigureFormat("tokens_per_s", "tokens/s", "{:,.0f}".format),
        FigureFormat("cost", "network cost", prices.money),
        FigureFormat("power_w", "network power", format_power),
        FigureFormat("total_cost", "total cost", prices.money),
        FigureFormat("total_power_w", "total power", format_power),
        FigureFormat("ownership_cost", "cost to own", prices.money),
        FigureFormat("cost_per_million_tokens", "a million tokens", prices.money),
        FigureFormat("tokens_per_joule", "tokens a joule", "{:.3g}".format),
        FigureFormat("training_days", "days to train", "{:,.1f}".format),
        FigureFormat("training_cost", "cost to train", prices.money),
    ]
    return {own.key: own for own in formats}
