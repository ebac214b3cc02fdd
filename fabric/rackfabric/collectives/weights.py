"""Moving a model's state: to and from a shared store, and from trainers to replicas."""

import numpy as np

from rackfabric.base.arrays import Ints
from rackfabric.base.errors import InputError
from rackfabric.collectives.traffic import Crossing, Pairs, Sides, ThroughSwitch


class WithStore(ThroughSwitch):
    """Each member writes `sends` to the store, and reads `receives` from it."""

    def _crossing(self, side_of: Sides | None) -> Crossing:
        """None of it goes to another GPU, so the bounds on transfers between GPUs do not apply."""
        sides, leaves, _ = super()._crossing(side_of)
        return Crossing(sides, np.zeros(len(leaves)), np.zeros(len(leaves)))


def with_store(groups: Ints, writes: bool) -> WithStore:
    """Return the shares of its size that each rank writes or reads, when each group moves all of it."""
    ranks, share = groups.ravel(), 1 / groups.shape[1]
    return WithStore.of(0, ranks, share if writes else 0.0, 0.0 if writes else share)


def weight_sync(ranks: int, size_bytes: float, trainers: int, replicas: int) -> Pairs:
    """The first `trainers` ranks hold equal shards of a model. The rest are `replicas` that each get all.

    Each rank of a replica receives its own shard, straight from the trainers that hold parts of that.
    """
    replica_ranks, left_over = divmod(ranks - trainers, replicas)
    if replica_ranks < 1 or left_over:
        raise InputError(
            f"less {trainers:,} trainers, {ranks:,} ranks do not divide into {replicas:,} equal replicas. "
            "Change `trainers`, `replicas` or the ranks."
        )
    # In units of which the model has trainers x replica_ranks, both kinds of shard have whole lengths.
    edges = np.union1d(np.arange(trainers + 1) * replica_ranks, np.arange(replica_ranks + 1) * trainers)
    firsts = trainers + replica_ranks * np.arange(replicas)[:, None]
    return Pairs.of(
        edges[:-1] // replica_ranks, firsts + edges[:-1] // trainers, size_bytes * np.diff(edges) / edges[-1]
    )
