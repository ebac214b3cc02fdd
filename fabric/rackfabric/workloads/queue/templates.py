"""What a queued job of some size does: one of a scenario's jobs, or else a shipped kind of work."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache
from math import gcd, log

import numpy as np

from rackfabric.base.arrays import Ints
from rackfabric.base.errors import InputError, located
from rackfabric.jobs.groups import listed_numbers
from rackfabric.jobs.job import Job, Workload

_LARGEST_SERVICE, _LARGEST_FINE_TUNE = 64, 255


@dataclass(frozen=True, eq=False)
class Template:
    """A job's step, for any GPUs. The work in a step `is_fixed` unless its layout may follow the GPUs."""

    name: str
    job: Job
    is_fixed: bool
    is_shipped: bool = False

    def on(self, gpus: Ints) -> Job:
        job = copy(self.job)
        job.settings = job.settings.model_copy(update={"ranks": gpus.tolist(), "name": self.name})
        return job


class Templates:
    """A scenario's jobs by the sizes that their `ranks` give: a range, any size, or those nearest a count."""

    def __init__(self, jobs: Sequence[Job], cluster_gpus: int) -> None:
        self._listed: list[tuple[frozenset[int], Template]] = []
        self._counted: list[tuple[int, Template]] = []
        self._general: list[Template] = []
        for number, job in enumerate(jobs):
            settings = job.settings
            template = Template(settings.name or f"job{number}", job, is_fixed=job.workload is None)
            with located(f"job[{number}]"):
                for key in ("hosts", "placement", "vpod", "start"):
                    if getattr(settings, key):
                        raise InputError(f"the queue places and starts its jobs. Remove `{key}`.")
                if settings.ranks is None:
                    self._general.append(template)
                elif isinstance(settings.ranks, int):
                    self._counted.append((max(settings.ranks, 1), template))
                else:
                    sizes = listed_numbers(settings.ranks, max(cluster_gpus + 1, 2**20))
                    self._listed.append((frozenset(sizes[sizes <= cluster_gpus].tolist()), template))
        self.for_size = cache(self._for_size)

    def _for_size(self, gpus: int) -> Sequence[Template]:
        """Return the templates that the jobs of one size take in turn."""
        exact = [template for size, template in self._counted if size == gpus]
        exact += [template for sizes, template in self._listed if gpus in sizes]
        distances = [abs(log(size / gpus)) for size, _ in self._counted]
        nearest = [
            self._counted[n][1] for n in np.flatnonzero(np.equal(distances, min(distances, default=0)))
        ]
        return exact or self._general or nearest or shipped_templates(gpus)


def shipped_templates(gpus: int) -> Sequence[Template]:
    """Return the work that jobs of a size take in turn. It is assumed, since no public trace tells it."""
    if gpus <= _LARGEST_SERVICE:
        return _shipped("fine-tune", 1), _shipped("serving", gcd(gpus, 32))
    if gpus <= _LARGEST_FINE_TUNE:
        return _shipped("dense", gcd(gpus, 4)), _shipped("fine-tune", 1)
    return _shipped("dense", gcd(gpus, 4)), _shipped("experts", gcd(gpus, 32))


@cache
def _shipped(name: str, group_gpus: int) -> Template:
    from rackfabric.workloads.serving.workload import Serving
    from rackfabric.workloads.training.workload import Training

    workload: Workload
    if name == "fine-tune":
        workload = Training("llama-3.1-70b", tp=1, zero=3)
    elif name == "dense":
        workload = Training("llama-3.1-70b", tp=group_gpus, zero=1)
    elif name == "experts":
        workload = Training("qwen3-235b-a22b", tp=1, ep=group_gpus, zero=1, precision="fp8")
    else:
        workload = Serving("qwen3-235b-a22b", tp=1, ep=group_gpus, batch=16, tokens=4)
    return Template(name, Job(name, workload=workload), is_fixed=True, is_shipped=True)
