"""Connected components of streams or columns.

Two members of one job are connected if they have any row in common. Members of different jobs are connected
only through the rows of a given mask, `meeting`.
"""

from collections.abc import Iterator
from typing import Protocol, TypeVar

from rackfabric.jobs.tasks import PlacedJob


class OnRows(Protocol):
    """A stream or a column."""

    @property
    def mask(self) -> int: ...

    @property
    def job(self) -> PlacedJob: ...


Member = TypeVar("Member", bound=OnRows)


def reached(seed: Member, members: list[Member], meeting: int) -> tuple[list[Member], list[Member]]:
    """Return the members that are connected to `seed`, and the others."""
    group, across, within = [], seed.mask & meeting, {seed.job: seed.mask}
    while True:
        others = []
        for member in members:
            mask, job = member.mask, member.job
            if mask & across or (job in within and mask & within[job]):
                group.append(member)
                across |= mask & meeting
                within[job] = within[job] | mask if job in within else mask
            else:
                others.append(member)
        if len(others) in (0, len(members)):
            return group, others
        members = others


def parts(seeds: list[Member], members: list[Member], meeting: int) -> Iterator[list[Member]]:
    """Yield each connected part of the members that holds any of the `seeds`."""
    while seeds:
        part, members = reached(seeds[0], members, meeting)
        yield part
        taken = set(part)
        seeds = [seed for seed in seeds if seed not in taken]
