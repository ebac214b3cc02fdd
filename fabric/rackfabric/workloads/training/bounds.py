"""Lower bounds on a training step's time. They only order and prune a search, and are never reported."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate

import numpy as np

from rackfabric.base.arrays import Floats, Ints
from rackfabric.engine.planning.planner import Planner
from rackfabric.jobs.aligned import aligned_gpus
from rackfabric.jobs.tasks import Collective, KernelTime, Transfer
from rackfabric.workloads.llm.layers import LayerKernels
from rackfabric.workloads.llm.passes import Pass
from rackfabric.workloads.training.candidates import Candidates, Sizes
from rackfabric.workloads.training.layout import TrainLayout, gathers_every_pass
from rackfabric.workloads.training.memory import (
    ChunkContents,
    chunk_contents,
    gathered_bytes,
    gradient_bytes,
    least_state_bytes,
    whole_model,
)
from rackfabric.workloads.training.pipeline import Buckets, Chunk, Pipeline
from rackfabric.workloads.training.stages import StageBuilder, chunk_compute, layer_kernels
from rackfabric.workloads.training.unhindered import hidden_traffic_s, timed_pass, unhindered_s

Placer = Callable[[int, Sequence[int]], Ints]  # gives so many GPUs in rank order, for groups of these sizes


class StepBounds:
    """Lower bounds for a search's candidates. Each is slower and tighter than the one before.

    Many layouts have the same kernels and transfers, so the times of those are cached.
    """

    def __init__(self, planner: Planner, candidates: Candidates, place: Placer) -> None:
        self._planner, self._candidates, self._place = planner, candidates, cache(place)
        self._shape, self._roofline = candidates.shape, candidates.roofline
        cluster, working = planner.cluster, candidates.working_gpus
        self._place_group = cache(partial(aligned_gpus, cluster, working))
        self._domain_gpus = int(np.bincount(cluster.domain).max())
        nics_bytes_per_s = planner.bounds.nics_of(working).sum(axis=1).max(initial=0)
        self._domain_bytes_per_s = self._domain_gpus * nics_bytes_per_s or np.inf
        self._layers: dict[tuple[float, ...], LayerKernels] = {}
        self._groups: dict[Hashable, StageBuilder] = {}
        self._passes_s: dict[tuple[StageBuilder, ChunkContents], list[float]] = {}
        self._transfers_s: dict[Hashable, float] = {}
        self._send_s: dict[Hashable, float] = {}

    def gpus_of(self, layout: TrainLayout) -> Ints:
        return self._place(layout.gpus, layout.group_sizes)

    def of_kernels_s(self, group: TrainLayout, sizes: Sizes) -> Floats:
        """Bound the steps of a group's pipelines by the whole model's kernels."""
        compute = chunk_compute(self._layer_kernels(group), group, whole_model(self._shape, group))
        return self._of_equal_stages_s(group, sizes, compute.forward.time_s + compute.backward.time_s, 0.0)

    def of_model_s(self, group: TrainLayout, sizes: Sizes) -> Floats:
        """Add the transfers within a pass."""
        model = whole_model(self._shape, group)
        layers = model._replace(has_embedding=False, has_output_layer=False)
        model_s, layers_s = map(sum, self._chunk_passes_s(group, [model, layers]))
        return self._of_equal_stages_s(group, sizes, model_s, layers_s / model.layers)

    def of_chunks_s(self, layout: TrainLayout) -> float:
        """Bound a step by its busiest stage, with one trip through the stages before it and back."""
        chunks_s = list(map(sum, self._chunk_passes_s(layout, chunk_contents(self._shape, layout))))
        waits_s = accumulate(chunks_s[: layout.pp - 1], initial=0.0)
        stages_s = (
            wait_s + layout.micro_batches * sum(chunks_s[stage :: layout.pp])
            for stage, wait_s in enumerate(waits_s)
        )
        if layout.zero < 2:
            return max(*stages_s, sum(chunks_s))
        [crossing_s] = self._crossing_s(layout, np.array([layout.gpus // layout.pp])) / layout.pp
        repeated_s = crossing_s * self._repeated_bytes(layout, layout.zero, layout.pp)
        return max(*stages_s, sum(chunks_s), layout.micro_batches * float(repeated_s))

    def of_schedule_s(self, layout: TrainLayout, estimates: bool = False) -> float:
        """Follow the schedule, with the data-parallel traffic, as if no transfer slowed anything else.

        Every stage's traffic is timed on the first stage's GPUs. If it `estimates`, it adds what that
        traffic is likely to take from the compute beside it, and is then no longer sure to be a bound.
        """
        contents, gpus = chunk_contents(self._shape, layout), self.gpus_of(layout)
        stage, timed = self._stage(layout, 0), {}
        # Expert groups that do not fill whole domains are split differently, and the worst sets the pace.
        lie_unevenly = layout.ep > self._domain_gpus and layout.ep % self._domain_gpus
        for chunk in set(contents):
            [passes_s] = self._chunk_passes_s(layout, [chunk])
            if estimates and lie_unevenly:
                all_stages = self._stage(replace(layout, pp=1), 0)
                passes_s = [self._pass_s(one, gpus) for one in all_stages.passes(chunk)]
            gather, reduce = (
                Buckets(*(timed_pass(self._pass_s(part, gpus)) for part in buckets))
                for buckets in stage.data_parallel(chunk)
            )
            timed[chunk] = timed_pass(passes_s[0]), timed_pass(passes_s[1]), gather, reduce
        sends = list(map(timed_pass, self._sends_s(layout)))
        chunks = [
            Chunk(
                *timed[chunk][:2],
                sends[number % layout.pp],
                sends[(number - 1) % layout.pp],
                *timed[chunk][2:],
            )
            for number, chunk in enumerate(contents)
        ]
        pipeline = Pipeline(chunks, layout.pp, layout.micro_batches, layout.scheduled_zero)
        optimizer_s = self._pass_s(stage.optimizer_step(contents[:: layout.pp]), gpus)
        lost_s = self._roofline.gpu.lost_to_collectives * hidden_traffic_s(pipeline) if estimates else 0.0
        return max(unhindered_s(pipeline), self.of_chunks_s(layout)) + optimizer_s + lost_s

    def _of_equal_stages_s(self, group: TrainLayout, sizes: Sizes, model_s: float, layer_s: float) -> Floats:
        """Bound steps by their mean stage, given a micro-batch's time. It is inf where nothing fits."""
        shape, (pp, gpus, batch) = self._shape, sizes
        micro_batches = batch * pp * group.tp * group.cp // (gpus * group.micro_batch)
        wait_s = layer_s * (shape.layers // (pp * self._candidates.most_interleave)) * (pp - 1) / 2
        passes_s = np.maximum(model_s * micro_batches / pp + wait_s, model_s)
        crossing_s = self._crossing_s(group, gpus // pp) / pp
        # Only the first round's forward passes can hide the gathering, and the last round's the reducing.
        later_micro_batches = micro_batches - np.ceil(micro_batches / np.maximum(micro_batches // pp, 1))
        once_s = crossing_s * (gathered_bytes(group) + gradient_bytes(group))
        passes_s = np.maximum(passes_s, once_s + model_s * later_micro_batches / pp)
        steps_s = np.full(len(pp), np.inf)
        for zero in self._candidates.zeros:
            step_s = np.maximum(passes_s, micro_batches * crossing_s * self._repeated_bytes(group, zero, pp))
            fits = least_state_bytes(shape, group, zero, pp, gpus) <= self._roofline.hbm_bytes
            steps_s = np.minimum(steps_s, np.where(fits, step_s, np.inf))
        return steps_s

    def _repeated_bytes(self, layout: TrainLayout, zero: int, pp: int | Ints) -> float | Floats:
        """Return the bytes of a parameter that cross between domains for every micro-batch."""
        if zero < 2 or self._candidates.base.fsdp:  # With `fsdp`, they may all stay inside.
            return 0.0
        return gradient_bytes(layout) + 2 * gathered_bytes(layout) * gathers_every_pass(
            zero, layout.reshard, pp
        )

    def _crossing_s(self, group: TrainLayout, stage_gpus: Ints) -> Floats:
        """Return the least time for a byte of each parameter to enter each domain that holds it."""
        model, crossing = whole_model(self._shape, group), np.zeros(len(stage_gpus))
        in_domain = np.bincount(self._planner.cluster.domain[self._gpus_of_group(group)]).max()
        for parameters, split in (
            (model.dense_parameters, group.tp),
            (model.expert_parameters, group.etp * group.ep),
        ):
            elsewhere = np.maximum(1 - max(split, self._domain_gpus) / stage_gpus, 0)
            crossing += parameters * min(split, in_domain) * elsewhere
        return crossing / self._domain_bytes_per_s

    def _gpus_of_group(self, layout: TrainLayout) -> Ints:
        return self._place_group(layout.group_gpus, layout.group_sizes[:3])

    def _layer_kernels(self, layout: TrainLayout) -> LayerKernels:
        key = (layout.tokens, layout.tp, layout.ep, layout.etp)
        if key not in self._layers:
            self._layers[key] = layer_kernels(self._shape, layout, self._roofline)
        return self._layers[key]

    def _stage(self, layout: TrainLayout, number: int) -> StageBuilder:
        return StageBuilder(self._layer_kernels(layout), layout, number)

    def _sends_s(self, layout: TrainLayout) -> list[float]:
        """Time each stage's send to the next. Sends that leave a domain or a hall alike are timed once."""
        if layout.pp == 1:
            return [0.0]
        gpus, cluster, sends_s = self.gpus_of(layout), self._planner.cluster, []
        places = np.stack([cluster.domain[gpus], cluster.hall[gpus]]).reshape(2, layout.pp, -1)
        for stage, leaving in enumerate((places != np.roll(places, -1, axis=1)).mean(axis=2).T.tolist()):
            key = layout.tokens / layout.tp, layout.gpus, *leaving
            if key not in self._send_s:
                self._send_s[key] = self._pass_s(self._stage(layout, stage).send(1), gpus)
            sends_s.append(self._send_s[key])
        return sends_s

    def _chunk_passes_s(self, layout: TrainLayout, chunks: Sequence[ChunkContents]) -> list[list[float]]:
        """Time each chunk's two passes on one group of GPUs, alone and placed at its best."""
        gpus = self._gpus_of_group(layout)
        shares = layout.recomputed_share(self._shape), layout.offloaded_share(self._shape)
        key = (self._layer_kernels(layout), layout.cp, layout.recompute, layout.recompute_modules, shares)
        if key not in self._groups:
            self._groups[key] = self._stage(replace(layout, gpus=len(gpus) * layout.pp, fsdp=0), 0)
        group, passes_s = self._groups[key], {}
        for chunk in set(chunks):
            if (group, chunk) not in self._passes_s:
                self._passes_s[group, chunk] = [self._pass_s(one, gpus) for one in group.passes(chunk)]
            passes_s[chunk] = self._passes_s[group, chunk]
        return [passes_s[chunk] for chunk in chunks]

    def _pass_s(self, operations: Pass, gpus: Ints) -> float:
        total_s, lost_share = 0.0, self._roofline.gpu.lost_to_collectives
        for concurrent in operations:
            compute_s = transfer_s = 0.0
            for _, _, work in concurrent:
                if isinstance(work, KernelTime):
                    compute_s = work.time_s
                else:
                    transfer_s = max(transfer_s, self._transfer_s(work, gpus))
            total_s += max(transfer_s, compute_s + lost_share * transfer_s)
        return total_s

    def _transfer_s(self, work: Transfer, gpus: Ints) -> float:
        """Any GPU may relay here, so that the bound holds whichever GPUs the job has."""
        key: Hashable
        if isinstance(work, Collective):
            key = work.name, work.size_bytes, work.groups.shape, gpus[work.groups].tobytes()
        else:
            key = work.pattern, work.scale_bytes, gpus.tobytes()
        if key not in self._transfers_s:
            self._transfers_s[key] = self._planner.plan(work, gpus).time_s / work.repeat
        return self._transfers_s[key] * work.repeat
