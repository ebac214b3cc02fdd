"""One training step of a language model in a given layout: its tasks, and its result."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import ClassVar

import numpy as np

from rackfabric.base.arrays import Ints
from rackfabric.base.units import format_size
from rackfabric.engine.timeline import JobRun
from rackfabric.jobs.aligned import stranded_gpus
from rackfabric.jobs.job import Site
from rackfabric.jobs.tasks import Extrapolation, PlacedJob
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.gpu import Gpu
from rackfabric.workloads.llm.band import band_factors
from rackfabric.workloads.llm.passes import ModelTask, TaskWriter
from rackfabric.workloads.llm.roofline import Roofline
from rackfabric.workloads.llm.shape import ModelShape
from rackfabric.workloads.training.breakdown import Breakdown, blend, break_down
from rackfabric.workloads.training.defaults import roofline_of
from rackfabric.workloads.training.layout import Layout, megatron_objection
from rackfabric.workloads.training.memory import Memory, peak_memory
from rackfabric.workloads.training.pipeline import Pipeline, count_tasks, write_step
from rackfabric.workloads.training.result import TrainResult
from rackfabric.workloads.training.stages import chunk_compute, layers_of, training_pipeline, whole_model

_MOST_TASKS_RUN_WHOLE = 5_000  # about half a second
_FEWER_ROUNDS, _MORE_ROUNDS = 2, 3  # of as many micro-batches as there are stages


@dataclass(frozen=True)
class TrainingStep:
    """A model in a checked layout, rank r on `gpus[r]`, out of `offered_gpus`."""

    kind: ClassVar[str] = "train"
    cluster: Cluster
    gpus: Ints
    shape: ModelShape
    layout: Layout
    offered_gpus: int

    @cached_property
    def roofline(self) -> Roofline:
        return roofline_of(self.cluster, self.shape, self.layout)

    @cached_property
    def pipeline(self) -> Pipeline:
        return training_pipeline(self.shape, self.layout, self.roofline, self.cluster.domain[self.gpus])

    def group_sizes(self, ranks: int) -> Sequence[int]:
        return self.layout.group_sizes

    def placed_on(self, site: Site) -> PlacedJob:
        """Return the step's tasks.

        Once the pipeline is full, every round of micro-batches takes as long as the one before, unless
        something disturbs it. So a long step runs with two rounds and with three, and the engine repeats
        the difference.
        """
        layout = self.layout
        rounds = layout.micro_batches / layout.pp
        is_long = rounds > _FEWER_ROUNDS + _MORE_ROUNDS and count_tasks(self.pipeline) > _MOST_TASKS_RUN_WHOLE
        if not (is_long and layout.extrapolate and site.is_undisturbed):
            tasks = self._tasks(layout.micro_batches)
            return PlacedJob("", self.gpus, [*tasks], summarize=partial(self._summary, site, tasks, []))
        fewer, more = (self._tasks(n * layout.pp) for n in (_FEWER_ROUNDS, _MORE_ROUNDS))
        rest = Extrapolation(PlacedJob("", self.gpus, [*fewer]), rounds - _MORE_ROUNDS)
        return PlacedJob(
            "", self.gpus, [*more], summarize=partial(self._summary, site, more, fewer), extrapolation=rest
        )

    def _tasks(self, micro_batches: int) -> list[ModelTask]:
        writer = TaskWriter([self.layout.ranks_of(stage) for stage in range(self.layout.pp)])
        write_step(writer, replace(self.pipeline, micro_batches=micro_batches))
        return writer.tasks

    def _summary(
        self, site: Site, tasks: list[ModelTask], shorter_tasks: list[ModelTask], run: JobRun
    ) -> TrainResult:
        parts = _mean_breakdown(tasks, run)
        if run.shorter and run.job.extrapolation:
            times = run.job.extrapolation.times
            parts = blend([parts, _mean_breakdown(shorter_tasks, run.shorter)], [1 + times, -times])
        stranded = stranded_gpus(site.cluster, site.gpus, site.other_jobs_gpus, self.layout.block)
        return replace(self._result(parts), extrapolated=run.shorter is not None, stranded_gpus=stranded)

    def _result(self, parts: Breakdown) -> TrainResult:
        shape, layout, roofline, step_s = self.shape, self.layout, self.roofline, parts.step_s
        memory = peak_memory(shape, layout, roofline.fused_attention)
        tokens = layout.global_batch * layout.seq_len
        flops = tokens * shape.training_flops(layout.seq_len)
        waiting = min(sum(parts.exposed_s.values()) / step_s, 0.99)
        low, high = band_factors(
            self.cluster, "expert step" if shape.experts else "dense step", self._kernels_s, waiting
        )
        return TrainResult(
            step_time_low_s=low * step_s,
            step_time_high_s=high * step_s,
            model=shape.name,
            topology=self.cluster.name,
            parameters=shape.parameters,
            active_parameters=shape.active_parameters,
            idle_gpus=self.offered_gpus - layout.gpus,
            **{key: value for key, value in asdict(layout).items() if key != "extrapolate"},
            dp=layout.dp,
            micro_batches=layout.micro_batches,
            data_mover=self.cluster.settings.gpu.data_mover,
            software=self.cluster.settings.software,
            step_time_s=step_s,
            tokens_per_s=tokens / step_s,
            tokens_per_s_per_gpu=tokens / step_s / layout.gpus,
            model_flops_per_step=flops,
            mfu=flops / (step_s * layout.gpus * roofline.peak_flops),
            mfu_with_idle=flops / (step_s * self.offered_gpus * roofline.peak_flops),
            mfu_convention=(
                "6 FLOPs for each active weight and token, plus attention with its masked half, and no "
                f"recomputation, over the dense {layout.precision.upper()} peak of the GPUs in use"
            ),
            compute_s=parts.compute_s,
            interference_s=parts.interference_s,
            bubble_s=parts.bubble_s,
            bubble_fraction=parts.bubble_s / step_s,
            exposed_communication_s=sum(parts.exposed_s.values()),
            exposed_by_parallelism_s=parts.exposed_s,
            memory_bytes_per_gpu=memory.total,
            memory_by_use_bytes=asdict(memory),
            hbm_bytes=roofline.hbm_bytes,
            fits=memory.total <= roofline.hbm_bytes,
            warnings=tuple(self._warnings(memory)),
        )

    def _kernels_s(self, gpu: Gpu) -> float:
        layers = layers_of(self.shape, self.layout, Roofline(gpu, self.layout.precision))
        compute = chunk_compute(layers, self.layout, whole_model(self.shape, self.layout))
        return compute.forward.time_s + compute.backward.time_s

    def _warnings(self, memory: Memory) -> list[str]:
        warnings = []
        if memory.total > self.roofline.hbm_bytes:
            warnings.append(
                f"This layout does not fit: it needs {memory.total / 1e9:,.1f} GB on a GPU with "
                f"{format_size(self.roofline.hbm_bytes)} of HBM, and is timed as if it did. "
                "Cut the model further, recompute or offload, or raise the ZeRO stage."
            )
        if np.ptp(self.cluster.domain[self.gpus].reshape(-1, self.layout.tp), axis=1).any():
            warnings.append(
                f"A tensor-parallel group of {self.layout.tp} GPUs spans racks, so its stage waits for the "
                "scale-out network in every layer. Use a tp that divides each rack's ranks."
            )
        if np.ptp(self.cluster.hall[self.gpus].reshape(-1, self.layout.block), axis=1).any():
            warnings.append(
                f"A group of {self.layout.block:,} GPUs that exchanges in every layer spans halls. Give the "
                "job a number of ranks that leaves whole groups in each hall, or search for a layout."
            )
        if self.layout.reshard != "auto" and self.layout.zero != 3:
            warnings.append("reshard has no effect, since only ZeRO 3 gathers weights.")
        if objection := megatron_objection(self.layout):
            warnings.append(f"Megatron-LM would not interleave this layout by default: {objection}.")
        if 0 < self.shape.positions < self.layout.seq_len:
            warnings.append(
                f"Sequences of {self.layout.seq_len:,} tokens are longer than the model's "
                f"{self.shape.positions:,} learned positions."
            )
        return warnings


def _mean_breakdown(tasks: list[ModelTask], run: JobRun) -> Breakdown:
    """Return the mean over a job's repeats of a step."""
    each = [break_down(tasks, one) for one in run.rounds(len(tasks))]
    return blend(each, [1 / len(each)] * len(each))
