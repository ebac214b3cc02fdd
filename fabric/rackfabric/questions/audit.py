"""What is wrong with a real fabric, and what each kind of flaw costs."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache

from rackfabric.base.errors import NoAnswerError
from rackfabric.questions.bench import bench
from rackfabric.topology.audit import MISSING, UNEVEN, UNNAMED, Audit
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.racks import wire_site

SIZE = "16 GiB"
_COLLECTIVES = ("all-reduce", "all-to-all")
ALL = "all of these"


@dataclass(frozen=True)
class Finding:
    """A kind of flaw, and where it is.

    A cost is the share of its time that a collective on all GPUs gains from this kind alone, were the others
    mended. It is None if the collective cannot run, and for adapters that are left out.
    """

    kind: str
    count: int
    where: list[str]
    all_reduce_cost: float | None
    all_to_all_cost: float | None


def audit(cluster: Cluster) -> list[Finding] | None:
    """Return the findings for a fabric whose file has its cables, or else None."""
    site = cluster.topology.site
    if site is None or cluster.placed is None or not site.has_rates:
        return None
    checked, places = Audit(site, cluster.placed), dict[str, list[str]]()
    for kind, where in checked.flaws():
        places.setdefault(kind, []).append(where)
    costly = frozenset(places.keys() - {UNNAMED})

    @cache
    def times_s(left: frozenset[str]) -> list[float | None]:
        mended = replace(cluster, wiring=wire_site(cluster.settings, checked.mended(but=left)), faults=())
        return [_time_s(mended, collective) for collective in _COLLECTIVES]

    def costs(left: Collection[str], against: Collection[str] = ()) -> list[float | None]:
        pairs = zip(times_s(costly & set(left)), times_s(costly & set(against)), strict=True)
        return [time_s / best_s - 1 if time_s and best_s else None for time_s, best_s in pairs]

    # Missing cables make uplinks uneven, so neither is mended without the other.
    left = {MISSING: ({MISSING, UNEVEN},), UNEVEN: ({MISSING, UNEVEN}, {MISSING})}
    findings = [
        Finding(
            kind, len(where), where, *(costs(*left.get(kind, ({kind},))) if kind in costly else (None, None))
        )
        for kind, where in places.items()
    ]
    together = (
        [Finding(ALL, sum(len(places[kind]) for kind in costly), [], *costs(costly))]
        if len(costly) > 1
        else []
    )
    return findings + together


def _time_s(cluster: Cluster, collective: str) -> float | None:
    try:
        return bench(cluster, collective, SIZE)[0].time_s
    except NoAnswerError:
        return None
