"""Draw jobs from a mix of sizes, and scale arrivals to a load."""

from dataclasses import replace

import numpy as np

from rackfabric.base import limits
from rackfabric.base.arrays import Bools, Ints, expand
from rackfabric.base.errors import InputError
from rackfabric.formats.jobs.trace import JobMix, JobTrace

# Acme's Kalos cluster (Shanghai AI Lab, https://github.com/InternLM/AcmeTrace, CC BY 4.0), as tabulated in
# harvard-edge/cs249r_book: each size's GPUs, jobs and GPU-seconds.
_KALOS = (
    *((1, 17_176, 7_487_857), (2, 413, 1_071_996), (8, 1_107, 24_738_048), (16, 68, 797_952)),
    *((32, 78, 70_383_840), (64, 130, 69_305_152), (96, 7, 13_839_264), (128, 68, 12_186_752)),
    *((256, 242, 1_127_304_960), (296, 1, 102_120), (320, 4, 4_991_680), (496, 20, 96_472_992)),
    *((504, 36, 529_785_144), (512, 346, 1_462_364_672), (1016, 4, 5_854_192), (1024, 207, 1_906_493_440)),
)
MIXES = {
    "kalos": JobMix(
        gpus=np.array([gpus for gpus, _, _ in _KALOS]),
        jobs=np.array([float(jobs) for _, jobs, _ in _KALOS]),
        mean_duration_s=np.array([gpu_s / gpus / jobs for gpus, jobs, gpu_s in _KALOS]),
    )
}
# The standard deviation of the logarithm of a size's durations. Derived: Kalos's median job runs 124 s, and
# its jobs of one GPU, which are 86% of all, 436 s on average. So this is the root of 2 ln(436 / 124).
_LOG_SIGMA = 1.59


def draw_jobs(mix: JobMix, gpus: int, load: float, span_s: float, seed: int) -> JobTrace:
    """Return jobs that arrive at random over a span, and offer a `load` to so many GPUs.

    A few long jobs make most of the load, which would differ by a tenth between seeds. So each size gets its
    expected number of jobs, whose log-normal durations are spread evenly over the quantiles.
    """
    from scipy.special import ndtr, ndtri

    offered_s = load * gpus * span_s
    expected = mix.jobs * offered_s / float((mix.jobs * mix.gpus) @ mix.mean_duration_s)
    _check_count(float(expected.sum()))
    counts = np.diff(np.rint(np.cumsum(expected)), prepend=0).astype(np.int64)
    if not counts.any():
        raise InputError("no job arrives in so short a time. Lengthen the duration, or raise the load.")
    # Each duration is the mean of its slice of the distribution, so that they add up to the size's mean.
    shares = [np.diff(ndtr(ndtri(np.linspace(0, 1, n + 1)) - _LOG_SIGMA)) * n for n in counts.tolist()]
    sizes = np.repeat(mix.gpus, counts)
    durations_s = np.concatenate(shares) * np.repeat(mix.mean_duration_s, counts)
    durations_s *= offered_s / float(durations_s @ sizes)
    rng = np.random.default_rng([seed, 1])
    order, submit_s = rng.permutation(len(sizes)), np.sort(rng.uniform(0, span_s, len(sizes)))
    sizes, durations_s = sizes[order], durations_s[order]
    # What a job would run past the span's end runs at its start instead, as jobs that are under way then.
    past_s = submit_s + durations_s - span_s
    late = np.flatnonzero(past_s > 0)
    job, lap = expand(np.ceil(past_s[late] / span_s).astype(np.int64))
    under_way_s = np.minimum(past_s[late][job] - lap * span_s, span_s)
    durations_s = np.append(under_way_s, np.minimum(durations_s, span_s - submit_s))
    submit_s, sizes = np.append(np.zeros(len(job)), submit_s), np.append(sizes[late][job], sizes)
    ids = list(map(str, range(len(sizes))))
    return JobTrace(ids, submit_s, sizes, durations_s, durations_s, np.zeros_like(sizes))


def too_large(mix: JobMix, fits: Bools, drawn: int) -> Ints:
    """Return the size of each job that never fits, in the mix's proportion to the `drawn` jobs that do."""
    counts = np.ceil(mix.jobs[~fits] * drawn / mix.jobs[fits].sum()).astype(np.int64)
    _check_count(float(counts.sum()))
    return np.repeat(mix.gpus[~fits], counts)


def _check_count(jobs: float) -> None:
    if jobs > limits.MAX_QUEUED_JOBS:
        raise InputError(
            f"this makes {jobs:,.0f} jobs, over the limit of {limits.MAX_QUEUED_JOBS:,}. "
            "Shorten the duration."
        )


def scaled_to(trace: JobTrace, fits: Bools, gpus: int, load: float, span_s: float) -> JobTrace:
    """Return the first jobs, as many as offer a load over a span, with their gaps stretched or shrunk alike.

    Only a job that `fits` adds to the load.
    """
    work_s = np.cumsum(trace.duration_s * trace.gpus * fits) / gpus / load
    count = int(np.searchsorted(work_s, span_s * (1 + 1e-9), "right"))
    arrivals_s = trace.submit_s[:count][fits[:count]]
    if not len(arrivals_s) or arrivals_s[0] == arrivals_s[-1] or not work_s[count - 1]:
        raise InputError(
            "the jobs all arrive at once or take no time, so no load can be set. Leave it out."
            if count == len(fits)
            else "the trace's first jobs are too much work for this load and duration. Lengthen the duration."
        )
    trace, first_s = trace.only(np.arange(count)), arrivals_s[0]
    stretch = work_s[count - 1] / (arrivals_s[-1] - first_s)
    return replace(trace, submit_s=first_s + (trace.submit_s - first_s) * stretch)
