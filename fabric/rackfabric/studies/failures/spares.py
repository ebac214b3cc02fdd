"""Which spares pay: some GPUs in each of the jobs' racks, or whole racks that stand by."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from rackfabric.base.arrays import Bools, Floats, Ints, bit_mask
from rackfabric.base.sampling import margin_of_mean
from rackfabric.jobs.allocator import Allocator
from rackfabric.studies.failures.standing import NEGLIGIBLE, Runs, StandingJob, runs_for
from rackfabric.workloads.queue.clock import Failure
from rackfabric.workloads.queue.failures import FailingParts, FailureDraws, check_failure_count

_SPARE_RACKS = (0, 1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_SPARE_GROUPS = (0, 1, 2, 4, 8)  # in each rack
_FIRST_FAILURES, _FEWEST_RUNS, _MOST_DOUBLINGS = 400, 4, 5


class SpareOption(NamedTuple):
    """The fields are the columns of the result's `spares`. `verdict` is "best", "tie" or "worse"."""

    spare_gpus_a_rack: int
    spare_racks: int
    goodput: float
    useful_share_of_gpus: float
    verdict: str


class SpareSite(NamedTuple):
    """The racks of a design, and which of its GPUs work and lie in a rack that a job uses."""

    rack_gpus: Ints
    is_usable: Bools
    kinds: Sequence[FailingParts]
    duration_s: float
    seed: int


@dataclass(eq=False)
class _Option:
    spare_gpus: int
    spare_racks: int
    allocator: Allocator
    jobs: Sequence[StandingJob]
    goodputs: Floats = field(default_factory=lambda: np.zeros(0))  # of each run so far
    waiting: float = 0.0

    @property
    def useful_shares(self) -> Floats:
        return self.goodputs * sum(job.gpus for job in self.jobs) / self.allocator.usable.bit_count()

    def run(self, failures: Sequence[Sequence[Failure]], duration_s: float) -> None:
        """Simulate the runs that this option has not had yet."""
        if new := failures[len(self.goodputs) :]:
            runs = Runs.of(self.allocator, self.jobs, new, duration_s)
            self.goodputs = np.append(self.goodputs, runs.goodputs())
            self.waiting = runs.mean_shares().waiting

    def lead_over(self, other: "_Option") -> tuple[float, float]:
        """Return the ends of its lead's confidence interval. Both have met the same failures."""
        runs = min(len(self.goodputs), len(other.goodputs))
        leads = self.useful_shares[:runs] - other.useful_shares[:runs]
        margin = margin_of_mean(leads)
        return leads.mean() - margin, leads.mean() + margin


def spare_options(site: SpareSite, jobs: Sequence[StandingJob], step_gpus: int) -> list[SpareOption]:
    """Try each option, and go on with those that might be the best until they are beaten or cannot matter."""
    rack = np.repeat(np.arange(len(site.rack_gpus)), site.rack_gpus)
    usable_in_rack = np.bincount(rack, site.is_usable).astype(np.int64)
    copied = int(usable_in_rack.argmax())
    counts = [count for count in _SPARE_RACKS if count <= max(int((usable_in_rack > 0).sum()), 2)]
    kinds = [_with_copies(kind, rack == copied, counts[-1]) for kind in site.kinds]
    draws = FailureDraws(kinds, site.seed)
    # A run starts in the steady state, so one that would have very many failures is cut short.
    expected = check_failure_count(site.kinds, site.duration_s)
    site = site._replace(duration_s=site.duration_s * min(_FIRST_FAILURES / 2 / max(expected, 1), 1))
    runs = runs_for(_FIRST_FAILURES, expected, _FEWEST_RUNS)
    failures, options = list(draws.runs(runs, site.duration_s)), []
    for spare_gpus, resized in _resized(jobs, usable_in_rack, step_gpus):
        for count in counts:
            is_usable = np.append(site.is_usable, np.tile(site.is_usable[rack == copied], count))
            rack_gpus = np.append(site.rack_gpus, np.full(count, site.rack_gpus[copied]))
            options.append(
                _Option(spare_gpus, count, Allocator(rack_gpus, bit_mask(is_usable), "block"), resized)
            )
            options[-1].run(failures, site.duration_s)
            if options[-1].waiting < 0.1 * usable_in_rack[copied] / is_usable.sum():
                break  # One more rack would cost ten times what it could save.

    for doublings in range(_MOST_DOUBLINGS + 1):
        best = max(options, key=lambda option: round(option.useful_shares.mean(), 6))
        leads = {option: best.lead_over(option) for option in options if option is not best}
        negligible = NEGLIGIBLE * best.useful_shares.mean()
        rivals = [option for option, (low, high) in leads.items() if low <= 0 and high - low > 2 * negligible]
        if not rivals or doublings == _MOST_DOUBLINGS:
            break
        failures += draws.runs(len(failures), site.duration_s)
        for option in (best, *rivals):
            option.run(failures, site.duration_s)
    return [
        SpareOption(
            option.spare_gpus,
            option.spare_racks,
            float(option.goodputs.mean()),
            float(option.useful_shares.mean()),
            "best" if option is best else "tie" if best.lead_over(option)[0] <= 0 else "worse",
        )
        for option in options
    ]


def _resized(
    jobs: Sequence[StandingJob], rack_gpus: Ints, step_gpus: int
) -> Iterator[tuple[int, Sequence[StandingJob]]]:
    """Yield numbers of spare GPUs a rack, each with a job that fills the rest. Several jobs keep their sizes.

    A job's speed is taken to follow its number of GPUs. A group that fills most of a rack shrinks by
    `step_gpus` at a time. Smaller groups are given up whole.
    """
    if len(jobs) > 1:
        yield int(rack_gpus.sum() - sum(job.gpus for job in jobs)) // int(np.count_nonzero(rack_gpus)), jobs
        return
    [job], most = jobs, int(rack_gpus.max())
    fills_racks = 2 * job.group_gpus > most
    fewest, *more = (
        n * step_gpus if fills_racks else most % job.group_gpus + n * job.group_gpus for n in _SPARE_GROUPS
    )
    for spare_gpus in [fewest, *(count for count in more if count <= most / 4)]:
        size = most - spare_gpus if fills_racks else job.group_gpus
        if gpus := int((np.maximum(rack_gpus - spare_gpus, 0) // size).sum()) * size:
            yield spare_gpus, [job._replace(gpus=gpus, group_gpus=size, homes=())]


def _with_copies(kind: FailingParts, is_copied: Bools, copies: int) -> FailingParts:
    """Add racks after the cluster's last, with the parts that serve only the copied rack."""
    is_own = np.bincount(kind.part, ~is_copied[kind.gpu])[kind.part] == 0
    parts, part = np.unique(kind.part[is_own], return_inverse=True)
    gpu, copy = kind.gpu[is_own] - is_copied.argmax(), np.arange(copies)[:, None]
    return replace(
        kind,
        part=np.append(kind.part, kind.parts + copy * len(parts) + part),
        gpu=np.append(kind.gpu, len(is_copied) + copy * is_copied.sum() + gpu),
    )
