"""What is irregular in a real fabric, and the same fabric with that repaired."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import NamedTuple, TypeVar

from rackfabric.formats.fabrics.site import Cable, Site
from rackfabric.topology.site import Placed, usual

_K = TypeVar("_K")
_V = TypeVar("_V")
MISSING, SLOW, SHORT = "missing cables", "slow or narrow links", "hosts short of adapters"
WRONG_RAIL = "adapters on the wrong rail"
UNEVEN = "leaves with fewer uplinks"
UNNAMED = "adapters with no host name"
_LEAST_JOINED = 0.5  # If this share of the switch pairs between two tiers is cabled, all are meant to be.
_LEAST_ON_RAIL = 0.7  # If this share of the adapters is on its rail, the fabric is meant to have rails.


class Flaw(NamedTuple):
    kind: str
    where: str


class Audit:
    """Finds flaws by comparing each part with what is usual in the same fabric."""

    def __init__(self, site: Site, placed: Placed) -> None:
        self._site, self._placed = site, placed
        level = placed.level
        self._trunks = [
            c if level[c.start] <= level[c.switch] else c._replace(start=c.switch, switch=c.start)
            for c in placed.trunks
        ]
        self._rates = {
            tier: usual(cable.rate_bytes_per_s for cable in cables)
            for tier, cables in _grouped(
                (self._tier(c), c) for c in (*placed.adapters, *self._trunks)
            ).items()
        }
        self._missing = list(self._missing_cables())
        self._wrong_rail = self._on_the_wrong_rail()

    def _tier(self, cable: Cable) -> int:
        return -1 if cable.start in self._placed.slots else self._placed.level[cable.start]

    def flaws(self) -> Iterator[Flaw]:
        placed = self._placed
        yield from (Flaw(MISSING, f"{cable.start}->{cable.switch}") for cable in self._missing)
        for cable in (*placed.adapters, *self._trunks):
            if cable.rate_bytes_per_s < self._rates[self._tier(cable)]:
                lanes = f", {cable.lanes}x" if cable.lanes else ""
                yield Flaw(
                    SLOW, f"{cable.start}->{cable.switch} ({cable.rate_bytes_per_s * 8 / 1e9:g} Gb/s{lanes})"
                )
        most = usual(sum(map(bool, slots)) for slots in placed.slots.values())
        for host, slots in placed.slots.items():
            if (count := sum(map(bool, slots))) < most:
                yield Flaw(SHORT, f"{host} ({count} of {most})")
        yield from (Flaw(WRONG_RAIL, f"{cable.start}/{cable.adapter}") for cable in self._wrong_rail)
        for leaf, cables in _grouped(
            (cable.start, cable) for cable in self._uplinks_lacking(self._trunks)
        ).items():
            yield Flaw(UNEVEN, f"{leaf} ({len(cables)} fewer)")
        yield from (Flaw(UNNAMED, f"{cable.start} on {cable.switch}") for cable in self._site.unnamed)

    def _missing_cables(self) -> Iterator[Cable]:
        """Yield the cables that are lacking between two tiers that are otherwise fully connected."""
        import networkx as nx

        level = self._placed.level
        upward = (cable for cable in self._trunks if level[cable.start] < level[cable.switch])
        for tier, cables in _grouped((level[cable.start], cable) for cable in upward).items():
            counts = Counter(cable[:2] for cable in cables)
            for pod in nx.connected_components(nx.Graph(list(counts))):
                lower, upper = (
                    sorted(name for name in pod if (level[name] == tier) == is_low)
                    for is_low in (True, False)
                )
                present = [
                    counts[first, second] for first in lower for second in upper if counts[first, second]
                ]
                if len(present) < _LEAST_JOINED * len(lower) * len(upper):
                    continue
                # A leaf may spread its cables unevenly on purpose, so only a low total counts as a lack.
                totals = {first: sum(counts[first, second] for second in upper) for first in lower}
                per_pair, usual_total = usual(present), usual(totals.values())
                for first in (name for name in lower if totals[name] < usual_total):
                    spines = [s for s in upper for _ in range(per_pair - counts[first, s])]
                    yield from (
                        Cable(first, s, self._rates[tier]) for s in spines[: usual_total - totals[first]]
                    )

    def _uplinks_lacking(self, trunks: Sequence[Cable]) -> Iterator[Cable]:
        """Yield the cables that would bring each leaf up to the usual number, on the spines that it has."""
        uplinks = _grouped((cable.start, cable) for cable in trunks if self._placed.level[cable.start] == 0)
        for own in uplinks.values():
            yield from islice(cycle(own), max(usual(map(len, uplinks.values())) - len(own), 0))

    def _on_the_wrong_rail(self) -> list[Cable]:
        """Where leaves mostly serve one slot of their hosts, return the adapters of other slots."""
        cabled = [(slot, c) for slots in self._placed.slots.values() for slot, c in enumerate(slots) if c]
        rail = {
            leaf: usual(slots) for leaf, slots in _grouped((c.switch, slot) for slot, c in cabled).items()
        }
        strays = [cable for slot, cable in cabled if slot != rail[cable.switch]]
        return strays if len(strays) <= (1 - _LEAST_ON_RAIL) * len(cabled) else []

    def repaired(self, keep: Collection[str] = ()) -> Placed:
        """Return the fabric with every kind of flaw repaired, except those to `keep`."""
        trunks = self._trunks + ([] if MISSING in keep else self._missing)
        trunks += [] if UNEVEN in keep else self._uplinks_lacking(trunks)
        strays = set(self._wrong_rail)
        well_cabled = {
            host: [None if c in strays else c for c in slots] for host, slots in self._placed.slots.items()
        }
        # A slot belongs on the leaf that it has on the hosts which share this one's other leaves.
        beside = Counter(
            (other.switch, slot, cable.switch)
            for slots in well_cabled.values()
            for slot, cable in enumerate(slots)
            for other in slots
            if cable and other
        )
        homes = {(leaf, slot): home for (leaf, slot, home), _ in reversed(beside.most_common())}

        absent: dict[str, str] = {}  # each leaf that is added, and the leaf whose uplinks it copies

        def fixed(host: str, slot: int, cable: Cable | None) -> Cable | None:
            if (cable is None and SHORT not in keep) or (cable in strays and WRONG_RAIL not in keep):
                found = [homes[c.switch, slot] for c in well_cabled[host] if c and (c.switch, slot) in homes]
                cabled = (c.switch for c in (*well_cabled[host], *self._placed.slots[host]) if c)
                if not found and (neighbour := next(cabled, None)):
                    # The whole leaf is absent, so one like its neighbour is put in.
                    found = [f"the leaf of slot {slot} beside {neighbour}"]
                    absent[found[0]] = neighbour
                if found:
                    cable = (cable or Cable(host, "", self._rates[-1]))._replace(switch=usual(found))
            return cable and at_full_rate(cable)

        def at_full_rate(cable: Cable) -> Cable:
            rate = cable.rate_bytes_per_s
            return (
                cable
                if SLOW in keep
                else cable._replace(rate_bytes_per_s=max(rate, self._rates[self._tier(cable)]))
            )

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
