"""The compiled loop on cases too large for fractions, and what only it does: pausing and tolerance."""

from itertools import pairwise

import numpy as np
import pytest
from scipy.sparse import csc_array

from rackfabric.base import progress
from rackfabric.base.errors import InputError
from rackfabric.solver import batch, few_links, finish_times, incremental, reference
from solver.fraction_solver import KINDS, random_case


@pytest.fixture(autouse=True)
def as_for_many_links(monkeypatch):
    monkeypatch.setattr(few_links, "MOST_LINKS", 0)


def remaining_at(until_s, usage, capacity, size, start, tolerance):
    usage, capacity = batch.without_redundant_rows(usage, capacity)
    loop = incremental.IncrementalLoop(capacity, tolerance)
    loop.append(usage, size, start, np.zeros(len(size), int))
    loop.run_until(until_s)
    return loop.remaining(slice(len(size)))


@pytest.mark.parametrize("kind", KINDS)
def test_it_agrees_with_the_reference(kind):
    for seed in range(6):
        case = random_case(kind, seed, 40, 200)
        assert batch.solve_compiled(*case) == pytest.approx(reference.finish_times(*case), rel=1e-9, abs=0), (
            seed
        )


@pytest.mark.parametrize("tolerance", [0, 0.1])
@pytest.mark.parametrize("kind", KINDS)
def test_no_link_is_over_capacity_and_bytes_are_conserved(kind, tolerance):
    for seed in range(2):
        usage, capacity, size, start = case = random_case(kind, seed, 12, 40)
        finish_s = batch.solve_compiled(*case, tolerance=tolerance)
        times = np.unique(np.concatenate(([0], start, finish_s)))
        left = [remaining_at(until_s, *case, tolerance) for until_s in times]
        assert list(left[0]) == list(size)
        assert not left[-1].any()
        for (begin, before), (end, after) in pairwise(zip(times, left, strict=True)):
            moved, rounding = before - after, 1e-12 * size
            assert (moved >= -rounding).all()
            assert (moved <= rounding)[(start >= end) | (finish_s <= begin)].all()
            assert (usage @ (moved - rounding) <= capacity * (end - begin) * (1 + 1e-9)).all()


def test_a_tolerance_keeps_old_rates_within_its_window_only():
    # Three flows at 1 B/s. Flow 0 ends at 10 s, and flow 1 within 10% of that, still at 1 B/s.
    # Flow 2 then has 9 B left at 3 B/s. Exactly, flow 1's last 0.5 B would go at 1.5 B/s.
    case = csc_array(np.ones((1, 3))), np.array([3.0]), np.array([10, 10.5, 19.5]), np.zeros(3)
    assert batch.solve_compiled(*case, tolerance=0.1) == pytest.approx([10, 10.5, 13.5])
    assert batch.solve_compiled(*case, tolerance=0.01) == pytest.approx([10, 10 + 1 / 3, 13 + 1 / 3])


def test_finish_times_passes_its_tolerance_on():
    # One link is never idle when solved exactly, so the last flow ends at the sum of the sizes.
    usage, size = csc_array(np.ones((1, 1000))), np.arange(1.0, 1001)
    assert 1.001 < finish_times(usage, [1], size, tolerance=0.05).max() / size.sum() < 1.05


def test_pausing_reports_progress_and_changes_no_bit(monkeypatch):
    case = random_case("fractions", 1, 40, 200)
    whole = batch.solve_compiled(*case)
    monkeypatch.setattr(incremental, "WORK_PER_CALL", 1)
    done = []
    with progress.watched_by(lambda activity, finished, total: done.append(finished / total)):
        assert list(batch.solve_compiled(*case)) == list(whole)
    assert done == sorted(done)
    assert done[0] == 0 < done[len(done) // 2] < done[-1] == 1


def test_an_interrupt_ends_the_solve_at_the_next_pause():
    def interrupt(activity, finished, total):
        if activity == "Solving flows" and finished:
            assert finished < total
            raise KeyboardInterrupt

    size = np.arange(1.0, 200_001)
    with progress.watched_by(interrupt), pytest.raises(KeyboardInterrupt):
        batch.solve_compiled(csc_array(np.ones((1, len(size)))), np.ones(1), size, 0 * size)


def test_rows_are_packed_when_one_flow_visits_many_owners(monkeypatch):
    # Flow 0 crosses all 60 links. A 1 B flow halves each in turn for 2 s, so it has 60 B by 120 s.
    usage = csc_array(np.hstack((np.ones((60, 1)), np.eye(60))))
    size, start = np.r_[70.0, np.ones(60)], np.r_[0, 2.0 * np.arange(60)]
    packings, pack = [], incremental.IncrementalLoop._pack_rows
    monkeypatch.setattr(
        incremental.IncrementalLoop, "_pack_rows", lambda loop: packings.append(1) or pack(loop)
    )
    assert batch.solve_compiled(usage, np.ones(60), size, start) == pytest.approx(np.r_[130, start[1:] + 2])
    assert len(packings) > 1


def test_a_problem_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(incremental, "MOST_ENTRIES", 2)
    with pytest.raises(InputError, match="3 entries"):
        batch.solve_compiled(csc_array(np.ones((1, 3))), np.ones(1), np.ones(3), np.zeros(3))
