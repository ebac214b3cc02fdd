"""Continuous batching: requests queue, are prefilled in chunks beside decoding, and fill a cache.

Each group of replicas works in lockstep. While a group only decodes, all its steps until the next request
ends or arrives are one event on the engine's clock, called a run. Times here count from the job's start, so
that their rounding, and with it the order of events, does not depend on when the job starts.

A large service has a million events, so their code uses `if` where `min` and `max` would be slower.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from heapq import heappop, heappush, heapreplace
from math import ceil, inf
from typing import NamedTuple

import numpy as np

from rackfabric.base import progress
from rackfabric.base.approximations import THRESHOLDS
from rackfabric.base.arrays import Floats, Ints
from rackfabric.engine.driver import DrivenJob
from rackfabric.formats.requests import Requests
from rackfabric.workloads.serving.request_times import RequestTimes
from rackfabric.workloads.serving.step_times import StepTimes

_CACHED_SHAPES = 1 << 16
_REQUESTS_A_REPORT = 1024
_MOST_REQUESTS = 1 << 32

# A step's decoding sequences, its prompts' tokens on the busiest replica and on all, and caches under way.
_Shape = tuple[int, int, int, int]
# The busiest replica's tokens, its decoding's attention by the context, and the step's time by attention.
_Timing = tuple[float, Callable[[float], float], Callable[[float], float]]


class PoolLimits(NamedTuple):
    """Groups of `replicas` each. The limits are for a group."""

    steps: StepTimes
    replicas: int
    chunk_tokens: int
    most_sequences: float = inf
    cache_bytes: float = inf
    drafts: int = 0
    tokens_a_step: float = 1.0


def _timing(
    pool: PoolLimits, number: int, sequences: int, most_tokens: int, all_tokens: int, sending: int
) -> _Timing:
    batch = max(sequences / pool.replicas, 1.0) if sequences else 0.0  # the busiest replica's sequences
    tokens = batch * (1 + pool.drafts) + most_tokens
    mean_tokens = (sequences * (1 + pool.drafts) + all_tokens) / pool.replicas
    by_attention = pool.steps.by_attention(
        number, tokens, all_tokens > 0, round(min(mean_tokens / tokens, 1.0), 9), sending
    )
    return tokens, pool.steps.attention_by_context(batch or 1.0), by_attention


def _prompt_budget(pool: PoolLimits, sequences: int) -> int:
    """Return the prompts' tokens that a replica takes in a step in which its group decodes `sequences`."""
    decode_tokens = int(max(sequences / pool.replicas, 1.0) * (1 + pool.drafts)) if sequences else 0
    return max(pool.chunk_tokens - decode_tokens, 1)


@dataclass(eq=False, slots=True)
class _ReplicaGroup:
    pool: PoolLimits
    index: int
    senders_free_s: list[float]  # a heap of when each replica can send again
    timing: Callable[[int, int, int, int], _Timing] = field(init=False)  # of a `_Shape`
    prompt_budget: Callable[[int], int] = field(init=False)
    queue: deque[int] = field(default_factory=deque)  # to prefill
    handed_over: deque[int] = field(default_factory=deque)  # prefilled elsewhere, and waiting for room
    # A heap of last step x `_MOST_REQUESTS` + request. Numbers compare much faster than pairs.
    decoding: list[int] = field(default_factory=list)
    admitted: int = 0
    held_bytes: float = 0.0
    cached_tokens: float = 0.0
    step: int = 0
    # The steps so far, with their tokens and their seconds of attention: without a prompt, and with one.
    work: list[list[float]] = field(default_factory=lambda: [[0.0] * 3, [0.0] * 3])
    # The present run has `steps` of `step_s` each, of which it had done `steps_done` at `since_s`.
    is_idle: bool = True
    steps: int = 0
    step_s: float = 0.0
    steps_done: float = 0.0
    since_s: float = 0.0
    shape: _Shape = (0, 0, 0, 0)
    tokens: float = 0.0
    attention_s: float = 0.0
    prefilled: list[int] = field(default_factory=list)  # the requests whose prompts it ends
    timers: int = 0  # how many were set for its ends. Only the last one counts.


class _CacheUnderWay(NamedTuple):
    sender: _ReplicaGroup
    time_s: float  # without its wait for the sender
    end_s: float


class RequestScheduler:
    """Serves requests on a pool that decodes, and that also prefills unless there is a pool for that.

    `cache_bytes` are each request's cache after its prompt, and after its answer. With a `concurrency`, that
    many requests arrive at once, and each later one when another ends.
    """

    def __init__(
        self,
        job: DrivenJob,
        decode: PoolLimits,
        prefill: PoolLimits | None,
        requests: Requests,
        cache_bytes: tuple[Floats, Floats],
        cost_s: float,
        concurrency: int = 0,
    ) -> None:
        self._job, self._at, self._start_s, self._now_s = job, job.at, job.now_s, 0.0
        self._cost_s, self._concurrency = cost_s, concurrency
        self._decoders = _groups_of(decode)
        self._prefillers = _groups_of(prefill) if prefill else self._decoders
        self._has_prefill_pool = prefill is not None
        self._request_counts = np.zeros(len(self._decoders), np.int32)
        self._prompt_counts = np.zeros(len(self._prefillers), np.int32) if prefill else self._request_counts
        self._arrival_s, self._inputs = requests.arrival_s.tolist(), requests.input_tokens.tolist()
        self._prompt_bytes, self._whole_bytes = (sizes.tolist() for sizes in cache_bytes)
        count = len(self._inputs)
        self._first_s, self._end_s, self._prefilled = [inf] * count, [inf] * count, [0] * count
        self._decode_steps_of = (
            np.ceil((requests.output_tokens - 1) / decode.tokens_a_step - 1e-9).astype(int).tolist()
        )
        self._next_arrival_s = inf  # if requests arrive at their own times
        self._sending: dict[int, _CacheUnderWay] = {}  # by request
        self._arrived = self._ended = self._decode_steps = self._sequence_steps = 0
        self._most_held_bytes, self._waited_for_cache = 0.0, False
        self._counts_work = False
        self.sent_bytes = 0.0  # to each GPU of the receiving replicas, summed over all caches

    def start(self, until_ended: int, starts_warm: bool, when_done: Callable[[RequestTimes], None]) -> None:
        """Serve until that many requests have ended. With `starts_warm`, the first ones skip prefill."""
        self._until_ended, self._when_done = until_ended, when_done
        if not self._concurrency:
            self._await_arrival()
        for request in range(self._concurrency):
            if starts_warm:
                self._arrived += 1
                self._hand_to_decoding(request)
            else:
                self._next_arrival()

    def _finish(self) -> None:
        self._arrival_s[self._arrived :] = [inf] * (len(self._inputs) - self._arrived)
        batch = self._sequence_steps / max(self._decode_steps, 1) / self._decoders[0].pool.replicas
        fullest = self._most_held_bytes / self._decoders[0].pool.cache_bytes
        arrival_s, first_s, end_s = map(np.array, (self._arrival_s, self._first_s, self._end_s))
        self._until_ended = len(self._inputs) + 1  # If the job stays, the rest are served but not reported.
        events = sum(group.timers for group in {*self._prefillers, *self._decoders})
        self._when_done(
            RequestTimes(arrival_s, first_s, end_s, batch, fullest, self._waited_for_cache, events)
        )

    # What the job asks between the events.

    def work_done(self, by_prefill_pool: bool) -> Floats:
        """Return a pool's `work` since the first call, as groups x (without a prompt, with one) x 3 sums."""
        self._counts_work = True
        groups = self._prefillers if by_prefill_pool else self._decoders
        work, now_s = np.array([group.work for group in groups]), self._job.now_s - self._start_s
        for group in (group for group in groups if group.steps):
            steps, prefills = group.steps_done + (now_s - group.since_s) / group.step_s, group.shape[2] > 0
            work[group.index, int(prefills)] += steps, steps * group.tokens, steps * group.attention_s
        return work

    def change_times(self, prefill: StepTimes, decode: StepTimes) -> None:
        """Go on at other step times. Steps and caches that are under way keep their progress."""
        now_s, before = self._job.now_s - self._start_s, self._decoders[0].pool.steps
        if decode is before:
            return
        pools = [(self._decoders, decode), (self._prefillers, prefill)]
        for groups, steps in pools if self._has_prefill_pool else pools[:1]:
            _use_times(groups, steps)
            for group in (group for group in groups if group.steps):
                if (step_s := group.timing(*group.shape)[2](group.attention_s)) != group.step_s:
                    group.steps_done += (now_s - group.since_s) / group.step_s
                    group.since_s, group.step_s = now_s, step_s
                    self._set_end(group, now_s)
        stretch = {
            request: self._s_per_byte(decode, sent.sender, request)
            / self._s_per_byte(before, sent.sender, request)
            for request, sent in self._sending.items()
        }
        changed = {self._sending[request].sender for request, times in stretch.items() if times != 1}
        for sender in changed:
            sender.senders_free_s = [now_s] * sender.pool.replicas
        for request, (sender, time_s, end_s) in self._sending.items():
            if sender in changed:
                self._queue_cache(sender, request, min(time_s, end_s - now_s) * stretch[request])

    # Arrivals.

    def _next_arrival(self) -> None:
        """Under a concurrency, let another request arrive now."""
        if (request := self._arrived) < len(self._inputs):
            self._arrived += 1
            self._arrival_s[request], due_s = self._now_s, self._now_s + self._cost_s
            self._at(self._start_s + due_s, self._arrive, request, due_s)

    def _await_arrival(self) -> None:
        """Set a timer for only the next of the timed arrivals. With all set, every event is slower."""
        is_last = self._arrived == len(self._inputs)
        due_s = self._next_arrival_s = inf if is_last else self._arrival_s[self._arrived] + self._cost_s
        self._at(self._start_s + due_s, self._take_arrivals, due_s)

    def _take_arrivals(self, now_s: float) -> None:
        """Take the timed arrivals that are due. They come before all else that happens at the same time."""
        while self._next_arrival_s <= now_s:
            self._arrive(self._arrived, now_s)
            self._arrived += 1
            self._await_arrival()

    def _arrive(self, request: int, now_s: float) -> None:
        self._now_s, group = now_s, self._prefillers[_least_busy(self._prompt_counts)]
        group.queue.append(request)
        self._wake(group)

    # Runs of steps.

    def _wake(self, group: _ReplicaGroup) -> None:
        """Have a group look at its queues: now if it is idle, and else when its current step ends."""
        if group.is_idle:  # An empty run, so that requests which arrive at this moment join the same step.
            group.is_idle, group.since_s, group.steps_done = False, self._now_s, 0.0
            self._set_end(group, self._now_s)
        elif group.steps > 1:
            steps = ceil(group.steps_done + (self._now_s - group.since_s) / group.step_s) or 1
            if steps < group.steps:
                group.steps = steps
                self._set_end(group, self._now_s)

    def _set_end(self, group: _ReplicaGroup, now_s: float) -> None:
        end_s = group.since_s + (group.steps - group.steps_done) * group.step_s
        if end_s < now_s:  # by rounding
            end_s = now_s
        group.timers += 1
        self._at(self._start_s + end_s, self._end_run, group, group.timers, end_s)

    def _start_run(self, group: _ReplicaGroup) -> None:
        while group.handed_over and self._admit(group, group.handed_over[0]):
            self._start_decoding(group, group.handed_over.popleft())
        most_tokens, all_tokens, attention_s = self._take_chunks(group) if group.queue else (0, 0, 0.0)
        sequences, steps = len(group.decoding), 1
        if not (sequences or all_tokens):
            group.is_idle, group.steps = True, 0
            return
        shape = group.shape = sequences, most_tokens, all_tokens, len(self._sending)
        group.tokens, attention_by_context, by_attention = group.timing(*shape)
        if sequences:
            if not all_tokens:
                steps = group.decoding[0] // _MOST_REQUESTS - group.step
                if steps > THRESHOLDS.serving_run_steps:
                    steps = THRESHOLDS.serving_run_steps
            context = group.cached_tokens / sequences + (steps - 1) / 2 * group.pool.tokens_a_step
            attention_s += attention_by_context(context)
        group.steps, group.step_s, group.attention_s = steps, by_attention(attention_s), attention_s
        group.since_s, group.steps_done = self._now_s, 0.0
        group.timers += 1  # This is `_set_end`, without the cost of a call.
        end_s = self._now_s + steps * group.step_s
        self._at(self._start_s + end_s, self._end_run, group, group.timers, end_s)

    def _take_chunks(self, group: _ReplicaGroup) -> tuple[int, int, float]:
        """Give each chunk of the queued prompts to the least busy replica.

        Return the most tokens of any replica, all the tokens, and the longest attention of any replica.
        """
        pool, queue, budget = group.pool, group.queue, group.prompt_budget(len(group.decoding))
        replicas = [(0, 0.0)] * pool.replicas  # a heap of each one's tokens and attention
        most_tokens, most_attention_s, all_tokens = 0, 0.0, 0
        unfinished: list[int] = []
        while queue and replicas[0][0] < budget:
            request, (tokens, attention_s) = queue[0], replicas[0]
            done = self._prefilled[request]
            if not (done or self._has_prefill_pool or self._admit(group, request)):
                break
            taken = left = self._inputs[request] - done
            if tokens + left > budget:
                taken = budget - tokens
            tokens += taken
            attention_s += pool.steps.prefill_attention_s(taken, done)
            heapreplace(replicas, (tokens, attention_s))
            if tokens > most_tokens:
                most_tokens = tokens
            if attention_s > most_attention_s:
                most_attention_s = attention_s
            all_tokens += taken
            self._prefilled[request] += taken
            (group.prefilled if taken == left else unfinished).append(queue.popleft())
        if unfinished:
            queue.extendleft(reversed(unfinished))
        return most_tokens, all_tokens, most_attention_s

    def _end_run(self, group: _ReplicaGroup, timer: int, now_s: float) -> None:
        if self._next_arrival_s <= now_s:
            self._take_arrivals(now_s)
        if timer != group.timers or self._job.has_left:
            return
        self._now_s = now_s
        steps, decoding, tokens_a_step = group.steps, group.decoding, group.pool.tokens_a_step
        group.step += steps
        if self._counts_work:
            work = group.work[group.shape[2] > 0]
            work[0] += steps
            work[1] += steps * group.tokens
            work[2] += steps * group.attention_s
        if decoding:
            self._decode_steps += steps
            self._sequence_steps += (sequence_steps := steps * len(decoding))
            group.cached_tokens += sequence_steps * tokens_a_step
        while decoding and decoding[0] // _MOST_REQUESTS <= group.step:
            request = heappop(decoding) % _MOST_REQUESTS
            group.cached_tokens -= self._inputs[request] + self._decode_steps_of[request] * tokens_a_step
            self._end(group, request)
        if group.prefilled:
            for request in group.prefilled:
                (self._send_cache if self._has_prefill_pool else self._start_decoding)(group, request)
            group.prefilled.clear()
        self._start_run(group)
        if self._ended >= self._until_ended:
            self._finish()

    # A request's way through a group.

    def _admit(self, group: _ReplicaGroup, request: int) -> bool:
        """Admit a request if its whole cache fits, so that none is ever evicted."""
        pool, held_bytes = group.pool, group.held_bytes + self._whole_bytes[request]
        if group.admitted and (group.admitted >= pool.most_sequences or held_bytes > pool.cache_bytes):
            self._waited_for_cache |= held_bytes > pool.cache_bytes
            return False
        group.admitted += 1
        group.held_bytes = held_bytes
        if held_bytes > self._most_held_bytes:
            self._most_held_bytes = held_bytes
        return True

    def _start_decoding(self, group: _ReplicaGroup, request: int) -> None:
        self._first_s[request] = self._now_s
        if steps := self._decode_steps_of[request]:
            heappush(group.decoding, (group.step + steps) * _MOST_REQUESTS + request)
            group.cached_tokens += self._inputs[request]
        else:
            self._end(group, request)

    def _end(self, group: _ReplicaGroup, request: int) -> None:
        if not self._ended % _REQUESTS_A_REPORT:
            progress.report("requests", self._ended, self._until_ended)
        self._end_s[request], self._ended = self._now_s, self._ended + 1
        group.admitted -= 1
        group.held_bytes -= self._whole_bytes[request]
        self._request_counts[group.index] -= 1
        if self._concurrency:
            self._next_arrival()

    # Caches between the pools.

    def _send_cache(self, group: _ReplicaGroup, request: int) -> None:
        """A replica sends its caches one after another, at a rate that depends on how many are under way."""
        self._prompt_counts[group.index] -= 1
        self.sent_bytes += self._prompt_bytes[request]
        self._sending[request] = _CacheUnderWay(group, inf, inf)  # It counts itself.
        s_per_byte = self._s_per_byte(self._decoders[0].pool.steps, group, request)
        self._queue_cache(group, request, self._prompt_bytes[request] * s_per_byte)

    def _s_per_byte(self, steps: StepTimes, sender: _ReplicaGroup, request: int) -> float:
        """A request gets its decode group only when its cache is there. Until then, the groups take turns."""
        return steps.cache_s_per_byte(sender.index, request % len(self._decoders), len(self._sending))

    def _queue_cache(self, sender: _ReplicaGroup, request: int, time_s: float) -> None:
        end_s = max(sender.senders_free_s[0], self._now_s) + time_s
        heapreplace(sender.senders_free_s, end_s)
        sent = self._sending[request] = _CacheUnderWay(sender, time_s, end_s)
        self._at(self._start_s + end_s, self._cache_arrived, request, sent)

    def _cache_arrived(self, request: int, sent: _CacheUnderWay) -> None:
        if self._sending.get(request) is sent:
            self._take_arrivals(sent.end_s)
            self._now_s = self._sending.pop(request).end_s
            self._hand_to_decoding(request)

    def _hand_to_decoding(self, request: int) -> None:
        group = self._decoders[_least_busy(self._request_counts)]
        group.handed_over.append(request)
        self._wake(group)


def _groups_of(pool: PoolLimits) -> list[_ReplicaGroup]:
    groups = [_ReplicaGroup(pool, index, [0.0] * pool.replicas) for index in range(len(pool.steps.set_of))]
    _use_times(groups, pool.steps)
    return groups


def _use_times(groups: list[_ReplicaGroup], steps: StepTimes) -> None:
    """The groups of a set meet the same few shapes of step again and again, so they share a cache."""
    pool = groups[0].pool._replace(steps=steps)
    timings = {
        number: lru_cache(_CACHED_SHAPES)(partial(_timing, pool, number)) for number in set(steps.set_of)
    }
    prompt_budget = cache(partial(_prompt_budget, pool))
    for group, number in zip(groups, steps.set_of, strict=True):
        group.pool, group.timing, group.prompt_budget = pool, timings[number], prompt_budget


def _least_busy(counts: Ints) -> int:
    """Return the group with the fewest requests, and count one more on it."""
    index = int(counts.argmin())
    counts[index] += 1
    return index
