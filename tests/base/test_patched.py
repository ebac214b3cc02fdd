"""A `PatchedArray` reads as the plain array with its rows replaced."""

import gc
import tracemalloc

import numpy as np
import pytest
from pytest import approx

from rackfabric import Job, load_cluster, simulate
from rackfabric.base.arrays import PatchedArray
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.simulation import run_alone

FEW, MANY = 2, 60  # racks, whose rails each fit one switch


@pytest.mark.parametrize("columns", [(), (3,)])
@pytest.mark.parametrize("patches", [0, 1, 7, 8, 500, 2000])  # A whole copy is kept from 8 of 2,000 on.
@pytest.mark.parametrize("seed", range(3))
def test_every_way_of_reading_gives_what_the_dense_array_gives(seed, patches, columns):
    rng = np.random.default_rng([seed, patches])
    base = rng.random((2000, *columns))
    base.flags.writeable = False
    rows = np.sort(rng.choice(2000, patches, replace=False))
    dense = base.copy()
    dense[(rows, *(rng.integers(count, size=patches) for count in columns))] += 1
    patched = PatchedArray(base, rows, dense[rows])

    for some in (np.arange(0, 2000, 3), rows[::2], np.arange(5, 9, dtype=np.int32)):
        assert (patched.ascending(some) == dense[some]).all()
    near = np.clip(np.concatenate([rows[:20], rows[:20] - 1, rows[-20:] + 1, [0, 1999, 0]]), 0, 1999)
    start = int(rows[0]) if patches else 0
    lists = [
        rng.permutation(near),
        np.stack([near, near[::-1]])[:, :30],
        rng.integers(2000, size=900),
        near[:0],
    ]
    slices = [slice(None), slice(start, start + 9), slice(-5, None), slice(start, None, -40), slice(5, 5)]
    for at in lists + slices:
        np.testing.assert_array_equal(patched[at], dense[at], strict=True)
    np.testing.assert_array_equal(patched.whole(), dense, strict=True)
    assert (len(patched), patched.rows.tolist()) == (2000, rows.tolist())


def test_a_patch_that_changes_nothing_is_dropped_and_the_base_is_not_copied():
    base = np.arange(1000.0)
    partly = PatchedArray(base, np.array([3, 5, 9]), np.array([3.0, -1.0, 9.0]))
    assert (partly.rows.tolist(), partly.values.tolist()) == ([5], [-1])
    assert PatchedArray(base, np.array([3]), np.array([3.0])).whole() is base
    assert PatchedArray(base).whole() is base


def test_a_few_patches_and_a_few_reads_take_no_memory_for_the_other_rows():
    ones = np.broadcast_to(1.0, 1_000_000)
    found, _, peak_bytes = traced(
        lambda: PatchedArray(ones, np.array([7]), np.array([0.5]))[np.array([6, 7])]
    )
    assert found.tolist() == [1, 0.5]
    assert peak_bytes < 80_000  # a hundredth of the dense array


def traced(work):
    """Return what `work` returns, the bytes that are still held afterwards, and the most that were held."""
    tracemalloc.start()
    try:
        result = work()
        gc.collect()
        return result, *tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module")
def clusters():
    return [
        load_cluster(racks=racks, ideal=True, settings={"routing.relay": "needed"}) for racks in (FEW, MANY)
    ]


def one_way(cluster):
    job = Job(ranks=[0, cluster.gpus - 72])
    job.traffic([[0, 3e9], [0, 0]])
    return job


def test_a_two_rank_load_holds_only_the_parts_on_its_way(clusters):
    for cluster in clusters:
        [[task]] = (job.tasks for job in run_alone(Planner(cluster), one_way(cluster)).jobs)
        # Three NICs out, three NICs in, and the HBM at both ends.
        assert [len(phase.load.rows) for phase in task.phases] == [3 + 3 + 2]


@pytest.mark.parametrize(
    ("part", "links", "gpus"),
    [("rack0/gpu0/nic0", 2, 0), ("rack1/gpu5/link7", 2, 0), ("rack0/gpu0/compute", 0, 1)],
)
def test_a_fault_state_holds_only_the_rows_of_its_part(clusters, part, links, gpus):
    for cluster in clusters:
        state = cluster.damaged(degrade={part: 0.5})
        # A cable is a link in each direction.
        assert (len(state.link_health.rows), len(state.compute_health.rows)) == (links, gpus)
        assert len(Planner(state).router.resources.capacity.rows) == links


@pytest.mark.slow
def test_a_transfer_through_a_fault_keeps_about_as_much_memory_on_many_racks_as_on_two(clusters):
    def kept_bytes(cluster):
        job, fault = one_way(cluster), {"fail": "rack0/gpu0/nic0", "at": "4 ms"}
        simulate(cluster, job, [fault])  # The healthy cluster's tables are built once.
        result, kept, _ = traced(lambda: simulate(cluster, job, [fault]))
        assert result.jobs[0].time_s == approx(13e-3)  # 1.2 GB over three NICs, and 1.8 GB over two
        return kept

    few, many = map(kept_bytes, clusters)
    assert many < 2 * few


def test_reading_a_few_rows_of_a_broadcast_value_copies_no_more():
    patched = PatchedArray(np.broadcast_to(1.0, 10**7))
    tracemalloc.start()
    values = patched[np.arange(5)]
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert list(values) == [1.0] * 5 and peak_bytes < 10**5
