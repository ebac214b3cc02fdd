"""Many flows' usage is found with one row of each kind, and must equal that of every link written out."""

import numpy as np
import pytest

from rackfabric.collectives.schedule import Leg, Phase, Steps
from rackfabric.collectives.traffic import Pairs
from rackfabric.engine.planning.routes import Routes
from rackfabric.routing.loads import flow_loads
from random_clusters import random_cluster
from routing.ways import possible


@pytest.mark.parametrize("seed", range(40))
def test_merged_rows_hold_what_each_flow_puts_on_each_link(seed, monkeypatch):
    monkeypatch.setattr("rackfabric.engine.planning.load._FLOWS_AT_ONCE", 25)
    cluster, rng = random_cluster(seed), np.random.default_rng(seed)
    source, target = rng.permutation(np.argwhere(possible(cluster) & ~np.eye(cluster.gpus, dtype=bool)))[
        :60
    ].T
    pairs = Pairs.of(source, target, 1 + rng.random(len(source)))
    load = Routes(cluster).plain(Phase((Leg(pairs),), Steps()))
    kind, usage = load.flow_usage
    whole = flow_loads(load.router, source, target).columns().toarray()
    assert np.abs(usage.toarray()[kind] - whole[load.rows]).max(initial=0) < 1e-9
