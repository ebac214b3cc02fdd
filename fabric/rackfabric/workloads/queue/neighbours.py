"""How much running jobs slow one another on the links that they share.

A step lasts a second and a queue weeks, so the jobs are never simulated together. Their steps are at random
phases instead. At each of some random moments, a job gets its fair share of each link against the neighbours
that are sending then, and the engine says how long its step takes at that share.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from rackfabric.base.arrays import Bools, Floats, distinct, offsets, sum_by
from rackfabric.engine.planning.load import hashed, probe_values
from rackfabric.workloads.queue.footprint import JobFootprint
from rackfabric.workloads.queue.timings import Timing, Timings

_FEWEST_MOMENTS, _MOST_MOMENTS, _SAMPLES = 24, 512, 20_000  # Samples are moments times entries.
_ROUNDS, _SETTLED = 6, 0.01
_FULL = 1 + 1e-6


class Sender(NamedTuple):
    timing: Timing
    footprint: JobFootprint


class _Contended:
    """An entry for each job on each link that the jobs together could fill, in the order of the jobs.

    One link stands for all that the jobs use alike. `jobs` are those that have an entry.
    """

    def __init__(self, senders: Sequence[Sender], channels: int) -> None:
        from scipy.sparse import csr_array

        footprints = [sender.footprint for sender in senders]
        job = np.repeat(np.arange(len(senders)), [len(footprint.links) for footprint in footprints])
        link = distinct(np.concatenate([footprint.links for footprint in footprints]))[1]
        peak, duty, flows = np.hstack([(each.peak, each.duty, each.flows) for each in footprints])
        can_fill = np.flatnonzero(sum_by(link, peak, 0) > _FULL)
        signature = sum_by(link, probe_values(len(senders))[job] * (peak + np.pi * duty) * (1 + flows), 0)
        is_kept = np.zeros(len(signature), np.bool_)
        is_kept[can_fill[np.unique(hashed(signature[can_fill]), return_index=True)[1]]] = True
        kept = is_kept[link]
        self.jobs, self.job = distinct(job[kept])
        self.link, self.peak, self.duty = (np.cumsum(is_kept) - 1)[link[kept]], peak[kept], duty[kept]
        by_link, link_starts = np.argsort(self.link, kind="stable"), offsets(np.bincount(self.link))
        shape = len(link_starts) - 1, len(by_link)
        self._on_link = csr_array((np.ones(len(by_link)), by_link, link_starts), shape)
        self._first_of_job = offsets(np.bincount(self.job))[:-1]

        peers, most_flows = np.array([(each.peers, each.most_flows) for each in footprints])[job[kept]].T
        rival_peers = np.maximum.reduceat(peers[by_link], link_starts[:-1])[self.link]
        self.flows = flows[kept] * np.clip(most_flows * rival_peers / channels, 1, most_flows)

    def of_others(self, values: Floats) -> Floats:
        """Return for each entry the sum over the other entries on its link."""
        on_link: Floats = np.asarray(self._on_link @ values)
        others: Floats = on_link.take(self.link, axis=0)
        others -= values
        return others

    def worst(self, values: Floats) -> Floats:
        """Return each job's greatest value. A job moves at the pace of its worst link."""
        return np.maximum.reduceat(values, self._first_of_job)


def slowed_by_neighbours(senders: Sequence[Sender], timings: Timings) -> Floats:
    """Return each job's time among the others, over its time alone on the same GPUs."""
    slowdowns, channels = np.ones(len(senders)), timings.cluster.settings.library.channels
    if len(senders) < 2 or not len((shared := _Contended(senders, channels)).jobs):
        return slowdowns
    timings.approximations.add("random-phases")
    jobs, job, own = shared.jobs, shared.job, [senders[number].timing for number in shared.jobs.tolist()]
    moments = _moments(len(jobs), int(np.clip(_SAMPLES // len(job), _FEWEST_MOMENTS, _MOST_MOMENTS)))[job]
    burst_s = shared.duty * np.array([timing.step_s for timing in own])[job]
    rival_burst_s = shared.of_others(burst_s * shared.duty) / shared.of_others(shared.duty)
    lengths = (sum_by(job, burst_s, 0) / sum_by(job, rival_burst_s, 0))[:, None]
    # A neighbour that is held up sends for longer. As in mean value analysis, a job does not meet the part of
    # that delay which it causes itself, so only the share `by_others` counts.
    by_others, duty = 1 - 1 / shared.worst(shared.of_others(np.ones(len(job)))), shared.duty
    for _ in range(_ROUNDS):
        stretch, work, outlasts = _stretches(shared, moments < duty[:, None], lengths)
        mean = (work * stretch).sum(axis=1, keepdims=True)
        slowed = timings.slowdowns(own, np.hstack([stretch, mean]))
        slowdowns[jobs] = (1 - outlasts) * (work * slowed[:, :-1]).sum(axis=1) + outlasts * slowed[:, -1]
        longer = (1 + (mean[:, 0] - 1) * by_others) / (1 + (slowdowns[jobs] - 1) * by_others)
        duty, before = shared.duty * longer[job], duty
        if np.abs(duty - before).max() < _SETTLED:
            break
    return slowdowns.round(9)


def _stretches(shared: _Contended, is_sending: Bools, lengths: Floats) -> tuple[Floats, Floats, Floats]:
    """Return jobs x moments: how many times as long a job's transfers take, and its share of them sent then.

    `lengths` are each job's bursts over its neighbours'. The last array tells how far a job's outlast theirs,
    from 0 to 1. A short burst meets whoever is sending when it starts, so each moment has an equal share. A
    long one gets less done at a crowded moment, but makes such moments last, since it holds up the others.
    """
    # These arrays are large, so they are reused.
    peak, flows, sending = shared.peak[:, None], shared.flows[:, None], is_sending.astype(np.float64)
    taken, rivals, count = (shared.of_others(each) for each in (sending * peak, sending * flows, sending))
    rivals += flows
    rate = np.divide(flows, rivals, out=rivals)
    np.minimum(peak, np.maximum(rate, 1 - taken, out=rate), out=rate)
    stretch = shared.worst(peak / rate)
    left = np.subtract(1, rate, out=rate).clip(1e-9, 1, out=rate)
    held_up = np.divide(taken.clip(-1, 1, out=taken), left, out=taken)
    held_up -= 1
    held_up *= np.square(count, out=count)
    lasts = 1 + np.maximum(shared.worst(held_up), 0)
    outlasts = lengths * stretch / (lengths * stretch + lasts)
    work = 1 - outlasts + outlasts * lasts / stretch
    work /= work.sum(axis=1, keepdims=True)
    return stretch, work, (work * outlasts).sum(axis=1)


@lru_cache(256)
def _moments(jobs: int, moments: int) -> Floats:
    """Return how far each job is through its step at each moment. Each job's are spread evenly."""
    evenly = np.tile((np.arange(moments) + 0.5) / moments, (jobs, 1))
    return np.random.default_rng(0).permuted(evenly, axis=1)
