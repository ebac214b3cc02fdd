"""Sum up what the users of a service saw."""

from dataclasses import dataclass, replace
from math import inf
from typing import Any, NamedTuple

import numpy as np

from rackfabric.base.approximations import in_order
from rackfabric.engine.job_band import errors_of_sum
from rackfabric.formats.requests import Requests
from rackfabric.library.band import band_factors
from rackfabric.workloads.results import JobErrors
from rackfabric.workloads.serving.deployment import Deployment, DeploymentResult
from rackfabric.workloads.serving.load import RequestLoad
from rackfabric.workloads.serving.request_times import RequestTimes
from rackfabric.workloads.serving.settling import counted_window, is_overloaded, shortfall, tail_interval_s
from rackfabric.workloads.serving.step_times import StepTimes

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

    `_p99_low_s` and `_p99_high_s` are the interval that likely holds the 99th percentile of an endless
    run. They are None unless the requests sample a steady state. A run that has not `settled` was too
    short, or is `overloaded` and never will. `input_notes` say how a trace was read.
    """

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
    time_to_first_token_p99_low_s: float | None
    time_to_first_token_p99_high_s: float | None
    time_per_token_median_s: float
    time_per_token_p99_s: float
    time_per_token_p99_low_s: float | None
    time_per_token_p99_high_s: float | None
    end_to_end_s: float
    mean_batch: float
    fullest_cache_share: float
    settled: bool
    overloaded: bool
    input_notes: tuple[str, ...]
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

    def changed_as(self, before: "RequestsResult", after: "RequestsResult") -> "RequestsResult":
        """Return these figures, each multiplied by its ratio between two other runs: `after` / `before`."""
        if before == after:
            return self
        changed: dict[str, Any] = {}
        for name, value in vars(self).items():
            old, new = getattr(before, name), getattr(after, name)
            if isinstance(value, float) and old and new:
                changed[name] = value * new / old
        changed["fullest_cache_share"] = min(changed.get("fullest_cache_share", 0.0), 1.0)
        for of, name in (("first_token", "time_to_first_token"), ("per_token", "time_per_token")):
            own_s, old_s, new_s = (np.array(getattr(r, f"{of}_percentiles_s")) for r in (self, before, after))
            times_s = tuple(np.sort(own_s * new_s / old_s).tolist())
            changed |= {f"{of}_percentiles_s": times_s}
            changed |= {f"{name}_median_s": times_s[50], f"{name}_p99_s": times_s[99]}
        return replace(
            self,
            **changed,
            approximations=tuple(in_order([*self.approximations, *after.approximations])),
            warnings=(
                *self.warnings,
                *(w for w in after.warnings if w not in self.warnings + before.warnings),
            ),
        )


def requests_result(
    deployment: Deployment,
    steps: StepTimes,
    load: RequestLoad,
    requests: Requests,
    served: RequestTimes,
    slowed_s: float,
) -> RequestsResult:
    """Return the figures. `steps` are the decode pool's. A fault or job first slowed it at `slowed_s`."""
    counted, from_s, to_s = counted_window(load, served)
    inputs, outputs = requests.input_tokens[counted], requests.output_tokens[counted]
    # Rates need the steady state, but latencies must also show a disturbance before or after it.
    timed = counted | ((slowed_s < served.end_s) & (served.end_s < inf))
    from_arrival = timed.copy()
    if load.starts_warm:  # The first requests had no prefill.
        from_arrival[: load.concurrency] = counted[: load.concurrency]
    waits_s, per_token_s = served.waits_s(from_arrival), served.per_token_s(timed, requests.output_tokens)
    context, batch = float(inputs.mean() + outputs.mean() / 2), max(served.mean_batch, 1.0)
    if not len(per_token_s):  # No answer has a second token, so this is what one would take.
        per_token_s = np.array([steps.token_s(1, context)])
    token_s, rate = float(per_token_s.mean()), float(outputs.sum()) / (to_s - from_s)
    of_token, of_rate = (
        deployment.token_errors(batch, context, steps.token_s(batch, context), kind)
        for kind in ("time per token", "tokens a second")
    )
    of_first, rate_band = deployment.first_token_errors(float(inputs.mean())), band_factors(of_rate)
    wait_s, request_s = (
        float(waits_s.mean()),
        float((served.end_s[from_arrival] - served.arrival_s[from_arrival]).mean()),
    )
    under_way_s = np.clip(served.end_s, from_s, to_s) - np.clip(served.arrival_s, from_s, to_s)
    overloaded = is_overloaded(load, served)
    # Where requests arrive on their own, a faster service has no more to serve.
    could_serve_more = load.concurrency or overloaded
    longest_tokens = int((requests.input_tokens + requests.output_tokens).max())
    fits = deployment.decode.cache_bytes(longest_tokens) <= deployment.decode.cache_room_bytes
    firsts_s, tokens_s = (
        tuple(np.percentile(times_s, PERCENTILES).tolist()) for times_s in (waits_s, per_token_s)
    )
    first_tail_s, token_tail_s = (
        (load.seeks_steady_state and not overloaded and tail_interval_s(times_s)) or (None, None)
        for times_s in (waits_s, per_token_s)
    )
    settled = not overloaded and shortfall(load, requests, served) <= 1
    # A fault or a neighbour that comes or goes ends the steady state, and more requests would only hide it.
    needs_more = not settled and slowed_s == inf
    return RequestsResult(
        **deployment.figures(wait_s, of_first, token_s, of_token),
        errors=JobErrors(errors_of_sum([(wait_s, of_first), (request_s - wait_s, of_token)]), of_rate),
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
        time_to_first_token_p99_low_s=first_tail_s[0],
        time_to_first_token_p99_high_s=first_tail_s[1],
        time_per_token_median_s=tokens_s[50],
        time_per_token_p99_s=tokens_s[99],
        time_per_token_p99_low_s=token_tail_s[0],
        time_per_token_p99_high_s=token_tail_s[1],
        end_to_end_s=request_s,
        mean_batch=served.mean_batch,
        fullest_cache_share=served.fullest_cache,
        fits=fits and deployment.prefill_pool_fits,
        settled=settled,
        overloaded=overloaded,
        input_notes=(load.trace.in_words,) if load.trace else (),
        first_token_percentiles_s=firsts_s,
        per_token_percentiles_s=tokens_s,
        curve=(),
        approximations=(),
        warnings=(*_warnings(deployment, load, served, fits, needs_more), *deployment.layout_warnings()),
    )


def _warnings(
    deployment: Deployment, load: RequestLoad, served: RequestTimes, fits: bool, needs_more: bool
) -> list[str]:
    warnings = []
    if not fits:
        warnings.append(
            "This layout does not fit: the weights and the longest request's cache are over a GPU's HBM. "
            "It is timed as if they did. Use more GPUs for a replica, or a narrower precision."
        )
    if overloaded := is_overloaded(load, served):
        warnings.append(
            "Requests arrive faster than they are served, so the queue grows. Add GPUs, or lower the load."
        )
    elif needs_more:
        warnings.append(
            f"The run has not settled after {load.count:,} requests, so its figures still drift. Serve more "
            "`requests`, or lower a load that is close to the most that can be served."
        )
    if served.waited_for_cache and not overloaded:
        warnings.append("The KV cache fills up, so requests wait for room in it.")
    replicas = deployment.decode.layout.ep
    if replicas > _MANY_REPLICAS and not (deployment.has_prefill_pool or load.has_limits):
        warnings.append(
            f"Each prompt holds back all {replicas} replicas that share the experts. A smaller ep, or a pool "
            "for prefill, may serve far more: --max-time-per-token searches for the best."
        )
    return warnings
