"""The result of `acceptance`, and its sentences, tables and chart."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np

from rackfabric.base.units import format_size
from rackfabric.diagnosis.rounds import Round
from rackfabric.questions.cluster_summary import summary_of, where
from rackfabric.topology.cluster import Cluster
from rackfabric.view.answer import Answer
from rackfabric.view.chart import Axis, Bars, Chart, Panel, Points
from rackfabric.view.detail import Detail
from rackfabric.view.result import Result
from rackfabric.view.style import BLACK
from rackfabric.view.table import Row, Table
from rackfabric.view.words import counted

_SCRIPT = "acceptance.sh"


@dataclass(frozen=True)
class AcceptanceTest:
    """`runs` that go at once, each on `hosts` hosts in `racks` domains. Each must reach the least bandwidth.

    A run has `groups` groups of `ranks` ranks, and prints the bus bandwidth of its slowest. `command` starts
    one run. `job` is all the runs as a scenario's job, whose time is that of the slowest group. `assumes` has
    the settings and the environment on which the figures rest.
    """

    name: str
    tier: str
    scale: str
    runs: int
    racks: int
    hosts: int
    groups: int
    ranks: int
    collective: str
    size_bytes: int
    expected_busbw_bytes_per_s: float
    least_busbw_bytes_per_s: float
    detects: str
    assumes: str
    command: str
    job: dict[str, Any]


@dataclass(frozen=True)
class Acceptance(Result):
    """The tests, from the scale-up links up to the whole cluster, and the shell `script` that runs them."""

    tests: list[AcceptanceTest]
    script: str

    @property
    def rows(self) -> list[Row]:
        return [{key: value for key, value in vars(test).items() if key != "job"} for test in self.tests]


def sheet_answer(sheet: Acceptance, rounds: Sequence[Round], cluster: Cluster, detail: Detail) -> Answer:
    """`rounds` has the round of each of the sheet's tests."""
    tests, stages = sheet.tests, len(list(groupby(one.stage for one in rounds)))
    finding = [
        f"Run {counted(sum(test.runs for test in tests), 'test')} in {counted(stages, 'round')}; each "
        "must reach its least bus bandwidth.",
        f"{'The folder holds' if detail.files else '--out writes'} {_SCRIPT}, which runs them with Slurm or "
        "mpirun.",
        "Give its logs to `rackfabric compare` or `diagnose`, with the options that describe this cluster.",
        *_names_explained(rounds),
    ]
    if (assumptions := _assumptions_table(tests)).rows:  # A screen has room for them only as a sentence.
        finding.append(f"The figures assume {'; '.join(setting for setting, _ in assumptions.rows)}.")
    merged = _with_equal_parts_merged(tests, rounds)
    rates = Table(
        "Bus bandwidth, in GB/s",
        ["round", "runs", "expected", "least", "detects"],
        [[test.name, f"{test.runs:,}", *_figures(test)] for test in merged],
    )
    return Answer(
        title=f"Acceptance tests for {where(cluster)}",
        finding=finding,
        data={"tests": list(map(asdict, tests))},
        rows=sheet.rows,
        tables=[rates, assumptions, _commands_table(tests)],
        charts={"acceptance": _chart(merged)},
        files={_SCRIPT: sheet.script} if detail.files else {},
        clusters=[summary_of(cluster, detail)],
    )


def _names_explained(rounds: Sequence[Round]) -> Iterator[str]:
    yield "A round is named for the tier that it tests."
    if any(one.tier in ("nic", "spine") for one in rounds):
        yield "Its -1 and -2 pair the same hosts or leaves with different partners."
    if sized := next((one for one in rounds if one.suffix), None):
        yield f"Where its runs differ in size, {sized.suffix} names those on {len(sized.runs[0]):,} GPUs."
    if any(one.part for one in rounds):
        yield "Its parts run in turn, since together they would slow one another."


def _figures(test: AcceptanceTest) -> list[str]:
    rates = test.expected_busbw_bytes_per_s, test.least_busbw_bytes_per_s
    return [*(f"{rate / 1e9:,.1f}" for rate in rates), test.detects]


def _with_equal_parts_merged(
    tests: Sequence[AcceptanceTest], rounds: Sequence[Round]
) -> list[AcceptanceTest]:
    """Return one test for a round's consecutive parts that read the same, such as "nics-1-part-1 to 8"."""
    merged = []
    pairs = zip(tests, rounds, strict=True)
    for _, equal in groupby(pairs, lambda pair: (pair[1].base_name, pair[1].suffix, _figures(pair[0]))):
        own, parts = zip(*equal, strict=True)
        name = f"{own[0].name} to {parts[-1].part}" if len(own) > 1 else own[0].name
        merged.append(replace(own[0], name=name, runs=sum(test.runs for test in own)))
    return merged


def _assumptions_table(tests: Sequence[AcceptanceTest]) -> Table:
    tiers_of = dict[str, list[str]]()
    for test in tests:
        for assumption in filter(None, test.assumes.split("; ")):
            tiers_of.setdefault(assumption, []).append(test.tier)
    rows = [[text, ", ".join(dict.fromkeys(tiers))] for text, tiers in tiers_of.items()]
    return Table("What the figures assume", ["setting", "tiers"], rows)


def _commands_table(tests: Sequence[AcceptanceTest]) -> Table:
    rows = []
    for test in tests:
        counts = (f"{count:,}" for count in (test.hosts, test.groups, test.ranks))
        rows.append([test.name, test.collective, format_size(test.size_bytes), *counts, test.command])
    columns = ["round", "collective", "size", "hosts", "groups", "ranks", "command"]
    return Table("One run of each round, with its hosts in the file `hosts`", columns, rows)


def _chart(tests: Sequence[AcceptanceTest]) -> Chart:
    """Return each test's least bus bandwidth as a bar, and its expected one as a marker."""
    positions = list(range(len(tests)))
    expected = np.array([test.expected_busbw_bytes_per_s / 1e9 for test in tests])
    least = np.array([test.least_busbw_bytes_per_s / 1e9 for test in tests])
    bars = Bars("least", positions, least, thickness=0.7)
    markers = Points("expected", expected, positions, colour=BLACK, marker="diamond")
    names = Axis(categories=[test.name for test in tests])
    panel = Panel("", Axis("bus bandwidth (GB/s)"), names, [bars, markers])
    shares = dict.fromkeys(f"{share:.0%}" for share in ((least / expected).min(), (least / expected).max()))
    title = f"Each round must reach {' to '.join(shares)} of its expected bandwidth"
    return Chart(title, [panel], size_inches=(7, 1.6 + 0.3 * len(tests)))
