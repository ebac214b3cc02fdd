import csv
import json
from pathlib import Path

import numpy as np
import pytest

import rackfabric
from calibration.made_logs import SIZES, simulated_s, write_log
from rackfabric.base.errors import InputError
from rackfabric.calibration.table import read_sweeps
from rackfabric.formats.logs.run import COLLECTIVES

SAMPLES = Path(__file__).resolve().parents[3] / "shared" / "samples" / "logs"
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the sample logs are not beside the checkout")


def h100_log(path, nodes, settings=None, collective="all-gather"):
    return write_log(
        path, collective, 8 * nodes, nodes, simulated_s("h100", collective, nodes, None, settings)
    )


def test_a_cluster_that_runs_as_predicted_passes(tmp_path):
    comparison = rackfabric.compare(h100_log(tmp_path / "a.log", 2))
    assert comparison.passed
    assert [point.size_bytes for point in comparison.points] == SIZES
    assert max(abs(point.error) for point in comparison.points) < 1e-3


@pytest.mark.slow
def test_slow_nics_fail_the_large_sizes_and_are_told_from_slow_scale_up(cli):
    logs = [h100_log(Path(f"{nodes}.log"), nodes, {"scale_out.nic_rate": "200 Gb/s"}) for nodes in (1, 2)]
    answer = cli("compare", *logs, "--format", "json").json
    alone, across = ({v["band"]: v for v in sweep["verdicts"]} for sweep in answer["sweeps"])
    assert not answer["passed"]
    assert (alone["large"]["falls_short"], across["large"]["falls_short"]) == (False, True)
    assert not across["small"]["falls_short"]
    assert "so look at the NICs" in " ".join(cli("compare", *logs, "--plot", "p.svg").out.split())
    assert "measured, slow" in Path("p.svg").read_text()
    assert cli("compare", *logs, "--set", "scale_out.nic_rate=200Gb/s", "--format", "json").json["passed"]


def words(text):
    return " ".join(text.split())


@pytest.mark.slow
def test_a_log_that_beats_the_wires_is_another_cluster_and_does_not_pass(cli):
    log = h100_log(Path("a.log"), 1)  # about 360 GB/s, where an A100 has 300
    assert not cli("compare", log, "-t", "a100", "--format", "json").json["passed"]
    outcome = cli("compare", log, "-t", "a100")
    assert "not the cluster that was measured" in words(outcome.out)
    assert "the log's GPU is that of h100" in words(outcome.err)
    assert "Do not use the result" in words(cli("calibrate", log, "-t", "a100", "-o", "m.toml").out)


def test_an_unknown_gpu_gets_its_rows_and_no_verdict(cli):
    log = write_log(Path("a.log"), "all-reduce", 4, 1, [1.0], [2**30], gpu="Tesla V100")
    assert "no verdict" in words(cli("compare", log).out)
    answer = cli("compare", log, "--format", "json").json
    assert answer["passed"] is None and len(answer["points"]) == 1
    assert cli("compare", log, "-t", "helios", "--format", "json").json["passed"] is False


@pytest.mark.slow
def test_a_row_of_no_bytes_in_no_time_is_shown_and_not_judged(cli):
    log = h100_log(Path("a.log"), 1)
    empty = "0 0 float none -1 0.00 -nan -nan 0 0.00 -nan -nan 0\n"
    log.write_text(log.read_text().replace("\n1024 ", f"\n{empty}1024 "))
    answer = cli("compare", log, "--format", "json").json
    assert answer["passed"]
    assert [answer["points"][0][key] for key in ("size_bytes", "measured_s", "error")] == [0, 0, None]
    for command in ("compare", "calibrate"):
        assert cli(command, log, "--out", command).status == 0


@pytest.mark.parametrize(
    ("topology", "ranks", "hosts", "flags", "domains", "said"),
    [
        ("gb200-nvl72", 128, 32, {"nodes": 32}, 2, "trays of 2 racks"),
        ("gb200-nvl72", 128, 32, {"nodes": 2}, 2, "taken as 2 racks"),
        ("gb200-nvl72", 16, 4, {"racks": 4}, 4, "give --nodes 4 instead"),
        ("gb200-nvl72", 16, 4, {"racks": 8}, 8, "the number of hosts is 4"),
        ("h100", 16, 4, {"racks": 2}, 2, "the number of hosts is 4"),
    ],
)
def test_nodes_and_racks_say_how_they_were_read(tmp_path, topology, ranks, hosts, flags, domains, said):
    log = write_log(tmp_path / "a.log", "all-reduce", ranks, hosts, [1.0], [2**30])
    [sweep] = rackfabric.compare(log, topology, **flags).sweeps
    assert sweep.racks == domains
    assert any(said in note for note in sweep.notes)


def test_the_collectives_called_untested_across_domains_are_those_with_no_published_sweep(tmp_path):
    tested = {series.setup.collective for series in read_sweeps() if series.setup.domains > 1}
    for collective in COLLECTIVES:
        log = write_log(tmp_path / "a.log", collective, 4, 2, [1.0], [2**30])
        [sweep] = rackfabric.compare(log).sweeps
        assert any("fitted to no" in note for note in sweep.notes) == (collective not in tested)


@pytest.mark.slow
def test_a_calibration_says_what_its_logs_lack_and_what_it_still_misses(cli):
    sizes = [2**28, 2**30, 2**32]
    times_s = np.array(simulated_s("h100", "all-gather", 1, 8, sizes=sizes))
    logs = [
        write_log(Path(f"{n}.log"), "all-gather", 8, 1, times_s * k, sizes) for n, k in enumerate((1, 1, 2))
    ]
    notes = words(cli("calibrate", *logs).err)
    assert "no small sizes" in notes
    assert "no large sizes" not in notes
    assert notes.count("still misses") == 1


@pytest.mark.parametrize(
    ("gpu", "preset", "said"),
    [
        ("NVIDIA A100-SXM4-80GB", "a100", "from the GPU's name"),
        ("AMD Instinct MI355X", "mi355x", "from the GPU's name"),
        ("NVIDIA GB200", "gb200-nvl72", "from the GPU's name"),
        ("NVIDIA GH200 120GB", "gh200", "from the GPU's name"),
        ("NVIDIA H100 PCIe", "helios", "No preset is known"),
        ("", "helios", "does not name its GPU"),
    ],
)
def test_the_preset_follows_the_gpus_name_and_says_so(tmp_path, gpu, preset, said):
    log = write_log(tmp_path / "a.log", "all-reduce", 4, 1, np.ones(len(SIZES)), gpu=gpu)
    [sweep] = rackfabric.compare(log).sweeps
    assert sweep.topology == preset
    assert any(said in note for note in sweep.notes)


@pytest.mark.parametrize(
    ("topology", "ranks", "nodes", "racks", "domains"),
    [
        ("h100", 4, 4, None, 4),
        ("gb300-nvl72", 64, 16, None, 1),
        ("gb300-nvl72", 80, 20, None, 2),
        ("gb300-nvl72", 8, 2, 2, 2),
        ("gb300-nvl72", 16, 2, None, 2),  # too many GPUs for two trays
    ],
)
def test_hosts_are_servers_or_trays_of_a_rack(tmp_path, topology, ranks, nodes, racks, domains):
    log = write_log(tmp_path / "a.log", "all-reduce", ranks, nodes, [1.0], [2**30])
    assert rackfabric.compare(log, topology, racks=racks).sweeps[0].racks == domains


def test_a_log_that_does_not_tell_its_nodes_is_taken_to_fill_them(tmp_path):
    log = h100_log(tmp_path / "a.log", 2)
    log.write_text("\n".join(line for line in log.read_text().splitlines() if "Rank" not in line))
    assert rackfabric.compare(log, "h100").sweeps[0].racks == 2
    assert rackfabric.compare(log, "h100", nodes=2).passed


@pytest.mark.parametrize(("keywords", "message"), [({"racks": 0}, "1 or more"), ({"racks": 9}, "8 ranks")])
def test_impossible_racks_are_refused(tmp_path, keywords, message):
    with pytest.raises(InputError, match=message):
        rackfabric.compare(h100_log(tmp_path / "a.log", 1), **keywords)


@needs_samples
@pytest.mark.slow
def test_every_public_log_gives_its_rows_or_names_the_cause(cli):
    flags = {
        "a100_srun_label_info.log": ["--collective", "scatter"],
        "h100_markdown_hashes_stripped.txt": ["--nodes", 2],
        "rccl_csv_allgather.csv": ["--nodes", 2],
    }
    causes = {"b200_failed_hypercube.log": "FAILED", "mi355x_two_runs_interleaved.log": "interleaved"}
    with (SAMPLES / "INDEX.csv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            name = row["file"]
            outcome = cli("compare", SAMPLES / name, "--format", "json", *flags.get(name, []))
            if name in causes:
                assert (outcome.status, causes[name] in outcome.err) == (2, True), name
                continue
            points = outcome.json["points"]
            assert len(points) == int(row["data_rows"]), name
            assert (points[-1]["ranks"], points[-1]["size_bytes"]) == (
                int(row["ranks"]),
                int(row["last_size_bytes"]),
            )


@needs_samples
@pytest.mark.slow
def test_a_json_logs_environment_is_never_shown_or_stored(cli):
    log = json.loads((SAMPLES / "nccl_json_allreduce.json").read_text())
    log["env"] = ["TOKEN=hunter2"]
    Path("a.json").write_text(json.dumps(log))
    outcome = cli("calibrate", "a.json", "-t", "h200", "-o", "out/mine.toml", "--out", "out")
    assert outcome.status == 0
    assert "hunter2" not in outcome.out + outcome.err
    assert not any(b"hunter2" in path.read_bytes() for path in Path("out").iterdir())


def test_a_calibration_is_not_written_under_a_name_that_would_be_read_as_a_graph(tmp_path):
    with pytest.raises(InputError, match="End its name in"):
        rackfabric.calibrate(h100_log(tmp_path / "a.log", 1), output=tmp_path / "mine.graphml")


def forced(path, variables):
    path.write_text(f"export {variables}\n" + path.read_text())
    return rackfabric.compare(path)


def test_a_run_that_asked_for_collnet_is_predicted_with_reducing_switches(tmp_path):
    log = h100_log(tmp_path / "a.log", 4, {"scale_out.in_switch_reduction": True}, "all-reduce")
    assert max(abs(point.error) for point in rackfabric.compare(log).points) > 0.1
    assert max(abs(point.error) for point in forced(log, "NCCL_COLLNET_ENABLE=1").points) < 1e-3


def test_a_run_with_a_forced_algorithm_that_its_collective_lacks_is_a_ring(tmp_path):
    log = h100_log(tmp_path / "a.log", 2, {"library.nccl_algo": "ring"})
    assert max(abs(point.error) for point in forced(log, "NCCL_ALGO=Tree").points) < 1e-3


def test_the_acceptance_sheet_runs_the_library_as_it_was_predicted():
    settings = {"scale_out.in_switch_reduction": True, "library.nccl_proto": "simple"}
    for test in rackfabric.acceptance("h100", racks=2, settings=settings).tests:
        assert "-x NCCL_COLLNET_ENABLE=1 -x NCCL_PROTO=simple" in test.command
