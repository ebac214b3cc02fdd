"""Kinds of log that appear in public bug reports. The expected values are read off the files in cases/."""

import re
from pathlib import Path

import pytest

from formats.logs.reading import parsed, read_log
from fuzzing import fuzz
from rackfabric.base.errors import InputError

CASES = Path(__file__).parent / "cases"
TAGGED = (CASES / "tags-inside-rows.log").read_text()
PER_ITERATION = (CASES / "per-iteration.log").read_text()
SPLIT = (CASES / "split-groups.log").read_text()
PLAIN = TAGGED.replace("[0] ", "")
ROWS = "".join(line for line in PLAIN.splitlines(keepends=True) if "float" in line)
HUNG = PLAIN[: PLAIN.index("#  Rank  0")]
DEBUG = "node000:25:25 [0] NCCL INFO "
RING, TREE = (("NCCL_ALGO", "Ring"),), (("NCCL_ALGO", "Tree"),)


@pytest.fixture
def read(tmp_path):
    def read_text(text, **flags):
        (tmp_path / "a.log").write_text(text, encoding="utf-8")
        return read_log(tmp_path / "a.log", **flags)

    return read_text


def assert_is_the_all_reduce(sweep):
    assert (sweep.collective, sweep.ranks, sweep.nodes) == ("all-reduce", 16, 2)
    assert sweep.size_bytes.tolist() == [16777216, 134217728, 1073741824]
    assert sweep.time_s * 1e6 == pytest.approx([124.9, 635.6, 4720.4], rel=1e-12)


@pytest.mark.parametrize("interrupted", [False, True])
@pytest.mark.parametrize("stamp", ["", "2026-01-05T10:00:00Z "])
@pytest.mark.parametrize(
    "label",
    [
        "[0] ",
        "0: ",
        " 0: ",
        "[1,0]<stdout>:",
        "[default0]:",
        "node000: ",
        "x3001c0s1b0n0 0: ",
        "(rank=0, pid=7) ",
        "[node000:4000] ",
        "0> ",
    ],
)
def test_a_label_before_each_write_is_passed_over(read, label, stamp, interrupted):
    text = TAGGED.replace("-1[0] ", "-1[0] DEBUG\n[0] ") if interrupted else TAGGED
    text = text.replace("[0] ", label).replace("DEBUG", DEBUG + "Connected all rings")
    (sweep,) = read("".join(stamp + line for line in text.splitlines(keepends=True)))
    assert_is_the_all_reduce(sweep)
    assert sweep.notes == ()


@pytest.mark.parametrize("label", ["[0] ", "0: ", "x3001c0s1b0n0 0: "])
def test_a_label_does_not_hide_wrong_values(read, label):
    with pytest.raises(InputError, match="wrong values"):
        read(TAGGED.replace("395.94       0[0]", "395.94      20[0]").replace("[0] ", label))


def without_header(text):
    return re.sub(r".*(size +count|elements).*\n", "", text)


@pytest.mark.parametrize(
    "change",
    [
        str,
        without_header,
        lambda text: text.replace("  -1", f"  -1{DEBUG}Connected all rings\n"),
        lambda text: without_header(text).replace("  -1", f"  -1{DEBUG}Connected all rings\n"),
        lambda text: without_header(text).replace("1.37   ", f"1.37{DEBUG}Connected all rings\n"),
        lambda text: text.replace("  -1", "  -1[0] ").replace("1.37 ", "1.37[0] "),
        lambda text: text.replace("       0 ", "     N/A "),
    ],
)
def test_the_times_of_single_iterations_are_not_counts_of_wrong_values(read, change):
    (sweep,) = read(change(PER_ITERATION))
    assert_is_the_all_reduce(sweep)


@pytest.mark.parametrize("change", [str, without_header])
def test_a_log_of_single_iterations_can_be_cut_anywhere_in_its_last_row(read, change):
    text = change(PER_ITERATION)
    for end in range(text.index("  1073741824     268435456"), text.index("# Out of bounds")):
        (sweep,) = read(text[:end])
        assert (sweep.time_s * 1e6).round(6).tolist() in ([124.9, 635.6], [124.9, 635.6, 4720.4])


@pytest.mark.parametrize("change", [str, without_header])
@pytest.mark.parametrize("after", ["    124.9", "\n"], ids=["out of place", "in place"])
def test_wrong_values_are_found_beside_the_times_of_single_iterations(read, change, after):
    times = f"    122.4    131.1    129.9    1.37{after}"
    with pytest.raises(InputError, match="wrong values"):
        read(change(PER_ITERATION).replace(f"0{times}", f"7{times}"))


def test_a_split_run_has_all_its_groups(read):
    (sweep,) = read(SPLIT)
    assert (sweep.ranks, sweep.nodes) == (2, 2)
    assert sweep.groups == ((0, 8), (1, 9), (2, 10), (3, 11), (4, 12), (5, 13), (6, 14), (7, 15))
    assert read(PLAIN)[0].groups == ()


def test_ranks_that_were_dealt_to_hosts_in_turn_are_numbered_host_by_host(read):
    # Ranks 0 and 2 are on one host, and 1 and 3 on the other, so neither group uses the network.
    devices = [
        f"# Rank {r} Group {r % 2} Pid {r} on host{r % 2} device {r // 2} [0x0] GPU\n" for r in range(4)
    ]
    (sweep,) = read(re.sub(r"(#  Rank.*\n)+", "".join(devices), SPLIT))
    assert (sweep.groups, sweep.nodes) == (((0, 1), (2, 3)), 2)


@pytest.mark.parametrize(("old", "new"), [("15 Group  7", "15 Group  6"), (" 8 Group  0", " 8 Group  1")])
def test_groups_of_unequal_size_are_refused(read, old, new):
    with pytest.raises(InputError, match=r"line 25: .*groups of 1 to 3 ranks.*NCCL_TESTS_SPLIT"):
        read(SPLIT.replace(old, new))


def test_a_split_run_with_a_shortened_list_says_that_one_group_is_predicted(read):
    (sweep,) = read(re.sub(r"#  Rank +[3-6] .*", "...", SPLIT))
    assert (sweep.ranks, sweep.groups) == (2, ())
    assert "alone" in sweep.notes[0]


def test_aggregated_calls_belong_to_their_own_run(read):
    sweeps = read(PLAIN.replace("agg iters: 1", "agg iters: 16") + PLAIN)
    assert [sweep.aggregated for sweep in sweeps] == [16, 1]


@pytest.mark.parametrize(
    "run",
    [
        "1048576 262144 float sum -1 5.00 209.72 0.00 0 0.20 5242.88 0.00 0\n",
        "1048576 262144 float none -1 5.00 209.72 0.00 N/A 0.20 5242.88 0.00 N/A\n",
    ],
)
def test_a_run_on_one_rank_is_left_out_and_the_others_are_read(read, run):
    (sweep,) = read(PLAIN + run)
    assert_is_the_all_reduce(sweep)
    assert ["one rank" in why for why in parsed(PLAIN + run).left_out] == [True]


@pytest.mark.parametrize(
    ("line", "forced"),
    [
        (DEBUG + "NCCL_ALGO set by environment to Ring", "NCCL_ALGO=Ring"),
        (DEBUG + "NCCL_NVLS_ENABLE set by environment to 0.", "NCCL_NVLS_ENABLE=0"),
        (DEBUG + "NCCL_ALGO set by environment to ring;allreduce:^tree", "NCCL_ALGO=ring;allreduce:^tree"),
        ("+ export NCCL_PROTO=^LL,LL128 NCCL_DEBUG=INFO", "NCCL_PROTO=^LL,LL128"),
        ("export NCCL_ALGO='Ring, Tree'", "NCCL_ALGO=Ring,Tree"),
        ("export NCCL_ALGO=Ring;mpirun ./all_reduce_perf", "NCCL_ALGO=Ring"),
        ("mpirun -x NCCL_PXN_DISABLE=1 -x NCCL_ALGO=Ring \\", "NCCL_ALGO=Ring NCCL_PXN_DISABLE=1"),
        ("mpiexec -genv NCCL_COLLNET_ENABLE 1 ./all_reduce_perf", "NCCL_COLLNET_ENABLE=1"),
        ("root@node000:~# NCCL_ALGO=Ring ./all_reduce_perf", "NCCL_ALGO=Ring"),
        ("# NCCL_ALGO=Ring ./all_reduce_perf", "NCCL_ALGO=Ring"),
        ("srun --export=ALL,NCCL_ALGO=Ring,NCCL_PROTO=LL,A=1 ./a", "NCCL_ALGO=Ring NCCL_PROTO=LL"),
        ("export NCCL_ALGO=Ring  # or NCCL_ALGO=Tree", "NCCL_ALGO=Ring"),
        ("# export NCCL_ALGO=Ring", ""),
        ("#NCCL_ALGO=Ring", ""),
        ("export NCCL_ALGO=$ALGO OFI_NCCL_PROTO=RDMA NCCL_PROTOCOL=x", ""),
        ("node000:25:25 [0] nvls.cc:1 NCCL WARN Try NCCL_NVLS_ENABLE=0", ""),
        ("Disable NVLS (NCCL_NVLS_ENABLE=0) if you wish to avoid this error in the future.", ""),
    ],
)
def test_commands_and_debug_lines_tell_what_was_forced(read, line, forced):
    (sweep,) = read(f"{line}\n{PLAIN}")
    assert " ".join(map("=".join, sweep.forced)) == forced


TOLD = DEBUG + "NCCL_ALGO set by environment to Ring\n"


@pytest.mark.parametrize(
    ("text", "forced"),
    [
        ("NCCL_ALGO=Ring ./all_reduce_perf\n" + PLAIN * 2, [RING, ()]),
        ("srun --export=NCCL_ALGO=Ring ./all_reduce_perf\n" + PLAIN * 2, [RING, ()]),
        ("export A=1; mpirun -x NCCL_ALGO=Ring ./all_reduce_perf\n" + PLAIN * 2, [RING, ()]),
        (PLAIN + TOLD + PLAIN, [(), RING]),
        (PLAIN.replace("# Using devices\n", TOLD) + PLAIN, [RING, ()]),
        (PLAIN.replace("  -1", "  -1" + TOLD, 1) + PLAIN, [RING, ()]),
        (PLAIN.replace("# Out of", TOLD + "# Out of") + PLAIN, [RING, ()]),
        ("NCCL_ALGO=Ring ./all_reduce_perf\n" + HUNG + PLAIN, [()]),
        (HUNG + TOLD + PLAIN, [()]),
        (HUNG + "NCCL_ALGO=Tree ./all_reduce_perf\n" + PLAIN, [TREE]),
        ("export NCCL_ALGO=Ring\n" + PLAIN * 2 + "unset A NCCL_ALGO\n" + PLAIN, [RING, RING, ()]),
        ("export NCCL_ALGO=Ring\n" + PLAIN + "export NCCL_ALGO=\n" + PLAIN, [RING, ()]),
        ("export NCCL_ALGO=Ring\nNCCL_ALGO=Tree ./all_reduce_perf\n" + PLAIN * 2, [TREE, RING]),
        ("export NCCL_ALGO=Ring\nNCCL_ALGO= ./all_reduce_perf\n" + PLAIN * 2, [(), RING]),
        ("export NCCL_ALGO=Tree\n" + PLAIN.replace("# Using devices\n", TOLD), [RING]),
        (f"NCCL_ALGO=Ring ./a\n{ROWS}NCCL_ALGO=Tree ./a\n{ROWS}", [RING, TREE]),
    ],
    ids=range(16),
)
def test_what_was_forced_belongs_to_the_run_that_follows_or_contains_it(read, text, forced):
    assert [sweep.forced for sweep in read(text)] == forced


@pytest.mark.parametrize("text", [TAGGED, PER_ITERATION, TOLD + SPLIT], ids=["tags", "iterations", "split"])
def test_damaged_cases_are_read_or_refused(tmp_path, text):
    results, _ = fuzz(read_log, text, tmp_path / "a.log")
    for sweep in (sweep for sweeps in results for sweep in sweeps):
        assert {len(group) for group in sweep.groups} <= {sweep.ranks}
