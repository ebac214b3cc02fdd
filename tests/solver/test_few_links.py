"""The loop for few links, up to the edges of what it takes, against plain water-filling."""

import numpy as np
import pytest
from scipy.sparse import csc_array

from rackfabric.solver import few_links, reference


def case(seed, links, flows, is_tied):
    """Return flows over one to four links each. Unless they are tied, their loads differ up to 250 times."""
    rng = np.random.default_rng([seed, links])
    usage = np.zeros((links, flows))
    for _ in range(3):
        usage[rng.integers(links, size=flows), np.arange(flows)] = rng.random(flows) < 0.7
    usage[np.arange(flows) % links, np.arange(flows)] = 1
    if is_tied:
        sizes, starts = rng.integers(1, 5, flows), rng.integers(3, size=flows)
        return csc_array(usage), np.ones(links), sizes.astype(float), starts * float(seed % 2)
    usage *= 5 ** rng.random(usage.shape)
    starts = rng.uniform(0, flows / links / 5, flows) * (seed % 2)
    return csc_array(usage), 50 ** rng.random(links), rng.lognormal(0, 2, flows), starts


def solved(usage, capacity, size, start):
    assert few_links.suits(usage, capacity)
    return few_links.finish_times(usage, capacity, size, start)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(("links", "flows"), [(1, 300), (7, 400), (33, 200), (512, 520)])
@pytest.mark.parametrize("seed", range(2))
def test_it_agrees_with_the_reference(seed, links, flows, is_tied):
    given = case(seed, links, flows, is_tied)
    assert solved(*given) == pytest.approx(reference.finish_times(*given), rel=1e-9, abs=0)


def test_pausing_changes_no_bit(monkeypatch):
    given = case(1, 20, 300, is_tied=False)
    whole = solved(*given)
    monkeypatch.setattr(few_links, "EVENTS_PER_CALL", 7)
    assert list(solved(*given)) == list(whole)


@pytest.mark.parametrize(
    ("usage", "capacity"),
    [
        (np.eye(513), np.ones(513)),
        (np.ones((1, 513)), [1]),
        (np.ones((9, 1)), np.ones(9)),
        (np.eye(2), [1, 300]),
    ],
    ids=["many links", "a crowded link", "a long path", "uneven loads"],
)
def test_other_problems_are_left_to_the_general_loop(usage, capacity):
    assert not few_links.suits(csc_array(usage), np.array(capacity, float))
