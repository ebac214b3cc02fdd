"""The request scheduler against queueing theory and hand arithmetic, on steps of a known time."""

import numpy as np
import pytest
from pytest import approx

from rackfabric.base.approximations import THRESHOLDS
from rackfabric.engine.events import EventQueue
from rackfabric.formats.requests import Requests
from rackfabric.workloads.serving.scheduler import PoolLimits, RequestScheduler


class Steps:
    """A step takes a fixed time, and some more for each token."""

    def __init__(self, fixed_s=0.0, token_s=0.0, groups=1, byte_s=1.0):
        self.fixed_s, self.token_s, self.set_of, self.byte_s = fixed_s, token_s, [0] * groups, byte_s

    def by_attention(self, number, tokens, prefills, mean_token_ratio, sending):
        return lambda attention_s: self.fixed_s + tokens * self.token_s

    def attention_by_context(self, sequences):
        return lambda context: 0.0

    def prefill_attention_s(self, tokens, done):
        return 0.0

    def cache_s_per_byte(self, sender, receiver, sending):
        return self.byte_s


class Clock(EventQueue):
    """Stands for the job."""

    has_left = False


def served(
    pool,
    arrival_s,
    inputs,
    outputs,
    prefill=None,
    cache_bytes=(0.0, 0.0),
    cost_s=0.0,
    concurrency=0,
    changes=(),
):
    columns, clock, done = (
        np.broadcast_arrays(np.array(arrival_s, float), inputs, outputs, *cache_bytes),
        Clock(),
        [],
    )
    scheduler = RequestScheduler(
        clock, pool, prefill, Requests(*columns[:3]), tuple(columns[3:]), cost_s, concurrency
    )
    scheduler.start(len(columns[0]), False, done.append)
    for time_s, steps in changes:
        clock.at(time_s, scheduler.change_times, steps, steps)
    while not done:
        assert clock.run_next()
    return done[0]


def poisson(rate, count, seed=0):
    return np.cumsum(np.random.default_rng(seed).exponential(1 / rate, count))


@pytest.mark.parametrize("load", [0.3, 0.7])
@pytest.mark.parametrize("spread", [0, 9])
@pytest.mark.slow
def test_one_request_at_a_time_waits_as_pollaczek_and_khinchine_say(load, spread):
    outputs = np.random.default_rng(1).integers(10 - spread, 11 + spread, 40_000)
    service_s = outputs * 0.1
    rate = load / service_s.mean()
    run = served(PoolLimits(Steps(0.1), 1, 100, most_sequences=1), poisson(rate, len(outputs)), 5, outputs)
    waits_s = run.end_s - run.arrival_s - service_s
    assert waits_s.mean() == approx(rate * (service_s**2).mean() / (2 * (1 - load)), rel=0.06)


def test_sequences_that_share_a_steps_time_are_a_processor_sharing_queue():
    # Whatever the answers' lengths, the mean time in such a queue is the mean work / (1 - load).
    outputs = np.random.default_rng(2).integers(100, 900, 20_000)
    run = served(PoolLimits(Steps(token_s=1e-3), 1, 100), poisson(1.2, len(outputs)), 1, outputs)
    assert (run.end_s - run.arrival_s).mean() == approx(0.5 / (1 - 0.6), rel=0.06)


def test_a_long_prompt_goes_in_chunks_that_hold_back_the_decoding():
    # The first is prefilled in 1.1 s, and has decoded one token when the second's turn comes, at 2.11 s.
    run = served(PoolLimits(Steps(1.0, 0.01), 1, 101), [0, 1.5], [10, 200], [6, 1])
    assert run.first_token_s == approx([1.1, 2.11 + 2 * 2.01])
    assert run.end_s[0] == approx(1.1 + 3 * 1.01 + 2 * 2.01)


def test_a_full_cache_holds_requests_in_the_queue():
    run = served(PoolLimits(Steps(1.0), 1, 100, cache_bytes=25), [0, 0, 0], 1, 4, cache_bytes=(1.0, 10.0))
    assert run.end_s == approx([4, 4, 8]) and run.fullest_cache == 0.8


def test_a_replica_sends_its_caches_one_after_another_and_the_hosts_add_their_cost():
    pool = PoolLimits(Steps(1.0), 1, 100)
    run = served(pool, [0, 0], 10, 3, prefill=pool, cache_bytes=(5.0, 6.0), cost_s=0.5)
    assert run.first_token_s == approx([6.5, 11.5]) and run.end_s == approx([8.5, 13.5])


def test_accepted_drafts_shorten_an_answer():
    run = served(PoolLimits(Steps(1.0), 1, 100, drafts=2, tokens_a_step=2.5), [0], 1, 101)
    assert run.end_s == approx([1 + 40])


def test_a_closed_load_starts_a_request_when_one_ends_and_uses_every_server():
    run = served(PoolLimits(Steps(1.0, groups=2), 1, 100, most_sequences=1), [0] * 6, 1, 5, concurrency=2)
    assert run.arrival_s == approx([0, 0, 5, 5, 10, 10]) and run.end_s == approx(run.arrival_s + 5)


@pytest.mark.parametrize("seed", range(8))
def test_taking_many_steps_at_once_changes_no_time(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    pool = PoolLimits(Steps(0.01, 1e-4, int(rng.integers(1, 4))), int(rng.integers(1, 4)), 300, cache_bytes=9)
    load = poisson(5, 60, seed), rng.integers(1, 900, 60), rng.integers(1, 200, 60)
    at_once = served(pool, *load, cache_bytes=(1.0, 1.0))
    monkeypatch.setattr(THRESHOLDS, "serving_run_steps", 1)
    assert served(pool, *load, cache_bytes=(1.0, 1.0)).end_s == approx(at_once.end_s)


def test_a_request_that_arrives_just_as_a_step_ends_joins_the_next_step():
    # Steps take 4 s. The first is under way when the second request arrives, and ends as the third does.
    run = served(PoolLimits(Steps(4.0), 1, 100), [0, 1, 4], 5, 1)
    assert run.first_token_s.tolist() == [4, 8, 8]


def test_steps_under_way_keep_their_progress_when_the_times_change():
    # Of 10 steps, 2.5 take 1 s each, 2 take 4 s each, and the other 5.5 take 1 s again.
    run = served(PoolLimits(Steps(1.0), 1, 100), [0], 1, 10, changes=[(2.5, Steps(4.0)), (10.5, Steps(1.0))])
    assert run.end_s == approx([16])


def test_a_request_waits_for_the_end_of_a_step_that_was_slowed():
    # Half of the third step is left at 2.5 s, and takes 2 s. Then the second prompt takes a step of 4 s.
    run = served(PoolLimits(Steps(1.0), 1, 100), [0, 3], 1, 10, changes=[(2.5, Steps(4.0))])
    assert run.first_token_s == approx([1, 8.5])


def test_caches_under_way_and_queued_feel_a_change():
    # Two caches of 5 bytes leave from 1 s. From 3 s to 9 s a byte takes 3 s, so 4 bytes have gone by then.
    pool, changes = PoolLimits(Steps(1.0), 1, 100), [(3, Steps(1.0, byte_s=3.0)), (9, Steps(1.0))]
    run = served(pool, [0, 0], 10, 1, prefill=pool, cache_bytes=(5.0, 6.0), changes=changes)
    assert run.first_token_s == approx([10, 15])
