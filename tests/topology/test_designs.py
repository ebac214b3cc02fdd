"""Generated wiring: its counts, its ports and ratios, and what it says when it cannot be built."""

import re
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from rackfabric.base import limits
from rackfabric.base.errors import InputError
from rackfabric.routing.router import Router
from rackfabric.topology.clos import clos_cables, tier_count
from rackfabric.topology.clos_sizing import size_plane
from rackfabric.topology.cluster import load_cluster
from rackfabric.topology.dragonfly import size_dragonfly
from rackfabric.topology.wiring import GROUP_GLOBAL, GROUP_LOCAL, LEAF_SPINE, NIC, SPINE_CORE, TIERS
from random_clusters import DESIGNS, helios, pick, random_design, random_settings


def test_a_helios_rack_has_its_published_parts_and_rates():
    cluster = load_cluster()
    graph = cluster.graph
    assert Counter(role for _, role in graph.nodes(data="role")) == {"gpu": 72, "switch": 12, "leaf": 3}
    assert all(graph.number_of_edges("rack0/gpu5", f"rack0/switch{i}") == 3 for i in range(12))
    sent = Counter()
    for source, _, data in graph.edges(data=True):
        sent[data["tier"]] += data["bytes_per_s"] * (graph.nodes[source]["kind"] == "gpu")
    assert sent == pytest.approx({"scale-up": 129.6e12, "nic": 21.6e12})
    assert cluster.gpus * cluster.settings.gpu.hbm_capacity == pytest.approx(31.104e12)


def ports(wiring):
    """Return nodes x tiers of the links that leave each node."""
    count = np.zeros((wiring.node_count, len(TIERS)), int)
    np.add.at(count, (wiring.bundles.source, wiring.bundles.tier), wiring.bundles.link_count)
    return count


@pytest.mark.parametrize("design", DESIGNS)
def test_random_designs_keep_to_their_ports_ratios_and_tiers(design):
    rng, tiers = np.random.default_rng(1), set()
    for _ in range(60):
        cluster = random_design(rng, design)
        wiring, out, rack = cluster.wiring, cluster.settings.scale_out, cluster.settings.rack
        used, links, bundles = ports(wiring), wiring.links, wiring.bundles
        assert (bundles.source[links.bundle] == bundles.target[links.bundle[links.reverse]]).all()
        assert (links.reverse[links.reverse] == np.arange(len(links.reverse))).all()
        assert used[: cluster.gpus, NIC] * links.rate_bytes_per_s.whole()[-1] == pytest.approx(
            out.nics_per_gpu * 100e9
        )
        assert used[wiring.role("leaf").first :].sum(axis=1).max() <= out.switch_ports * out.ports_per_nic
        tiers.add(tier_count(wiring.scale_out))
        assert out.tiers in (None, tier_count(wiring.scale_out))

        if rack.populated is None:
            size = cluster.racks, rack.gpus
            if design == "dragonfly":
                cables = size_dragonfly(out, *size).cables
            else:
                halls = cluster.settings.halls
                cables = clos_cables(out, halls, size_plane(out, halls, *size), rack.gpus)
            assert 1 <= (2 * cables * out.plane_count + 1) / (used[:, LEAF_SPINE:].sum() + 1) < 2
        ratios = (*out.oversubscription, 1)
        for role, down, up, ratio in (
            ("leaf", NIC, LEAF_SPINE, ratios[0]),
            ("spine", LEAF_SPINE, SPINE_CORE, ratios[1]),
        ):
            on_one_switch = design == "rail-only" and cluster.racks * out.ports_per_plane <= out.radix
            exempt = design == "dragonfly" or (on_one_switch and role == "leaf")
            assert exempt or ratio == 1 or used[:, up].any(), "a ratio was ignored"
            if used[:, up].any():
                own = used[wiring.role(role).first :][: len(wiring.role(role))]
                # Never worse than asked, and at the fullest switch no better than whole cables force.
                assert (own[:, down] <= own[:, up] * ratio + 1e-9).all()
                assert rack.populated or (own[:, down] > (own[:, up] - 1) * ratio).any()
    assert tiers == ({1} if design == "dragonfly" else {1, 2, 3})


def leaves_of(cluster):
    """Return racks x slots of each GPU's leaf in the first plane."""
    return cluster.wiring.scale_out.upper[:, 0].reshape(cluster.racks, -1)


def test_a_leaf_holds_a_rail_when_rail_optimized_and_whole_servers_in_a_fat_tree():
    servers = {"rack.gpus": 8, "scale_out.switch_ports": 64}
    rails = leaves_of(load_cluster(helios(), 32, settings=servers))
    assert (rails - rails.min() == np.arange(8)).all()
    tops = leaves_of(load_cluster(helios(), 32, settings=servers | {"scale_out.design": "fat-tree"}))
    assert (tops - tops.min() == np.arange(32)[:, None] // 4).all()


def test_a_dragonfly_switch_has_two_local_ports_and_one_global_for_each_gpu():
    # 8 ports: 2 GPUs, 4 local and 2 global. That makes groups of 5 switches, and at most 11 groups.
    settings = {"rack.gpus": 10, "scale_out.design": "dragonfly", "scale_out.switch_ports": 8}
    wiring = load_cluster(helios(), 11, settings=settings | {"scale_out.nics_per_gpu": 1}).wiring
    assert (
        ports(wiring)[wiring.role("leaf").first :, [NIC, GROUP_LOCAL, GROUP_GLOBAL]].tolist()
        == [[2, 4, 2]] * 55
    )
    with pytest.raises(InputError, match="up to 11 racks"):
        load_cluster(helios(), 12, settings=settings)


@pytest.mark.parametrize("design", DESIGNS)
def test_a_design_that_cannot_be_wired_says_what_would_fit_and_is_right(design):
    rng, followed = np.random.default_rng(4), Counter()
    for _ in range(70):
        settings = random_settings(rng, design) | {
            "racks": int(rng.integers(1, 24)),
            "scale_out.switch_ports": pick(rng, 2, 3, 4, 6, 8),
        }
        settings = {key: value for key, value in settings.items() if key not in ("vpods.a", "rack.populated")}
        try:
            load_cluster(helios(), settings=settings)
        except InputError as error:
            ways = re.fullmatch(r".*cannot be wired.*: .+\. What would fit: (.+)\.", str(error))[1].split(
                "; or "
            )
        else:
            continue
        for way in ways:
            for change in _changes(way, settings):
                load_cluster(
                    helios(), settings={k: v for k, v in (settings | change).items() if v is not None}
                )
                followed[next(iter(change))] += 1
    assert min(followed["racks"], followed["scale_out.switch_ports"]) > 0


def _changes(way, settings):
    change = dict(re.findall(r"([\w.]+)=(\d+)", way))
    if way.startswith("leaving"):
        change |= {"scale_out.tiers": None, "scale_out.pods": None}
    if change:
        return [change]
    counts = [int(n) for n in re.findall(r"\d+", way)]
    fewest = 1 if way.startswith("up to") else counts[0]
    return [{"racks": racks} for racks in {fewest, (fewest + counts[-1]) // 2, counts[-1]}]


@pytest.mark.parametrize(
    ("racks", "settings", "message"),
    [
        (limits.MAX_RACKS + 1, {}, "racks"),
        (20_000, {"scale_out.breakout": "4x200"}, "over the limit"),
        (15_000, {"scale_out.switch_ports": 8}, "cannot be wired"),
        (19_000, {"scale_out.switch_ports": 512, "scale_out.tiers": 3}, "over the limit"),
        (15_000, {"scale_out.design": "dragonfly"}, "cannot be wired"),
        (200, {"scale_out.design": "dragonfly", "scale_out.pods": 14_000}, "cannot be wired"),
        (None, {"rack.populated": [1] * (limits.MAX_RACKS + 1)}, "populated"),
    ],
)
def test_a_cluster_past_a_limit_is_refused_before_memory_is_taken(racks, settings, message):
    load_cluster(helios())
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            load_cluster(helios(), racks, settings=settings)
        assert tracemalloc.get_traced_memory()[1] < 60e6
    finally:
        tracemalloc.stop()


def test_a_racks_switches_have_no_path_to_another_rack():
    scale_up = Router(load_cluster(racks=2, settings={"rack.gpus": 4})).scale_up
    assert (scale_up.width(np.array([0, 0]), np.array([3, 4])) > 0).tolist() == [True, False]
