"""The compact form of a collective that the engine runs. Amounts are fractions of the collective's size."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest

import numpy as np

from rackfabric.base.arrays import Floats, Ints, expand, offsets
from rackfabric.collectives.traffic import Pairs, Pattern


@dataclass(frozen=True, eq=False)
class Leg:
    """Traffic that is sent so many `times`. In a pipeline, each chunk crosses `depth` hops in turn."""

    pattern: Pattern
    times: float = 1.0
    depth: float = 1.0


@dataclass(frozen=True)
class Steps:
    """A count along the critical path, `inside` domains and `across` them.

    `in_hall` is the part of `across` that stays in one hall. `a + b` is one after the other, and `a | b` is
    both at once.
    """

    inside: float = 0
    across: float = 0
    in_hall: float = 0

    def __add__(self, other: "Steps") -> "Steps":
        return Steps(self.inside + other.inside, self.across + other.across, self.in_hall + other.in_hall)

    def __or__(self, other: "Steps") -> "Steps":
        across = max(self.across, other.across)
        between_halls = max(self.across - self.in_hall, other.across - other.in_hall)
        return Steps(max(self.inside, other.inside), across, across - between_halls)


@dataclass(frozen=True, eq=False)
class Phase:
    """Traffic that moves at once. The next phase starts when all of it has arrived.

    `steps` are the hops that follow one another, each paying a latency. `messages` count the peers that
    a rank sends to in those steps, beyond the first. A `pipelined` phase is one column under any sharing.
    """

    legs: tuple[Leg, ...]
    steps: Steps
    messages: Steps = Steps()
    pipelined: bool = False

    @cached_property
    def flows(self) -> int:
        return sum(leg.pattern.count for leg in self.legs)

    def reversed(self) -> "Phase":
        return replace(self, legs=tuple(replace(x, pattern=x.pattern.reversed()) for x in self.legs[::-1]))

    def placed(self, groups: Ints) -> "Phase":
        return replace(self, legs=tuple(Leg(x.pattern.placed(groups), x.times, x.depth) for x in self.legs))


@dataclass(frozen=True, eq=False)
class Schedule:
    """Phases in order. `variant` names one of the ways in which an algorithm can run."""

    phases: tuple[Phase, ...]
    variant: str = ""

    def reversed(self) -> "Schedule":
        """Return the schedule run backwards, which turns spreading data into reducing it."""
        return Schedule(tuple(phase.reversed() for phase in self.phases[::-1]), self.variant)

    def placed(self, groups: Ints) -> "Schedule":
        """Return a copy of the schedule for each row of GPUs, all moving in step."""
        placed = {phase: phase.placed(groups) for phase in set(self.phases)}
        return Schedule(tuple(placed[phase] for phase in self.phases), self.variant)


def pipeline(*stages: Phase) -> Phase:
    """Return one phase in which chunks stream through all the stages."""
    return Phase(
        tuple(leg for stage in stages for leg in stage.legs),
        sum((stage.steps for stage in stages), Steps()),
        sum((stage.messages for stage in stages), Steps()),
        pipelined=True,
    )


def in_step(schedules: list[Schedule]) -> Schedule:
    """Return the schedules of several groups as one, whose phase k runs the phase k of each."""
    if len(schedules) == 1:
        return schedules[0]
    phases = []
    for together in zip_longest(*(schedule.phases for schedule in schedules)):
        merged = Phase((), Steps())
        for phase in filter(None, together):
            merged = Phase(
                merged.legs + phase.legs,
                merged.steps | phase.steps,
                merged.messages | phase.messages,
                merged.pipelined or phase.pipelined,
            )
        phases.append(merged)
    return Schedule(tuple(phases), max(schedule.variant for schedule in schedules))


@dataclass(frozen=True)
class Layout:
    """How a group's ranks are spread over domains, whose `sizes` count them.

    Ranks are numbered domain after domain, and rank 0 is the root.
    In a `mesh` a pair has only its own link, so a rank must talk to all its neighbours to use them all.
    `ring_hops` are those of rings that were found in the wiring, each with its share of the data.
    """

    sizes: tuple[int, ...]
    mesh: bool = False
    ring_hops: Pairs | None = None
    reducing_network: bool = False  # The scale-out switches reduce, as with SHARP.
    pat: bool = False  # The library has NCCL's parallel aggregated trees.
    halls: tuple[int, ...] = ()  # the domains in each hall, if there are several

    @cached_property
    def ranks(self) -> int:
        return sum(self.sizes)

    @property
    def domains(self) -> int:
        return len(self.sizes)

    @cached_property
    def equal(self) -> bool:
        return len(set(self.sizes)) == 1

    @cached_property
    def size(self) -> Ints:
        return np.array(self.sizes)

    @cached_property
    def first(self) -> Ints:
        return offsets(self.size)[:-1]

    @cached_property
    def domain(self) -> Ints:
        return expand(self.size)[0]

    @cached_property
    def rails(self) -> tuple[Floats, Ints]:
        """Each rail's share of the data, and rails x domains of the position in each domain that serves it.

        With equal domains, rail i is every domain's rank i. With unequal ones the data is cut wherever
        any domain changes rank, so that the ranks of a domain still carry equal shares.
        """
        cuts = np.unique(np.concatenate([np.arange(size + 1) / size for size in set(self.sizes)]))
        return np.diff(cuts), ((cuts[:-1] + cuts[1:])[:, None] / 2 * self.size).astype(np.int64)

    def on_rails(self) -> tuple[Ints, Floats, Ints]:
        """Return each rail's number and share of the data as columns, and rails x domains of its ranks."""
        share, place = self.rails
        return np.arange(len(share))[:, None], share[:, None], self.first + place

    @property
    def most_peers(self) -> Steps:
        """The most other ranks that one rank has inside its domain, and across domains."""
        return Steps(max(self.sizes) - 1, self.ranks - min(self.sizes))

    def across(self, steps: float, between_halls: float) -> Steps:
        """Return steps between domains, of which at most `between_halls` leave their hall."""
        return Steps(across=steps, in_hall=max(steps - between_halls, 0) if self.halls else 0)

    def rank_at(self, place: Ints) -> Ints:
        """Return the rank at a position in each domain. Positions wrap around."""
        return self.first + place % self.size

    def one_step(self, pattern: Pattern) -> Steps:
        """Return the step that a pattern takes: across domains if any of its traffic crosses."""
        return Steps(across=1) if pattern.crossing(self.domain).leaves.any() else Steps(inside=1)
