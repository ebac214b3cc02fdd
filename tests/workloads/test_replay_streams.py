"""Programs with several streams, recorded by a plain model of CUDA. The links carry 1.8 GB in 1 ms.

Each transfer is recorded at the time that it takes here, so a replay must give the recorded time again.
"""

import json
import random
from collections import defaultdict

import pytest
from pytest import approx

from rackfabric import load_cluster, replay

RACK = load_cluster(ideal=True, software="tuned")
COMPUTE, COPIES, NCCL = 7, 13, 20


class Program:
    """The host's calls, which take no time. An event is the moment at which a stream comes to it."""

    def __init__(self, gap_us=0):
        self.events, self.host_us, self.free_us, self.gap_us = [], 0, defaultdict(int), gap_us

    def _add(self, category, name, start_us, lasts_us, **arguments):
        event = {"ph": "X", "cat": category, "name": name, "tid": 1, "ts": start_us, "dur": lasts_us}
        self.events.append(event | {"args": arguments})

    def _call(self, name, until_us=0, **arguments):
        self._add("cuda_runtime", name, self.host_us, max(until_us - self.host_us, 0), **arguments)
        self.host_us = max(until_us, self.host_us) + 0.01

    def launch(self, stream, us, name="gemm", **about):
        start_us, number = max(self.host_us, self.free_us[stream] + self.gap_us), len(self.events)
        self._call("cudaLaunchKernel", correlation=number)
        self._add("kernel", name, start_us, us, stream=stream, correlation=number, **about)
        self.free_us[stream] = start_us + us
        return start_us + us

    def all_reduce(self, us, after):
        self.free_us[NCCL] = max(self.free_us[NCCL], after)
        about = {"Collective name": "allreduce", "In msg nelems": us * 900_000, "dtype": "Half"}
        return self.launch(NCCL, us, "ncclDevKernel", **about)

    def wait(self, stream, event):
        self._call("cudaStreamWaitEvent")
        self.free_us[stream] = max(self.free_us[stream], event)

    def synchronize(self, event):
        self._call("cudaEventSynchronize", event)


@pytest.fixture
def replayed(tmp_path):
    def run(program, cluster=RACK, **options):
        for rank in range(2):
            trace = {"traceEvents": program.events, "distributedInfo": {"rank": rank, "world_size": 2}}
            (tmp_path / f"{rank}.json").write_text(json.dumps(trace))
        return replay(cluster, tmp_path, all_plots=False, **options)

    return run


def test_compute_waits_for_a_copy_on_another_stream(replayed):
    program = Program()
    for _ in range(3):
        program.wait(COPIES, program.free_us[COMPUTE])
        program.wait(COMPUTE, program.launch(COPIES, 4000))
        program.launch(COMPUTE, 6000)
    assert replayed(program).predicted_s == approx(0.030, rel=1e-3)
    assert replayed(program, compute_scale=0.5).predicted_s == approx(0.015, rel=1e-3)


def test_a_wait_for_another_event_is_not_one_for_a_prefetch(replayed):
    program = Program()
    program.launch(COMPUTE, 1000)
    for _ in range(3):
        fetched = program.all_reduce(4000, after=program.free_us[COMPUTE])
        program.wait(COMPUTE, 0)
        program.launch(COMPUTE, 5000)
        program.wait(COMPUTE, fetched)
        program.launch(COMPUTE, 1000)
    assert replayed(program).predicted_s == approx(0.019, rel=1e-3)
    # At half the rate, each prefetch takes 8 ms and no longer hides.
    slow = load_cluster(ideal=True, software="tuned", settings={"scale_up.link_rate": "200 Gb/s"})
    assert replayed(program, slow).predicted_s == approx(0.028, rel=1e-3)


def test_a_transfer_that_ran_beside_earlier_compute_does_not_wait_for_it(replayed):
    program = Program()
    first = program.launch(COMPUTE, 1000)
    program.launch(COMPUTE, 5000)
    program.wait(COMPUTE, program.all_reduce(4000, after=first))
    program.launch(COMPUTE, 1000)
    assert replayed(program).predicted_s == approx(0.007, rel=1e-3)


def test_the_host_waits_for_an_old_event_and_runs_ahead(replayed):
    # As FSDP limits its prefetches. The host's 2 ms for each layer hide behind the layer before.
    program, ends = Program(), [0, 0]
    for _ in range(5):
        program.synchronize(ends[-2])
        program.host_us += 2000 * (len(ends) > 2)
        ends.append(program.launch(COMPUTE, 5000))
    assert replayed(program).predicted_s == approx(0.025, rel=1e-3)


def test_the_host_waits_for_a_transfer_on_its_own_stream(replayed):
    program = Program()
    program.synchronize(program.all_reduce(4000, after=program.launch(COMPUTE, 1000)))
    program.launch(COMPUTE, 1000)
    assert replayed(program).predicted_s == approx(0.006, rel=1e-3)


def test_the_gaps_between_small_queued_kernels_are_kept(replayed):
    program = Program(gap_us=2)
    for _ in range(500):
        program.launch(COMPUTE, 6)
    result = replayed(program)
    assert (result.predicted_s, result.compute_s, result.unexplained_s) == approx(
        (4e-3, 3e-3, 1e-3), rel=5e-3
    )


@pytest.mark.parametrize("seed", range(20))
def test_any_program_takes_its_recorded_time(replayed, seed):
    rng, program = random.Random(seed), Program()
    events = [program.launch(COMPUTE, 1000)]
    program.wait(COMPUTE, 0)
    for _ in range(40):
        us, event, stream = rng.randrange(200, 5000), rng.choice(events[-4:]), rng.choice([COMPUTE, COPIES])
        match rng.randrange(7):
            case 0:
                events.append(program.all_reduce(us, after=event))
            case 1 | 2:
                program.wait(stream, event)
            case 3:
                program.synchronize(event)
                program.host_us += us
            case _:
                events.append(program.launch(stream, us))
    result = replayed(program)
    assert result.predicted_s == approx(result.measured_s, rel=0.005)


def test_the_replay_runs_from_the_first_kernel_to_the_last(replayed):
    program = Program()
    program.free_us[COMPUTE] = 200_000  # Kernels from before the profiler started are not in the trace.
    program.launch(COMPUTE, 1000)
    program.host_us = 300_000
    program.synchronize(0)
    assert replayed(program).predicted_s == approx(0.001)


def test_a_name_may_hold_any_bytes(tmp_path):
    program = Program()
    program.launch(COMPUTE, 1000)
    text = json.dumps({"traceEvents": program.events}).encode()
    (tmp_path / "a.json").write_bytes(text.replace(b"gemm", b"ge\x01\xff\tmm"))
    assert replay(RACK, tmp_path, recorded_ranks=1, all_plots=False).predicted_s == approx(0.001)
