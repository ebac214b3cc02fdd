"""Lower bounds on a training step's time. They only order and prune a search, and are never reported."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate

from rackfabric.base.arrays import Ints
from rackfabric.engine.planning.planner import Planner
from rackfabric.jobs.tasks import KernelTime
from rackfabric.workloads.llm.layers import LayerKernels
from rackfabric.workloads.llm.passes import Pass
from rackfabric.workloads.llm.shape import ModelShape
from rackfabric.workloads.training.layout import TrainLayout
from rackfabric.workloads.training.memory import ChunkContents, chunk_contents, whole_model
from rackfabric.workloads.training.stages import StageBuilder, chunk_compute, layer_kernels, training_roofline

Placer = Callable[[int, Sequence[int]], Ints]  # gives so many GPUs in rank order, for groups of these sizes


class StepBounds:
    """Four lower bounds on a step's time. Each takes longer to find, and is tighter, than the one before.

    Many layouts have the same kernels and transfers, so the times of those are cached.
    """

    def __init__(self, planner: Planner, shape: ModelShape, base: TrainLayout, place: Placer) -> None:
        self._planner, self._shape, self._place = planner, shape, cache(place)
        self.roofline = training_roofline(planner.cluster, shape, base)
        self._layers: dict[tuple[float, ...], LayerKernels] = {}
        self._compute_s: dict[tuple[LayerKernels, Hashable, ChunkContents], float] = {}
        self._first_stages: dict[tuple[LayerKernels, Hashable, int, bytes], StageBuilder] = {}
        self._send_s: dict[Hashable, float] = {}
        self._passes_s: dict[tuple[StageBuilder, ChunkContents], list[float]] = {}

    def gpus_of(self, layout: TrainLayout) -> Ints:
        return self._place(layout.gpus, layout.group_sizes)

    def of_model_s(self, layout: TrainLayout) -> float:
        """Count the compute of equal stages, and the mean stage's wait for the smallest chunks."""
        model = whole_model(self._shape, layout)
        layers_s = self._chunk_compute_s(layout, model._replace(has_embedding=False, has_output_layer=False))
        smallest_share = self._shape.layers // (layout.pp * layout.interleave) / self._shape.layers
        wait_s = layers_s * smallest_share * (layout.pp - 1) / 2
        return self._chunk_compute_s(layout, model) * layout.micro_batches / layout.pp + wait_s

    def of_chunks_s(self, layout: TrainLayout) -> float:
        """Count the compute of the real chunks."""
        chunks = chunk_contents(self._shape, layout)
        compute_s = {chunk: self._chunk_compute_s(layout, chunk) for chunk in set(chunks)}
        return _busiest_stage_s([compute_s[chunk] for chunk in chunks], layout)

    def of_passes_s(self, layout: TrainLayout) -> float:
        """Add the transfers within a pass, and the sends of the middle stage, which may cross halls."""
        passes_s = _busiest_stage_s([sum(both_s) for both_s in self._chunk_passes_s(layout)], layout)
        return max(passes_s, self._middle_send_s(layout) * layout.micro_batches * layout.interleave)

    def of_step_s(self, layout: TrainLayout) -> float:
        """Add the first stage's data-parallel traffic and its optimizer."""
        chunks, gpus = chunk_contents(self._shape, layout), self.gpus_of(layout)
        stage = self._stage(layout, 0, gpus)
        (gather_one_s, gather_others_s), (reduce_one_s, reduce_others_s) = (
            [self._pass_s(operations, gpus) for operations in buckets]
            for buckets in stage.data_parallel(chunks[0])
        )
        # The first chunk's first forward pass comes before all else, and its last backward pass after.
        forward_s, backward_s = self._chunk_passes_s(layout)[0]
        exposed_s = gather_one_s + max(gather_others_s - forward_s, 0)
        exposed_s = exposed_s + reduce_one_s + max(reduce_others_s - backward_s, 0)
        per_micro_batch_s = reduce_one_s + reduce_others_s if layout.zero >= 2 else 0.0
        if layout.gathers_every_pass:
            per_micro_batch_s += 2 * (gather_one_s + gather_others_s)
        passes_s = max(self.of_passes_s(layout) + exposed_s, per_micro_batch_s * layout.micro_batches)
        return passes_s + self._pass_s(stage.optimizer_step(chunks[:: layout.pp]), gpus)

    def _layer_kernels(self, layout: TrainLayout) -> LayerKernels:
        key = (layout.tokens, layout.tp, layout.ep, layout.etp)
        if key not in self._layers:
            self._layers[key] = layer_kernels(self._shape, layout, self.roofline)
        return self._layers[key]

    def _stage(self, layout: TrainLayout, number: int, gpus: Ints) -> StageBuilder:
        return StageBuilder(self._layer_kernels(layout), layout, number, self._planner.cluster.domain[gpus])

    def _recompute_key(self, layout: TrainLayout) -> Hashable:
        shares = layout.recomputed_share(self._shape), layout.offloaded_share(self._shape)
        return layout.recompute, layout.recompute_modules, shares

    def _chunk_compute_s(self, layout: TrainLayout, chunk: ChunkContents) -> float:
        layers = self._layer_kernels(layout)
        key = (layers, self._recompute_key(layout), chunk)
        if key not in self._compute_s:
            compute = chunk_compute(layers, layout, chunk)
            self._compute_s[key] = compute.forward.time_s + compute.backward.time_s
        return self._compute_s[key]

    def _middle_send_s(self, layout: TrainLayout) -> float:
        if layout.pp == 1:
            return 0.0
        key = (layout.tokens, layout.gpus, layout.group_sizes)
        if key not in self._send_s:
            gpus = self.gpus_of(layout)
            self._send_s[key] = self._pass_s(self._stage(layout, layout.pp // 2 - 1, gpus).send(1), gpus)
        return self._send_s[key]

    def _chunk_passes_s(self, layout: TrainLayout) -> list[list[float]]:
        """Time each chunk's two passes on the first group of GPUs alone, which many layouts share."""
        gpus = self.gpus_of(layout)[: layout.group_gpus]
        key = (self._layer_kernels(layout), self._recompute_key(layout), layout.cp, gpus.tobytes())
        if key not in self._first_stages:
            one_group = replace(layout, gpus=len(gpus) * layout.pp, fsdp=0)
            self._first_stages[key] = self._stage(one_group, 0, gpus)
        stage, chunks = self._first_stages[key], chunk_contents(self._shape, layout)
        for chunk in chunks:
            if (stage, chunk) not in self._passes_s:
                self._passes_s[stage, chunk] = [self._pass_s(one, gpus) for one in stage.passes(chunk)]
        return [self._passes_s[stage, chunk] for chunk in chunks]

    def _pass_s(self, operations: Pass, gpus: Ints) -> float:
        total_s, lost_share = 0.0, self.roofline.gpu.lost_to_collectives
        for concurrent in operations:
            compute_s = transfer_s = 0.0
            for _, _, work in concurrent:
                if isinstance(work, KernelTime):
                    compute_s = work.time_s
                else:  # Any GPU may relay here, so that the bound holds whichever GPUs the job has.
                    transfer_s = max(transfer_s, self._planner.plan(work, gpus).time_s)
            total_s += max(transfer_s, compute_s + lost_share * transfer_s)
        return total_s


def _busiest_stage_s(chunks_s: Sequence[float], layout: TrainLayout) -> float:
    """Bound a step by its busiest stage: its passes, and one trip through the stages before it and back."""
    waits_s = accumulate(chunks_s[: layout.pp - 1], initial=0.0)
    return max(
        wait_s + layout.micro_batches * sum(chunks_s[stage :: layout.pp])
        for stage, wait_s in enumerate(waits_s)
    )
