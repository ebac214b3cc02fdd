"""Inference at a fixed batch: a prefill, its cache's transfer, and some decode steps."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from statistics import fmean
from typing import ClassVar

import numpy as np

from rackfabric.engine.timeline import JobRun, TaskRun
from rackfabric.jobs.aligned import stranded_gpus
from rackfabric.jobs.job import JobSite
from rackfabric.jobs.tasks import KernelTime, PlacedJob
from rackfabric.topology.cluster import Cluster
from rackfabric.workloads.llm.fitted import band_factors
from rackfabric.workloads.llm.passes import Dependencies, ModelTask, TaskWriter
from rackfabric.workloads.results import ModelResult, does_not_fit
from rackfabric.workloads.serving.layout import split_by_disturbance
from rackfabric.workloads.serving.replicas import (
    ReplicaGroups,
    ServeLayout,
    cache_transfer,
    most_sequences,
    sequence_cache_bytes,
    weight_bytes,
)

_PREFILL, _CACHE_TRANSFER, _FIRST_DECODE = range(3)  # lanes
_LARGEST_BATCH_ON_CURVE = 1 << 14


@dataclass(frozen=True, kw_only=True)
class DecodePoint:
    """Decoding at one batch size. `time_per_token_s` is `compute_s + hbm_s + network_s + launch_s`.

    Those are the kernels that arithmetic bounds, the kernels that HBM bounds, what transfers add, and the
    kernels' fixed costs. `limited_by` names the largest of the first three. `tokens_per_s_per_gpu` counts
    the decode GPUs in use.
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
class ServeResult(DecodePoint, ServeLayout, ModelResult):
    """A deployment at its own batch size, and from `serve` a `curve` of sizes up to the largest that fits.

    `time_to_first_token_s` is `prefill_s + kv_transfer_s`, with no queue. Memory is a decode GPU's.
    `stranded_gpus` are outside the job but in its racks, and too few there for another whole group. The
    `_low_s` and `_high_s` figures are the ends of the error bands.
    """

    prefill_tp: int
    prefill_ep: int
    decode_gpus: int
    prefill_gpus: int
    idle_gpus: int
    stranded_gpus: int
    replicas: int
    parameters: int
    active_parameters: int
    data_mover: str
    time_per_token_low_s: float
    time_per_token_high_s: float
    time_to_first_token_s: float
    time_to_first_token_low_s: float
    time_to_first_token_high_s: float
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


@dataclass(frozen=True, eq=False)
class Deployment:
    """A model in a checked layout, which decodes `tokens` tokens. The two pools may be the same object.

    With `curve_batch` it only decodes, at that batch, and its result is a `DecodePoint`.
    """

    kind: ClassVar[str] = "serve"
    cluster: Cluster
    prefill: ReplicaGroups
    decode: ReplicaGroups
    offered_gpus: int
    tokens: int
    curve_batch: int | None = None

    @property
    def layout(self) -> ServeLayout:
        return self.decode.layout

    @cached_property
    def _max_batch(self) -> int:
        return most_sequences(self.decode.shape, self.layout, self.decode.roofline.hbm_bytes)

    @cached_property
    def _memory_bytes(self) -> float:
        shape, layout = self.decode.shape, self.layout
        return weight_bytes(shape, layout) + sequence_cache_bytes(shape, layout) * layout.batch

    def curve(self) -> list["Deployment"]:
        """Return the decoding at each doubling of the batch that fits, and at the layout's own batch."""
        most = min(self._max_batch, _LARGEST_BATCH_ON_CURVE)
        doublings = (1 << n for n in range(most.bit_length()))
        return [replace(self, curve_batch=b) for b in sorted({*doublings, most or 1, self.layout.batch})]

    def group_sizes(self, ranks: int) -> Sequence[int]:
        return self.layout.tp, self.layout.group_gpus

    def placed_on(self, site: JobSite) -> PlacedJob:
        layout, decoders = self.layout, split_by_disturbance(self.decode, site)
        writer = TaskWriter([self.prefill.ranks, self.prefill.ranks, *(groups.ranks for groups in decoders)])
        ready: Dependencies = ()
        if self.curve_batch is None:
            ready = writer.add_step(
                self.prefill.prefill(), (), _PREFILL, self.prefill.overlaps(layout.context)
            )
            if self.prefill is not self.decode:
                size_bytes = sequence_cache_bytes(self.decode.shape, layout)
                ready = writer.add(
                    cache_transfer(self.prefill, self.decode, size_bytes), ready, _CACHE_TRANSFER
                )
        batch = self.curve_batch or layout.batch
        for lane, groups in enumerate(decoders, _FIRST_DECODE):
            step, after = groups.decode(batch), ready
            for _ in range(self.tokens):
                after = writer.add_step(step, after, lane, groups.overlaps(batch * (1 + layout.draft_tokens)))
        working = np.union1d(self.prefill.ranks, self.decode.ranks)
        summarize = partial(self._summary, site, writer.tasks, decoders)
        return PlacedJob(
            "",
            site.gpus,
            [*writer.tasks],
            working_ranks=working,
            summarize=summarize,
            memory_bytes=self._memory_bytes,
        )

    def _summary(
        self, site: JobSite, tasks: list[ModelTask], decoders: list[ReplicaGroups], run: JobRun
    ) -> DecodePoint:
        """Return the figures, as means over the job's repeats."""
        rounds = run.rounds(len(tasks))
        lanes: dict[int, list[int]] = {}
        for number, task in enumerate(tasks):
            lanes.setdefault(task.lane, []).append(number)

        def end_s(lane: int) -> float:
            return fmean(
                max((repeat.tasks[n].end_s - repeat.start_s for n in lanes.get(lane, ())), default=0.0)
                for repeat in rounds
            )

        prefill_s = end_s(_PREFILL)
        first_s = max(prefill_s, end_s(_CACHE_TRANSFER))
        steps_s = [(end_s(_FIRST_DECODE + n) - first_s) / self.tokens for n in range(len(decoders))]
        slowest_lane = _FIRST_DECODE + int(np.argmax(steps_s))
        slowest = [repeat.tasks[n] for repeat in rounds for n in lanes[slowest_lane]]
        steps_per_s = sum(
            len(groups.replicas) / step_s for groups, step_s in zip(decoders, steps_s, strict=True)
        )
        tokens = self.layout.tokens_a_step
        kernels = 1 / tokens * _mean_kernel_time(slowest)
        point = self._point(max(steps_s) / tokens, steps_per_s * tokens, kernels)
        return point if self.curve_batch else self._result(site, run, point, prefill_s, first_s)

    def _point(self, step_s: float, steps_per_s: float, kernels: KernelTime) -> DecodePoint:
        batch = self.curve_batch or self.layout.batch
        network_s = step_s - kernels.time_s if step_s > kernels.time_s * (1 + 1e-9) else 0.0
        parts_s = {"compute": kernels.compute_s, "hbm": kernels.hbm_s, "network": network_s}
        return DecodePoint(
            batch=batch,
            time_per_token_s=step_s,
            tokens_per_s=batch * steps_per_s,
            tokens_per_s_per_gpu=batch * steps_per_s / len(self.decode.ranks),
            tokens_per_s_per_user=1 / step_s,
            compute_s=kernels.compute_s,
            hbm_s=kernels.hbm_s,
            network_s=network_s,
            launch_s=kernels.launch_s,
            limited_by=max(parts_s, key=parts_s.__getitem__),
            fits=batch <= self._max_batch,
        )

    def _result(
        self, site: JobSite, run: JobRun, point: DecodePoint, prefill_s: float, first_s: float
    ) -> ServeResult:
        shape, layout = self.decode.shape, self.layout
        prefill_gpus = 0 if self.prefill is self.decode else len(self.prefill.ranks)
        weights, cache = weight_bytes(shape, layout), sequence_cache_bytes(shape, layout)
        token_s, hbm_bytes = point.time_per_token_s, self.decode.roofline.hbm_bytes
        fits = self._memory_bytes + run.others_memory_bytes <= hbm_bytes
        warnings = self.layout_warnings()
        if not fits:
            advice = f"A batch of {self._max_batch:,} fits." if self._max_batch else "Use more GPUs for it."
            warnings.insert(0, does_not_fit(self._memory_bytes, run.others_memory_bytes, hbm_bytes, advice))
        low, high = token_band(
            self.cluster, self.decode, layout.batch, layout.context, token_s, "time per token"
        )
        first_low, first_high = first_token_band(self.cluster, self.prefill, layout.context)
        return ServeResult(
            time_per_token_low_s=low * token_s,
            time_per_token_high_s=high * token_s,
            time_to_first_token_low_s=first_low * first_s,
            time_to_first_token_high_s=first_high * first_s,
            prefill_tp=self.prefill.layout.tp,
            prefill_ep=self.prefill.layout.ep,
            **(asdict(layout) | asdict(replace(point, fits=fits))),
            stranded_gpus=stranded_gpus(site.cluster, site.gpus, site.other_jobs_gpus, layout.group_gpus),
            model=shape.name,
            topology=self.cluster.name,
            parameters=shape.parameters,
            active_parameters=shape.active_parameters,
            decode_gpus=len(self.decode.ranks),
            prefill_gpus=prefill_gpus,
            idle_gpus=self.offered_gpus - len(self.decode.ranks) - prefill_gpus,
            replicas=len(self.decode.replicas),
            data_mover=self.cluster.settings.gpu.data_mover,
            software=self.cluster.settings.software,
            time_to_first_token_s=first_s,
            prefill_s=prefill_s,
            prefill_tokens_per_s_per_gpu=layout.context / self.prefill.layout.tp / prefill_s,
            kv_transfer_s=first_s - prefill_s,
            kv_transfer_bytes=cache * layout.tp if prefill_gpus else 0.0,
            weight_bytes_per_gpu=weights,
            kv_cache_bytes_per_gpu=cache * layout.batch,
            memory_bytes_per_gpu=self._memory_bytes,
            hbm_bytes=hbm_bytes,
            max_batch=self._max_batch,
            curve=(),
            approximations=run.approximations,
            warnings=tuple(warnings),
        )

    def layout_warnings(self) -> list[str]:
        """Return the warnings that hold at any batch."""
        shape, layout, warnings = self.decode.shape, self.layout, []
        if layout.precision == "fp4" and not self.cluster.settings.gpu.fp4_flops:
            warnings.append(
                "This GPU has no FP4 arithmetic: the weights are read as FP4, and multiplied in BF16."
            )
        if shape.experts and (spare := -shape.experts.count % layout.expert_parts):
            warnings.append(
                f"{shape.experts.count} experts do not divide by ep {layout.expert_parts}: the {spare} "
                "spare places hold copies of experts, which are taken to even out the load."
            )
        if layout.overlap and layout.group_gpus == 1:
            warnings.append(
                "Overlap changes nothing here: with tp and ep of 1 there are no transfers to hide."
            )
        if shape.unknown_quantization:
            warnings.append(
                "The config's quantization_config is not modelled: the weights are timed as "
                f"{layout.precision.upper()}, which the precision option sets."
            )
        if 0 < shape.positions < layout.context:
            warnings.append(
                f"A context of {layout.context:,} tokens is longer than the model's "
                f"{shape.positions:,} learned positions."
            )
        return warnings


def token_band(
    cluster: Cluster, decode: ReplicaGroups, batch: float, context: float, token_s: float, kind: str
) -> tuple[float, float]:
    """Return the band's factors for a figure of decoding, where a token takes `token_s` in all."""
    kernels_s = decode.decode_time(batch, context).time_s / decode.layout.tokens_a_step
    network_share = min(max(1 - kernels_s / token_s, 0.0), 0.99)
    return band_factors(
        cluster, kind, lambda gpu: decode.on(gpu).decode_time(batch, context).time_s, network_share
    )


def first_token_band(cluster: Cluster, prefill: ReplicaGroups, tokens: float) -> tuple[float, float]:
    return band_factors(
        cluster, "time to first token", lambda gpu: prefill.on(gpu).prefill_time(tokens).time_s, 0.0
    )


def _mean_kernel_time(runs: list[TaskRun]) -> KernelTime:
    """Return the mean time of the kernels among some tasks, without the time lost to transfers."""
    times = [(run.time_s - run.lost_s) / run.kernels.time_s * run.kernels for run in runs if run.kernels]
    return 1 / len(times) * sum(times, KernelTime())
