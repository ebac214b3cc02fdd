"""What `sweep`, `plan` and `resilience` draw and tabulate.

Two ideal racks of 4 GPUs swap 3 GB a GPU over NICs of 100 GB/s: 30 ms, divided by the number of NICs.
At the shipped prices, each NIC of a GPU adds a plane of one switch ($180,000, 3.2 kW), 8 NICs ($2,000, 45 W),
8 fibres ($60) and 16 optics ($1,000, 15 W). That is $212,480 and 3.8 kW.
"""

import numpy as np
import pytest
from pytest import approx

from present.reading import bars, heights, line, texts, tick_labels, title, unit_of, widths

NICS = "scale_out.nics_per_gpu"
PLANE_COST, PLANE_W = 212_480, 3_800
PRICE_ENDS = (120_000, 1_200, 700), (500_000, 3_500, 1_400)
SWAP = {
    "cluster": {"racks": 2, "ideal": True, "rack.gpus": 4},
    "job": [
        {
            "name": "swap",
            "groups": {"twins": {"size": 2, "stride": 4}},
            "steps": [{"collective": "send-recv", "size": "3 GB", "group": "twins"}],
        }
    ],
}
DESIGNS = SWAP | {"vary": {NICS: [1, 2, 3]}}


def test_a_sweep_over_numbers_draws_a_line_for_each_series(results):
    found = results("sweep --workers 1", SWAP | {"vary": {NICS: [3, 1, 2], "size": ["3 GB", "6 GB"]}})
    expected = {
        "time": ("time (ms)", [[30, 15, 10], [60, 30, 20]]),
        "slowdown": ("time, as a multiple of the fastest in its series", [[3, 1.5, 1]] * 2),
        "busbw": ("bus bandwidth (GB/s)", [[100, 200, 300]] * 2),
        # The network is the same for both sizes, so its cost and power have one line.
        "cost": ("network cost for each GPU (USD, illustrative)", [[n * PLANE_COST / 8 for n in (1, 2, 3)]]),
        "power": ("network power for each GPU (W, illustrative)", [[n * PLANE_W / 8 for n in (1, 2, 3)]]),
    }
    assert set(found.figures) == set(expected)
    for name, (label, series) in expected.items():
        [axes] = found.figures[name].axes
        assert (axes.get_xlabel(), axes.get_ylabel()) == ("NICs per GPU", label)
        assert np.array([drawn.get_data() for drawn in axes.lines]) == approx(
            np.array([[[1, 2, 3], values] for values in series])
        )
        assert (list(axes.get_xticks()), tick_labels(axes.xaxis)) == ([1, 2, 3], ["1", "2", "3"])
    assert texts(found.figures["time"].legends[0]) == ["size 3 GB", "size 6 GB"]
    headings = ("NICs per GPU", "size", "time", "busbw", "network cost", "network power")
    assert found.columns("Results", *headings)[:3] == [
        ["3", "3 GB", "10 ms", "300 GB/s", "$637,440", "11.4 kW"],
        ["3", "6 GB", "20 ms", "300 GB/s", "$637,440", "11.4 kW"],
        ["1", "3 GB", "30 ms", "100 GB/s", "$212,480", "3.8 kW"],
    ]
    assert "from 10 ms (3 NICs per GPU, size 3 GB) to 60 ms (1 NIC per GPU, size 6 GB)" in found.finding
    prices = {part: cells for part, *cells in found.columns("Prices", "part", "price", "range", "power")}
    assert prices["NIC, 800G"] == ["$2,000", "$1,200 to $3,500", "45 W"]


def test_a_sweep_over_few_values_draws_bars_and_a_third_key_makes_panels(results):
    vary = {NICS: [1, 2], "size": ["3 GB", "6 GB"], "scale_out.nic_rate": ["800 Gb/s", "400 Gb/s"]}
    fast, slow = results("sweep --workers 1", SWAP | {"vary": vary}).figures["time"].axes
    assert (title(fast), title(slow)) == ("nic rate 800 Gb/s", "nic rate 400 Gb/s")
    assert (fast.get_ylabel(), tick_labels(fast.xaxis)) == ("time (ms)", ["size 3 GB", "size 6 GB"])
    for axes, factor in ((fast, 1), (slow, 2)):
        assert {name: heights(group) for name, group in bars(axes).items()} == {
            "1 NIC per GPU": approx([30 * factor, 60 * factor]),
            "2 NICs per GPU": approx([15 * factor, 30 * factor]),
        }
    assert texts(fast) == ["30", "60", "15", "30"]
    assert fast.get_ylim()[0] == 0 and fast.get_ylim()[1] >= 120


def test_a_case_with_no_result_is_marked_and_not_drawn_as_zero(results):
    found = results("sweep --workers 1", SWAP | {"vary": {NICS: [2, 4]}})  # Helios takes 3 NICs at most
    [axes] = found.figures["time"].axes
    assert heights(axes.patches) == approx([15, np.nan], nan_ok=True)
    assert [text.get_position()[0] for text in axes.texts if text.get_text() == "no result"] == approx([1])
    assert found.columns("No result", "NICs per GPU", "status") == [["4", "cannot be built"]]


def test_seeds_are_drawn_as_their_mean_and_range(results):
    hashed = SWAP["cluster"] | {"routing.scale_out": "ecmp", "scale_out.switch_ports": 4}
    vary = {"size": ["1 GB", "2 GB", "3 GB"], "seed": [0, 1, 2, 3]}
    cluster = hashed | {"scale_out.design": "fat-tree"}
    job = {"steps": [{"pattern": "permutation", "size": "1 GB"}]}
    found = results("sweep --workers 1", {"cluster": cluster, "job": [job], "vary": vary})
    [axes] = found.figures["time"].axes
    times = np.reshape([row["time_s"] for row in found.json()["rows"]], (3, 4)) / unit_of(axes.get_ylabel())
    assert np.ptp(times, axis=1).all()
    assert np.array(axes.lines[0].get_data()) == approx(np.array([[1e9, 2e9, 3e9], times.mean(axis=1)]))
    band = axes.collections[0].get_paths()[0].vertices
    assert np.unique(band[band[:, 0] == 2e9, 1]) == approx([times[1].min(), times[1].max()])


def test_a_sweep_of_a_model_draws_its_tokens_a_second(results):
    job = {"serve": {"model": "llama-3.1-70b", "tp": 1, "batch": 8, "tokens": 1}}
    found = results("sweep --workers 1", {"job": [job], "vary": {"rack.gpus": [4, 8]}})
    speeds = np.array([row["tokens_per_s"] for row in found.json()["rows"]])
    [whole], [each] = found.figures["tokens"].axes, found.figures["tokens-per-gpu"].axes
    assert (whole.get_ylabel(), heights(whole.patches)) == ("tokens/s (thousands)", approx(speeds / 1000))
    assert (each.get_ylabel(), heights(each.patches)) == ("tokens/s for each GPU", approx(speeds / [4, 8]))
    assert found.columns("Results", "tokens/s", "a GPU")[1] == [f"{speeds[1]:,.0f}", f"{speeds[1] / 8:,.0f}"]


@pytest.mark.parametrize(
    ("target", "label", "values", "level"),
    [
        ({"time": "20 ms"}, "time (ms)", [30, 15, 10], 20),
        ({"busbw": "150 GB/s"}, "bus bandwidth (GB/s)", [100, 200, 300], 150),
        # The fastest design takes 10 ms, so 20 ms are allowed.
        ({"within": "100%"}, "(%)", [150, 75, 50], 100),
    ],
)
def test_a_plan_draws_each_design_at_its_cost_in_the_unit_of_the_target(
    results, target, label, values, level
):
    found = results("plan --workers 1", DESIGNS | {"plan": target | {"budget": 700_000, "contenders": 0}})
    [axes] = found.figures["pareto"].axes
    points = np.array([[PLANE_COST, 2 * PLANE_COST, 3 * PLANE_COST], values]).T
    assert axes.get_ylabel().splitlines()[0].endswith(label)
    assert (axes.get_xlabel(), axes.xaxis.get_major_formatter()(2e5)) == (
        "network cost, at illustrative prices; left is cheaper",
        "$200,000",
    )
    assert line(axes, "the fastest for each cost") == approx(points.T)
    assert {dots.get_label(): np.array(dots.get_offsets()) for dots in axes.collections} == {
        "misses one": approx(points[:1]),
        "meets the targets": approx(points[1:]),
        "the choice": approx(points[1:2]),
    }
    assert (line(axes, "target")[1, 0], line(axes, "budget")[0, 0]) == approx((level, 700_000))
    assert {note.get_text(): note.xy for note in axes.texts}["B"] == approx(points[1])
    assert "B: 2 NICs per GPU" in texts(found.figures["pareto"].legends[0])

    headings = ("NICs per GPU", "network cost", "network power", "time", "busbw", "of time allowed")
    assert found.columns("The choice", *headings) == [
        ["2", "$424,960", "7.6 kW", "15 ms", "200 GB/s", "75.0%"],
        ["3", "$637,440", "11.4 kW", "10 ms", "300 GB/s", "50.0%"],
    ]
    assert found.columns("Pareto front", "NICs per GPU", "meets") == [["1", "no"], ["2", "yes"], ["3", "yes"]]
    assert found.columns("Cheaper designs", "NICs per GPU", "network cost") == [["1", "$212,480"]]
    assert ["network cost", "at most $700,000"] in found.table("Targets")
    # A plane has a switch at $120,000 to $500,000, and 8 NICs at $1,200 to $3,500, each with 2 optics at $700
    # to $1,400 and a fibre of $60.
    low, high = (2 * (switch + 8 * (nic + 2 * optic + 60)) for switch, nic, optic in PRICE_ENDS)
    assert f"${low:,} to ${high / 1e6:.4g}M over the prices" in found.page
    assert "The chosen network costs $424,960 and draws 7.6 kW" in found.finding


def test_a_plan_shows_what_each_uncertain_figure_does_to_the_choice(results):
    study = SWAP | {
        "cluster": {"racks": 2, "rack.gpus": 4},
        "vary": {NICS: [2, 3]},
        "plan": {"time": "17 ms"},
    }
    found = results("plan --workers 1", study)
    [axes] = found.figures["sensitivity"].axes
    low, high = (widths(bars(axes)[f"at its {end} end"]) for end in ("low", "high"))
    drawn = dict(zip(tick_labels(axes.yaxis), zip(low, high, strict=True), strict=True))
    # Each plane's switch costs $120,000 to $500,000 instead of $180,000.
    assert drawn["switch prices"] == approx((-100 * 60_000 / PLANE_COST, 100 * 320_000 / PLANE_COST))
    # NICs are 85% to 97% efficient instead of 95%. At 85% two take 15 / 0.85 = 17.6 ms, so three are chosen.
    changes = 100 * (0.95 / 0.85 - 1), 100 * (0.95 / 0.97 - 1)
    assert drawn["scale-out efficiency *"] == approx(changes, rel=0.01)
    assert axes.get_xlabel().endswith("(%); * changes the choice")
    rows = {figure: cells for figure, *cells in found.table("Each uncertain figure")}
    assert rows["switch prices"][1:] == ["cost", "-28.2%", "+150.6%", "same", ""]
    assert rows["scale-out efficiency"] == [
        "0.85 to 0.97",
        "time",
        "+11.7%",
        "-2.1%",
        "at low: 3 NICs per GPU (from about 0.885)",
        "scale_out.efficiency",
    ]
    assert "The choice would change with scale-out efficiency below about 0.885" in found.finding


def test_failure_trials_show_how_often_each_slowdown_is_exceeded_and_the_worst_single_failures(results):
    parts = [
        {"name": "plane[0-1]", "mtbf": "7 h", "repair": "3 h"},
        {"name": "rack0/gpu0", "mtbf": "18 h", "repair": "2 h"},
    ]
    found = results("resilience --workers 1", SWAP | {"resilience": {"trials": 50, "part": parts}})
    # Losing one plane of three makes the swap 1.5 times as long, and losing two 3 times. A dead GPU stops it.
    slowdowns = np.array([float(trial["slowdown"] or "inf") for trial in found.csv("trials.csv")]).round(6)
    assert (len(slowdowns), set(slowdowns)) == (50, {1, 1.5, 3, np.inf})
    moments, singles = found.figures["failures"].axes
    [curve] = moments.lines
    assert (curve.get_drawstyle(), curve.get_xdata()[-1]) == ("steps-post", approx(200))
    for extra in (25, 100, 250):
        drawn = curve.get_ydata()[np.searchsorted(curve.get_xdata(), extra) - 1]
        assert drawn == approx(100 * np.mean(slowdowns > 1 + extra / 100))
    assert texts(moments) == ["cannot run"]
    assert (widths(singles.patches), texts(singles)) == (approx([0, 50]), ["cannot run", "50.0%"])
    assert [kind[:5] for kind in tick_labels(singles.yaxis)] == ["rack0", "plane"]

    [[time, median, p99, stopped, speed]] = found.columns(
        "Slowdown", "healthy time", "median", "worst 1 in 100", "cannot run", "mean speed"
    )
    ran = slowdowns[slowdowns < np.inf]
    assert (time, median.split()[0], p99.split()[0]) == ("10 ms", f"{np.median(ran):.3f}", "3.000")
    assert stopped.startswith(f"{2 * (50 - len(ran))}% (")
    assert speed == f"{100 * np.mean(1 / slowdowns):.3g}%"
    assert found.table("The worst single")[1:] == [
        ["rack0/gpu0", "1", "cannot run"],
        ["plane0", "2", "1.500"],
    ]
    assert found.columns("Failure rates", "parts", "count", "MTBF", "repair", "down, on average") == [
        ["plane[0-1]", "2", "7 h", "3 h", "0.6"],
        ["rack0/gpu0", "1", "18 h", "2 h", "0.1"],
    ]
