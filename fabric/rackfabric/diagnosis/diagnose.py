"""`diagnose`: the simulator run backwards, from bad tests to the fewest faults that explain them."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Unpack

import numpy as np

from rackfabric.base import progress
from rackfabric.base.errors import RackfabricError
from rackfabric.base.options import takes_options
from rackfabric.calibration.evidence import Evidence, Logs, read_evidence
from rackfabric.calibration.fleet import Fleet
from rackfabric.calibration.tiers import ON_NICS
from rackfabric.calibration.verdicts import FEW_CHANNELS, RunFailure
from rackfabric.diagnosis.cluster_wide import cluster_wide_leads
from rackfabric.diagnosis.inquiry import Inquiry
from rackfabric.diagnosis.next_tests import Lead, each_command_once, rerun, separating_tests
from rackfabric.diagnosis.observations import observe
from rackfabric.diagnosis.options import DiagnoseOptions
from rackfabric.diagnosis.report import Diagnosis, JudgedTest, diagnosis_answer
from rackfabric.diagnosis.reproduce import FaultSimulator
from rackfabric.diagnosis.suspects import distinct_options, suspect_of
from rackfabric.view.detail import Detail
from rackfabric.view.result import with_answer

_MOST_SIMULATED, _MOST_FOLLOWED, _MOST_RERUN = 5, 10, 3
_FAR_FASTER = 1.3  # times the predicted rate
_SURELY_SOUND = 0.93  # of the usual rate, for a host to serve as a partner in further tests


@takes_options
def diagnose(logs: Logs, topology: str | Path | None = None, **options: Unpack[DiagnoseOptions]) -> Diagnosis:
    """Return the fewest faults that explain a cluster's slow and failed tests, the likeliest first.

    Parameters
    ----------
    logs
        Files or folders: the output of nccl-tests, rccl-tests or perftest, or a CSV with the columns
        `hosts`, `collective`, `ranks`, `size` and `busbw_gbytes_per_s`.
    topology
        A preset's name or a file. By default that of the GPU that the logs name. With neither, the tests are
        held only against one another.
    **options
        Those of `load_cluster`, and `collective`.

    Examples
    --------
    >>> rates = {"n[1-2]": 180, "n[2-3]": 361, "n[3-4]": 358, "n[1,4]": 181}
    >>> rows = [f'"{hosts}",all-gather,16,4GiB,{rate}' for hosts, rate in rates.items()]
    >>> header = "hosts,collective,ranks,size,busbw_gbytes_per_s"
    >>> _ = Path("pairs.csv").write_text("\\n".join([header, *rows]))
    >>> [(suspect.parts, round(suspect.rate_left, 1)) for suspect in diagnose("pairs.csv", "h100").suspects]
    [(['n1'], 0.5)]
    """
    return diagnose_logs(logs, topology, options, Detail())


def diagnose_logs(
    logs: Logs, topology: str | Path | None, given: Mapping[str, Any], detail: Detail
) -> Diagnosis:
    """Do what `diagnose` does, with the `detail` that a command asks for."""
    evidence = read_evidence(logs, given.get("collective"))
    fleet = Fleet(evidence, topology, given, given.get("racks"), needs_wiring=True)
    return diagnose_evidence(evidence, fleet, detail)


def diagnose_evidence(evidence: Evidence, fleet: Fleet, detail: Detail, simulates: bool = True) -> Diagnosis:
    notes = list(fleet.notes)
    tests, simulator = observe(evidence, fleet, notes), FaultSimulator(fleet)
    inquiry = Inquiry(tests, fleet)
    leads = sorted(
        [*_leads(inquiry), *cluster_wide_leads(inquiry)], key=lambda lead: -lead.suspect.confidence
    )
    suspects = [lead.suspect for lead in leads]
    for number, lead in enumerate(leads[: _MOST_SIMULATED if simulates else 0]):
        progress.report("simulating suspects", number, min(len(leads), _MOST_SIMULATED))
        with suppress(RackfabricError):  # The figures stay None if the fault leaves nothing to time.
            suspects[number] = simulator.simulated(lead.suspect, lead.worst)

    next_tests = [test for lead in leads[:_MOST_FOLLOWED] for test in lead.next_tests]
    unexplained = sorted(np.flatnonzero(inquiry.is_unexplained).tolist(), key=inquiry.shares.item)
    for test in [tests[row] for row in unexplained if tests[row].hosts][:_MOST_RERUN]:
        next_tests.append(rerun(test, "run it again: no lasting fault explains it"))
    if any(kind.tests[0].name == "send-recv" and kind.tier == ON_NICS for kind in inquiry.slow_by_library):
        notes.insert(0, FEW_CHANNELS)
    if any(
        kind.is_predicted and kind.share > _FAR_FASTER and kind.tests[0].size_bytes >= 2**30
        for kind in inquiry.kinds
    ):
        notes.insert(0, "Some large tests are far faster than predicted. Check -t and --set.")
    if not any(test.expected for test in tests) and not fleet.system:
        notes.insert(0, "No log names a known GPU, so the tests are held only against one another. Give -t.")
    diagnosis = Diagnosis(
        suspects=suspects,
        next_tests=each_command_once(next_tests),
        tests=list(_judged(inquiry)),
        failed_runs=[RunFailure(t.source, t.hosts, t.name, t.failure, t.error) for t in tests if t.failure],
        unread=evidence.unread,
        missing=evidence.missing,
    )
    shows_faults = any(suspect.degrade and not suspect.stops_runs for suspect in suspects)
    if not fleet.tiers and shows_faults and (tiers := fleet.modelled_tiers):
        size_flag = "--nodes" if tiers.cluster.settings.domain_noun == "server" else "--racks"
        flags = f"-t {tiers.cluster.name} {size_flag} {tiers.cluster.racks}"
        notes.insert(0, f"Gains and --degrade are for {flags}, with the hosts in the order of their names.")
    maps = simulator.load_maps(suspects) if detail.files else []
    return with_answer(
        diagnosis, diagnosis_answer(diagnosis, simulator.summaries(detail), maps, notes, evidence.left_out)
    )


def _leads(inquiry: Inquiry) -> list[Lead]:
    """Return a lead for each finding, the best supported first. Findings of the same part are merged."""
    tests, shares = inquiry.tests, inquiry.shares
    blamed = {option.part.host for finding in inquiry.findings for option in finding.options}
    sound = (
        test
        for test, share in zip(tests, shares, strict=True)
        if share > _SURELY_SOUND and test.busy[ON_NICS].any()
    )
    sound_hosts = list(dict.fromkeys(host for test in sound for host in test.hosts if host not in blamed))
    leads: dict[tuple[str, ...], Lead] = {}
    for finding in sorted(inquiry.findings, key=lambda finding: -finding.options[0].score):
        row = int(finding.rows[shares[finding.rows].argmin()])
        suspect = suspect_of(finding, tests, inquiry.fleet)
        suspect = replace(suspect, source=tests[row].source, measured_share=round(shares.item(row), 3))
        if earlier := leads.get(key := (*suspect.parts, "", *suspect.other_parts)):
            cause = "; ".join(dict.fromkeys((earlier.suspect.cause, suspect.cause)))
            merged = replace(earlier.suspect, tests=earlier.suspect.tests + suspect.tests, cause=cause)
            leads[key] = earlier._replace(suspect=merged)
        else:
            more = separating_tests(
                suspect, distinct_options(finding), tests[row], sound_hosts, inquiry.fleet
            )
            leads[key] = Lead(suspect, tests[row], list(more))
    return list(leads.values())


def _judged(inquiry: Inquiry) -> Iterator[JudgedTest]:
    is_slow, is_judged = inquiry.is_slow, inquiry.is_judged
    for row, test in enumerate(inquiry.tests):
        groups = max(len(test.groups), 1)
        verdict: Literal["ok", "slow"] | None = "slow" if is_slow[row] else "ok" if is_judged[row] else None
        yield JudgedTest(
            source=test.source,
            hosts=test.hosts,
            collective=test.name,
            ranks=test.sweep.ranks * groups if test.sweep else len(test.slots),
            groups=groups,
            size_bytes=int(test.size_bytes),
            busbw_bytes_per_s=test.rate or None,
            expected_busbw_bytes_per_s=test.expected or None,
            share_of_usual=inquiry.shares.item(row),
            verdict="failed" if test.failure else verdict,
            is_explained=not inquiry.is_unexplained[row],
        )
