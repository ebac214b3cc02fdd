"""One training step under the 1F1B pipeline schedule, plain or interleaved, as a job."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from rackfabric.base import limits
from rackfabric.base.errors import InputError
from rackfabric.workloads.llm.passes import After, Pass, TaskWriter


class PipelinePass(NamedTuple):
    """One micro-batch's pass through one chunk. Chunk c lies on stage c mod stages."""

    backward: bool
    chunk: int
    micro_batch: int


class Buckets(NamedTuple):
    """A chunk's weights or gradients, a layer at a time: `one` layer's, and the `rest`."""

    one: Pass = ()
    rest: Pass = ()


@dataclass(frozen=True)
class Chunk:
    """Neighbouring layers: their passes, what they send on and back, and their data-parallel traffic."""

    forward: Pass
    backward: Pass
    send_on: Pass = ()
    send_back: Pass = ()
    gather: Buckets = Buckets()  # noqa: RUF009 - an immutable tuple
    reduce: Buckets = Buckets()  # noqa: RUF009
    between_copies: Pass = ()  # once a step, after its last reduction


@dataclass(frozen=True)
class Pipeline:
    """`zero` is the ZeRO stage: from 2, gradients are reduced in every pass; at 3, weights are gathered too.

    When all gradients are in, `closing` runs once, and then each stage's pass in `updates`.
    """

    chunks: Sequence[Chunk]
    stages: int
    micro_batches: int
    zero: int = 0
    closing: Pass = ()
    updates: Sequence[Pass] = ()


def stage_order(
    stage: int, stages: int, interleave: int, micro_batches: int, most_rounds: int | None = None
) -> list[PipelinePass]:
    """Return a stage's passes: some forward, then one forward and one backward, then the rest backward.

    Interleaved micro-batches go round the chunks in groups, as equal as can be and no smaller than the
    number of stages. `most_rounds` leaves out the later groups.
    """
    rounds = max(micro_batches // stages, 1)
    edges = [-(-micro_batches * n // rounds) for n in range(min(rounds, most_rounds or rounds) + 1)]
    visits = [
        (lap, micro_batch)
        for group in pairwise(edges)
        for lap in range(interleave)
        for micro_batch in range(*group)
    ]
    forward = [PipelinePass(False, lap * stages + stage, batch) for lap, batch in visits]
    backward = [PipelinePass(True, (interleave - 1 - lap) * stages + stage, batch) for lap, batch in visits]
    ahead = min(warm_up(stage, stages, interleave, micro_batches), len(visits))
    steady = [one for pair in zip(forward[ahead:], backward, strict=False) for one in pair]
    return forward[:ahead] + steady + backward[len(visits) - ahead :]


def warm_up(stage: int, stages: int, interleave: int, micro_batches: int) -> int:
    """Return how many forward passes a stage is ahead of its backward ones."""
    later = stages - 1 - stage
    if interleave == 1:
        return later
    group = -(-micro_batches // max(micro_batches // stages, 1))
    return 2 * later + (interleave - 1) * group


def count_tasks(pipeline: Pipeline) -> int:
    """Return about how many tasks a step has."""
    passes: list[Pass] = []
    for chunk in pipeline.chunks:
        passes += [chunk.forward, chunk.backward, chunk.send_on, chunk.send_back]
        if pipeline.zero >= 2:
            passes += chunk.reduce
        if pipeline.zero == 3:
            passes += [*chunk.gather, *chunk.gather]  # for the forward and the backward pass
    return pipeline.micro_batches * sum(len(together) for operations in passes for together in operations)


def write_step(writer: TaskWriter, pipeline: Pipeline) -> None:
    """Append one step's tasks. Each stage is a lane, simulated once for all its replicas."""
    if (tasks := count_tasks(pipeline)) > limits.MAX_TASKS:
        raise InputError(
            f"a step of {pipeline.micro_batches:,} micro-batches has {tasks:,} passes and transfers, over "
            f"the limit of {limits.MAX_TASKS:,}. A step is extrapolated only if it has the cluster to "
            "itself and no timed fault. Run it so, or use a smaller global batch, pp or interleave."
        )
    interleave = len(pipeline.chunks) // pipeline.stages
    stages = [
        _Stage(
            writer, pipeline, n, deque(stage_order(n, pipeline.stages, interleave, pipeline.micro_batches))
        )
        for n in range(pipeline.stages)
    ]
    arrived: dict[PipelinePass, After] = {
        PipelinePass(False, 0, batch): () for batch in range(pipeline.micro_batches)
    }
    while arrived:
        ready = [stage for stage in stages if stage.passes and stage.passes[0] in arrived]
        assert ready, "1F1B never deadlocks"
        for stage in ready:
            stage.run_next_pass(arrived)
    ends = tuple(task for stage in stages for task in (*stage.busy, *stage.data_traffic))
    ends = writer.add(pipeline.closing, ends, 0)
    for number, update in enumerate(pipeline.updates):
        writer.add(update, ends, number)


@dataclass
class _Stage:
    """A pipeline stage. Its passes, its sends in each direction and its data-parallel traffic keep order."""

    writer: TaskWriter
    pipeline: Pipeline
    number: int
    passes: deque[PipelinePass]
    busy: After = ()
    last_start: After = ()
    data_traffic: After = ()
    sending: dict[bool, After] = field(default_factory=lambda: {False: (), True: ()})

    def _add_data_traffic(self, operations: Pass, after: After) -> After:
        if not operations:
            return ()
        self.data_traffic = self.writer.add(
            operations, (*after, *self.data_traffic), self.number, in_background=True
        )
        return self.data_traffic

    def run_next_pass(self, arrived: dict[PipelinePass, After]) -> None:
        next_pass, zero = self.passes.popleft(), self.pipeline.zero
        chunk = self.pipeline.chunks[next_pass.chunk]
        start, late = (*self.busy, *arrived.pop(next_pass)), tuple[int, ...]()
        if zero == 3 or (not next_pass.backward and next_pass.micro_batch == 0):
            # The first layer's weights are fetched ahead; the pass cannot end before the rest are in.
            start += self._add_data_traffic(chunk.gather.one, self.last_start if zero == 3 else ())
            late = self._add_data_traffic(chunk.gather.rest, self.busy if zero == 3 else ())
        reduces = next_pass.backward and (
            zero >= 2 or next_pass.micro_batch == self.pipeline.micro_batches - 1
        )
        if reduces:
            if zero >= 2:  # there is room for only so many whole gradients
                late += self.data_traffic
            self._add_data_traffic(chunk.reduce.rest, start)
        self.last_start = start
        self.busy = (
            self.writer.add(chunk.backward if next_pass.backward else chunk.forward, start, self.number)
            + late
        )
        if reduces:
            self._add_data_traffic(chunk.reduce.one, self.busy)
            if next_pass.micro_batch == self.pipeline.micro_batches - 1:
                self._add_data_traffic(chunk.between_copies, self.busy)
        self._send_result(next_pass, chunk, arrived)

    def _send_result(self, next_pass: PipelinePass, chunk: Chunk, arrived: dict[PipelinePass, After]) -> None:
        following = next_pass.chunk + (-1 if next_pass.backward else 1)
        if following == len(self.pipeline.chunks):
            arrived[next_pass._replace(backward=True)] = ()
        elif following >= 0:
            send, sent = chunk.send_back if next_pass.backward else chunk.send_on, self.busy
            if send:
                sent = self.writer.add(
                    send, sent + self.sending[next_pass.backward], self.number, in_background=True
                )
                self.sending[next_pass.backward] = sent
            arrived[PipelinePass(next_pass.backward, following, next_pass.micro_batch)] = sent
