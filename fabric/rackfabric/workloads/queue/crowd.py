"""The pace of each running tenant: what its GPUs make of its step, and what its neighbours take from it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from operator import attrgetter

import numpy as np

from rackfabric.base.arrays import Ints, offsets
from rackfabric.base.errors import InputError, note
from rackfabric.jobs.aligned import aligned_gpus
from rackfabric.jobs.allocator import Allocator
from rackfabric.jobs.placement import group_sizes_of
from rackfabric.workloads.queue.footprint import JobFootprint
from rackfabric.workloads.queue.neighbours import Sender, slowed_by_neighbours
from rackfabric.workloads.queue.templates import Template, Templates, shipped_templates
from rackfabric.workloads.queue.tenant import Tenant
from rackfabric.workloads.queue.timings import ReferenceTimings, Timing, Timings

_NOTABLE_CHANGE = 1e-3  # A smaller change of pace is not worth planning the queue again.


class Crowd:
    """The `Traffic` of a queue. `template_of` tells what each tenant runs."""

    def __init__(
        self,
        allocator: Allocator,
        tenants: Sequence[Tenant],
        templates: Templates,
        own: Timings,
        reference: ReferenceTimings,
    ) -> None:
        self._allocator, self._own, self._reference = allocator, own, reference
        self._senders: dict[Tenant, Sender] = {}
        self._at_store: dict[Tenant, Sender] = {}
        self._has_changed = False
        no_gpus = np.zeros(0, np.int64)
        # The slowdown, the GPUs and the aligned GPUs of the job that gains most by where it lies.
        self._best: tuple[float, Ints, Ints] = 1 - _NOTABLE_CHANGE, no_gpus, no_gpus
        self._laid_out = cache(self._lay_out)
        self.template_of: dict[Tenant, Template] = {}
        turns: Counter[int] = Counter()
        for tenant in tenants:
            choices = templates.for_size(tenant.gpus)
            self.template_of[tenant] = choices[turns[tenant.gpus] % len(choices)]
            turns[tenant.gpus] += 1
        self._in_one_rack: dict[tuple[Template, int], float] = {}
        self._largest = {self.template_of[t]: t.gpus for t in sorted(tenants, key=attrgetter("gpus"))}
        self.may_use_the_store = any(map(own.may_use_the_store, self._largest))

    def add(self, tenant: Tenant) -> float:
        own, key = self._own, (self.template_of[tenant], tenant.gpus)
        # Most jobs lie in one healthy rack and share nothing, so their pace is the same wherever they are.
        is_isolated = tenant.racks == 1 and not own.position_matters and not own.cluster.faults
        is_isolated &= not own.may_use_the_store(key[0]) and not (own.has_pcie_switches and tenant.gpus > 1)
        if is_isolated and self._reference(tenant.gpus) is own:
            return 1.0
        if is_isolated and key in self._in_one_rack:
            return self._in_one_rack[key]
        template, ranks = self._laid_out(*key)
        self.template_of[tenant] = template
        reference = self._reference(tenant.gpus)
        aligned = reference.well_placed(template, ranks)
        well_placed = aligned.time_per_work
        timing, footprint = own.on(template, self._ranked(tenant, template, ranks))
        slowdown = timing.time_per_work / well_placed if well_placed and timing.time_per_work else 1.0
        if slowdown < self._best[0] and reference.cluster.settings == own.cluster.settings:
            self._best = slowdown, timing.gpus, aligned.gpus
        if at_store := timing.at_store:
            self._join(self._at_store, tenant, at_store, at_store.footprint)
        if len(footprint.links):
            self._join(self._senders, tenant, timing, footprint)
        elif is_isolated and template is key[0]:
            self._in_one_rack[key] = slowdown
        return slowdown

    def gain_by_placement(self) -> str | None:
        """Tell of the job that gained most over its `aligned` placement on the same hardware, if any did."""
        slowdown, gpus, aligned = self._best
        if not len(gpus):
            return None
        how = "; ".join(self._own.differences(gpus, aligned))
        gain = f"A job of {len(gpus):,} GPUs takes {1 - slowdown:.1%} less time where it lies"
        return f"{gain}: {how}." if how else f"{gain}."

    def _join(self, crowd: dict[Tenant, Sender], tenant: Tenant, timing: Timing, alone: JobFootprint) -> None:
        weighted = alone._replace(flows=alone.flows * timing.template.job.settings.weight)
        crowd[tenant], self._has_changed = Sender(timing, weighted), True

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
        if gpus == self._largest.get(template) and not template.is_shipped:  # so none of its jobs can run it
            raise InputError(f"{template.name}, on {gpus:,} GPUs: {errors[0]}")
        note(f"Jobs of {gpus:,} GPUs run the shipped {fallback.name}, not {template.name}: {errors[0]}")
        return self._laid_out(fallback, gpus)

    def _ranked(self, tenant: Tenant, template: Template, ranks: int) -> Ints:
        """Return each rank's GPU: in the hosts' order, as Slurm gives them, and whole segments first."""
        gpus = self._allocator.numbers(tenant.held)
        if self._allocator.placement == "whole-racks":
            sizes = [tenant.segment] if tenant.segment else []
            return aligned_gpus(
                self._own.cluster, gpus, ranks, [*sizes, *group_sizes_of(template.job, ranks)]
            )
        if tenant.segment:
            rack = self._allocator.rack[gpus]
            in_rack = np.bincount(rack)
            place = np.arange(len(gpus)) - offsets(in_rack)[rack]
            gpus = gpus[np.argsort(place >= in_rack[rack] // tenant.segment * tenant.segment, kind="stable")]
        return gpus[:ranks]

    def remove(self, tenant: Tenant) -> None:
        for crowd in (self._senders, self._at_store):
            if crowd.pop(tenant, None):
                self._has_changed = True

    def changes(self) -> Iterable[tuple[Tenant, float]]:
        if not self._has_changed:
            return ()
        self._has_changed, changed = False, []
        factors: dict[Tenant, float] = {}
        for crowd in (self._senders, self._at_store):
            slowed = slowed_by_neighbours(list(crowd.values()), self._own).tolist()
            for tenant, factor in zip(crowd, slowed, strict=True):  # The two delays add up.
                factors[tenant] = factors.get(tenant, 1.0) - 1 + factor
        for tenant, factor in factors.items():
            slowdown = tenant.slowdown_alone * factor
            if factor == 1 or abs(slowdown / tenant.slowdown - 1) > _NOTABLE_CHANGE:
                changed.append((tenant, slowdown))
        return changed
