"""What a log tells besides its times: who took part, whether the run failed, and why."""

import json

import pytest

from formats.logs.reading import parsed, read_log
from rackfabric import InputError
from rackfabric.formats.logs import causes
from rackfabric.formats.logs.perftest import parse_perftest

BANNER = """# Collective test starting: all_reduce_perf
# nThread 1 nGpus 1 minBytes 1000000 maxBytes 4000000 step: 2(factor) warmup iters: 5 iters: 20
"""
DEVICES = """#  Rank  0 Group  0 Pid 7 on HOST ONE device  0 [0x18] NVIDIA H100
#  Rank  1 Group  0 Pid 8 on       b device  3 [0x48] NVIDIA H100
"""
HEADER = "# size count type redop root time algbw busbw #wrong time algbw busbw #wrong\n"
ROWS = [
    f"{n}000000 {n * 250000} float sum -1 {n}00.0 10.00 10.00 0 {n}00.0 10.00 10.00 0\n" for n in (1, 2, 4)
]
FOOTER = "# Out of bounds values : 0 OK\n# Avg bus bandwidth : 10\n"
START = BANNER + DEVICES + HEADER
WHOLE = START + "".join(ROWS) + FOOTER
STAMP = "# rackfabric run: all_reduce_perf racks=4 gpus=8,27 hosts=a.site,b.site\n"


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (WHOLE, None),
        (START + "".join(ROWS), None),
        (START + ROWS[0] + FOOTER, None),  # The test lowers its largest size to fit the memory.
        (START + ROWS[0] + ROWS[1], "hung before its last size"),
        (START, "hung"),
        (START + "b: Test NCCL failure common.cu:401 'remote process exited'\n", "crashed"),
        (START + ROWS[0] + "Segmentation fault\n", "crashed"),
        (WHOLE.replace("10.00 0\n", "10.00 12\n"), "wrong values"),
        (WHOLE + "# rackfabric exit status: 0\n", None),
        (WHOLE + "# rackfabric exit status: 124\n", "timed out"),
    ],
)
def test_a_run_that_crashed_hung_or_computed_wrong_values_is_a_failed_run(text, reason):
    failed = parsed(text).failed
    assert len(failed) == bool(reason)
    for run in failed:
        assert reason in run.reason
        assert (run.collective, run.participants.hosts) == ("all-reduce", ["HOST ONE", "b"])


TABLE = HEADER + "".join(ROWS) + FOOTER
CRASH = "b: Test NCCL failure common.cu:401 'remote process exited'\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (WHOLE.replace("Rank  1", "Rank  0"), "line 4: rank 0 is listed twice"),
        (STAMP + BANNER + DEVICES + DEVICES + TABLE, "line 6: rank 0 is listed twice"),
        (DEVICES + DEVICES + TABLE, "line 3: rank 0 is listed twice"),
        (WHOLE + WHOLE.replace("Rank  1 Group  0", "Rank  0 Group  1"), "line 14: rank 0 is listed twice"),
        # Without MPI, each process is a run of its own. Here all start before the first prints its table.
        ((BANNER + DEVICES) * 3 + TABLE * 3, "line 19: the rows of two or more runs are interleaved"),
    ],
    ids=["renumbered", "listed again", "no banner", "in a later run", "separate jobs"],
)
def test_ranks_that_repeat_in_one_run_are_refused_and_are_no_failed_runs(text, message):
    with pytest.raises(InputError, match=message):
        parsed(text)


@pytest.mark.parametrize(
    ("text", "sweeps", "failures"),
    [
        (WHOLE * 2, 2, 0),
        ((DEVICES + HEADER + "".join(ROWS)) * 2, 2, 0),
        (BANNER + DEVICES + WHOLE, 1, 1),
        (DEVICES + HEADER + DEVICES + TABLE, 1, 1),
        (DEVICES + CRASH + DEVICES + TABLE, 1, 1),
    ],
    ids=["whole", "excerpts", "after a hang", "excerpt after a hang", "excerpt after a crash"],
)
def test_runs_that_follow_one_another_each_list_their_ranks(text, sweeps, failures):
    contents = parsed(text)
    assert ([sweep.ranks for sweep in contents.sweeps], len(contents.failed)) == ([2] * sweeps, failures)


def test_ranks_that_repeat_in_json_are_refused():
    devices = [{"rank": 0, "hostname": host, "device": 0} for host in "ab"]
    with pytest.raises(InputError, match=r"devices\[1\]: rank 0 is listed twice"):
        parsed(json.dumps({"config": {"devices": devices}, "results": []}))


def test_the_scripts_stamp_gives_the_hosts_and_their_places_even_if_nothing_else_was_printed():
    contents = parsed(STAMP + "srun: error: no nodes\n" + STAMP + WHOLE)
    [failed], [sweep] = contents.failed, contents.sweeps
    for participants in (failed.participants, sweep.participants):
        assert (participants.hosts, participants.places) == (["a.site", "b.site"], (8, 27))
        assert participants.racks == 4
    assert [gpu.number for gpu in sweep.participants.gpus] == [0, 3]


def test_a_cause_that_a_debug_line_states_belongs_to_its_own_run_and_host():
    normal = "b:8:8 [0] NCCL INFO NET/IB : No device found.\n"
    line = "[1,1]<stdout>:b:8:8 [0] NCCL INFO Using network Socket\n"
    first, second = parsed(normal + WHOLE + line + WHOLE).sweeps
    assert first.participants.stated_causes == ()
    assert second.participants.stated_causes == ((causes.TCP, "b"),)


@pytest.mark.parametrize("hosts", [1, 2])
def test_json_lists_one_device_for_a_process_with_eight_gpus(tmp_path, hosts):
    timing = {"time": 100, "alg_bw": 10, "bus_bw": 10, "nwrong": 0}
    result = {"size": 10**6, "count": 250000, "type": "float", "redop": "none", "root": "0"}
    devices = [{"rank": 8 * n, "hostname": f"node{n}", "device": 0} for n in range(hosts)]
    document = {
        "args": ["./broadcast_perf", "-g", "8"],
        "config": {"nthreads": 1, "ngpus": 8, "devices": devices},
        "results": [result | {"out_of_place": timing}],
    }
    (tmp_path / "a.json").write_text(json.dumps(document))
    [sweep] = read_log(tmp_path / "a.json")
    assert (sweep.ranks, sweep.nodes) == (8 * hosts, hosts)


def perftest(title, unit, rows):
    return (
        f"     RDMA_Write {title} Test\n Dual-port : OFF\t\tDevice : mlx5_3\n"
        f" #bytes #iterations BW peak[{unit}/sec] BW average[{unit}/sec] MsgRate[Mpps]\n{rows}\n-----\n"
    )


def test_perftest_gives_the_rate_of_one_direction_at_its_largest_size():
    text = (
        "server=a  client=b\n"
        + perftest("BW", "MB", " 2 1000 9.00 8.00 4.1\n 65536 1000 0.00 1000.00 0.1")
        + "Picking device No. 0\n"
        + perftest("Bidirectional BW", "Gb", " 65536 1000 810.00 800.00 0.1")
        + "deallocating GPU buffer 00007ff3\n"
        + perftest("BW", "Gb", " Completion with error at client")
    )
    runs = parse_perftest(text, "a.txt")
    assert [run.rate_bytes_per_s for run in runs] == [1000 * 2**20, 50e9, 0]
    assert [run.uses_gpu_memory for run in runs] == [False, True, False]
    assert {(run.hosts, run.adapter) for run in runs} == {(("a", "b"), "mlx5_3")}
    assert parse_perftest(WHOLE, "a.log") is None


def test_a_crash_quotes_the_host_that_raised_the_error_and_not_those_that_lost_it():
    lines = (
        "c:7:9 [0] misc/ibvwrap.cc:113 NCCL WARN Call to ibv_modify_qp failed\n"
        "b:8:8 [0] misc/socket.cc:50 NCCL WARN Connection closed by remote peer\n"
        f"{CRASH}c: Test NCCL failure common.cu:11 'unhandled system error (run with NCCL_DEBUG=INFO) / '\n"
    )
    first, second = parsed(
        START + lines + START + "c: Test CUDA failure common.cu:9 'out of memory'\n"
    ).failed
    assert first.error == 'c raised "unhandled system error" after the warning "Call to ibv_modify_qp failed"'
    assert second.error == 'c raised "out of memory"'
