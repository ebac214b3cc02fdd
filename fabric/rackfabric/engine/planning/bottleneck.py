"""Name the busiest resources as people would: "every GPU's NICs", or one link if it stands out."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rackfabric.base.arrays import SLICE_LENGTH, Floats, Ints, distinct, expand, slices, sum_by
from rackfabric.routing.resources import RESOURCE_TIERS, Resources
from rackfabric.topology.wiring import NIC, SCALE_UP, Wiring

_LINKS_OF_TIER = ("scale-up links", "NICs", "uplinks", "uplinks", "links", "links", "fibres")
_MOST_NAMED = 2
_NEARLY_ALL = 0.9


@dataclass(frozen=True)
class Bottleneck:
    """What limits a transfer: a tier, its busiest parts in words, and a remark on those that are faulty."""

    tier: str
    parts: str
    damage: str = ""

    def __str__(self) -> str:
        return f"{self.tier}: {self.parts}{self.damage}"

    @property
    def in_words(self) -> str:
        """The end of a sentence such as "The limit is ...", in an answer that has named the faults."""
        if self.tier in ("scale-up", "nic", "hbm", "storage"):  # These parts' names tell their tier.
            return self.parts
        return f"in the {self.tier} tier: {self.parts}"


def hottest(resources: Resources, rows: Ints, busy_s: Floats, tolerance: float) -> tuple[Ints, int]:
    """Return the rows within `tolerance` of the busiest, and the one to blame.

    The one to blame is a damaged one, or else one in the lowest tier, which the others were sized to match.
    """
    hot = rows[busy_s >= busy_s.max() * (1 - tolerance - 1e-9)]
    return hot, int(hot[np.argmax(resources.is_damaged(hot))] if resources.cluster.faults else hot[0])


def busiest(resources: Resources, rows: Ints, busy_s: Floats, tolerance: float = 0.0) -> Bottleneck:
    """Name the busiest of `rows`, with those within `tolerance`."""
    hot, first = hottest(resources, rows, busy_s, tolerance)
    tier = int(resources.tier[first])
    hot, used = hot[resources.tier[hot] == tier], rows[resources.tier[rows] == tier]
    if first < resources.first_hbm:
        return _name_bundles(
            resources, tier, hot[hot < resources.first_hbm], used[used < resources.first_hbm], first
        )
    if first < resources.first_compute:
        parts = _name_nodes(resources.wiring, hot - resources.first_hbm, len(used), "HBM")
    else:
        parts = _name_links(resources, hot, first)
    return Bottleneck(RESOURCE_TIERS[tier], parts)


def _name_links(resources: Resources, hot: Ints, first: int) -> str:
    """Name one busy link, and count the others. The two directions of a cable count once."""
    wiring = resources.wiring
    links = np.append(
        wiring.first_link[hot[hot < resources.first_hbm]],
        hot[hot >= resources.first_link] - resources.first_link,
    )
    cables = len(distinct(np.minimum(links, wiring.links.reverse[links]))[0])
    return resources.name(first) if cables <= 1 else f"{cables:,} links, such as {resources.name(first)}"


def _name_bundles(resources: Resources, tier: int, hot: Ints, used: Ints, first: int) -> Bottleneck:
    """Name the largest unit whose links are all busy: every node, some racks, some nodes, or else links."""
    wiring = resources.wiring
    starts, lengths, hot_count = wiring.sides_of(hot)
    working = np.empty(len(starts))
    for part in slices(len(starts), SLICE_LENGTH // int(lengths.max())):
        side, nth = expand(lengths[part])
        working[part] = sum_by(side, np.sign(resources.weight.ascending(starts[part][side] + nth)), 0)
    full = hot_count >= _NEARLY_ALL * working
    nodes = distinct(wiring.owner_of(starts[full]))[0]
    if not len(nodes) or (len(nodes) == 1 and resources.working_links[hot].sum() <= full.sum()):
        return Bottleneck(RESOURCE_TIERS[tier], _name_links(resources, hot, first))
    active, what = distinct(wiring.owner_of(wiring.sides_of(used)[0]))[0], _LINKS_OF_TIER[tier]
    role = wiring.nodes_holding(int(nodes[0]))
    if tier == SCALE_UP and wiring.role("host"):  # Both GPUs and PCIe switches have links of this tier.
        nodes, active = (x[(x >= role.first) & (x < role.first + len(role))] for x in (nodes, active))
        what = "PCIe links" if role is wiring.gpus else "links to the host"
    is_everywhere = len(nodes) >= _NEARLY_ALL * len(active)
    if wiring.given_names:
        what = "links"
    elif role is wiring.gpus and len(nodes) > _MOST_NAMED and not is_everywhere:
        rack = wiring.gpus.owners
        busy, working_gpus = (np.bincount(rack[gpus], minlength=rack[-1] + 1) for gpus in (nodes, active))
        if len(racks := np.flatnonzero((busy >= _NEARLY_ALL * working_gpus) & (busy > _MOST_NAMED))):
            names = [f"rack{number}" for number in racks[: _MOST_NAMED + 1]]
            damage = _damage_note(resources, tier, np.flatnonzero(np.isin(rack, racks)))
            plural = f"{resources.cluster.settings.domain_noun}s"
            return Bottleneck(RESOURCE_TIERS[tier], _possessive(names, len(racks), plural, what), damage)
    damage = _damage_note(resources, tier, active if is_everywhere else nodes)
    return Bottleneck(RESOURCE_TIERS[tier], _name_nodes(wiring, nodes, len(active), what), damage)


def _name_nodes(wiring: Wiring, nodes: Ints, active: int, what: str) -> str:
    role = wiring.nodes_holding(int(nodes[0])).role.replace("gpu", "GPU")
    if len(nodes) > _MOST_NAMED and len(nodes) >= _NEARLY_ALL * active:
        return f"{'every' if len(nodes) == active else 'nearly every'} {role}'s {what}"
    plural = {"leaf": "leaves", "switch": "switches"}.get(role, f"{role}s")
    name_of: Callable[[int], str] = wiring.node_name
    if what == _LINKS_OF_TIER[NIC] and wiring.gpus_per_nic > 1:
        name_of, plural = wiring.nic_users_name, "sets of GPUs"
    return _possessive([name_of(int(node)) for node in nodes[:_MOST_NAMED]], len(nodes), plural, what)


def _possessive(names: list[str], count: int, plural: str, what: str) -> str:
    if count == 1:
        return f"{names[0]}'s {what}"
    return f"the {what} of " + (
        " and ".join(names) if count <= _MOST_NAMED else f"{count:,} {plural}, such as {names[0]}"
    )


def _damage_note(resources: Resources, tier: int, nodes: Ints) -> str:
    """Return a remark on the dead and slow links of some nodes, since those are the likely cause."""
    wiring, health = resources.wiring, resources.cluster.link_health
    if not len(health.rows):
        return ""
    links = health.rows[(wiring.link_tier[health.rows] == tier) & (wiring.links.port[health.rows] >= 0)]
    links = links[np.isin(wiring.owner_of(wiring.links.bundle[links]), nodes)]
    if not len(links):
        return ""
    left = health[links]
    state = "dead" if not left.any() else "slow" if left.all() else "dead or slow"
    worst = wiring.link_name(int(links[left.argmin()]))
    return f" ({worst} is {state})" if len(links) == 1 else f" ({len(links):,} {state}, such as {worst})"
