import csv
from pathlib import Path

import numpy as np
import pytest

import rackfabric
from rackfabric.base.errors import InputError
from rackfabric.calibration.sweeps import mean_errors, scores
from rackfabric.calibration.table import PUBLISHED, publishers

GIVEN = Path(__file__).resolve().parents[3] / "shared" / "measured" / "sweeps.csv"
HEADER = "sweep_id,system,domains,ranks,scale_out_gbps_per_gpu,collective,bytes,time_us\n"
ROWS = (
    "a,h100,1,8,,all-reduce,1048576,30.5\n"
    "b,mi300x,2,16,200,all-to-all,268435456,6000\n"
    "a,h100,1,8,,all-reduce,1073741824,4100\n"
)


@pytest.fixture(scope="module")
def published():
    return rackfabric.validate()


@pytest.fixture
def validated(tmp_path):
    def run(text, encoding="utf-8", **keywords):
        (tmp_path / "t.csv").write_bytes(text.encode(encoding))
        return rackfabric.validate(tmp_path / "t.csv", **keywords)

    return run


@pytest.mark.slow
def test_the_presets_meet_their_targets_on_the_published_sweeps(published):
    large, medium, small = published.scores
    assert len(published.sweeps) == 240
    assert large.median_error <= 0.055 and large.p90_error <= 0.3
    assert medium.median_error <= 0.18
    assert small.median_error <= 0.30


@pytest.mark.slow
def test_the_manual_gives_the_present_scores(published):
    manual = (Path(__file__).resolve().parents[2] / "benchmarks" / "README.md").read_text()
    for name, found in {**published.scores_by_system, "All": published.scores}.items():
        [row] = [line for line in manual.splitlines() if line.startswith(f"| {name} |")][-1:]
        assert all(f"{s.median_error:.1%} ({s.p90_error:.0%})" in row for s in found), row


def test_the_band_holds_about_four_published_points_in_five(published):
    inside = [point.low_s <= point.measured_s <= point.high_s for point in published.points]
    assert 0.72 <= np.mean(inside) <= 0.92
    assert published.in_band == pytest.approx(np.mean(inside), abs=0.01)


def test_every_published_sweep_is_credited(published):
    assert set(publishers()) == {sweep.sweep_id for sweep in published.sweeps}
    with PUBLISHED.with_name("sources.csv").open(encoding="utf-8") as file:
        assert all(row["publisher"] and row["url"].startswith("https://") for row in csv.DictReader(file))


@pytest.mark.skipif(not GIVEN.is_file(), reason="the collected sweeps are not beside the checkout")
def test_the_shipped_table_leaves_out_no_collected_row():
    def points(path):
        with path.open(encoding="utf-8") as file:
            return {(row["sweep_id"], row["bytes"], row["time_us"]) for row in csv.DictReader(file)}

    collected = set().union(*map(points, GIVEN.parent.glob("*sweeps.csv")))
    assert points(PUBLISHED) <= collected
    assert all("sharp" in name for name, _, _ in collected - points(PUBLISHED))


def test_the_score_is_the_median_over_sweeps_of_each_size_class_mean_error():
    sizes = np.array([2**20 - 1, 2**20, 2**26 - 1, 2**26])
    errors = mean_errors(sizes, np.full(4, 10.0), np.array([20, 9, 13, 10.0]))
    assert errors == pytest.approx({"small": 1.0, "medium": 0.2, "large": 0.0})
    [large] = scores({"large": error} for error in (0.0, 0.1, 0.6))
    assert (large.sweeps, large.median_error, large.p90_error) == pytest.approx((3, 0.1, 0.5))


def test_points_keep_the_files_order_and_are_what_bench_gives(validated):
    points = validated(HEADER + ROWS).points
    assert [(p.sweep_id, p.size_bytes) for p in points] == [("a", 2**20), ("b", 2**28), ("a", 2**30)]
    assert points[0].measured_s == pytest.approx(30.5e-6)
    cluster = rackfabric.load_cluster("mi300x", 2, settings={"scale_out.nic_rate": "200 Gb/s"})
    assert points[1].predicted_s == rackfabric.bench(cluster, "all-to-all", 2**28)[0].time_s


@pytest.mark.slow
def test_neither_the_measured_time_nor_the_sweeps_name_moves_a_prediction(validated):
    rows = [line.split(",")[:8] for line in PUBLISHED.read_text().splitlines()[1::197]]
    other = [[f"x{number}", *row[1:-1], str(3.0 + number)] for number, row in enumerate(rows)]
    first, second = (validated(HEADER + "\n".join(map(",".join, table))).points for table in (rows, other))
    assert [p.predicted_s for p in first] == [p.predicted_s for p in second]
    assert [p.measured_s for p in first] != [p.measured_s for p in second]


@pytest.mark.parametrize("system", ["h100", "vera-rubin-nvl72", "helios"])
def test_the_nic_rate_is_for_each_gpu_however_many_nics_it_has(validated, system):
    [point] = validated(f"{HEADER}s,{system},2,2,400,send-recv,5e9,1\n", ideal=True).points
    assert point.predicted_s == pytest.approx(0.1)


def test_a_system_may_be_a_file_beside_the_table_or_be_replaced(validated, tmp_path):
    (tmp_path / "half.toml").write_text('extends = "h100"\nscale_up.link_rate = "12.5 GB/s"\n')
    table = f"{HEADER}s,half.toml,1,2,,send-recv,4.5e9,1\n"
    assert validated(table, ideal=True).points[0].predicted_s == pytest.approx(0.02)
    assert validated(table, ideal=True, topology="b200").points[0].predicted_s == pytest.approx(0.005)


def test_a_table_reads_the_same_as_a_spreadsheet_saves_it(validated):
    text = "Our runs\n\n" + HEADER.upper() + ROWS.replace("h100", "H100").replace("all-reduce", "AllReduce")
    saved = text.replace(",", ";").replace("30.5", "30,5").replace("\n", "\r\n") + ";;;;;;;\r\n"
    assert validated(saved, "utf-16").points == validated(HEADER + ROWS).points


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("s,h100,1,8,,all-reduce,8,0", "line 2: time_us: give a time above zero"),
        ("s,h100,1,8,,all-reduce,8,", "line 2: time_us"),
        ("s,h1000,1,8,,all-reduce,8,1", "line 2: unknown topology 'h1000'"),
        ("s,h100,1,9,,all-reduce,8,1", "line 2: 9 ranks do not fit"),
        ("s,h100,4,2,,all-reduce,8,1", "line 2: ranks"),
        ("s,h100,0,2,,all-reduce,8,1", "line 2: domains"),
        ("s,h100,99999999,99999999,,all-reduce,8,1", "line 2: .*racks"),
        ("s,h100,2,16,0,all-reduce,8,1", "line 2: scale_out_gbps_per_gpu"),
        ("s,h100,1,8,,all-fold,8,1", "line 2: collective: unknown"),
        (",h100,1,8,,all-reduce,8,1", "line 2: sweep_id"),
    ],
)
def test_a_bad_row_is_named(validated, row, message):
    with pytest.raises(InputError, match=message):
        validated(HEADER + row + "\n")


def test_the_command_gives_json_a_table_and_a_plot(cli):
    Path("t.csv").write_text(HEADER + ROWS + "c,h100,1,2,,barrier,0,9\n")
    points = cli("validate", "t.csv", "--format", "json").json["points"]
    assert [point["sweep_id"] for point in points] == ["a", "b", "a", "c"]
    assert {"size_bytes", "measured_s", "predicted_s"} <= set(points[0])
    shown = cli("validate", "t.csv", "--plot", "p.svg")
    assert "Over 3 sweeps" in shown.out
    assert "predicted / measured" in Path("p.svg").read_text()
    assert cli("validate", "t.csv", "--set", "racks=2").status == 2


def test_rows_of_size_zero_are_predicted_and_not_scored_except_for_a_barrier(cli):
    header = "sweep_id,system,domains,ranks,collective,bytes,time_us\n"
    empty = "a,h100,1,8,all-gather,0,0.2\na,h100,1,8,all-gather,0,0\n"
    # An ideal all-gather moves 7/8 of 450 kB at 450 GB/s in 0.875 us, and an ideal barrier takes no time.
    Path("t.csv").write_text(header + empty + "a,h100,1,8,all-gather,450000,1.75\nb,h100,1,8,barrier,0,9\n")
    answer = cli("validate", "t.csv", "--ideal", "--format", "json", "--plot", "p.svg").json
    assert [point["error"] for point in answer["points"]] == [None, None, pytest.approx(-0.5), -1]
    assert [sweep["errors"]["small"] for sweep in answer["sweeps"]] == pytest.approx([0.5, 1])
    Path("t.csv").write_text(header + empty)
    assert "every size is zero" in cli("validate", "t.csv").err
