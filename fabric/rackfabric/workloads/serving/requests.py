"""Sum up what the users of a service saw."""

from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple

import numpy as np

from rackfabric.base.approximations import in_order
from rackfabric.base.arrays import Bools
from rackfabric.engine.job_band import in_sequence
from rackfabric.formats.requests import Requests
from rackfabric.library.band import band_factors
from rackfabric.workloads.results import JobErrors
from rackfabric.workloads.serving.deployment import Deployment, DeploymentResult
from rackfabric.workloads.serving.load import RequestLoad
from rackfabric.workloads.serving.replicas import cache_room_bytes, sequence_cache_bytes
from rackfabric.workloads.serving.scheduler import RequestTimes
from rackfabric.workloads.serving.step_times import StepTimes

_WARM_UP_SHARE = 1 / 3
_SETTLED_WITHIN = 0.02  # the share by which the counts of arrivals, first tokens and ends may differ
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
class RequestsResult(DeploymentResult):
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
    precision: str
    cache_precision: str
    dispatcher: str
    prefill_dispatcher: str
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
    time_to_first_token_median_s: float
    time_to_first_token_p99_s: float
    time_per_token_s: float
    time_per_token_median_s: float
    time_per_token_p99_s: float
    end_to_end_s: float
    mean_batch: float
    fullest_cache_share: float
    fits: bool
    first_token_percentiles_s: tuple[float, ...]
    per_token_percentiles_s: tuple[float, ...]
    curve: tuple[Tradeoff, ...]

    def replicated(self, gpus: int) -> "RequestsResult":
        """Return the figures of copies of this service that fill `gpus`."""
        own_gpus = self.decode_gpus + self.prefill_gpus + self.idle_gpus
        if gpus == own_gpus:
            return self
        note = (
            f"The search ran on {own_gpus:,} GPUs, and the rest serve as copies of them. Traffic of "
            "different copies is taken not to meet."
        )
        times, counts = gpus / own_gpus, ("decode_gpus", "prefill_gpus", "idle_gpus")
        rates = ("concurrency", "requests_per_s", "tokens_per_s", "tokens_per_s_low", "tokens_per_s_high")
        return replace(
            self,
            **{key: round(getattr(self, key) * times) for key in counts},
            **{key: getattr(self, key) * times for key in rates},
            approximations=tuple(in_order([*self.approximations, "replicated"])),
            warnings=(*self.warnings, note),
            curve=tuple(point._replace(concurrency=point.concurrency * times) for point in self.curve),
        )

    @property
    def layout(self) -> str:
        """The layout in a few words."""
        decode = _degrees_in_words(self.tp, self.ep, self.dispatcher, self.pp)
        if not self.prefill_gpus:
            return decode
        prefill = _degrees_in_words(self.prefill_tp, self.prefill_ep, self.prefill_dispatcher)
        return (
            f"prefill on {self.prefill_gpus:,} with {prefill}, decode on {self.decode_gpus:,} with {decode}"
        )


def _degrees_in_words(tp: int, ep: int, dispatcher: str, pp: int = 1) -> str:
    others = [words for words, size in ((f"EP {ep} ({dispatcher})", ep), (f"PP {pp}", pp)) if size > 1]
    return " ".join([f"TP {tp}", *others])


def requests_result(
    deployment: Deployment,
    steps: StepTimes,
    load: RequestLoad,
    requests: Requests,
    served: RequestTimes,
    slowed_s: float,
) -> RequestsResult:
    """Return the figures. `steps` are the decode pool's. A fault or job first slowed it at `slowed_s`."""
    decode, layout = deployment.decode, deployment.decode.layout
    counted, from_s, to_s = _counted_window(load, served)
    inputs, outputs = requests.input_tokens[counted], requests.output_tokens[counted]
    # Rates need the steady state, but latencies must also show a disturbance before or after it.
    timed = counted | ((slowed_s < served.end_s) & (served.end_s < inf))
    from_arrival = timed.copy()
    if load.starts_warm:  # The first requests had no prefill.
        from_arrival[: load.concurrency] = counted[: load.concurrency]
    arrival_s, first_s, end_s = (column[from_arrival] for column in served[:3])
    waits_s = first_s - arrival_s
    timed &= requests.output_tokens > 1
    per_token_s = (served.end_s[timed] - served.first_token_s[timed]) / (requests.output_tokens[timed] - 1)
    context, batch = float(inputs.mean() + outputs.mean() / 2), max(served.mean_batch, 1.0)
    if not len(per_token_s):  # No answer has a second token, so this is what one would take.
        per_token_s = np.array([steps.decode_s(1, context) / layout.tokens_a_step])
    token_s, rate = float(per_token_s.mean()), float(outputs.sum()) / (to_s - from_s)
    step_s = steps.decode_s(batch, context) / layout.tokens_a_step
    of_token, of_rate = (
        deployment.token_errors(batch, context, step_s, kind)
        for kind in ("time per token", "tokens a second")
    )
    of_first, rate_band = deployment.first_token_errors(float(inputs.mean())), band_factors(of_rate)
    wait_s, request_s = float(waits_s.mean()), float((end_s - arrival_s).mean())
    under_way_s = np.clip(served.end_s, from_s, to_s) - np.clip(served.arrival_s, from_s, to_s)
    # Where requests arrive on their own, a faster service has no more to serve.
    could_serve_more = load.concurrency or _is_overloaded(load, served)
    longest_bytes = sequence_cache_bytes(
        decode.shape, layout, int((requests.input_tokens + requests.output_tokens).max())
    )
    fits = longest_bytes <= cache_room_bytes(decode) and cache_room_bytes(deployment.prefill) > 0
    firsts_s, tokens_s = (
        tuple(np.percentile(times_s, PERCENTILES).tolist()) for times_s in (waits_s, per_token_s)
    )
    return RequestsResult(
        **deployment.figures(wait_s, of_first, token_s, of_token),
        errors=JobErrors(in_sequence([(wait_s, of_first), (request_s - wait_s, of_token)]), of_rate),
        **{
            key: getattr(layout, key)
            for key in ("tp", "ep", "expert_tp", "pp", "precision", "cache_precision")
        },
        dispatcher=layout.dispatcher,
        prefill_dispatcher=layout.prefill_dispatcher,
        requests=len(inputs),
        input_tokens=float(inputs.mean()),
        output_tokens=float(outputs.mean()),
        concurrency=float(under_way_s.sum()) / (to_s - from_s),
        requests_per_s=len(inputs) / (to_s - from_s),
        tokens_per_s=rate,
        tokens_per_s_low=rate / rate_band[1],
        tokens_per_s_high=rate / rate_band[0] if could_serve_more else rate,
        tokens_per_s_per_gpu=rate / len(deployment.working_ranks),
        tokens_per_s_per_user=1 / token_s,
        time_to_first_token_median_s=firsts_s[50],
        time_to_first_token_p99_s=firsts_s[99],
        time_per_token_s=token_s,
        time_per_token_median_s=tokens_s[50],
        time_per_token_p99_s=tokens_s[99],
        end_to_end_s=request_s,
        mean_batch=served.mean_batch,
        fullest_cache_share=served.fullest_cache,
        fits=fits,
        first_token_percentiles_s=firsts_s,
        per_token_percentiles_s=tokens_s,
        curve=(),
        approximations=(),
        warnings=(*_warnings(deployment, load, served, fits), *deployment.layout_warnings()),
    )


def _counted_window(load: RequestLoad, served: RequestTimes) -> tuple[Bools, float, float]:
    """Return which requests count, and the start and the end of the window in which those requests end."""
    ends_s = np.sort(served.end_s[served.end_s < inf])
    from_s, to_s = 0.0, float(ends_s[-1])
    if load.starts_warm and len(ends_s) > load.concurrency:
        from_s = float(ends_s[max(int(_WARM_UP_SHARE * len(ends_s)), load.concurrency - 1)])
    elif load.warm_up and load.arrival_rate and not _is_overloaded(load, served):
        from_s, to_s = _WARM_UP_SHARE * float(served.arrival_s[-1]), float(served.arrival_s[-1])
    counted = (served.end_s > from_s) & (served.end_s <= to_s)
    return (counted, from_s, to_s) if counted.any() else (served.end_s < inf, 0.0, float(ends_s[-1]))


def is_unsettled(load: RequestLoad, served: RequestTimes) -> bool:
    """Tell whether requests still pile up somewhere. Once settled, as many arrive, start and end."""
    if load.trace or not load.warm_up or _is_overloaded(load, served):
        return False
    _, from_s, to_s = _counted_window(load, served)
    counts = [np.count_nonzero((from_s < times_s) & (times_s <= to_s)) for times_s in served[:3]]
    return bool(not from_s or min(counts) < (1 - _SETTLED_WITHIN) * max(counts))


def _is_overloaded(load: RequestLoad, served: RequestTimes) -> bool:
    """Tell whether the wait for the first token keeps growing, by over 5% of the time that passes."""
    fifth = len(served.arrival_s) // 5
    if load.concurrency or fifth < 4:
        return False
    waits_s = served.first_token_s - served.arrival_s
    early, late = slice(2 * fifth, 3 * fifth), slice(-fifth, None)
    passed_s = served.arrival_s[late].mean() - served.arrival_s[early].mean()
    return bool(waits_s[late].mean() - waits_s[early].mean() > 0.05 * passed_s)


def _warnings(deployment: Deployment, load: RequestLoad, served: RequestTimes, fits: bool) -> list[str]:
    warnings = []
    if not fits:
        warnings.append(
            "This layout does not fit: the weights and the longest request's cache are over a GPU's HBM. "
            "It is timed as if they did. Use more GPUs for a replica, or a narrower precision."
        )
    if is_unsettled(load, served):
        warnings.append("The run has not settled, so its figures still drift. Serve more `requests`.")
    if _is_overloaded(load, served):
        warnings.append(
            "Requests arrive faster than they are served, so the queue grows, and the time to the first "
            "token with it. Add GPUs, or lower the load."
        )
    elif served.waited_for_cache:
        warnings.append("The KV cache fills up, so requests wait for room in it.")
    replicas = deployment.decode.layout.ep
    if replicas > _MANY_REPLICAS and not (deployment.has_prefill_pool or load.has_limits):
        warnings.append(
            f"Each prompt holds back all {replicas} replicas that share the experts. A smaller ep, or a pool "
            "for prefill, may serve far more: --max-time-per-token searches for the best."
        )
    return warnings
