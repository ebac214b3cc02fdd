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
class FailingParts:
    """Parts that each fail once in `mtbf_s`. The failure of one that `affects_job` stops it, or `stalls` it.

    Part `part[i]` holds `gpus[i]` GPUs of `domain[i]`, which are gone until its repair. `part` ascends.
    If such a failure `cuts_fabric`, the job waits for the repair, however many GPUs are spare.
    """

    mtbf_s: float
    repair_s: float
    stalls: bool
    cuts_fabric: bool
    affects_job: Bools
    part: Ints
    domain: Ints
    gpus: Ints


class GpuSupply(NamedTuple):
    """The GPUs of each domain, and the job's need: `groups` groups of `group_gpus`, each in one domain."""

    domain_gpus: Ints
    group_gpus: int
    groups: int


class Checkpointing(NamedTuple):
    """The work between checkpoints, the time to write one, and the time to restart from one."""

    interval_s: float
    write_s: float
    restart_s: float


class FailureHistory:
    """The failures of many runs of `duration_s`, each of which starts with the usual parts under repair.

    `stops_s` are the times at which the job stops. `stalls` has two rows: each stall's start and its length.
    """

    def __init__(self, kinds: Sequence[FailingParts], duration_s: float, seed: int) -> None:
        failures_per_s = sum(len(kind.affects_job) / kind.mtbf_s for kind in kinds)
        longest_repair_s = max((kind.repair_s for kind in kinds), default=0.0)
        if (events := failures_per_s * (duration_s + longest_repair_s)) > limits.MAX_FAILURES_IN_A_RUN:
            raise InputError(
                f"these rates make about {events:,.0f} failures in a run, over the limit of "
                f"{limits.MAX_FAILURES_IN_A_RUN:,}. Shorten the duration, or lower the rates."
            )
        affordable = max(int(limits.MAX_FAILURES_IN_A_RUN // max(events, 1)), 1)
        self.runs = int(np.clip(_EVENTS_WANTED / max(events, 1), min(_FEWEST_RUNS, affordable), _MOST_RUNS))
        self.duration_s, self.end_s = duration_s, self.runs * duration_s

        rng = np.random.default_rng(seed)
        stops_s, stalls = [np.zeros(0)], [np.zeros((2, 0))]
        cuts_s, losses = [np.zeros((2, 0))], [np.zeros((4, 0))]
        for kind in kinds:
            parts = len(kind.affects_job)
            count = rng.poisson(parts * (self.end_s + kind.repair_s) / kind.mtbf_s)
            at_s = rng.uniform(-kind.repair_s, self.end_s, count)
            part = rng.integers(parts, size=count)
            hits_s = at_s[kind.affects_job[part] & (at_s >= 0)]
            if kind.stalls:
                stalls.append(np.array([hits_s, np.full(len(hits_s), kind.repair_s)]))
                continue
            stops_s.append(hits_s)
            if kind.cuts_fabric:
                cuts_s.append(at_s[kind.affects_job[part]] + np.array([[0.0], [kind.repair_s]]))
            if kind.repair_s > 0:
                losses.append(_gpus_lost(kind, part, at_s))
        self.stops_s, self.stalls = np.concatenate(stops_s), np.hstack(stalls)
        self._cuts_s, self._losses = np.hstack(cuts_s), np.hstack(losses)
        self._thinning = rng.random(len(self.stops_s))

    def thinned_stops_s(self, share: float) -> Floats:
        """Return a random share of the stops. Those of a smaller share are among those of a larger one."""
        return self.stops_s[self._thinning < share]

    def shortages_s(self, supply: GpuSupply) -> Floats:
        """Return the starts and ends of the spans when too few groups work, or the fabric is cut."""
        domain_gpus, group_gpus = supply.domain_gpus, supply.group_gpus
        from_s, to_s, domain, gpus = self._losses[:, domain_gpus[self._losses[2].astype(np.int64)] > 0]
        at_s, change = np.append(from_s, to_s), np.append(-gpus, gpus)
        domain = np.tile(domain, 2).astype(np.int64)
        order = np.lexsort((at_s, domain))
        at_s, domain, change = at_s[order], domain[order], change[order]
        # Each domain's changes add up to zero, so one running sum serves all the domains.
        gpus_after = domain_gpus[domain] + np.cumsum(change)
        groups_gained = (
            np.maximum(gpus_after, 0) // group_gpus - np.maximum(gpus_after - change, 0) // group_gpus
        )
        order = np.argsort(at_s, kind="stable")
        is_short = (domain_gpus // group_gpus).sum() + np.cumsum(groups_gained[order]) < supply.groups
        spans_s = np.hstack([at_s[order][np.diff(is_short, prepend=False)].reshape(-1, 2).T, self._cuts_s])
        within_runs_s: Floats = spans_s[:, (spans_s[1] > 0) & (spans_s[0] < self.end_s)]
        return np.clip(within_runs_s, 0, self.end_s)


def _gpus_lost(kind: FailingParts, failed: Ints, at_s: Floats) -> Floats:
    """Return the rows from, to, domain and GPUs, with a column for each domain of each failed part."""
    domains_of_part = np.bincount(kind.part, minlength=len(kind.affects_job))
    failure, nth = expand(domains_of_part[failed])
    entry = offsets(domains_of_part)[failed[failure]] + nth
    return np.array([at_s[failure], at_s[failure] + kind.repair_s, kind.domain[entry], kind.gpus[entry]])


class TimeShares(NamedTuple):
    """The shares of a run's time, by its use. They add up to 1."""

    useful: float
    slowed: float
    checkpoints: float
    lost: float
    restarting: float
    waiting: float


class RunStatistics(NamedTuple):
    """Each run's useful share, the mean number of interruptions in a run, and the shares over all runs."""

    goodputs: Floats
    interruptions: float
    shares: TimeShares


def run_through(
    history: FailureHistory, stops_s: Floats, shortages_s: Floats, checkpointing: Checkpointing, speed: float
) -> RunStatistics:
    """Run a job that stops at `stops_s`, cannot start during a shortage, and otherwise has this `speed`.

    After a stop the job restarts from its last whole checkpoint. A stop during a restart begins that anew.
    """
    # Time is cut into spans, each from a run's start, a stop or a shortage until the next of those.
    run_starts_s = np.arange(history.runs) * history.duration_s
    from_s = np.concatenate((run_starts_s, stops_s, shortages_s[0]))
    may_restart_s = np.concatenate((np.full(history.runs, -inf), stops_s, shortages_s[1]))
    order = np.argsort(from_s, kind="stable")
    from_s, may_restart_s = from_s[order], np.maximum.accumulate(may_restart_s[order])
    starts_run = order < history.runs
    to_s, ends_run = np.append(from_s[1:], history.end_s), np.append(starts_run[1:], True)
    restarts_s = np.clip(may_restart_s, from_s, to_s)
    resumes_s = np.clip(may_restart_s + checkpointing.restart_s, from_s, to_s)

    stall_at_s, stall_s = history.stalls
    span = np.maximum(from_s.searchsorted(stall_at_s, side="right") - 1, 0)
    stalled_s = np.minimum(
        sum_by(span, stall_s * (stall_at_s >= resumes_s[span]), len(from_s)), to_s - resumes_s
    )
    running_s, interval_s = to_s - resumes_s - stalled_s, checkpointing.interval_s / max(speed, 1e-9)
    checkpoints, rest_s = np.divmod(running_s, interval_s + checkpointing.write_s)
    unsaved_s = np.minimum(rest_s, interval_s)
    kept_s = checkpoints * interval_s + unsaved_s * ends_run

    def share(times_s: Floats) -> float:
        return float(times_s.sum()) / history.end_s

    return RunStatistics(
        goodputs=sum_by(np.cumsum(starts_run) - 1, kept_s * speed, history.runs) / history.duration_s,
        interruptions=len(np.union1d(stops_s, shortages_s[0][shortages_s[0] > 0])) / history.runs,
        shares=TimeShares(
            useful=share(kept_s * speed),
            slowed=share(kept_s * (1 - speed) + stalled_s),
            checkpoints=share(running_s - checkpoints * interval_s - unsaved_s),
            lost=share(unsaved_s * ~ends_run),
            restarting=share(resumes_s - restarts_s),
            waiting=share(restarts_s - from_s),
        ),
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
