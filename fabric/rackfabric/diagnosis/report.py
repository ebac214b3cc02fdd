"""The result of `diagnose`, and its sentences, tables and charts."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np

from rackfabric.base.units import format_size
from rackfabric.calibration.compare import (
    error_sentences,
    failures_table,
    left_out_notes,
    left_out_table,
    no_verdict_sentence,
)
from rackfabric.calibration.log_charts import RatedTest, shares_chart
from rackfabric.calibration.verdicts import RunFailure, collective_in_words, hosts_in_words
from rackfabric.diagnosis.next_tests import NextTest
from rackfabric.diagnosis.suspects import SEVERAL_FIT, Suspect
from rackfabric.formats.hostlist import compress_hosts, natural_order
from rackfabric.view.answer import Answer, ClusterSummary
from rackfabric.view.chart import Axis, Chart, Heatmap, Panel
from rackfabric.view.result import Result
from rackfabric.view.table import Row, Table
from rackfabric.view.words import counted, shortened

_MOST_HOSTS_DRAWN = 18  # More names would not fit across a phone.
_TABLE_NAME_WIDTH = 36


@dataclass(frozen=True)
class JudgedTest:
    """One test at its largest size. Its usual rate is that of its sound peers, or else the prediction.

    It has no `verdict` if it has neither.
    """

    source: str
    hosts: list[str]
    collective: str
    ranks: int
    groups: int
    size_bytes: int
    busbw_bytes_per_s: float | None
    expected_busbw_bytes_per_s: float | None
    share_of_usual: float
    verdict: Literal["ok", "slow", "failed"] | None
    is_explained: bool


@dataclass(frozen=True)
class Diagnosis(Result):
    """The `suspects` come likeliest first. `unread` says why each file that was not judged was left out.

    `missing` names the runs of the acceptance sheet that have no log.
    """

    suspects: list[Suspect]
    next_tests: list[NextTest]
    tests: list[JudgedTest]
    failed_runs: list[RunFailure]
    unread: list[str]
    missing: list[str]

    @property
    def passed(self) -> bool | None:
        """Short of a fault, None if no test has a verdict, or a log is `unread` or `missing`."""
        verdicts = {test.verdict for test in self.tests} - {None}
        if self.suspects or verdicts - {"ok"}:
            return False
        return True if verdicts and not (self.unread or self.missing) else None

    @property
    def rows(self) -> list[Row]:
        return [vars(test) | {"hosts": compress_hosts(test.hosts)} for test in self.tests]


def diagnosis_answer(
    diagnosis: Diagnosis,
    clusters: Sequence[ClusterSummary],
    maps: Sequence[Mapping[str, Any]],
    notes: Sequence[str],
    left_out: Sequence[str],
) -> Answer:
    left_out = [*diagnosis.unread, *left_out]
    hosts = {host for test in diagnosis.tests for host in test.hosts}
    leading = [_suspects_table(diagnosis), _next_table(diagnosis), _mending_table(diagnosis)]
    others = [failures_table(diagnosis.failed_runs), _slow_table(diagnosis), left_out_table(left_out)]
    charts = {"hosts": _matrix(diagnosis), "tests": _tests_chart(diagnosis)}
    return Answer(
        title=f"Diagnosis of {counted(len(diagnosis.tests), 'test')} on {counted(len(hosts), 'named host')}",
        finding=list(_sentences(diagnosis)),
        data={
            "passed": diagnosis.passed,
            "suspects": list(map(asdict, diagnosis.suspects)),
            "next_tests": list(map(asdict, diagnosis.next_tests)),
            "failed_runs": list(map(asdict, diagnosis.failed_runs)),
            "unread": diagnosis.unread,
            "missing": diagnosis.missing,
            "tests": [dict(vars(test)) for test in diagnosis.tests],
        },
        rows=diagnosis.rows,
        tables=[table for table in (*leading, *others) if table.rows],
        short_tables=[table for table in leading if table.rows],
        charts={name: chart for name, chart in charts.items() if chart},
        clusters=clusters,
        load_maps=maps,
        warnings=[*left_out_notes(left_out, diagnosis.missing), *dict.fromkeys(notes)],
    )


def _subject(suspect: Suspect, width: int = _TABLE_NAME_WIDTH) -> str:
    """Name a suspect. A list of names is cut to `width`."""
    if suspect.kind == "between":
        first, second = (hosts_in_words(hosts, width) for hosts in (suspect.parts, suspect.other_parts))
        return f"the path between {first} and {second}"
    if suspect.kind == "cluster":
        return "the whole cluster"
    *names, last = suspect.parts
    listed = f"{', '.join(names)} and {last}" if names else last
    if len(listed) > width:
        listed = hosts_in_words(suspect.parts, width)
    return f"one of {listed}" if suspect.is_tied else listed


def _with_rate(suspect: Suspect) -> str:
    rate = f", at {_percent(suspect.rate_left)} of its rate" if 0 < suspect.rate_left < 1 else ""
    return _subject(suspect, 60) + rate


def _sentences(diagnosis: Diagnosis) -> Iterator[str]:
    suspects, tests = diagnosis.suspects, diagnosis.tests
    bad = sum(test.verdict in ("slow", "failed") for test in tests)
    unexplained = sum(not test.is_explained for test in tests)
    if not any(test.verdict for test in tests) and not suspects:
        yield "There is no verdict: no test has a peer or a prediction to be held against. Give -t."
    elif diagnosis.passed is None:
        yield f"{no_verdict_sentence(diagnosis.unread, diagnosis.missing)} The others show no fault."
    elif diagnosis.passed:
        model = " and the model" if any(test.expected_busbw_bytes_per_s for test in tests) else ""
        unjudged = sum(test.verdict is None for test in tests)
        yield f"No fault was found: every {'judged ' if unjudged else ''}test keeps up with its peers{model}."
        if unjudged:
            yield f"There is no peer and no prediction for {counted(unjudged, 'test')}."
    for order, suspect in zip(("likeliest", "next"), suspects, strict=False):
        is_told = suspect.kind != "between" and not suspect.cause.startswith(SEVERAL_FIT)
        yield f"The {order} suspect is {_with_rate(suspect)}{f': {suspect.cause}' if is_told else ''}."
    if len(suspects) > 2:
        yield f"There are {len(suspects):,} suspects in all."
    if unexplained and not suspects:
        hosts = hosts_in_words([host for test in tests if not test.is_explained for host in test.hosts])
        yield f"No one part explains {counted(bad, 'slow or failed test')}, on {hosts}."
    elif unexplained:
        yield f"No lasting fault explains {unexplained:,} of the {counted(bad, 'slow or failed test')}."
    yield from error_sentences(diagnosis.failed_runs)
    if any(suspect.is_tied for suspect in suspects):
        yield "Only more tests can tell the tied suspects apart."
    if any(suspect.kind != "cluster" for suspect in suspects):
        yield "A fault hides lesser ones in the same tests, so test again once it is mended."


def _percent(share: float) -> str:
    return f"{share:.1%}" if 0 < share < 0.01 else f"{share:.0%}"


def _suspects_table(diagnosis: Diagnosis) -> Table:
    rows = [
        [
            _subject(s),
            s.kind,
            _percent(s.rate_left) if s.rate_left < 1 else "-",
            f"{s.confidence:.0%}",
            f"{s.tests:,}",
            s.cause,
        ]
        for s in diagnosis.suspects
    ]
    return Table(
        "Suspects", ["suspect", "kind", "rate left", "sure", "tests", "cause"], rows, optional=["kind"]
    )


def _mending_table(diagnosis: Diagnosis) -> Table:
    rows = []
    for suspect in (suspect for suspect in diagnosis.suspects if suspect.degrade and not suspect.stops_runs):
        gains = [
            "-" if gain is None else f"{1 + gain:,.2f}x"
            for gain in (suspect.all_reduce_gain, suspect.all_to_all_gain)
        ]
        worst = f"{_percent(suspect.measured_share)} of the usual rate"
        if suspect.simulated_share is not None:
            worst += f"; {_percent(suspect.simulated_share)} if simulated"
        pairs = [("--set", f"{key}={value}") for key, value in suspect.settings.items()]
        pairs += [("--degrade", f"{part}={left:g}") for part, left in suspect.degrade.items()]
        flags = shlex.join(word for pair in pairs for word in pair)
        flags += "".join(f"  # {place} is {host}" for place, host in suspect.host_names.items())
        rows.append([_subject(suspect), *gains, worst, flags])
    columns = ["suspect", "all-reduce", "all-to-all", "its slowest test", "to reproduce"]
    return Table(
        "How much faster the whole cluster would be with each mended", columns, rows, optional=columns[3:4]
    )


def _next_table(diagnosis: Diagnosis) -> Table:
    return Table("Next tests", ["purpose", "command"], [[t.purpose, t.command] for t in diagnosis.next_tests])


def _slow_table(diagnosis: Diagnosis) -> Table:
    slow = sorted(
        (test for test in diagnosis.tests if test.verdict == "slow"), key=lambda test: test.share_of_usual
    )
    rows = []
    for test in slow:
        rates = (
            f"{rate / 1e9:,.1f}" if rate else "-"
            for rate in (test.busbw_bytes_per_s, test.expected_busbw_bytes_per_s)
        )
        run = hosts_in_words(test.hosts), test.collective, format_size(test.size_bytes)
        rows.append(
            [*run, *rates, _percent(test.share_of_usual), "yes" if test.is_explained else "no", test.source]
        )
    columns = ["hosts", "test", "size", "GB/s", "predicted", "of usual", "explained", "file"]
    return Table("Slow tests", columns, rows)


def _matrix_title(diagnosis: Diagnosis) -> str:
    if not diagnosis.suspects:
        return "No host stands out"
    if (first := diagnosis.suspects[0]).kind == "between":
        return "Pairs are slow between two groups of hosts"
    return f"The likeliest suspect is {_with_rate(first)}"


def _kind(test: JudgedTest) -> str:
    collective = collective_in_words(test.collective, test.ranks // test.groups, test.groups)
    return f"{collective} on {counted(len(test.hosts), 'host')}" if test.hosts else collective


def _share(test: JudgedTest, of_prediction: bool) -> float:
    rate, expected = test.busbw_bytes_per_s, test.expected_busbw_bytes_per_s
    return rate / expected if of_prediction and rate and expected else test.share_of_usual


def _matrix(diagnosis: Diagnosis) -> Chart | None:
    """Return hosts x hosts of the worst test of each pair. A test inside one host is on the diagonal."""
    tests = [test for test in diagnosis.tests if test.verdict and 1 <= len(test.hosts) <= 2]
    first = diagnosis.suspects[0] if diagnosis.suspects else None
    groups = [first.parts, first.other_parts] if first and first.kind == "between" else []
    if first and groups:  # Only some kinds of test are heavy enough to show the split.
        shown = next(_kind(test) for test in tests if test.source == first.source and test.verdict == "slow")
        tests = [test for test in tests if _kind(test) == shown]
    worst_first = sorted(
        tests, key=lambda test: test.share_of_usual if test.verdict in ("slow", "failed") else np.inf
    )
    drawn = list(dict.fromkeys(host for test in worst_first for host in test.hosts))
    if not drawn:
        return None
    side = {host: number for number, group in enumerate(groups) for host in group}
    hosts = sorted(drawn[:_MOST_HOSTS_DRAWN], key=lambda host: (side.get(host, 2), natural_order(host)))
    index, shares = {host: n for n, host in enumerate(hosts)}, np.full((len(hosts), len(hosts)), np.nan)
    of_prediction = bool(first and first.kind == "cluster")
    for test in (test for test in tests if all(host in index for host in test.hosts)):
        row, column, share = index[test.hosts[0]], index[test.hosts[-1]], _share(test, of_prediction)
        shares[row, column] = shares[column, row] = np.fmin(shares[row, column], 100 * min(share, 1))
    names = Axis(categories=[shortened(host, 24) for host in hosts])
    unit = f"% of the {'predicted' if of_prediction else 'usual'} rate (0: failed; white: not tested)"
    part = f" ({len(hosts)} of {len(drawn):,} hosts)" if len(drawn) > len(hosts) else ""
    inches = 4.5 + 0.11 * len(hosts)
    panel = Panel("", names, names, [Heatmap(shares, unit, high=100)])
    return Chart(_matrix_title(diagnosis) + part, [panel], size_inches=(inches + 2, inches))


def _tests_chart(diagnosis: Diagnosis) -> Chart | None:
    tests = [test for test in diagnosis.tests if test.verdict in ("ok", "slow")]
    is_predicted = all(test.expected_busbw_bytes_per_s for test in tests)
    rated = [RatedTest(_kind(t), t.hosts, _share(t, is_predicted), t.verdict == "slow") for t in tests]
    return shares_chart(rated, "finished test", "predicted" if is_predicted else "usual") if rated else None
