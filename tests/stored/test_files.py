"""What users stored with a release opens, whole, in every later one.

Each folder is named for a release, and its files are never edited. That release wrote its `calibrated.toml`,
`cases.jsonl`, results and `init/`. The other files are inputs that it read. All have format version 1.
"""

import json
import shutil
import tomllib
from pathlib import Path

import pytest
from pytest import approx

import rackfabric

STORED = Path(__file__).parent
FIRST, SECOND, THIRD = STORED / "1.0", STORED / "1.1", STORED / "1.2"
each_release = pytest.mark.parametrize("release", [FIRST, SECOND, THIRD], ids=lambda folder: folder.name)


def figures_in(path):
    """Return the figures of a topology file as tables, by their dotted keys."""
    tables = tomllib.loads(path.read_text(encoding="utf-8"))
    return {
        f"{table}.{key}": figure if isinstance(figure, dict) else {"value": figure}
        for table, own in tables.items()
        if isinstance(own, dict) and table != "sources"
        for key, figure in own.items()
    }


def key_paths(data, path=""):
    if isinstance(data, list):
        return {key for item in data for key in key_paths(item, path)}
    items = data.items() if isinstance(data, dict) else ()
    return {path} | {key for name, value in items for key in key_paths(value, f"{path}/{name}")}


def step_ends_ms(job):
    return [step.end_s * 1e3 for step in job.steps]


# Scenarios


def test_scenario_of_1_0():
    # The job starts at 1 ms, rank 0 is 1 ms late, and it computes twice. Each ring sends 1.5 GB at 100 GB/s.
    # Rank 0 then sends 0.5 GB: at 25 GB/s through its degraded NIC, and at 100 GB/s through its neighbours.
    # Last, rank 1 receives 0.3 GB at 100 GB/s.
    result = rackfabric.run(FIRST / "scenario.toml", cluster={"software": "tuned"})
    assert step_ends_ms(result.jobs[0]) == approx([3, 4, 4 + 15, 4 + 15, 19 + 4, 23 + 3], rel=1e-3)
    assert result.benches["line"][0].time_s == approx(1e9 / 50e9)


def test_scenario_of_1_0_without_balanced_relaying_which_that_release_lacked():
    result = rackfabric.run(FIRST / "scenario.toml", cluster={"routing.relay": "needed"})
    assert step_ends_ms(result.jobs[0]) == approx([3, 4, 4 + 15, 4 + 15, 19 + 20, 39 + 3])


def test_scenario_of_1_1():
    result = rackfabric.run(SECOND / "scenario.toml")
    near, far = result.jobs
    # The flow starts at 2 ms. The next sends 1.8 GB by the fault, stalls, and sends 1.65 GB on 11 switches.
    assert step_ends_ms(near) == approx([2 + 1, 4 + 2 + 1])
    assert step_ends_ms(far) == approx([20 + 5, 25 + 5])  # 1 GB on two NICs, twice
    assert near.software == "today"
    assert [one.time_s for one in result.benches["pair"]] == approx([1e-3, 2e-3])


def test_scenario_of_1_2():
    heavy, light, saver, sync, experts = rackfabric.run(THIRD / "scenario.toml").jobs
    # Three quarters of 1.8 TB/s go to the heavy job. The light one then has 1.8 GB left.
    assert (step_ends_ms(heavy), step_ends_ms(light)) == (approx([2]), approx([2 + 1]))
    assert step_ends_ms(saver) == approx([10, 10 + 20])
    assert step_ends_ms(sync) == approx([1])  # The replica receives all 1.8 GB.
    assert step_ends_ms(experts) == approx([2])  # Two copies of 0.3 GB leave on NICs of 300 GB/s.


@each_release
def test_the_starter_scenario(release):
    train, shuffle = rackfabric.run(release / "init/starter.toml").jobs
    assert (train.ranks, shuffle.ranks, shuffle.start_s) == (72, 72, approx(2e-3))
    steps = {step.name: step for step in train.steps[:4]}
    assert len(train.steps) == 2 * 4
    assert (steps["gradients"].start_s, steps["backward"].end_s) == approx((3e-3, 9e-3))
    assert [step.size_bytes for step in shuffle.steps] == approx([2e9, 71 * 20e6])


# Topologies and calibrations


def test_topology_of_1_0():
    # A GPU has 1 + 3 links of 25 GB/s, and a NIC of 50 GB/s whose two ports go to two planes.
    found = rackfabric.describe(rackfabric.load_cluster(FIRST / "topology.toml", 2))
    assert (found.gpus, found.scale_up_switches, found.scale_out_planes) == (8, 2 * 2, 2)
    assert (found.scale_up_bytes_per_s, found.scale_out_bytes_per_s) == (8 * 100e9, 8 * 50e9)


def test_graph_of_1_0():
    # Two cables of 50 GB/s add up, and the slower one's latency counts.
    [result] = rackfabric.bench(rackfabric.load_cluster(FIRST / "graph.graphml"), "send-recv", 1e9)
    assert result.time_s == approx(10e-3 + 1e-3)


@pytest.mark.parametrize(
    ("pairs", "settings", "after_launch_s"),
    [
        ([(0, 1)], {}, 1e9 / (0.8 * 50e9)),
        ([(0, 2)], {}, 1e9 / (0.8 * 25e9)),
        ([(0, 4), (1, 5)], {"halls.count": 1}, 2e9 / 50e9),
        # A GPU's PCIe link is slower than its NIC.
        ([(0, 4), (2, 6)], {"halls.count": 1}, 1e9 / (0.8 * 50e9)),
        # A hall's two NICs have half of their rate out of it. Light takes 49 us for 10 km.
        ([(0, 4), (2, 6)], {}, 2e9 / 50e9 + 49e-6),
    ],
    ids=["one switch", "across the host", "a shared NIC", "two NICs", "between halls"],
)
def test_topology_of_1_1(pairs, settings, after_launch_s):
    job = rackfabric.Job()
    job.traffic([[1e9 if (sender, receiver) in pairs else 0 for receiver in range(8)] for sender in range(8)])
    cluster = rackfabric.load_cluster(SECOND / "topology.toml", settings=settings)
    assert rackfabric.simulate(cluster, [job]).jobs[0].time_s == approx(1e-3 + after_launch_s)


def test_topology_of_1_2():
    job = rackfabric.Job(ranks=1)
    job.checkpoint("1 GB")
    cluster = rackfabric.load_cluster(THIRD / "topology.toml", ideal=True)
    assert rackfabric.simulate(cluster, [job]).jobs[0].time_s == approx(1e9 / 50e9)  # through the GPU's NIC


@each_release
def test_a_copy_of_a_preset(release):
    cluster = rackfabric.load_cluster(release / "init/helios.toml", 2, settings={"routing.relay": "needed"})
    for pair, usable_bytes_per_s in (([0, 1], 0.89 * 1.8e12), ([0, 72], 0.95 * 300e9)):
        job = rackfabric.Job(ranks=pair)
        job.collective("send-recv", "100 GB")
        [step] = rackfabric.simulate(cluster, [job]).jobs[0].steps
        assert (step.launch_s, step.transfer_s) == approx((30e-6, 100e9 / usable_bytes_per_s))


@each_release
@pytest.mark.parametrize("name", ["topology.toml", "calibrated.toml", "init/helios.toml"])
def test_every_figure_of_a_topology_is_shown_with_its_status_and_source(release, name, cli):
    lines = cli("describe", "-t", release / name, "--details").out.splitlines()
    shown = {line.split()[0]: " ".join(line.split()) for line in lines if line.strip()}
    for key, figure in figures_in(release / name).items():
        if key != "gpu.name":
            words = [figure.get("status", ""), figure.get("source", "")]
            if not isinstance(figure["value"], bool | list):
                words.append(str(figure["value"]))
            assert [word for word in words if word not in shown[key]] == [], key


@pytest.mark.parametrize(
    ("release", "preset", "raw_bytes_per_s"),
    [(FIRST, "mi300x", 7 * 64e9), (SECOND, "h100", 450e9), (THIRD, "h100", 450e9)],
    ids=["1.0", "1.1", "1.2"],
)
def test_a_calibration_is_its_preset_with_its_figures(release, preset, raw_bytes_per_s):
    values = {key: figure["value"] for key, figure in figures_in(release / "calibrated.toml").items()}
    stored, changed = (
        rackfabric.bench(cluster, "all-reduce", "1KiB,1MiB,1GiB,1024GiB", algorithm="ring")
        for cluster in (
            rackfabric.load_cluster(release / "calibrated.toml"),
            rackfabric.load_cluster(preset, settings=values),
        )
    )
    assert [one.time_s for one in stored] == [one.time_s for one in changed]
    usable_bytes_per_s = values["scale_up.efficiency"] * raw_bytes_per_s
    assert stored[-1].busbw_bytes_per_s == approx(usable_bytes_per_s, rel=0.05)


# Studies and prices


@pytest.mark.slow
def test_study_and_prices_of_1_0():
    # Two NICs of two ports make four planes of one switch, for 16 NICs and 8 GPUs in all.
    chosen = rackfabric.plan(FIRST / "study.toml", workers=1).chosen
    assert (chosen["scale_out.nics_per_gpu"], chosen["time_s"]) == (2, approx(1e9 / 100e9))
    assert (chosen["cost"], chosen["power_w"]) == (4 * 500 + 16 * 10, 4 * 100 + 16 * 10)
    assert (chosen["total_cost"], chosen["total_power_w"]) == (2160 + 8 * 1000, 560 + 8 * 1000)


def test_study_and_prices_of_1_1():
    # One NIC would do for the smaller size. Two make two planes of one switch, with 16 active copper cables.
    chosen = rackfabric.plan(SECOND / "study.toml", workers=1).chosen
    assert (chosen["scale_out.nics_per_gpu"], chosen["time_s"]) == (2, approx(1e9 / 200e9))
    assert (chosen["cost"], chosen["power_w"]) == (2 * 500 + 16 * (10 + 3), 2 * 100 + 16 * (10 + 1))
    assert (chosen["total_cost"], chosen["total_power_w"]) == (1208 + 8 * 1000, 376 + 8 * 1000)
    assert chosen["ownership_cost"] == approx(9208 + 8.376 * 2 * 1000 * 0.5)


def test_study_of_1_2():
    # The short job waits 180 s unless it may go first. Then the longest wait is the whole cluster's 90 s.
    result = rackfabric.plan(THIRD / "study.toml", workers=1)
    assert {design["policy"]: design["meets"] for design in result.designs} == {
        "fcfs": False,
        "backfill": True,
    }
    assert result.chosen["utilization"] == approx((400 + 800 + 200) / (8 * 200))


@pytest.mark.parametrize(
    ("prices", "metres", "currency", "switch", "nic", "cable", "gpu"),
    [
        ("1.1/prices.toml", 300, "EUR", 500, 10, 2 * 70 + 4 + 30, 1000),
        ("1.1/init/prices.toml", 5, "USD", 180_000, 2000, 1800, 73_000),
        ("1.1/init/prices.toml", 300, "USD", 180_000, 2000, 2 * 1300 + 40 + 600, 73_000),
        ("1.2/init/prices.toml", 5, "USD", 180_000, 2000, 1800, 73_000),
        # The first release had one optic for every length, and no active copper.
        ("1.0/init/prices.toml", 5, "USD", 180_000, 2000, 2 * 1000 + 40 + 10, 73_000),
        ("1.0/init/prices.toml", 300, "USD", 180_000, 2000, 2 * 1000 + 40 + 600, 73_000),
        ("1.0/init/prices.toml", 2, "USD", 180_000, 2000, 200, 73_000),
    ],
)
def test_prices(prices, metres, currency, switch, nic, cable, gpu):
    settings = {"rack.gpus": 4, "scale_out.nics_per_gpu": 1, "scale_out.nic_cable": f"{metres} m"}
    bill = rackfabric.describe(
        rackfabric.load_cluster("helios", 2, settings=settings), STORED / prices
    ).materials
    assert (bill.currency, bill.cost) == (currency, approx(switch + 8 * (nic + cable)))
    assert bill.total_cost == approx(bill.cost + 8 * gpu)


@pytest.mark.parametrize(
    ("release", "times_s"),
    [
        (FIRST, [1e9 / (nics * 50e9) for nics in (1, 2, 3)]),
        (SECOND, [size / (nics * 100e9) for nics in (1, 2, 3) for size in (0.5e9, 1e9)]),
        (THIRD, [100 + 100 + 50, 100 + 100]),
    ],
    ids=["1.0", "1.1", "1.2"],
)
def test_a_study_goes_on_from_a_checkpoint_and_keeps_its_cases(release, times_s, tmp_path):
    checkpoint = Path(shutil.copy(release / "cases.jsonl", tmp_path))
    stored = set(checkpoint.read_text().splitlines())
    rows = rackfabric.sweep(release / "study.toml", workers=1, checkpoint=checkpoint)
    assert [row["time_s"] for row in rows] == approx(times_s)
    # A case that was not understood would be dropped when the file is written again.
    assert stored <= set(checkpoint.read_text().splitlines())


# Results


@pytest.mark.parametrize(
    ("release", "results"),
    [(FIRST, "results.json"), (SECOND, "results/results.json"), (THIRD, "results/results.json")],
    ids=["1.0", "1.1", "1.2"],
)
def test_a_reader_of_stored_results_finds_the_same_keys_in_new_ones(release, results, cli):
    stored = json.loads((release / results).read_text())
    new = cli("run", release / "scenario.toml", "--format", "json").json
    assert new["schema_version"] == stored["schema_version"]
    assert key_paths(stored) - key_paths(new) == set()


@pytest.mark.slow
@pytest.mark.parametrize("release", [SECOND, THIRD], ids=["1.1", "1.2"])
def test_a_run_knows_the_files_in_an_earlier_output_folder_from_the_users_own(release, tmp_path):
    folder = Path(shutil.copytree(release / "results", tmp_path / "results"))
    (folder / "ranks.csv").write_text("my notes")
    cluster = {"topology": str(FIRST / "topology.toml")}
    rackfabric.write_report(
        {"cluster": cluster, "job": [{"name": "new", "steps": [{"compute": "1 ms"}]}]}, folder
    )
    assert [job["name"] for job in json.loads((folder / "results.json").read_text())["jobs"]] == ["new"]
    assert (folder / "ranks.csv").read_text() == "my notes"
