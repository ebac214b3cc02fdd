"""Tell whether a run of requests has reached a steady state, and how far chance could move its figures."""

from math import ceil, exp, inf, log2, sqrt
from typing import NamedTuple

import numpy as np

from rackfabric.base.arrays import Bools, Floats
from rackfabric.base.sampling import margin_of_mean
from rackfabric.formats.requests import Requests
from rackfabric.workloads.serving.load import RequestLoad
from rackfabric.workloads.serving.request_times import RequestTimes

_WARM_UP_SHARE = 1 / 3
_COUNTS_WITHIN = 0.02  # the share by which the counts of arrivals, first tokens and ends may differ
_SECTIONS = 10  # Waits are skewed, so a 95% interval from so many covers a little under 90%.
# A short run may look steady by luck, and half the error costs four times the requests.
_SHORT_RUN_ERROR, _LONG_RUN_ERROR, _LONG_RUN_REQUESTS = 0.125, 0.25, 30_000
_OVERLOAD_GROWTH = 0.05  # of the wait, as a share of the time that passes
# The bounds on the cost. Under a concurrency, a search makes many such runs.
_MOST_ARRIVALS, _MOST_EVENTS, _MOST_AT_A_CONCURRENCY = 250_000, 1_500_000, 60_000
_GROWTH = 3


class Window(NamedTuple):
    """The requests that count, which are those that end between two times."""

    counted: Bools
    from_s: float
    to_s: float


def counted_window(load: RequestLoad, served: RequestTimes) -> Window:
    ends_s = np.sort(served.end_s[served.end_s < inf])
    from_s, to_s = 0.0, float(ends_s[-1])
    if load.starts_warm and len(ends_s) > load.concurrency:
        from_s = float(ends_s[max(int(_WARM_UP_SHARE * len(ends_s)), load.concurrency - 1)])
    elif load.warm_up and load.arrival_rate and not is_overloaded(load, served):
        from_s, to_s = _WARM_UP_SHARE * float(served.arrival_s[-1]), float(served.arrival_s[-1])
    counted = (served.end_s > from_s) & (served.end_s <= to_s)
    if not counted.any():
        return Window(served.end_s < inf, 0.0, float(ends_s[-1]))
    return Window(counted, from_s, to_s)


def sampling_error(times_s: Floats, percentile: float | None = None) -> float:
    """Return half the interval of a percentile, or of the mean, as a share of it.

    Neighbouring requests wait in the same queue, so they are not independent. Long sections of the run
    nearly are, and the interval comes from their scatter around the whole run's figure.
    """
    if len(times_s) < _SECTIONS:
        return inf
    whole_s, *sections_s = (
        float(part.mean() if percentile is None else np.percentile(part, percentile))
        for part in (times_s, *np.array_split(times_s, _SECTIONS))
    )
    return margin_of_mean(np.array(sections_s), around=whole_s) / whole_s


def tail_interval_s(times_s: Floats) -> tuple[float, float] | None:
    """Return the interval of the 99th percentile, or None if there are too few times."""
    if (error := sampling_error(times_s, 99)) == inf:
        return None
    tail_s = float(np.percentile(times_s, 99))
    return tail_s * exp(-error), tail_s * exp(error)


def is_overloaded(load: RequestLoad, served: RequestTimes, beyond_doubt: bool = False) -> bool:
    """Tell whether the wait for the first token keeps growing."""
    fifth = len(served.arrival_s) // 5
    if load.concurrency or fifth < 4:
        return False
    waits_s = served.first_token_s - served.arrival_s
    early, late = slice(2 * fifth, 3 * fifth), slice(-fifth, None)
    passed_s = served.arrival_s[late].mean() - served.arrival_s[early].mean()
    growth_s = waits_s[late].mean() - waits_s[early].mean()
    is_fast = bool(growth_s > _OVERLOAD_GROWTH * passed_s)
    if load.trace:
        return is_fast
    # A count of random arrivals has a standard deviation of its square root.
    if growth_s < 3 / sqrt(2 * fifth) * passed_s:
        return is_fast and not beyond_doubt
    # Waits also grow a little while the batches fill, but not by as long as an answer takes.
    return is_fast or bool(growth_s > (served.end_s - served.first_token_s).mean())


def shortfall(load: RequestLoad, requests: Requests, served: RequestTimes) -> float:
    """Return about how many times as long a run must be to settle. It has settled if that is 1 or less."""
    if not load.seeks_steady_state:
        return 0.0
    if is_overloaded(load, served):
        return inf if is_overloaded(load, served, beyond_doubt=True) else _GROWTH
    counted, from_s, to_s = counted_window(load, served)
    counts = [np.count_nonzero((from_s < times_s) & (times_s <= to_s)) for times_s in served[:3]]
    if not from_s or min(counts) < (1 - _COUNTS_WITHIN) * max(counts):
        return _GROWTH
    if load.concurrency:  # Its queue is bounded, and so has no rare long waits.
        return 0.0
    latencies = served.waits_s(counted), served.per_token_s(counted, requests.output_tokens)
    error = max(sampling_error(times_s, of) for times_s in latencies if len(times_s) for of in (None, 99))
    allowed = _SHORT_RUN_ERROR if load.count < _LONG_RUN_REQUESTS else _LONG_RUN_ERROR
    return min(error / allowed, _MOST_ARRIVALS) ** 2


def may_need_more(load: RequestLoad) -> bool:
    """Tell whether a load is served again with more requests, if its run has not settled."""
    if load.requests or not load.seeks_steady_state:
        return False
    if load.concurrency:
        return load.count * _GROWTH <= _MOST_AT_A_CONCURRENCY
    return load.count * 2 <= _MOST_ARRIVALS


def requests_to_settle(load: RequestLoad, requests: Requests, served: RequestTimes) -> int:
    """Return the requests of the next run, or 0 if this one has settled, never will, or is the longest."""
    if not may_need_more(load) or not 1 < (times := shortfall(load, requests, served)) < inf:
        return 0
    if load.concurrency:
        return load.count * _GROWTH
    # Whole doublings, so that similar services get the same requests, and differ by less than chance.
    wanted = load.count << min(ceil(log2(times)) + 1, 4)
    most = min(_MOST_ARRIVALS, _MOST_EVENTS * load.count // served.events)
    count = wanted if 2 * wanted <= most else most
    return count if count >= 2 * load.count else 0
