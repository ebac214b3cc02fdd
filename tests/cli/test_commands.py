import csv
import io
import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer
from pytest import approx

import rackfabric
from rackfabric.cli.app import app

RING = ["bench", "all-reduce", "--size", "7.2GB", "--algorithm", "ring", "--ideal"]
COMMANDS = list(typer.main.get_command(app).commands)


def rows_of(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_bench_gives_the_same_time_in_each_format(cli):
    data = cli(*RING, "--format", "json").json
    [result] = data["results"]
    assert data["schema_version"] == 1
    assert (result["collective"], result["algorithm"], result["ranks"], result["size_bytes"]) == (
        "all-reduce",
        "ring",
        72,
        7.2e9,
    )
    assert (result["time_s"], result["algbw_bytes_per_s"], result["busbw_bytes_per_s"]) == approx(
        (71 / 9e3, 7.2e9 * 9e3 / 71, 1.8e12)
    )
    assert (result["sharing"], result["bottleneck"][:8]) == ("paced", "scale-up")
    [row] = csv.DictReader(io.StringIO(cli(*RING, "--format", "csv").out))
    assert float(row["time_s"]) == approx(71 / 9e3)
    assert "7.889 ms" in cli(*RING).out


@pytest.mark.parametrize("format", ["table", "json", "csv"])
def test_a_helios_time_never_comes_without_its_caveat(cli, format):
    done = cli(*RING, "--format", format)
    assert "No Helios rack measurement is public" in done.out + done.err


@pytest.mark.parametrize("width", [80, 110, 200])
def test_a_narrow_terminal_breaks_no_number_and_says_what_it_leaves_out(cli, monkeypatch, width):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", str(width))
    monkeypatch.setenv("TERM", "xterm")
    text = re.sub(r"\x1b\[[\d;]*m", "", cli(*RING, "--details").out)
    assert max(map(len, text.splitlines())) <= width
    assert all(word in text for word in ("7.889 ms", "1,800"))
    assert ("A wider terminal" in text) == (width < 120)


def test_describe_shows_the_makers_figures_beside_its_own(cli):
    text = cli("describe").out
    assert all(
        figure in text for figure in ("129.6 TB/s", "21.6 TB/s", "260 TB/s", "43 TB/s", "31.1 TB", "assumed")
    )
    data = cli("describe", "-t", "h100", "--nodes", 256, "--format", "json").json
    assert (data["gpus"], data["scale_out_switches"], data["scale_out_tiers"]) == (2048, 96, 2)


@pytest.mark.slow
def test_an_exported_cluster_runs_as_a_graph(cli):
    assert cli("describe", "--fail", "rack0/switch3", "--graphml", "rack.graphml").status == 0
    [result] = cli(*RING, "-t", "rack.graphml", "--format", "json").json["results"]
    # A graph is one domain, so the three leaves are three more switches beside the eleven that work.
    assert result["time_s"] == approx(71 / 9e3 * 1800 / (11 * 150 + 3 * 100))


def test_several_topologies_share_one_plot(cli):
    done = cli(
        "bench",
        "all-to-all",
        "-t",
        "h100",
        "-t",
        "mi355x",
        "--sizes",
        "1M:4M",
        "--format",
        "json",
        "--plot",
        "p.svg",
    )
    assert [result["topology"] for result in done.json["results"]] == ["h100"] * 3 + ["mi355x"] * 3
    assert all(
        f">{text}<" in Path("p.svg").read_text()
        for text in ("h100", "mi355x", "hardware ceiling", "bus bandwidth (GB/s)")
    )


@pytest.mark.parametrize(
    ("name", "start"), [("p.PNG", b"\x89PNG"), ("p.pdf", b"%PDF"), ("new/p.svg", b"<?xml")]
)
@pytest.mark.slow
def test_plots_come_in_three_formats_and_equal_runs_give_equal_bytes(cli, name, start):
    files = []
    for _ in range(2):
        assert cli(*RING, "--plot", name).status == 0
        files.append(Path(name).read_bytes())
    assert files[0].startswith(start)
    assert files[0] == files[1]


@pytest.mark.slow
def test_out_holds_links_ranks_inputs_and_a_trace(cli):
    assert (
        cli(
            "bench",
            "send-recv",
            "--size",
            "1.8GB",
            "--ranks",
            2,
            "--ideal",
            "--set",
            "rack.gpus=4",
            "--out",
            "o",
        ).status
        == 0
    )
    links = rows_of("o/links.csv")
    busy = [row for row in links if float(row["bytes"])]
    assert (len(links), len(busy)) == (2 * 4 * (36 + 3), 4 * 36)
    assert {(round(float(row["bytes"])), round(float(row["utilization"]), 9)) for row in busy} == {
        (50_000_000, 1)
    }
    assert [(row["gpu"], float(row["finish_s"])) for row in rows_of("o/ranks.csv")] == [
        ("rack0/gpu0", approx(1e-3)),
        ("rack0/gpu1", approx(1e-3)),
    ]
    inputs = json.loads(Path("o/inputs.json").read_text())
    assert (inputs["rackfabric_version"], inputs["clusters"][0]["settings"]["rack"]["gpus"]) == (
        rackfabric.__version__,
        4,
    )
    [event] = [
        event for event in json.loads(Path("o/trace.json").read_text())["traceEvents"] if event["ph"] == "X"
    ]
    assert (event["name"], event["ts"], event["dur"]) == ("send-recv", 0, approx(1000))


@pytest.mark.slow
def test_users_text_stays_text(cli):
    names = ["<script>", "=1+1", "$x_$", "[red]", "_a\u001b[2J"]
    jobs = "".join(
        f'[[job]]\nname = {json.dumps(name)}\nranks = 2\nsteps = [{{collective = "gather", size = "1 MB"}}]\n'
        for name in names
    )
    Path("s.toml").write_text(f"[cluster]\nrack.gpus = 10\n{jobs}")
    done = cli("run", "s.toml", "--out", "o", "--plot", "p.svg")
    assert all(name in done.out for name in names[:4])
    assert "\x1b" not in done.out
    assert "<script>" not in Path("o/report.html").read_text()
    assert "&lt;script&gt;" in Path("o/report.html").read_text()
    assert rows_of("o/results.csv")[1]["name"] == rows_of("o/ranks.csv")[2]["job"] == "'=1+1"
    assert ">$x_$<" in Path("p.svg").read_text()


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("bench all-reduce --ranks 73", 2, "73 ranks do not fit the 72 GPUs"),
        ("bench all-reduce --set scale_out.nics_per_gpus=2", 2, "Did you mean 'nics_per_gpu'"),
        ("bench all-reduce --set scale_out.nics_per_gpu=4", 2, "1 to 3"),
        ("bench all-reduce --algorithm rign", 2, "Did you mean 'ring'"),
        ("bench all-reduce --algorithm in-switch", 2, "switches that reduce"),
        ("bench all-redcue", 2, "Did you mean 'all-reduce'"),
        ("bench all-reduce --set scale_up.link_rate=400", 2, "unit"),
        ("bench all-reduce --size -1GB", 2, "negative"),
        ("bench all-reduce --size nan", 2, "size"),
        ("bench all-reduce --size 800gb --sizes 1K:2K", 2, "not both"),
        ("bench all-reduce --racks 0", 2, "racks"),
        ("bench all-reduce --racks 999999999", 2, "20000"),
        ("bench all-reduce --set racks", 2, "="),
        ("bench all-reduce --degrade rack0=2", 2, "rack0"),
        ("bench all-reduce --fail rack0/gpu99", 2, "0 to 71"),
        ("bench all-reduce --plot p.jpg", 2, ".png"),
        ("bench all-reduce --plot p.png --plot-kind nope", 2, "unknown plot"),
        ("bench all-reduce --format yaml", 2, "json"),
        ("bench all-reduce -t helois", 2, "Did you mean 'helios'"),
        ("run absent.toml", 2, "no such file"),
        ("bench all-reduce --fail rack0/gpu5", 3, "rank 5"),
        ("bench all-to-all --racks 2 --fail plane*", 3, "cannot reach rank"),
        (
            "bench all-to-all --racks 2 --algorithm direct "
            "--set scale_out.design=rail-only --set routing.relay=never",
            3,
            "routing.relay=needed",
        ),
    ],
)
def test_trouble_gets_one_line_and_its_exit_status(cli, words, status, message):
    done = cli(*words.split())
    assert (done.status, done.out, done.err.count("\n")) == (status, "", 1)
    assert message in done.err


def test_init_writes_a_copy_that_runs_and_replaces_nothing(cli):
    assert cli("init", "torus", "sub/mine.toml").status == 0
    assert rackfabric.load_cluster("sub/torus-4x4.graphml").gpus == 16
    assert cli("init").status == 0
    assert [job["name"] for job in cli("run", "starter.toml", "--format", "json").json["jobs"]] == [
        "train",
        "shuffle",
    ]
    assert cli("init", "cheapest-network").status == 0
    assert not {"title", "finding"} & tomllib.loads(Path("cheapest-network.toml").read_text()).keys()
    Path("starter.toml").write_text("mine")
    assert (cli("init").status, Path("starter.toml").read_text()) == (2, "mine")


def test_list_names_what_is_shipped(cli):
    shipped = cli("list", "--format", "json").json
    assert "helios" in [item["name"] for item in shipped["topologies"]]
    assert all(
        item["about"] for kind in ("topologies", "scenarios", "studies", "models") for item in shipped[kind]
    )


@pytest.mark.parametrize("command", COMMANDS)
def test_each_commands_help_has_an_example(cli, command):
    text = cli(command, "--help").out
    assert f"rackfabric {command}" in text.partition("Example")[2]


def test_the_shell_completes_presets(cli, monkeypatch):
    for name, value in {
        "_RACKFABRIC_COMPLETE": "complete_bash",
        "COMP_WORDS": "rackfabric bench -t hel",
        "COMP_CWORD": "3",
    }.items():
        monkeypatch.setenv(name, value)
    assert cli().out.split() == ["helios"]


@pytest.mark.parametrize(
    ("words", "unwanted"),
    [("--help", "numpy"), ("bench all-reduce --format json", "numba matplotlib networkx")],
)
def test_slow_libraries_load_only_when_used(words, unwanted):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "rackfabric", *words.split()],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "rackfabric.cli" in imported
    assert not imported & set(unwanted.split())


@pytest.mark.slow
def test_python_writes_what_out_writes(tmp_path):
    job = {"ranks": 2, "steps": [{"collective": "send-recv", "size": "1.8 GB"}]}
    report = rackfabric.write_report({"job": [job]}, tmp_path, cluster={"ideal": True, "rack.gpus": 4})
    assert "ends at 1 ms" in report.read_text()
    assert float(rows_of(tmp_path / "ranks.csv")[1]["finish_s"]) == approx(1e-3)


def test_every_public_name_loads():
    assert all(getattr(rackfabric, name) is not None for name in rackfabric.__all__)
