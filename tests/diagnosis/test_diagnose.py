"""`diagnose` on tables whose rates come from a plain rule: a test runs at the pace of its slowest part."""

import csv
import re
import runpy
from itertools import combinations, pairwise
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

import rackfabric
from calibration.made_logs import write_log
from rackfabric import InputError
from rackfabric.calibration.evidence import read_evidence
from rackfabric.calibration.fleet import Fleet
from rackfabric.diagnosis.diagnose import diagnose_logs
from rackfabric.diagnosis.next_tests import rerun
from rackfabric.diagnosis.observations import observe
from rackfabric.engine.planning.planner import Planner
from rackfabric.formats.hostlist import compress_hosts, expand_hosts
from rackfabric.view.detail import Detail
from rackfabric.view.plot import figure_of

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"
needs_samples = pytest.mark.skipif(not SHARED.is_dir(), reason="the samples are not beside the checkout")
HEADER = ["hosts", "collective", "ranks", "size", "busbw_gbytes_per_s"]
RING = 350  # GB/s: about what an all-gather reaches on two H100 servers
HOSTS = [f"n{number:02d}" for number in range(12)]
TREE = "".join(f"SwitchName=leaf{n} Nodes={','.join(HOSTS[4 * n :][:4])}\n" for n in range(3))


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tree.conf").write_text(TREE + "SwitchName=top Switches=leaf[0-2]\n")


def table(rates, collective="all-gather", gpus=8):
    """Write the rate of each set of hosts, which is None for a test that failed."""
    with Path("tests.csv").open("w", newline="") as file:
        rows = [
            [",".join(hosts), collective, gpus * len(hosts), "8GiB", rate] for hosts, rate in rates.items()
        ]
        csv.writer(file).writerows([HEADER, *rows])
    return "tests.csv"


def all_pairs(share, seed=0, hosts=HOSTS):
    rng = np.random.default_rng(seed)
    return table({pair: RING * share(*pair) * rng.normal(1, 0.03) for pair in combinations(hosts, 2)})


def leaf(host):
    return HOSTS.index(host) // 4


def test_five_pairs_name_one_host_and_leave_two_tied_which_one_more_test_parts():
    rates = {("n1", "n2"): 195, ("n3", "n4"): 350, ("n5", "n6"): 194, ("n4", "n1"): 194, ("n7", "n2"): 344}
    diagnosis = rackfabric.diagnose(table(rates), "h100")
    sure, tied = diagnosis.suspects
    assert (sure.kind, sure.parts, sure.is_tied, sure.confidence) == ("host", ["n1"], False, 0.99)
    assert (tied.kind, tied.parts, tied.is_tied, tied.confidence) == ("host", ["n5", "n6"], True, 0.5)
    assert (sure.rate_left, sure.simulated_share) == approx((194.5 / 347, 194.5 / 347), abs=0.02)
    assert sure.all_to_all_gain == approx(347 / 194.5 - 1, abs=0.05)
    [test] = diagnosis.next_tests
    assert test.hosts == ["n5", "n3"]
    assert test.command == "mpirun -np 16 -N 8 -H n5:8,n3:8 all_gather_perf -b 8G -e 8G -g 1"
    [again] = rackfabric.diagnose(table(rates | {("n5", "n3"): 349}), "h100").suspects[1:]
    assert (again.parts, again.is_tied) == (["n6"], False)


def test_eight_tied_hosts_take_three_tests_that_no_two_share():
    rates = {
        tuple(f"{name}{n}" for n in range(8)): rate for name, rate in zip("abc", (350, 348, 150), strict=True)
    }
    diagnosis = rackfabric.diagnose(table(rates))
    [suspect] = diagnosis.suspects
    assert len(diagnosis.next_tests) == 3
    assert len({tuple(host in test.hosts for test in diagnosis.next_tests) for host in suspect.parts}) == 8


@pytest.mark.parametrize("topology", [None, "h100"])
def test_pairs_that_are_slow_between_two_groups_blame_no_host(topology):
    path = all_pairs(lambda a, b: 0.7 if (a in HOSTS[::3]) != (b in HOSTS[::3]) else 1)
    [suspect] = rackfabric.diagnose(path, topology).suspects
    assert (suspect.kind, suspect.parts, len(suspect.other_parts)) == ("between", HOSTS[::3], 8)
    assert suspect.rate_left == approx(0.7, abs=0.03)


def test_a_slow_path_between_two_groups_has_a_gain_and_a_fault_that_reproduces_it():
    path = all_pairs(lambda a, b: 0.5 if (a in HOSTS[:4]) != (b in HOSTS[:4]) else 1)
    [suspect] = (diagnosis := rackfabric.diagnose(path, "h100")).suspects
    assert suspect.simulated_share == approx(0.5, abs=0.03)
    # The path carries half of a host's 8 NICs. In an all-to-all, 32 x 64 pieces cross it, and 88 leave a NIC.
    assert suspect.all_to_all_gain + 1 == approx(32 * 64 / 4 / 88, rel=0.05)
    cluster = rackfabric.load_cluster("h100", settings=suspect.settings, degrade=suspect.degrade)
    times_s = []
    for partner in (7, 8):
        job = rackfabric.Job(ranks=[*range(8), *range(8 * partner, 8 * partner + 8)])
        job.collective("all-to-all", "8 GiB")
        times_s.append(rackfabric.simulate(cluster, [job]).jobs[0].time_s)
    assert times_s[0] / times_s[1] == approx(0.5, abs=0.03)
    assert "--set racks=12" in diagnosis.answer.tables[2].rows[0][-1]


def test_a_kind_of_test_that_is_flaky_everywhere_blames_no_part():
    pairs = list(combinations(HOSTS, 2))
    rows = [f'"{a},{b}",all-gather,2,8GiB,45' for a, b in pairs] * 3
    rows += [f'"{a},{b}",all-gather,8,8GiB,{180 if (leaf(a) + int(b[1:])) % 4 else ""}' for a, b in pairs]
    Path("tests.csv").write_text("\n".join([",".join(HEADER), *rows]))
    diagnosis = rackfabric.diagnose("tests.csv")
    assert (diagnosis.passed, diagnosis.suspects) == (False, [])


def test_failures_blame_no_nic_that_the_test_leaves_idle():
    # A send-recv leaves each host by its last GPU's NIC, and enters by its first's.
    rates = {pair: 45 if n % 5 else None for n, pair in enumerate(combinations(HOSTS, 2))}
    diagnosis = rackfabric.diagnose(table(rates, "send-recv", gpus=4), "h100")
    assert (diagnosis.passed, len(diagnosis.failed_runs)) == (False, 14)
    assert not [suspect.parts for suspect in diagnosis.suspects if suspect.kind == "link"]


def test_a_dead_plane_is_among_the_causes_that_fit():
    # One of a GPU's two NICs of 400 Gb/s is left.
    path = table(dict.fromkeys(zip(HOSTS[::2], HOSTS[1::2], strict=True), 48.6), gpus=1)
    diagnosis = rackfabric.diagnose(path, "mi300x", settings={"scale_out.nics_per_gpu": 2})
    [ports] = [test for test in diagnosis.next_tests if "dead planes: 1 of the 2" in test.purpose]
    assert "slower NICs" in ports.purpose  # One command confirms either.


def test_a_table_with_other_columns_is_told_which_it_needs():
    Path("pairs.csv").write_text("host_a,host_b,busbw_GBs\nn1,n2,49\n")
    with pytest.raises(InputError, match="needs the columns hosts, collective"):
        rackfabric.diagnose("pairs.csv")


def test_two_slow_hosts_are_not_taken_for_a_group():
    suspects = rackfabric.diagnose(all_pairs(lambda *pair: 0.6 if {"n02", "n07"} & set(pair) else 1)).suspects
    assert sorted(suspect.parts for suspect in suspects) == [["n02"], ["n07"]]


@pytest.mark.slow
def test_a_fabric_tells_a_slow_leaf_from_its_uplinks_and_the_fault_reproduces_the_tests():
    for kind, part, share in [
        ("switch", "leaf1", lambda a, b: 0.5 if 1 in (leaf(a), leaf(b)) else 1),
        ("link", "leaf1->top", lambda a, b: 0.5 if (leaf(a) == 1) != (leaf(b) == 1) else 1),
        ("switch", "top", lambda a, b: 0.5 if leaf(a) != leaf(b) else 1),
    ]:
        [suspect] = rackfabric.diagnose(all_pairs(share), "h100", fabric="tree.conf").suspects
        assert (suspect.kind, suspect.parts, list(suspect.degrade)) == (kind, [part], [part])
        assert suspect.simulated_share == approx(0.5, abs=0.04)


def test_a_fluke_is_to_be_run_again_and_is_no_suspect():
    diagnosis = rackfabric.diagnose(all_pairs(lambda *pair: 0.5 if pair == ("n03", "n08") else 1))
    assert (diagnosis.suspects, diagnosis.passed) == ([], False)
    assert [test.hosts for test in diagnosis.next_tests] == [["n03", "n08"]]


def test_healthy_tables_raise_no_alarm():
    assert all(rackfabric.diagnose(all_pairs(lambda *_: 1, seed)).passed for seed in range(10))


def test_one_test_of_an_unknown_gpu_gets_no_verdict():
    assert rackfabric.diagnose(table({("a", "b"): 2})).passed is None


def test_crashes_are_evidence():
    [suspect] = rackfabric.diagnose(
        table({("n1", "n2"): 350, ("n3", "n4"): 349, ("n1", "n5"): "NaN"})
    ).suspects
    assert (suspect.parts, suspect.rate_left) == (["n5"], 0)
    often = {pair: None if "n04" in pair and n % 2 else RING for n, pair in enumerate(combinations(HOSTS, 2))}
    assert [suspect.parts for suspect in rackfabric.diagnose(table(often)).suspects] == [["n04"]]
    [suspect] = rackfabric.diagnose(table(dict.fromkeys(combinations(HOSTS, 2)))).suspects
    assert (suspect.kind, suspect.rate_left) == ("cluster", 0)


@pytest.mark.parametrize(
    ("rate", "fits", "does_not"),
    [(2, "TCP", "ACS"), (190, "200 Gb/s in place of 400", "TCP"), (290, "6 of a host's 8", "GPUDirect")],
)
def test_a_cluster_that_is_slow_throughout_gets_the_causes_that_fit(rate, fits, does_not):
    diagnosis = rackfabric.diagnose(
        table(dict.fromkeys(zip(HOSTS[::2], HOSTS[1::2], strict=True), rate), "all-gather"),
        "h100",
        settings={"scale_up.link_rate": "50 GB/s"},
    )
    [suspect] = diagnosis.suspects
    assert (suspect.kind, fits in suspect.cause, does_not in suspect.cause) == ("cluster", True, False)
    assert suspect.rate_left == approx(rate / 385, rel=0.1)  # 8 NICs of 400 Gb/s, less their headers
    assert any(fits in test.purpose and test.hosts for test in diagnosis.next_tests)


def test_a_cause_that_a_log_states_is_given_and_breaks_a_tie():
    for number, rate in enumerate((48e9, 48.2e9, 2e9)):
        log = write_log(Path(f"{number}.log"), "all-reduce", 2, 2, [2**32 / rate], [2**32])
        log.write_text(log.read_text().replace("host", f"pair{number}-"))
    log.write_text("pair2-1:7:7 [0] NCCL INFO Using network Socket\n" + log.read_text())
    [suspect] = rackfabric.diagnose(["0.log", "1.log", "2.log"]).suspects
    assert (suspect.parts, suspect.cause) == (["pair2-1"], "TCP in place of RDMA, as its log states")
    [suspect] = rackfabric.diagnose("2.log").suspects
    assert (suspect.kind, suspect.cause) == ("cluster", "TCP in place of RDMA, as the logs state")


def test_perftest_names_the_adapter_that_is_slow_with_every_partner():
    text = ""
    for first, second in combinations(HOSTS[:4], 2):
        for adapter in ("mlx5_0", "mlx5_1"):
            rate = 190 if "n02" in (first, second) and adapter == "mlx5_1" else 390
            text += f"server={first} client={second}\n RDMA_Write BW Test\n Device : {adapter}\n"
            text += (
                f" #bytes #iterations BW peak[Gb/sec] BW average[Gb/sec]\n 65536 5000 {rate}.0 {rate}.0 0.7\n"
            )
    Path("ib.txt").write_text(text)
    [suspect] = rackfabric.diagnose("ib.txt", "h100").suspects
    assert (suspect.kind, suspect.parts, suspect.rate_left) == (
        "link",
        ["n02/mlx5_1"],
        approx(0.487, abs=0.01),
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("n[1-2],all-gather,15,1GiB,3", "line 2: 15 ranks cannot be spread"),
        ("n[1-2],all-gaffer,16,1GiB,3", "Did you mean 'all-gather'"),
        ("n[1-2],all-gather,16,1GiB,fast", "line 2: busbw_gbytes_per_s"),
        ("n[1-2,all-gather,16,1GiB,3", "brackets"),
    ],
)
def test_a_bad_table_is_refused_alone_and_listed_beside_good_ones(row, message):
    Path("bad.csv").write_text(f"{','.join(HEADER)}\n{row}\n")
    with pytest.raises(InputError, match=message):
        rackfabric.diagnose("bad.csv")
    diagnosis = rackfabric.diagnose(["bad.csv", all_pairs(lambda *_: 1)])
    assert (len(diagnosis.tests), len(diagnosis.unread)) == (66, 1)


@pytest.mark.slow
def test_the_report_has_the_matrix_and_the_map_and_keeps_names_as_text(cli):
    name = "<img/src=x>$a$"
    path = all_pairs(lambda *pair: 0.5 if name in pair else 1, hosts=[name, *HOSTS[:5]])
    outcome = cli("diagnose", path, "-t", "h100", "--out", "out", "--check")
    assert (outcome.status, f"The likeliest suspect is {name}," in outcome.prose) == (1, True)
    page = Path("out/report.html").read_text()
    assert "<img/src" not in page
    assert "the suspects, under an all-to-all" in page
    [matrix] = rackfabric.diagnose(path).answer.chart("hosts").panels[0].marks
    assert matrix.high == 100
    assert matrix.values[0, 1:] == approx([50] * 5, abs=6)
    assert np.nanmin(matrix.values[1:, 1:]) > 90


def names_on(node):
    return [node["name"], *(name for part in node.get("parts", ()) for name in names_on(part))]


def test_the_map_and_the_hint_give_a_hosts_own_name():
    path = all_pairs(lambda *pair: 0.5 if "n02" in pair else 1, hosts=HOSTS[:5])
    diagnosis = diagnose_logs(path, "h100", {}, Detail(files=True))
    assert diagnosis.suspects[0].host_names == {"server2": "n02"}
    assert diagnosis.answer.main_tables[-1].rows[0][-1].endswith("# server2 is n02")
    names = names_on(diagnosis.answer.load_maps[0]["root"])
    assert {*HOSTS[:5], "n02/gpu7", "n02/switch0", "plane0/leaf0"} <= set(names)
    assert not re.search(r"(rack|server)\d", str([names, diagnosis.answer.load_maps[0]["endNames"]]))


def test_a_leaf_that_only_the_preset_names_is_told_by_its_hosts():
    path = all_pairs(lambda a, b: 0.5 if 1 in (leaf(a), leaf(b)) else 1)
    settings = {"scale_out.design": "fat-tree", "scale_out.switch_ports": 64}  # 4 hosts of 8 NICs a leaf
    [suspect] = rackfabric.diagnose(path, "h100", racks=12, settings=settings).suspects
    assert (suspect.parts, suspect.cause) == (["plane0/leaf1"], "the leaf is slow (it serves n[04-07])")


def test_a_split_run_of_an_unknown_gpu_is_run_again_as_it_was():
    text = (ROOT / "tests" / "formats" / "logs" / "cases" / "split-groups.log").read_text()
    Path("a.log").write_text("export NCCL_PROTO=Simple\n" + text.replace("H100", "X1"))
    evidence = read_evidence("a.log")
    [test] = observe(evidence, Fleet(evidence, None, {}), [])
    assert "-x NCCL_PROTO=Simple -x NCCL_TESTS_SPLIT='MOD 8'" in rerun(test, "").command
    assert [(test.ranks, test.groups) for test in rackfabric.diagnose("a.log").tests] == [(16, 8)]


def test_host_lists_are_written_as_they_are_read():
    assert (
        compress_hosts(["n10", "n09", "n11", "n13", "login", "r1-ib", "r2-ib"])
        == "login,n[09-11,13],r[1-2]-ib"
    )
    rng = np.random.default_rng(0)
    for _ in range(50):
        names = {f"{rng.choice(['a', 'b1-'])}{rng.integers(12):0{rng.integers(1, 3)}d}" for _ in range(20)}
        assert sorted(expand_hosts(compress_hosts(names))) == sorted(names)


@pytest.mark.slow
def test_hidden_faults_are_found_from_the_sheets_logs():
    rates = runpy.run_path(str(ROOT / "benchmarks" / "diagnosis_rates.py"))["rates"]
    counts = rates([("h100", 64, {})], trials=8)
    for model in ("engine", "rival"):
        assert (counts[model, "first"], counts[model, "sick"]) == (6, 6)
        assert (counts[model, "no alarm"], counts[model, "healthy"]) == (2, 2)
        assert counts[model, "faults found"] >= 10  # Of 12. A fault may hide a lesser one in the same tests.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damage", "kind", "left", "words"),
    [
        ({"fail": ["plane1", "plane2"]}, "cluster", 1 / 3, "fewer NICs"),
        ({"degrade": "plane*/leaf*/link*=0.25"}, "cluster", 0.25, "oversubscription"),
        ({"fail": "rack1/switch[0-2]"}, "switch", 0.75, "3 of its 12"),
    ],
)
def test_a_damaged_helios_gets_one_cause(damage, kind, left, words):
    made = runpy.run_path(str(ROOT / "benchmarks" / "diagnosis_rates.py"))
    planner = Planner(rackfabric.load_cluster("helios", 2, **damage), "paced")
    Path("logs").mkdir()
    for run in made["runs_of"](rackfabric.acceptance("helios", 2).script):
        Path("logs", run.name).write_text(made["log_text"](run, made["time_of_s"](planner, run), 2, 4))
    [suspect] = rackfabric.diagnose("logs", "helios").suspects
    assert (suspect.kind, suspect.rate_left, words in suspect.cause) == (kind, approx(left, abs=0.03), True)


@needs_samples
@pytest.mark.slow
def test_the_real_17_servers_are_two_groups_and_the_10_beside_them_are_healthy():
    folder = SHARED / "samples" / "diagnosis"
    first = rackfabric.diagnose(folder / "nccl_pairs" / "h100_17_nodes_summary.csv").suspects[0]
    assert (first.kind, compress_hosts(first.parts)) == ("between", "cnode2-[001-004,006,009,012,016-017]")
    assert len(first.other_parts) == 8
    with_model = rackfabric.diagnose(folder / "nccl_pairs" / "h100_17_nodes_summary.csv", "h100").suspects
    assert not [suspect.parts for suspect in with_model if suspect.parts[0].startswith("*")]
    assert rackfabric.diagnose(folder / "nccl_pairs" / "h100_10_nodes_summary.csv", "h100").passed
    [suspect] = rackfabric.diagnose(folder / "perftest").suspects
    assert ("both ways" in suspect.cause, suspect.rate_left) == (True, approx(436 / 2 / 380, abs=0.01))


@pytest.mark.slow
def test_a_test_that_a_worse_fault_slows_further_does_not_count_against_a_lesser_one():
    # Host 1 has all its NICs at 80%, and host 5 one at 50%. Every test runs at the pace of its slowest NIC,
    # whereas the model's tree across all hosts hardly loads host 5.
    made = runpy.run_path(str(ROOT / "benchmarks" / "diagnosis_rates.py"))
    planner, left = Planner(rackfabric.load_cluster("h200", 6)), np.ones(48)
    left[8:16], left[42] = 0.8, 0.5
    Path("logs").mkdir()
    for run in made["runs_of"](rackfabric.acceptance("h200", 6).script):
        share = 1 if run.name.startswith("scale-up") else left[run.groups].min()
        Path("logs", run.name).write_text(
            made["log_text"](run, made["time_of_s"](planner, run) / share, 6, 8)
        )
    diagnosis = rackfabric.diagnose("logs", "h200")
    found = {tuple(suspect.parts): suspect.rate_left for suspect in diagnosis.suspects}
    assert found == approx({("node0001",): 0.8, ("node0005/gpu2/nic0",): 0.5}, abs=0.02)
    assert diagnosis.next_tests == []
    [nic] = [suspect for suspect in diagnosis.suspects if suspect.kind == "link"]
    assert (list(nic.degrade), nic.host_names) == (["server5/gpu2/nic0"], {"server5": "node0005"})
    assert "50% of the usual rate; 50% if simulated" in str(diagnosis.answer.tables[1].rows)


@pytest.mark.parametrize("tells", ["stamp", "ranks"])
def test_a_crashed_run_is_quoted_and_is_run_again_as_it_was(tells):
    stamp = "# rackfabric run: all_reduce_perf racks=2 split=2 size=8G gpus=0,1,8,9 hosts=a,a,b,b\n"
    ranks = (
        f"# Collective test starting: all_reduce_perf\n# nThread 1 nGpus 1 maxBytes {2**33} step: 2(factor)\n"
    )
    ranks += "".join(
        f"# Rank {r} Group {r % 2} Pid 1 on {h} device {r % 2} [0x{r}] X\n" for r, h in enumerate("aabb")
    )
    forced, crash = "export NCCL_ALGO='ring'\n", "b: Test NCCL failure common.cu:1 'internal error / '\n"
    ending = "# rackfabric exit status: 3\n"
    Path("a.log").write_text(stamp + forced + crash + ending if tells == "stamp" else forced + ranks + crash)
    others = table({("a", "b"): 95, ("a", "c"): 95}, gpus=2)
    [again] = (diagnosis := rackfabric.diagnose(["a.log", others], "h100")).next_tests
    assert again.command == (
        "mpirun -np 4 -N 2 -H a:2,b:2 -x NCCL_ALGO=ring -x NCCL_TESTS_SPLIT='MOD 2' "
        "all_reduce_perf -b 8G -e 8G -g 1 -a 3"
    )
    for result in (diagnosis, rackfabric.compare("a.log", "h100")):
        assert 'In a.log, b raised "internal error".' in result.answer.finding


def test_a_dead_host_gets_no_flag_that_would_end_in_an_error():
    rates = {pair: None if "n02" in pair else RING for pair in combinations(HOSTS[:5], 2)}
    diagnosis = rackfabric.diagnose(table(rates), "h100")
    assert [suspect.parts for suspect in diagnosis.suspects] == [["n02"]]
    assert "--degrade" not in str([diagnosis.answer.tables, diagnosis.answer.warnings])


@pytest.mark.slow
def test_the_names_under_the_matrix_do_not_touch():
    path = all_pairs(lambda *_: 1, hosts=[f"fra-gpu-{n:02d}" for n in range(6)])
    labels = figure_of(rackfabric.diagnose(path).answer.chart("hosts")).axes[0].get_xticklabels()
    boxes = [label.get_window_extent() for label in labels]
    assert min(right.x0 - left.x1 for left, right in pairwise(boxes)) > 5
