"""Turn a finding into a suspect: the parts' names, what is wrong, and the fault that reproduces it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import exp
from typing import Literal

import numpy as np

from rackfabric.base.arrays import Ints
from rackfabric.calibration.fleet import Fleet
from rackfabric.calibration.tiers import Tiers
from rackfabric.calibration.verdicts import hosts_in_words
from rackfabric.diagnosis.candidates import WHOLE_HOST, Part
from rackfabric.diagnosis.observations import Observation
from rackfabric.diagnosis.search import Explanation, Finding
from rackfabric.formats.hostlist import compress_hosts, natural_order
from rackfabric.topology.wiring import NIC

SuspectKind = Literal["host", "switch", "link", "between", "cluster"]
MOST_CONFIDENCE = 0.99
_SLACK = 0.04  # of a share that was estimated from noisy tests
SEVERAL_FIT = "one of these fits: "
_ONE_KIND_CONFIDENCE = 0.7  # for a part that keeps up in other kinds of test


@dataclass(frozen=True)
class Suspect:
    """One cause. If `is_tied`, it is one of `parts`, and the tests cannot tell which. Otherwise it is all.

    `rate_left` is the share of its rate that the first part has left, and `confidence` the probability that
    it is at fault. `tests` counts the tests that it explains, the worst of which is `source`. That reached
    `measured_share` of its usual rate, and `simulated_share` is the same under `degrade`, which reproduces
    the fault. A gain is how much faster that collective would run on the whole cluster once the fault is
    mended, if it were the only one. What was not simulated is None.

    The wiring has no part `between` two groups. So `settings` put each group under a leaf of its own, the
    larger first, and `degrade` thins the path between the two. Where `degrade` names a host by its place in
    the preset, `host_names` tells which host that is, as in {"server5": "gpu06"}.
    """

    kind: SuspectKind
    parts: list[str]
    other_parts: list[str]
    rate_left: float
    confidence: float
    cause: str
    is_tied: bool = False
    tests: int = 0
    source: str = ""
    degrade: dict[str, float] = field(default_factory=dict)
    settings: dict[str, int | str] = field(default_factory=dict)
    host_names: dict[str, str] = field(default_factory=dict)
    measured_share: float = 0.0
    simulated_share: float | None = None
    all_reduce_gain: float | None = None
    all_to_all_gain: float | None = None

    @property
    def stops_runs(self) -> bool:
        """Whether the part is dead and its tests failed, so that there is no run to simulate."""
        return not (self.rate_left or self.measured_share)


def distinct_options(finding: Finding) -> list[Explanation]:
    """Return one option for each part. If a whole host is among them, its parts are left out."""
    whole = {option.part.host for option in finding.options if option.part.kind in WHOLE_HOST}
    kept: dict[object, Explanation] = {}
    for option in finding.options:
        host = option.part.host
        if host not in whole:
            kept.setdefault((host, option.part.number, option.part.adapter) if host else option.part, option)
        elif option.part.kind in WHOLE_HOST:
            kept.setdefault(host, option)
    return list(kept.values())


def suspect_of(finding: Finding, observations: Sequence[Observation], fleet: Fleet) -> Suspect:
    options, tests = distinct_options(finding), [observations[row] for row in finding.rows.tolist()]
    if stating := [o for o in options if o.part.host and stated_cause(tests, o.part.host, alone=True)]:
        options = stating
    first, *others = (_named(option.part, option.left, fleet) for option in options)
    top = options[0].score
    odds = sum(exp(option.score - top) for option in options) + exp(min(finding.chance - top, 0))
    most_sure = _ONE_KIND_CONFIDENCE if finding.is_of_one_kind else MOST_CONFIDENCE
    parts = first.parts
    if first.kind not in ("between", "cluster"):
        parts = list(dict.fromkeys(name for one in (first, *others) for name in one.parts))
    return replace(
        first,
        parts=parts,
        rate_left=round(first.rate_left, 3),
        confidence=round(min(1 / odds / (len(first.parts) if first.is_tied else 1), most_sure), 2),
        cause=_cause(finding, options[0].part, tests) or first.cause,
        is_tied=first.is_tied or len(parts) > len(first.parts),
        tests=len(tests),
        degrade={} if finding.passes else {name: round(left, 3) for name, left in first.degrade.items()},
    )


def _cause(finding: Finding, part: Part, tests: Sequence[Observation]) -> str:
    """Return what the tests tell of the cause, beyond the kind of part."""
    if stated := stated_cause(tests, part.host):
        return f"{stated}, as its log states"
    if finding.failures:
        [(how, _)] = Counter(test.failure.partition(" at line")[0] for test in tests).most_common(1)
        total = finding.failures + finding.passes
        return f"its only test {how}" if total == 1 else f"{finding.failures:,} of its {total:,} tests {how}"
    if finding.is_of_one_kind:
        return f"it is often slow in {tests[0].name} on {len(tests[0].slots):,} ranks, but not in other tests"
    return _cause_in_host(finding, part) if part.kind in WHOLE_HOST else ""


def stated_cause(tests: Sequence[Observation], host: str = "", alone: bool = False) -> str:
    """Return the cause that most of some tests' logs state. With `alone`, no other host may state one."""
    counts = Counter[str]()
    for test in tests:
        if not alone or {stated.host for stated in test.stated_causes} == {host}:
            names = "", host, host.partition(".")[0]  # NCCL cuts a name at its first dot.
            counts.update({s.cause for s in test.stated_causes if not host or s.host in names})
    return next((cause for cause, count in sorted(counts.most_common(1)) if 2 * count >= len(tests)), "")


def _cause_in_host(finding: Finding, best: Part) -> str:
    kinds = {option.part.kind for option in finding.options if option.part.host == best.host}
    on_nics, on_scale_up = "host's NICs" in kinds, "host's scale-up" in kinds
    if on_nics and on_scale_up:
        return "its NICs or its scale-up links are slow"
    if on_nics:
        return "one or more of its NICs are slow" if "GPU's NICs" in kinds else "all its NICs are slow"
    return (
        "its scale-up links or a GPU are slow" if on_scale_up else "its NICs and its scale-up links are slow"
    )


def _one_or_all(kind: SuspectKind, names: list[str], left: float, what: str, sharers: int = 0) -> Suspect:
    """Return a suspect among parts of which `sharers`, by default all, share the traffic evenly.

    It is one of them, if one could cost so much.
    """
    sharers = sharers or len(names)
    if len(names) == 1:
        return Suspect(kind, names, [], left, 0, f"the {what} is slow", degrade={names[0]: left})
    if left < 1 - 1 / sharers - min(_SLACK, 0.5 / sharers):
        cause = f"several of these {len(names)} {'leaves' if what == 'leaf' else f'{what}s'} are slow or dead"
        return Suspect(kind, names, [], left, 0, cause, degrade=dict.fromkeys(names, left))
    own = max(1 - sharers * (1 - left), 0.0)
    return Suspect(kind, names, [], own, 0, f"the {what} is slow or dead", True, degrade={names[0]: own})


def _named(part: Part, left: float, fleet: Fleet) -> Suspect:
    if part.kind == "between":
        first, second = sorted(sorted(side, key=natural_order) for side in part.sides)
        return Suspect("between", first, second, left, 0, "the path between the two groups is slow")
    if part.host:
        return _in_host(part, left, fleet)
    if part.kind == "rail":
        cause = f"the NICs of GPU {part.number} are slow in every host"
        degrade = {}
        if tiers := fleet.modelled_tiers:
            slots = np.unique(tiers.wiring.gpus.numbers[tiers.hosts.slot == part.number]).tolist()
            degrade = {f"{tiers.cluster.settings.domain_noun}*/gpu[{','.join(map(str, slots))}]/nic*": left}
        return Suspect("link", [f"*/gpu{part.number}/nic*"], [], left, 0, cause, degrade=degrade)
    assert fleet.tiers
    suspect = _in_network(part, left, fleet.tiers)
    return replace(suspect, cause=suspect.cause + _hosts_served(part, fleet.tiers, fleet))


def _hosts_served(part: Part, tiers: Tiers, fleet: Fleet) -> str:
    """Return the words that tell which rack or leaf is meant, where only the preset names it."""
    is_of_leaf = part.kind in ("leaf", "leaf's uplinks")
    if part.kind != "rack's scale-up" and not (is_of_leaf and tiers.wiring.site is None):
        return ""
    gpus = np.flatnonzero((tiers.leaf if is_of_leaf else tiers.cluster.domain) == part.number)
    hosts = [fleet.modelled_hosts.get(number, "") for number in np.unique(tiers.hosts.of_gpu[gpus]).tolist()]
    return f" (it serves {hosts_in_words(list(filter(None, hosts)), 40)})"


def _in_host(part: Part, left: float, fleet: Fleet) -> Suspect:
    host, tiers, position = part.host, fleet.modelled_tiers, fleet.modelled_position(part.host)
    is_whole, is_nic = part.kind in WHOLE_HOST, part.kind == "GPU's NICs"
    name = host if is_whole else f"{host}/{part.adapter or f'gpu{part.number}'}"
    causes = {"GPU": "its NICs and its scale-up links are slow", "GPU's NICs": "the NIC or its cable is slow"}
    suspect = Suspect(
        kind="link" if is_nic else "host",
        parts=[f"{name}/nic0" if is_nic and not part.adapter else name],
        other_parts=[],
        rate_left=left,
        confidence=0,
        cause=causes.get(part.kind, "its scale-up links are slow"),
    )
    if tiers is None or position is None or part.adapter or part.number >= tiers.hosts.sizes[position]:
        return suspect
    wiring, first = tiers.wiring, tiers.hosts.first_gpu[position] + max(part.number, 0)
    if wiring.site and part.kind in ("host", "GPU"):
        return replace(suspect, degrade={name.replace(host, wiring.site.hosts[position], 1): left})
    place, slot = place_name(tiers, position), int(wiring.gpus.numbers[first])
    slots = f"[{slot}-{slot + tiers.hosts.sizes[position] - 1}]" if is_whole else slot
    gpus = f"{place.partition('/')[0]}/gpu{slots}"
    if is_nic and wiring.scale_out:
        bundles = np.flatnonzero((wiring.bundles.source == first) & (wiring.bundles.tier == NIC))
        modelled = list(
            dict.fromkeys(n.partition("/port")[0] for n in wiring.link_names(wiring.links_of(bundles)[0]))
        )
        if not modelled:
            return suspect
        modelled = list(map(tiers.cluster.part_label, modelled))
        found = _one_or_all("link", modelled, left, "NIC")
        own = modelled if wiring.site else [f"{name}/{nic.rpartition('/')[2]}" for nic in modelled]
        cause = found.cause.replace("NIC is", "NIC or its cable is")
        return replace(found, parts=own, cause=cause, host_names={} if wiring.site else {place: host})
    links = "nic*" if part.kind == "host's NICs" else "link*"
    slowed = {"host": place, "GPU": gpus}.get(part.kind, f"{gpus}/{links}")
    return replace(suspect, degrade={slowed: left}, host_names={place: host})


def place_name(tiers: Tiers, position: int) -> str:
    """Return the preset's name for the host with this number, such as server5 or rack0/tray3."""
    gpus, first = tiers.wiring.gpus, tiers.hosts.first_gpu[position]
    tray = f"/tray{gpus.numbers[first] // tiers.host_gpus}" if tiers.has_trays else ""
    return f"{tiers.cluster.settings.domain_noun}{gpus.owners[first]}{tray}"


def _in_network(part: Part, left: float, tiers: Tiers) -> Suspect:
    """Only the NICs decide how traffic is split over planes, so above them the worst plane sets the pace."""
    if part.kind == "rack's scale-up":
        rack, switches = f"rack{part.number}", tiers.cluster.settings.scale_up.switches or 1
        cause = f"as if {round(switches * (1 - left))} of its {switches} scale-up switches were dead"
        return Suspect(
            "switch", [f"{rack}/switch*"], [], left, 0, cause, degrade={f"{rack}/gpu*/link*": left}
        )
    if part.kind in ("leaf", "leaf's uplinks"):
        leaves = np.unique(tiers.leaves[np.flatnonzero(tiers.leaf == part.number)[0]])
        if part.kind == "leaf":
            return _one_or_all("switch", _names(tiers, leaves), left, "leaf")
        uplinks, cables = _uplinks(tiers, leaves), int(tiers.uplinks[part.number])
        cause = f"as if {max(round(cables * (1 - left)), 1)} of the leaf's {cables} uplinks were dead"
        return Suspect("link", uplinks, [], left, 0, cause, len(uplinks) > 1, degrade={uplinks[0]: left})

    in_scope = tiers.pod == part.number if part.number >= 0 else np.ones(len(tiers.pod), np.bool_)
    spines, of_one_plane = (tiers.above(np.unique(leaves[in_scope])) for leaves in (tiers.leaves, tiers.leaf))
    if part.kind == "pod's uplinks":
        cause, degrade = "the pod's uplinks are slow or too few", dict.fromkeys(_uplinks(tiers, spines), left)
        return Suspect("link", list(degrade), [], left, 0, cause, degrade=degrade)
    if is_above := part.kind == "all pods' uplinks":
        spines, of_one_plane = tiers.above(spines), tiers.above(of_one_plane)
    found = _one_or_all(
        "switch", _names(tiers, spines), left, "core" if is_above else "spine", len(of_one_plane)
    )
    if found.is_tied or len(found.parts) == 1 or (part.kind == "pod's spines" and tiers.has_pods):
        return found
    role = "spine" if is_above else "leaf"
    cause = f"oversubscription, or dead switches: every {role}'s uplinks are slow"
    degrade = found.degrade if tiers.wiring.site else {f"plane*/{role}*/link*": left}
    return replace(found, kind="cluster", cause=cause, degrade=degrade)


def _names(tiers: Tiers, nodes: Ints) -> list[str]:
    return list(map(tiers.wiring.node_name, nodes.tolist()))


def _uplinks(tiers: Tiers, switches: Ints) -> list[str]:
    """Return the name of all the uplinks of each switch."""
    if tiers.wiring.site is None:
        return [f"{name}/link*" for name in _names(tiers, switches)]
    above = (compress_hosts(_names(tiers, tiers.above(switch))) for switch in switches[:, None])
    return list(map("->".join, zip(_names(tiers, switches), above, strict=True)))
