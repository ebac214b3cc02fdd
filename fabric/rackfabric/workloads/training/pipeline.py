"""One training step under the 1F1B pipeline schedule, plain or interleaved, as the engine's tasks."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from rackfabric.base import limits
from rackfabric.base.errors import InputError
from rackfabric.workloads.llm.passes import Dependencies, Pass, TaskWriter


class PipelinePass(NamedTuple):
    """One micro-batch's pass through one chunk. Chunk c lies on stage c mod stages."""

    backward: bool
    chunk: int
    micro_batch: int


class Buckets(NamedTuple):
    """The collectives for a chunk's weights or gradients. Compute can hide all but `one_layer`'s."""

    one_layer: Pass = ()
    other_layers: Pass = ()


@dataclass(frozen=True)
class Chunk:
    """Consecutive layers: their passes, their sends to other stages, and their data-parallel traffic."""

    forward: Pass
    backward: Pass
    send_activations: Pass = ()
    send_gradients: Pass = ()
    gather: Buckets = Buckets()  # noqa: RUF009 - an immutable tuple
    reduce: Buckets = Buckets()  # noqa: RUF009
    between_copies: Pass = ()  # runs once in a step, after the chunk's last `reduce`


@dataclass(frozen=True)
class Pipeline:
    """The work of one step.

    From `zero` 2 on, gradients are reduced in every backward pass. At 3, weights are gathered in every pass.
    When all gradients are in, `tied_embeddings` runs once, and then each stage's pass in `optimizer_steps`.
    """

    chunks: Sequence[Chunk]
    stages: int
    micro_batches: int
    zero: int = 0
    tied_embeddings: Pass = ()
    optimizer_steps: Sequence[Pass] = ()


def stage_order(
    stage: int, stages: int, interleave: int, micro_batches: int, most_rounds: int | None = None
) -> list[PipelinePass]:
    """Return a stage's passes: some forward, then one forward and one backward, then the rest backward.

    With interleaving, a round of micro-batches passes through one of the stage's chunks before the next.
    Rounds are as equal as possible, and no smaller than the number of stages. `most_rounds` leaves out the
    later rounds.
    """
    rounds = max(micro_batches // stages, 1)
    edges = [-(-micro_batches * n // rounds) for n in range(min(rounds, most_rounds or rounds) + 1)]
    visits = [
        (own_chunk, micro_batch)
        for first, end in pairwise(edges)
        for own_chunk in range(interleave)
        for micro_batch in range(first, end)
    ]
    forward = [PipelinePass(False, own_chunk * stages + stage, batch) for own_chunk, batch in visits]
    backward = [
        PipelinePass(True, (interleave - 1 - own_chunk) * stages + stage, batch)
        for own_chunk, batch in visits
    ]
    ahead = min(_warm_up_passes(stage, stages, interleave, micro_batches), len(visits))
    steady = [one for pair in zip(forward[ahead:], backward, strict=False) for one in pair]
    return forward[:ahead] + steady + backward[len(visits) - ahead :]


def _warm_up_passes(stage: int, stages: int, interleave: int, micro_batches: int) -> int:
    """Return how many forward passes a stage is ahead of its backward ones."""
    later_stages = stages - 1 - stage
    if interleave == 1:
        return later_stages
    largest_round = -(-micro_batches // max(micro_batches // stages, 1))
    return 2 * later_stages + (interleave - 1) * largest_round


def count_tasks(pipeline: Pipeline) -> int:
    """Return about how many tasks a step has."""
    passes: list[Pass] = []
    for chunk in pipeline.chunks:
        passes += [chunk.forward, chunk.backward, chunk.send_activations, chunk.send_gradients]
        if pipeline.zero >= 2:
            passes += chunk.reduce
        if pipeline.zero == 3:
            passes += [*chunk.gather, *chunk.gather]  # for the forward and the backward pass
    return pipeline.micro_batches * sum(len(concurrent) for operations in passes for concurrent in operations)


def write_step(writer: TaskWriter, pipeline: Pipeline) -> dict[PipelinePass, range]:
    """Append one step's tasks, and return those of each pass. A stage is a lane, for all its replicas."""
    if (tasks := count_tasks(pipeline)) > limits.MAX_TASKS:
        raise InputError(
            f"a step of {pipeline.micro_batches:,} micro-batches has {tasks:,} passes and transfers, over "
            f"the limit of {limits.MAX_TASKS:,}. A step is extrapolated only if no other job or timed "
            "fault touches its GPUs or links. Run it so, or use a smaller global batch, pp or interleave."
        )
    interleave = len(pipeline.chunks) // pipeline.stages
    stages = []
    for number in range(pipeline.stages):
        passes = stage_order(number, pipeline.stages, interleave, pipeline.micro_batches)
        stages.append(_StageWriter(writer, pipeline, number, deque(passes)))
    # The passes whose input has been written, each with the tasks that deliver it.
    arrived: dict[PipelinePass, Dependencies] = {
        PipelinePass(False, 0, batch): () for batch in range(pipeline.micro_batches)
    }
    tasks_of = {}
    while arrived:
        ready = [stage for stage in stages if stage.passes and stage.passes[0] in arrived]
        assert ready, "1F1B never deadlocks"
        for stage in ready:
            next_pass, first = stage.passes[0], len(writer.tasks)
            stage.write_next_pass(arrived)
            tasks_of[next_pass] = range(first, len(writer.tasks))
    ends = tuple(task for stage in stages for task in (*stage.last_pass_end, *stage.last_data_traffic))
    ends = writer.add(pipeline.tied_embeddings, ends, 0)
    for number, optimizer_step in enumerate(pipeline.optimizer_steps):
        writer.add(optimizer_step, ends, number)
    return tasks_of


def like_in_two_rounds(one: PipelinePass, stages: int) -> PipelinePass:
    """Return the pass of a step of two rounds that runs as this pass of a step of three does.

    Up to ZeRO 1, only the first round's forward passes meet data-parallel traffic, and the last round's
    backward ones. The middle round is like the others.
    """
    first_later = 2 * stages if one.backward else stages
    return PipelinePass(
        one.backward, one.chunk, one.micro_batch % stages + stages * (one.micro_batch >= first_later)
    )


@dataclass
class _StageWriter:
    """Writes one stage's tasks. Passes, data-parallel traffic and each direction's sends are each a queue."""

    writer: TaskWriter
    pipeline: Pipeline
    number: int
    passes: deque[PipelinePass]
    last_pass_start: Dependencies = ()
    last_pass_end: Dependencies = ()
    last_data_traffic: Dependencies = ()
    last_send: dict[bool, Dependencies] = field(default_factory=dict)  # by whether it went backward

    def _add_data_traffic(self, operations: Pass, after: Dependencies) -> Dependencies:
        if not operations:
            return ()
        self.last_data_traffic = self.writer.add(
            operations, (*after, *self.last_data_traffic), self.number, in_background=True
        )
        return self.last_data_traffic

    def write_next_pass(self, arrived: dict[PipelinePass, Dependencies]) -> None:
        next_pass, zero = self.passes.popleft(), self.pipeline.zero
        chunk = self.pipeline.chunks[next_pass.chunk]
        is_last_batch = next_pass.micro_batch == self.pipeline.micro_batches - 1
        start = (*self.last_pass_end, *arrived.pop(next_pass))
        needed_to_end: Dependencies = ()
        if zero == 3 or (not next_pass.backward and next_pass.micro_batch == 0):
            # The first layer's weights are prefetched. The pass cannot end before the others have arrived.
            start += self._add_data_traffic(chunk.gather.one_layer, self.last_pass_start if zero == 3 else ())
            needed_to_end = self._add_data_traffic(
                chunk.gather.other_layers, self.last_pass_end if zero == 3 else ()
            )
        reduces = next_pass.backward and (zero >= 2 or is_last_batch)
        if reduces:
            if zero >= 2:  # Memory has no room for the unsharded gradients of several passes.
                needed_to_end += self.last_data_traffic
            self._add_data_traffic(chunk.reduce.other_layers, start)
        operations = chunk.backward if next_pass.backward else chunk.forward
        self.last_pass_start = start
        self.last_pass_end = self.writer.add(operations, start, self.number) + needed_to_end
        if reduces:
            self._add_data_traffic(chunk.reduce.one_layer, self.last_pass_end)
            if is_last_batch:
                self._add_data_traffic(chunk.between_copies, self.last_pass_end)
        self._send_result(next_pass, chunk, arrived)

    def _send_result(
        self, ended: PipelinePass, chunk: Chunk, arrived: dict[PipelinePass, Dependencies]
    ) -> None:
        next_chunk = ended.chunk + (-1 if ended.backward else 1)
        if next_chunk == len(self.pipeline.chunks):
            arrived[ended._replace(backward=True)] = ()
        elif next_chunk >= 0:
            delivered = self.last_pass_end
            if send := chunk.send_gradients if ended.backward else chunk.send_activations:
                after = delivered + self.last_send.get(ended.backward, ())
                delivered = self.writer.add(send, after, self.number, in_background=True)
                self.last_send[ended.backward] = delivered
            arrived[PipelinePass(ended.backward, next_chunk, ended.micro_batch)] = delivered
