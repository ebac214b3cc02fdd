"""Every algorithm does its collective, and its compact form moves what its explicit schedule moves."""

from functools import cache

import numpy as np
import pytest

from collectives.chunks import Chunk, play
from collectives.explicit import WRITTEN
from rackfabric.base.errors import InputError
from rackfabric.collectives import catalog
from rackfabric.collectives.rings import ring_hops
from rackfabric.collectives.schedule import Layout, Steps
from rackfabric.collectives.traffic import AllPairs, Pairs, ThroughSwitch
from rackfabric.collectives.trees import double_tree

ALGORITHMS = [(collective, name) for collective, builders in catalog.BUILDERS.items() for name in builders]


def _layouts():
    rng = np.random.default_rng(2)
    found = [(72,), (8,) * 9, (12,) * 5 + (6, 6), (1,) * 6, (2, 2, 2), (4,) * 5, (1, 5), (5, 1, 1)]
    for ranks in range(1, 21):
        found.append((ranks,))
        if ranks > 1:
            domains = int(rng.choice([d for d in range(2, ranks) if ranks % d == 0] or [ranks]))
            cuts = rng.choice(np.arange(1, ranks), rng.integers(1, min(ranks, 5)), replace=False)
            found += [(ranks // domains,) * domains, tuple(np.diff([0, *sorted(cuts), ranks]).tolist())]
    return [Layout(sizes) for sizes in dict.fromkeys(found)]


LAYOUTS = _layouts()
MESHES = [Layout((ranks,), mesh=True) for ranks in range(1, 21)] + [
    Layout(sizes, mesh=True)
    for sizes in [
        (2, 2, 2),
        (3, 3),
        (4, 4, 4),
        (5, 5, 5),
        (7, 7),
        (8, 8),
        (8, 8, 8),
        (8, 6),
        (5, 8, 3),
        (1, 4),
    ]
]


def moved(schedule, domain):
    """Return the bytes between nodes, where node `gpus + k` is the switch of domain k."""
    gpus = len(domain)
    matrix = np.zeros((gpus + domain.max() + 1,) * 2)
    for leg in (leg for phase in schedule.phases for leg in phase.legs):
        pattern = leg.pattern.scaled(leg.times)
        if isinstance(pattern, ThroughSwitch):
            matrix[pattern.member, gpus + domain[pattern.member]] += pattern.sends
            matrix[gpus + domain[pattern.member], pattern.member] += pattern.receives
        else:
            for pairs in pattern.listed():
                np.add.at(matrix, (pairs.source, pairs.target), pairs.amount)
    return matrix


def compact(collective, algorithm, layout):
    laid_out = catalog.lay_out(collective, np.arange(layout.ranks)[None], layout.domain)
    return catalog.schedules(collective, algorithm, laid_out, mesh=layout.mesh)


@cache
def played(collective, algorithm, layout, variant):
    if collective == "barrier":  # everyone hears from everyone
        return played("all-gather" if algorithm == "direct" else "all-reduce", algorithm, layout, variant)
    chunks = WRITTEN[collective][algorithm](
        layout if layout.ranks > 1 else Layout((1,)), *variant.split()[:1]
    )
    return play(collective, chunks, layout.domain.tolist())


@pytest.mark.parametrize(("collective", "algorithm"), ALGORITHMS)
@pytest.mark.slow
def test_the_compact_form_is_the_explicit_schedule(collective, algorithm):
    for layout in LAYOUTS + (MESHES if algorithm == "ring" else MESHES[-3:]):
        for schedule in compact(collective, algorithm, layout):
            expected, (steps, across) = played(collective, algorithm, layout, schedule.variant)
            where = f"{layout} {schedule.variant}"
            assert np.abs(moved(schedule, layout.domain) - expected).max() < 1e-12, where

            counted = sum((phase.steps for phase in schedule.phases), Steps())
            if algorithm in ("ring", "direct"):
                assert (counted.inside + counted.across, counted.across) == (steps, across), where
            else:
                # Stages are counted at their longest, which no single chunk need meet in all of them.
                assert (
                    steps <= counted.inside + counted.across <= (steps + 2 if layout.equal else 2 * steps)
                ), where
                assert across <= counted.across, where
                assert bool(counted.across) == (layout.domains > 1), where
            assert all(min(p.messages.inside, p.messages.across) >= 0 for p in schedule.phases), where


@pytest.mark.parametrize(
    "chunk",
    [
        Chunk(1.0, None, None, [(1, 0)], [(0, 1), (0, 2)]),  # rank 2 is never added
        Chunk(1.0, None, None, [(1, 0), (2, 0), (2, 0)], [(0, 1), (0, 2)]),  # or is added twice
        Chunk(1.0, None, None, [(1, 0), (2, 0)], [(1, 2), (0, 1)]),  # rank 1 sends before it has
        Chunk(1.0, None, None, [(1, 0), (2, 0)], [(0, 1)]),  # rank 2 never hears
        Chunk(0.5, None, None, [(1, 0), (2, 0)], [(0, 1), (0, 2)]),  # half the buffer is forgotten
    ],
)
def test_the_player_refuses_a_wrong_schedule(chunk):
    with pytest.raises((AssertionError, KeyError)):
        play("all-reduce", [chunk], [0, 0, 0])


def _hops(layout):
    hops = ring_hops(layout)
    matrix = np.zeros((layout.ranks, layout.ranks))
    matrix[hops.source, hops.target] = hops.amount
    return matrix, layout.domain[:, None] != layout.domain


@pytest.mark.parametrize("mesh", [False, True])
@pytest.mark.parametrize("sizes", [(72, 72), (8,) * 3, (8,) * 4, (5,) * 7, (3,) * 3, (72, 68), (8, 3, 5)])
def test_rings_use_every_nic_equally_and_stay_on_rail(sizes, mesh):
    layout = Layout(sizes, mesh)
    hops, apart = _hops(layout)
    for axis in (0, 1):
        assert (hops * apart).sum(axis=axis) == pytest.approx(1 / layout.size[layout.domain])
    if len(set(sizes)) == 1:
        source, target = np.nonzero(hops * apart)
        assert (source % sizes[0] == target % sizes[0]).all()


@pytest.mark.parametrize("sizes", [(8,), (4,), (7,), (8, 8), (8,) * 3, (6,) * 5, (8, 6), (8, 5, 3)])
def test_rings_load_all_links_of_a_mesh_alike(sizes):
    layout = Layout(sizes, mesh=True)
    hops, apart = _hops(layout)
    # A ring makes `size` hops in a lone mesh, and one fewer if it leaves, over size (size - 1) links.
    each = 1 / (layout.size - (len(sizes) == 1))[layout.domain]
    assert hops * ~apart == pytest.approx(each[:, None] * ~apart * (1 - np.eye(layout.ranks)))


@pytest.mark.parametrize("nodes", [*range(2, 21), 72, 1400])
def test_the_two_trees_share_the_forwarding(nodes):
    children = sum(np.bincount(p[p != np.arange(nodes)], minlength=nodes) for p in double_tree(nodes))
    assert np.sort(children)[-2] <= 2  # with an odd count, one node has a third
    assert children.max() <= 2 + nodes % 2


@pytest.mark.parametrize(("collective", "algorithm"), ALGORITHMS)
def test_scattered_groups_each_run_the_schedule_of_their_own_layout(collective, algorithm):
    domain = np.arange(36) // 6
    groups = np.vstack(
        [np.random.default_rng(5).permutation(np.arange(6, 36))[:25].reshape(5, 5), [3, 1, 0, 4, 2]]
    )
    for schedule in catalog.schedules(collective, algorithm, catalog.lay_out(collective, groups, domain)):
        expected = np.zeros((42, 42))
        for group in groups.tolist():
            if collective != "send-recv":
                group.sort(key=lambda gpu, root=group[0]: (domain[gpu] - domain[root]) % 6)
            starts = np.flatnonzero(np.diff(domain[group], prepend=-1))
            layout = Layout(tuple(np.diff([*starts, 5]).tolist()))
            nodes = np.array([*group, *(36 + domain[group][starts])])
            own = played(collective, algorithm, layout, schedule.variant * (layout.domains > 1))[0]
            np.add.at(expected, (nodes[:, None], nodes), own)
        assert np.abs(moved(schedule, domain) - expected).max() < 1e-12


def test_a_rank_pays_only_for_the_peers_that_it_addresses():
    domain = np.array([0, 0, 1, 1, 1, 1])
    [scatter] = compact("scatter", "direct", Layout((2, 4)))
    assert (scatter.phases[0].steps, scatter.phases[0].messages) == (Steps(0, 1), Steps(1, 3))
    to_rank_0 = AllPairs.of(0, np.arange(6), 1.0, np.eye(6)[0])
    for incast in (to_rank_0, Pairs.of(np.arange(6), 0, 1.0)):
        phase = catalog.exchange(incast, domain)
        assert (phase.steps, phase.messages) == (Steps(0, 1), Steps(0, 0))  # Each sender has one peer.


def test_in_switch_is_offered_only_where_switches_reduce():
    assert "in-switch" in catalog.algorithms_for("all-reduce", "auto", in_switch=True)
    assert "in-switch" not in catalog.algorithms_for("all-reduce", "auto", in_switch=False)
    with pytest.raises(InputError, match="in_switch_reduction"):
        catalog.algorithms_for("all-reduce", "in-switch", in_switch=False)
    with pytest.raises(InputError, match="tree is not an algorithm for all-to-all"):
        catalog.algorithms_for("all-to-all", "tree", in_switch=True)
