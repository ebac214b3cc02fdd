"""The solver that keeps its state. Every case runs in NumPy, in compiled code, and across the switch."""

import doctest

import numpy as np
import pytest
from scipy.sparse import csc_array

from rackfabric.solver import reference, resumable
from rackfabric.solver.resumable import Solver
from solver.fraction_solver import KINDS, exact_finish_times, random_case

INF = np.inf


@pytest.fixture(autouse=True, params=["numpy", "compiled", "switching", "often afresh"])
def method(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(reference, "FEW_ROUNDS", 10**9)
    else:
        monkeypatch.setattr(resumable, "NUMPY_BUDGET_ENTRIES", 5_000 if request.param == "switching" else 0)
    if request.param == "often afresh":
        monkeypatch.setattr(resumable, "STALE_ENTRIES", -(10**9))


def close(expected):
    return pytest.approx(expected, rel=1e-9, abs=0)


def add(solver, usage, size, start_s=None):
    start_s = None if start_s is None else np.array(start_s, float)
    return solver.add(csc_array(usage, dtype=float), np.array(size, float), start_s)


def test_the_documented_example_holds():
    assert doctest.testmod(resumable).failed == 0


def test_it_stops_when_a_set_has_ended():
    # Four flows at 1 B/s until 1 s, then three at 4/3 B/s until the first set ends at 2.5 s.
    solver = Solver(np.array([4.0]))
    first, second = add(solver, [[1, 1]], [1, 3]), add(solver, [[1]], [9])
    third = add(solver, [[1, 1]], [5, 7], [0, 3])
    assert solver.run_until(INF) == [first]
    assert solver.now_s == close(2.5)
    assert first.finish_s == close([1, 2.5])
    assert [*solver.remaining(second), *solver.remaining(third)] == close([6, 2, 7])


def test_sets_that_tie_end_together():
    solver = Solver(np.ones(3))
    sets = [
        add(solver, np.eye(3)[:, [k]] * share, [size])
        for k, (share, size) in enumerate([(1, 0.3), (3, 0.1), (1, 1)])
    ]
    assert solver.run_until(INF) == sets[:2]
    assert solver.now_s == close(0.3)


@pytest.mark.parametrize(("until_s", "remaining"), [(0, [1, 4]), (1, [0, 3]), (2, [0, 1])])
def test_it_stops_at_the_time_asked(until_s, remaining):
    solver = Solver(np.array([2.0]))
    flows = add(solver, [[1, 1]], [1, 4])
    assert solver.run_until(until_s) == []
    assert solver.now_s == until_s
    assert solver.remaining(flows) == close(remaining)


def test_a_removed_set_leaves_its_rate_to_the_rest():
    # 1 B/s each for 2 s, then the other 6 B at 2 B/s. The flow that was to start at 3 s never does.
    solver = Solver(np.array([2.0]))
    stays, goes = add(solver, [[1]], [8]), add(solver, [[1, 1]], [100, 100], [0, 3])
    solver.run_until(2)
    solver.remove(goes)
    solver.remove(add(solver, [[1]], [50]))
    assert solver.run_until(INF) == [stays]
    assert stays.finish_s == close([5])


def test_a_flow_stalls_on_a_dead_link_until_it_is_repaired():
    # 2 of 5 B go before the link dies at 1 s. The other 3 B go at 3 B/s from 10 s.
    solver = Solver(np.array([2.0, INF]))
    flows = add(solver, [[1], [1]], [5])
    solver.run_until(1)
    solver.set_capacity(np.array([0.0, INF]))
    assert solver.run_until(INF) == solver.run_until(10) == []
    assert solver.remaining(flows) == close([3])
    solver.set_capacity(np.array([3.0, INF, 1.0]))
    assert solver.run_until(INF) == [flows]
    assert flows.finish_s == close([11])


@pytest.mark.parametrize("kind", KINDS)
def test_flows_added_on_the_way_end_as_in_exact_fractions(kind):
    for seed in range(10):
        usage, capacity, size, start = case = random_case(kind, seed)
        group = np.random.default_rng(seed).integers(4, size=len(size))
        members = sorted((np.flatnonzero(group == g) for g in set(group)), key=lambda own: start[own].min())
        solver, added, finish_s = Solver(capacity), {}, np.zeros(len(size))
        for own in [*members, None]:
            while ended := solver.run_until(INF if own is None else start[own].min()):
                for flows in ended:
                    finish_s[added[flows]] = flows.finish_s
            if own is not None:
                added[solver.add(usage[:, own], size[own], start[own])] = own
        assert finish_s == close(exact_finish_times(*case)), seed


@pytest.mark.parametrize("seed", range(4))
def test_removing_flows_is_as_if_they_had_been_only_as_large_as_what_they_sent(seed):
    usage, capacity, size, start = random_case("fractions", seed, 20, 120)
    solver = Solver(capacity)
    stays, goes = (
        solver.add(usage[:, part], size[part], start[part]) for part in (slice(60), slice(60, None))
    )
    assert not solver.run_until(np.median(reference.finish_times(usage, capacity, size, start)))
    sent = np.r_[size[:60], size[60:] - solver.remaining(goes)]
    solver.remove(goes)
    solver.run_until(INF)
    assert stays.finish_s == close(reference.finish_times(usage, capacity, sent, start)[:60])
