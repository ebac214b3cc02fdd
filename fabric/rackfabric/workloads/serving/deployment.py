"""Inference at a fixed batch: a prefill, its cache's transfer, and some decode steps."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from statistics import fmean
from typing import ClassVar

import numpy as np

from rackfabric.base.units import format_size
from rackfabric.engine.timeline import JobRun, TaskRun
from rackfabric.jobs.aligned import stranded_gpus
from rackfabric.jobs.job import Site
from rackfabric.jobs.tasks import KernelTime, PlacedJob
from rackfabric.topology.cluster import Cluster
from rackfabric.workloads.llm.band import band_factors
from rackfabric.workloads.llm.passes import After, ModelTask, TaskWriter
from rackfabric.workloads.serving import servers
from rackfabric.workloads.serving.layout import alike_sets
from rackfabric.workloads.serving.result import DecodePoint, ServeResult
from rackfabric.workloads.serving.servers import ServeLayout, Servers

_PREFILL, _CACHE_TRANSFER, _FIRST_DECODE = range(3)  # lanes
_LARGEST_ON_CURVE = 1 << 14


@dataclass(frozen=True, eq=False)
class Deployment:
    """A model in a checked layout, which decodes `tokens` tokens. Without prefill racks, the pools are one.

    With `curve_batch` it only decodes, at that batch, and its result is a `DecodePoint`.
    """

    kind: ClassVar[str] = "serve"
    cluster: Cluster
    prefill: Servers
    decode: Servers
    offered_gpus: int
    tokens: int
    curve_batch: int | None = None

    @property
    def layout(self) -> ServeLayout:
        return self.decode.layout

    @cached_property
    def _max_batch(self) -> int:
        return servers.most_sequences(self.decode.shape, self.layout, self.decode.roofline.hbm_bytes)

    def curve(self) -> list["Deployment"]:
        """Return the decoding at each doubling of the batch that fits, and at the layout's own batch."""
        most = min(self._max_batch, _LARGEST_ON_CURVE)
        doublings = (1 << n for n in range(most.bit_length()))
        return [replace(self, curve_batch=b) for b in sorted({*doublings, most or 1, self.layout.batch})]

    def group_sizes(self, ranks: int) -> Sequence[int]:
        return self.layout.tp, self.layout.group

    def placed_on(self, site: Site) -> PlacedJob:
        layout, decoders = self.layout, alike_sets(self.decode, site)
        writer = TaskWriter([self.prefill.ranks, self.prefill.ranks, *(own.ranks for own in decoders)])
        ready: After = ()
        if self.curve_batch is None:
            ready = writer.add_step(
                self.prefill.prefill(), (), _PREFILL, self.prefill.overlaps(layout.context)
            )
            if self.prefill is not self.decode:
                size_bytes = servers.sequence_cache_bytes(self.decode.shape, layout)
                ready = writer.add(
                    servers.cache_transfer(self.prefill, self.decode, size_bytes), ready, _CACHE_TRANSFER
                )
        batch = self.curve_batch or layout.batch
        for lane, own in enumerate(decoders, _FIRST_DECODE):
            step, after = own.decode(batch), ready
            for _ in range(self.tokens):
                after = writer.add_step(step, after, lane, own.overlaps(batch * (1 + layout.draft_tokens)))
        working = np.union1d(self.prefill.ranks, self.decode.ranks)
        summarize = partial(self._summary, site, writer.tasks, decoders)
        return PlacedJob("", site.gpus, [*writer.tasks], working_ranks=working, summarize=summarize)

    def _summary(
        self, site: Site, tasks: list[ModelTask], decoders: list[Servers], run: JobRun
    ) -> DecodePoint:
        """Return the figures of the mean of a job's repeats."""
        rounds = run.rounds(len(tasks))
        lanes: dict[int, list[int]] = {}
        for number, task in enumerate(tasks):
            lanes.setdefault(task.lane, []).append(number)

        def end_s(lane: int) -> float:
            numbers = lanes.get(lane, ())
            return fmean(max((r.tasks[n].end_s - r.start_s for n in numbers), default=0.0) for r in rounds)

        prefill_s = end_s(_PREFILL)
        first_s = max(prefill_s, end_s(_CACHE_TRANSFER))
        steps_s = [(end_s(_FIRST_DECODE + n) - first_s) / self.tokens for n in range(len(decoders))]
        slowest = [r.tasks[n] for r in rounds for n in lanes[_FIRST_DECODE + int(np.argmax(steps_s))]]
        steps_per_s = sum(len(own.replicas) / step_s for own, step_s in zip(decoders, steps_s, strict=True))
        each = self.layout.tokens_a_step
        point = self._point(max(steps_s) / each, steps_per_s * each, 1 / each * _mean_kernel_time(slowest))
        if self.curve_batch:
            return point
        stranded = stranded_gpus(site.cluster, site.gpus, site.other_jobs_gpus, self.layout.group)
        return replace(self._result(point, prefill_s, first_s), stranded_gpus=stranded)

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

    def _result(self, point: DecodePoint, prefill_s: float, first_s: float) -> ServeResult:
        shape, layout = self.decode.shape, self.layout
        prefill_gpus = 0 if self.prefill is self.decode else len(self.prefill.ranks)
        weights, cache = servers.weight_bytes(shape, layout), servers.sequence_cache_bytes(shape, layout)
        token_s = point.time_per_token_s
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
            **asdict(point),
            **{key: value for key, value in asdict(layout).items() if key != "batch"},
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
            memory_bytes_per_gpu=weights + cache * layout.batch,
            hbm_bytes=self.decode.roofline.hbm_bytes,
            max_batch=self._max_batch,
            warnings=tuple(self._warnings(weights + cache * layout.batch)),
        )

    def _warnings(self, memory_bytes: float) -> list[str]:
        layout, warnings = self.layout, []
        if layout.batch > self._max_batch:
            advice = f"A batch of {self._max_batch:,} fits." if self._max_batch else "Use more GPUs for it."
            warnings.append(
                f"This layout does not fit: it needs {memory_bytes / 1e9:,.1f} GB on a GPU with "
                f"{format_size(self.decode.roofline.hbm_bytes)} of HBM, and is timed as if it did. {advice}"
            )
        return warnings + self.cautions()

    def cautions(self) -> list[str]:
        """Return the warnings that hold at any batch."""
        shape, layout, warnings = self.decode.shape, self.layout, []
        if layout.precision == "fp4" and not self.cluster.settings.gpu.fp4_flops:
            warnings.append(
                "This GPU has no FP4 arithmetic: the weights are read as FP4, and multiplied in BF16."
            )
        if shape.experts and (spare := -shape.experts.count % layout.expert_parts):
            warnings.append(
                f"{shape.experts.count} experts do not divide by ep {layout.expert_parts}: the {spare} "
                "spare places "
                "hold copies of experts, which are taken to even out the load."
            )
        if layout.overlap and layout.group == 1:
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
    cluster: Cluster, decode: Servers, batch: float, context: float, token_s: float, kind: str
) -> tuple[float, float]:
    """Return the band's factors for a figure of decoding, where a token takes `token_s` in all."""
    kernels_s = decode.decode_time(batch, context).time_s / decode.layout.tokens_a_step
    waiting = min(max(1 - kernels_s / token_s, 0.0), 0.99)
    return band_factors(cluster, kind, lambda gpu: decode.on(gpu).decode_time(batch, context).time_s, waiting)


def first_token_band(cluster: Cluster, prefill: Servers, tokens: float) -> tuple[float, float]:
    return band_factors(
        cluster, "time to first token", lambda gpu: prefill.on(gpu).prefill_time(tokens).time_s, 0.0
    )


def _mean_kernel_time(runs: list[TaskRun]) -> KernelTime:
    """Return the mean time of the kernels among some tasks, less what transfers took from them."""
    each = [(run.time_s - run.lost_s) / run.kernels.time_s * run.kernels for run in runs if run.kernels]
    return 1 / len(each) * sum(each, KernelTime())
