"""Which GPUs are free, and which a queued job gets: Slurm's blocks with segments, whole racks, or any.

A set of GPUs is a Python int with a bit for each, from `bit_mask`. Planning ahead intersects millions of such
sets, and an int does that ten times as fast as an array of 9,216 booleans.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np

from rackfabric.base.arrays import Bools, Floats, Ints, bit_mask, offsets
from rackfabric.topology.cluster import Cluster

GpuSet = int
_BITS_SET = bytes(byte.bit_count() for byte in range(256))


def lowest(gpus: GpuSet, count: int) -> GpuSet:
    """Return the `count` lowest-numbered GPUs of a set that has at least so many."""
    if count == 1:
        return gpus & -gpus
    low, high = count, gpus.bit_length()
    while low < high:
        middle = (low + high) // 2
        if (gpus & ((1 << middle) - 1)).bit_count() < count:
            low = middle + 1
        else:
            high = middle
    return gpus & ((1 << low) - 1)


def free_gpus(cluster: Cluster, held: Sequence[Ints]) -> Bools:
    """Tell which GPUs work, and are `held` by no job."""
    is_free = cluster.is_working.copy()
    for gpus in held:
        is_free[gpus] = False
    return is_free


def fewest_to_hold(room: Ints | Floats, count: int) -> Ints:
    """Return the fewest racks, or other places, whose `room` adds up to `count`, the roomiest first."""
    largest_first = np.argsort(-room, kind="stable")
    return largest_first[: np.searchsorted(np.cumsum(room[largest_first]), count) + 1]


class Allocator:
    """Chooses among racks of `rack_gpus` GPUs each, numbered rack by rack. Only the `usable` ones ever work.

    Under `block`, a job that is larger than a rack takes whole trays of `tray_gpus`, which are Slurm's nodes.
    """

    def __init__(self, rack_gpus: Ints, usable: GpuSet, placement: str, tray_gpus: int = 1) -> None:
        self.rack_gpus, self.usable, self.placement = rack_gpus, usable, placement
        self.gpus, self.largest_rack = int(rack_gpus.sum()), int(rack_gpus.max())
        self.rack = np.repeat(np.arange(len(rack_gpus)), rack_gpus)
        self._first = offsets(rack_gpus)[:-1]
        # Each rack's first GPU, and its set shifted down to start at 0.
        self._racks: list[tuple[int, GpuSet]] = [
            (first, (1 << gpus) - 1)
            for first, gpus in zip(self._first.tolist(), rack_gpus.tolist(), strict=True)
        ]
        self._tray_gpus = 1 if (rack_gpus % tray_gpus).any() else tray_gpus
        self._tray_starts = bit_mask(np.arange(self.gpus) % self._tray_gpus == 0)
        self._first_bytes = None if (rack_gpus % 8).any() else self._first // 8
        self._usable_in_rack = self._in_each_rack(usable)
        self._room = lru_cache(64)(self._in_each_rack)
        # A queue that is planned afresh asks much the same again.
        self.choose = lru_cache(4096)(self._choose)
        # A job that restarts usually gets the same GPUs again.
        self.racks_of = lru_cache(64)(lambda gpus: len(self.by_rack(gpus)[0]))
        self._fewest_racks = cache(self._count_fewest_racks)
        self.can_ever_hold = cache(lambda gpus, segment: bool(self.choose(usable, gpus, segment)))

    def members(self, gpus: GpuSet) -> Bools:
        packed = np.frombuffer(gpus.to_bytes(-(-self.gpus // 8), "little"), np.uint8)
        return np.unpackbits(packed, count=self.gpus, bitorder="little").view(np.bool_)

    def numbers(self, gpus: GpuSet) -> Ints:
        return np.flatnonzero(self.members(gpus))

    def by_rack(self, gpus: GpuSet) -> tuple[list[int], list[int]]:
        """Return the racks that a set touches, and its GPUs in each."""
        rack = int(self.rack[gpus.bit_length() - 1])
        first, _ = self._racks[rack]
        if (in_last := gpus >> first) << first == gpus:
            return [rack], [in_last.bit_count()]
        counts = self._in_each_rack(gpus)
        return np.flatnonzero(counts).tolist(), counts[counts > 0].tolist()

    def _choose(self, free: GpuSet, gpus: int, segment: int) -> GpuSet:
        """Return the GPUs that a job would hold, or none if it must wait. A `segment` of 0 is none.

        Each `segment` of the job's GPUs lies in one rack, and so does any remainder.
        """
        if free.bit_count() < gpus:
            return 0
        if self.placement == "any" and segment <= 1:
            return lowest(free, gpus)
        if self.placement == "block" and gpus <= (segment or self.largest_rack):
            return self._in_one_rack(free, gpus)
        if self.placement == "block" and gpus % self._tray_gpus == 0 == segment % self._tray_gpus:
            free = self._whole_trays(free)
        if self.placement != "whole-racks" and not segment:
            return self._blocks(free, gpus)
        room = self._room(free)
        count_by_rack = self._whole_racks if self.placement == "whole-racks" else self._segments
        if (taken := count_by_rack(room, gpus, segment)) is None:
            return 0
        is_whole = taken == room
        chosen = free & bit_mask(np.repeat(is_whole, self.rack_gpus))
        for rack in np.flatnonzero(~is_whole & (taken > 0)).tolist():
            chosen |= self._first_in_rack(free, rack, int(taken[rack]))
        return chosen

    def _in_each_rack(self, gpus: GpuSet) -> Ints:
        if self._first_bytes is None:
            return np.add.reduceat(self.members(gpus), self._first, dtype=np.int64)
        # Racks of whole bytes are counted three times as fast, and this is most of a scheduler's work.
        in_each_byte = gpus.to_bytes(self.gpus // 8, "little").translate(_BITS_SET)
        return np.add.reduceat(np.frombuffer(in_each_byte, np.uint8), self._first_bytes, dtype=np.int64)

    def _first_in_rack(self, free: GpuSet, rack: int, count: int) -> GpuSet:
        first, whole = self._racks[rack]
        return lowest((free >> first) & whole, count) << first

    def _whole_trays(self, free: GpuSet) -> GpuSet:
        starts = self._tray_starts
        for place in range(self._tray_gpus):
            starts &= free >> place
        return starts * ((1 << self._tray_gpus) - 1)

    def _in_one_rack(self, free: GpuSet, gpus: int) -> GpuSet:
        rack = _best_fit(self._room(free), gpus)
        return 0 if rack is None else self._first_in_rack(free, rack, gpus)

    def _count_fewest_racks(self, gpus: int) -> int:
        usable = self._whole_trays(self.usable) if gpus % self._tray_gpus == 0 else self.usable
        return len(fewest_to_hold(self._in_each_rack(usable), gpus))

    def _blocks(self, free: GpuSet, gpus: int) -> GpuSet:
        """Use the fewest racks that could ever do: fill the emptiest, and put the rest where it fits best."""
        room = self._room(free)
        racks = room.argsort(kind="stable")
        rooms, filled_from = room[racks].tolist(), len(room) + 1 - self._fewest_racks(gpus)
        rest = gpus - sum(rooms[filled_from:])
        if filled_from < 1 or rooms[filled_from - 1] < rest:
            return 0
        best = bisect_right(rooms, rooms[bisect_left(rooms, rest)], hi=filled_from) - 1
        chosen = self._first_in_rack(free, int(racks[best]), rest)
        for rack in racks[filled_from:].tolist():
            first, whole = self._racks[rack]
            chosen |= whole << first
        return free & chosen

    def _segments(self, room: Ints, gpus: int, segment: int) -> Ints | None:
        """Place one segment after another: in the fullest rack that has room or, for `any`, the first."""
        pieces, rest = divmod(gpus, segment)
        holds = room // segment
        if holds.sum() < pieces:
            return None
        racks = np.arange(len(room))
        order = racks if self.placement == "any" else np.lexsort((-racks, room))
        taken, holds = np.zeros_like(room), holds[order]
        taken[order] = np.minimum(holds, np.maximum(pieces - np.cumsum(holds) + holds, 0)) * segment
        if rest:
            if (rack := _best_fit(room - taken, rest)) is None:
                return None
            taken[rack] += rest
        return taken

    def _whole_racks(self, room: Ints, gpus: int, segment: int) -> Ints | None:
        """Take the first racks that are wholly free. One with a part under repair is not."""
        room = room * (room == self._usable_in_rack)
        piece = min(segment, gpus) or 1
        holds = room // piece * piece
        if holds.sum() < gpus:
            return None
        racks = fewest_to_hold(holds, gpus)
        taken: Ints = np.zeros_like(room)
        taken[racks] = room[racks]
        return taken


def _best_fit(room: Ints, gpus: int) -> int | None:
    """Return the rack with the least room that suffices. As in Slurm, a tie goes to the later one."""
    # As unsigned numbers, the racks that are short of room come out largest.
    rack = len(room) - 1 - int((room[::-1] - gpus).view(np.uint64).argmin())
    return rack if room[rack] >= gpus else None
