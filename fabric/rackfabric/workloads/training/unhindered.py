"""A pipeline in which every pass and transfer takes a fixed time. A search bounds a step by its length."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from rackfabric.engine.task_graph import end_times_s
from rackfabric.jobs.tasks import KernelTime
from rackfabric.workloads.llm.passes import Dependencies, Pass, TaskWriter, compute_ops, in_sequence
from rackfabric.workloads.training.pipeline import Chunk, Pipeline, write_step


def timed_pass(time_s: float) -> Pass:
    """Return a pass that only takes this long."""
    return in_sequence(compute_ops("", KernelTime(time_s)))


def _time_s(one: Pass) -> float:
    return cast(KernelTime, one[0][0].work).compute_s if one else 0.0


class _PassGraph(TaskWriter):
    """Writes no tasks, only what each pass waits for and its time. Each is a `timed_pass`."""

    def __init__(self) -> None:
        super().__init__([])
        self.after: list[Dependencies] = []
        self.durations_s: list[float] = []

    def add(
        self, operations: Pass, after: Dependencies, lane: int, in_background: bool = False
    ) -> Dependencies:
        if not operations:
            return after
        self.after.append(after)
        self.durations_s.append(_time_s(operations))
        return (len(self.after) - 1,)


def _busy_s(chunks: Sequence[Chunk]) -> tuple[float, float, float, float]:
    """Return the time of some chunks' forward and backward passes, and of their gathering and reducing."""
    parts = [
        (_time_s(c.forward), _time_s(c.backward), sum(map(_time_s, c.gather)), sum(map(_time_s, c.reduce)))
        for c in chunks
    ]
    forward_s, backward_s, gather_s, reduce_s = map(sum, zip(*parts, strict=True))
    return forward_s, backward_s, gather_s, reduce_s


def unhindered_s(pipeline: Pipeline) -> float:
    """Return the time of a schedule's first rounds, plus the least busy stage's work for each later one."""
    micro_batches, zero = pipeline.micro_batches, pipeline.zero
    followed = followed_micro_batches(pipeline.stages, micro_batches)
    write_step(graph := _PassGraph(), replace(pipeline, micro_batches=followed))
    followed_s = max(end_times_s(graph.after, graph.durations_s, range(len(graph.after))))
    work_s, queues_s = [], []  # A stage's sends are one queue, and so is its data-parallel traffic.
    for stage in range(pipeline.stages):
        forward_s, backward_s, gather_s, reduce_s = _busy_s(pipeline.chunks[stage :: pipeline.stages])
        work_s.append(forward_s + backward_s)
        queues_s.append({2: reduce_s, 3: reduce_s + 2 * gather_s}.get(zero, 0.0))
        queues_s.append(
            sum(_time_s(c.send_activations) for c in pipeline.chunks[stage : -1 : pipeline.stages])
        )
    return max(followed_s + (micro_batches - followed) * min(work_s), micro_batches * max(queues_s))


def hidden_traffic_s(pipeline: Pipeline) -> float:
    """Return how long the mean stage's data-parallel traffic runs beside its passes."""
    forward_s, backward_s, gather_s, reduce_s = (s / pipeline.stages for s in _busy_s(pipeline.chunks))
    micro_batches, in_round = pipeline.micro_batches, min(pipeline.stages, pipeline.micro_batches)
    if pipeline.zero == 3:
        return micro_batches * min(2 * gather_s + reduce_s, forward_s + backward_s)
    gathering_s = min(gather_s, in_round * forward_s)
    if pipeline.zero == 2:
        return gathering_s + micro_batches * min(reduce_s, backward_s)
    return gathering_s + min(reduce_s, in_round * backward_s)


def followed_micro_batches(stages: int, micro_batches: int) -> int:
    """Return how many micro-batches `unhindered_s` follows: two rounds, or all if they make no more."""
    return micro_batches if micro_batches < 3 * stages else 2 * stages
