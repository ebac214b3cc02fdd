"""Packed spines, halls and the floor plan, against hand arithmetic."""

from collections import Counter

import numpy as np
import pytest
from pytest import approx

from rackfabric import InputError, Job, bench, describe, load_cluster, simulate, train
from rackfabric.cost.prices import read_prices
from rackfabric.cost.tables import cable_columns
from rackfabric.jobs.placement import gpus_alone

HALLS = {"halls.count": 2, "halls.oversubscription": "8:1"}
PACKED = {"scale_out.striping": "packed"}


def test_64_racks_need_108_packed_spines_and_192_even_ones():
    # In each of 3 planes, 72 leaves have 64 uplinks, which fill 36 spines of 128 ports.
    even, packed = (describe(load_cluster(racks=64, settings=own)) for own in ({}, PACKED))
    assert (even.switches["spine"], packed.switches["spine"]) == (192, 108)
    assert even.materials.cost - packed.materials.cost == 84 * 180_000


def test_two_packed_leaves_share_only_the_cables_that_meet_at_a_spine():
    # 5 leaves have 4 uplinks each, to 3 spines: the first has 2, 1 and 1 cables, and the second 1, 2 and 1.
    small = {
        "rack.gpus": 4,
        "scale_out.switch_ports": 8,
        "scale_out.nics_per_gpu": 1,
        "routing.relay": "needed",
    }
    cluster = load_cluster(racks=5, ideal=True, settings=small | PACKED | {"scale_out.design": "fat-tree"})
    job = Job(groups={"twins": {"size": 2, "stride": 4}}, ranks="0-7")
    job.collective("send-recv", "3 GB", group="twins")
    assert simulate(cluster, [job]).jobs[0].time_s == approx(4 * 3e9 / 300e9)


@pytest.mark.parametrize(("racks", "ratio"), [(8, 8), (16, 4), (256, 8)])
def test_half_of_an_all_to_all_crosses_at_the_halls_rate(racks, ratio):
    cluster = load_cluster(racks=racks, ideal=True, settings=HALLS | {"halls.oversubscription": ratio})
    [result] = bench(cluster, "all-to-all", "1 GB", algorithm="direct")
    assert result.time_s == approx(0.5e9 / (300e9 / ratio))  # 13.33 ms at 8:1
    assert result.bottleneck.startswith("between-halls")


def test_an_all_reduce_crosses_once_each_way_and_a_ring_twice():
    thin = HALLS | {"halls.oversubscription": "96:1"}  # 900 GB/s between halls of 4 racks
    cluster = load_cluster(racks=8, ideal=True, settings=thin)
    best, ring = (bench(cluster, "all-reduce", "9 GB", algorithm=name)[0].time_s for name in ("auto", "ring"))
    assert (best, ring) == approx((0.010, 0.020), rel=0.005)


@pytest.mark.parametrize(
    ("collective", "algorithm", "crossings"), [("all-to-all", "direct", 1), ("all-reduce", "ring", 4)]
)
def test_only_the_steps_that_cross_pay_for_the_distance(collective, algorithm, crossings):
    near_s, far_s = (
        bench(
            load_cluster(racks=8, software="tuned", settings=HALLS | {"halls.distance": km}),
            collective,
            "1 kB",
            algorithm=algorithm,
        )[0].time_s
        for km in ("1 km", "11 km")
    )
    assert far_s - near_s == approx(crossings * 10_000 * 4.9e-9, rel=1e-3)


def test_groups_stay_inside_a_hall_and_a_job_that_fits_one_takes_one():
    cluster = load_cluster(racks=6, settings=HALLS)
    assert not np.ptp(cluster.hall[gpus_alone(cluster, 256, "aligned", (128,))].reshape(2, 128), axis=1).any()
    assert not np.ptp(cluster.hall[gpus_alone(cluster, 200, "aligned", (8,))])
    assert "spans halls" in " ".join(
        train(cluster, "deepseek-v3", ep=16).warnings
    )  # 216 GPUs are 13.5 groups


@pytest.mark.parametrize("seed", range(25))
def test_every_port_is_used_once_and_no_switch_has_too_many(seed):
    rng = np.random.default_rng(seed)
    halls, ports, lanes = (int(rng.choice(own)) for own in ([1, 2, 3], [16, 32], [1, 2]))
    racks = halls * int(rng.integers(1, 14))
    settings = {
        "rack.gpus": 8,
        "scale_out.switch_ports": ports,
        "scale_out.breakout": lanes,
        "scale_out.nics_per_gpu": int(rng.integers(1, 3)),
        "scale_out.design": str(rng.choice(["fat-tree", "rail-optimized"])),
        "scale_out.striping": str(rng.choice(["even", "packed"])),
        "scale_out.oversubscription": str(rng.choice(["1:1", "3:1", "1:1,2:1"])),
        "scale_out.built_for_racks": racks * int(rng.integers(1, 3)),
        "halls": {"count": halls, "racks_per_row": 4} | ({"oversubscription": 6} if halls > 1 else {}),
    }
    cluster = load_cluster(racks=racks, settings=settings)
    columns = cable_columns(cluster, read_prices())
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    ends = Counter((row[end], row[f"{end}_port"]) for row in rows for end in ("from", "to"))
    assert max(ends.values()) == 1 and max(Counter(device for device, _ in ends).values()) <= ports * lanes
    edges = [(a, b) for a, b, tier in cluster.graph.edges(data="tier") if tier != "scale-up"]
    assert Counter(map(frozenset, edges)) == Counter(frozenset((r["from"], r["to"])) for r in rows + rows)
    assert len(cluster.find_parts(rows[-1]["name"])) == 1
    assert bench(cluster, "all-to-all", "1 GB")[0].time_s > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"halls.count": 3}, "do not make 3 equal halls"),
        ({"halls.distance": "2 km"}, "no meaning when halls.count is 1"),
        ({"halls.count": 2, "scale_out.design": "rail-only"}, "only one hall"),
        ({"halls.rack_pitch": "1 m"}, "Set halls.racks_per_row too"),
        ({"scale_out.built_for_racks": 2}, "at least its 4 racks"),
    ],
)
def test_layouts_that_cannot_be_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        load_cluster(racks=4, settings=settings)


def test_the_answer_says_why_a_thinner_link_between_halls_can_be_faster():
    def step(ratio, protocols=""):
        # At this cost of a step, the protocols nearly tie, so the link between the halls decides.
        library = {"nccl_proto": protocols, "network_ring_step": "1.1 us"}
        settings = {"scale_out.nics_per_gpu": 1, "library": library}
        cluster = load_cluster(
            "helios", 16, settings=settings | {"halls": {"count": 2, "oversubscription": ratio}}
        )
        layout = {"tp": 4, "pp": 1, "cp": 1, "zero": 2, "micro_batch": 4, "global_batch": 1152}
        result = train(cluster, "llama-3.1-405b", precision="fp8", all_plots=False, **layout)
        return result.step_time_s, any("as if it ran alone" in note for note in result.answer.notes)

    (full_s, is_noted), (thin_s, _) = step("1:1"), step("8:1")
    assert thin_s < full_s and is_noted
    # The note names the true cause: without the low-latency protocol, more fibre is no slower.
    without_s, is_noted = step("1:1", "^LL")
    assert without_s <= thin_s and not is_noted
