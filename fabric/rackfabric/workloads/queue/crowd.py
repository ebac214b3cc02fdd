"""The pace of each running tenant: what its GPUs make of its step, and what its neighbours take from it.

A step lasts a second and a queue weeks, so the jobs are never simulated together. Their steps are at random
phases instead. At each of some random moments, a job gets its fair share of each link against the neighbours
that are sending then, and the engine says how long its step takes at that share.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from rackfabric.base.arrays import Floats, Ints, distinct, offsets, sum_by
from rackfabric.base.errors import InputError, note
from rackfabric.engine.planning.load import hashed, probe_values
from rackfabric.jobs.aligned import aligned_gpus
from rackfabric.jobs.placement import group_sizes_of
from rackfabric.workloads.queue.footprint import Footprint
from rackfabric.workloads.queue.pool import Pool
from rackfabric.workloads.queue.templates import Template, Templates, shipped_templates
from rackfabric.workloads.queue.tenant import Tenant
from rackfabric.workloads.queue.timings import ReferenceTimings, Timing, Timings

_MOMENTS, _ROUNDS = 48, 4
_FULL = 1 + 1e-6
_NOTABLE_CHANGE = 1e-3  # A smaller one is not worth planning the queue again.


class _Sender(NamedTuple):
    timing: Timing
    footprint: Footprint


class Crowd:
    """The `Traffic` of a queue. `template_of` tells what each tenant runs."""

    def __init__(
        self,
        pool: Pool,
        tenants: Sequence[Tenant],
        templates: Templates,
        own: Timings,
        reference: ReferenceTimings,
    ) -> None:
        self._pool, self._own, self._reference = pool, own, reference
        self._senders: dict[Tenant, _Sender] = {}
        self._has_changed = False
        self._laid_out = cache(self._lay_out)
        self.template_of: dict[Tenant, Template] = {}
        turns: Counter[int] = Counter()
        for tenant in tenants:
            choices = templates.for_size(tenant.gpus)
            self.template_of[tenant] = choices[turns[tenant.gpus] % len(choices)]
            turns[tenant.gpus] += 1
        self._in_one_rack: dict[tuple[Template, int], float] = {}

    def add(self, tenant: Tenant) -> float:
        own, key = self._own, (self.template_of[tenant], tenant.gpus)
        is_plain = tenant.racks == 1 and not own.position_matters and not own.cluster.faults
        if is_plain and self._reference(tenant.gpus) is own:
            return 1.0
        if is_plain and key in self._in_one_rack:
            return self._in_one_rack[key]
        template, ranks = self._laid_out(*key)
        self.template_of[tenant] = template
        well_placed = self._reference(tenant.gpus).well_placed(template, ranks).time_per_work
        timing, footprint = own.on(template, self._ranked(tenant, template, ranks))
        slowdown = timing.time_per_work / well_placed if well_placed and timing.time_per_work else 1.0
        if len(footprint.links):
            weighted = footprint._replace(flows=footprint.flows * template.job.settings.weight)
            self._senders[tenant], self._has_changed = _Sender(timing, weighted), True
        elif is_plain and template is key[0]:
            self._in_one_rack[key] = slowdown
        return slowdown

    def _lay_out(self, template: Template, gpus: int) -> tuple[Template, int]:
        """Return the template and the ranks that it runs on. A layout may leave a job's last GPUs idle."""
        reference, errors = self._reference(gpus), []
        for ranks in dict.fromkeys(gpus >> shift << shift for shift in range(gpus.bit_length())):
            try:
                reference.well_placed(template, ranks)
            except InputError as error:
                errors.append(error)
            else:
                return template, ranks
        if template is (fallback := shipped_templates(gpus)[0]):
            raise errors[0]
        note(f"Jobs of {gpus:,} GPUs run the shipped {fallback.name}, not {template.name}: {errors[0]}")
        return self._laid_out(fallback, gpus)

    def _ranked(self, tenant: Tenant, template: Template, ranks: int) -> Ints:
        """Return each rank's GPU: in the hosts' order, as Slurm gives them, and whole segments first."""
        gpus = self._pool.numbers(tenant.held)
        if self._pool.placement == "whole-racks":
            sizes = [tenant.segment] if tenant.segment else []
            return aligned_gpus(
                self._own.cluster, gpus, ranks, [*sizes, *group_sizes_of(template.job, ranks)]
            )
        if tenant.segment:
            rack = self._pool.rack[gpus]
            in_rack = np.bincount(rack)
            place = np.arange(len(gpus)) - offsets(in_rack)[rack]
            gpus = gpus[np.argsort(place >= in_rack[rack] // tenant.segment * tenant.segment, kind="stable")]
        return gpus[:ranks]

    def remove(self, tenant: Tenant) -> None:
        if self._senders.pop(tenant, None):
            self._has_changed = True

    def changes(self) -> Iterable[tuple[Tenant, float]]:
        if not self._has_changed:
            return ()
        self._has_changed, changed = False, []
        for tenant, factor in zip(self._senders, self._slowed_by_neighbours().tolist(), strict=True):
            slowdown = tenant.slowdown_alone * factor
            if factor == 1 or abs(slowdown / tenant.slowdown - 1) > _NOTABLE_CHANGE:
                changed.append((tenant, slowdown))
        return changed

    def _slowed_by_neighbours(self) -> Floats:
        senders = list(self._senders.values())
        slowdowns = np.ones(len(senders))
        if len(senders) < 2 or not len((shared := _contended(senders)).links):
            return slowdowns
        self._own.approximations.add("random-phases")
        jobs, job = distinct(shared.job)
        link, peak, flows = shared.links, shared.peak[:, None], shared.flows[:, None]
        users = np.bincount(link)
        first_of_job, first_of_link = offsets(np.bincount(job))[:-1], offsets(users)[:-1]
        by_link = np.argsort(link, kind="stable")
        # A neighbour that is held up sends for longer. But a job never meets the delay that it causes
        # itself, as in mean value analysis, so that part is left out.
        by_others = 1 - 1 / (np.maximum.reduceat(users[link], first_of_job) - 1)
        moments, duty = _moments(len(jobs))[job], shared.duty
        for _ in range(_ROUNDS if by_others.any() else 1):
            is_sending = moments < duty[:, None]
            taken, rivals = (
                np.add.reduceat(own[by_link], first_of_link)[link] - own
                for own in (is_sending * peak, is_sending * flows)
            )
            stretch = np.maximum.reduceat(
                peak / np.maximum(flows / (flows + rivals), 1 - taken), first_of_job
            )
            for number, stretches in zip(jobs.tolist(), stretch, strict=True):
                timing = senders[number].timing
                crowding = np.maximum(stretches, 1) / timing.footprint.peak.max()
                slowdowns[number] = self._own.slowdowns(timing, crowding).mean()
            sending = 1 + (np.maximum(stretch, 1).mean(axis=1) - 1) * by_others
            duty, before = shared.duty * (sending / (1 + (slowdowns[jobs] - 1) * by_others))[job], duty
            if np.abs(duty - before).max() < 0.5 / _MOMENTS:
                break
        return slowdowns


class _Shared(NamedTuple):
    """A `Footprint`'s columns for several jobs, each entry with its `job`. The links count from 0."""

    job: Ints
    links: Ints
    peak: Floats
    duty: Floats
    flows: Floats


def _contended(senders: Sequence[_Sender]) -> _Shared:
    """Return the links that the jobs together could fill. One stands for all that they use alike."""
    footprints = [sender.footprint for sender in senders]
    job = np.repeat(np.arange(len(senders)), [len(footprint.links) for footprint in footprints])
    links, peak, duty, flows = map(np.concatenate, zip(*footprints, strict=True))
    link = distinct(links)[1]
    can_fill = np.flatnonzero(sum_by(link, peak, 0) > _FULL)
    signature = sum_by(link, probe_values(len(senders))[job] * (peak + np.pi * duty) * (1 + flows), 0)
    is_kept = np.zeros(len(signature), np.bool_)
    is_kept[can_fill[np.unique(hashed(signature[can_fill]), return_index=True)[1]]] = True
    kept = is_kept[link]
    return _Shared(job[kept], (np.cumsum(is_kept) - 1)[link[kept]], peak[kept], duty[kept], flows[kept])


@cache
def _moments(jobs: int) -> Floats:
    """Return how far each job is through its step at each moment. Each job's are spread evenly."""
    evenly = np.tile((np.arange(_MOMENTS) + 0.5) / _MOMENTS, (jobs, 1))
    return np.random.default_rng(0).permuted(evenly, axis=1)
