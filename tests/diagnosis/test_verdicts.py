"""`compare` on sick and on healthy logs, whose rates are after figures in public reports."""

import re
from pathlib import Path

import pytest

import rackfabric
from calibration.made_logs import write_log
from rackfabric.collectives.catalog import bus_factor

GIB = 2**30
SAMPLES = Path(__file__).resolve().parents[3] / "shared" / "samples" / "logs"
CRASH = "host1: Test NCCL failure common.cu:401 'remote process exited or there was a network error / '\n"


def log_of(path, collective, ranks, hosts, gbytes_per_s, gpu="NVIDIA H100 80GB HBM3"):
    """`gbytes_per_s` has the bus bandwidth at each size."""
    times_s = [size * bus_factor(collective, ranks) / rate / 1e9 for size, rate in gbytes_per_s.items()]
    return write_log(Path(path), collective, ranks, hosts, times_s, list(gbytes_per_s), gpu)


def crashed(path, collective="all-gather"):
    log = log_of(path, collective, 16, 2, {})
    log.write_text(log.read_text() + CRASH)
    return log


def test_a_crashed_run_fails_the_cluster_and_the_other_runs_keep_their_verdicts(cli):
    Path("logs").mkdir()
    for name in ("a", "b"):
        log_of(f"logs/{name}.log", "all-to-all", 16, 2, {4 * GIB: 91.9, 8 * GIB: 91.9})
    assert cli("compare", "logs", "--check").status == 0
    crashed("logs/c.log")
    Path("logs/notes.txt").write_text("We ran these on Monday.")
    answer = cli("compare", "logs", "--format", "json").json
    assert answer["passed"] is False
    assert [sweep["hosts"] for sweep in answer["sweeps"]] == [["host0", "host1"]] * 2
    assert {point["hosts"] for point in answer["points"]} == {"host[0-1]"}
    assert [(run["source"], run["hosts"]) for run in answer["failed_runs"]] == [
        ("logs/c.log, line 1", ["host0", "host1"])
    ]
    assert ["notes.txt" in why for why in answer["unread"]] == [True]
    checked = cli("compare", "logs", "--check")
    assert checked.status == 1
    assert "The all-gather on host[0-1] crashed" in checked.prose


@pytest.mark.parametrize("command", ["compare", "diagnose"])
@pytest.mark.parametrize("text", ["", "srun: job 7 queued and waiting for resources\n"])
def test_a_cluster_does_not_pass_while_one_of_its_logs_cannot_be_read(cli, command, text):
    Path("logs").mkdir()
    log_of("logs/a.log", "all-to-all", 16, 2, {8 * GIB: 91.9})
    assert cli(command, "logs", "--check").status == 0
    Path("logs/b.log").write_text(text)
    checked = cli(command, "logs", "--check")
    assert (checked.status, "no verdict on the cluster, with 1 log left out" in checked.prose) == (1, True)
    assert cli(command, "logs", "--format", "json").json["passed"] is None


@pytest.mark.parametrize("command", ["compare", "diagnose"])
def test_a_log_whose_ranks_repeat_blames_nothing(cli, command):
    good, bad = (log_of(name, "all-to-all", 16, 2, {8 * GIB: 91.9}) for name in ("a.log", "b.log"))
    stamp = f"# rackfabric run: alltoall_perf racks=2 gpus=0-15 hosts={','.join('a' * 8 + 'b' * 8)}\n"
    bad.write_text(stamp + re.sub(r"Rank \d+", "Rank 0", bad.read_text()))
    alone = cli(command, bad)
    assert (alone.status, "rank 0 is listed twice" in alone.prose) == (2, True)
    answer = cli(command, good, bad, "--format", "json").json
    assert (answer["passed"], answer["failed_runs"], len(answer["unread"])) == (None, [], 1)


def test_another_hosts_scale_up_links_do_not_clear_or_blame_those_of_a_slow_pair(tmp_path):
    pair = log_of(tmp_path / "a.log", "all-gather", 16, 2, {8 * GIB: 100})
    own, other = (log_of(tmp_path / name, "all-gather", 8, 1, {8 * GIB: 360}) for name in ("b.log", "c.log"))
    other.write_text(other.read_text().replace("host0", "elsewhere"))
    assert "Runs within one domain keep up" in rackfabric.compare([pair, own]).answer.headline
    assert "would rule out the scale-up links" in rackfabric.compare([pair, other]).answer.headline


@pytest.mark.parametrize(
    ("command", "answer"), [("compare", "The cluster does not pass"), ("diagnose", "The likeliest suspect")]
)
def test_the_answer_leads_one_screen_however_much_is_wrong(cli, command, answer):
    (folder := Path("a-long-folder-name-" * 6)).mkdir()
    for n in range(12):
        slow = log_of(folder / f"slow{n}.log", "all-gather", 16, 2, {8 * GIB: 100 + n})
        for log in (slow, crashed(folder / f"crashed{n}.log")):
            hosts = f"{log.stem}-of-a-site-with-long-names.example.org-"
            log.write_text(f"export NCCL_OTHER_{n}=1\n" + log.read_text().replace("host", hosts))
        (folder / f"notes{n}.txt").write_text("nothing")
    outcome = cli(command, folder)
    assert outcome.out.splitlines()[2].startswith(answer)
    assert len((outcome.out + outcome.err).splitlines()) <= 36


def test_a_run_that_the_user_leaves_out_does_not_stop_a_pass(tmp_path):
    wanted = log_of(tmp_path / "a.log", "all-to-all", 16, 2, {8 * GIB: 91.9})
    other = log_of(tmp_path / "b.log", "all-gather", 16, 2, {8 * GIB: 1})
    wanted.write_text(wanted.read_text() + other.read_text())
    comparison = rackfabric.compare(wanted, collective="all-to-all")
    assert (comparison.passed, len(comparison.sweeps)) == (True, 1)
    assert any(note.startswith("Left out") for note in comparison.answer.warnings)


@pytest.mark.slow
def test_a_crash_alone_is_a_verdict_with_a_report(cli):
    outcome = cli("compare", crashed("a.log"), "--out", "out", "--format", "json")
    assert (outcome.json["passed"], outcome.json["sweeps"]) == (False, [])
    assert "Failed runs" in Path("out/report.html").read_text()


def test_send_recv_at_half_its_rate_falls_short_unless_another_test_fills_the_same_nics(tmp_path):
    sends = log_of(
        tmp_path / "a.log", "send-recv", 16, 2, {2**n * GIB: 26.6 for n in range(5)}, "NVIDIA B200"
    )
    assert rackfabric.compare(sends).passed is False
    ring = log_of(tmp_path / "b.log", "all-gather", 16, 2, {8 * GIB: 380}, "NVIDIA B200")
    comparison = rackfabric.compare([sends, ring])
    assert comparison.passed
    assert [verdict.advises for verdict in comparison.sweeps[0].verdicts] == [True]
    slow_ring = log_of(tmp_path / "c.log", "all-gather", 16, 2, {8 * GIB: 214}, "NVIDIA B200")
    assert [sweep.falls_short for sweep in rackfabric.compare([sends, slow_ring]).sweeps] == [True, True]


@pytest.mark.parametrize(("slower", "passed"), [(1, True), (10, False)])
def test_medium_sizes_only_advise_unless_they_are_far_out(tmp_path, slower, passed):
    rates = {2**20: 19 / slower, 2**22: 79 / slower, 2**24: 138 / slower, GIB: 618, 4 * GIB: 655}
    comparison = rackfabric.compare(log_of(tmp_path / "a.log", "all-gather", 8, 1, rates, "NVIDIA B200"))
    assert comparison.passed is passed
    assert not comparison.sweeps[0].verdicts[0].falls_short


def test_smaller_large_sizes_do_not_outvote_those_that_fill_the_links(tmp_path):
    rates = {2**26: 280, 2**27: 300, 2**28: 320, 8 * GIB: 300}  # A sound server reaches about 360.
    assert rackfabric.compare(log_of(tmp_path / "a.log", "all-gather", 8, 1, rates)).passed is False


def test_a_host_with_a_space_in_its_name_keeps_its_gpu(tmp_path):
    log = log_of(tmp_path / "a.log", "all-reduce", 8, 1, {8 * GIB: 479.4})
    log.write_text(log.read_text().replace("host0", "HOST ONE"))
    [sweep] = (comparison := rackfabric.compare(log)).sweeps
    assert (comparison.passed, sweep.topology, sweep.hosts) == (True, "h100", ["HOST ONE"])


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="the sample logs are not beside the checkout")
@pytest.mark.slow
def test_the_public_logs_of_healthy_clusters_pass():
    patterns = ("a100_old_all*", "gb300_*", "h100_five_*", "h100_mpirun_*", "nccl_json_*")
    logs = [log for pattern in patterns for log in SAMPLES.glob(pattern)]
    assert len(logs) == 7
    assert [log.name for log in logs if not rackfabric.compare(log).passed] == []


@pytest.mark.parametrize("command", ["compare", "diagnose"])
def test_a_host_that_was_listed_twice_is_named(cli, command):
    for name, gpus in (("a.log", "0-7"), ("b.log", "8-15")):
        log = log_of(name, "all-reduce", 8, 1, {8 * GIB: 479})
        stamp = f"# rackfabric run: all_reduce_perf racks=2 gpus={gpus} hosts={','.join(['n7'] * 8)}\n"
        log.write_text(stamp + log.read_text())
    outcome = cli(command, "a.log", "b.log")
    assert (outcome.status, "'n7' in two places" in outcome.prose) == (2, True)


def test_the_chart_of_verdicts_shows_the_pass_mark(tmp_path):
    comparison = rackfabric.compare(log_of(tmp_path / "a.log", "all-gather", 8, 1, {8 * GIB: 300}))
    [mark] = [
        mark for mark in comparison.answer.chart("verdicts").panels[0].marks if mark.name == "pass mark"
    ]
    assert list(mark.x) == pytest.approx([0.9])  # inside one domain
