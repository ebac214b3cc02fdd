"""Times that a training layout cannot beat. They only order and prune a search; none is ever reported."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import accumulate

from rackfabric.base.arrays import Ints
from rackfabric.engine.planner import Planner
from rackfabric.jobs.tasks import KernelTime
from rackfabric.workloads.llm.layers import Layers
from rackfabric.workloads.llm.passes import Pass, Together
from rackfabric.workloads.llm.shape import ModelShape
from rackfabric.workloads.training.defaults import roofline_of
from rackfabric.workloads.training.layout import Layout
from rackfabric.workloads.training.memory import ChunkContents, chunk_contents
from rackfabric.workloads.training.stages import Stage, chunk_compute, layers_of, whole_model

Placer = Callable[[Layout], Ints]  # gives the GPUs of a layout, in rank order


class StepBounds:
    """Four lower bounds on a step's time. Each takes longer to find, and is tighter, than the one before."""

    def __init__(self, planner: Planner, shape: ModelShape, base: Layout, place: Placer) -> None:
        self._planner, self._shape, self._place = planner, shape, place
        self.roofline = roofline_of(planner.cluster, shape, base)
        self._layers: dict[tuple[float, ...], Layers] = {}
        self._compute_s: dict[tuple[Layers, Hashable, ChunkContents], float] = {}
        self._first_stages: dict[tuple[Layers, Hashable, int, bytes], Stage] = {}
        self._send_s: dict[Hashable, float] = {}
        self._passes_s: dict[tuple[Stage, ChunkContents], list[float]] = {}

    def _layers_of(self, layout: Layout) -> Layers:
        key = (layout.tokens, layout.tp, layout.ep, layout.etp)
        if key not in self._layers:
            self._layers[key] = layers_of(self._shape, layout, self.roofline)
        return self._layers[key]

    def _savings(self, layout: Layout) -> Hashable:
        offloaded = layout.share_of_stage(layout.offload_layers, self._shape)
        return layout.recompute, layout.recompute_modules, layout.recomputed_share(self._shape), offloaded

    def _chunk_s(self, layout: Layout, chunks: ChunkContents) -> float:
        key = (self._layers_of(layout), self._savings(layout), chunks)
        if key not in self._compute_s:
            compute = chunk_compute(key[0], layout, chunks)
            self._compute_s[key] = compute.forward.time_s + compute.backward.time_s
        return self._compute_s[key]

    def of_model_s(self, layout: Layout) -> float:
        """Return the compute of equal stages, and the mean stage's wait for the smallest chunks."""
        whole = whole_model(self._shape, layout)
        layers_s = self._chunk_s(layout, whole._replace(first=False, last=False))
        smallest = self._shape.layers // (layout.pp * layout.interleave) / self._shape.layers
        wait_s = layers_s * smallest * (layout.pp - 1) / 2
        return self._chunk_s(layout, whole) * layout.micro_batches / layout.pp + wait_s

    def of_chunks_s(self, layout: Layout) -> float:
        """Return the compute of the real chunks."""
        chunks = chunk_contents(self._shape, layout)
        each_s = {part: self._chunk_s(layout, part) for part in set(chunks)}
        return _pipelined_s([each_s[part] for part in chunks], layout)

    def of_passes_s(self, layout: Layout) -> float:
        """Add the transfers within a pass, and the sends of the middle stage, which may cross halls."""
        passes_s = _pipelined_s([sum(both_s) for both_s in self._timed_passes_s(layout)], layout)
        return max(passes_s, self._middle_send_s(layout) * layout.micro_batches * layout.interleave)

    def _middle_send_s(self, layout: Layout) -> float:
        key = (layout.tokens, layout.gpus, layout.group_sizes)
        if layout.pp > 1 and key not in self._send_s:
            gpus = self._place(layout)
            stage = Stage(
                self._layers_of(layout), layout, layout.pp // 2 - 1, self._planner.cluster.domain[gpus]
            )
            self._send_s[key] = self._alone_s(stage.sends[1], gpus)
        return self._send_s.get(key, 0.0)

    def of_step_s(self, layout: Layout) -> float:
        """Add the first stage's data-parallel traffic and its optimizer."""
        cluster, chunks = self._planner.cluster, chunk_contents(self._shape, layout)
        gpus = self._place(layout)
        stage = Stage(self._layers_of(layout), layout, 0, cluster.domain[gpus])
        gather_s, reduce_s = (
            [self._alone_s(operations, gpus) for operations in way] for way in stage.syncs(chunks[0])
        )
        # The first chunk's first forward pass comes before all else, and its last backward pass after.
        forward_s, backward_s = self._timed_passes_s(layout)[0]
        ends_s = (
            gather_s[0] + max(gather_s[1] - forward_s, 0) + reduce_s[0] + max(reduce_s[1] - backward_s, 0)
        )
        every_pass_s = sum(reduce_s) * (layout.zero >= 2) + 2 * sum(gather_s) * layout.gathers_every_pass
        update_s = self._alone_s(stage.update(chunks[:: layout.pp]), gpus)
        return max(self.of_passes_s(layout) + ends_s, every_pass_s * layout.micro_batches) + update_s

    def _timed_passes_s(self, layout: Layout) -> list[list[float]]:
        """Time each chunk's two passes on the first whole groups alone, which many layouts share."""
        cluster, layers = self._planner.cluster, self._layers_of(layout)
        gpus = self._place(layout)[: layout.block]
        key = (layers, self._savings(layout), layout.cp, gpus.tobytes())
        if key not in self._first_stages:
            one_replica = replace(layout, gpus=len(gpus) * layout.pp, fsdp=0)
            self._first_stages[key] = Stage(layers, one_replica, 0, cluster.domain[gpus])
        stage, chunks = self._first_stages[key], chunk_contents(self._shape, layout)
        for part in chunks:
            if (stage, part) not in self._passes_s:
                self._passes_s[stage, part] = [
                    self._alone_s(operations, gpus) for operations in stage.passes(part)
                ]
        return [self._passes_s[stage, part] for part in chunks]

    def _alone_s(self, operations: Pass, gpus: Ints) -> float:
        """Any GPU may relay here, so that the bound holds whichever the layout has."""
        return sum(self._together_s(together, gpus) for together in operations)

    def _together_s(self, together: Together, gpus: Ints) -> float:
        compute_s = transfer_s = 0.0
        for _, _, work in together:
            if isinstance(work, KernelTime):
                compute_s = work.time_s
            else:
                transfer_s = max(transfer_s, self._planner.plan(work, gpus).time_s)
        return max(
            transfer_s, compute_s + self._planner.cluster.settings.gpu.lost_to_collectives * transfer_s
        )


def _pipelined_s(chunks_s: Sequence[float], layout: Layout) -> float:
    """Bound a step by its busiest stage: its passes, and one trip through the stages before it and back."""
    waits_s = accumulate(chunks_s[: layout.pp - 1], initial=0.0)
    return max(
        wait_s + layout.micro_batches * sum(chunks_s[stage :: layout.pp])
        for stage, wait_s in enumerate(waits_s)
    )
