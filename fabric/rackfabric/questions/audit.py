"""Find the flaws of a real fabric, and what each kind costs compared with the repaired fabric."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import cycle, islice, product
from pathlib import Path
from typing import TypeVar

from rackfabric.base.errors import InputError, NoAnswerError
from rackfabric.base.units import format_size, quoted
from rackfabric.engine.planning.planner import Planner
from rackfabric.formats.fabrics import read_site
from rackfabric.formats.fabrics.site import Cable, Site
from rackfabric.formats.hostlist import natural_order
from rackfabric.questions.curves import time_alone_s
from rackfabric.topology.cluster import Cluster, load_cluster
from rackfabric.topology.racks import wire_site
from rackfabric.topology.site import PlacedSite, completed, most_common
from rackfabric.view.table import Table

_K = TypeVar("_K")
_V = TypeVar("_V")
_MISSING, _SLOW, _SHORT = "missing cables", "slow or narrow links", "hosts short of adapters"
_WRONG_RAIL = "adapters on the wrong rail"
_UNEVEN = "leaves with fewer uplinks"
_UNNAMED = "adapters with no host name"
_OFF_PLAN = (
    "planned cables that are missing",
    "cables on the wrong switch",
    "cables that are not in the plan",
    "cables slower than planned",
)
_LEAST_CABLED = 0.5  # If this share of the switch pairs between two tiers is cabled, all are meant to be.
_LEAST_ON_RAIL = 0.7  # If this share of the adapters is on its rail, the fabric is meant to have rails.


class _Auditor:
    """Finds flaws by comparing each part with what is usual in the same fabric."""

    def __init__(self, site: Site, placed: PlacedSite) -> None:
        self._site, self._placed = site, placed
        level = placed.level
        self._trunks = [
            c if level[c.start] <= level[c.switch] else c._replace(start=c.switch, switch=c.start)
            for c in placed.trunks
        ]
        rates = _grouped((self._tier(c), c.rate_bytes_per_s) for c in (*placed.adapters, *self._trunks))
        self._rates = {tier: most_common(own) for tier, own in rates.items()}
        self._missing = list(self._missing_cables())
        self._wrong_rail = self._on_the_wrong_rail()

    def _tier(self, cable: Cable) -> int:
        """Return the level of a cable's lower end, which is -1 for a host."""
        return -1 if cable.start in self._placed.slots else self._placed.level[cable.start]

    def flaws(self) -> dict[str, list[str]]:
        """Return the places of each kind of flaw that the fabric has."""
        slow = []
        for cable in (*self._placed.adapters, *self._trunks):
            if cable.rate_bytes_per_s < self._rates[self._tier(cable)]:
                lanes = f", {cable.lanes}x" if cable.lanes else ""
                gbps = cable.rate_bytes_per_s * 8 / 1e9
                slow.append(f"{cable.start}->{cable.switch} ({gbps:g} Gb/s{lanes})")
        adapters = {host: sum(map(bool, slots)) for host, slots in self._placed.slots.items()}
        usual = most_common(adapters.values())
        # A part-filled tray has fewer slots for adapters.
        due = {host: min(usual, len(slots)) for host, slots in self._placed.slots.items()}
        fewer_uplinks = Counter(cable.start for cable in self._missing_uplinks(self._trunks))
        places = {
            _MISSING: [f"{cable.start}->{cable.switch}" for cable in self._missing],
            _SLOW: slow,
            _SHORT: [f"{host} ({n} of {due[host]})" for host, n in adapters.items() if n < due[host]],
            _WRONG_RAIL: [f"{cable.start}/{cable.adapter}" for cable in self._wrong_rail],
            _UNEVEN: [f"{leaf} ({count} fewer)" for leaf, count in fewer_uplinks.items()],
            _UNNAMED: [f"{cable.start} on {cable.switch}" for cable in self._site.unnamed],
        }
        return {kind: where for kind, where in places.items() if where}

    def _missing_cables(self) -> Iterator[Cable]:
        """Yield the cables that are missing between two tiers that are otherwise fully connected."""
        import networkx as nx

        level = self._placed.level
        upward = (cable for cable in self._trunks if level[cable.start] < level[cable.switch])
        for tier, cables in _grouped((level[cable.start], cable) for cable in upward).items():
            counts = Counter(cable[:2] for cable in cables)
            for pod in nx.connected_components(nx.Graph(list(counts))):
                lower = sorted(name for name in pod if level[name] == tier)
                upper = sorted(pod.difference(lower))
                present = [counts[pair] for pair in product(lower, upper) if counts[pair]]
                if len(present) < _LEAST_CABLED * len(lower) * len(upper):
                    continue
                # A leaf may spread its cables unevenly on purpose, so only a low total counts as missing.
                totals = {first: sum(counts[first, second] for second in upper) for first in lower}
                per_pair, usual_total = most_common(present), most_common(totals.values())
                for first in (name for name in lower if totals[name] < usual_total):
                    spines = [s for s in upper for _ in range(per_pair - counts[first, s])]
                    for spine in spines[: usual_total - totals[first]]:
                        yield Cable(first, spine, self._rates[tier])

    def _missing_uplinks(self, trunks: Sequence[Cable]) -> Iterator[Cable]:
        """Yield the cables that would bring each leaf up to the usual number, on the spines that it has."""
        uplinks = _grouped((cable.start, cable) for cable in trunks if self._placed.level[cable.start] == 0)
        for own in uplinks.values():
            yield from islice(cycle(own), max(most_common(map(len, uplinks.values())) - len(own), 0))

    def _on_the_wrong_rail(self) -> list[Cable]:
        """If each leaf mostly serves one slot of its hosts, return the adapters that are in other slots."""
        cabled = [(slot, c) for slots in self._placed.slots.values() for slot, c in enumerate(slots) if c]
        rail = {
            leaf: most_common(slots)
            for leaf, slots in _grouped((c.switch, slot) for slot, c in cabled).items()
        }
        strays = [cable for slot, cable in cabled if slot != rail[cable.switch]]
        return strays if len(strays) <= (1 - _LEAST_ON_RAIL) * len(cabled) else []

    def repaired(self, keep: Collection[str] = ()) -> PlacedSite:
        """Return the fabric with every kind of flaw repaired, except those to `keep`."""
        trunks = self._trunks + ([] if _MISSING in keep else self._missing)
        trunks += [] if _UNEVEN in keep else self._missing_uplinks(trunks)
        strays = set(self._wrong_rail)
        well_cabled = {
            host: [None if c in strays else c for c in slots] for host, slots in self._placed.slots.items()
        }
        # `homes[leaf, slot]` is the leaf that this slot usually has, on hosts with an adapter on `leaf`.
        on_one_host = Counter(
            (other.switch, slot, cable.switch)
            for slots in well_cabled.values()
            for slot, cable in enumerate(slots)
            for other in slots
            if cable and other
        )
        homes = {(leaf, slot): home for (leaf, slot, home), _ in reversed(on_one_host.most_common())}

        absent: dict[str, str] = {}  # each leaf that is added, and the leaf whose uplinks it copies

        def fixed(host: str, slot: int, cable: Cable | None) -> Cable | None:
            if (cable is None and _SHORT not in keep) or (cable in strays and _WRONG_RAIL not in keep):
                found = [homes[c.switch, slot] for c in well_cabled[host] if c and (c.switch, slot) in homes]
                cabled = (c.switch for c in (*well_cabled[host], *self._placed.slots[host]) if c)
                if not found and (neighbour := next(cabled, None)):
                    # The whole leaf is absent, so one like its neighbour is put in.
                    found = [f"the leaf of slot {slot} beside {neighbour}"]
                    absent[found[0]] = neighbour
                if found:
                    cable = (cable or Cable(host, "", self._rates[-1]))._replace(switch=most_common(found))
            return cable and at_full_rate(cable)

        def at_full_rate(cable: Cable) -> Cable:
            rate = max(cable.rate_bytes_per_s, self._rates[self._tier(cable)])
            return cable if _SLOW in keep else cable._replace(rate_bytes_per_s=rate)

        slots = {
            host: [fixed(host, *pair) for pair in enumerate(own)] for host, own in self._placed.slots.items()
        }
        trunks = list(map(at_full_rate, trunks))
        uplinks = _grouped((cable.start, cable) for cable in trunks)
        trunks += [c._replace(start=leaf) for leaf, like in absent.items() for c in uplinks.get(like, ())]
        level = {**self._placed.level, **{leaf: self._placed.level[like] for leaf, like in absent.items()}}
        return replace(self._placed, slots=slots, trunks=trunks, level=level)


def _grouped(pairs: Iterable[tuple[_K, _V]]) -> dict[_K, list[_V]]:
    groups: dict[_K, list[_V]] = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups


_SIZE_BYTES = 16.0 * 2**30
_COLLECTIVES = ("all-reduce", "all-to-all")


@dataclass(frozen=True)
class AuditFinding:
    """A kind of flaw, and where it is.

    A cost is the share by which this kind slows a collective on all GPUs, with the other kinds repaired.
    It is None if the collective cannot run, and for adapters that are left out. Against a plan, only all the
    kinds together are costed.
    """

    kind: str
    count: int
    where: list[str]
    all_reduce_cost: float | None
    all_to_all_cost: float | None


def audit(cluster: Cluster, planned: str | Path | None = None) -> list[AuditFinding] | None:
    """Return the findings for a fabric whose file has its cables, or else None.

    The cables are compared with the `planned` ones, or else with what is usual in the same fabric.
    """
    site = cluster.topology.site
    if site is None or cluster.placed is None or not site.has_rates:
        if planned is not None:
            raise InputError("--planned needs the cables as built. Give them with --fabric.")
        return None
    if planned is not None:
        return _against_plan(cluster, site, read_site(Path(planned)))
    audited = _Auditor(site, cluster.placed)
    places = audited.flaws()
    costly = frozenset(places.keys() - {_UNNAMED})

    @cache
    def times_s(flaws: frozenset[str]) -> list[float | None]:
        wiring = wire_site(cluster.settings, audited.repaired(keep=flaws))
        return _times_s(replace(cluster, wiring=wiring, faults=()))

    def costs(flaws: frozenset[str], baseline: frozenset[str] = frozenset()) -> list[float | None]:
        return _added_shares(times_s(flaws), times_s(baseline))

    def costs_of(kind: str) -> list[float | None]:
        if kind == _UNNAMED:
            return [None, None]
        # Missing cables make uplinks uneven, so neither can be repaired without the other.
        flaws = costly & ({_MISSING, _UNEVEN} if kind in (_MISSING, _UNEVEN) else {kind})
        return costs(flaws, flaws - {_UNEVEN}) if kind == _UNEVEN else costs(flaws)

    findings = [AuditFinding(kind, len(where), where, *costs_of(kind)) for kind, where in places.items()]
    if len(costly) > 1:
        count = sum(len(places[kind]) for kind in costly)
        findings.append(AuditFinding("all of these", count, [], *costs(costly)))
    return findings


def _against_plan(cluster: Cluster, built: Site, plan: Site) -> list[AuditFinding]:
    """Cables are matched by their ends' names, so which port of a switch a cable uses does not count."""
    if not plan.has_rates:
        raise InputError(
            f"{plan.origin} does not list single cables. Give the cable list that `plan` writes."
        )
    plan = completed(plan, cluster.settings)
    if plan.takes_presets_rate:  # The cluster's settings now have the rate of one lane, and not of a NIC.
        rate = most_common(cable.rate_bytes_per_s for cable in built.adapters)
        adapters, trunks = (
            tuple(c._replace(rate_bytes_per_s=rate) for c in own) for own in (plan.adapters, plan.trunks)
        )
        plan = replace(plan, adapters=adapters, trunks=trunks)
    if 2 * len(set(plan.switches) & set(built.switches)) < len(built.switches):
        raise InputError(
            f"{plan.origin} has switches such as {quoted(plan.switches[0])}, and {built.origin} such as "
            f"{quoted(built.switches[0])}. Use the same names in both."
        )
    names_adapters = bool({c.adapter for c in plan.adapters} & {c.adapter for c in built.adapters} - {""})

    def rates_by_ends(site: Site) -> dict[tuple[str, ...], list[float]]:
        nics = (
            ((f"{c.start}/{c.adapter}" if names_adapters else c.start, c.switch), c) for c in site.adapters
        )
        trunks = ((tuple(sorted(c[:2], key=natural_order)), c) for c in site.trunks)
        return _grouped((ends, cable.rate_bytes_per_s) for ends, cable in (*nics, *trunks))

    wanted, found = rates_by_ends(plan), rates_by_ends(built)
    missing = [ends for ends, rates in wanted.items() for _ in rates[len(found.get(ends, ())) :]]
    extra = [ends for ends, rates in found.items() for _ in rates[len(wanted.get(ends, ())) :]]
    # A cable that starts as planned and ends elsewhere is one flaw, and not two.
    meant_for, moved, unplanned = _grouped((start, end) for start, end in missing), [], []
    for start, end in extra:
        if meant_for.get(start):
            moved.append(f"{start}->{end} (planned: {meant_for[start].pop()})")
        else:
            unplanned.append(f"{start}->{end}")
    places = {
        _OFF_PLAN[0]: [f"{start}->{end}" for start, ends in meant_for.items() for end in ends],
        _OFF_PLAN[1]: moved,
        _OFF_PLAN[2]: unplanned,
        _OFF_PLAN[3]: [
            f"{'->'.join(ends)} ({rate * 8 / 1e9:g} Gb/s)"
            for ends, rates in found.items()
            for rate in rates
            if rate < min(wanted.get(ends, [0.0]))
        ],
    }
    findings = [AuditFinding(kind, len(where), where, None, None) for kind, where in places.items() if where]
    if not findings:
        return []
    as_planned = load_cluster(cluster.topology.on_site(plan), ideal=cluster.ideal, seed=cluster.seed)
    costs = _added_shares(_times_s(cluster.without_faults()), _times_s(as_planned))
    if len(findings) == 1:
        return [AuditFinding(findings[0].kind, findings[0].count, findings[0].where, *costs)]
    return [*findings, AuditFinding("all of these", sum(found.count for found in findings), [], *costs)]


def repaired_site(cluster: Cluster) -> Site | None:
    """Return the cluster's fabric as it was meant to be, or None if it has no flaw that can be told."""
    site = cluster.topology.site
    if site is None or cluster.placed is None or not site.has_rates:
        return None
    audited = _Auditor(site, cluster.placed)
    if not audited.flaws().keys() - {_UNNAMED}:
        return None
    repaired = audited.repaired()
    cabled = [(slot, c) for slots in repaired.slots.values() for slot, c in enumerate(slots) if c]
    usual_names = {
        slot: most_common(names) for slot, names in _grouped((s, c.adapter) for s, c in cabled).items()
    }
    return replace(
        site,
        switches=tuple(repaired.level),
        adapters=tuple(cable._replace(adapter=cable.adapter or usual_names[slot]) for slot, cable in cabled),
        trunks=tuple(repaired.trunks),
        notes=(*site.notes, "The figures are for the fabric with its flaws repaired. `describe` lists them."),
    )


def _times_s(cluster: Cluster) -> list[float | None]:
    """Return the time of each of `_COLLECTIVES` on all GPUs, or None for one that cannot run."""
    planner, times_s = Planner(cluster), list[float | None]()
    for collective in _COLLECTIVES:
        try:
            times_s.append(time_alone_s(planner, collective, _SIZE_BYTES, "auto", cluster.spread_ranks()))
        except NoAnswerError:
            times_s.append(None)
    return times_s


def _added_shares(times_s: list[float | None], baselines_s: list[float | None]) -> list[float | None]:
    pairs = zip(times_s, baselines_s, strict=True)
    return [time_s / baseline_s - 1 if time_s and baseline_s else None for time_s, baseline_s in pairs]


def audit_in_words(findings: Sequence[AuditFinding]) -> str:
    flaws = [f"{finding.kind} ({finding.count:,})" for finding in findings if finding.where]
    return f"The fabric has {', '.join(flaws) or 'no missing, slow or stray cable'}."


def audit_table(findings: Sequence[AuditFinding]) -> Table:
    rows = []
    for found in findings:
        no_cost = "left out" if found.kind == _UNNAMED else "cannot run"
        if found.kind in _OFF_PLAN and len(findings) > 1:
            no_cost = "-"  # Only all the kinds together are costed.
        shares = found.all_reduce_cost, found.all_to_all_cost
        costs = [no_cost if share is None else f"{share:+z.1%}" for share in shares]
        rows.append([found.kind, f"{found.count:,}", *costs, found.where[0] if found.where else ""])
    title = f"The fabric's flaws, and the time that each kind adds at {format_size(_SIZE_BYTES)}"
    return Table(title, ["flaw", "count", "all-reduce", "all-to-all", "such as"], rows)
