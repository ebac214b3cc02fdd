"""Read a table of measured collective times, such as the published sweeps."""

from functools import cache
from pathlib import Path

import numpy as np

from rackfabric.base import limits
from rackfabric.base.arrays import Bools
from rackfabric.base.errors import InputError, choose, collecting_notes
from rackfabric.base.files.table import CsvTable, read_table
from rackfabric.calibration.sweeps import MeasuredSweep, Setup, is_scored
from rackfabric.collectives.names import COLLECTIVES
from rackfabric.formats.logs.environment import forced_in
from rackfabric.topology.software import library_version
from rackfabric.topology.transports import TRANSPORTS

PUBLISHED = Path(__file__).parent / "data" / "sweeps.csv"
_SOURCES = PUBLISHED.with_name("sources.csv")
_NIC_RATE = "scale_out_gbps_per_gpu"
_SWEEP_COLUMNS = {  # Each has the other names by which a table may call it.
    "sweep_id": ("sweep",),
    "system": ("topology", "preset"),
    "domains": ("racks", "nodes"),
    "ranks": (),
    _NIC_RATE: (),
    "collective": (),
    "bytes": ("size", "size_bytes"),
    "time_us": ("time_µs",),
    "forced_env": (),
    "transport": (),
    "library_version": (),
}


def read_sweeps(path: str | Path = PUBLISHED) -> list[MeasuredSweep]:
    """Return a table's rows grouped by sweep and set-up, in order of first appearance."""
    table = read_table(
        path, _SWEEP_COLUMNS, optional=(_NIC_RATE, "forced_env", "transport", "library_version")
    )
    if len(table) > limits.MAX_MEASUREMENTS:
        raise InputError(f"{path}: {len(table):,} rows; the limit is {limits.MAX_MEASUREMENTS:,}. Split it.")
    size_bytes, time_us = table.sizes("bytes"), table.numbers("time_us")
    domains, ranks = table.integers("domains"), table.integers("ranks")
    gbps = table.numbers(_NIC_RATE, empty=0.0)
    names, systems = table.text("sweep_id"), table.text("system")
    _require(table, "sweep_id", np.array(names) != "", "name the sweep")
    _require(table, "system", np.array(systems) != "", "name a preset or a topology file")
    collectives = table.parsed("collective", _collective).tolist()
    transports = table.parsed(
        "transport", lambda cell: cell and choose("transport", cell, TRANSPORTS)
    ).tolist()
    versions = table.parsed("library_version", lambda cell: cell and library_version(cell)).tolist()
    scored = is_scored(np.array(collectives), ranks, size_bytes)
    _require(table, "time_us", (time_us > 0) | (~scored & (time_us == 0)), "give a time above zero")
    _require(table, "domains", domains >= 1, "give 1 or more")
    _require(table, "ranks", ranks >= domains, "give at least one for each domain")
    needs_no_rate = (np.array(table.text(_NIC_RATE)) == "") | (domains == 1)
    _require(table, _NIC_RATE, (gbps > 0) | needs_no_rate, "give a rate above zero, or nothing")
    if not scored.any():
        raise InputError(
            f"{path}: every size is zero or on one rank, so there is nothing to score. Add other rows."
        )

    forced = list(map(cache(forced_in), table.text("forced_env")))
    rows_of_sweep: dict[tuple[str, Setup], list[int]] = {}
    for row, collective in enumerate(collectives):
        rate = float(gbps[row]) if domains[row] > 1 and gbps[row] else None
        setup = Setup(
            systems[row],
            int(domains[row]),
            int(ranks[row]),
            collective,
            rate,
            forced=forced[row],
            transport=transports[row],
            library_version=versions[row],
        )
        rows_of_sweep.setdefault((names[row], setup), []).append(row)
    return [
        MeasuredSweep(table.where(rows[0]), setup, size_bytes[rows], time_us[rows] / 1e6, name, tuple(rows))
        for (name, setup), rows in rows_of_sweep.items()
    ]


def publishers() -> dict[str, str]:
    """Return who published each sweep of the shipped table."""
    return _about_sweeps("publisher")


def sick_sweeps() -> dict[str, str]:
    """Return the shipped sweeps that other measurements show to be sick, each with that evidence."""
    return {name: reason for name, reason in _about_sweeps("sick").items() if reason}


def _about_sweeps(column: str) -> dict[str, str]:
    with collecting_notes():  # The file has more columns, which need no note that they are unused.
        table = read_table(_SOURCES, {"sweep_id": (), column: ()})
    return dict(zip(table.text("sweep_id"), table.text(column), strict=True))


def _collective(cell: str) -> str:
    return choose("collective", cell.lower().removesuffix("_perf"), COLLECTIVES)


def _require(table: CsvTable, column: str, is_valid: Bools, advice: str) -> None:
    if not is_valid.all():
        row = int(np.argmin(is_valid))
        raise InputError(f"{table.where(row, column)}: {advice}, not {table.text(column)[row][:40]!r}.")
