"""What the solver answers. Every case goes to NumPy and to the compiled loops, whichever would be chosen."""

import doctest
import subprocess
import sys

import numpy as np
import pytest
from scipy.sparse import csc_array

from rackfabric.solver import batch, few_links, finish_times, reference
from rackfabric.solver.batch import without_redundant_rows
from solver.fraction_solver import KINDS, exact_finish_times, random_case

INF = np.inf


@pytest.fixture(params=["numpy", "compiled", "compiled as for many links"])
def solve(request, monkeypatch):
    method = reference.finish_times if request.param == "numpy" else batch.solve_compiled
    if "many links" in request.param:
        monkeypatch.setattr(few_links, "MOST_LINKS", 0)

    def call(usage, capacity, size, start=None):
        start = np.zeros(len(size)) if start is None else np.array(start, float)
        return method(csc_array(usage, dtype=float), np.array(capacity, float), np.array(size, float), start)

    return call


def close(expected):
    return pytest.approx(expected, rel=1e-9, abs=0)


def test_flows_take_what_others_leave(solve):
    # Flows 0 and 2 halve the 4 B/s link until 2 ends at 3 s. Flow 0 then has 4 B left at 4 B/s.
    # Flow 1 gets 8 B/s for 3 s, 6 B/s for 1 s, and 10 B/s for its last 10 B.
    assert solve([[1, 1, 0], [1, 0, 1]], [10, 4], [10, 40, 6]) == close([4, 5, 3])


def test_a_late_flow_slows_the_first(solve):
    # Flow 0 has 6 B left at 2 s, and 5 B when flow 1 ends at 3 s. The link is idle before flow 2.
    assert solve([[1, 1, 1]], [2], [10, 1, 4], [0, 2, 9]) == close([5.5, 3, 11])


def test_a_weight_scales_the_column_and_divides_the_size(solve):
    # Weights 3:1 on 8 B/s give 6 and 2. Of 12 B each, the second has 8 left at 2 s, and takes 1 s more.
    weight = np.array([3.0, 1.0])
    assert solve([weight], [8], 12 / weight) == close([2, 3])


def test_a_huge_weight_leaves_no_trace_when_it_ends(solve):
    # Flow 0 takes the whole link for 1 s. Flows 1 and 2 then share it at 0.1 + 0.3, and 2 has 1 B more.
    finish_s = solve([[1e15, 0.1, 0.3]], [1], [1e-15, 1, 2])
    assert finish_s == close([1, 1.4, 1.7])


def test_a_huge_weight_that_starts_late_leaves_other_links_their_share(solve):
    # From 1 s to 2 s flow 2 holds all of link 0 and so 1 B/s of link 1, where flow 1 gets 9 B/s, not 10.
    finish_s = solve([[1, 0, 3e17], [0, 1, 3e17]], [1, 10], [5, 14.5, 1 / 3e17], [0, 0, 1])
    assert finish_s == close([6, 1.5, 2])


def test_a_tiny_flow_keeps_its_bytes_beside_a_long_one(solve):
    # At 1 s flow 0 has moved 1e12 B. Flow 1's 1e-6 B use 1e18 each, which holds the link for 1 s.
    assert solve([[1, 1e18]], [1e12], [3e12, 1e-6], [0, 1]) == close([4, 2])


def test_flows_with_no_bytes_or_no_limit_end_at_their_start(solve):
    usage = [[1, 0, 0, 1, 0], [0, 0, 1, 1, 0], [0, 0, 0, 0, 1]]
    assert list(solve(usage, [2, INF, 0], [0, 5, 5, 6, 0], [1, 2, 0, 0, 7])) == [1, 2, 0, 3, 7]


def test_a_flow_on_a_dead_link_never_ends_and_takes_nothing(solve):
    assert list(solve([[1, 1], [1, 0]], [2, 0], [3, 4])) == [INF, 2]


def test_repeated_entries_add_up_and_stored_zeros_count_for_nothing(solve):
    usage = csc_array(([0.5, 0.0, 0.5, 1.0], [0, 1, 0, 0], [0, 3, 4]), shape=(2, 2))
    assert solve(usage, [2, 0], [1, 3]) == close([1, 2])
    assert usage.nnz == 4


@pytest.mark.parametrize("kind", KINDS)
def test_it_agrees_with_exact_fractions(solve, kind):
    for seed in range(40):
        case = random_case(kind, seed)
        assert solve(*case) == close(exact_finish_times(*case)), seed


def test_the_documented_example_holds():
    assert doctest.testmod(batch) == (0, 1)


def test_numpy_hands_a_long_problem_over():
    # n flows of 1..n bytes on 1 B/s: flow k ends once every flow has had k bytes, or all of its own.
    size = np.arange(1.0, 1001)
    expected = np.cumsum(size) + size * (1000 - size)
    assert finish_times(csc_array(np.ones((1, 1000))), [1], size) == close(expected)


def test_easy_problems_never_load_numba():
    program = """
import sys, numpy as np, scipy.sparse
from rackfabric.solver import finish_times
finish_times([[1, 1, 0], [1, 0, 1]], [10, 4], [10, 40, 6])
source, target = np.nonzero(~np.eye(300, dtype=bool))
ends = np.r_[source, 300 + target], np.tile(np.arange(len(source)), 2)
capacity = np.r_[0.5, np.ones(599)]
usage = scipy.sparse.coo_array((np.ones(2 * len(source)), ends))
print(round(finish_times(usage, capacity, np.ones(len(source))).max(), 6), "numba" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["598.0", "False"]  # 299 B through the slow link's 0.5 B/s


def kept(rows, capacity):
    usage, capacity = without_redundant_rows(csc_array(np.array(rows, float)), np.array(capacity, float))
    return usage.toarray().tolist(), capacity.tolist()


def test_proportional_rows_merge_into_the_tightest():
    # For each unit of capacity, the first three carry 1/10, 3/20 and 1/16 of the mix (1, 2, 0).
    rows = [[1, 2, 0], [3, 6, 0], [0.5, 1, 0], [2, 1, 0]]
    assert kept(rows, [10, 20, 8, 100]) == ([[3, 6, 0], [2, 1, 0]], [20, 100])


def test_unused_dead_and_unlimited_rows_go():
    assert kept([[0, 0], [1, 0], [0, 1], [1, 1]], [1, 0, np.inf, 2]) == ([[1, 1]], [2])


def test_rows_that_differ_only_in_a_tiny_entry_both_stay():
    for rows in ([[1, 1e-20, 0], [1, 0, 1e-20]], [[1, 1e-30], [1, 1e-20]]):
        assert kept(rows, [1, 2]) == (rows, [1, 2])


def test_the_tightest_of_proportional_rows_need_not_carry_the_most():
    # For each unit of capacity, they carry 3/20 and 1/5 of the mix (1, 2).
    assert kept([[3, 6], [1, 2]], [20, 5]) == ([[1, 2]], [5])
