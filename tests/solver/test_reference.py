import numpy as np
import pytest
from scipy.sparse import csc_array

from rackfabric.solver.reference import OutOfRounds, finish_times, max_min_rates
from solver.fraction_solver import KINDS, random_case


def test_a_flow_takes_what_its_throttled_neighbour_leaves():
    # Flows 1 and 2 halve the 40-unit link. Flow 0 then has 100 - 20.
    rates = max_min_rates(csc_array([[1, 1, 0], [0, 1, 1]]), np.array([100.0, 40.0]))
    assert rates == pytest.approx([80, 20, 20])


def test_a_dead_link_gives_no_rate_and_no_link_gives_any():
    rates = max_min_rates(csc_array([[1, 1, 0], [0, 1, 0]]), np.array([100.0, 0.0]))
    assert list(rates) == [100, 0, np.inf]


@pytest.mark.parametrize("kind", KINDS)
def test_no_link_overflows_and_every_flow_is_a_fastest_one_on_a_full_link(kind):
    for seed in range(20):
        usage, capacity, _, _ = random_case(kind, seed, 30, 100)
        rates = max_min_rates(usage, capacity)
        load, crosses = usage @ rates, usage.toarray() > 0
        assert (load <= capacity * (1 + 1e-9)).all()
        fastest = rates >= (crosses * rates).max(axis=1, keepdims=True) * (1 - 1e-9)
        assert (crosses & fastest & (load >= capacity * (1 - 1e-9))[:, None]).any(axis=0).all()


def test_it_gives_up_after_the_rounds_allowed():
    case = csc_array(np.ones((1, 3))), np.ones(1), np.array([1.0, 2, 3]), np.zeros(3)
    assert finish_times(*case) == pytest.approx([3, 5, 6])
    assert finish_times(*case, rounds=3) == pytest.approx([3, 5, 6])
    with pytest.raises(OutOfRounds):
        finish_times(*case, rounds=2)
