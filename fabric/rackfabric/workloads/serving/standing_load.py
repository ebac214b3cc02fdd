"""The mean kernels and traffic of a service: what other jobs feel of it, and what limits it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from math import log2

import numpy as np

from rackfabric.base.arrays import Floats
from rackfabric.base.errors import NoAnswerError
from rackfabric.engine.driver import DrivenJob
from rackfabric.jobs.tasks import Kernels, KernelTime, PlacedJob, Transfer
from rackfabric.workloads.llm.passes import Dependencies, Pass, TaskWriter
from rackfabric.workloads.serving.deployment import Deployment
from rackfabric.workloads.serving.replicas import ReplicaGroups
from rackfabric.workloads.serving.scheduler import RequestScheduler

# The window of the mean doubles from the shortest to the usual length. Later it grows with the run.
_SHORTEST_WINDOW_S, _USUAL_WINDOW_S, _LEAST_SHARE_OF_RUN = 1e-4, 1.0, 1 / 256
_RATES_PER_DOUBLING = 16  # Rates are rounded, because each new one is a new column for the engine.
_LEAST_PER_S = 1e-4  # An idle service still has a tiny load, since that is how it finds its neighbours.
_STEPS_SAMPLED = 10_000  # enough to count a rare and long kind of step


class StandingLoad:
    """Measures a scheduler's work in each window of time, and puts that on the GPUs and links in the next.

    `deployment` returns the deployment with its present sets of groups. Each set has a load of its own.
    """

    def __init__(
        self, job: DrivenJob, scheduler: RequestScheduler, deployment: Callable[[], Deployment]
    ) -> None:
        self._job, self._scheduler, self._deployment = job, scheduler, deployment
        self._start_s = self._since_s = job.now_s
        self._done: dict[ReplicaGroups, Floats] = {}
        self._sent_bytes = 0.0
        self._load: dict[Kernels | Transfer, float] = {}
        self._kernels = cache(lambda groups, *shape: Kernels(groups.body_time(*shape), groups.ranks))
        pools = deployment()
        self._cache_bytes = max(pools.decode.cache_bytes(), 1.0)
        self._caches = max(len(pools.prefill.replicas), len(pools.decode.replicas))
        if pools.has_prefill_pool:
            self._transfer = pools.cache_transfer(pools.cache_pairs(self._caches), self._cache_bytes)
        self._update()

    def _update(self) -> None:
        job = self._job
        if job.has_left:
            return
        window_s = max(job.now_s - self._since_s, _SHORTEST_WINDOW_S)
        load = {work: _rounded(times / window_s) for work, times in self._work_in_window()}
        if load != self._load:
            with suppress(NoAnswerError):  # On a cut fabric, the steps themselves stall or stop the job.
                job.set_standing_load(load)
                self._load = load
        age_s, self._since_s = job.now_s - self._start_s, job.now_s
        window_s = max(min(age_s, _USUAL_WINDOW_S), age_s * _LEAST_SHARE_OF_RUN, _SHORTEST_WINDOW_S)
        job.at(job.now_s + window_s, self._update)

    def _work_in_window(self) -> Iterator[tuple[Kernels | Transfer, float]]:
        deployment = self._deployment()
        for pool, (sets, set_of) in deployment.sets.items():
            done = self._scheduler.work_done(by_prefill_pool=pool is deployment.prefill)
            work, self._done[pool] = done - self._done.get(pool, 0.0), done
            for number, groups in enumerate(sets):
                decoding, prefilling = work[np.equal(set_of, number)].mean(axis=0).tolist()
                if pool is deployment.decode:
                    yield from self._steps(groups, False, *decoding)
                if pool is deployment.prefill:
                    yield from self._steps(groups, True, *prefilling)
        if deployment.has_prefill_pool:
            sent_bytes, self._sent_bytes = (
                self._scheduler.sent_bytes - self._sent_bytes,
                self._scheduler.sent_bytes,
            )
            yield from _repeated(self._transfer, sent_bytes / self._cache_bytes / self._caches)

    def _steps(
        self, groups: ReplicaGroups, prefills: bool, steps: float, tokens: float, attention_s: float
    ) -> Iterator[tuple[Kernels | Transfer, float]]:
        """Yield the work of a step near the mean size, and how many such steps make up the work done."""
        mean_tokens = max(tokens / steps, 1.0) if steps > 0 else 1.0
        near_tokens = float(2 ** round(log2(mean_tokens)))
        kernels = self._kernels(groups, near_tokens, prefills)
        kernels_s = steps * groups.body_time(mean_tokens, prefills).time_s + attention_s
        yield kernels, kernels_s / kernels.time.time_s
        yield from _repeated(groups.transfers(near_tokens, prefills, 1), tokens / near_tokens)


def _repeated(transfers: Pass, times: float) -> Iterator[tuple[Transfer, float]]:
    return ((work, times) for ops in transfers for _, _, work in ops if not isinstance(work, KernelTime))


def sample_of_work(
    deployment: Deployment, scheduler: RequestScheduler, batch: float, context: float
) -> PlacedJob:
    """Return a job whose time divides as the working time of a service's GPUs did.

    It takes each pool's mean step without a prompt and with one, and then sends caches. Each is repeated in
    proportion to the GPUs that it kept busy. A decoding replica has `batch` sequences of `context` tokens.
    """
    work = {pool: scheduler.work_done(pool is deployment.prefill).sum(axis=0) for pool in deployment.sets}
    share = _STEPS_SAMPLED / sum(sums[:, 0].sum() * pool.layout.group_gpus for pool, sums in work.items())
    lanes = [groups for split in deployment.sets.values() for groups in split.sets]
    writer, after = TaskWriter([groups.ranks for groups in lanes]), Dependencies()
    for pool, sums in work.items():
        decoding = pool.decode_attention(batch if pool is deployment.decode else 0, context)
        for prefills, (steps, tokens, attention_s) in zip((False, True), sums.tolist(), strict=True):
            if not (repeats := round(steps * pool.layout.group_gpus * share)):
                continue
            tokens, attention_s, ends = tokens / steps, attention_s / steps, Dependencies()
            kernels = pool.body_time(tokens, prefills) + decoding
            if prefills:
                kernels += KernelTime(compute_s=max(attention_s - decoding.time_s, 0.0))
            for groups in deployment.sets[pool].sets:
                ends += groups.write_step(
                    writer, lanes.index(groups), kernels, tokens, prefills, after, repeats
                )
            after = ends
    if scheduler.sent_bytes:
        pairs = deployment.cache_pairs(len(deployment.prefill.replicas))
        size_bytes = scheduler.sent_bytes * deployment.prefill.layout.tp * share
        writer.add(deployment.cache_transfer(pairs, size_bytes), after, 0)
    return deployment.job(writer)


def _rounded(per_s: float) -> float:
    return float(2 ** (round(log2(max(per_s, _LEAST_PER_S)) * _RATES_PER_DOUBLING) / _RATES_PER_DOUBLING))
