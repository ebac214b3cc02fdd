import numpy as np
import pytest

from rackfabric.collectives import traffic
from rackfabric.collectives.traffic import AllPairs, Pairs, ThroughSwitch

ENDPOINTS = 12


def dense(pattern):
    matrix = np.zeros((ENDPOINTS, ENDPOINTS))
    for pairs in pattern.listed():
        np.add.at(matrix, (pairs.source, pairs.target), pairs.amount)
    return matrix


def random_pattern(kind, rng):
    """Return a pattern, and its matrix as the definition gives it."""
    matrix = np.zeros((ENDPOINTS, ENDPOINTS))
    if kind is Pairs:
        source, target, amount = *rng.integers(ENDPOINTS, size=(2, 60)), rng.integers(3, size=60) * 0.5
        np.add.at(matrix, (source, target), amount * (source != target))
        return Pairs.of(source, target, amount), matrix
    group = np.repeat([0, 1, 2], [5, 1, 7])
    member = np.concatenate([rng.permutation(ENDPOINTS)[:size] for size in (5, 1, 7)])
    sends, receives = rng.integers(4, size=(2, 13)) * 0.5
    for i, j in np.ndindex(13, 13):
        matrix[member[i], member[j]] += sends[i] * receives[j] * (i != j and group[i] == group[j])
    return AllPairs.of(group, member, sends, receives), matrix


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("kind", [Pairs, AllPairs])
def test_a_pattern_behaves_as_its_matrix(kind, seed, monkeypatch):
    monkeypatch.setattr(traffic, "PAIRS_AT_ONCE", 16)
    rng = np.random.default_rng(seed)
    pattern, matrix = random_pattern(kind, rng)
    assert dense(pattern) == pytest.approx(matrix)
    assert max(pairs.count for pairs in pattern.listed()) <= 16
    assert dense(pattern.reversed().scaled(3)) == pytest.approx(3 * matrix.T)
    assert dense(pattern.counted()).sum() == sum(pairs.count for pairs in pattern.listed())

    groups = np.array([rng.permutation(ENDPOINTS) for _ in range(2)])
    assert dense(pattern.placed(groups)) == pytest.approx(
        sum(matrix[np.ix_(g, g)] for g in np.argsort(groups))
    )

    side = rng.permutation(ENDPOINTS) % 3
    crosses = matrix * (side[:, None] != side)
    sides, *moved = pattern.crossing(side)
    leaves, enters = (np.bincount(sides, amounts, side.max() + 1) for amounts in moved)
    assert leaves == pytest.approx([crosses[side == k].sum() for k in range(3)])
    assert enters == pytest.approx([crosses[:, side == k].sum() for k in range(3)])


def test_merging_leaves_one_transfer_for_each_pair():
    pairs, matrix = random_pattern(Pairs, np.random.default_rng(0))
    twice = Pairs.joined([pairs, pairs]).merged()
    assert twice.count == np.count_nonzero(matrix)
    assert dense(twice) == pytest.approx(2 * matrix)


def test_what_a_switch_reduces_leaves_each_gpu_but_not_its_rack():
    pattern = ThroughSwitch.of(np.array([0, 0, 1, 1]), np.arange(4), 1.0, 0.5)
    assert np.array(pattern.crossing()[1:]).tolist() == [[1] * 4, [0.5] * 4]
    assert not np.any(pattern.crossing(np.array([0, 0, 1, 1]))[1:])
