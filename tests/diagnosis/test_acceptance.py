"""The sheet's tests, run as jobs on sound and on damaged clusters, and its script, under mock launchers."""

import os
import runpy
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest
from pytest import approx

import rackfabric
from rackfabric.base.units import parse_numbers


@cache
def sheet_of(topology, racks, **settings):
    return rackfabric.acceptance(topology, racks, settings=settings)


def measured(test, **cluster):
    """Return the bus bandwidth that nccl-tests would print for the slowest of a test's runs."""
    [job] = rackfabric.run({"cluster": cluster, "job": [test.job]}, all_plots=False).jobs
    laps = 2 if test.collective == "all-reduce" else 1
    return test.size_bytes / job.time_s * laps * (test.ranks - 1) / test.ranks


def test_each_tier_is_expected_to_carry_its_links_rate():
    tests = {test.name: test for test in sheet_of("h100", 64).tests}
    for name in ("nics-1", "nics-2", "rails", "spines-1", "spines-2"):
        assert tests[name].expected_busbw_bytes_per_s == approx(50e9, rel=0.05)  # 400 Gb/s
        assert tests[name].least_busbw_bytes_per_s == approx(0.9 * tests[name].expected_busbw_bytes_per_s)
        assert sorted(parse_numbers(tests[name].job["ranks"])) == list(range(512))
    assert tests["spines-1"].detects == "4 of a leaf's 32 uplinks dead"  # 3 of 32 are 9.4%
    assert "-x NCCL_TESTS_SPLIT='MOD 8' all_reduce_perf -b 4G -e 4G -g 1 -a 3" in tests["nics-1"].command


@pytest.mark.slow
def test_a_tests_job_gives_its_expected_figure_and_detects_what_it_says():
    tests = {test.name: test for test in sheet_of("h100", 64).tests}
    for test in tests.values():
        assert measured(test, topology="h100", racks=64) == approx(test.expected_busbw_bytes_per_s)
    for name, passing, failing in [
        ("spines-1", {"fail": "plane0/leaf3/link[0-2]"}, {"fail": "plane0/leaf3/link[0-3]"}),
        ("nics-1", {"degrade": "rack9/gpu2/nic0=0.91"}, {"degrade": "rack9/gpu2/nic0=0.89"}),
        ("scale-up-all-to-all", {"fail": "rack9/gpu2/link0"}, {"fail": "rack9/gpu2/link[0-1]"}),
    ]:
        rates = [measured(tests[name], topology="h100", racks=64, **faults) for faults in (passing, failing)]
        assert rates[0] > tests[name].least_busbw_bytes_per_s > rates[1], name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("rails", {"fail": ["plane1", "plane2"]}),
        ("nics-1", {"scale_out.nics_per_gpu": 1}),
        ("nics-1", {"scale_out.nics_per_gpu": 1, "scale_out.nic_rate": "400 Gb/s"}),
        ("nics-2", {"degrade": "rack17/gpu41/nic1=0.5"}),
        ("nics-1", {"fail": "scale-out-links@5%"}),
        ("spines-1", {"scale_out.oversubscription": "7:1"}),
        ("spines-2", {"scale_out.design": "fat-tree", "scale_out.oversubscription": "4:1"}),
        ("trays", {"fail": "rack*/switch[0-2]"}),
        ("scale-up-all-to-all", {"fail": "rack*/switch[0-3]"}),
    ],
)
def test_a_damaged_helios_fails_even_with_lucky_noise(name, damage):
    [test] = [test for test in sheet_of("helios", 32).tests if test.name == name]
    assert 1.03 * measured(test, topology="helios", racks=32, **damage) < test.least_busbw_bytes_per_s
    assert test.least_busbw_bytes_per_s < 0.97 * test.expected_busbw_bytes_per_s


@pytest.mark.slow
def test_the_uplinks_that_a_test_detects_are_those_of_one_plane():
    [test] = [test for test in sheet_of("helios", 32).tests if test.name == "spines-1"]
    assert test.detects == "7 of a leaf's 64 uplinks dead"
    rates = [measured(test, topology="helios", racks=32, fail=f"plane1/leaf4/link[0-{n}]") for n in (5, 6)]
    assert rates[0] > test.least_busbw_bytes_per_s > rates[1]


@pytest.mark.parametrize(("topology", "racks", "host_gpus"), [("h100", 12, 8), ("helios", 2, 4)])
def test_compare_judges_by_the_figures_of_the_sheet(tmp_path, topology, racks, host_gpus):
    made = runpy.run_path(str(Path(__file__).resolve().parents[2] / "benchmarks" / "diagnosis_rates.py"))
    sheet = sheet_of(topology, racks, **{"scale_out.oversubscription": "3:1"})
    runs = {run.name.rpartition(".")[0]: run for run in made["runs_of"](sheet.script)}
    for share, falls_short in ((1.01, False), (0.99, True)):
        for test in sheet.tests:
            bus_bytes = test.size_bytes * (2 if test.collective == "all-reduce" else 1) * (1 - 1 / test.ranks)
            time_s = bus_bytes / (share * test.least_busbw_bytes_per_s)
            (tmp_path / test.name).write_text(made["log_text"](runs[test.name], time_s, racks, host_gpus))
        sweeps = rackfabric.compare(tmp_path, topology, settings={"scale_out.oversubscription": "3:1"}).sweeps
        assert [sweep.falls_short for sweep in sweeps] == [falls_short] * len(sheet.tests)


def test_runs_that_would_slow_one_another_on_a_thin_spine_tier_take_turns():
    settings = {"scale_out.design": "fat-tree", "scale_out.oversubscription": "4:1"}
    sheet = sheet_of("helios", 4, **settings)
    tests = [test for test in sheet.tests if test.name.startswith("nics-1")]
    assert len(tests) >= 4
    assert "Its parts run in turn" in sheet.answer.rest_of_finding
    rows = [row for row in sheet.answer.tables[0].rows if row[0].startswith("nics-1")]
    assert len(rows) < len(tests) and sum(int(row[1]) for row in rows) == 4 * 18 // 2
    assert sum(test.runs for test in tests) == 4 * 18 // 2
    assert [test.expected_busbw_bytes_per_s for test in tests] == approx([285e9] * len(tests), rel=0.02)


def test_every_command_has_the_settings_that_its_figure_assumes(tmp_path):
    (tmp_path / "ring.toml").write_text('extends = "h100"\n[library]\nnccl_algo = "ring"\n')
    for topology, variable in (
        (tmp_path / "ring.toml", "NCCL_ALGO=ring"),
        ("gb200-nvl72", "NCCL_ALGO='^nvlstree'"),
    ):
        sheet = rackfabric.acceptance(topology, 2)
        assert f"export {variable}" in sheet.script
        assert all(
            f"-x {variable}" in t.command and variable.replace("'", "") in t.assumes for t in sheet.tests
        )


# It starts each rank in turn, on the host that the file of hosts gives it.
LAUNCHER = r"""#!/usr/bin/env bash
variable=OMPI_COMM_WORLD_RANK
[[ ${0##*/} == srun ]] && file=$SLURM_HOSTFILE variable=SLURM_PROCID
while [[ $1 != bash ]]; do
  case $1 in --hostfile) file=$2;; -np) RANKS=$2;; --ntasks=*) RANKS=${1#*=};; esac
  shift
done
rank=0
while read -r host; do
  export "$variable=$rank" RANK=$((rank++)) RANKS HOST=$host
  [[ $host == "$HUNG_HOST" ]] && exit 124
  "$@" < /dev/null
done < "$file"
"""
# It runs at 48 GB/s between hosts, and inside one at the rate that the environment gives.
PROGRAM = r"""#!/usr/bin/env bash
split=${NCCL_TESTS_SPLIT:-MOD 1}; split=${split#MOD }; n=$((RANKS / split)); size=$((${2%G} << 30))
(( RANK == 0 )) && echo "# Collective test starting: ${0##*/}"
echo "#  Rank $RANK Group $((RANK % split)) Pid 1 on short device $NCCL_TESTS_DEVICE [0x$RANK] NVIDIA H100"
(( RANK == RANKS - 1 )) || exit 0
if [[ $0 == *reduce* ]]; then laps=2 pieces=1 op=sum; else laps=1 pieces=$n op=none; fi
name=RATE_${laps}_${RANKS}_$split; rate=$((${!name:-48}))
us=$((size * laps * (n - 1) / n / rate / 1000)); algbw=$((size / us / 10))
half="$us ${algbw%??}.${algbw: -2} $rate 0"
echo "$size $((size / 4 / pieces)) float $op -1 $half $half"
echo "# Out of bounds values : 0 OK"
"""
SMALL = {"rack.gpus": 2, "scale_out.switch_ports": 6}
HOSTS = ["a$(touch${IFS}owned)", "b'c\"d", "<b>e;f&g</b>"]


def run_script(folder, launcher, **variables):
    sheet = sheet_of("h100", 3, **SMALL)
    (tools := folder / "my tools").mkdir()
    for name, text in {launcher: LAUNCHER, "all_reduce_perf": PROGRAM, "alltoall_perf": PROGRAM}.items():
        (tools / name).write_text(text)
        (tools / name).chmod(0o755)
    for test in sheet.tests:
        key = f"RATE_{2 if test.collective == 'all-reduce' else 1}_{test.ranks * test.groups}_{test.groups}"
        variables[key] = f"{test.expected_busbw_bytes_per_s / 1e9:.0f}"
    (folder / "acceptance.sh").write_text(sheet.script)
    (folder / "hosts").write_text("# in order\r\n" + "".join(f"{host} slots=2\r\n" for host in HOSTS))
    variables |= {"PATH": f"{tools}:{os.environ['PATH']}", "LAUNCHER": launcher}
    command = ["bash", "acceptance.sh", "hosts", "my logs"]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, check=True)
    assert done.stdout.endswith(
        "rackfabric diagnose my\\ logs -t h100 --set rack.gpus=2 --set scale_out.switch_ports=6\n"
    )
    assert len(list((folder / "my logs").iterdir())) == sum(test.runs for test in sheet.tests)
    assert not list(folder.rglob("owned"))
    again = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, check=False)
    assert (again.returncode, "name a new folder" in again.stderr) == (2, True)
    return folder / "my logs"


needs_bash = pytest.mark.skipif(not (shutil.which("bash") and shutil.which("timeout")), reason="no bash here")


@needs_bash
@pytest.mark.slow
def test_the_script_runs_every_test_under_slurm_and_its_logs_pass(tmp_path):
    logs = run_script(tmp_path, "srun")
    comparison = rackfabric.compare(logs, "h100", settings=SMALL)
    assert (comparison.passed, comparison.unread) == (True, [])
    assert {host for sweep in comparison.sweeps for host in sweep.hosts} == set(HOSTS)
    assert rackfabric.diagnose(logs, "h100", settings=SMALL).passed
    assert " device 1 " in (logs / "rails.1.log").read_text()
    assert " split=2 size=4G " in (logs / "nics-1.0.log").read_text()
    assert " device 0 " not in (logs / "rails.1.log").read_text()
    # As if the job's time had run out before the last round.
    stopped = (tmp_path / "acceptance.sh").read_text().replace("\nround whole", "\nwait; exit\nround whole")
    (tmp_path / "acceptance.sh").write_text(stopped)
    variables = {"PATH": f"{tmp_path / 'my tools'}:{os.environ['PATH']}", "LAUNCHER": "srun"}
    subprocess.run(["bash", "acceptance.sh", "hosts", "some"], cwd=tmp_path, env=variables, check=True)
    missing = rackfabric.compare(tmp_path / "some", "h100", settings=SMALL).missing
    assert missing == ["whole-all-reduce.0", "whole-all-to-all.0"]


@needs_bash
@pytest.mark.slow
def test_a_part_of_the_sheets_logs_does_not_pass_but_can_be_calibrated_on(tmp_path):
    logs = run_script(tmp_path, "mpirun")
    whole = tmp_path / "joined.log"
    whole.write_text("".join(log.read_text() for log in logs.iterdir()))
    assert rackfabric.compare(whole, "h100", settings=SMALL).passed
    others = len(list(logs.iterdir())) - 1
    (logs / "rails.1.log").rename(tmp_path / "renamed.log")
    for judge in (rackfabric.compare, rackfabric.diagnose):
        result = judge(logs, "h100", settings=SMALL)
        assert (result.passed, result.missing) == (None, ["rails.1"])
        assert "1 log of the acceptance sheet missing" in result.answer.headline
        assert "rails.1" in result.answer.warnings[0]
        assert judge([logs, tmp_path / "renamed.log"], "h100", settings=SMALL).passed
        alone = judge(tmp_path / "renamed.log", "h100", settings=SMALL)
        assert (alone.passed, len(alone.missing)) == (None, others)
    assert rackfabric.calibrate(logs / "scale-up-all-reduce.0.log", "h100", settings=SMALL).after.passed


@needs_bash
@pytest.mark.slow
def test_a_host_that_hangs_under_mpirun_is_named_though_it_printed_nothing(tmp_path):
    logs = run_script(tmp_path, "mpirun", HUNG_HOST=HOSTS[0])
    assert not rackfabric.compare(logs, "h100", settings=SMALL).passed
    [suspect] = rackfabric.diagnose(logs, "h100", settings=SMALL).suspects
    assert (suspect.kind, suspect.parts, suspect.rate_left) == ("host", HOSTS[:1], 0)


@needs_bash
def test_names_from_a_fabrics_file_stay_text_in_the_script(cli):
    name = "x'$(touch owned)`touch owned`"
    Path(f"{name}.csv").write_text(f"from,to\n{name},leaf\nplain,leaf\n")
    script = rackfabric.acceptance("h100", fabric=f"{name}.csv").script
    settings = script[: script.index("\nfail()")] + '\nprintf "%s\\n" "${hosts[@]}"'
    assert subprocess.check_output(["bash", "-c", settings], text=True).splitlines() == ["plain", name]
    assert not Path("owned").exists()


def test_a_test_of_the_whole_cluster_detects_the_loss_that_its_mark_allows():
    for test in (test for test in sheet_of("h100", 3, **SMALL).tests if test.tier == "all"):
        loss = 1 - test.least_busbw_bytes_per_s / test.expected_busbw_bytes_per_s
        assert f"{loss:.0%} of its rate" in test.detects


def test_a_part_filled_tray_is_a_host_with_fewer_gpus():
    # 70 GPUs are 17 trays of 4 and one of 2, so the second rack starts with GPU 70 and host 18.
    sheet = sheet_of("helios", 2, **{"rack.gpus": 70})
    tests = {test.name: test for test in sheet.tests}
    shapes = {name: (test.runs, test.hosts, test.groups, test.ranks) for name, test in tests.items()}
    assert (shapes["trays-4gpus"], shapes["trays-2gpus"]) == ((34, 1, 1, 4), (2, 1, 1, 2))
    assert (shapes["nics-1-8gpus"], shapes["nics-1-4gpus"]) == ((17, 2, 4, 2), (1, 2, 2, 2))
    assert shapes["whole-all-reduce"] == (1, 36, 1, 140)
    assert list(parse_numbers(tests["trays-2gpus"].job["ranks"])) == [68, 69, 138, 139]
    assert "\nhost_count=36\n" in sheet.script and " 16 16 17 17 18 18 18 18 19 " in sheet.script
    assert "\nrun nics-1-4gpus.0 2 '0 1' '68 69 138 139'\n" in sheet.script


# Each rack has a tray of 4 GPUs and one of 2.
SHORT_TRAYS = {"rack.gpus": 6}


@pytest.mark.slow
@pytest.mark.parametrize("stamped", [True, False])
def test_compare_and_diagnose_place_the_hosts_after_a_part_filled_tray(tmp_path, stamped):
    made = runpy.run_path(str(Path(__file__).resolve().parents[2] / "benchmarks" / "diagnosis_rates.py"))
    runs = made["runs_of"](sheet_of("helios", 4, **SHORT_TRAYS).script)
    options = {"settings": SHORT_TRAYS} | ({} if stamped else {"racks": 4})

    def write_logs(**faults):
        planner = made["Planner"](rackfabric.load_cluster("helios", 4, settings=SHORT_TRAYS, **faults))
        for run in runs:
            text = made["log_text"](run, made["time_of_s"](planner, run), 4, 4, stamped, rack_gpus=6)
            (tmp_path / f"{run.name}.log").write_text(text)

    if stamped:
        write_logs()
        comparison = rackfabric.compare(tmp_path, "helios", settings=SHORT_TRAYS)
        assert comparison.passed
        assert {sweep.racks for sweep in comparison.sweeps if "trays" in sweep.source} == {1}
    write_logs(degrade={"rack2/gpu[4-5]": 0.4})
    [suspect] = rackfabric.diagnose(tmp_path, "helios", **options).suspects
    assert (suspect.parts, suspect.host_names) == (["node0005"], {"rack2/tray1": "node0005"})


def test_a_fabrics_racks_end_with_their_part_filled_trays(tmp_path):
    rows = [f"n{host},nic{slot},leaf,400 Gb/s" for host in range(4) for slot in range(2 if host % 2 else 4)]
    (fabric := tmp_path / "cables.csv").write_text("\n".join(["from,from_port,to,rate", *rows]))
    cluster = rackfabric.load_cluster("helios", fabric=fabric, settings=SHORT_TRAYS)
    assert (cluster.racks, cluster.gpus, cluster.wiring.node_name(7)) == (2, 12, "n2/gpu1")
    assert cluster.find_parts("n3").gpus.tolist() == [10, 11]
    assert cluster.find_parts("n[1-2]/gpu1").gpus.tolist() == [5, 7]
    sheet = rackfabric.acceptance("helios", fabric=fabric, settings=SHORT_TRAYS)
    assert "hosts=(n0 n1 n2 n3)\nhost_of_gpu=(0 0 0 0 1 1 2 2 2 2 3 3)\n" in sheet.script


def test_on_servers_the_predicted_limit_names_a_server(tmp_path):
    header = "# size count type redop root time algbw busbw #wrong time algbw busbw #wrong"
    (log := tmp_path / "a.log").write_text(
        f"{header}\n4000000000 1000000000 float none -1 8e5 5 5 0 8e5 5 5 0\n"
    )
    options = {"collective": "send-recv", "ranks": 2, "nodes": 1, "degrade": "rack0/gpu1/link*=0.1"}
    comparison = rackfabric.compare(log, "h100", **options)
    assert "server0/gpu1" in comparison.answer.tables[0].rows[0][-1]
    assert "rack0/gpu1" in comparison.rows[0]["limit"]


@needs_bash
@pytest.mark.parametrize(
    ("argument", "lines", "message"),
    [
        ("hosts", "a b a", "a is listed twice"),
        ("hosts", "n[1-3]", "n[1-3] is a list of hosts"),
        ("hosts", "a b,c d", "scontrol show hostnames"),
        ("n[1-3]", "", "scontrol show hostnames"),
        ("hosts", "", "is for 3 hosts, and there are 0"),
    ],
)
def test_the_script_refuses_a_bad_list_of_hosts_before_it_runs_anything(tmp_path, argument, lines, message):
    (tmp_path / "acceptance.sh").write_text(sheet_of("h100", 3, **SMALL).script)
    (tmp_path / "hosts").write_text("\n".join(lines.split()))
    (tmp_path / "logs").mkdir()  # Even a list that got through would start nothing.
    command = ["bash", "acceptance.sh", argument, "logs"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, message in done.stderr) == (2, True)
