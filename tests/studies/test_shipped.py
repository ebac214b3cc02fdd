"""Each shipped study shows what its `finding` says, at the points of its grid that the finding names."""

import re
import tomllib
from pathlib import Path

import pytest
from pytest import approx

from rackfabric import plan, resilience, sweep
from rackfabric.base.files import shipped
from rackfabric.base.files.toml import read_toml
from rackfabric.cost.materials import bill_for, count_parts
from rackfabric.questions.scenario.source import read_scenario
from rackfabric.studies.grid import grid
from rackfabric.studies.study import Study

NICS, RATIO, DESIGN = (f"scale_out.{key}" for key in ("nics_per_gpu", "oversubscription", "design"))


def narrowed(name, places):
    """Return a shipped study with some axes cut down to the values at these places."""
    study = read_toml(shipped.find("scenarios", name))
    for key, kept in places.items():
        study["vary"][key] = [study["vary"][key][place] for place in kept]
    return study


def times_s(name, places):
    rows = sweep(narrowed(name, places), workers=1)
    assert all(row.get("fits") is not False for row in rows)
    return [row["time_s"] for row in rows]


def with_layout(name, places, **layout):
    """Hold the layout that the study's search finds, so that the test need not search."""
    study = narrowed(name, places)
    study["job"][0]["train"] |= layout
    return [row["time_s"] for row in sweep(study, workers=1)]


@pytest.mark.slow
def test_one_nic_is_enough_until_experts_must_span_racks():
    one_s, three_s = times_s("nics-per-gpu", {NICS: [0, 2], "workload": [0]})
    assert one_s == approx(three_s, rel=0.01)
    one_s, two_s, three_s = with_layout("nics-per-gpu", {"workload": [2]}, tp=1, pp=1, cp=1)
    assert (one_s / three_s, two_s / three_s) == approx((1.4, 1.1), abs=0.03)


@pytest.mark.slow
def test_the_oversubscription_that_each_job_bears():
    tree = {RATIO: [0, 1, 3], DESIGN: [1]}
    whole_s, _, thin_s = with_layout("oversubscription", tree | {"workload": [1]}, tp=1, pp=1, cp=1, ep=2)
    assert thin_s == approx(whole_s, rel=0.01)
    whole_s, halved_s, thin_s = with_layout("oversubscription", tree | {"workload": [2]}, tp=1, pp=1, cp=1)
    assert halved_s / whole_s == approx(1.2, abs=0.03) and thin_s / whole_s > 2
    rails = {RATIO: [0, 4], DESIGN: [0], "workload": [2]}
    whole_s, thin_s = with_layout("oversubscription", rails, tp=1, pp=1, cp=1)
    assert thin_s / whole_s < 1.03


def test_rail_only_halves_the_cost_and_only_uneven_traffic_without_balancing_pays():
    rows = sweep(narrowed("rail-only", {"workload": [2, 4]}), workers=1)
    *same, uneven = (b["time_s"] / a["time_s"] for a, b in zip(rows[:4], rows[4:], strict=True))
    assert same == approx([1] * 3, abs=0.02) and uneven > 3
    assert rows[4]["cost"] / rows[0]["cost"] == approx(0.5, abs=0.05)


@pytest.mark.parametrize(("switches", "radix"), [(0, 64), (1, 128), (2, 256)])
def test_two_tiers_end_at_half_the_square_of_the_radix(switches, radix):
    racks = radix**2 // 2 // 72  # 28, 113 and 455
    table = narrowed("third-tier", {"switches": [switches]})
    assert {racks, racks + 1} <= set(table["vary"]["racks"])
    study = Study(read_scenario(table | {"vary": table["vary"] | {"racks": [racks, racks + 1]}}))
    two, three = (count_parts(study.at(point).build_cluster()) for point in grid(study.axes))
    each = [bill_for(parts, study.prices).cost / parts.gpus for parts in (two, three)]
    assert (two.tiers, three.tiers) == (2, 3) and each[1] > 1.5 * each[0]


@pytest.mark.slow
def test_helios_leads_by_about_its_peak_rate():
    helios, mi355x, rubin = with_layout(
        "helios-vs-rivals", {"workload": [0], "library.software": [1]}, pp=1, cp=1
    )
    assert rubin / helios == approx(5.03 / 4, abs=0.1) and mi355x / helios > 2


@pytest.mark.slow
def test_thin_rails_give_cheaper_tokens_than_a_thin_tree_of_the_same_price():
    study = narrowed("network-worth", {NICS: [0]})
    study["job"][0]["train"] |= {"tp": 1, "pp": 1, "cp": 1, "ep": 4}
    whole, thin, tree = plan(study, workers=1).designs
    assert thin["score"] < whole["score"] < tree["score"] / 2 and tree["cost"] == approx(
        thin["cost"], rel=0.1
    )


@pytest.mark.slow
def test_distance_between_halls_shows_in_the_price_and_not_in_the_time():
    study = narrowed("two-halls", {"halls.distance": [0, 2], "halls.oversubscription": [0, 2]})
    study["job"][0]["train"] |= {"tp": 2, "pp": 1, "cp": 1}
    near, _, far, far_and_thin = sweep(study, workers=1)
    assert far_and_thin["time_s"] == approx(near["time_s"], rel=0.005) and far["cost"] > 4 * near["cost"]


@pytest.mark.slow
def test_the_final_spine_moves_no_cable_and_costs_half_at_once():
    study = narrowed("growth", {"scale_out.striping": [1]})
    rows = plan(study | {"plan": study["plan"] | {"contenders": 0}}, workers=1).at_each
    assert sum(row["cables_moved"] for row in rows[:3]) == approx(6000, rel=0.05)
    assert not any(row["cables_moved"] for row in rows[3:]) and not any(row["stranded"] for row in rows)
    assert rows[3]["cost"] / rows[5]["cost"] == approx(0.5, abs=0.03)


@pytest.mark.slow
def test_segments_keep_a_clouds_tenants_fast_on_the_thinnest_network():
    study = narrowed("gpu-cloud", {"network": [0], "use": [0, 1]})
    study["queue"]["duration"], study["plan"] = "8 h", {"across": [], "slowdown_p99": 1.2}
    result = plan(study, workers=1)
    blocks, segments = result.at_each  # So few jobs span racks here that the p99 falls short of the worst.
    assert blocks["slowdown_max"] > 2 and segments["slowdown_p99"] < 1.1 and result.chosen["segment"] == 64


@pytest.mark.slow
def test_a_few_spare_racks_beat_spare_gpus_in_every_rack():
    study = narrowed("spares", {"use": [0, 2, 3]})
    none, racks, gpus = resilience(
        study | {"resilience": study["resilience"] | {"trials": 1}}, workers=1
    ).rows
    assert none["waiting_share"] > 0.5 and racks["cost_per_million_tokens"] < gpus["cost_per_million_tokens"]


@pytest.mark.slow
def test_one_nic_serves_as_much_as_three_and_helios_leads_by_about_its_fp8_peak():
    study = narrowed("serving-tradeoff", {"system": [0, 2, 3], "max_time_per_token": [3], "model": [1]})
    three, one, gb300 = (row["tokens_per_s"] for row in sweep(study, workers=1))
    assert one == approx(three, rel=0.01) and one / gb300 == approx(20.13 / 5, rel=0.15)


def test_a_dead_nic_costs_its_share_of_the_racks_nics_and_a_leaf_four_times_that():
    singles = ["rack0/gpu0/nic0", "plane0/leaf0"]  # A leaf has four NICs of each rack.
    study = narrowed("failures", {}) | {"resilience": {"trials": 1, "singles": singles}}
    slowdowns = [row["slowdown"] for row in resilience(study, workers=1).singles]
    assert slowdowns == approx(
        [nics / (nics - dead) for nics in (72, 144, 216) for dead in (4, 1)], abs=0.002
    )


@pytest.mark.slow
def test_the_cheapest_network_has_two_nics_and_the_thinnest_spines():
    study = narrowed("cheapest-network", {DESIGN: [0], NICS: [0, 1], RATIO: [0, 2, 3]})
    chosen = plan(study | {"plan": study["plan"] | {"contenders": 0}}, workers=1).chosen
    assert (chosen[NICS], chosen[RATIO]) == (2, "7:1")


@pytest.mark.slow
def test_the_manuals_examples_make_one_study_that_runs():
    text = (Path(__file__).parents[2] / "docs" / "studies.md").read_text(encoding="utf-8")
    study = tomllib.loads("\n".join(re.findall(r"```toml\n(.*?)```", text, re.DOTALL)))
    study["plan"]["contenders"], study["resilience"] = 0, study["resilience"] | {"trials": 2, "singles": []}
    small = {"racks": 2, "rack.gpus": 4}
    assert (
        len(sweep(study, cluster=small, workers=1))
        == len(resilience(study, cluster=small, workers=1).rows)
        == 12
    )
    assert len(plan(study, cluster=small, workers=1).designs) == 6
    exec(re.findall(r"```python\n(.*?)```", text, re.DOTALL)[0], {})
