"""One training step under the 1F1B pipeline schedule, plain or interleaved, as a job."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from rackfabric import limits
from rackfabric.errors import InputError
from rackfabric.llm.passes import After, Pass, Script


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
    """Return a stage's turns: some forward, then one forward and one backward, then the rest backward.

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
    steady = [turn for pair in zip(forward[ahead:], backward, strict=False) for turn in pair]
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
        passes += [*chunk.reduce] * (pipeline.zero >= 2) + [*chunk.gather] * 2 * (pipeline.zero == 3)
    return pipeline.micro_batches * sum(len(beat) for beats in passes for beat in beats)


def write_step(script: Script, pipeline: Pipeline) -> None:
    """Append one step's tasks to a job. Each stage is one processor."""
    if (tasks := count_tasks(pipeline)) > limits.MAX_TASKS:
        raise InputError(
            f"a step of {pipeline.micro_batches:,} micro-batches has {tasks:,} passes and transfers, over "
            f"the limit of {limits.MAX_TASKS:,}. Use a smaller global batch, pp or interleave."
        )
    interleave = len(pipeline.chunks) // pipeline.stages
    stages = [
        _Stage(
            script, pipeline, n, deque(stage_order(n, pipeline.stages, interleave, pipeline.micro_batches))
        )
        for n in range(pipeline.stages)
    ]
    arrived: dict[PipelinePass, After] = {
        PipelinePass(False, 0, batch): () for batch in range(pipeline.micro_batches)
    }
    while arrived:
        ready = [stage for stage in stages if stage.turns and stage.turns[0] in arrived]
        assert ready, "1F1B never deadlocks"
        for stage in ready:
            stage.take_turn(arrived)
    ends = tuple(task for stage in stages for task in (*stage.busy, *stage.syncing))
    ends = script.play(pipeline.closing, ends, 0)
    for number, update in enumerate(pipeline.updates):
        script.play(update, ends, number)


@dataclass
class _Stage:
    """Three queues, each in order: the passes, the sends of each direction, and data-parallel traffic."""

    script: Script
    pipeline: Pipeline
    number: int
    turns: deque[PipelinePass]
    busy: After = ()
    last_start: After = ()
    syncing: After = ()
    sending: dict[bool, After] = field(default_factory=lambda: {False: (), True: ()})

    def _sync(self, beats: Pass, after: After) -> After:
        if not beats:
            return ()
        self.syncing = self.script.play(beats, (*after, *self.syncing), self.number, beside=True)
        return self.syncing

    def take_turn(self, arrived: dict[PipelinePass, After]) -> None:
        turn, zero = self.turns.popleft(), self.pipeline.zero
        chunk = self.pipeline.chunks[turn.chunk]
        start, late = (*self.busy, *arrived.pop(turn)), tuple[int, ...]()
        if zero == 3 or (not turn.backward and turn.micro_batch == 0):
            # The first layer's weights are fetched ahead; the pass cannot end before the rest are in.
            start += self._sync(chunk.gather.one, self.last_start if zero == 3 else ())
            late = self._sync(chunk.gather.rest, self.busy if zero == 3 else ())
        reduces = turn.backward and (zero >= 2 or turn.micro_batch == self.pipeline.micro_batches - 1)
        if reduces:
            if zero >= 2:  # there is room for only so many whole gradients
                late += self.syncing
            self._sync(chunk.reduce.rest, start)
        self.last_start = start
        self.busy = (
            self.script.play(chunk.backward if turn.backward else chunk.forward, start, self.number) + late
        )
        if reduces:
            self._sync(chunk.reduce.one, self.busy)
        self._hand_on(turn, chunk, arrived)

    def _hand_on(self, turn: PipelinePass, chunk: Chunk, arrived: dict[PipelinePass, After]) -> None:
        following = turn.chunk + (-1 if turn.backward else 1)
        if following == len(self.pipeline.chunks):
            arrived[turn._replace(backward=True)] = ()
        elif following >= 0:
            send, sent = chunk.send_back if turn.backward else chunk.send_on, self.busy
            if send:
                sent = self.script.play(send, sent + self.sending[turn.backward], self.number, beside=True)
                self.sending[turn.backward] = sent
            arrived[PipelinePass(turn.backward, following, turn.micro_batch)] = sent
