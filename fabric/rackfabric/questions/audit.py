"""What is wrong with a real fabric, and what each kind of flaw costs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from rackfabric.base.errors import NoAnswerError
from rackfabric.base.units import format_size
from rackfabric.engine.planning.planner import Planner
from rackfabric.questions.curves import time_alone_s
from rackfabric.topology.audit import MISSING, UNEVEN, UNNAMED, Audit
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.racks import wire_site
from rackfabric.view.table import Table

_SIZE_BYTES = 16.0 * 2**30
_COLLECTIVES = ("all-reduce", "all-to-all")


@dataclass(frozen=True)
class AuditFinding:
    """A kind of flaw, and where it is.

    A cost is the share by which this kind slows a collective on all GPUs, with the other kinds repaired.
    It is None if the collective cannot run, and for adapters that are left out.
    """

    kind: str
    count: int
    where: list[str]
    all_reduce_cost: float | None
    all_to_all_cost: float | None


def audit(cluster: Cluster) -> list[AuditFinding] | None:
    """Return the findings for a fabric whose file has its cables, or else None."""
    site = cluster.topology.site
    if site is None or cluster.placed is None or not site.has_rates:
        return None
    audited, places = Audit(site, cluster.placed), defaultdict[str, list[str]](list)
    for kind, where in audited.flaws():
        places[kind].append(where)
    costly = frozenset(places.keys() - {UNNAMED})

    @cache
    def times_s(flaws: frozenset[str]) -> list[float | None]:
        wiring = wire_site(cluster.settings, audited.repaired(keep=flaws))
        planner = Planner(replace(cluster, wiring=wiring, faults=()))
        return [_time_s(planner, collective) for collective in _COLLECTIVES]

    def costs(flaws: frozenset[str], baseline: frozenset[str] = frozenset()) -> list[float | None]:
        pairs = zip(times_s(flaws), times_s(baseline), strict=True)
        return [time_s / baseline_s - 1 if time_s and baseline_s else None for time_s, baseline_s in pairs]

    def costs_of(kind: str) -> list[float | None]:
        if kind == UNNAMED:
            return [None, None]
        # Missing cables make uplinks uneven, so neither can be repaired without the other.
        flaws = costly & ({MISSING, UNEVEN} if kind in (MISSING, UNEVEN) else {kind})
        return costs(flaws, flaws - {UNEVEN}) if kind == UNEVEN else costs(flaws)

    findings = [AuditFinding(kind, len(where), where, *costs_of(kind)) for kind, where in places.items()]
    if len(costly) > 1:
        count = sum(len(places[kind]) for kind in costly)
        findings.append(AuditFinding("all of these", count, [], *costs(costly)))
    return findings


def _time_s(planner: Planner, collective: str) -> float | None:
    try:
        return time_alone_s(planner, collective, _SIZE_BYTES, "auto", planner.cluster.spread_ranks())
    except NoAnswerError:
        return None


def audit_in_words(findings: Sequence[AuditFinding]) -> str:
    flaws = [f"{finding.count:,} {finding.kind}" for finding in findings if finding.where]
    return f"The fabric has {', '.join(flaws) or 'no missing, slow or stray cable'}."


def audit_table(findings: Sequence[AuditFinding]) -> Table:
    def cost(share: float | None, kind: str) -> str:
        if share is None:
            return "left out" if kind == UNNAMED else "cannot run"
        return f"{share:+z.1%}"

    rows = [
        [
            finding.kind,
            f"{finding.count:,}",
            cost(finding.all_reduce_cost, finding.kind),
            cost(finding.all_to_all_cost, finding.kind),
            finding.where[0] if finding.where else "",
        ]
        for finding in findings
    ]
    title = f"The fabric's flaws, and the time that each kind adds at {format_size(_SIZE_BYTES)}"
    return Table(title, ["flaw", "count", "all-reduce", "all-to-all", "such as"], rows)
