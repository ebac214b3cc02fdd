"""Find the layout, and the split between pools, that serve the most within limits on both latencies.

Each layout's steady rates on one group give an estimate. The estimates only choose what to simulate: every
figure that is reported comes from serving requests.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from heapq import nlargest
from math import ceil, inf
from typing import NamedTuple

import numpy as np

from rackfabric.base import progress
from rackfabric.base.approximations import THRESHOLDS
from rackfabric.base.arrays import Ints
from rackfabric.base.errors import NoAnswerError
from rackfabric.base.units import format_time
from rackfabric.engine.driver import Conditions
from rackfabric.engine.planning.planner import Planner
from rackfabric.jobs.job import JobSite
from rackfabric.workloads.llm.parallelism import valid_tps
from rackfabric.workloads.llm.shape import ModelShape
from rackfabric.workloads.options import ServeOptions
from rackfabric.workloads.serving.copies import copies_alone
from rackfabric.workloads.serving.deployment import Deployment
from rackfabric.workloads.serving.layout import given_layout, pool_of, split_pools, whole_groups
from rackfabric.workloads.serving.load import RequestLoad
from rackfabric.workloads.serving.replicas import ReplicaGroups, ServeLayout
from rackfabric.workloads.serving.requests import RequestsResult, Tradeoff
from rackfabric.workloads.serving.service import Service
from rackfabric.workloads.serving.step_times import StepTimes

_MOST_TP, _MOST_TP_BESIDE_EP, _LARGEST_BATCH = 16, 2, 1024
_PREFILL_BUSY = 0.85  # A pool that is busier than this has a long queue.
_CANDIDATES_SIMULATED = 3
_ESTIMATE_MARGIN = 1.1  # A candidate may serve this much more than its estimate.
_TRIES = 5  # concurrencies for each candidate, and twice as many until one meets the limits
_CLOSE = 0.03  # A latency within this share of its limit is close enough.
_SHIFT, _MOST_SHIFTS = 0.05, 3  # A shift moves GPUs from prefill to decoding, which grows by this share.
# A run just over a limit is the next shift's start, if it serves this many times the best run within them.
_GAIN_OF_A_MISS = 1.5
_CURVE_POINTS = 7
_MOST_SPLITS = 96  # of the GPUs between the two pools


class _GroupRates:
    """The steady rates of one group of replicas in some layout, with the fabric to itself."""

    def __init__(self, planner: Planner, site: JobSite, pool: ReplicaGroups, load: RequestLoad) -> None:
        self.layout, self.gpus = pool.layout, len(pool.ranks)
        self._steps = StepTimes(Deployment(site, pool, pool), pool, Conditions(planner))
        mean = 1 - load.length_spread / 2
        self._input, self.output = max(self.layout.context * mean, 1), max(load.output_tokens * mean, 1)
        whole_bytes = pool.cache_bytes(self.layout.context + load.output_tokens)
        self.most_batch = min(int(pool.cache_room_bytes // max(whole_bytes, 1)), _LARGEST_BATCH)
        self._chunk_tokens = load.chunk_tokens

    def token_s(self, batch: int) -> float:
        return self._steps.token_s(batch, self._input + self.output / 2)

    def prompt_s(self, in_full_steps: bool) -> float:
        """Return a replica's time for a prompt: as one of many in full steps, or alone."""
        tokens = self._chunk_tokens if in_full_steps else min(self._input, self._chunk_tokens)
        return self._steps.prompt_s(self._input, tokens)

    def largest_batch(self, limit_s: float, pause_s: float, most_batch: float) -> int:
        """Return the largest batch within the limit, where each sequence adds `pause_s` to every token."""
        low, high = 0, int(min(self.most_batch, most_batch))
        while low < high:
            # Large batches are slow to time and rarely needed, so the bisection grows at most fourfold.
            middle = min((low + high + 1) // 2, max(4 * low, 1))
            if self.token_s(middle) + middle * pause_s <= limit_s:
                low = middle
            else:
                high = middle - 1
        return low


class _ServiceCandidate(NamedTuple):
    """A way to run the service, with estimates of its throughput and of the concurrency that reaches it."""

    tokens_per_s: float
    concurrency: int
    options: ServeOptions


class FoundService(NamedTuple):
    """A service, the load that it took with the cluster to itself, and its figures."""

    service: Service
    load: RequestLoad
    result: RequestsResult

    def served_on(self, site: JobSite) -> RequestsResult:
        """Return the figures of the same layout and load, with other faults or other software."""
        load = replace(self.load, settling_requests=0)
        if len(self.service.deployment.site.gpus) == len(site.gpus):
            return self.service.on(site.cluster).serve_alone(load)[1]
        part = self.service.on(site.cluster.without_faults())
        return copies_alone(part, *part.serve_alone(load), site)


def best_service(
    site: JobSite, shape: ModelShape, options: ServeOptions, load: RequestLoad, with_curve: bool
) -> FoundService:
    """Return the best service that was simulated, and its figures. Options that are given stay fixed."""
    if (part := _part_to_replicate(site, options)) is not None:
        with suppress(NoAnswerError):
            healthy = replace(site, cluster=site.cluster.without_faults(), gpus=part)
            if copies := _copies_within_limits(best_service(healthy, shape, options, load, with_curve), site):
                return copies
    search = _ServiceSearch(site, shape, options, load)
    best = search.best()
    if best is None:
        raise NoAnswerError(
            f"no layout of {shape.name} on {len(site.gpus):,} GPUs meets these limits. {search.advice()}"
        )
    return best._replace(result=replace(best.result, curve=search.curve())) if with_curve else best


def _copies_within_limits(found: FoundService, site: JobSite) -> FoundService | None:
    """Fill a site with copies of a part. If its faults take them over a limit, lower their load."""
    part, load, result = found
    for _ in range(_TRIES):
        copies = copies_alone(part, load, result, site)
        if (share := _share_of_limit(copies, load)) <= 1:
            return FoundService(part, load, copies)
        concurrency = max(min(int(load.concurrency / share**2), load.concurrency - 1), 1)
        load, result = part.serve_alone(replace(load, concurrency=concurrency, settling_requests=0))
        result = replace(result, curve=found.result.curve)
    return None


def _share_of_limit(result: RequestsResult, load: RequestLoad) -> float:
    return max(
        result.time_per_token_s / load.max_per_token_s, result.time_to_first_token_s / load.max_first_token_s
    )


def _part_to_replicate(site: JobSite, options: ServeOptions) -> Ints | None:
    """Return the first few domains of a large site, if the options leave the pools open.

    A search takes time in proportion to its GPUs, and few layouts span more than those. The part is the
    largest site that is searched whole, so that one more domain changes no latency.
    """
    most_gpus = THRESHOLDS.serving_search_gpus
    domain = site.cluster.domain[site.gpus]
    domains, sizes = np.unique(domain, return_counts=True)
    kept = domains[: max(most_gpus // int(sizes[0]), 2)]
    groups = ((options["tp"], options["ep"]), (options["prefill_tp"], options["prefill_ep"]))
    held_gpus = sum((tp or 1) * (ep or 1) for tp, ep in groups) * (options["pp"] or 1)
    is_open = not (options["prefill_racks"] or options["prefill_gpus"]) and held_gpus <= most_gpus // 4
    if len(domains) == len(kept) or np.ptp(sizes) or not is_open:
        return None
    return site.gpus[np.isin(domain, kept)]


class _ServiceSearch:
    def __init__(self, site: JobSite, shape: ModelShape, options: ServeOptions, load: RequestLoad) -> None:
        self._site, self._shape, self._options, self._load = site, shape, options, load
        self._planner, self._domain = Planner(site.cluster, site.sharing), site.cluster.domain[site.gpus]
        self._ranks = np.argsort(self._domain, kind="stable")
        self._base = given_layout(site.cluster, shape, options)
        self._cost_s = load.cost_s(site.cluster.ideal, self._base.engine)
        self._decoders = self._groups(self._base, options["tp"], options["ep"])
        self._prefillers = self._groups(
            replace(self._base, draft_tokens=0), options["prefill_tp"], options["prefill_ep"]
        )
        self._simulated: list[RequestsResult] = []
        self._near_misses: list[FoundService] = []  # just over a limit

    def _groups(self, base: ServeLayout, held_tp: int | None, held_ep: int | None) -> list[_GroupRates]:
        layouts = self._layouts(base, held_tp, held_ep)
        pools = (pool_of(self._site, self._shape, layout, self._ranks).first_group() for layout in layouts)
        groups = (_GroupRates(self._planner, self._site, pool, self._load) for pool in pools)
        return [group for group in groups if group.most_batch > 0]

    def _layouts(self, base: ServeLayout, held_tp: int | None, held_ep: int | None) -> Iterator[ServeLayout]:
        gpus, rack = len(self._ranks) // base.pp, int(np.bincount(self._domain).max())
        experts = self._shape.experts
        tps = [held_tp] if held_tp else [tp for tp in valid_tps(self._shape) if tp <= min(rack, _MOST_TP)]
        for tp in tps:
            expert_tp = base.expert_tp or (1 if experts and tp <= experts.count else 0)
            eps = [held_ep or 1]
            if experts and not held_ep and (held_tp or tp <= _MOST_TP_BESIDE_EP):
                eps = sorted({*(1 << n for n in range(gpus.bit_length())), rack // tp, gpus // tp} - {0})
            for ep in eps:
                layout = replace(base, tp=tp, ep=ep, expert_tp=expert_tp)
                has_enough_experts = not experts or layout.expert_parts <= experts.count
                if layout.group_gpus <= gpus and tp % layout.etp == 0 and has_enough_experts:
                    yield layout

    def _candidates(self, token_limit_s: float) -> list[_ServiceCandidate]:
        """Return each decode layout's best estimate with one pool, and with two. The best come first."""
        options, load, found = self._options, self._load, []
        first_limit_s = load.max_first_token_s - self._cost_s
        most_batch = options["batch"] or inf
        has_prefill_pool = any(
            options.get(key) for key in ("prefill_racks", "prefill_gpus", "prefill_tp", "prefill_ep")
        )
        # A prompt waits about half a step before its own.
        quick = [
            group for group in self._prefillers if 1.5 * group.prompt_s(in_full_steps=False) <= first_limit_s
        ]
        # The fewest GPU-seconds a prompt, with a penalty for large groups, which divide the GPUs coarsely.
        prefill = min(
            quick,
            key=lambda group: (
                group.prompt_s(in_full_steps=True) * group.layout.tp * (1 + group.gpus / len(self._ranks) / 2)
            ),
            default=None,
        )
        for group in self._decoders:
            layout = group.layout
            held: ServeOptions = {
                **options,
                "tp": layout.tp,
                "ep": layout.ep,
                "expert_tp": layout.expert_tp or None,
            }
            if not has_prefill_pool and group.prompt_s(in_full_steps=False) <= first_limit_s:
                # A prompt holds back its whole group of replicas, but they rarely all have a prompt at once.
                pause_s = group.prompt_s(in_full_steps=False) * layout.ep**0.5 / group.output
                if batch := group.largest_batch(token_limit_s, pause_s, most_batch):
                    sequences = batch * len(whole_groups(self._ranks, self._domain, group.gpus)) // layout.tp
                    rate = sequences / (group.token_s(batch) + batch * pause_s)
                    found.append(_ServiceCandidate(rate, sequences, held))
            if prefill and (batch := group.largest_batch(token_limit_s, 0.0, most_batch)):
                splits = self._splits(prefill, group, batch, held)
                found += nlargest(1, splits, key=lambda split: split.tokens_per_s)
        return sorted(found, key=lambda one: -one.tokens_per_s)

    def _splits(
        self, prefill: _GroupRates, decode: _GroupRates, batch: int, held: ServeOptions
    ) -> Iterator[_ServiceCandidate]:
        """Yield the estimate for each way to divide the GPUs between a prefill and a decode pool."""
        ranks, domain, token_s = self._ranks, self._domain, decode.token_s(batch)
        step = prefill.gpus * -(-len(ranks) // (prefill.gpus * _MOST_SPLITS))
        sizes = [*range(step, len(ranks), step)]
        if held["prefill_racks"] or held["prefill_gpus"]:
            sizes = [len(split_pools(domain, held).prefill)]
        for size in (size for size in sizes if prefill.gpus <= size <= len(ranks) - decode.gpus):
            prefillers = len(whole_groups(ranks[:size], domain, prefill.gpus)) // prefill.layout.tp
            decoders = len(whole_groups(ranks[size:], domain, decode.gpus)) // decode.layout.tp
            rate = min(
                _PREFILL_BUSY * prefillers / prefill.prompt_s(in_full_steps=True) * decode.output,
                decoders * batch / token_s,
            )
            under_way = rate * (token_s + 1.5 * prefill.prompt_s(in_full_steps=False) / decode.output)
            pool: ServeOptions = {
                "prefill_racks": 0,
                "prefill_gpus": size,
                "prefill_tp": prefill.layout.tp,
                "prefill_ep": prefill.layout.ep,
            }
            yield _ServiceCandidate(rate, max(round(under_way), 1), held | pool)

    def _serve(self, service: Service, concurrency: int) -> FoundService:
        with progress.watched_by(None):
            load, result = service.serve_alone(replace(self._load, concurrency=concurrency))
        self._simulated.append(result)
        return FoundService(service, load, result)

    def _service(self, candidate: _ServiceCandidate) -> Service:
        return Service(self._site, self._shape, candidate.options, self._load, self._planner)

    def best(self) -> FoundService | None:
        """Simulate the best candidates, and find the largest concurrency of each that meets the limits."""
        best, load = None, self._load
        for done, candidate in enumerate(self._candidates(load.max_per_token_s)):
            is_promising = not best or candidate.tokens_per_s * _ESTIMATE_MARGIN >= best.result.tokens_per_s
            if best and (done >= _CANDIDATES_SIMULATED or not is_promising):
                break
            progress.report("layouts", min(done, _CANDIDATES_SIMULATED), _CANDIDATES_SIMULATED + 1)
            best = self._best_load(candidate, best)
        # The estimates keep the prefill pool less busy than the limits may allow.
        for _ in range(_MOST_SHIFTS):
            if not best:
                break
            # Where latency hardly falls with the load, the load may have been halved to meet a limit.
            least_rate = _GAIN_OF_A_MISS * best.result.tokens_per_s
            misses = [miss for miss in self._near_misses if miss.result.tokens_per_s > least_rate]
            origin = max(misses, key=lambda miss: miss.result.tokens_per_s, default=best)
            if not (shifted := self._with_more_decoding(origin)):
                break
            # The load grows with the decode pool. Any more would only queue for prefill.
            before, best = best, self._best_load(shifted, best, may_rise=False)
            if best is before:
                break
        return best

    def _with_more_decoding(self, found: FoundService) -> _ServiceCandidate | None:
        """Return a service with some GPUs moved from prefill to decoding, if it is held back by decoding."""
        deployment, result = found.service.deployment, found.result
        is_held = self._options["prefill_racks"] or self._options["prefill_gpus"]
        is_at_limit = result.time_per_token_s > (1 - 2 * _CLOSE) * self._load.max_per_token_s
        if is_held or not (deployment.has_prefill_pool and is_at_limit):
            return None
        prefill, decode = deployment.prefill.layout.pipeline_gpus, deployment.decode.layout.pipeline_gpus
        decode_gpus = result.decode_gpus + ceil(_SHIFT * result.decode_gpus / decode) * decode
        prefill_gpus = (len(self._ranks) - decode_gpus) // prefill * prefill
        gain = decode_gpus / result.decode_gpus
        # Prefill's estimate has no more slack than this.
        if prefill_gpus < _PREFILL_BUSY * result.prefill_gpus:
            return None
        options: ServeOptions = {**found.service.options, "prefill_gpus": prefill_gpus}
        return _ServiceCandidate(gain * result.tokens_per_s, round(gain * found.load.concurrency), options)

    def _best_load(
        self, candidate: _ServiceCandidate, best: FoundService | None, may_rise: bool = True
    ) -> FoundService | None:
        """Return the better of `best` and the candidate at its largest concurrency within the limits."""
        service, concurrency = self._service(candidate), candidate.concurrency
        low, high = 0, inf  # concurrencies that are known to meet the limits, and to miss them
        for tried in range(2 * _TRIES):
            found = self._serve(service, concurrency)
            if (share_of_limit := _share_of_limit(found.result, self._load)) > 1:
                high = concurrency
                if share_of_limit < 1 + _CLOSE:
                    self._near_misses.append(found)
            else:
                low = concurrency
                if not best or found.result.tokens_per_s > best.result.tokens_per_s:
                    best = found
            is_close = 1 - _CLOSE <= share_of_limit <= 1 or high - low <= max(_CLOSE * low, 1)
            if is_close or (low and not may_rise) or (best and tried + 1 >= _TRIES):
                break
            if low and high < inf:
                guess = (low + high) / 2
            else:  # Latency grows more slowly than the load, until a queue forms.
                guess = concurrency * float(np.clip(share_of_limit**-1.5, 0.6, 1.3)) * (1 - _CLOSE / 2)
                if tried > 1 and not low:
                    guess = min(guess, concurrency / 2)
            concurrency = int(np.clip(round(guess), low + 1, high - 1))
        return best

    def curve(self) -> tuple[Tradeoff, ...]:
        """Return the Pareto front of tokens/s a user and a GPU, within the limit on the first token."""
        quickest_s = min(group.token_s(1) for group in self._decoders)
        slowest_s = min(max(group.token_s(group.most_batch) for group in self._decoders), 20 * quickest_s)
        limits_s = np.geomspace(1.1 * quickest_s, max(slowest_s, 2 * quickest_s), _CURVE_POINTS).tolist()
        for done, limit_s in enumerate(limits_s):
            progress.report("the curve", done, _CURVE_POINTS)
            for candidate in self._candidates(limit_s)[:1]:
                self._serve(self._service(candidate), candidate.concurrency)
        curve: list[Tradeoff] = []
        for result in sorted(self._simulated, key=lambda result: result.time_per_token_s):
            rate, first_s = result.tokens_per_s / len(self._ranks), result.time_to_first_token_s
            is_on_front = not curve or rate > curve[-1].tokens_per_s_per_gpu
            if is_on_front and first_s <= self._load.max_first_token_s:
                curve.append(
                    Tradeoff(result.tokens_per_s_per_user, rate, first_s, result.concurrency, result.layout)
                )
        return tuple(curve)

    def advice(self) -> str:
        if not self._decoders or not self._prefillers:
            return "None fits in HBM: add GPUs, or use a narrower precision."
        token_s = min(group.token_s(1) for group in self._decoders)
        first_s = min(group.prompt_s(in_full_steps=False) for group in self._prefillers) + self._cost_s
        return (
            f"A lone request takes at least {format_time(first_s)} to its first token, and "
            f"{format_time(token_s)} for each later one. Raise the limits, or hold fewer options."
        )
