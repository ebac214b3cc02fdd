"""Plays labelled chunks hop by hop, and knows what each collective must leave behind."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pytest


class Chunk(NamedTuple):
    """Partial sums travel along `adds`, in order; then the finished value is copied along `copies`.

    `origin` is the rank whose data it is, or None for a sum over all ranks. `goal` is the rank that must
    end up with it, or None for all. Node `ranks + k` is the switch of domain k.
    """

    size: float
    origin: int | None
    goal: int | None
    adds: list
    copies: list

    def backwards(self):
        return Chunk(self.size, self.goal, self.origin, flipped(self.copies), flipped(self.adds))


def flipped(hops):
    return [(target, source) for source, target in reversed(hops)]


def labels_of(collective, ranks):
    """Return how much data the collective has under each (origin, goal), by nccl-tests' sizes."""
    every, piece = range(ranks), 1 / ranks
    return {
        "all-reduce": {(None, None): 1},
        "all-gather": {(i, None): piece for i in every},
        "reduce-scatter": {(None, i): piece for i in every},
        "all-to-all": {(i, j): piece for i in every for j in every},
        "broadcast": {(0, None): 1},
        "reduce": {(None, 0): 1},
        "gather": {(i, 0): piece for i in every},
        "scatter": {(0, i): piece for i in every},
        "send-recv": {(i, (i + 1) % ranks): 1 for i in every},
    }[collective]


def play(collective, chunks, domain):
    """Check that the chunks do the collective. Return the bytes between nodes, and the longest way.

    The longest way is (steps, steps across domains); a trip through a switch is one step.
    """
    ranks = len(domain)
    domain = [*domain, *range(max(domain) + 1)]
    everyone = {rank: 1 << rank for rank in range(ranks)}
    moved, labelled, longest = defaultdict(float), defaultdict(float), (0, 0)
    for chunk in chunks:
        held = dict(everyone) if chunk.origin is None else {chunk.origin: 1 << chunk.origin}
        whole = sum(held.values())
        way = dict.fromkeys(held, (0, 0))
        for adding, hops in ((True, chunk.adds), (False, chunk.copies)):
            for source, target in hops:
                value = held.pop(source) if adding else held[source]  # a KeyError if it holds nothing
                if adding:
                    assert not held.get(target, 0) & value, "a contribution is counted twice"
                    value |= held.get(target, 0)
                else:
                    assert value == whole, "an unfinished sum is passed on"
                    assert target not in held or source >= ranks, "sent to a rank that has it"
                held[target] = value
                moved[source, target] += chunk.size
                steps, across = way[source]
                arrival = steps + (target < ranks), across + (domain[source] != domain[target])
                way[target] = max(arrival, way.get(target, arrival))
        assert all(held[rank] == whole for rank in (everyone if chunk.goal is None else [chunk.goal]))
        labelled[chunk.origin, chunk.goal] += chunk.size
        longest = max(longest, *way.values())
    expected = labels_of(collective, ranks)
    assert labelled.keys() == expected.keys()
    assert sum(abs(labelled[label] - size) for label, size in expected.items()) == pytest.approx(0, abs=1e-9)
    matrix = np.zeros((len(domain), len(domain)))
    for pair, size in moved.items():
        matrix[pair] = size
    return matrix, longest
