"""Limits at every size, what the money buys, growth, and the test of the choice, against hand arithmetic."""

import csv
import json

import numpy as np
import pytest
from pytest import approx

from rackfabric import InputError, describe, load_cluster, plan, run, search_layouts, sweep

NICS = "scale_out.nics_per_gpu"
PRICES = {
    "gpu": {"price": 10_000, "power": "1 kW"},
    "switch": [{"ports": 8, "rate": "800 Gb/s", "price": 1000, "power": "100 W"}],
    "nic": [{"rate": "800 Gb/s", "price": 100, "power": "10 W"}],
    "optic": [
        {"rate": "800 Gb/s", "price": 10, "power": "1 W", "reach": "100 m"},
        {"rate": "800 Gb/s", "price": 500, "power": "5 W", "reach": "10 km", "name": "long"},
    ],
    "fibre": {"price": 1, "per_metre": 0.5},
    "copper": {"price": 3, "reach": "2 m"},
    "active_copper": {"price": 7, "reach": "7 m", "power": "2 W"},
    "ownership": {"life": "10000 h", "electricity_per_kwh": 0.1, "pue": 1.5, "cable_move": 2},
}
SMALL = {"rack.gpus": 4, NICS: 1, "scale_out.switch_ports": 8, "scale_out.design": "fat-tree"}
EXCHANGE = {"steps": [{"collective": "all-to-all", "size": "1 GB"}]}
TRAIN = {"train": {"model": "llama-3.1-70b", "tp": 4, "zero": 3, "seq_len": 1024}}


def planned(study, **table):
    return plan({"prices": PRICES, **study, "plan": {"contenders": 0, **table}}, workers=1)


@pytest.mark.parametrize("racks", [[4, 16], [16, 4]])
def test_a_power_cap_holds_at_every_size_in_either_order(cli, written, racks):
    table = {"across": ["racks"], "time": "1 s", "total_power": "1.5 MW", "contenders": 0}
    path = written({"job": [EXCHANGE], "vary": {"racks": racks, NICS: [1, 2]}, "plan": table})
    done = cli("plan", path, "--format", "json", "--workers", 1)
    found = json.loads(done.out)
    assert done.status == 3
    assert found["nearest"]["total_power_w"] > 16 * 72 * 3200 and "racks 16" in found["nearest"]["stopped_by"]
    assert {(row["racks"], row["meets"]) for row in found["at_each"]} == {(4, True), (16, False)}
    assert len({bill["total_cost"] for bill in found["materials_at_each"]}) == 2


def test_the_bill_of_two_halls_by_hand():
    # A hall has 8 GPUs on 2 leaves. Their 8 uplinks go to 2 spines, and at 4:1 two cables leave for the
    # border.
    halls = {"count": 2, "distance": "5 km", "oversubscription": "4:1"}
    bill = describe(load_cluster(racks=4, settings=SMALL | {"halls": halls}), PRICES).materials
    switches, short, long = 4 + 4 + 1, 16 * (1 + 5) + (16 + 2) * (1 + 15), 2 * (1 + 2500)
    assert bill.cost == switches * 1000 + 16 * 100 + short + long + 2 * 34 * 10 + 2 * 2 * 500
    assert bill.power_w == switches * 100 + 16 * 10 + 68 + 4 * 5
    with pytest.raises(InputError, match="no optic in the prices reaches 50 km"):
        describe(load_cluster(racks=4, settings=SMALL | {"halls": halls | {"distance": "50 km"}}), PRICES)


def test_a_floor_plan_picks_each_cables_kind():
    # Four racks 2 m apart have their own leaves. The 2 spines stand 3 m ahead, 1.5 and 4.5 m along the row.
    floor = {"halls": {"racks_per_row": 4, "rack_pitch": "2 m"}}
    items = describe(load_cluster(racks=4, settings=SMALL | floor), PRICES).materials.items
    assert {item.part: item.count for item in items if item.kind == "cable"} == {
        "nic copper cables, 2 m": 16,
        "leaf-spine active copper cables, 7 m": 4,
        "leaf-spine fibres, 8 to 11 m": 12,
    }


def test_the_bills_of_a_cluster_that_grows_by_hand():
    result = planned({"cluster": SMALL, "job": [EXCHANGE]}, phases=[4, 8], time="1 s")
    grows, grown, early, late = result.at_each
    each_gpu = 100 + (1 + 5) + (1 + 15) + 4 * 10  # a NIC, two fibres and their optics
    # 4 leaves have 2 cables to each of 2 spines. 8 have one to each of 4, so half of the first uplinks move.
    assert (grows["cost"], grown["cables_moved"]) == (6 * 1000 + 16 * each_gpu, 8)
    assert grown["cost"] == 12 * 1000 + 32 * each_gpu + 8 * 2 and grown["stranded"] is None
    assert grown["spend"] == grown["total_cost"] - grows["total_cost"] and "6 switches" in grown["bought"]
    assert (early["cost"], late["cables_moved"]) == (8 * 1000 + 16 * each_gpu, 0)
    assert late["cost"] == 12 * 1000 + 32 * each_gpu
    assert result.chosen["growth"] == "grow as you go"
    assert result.chosen["score"] == approx(grows["spend"] + grown["spend"] / 1.1)
    undiscounted = planned({"cluster": SMALL, "job": [EXCHANGE]}, phases=[4, 8], time="1 s", discount=0)
    assert undiscounted.chosen["growth"] == "final spine now"


def test_parts_with_no_place_later_are_stranded_and_still_paid_for():
    # One switch between two racks takes active copper. With a leaf in each rack, plain copper does.
    cluster = SMALL | {
        "halls": {"racks_per_row": 8, "rack_pitch": "8 m"},
    }
    first, last = planned({"cluster": cluster, "job": [EXCHANGE]}, phases=[2, 4], growth="as-you-go").at_each
    fresh = describe(load_cluster(racks=4, settings=cluster), PRICES).materials
    assert "8 nic active copper cables" in first["bought"] and "nic active copper cables" in last["stranded"]
    assert last["cost"] == approx(fresh.cost + last["stranded_cost"] + 2 * last["cables_moved"])


def test_building_the_final_spine_first_moves_and_strands_nothing():
    cluster = {"rack.gpus": 8, "scale_out.switch_ports": 16, "halls": {"count": 2, "racks_per_row": 3}}
    rows = planned({"cluster": cluster, "job": [EXCHANGE]}, phases=[2, 10, 24], growth="final-spine").at_each
    assert [(row["cables_moved"], row["stranded"]) for row in rows] == [(0, None)] * 3


def test_the_cost_of_tokens_by_hand():
    study = {"cluster": SMALL | {"racks": 2}, "job": [TRAIN], "prices": PRICES, "training_tokens": "1B"}
    [row] = sweep(study, workers=1)
    owned = row["total_cost"] + row["total_power_w"] / 1000 * 1.5 * 10_000 * 0.1
    assert row["ownership_cost"] == approx(owned)
    assert row["cost_per_million_tokens"] == approx(owned / (10_000 * 3600 * row["tokens_per_s"]) * 1e6)
    assert row["tokens_per_joule"] == approx(row["tokens_per_s"] / row["total_power_w"])
    assert row["training_days"] == approx(1e9 / row["tokens_per_s"] / 86_400)
    assert row["training_cost"] == approx(1000 * row["cost_per_million_tokens"])
    del study["training_tokens"]
    assert run(study).jobs[0].figures["cost_per_million_tokens"] == approx(row["cost_per_million_tokens"])
    [both] = sweep(study | {"job": [TRAIN | {"ranks": "0-3"}, TRAIN | {"ranks": "4-7"}]}, workers=1)
    assert both["job0.tokens_per_joule"] == approx(both["job0.tokens_per_s"] / (both["total_power_w"] / 2))


def test_a_cheaper_network_that_idles_the_gpus_loses():
    study = {
        "cluster": SMALL | {"racks": 4},
        "job": [TRAIN],
        "vary": {"scale_out.oversubscription": ["1:1", "7:1"]},
    }
    assert planned(study, time="1 h").chosen["scale_out.oversubscription"] == "7:1"
    for figure in ("cost_per_million_tokens", "tokens_per_joule", "tokens_per_s"):
        assert planned(study, rank_by=figure).chosen["scale_out.oversubscription"] == "1:1"


def test_a_plan_finds_the_most_racks_within_a_limit():
    study = {"cluster": SMALL, "job": [TRAIN], "vary": {NICS: [1, 3]}}
    for row in planned(study, racks="most", total_power="30 kW").designs:
        within, beyond = (
            describe(load_cluster(racks=row["racks"] + more, settings=SMALL | {NICS: row[NICS]}), PRICES)
            for more in (0, 1)
        )
        assert within.materials.total_power_w <= 30e3 < beyond.materials.total_power_w and row["meets"]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_the_choice_meets_every_limit_and_target_when_run_again_alone(seed):
    rng = np.random.default_rng(seed)
    vary = {
        NICS: [1, 2],
        "scale_out.oversubscription": ["1:1", "3:1"],
        "scale_out.striping": ["even", "packed"],
    }
    sizes, phases = rng.permutation(["1 GB", "2 GB"]).tolist(), [2, int(rng.integers(4, 8))]
    limit_s, cap_w = rng.uniform(0.02, 0.06), rng.uniform(1.45, 2.2) * 4000 * phases[1]
    study = {"cluster": SMALL, "job": [EXCHANGE], "vary": vary | {"size": sizes}}
    result = planned(study, phases=phases, time=f"{limit_s} s", total_power=f"{cap_w} W")
    for design in result.designs:
        settings = SMALL | {key: design[key] for key in (*vary, "scale_out.built_for_racks") if design[key]}
        clusters = [load_cluster(racks=racks, settings=settings) for racks in phases]
        jobs = [{"steps": [{"collective": "all-to-all", "size": size}]} for size in sizes]
        time_s = max(run({"job": [job]}, cluster=own).jobs[0].time_s for job in jobs for own in clusters)
        power_w = max(describe(own, PRICES).materials.total_power_w for own in clusters)
        assert design["meets"] == (time_s <= limit_s and power_w <= cap_w)
    assert result.chosen["meets"]


def test_each_systems_figures_move_alone_and_the_choice_flips_where_the_rates_cross(tmp_path):
    # A transfer's time follows one efficiency. The cheaper system meets the target only from 0.7 of it.
    for name in ("cheap", "dear"):
        (tmp_path / f"{name}.toml").write_text(
            "rack.gpus = 2\nscale_up = { switches = 1, links_per_switch = 1, link_rate = '100 GB/s', "
            f"efficiency = {{ value = 0.8, range = [{0.5 if name == 'cheap' else 0.75}, 0.9] }} }}"
        )
    study = {
        "job": [{"steps": [{"collective": "send-recv", "size": "7 GB"}]}],
        "vary": {"topology": [str(tmp_path / f"{name}.toml") for name in ("cheap", "dear")]},
        "prices": PRICES | {"systems": {"cheap": {"price": 1, "power": "1 W"}}},
    }
    result = planned(study, time="100 ms", contenders=2)
    own, other = sorted(result.sensitivity, key=lambda row: row["system"])
    assert not result.survives and (own["choice_at_low"], other["choice_at_low"]) == (1, 0)
    assert own["flips_at_low"] == approx(0.7, abs=0.002)
    # 0.7 is 28.4% of the way to 0.5 in logarithms, and a triangular draw goes further with chance 0.716^2 /
    # 2.
    assert {row["number"]: row["share"] for row in result.wins} == approx({0: 0.744, 1: 0.256}, abs=0.05)
    assert result.wins == planned(study, time="100 ms", contenders=2).wins


@pytest.mark.slow
def test_a_job_that_searches_is_as_fast_as_a_full_search_and_keeps_its_layout_after_a_failure():
    job = {"train": {"model": "llama-3.1-70b", "global_batch": 16, "search": True}}
    cluster = load_cluster(racks=2, settings={"rack.gpus": 8})
    [best] = search_layouts(cluster, "llama-3.1-70b", global_batch=16, top=1).layouts
    assert run({"job": [job]}, cluster=cluster).jobs[0].time_s == approx(best.step_time_s, rel=0.02)
    [row] = planned({"cluster": {"racks": 2, "rack.gpus": 8}, "job": [job]}, survive=["plane0/leaf0"]).at_each
    assert f"TP {best.tp}" in row["layout"] and row["time_s"] >= 0.98 * best.step_time_s


def test_run_takes_a_studys_options_keeps_its_title_and_writes_the_cables(cli, written, tmp_path):
    path = written(
        {"title": "Mine", "cluster": SMALL, "job": [EXCHANGE], "plan": {"phases": [2, 4], "contenders": 0}}
    )
    out = cli("run", path, "--workers", 1, "--set", f"{NICS}=2", "--out", "out").out
    assert out.startswith("Mine (changed: scale_out.nics_per_gpu=2)")
    with (tmp_path / "out" / "cables-4-racks.csv").open() as file:
        assert len(list(csv.DictReader(file))) == 2 * (16 + 16)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"phases": [4, 4]}, "more than the last"),
        ({"racks": "most"}, "needs a limit"),
        ({"discount": 0.2}, "Give `phases` too"),
        ({"rank_by": "tokens_per_joule"}, "takes a model's job"),
        ({"rank_by": "training_days"}, "needs training_tokens"),
    ],
)
def test_a_plan_that_makes_no_sense_is_refused(table, message):
    with pytest.raises(InputError, match=message):
        planned({"job": [EXCHANGE]}, **table)


def test_a_quote_for_one_system_leaves_the_others_as_shipped():
    study = {"job": [EXCHANGE], "vary": {"topology": ["helios", "gb300-nvl72"]}}
    quote = {"systems": {"helios": {"price": 1, "power": "1 kW"}}}
    before, after = (sweep(study, prices=prices, workers=1) for prices in (None, quote))
    assert after[0]["total_cost"] < before[0]["total_cost"]
    assert after[1]["total_cost"] == before[1]["total_cost"]


@pytest.mark.parametrize("systems", [["helios", "gb300-nvl72"], ["gb300-nvl72", "helios"]])
def test_the_most_racks_fit_at_every_value_across(systems):
    table = {"racks": "most", "total_power": "1 MW", "across": ["topology"], "contenders": 0}
    table |= {"rank_by": "total_cost"}
    chosen = plan({"job": [EXCHANGE], "vary": {"topology": systems}, "plan": table}, workers=1).chosen
    assert chosen["racks"] == 3  # A Helios rack draws about 250 kW.


@pytest.mark.slow
def test_with_the_final_spine_no_cable_moves_or_changes_port(cli, tmp_path):
    text = """
    cluster = { scale_out.nics_per_gpu = 1, halls.count = %d }
    job = [{ steps = [{ collective = "all-reduce", size = "1 GB" }] }]
    plan = { phases = [2, 4, 16], growth = "final-spine", contenders = 0 }
    """
    for halls in (2, 1):
        (tmp_path / "grow.toml").write_text(text % halls)
        phases = cli("plan", "grow.toml", "--out", f"out{halls}", "--format", "json").json["at_each"]
        assert [row["cables_moved"] for row in phases] == [0, 0, 0]
    first, last = ((tmp_path / f"out1/cables-{n}-racks.csv").read_text().splitlines() for n in (2, 16))
    assert set(first) < set(last)
