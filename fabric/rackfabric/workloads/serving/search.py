"""Find the layout, and the split between pools, that serve the most within limits on both latencies.

Each layout's steady rates on one group give an estimate. The estimates only choose what to simulate: every
figure that is reported comes from serving requests.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from math import inf
from typing import NamedTuple

import numpy as np

from rackfabric.base import progress
from rackfabric.base.arrays import Ints
from rackfabric.base.errors import NoAnswerError
from rackfabric.base.units import format_time
from rackfabric.engine.planner import Planner
from rackfabric.jobs.job import Site
from rackfabric.workloads.llm.options import ServeOptions
from rackfabric.workloads.llm.shape import ModelShape
from rackfabric.workloads.serving.layout import given_layout, split_pools, whole_groups
from rackfabric.workloads.serving.load import Load
from rackfabric.workloads.serving.requests import RequestsResult, Service, Tradeoff, cache_room_bytes
from rackfabric.workloads.serving.servers import ServeLayout, Servers, sequence_cache_bytes, serving_roofline
from rackfabric.workloads.serving.step_times import StepTimes
from rackfabric.workloads.training.layout import tensor_sizes

_MOST_TP, _MOST_TP_BESIDE_EP, _LARGEST_BATCH = 16, 2, 1024
_PREFILL_BUSY = 0.85  # A pool that is busier than this has a long queue.
_SIMULATED, _TRIES, _CLOSE = 3, 5, 0.03
_CURVE_POINTS, _MOST_SPLITS = 7, 96
_COPIED_GPUS = 288  # A search takes time in proportion to its GPUs, and few layouts span more.


class _Group:
    """The steady rates of one layout, with a group to itself."""

    def __init__(self, planner: Planner, site: Site, servers: Servers, load: Load) -> None:
        self.layout, self._steps = servers.layout, StepTimes(planner, site, servers)
        self.gpus = len(servers.ranks)
        mean = 1 - load.length_spread / 2
        self._input, self.output = max(self.layout.context * mean, 1), max(load.output_tokens * mean, 1)
        whole_bytes = sequence_cache_bytes(
            servers.shape, self.layout, self.layout.context + load.output_tokens
        )
        self.most_batch = min(int(cache_room_bytes(servers) // max(whole_bytes, 1)), _LARGEST_BATCH)
        self._chunk_tokens = load.chunk_tokens

    def token_s(self, batch: int) -> float:
        return self._steps.decode_s(0, batch, self._input + self.output / 2) / self.layout.tokens_a_step

    def prompt_s(self, in_full_steps: bool) -> float:
        """Return a replica's time for a prompt: as one of many in full steps, or alone."""
        tokens = self._chunk_tokens if in_full_steps else min(self._input, self._chunk_tokens)
        attention_s = self._steps.prefill_attention_s(self._input, 0) * tokens / self._input
        return self._steps.step_s(0, tokens, attention_s, True) * self._input / tokens

    def largest_batch(self, limit_s: float, pause_s: float, most: float) -> int:
        """Return the largest batch within the limit, where each sequence adds `pause_s` to every token."""
        low, high = 0, int(min(self.most_batch, most))
        while low < high:
            middle = min(
                (low + high + 1) // 2, max(4 * low, 1)
            )  # Large steps are slow to time, and rarely needed.
            low, high = (
                (middle, high) if self.token_s(middle) + middle * pause_s <= limit_s else (low, middle - 1)
            )
        return low


class _Candidate(NamedTuple):
    tokens_per_s: float
    concurrency: int
    options: ServeOptions


def best_service(
    site: Site, shape: ModelShape, options: ServeOptions, load: Load, with_curve: bool
) -> tuple[Service, RequestsResult]:
    """Return the best service that was simulated, and its figures. Options that are given are held."""
    if (part := _part_to_copy(site, options)) is not None:
        with suppress(NoAnswerError):
            service, result = best_service(replace(site, gpus=part), shape, options, load, with_curve)
            note = (
                f"The search ran on {len(part):,} GPUs, and the rest serve as copies of them. Traffic of "
                "different copies is taken not to meet."
            )
            result = replace(result, warnings=(*result.warnings, note))
            return service, result.copied(len(site.gpus) / len(part))
    search = _Search(site, shape, options, load)
    found = search.best()
    if found is None:
        raise NoAnswerError(
            f"no layout of {shape.name} on {len(site.gpus):,} GPUs meets these limits. {search.advice()}"
        )
    if with_curve:
        return found[0], replace(found[1], curve=search.curve())
    return found


def _part_to_copy(site: Site, options: ServeOptions) -> Ints | None:
    """Return the first few domains of a large and healthy site, if the options leave the pools open."""
    domain = site.cluster.domain[site.gpus]
    domains, sizes = np.unique(domain, return_counts=True)
    kept = domains[: max(_COPIED_GPUS // int(sizes[0]), 2)]
    groups = ((options["tp"], options["ep"]), (options["prefill_tp"], options["prefill_ep"]))
    held_gpus = sum((tp or 1) * (ep or 1) for tp, ep in groups) * (options["pp"] or 1)
    is_open = not (options["prefill_racks"] or options["prefill_gpus"]) and held_gpus <= _COPIED_GPUS // 2
    if len(domains) < 2 * len(kept) or np.ptp(sizes) or site.cluster.faults or not is_open:
        return None
    return site.gpus[np.isin(domain, kept)]


class _Search:
    def __init__(self, site: Site, shape: ModelShape, options: ServeOptions, load: Load) -> None:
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

    def _groups(self, base: ServeLayout, held_tp: int | None, held_ep: int | None) -> list[_Group]:
        cluster, shape, groups = self._site.cluster, self._shape, []
        roofline = serving_roofline(cluster.settings.gpu, base, cluster.ideal)
        for layout in self._layouts(base, held_tp, held_ep):
            size = layout.group * layout.pp
            servers = Servers(
                shape, layout, roofline, whole_groups(self._ranks, self._domain, size)[:size], self._domain
            )
            groups.append(_Group(self._planner, self._site, servers, self._load))
        return [group for group in groups if group.most_batch > 0]

    def _layouts(self, base: ServeLayout, held_tp: int | None, held_ep: int | None) -> Iterator[ServeLayout]:
        gpus, rack, experts = (
            len(self._ranks) // base.pp,
            int(np.bincount(self._domain).max()),
            self._shape.experts,
        )
        for tp in (
            [held_tp] if held_tp else [tp for tp in tensor_sizes(self._shape) if tp <= min(rack, _MOST_TP)]
        ):
            layout = replace(
                base, tp=tp, expert_tp=base.expert_tp or int(experts is not None and tp <= experts.count)
            )
            wide = {*(1 << n for n in range(gpus.bit_length())), rack // tp, gpus // tp} - {0}
            for ep in (
                [held_ep]
                if held_ep
                else sorted(wide)
                if experts and (held_tp or tp <= _MOST_TP_BESIDE_EP)
                else [1]
            ):
                cut = replace(layout, ep=ep)
                if (
                    cut.group <= gpus
                    and tp % cut.etp == 0
                    and (not experts or cut.expert_parts <= experts.count)
                ):
                    yield cut

    def _candidates(self, token_limit_s: float) -> list[_Candidate]:
        """Return each decode layout's best estimate with one pool, and with two. The best come first."""
        options, load, found = self._options, self._load, []
        first_limit_s = load.max_first_token_s - self._cost_s
        most, is_split = (
            options["batch"] or inf,
            any(options.get(f"prefill_{key}") for key in ("racks", "gpus", "tp", "ep")),
        )
        # A prompt waits about half a step before its own.
        quick = [group for group in self._prefillers if 1.5 * group.prompt_s(False) <= first_limit_s]
        prefill = min(
            quick,
            key=lambda group: (
                group.prompt_s(True) * group.layout.tp * (1 + group.gpus / len(self._ranks) / 2)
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
            if not is_split and group.prompt_s(False) <= first_limit_s:
                # A prompt holds back all the replicas of its group, and seldom do all have one.
                pause_s = group.prompt_s(False) * layout.ep**0.5 / group.output
                if batch := group.largest_batch(token_limit_s, pause_s, most):
                    sequences = batch * len(whole_groups(self._ranks, self._domain, group.gpus)) // layout.tp
                    found.append(
                        _Candidate(sequences / (group.token_s(batch) + batch * pause_s), sequences, held)
                    )
            if prefill and (batch := group.largest_batch(token_limit_s, 0.0, most)):
                found += sorted(self._splits(prefill, group, batch, held), key=lambda one: -one.tokens_per_s)[
                    :1
                ]
        return sorted(found, key=lambda one: -one.tokens_per_s)

    def _splits(
        self, prefill: _Group, decode: _Group, batch: int, held: ServeOptions
    ) -> Iterator[_Candidate]:
        ranks, domain, token_s = self._ranks, self._domain, decode.token_s(batch)
        step = prefill.gpus * -(-len(ranks) // (prefill.gpus * _MOST_SPLITS))
        sizes = [*range(step, len(ranks), step)]
        if held["prefill_racks"] or held["prefill_gpus"]:
            sizes = [len(split_pools(domain, held).prefill)]
        for size in (size for size in sizes if prefill.gpus <= size <= len(ranks) - decode.gpus):
            prefillers = len(whole_groups(ranks[:size], domain, prefill.gpus)) // prefill.layout.tp
            decoders = len(whole_groups(ranks[size:], domain, decode.gpus)) // decode.layout.tp
            rate = min(
                _PREFILL_BUSY * prefillers / prefill.prompt_s(True) * decode.output,
                decoders * batch / token_s,
            )
            under_way = rate * (token_s + 1.5 * prefill.prompt_s(False) / decode.output)
            pool: ServeOptions = {
                "prefill_racks": 0,
                "prefill_gpus": size,
                "prefill_tp": prefill.layout.tp,
                "prefill_ep": prefill.layout.ep,
            }
            yield _Candidate(rate, max(round(under_way), 1), held | pool)

    def _serve(self, service: Service, concurrency: int) -> RequestsResult:
        with progress.watched_by(None):
            self._simulated.append(service.serve(replace(self._load, concurrency=concurrency)))
        return self._simulated[-1]

    def _service(self, candidate: _Candidate) -> Service:
        return Service(self._site, self._shape, candidate.options, self._load, self._planner)

    def best(self) -> tuple[Service, RequestsResult] | None:
        best, load = None, self._load
        for done, candidate in enumerate(self._candidates(load.max_per_token_s)):
            if best and (done >= _SIMULATED or candidate.tokens_per_s * 1.1 < best[1].tokens_per_s):
                break
            progress.report("layouts", min(done, _SIMULATED), _SIMULATED + 1)
            service, concurrency, within, beyond = self._service(candidate), candidate.concurrency, 0, inf
            for tried in range(2 * _TRIES):
                result = self._serve(service, concurrency)
                used = max(
                    result.time_per_token_s / load.max_per_token_s,
                    result.time_to_first_token_s / load.max_first_token_s,
                )
                if used <= 1 and (not best or result.tokens_per_s > best[1].tokens_per_s):
                    best = service, result
                within, beyond = (concurrency, beyond) if used <= 1 else (within, concurrency)
                if 1 - _CLOSE <= used <= 1 or beyond - within <= max(_CLOSE * within, 1):
                    break
                if tried + 1 >= _TRIES and best:
                    break
                # Latency grows more slowly than the load, until a queue forms. Then the gap is halved.
                guess = concurrency * float(np.clip(used**-1.5, 0.6, 1.3)) * (1 - _CLOSE / 2)
                guess = min(guess, concurrency / 2) if tried > 1 and not within else guess
                guess = (within + beyond) / 2 if within and beyond < inf else guess
                concurrency = int(np.clip(round(guess), within + 1, beyond - 1))
        return best

    def curve(self) -> tuple[Tradeoff, ...]:
        """Return the best simulated at each speed for a user, within the limit on the first token."""
        quickest_s = min(group.token_s(1) for group in self._decoders)
        slowest_s = min(max(group.token_s(group.most_batch) for group in self._decoders), 20 * quickest_s)
        for done, limit_s in enumerate(
            np.geomspace(1.1 * quickest_s, max(slowest_s, 2 * quickest_s), _CURVE_POINTS).tolist()
        ):
            progress.report("the curve", done, _CURVE_POINTS)
            for candidate in self._candidates(limit_s)[:1]:
                self._serve(self._service(candidate), candidate.concurrency)
        curve: list[Tradeoff] = []
        for r in sorted(self._simulated, key=lambda result: result.time_per_token_s):
            rate = r.tokens_per_s / len(self._ranks)
            if r.time_to_first_token_s <= self._load.max_first_token_s and (
                not curve or rate > curve[-1].tokens_per_s_per_gpu
            ):
                curve.append(
                    Tradeoff(r.tokens_per_s_per_user, rate, r.time_to_first_token_s, r.concurrency, r.layout)
                )
        return tuple(curve)

    def advice(self) -> str:
        if not self._decoders or not self._prefillers:
            return "None fits in HBM: add racks, or use a narrower precision."
        token_s = min(group.token_s(1) for group in self._decoders)
        first_s = min(group.prompt_s(False) for group in self._prefillers) + self._cost_s
        return (
            f"A lone request takes at least {format_time(first_s)} to its first token, and "
            f"{format_time(token_s)} for each later one. Raise the limits, or hold fewer options."
        )
