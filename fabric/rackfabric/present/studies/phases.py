"""A plan's choice at each value of `across` and in each phase: its figures, its bills and its cable lists."""

from collections.abc import Callable, Iterator
from pathlib import Path

from rackfabric.base.files.write import csv_text, write_text
from rackfabric.present.answer import Table
from rackfabric.present.cables import cable_files
from rackfabric.present.materials import bill_table
from rackfabric.present.studies.shared import Column, axis_columns, figure_columns, named, table_of
from rackfabric.results import Row
from rackfabric.studies.grid import columns
from rackfabric.studies.planning.plan import PlanResult
from rackfabric.studies.planning.ranking import Bills
from rackfabric.studies.planning.space import DesignSpace

_MOST_JOBS_SHOWN = 3


def ways_to_grow(space: DesignSpace, result: PlanResult, subject: Row) -> list[Row]:
    """Return the phases of a design, and of those that differ from it only in how they grow."""
    same = [axis.name for axis in space.choices if axis.name != "growth"]
    return [row for row in result.at_each if all(row[name] == subject[name] for name in same)]


def tables_at_each(space: DesignSpace, result: PlanResult, subject: Row) -> Iterator[Table]:
    known, money = figure_columns(space.study.prices), space.study.prices.money
    rows, across = (
        [row for row in result.at_each if row["number"] == subject["number"]],
        axis_columns(space.across[0]),
    )
    if not across and not rows[0]["layout"]:
        return
    jobs = [key.removesuffix("time_s") for key in rows[0] if key.endswith(".time_s")][:_MOST_JOBS_SHOWN] or [
        ""
    ]
    speeds = [
        Column(job + key, f"{job[:-1]} {known[key].heading}".strip(), known[key].written)
        for job in jobs
        for key in (("tokens_per_s", "training_days") if f"{job}tokens_per_s" in rows[0] else ("time_s",))
    ]
    shown = [*across, known["total_cost"], known["total_power_w"], *speeds, Column("layout", "layout")]
    yield table_of(
        f"At each size and load: {named(subject, space.choices)}",
        [*shown, Column("stopped_by", "stopped by")],
        rows,
    )
    if len(space.table.phases) > 1:
        growth = [
            Column("growth", "growth"),
            *across,
            Column("spend", "spent now", money),
            Column("cost", "network so far", money),
            Column("cables_moved", "cables moved", "{:,}".format),
            Column("stranded_cost", "stranded", money),
            *speeds[:1],
        ]
        yield table_of("The ways to grow", growth, ways_to_grow(space, result, subject))
        changes = [Column(key, key) for key in ("bought", "moved", "stranded")]
        yield table_of("What each phase buys, moves and strands", [*across, *changes], rows)


def _distinct_bills(bills: Bills) -> list[int]:
    """Return the values of `across` at which the bill is not as at an earlier one."""
    return [across for across, bill in enumerate(bills) if bill and bill not in bills[:across]]


def bill_tables(space: DesignSpace, subject: Row, bills: Bills) -> Iterator[Table]:
    shown = _distinct_bills(bills)
    for across, bill in enumerate(bills):
        if bill and across in shown:
            where = f", {named(columns(space.across[across]), space.across[0])}" if len(shown) > 1 else ""
            yield bill_table(bill, f"Bill of materials: {named(subject, space.choices)}{where}")


def files_at_each(
    space: DesignSpace, result: PlanResult, design: int, bills: Bills
) -> dict[str, Callable[[Path], None]]:
    """Return what writes every design's rows, and this design's cable list at each of its sizes."""
    files: dict[str, Callable[[Path], None]] = {}
    if len(bills) > 1:
        files["at-each.csv"] = lambda path: write_text(path, csv_text(result.at_each))
    shown = _distinct_bills(bills)
    for across in shown:
        cluster = space.study.cluster(space.point(design, across))
        name = f"cables-{cluster.racks}-racks.csv" if len(shown) > 1 else "cables.csv"
        files |= cable_files(
            name.replace(".", f"-{across}.") if name in files else name, cluster, space.study.prices
        )
    return files
