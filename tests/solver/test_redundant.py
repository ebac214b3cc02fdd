import numpy as np
from scipy.sparse import csc_array

from rackfabric.solver.redundant import without_redundant_rows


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
