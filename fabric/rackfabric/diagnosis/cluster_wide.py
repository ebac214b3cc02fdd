"""The suspects that all tests share: a tier that is slow everywhere, or a fault that stops every run."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import log

import numpy as np

from rackfabric.calibration.tiers import ON_NICS, ON_SCALE_UP
from rackfabric.diagnosis.inquiry import Inquiry
from rackfabric.diagnosis.known_causes import fitting_causes
from rackfabric.diagnosis.next_tests import Lead, confirming_test, rerun
from rackfabric.diagnosis.observations import Observation
from rackfabric.diagnosis.peers import Peers
from rackfabric.diagnosis.suspects import MOST_CONFIDENCE, SEVERAL_FIT, Suspect, stated_cause
from rackfabric.formats.hostlist import natural_order
from rackfabric.formats.logs import causes

# A slow cluster is judged by the model alone, which may describe other hardware than the user's.
_CONFIDENCE = 0.9


def cluster_wide_leads(inquiry: Inquiry) -> Iterator[Lead]:
    tests = inquiry.tests
    if inquiry.all_failed:
        suspect = _shared_by(tests, tests[0], 0.0, "every test failed: check the launcher and the build")
        again = [rerun(tests[0], "see why it fails", {"NCCL_DEBUG": "INFO"})] if tests[0].hosts else []
        yield Lead(suspect, tests[0], again)
    low = inquiry.slow_kinds
    for tier in (ON_SCALE_UP, ON_NICS):
        if own := [kind for kind in low if kind.tier == tier]:
            # The tests that fill the most of the tier measure it best.
            own.sort(key=lambda kind: (kind.may_be_slow_by_itself, -round(kind.filled_in_a_host, 1)))
            left = own[0].share * float(own[0].busy[tier] or 1.0)
            yield _slow_tier(inquiry, own, left)
            # A kind that this tier slows enough needs no second cause.
            low = [kind for kind in low if kind.share * kind.busy[tier] < 0.9 * left]
    unpredicted = [test for test in tests if not test.expected and not test.failure and len(test.hosts) > 1]
    if stated_cause(unpredicted) == causes.TCP:  # Without a prediction no rate shows it, but nobody wants it.
        suspect = _shared_by(unpredicted, unpredicted[0], 1.0, "")
        yield Lead(replace(suspect, cause=f"{suspect.cause}; give -t to learn its cost"), unpredicted[0], [])


def _shared_by(tests: Sequence[Observation], usual: Observation, left: float, cause: str) -> Suspect:
    hosts = sorted({host for test in tests for host in test.hosts}, key=natural_order)
    stated = stated_cause(tests)
    return Suspect(
        kind="cluster",
        parts=hosts,
        other_parts=[],
        rate_left=float(f"{left:.3g}"),
        confidence=MOST_CONFIDENCE if stated else _CONFIDENCE,
        cause=f"{stated}, as the logs state" if stated else cause,
        tests=len(tests),
        source=usual.source,
        measured_share=float(f"{usual.rate / usual.expected:.3g}") if usual.expected else left,
    )


def _slow_tier(inquiry: Inquiry, low: Sequence[Peers], left: float) -> Lead:
    tests, fleet = [test for kind in low for test in kind.tests], inquiry.fleet
    usual = low[0].tests[int(np.abs(low[0].log_shares - log(low[0].share)).argmin())]
    system = usual.setup.system if usual.setup else fleet.system
    known = fitting_causes(low, left, inquiry.kinds, fleet.settings(system) if system else None)
    cause = f"{SEVERAL_FIT if len(known) > 1 else ''}{'; '.join(one.cause for one in known)}"
    suspect = _shared_by(tests, usual, left, cause)
    if system and (tiers := fleet.modelled_tiers):
        tier = "nic" if low[0].tier == ON_NICS else "link"
        parts = f"{tiers.cluster.settings.domain_noun}*/gpu*/{tier}*"
        suspect = replace(suspect, degrade={parts: suspect.rate_left})
    if len(suspect.parts) == 1:
        suspect = replace(suspect, kind="host", degrade=suspect.degrade if len(fleet.hosts) == 1 else {})
    return Lead(suspect, usual, [confirming_test(one, usual) for one in known if suspect.cause == cause])
