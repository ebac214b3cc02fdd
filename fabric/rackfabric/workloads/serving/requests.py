"""Serve a load of requests on one or two pools, and sum up what their users saw."""

from dataclasses import asdict, dataclass, replace
from math import inf
from typing import Any, NamedTuple

import numpy as np

from rackfabric.base.approximations import in_order
from rackfabric.base.arrays import Bools, Floats, Ints
from rackfabric.engine.planning.planner import Planner
from rackfabric.formats.requests import Requests
from rackfabric.jobs.job import JobSite
from rackfabric.workloads.llm.shape import ModelShape
from rackfabric.workloads.options import ServeOptions
from rackfabric.workloads.results import ModelResult
from rackfabric.workloads.serving.deployment import Deployment, first_token_band, token_band
from rackfabric.workloads.serving.layout import choose_pools
from rackfabric.workloads.serving.load import RequestLoad
from rackfabric.workloads.serving.replicas import ReplicaGroups, sequence_cache_bytes, weight_bytes
from rackfabric.workloads.serving.scheduler import Pool, Scheduler, Served
from rackfabric.workloads.serving.step_times import StepTimes

_CACHE_SHARE = 0.9  # of the HBM that the weights leave. Activations and buffers take the rest.
_WARM_UP_SHARE = 1 / 3
_SETTLED_WITHIN = 0.02  # the share by which the counts of arrivals, first tokens and ends may differ
_GROWTH, _MOST_REQUESTS_TO_SETTLE = 3, 60_000  # An unsettled run is repeated with more requests.
_MANY_REPLICAS = 8
PERCENTILES = tuple(range(101))


class Tradeoff(NamedTuple):
    """One simulated way to run a service."""

    tokens_per_s_per_user: float
    tokens_per_s_per_gpu: float
    time_to_first_token_s: float
    concurrency: float
    layout: str


@dataclass(frozen=True, kw_only=True)
class RequestsResult(ModelResult):
    """A service under a load. Latencies are over the `requests` that were counted, and by default means.

    `time_per_token_s` is over an answer's tokens after the first, pauses for others' prefill included.
    `tokens_per_s` counts answers' tokens, and `tokens_per_s_per_gpu` the GPUs of both pools. `concurrency` is
    the mean number of requests under way, waiting ones included. `_low` and `_high` are the ends of error
    bands. The percentiles run from 0 to 100. A search also gives the best `curve` that it found.
    """

    tp: int
    ep: int
    expert_tp: int
    pp: int
    prefill_tp: int
    prefill_ep: int
    precision: str
    cache_precision: str
    decode_gpus: int
    prefill_gpus: int
    idle_gpus: int
    requests: int
    input_tokens: float
    output_tokens: float
    concurrency: float
    requests_per_s: float
    tokens_per_s: float
    tokens_per_s_low: float
    tokens_per_s_high: float
    tokens_per_s_per_gpu: float
    tokens_per_s_per_user: float
    time_to_first_token_s: float
    time_to_first_token_median_s: float
    time_to_first_token_p99_s: float
    time_to_first_token_low_s: float
    time_to_first_token_high_s: float
    time_per_token_s: float
    time_per_token_median_s: float
    time_per_token_p99_s: float
    time_per_token_low_s: float
    time_per_token_high_s: float
    end_to_end_s: float
    mean_batch: float
    fullest_cache_share: float
    fits: bool
    first_token_percentiles_s: tuple[float, ...]
    per_token_percentiles_s: tuple[float, ...]
    curve: tuple[Tradeoff, ...]

    def replicated(self, times: float) -> "RequestsResult":
        """Return the figures of `times` such services side by side."""
        counts = ("decode_gpus", "prefill_gpus", "idle_gpus")
        rates = ("concurrency", "requests_per_s", "tokens_per_s", "tokens_per_s_low", "tokens_per_s_high")
        return replace(
            self,
            **{key: round(getattr(self, key) * times) for key in counts},
            **{key: getattr(self, key) * times for key in rates},
            approximations=in_order([*self.approximations, "replicated"]),
            curve=tuple(point._replace(concurrency=point.concurrency * times) for point in self.curve),
        )

    @property
    def layout(self) -> str:
        """The layout in a few words."""
        decode = _degrees_in_words(self.tp, self.ep, self.pp)
        if not self.prefill_gpus:
            return decode
        prefill = _degrees_in_words(self.prefill_tp, self.prefill_ep)
        return (
            f"prefill on {self.prefill_gpus:,} with {prefill}, decode on {self.decode_gpus:,} with {decode}"
        )


def _degrees_in_words(tp: int, ep: int, pp: int = 1) -> str:
    others = [f"{name} {size}" for name, size in (("EP", ep), ("PP", pp)) if size > 1]
    return " ".join([f"TP {tp}", *others])


def cache_room_bytes(pool: ReplicaGroups) -> float:
    """Return the room for caches on each GPU, which is negative if the weights do not fit."""
    return _CACHE_SHARE * (pool.roofline.hbm_bytes - weight_bytes(pool.shape, pool.layout))


class Service:
    """A model on its pools. The steps that the engine has timed are cached from one load to the next."""

    def __init__(
        self,
        site: JobSite,
        shape: ModelShape,
        options: ServeOptions,
        load: RequestLoad,
        planner: Planner | None = None,
    ) -> None:
        self._site, self._most_batch = site, options["batch"] or inf
        if load.trace:
            options = {**options, "context": round(float(load.trace.input_tokens.mean()))}
        self.prefill, self.decode = choose_pools(site.cluster, site.cluster.domain[site.gpus], shape, options)
        planner = planner or Planner(site.cluster, site.sharing)
        pools = None if self.prefill is self.decode else (self.prefill, self.decode)
        self.decode_steps = StepTimes(planner, site, self.decode, pools)
        self.prefill_steps = StepTimes(planner, site, self.prefill, pools) if pools else self.decode_steps

    def at_batch(self, batch: float) -> Deployment:
        decode = replace(self.decode, layout=replace(self.decode.layout, batch=max(round(batch), 1)))
        prefill = decode if self.prefill is self.decode else self.prefill
        return Deployment(self._site.cluster, prefill, decode, len(self._site.gpus), 1)

    def serve(self, load: RequestLoad) -> RequestsResult:
        """Serve a load. Unless it gives the number of requests, serve more of them until the run settles."""
        requests, served, fits = self._run(load)
        may_grow = not load.requests
        while may_grow and _is_unsettled(load, served) and load.count * _GROWTH <= _MOST_REQUESTS_TO_SETTLE:
            load = replace(load, requests=load.count * _GROWTH)
            requests, served, fits = self._run(load)
        return self._result(load, requests, served, fits)

    def _run(self, load: RequestLoad) -> tuple[Requests, Served, bool]:
        cluster, decode = self._site.cluster, self.decode
        requests = load.generate(decode.layout.context, cluster.seed)
        sizes = (
            self._cache_bytes(requests.input_tokens),
            self._cache_bytes(requests.input_tokens + requests.output_tokens),
        )
        room_bytes = cache_room_bytes(decode)
        fits = bool(sizes[1].max() <= room_bytes and cache_room_bytes(self.prefill) > 0)
        decoding = self._pool(self.decode_steps, load)._replace(
            most_sequences=self._most_batch * decode.layout.ep,
            cache_bytes=room_bytes * decode.layout.ep if sizes[1].max() <= room_bytes else inf,
        )
        prefilling = None if self.prefill is decode else self._pool(self.prefill_steps, load)
        scheduler = Scheduler(
            decoding,
            prefilling,
            requests,
            sizes,
            load.cost_s(cluster.ideal, decode.layout.engine),
            load.concurrency,
        )
        return requests, scheduler.run(load.count, load.warm_up and bool(load.concurrency)), fits

    def _advice(self, load: RequestLoad) -> list[str]:
        replicas = self.decode.layout.ep
        if self.prefill is not self.decode or replicas <= _MANY_REPLICAS or load.has_limits:
            return []
        return [
            f"Each prompt holds back all {replicas} replicas that share the experts. A smaller ep, or a pool "
            "for prefill, may serve far more: --max-time-per-token searches for the best."
        ]

    def _cache_bytes(self, tokens: Ints) -> Floats:
        lengths, place = np.unique(tokens, return_inverse=True)
        shape, layout = self.decode.shape, self.decode.layout
        return np.array([sequence_cache_bytes(shape, layout, length) for length in lengths.tolist()])[place]

    def _pool(self, steps: StepTimes, load: RequestLoad) -> Pool:
        layout = steps.pool.layout
        sets = [
            number
            for number, groups in enumerate(steps.sets)
            for _ in range(len(groups.ranks) // layout.group_gpus)
        ]
        return Pool(
            steps,
            sets,
            layout.ep,
            load.chunk_tokens,
            drafts=layout.draft_tokens,
            tokens_a_step=layout.tokens_a_step,
        )

    def _result(self, load: RequestLoad, requests: Requests, served: Served, fits: bool) -> RequestsResult:
        cluster, layout = self._site.cluster, self.decode.layout
        counted, from_s, to_s = _counted_window(load, served)
        arrival_s, first_s, end_s, inputs, outputs = (
            column[counted] for column in (*served[:3], *requests[1:])
        )
        waits_s = np.subtract(first_s, arrival_s, dtype=np.float64)
        context, batch = float(inputs.mean() + outputs.mean() / 2), max(served.mean_batch, 1.0)
        per_token_s = ((end_s - first_s) / np.maximum(outputs - 1, 1))[outputs > 1]
        if not len(per_token_s):  # No answer has a second token, so this is what one would take.
            per_token_s = np.array([self.decode_steps.decode_s(0, 1, context) / layout.tokens_a_step])
        token_s, rate = float(per_token_s.mean()), float(outputs.sum()) / (to_s - from_s)
        step_s = self.decode_steps.decode_s(0, batch, context) / layout.tokens_a_step
        token_band_ends, rate_band = (
            token_band(cluster, self.decode, batch, context, step_s, kind)
            for kind in ("time per token", "tokens a second")
        )
        first_band = first_token_band(cluster, self.prefill, float(inputs.mean()))
        under_way_s = np.clip(served.end_s, from_s, to_s) - np.clip(served.arrival_s, from_s, to_s)
        prefill_gpus = 0 if self.prefill is self.decode else len(self.prefill.ranks)
        gpus = prefill_gpus + len(self.decode.ranks)
        return RequestsResult(
            **{
                key: asdict(layout)[key]
                for key in ("tp", "ep", "expert_tp", "pp", "precision", "cache_precision")
            },
            model=self.decode.shape.name,
            topology=cluster.name,
            software=cluster.settings.software,
            prefill_tp=self.prefill.layout.tp,
            prefill_ep=self.prefill.layout.ep,
            decode_gpus=len(self.decode.ranks),
            prefill_gpus=prefill_gpus,
            idle_gpus=len(self._site.gpus) - gpus,
            requests=len(inputs),
            input_tokens=float(inputs.mean()),
            output_tokens=float(outputs.mean()),
            concurrency=float(under_way_s.sum()) / (to_s - from_s),
            requests_per_s=len(inputs) / (to_s - from_s),
            tokens_per_s=rate,
            tokens_per_s_low=rate / rate_band[1],
            # Where requests arrive on their own, a faster service has no more to serve.
            tokens_per_s_high=rate / rate_band[0]
            if load.concurrency or _is_overloaded(load, served)
            else rate,
            tokens_per_s_per_gpu=rate / gpus,
            tokens_per_s_per_user=1 / token_s,
            **_latency("time_to_first_token", waits_s, first_band),
            **_latency("time_per_token", per_token_s, token_band_ends),
            end_to_end_s=float((end_s - arrival_s).mean()),
            mean_batch=served.mean_batch,
            fullest_cache_share=served.fullest_cache,
            fits=fits,
            first_token_percentiles_s=tuple(np.percentile(waits_s, PERCENTILES).tolist()),
            per_token_percentiles_s=tuple(np.percentile(per_token_s, PERCENTILES).tolist()),
            curve=(),
            approximations=in_order(self.prefill_steps.approximations | self.decode_steps.approximations),
            warnings=(
                *_warnings(load, served, fits),
                *self._advice(load),
                *self.at_batch(batch).layout_warnings(),
            ),
        )


def _latency(name: str, times_s: Floats, band: tuple[float, float]) -> dict[str, Any]:
    mean_s, (median_s, p99_s) = float(times_s.mean()), np.percentile(times_s, [50, 99]).tolist()
    figures = {
        "": mean_s,
        "_median": median_s,
        "_p99": p99_s,
        "_low": band[0] * mean_s,
        "_high": band[1] * mean_s,
    }
    return {f"{name}{word}_s": time_s for word, time_s in figures.items()}


def _counted_window(load: RequestLoad, served: Served) -> tuple[Bools, float, float]:
    """Return which requests count, and the start and the end of the window in which those requests end."""
    ends_s = np.sort(served.end_s[served.end_s < inf])
    from_s, to_s = 0.0, float(ends_s[-1])
    if load.warm_up and load.concurrency and len(ends_s) > load.concurrency:
        from_s = float(ends_s[max(int(_WARM_UP_SHARE * len(ends_s)), load.concurrency - 1)])
    elif load.warm_up and load.arrival_rate and not _is_overloaded(load, served):
        from_s, to_s = _WARM_UP_SHARE * float(served.arrival_s[-1]), float(served.arrival_s[-1])
    counted = (served.end_s > from_s) & (served.end_s <= to_s)
    return (counted, from_s, to_s) if counted.any() else (served.end_s < inf, 0.0, float(ends_s[-1]))


def _is_unsettled(load: RequestLoad, served: Served) -> bool:
    """Tell whether requests still pile up somewhere. Once settled, as many arrive, start and end."""
    if load.trace or not load.warm_up or _is_overloaded(load, served):
        return False
    _, from_s, to_s = _counted_window(load, served)
    counts = [np.count_nonzero((from_s < times_s) & (times_s <= to_s)) for times_s in served[:3]]
    return bool(not from_s or min(counts) < (1 - _SETTLED_WITHIN) * max(counts))


def _is_overloaded(load: RequestLoad, served: Served) -> bool:
    """Tell whether the wait for the first token keeps growing, by over 5% of the time that passes."""
    fifth = len(served.arrival_s) // 5
    if load.concurrency or fifth < 4:
        return False
    waits_s = served.first_token_s - served.arrival_s
    early, late = slice(2 * fifth, 3 * fifth), slice(-fifth, None)
    passed_s = served.arrival_s[late].mean() - served.arrival_s[early].mean()
    return bool(waits_s[late].mean() - waits_s[early].mean() > 0.05 * passed_s)


def _warnings(load: RequestLoad, served: Served, fits: bool) -> list[str]:
    warnings = []
    if not fits:
        warnings.append(
            "This layout does not fit: the weights and the longest request's cache are over a GPU's HBM. "
            "It is timed as if they did. Use more GPUs for a replica, or a narrower precision."
        )
    if _is_unsettled(load, served):
        warnings.append("The run has not settled, so its figures still drift. Serve more `requests`.")
    if _is_overloaded(load, served):
        warnings.append(
            "Requests arrive faster than they are served, so the queue grows, and the time to the first "
            "token with it. Add GPUs, or lower the load."
        )
    elif served.waited_for_cache:
        warnings.append("The KV cache fills up, so requests wait for room in it.")
    return warnings
