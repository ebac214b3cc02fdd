"""Printed logs, made up here with the formulas that nccl-tests documents."""

import re
from itertools import chain

import pytest

from formats.logs.reading import parsed, read_log
from fuzzing import fuzz
from rackfabric.base import limits
from rackfabric.base.errors import InputError

SIZES = [2**12, 2**16, 2**20, 2**24, 2**28, 2**32]
TIMES_US = [20.25, 21.5, 33.75, 170.5, 2500.5, 40000]
# The program, its redop and root, whether its count is one rank's piece, and busbw / algbw.
TESTS = {
    "all-reduce": ("all_reduce", "sum", -1, False, lambda n: 2 * (n - 1) / n),
    "all-gather": ("all_gather", "none", -1, True, lambda n: (n - 1) / n),
    "reduce-scatter": ("reduce_scatter", "sum", -1, True, lambda n: (n - 1) / n),
    "all-to-all": ("alltoall", "none", -1, True, lambda n: (n - 1) / n),
    "broadcast": ("broadcast", "none", 0, False, lambda n: 1),
    "reduce": ("reduce", "sum", 0, False, lambda n: 1),
    "gather": ("gather", "none", 0, True, lambda n: (n - 1) / n),
    "scatter": ("scatter", "none", 0, True, lambda n: (n - 1) / n),
    "send-recv": ("sendrecv", "sum", -1, False, lambda n: 1),
}
HEADER = [
    "#                              out-of-place                   in-place",
    "#  size  count  type  redop  root  time  algbw  busbw  #wrong  time  algbw  busbw  #wrong",
    "#  (B)  (elements)                 (us)  (GB/s) (GB/s)         (us)  (GB/s) (GB/s)",
]
FOOTER = ["# Out of bounds values : 0 OK", "# Avg bus bandwidth    : 50.5"]
DEBUG = "gpu-7:25:25 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/IPC"


def rows(collective="all-reduce", ranks=16):
    _, redop, root, in_pieces, factor = TESTS[collective]

    def timing(size, time_us):
        return f"{time_us:>9} {size / time_us / 1e3:7.2f} {size / time_us / 1e3 * factor(ranks):7.2f}"

    in_place = "N/A" if collective in ("all-to-all", "send-recv") else "0"
    return [
        f"{size:12} {size // 4 // (ranks if in_pieces else 1):12}  float  {redop}  {root}"
        f"{timing(size, time_us)}  0{timing(size, time_us * 2)}  {in_place}"
        for size, time_us in zip(SIZES, TIMES_US, strict=True)
    ]


def log(collective="all-reduce", ranks=16, named=True, listed=True):
    devices = [
        f"#  Rank {rank:2} Group  0 Pid {100 + rank} on host{rank // 8} device  {rank % 8} [0x10] Some GPU"
        for rank in range(ranks if listed else 0)
    ]
    name = [f"# Collective test starting: {TESTS[collective][0]}_perf"] if named else []
    banner = "# nThread 1 nGpus 1 minBytes 4096 maxBytes 4294967296 step: 16(factor) validation: 1"
    return "\n".join([*name, banner, *devices, *HEADER, *rows(collective, ranks), *FOOTER, ""])


@pytest.fixture
def read(tmp_path):
    def read_text(text, **flags):
        (tmp_path / "a.log").write_text(text, encoding="utf-8")
        return read_log(tmp_path / "a.log", **flags)

    return read_text


def prefixed(prefix):
    return lambda text: "".join(prefix + line for line in text.splitlines(keepends=True))


@pytest.mark.parametrize(
    "change",
    [
        str,
        prefixed("[1,0]<stdout>:"),
        prefixed(" 12: "),
        prefixed("2026-01-05T10:00:00.123456Z "),
        prefixed("1767607200 3 "),
        prefixed("[pod/launcher-x1/main] (worker, rank=0, pid=7) "),
        lambda text: prefixed("\x1b[36m")(text).replace("float", "\x1b[1mfloat\x1b[0m"),
        lambda text: re.sub(" +", "\t", text),
        lambda text: re.sub(" +", " | ", text),
        lambda text: text.replace(" ", "\u00a0").replace("#", ""),
        lambda text: text.replace("\n", "\\n"),
        lambda text: text.replace("\n", f"\n{DEBUG}\n"),
        lambda text: text.replace("  -1", f"  -1{DEBUG}\n{DEBUG}\n"),
        lambda text: prefixed("0: ")(text.replace("  -1", f"  -1{DEBUG}\n")),
        lambda text: text.replace("  -1", f"  -1[2026-01-05 10:00:00] {DEBUG}\n"),
        lambda text: text.replace("  0    ", f"  0{DEBUG}\n    "),
        lambda text: text.replace("  -1", "  -1NCCL version 2.27.3+cuda12.9\n"),
        lambda text: text.replace("  -1", "  -1Mon Jan  5 10:00:00 2026[1,0]<stdout>:"),
        lambda text: text.replace("  0\n", "  0  RING  SIMPLE  32  2026-01-05 10:00:00\n"),
        lambda text: "\0" * 5000 + text.replace("sum", "\0sum"),
        lambda text: text.replace("40000", "4.0e+04"),
        lambda text: "\n".join(line for line in text.split("\n") if line not in HEADER),
        lambda text: text[: text.index("80000")],
    ],
)
def test_whatever_surrounds_the_rows_they_read_the_same(read, change):
    (sweep,) = read(change(log()))
    assert (sweep.collective, sweep.ranks, sweep.nodes, sweep.gpu_name) == ("all-reduce", 16, 2, "Some GPU")
    assert sweep.size_bytes.tolist() == SIZES
    assert sweep.time_s * 1e6 == pytest.approx(TIMES_US, rel=1e-12)
    assert sweep.notes == ()


@pytest.mark.parametrize("ranks", [2, 4, 64])
@pytest.mark.parametrize("collective", ["all-reduce", "all-gather", "reduce-scatter", "all-to-all"])
def test_bare_rows_tell_the_collective_and_the_ranks(read, collective, ranks):
    (sweep,) = read("\n".join(rows(collective, ranks)))
    assert (sweep.collective, sweep.ranks, sweep.nodes) == (collective, ranks, None)


@pytest.mark.parametrize("ranks", [2, 16])
@pytest.mark.parametrize("collective", ["broadcast", "reduce", "send-recv"])
def test_a_factor_of_one_tells_the_collective_but_not_the_ranks(read, collective, ranks):
    assert read(log(collective, ranks, named=False))[0].collective == collective
    with pytest.raises(InputError, match="Give --ranks"):
        read(log(collective, ranks, named=False, listed=False))
    assert read(log(collective, ranks, named=False, listed=False), ranks=ranks, nodes=2)[0].ranks == ranks


def test_two_decimals_cannot_tell_1024_ranks_from_1000(read):
    with pytest.raises(InputError, match="Give --ranks"):
        read(log(ranks=1024, listed=False))
    assert read(log(ranks=1024, listed=False), ranks=1024)[0].ranks == 1024
    (sweep,) = read(
        "a:1:1 [0] NCCL INFO comm 0x1 rank 0 nRanks 1024 nNodes 128\n" + log(ranks=1024, listed=False)
    )
    assert (sweep.ranks, sweep.nodes) == (1024, 128)


def test_collectives_that_print_alike_need_the_flag_or_the_command(read):
    unchecked = log("all-to-all", named=False).replace("  0  ", "  N/A  ").replace("Group  N/A", "Group 0")
    with pytest.raises(InputError, match=r"all-gather or all-to-all\. Give --collective"):
        read(unchecked)
    assert read(unchecked, collective="AllToAll")[0].collective == "all-to-all"
    assert read("$ mpirun -np 16 ./build/alltoall_perf -c 0\n" + unchecked)[0].collective == "all-to-all"


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("flags", [{"collective": "all-gather"}, {"ranks": 8}, {"ranks": 32}, {"nodes": 17}])
def test_a_flag_that_contradicts_the_log_is_refused(read, flags, named):
    with pytest.raises(InputError, match=f"--{next(iter(flags))} is"):
        read(log(named=named), **flags)


def test_the_flag_for_nodes_wins_with_a_note(read):
    (sweep,) = read(log(), nodes=1)
    assert (sweep.nodes, sweep.notes) == (1, ("Read as 1 node, as asked, though the log shows 2.",))


@pytest.mark.parametrize(("dropped", "nodes"), [(range(2, 30), 4), (range(9, 32), 4), (range(3, 32), None)])
def test_a_shortened_list_of_ranks_gives_nodes_only_where_it_proves_them(read, dropped, nodes):
    (sweep,) = read(re.sub(rf"#  Rank +({'|'.join(map(str, dropped))}) .*", "...", log(ranks=32)))
    assert (sweep.ranks, sweep.nodes) == (32, nodes)


def test_containers_with_one_name_do_not_count_as_one_node(read):
    assert read(log().replace("host1", "host0"))[0].nodes is None


def test_a_split_run_is_one_of_its_groups(read):
    devices = [
        f"# Rank {r} Group {r % 8} Pid {r} on host{r // 8} device {r % 8} [0x0] GPU" for r in range(32)
    ]
    (sweep,) = read("\n".join(devices + HEADER + rows(ranks=4)))
    assert (sweep.ranks, sweep.nodes) == (4, 4)
    assert "8 groups" in sweep.notes[-1]


def test_tests_in_one_file_are_separate_sweeps_and_a_bad_one_is_a_failed_run():
    hung = log().partition(HEADER[0])[0]
    failed = log("reduce").replace("0 OK", "3 FAILED")
    found = parsed(hung + "".join(log(name, 8) for name in TESTS) + failed + log(named=False, listed=False))
    shapes = [(sweep.collective, sweep.ranks) for sweep in found.sweeps]
    assert shapes == [*((name, 8) for name in TESTS), ("all-reduce", 16)]
    assert [run.reason for run in found.failed] == ["hung, or its log was cut short", "computed wrong values"]


def test_each_cycle_and_data_type_is_a_sweep(read):
    body = "\n".join(rows())
    sweeps = read(log().replace(body, "\n".join([body, body, body, body.replace("float", "int32")])))
    assert [(sweep.size_bytes.tolist(), sweep.nodes) for sweep in sweeps] == [(SIZES, 2)] * 4


def test_a_log_cut_anywhere_in_its_last_row_never_gives_a_wrong_time(read):
    text = log()
    start = text.index(rows()[-1])
    for end in range(start, start + len(rows()[-1])):
        (sweep,) = read(text[:end])
        assert (sweep.time_s * 1e6).round(6).tolist() in (TIMES_US[:-1], TIMES_US)
        assert sweep.ranks == 16
    assert "incomplete" in read(text[: text.index("40000") + 2])[0].notes[0]


def test_a_damaged_row_is_left_out_with_a_note(read):
    (sweep,) = read(log().replace("2500.5", "250.5"))
    assert sweep.size_bytes.tolist() == SIZES[:4] + SIZES[5:]
    assert "line 26" in sweep.notes[0]


def test_old_gathers_that_print_the_bus_bandwidth_twice_read(read):
    # 8 MB over 8 ranks in 100 us: 80 GB/s, of which 7/8 is 70.
    header = "# size count type time algbw busbw error time algbw busbw error\n"
    (sweep,) = read(header + "8000000 250000 float 100.0 70.00 70.00 0e+00 100.0 70.00 70.00 0e+00\n")
    assert (sweep.collective, sweep.ranks, sweep.time_s.tolist()) == ("all-gather", 8, [1e-4])


LINES = log().splitlines()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no rows of results"),
        (log().replace("0 OK", "2 FAILED"), "wrong values"),
        (log().replace("  0\n", "  12\n", 1), "wrong values"),
        (
            log().partition(HEADER[0])[0] + "host0: Test NCCL failure common.cu:1012",
            "crashed or timed out at line 19",
        ),
        (log().replace("all_reduce", "hypercube"), "not modelled"),
        (log(ranks=1), "one rank"),
        (log(ranks=1, named=False), "one rank"),
        (log().replace("(us)", "(ms)"), "bytes, us and GB/s"),
        (log().replace(" time ", " cputime "), "-C 1"),
        ("\n".join(chain(*zip(LINES, LINES, strict=True))), "interleaved"),
        ("\n".join(LINES[:23] + LINES[:18] + LINES[23:] + LINES[18:]), "interleaved"),
        ("\n".join(chain(*zip(rows()[2:], rows(), strict=False))), "interleaved"),
    ],
    ids=lambda value: value if len(value) < 30 else "log",
)
def test_a_log_that_cannot_be_used_says_why(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


def test_a_renamed_program_is_told_by_its_columns(read):
    assert read(log().replace("all_reduce_perf", "bench"))[0].collective == "all-reduce"


def test_a_log_past_the_limit_is_refused(read):
    with pytest.raises(InputError, match="limit"):
        read("\n" * limits.MAX_LOG_LINES + log())


@pytest.mark.parametrize("named", [True, False])
def test_damaged_logs_give_sound_sweeps_or_are_refused(tmp_path, named):
    results, _ = fuzz(read_log, log(ranks=4, named=named), tmp_path / "a.log")
    for sweep in chain(*results):
        assert 1 <= (sweep.nodes or 1) <= sweep.ranks
        assert (sweep.time_s[sweep.size_bytes > 0] > 0).all()
