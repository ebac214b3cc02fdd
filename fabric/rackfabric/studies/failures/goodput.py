"""A long run under failures: when it stops, how long it waits for parts, and how much of its time is useful.

Many runs lie end to end on one clock, so that all their events are handled as arrays.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, inf
from typing import NamedTuple

import numpy as np

from rackfabric.base import limits
from rackfabric.base.arrays import Bools, Floats, Ints, expand, offsets, sum_by
from rackfabric.base.errors import InputError

_EVENTS_WANTED, _FEWEST_RUNS, _MOST_RUNS = 60_000, 20, 2_000


@dataclass(frozen=True)
class Cause:
    """Parts that each fail once in `mtbf_s`. One that `hits` the job stops it, or `stalls` it.

    Part `part[i]` holds `gpus[i]` GPUs of `domain[i]`, which are gone until its repair. `part` ascends.
    If a hit `cuts` the fabric, the job waits for the repair, whatever is spare.
    """

    mtbf_s: float
    repair_s: float
    stalls: bool
    hits: Bools
    part: Ints
    domain: Ints
    gpus: Ints
    cuts: bool = False


class Room(NamedTuple):
    """The job needs `groups` groups of `group_gpus`, each inside one domain. Each domain has `gpus`."""

    gpus: Ints
    group_gpus: int
    groups: int


class Habits(NamedTuple):
    """The work between checkpoints, the time to write one and to restart, and the mean speed in between."""

    interval_s: float
    write_s: float
    restart_s: float
    speed: float


class Failures:
    """The failures of many runs of `duration_s`, each of which starts with the usual parts under repair."""

    def __init__(self, causes: Sequence[Cause], duration_s: float, seed: int) -> None:
        per_s = sum(len(cause.hits) / cause.mtbf_s for cause in causes)
        before_s = max((cause.repair_s for cause in causes), default=0.0)
        if (events := per_s * (duration_s + before_s)) > limits.MAX_FAILURES_IN_A_RUN:
            raise InputError(
                f"these rates make about {events:,.0f} failures in a run, over the limit of "
                f"{limits.MAX_FAILURES_IN_A_RUN:,}. Shorten the duration, or lower the rates."
            )
        affordable = max(int(limits.MAX_FAILURES_IN_A_RUN // max(events, 1)), 1)
        self.runs = int(np.clip(_EVENTS_WANTED / max(events, 1), min(_FEWEST_RUNS, affordable), _MOST_RUNS))
        self.duration_s, self.end_s = duration_s, self.runs * duration_s
        rng = np.random.default_rng(seed)
        hits, stalls, losses = [np.zeros(0)], [np.zeros((2, 0))], [np.zeros((4, 0))]
        self._cuts_s = [np.zeros((2, 0))]
        for cause in causes:
            count = rng.poisson(len(cause.hits) * (self.end_s + cause.repair_s) / cause.mtbf_s)
            at_s, part = (
                rng.uniform(-cause.repair_s, self.end_s, count),
                rng.integers(len(cause.hits), size=count),
            )
            own_s = at_s[cause.hits[part] & (at_s >= 0)]
            if cause.stalls:
                stalls.append(np.array([own_s, np.full(len(own_s), cause.repair_s)]))
                continue
            hits.append(own_s)
            if cause.cuts:
                self._cuts_s.append(at_s[cause.hits[part]] + np.array([[0.0], [cause.repair_s]]))
            pieces = np.bincount(cause.part, minlength=len(cause.hits)) * (cause.repair_s > 0)
            event, nth = expand(pieces[part])
            piece = offsets(pieces)[part[event]] + nth
            losses.append(
                np.array([at_s[event], at_s[event] + cause.repair_s, cause.domain[piece], cause.gpus[piece]])
            )
        self.hits_s, self.stalls, self._losses = np.concatenate(hits), np.hstack(stalls), np.hstack(losses)
        self.luck = rng.random(len(self.hits_s))  # for a caller that asks about a job on fewer of the GPUs

    def shortages(self, room: Room) -> Floats:
        """Return [start, end] x the spells in which too few groups of GPUs work, or the fabric is cut."""
        from_s, to_s, domain, gpus = self._losses[:, room.gpus[self._losses[2].astype(np.int64)] > 0]
        at_s, domain, change = (
            np.append(from_s, to_s),
            np.tile(domain, 2).astype(np.int64),
            np.append(-gpus, gpus),
        )
        order = np.lexsort((at_s, domain))
        at_s, domain, change = at_s[order], domain[order], change[order]
        after = room.gpus[domain] + np.cumsum(change)  # Each domain's changes add up to nothing.
        gained = np.maximum(after, 0) // room.group_gpus - np.maximum(after - change, 0) // room.group_gpus
        order = np.argsort(at_s, kind="stable")
        is_short = (room.gpus // room.group_gpus).sum() + np.cumsum(gained[order]) < room.groups
        spells_s = np.hstack([at_s[order][np.diff(is_short, prepend=False)].reshape(-1, 2).T, *self._cuts_s])
        during: Floats = spells_s[:, (spells_s[1] > 0) & (spells_s[0] < self.end_s)]
        return np.clip(during, 0, self.end_s)


class Runs(NamedTuple):
    """Each run's useful share, the mean of interruptions, and the shares of all time by its use."""

    goodput: Floats
    interruptions: float
    shares: dict[str, float]


def run_through(failures: Failures, hits_s: Floats, shortages_s: Floats, habits: Habits) -> Runs:
    """Run a job that stops at `hits_s`, and that cannot start again during a shortage.

    After a stop it restarts from its last whole checkpoint. A stop during a restart begins that anew.
    """
    starts_s = np.arange(failures.runs) * failures.duration_s
    marks_s = np.concatenate((starts_s, hits_s, shortages_s[0]))
    free_s = np.concatenate((np.full(len(starts_s), -inf), hits_s, shortages_s[1]))
    order = np.argsort(marks_s, kind="stable")
    marks_s, free_s = marks_s[order], np.maximum.accumulate(free_s[order])
    next_s, ends_run = np.append(marks_s[1:], failures.end_s), np.append(order[1:] < len(starts_s), True)
    waited_s, ready_s = (np.clip(free_s + more_s, marks_s, next_s) for more_s in (0.0, habits.restart_s))

    stall_at_s, stall_s = failures.stalls
    span = np.maximum(marks_s.searchsorted(stall_at_s, side="right") - 1, 0)
    stalled_s = np.minimum(
        sum_by(span, stall_s * (stall_at_s >= ready_s[span]), len(marks_s)), next_s - ready_s
    )
    running_s, interval_s = next_s - ready_s - stalled_s, habits.interval_s / max(habits.speed, 1e-9)
    checkpoints, rest_s = np.divmod(running_s, interval_s + habits.write_s)
    unsaved_s = np.minimum(rest_s, interval_s)
    kept_s = checkpoints * interval_s + unsaved_s * ends_run
    uses_s = {
        "useful": kept_s * habits.speed,
        "slowed": kept_s * (1 - habits.speed) + stalled_s,
        "checkpoints": running_s - checkpoints * interval_s - unsaved_s,
        "lost": unsaved_s * ~ends_run,
        "restarting": ready_s - waited_s,
        "waiting": waited_s - marks_s,
    }
    run = np.cumsum(order < len(starts_s)) - 1
    return Runs(
        sum_by(run, uses_s["useful"], failures.runs) / failures.duration_s,
        len(np.union1d(hits_s, shortages_s[0][shortages_s[0] > 0])) / failures.runs,
        {use: float(times_s.sum()) / failures.end_s for use, times_s in uses_s.items()},
    )


def best_interval_s(stops_per_s: float, write_s: float, duration_s: float) -> float:
    """Return the work between checkpoints that loses the least: the optimum of Daly's exact expression."""
    from scipy.special import lambertw

    if not stops_per_s:
        return duration_s
    share = write_s * stops_per_s
    # Near its branch point Lambert's W is imprecise, and Young's first-order form is exact enough.
    best = (2 * share) ** 0.5 if share < 1e-6 else 1 + lambertw(-exp(-1 - share)).real
    return float(min(max(best / stops_per_s, 1.0), duration_s))
