"""A solver in exact fractions that shares no code with the package, and seeded cases to put to it."""

from fractions import Fraction

import numpy as np
from scipy.sparse import csc_array


def exact_rates(columns, capacity, running):
    rates, spare, rising = dict.fromkeys(running, Fraction(0)), list(capacity), set(running)
    while rising:
        demand = {}
        for flow in rising:
            for link, share in columns[flow].items():
                demand[link] = demand.get(link, 0) + share
        rise = min(spare[link] / demand[link] for link in demand)
        for link in demand:
            spare[link] -= rise * demand[link]
        for flow in rising:
            rates[flow] += rise
        rising = {flow for flow in rising if all(spare[link] > 0 for link in columns[flow])}
    return rates


def exact_finish_times(usage, capacity, size, start):
    columns = [{link: Fraction(s) for link, s in enumerate(column) if s} for column in usage.toarray().T]
    capacity, left, start = ([Fraction(x) for x in values] for values in (capacity, size, start))
    finish = {flow: start[flow] for flow in range(len(left)) if not left[flow] or not columns[flow]}
    now = Fraction(0)
    while len(finish) < len(left):
        running = [flow for flow in range(len(left)) if flow not in finish and start[flow] <= now]
        rates = exact_rates(columns, capacity, running)
        step = min([left[flow] / rates[flow] for flow in running] + [s - now for s in start if s > now])
        now += step
        for flow in running:
            left[flow] -= rates[flow] * step
            if not left[flow]:
                finish[flow] = now
    return np.array([float(finish[flow]) for flow in range(len(left))])


KINDS = ("ties", "fractions", "weights", "bytes to terabytes", "stripes")


def random_case(kind, seed, most_links=8, most_flows=16):
    """Return usage, capacity, size and start. All kinds have zero sizes, and odd seeds late starts."""
    rng = np.random.default_rng([KINDS.index(kind), seed])
    links, flows = rng.integers(1, most_links + 1), rng.integers(1, most_flows + 1)
    usage = (rng.random((links, flows)) < rng.uniform(1, 4) / max(links, 4)).astype(float)
    usage[rng.integers(links, size=flows), np.arange(flows)] = 1
    capacity = rng.integers(1, 4, links).astype(float)
    size = rng.integers(1, 4, flows).astype(float)
    start = rng.integers(0, 6, flows) / 2
    if kind != "ties":
        size = rng.lognormal(0, 1, flows)
    if kind == "fractions":
        usage *= rng.uniform(0.01, 1, usage.shape)
        start = rng.uniform(0, 5, flows)
    elif kind == "weights":
        decades = rng.choice([1, 3, 9])
        weight = 10.0 ** rng.integers(-decades, decades + 1, flows)
        usage, size = usage * weight, size / weight
    elif kind == "bytes to terabytes":
        capacity = 10 ** rng.uniform(0, 13, links)
        size *= np.where(usage > 0, capacity[:, None], np.inf).min(axis=0) * 10 ** rng.uniform(-2, 2, flows)
    elif kind == "stripes":
        copies = rng.integers(1, 5, links)
        usage = np.repeat(usage, copies, axis=0) * rng.choice([1 / 3, 1 / 36, 0.5], (copies.sum(), 1))
        capacity = np.repeat(capacity, copies) * rng.choice([1, 1, 0.5], copies.sum())
    size[rng.random(flows) < 0.1] = 0
    return csc_array(usage), capacity, size, start * (seed % 2)
