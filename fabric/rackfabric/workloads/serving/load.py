"""The requests that a service gets: a number under way, a rate of arrival, or a trace."""

from dataclasses import dataclass
from math import inf

import numpy as np

from rackfabric.base import limits
from rackfabric.base.errors import InputError, located
from rackfabric.base.options import declared_in
from rackfabric.base.units import parse_time
from rackfabric.formats.requests import Requests, read_requests
from rackfabric.workloads.llm.fitted import fitted
from rackfabric.workloads.options import DEFAULT_CHUNK, DEFAULT_OUTPUT, LoadOptions, ServeJobOptions

_KINDS = ("concurrency", "arrival_rate", "trace")
_LIMITS = ("max_time_to_first_token", "max_time_per_token")
# By default a run has the largest of: so many requests, times the concurrency, and seconds of arrivals.
_FEWEST_REQUESTS, _ROUNDS, _ARRIVING_S = 600, 3, 90


@dataclass(frozen=True)
class RequestLoad:
    """One of `concurrency`, `arrival_rate` and `trace`, or limits for a search to meet."""

    concurrency: int = 0
    arrival_rate: float = 0.0
    trace: Requests | None = None
    max_first_token_s: float = inf
    max_per_token_s: float = inf
    output_tokens: int = DEFAULT_OUTPUT
    length_spread: float = 0.0
    requests: int = 0
    chunk_tokens: int = DEFAULT_CHUNK
    request_cost_s: float | None = None
    warm_up: bool = True
    settling_requests: int = 0  # in place of the default number, once that has proved too few

    @property
    def has_limits(self) -> bool:
        return min(self.max_first_token_s, self.max_per_token_s) < inf

    @property
    def starts_warm(self) -> bool:
        """Whether the first requests are decoding already at the start."""
        return self.warm_up and bool(self.concurrency)

    @property
    def seeks_steady_state(self) -> bool:
        """Whether the requests are a sample of an endless load, and not all that there is to serve."""
        return self.warm_up and not self.trace

    def cost_s(self, ideal: bool, engine: str) -> float:
        """Return the time that the hosts add to each request."""
        usual_s: float = (
            0.0 if ideal else fitted()["serving"]["request_s"] * fitted()["request"].get(engine, 1)
        )
        return usual_s if self.request_cost_s is None else self.request_cost_s

    @property
    def count(self) -> int:
        """The number of requests that must end before the run stops."""
        if self.trace:
            return min(self.requests or limits.MAX_REQUESTS, len(self.trace.arrival_s))
        enough = max(_FEWEST_REQUESTS, _ROUNDS * self.concurrency, round(self.arrival_rate * _ARRIVING_S))
        return self.requests or self.settling_requests or min(enough, limits.MAX_REQUESTS)

    def generate(self, context: int, seed: int) -> Requests:
        """Return the requests. Under a concurrency, all but the first ones arrive when another ends."""
        if self.trace:
            return Requests(*(column[: self.count] for column in self.trace[:3]))  # type: ignore[arg-type]
        rng, count = np.random.default_rng(seed), self.count
        if self.warm_up:  # Further requests keep the load steady until the last counted one ends.
            count += self.concurrency
        shares = 1 - self.length_spread * rng.random((2, count))
        if self.warm_up:  # In the steady state, those under way are at all stages of their answers.
            shares[1, : self.concurrency] *= rng.permutation(self.concurrency) / max(self.concurrency, 1)
        inputs, outputs = np.maximum(np.rint(shares * [[context], [self.output_tokens]]), 1).astype(np.int64)
        gaps_s = rng.exponential(1 / self.arrival_rate, count) if self.arrival_rate else np.zeros(count)
        return Requests(np.cumsum(gaps_s) - gaps_s[0], inputs, outputs)


def load_of(options: ServeJobOptions) -> RequestLoad | None:
    """Return the load that checked options give, or None for a fixed batch."""
    given = {
        name: value
        for name, (_, option) in declared_in(LoadOptions).items()
        if (value := options.get(name)) is not option.default
    }
    kinds = [name for name in _KINDS if name in given] + [name for name in _LIMITS if name in given][:1]
    if len(kinds) > 1:
        raise InputError(f"{kinds[0]} and {kinds[1]} each decide the load. Keep one.")
    if not kinds:
        if given:
            raise InputError(
                f"{next(iter(given))} is for serving requests. Give {', '.join(_KINDS)} or {_LIMITS[1]} too."
            )
        return None
    trace, rate = options["trace"], options["arrival_rate"]
    if (time_format := options["time_format"]) and trace is None:
        raise InputError("time_format is for the times of a trace. Give trace too, or leave it out.")
    lengths = [name for name in ("context", "output_tokens", "length_spread") if options.get(name)]
    if trace is not None and lengths:
        raise InputError(f"a trace gives each request's lengths. Leave {lengths[0]} out.")
    if options["requests"] and kinds[0] in _LIMITS:
        raise InputError("a search serves as many requests as each layout needs. Leave requests out.")
    if rate is not None and rate < 1e-3:
        raise InputError(f"arrival_rate is {rate:g}. Give at least 0.001 requests a second.")
    least = (options["concurrency"] or 0) * (2 if options["warm_up"] else 1)
    if options["requests"] and options["requests"] < least:
        raise InputError(
            f"requests is {options['requests']:,}, too few for the concurrency. Give {least:,} or more."
        )
    times_s = {}
    for name in given.keys() & {*_LIMITS, "request_cost"}:
        with located(name):
            times_s[name] = parse_time(given[name])
    return RequestLoad(
        concurrency=options["concurrency"] or 0,
        arrival_rate=rate or 0.0,
        trace=trace
        if trace is None or isinstance(trace, Requests)
        else read_requests(trace, None, time_format),
        max_first_token_s=times_s.get(_LIMITS[0], inf),
        max_per_token_s=times_s.get(_LIMITS[1], inf),
        output_tokens=options["output_tokens"] or DEFAULT_OUTPUT,
        length_spread=options["length_spread"] or 0.0,
        requests=options["requests"] or 0,
        chunk_tokens=options["chunk_tokens"] or DEFAULT_CHUNK,
        request_cost_s=times_s.get("request_cost"),
        warm_up=options["warm_up"],
    )
