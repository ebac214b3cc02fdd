"""Each shipped study shows what its `finding` says, at the points of its grid that the finding names."""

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
EXPERTS_IN_A_RACK = {"tp": 1, "pp": 2, "cp": 1, "ep": 8}
EXPERTS_ACROSS_RACKS = {"tp": 1, "pp": 4, "cp": 1, "interleave": 8, "micro_batch": 2}


def narrowed(name, places, **cluster):
    """Return a shipped study with some axes cut down to the values at these places."""
    study = read_toml(shipped.find("scenarios", name))
    study["cluster"] = study.get("cluster", {}) | cluster
    for key, kept in places.items():
        study["vary"][key] = [study["vary"][key][place] for place in kept]
    return study


def times_s(name, places, software="today", **layout):
    """Time some cases. With the layout that the study's search finds, the test need not search."""
    study = narrowed(name, places, software=software)
    study["job"][0]["train"] |= layout
    rows = sweep(study, workers=1)
    assert all(row["status"] == "ok" for row in rows)
    return [row["time_s"] for row in rows]


def planned(study):
    """Plan without testing the choice against the assumptions, which takes most of the time."""
    return plan(study | {"plan": study["plan"] | {"contenders": 0}}, workers=1)


@pytest.mark.slow
def test_one_nic_is_enough_until_experts_must_span_racks():
    one_s, three_s = times_s("nics-per-gpu", {NICS: [0, 2], "workload": [1]}, **EXPERTS_IN_A_RACK)
    assert three_s < one_s < 1.05 * three_s
    one_s, three_s = times_s("nics-per-gpu", {NICS: [0, 2], "workload": [2]}, **EXPERTS_ACROSS_RACKS)
    assert 1 + 1 / 6 < one_s / three_s < 1 + 1 / 4
    # The search must find as good a layout, though in most of them some groups of 128 lie badly in racks.
    [two_s] = times_s("nics-per-gpu", {NICS: [1], "workload": [2]})
    assert three_s < two_s < 1.05 * three_s


@pytest.mark.slow
def test_thin_spines_cost_nothing_on_rails_and_on_a_fat_tree_most_to_experts_across_racks():
    def slowdown(design, ratio, workload, layout):
        places = {RATIO: [0, ratio], DESIGN: [design], "workload": [workload]}
        whole_s, thin_s = times_s("oversubscription", places, **layout)
        return thin_s / whole_s

    assert slowdown(0, 4, 2, EXPERTS_ACROSS_RACKS) == approx(1, abs=0.01)  # rails at 15:1
    in_a_rack = slowdown(1, 3, 1, {"tp": 1, "pp": 1, "cp": 1, "ep": 16})  # a fat tree at 7:1
    assert 1 < in_a_rack < 1 + 1 / 8 and slowdown(1, 3, 2, EXPERTS_ACROSS_RACKS) > 1.5


def test_rail_only_halves_the_cost_and_slows_only_uneven_traffic_with_todays_software():
    rows = sweep(narrowed("rail-only", {"workload": [2, 4]}), workers=1)
    even, even_tuned, uneven, uneven_tuned = (
        only["time_s"] / full["time_s"] for full, only in zip(rows[:4], rows[4:], strict=True)
    )
    assert [even, even_tuned, uneven_tuned] == approx([1] * 3, abs=0.02)
    # A relay serves each of its rack's senders that drew its rail. Of 1,152 relays with one such sender on
    # average, 22 expect four or more, and only 0.1 seven or more.
    assert 3.9 < uneven < 6
    # A GPU's port needs one switch port and two optics, instead of three and four. Its NIC stays.
    port, optic, nic = 180_000 / 128, 1000, 2000
    share = (port + 2 * optic + nic) / (3 * port + 4 * optic + nic)
    assert rows[4]["cost"] / rows[0]["cost"] == approx(share, rel=0.05)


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
    helios, mi355x, rubin = times_s("helios-vs-rivals", {"workload": [0]}, tp=8, pp=2, cp=1, interleave=1)
    # Their peaks in BF16 are 5.03, 2.5 and 4 PFLOP/s.
    assert (mi355x / helios, rubin / helios) == approx((5.03 / 2.5, 5.03 / 4), rel=0.1)
    deepseek = {"workload": [1], "system": [0]}
    [today_s] = times_s("helios-vs-rivals", deepseek, tp=1, pp=1, cp=1, ep=16)
    [tuned_s] = times_s("helios-vs-rivals", deepseek, "tuned", tp=1, pp=1, cp=1, ep=2)
    assert 1 + 1 / 5 < today_s / tuned_s < 1 + 1 / 3


@pytest.mark.slow
def test_thin_rails_give_cheaper_tokens_than_a_thin_tree_of_the_same_price():
    study = narrowed("network-worth", {NICS: [0]})
    study["job"][0]["train"] |= EXPERTS_IN_A_RACK
    whole, thin, tree = planned(study).designs
    assert thin["score"] < whole["score"] < tree["score"] / 2
    assert tree["cost"] == approx(thin["cost"], rel=0.1)


@pytest.mark.slow
def test_distance_between_halls_shows_in_the_price_and_not_in_the_time():
    study = narrowed("two-halls", {"halls.distance": [0, 2], "halls.oversubscription": [0, 1, 3]})
    study["job"][0]["train"] |= {"tp": 4, "pp": 1, "cp": 1, "zero": 2, "micro_batch": 4}
    near, _, starved, far, far_and_thin, _ = sweep(study, workers=1)
    assert far_and_thin["time_s"] == approx(near["time_s"], rel=0.02) and far["cost"] > 4 * near["cost"]
    assert starved["time_s"] > 1.2 * near["time_s"]


@pytest.mark.slow
def test_the_final_spine_moves_no_cable_and_costs_half_at_once():
    study = narrowed("growth", {"scale_out.striping": [1]})
    rows = planned(study).at_each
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
    study["job"][0]["train"] |= {"pp": 1, "zero": 2}  # Without a pipeline, a step is far cheaper to simulate.
    none, racks, gpus = resilience(
        study | {"resilience": study["resilience"] | {"trials": 1}}, workers=1
    ).rows
    assert none["waiting_share"] > 0.5 and racks["cost_per_million_tokens"] < gpus["cost_per_million_tokens"]


@pytest.mark.slow
def test_one_nic_serves_as_much_as_three_and_helios_leads_by_about_its_fp8_peak():
    study = narrowed("serving-tradeoff", {"system": [0, 2, 3], "max_time_per_token": [3], "model": [1]})
    three, one, gb300 = (row["tokens_per_s"] for row in sweep(study, workers=1))
    assert one == approx(three, rel=0.01) and one / gb300 == approx(20.13 / 5, rel=0.15)


@pytest.mark.slow
def test_a_dead_nic_costs_its_share_of_a_gpus_nics_today_and_of_a_racks_when_tuned():
    study = narrowed("failures", {}) | {"resilience": {"trials": 1, "singles": ["rack0/gpu0/nic0"]}}
    one, three, one_tuned, three_tuned = (row["slowdown"] for row in resilience(study, workers=1).singles)
    # A neighbour carries two GPUs' bytes, or two NICs those of three. The latency does not grow.
    assert 1.75 < one < 2 and 1.25 < three < 3 / 2
    assert (one_tuned, three_tuned) == approx((72 / 71, 216 / 215), abs=0.005)


@pytest.mark.slow
@pytest.mark.parametrize(("software", "ratio"), [("today", "2:1"), ("tuned", "7:1")])
def test_the_cheapest_network_has_two_nics_and_only_tuned_software_bears_thin_spines(software, ratio):
    study = narrowed("cheapest-network", {DESIGN: [0], NICS: [0, 1], RATIO: [1, 3]}, software=software)
    chosen = planned(study).chosen
    assert (chosen[NICS], chosen[RATIO]) == (2, ratio)


@pytest.mark.slow
def test_only_the_smallest_network_keeps_a_campus_of_helios_under_its_power_and_it_wins():
    study = narrowed("campus", {"system": [0, 2]})
    study["job"] = [study["job"][1] | {"ranks": 72}]  # One rack serves, and bears its share of the cluster.
    study["plan"]["phases"] = [16, 256]
    del study["training_tokens"]
    result = planned(study)
    chosen = result.chosen
    assert (chosen["system"], chosen[RATIO], chosen["growth"]) == ("Helios, 1 NIC", "3:1", "grow as you go")
    assert {(row["system"], row[RATIO]) for row in result.designs if not row["meets"]} == {
        ("Helios, 1 NIC", "1:1")
    }
