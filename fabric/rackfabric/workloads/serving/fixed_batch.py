"""The load of a fixed batch: a prompt on every replica, its cache's transfer, and some decode steps.

Those are few steps, so each is a task of the engine. A load of requests has the same steps, but so many that
`step_times.py` interpolates between them.
"""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rackfabric.base.arrays import Floats, ratio
from rackfabric.engine.job_band import errors_of_sum
from rackfabric.engine.simulation import run_jobs
from rackfabric.engine.timeline import JobRun, TaskRun
from rackfabric.jobs.aligned import stranded_gpus
from rackfabric.jobs.tasks import KernelTime, PlacedJob
from rackfabric.workloads.llm.passes import Dependencies, TaskWriter
from rackfabric.workloads.results import JobErrors, does_not_fit
from rackfabric.workloads.serving.deployment import Deployment, DeploymentResult
from rackfabric.workloads.serving.replicas import ServeLayout, write_decoding

_LARGEST_BATCH_ON_CURVE = 1 << 14


@dataclass(frozen=True, kw_only=True)
class DecodePoint:
    """Decoding at one batch size. `time_per_token_s` is `compute_s + hbm_s + network_s + launch_s`.

    Those are the kernels that arithmetic bounds, the kernels that HBM bounds, what transfers add, and the
    kernels' launches with the host's work on each sequence. `limited_by` names the largest: "compute", "hbm",
    "network" or "launch". `tokens_per_s_per_gpu` counts the decode GPUs in use.
    """

    batch: int
    time_per_token_s: float
    tokens_per_s: float
    tokens_per_s_per_gpu: float
    tokens_per_s_per_user: float
    compute_s: float
    hbm_s: float
    network_s: float
    launch_s: float
    limited_by: str
    fits: bool


@dataclass(frozen=True, kw_only=True)
class ServeResult(DecodePoint, ServeLayout, DeploymentResult):
    """A deployment at its own batch size, and from `serve` a `curve` of sizes up to the largest that fits.

    `time_to_first_token_s` is `prefill_s + kv_transfer_s`, with no queue. Memory is a decode GPU's.
    `stranded_gpus` are outside the job but in its racks, and too few there for another whole group.
    """

    stranded_gpus: int
    replicas: int
    parameters: int
    active_parameters: int
    data_mover: str
    prefill_s: float
    prefill_tokens_per_s_per_gpu: float
    kv_transfer_s: float
    kv_transfer_bytes: float
    weight_bytes_per_gpu: float
    kv_cache_bytes_per_gpu: float
    memory_bytes_per_gpu: float
    hbm_bytes: float
    max_batch: int
    curve: tuple[DecodePoint, ...]


class _SetTimes(NamedTuple):
    prefills_s: Floats  # of each set that prefills
    first_s: float  # until all the prompts' caches are in place
    tokens_s: Floats  # of each set that decodes
    kernels: KernelTime  # of a token of the slowest set


@dataclass(frozen=True, eq=False)
class FixedBatch:
    """Every replica decodes `batch` sequences for some `steps`.

    A load that `only_decodes` has a `DecodePoint` for its result.
    """

    deployment: Deployment
    batch: int
    steps: int = 1
    only_decodes: bool = False

    def curve(self) -> list["FixedBatch"]:
        """Return the decoding at each doubling of the batch that fits, and at this batch."""
        most = min(self.deployment.decode.max_batch, _LARGEST_BATCH_ON_CURVE)
        doublings = (1 << n for n in range(most.bit_length()))
        return [
            replace(self, batch=b, only_decodes=True) for b in sorted({*doublings, most or 1, self.batch})
        ]

    @cached_property
    def _writer(self) -> TaskWriter:
        """The tasks. Their lanes are the sets that prefill, the caches, and the sets that decode."""
        deployment, ready = self.deployment, Dependencies()
        prefill, decode = deployment.prefill, deployment.decode
        prefillers, decoders = deployment.sets[prefill].sets, deployment.sets[decode].sets
        writer = TaskWriter([groups.ranks for groups in (*prefillers, prefill, *decoders)])
        if not self.only_decodes:
            context = decode.layout.context
            kernels = prefill.prefill_time(context)
            for lane, groups in enumerate(prefillers):
                ready += groups.write_step(writer, lane, kernels, context, prefills=True)
            if deployment.has_prefill_pool:
                pairs = deployment.cache_pairs(len(prefill.replicas))
                ready = writer.add(
                    deployment.cache_transfer(pairs, decode.cache_bytes()), ready, len(prefillers)
                )
        write_decoding(writer, decoders, self.batch, self.steps, ready, first_lane=len(prefillers) + 1)
        return writer

    def job(self) -> PlacedJob:
        memory_bytes = self.deployment.decode.memory_bytes(self.batch)
        return replace(self.deployment.job(self._writer), summarize=self._summary, memory_bytes=memory_bytes)

    def _times(self, run: JobRun) -> _SetTimes:
        """Return the times of a run of these tasks, as means over the job's repeats."""
        deployment, tasks = self.deployment, self._writer.tasks
        prefillers, rounds = len(deployment.sets[deployment.prefill].sets), run.rounds(len(tasks))
        lanes = np.array([task.lane for task in tasks])
        ends_s = np.zeros((len(rounds), lanes.max() + 1))
        for lane_ends_s, one in zip(ends_s, rounds, strict=True):
            np.maximum.at(lane_ends_s, lanes, [task.end_s - one.start_s for task in one.tasks])
        before_s, decoded_s = np.split(ends_s.mean(axis=0), [prefillers + 1])
        first_s, tokens_a_step = float(before_s.max()), deployment.decode.layout.tokens_a_step
        in_slowest = np.flatnonzero(lanes == prefillers + 1 + decoded_s.argmax())
        kernels = 1 / tokens_a_step * _mean_kernel_time([one.tasks[n] for one in rounds for n in in_slowest])
        return _SetTimes(before_s[:-1], first_s, (decoded_s - first_s) / self.steps / tokens_a_step, kernels)

    def _replicas_per_s(self, times: _SetTimes) -> tuple[float, float]:
        """Return how many replicas a second prefill a prompt, and how many decode a token."""
        deployment, prefills_s, tokens_s = self.deployment, times.prefills_s, times.tokens_s
        if any(pool.crosses_domains and len(split.sets) > 1 for pool, split in deployment.sets.items()):
            # Such groups may be unequal, and a set goes at its slowest one's pace. So that a disturbance
            # cannot gain throughput by parting them, no set counts as faster than the healthy pool.
            pools, planner = deployment.healthy
            healthy = replace(self, deployment=pools, steps=1)
            least = healthy._times(run_jobs(planner, [healthy.job()]).jobs[0])
            prefills_s = np.maximum(prefills_s, least.prefills_s)
            tokens_s = np.maximum(tokens_s, least.tokens_s)
        prefillers, decoders = (
            np.array([len(groups.replicas) for groups in deployment.sets[pool].sets], np.float64)
            for pool in (deployment.prefill, deployment.decode)
        )
        return float(ratio(prefillers, prefills_s).sum()), float((decoders / tokens_s).sum())

    def _summary(self, run: JobRun) -> DecodePoint:
        decode, times = self.deployment.decode, self._times(run)
        prompts_per_s, tokens_per_s = self._replicas_per_s(times)
        token_s, rate, kernels = float(times.tokens_s.max()), self.batch * tokens_per_s, times.kernels
        network_s = token_s - kernels.time_s if token_s > kernels.time_s * (1 + 1e-9) else 0.0
        parts_s = {
            "compute": kernels.compute_s,
            "hbm": kernels.hbm_s,
            "network": network_s,
            "launch": kernels.launch_s,
        }
        point = DecodePoint(
            batch=self.batch,
            time_per_token_s=token_s,
            tokens_per_s=rate,
            tokens_per_s_per_gpu=rate / len(decode.ranks),
            tokens_per_s_per_user=1 / token_s,
            compute_s=kernels.compute_s,
            hbm_s=kernels.hbm_s,
            network_s=network_s,
            launch_s=kernels.launch_s,
            limited_by=max(parts_s, key=parts_s.__getitem__),
            fits=self.batch <= decode.max_batch,
        )
        return point if self.only_decodes else self._result(run, point, times, prompts_per_s)

    def _result(self, run: JobRun, point: DecodePoint, times: _SetTimes, prompts_per_s: float) -> ServeResult:
        prefill_s, first_s = float(times.prefills_s.max()), times.first_s
        deployment, site, decode = self.deployment, self.deployment.site, self.deployment.decode
        shape, layout = decode.shape, decode.layout
        token_s, cache_bytes = point.time_per_token_s, decode.cache_bytes()
        memory_bytes, hbm_bytes = run.job.memory_bytes, decode.roofline.hbm_bytes
        fits = memory_bytes + run.others_memory_bytes <= hbm_bytes
        warnings = deployment.layout_warnings()
        if not fits:
            advice = f"A batch of {decode.max_batch:,} fits." if decode.max_batch else "Use more GPUs for it."
            warnings.insert(0, does_not_fit(memory_bytes, run.others_memory_bytes, hbm_bytes, advice))
        point = replace(point, fits=fits and deployment.prefill_pool_fits)
        of_first = deployment.first_token_errors(layout.context)
        of_token = deployment.token_errors(self.batch, layout.context, token_s, "time per token")
        decoding_s = self.steps * layout.tokens_a_step * token_s
        return ServeResult(
            **(asdict(layout) | asdict(point) | deployment.figures(first_s, of_first, token_s, of_token)),
            errors=JobErrors(errors_of_sum([(first_s, of_first), (decoding_s, of_token)]), of_token),
            stranded_gpus=stranded_gpus(site.cluster, site.gpus, site.other_jobs_gpus, layout.group_gpus),
            parameters=shape.parameters,
            active_parameters=shape.active_parameters,
            replicas=len(decode.replicas),
            data_mover=site.cluster.settings.gpu.data_mover,
            prefill_s=prefill_s,
            prefill_tokens_per_s_per_gpu=layout.context * prompts_per_s / len(deployment.prefill.ranks),
            kv_transfer_s=first_s - prefill_s,
            kv_transfer_bytes=cache_bytes * layout.tp if deployment.has_prefill_pool else 0.0,
            weight_bytes_per_gpu=decode.weight_bytes,
            kv_cache_bytes_per_gpu=cache_bytes * self.batch,
            memory_bytes_per_gpu=memory_bytes,
            hbm_bytes=hbm_bytes,
            max_batch=decode.max_batch,
            curve=(),
            approximations=tuple(run.approximations),
            warnings=tuple(warnings),
        )


def _mean_kernel_time(runs: list[TaskRun]) -> KernelTime:
    """Return the mean time of the kernels among some tasks, without the time lost to transfers."""
    times = [(run.time_s - run.lost_s) / run.kernels.time_s * run.kernels for run in runs if run.kernels]
    return 1 / len(times) * sum(times, KernelTime())
