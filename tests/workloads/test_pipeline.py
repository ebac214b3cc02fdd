from itertools import product

import networkx as nx
import numpy as np
import pytest

from rackfabric import load_cluster
from rackfabric.collectives.traffic import Pairs
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.simulation import run_jobs
from rackfabric.jobs.tasks import Exchange, KernelTime, PlacedJob
from rackfabric.workloads.llm.passes import TaskWriter, compute_ops, in_sequence, transfer_ops
from rackfabric.workloads.training.breakdown import step_breakdown
from rackfabric.workloads.training.layout import split_layers
from rackfabric.workloads.training.pipeline import Buckets, Chunk, Pipeline, stage_order, write_step


def send(kind, source, target, gigabytes):
    if not gigabytes:
        return ()
    return in_sequence(transfer_ops(kind, "send", [Exchange(Pairs.of(source, target, gigabytes * 1e9))]))


def chunk(forward_ms=10, backward_ms=20, **transfers):
    passes = (in_sequence(compute_ops("pass", KernelTime(ms / 1e3))) for ms in (forward_ms, backward_ms))
    return Chunk(*passes, **transfers)


def timed(pipeline, rate="100 GB/s", collective_share=0.0):
    """Run a step on GPUs that each have one cable to one switch, and return its breakdown."""
    graph, gpus = nx.Graph(), max(pipeline.stages, 2)
    graph.add_nodes_from(range(gpus), kind="gpu")
    graph.add_node("switch", kind="switch")
    graph.add_edges_from(((gpu, "switch") for gpu in range(gpus)), bandwidth=rate)
    writer = TaskWriter(np.arange(pipeline.stages)[:, None])
    write_step(writer, pipeline)
    cluster = load_cluster(graph, ideal=True, settings={"gpu.collective_share": collective_share})
    [run] = run_jobs(Planner(cluster), [PlacedJob("step", np.arange(gpus), writer.tasks)]).jobs
    parts = step_breakdown(run)
    assert parts.step_s == pytest.approx(run.end_s)
    return parts


@pytest.mark.parametrize(("rate", "step_ms"), [("100 GB/s", 80), ("50 GB/s", 100)])
def test_two_stages_pass_a_gigabyte_each_way(rate, step_ms):
    chunks = [
        chunk(send_activations=send("pipeline", 0, 1, 1)),
        chunk(send_gradients=send("pipeline", 1, 0, 1)),
    ]
    parts = timed(Pipeline(chunks, stages=2, micro_batches=1), rate)
    assert parts.step_s == pytest.approx(step_ms / 1e3)
    assert (parts.compute_s, parts.bubble_s) == pytest.approx((0.03, 0.03))
    assert parts.exposed_s["pipeline"] == pytest.approx((step_ms - 60) / 1e3)


def test_four_stages_and_eight_micro_batches_take_eleven_turns():
    parts = timed(Pipeline([chunk()] * 4, stages=4, micro_batches=8))
    assert (parts.step_s, parts.bubble_s) == pytest.approx((0.330, 0.090))


@pytest.mark.parametrize(
    ("stages", "interleave", "micro_batches"), [(4, 2, 8), (3, 4, 3), (2, 3, 10), (4, 2, 9)]
)
def test_interleaving_divides_the_bubble(stages, interleave, micro_batches):
    chunks = [chunk(10 / interleave, 20 / interleave)] * (stages * interleave)
    turns = micro_batches + (stages - 1) / interleave
    assert timed(Pipeline(chunks, stages, micro_batches)).step_s == pytest.approx(turns * 0.03)


def test_the_slowest_of_uneven_stages_sets_the_pace():
    # The last stage works without a pause, between the first stage's first and last pass.
    assert timed(Pipeline([chunk(), chunk(20, 40)], 2, 4)).step_s == pytest.approx(0.03 + 4 * 0.06)


@pytest.mark.parametrize(("rest_gb", "exposed_ms"), [(1, 5), (3, 15)])
def test_gradients_hide_behind_the_last_backward_pass_only(rest_gb, exposed_ms):
    # The 20 ms pass hides up to 2 GB, and nothing hides the last layer's 5 ms.
    reduce = Buckets(send("data", 0, 1, 0.5), send("data", 0, 1, rest_gb))
    parts = timed(Pipeline([chunk(reduce=reduce)], 1, 3))
    assert (parts.step_s, parts.exposed_s["data"]) == pytest.approx(
        (0.09 + exposed_ms / 1e3, exposed_ms / 1e3)
    )


def test_zero_two_reduces_in_every_pass():
    # 50 ms of traffic for each of three passes, from the start of the first backward pass.
    reduce = Buckets(other_layers=send("data", 0, 1, 5))
    assert timed(Pipeline([chunk(reduce=reduce)], 1, 3, zero=2)).step_s == pytest.approx(0.01 + 3 * 0.05)


def test_zero_three_gathers_in_both_directions():
    gather = Buckets(other_layers=send("data", 0, 1, 5))
    assert timed(Pipeline([chunk(gather=gather)], 1, 3, zero=1)).step_s == pytest.approx(
        0.05 + 0.02 + 2 * 0.03
    )
    assert timed(Pipeline([chunk(gather=gather)], 1, 3, zero=3)).step_s == pytest.approx(6 * 0.05)


def test_a_collective_on_compute_units_slows_the_pass_beside_it():
    # For the 10 ms of the transfer, compute runs at 70%.
    pipeline = Pipeline([chunk(reduce=Buckets(other_layers=send("data", 0, 1, 1)))], 1, 1)
    assert timed(pipeline).step_s == pytest.approx(0.030)
    parts = timed(pipeline, collective_share=0.3)
    assert (parts.step_s, parts.interference_s) == pytest.approx((0.033, 0.003))


def test_every_schedule_runs_each_pass_once_without_deadlock():
    for stages, interleave, micro_batches in product((2, 3, 5), (1, 2, 4), range(1, 18)):
        writer = TaskWriter(np.arange(stages)[:, None])
        write_step(writer, Pipeline([chunk()] * (stages * interleave), stages, micro_batches))
        assert len(writer.tasks) == 2 * stages * interleave * micro_batches
        assert len(set(stage_order(0, stages, interleave, micro_batches))) == 2 * interleave * micro_batches


def test_the_ends_get_the_fewer_layers():
    assert list(map(len, split_layers(126, 16))) == [7, *[8] * 14, 7]
    assert list(map(len, split_layers(126, 128))) == [0, *[1] * 126, 0]
    for layers, chunks in product(range(1, 20), range(1, 9)):
        parts = split_layers(layers, chunks)
        assert [layer for part in parts for layer in part] == list(range(layers))
        assert max(map(len, parts)) - min(map(len, parts)) <= 1
