import tomllib
from pathlib import Path

import numpy as np
import pytest
import tomlkit

import rackfabric
from calibration.made_logs import SIZES, simulated_s, write_log
from rackfabric.base.errors import InputError
from rackfabric.base.units import parse_time

SLOWER = {"library.launch": "27 us", "scale_up.efficiency": 0.66, "scale_out.efficiency": 0.7}


@pytest.mark.parametrize(
    ("topology", "settings", "runs"),
    [
        ("h100", SLOWER | {"library.scale_out_step": "25 us"}, [("all-reduce", 1, 8), ("all-gather", 2, 16)]),
        ("mi355x", SLOWER | {"library.scale_out_message": "3 us"}, [("all-to-all", 2, 16)]),
        ("helios", {"library.launch": "80 us", "library.ramp": "5 us"}, [("all-to-all", 1, 4)]),
    ],
)
@pytest.mark.slow
def test_times_from_known_figures_are_recovered_within_two_percent(tmp_path, topology, settings, runs):
    truths_s = [simulated_s(topology, *run, settings) for run in runs]
    logs = [
        write_log(tmp_path / f"{collective}.log", collective, ranks, nodes, truth_s)
        for (collective, nodes, ranks), truth_s in zip(runs, truths_s, strict=True)
    ]
    calibration = rackfabric.calibrate(logs, topology, output=tmp_path / "mine.toml")
    assert max(abs(point.error) for point in calibration.before.points) > 0.2
    for run, truth_s in zip(runs, truths_s, strict=True):
        assert simulated_s(tmp_path / "mine.toml", *run) == pytest.approx(truth_s, rel=0.02)


@pytest.mark.slow
def test_noise_and_a_warm_up_row_do_not_bend_the_fit(tmp_path):
    truth_s = np.array(simulated_s("mi300x", "all-gather", 1, 8, SLOWER))
    noisy_s = truth_s * np.random.default_rng(1).lognormal(0, 0.02, len(SIZES))
    noisy_s[0] *= 8
    calibration = rackfabric.calibrate(write_log(tmp_path / "a.log", "all-gather", 8, 1, noisy_s), "mi300x")
    assert [point.predicted_s for point in calibration.after.points] == pytest.approx(truth_s, rel=0.06)
    assert not any("scale_out" in key or "in_switch" in key for key in calibration.settings)


@pytest.fixture
def log(tmp_path):
    times_s = simulated_s("h100", "send-recv", 1, 2, SLOWER)
    return write_log(tmp_path / 'a "log".txt', "send-recv", 2, 1, times_s)


def test_the_file_extends_the_users_own_and_keeps_what_was_set(cli, log):
    Path("site.toml").write_text('extends = "h100"\nscale_out.nic_rate = "200 Gb/s"\n')
    words = ("calibrate", log, "-t", "site.toml", "--set", "library.launch=27us", "-o", "new/mine.toml")
    answer = cli(*words, "--format", "json").json
    assert "library.launch" not in [change["setting"] for change in answer["changes"]]
    assert answer["scores_after"][0]["median_error"] < 0.01 < answer["scores_before"][0]["median_error"]
    cluster = rackfabric.load_cluster("new/mine.toml")
    assert (cluster.settings.library.launch, cluster.settings.scale_out.nic_rate) == (27e-6, 25e9)
    assert cluster.topology.figures["scale_up.efficiency"].status == "fitted"


def test_an_input_is_never_overwritten(tmp_path, log):
    (tmp_path / "base.toml").write_text('extends = "h100"\n')
    (tmp_path / "site.toml").write_text('extends = "base.toml"\n')
    for output in (log, tmp_path / "site.toml", tmp_path / "base.toml"):
        with pytest.raises(InputError, match="one of the inputs"):
            rackfabric.calibrate(log, tmp_path / "site.toml", output=output)


def test_logs_of_different_systems_are_refused(tmp_path, log):
    other = write_log(tmp_path / "b.log", "all-reduce", 8, 1, np.ones(len(SIZES)), gpu="NVIDIA B200")
    with pytest.raises(InputError, match=r"different presets \(h100, b200\)"):
        rackfabric.calibrate([log, other])


@pytest.mark.slow
def test_slow_nics_are_not_put_down_to_the_scale_up_links(tmp_path):
    # On two A100 servers the prediction is limited by NVLink, and the measurement by its NICs.
    times_s = simulated_s("a100", "all-reduce", 2, 16, {"scale_out.efficiency": 0.98 / 8})
    log = write_log(tmp_path / "a.log", "all-reduce", 16, 2, times_s)
    fitted = rackfabric.calibrate(log, "a100").settings
    assert fitted["scale_out.efficiency"] == pytest.approx(0.98 / 8, rel=0.1)
    alone_s = simulated_s("a100", "all-reduce", 1, 8)[-1]
    assert simulated_s("a100", "all-reduce", 1, 8, fitted)[-1] == pytest.approx(alone_s, rel=0.05)


def quick_log(folder):
    """Return a log of one large size, which moves hardly any figure but the scale-up efficiency."""
    return write_log(folder / "a.log", "send-recv", 2, 1, [2**30 / 200e9], [2**30])


def test_calibrate_reads_a_folder_and_places_its_logs_as_compare_does(tmp_path):
    # A leaf's 16 NICs of 50 GB/s share 4 uplinks, so this pair under two leaves reaches about 200 GB/s.
    (tmp_path / "tree.conf").write_text(
        "SwitchName=a Nodes=host0,other\nSwitchName=b Nodes=host[1-2]\nSwitchName=top Switches=a,b\n"
    )
    (logs := tmp_path / "logs").mkdir()
    write_log(logs / "a.log", "all-gather", 16, 2, [2**33 * 15 / 16 / 190e9], [2**33])
    cluster = {"fabric": tmp_path / "tree.conf", "settings": {"scale_out.oversubscription": "4:1"}}
    calibration = rackfabric.calibrate(logs, "h100", **cluster)
    assert calibration.before.points == rackfabric.compare(logs, "h100", **cluster).points
    assert calibration.before.points[0].predicted_busbw_bytes_per_s == pytest.approx(200e9, rel=0.1)
    assert calibration.after.points[0].error == pytest.approx(0, abs=0.01)


def test_a_failed_run_is_left_out_and_an_unreadable_file_stops_the_fit(tmp_path):
    hung = write_log(tmp_path / "hung.log", "all-reduce", 8, 1, [], [])
    with pytest.raises(InputError, match="the run failed: it hung"):
        rackfabric.calibrate(hung)
    calibration = rackfabric.calibrate([quick_log(tmp_path), hung])
    assert any(note.startswith("Left out") and "hung" in note for note in calibration.answer.warnings)
    hung.write_text("nothing")
    with pytest.raises(InputError, match="no rows of results"):
        rackfabric.calibrate(tmp_path)


def with_other_figures(path):
    """Change a topology file as a later fit might: halve its efficiencies and double its times."""
    preset = tomlkit.parse(path.read_text())
    for table in ("library", "scale_up", "scale_out"):
        for name, figure in preset[table].items():
            if name.endswith(("efficiency", "scaling", "cost")):
                figure["value"] /= 2
            elif name.endswith(("launch", "step", "message", "ramp", "latency")):
                figure["value"] = f"{2 * parse_time(figure['value']) + 1e-6} s"
    preset["library"]["in_switch_scaling"] = {"value": 0.5, "status": "fitted"}  # Neither preset has it.
    for name in ("scale_out_step", "low_latency_scale_out_step", "scale_out_message"):  # the transport's
        preset["library"][name] = {"value": "100 us", "status": "fitted"}
    preset["scale_out"]["nic_rate"]["value"] = "100 Gb/s"
    preset["scale_out"]["nic_cable"]["value"] = "50 m"
    path.write_text(preset.as_string())


def times_and_bands_s(topology):
    return [
        (result.time_s, result.time_low_s, result.time_high_s)
        for racks in (1, 2)
        for collective in ("all-reduce", "all-gather", "all-to-all")
        for result in rackfabric.bench(
            rackfabric.load_cluster(topology, racks, settings={"rack.gpus": 16}), collective, "1KiB,1MiB,1GiB"
        )
    ]


@pytest.mark.parametrize("preset", ["h100", "helios"])
@pytest.mark.slow
def test_a_later_fit_of_the_preset_does_not_move_a_calibration(tmp_path, preset):
    base, mine = tmp_path / "base.toml", tmp_path / "mine.toml"
    rackfabric.init(preset, base)
    calibration = rackfabric.calibrate(quick_log(tmp_path), base, output=mine)
    assert "library.scale_out_step" not in calibration.settings
    base_s, calibrated_s = times_and_bands_s(base), times_and_bands_s(mine)
    with_other_figures(base)
    assert (np.array(times_and_bands_s(base)) > 1.2 * np.array(base_s))[:, 0].all()
    assert times_and_bands_s(mine) == calibrated_s


@pytest.mark.parametrize(
    ("preset", "name", "value"),
    [
        ("tpu-v5p", "ll128_efficiency", 0.9),
        ("h100", "direct_all_gather_limit", "2 KiB"),
        ("helios", "tuner", "hopper"),
    ],
)
def test_what_a_later_preset_adds_does_not_move_a_calibration(tmp_path, preset, name, value):
    base, mine = tmp_path / "base.toml", tmp_path / "mine.toml"
    base.write_text(f'extends = "{preset}"\nlibrary.software = "today"\n')
    rackfabric.calibrate(quick_log(tmp_path), base, output=mine)
    before = rackfabric.load_cluster(mine).settings
    assert f"library.{name}" not in rackfabric.load_cluster(base).topology.figures
    base.write_text(base.read_text() + f"library.{name} = {value!r}\n")
    assert getattr(rackfabric.load_cluster(base).settings.library, name) != getattr(before.library, name)
    assert rackfabric.load_cluster(mine).settings == before


@pytest.mark.parametrize("word", ["none", "None"])
def test_none_removes_a_protocol_that_the_preset_has(word):
    assert rackfabric.load_cluster("h100").settings.library.ll128_efficiency
    without = rackfabric.load_cluster("h100", settings={"library.ll128_efficiency": word})
    assert without.settings.library.ll128_efficiency is None


@pytest.mark.parametrize("preset", ["h100", "helios", "mi300x", "l40s", "tpu-v5p"])
def test_figures_that_did_not_move_keep_their_status_source_and_range(tmp_path, preset):
    calibration = rackfabric.calibrate(quick_log(tmp_path), preset, output=tmp_path / "mine.toml")
    base = rackfabric.load_cluster(preset, software="today").topology
    mine = rackfabric.load_cluster(tmp_path / "mine.toml").topology
    stored = tomllib.loads((tmp_path / "mine.toml").read_text())
    for table in ("library", "scale_up", "scale_out"):
        for key in {f"{table}.{name}" for name in stored.get(table, ())} - {"library.software"}:
            figure = mine.figures[key]
            if key in calibration.settings:
                assert (figure.status, figure.source, figure.range) == ("fitted", "a.log", None)
            elif key in base.figures:
                assert figure == base.figures[key]
                assert stored.get("sources", {}).get(figure.source) == base.sources.get(figure.source)
            elif key == "scale_out.packet_effects":
                assert (figure.value, figure.status) == (True, "derived")
            elif figure.source.endswith("no cost"):
                assert (figure.status, figure.source) == ("derived", f"left out of {preset}, so no cost")
                assert figure.value in ("0 s", 0, 1)
            else:
                assert (figure.status, figure.source) == ("derived", f"left out of {preset}")
    moved = {key.partition(".")[2] for key in calibration.settings}
    unmoved = mine.settings().library.model_dump(exclude={*moved, "software", "algorithms", "today"})
    assert unmoved.items() <= base.settings().library.model_dump().items()


@pytest.mark.slow
def test_the_file_gives_the_times_of_the_result(tmp_path):
    calibration = rackfabric.calibrate(quick_log(tmp_path), "helios", output=tmp_path / "mine.toml")
    settings = {"library.software": "today"} | calibration.settings
    for run in (("all-reduce", 2, 16), ("all-to-all", 1, 4)):
        assert simulated_s(tmp_path / "mine.toml", *run) == simulated_s("helios", *run, settings)


def test_a_later_edit_of_a_value_in_the_users_own_file_takes_effect(tmp_path):
    site, mine = tmp_path / "site.toml", tmp_path / "mine.toml"
    site.write_text('extends = "h100"\nscale_out.nic_rate = "200 Gb/s"\n')
    rackfabric.calibrate(quick_log(tmp_path), site, output=mine)
    site.write_text('extends = "h100"\nscale_out.nic_rate = "800 Gb/s"\n')
    assert rackfabric.describe(rackfabric.load_cluster(mine)).scale_out_bytes_per_s == 8 * 100e9
