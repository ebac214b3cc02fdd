"""Recorded jobs: small traces written here, against hand arithmetic, and the public samples."""

import csv
import gzip
import json
import pickle
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

from fuzzing import damaged, fuzz
from profiler import event
from rackfabric import InputError, Job, NoAnswerError, load_cluster, replay, run, simulate, sweep
from rackfabric.base import limits
from rackfabric.formats.traces import read_recording

SAMPLES = Path(__file__).resolve().parents[3] / "shared" / "samples" / "traces"
needs_samples = pytest.mark.skipif(
    not SAMPLES.is_dir(), reason="the public samples are not beside the checkout"
)
RACK = load_cluster(ideal=True, software="tuned")


def kineto(rank, recorded_us=50_000, waits=True):
    """10 ms of compute, an all-reduce of 1.8 GB on its own stream, which takes 1 ms, and 5 ms more."""

    about = {"Collective name": "allreduce", "In msg nelems": 900_000_000, "dtype": "BFloat16"}
    events = [
        *(event("cuda_runtime", "cudaLaunchKernel", 10 * n, 1, correlation=n) for n in range(3)),
        event("cuda_runtime", "cudaStreamWaitEvent", 15 if waits else 25, 1),
        event("kernel", "gemm", 0, 10_000, stream=7, correlation=0),
        event("kernel", "ncclKernel", 10_000, recorded_us, stream=9, correlation=1, **about),
        event("kernel", "gemm", 10_000 + recorded_us * waits, 5_000, stream=7, correlation=2),
    ]
    return json.dumps({"distributedInfo": {"rank": rank, "world_size": 2}, "traceEvents": events}, indent=1)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "traces").mkdir()
    (tmp_path / "traces/a.json").write_text(kineto(0))
    (tmp_path / "traces/b.json.gz").write_bytes(gzip.compress(kineto(1).encode()))
    return tmp_path / "traces"


@pytest.mark.parametrize("recorded_us", [10, 50_000])
def test_a_recorded_time_that_a_network_could_explain_plays_no_part(recorded_us, saved):
    result = replay(RACK, saved(kineto(0, recorded_us)))
    assert (result.predicted_s, result.communication_s) == approx((0.016, 0.001))
    assert result.measured_s == approx(0.015 + recorded_us * 1e-6)


def test_a_transfer_that_nothing_waits_for_hides_behind_compute(saved):
    assert replay(RACK, saved(kineto(0, waits=False))).predicted_s == approx(0.015)


def test_compute_is_scaled_and_replicas_join_the_group(folder):
    assert replay(RACK, folder, compute_scale=0.5).predicted_s == approx(0.0085)
    assert replay(RACK, folder, replicas=2).communication_s == approx(0.0015)  # 2 x 3/4 x 1.8 GB
    assert replay(RACK, folder, replicas=2, join_replicas=False).communication_s == approx(0.001)


def test_a_pickled_replay_keeps_its_finding_and_its_timeline(folder):
    answer = pickle.loads(pickle.dumps(replay(RACK, folder, compute_scale=0.5))).answer
    assert answer.finding == [
        "The trace takes 8.5 ms here, and took 65 ms.",
        "Here, transfers take 1 ms, and kernels are at 0.5 times their recorded time.",
    ]
    assert answer.chart() is answer.chart("timeline")


def test_the_command_adds_the_racks_that_the_job_needs_unless_they_are_given(folder, cli):
    command = ("replay", folder, "-t", "h100", "--replicas", 5, "--format", "json")
    assert cli(*command).json["ranks"] == 10  # on two servers of 8
    refused = cli(*command, "--racks", 1)
    assert refused.status == 2 and "Add GPUs" in refused.err


@pytest.mark.slow
def test_a_trace_is_a_job_of_a_scenario_or_a_study(folder, cli):
    scenario = {"cluster": {"ideal": True}, "job": [{"replay": {"trace": str(folder)}}]}
    assert run(scenario, cluster={"degrade": ["rack0/gpu1/compute=0.5"]}).jobs[0].time_s == approx(0.031)
    rows = sweep(scenario | {"vary": {"scale_up.link_rate": ["400 Gb/s", "200 Gb/s"]}}, workers=1)
    assert [row["time_s"] for row in rows] == approx([0.016, 0.017])
    assert cli("replay", folder, "--ideal", "--format", "json", "--out", "out").json["predicted_s"] == approx(
        0.016
    )


def test_other_json_beside_the_traces_is_passed_over(folder):
    (folder / "0-config.json").write_text('{"layers": 4}')
    (folder / "trace.json").write_text('{"traceEvents": [{"ph": "M"}]}')
    assert replay(RACK, folder).predicted_s == approx(0.016)
    (folder / "a.json").write_text('{"distributedInfo": {"rank": 0}, "traceEvents": []}')
    with pytest.raises(InputError, match=r"a\.json: the trace has no GPU kernel"):
        read_recording(folder)


def test_what_is_not_understood_is_reported(saved):
    result = replay(RACK, saved(kineto(0).replace("allreduce", "mystery")))
    assert any("mystery" in warning for warning in result.warnings)


def test_the_limit_is_on_the_size_after_unzipping(saved, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TRACE_BYTES", 100_000)
    with pytest.raises(InputError, match="over the limit"):
        read_recording(saved(gzip.compress(kineto(0).encode() + b" " * 200_000)))


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def message(*fields):
    return b"".join(
        varint(key * 8) + varint(value)
        if isinstance(value, int)
        else varint(key * 8 + 2) + varint(len(value)) + value
        for key, value in fields
    )


def chakra(rank, ranks=4):
    """Twice: send 1.8 GB to the next rank, receive from the one before, and compute for 2 ms."""

    def node(number, kind, after, microseconds=0, **attributes):
        own = [(10, message((1, name.encode()), (9, value))) for name, value in attributes.items()]
        return message((1, number), (3, kind), *((5, n) for n in after), (7, microseconds), *own)

    records = [message((1, b"0.0.4"))]
    for first, after in ((1, []), (4, [3])):
        records += [
            node(first, 5, after, comm_size=1_800_000_000, comm_dst=(rank + 1) % ranks),
            node(first + 1, 6, after, comm_size=1_800_000_000, comm_src=(rank - 1) % ranks),
            node(first + 2, 4, [first + 1], 2000),
        ]
    return b"".join(varint(len(record)) + record for record in records)


def test_a_chakra_ring(tmp_path):
    for rank in range(4):
        (tmp_path / f"ring.{rank}.et").write_bytes(chakra(rank))
    assert replay(RACK, tmp_path).predicted_s == approx(2 * 0.003)


def chakra_node(number, kind, after=(), inputs=b"", **attributes):
    own = [
        (10, message((1, k.encode()), (29 if isinstance(v, bytes) else 9, v))) for k, v in attributes.items()
    ]
    record = message((1, number), (3, kind), *((5, n) for n in after), (8, message((1, inputs))), *own)
    return varint(len(record)) + record


def test_chakras_process_groups_and_a_send_without_a_peer(tmp_path):
    for rank in range(4):
        pair = json.dumps([{"pg_name": "2", "ranks": [rank % 2, rank % 2 + 2]}]).encode()
        nodes = [
            chakra_node(1, 1, inputs=b"['" + pair + b"']"),
            chakra_node(2, 7, [1], comm_size=1_800_000_000, pg_name=b"2"),
            chakra_node(3, 5 if rank < 2 else 6, [2], comm_size=3_600_000_000, pg_name=b"2"),
        ]
        (tmp_path / f"job.{rank}.et").write_bytes(b"\x07\n\x050.0.4" + b"".join(nodes))
    # An all-reduce of two ranks takes 1 ms, where four would take 1.5. The send takes 2 ms.
    assert replay(RACK, tmp_path).predicted_s == approx(0.003)


@pytest.mark.slow
def test_damaged_traces_give_a_result_or_a_clear_error(tmp_path):
    fuzz(read_recording, kineto(0), tmp_path / "a.json", 400)
    rng, ends = random.Random(0), Counter()
    for _ in range(400):
        (tmp_path / "a.et").write_bytes(damaged(chakra(0), rng))
        try:
            ends[replay(RACK, tmp_path / "a.et", recorded_ranks=4).predicted_s >= 0] += 1
        except (InputError, NoAnswerError):
            ends["refused"] += 1
    assert ends.keys() == {True, "refused"}


@needs_samples
@pytest.mark.slow
def test_samples_give_the_counts_of_their_index():
    for row in csv.DictReader((SAMPLES / "INDEX.csv").read_text().splitlines()):
        if "/rank" in row["file"] and row["rank"] != "0":
            continue
        [trace] = read_recording(SAMPLES / row["file"]).traces.values()
        transfers = [node.transfer for node in trace.nodes if node.transfer]
        counts = Counter(t.name.replace("-", "_").replace("unknown", "unlabelled") for t in transfers)
        assert "; ".join(f"{name}={n}" for name, n in sorted(counts.items())) == row["collectives"]
        assert sum(t.size_bytes for t in transfers if t.name != "recv") == int(row["total_bytes"])


@needs_samples
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "system"), [("dlrm_8ranks", "a100"), ("a100_ddp", "a100"), ("mi300x_ddp", "mi300x")]
)
def test_a_real_trace_on_its_own_hardware_takes_its_recorded_time(name, system):
    result = replay(load_cluster(system), SAMPLES / f"kineto_{name}", all_plots=False)
    assert result.predicted_s == approx(result.measured_s, rel=0.1)
    assert result.predicted_low_s <= result.predicted_s <= result.predicted_high_s


@needs_samples
@pytest.mark.slow
def test_megatron_on_a100():
    result = replay(load_cluster("a100"), SAMPLES / "kineto_megatron_tp8")
    assert result.measured_s == approx(0.6305, rel=1e-3)
    assert result.predicted_s == approx(result.measured_s, rel=0.1)
    assert result.communication_s == approx(0.0501, rel=0.2)


@needs_samples
@pytest.mark.slow
def test_the_recorded_chakra_trace_runs_one_kernel_at_a_time():
    result = replay(load_cluster("a100"), SAMPLES / "chakra_pytorch")
    assert result.compute_s == approx(0.292828, rel=0.01)


@needs_samples
def test_the_chakra_ring_takes_the_time_of_one_built_by_hand():
    cluster, job = load_cluster("a100"), Job("ring", ranks="0-7")
    for hop in range(14):
        job.traffic(np.roll(np.eye(8), 1, axis=1) * 2**17)
        if hop < 7:
            job.compute("7 us")
    by_hand_s = simulate(cluster, [job]).jobs[0].time_s
    assert replay(cluster, SAMPLES / "chakra_ring_8ranks").predicted_s == approx(by_hand_s, rel=1e-6)
