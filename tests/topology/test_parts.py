"""What each name stands for, read off the public graph."""

from collections import Counter
from functools import cache

import numpy as np
import pytest

from rackfabric.base.errors import InputError
from rackfabric.topology.cluster import load_cluster
from random_clusters import random_cluster


@cache
def two_racks(seed=0):
    return load_cluster(racks=2, seed=seed)


def lost(name):
    """Return how many links each node loses."""
    cluster = two_racks()
    wiring = cluster.wiring
    dead = wiring.links.bundle[cluster.damaged([name]).link_health.whole() == 0]
    return Counter(map(wiring.node_name, wiring.bundles.source[dead].tolist()))


# 144 GPUs take 3 leaves in each plane, each with 48 GPUs and 48 uplinks to 2 spines.
@pytest.mark.parametrize(
    ("name", "cables", "some"),
    [
        ("rack0/gpu5", 39, {"rack0/gpu5": 39, "rack0/switch11": 3}),
        ("rack0/gpu5/link7", 1, {"rack0/gpu5": 1, "rack0/switch2": 1}),
        ("rack1/gpu5/nic1", 1, {"rack1/gpu5": 1, "plane1/leaf0": 1}),
        ("rack0/tray2", 4 * 39, {"rack0/gpu7": 0, "rack0/gpu8": 39, "rack0/gpu11": 39, "rack0/gpu12": 0}),
        ("rack0/switch3", 216, {"rack0/switch3": 216, "rack0/gpu0": 3}),
        ("rack1/switch-tray1", 432, {"rack1/switch2": 216, "rack1/switch3": 216}),
        ("plane0/leaf2", 96, {"plane0/leaf2": 96, "rack1/gpu71": 1, "plane0/spine1": 24}),
        ("plane2/spine1", 72, {"plane2/leaf0": 24}),
        ("plane2/leaf1/link47", 1, {"plane2/leaf1": 1, "plane2/spine1": 1}),
        ("plane1", 288, {"rack0/gpu0": 1, "plane1/spine0": 72}),
        ("rack1", 72 * 39, {"rack1/gpu0": 39, "rack0/gpu0": 0}),
        ("rack*/gpu[0-3]/nic1", 8, {"rack1/gpu3": 1, "rack1/gpu4": 0}),
        ("rack0/gpu[1,10-11]/nic*", 9, {"rack0/gpu10": 3, "rack0/gpu0": 0}),
        ("rack0/gpu7?/link0", 2, {"rack0/gpu71": 1, "rack0/gpu7": 0}),
        (" Node0/Switch_Tray1 ", 432, {"rack0/switch2": 216}),
        ("scale-up-links@25%", 144 * 9, {}),
        ("scale-out-links@12.5%", 108, {}),
        ("rack*/gpu*/nic*@7", 7, {}),
    ],
)
def test_a_name_takes_out_its_cables_in_both_directions(name, cables, some):
    links = lost(name)
    assert links.total() == 2 * cables
    assert {node: links[node] for node in some} == some


def test_a_nic_that_is_broken_out_takes_all_its_ports_with_it():
    cluster = load_cluster(settings={"scale_out.breakout": "4x200"})
    graph = cluster.damaged(["rack0/gpu0/nic1", "rack0/gpu0/nic2/port3"]).graph
    planes = {graph.nodes[node].get("plane") for node in graph["rack0/gpu0"]} - {None}
    assert planes == {0, 1, 2, 3, 8, 9, 10}


def test_a_random_share_is_seeded_and_holds_every_smaller_share():
    def chosen(share, seed):
        return set(two_racks(seed).find_parts(f"scale-out-links@{share}").names())

    assert chosen("5%", 1) < chosen("20%", 1) == chosen("0.2", 1) != chosen("20%", 2)


def test_slowing_a_part_twice_multiplies():
    health = two_racks().damaged(degrade={"rack0/gpu0": 0.5, "rack0/gpu0/link0": "50%"}).link_health.whole()
    assert Counter(health[health < 1].tolist()) == {0.5: 76, 0.25: 2}


@pytest.mark.parametrize("seed", range(20))
def test_the_name_of_a_link_finds_that_link(seed):
    cluster = random_cluster(seed)
    for link in np.random.default_rng(seed).integers(len(cluster.link_health), size=10).tolist():
        found = cluster.find_parts(cluster.wiring.link_name(link)).links
        assert link in found
        assert len(found) == 2 or cluster.wiring.given_names  # a graph's parallel edges share a name


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("rack2/gpu0", "rack numbers run from 0 to 1"),
        ("rack0/gpu5/link36", "link numbers run from 0 to 35"),
        ("rack0/gpu[70-72]", "gpu numbers run from 0 to 71"),
        ("rack0/gpu[5,700]", "gpu numbers run from 0 to 71"),
        ("rack0/gpu[1,5-2]", "no part is named"),
        ("rack0/swich3", "Did you mean 'rack0/switch0'"),
        ("plane0/core0", "unknown part"),
        ("", "unknown part"),
        ("rack0/gpu*@73", "73 of 72"),
        ("rack0/gpu*@0.1%", "0 of 72"),
        ("rack0/gpu*@150%", "150%"),
        (5, "name"),
    ],
)
def test_a_name_that_matches_nothing_says_what_there_is(name, message):
    with pytest.raises(InputError, match=message):
        two_racks().damaged([name])
