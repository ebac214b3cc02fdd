"""Read all that was measured: logs, folders of them, perftest's output, and plain tables of results."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from rackfabric.base import limits, progress
from rackfabric.base.errors import InputError, choose, located
from rackfabric.base.files.grid import read_numbers
from rackfabric.base.files.table import CsvTable, find_header, parse_table
from rackfabric.base.units import parse_number
from rackfabric.collectives.catalog import bus_factor
from rackfabric.formats.hostlist import expand_hosts, natural_order
from rackfabric.formats.logs import FailedRun, Participants, Sweep, log_text, parse_log
from rackfabric.formats.logs.perftest import PerftestRun, parse_perftest
from rackfabric.formats.logs.run import COLLECTIVES, LoggedGpu, collective_of
from rackfabric.formats.logs.stamp import RUN_MARK, SheetTally
from rackfabric.view.words import counted

Logs = str | Path | Iterable[str | Path]

_BUSBW = "busbw_gbytes_per_s"
_NO_RESULT = ("", "-", "nan", "n/a", "fail", "failed", "timeout")
_COLUMNS = {
    "hosts": ("host", "nodes", "nodelist", "hostlist"),
    "collective": ("test",),
    "ranks": ("gpus",),
    "gpus_per_host": ("gpus_per_node", "G"),
    "size": ("bytes", "size_bytes", "max_bytes"),
    _BUSBW: ("busbw", "busbw_gb_s", "bus_bandwidth", "peak_busbw_gb_s"),
}


@dataclass
class Evidence:
    """All the runs in the files at `paths`.

    `unread` says why a whole file could not be used, and `left_out` why a run in another file could not.
    `missing` names the runs of the acceptance sheet that have no log, if some others have one.
    """

    sweeps: list[Sweep] = field(default_factory=list)
    failed: list[FailedRun] = field(default_factory=list)
    perftests: list[PerftestRun] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    paths: list[Path] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)

    @property
    def participants(self) -> list[Participants]:
        return [run.participants for run in self.sweeps] + [run.participants for run in self.failed]


def read_evidence(
    logs: Logs, collective: str | None = None, ranks: int | None = None, nodes: int | None = None
) -> Evidence:
    """Read every file. One that cannot be read is listed, unless that leaves nothing."""
    paths = list(_files(logs))
    evidence, rows, tally = Evidence(paths=paths), 0, SheetTally()
    for done, path in enumerate(paths):
        progress.report("reading logs", done, len(paths))
        before = len(evidence.sweeps)
        try:
            text = log_text(path)
            with located(str(path)):
                tally.read(text)
            if perftests := parse_perftest(text, path):
                evidence.perftests += perftests
            elif table := _table(text, path):
                _add_table(table, evidence)
            else:
                contents = parse_log(text, path, collective=collective, ranks=ranks, nodes=nodes)
                evidence.sweeps += contents.sweeps
                evidence.failed += contents.failed
                evidence.left_out += contents.left_out
        except InputError as error:
            evidence.unread.append(str(error))
        rows += sum(len(sweep.time_s) for sweep in evidence.sweeps[before:])
        if rows > limits.MAX_TABLE_ROWS:
            raise InputError(f"{path}: the logs have over {limits.MAX_TABLE_ROWS:,} rows. Give fewer.")
    if not (evidence.sweeps or evidence.failed or evidence.perftests):
        raise InputError(next(iter(evidence.unread), "give at least one log of nccl-tests or rccl-tests."))
    evidence.missing = tally.missing
    return evidence


def _files(logs: Logs) -> Iterator[Path]:
    """Yield each file once. A folder stands for all the files under it that are not hidden."""
    seen: set[Path] = set()
    for given in map(Path, [logs] if isinstance(logs, str | Path) else logs):
        if not given.exists():
            raise InputError(f"{given}: no such file. Check the path.")
        found = [given]
        if given.is_dir():
            inside = (path for path in given.rglob("*") if path.is_file())
            visible = (path for path in inside if not any(p[0] == "." for p in path.relative_to(given).parts))
            if not (found := sorted(visible, key=lambda path: natural_order(str(path)))):
                raise InputError(f"{given}: the folder has no files. Name the folder of the logs.")
        for path in found:
            if path.absolute() not in seen:
                seen.add(path.absolute())
                yield path


def _table(text: str, path: Path) -> CsvTable | None:
    start = text[:20_000].lower()
    # In the tests' own output "nodes" is a count, and "hosts" may be the launcher's word.
    if RUN_MARK in start or "#wrong" in start or ("algbw" in start and "hosts" not in start):
        return None
    header = find_header(text, path, _COLUMNS)
    if header is None or "hosts" not in header.positions or len(header.positions) < 3:
        if path.suffix.lower() == ".csv" and "busbw" in start and "time" not in start:
            raise InputError(
                f"{path}: a table of tests needs the columns hosts, collective, ranks, size and {_BUSBW}."
            )
        return None
    optional = ["ranks"] if "gpus_per_host" in header.positions else ["gpus_per_host"]
    return parse_table(text, path, header, _COLUMNS, optional)


def _add_table(table: CsvTable, evidence: Evidence) -> None:
    cells = ["0" if cell.lower() in _NO_RESULT else cell for cell in table.text(_BUSBW)]
    rates = (read_numbers(cells, parse_number, table.grid, partial(table.where, name=_BUSBW)) * 1e9).tolist()
    sizes_bytes = table.sizes("size").tolist()
    counts = table.integers("ranks" if "ranks" in table else "gpus_per_host").tolist()
    sweeps, failed, ranks_in_all = [], [], 0
    for row, (listed, test) in enumerate(zip(table.text("hosts"), table.text("collective"), strict=True)):
        with located(where := table.where(row)):
            hosts = list(dict.fromkeys(expand_hosts(listed)))
            collective = collective_of(test) or choose("collective", test, COLLECTIVES)
            ranks = counts[row] if "ranks" in table else counts[row] * len(hosts)
            if not hosts or ranks < 2 or ranks % len(hosts):
                raise InputError(
                    f"{counted(ranks, 'rank')} cannot be spread evenly over {counted(len(hosts), 'host')}. "
                    "Give the hosts as Slurm lists them, and the ranks of all of them together, at least 2."
                )
            if (ranks_in_all := ranks_in_all + ranks) > limits.MAX_NAMED_RANKS:
                raise InputError(f"the tests have more ranks than the limit of {limits.MAX_NAMED_RANKS:,}.")
            if sizes_bytes[row] <= 0 or rates[row] < 0:
                raise InputError("the size must be above 0, and the bandwidth not below. Correct the row.")
        gpus = Participants(tuple(LoggedGpu(host, n) for host in hosts for n in range(ranks // len(hosts))))
        if rates[row]:
            size_bytes = np.array([sizes_bytes[row]])
            time_s = size_bytes * bus_factor(collective, ranks) / rates[row]
            sweeps.append(
                Sweep(collective, ranks, len(hosts), None, size_bytes, time_s, where, participants=gpus)
            )
        else:
            failed.append(FailedRun(where, collective, "gave no result", gpus))
    evidence.sweeps += sweeps
    evidence.failed += failed
