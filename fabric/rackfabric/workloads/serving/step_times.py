"""The time of a serving step of any shape, interpolated between shapes that the engine has timed.

Serving takes millions of steps, so the engine times only the corners of a grid, each when it is first needed.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from itertools import product

import numpy as np

from rackfabric.base import progress
from rackfabric.base.approximations import Approximation
from rackfabric.base.errors import NoAnswerError
from rackfabric.engine.driver import Conditions
from rackfabric.engine.simulation import run_under
from rackfabric.jobs.tasks import Delay, KernelTime
from rackfabric.workloads.llm.passes import Dependencies, ModelTask, Pass, TaskWriter
from rackfabric.workloads.serving.deployment import Deployment
from rackfabric.workloads.serving.replicas import ReplicaGroups, write_decoding

# The axes of the grid: tokens, `mean_token_ratio`, caches under way, and the time of attention.
_TOKENS = sorted({float(round(2 ** (n // 2) * (1.5 if n % 2 else 1))) for n in range(70)})
_TOKEN_RATIOS = [4.0**-n for n in range(16, -1, -1)]
_SENDING = [0.0, *(4.0**n for n in range(12))]
# A step's time is a straight line in its attention's, unless transfers run beside the kernels.
_ATTENTION_S, _OVERLAPPED_ATTENTION_S = [0.0, 1.0], [0.0, *(2.0**n for n in range(-12, 20))]
# A step is timed beside cache transfers that start long before it and never end. A cache transfer is timed
# beside a few decode steps.
_ENDLESS_BYTES, _HEAD_START_S, _STEPS_BESIDE = 1e15, 64.0, 8
_STALLED_S = 1e18  # stands for work that cannot cross the fabric. It is finite, so that it interpolates.
_CACHED_SHAPES = 1 << 16


def _nodes_around(nodes: Sequence[float], value: float) -> tuple[tuple[float, float], ...]:
    """Return the grid's nodes on either side of a value, with their weights for linear interpolation."""
    above = min(bisect_right(nodes, value), len(nodes) - 1)
    low, high = nodes[above - 1], nodes[above]
    share = (value - low) / (high - low)
    if share == 0:
        return ((low, 1.0),)
    if share == 1:
        return ((high, 1.0),)
    return (low, 1 - share), (high, share)


class _Polyline:
    """A function that is linear between its nodes. It is worked out at each node when first needed."""

    __slots__ = ("_at_node", "_last", "_nodes", "_segments")

    def __init__(self, nodes: Sequence[float], at_node: Callable[[float], float]) -> None:
        self._nodes, self._at_node = nodes, at_node
        self._segments: dict[int, tuple[float, float, float, float]] = {}
        self._last = (0.0, 0.0, 0.0, 0.0)  # Most calls fall in the same segment as the one before.

    def at(self, x: float) -> float:
        low, high, at_low, slope = self._last
        if not low <= x < high:
            above = bisect_right(self._nodes, x, 1, len(self._nodes) - 1)
            if above not in self._segments:
                low, high = self._nodes[above - 1 : above + 1]
                at_low = self._at_node(low)
                self._segments[above] = low, high, at_low, (self._at_node(high) - at_low) / (high - low)
            low, high, at_low, slope = self._last = self._segments[above]
        return at_low + slope * (x - low)


class StepTimes:
    """The times of one pool's steps, and of the caches that it receives, under some conditions.

    A set is some groups that faults and neighbours touch alike. `undisturbed` are the pool's times with no
    neighbour and no timed fault. A set keeps those exactly unless the conditions slow it, and then
    `is_slowed` turns true. `when_cut` is called with the error if a fault leaves some transfer no route.
    """

    def __init__(
        self,
        deployment: Deployment,
        pool: ReplicaGroups,
        conditions: Conditions,
        undisturbed: "StepTimes | None" = None,
        when_cut: Callable[[NoAnswerError], None] | None = None,
    ) -> None:
        self.pool, (self.sets, self.set_of) = pool, deployment.sets[pool]
        self.approximations: set[Approximation] = {"interpolated-steps"}
        self.is_slowed = False
        self._sender_set_of = deployment.sets[deployment.prefill].set_of
        self._senders = len(deployment.prefill.replicas)
        self._deployment, self._conditions = deployment, conditions
        self._undisturbed, self._when_cut = undisturbed, when_cut
        self._contends_with_caches = deployment.has_prefill_pool and pool.crosses_domains
        self._corner, self._cache_corner = cache(self._time_corner), cache(self._time_cache_corner)
        self._endless_caches = cache(self._send_endless_caches)
        self.by_attention = lru_cache(_CACHED_SHAPES)(self._by_attention)
        self.attention_by_context = lru_cache(_CACHED_SHAPES)(self._attention_by_context)
        self.prefill_attention_s = lru_cache(_CACHED_SHAPES)(lambda *at: pool.prefill_attention(*at).time_s)
        self._decode_attention_s = cache(lambda *at: pool.decode_attention(*at).time_s)
        self._body_time: Callable[[float, bool, float], KernelTime] = cache(pool.body_time)
        if undisturbed:  # These depend on the model alone.
            self._body_time = undisturbed._body_time
            self.attention_by_context = undisturbed.attention_by_context
            self.prefill_attention_s = undisturbed.prefill_attention_s

    # Interpolating.

    def _by_attention(
        self, number: int, tokens: float, prefills: bool, mean_token_ratio: float = 1.0, sending: int = 0
    ) -> Callable[[float], float]:
        """Return the time of a step of set `number`, as a function of its busiest replica's attention.

        That replica has `tokens`, and the mean one `mean_token_ratio` times those. `sending` caches are
        under way.
        """
        corners = product(
            _nodes_around(_TOKENS, tokens),
            _nodes_around(_TOKEN_RATIOS, mean_token_ratio),
            _nodes_around(_SENDING, sending if self._contends_with_caches else 0),
        )
        weighted = [(u * v * w, t, r, int(n)) for (t, u), (r, v), (n, w) in corners]
        return _Polyline(
            _OVERLAPPED_ATTENTION_S if self.pool.layout.overlap else _ATTENTION_S,
            lambda a: sum(
                weight * self._corner(t, a, prefills, r, n)[number] for weight, t, r, n in weighted
            ),
        ).at

    def _attention_by_context(self, sequences: float) -> Callable[[float], float]:
        """Return the time of the attention of a replica's sequences, as a function of their mean context."""
        around = _nodes_around(_TOKENS, sequences)
        return _Polyline(
            _TOKENS,
            lambda context: sum(weight * self._decode_attention_s(n, context) for n, weight in around),
        ).at

    def token_s(self, sequences: float, context: float) -> float:
        """Return the time per token when each replica of the first set decodes some sequences."""
        layout, attention_s = self.pool.layout, self.attention_by_context(sequences)(context)
        step_s = self.by_attention(0, sequences * (1 + layout.draft_tokens), False)(attention_s)
        return step_s / layout.tokens_a_step

    def prompt_s(self, prompt_tokens: float, step_tokens: float) -> float:
        """Return a replica's time for each prompt, when it prefills `step_tokens` in every step."""
        prompts = step_tokens / prompt_tokens
        attention_s = prompts * self.prefill_attention_s(prompt_tokens, 0)
        return self.by_attention(0, step_tokens, True)(attention_s) / prompts

    def cache_s_per_byte(self, sender: int, receiver: int, sending: int) -> float:
        """Return the time for a byte to each GPU of a replica, by the two groups and the caches under way."""
        numbers, most = (self._sender_set_of[sender], self.set_of[receiver]), self._senders
        around = _nodes_around([n for n in _SENDING if n < most] + [most], min(sending, most))
        return sum(weight * self._cache_corner(*numbers, int(node)) for node, weight in around)

    # Timing the corners.

    def _time_corner(
        self, tokens: float, attention_s: float, prefills: bool, mean_token_ratio: float, sending: int
    ) -> list[float]:
        shape = tokens, attention_s, prefills, mean_token_ratio
        if self._undisturbed is None:
            return self.simulated_s(*shape, sending)
        try:
            times_s = self.simulated_s(*shape, sending)
        except NoAnswerError:
            times_s = [self._or_stalled_s(partial(self.simulated_s, *shape, 0, [one])) for one in self.sets]
        usual_s, usual_set = self._undisturbed._corner(*shape, sending), self._undisturbed.set_of
        return [
            self._slower_s(time_s, usual_s[usual_set[self.set_of.index(number)]])
            for number, time_s in enumerate(times_s)
        ]

    def _time_cache_corner(self, from_set: int, to_set: int, sending: int) -> float:
        groups = self._sender_set_of.index(from_set), self.set_of.index(to_set)
        caches_s = partial(self._caches_s, *groups, sending)
        if self._undisturbed is None:
            return caches_s(self._conditions)[0]
        try:
            [time_s] = caches_s(self._conditions)
        except NoAnswerError:
            time_s = self._or_stalled_s(partial(caches_s, self._conditions, is_alone=True))
        # Other sets mean other pairs, which may be slower even when nothing disturbs them.
        is_slowed = time_s > caches_s(self._undisturbed._conditions)[0] * (1 + 1e-9)
        usual_s = self._undisturbed.cache_s_per_byte(*groups, sending)
        return self._slower_s(time_s, usual_s) if is_slowed else usual_s

    def _or_stalled_s(self, simulate: Callable[[], list[float]]) -> float:
        try:
            return simulate()[0]
        except NoAnswerError as error:
            assert self._when_cut
            self._when_cut(error)
            return _STALLED_S

    def _slower_s(self, time_s: float, undisturbed_s: float) -> float:
        """Drop differences of rounding, which would change the order of the requests' events."""
        if time_s <= undisturbed_s * (1 + 1e-9):
            return undisturbed_s
        self.is_slowed = True
        return time_s

    def simulated_s(
        self,
        tokens: float,
        attention_s: float,
        prefills: bool,
        mean_token_ratio: float = 1.0,
        sending: int = 0,
        sets: Sequence[ReplicaGroups] = (),
    ) -> list[float]:
        """Return one step's time for each of some sets, by default all, when they take it at once."""
        sets, after, start_s = sets or self.sets, Dependencies(), 0.0
        writer = TaskWriter([groups.ranks for groups in sets])
        attention = KernelTime(compute_s=attention_s) if prefills else KernelTime(hbm_s=attention_s)
        kernels = self._body_time(tokens, prefills, mean_token_ratio) + attention
        if sending:
            writer.tasks.append(ModelTask("wait for the caches to flow", Delay(_HEAD_START_S)))
            writer.add(self._endless_caches(sending), (), 0, in_background=True)
            after, start_s = (0,), _HEAD_START_S
        ends = [
            groups.write_step(writer, lane, kernels, tokens, prefills, after)
            for lane, groups in enumerate(sets)
        ]
        return [end_s - start_s for end_s in self._run(self._conditions, writer, ends)]

    def _send_endless_caches(self, sending: int) -> Pass:
        pairs = self._deployment.cache_pairs(min(sending, self._senders))
        return self._deployment.cache_transfer(pairs, _ENDLESS_BYTES)

    def _caches_s(
        self, sender: int, receiver: int, sending: int, conditions: Conditions, is_alone: bool = False
    ) -> list[float]:
        """Time a byte of the caches between two groups' sets, beside the other caches and the decoding."""
        deployment, pool, layout = self._deployment, self.pool, self.pool.layout
        pairs, wanted = deployment.cache_pairs(sending), np.array([[sender], [receiver]])
        replicas = np.array([[deployment.prefill.layout.ep], [layout.ep]])  # in a group of each pool
        senders, receivers = pairs // replicas
        is_own = np.take(self._sender_set_of, senders) == self._sender_set_of[sender]
        is_own &= np.take(self.set_of, receivers) == self.set_of[receiver]
        own, others = pairs[:, is_own], pairs[:, ~is_own]
        if not own.size:  # The even spread misses these two sets, so they take another pair's place.
            own = wanted * replicas
            others = others[:, (others != own).all(axis=0)][:, : sending - 1]

        writer = TaskWriter([groups.ranks for groups in self.sets])
        size_bytes = max(pool.cache_bytes(), 1.0)
        if self._contends_with_caches and not is_alone:
            write_decoding(writer, self.sets, layout.batch, _STEPS_BESIDE)
        if others.size and not is_alone:
            writer.add(deployment.cache_transfer(others, size_bytes), (), 0, in_background=True)
        sent = writer.add(deployment.cache_transfer(own, size_bytes), (), 0, in_background=True)
        return [end_s / size_bytes for end_s in self._run(conditions, writer, [sent])]

    def _run(self, conditions: Conditions, writer: TaskWriter, ends: list[Dependencies]) -> list[float]:
        with progress.watched_by(None):
            [run] = run_under(conditions, self._deployment.job(writer)).jobs
        self.approximations.update(run.approximations)
        return [max(run.tasks[number].end_s for number in last) for last in ends]
