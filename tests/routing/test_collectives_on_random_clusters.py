"""Every algorithm on random damaged clusters: an answer no better than the bound, or a plain refusal."""

from dataclasses import replace

import numpy as np
import pytest

from rackfabric.base.errors import NoAnswerError
from rackfabric.collectives.catalog import algorithms_for
from rackfabric.collectives.names import COLLECTIVES
from rackfabric.engine.planning.planner import Planner
from rackfabric.questions.curves import sweep_sizes
from random_clusters import random_cluster
from routing.ways import possible


@pytest.mark.parametrize("seed", range(10))
def test_paced_is_never_slower_than_fair_nor_faster_than_the_bound(seed):
    cluster, rng = replace(random_cluster(seed), ideal=True), np.random.default_rng(seed)
    alive = rng.permutation(np.flatnonzero(cluster.compute_health.whole()))
    gpus = alive[cluster.vpod[alive] == cluster.vpod[alive[0]]][: rng.integers(2, 14)]
    planners = Planner(cluster, "paced"), Planner(cluster, "fair")
    for collective in rng.choice(COLLECTIVES[:-1], 3, replace=False).tolist():
        for algorithm in algorithms_for(collective, "auto", in_switch=False):
            try:
                [paced], [fair] = (
                    sweep_sizes(planner, collective, [1e9], algorithm, gpus) for planner in planners
                )
            except NoAnswerError:
                assert not possible(cluster)[np.ix_(gpus, gpus)].all()
            else:
                assert paced.bound_s <= paced.time_s * (1 + 1e-9), (collective, algorithm)
                assert paced.time_s <= fair.time_s * (1 + 1e-9)
                assert (paced.time_s > 0) == (len(gpus) > 1)
