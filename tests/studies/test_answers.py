"""What `sweep`, `plan` and `resilience` draw and tabulate.

Two ideal racks of 4 GPUs swap 3 GB a GPU over NICs of 100 GB/s: 30 ms, divided by the number of NICs.
At the shipped prices, each NIC of a GPU adds a plane of one switch ($180,000, 3.2 kW), 8 NICs ($2,000, 45 W),
8 fibres ($60) and 16 optics ($1,000, 15 W). That is $212,480 and 3.8 kW.
"""

import json
import pickle

import numpy as np
import pytest
from pytest import approx

from rackfabric import InputError, plan, resilience, sweep
from rackfabric.base.approximations import THRESHOLDS
from rackfabric.view.chart import Area, Label, Line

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


def answer_of(function, study):
    return function(study, workers=1).answer


def cells(answer, title, *headings):
    """Return the rows of the table whose title starts so, with only these columns if any are named."""
    [table] = [table for table in (*answer.tables, *answer.assumptions) if table.title.startswith(title)]
    places = [table.columns.index(heading) for heading in headings or table.columns]
    return [[row[place] for place in places] for row in table.rows]


def marks(panel):
    return {mark.name: mark for mark in panel.marks if not isinstance(mark, Label)}


def points(mark):
    return np.array([mark.x, mark.y]).T


def test_a_sweep_over_numbers_draws_a_line_for_each_series():
    found = answer_of(sweep, SWAP | {"vary": {NICS: [3, 1, 2], "size": ["3 GB", "6 GB"]}})
    expected = {
        "time": ("time (ms)", [[30, 15, 10], [60, 30, 20]]),
        "slowdown": ("time, as a multiple of the fastest in its series", [[3, 1.5, 1]] * 2),
        "busbw": ("bus bandwidth (GB/s)", [[100, 200, 300]] * 2),
        # The network is the same for both sizes, so its cost and power have one line.
        "cost": ("network cost for each GPU (USD, illustrative)", [[n * PLANE_COST / 8 for n in (1, 2, 3)]]),
        "power": ("network power for each GPU (W, illustrative)", [[n * PLANE_W / 8 for n in (1, 2, 3)]]),
    }
    assert list(found.charts) == list(expected)
    for name, (label, series) in expected.items():
        [panel] = found.chart(name).panels
        assert (panel.x.label, panel.y.label.replace("\n", " ")) == ("NICs per GPU", label)
        assert np.array([(line.x, line.y) for line in panel.marks]) == approx(
            np.array([[[1, 2, 3], values] for values in series])
        )
        assert panel.x.ticks == {1: "1", 2: "2", 3: "3"}
    assert list(marks(found.chart("time").panels[0])) == ["size 3 GB", "size 6 GB"]
    headings = ("NICs per GPU", "size", "time", "busbw", "network cost", "network power")
    assert cells(found, "Results", *headings)[:3] == [
        ["3", "3 GB", "10 ms", "300 GB/s", "$637,440", "11.4 kW"],
        ["3", "6 GB", "20 ms", "300 GB/s", "$637,440", "11.4 kW"],
        ["1", "3 GB", "30 ms", "100 GB/s", "$212,480", "3.8 kW"],
    ]
    assert "from 10 ms (3 NICs per GPU, size 3 GB) to 60 ms (1 NIC per GPU, size 6 GB)" in found.headline
    prices = {part: rest for part, *rest in cells(found, "Prices", "part", "price", "range", "power")}
    assert prices["NIC, 800G"] == ["$2,000", "$1,200 to $3,500", "45 W"]


def test_a_sweep_over_few_values_draws_bars_and_a_third_key_makes_panels():
    vary = {NICS: [1, 2], "size": ["3 GB", "6 GB"], "scale_out.nic_rate": ["800 Gb/s", "400 Gb/s"]}
    chart = answer_of(sweep, SWAP | {"vary": vary}).chart("time")
    fast, slow = chart.panels
    assert (fast.title, slow.title) == ("nic rate 800 Gb/s", "nic rate 400 Gb/s")
    assert (fast.y.label, fast.x.categories) == ("time (ms)", ["size 3 GB", "size 6 GB"])
    for panel, factor in ((fast, 1), (slow, 2)):
        assert {name: list(bars.lengths) for name, bars in marks(panel).items()} == {
            "1 NIC per GPU": approx([30 * factor, 60 * factor]),
            "2 NICs per GPU": approx([15 * factor, 30 * factor]),
        }
    assert [bars.texts for bars in fast.marks] == [["30", "60"], ["15", "30"]]
    assert fast.y.low == 0 and chart.shares_y


def test_each_title_states_a_point_and_the_authors_goes_to_the_first_plot():
    study = SWAP | {"vary": {NICS: [1, 2, 3], "size": ["3 GB", "6 GB"]}}
    titles = {name: chart.title for name, chart in answer_of(sweep, study).charts.items()}
    assert titles["time"] == "Time peaks with 1 NIC per GPU, size 6 GB: 6.0 times the lowest"
    assert titles["busbw"] == "Bus bandwidth peaks with 3 NICs per GPU: 3.0 times the lowest"
    authored = answer_of(sweep, study | {"title": "Mine", "plots": ["busbw"]})
    assert (authored.chart().title, authored.chart("time").title) == ("Mine", titles["time"])
    same = answer_of(sweep, SWAP | {"vary": {"seed": [0, 1]}})
    assert same.chart("time").title == "Time (ms) is 10 in every case"


def test_a_group_may_be_left_out_of_the_plots_but_not_of_the_rows():
    groups = [{"label": f"{n} wide", NICS: n, "plot": n != 2} for n in (1, 2, 3)]
    found = answer_of(sweep, SWAP | {"vary": {"network": groups}})
    [panel] = found.chart("time").panels
    assert (panel.x.categories, list(panel.marks[0].lengths)) == (["1 wide", "3 wide"], approx([30, 10]))
    assert [row["time_s"] for row in found.rows] == approx([0.03, 0.015, 0.01])
    with pytest.raises(InputError, match="plot is true or false"):
        sweep(SWAP | {"vary": {"network": [{"plot": "no"}]}}, workers=1)


def test_a_case_with_no_result_is_marked_and_not_drawn_as_zero():
    found = answer_of(sweep, SWAP | {"vary": {NICS: [2, 4]}})  # Helios takes 3 NICs at most
    [bars] = found.chart("time").panels[0].marks
    assert (list(bars.lengths), bars.texts) == (approx([15, np.nan], nan_ok=True), ["15", "no result"])
    assert cells(found, "No result", "NICs per GPU", "status") == [["4", "cannot be built"]]
    [line] = answer_of(sweep, SWAP | {"vary": {NICS: [1, 2, 4]}}).chart("slowdown").panels[0].marks
    assert list(line.y) == approx([2, 1, np.nan], nan_ok=True)


def test_seeds_are_drawn_as_their_mean_and_range():
    hashed = SWAP["cluster"] | {"routing.scale_out": "ecmp", "scale_out.switch_ports": 4}
    vary = {"size": ["1 GB", "2 GB", "3 GB"], "seed": [0, 1, 2, 3]}
    cluster = hashed | {"scale_out.design": "fat-tree"}
    job = {"steps": [{"pattern": "permutation", "size": "1 GB"}]}
    found = answer_of(sweep, {"cluster": cluster, "job": [job], "vary": vary})
    [panel] = found.chart("time").panels
    times_ms = 1e3 * np.reshape([row["time_s"] for row in found.rows], (3, 4))
    assert np.ptp(times_ms, axis=1).all() and panel.y.label.startswith("time (ms)")
    mean, spread = panel.marks
    assert isinstance(mean, Line) and isinstance(spread, Area)
    assert approx(np.array([[1e9, 2e9, 3e9], times_ms.mean(axis=1)])) == points(mean).T
    assert (spread.low, spread.high) == (approx(times_ms.min(axis=1)), approx(times_ms.max(axis=1)))


def test_a_sweep_of_a_model_draws_its_tokens_a_second():
    job = {"serve": {"model": "llama-3.1-70b", "tp": 1, "batch": 8, "tokens": 1}}
    found = answer_of(sweep, {"job": [job], "vary": {"rack.gpus": [4, 8]}})
    speeds = np.array([row["tokens_per_s"] for row in found.rows])
    [whole], [each] = found.chart("tokens").panels, found.chart("tokens-per-gpu").panels
    assert (whole.y.label, whole.marks[0].lengths) == ("tokens/s (thousands)", approx(speeds / 1000))
    assert (each.y.label, each.marks[0].lengths) == ("tokens/s for each GPU", approx(speeds / [4, 8]))
    assert cells(found, "Results", "tokens/s", "a GPU")[1] == [f"{speeds[1]:,.0f}", f"{speeds[1] / 8:,.0f}"]


@pytest.mark.parametrize(
    ("target", "label", "values", "level"),
    [
        ({"time": "20 ms"}, "time (ms)", [30, 15, 10], 20),
        ({"busbw": "150 GB/s"}, "bus bandwidth (GB/s)", [100, 200, 300], 150),
        # The fastest design takes 10 ms, so 20 ms are allowed.
        ({"within": "100%"}, "(%)", [150, 75, 50], 100),
    ],
)
def test_a_plan_draws_each_design_at_its_cost_in_the_unit_of_the_target(target, label, values, level):
    found = answer_of(plan, DESIGNS | {"plan": target | {"budget": 700_000, "contenders": 0}})
    [panel] = found.chart("pareto").panels
    drawn, designs = marks(panel), np.array([[PLANE_COST, 2 * PLANE_COST, 3 * PLANE_COST], values]).T
    assert panel.y.label.splitlines()[0].endswith(label)
    assert panel.x.label == "network cost, at illustrative prices; left is cheaper"
    assert panel.x.ticks[2e5] == "$200,000"
    assert points(drawn["the fastest for each cost"]) == approx(designs)
    assert points(drawn["misses one"]) == approx(designs[:1])
    assert points(drawn["meets the targets"]) == approx(designs[1:])
    assert points(drawn["the choice"]) == approx(designs[1:2])
    assert (drawn["target"].at, drawn["budget"].at) == approx((level, 700_000))
    letters = {mark.text: (mark.x, mark.y) for mark in panel.marks if isinstance(mark, Label)}
    assert letters["A"] == approx(designs[1]) and "A: 2 NICs per GPU" in panel.key

    headings = ("NICs per GPU", "network cost", "network power", "time", "busbw", "of time allowed")
    assert cells(found, "Why each design", *headings)[:2] == [
        ["2", "$424,960", "7.6 kW", "15 ms", "200 GB/s", "75.0%"],
        ["3", "$637,440", "11.4 kW", "10 ms", "300 GB/s", "50.0%"],
    ]
    assert cells(found, "Why each design", "", "network cost", "NICs per GPU") == [
        ["A", "$424,960", "2"],
        ["B", "$637,440", "3"],
        ["C", "$212,480", "1"],
    ]
    chosen, dearer, slow = (verdict for [verdict] in cells(found, "Why each design", "verdict"))
    assert chosen == "the choice" and dearer.endswith("% dearer in all")
    assert slow.startswith("swap ") and slow.endswith("(bottleneck nic)")
    assert ["network cost", "at most $700,000"] in cells(found, "Targets")
    # A plane has a switch at $120,000 to $500,000, and 8 NICs at $1,200 to $3,500, each with 2 optics at $700
    # to $1,400 and a fibre of $60.
    low, high = (2 * (switch + 8 * (nic + 2 * optic + 60)) for switch, nic, optic in PRICE_ENDS)
    notes = {figure.label: figure.note for figure in found.key_figures}
    assert notes["network cost"].startswith(f"${low:,} to ${high / 1e6:.4g}M over the prices")
    assert "The chosen network costs $424,960 and draws 7.6 kW." in found.finding


def test_a_plan_shows_what_each_uncertain_figure_does_to_the_choice():
    study = SWAP | {
        "cluster": {"racks": 2, "rack.gpus": 4, "software": "tuned"},
        "vary": {NICS: [2, 3]},
        "plan": {"time": "17 ms"},
    }
    found = answer_of(plan, study)
    [panel] = found.chart("sensitivity").panels
    low, high = (marks(panel)[f"at its {end} end"].lengths for end in ("low", "high"))
    drawn = dict(zip(panel.y.categories, zip(low, high, strict=True), strict=True))
    # Each plane's switch costs $120,000 to $500,000 instead of $180,000. Every price moves the total cost,
    # which includes 8 GPUs at $73,000.
    total = 2 * PLANE_COST + 8 * 73_000
    assert drawn["switch prices"] == approx((-100 * 2 * 60_000 / total, 100 * 2 * 320_000 / total))
    # NICs are 85% to 97% efficient instead of 95%. At 85% two take 15 / 0.85 = 17.6 ms, so three are chosen.
    changes = 100 * (0.95 / 0.85 - 1), 100 * (0.95 / 0.97 - 1)
    assert drawn["scale-out efficiency *"] == approx(changes, rel=0.01)
    assert panel.x.label.endswith("(%); * changes the choice")
    rows = {figure: rest for figure, *rest in cells(found, "Each uncertain figure")}
    assert rows["switch prices"][1:] == ["total cost", "-11.9%", "+63.4%", "same", ""]
    # Two NICs take 15 ms / efficiency, and some tens of microseconds more, of the 17 ms that are allowed.
    [flip] = (e["flips_at_low"] for e in found.data["sensitivity"] if e["figure"] == "scale_out.efficiency")
    assert 15 / 17 < flip < 15 / 16.9
    assert rows["scale-out efficiency"] == [
        "0.85 to 0.97",
        "time",
        "+11.7%",
        "-2.1%",
        f"at low: 3 NICs per GPU (from about {flip})",
        "scale_out.efficiency",
    ]
    assert f"The choice would change with scale-out efficiency below about {flip}" in found.headline


def test_a_figure_at_which_the_design_cannot_run_has_no_bar(tmp_path):
    # The weights of 70.6 billion parameters take 141 GB, which 100 GB of HBM cannot hold.
    (tmp_path / "own.toml").write_text(
        """
        extends = "h100"
        gpu.hbm_capacity = { value = "200 GB", status = "assumed", range = ["100 GB", "300 GB"] }
        """
    )
    job = {"serve": {"model": "llama-3.1-70b", "tp": 1, "batch": 1, "tokens": 1, "precision": "bf16"}}
    cluster = {"topology": str(tmp_path / "own.toml"), "ideal": True}
    [panel] = answer_of(plan, {"cluster": cluster, "job": [job]}).chart("sensitivity").panels
    low = marks(panel)["at its low end"]
    assert np.isnan(low.lengths[0]) and low.texts[0] == "cannot run"


def test_a_phase_that_cannot_be_built_has_no_bar():
    # One switch of 8 ports joins 2 racks of 4 GPUs. Three tiers of them hold 8^3 / 4 = 128 GPUs, or 32 racks.
    cluster = {"rack.gpus": 4, NICS: 1, "scale_out.switch_ports": 8, "scale_out.design": "fat-tree"}
    table = {"phases": [2, 400], "growth": "as-you-go", "contenders": 0}
    job = {"ranks": 2, "steps": [{"compute": "1 ms"}]}
    vary = {"scale_out.switch_ports": [8, 4]}
    found = answer_of(plan, {"cluster": cluster, "job": [job], "vary": vary, "plan": table})
    [spent], [moved] = (panel.marks for panel in found.chart("phases").panels)
    assert spent.lengths[0] > 0 and np.isnan([spent.lengths[1], moved.lengths[1]]).all()
    assert spent.texts[1] == "no result"


def test_failure_trials_show_how_often_each_slowdown_is_exceeded_and_the_worst_single_failures():
    parts = [
        {"name": "plane[0-1]", "mtbf": "7 h", "repair": "3 h"},
        {"name": "rack0/gpu0", "mtbf": "18 h", "repair": "2 h"},
    ]
    result = resilience(SWAP | {"resilience": {"trials": 50, "part": parts}}, workers=1)
    found = result.answer
    # Losing one plane of three makes the swap 1.5 times as long, and losing two 3 times. A dead GPU stops it.
    slowdowns = np.array([trial["slowdown"] or np.inf for trial in result.trials]).round(6)
    assert (len(slowdowns), set(slowdowns)) == (50, {1, 1.5, 3, np.inf})
    [moments], [singles] = found.chart("failures").panels, found.chart("singles").panels
    curve, label = moments.marks
    assert (curve.is_step, curve.x[-1], label.text) == (True, approx(200), "cannot run")
    for extra in (25, 100, 250):
        drawn = curve.y[np.searchsorted(curve.x, extra) - 1]
        assert drawn == approx(100 * np.mean(slowdowns > 1 + extra / 100))
    [bars] = singles.marks
    assert (list(bars.lengths), list(bars.texts)) == (
        approx([np.nan, 50], nan_ok=True),
        ["cannot run", "50.0%"],
    )
    assert singles.y.categories == ["rack0/gpu0", "plane[0-1]"]

    [[time, median, p99, stopped, speed]] = cells(
        found, "Slowdown", "healthy time", "median", "worst 1 in 100", "cannot run", "mean speed"
    )
    ran = slowdowns[slowdowns < np.inf]
    assert (time, median.split()[0], p99.split()[0]) == ("10 ms", f"{np.median(ran):.3f}", "3.000")
    assert stopped.startswith(f"{2 * (50 - len(ran))}% (")
    assert speed == f"{100 * np.mean(1 / slowdowns):.3g}%"
    assert cells(found, "The worst single") == [["rack0/gpu0", "1", "cannot run"], ["plane0", "2", "1.500"]]
    assert cells(found, "Failure rates", "parts", "count", "MTBF", "repair", "down, on average") == [
        ["plane[0-1]", "2", "7 h", "3 h", "0.6"],
        ["rack0/gpu0", "1", "18 h", "2 h", "0.1"],
    ]


def test_a_long_run_draws_where_its_time_goes():
    # A stall of 3 minutes an hour takes 5% of the time. Nothing stops the job, so it needs no checkpoint.
    flaps = {"name": "plane0/leaf0", "mtbf": "1 h", "repair": "3 min", "effect": "stall"}
    table = {"duration": "60 days", "part": [flaps], "singles": [], "checkpoint_write": "0 s"}
    [uses] = answer_of(resilience, SWAP | {"resilience": table}).chart().panels
    percents = {name: bars.lengths[0] for name, bars in marks(uses).items() if bars.lengths[0] > 1e-6}
    assert percents == approx({"useful": 95, "slowed": 5}, abs=0.3)
    assert marks(uses)["slowed"].starts == approx([percents["useful"]])


QUESTIONS = [
    (sweep, {"plots": ["cost"]}),
    (plan, {"plots": ["pareto"], "plan": {"time": "20 ms", "contenders": 0}}),
    (resilience, {"plots": ["failures"], "resilience": {"trials": 3, "singles": ["plane0"]}}),
]


@pytest.mark.parametrize(("function", "tables"), QUESTIONS)
@pytest.mark.parametrize("changes", [{}, {"seed": 1}])
def test_a_function_and_its_command_give_one_answer(cli, written, function, tables, changes):
    path = written(DESIGNS | {"title": "Mine", "finding": "My finding."} | tables)
    command = [function.__name__, path, "--workers", 1, *(["--seed", 1] if changes else [])]
    found = function(path, workers=1, cluster=changes).answer
    printed = cli(*command, "--details").prose
    assert json.loads(json.dumps(found.json())) == cli(*command, "--format", "json").json
    assert found.title == ("Mine (changed: seed=1)" if changes else "Mine") and printed.startswith(
        found.title
    )
    assert all(sentence in printed for sentence in found.finding)
    assert ("My finding." in [*found.finding, *found.reasons]) == ("My finding." in printed) == (not changes)
    assert next(iter(found.charts)) == tables["plots"][0]


@pytest.mark.parametrize(("function", "tables"), QUESTIONS)
def test_a_study_lists_the_approximations_of_its_cases(monkeypatch, function, tables):
    assert "routing-cut-short" not in answer_of(function, DESIGNS | tables).json()["approximations"]
    monkeypatch.setattr(THRESHOLDS, "routing_gap", -1)  # Now even the best routes count as cut short.
    assert "routing-cut-short" in answer_of(function, DESIGNS | tables).json()["approximations"]


def test_an_authors_finding_is_dropped_at_other_prices_and_an_unknown_plot_is_refused():
    prices = {"gpu": {"price": 1, "power": "1 W"}}
    assert "Mine." not in sweep(DESIGNS | {"finding": "Mine."}, workers=1, prices=prices).answer.finding
    with pytest.raises(InputError, match="Did you mean 'slowdown'"):
        sweep(DESIGNS | {"plots": ["slowdwn"]}, workers=1)


@pytest.mark.parametrize(("function", "tables"), QUESTIONS)
def test_a_result_pickles_without_its_study_and_then_plots(function, tables):
    result = function(DESIGNS | tables, workers=1)
    stored = pickle.dumps(result)
    assert not any(name in stored for name in (b"rackfabric.topology", b"studies.study", b"studies.grid"))
    loaded = pickle.loads(stored)
    assert loaded == result and loaded.plot().axes and "NICs per GPU" in loaded._repr_html_()
