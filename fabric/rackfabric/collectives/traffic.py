"""Traffic patterns: who sends how much to whom. Collectives write them, and routing reads them.

Endpoints are ranks until a pattern is `placed`, and GPU numbers after.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from rackfabric.base.arrays import (
    Floats,
    Ints,
    PatchedArray,
    distinct,
    distinct_pairs,
    expand,
    offsets,
    slices,
    sum_by,
)

PAIRS_AT_ONCE = 1 << 20
Sides = Ints | PatchedArray  # a partition of the endpoints: the side that each is on, such as its rack


class Crossing(NamedTuple):
    """What leaves and what enters each of the `sides` that a pattern touches, such as GPUs or racks."""

    sides: Ints
    leaves: Floats
    enters: Floats


def _sides(endpoints: Ints, side_of: Sides | None) -> tuple[Ints, Ints]:
    """Return the distinct sides of some endpoints, and each endpoint's index among them."""
    return distinct(endpoints if side_of is None else side_of[endpoints])


class _CachedCrossings(ABC):
    """Caches what a pattern moves between sides, since every fault state of a cluster asks for it."""

    @cached_property
    def _cache(self) -> dict[tuple[bool, int], tuple[Ints | None, Crossing]]:
        return {}

    def crossing(self, side_of: Sides | None = None) -> Crossing:
        """Return what passes between sides. `side_of` gives each endpoint's; by default each is its own."""
        return self._cached(False, side_of, lambda: self._crossing(side_of))

    def staying(self, side_of: Sides) -> Crossing:
        """Return what each endpoint sends to, and receives from, others on its own side."""
        return self._cached(True, side_of, lambda: self.within(side_of).crossing())

    def _cached(self, stays: bool, side_of: Sides | None, find: Callable[[], Crossing]) -> Crossing:
        table = side_of.base if isinstance(side_of, PatchedArray) and not len(side_of.rows) else side_of
        if isinstance(table, PatchedArray) or (table is not None and table.flags.writeable):
            return find()  # The partition belongs to one fault state, or may change.
        if (stays, id(table)) not in self._cache:
            self._cache[stays, id(table)] = table, find()  # Keeping the table stops reuse of its id.
        return self._cache[stays, id(table)][1]

    @abstractmethod
    def within(self, side_of: Sides) -> "_CachedCrossings":
        """Return the transfers that stay on one side."""

    @abstractmethod
    def _crossing(self, side_of: Sides | None) -> Crossing: ...


@dataclass(frozen=True, eq=False)
class Pairs(_CachedCrossings):
    """Listed transfers: `source[i]` sends `amount[i]` to `target[i]`."""

    source: Ints
    target: Ints
    amount: Floats

    @classmethod
    def of(cls, source: Ints | int, target: Ints | int, amount: Floats | float) -> Self:
        """Broadcast the arguments together, and drop what never enters the network."""
        s, t, a = (x.ravel() for x in np.broadcast_arrays(source, target, np.asarray(amount, np.float64)))
        moves = (s != t) & (a > 0)
        return cls(s[moves], t[moves], a[moves])

    @classmethod
    def joined(cls, parts: list["Pairs"]) -> Self:
        """Return the transfers of all `parts`, one after another."""
        none = np.zeros(0, np.int64)
        return cls(
            np.concatenate([none, *(p.source for p in parts)]),
            np.concatenate([none, *(p.target for p in parts)]),
            np.concatenate([np.zeros(0), *(p.amount for p in parts)]),
        )

    @property
    def count(self) -> int:
        return len(self.amount)

    def merged(self) -> "Pairs":
        """Return one transfer for each pair."""
        source, target, place = distinct_pairs(self.source, self.target)
        return Pairs(source, target, sum_by(place, self.amount, len(source)))

    def within(self, side_of: Sides) -> "Pairs":
        return Pairs.of(
            self.source, self.target, self.amount * (side_of[self.source] == side_of[self.target])
        )

    def reversed(self) -> "Pairs":
        return Pairs(self.target, self.source, self.amount)

    def scaled(self, factor: float) -> "Pairs":
        return replace(self, amount=self.amount * factor)

    def counted(self) -> "Pairs":
        """Return the same pairs with one unit each."""
        return replace(self, amount=np.ones(self.count))

    def placed(self, groups: Ints) -> "Pairs":
        """Return a copy for each row of `groups`, which gives every rank's new number."""
        if self.count > PAIRS_AT_ONCE:  # The trees of a million GPUs would take gigabytes.
            groups = groups.astype(np.int32)
        amount = self.amount if len(groups) == 1 else np.tile(self.amount, len(groups))
        return Pairs(groups[:, self.source].ravel(), groups[:, self.target].ravel(), amount)

    def listed(self) -> Iterator["Pairs"]:
        """Yield the transfers in parts of bounded size."""
        for part in slices(self.count, PAIRS_AT_ONCE):
            yield Pairs(self.source[part], self.target[part], self.amount[part])

    @property
    def endpoints(self) -> Ints:
        """Every sender and receiver, perhaps more than once."""
        return np.concatenate((self.source, self.target))

    def _crossing(self, side_of: Sides | None) -> Crossing:
        if self.count > PAIRS_AT_ONCE:
            parts = (part._crossing(side_of) for part in self.listed())
            touched, leaving, entering = map(np.concatenate, zip(*parts, strict=True))
            sides, place = distinct(touched)
            return Crossing(sides, sum_by(place, leaving, 0), sum_by(place, entering, 0))
        sides, place = _sides(self.endpoints, side_of)
        leaves, enters = place[: self.count], place[self.count :]
        amount = self.amount * (leaves != enters)
        return Crossing(sides, sum_by(leaves, amount, len(sides)), sum_by(enters, amount, len(sides)))


@dataclass(frozen=True, eq=False)
class _Grouped(_CachedCrossings):
    """Members in groups. `group` counts up from 0, and an endpoint is in a group at most once."""

    group: Ints
    member: Ints
    sends: Floats
    receives: Floats

    @classmethod
    def of(cls, group: Ints | int, member: Ints, sends: Floats | float, receives: Floats | float) -> Self:
        """Broadcast the arguments together."""
        g, m, s, r = (x.ravel() for x in np.broadcast_arrays(group, member, sends, receives))
        return cls(g, m, s.astype(np.float64), r.astype(np.float64))

    @property
    def endpoints(self) -> Ints:
        return self.member

    def reversed(self) -> Self:
        return replace(self, sends=self.receives, receives=self.sends)

    def counted(self) -> Self:
        """Return the same pairs with one unit each."""
        return replace(self, sends=np.sign(self.sends), receives=np.sign(self.receives))

    def placed(self, groups: Ints) -> Self:
        """Return a copy for each row of `groups`, which gives every rank's new number."""
        if len(groups) == 1:
            return type(self)(self.group, groups[0, self.member], self.sends, self.receives)
        copies, each = len(groups), int(self.group.max(initial=0)) + 1
        return type(self)(
            (np.arange(copies)[:, None] * each + self.group).ravel(),
            groups[:, self.member].ravel(),
            np.tile(self.sends, copies),
            np.tile(self.receives, copies),
        )

    def only(self, index: Ints | slice) -> Self:
        """Return the pattern among some of the members, given in ascending order."""
        return type(self)(self.group[index], self.member[index], self.sends[index], self.receives[index])


class AllPairs(_Grouped):
    """Within each group, member i sends `sends[i] * receives[j]` to every other member j.

    This is how all-to-all on 100,800 GPUs is written down without its 10^10 pairs.
    """

    @cached_property
    def count(self) -> int:
        sizes = np.bincount(self.group)
        return int((sizes * (sizes - 1)).sum())

    def scaled(self, factor: float) -> "AllPairs":
        return replace(self, sends=self.sends * factor)

    def within(self, side_of: Sides) -> "AllPairs":
        side = side_of[self.member]
        if ((side[1:] == side[:-1]) | (self.group[1:] != self.group[:-1])).all():
            return self
        part = distinct_pairs(self.group, side)[2]
        order = np.argsort(part, kind="stable")
        return AllPairs(part[order], self.member[order], self.sends[order], self.receives[order])

    def listed(self) -> Iterator[Pairs]:
        """Yield the transfers in parts of bounded size."""
        sizes = np.bincount(self.group)
        first = offsets(sizes)
        for part in slices(len(self.member), PAIRS_AT_ONCE // int(sizes.max(initial=1))):
            run, place = expand(sizes[self.group[part]])
            i = run + part.start
            j = first[self.group[i]] + place
            yield Pairs.of(self.member[i], self.member[j], self.sends[i] * self.receives[j])

    def _crossing(self, side_of: Sides | None) -> Crossing:
        sides, place = _sides(self.member, side_of)
        group, where, sends, receives = self.group, place, self.sends, self.receives
        if side_of is not None:
            group, where, part = distinct_pairs(self.group, place)
            sends, receives = (sum_by(part, x, len(group)) for x in (sends, receives))
        all_sends, all_receives = (sum_by(group, x, 0)[group] for x in (sends, receives))
        leaves, enters = sends * (all_receives - receives), receives * (all_sends - sends)
        return Crossing(sides, sum_by(where, leaves, 0), sum_by(where, enters, 0))


class ThroughSwitch(_Grouped):
    """Each member sends `sends` to its switches and gets `receives` back; they reduce and multicast."""

    @property
    def count(self) -> int:
        return len(self.member)

    def scaled(self, factor: float) -> "ThroughSwitch":
        return replace(self, sends=self.sends * factor, receives=self.receives * factor)

    def within(self, side_of: Sides) -> "ThroughSwitch":
        return self

    def _crossing(self, side_of: Sides | None) -> Crossing:
        """Nothing leaves a side that holds the whole group."""
        sides, place = _sides(self.member, side_of)
        split = np.bincount(distinct_pairs(self.group, place)[0])[self.group] > 1
        return Crossing(sides, sum_by(place, self.sends * split, 0), sum_by(place, self.receives * split, 0))


Pattern = Pairs | AllPairs | ThroughSwitch
