"""A language model's inference as the workload of a job: a prefill, its cache's transfer, and decoding."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from math import gcd
from statistics import fmean
from typing import ClassVar, Unpack

import numpy as np

from rackfabric.arrays import Ints, distinct_pairs
from rackfabric.engine.timeline import JobRun, TaskRun
from rackfabric.jobs.aligned import stranded_gpus
from rackfabric.jobs.job import Site
from rackfabric.jobs.tasks import KernelTime, PlacedJob
from rackfabric.llm.models import ModelSource, read_model
from rackfabric.llm.options import ServeJobOptions
from rackfabric.llm.passes import After, ModelTask, Pass, TaskWriter
from rackfabric.llm.roofline import Roofline
from rackfabric.llm.serving import servers
from rackfabric.llm.serving.layout import choose_layout
from rackfabric.llm.serving.result import DecodePoint, ServeResult
from rackfabric.llm.serving.servers import ServeLayout, Servers
from rackfabric.llm.training.defaults import USUAL_TP
from rackfabric.options.declare import checked, takes_options
from rackfabric.topology.cluster import Cluster
from rackfabric.units import format_size

_PREFILL, _CACHE_TRANSFER, _FIRST_DECODE = range(3)  # lanes
_LARGEST_ON_CURVE = 1 << 14


@takes_options
class Serving:
    """One prefill, its cache's transfer and some decode steps, as the `workload` of a `Job`.

    Parameters
    ----------
    model
        A shipped name, the path of a Hugging Face config.json, or a dict of a config's keys.
    **options
        The layout, as for `serve`, and `tokens`.

    Examples
    --------
    >>> from rackfabric import Job, load_cluster, simulate
    >>> job = Job("chat", workload=Serving("deepseek-v3", ep=64, tokens=4))
    >>> simulate(load_cluster(), [job]).jobs[0].figures["idle_gpus"]
    8
    """

    kind: ClassVar[str] = "serve"

    def __init__(self, model: ModelSource, **options: Unpack[ServeJobOptions]) -> None:
        self._options, self._shape = checked(ServeJobOptions, options), read_model(model)

    def group_sizes(self, ranks: int) -> Sequence[int]:
        tp, ep = self._options["tp"], self._options["ep"]
        return (tp or 1, (tp or 1) * (ep or 1)) if tp or ep else (gcd(ranks, USUAL_TP),)

    def on(self, cluster: Cluster, gpus: Ints) -> "Deployment":
        layout, pools = choose_layout(cluster, cluster.domain[gpus], self._shape, self._options)
        roofline = Roofline(cluster.settings.gpu, layout.precision, cluster.ideal)
        decode = Servers(self._shape, layout, roofline, pools.decode, cluster.domain[gpus])
        prefill = replace(decode, ranks=pools.prefill) if self._options["prefill_racks"] else decode
        return Deployment(cluster, prefill, decode, len(gpus), self._options["tokens"])

    def placed_on(self, site: Site) -> PlacedJob:
        return self.on(site.cluster, site.gpus).placed_on(site)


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
        layout, decoders = self.layout, self._decoders(site)
        writer = TaskWriter([self.prefill.ranks, self.prefill.ranks, *(own.ranks for own in decoders)])
        ready: After = ()
        if self.curve_batch is None:
            ready = self._add(writer, self.prefill.prefill(), layout.context, (), _PREFILL)
            if self.prefill is not self.decode:
                ready = writer.add(servers.cache_transfer(self.prefill, self.decode), ready, _CACHE_TRANSFER)
        batch = self.curve_batch or layout.batch
        for lane, own in enumerate(decoders, _FIRST_DECODE):
            step, after = own.decode(batch), ready
            for _ in range(self.tokens):
                after = self._add(writer, step, batch, after, lane)
        working = np.union1d(self.prefill.ranks, self.decode.ranks)
        summarize = partial(self._summary, site, writer.tasks, decoders)
        return PlacedJob("", site.gpus, [*writer.tasks], working_ranks=working, summarize=summarize)

    def _decoders(self, site: Site) -> list[Servers]:
        """Split the decoding groups, which do not wait for each other, by what may slow them.

        Groups that the same faults and the same other jobs touch are simulated once, together.
        """
        groups = self.decode.ranks.reshape(-1, self.layout.group)
        touched = [fault.parts.gpus_touched for fault in (*site.cluster.faults, *site.faults)]
        kind = np.zeros(len(groups), np.int64)
        for gpus in (*touched, *site.other_jobs_gpus):
            is_touched = np.isin(site.gpus[groups], gpus).any(axis=1)
            kind = distinct_pairs(kind, np.asarray(is_touched, np.int64))[2]
        if not kind.any():
            return [self.decode]  # which keeps its routes from one batch to the next
        return [
            replace(self.decode, ranks=groups[kind == number].ravel()) for number in range(kind.max() + 1)
        ]

    def _add(self, writer: TaskWriter, operations: Pass, tokens: int, after: After, lane: int) -> After:
        """Append a pass, which is its kernels and then its transfers, or with overlap both at once."""
        if not self.decode.overlaps(tokens):
            return writer.add(operations, after, lane)
        return writer.add(operations[:1], after, lane) + writer.add(operations[1:], after, lane, True)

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
        point = self._point(max(steps_s), steps_per_s, _mean_kernel_time(slowest))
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
        return ServeResult(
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
            prefill_tokens_per_s_per_gpu=layout.context / layout.tp / prefill_s,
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
        shape, layout, warnings = self.decode.shape, self.layout, []
        if layout.batch > self._max_batch:
            advice = f"A batch of {self._max_batch:,} fits." if self._max_batch else "Use more GPUs for it."
            warnings.append(
                f"This layout does not fit: it needs {memory_bytes / 1e9:,.1f} GB on a GPU with "
                f"{format_size(self.decode.roofline.hbm_bytes)} of HBM, and is timed as if it did. {advice}"
            )
        if shape.experts and (spare := -shape.experts.count % layout.ep):
            warnings.append(
                f"{shape.experts.count} experts do not divide by ep {layout.ep}: the {spare} spare places "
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


def _mean_kernel_time(runs: list[TaskRun]) -> KernelTime:
    """Return the mean time of the kernels among some tasks, less what transfers took from them."""
    each = [(run.time_s - run.lost_s) / run.kernels.time_s * run.kernels for run in runs if run.kernels]
    return 1 / len(each) * sum(each, KernelTime())
