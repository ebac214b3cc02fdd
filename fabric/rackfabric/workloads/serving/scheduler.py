"""Continuous batching: requests queue, are prefilled in chunks beside decoding, and fill a cache.

Each group of replicas works in lockstep. While a group only decodes, all its steps until the next request
ends or arrives are one event, called a run.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from heapq import heappop, heappush, heapreplace
from math import ceil, inf
from typing import NamedTuple, Protocol

import numpy as np

from rackfabric.base import progress
from rackfabric.base.arrays import Floats, Ints
from rackfabric.base.progress import garbage_collection_paused
from rackfabric.engine.events import EventQueue
from rackfabric.formats.requests import Requests

_CACHED_STEPS = 1 << 16
_LONGEST_RUN = 256  # steps. Within a run, a step's time is taken to grow linearly with the caches.


class StepTimer(Protocol):
    """The times of a pool's steps. See `StepTimes`."""

    def prefill_attention_s(self, tokens: float, done: float) -> float: ...

    def step_s(
        self,
        number: int,
        tokens: float,
        attention_s: float,
        prefills: bool,
        mean_token_ratio: float,
        sending: int,
    ) -> float: ...

    def decode_attention_s(self, sequences: float, context: float) -> float: ...

    def cache_s_per_byte(self, sending: int) -> float: ...


class Pool(NamedTuple):
    """Groups of `replicas` each. `sets[group]` is a group's set in `steps`. The limits are for a group."""

    steps: StepTimer
    sets: list[int]
    replicas: int
    chunk_tokens: int
    most_sequences: float = inf
    cache_bytes: float = inf
    drafts: int = 0
    tokens_a_step: float = 1.0


class Served(NamedTuple):
    """Each request's times; inf for what had not happened when the run stopped."""

    arrival_s: Floats
    first_token_s: Floats
    end_s: Floats
    mean_batch: float  # of a replica, over the steps in which it decodes
    fullest_cache: float  # as a share of the room for it
    waited_for_cache: bool = False


class _Prefill(NamedTuple):
    """The chunks of prompts in one step: the most tokens and attention of any replica, and all tokens."""

    most_tokens: int = 0
    attention_s: float = 0.0
    all_tokens: int = 0


_NO_PREFILL = _Prefill()


def _step_s(
    pool: Pool, subset: int, sequences: int, context: float, prefill: _Prefill, sending: int
) -> float:
    """Return the time of a step in which a group decodes `sequences` of a mean `context`, and prefills."""
    batch = max(sequences / pool.replicas, 1.0) if sequences else 0.0  # the busiest replica's sequences
    tokens = batch * (1 + pool.drafts) + prefill.most_tokens
    all_tokens = sequences * (1 + pool.drafts) + prefill.all_tokens
    attention_s = prefill.attention_s
    if sequences:
        attention_s += pool.steps.decode_attention_s(batch, context)
    mean_token_ratio = round(min(all_tokens / (tokens * pool.replicas), 1.0), 9)
    return pool.steps.step_s(subset, tokens, attention_s, prefill.all_tokens > 0, mean_token_ratio, sending)


@dataclass(eq=False, slots=True)
class _ReplicaGroup:
    pool: Pool
    index: int
    step_s: Callable[[int, float, _Prefill, int], float]  # `_step_s` for this group's pool and set
    queue: deque[int] = field(default_factory=deque)  # to prefill
    handed_over: deque[int] = field(default_factory=deque)  # prefilled elsewhere, and waiting for room
    decoding: list[tuple[int, int]] = field(default_factory=list)  # a heap of (last step, request)
    senders_free_s: list[float] = field(default_factory=list)  # a heap of when each replica can send again
    admitted: int = 0
    held_bytes: float = 0.0
    cached_tokens: float = 0.0
    step: int = 0
    run: "_RunOfSteps | None" = None


@dataclass(eq=False, slots=True)
class _RunOfSteps:
    start_s: float
    step_s: float
    steps: int
    prefilled: list[int]


def _groups_of(pool: Pool) -> list[_ReplicaGroup]:
    # The groups of a set meet the same few shapes of step again and again.
    step_s = {subset: lru_cache(_CACHED_STEPS)(partial(_step_s, pool, subset)) for subset in set(pool.sets)}
    return [
        _ReplicaGroup(pool, index, step_s[subset], senders_free_s=[0.0] * pool.replicas)
        for index, subset in enumerate(pool.sets)
    ]


class Scheduler:
    """Serves requests on a pool that decodes, and that also prefills unless there is a pool for that.

    `cache_bytes` are each request's cache after its prompt, and after its answer. With a `concurrency`, that
    many requests arrive at once, and each later one when another ends.
    """

    def __init__(
        self,
        decode: Pool,
        prefill: Pool | None,
        requests: Requests,
        cache_bytes: tuple[Floats, Floats],
        cost_s: float,
        concurrency: int = 0,
    ) -> None:
        self._events, self._cost_s, self._concurrency = EventQueue(), cost_s, concurrency
        self._decoders = _groups_of(decode)
        self._prefillers = _groups_of(prefill) if prefill else self._decoders
        self._has_prefill_pool = prefill is not None
        self._prompt_counts = np.zeros(len(self._prefillers), np.int64)
        self._request_counts = np.zeros(len(self._decoders), np.int64)
        self._arrival_s, self._inputs, self._outputs = (column.tolist() for column in requests)
        self._prompt_bytes, self._whole_bytes = (sizes.tolist() for sizes in cache_bytes)
        count = len(self._inputs)
        self._first_s, self._end_s, self._prefilled = [inf] * count, [inf] * count, [0] * count
        self._decode_steps_of = (
            np.ceil((requests.output_tokens - 1) / decode.tokens_a_step - 1e-9).astype(int).tolist()
        )
        self._next_arrival_s = inf  # if requests arrive at their own times
        self._arrived = self._ended = self._sending = 0
        self._decode_steps = self._sequence_steps = 0
        self._fullest, self._waited_for_cache = 0.0, False

    @garbage_collection_paused()
    def run(self, until_ended: int, starts_warm: bool = False) -> Served:
        """Serve until that many requests have ended. With `starts_warm`, the first ones skip prefill."""
        if not self._concurrency:
            self._await_arrival()
        for request in range(self._concurrency):
            if starts_warm:
                self._arrived += 1
                self._hand_to_decoding(request)
            else:
                self._next_arrival()
        reported = 0
        while self._ended < until_ended and self._events.run_next():
            if self._ended >= reported:
                progress.report("requests", self._ended, until_ended)
                reported += 1024
        self._arrival_s[self._arrived :] = [inf] * (len(self._inputs) - self._arrived)
        batch = self._sequence_steps / max(self._decode_steps, 1) / self._decoders[0].pool.replicas
        arrival_s, first_s, end_s = map(np.array, (self._arrival_s, self._first_s, self._end_s))
        return Served(arrival_s, first_s, end_s, batch, self._fullest, self._waited_for_cache)

    def _next_arrival(self) -> None:
        """Under a concurrency, let another request arrive now."""
        if (request := self._arrived) < len(self._inputs):
            self._arrived += 1
            self._arrival_s[request] = self._events.now_s
            self._events.at(self._events.now_s + self._cost_s, partial(self._arrive, request))

    def _await_arrival(self) -> None:
        """Queue only the next of the timed arrivals. With all of them queued, every event is slower."""
        is_last = self._arrived == len(self._inputs)
        self._next_arrival_s = inf if is_last else self._arrival_s[self._arrived] + self._cost_s
        self._events.at(self._next_arrival_s, self._take_arrivals)

    def _take_arrivals(self) -> None:
        """Take the timed arrivals that are due. They come before all else that happens at the same time."""
        while self._next_arrival_s <= self._events.now_s:
            self._arrive(self._arrived)
            self._arrived += 1
            self._await_arrival()

    def _arrive(self, request: int) -> None:
        counts = self._prompt_counts if self._has_prefill_pool else self._request_counts
        group = self._prefillers[_least_busy(counts)]
        group.queue.append(request)
        self._wake(group)

    def _wake(self, group: _ReplicaGroup) -> None:
        """Have a group look at its queues: now if it is idle, and else when its current step ends."""
        now_s, run = self._events.now_s, group.run
        if run is None:  # An empty run, so that requests which arrive at this moment join the same step.
            run = group.run = _RunOfSteps(now_s, 0.0, 0, [])
        elif run.steps > 1 and (steps := max(ceil((now_s - run.start_s) / run.step_s), 1)) < run.steps:
            run = group.run = _RunOfSteps(run.start_s, run.step_s, steps, [])
        else:
            return
        self._events.at(max(run.start_s + run.steps * run.step_s, now_s), partial(self._end_run, group, run))

    def _admit(self, group: _ReplicaGroup, request: int) -> bool:
        """Admit a request if its whole cache fits, so that none is ever evicted."""
        pool, held_bytes = group.pool, group.held_bytes + self._whole_bytes[request]
        if group.admitted and (group.admitted >= pool.most_sequences or held_bytes > pool.cache_bytes):
            self._waited_for_cache |= held_bytes > pool.cache_bytes
            return False
        group.admitted += 1
        group.held_bytes = held_bytes
        self._fullest = max(self._fullest, held_bytes / pool.cache_bytes)
        return True

    def _start_run(self, group: _ReplicaGroup) -> None:
        while group.handed_over and self._admit(group, group.handed_over[0]):
            self._start_decoding(group, group.handed_over.popleft())
        prefill, prefilled = self._take_chunks(group) if group.queue else (_NO_PREFILL, [])
        sequences, steps, context = len(group.decoding), 1, 0.0
        if sequences:
            if not prefill.all_tokens:
                steps = min(group.decoding[0][0] - group.step, _LONGEST_RUN)
            context = group.cached_tokens / sequences + (steps - 1) / 2 * group.pool.tokens_a_step
        elif not prefill.all_tokens:
            group.run = None
            return
        now_s, step_s = self._events.now_s, group.step_s(sequences, context, prefill, self._sending)
        run = group.run = _RunOfSteps(now_s, step_s, steps, prefilled)
        self._events.at(now_s + steps * step_s, partial(self._end_run, group, run))

    def _take_chunks(self, group: _ReplicaGroup) -> tuple[_Prefill, list[int]]:
        """Give each chunk of the queued prompts to the least busy replica. Also return those that end."""
        pool, queue, sequences = group.pool, group.queue, len(group.decoding)
        decode_tokens = int(max(sequences / pool.replicas, 1.0) * (1 + pool.drafts)) if sequences else 0
        budget = max(pool.chunk_tokens - decode_tokens, 1)
        replicas = [(0, 0.0)] * pool.replicas  # a heap of each one's tokens and attention
        most_tokens, most_attention_s, all_tokens = 0, 0.0, 0
        ended: list[int] = []
        unfinished: list[int] = []
        while queue and replicas[0][0] < budget:
            request, (tokens, attention_s) = queue[0], replicas[0]
            done = self._prefilled[request]
            if not (done or self._has_prefill_pool or self._admit(group, request)):
                break
            taken = min(self._inputs[request] - done, budget - tokens)
            tokens += taken
            attention_s += pool.steps.prefill_attention_s(taken, done)
            heapreplace(replicas, (tokens, attention_s))
            most_tokens, most_attention_s = max(most_tokens, tokens), max(most_attention_s, attention_s)
            all_tokens += taken
            self._prefilled[request] += taken
            (ended if done + taken == self._inputs[request] else unfinished).append(queue.popleft())
        queue.extendleft(reversed(unfinished))
        return _Prefill(most_tokens, most_attention_s, all_tokens), ended

    def _end_run(self, group: _ReplicaGroup, run: _RunOfSteps) -> None:
        self._take_arrivals()
        if group.run is not run:
            return  # `_wake` has replaced it with a shorter run.
        pool, decoding = group.pool, group.decoding
        group.step += run.steps
        if decoding:
            self._decode_steps += run.steps
            self._sequence_steps += run.steps * len(decoding)
            group.cached_tokens += run.steps * len(decoding) * pool.tokens_a_step
        while decoding and decoding[0][0] <= group.step:
            request = heappop(decoding)[1]
            group.cached_tokens -= self._inputs[request] + self._decode_steps_of[request] * pool.tokens_a_step
            self._end(group, request)
        for request in run.prefilled:
            if self._has_prefill_pool:
                self._queue_cache(group, request)
            else:
                self._start_decoding(group, request)
        self._start_run(group)

    def _start_decoding(self, group: _ReplicaGroup, request: int) -> None:
        self._first_s[request] = self._events.now_s
        if steps := self._decode_steps_of[request]:
            heappush(group.decoding, (group.step + steps, request))
            group.cached_tokens += self._inputs[request]
        else:
            self._end(group, request)

    def _end(self, group: _ReplicaGroup, request: int) -> None:
        self._end_s[request], self._ended = self._events.now_s, self._ended + 1
        group.admitted -= 1
        group.held_bytes -= self._whole_bytes[request]
        self._request_counts[group.index] -= 1
        if self._concurrency:
            self._next_arrival()

    def _queue_cache(self, group: _ReplicaGroup, request: int) -> None:
        """A replica sends its caches one after another, at a rate that depends on how many are under way."""
        self._prompt_counts[group.index] -= 1
        self._sending += 1
        time_s = self._prompt_bytes[request] * self._decoders[0].pool.steps.cache_s_per_byte(self._sending)
        end_s = max(group.senders_free_s[0], self._events.now_s) + time_s
        heapreplace(group.senders_free_s, end_s)
        self._events.at(end_s, partial(self._cache_arrived, request))

    def _cache_arrived(self, request: int) -> None:
        self._take_arrivals()
        self._sending -= 1
        self._hand_to_decoding(request)

    def _hand_to_decoding(self, request: int) -> None:
        group = self._decoders[_least_busy(self._request_counts)]
        group.handed_over.append(request)
        self._wake(group)


def _least_busy(counts: Ints) -> int:
    """Return the group with the fewest requests, and count one more on it."""
    index = int(counts.argmin())
    counts[index] += 1
    return index
