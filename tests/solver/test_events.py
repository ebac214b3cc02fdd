"""What the solver answers. Every case goes to NumPy and to the compiled loops, whichever would be chosen."""

import doctest
import subprocess
import sys

import numpy as np
import pytest
from scipy.sparse import csc_array

from rackfabric.solver import events, few_links, finish_times, reference
from solver.fraction_solver import KINDS, exact_finish_times, random_case

INF = np.inf


@pytest.fixture(params=["numpy", "compiled", "compiled as for many links"])
def advance(request, monkeypatch):
    solve = reference.advance if request.param == "numpy" else events.advance_compiled
    if "many links" in request.param:
        monkeypatch.setattr(few_links, "MOST_LINKS", 0)

    def call(usage, capacity, size, start=None, group=None, until_s=INF):
        return solve(
            csc_array(usage, dtype=float),
            np.array(capacity, float),
            np.array(size, float),
            np.zeros(len(size)) if start is None else np.array(start, float),
            np.zeros(len(size), int) if group is None else np.array(group),
            until_s,
        )

    return call


def close(expected):
    return pytest.approx(expected, rel=1e-9, abs=0)


def test_flows_take_what_others_leave(advance):
    # Flows 0 and 2 halve the 4 B/s link until 2 ends at 3 s. Flow 0 then has 4 B left at 4 B/s.
    # Flow 1 gets 8 B/s for 3 s, 6 B/s for 1 s, and 10 B/s for its last 10 B.
    assert advance([[1, 1, 0], [1, 0, 1]], [10, 4], [10, 40, 6]).finish_s == close([4, 5, 3])


def test_a_late_flow_slows_the_first(advance):
    # Flow 0 has 6 B left at 2 s, and 5 B when flow 1 ends at 3 s. The link is idle before flow 2.
    assert advance([[1, 1, 1]], [2], [10, 1, 4], [0, 2, 9]).finish_s == close([5.5, 3, 11])


def test_a_weight_scales_the_column_and_divides_the_size(advance):
    # Weights 3:1 on 8 B/s give 6 and 2. Of 12 B each, the second has 8 left at 2 s, and takes 1 s more.
    weight = np.array([3.0, 1.0])
    assert advance([weight], [8], 12 / weight).finish_s == close([2, 3])


def test_a_huge_weight_leaves_no_trace_when_it_ends(advance):
    # Flow 0 takes the whole link for 1 s. Flows 1 and 2 then share it at 0.1 + 0.3, and 2 has 1 B more.
    finish_s = advance([[1e15, 0.1, 0.3]], [1], [1e-15, 1, 2]).finish_s
    assert finish_s == close([1, 1.4, 1.7])


def test_a_huge_weight_that_starts_late_leaves_other_links_their_share(advance):
    # From 1 s to 2 s flow 2 holds all of link 0 and so 1 B/s of link 1, where flow 1 gets 9 B/s, not 10.
    finish_s = advance([[1, 0, 3e17], [0, 1, 3e17]], [1, 10], [5, 14.5, 1 / 3e17], [0, 0, 1]).finish_s
    assert finish_s == close([6, 1.5, 2])


def test_a_tiny_flow_keeps_its_bytes_beside_a_long_one(advance):
    # At 1 s flow 0 has moved 1e12 B. Flow 1's 1e-6 B use 1e18 each, which holds the link for 1 s.
    assert advance([[1, 1e18]], [1e12], [3e12, 1e-6], [0, 1]).finish_s == close([4, 2])


def test_flows_with_no_bytes_or_no_limit_end_at_their_start(advance):
    usage = [[1, 0, 0, 1, 0], [0, 0, 1, 1, 0], [0, 0, 0, 0, 1]]
    progress = advance(usage, [2, INF, 0], [0, 5, 5, 6, 0], [1, 2, 0, 0, 7])
    assert list(progress.finish_s) == [1, 2, 0, 3, 7]
    assert not progress.remaining.any()


def test_it_stops_when_a_group_is_done(advance):
    # Four flows at 1 B/s until 1 s, then three at 4/3 B/s until flow 2 ends group 0 at 2.5 s.
    progress = advance([[1, 1, 1, 1, 1]], [4], [1, 9, 3, 5, 7], [0, 0, 0, 0, 3], [0, 1, 0, 3, 3])
    assert progress.elapsed_s == close(2.5)
    assert progress.finish_s == close([1, INF, 2.5, INF, INF])
    assert progress.remaining == close([0, 6, 0, 2, 7])


def test_groups_that_tie_finish_together(advance):
    progress = advance([[1, 0, 0], [0, 3, 0], [0, 0, 1]], [1, 1, 1], [0.3, 0.1, 1], group=[0, 1, 2])
    assert progress.finish_s == close([0.3, 0.3, INF])


@pytest.mark.parametrize(
    ("until_s", "finish_s", "remaining"),
    [(0, [INF, INF], [1, 4]), (1, [1, INF], [0, 3]), (2, [1, INF], [0, 1])],
)
def test_it_stops_at_the_time_asked(advance, until_s, finish_s, remaining):
    progress = advance([[1, 1]], [2], [1, 4], until_s=until_s)
    assert progress.elapsed_s == until_s
    assert list(progress.finish_s) == finish_s
    assert progress.remaining == close(remaining)


@pytest.mark.parametrize("until_s", [5, INF])
def test_a_flow_on_a_dead_link_stalls_and_takes_nothing(advance, until_s):
    progress = advance([[1, 1], [1, 0]], [2, 0], [3, 4], until_s=until_s)
    assert progress.elapsed_s == until_s
    assert list(progress.finish_s) == [INF, 2]
    assert list(progress.remaining) == [3, 0]


def test_repeated_entries_add_up_and_stored_zeros_count_for_nothing(advance):
    usage = csc_array(([0.5, 0.0, 0.5, 1.0], [0, 1, 0, 0], [0, 3, 4]), shape=(2, 2))
    assert advance(usage, [2, 0], [1, 3]).finish_s == close([1, 2])
    assert usage.nnz == 4


@pytest.mark.parametrize("kind", KINDS)
def test_it_agrees_with_exact_fractions(advance, kind):
    for seed in range(40):
        case = random_case(kind, seed)
        assert advance(*case).finish_s == close(exact_finish_times(*case)), seed


@pytest.mark.parametrize("kind", KINDS)
def test_stopping_and_resuming_changes_nothing(advance, kind):
    for seed in range(10):
        usage, capacity, size, start = case = random_case(kind, seed)
        group = np.random.default_rng(seed).integers(4, size=len(size))
        finish_s, left, now = np.zeros(len(size)), np.arange(len(size)), 0.0
        while len(left):
            wait_s = np.maximum(start[left] - now, 0)
            progress = advance(usage[:, left], capacity, size, wait_s, group[left], 0.7 + now)
            finish_s[left] = now + progress.finish_s
            going = progress.finish_s == INF
            left, size, now = left[going], progress.remaining[going], now + progress.elapsed_s
        assert finish_s == close(exact_finish_times(*case)), seed


def test_the_documented_example_holds():
    assert doctest.testmod(events) == (0, 1)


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
