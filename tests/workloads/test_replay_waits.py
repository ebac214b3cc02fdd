"""What the ranks of a recorded job wait for. The links carry 1.8 GB in 1 ms."""

import json

import pytest
from pytest import approx

from profiler import event
from rackfabric import load_cluster, replay
from rackfabric.formats.traces import read_recording

RACK = load_cluster(ideal=True, software="tuned")


def transfer(name, gigabytes, **more):
    return {"Collective name": name, "In msg nelems": round(gigabytes * 5e8), "dtype": "Half", **more}


def trace(rank, ranks, *kernels, start_ms=0, **job):
    """Each kernel is its milliseconds, and then its arguments or a list of the transfers that it batches."""
    events, at_us = [], 1000 * start_ms
    for number, (ms, *about) in enumerate(kernels):
        launched_us, own = 1000 * start_ms + 2 * number, about[0] if about else {}
        if isinstance(own, list):
            events += [event("cpu_op", "record_param_comms", launched_us - 1, 0, **part) for part in own]
            own = {}
        events.append(event("cuda_runtime", "cudaLaunchKernel", launched_us, 0, correlation=number))
        name = "ncclDevKernel" if about else "gemm"
        events.append(event("kernel", name, at_us, 1000 * ms, stream=7, correlation=number, **own))
        at_us += 1000 * ms
    return {"traceEvents": events, "distributedInfo": {"rank": rank, "world_size": ranks, **job}}


@pytest.fixture
def replayed(tmp_path):
    def run(*traces, cluster=RACK):
        for number, own in enumerate(traces):
            (tmp_path / f"{number}.json").write_text(json.dumps(own))
        return replay(cluster, tmp_path, all_plots=False)

    return run


@pytest.mark.parametrize(("gigabytes", "ms"), [(1.8, 201), (0.0001, 101)])
def test_a_send_waits_for_its_receiver_unless_it_fits_a_buffer(replayed, gigabytes, ms):
    sender = trace(0, 2, [1], [100, transfer("send", gigabytes, **{"Dst Rank": 1})], [100])
    receiver = trace(1, 2, [100], [1, transfer("recv", gigabytes, **{"Src Rank": 0})], [1])
    assert replayed(sender, receiver).predicted_s == approx(ms / 1e3, rel=1e-3)


def test_a_peer_counts_in_the_job_and_groups_may_be_text(replayed):
    about = {"Process Group Name": "2", "Dst Rank": 3, "Src Rank": 1}
    groups = [{"pg_name": "2", "ranks": "[1, 3]"}]
    kernels = [[1, transfer("send", 3.6, **about)]], [[1, transfer("recv", 3.6, **about)]]
    ends = (
        trace(rank, 4, *own, [1, transfer("allreduce", 1.8, **about)], pg_config=groups)
        for rank, own in zip((1, 3), kernels, strict=True)
    )
    assert replayed(*ends).predicted_s == approx(0.002 + 0.001)


def test_a_batch_sends_and_receives_at_once_and_single_sends_never_deadlock(replayed):
    def parts(rank):
        return [
            transfer("send", 1.8, **{"Dst Rank": 1 - rank}),
            transfer("recv", 1.8, **{"Src Rank": 1 - rank}),
        ]

    assert replayed(*(trace(rank, 2, [1], [9, parts(rank)]) for rank in (0, 1))).predicted_s == approx(0.002)
    apart = replayed(*(trace(rank, 2, *([1, part] for part in parts(rank))) for rank in (0, 1)))
    assert apart.predicted_s == approx(0.001) and "deadlock" in apart.warnings[0]


def test_an_uneven_all_to_all_has_its_splits(replayed):
    # Three ranks each send 3.6 of their 5.4 GB to rank 0.
    about = transfer("all_to_allv", 5.4, **{"In split size": "[6, 1, 1, 1]"})
    assert replayed(*(trace(rank, 4, [9, about]) for rank in range(4))).predicted_s == approx(0.006)


def taking_turns(rank):
    """In each of four rounds another rank computes for 100 ms, and the rest for 10."""
    meet = transfer("allreduce", 1e-6)
    rounds = ([[100], [0.1, meet]] if turn == rank else [[10], [90.1, meet]] for turn in range(4))
    return trace(rank, 4, *(kernel for kernels in rounds for kernel in kernels))


def test_slower_ranks_are_named_and_no_host_is_blamed(replayed):
    result = replayed(*map(taking_turns, range(4)))
    assert (result.predicted_s, result.waiting_s) == approx((0.4, 0.27), rel=1e-3)
    said = " ".join([*result.answer.finding, *result.warnings])
    assert "slower ranks 0-3" in said and "host" not in said


@pytest.mark.parametrize("traced", [1, 2, 3])
def test_every_traced_rank_counts_and_waits_for_the_others_are_kept(replayed, traced):
    result = replayed(*map(taking_turns, range(traced)))
    assert (result.predicted_s, result.untraced_wait_s) == approx((0.4, 0.09 * (4 - traced)), rel=2e-3)


def test_a_kept_wait_does_not_hide_a_slower_network(replayed):
    own = trace(0, 2, [50, transfer("allreduce", 1.8)]) | {
        "deviceProperties": [{"name": "NVIDIA H100 80GB HBM3"}]
    }
    fast, slow = (
        replayed(own, cluster=load_cluster("h100", degrade=part)) for part in ({}, {"rack0/gpu0/link*": 0.1})
    )
    assert fast.predicted_s == approx(0.05) and slow.untraced_wait_s == fast.untraced_wait_s
    assert (
        slow.predicted_s - 0.05 == approx(slow.communication_s - fast.communication_s)
        and slow.predicted_s > 0.08
    )


@pytest.mark.parametrize(("clock_ms", "ms"), [(30, 41), (5000, 41), (0, 11)])
def test_a_rank_starts_late_only_if_its_clock_and_its_collective_both_say_so(replayed, clock_ms, ms):
    meet = transfer("allreduce", 1.8)
    early, late = trace(0, 2, [10], [31, meet]), trace(1, 2, [10], [1, meet], start_ms=clock_ms)
    assert replayed(early, late).predicted_s == approx(ms / 1e3)


def test_a_blocked_copy_and_an_unlabelled_kernel_keep_their_time(replayed):
    own = trace(0, 1, [5], [7, []])
    own["traceEvents"] += [
        event("cuda_runtime", "cudaMemcpyAsync", 10, 112_000, correlation=9),
        event("gpu_memcpy", "Memcpy DtoH (Device -> Pageable)", 112_000, 2, stream=7, correlation=9),
    ]
    result = replayed(own)
    assert (result.predicted_s, result.unexplained_s) == approx((0.112, 0.107), rel=1e-3)
    assert "107 ms that the trace does not explain" in result.answer.finding[-1]


def test_a_trace_of_many_blocks_is_cut_only_between_events(tmp_path):
    trap = {"note": '"}, {"ph": "X"}, {' * 40, "nested": [{"a": 1}, {"b": 2}]}
    events = [event("kernel", "gemm", 10 * number, 10, stream=7, **trap) for number in range(3000)]
    (tmp_path / "a.json").write_text(
        json.dumps({"traceEvents": events, "deviceProperties": [{"name": "a"}, {}]})
    )
    [read] = read_recording(tmp_path / "a.json").traces.values()
    assert (read.events, read.measured_s, read.device) == (3000, approx(0.03), "a")


def test_the_measured_time_includes_a_late_start(replayed):
    meet = transfer("allreduce", 1.8)
    result = replayed(trace(0, 2, [10], [31, meet]), trace(1, 2, [10], [1, meet], [5], start_ms=30))
    assert (result.measured_s, result.predicted_s) == approx((0.046, 0.046))
