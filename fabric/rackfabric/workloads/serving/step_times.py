"""The time of a serving step of any shape, interpolated between shapes that the engine has timed.

Serving takes millions of steps, so the engine times only the corners of a grid, each when it is first needed.
"""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from itertools import product

import numpy as np

from rackfabric.base import progress
from rackfabric.base.approximations import Approximation
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.simulation import run_jobs
from rackfabric.jobs.job import JobSite
from rackfabric.jobs.tasks import Delay, KernelTime, PlacedJob
from rackfabric.workloads.llm.passes import Dependencies, ModelTask, Pass, TaskWriter, compute_ops
from rackfabric.workloads.serving.layout import split_by_disturbance
from rackfabric.workloads.serving.replicas import ReplicaGroups, cache_transfer, sequence_cache_bytes

# The axes of the grid: tokens, `mean_token_ratio`, caches under way, and the time of attention.
_TOKENS = sorted({float(round(2 ** (n // 2) * (1.5 if n % 2 else 1))) for n in range(70)})
_TOKEN_RATIOS = [4.0**-n for n in range(16, -1, -1)]
_SENDING = [0.0, *(4.0**n for n in range(12))]
# A step's time is a straight line in its attention's, unless transfers run beside the kernels.
_ATTENTION_S, _OVERLAPPED_ATTENTION_S = [0.0, 1.0], [0.0, *(2.0**n for n in range(-12, 20))]
# To time a step beside caches, endless ones start long before it. To time caches, some steps run beside them.
_ENDLESS_BYTES, _HEAD_START_S, _STEPS_BESIDE = 1e15, 64.0, 8


def _neighbours(nodes: Sequence[float], value: float) -> tuple[tuple[float, float], ...]:
    """Return the grid's nodes on either side of a value, with their weights for linear interpolation."""
    above = min(bisect_right(nodes, value), len(nodes) - 1)
    low, high = nodes[above - 1], nodes[above]
    share = (value - low) / (high - low)
    if share == 0:
        return ((low, 1.0),)
    if share == 1:
        return ((high, 1.0),)
    return (low, 1 - share), (high, share)


_token_neighbours, _ratio_neighbours, _sending_neighbours = (
    lru_cache(1 << 14)(partial(_neighbours, nodes)) for nodes in (_TOKENS, _TOKEN_RATIOS, _SENDING)
)


class StepTimes:
    """The step times of one pool. `sets` are its groups, split by the faults that touch them.

    `pools` are the prefill and the decode pool, if there are two. Their caches then share the fabric.
    """

    def __init__(
        self,
        planner: Planner,
        site: JobSite,
        pool: ReplicaGroups,
        pools: tuple[ReplicaGroups, ReplicaGroups] | None = None,
    ) -> None:
        self.pool, self.sets = pool, split_by_disturbance(pool, site)
        self.approximations: set[Approximation] = {"interpolated-steps"}
        self._planner, self._gpus, self._pools = planner, site.gpus, pools
        groups = pool.domain[pool.ranks].reshape(-1, pool.layout.group_gpus * pool.layout.pp)
        self._contends_with_caches = pools is not None and bool(np.ptp(groups, axis=1).any())
        self._attention_s = _OVERLAPPED_ATTENTION_S if pool.layout.overlap else _ATTENTION_S
        self._corner, self._body = cache(self.simulated_s), cache(pool.body_time)
        self._transfers = cache(lambda subset, tokens, prefills: subset.transfers(tokens, prefills))
        self._caches, self._cache_s = cache(self._sent_caches), cache(self._time_caches_s)
        self._prefill_attention_s = lru_cache(1 << 16)(lambda *piece: pool.prefill_attention(*piece).time_s)
        self._decode_attention_s = cache(lambda *at: pool.decode_attention(*at).time_s)

    def step_s(
        self,
        number: int,
        tokens: float,
        attention_s: float,
        prefills: bool,
        mean_token_ratio: float = 1.0,
        sending: int = 0,
    ) -> float:
        """Return a step of set `number`, by the tokens and the attention of its busiest replica.

        The group's mean replica has `mean_token_ratio` times those tokens. `sending` caches are under way.
        """
        time_s = 0.0
        for (t, t_weight), (r, r_weight), (a, a_weight), (n, n_weight) in product(
            _token_neighbours(tokens),
            _ratio_neighbours(mean_token_ratio),
            _neighbours(self._attention_s, attention_s),
            _sending_neighbours(sending if self._contends_with_caches else 0),
        ):
            weight = t_weight * r_weight * a_weight * n_weight
            time_s += weight * self._corner(t, a, prefills, r, int(n))[number]
        return time_s

    def prefill_attention_s(self, tokens: float, done: float) -> float:
        return self._prefill_attention_s(tokens, done)

    def decode_attention_s(self, sequences: float, context: float) -> float:
        corners = product(_token_neighbours(sequences), _neighbours(_TOKENS, context))
        return float(sum(a * b * self._decode_attention_s(n, tokens) for (n, a), (tokens, b) in corners))

    def decode_s(
        self, number: int, sequences: float, context: float, mean_token_ratio: float = 1.0, sending: int = 0
    ) -> float:
        tokens = sequences * (1 + self.pool.layout.draft_tokens)
        return self.step_s(
            number, tokens, self.decode_attention_s(sequences, context), False, mean_token_ratio, sending
        )

    def simulated_s(
        self,
        tokens: float,
        attention_s: float,
        prefills: bool,
        mean_token_ratio: float = 1.0,
        sending: int = 0,
    ) -> list[float]:
        """Return one step's time for each set, when all the pool's groups take it at once."""
        writer = TaskWriter([subset.ranks for subset in self.sets])
        attention = KernelTime(compute_s=attention_s) if prefills else KernelTime(hbm_s=attention_s)
        kernels = self._body(tokens, prefills, mean_token_ratio) + attention
        if not sending:
            return self._run(writer, self._write_steps(writer, tokens, kernels, prefills, 1))
        writer.tasks.append(ModelTask("wait for the caches to flow", Delay(_HEAD_START_S)))
        writer.add(self._caches(sending, _ENDLESS_BYTES), (), 0, in_background=True)
        ends = self._write_steps(writer, tokens, kernels, prefills, 1, after=(0,))
        return [end_s - _HEAD_START_S for end_s in self._run(writer, ends)]

    def cache_s_per_byte(self, sending: int) -> float:
        """Return the time for a byte to each GPU of a decode replica, with `sending` caches under way."""
        assert self._pools
        most = len(self._pools[0].replicas)
        nodes = [n for n in _SENDING if n < most] + [most]
        return sum(share * self._cache_s(int(node)) for node, share in _neighbours(nodes, min(sending, most)))

    def _time_caches_s(self, sending: int) -> float:
        """Time the caches of prompts of the layout's length, beside decoding if that crosses domains too."""
        pool, writer = self.pool, TaskWriter([subset.ranks for subset in self.sets])
        layout, size_bytes = pool.layout, max(sequence_cache_bytes(pool.shape, pool.layout), 1.0)
        if self._contends_with_caches:
            kernels = pool.decode_time(layout.batch, layout.context)
            self._write_steps(writer, float(layout.batch), kernels, False, _STEPS_BESIDE)
        sent = writer.add(self._caches(sending, size_bytes), (), 0, in_background=True)
        return self._run(writer, [sent])[0] / size_bytes

    def _sent_caches(self, sending: int, size_bytes: float) -> Pass:
        assert self._pools
        return cache_transfer(*self._pools, size_bytes, min(sending, len(self._pools[0].replicas)))

    def _write_steps(
        self,
        writer: TaskWriter,
        tokens: float,
        kernels: KernelTime,
        prefills: bool,
        steps: int,
        after: Dependencies = (),
    ) -> list[Dependencies]:
        ends = []
        for lane, subset in enumerate(self.sets):
            step, last = (compute_ops("step", kernels), *self._transfers(subset, tokens, prefills)), after
            for _ in range(steps):
                last = writer.add_step(step, last, lane, subset.overlaps(tokens))
            ends.append(last)
        return ends

    def _run(self, writer: TaskWriter, ends: list[Dependencies]) -> list[float]:
        working = np.concatenate([one.ranks for one in self._pools or (self.pool,)])
        with progress.watched_by(None):
            [run] = run_jobs(
                self._planner, [PlacedJob("", self._gpus, [*writer.tasks], working_ranks=working)]
            ).jobs
        self.approximations.update(run.approximations)
        return [max(run.tasks[number].end_s for number in last) for last in ends]
