"""Many flows' usage is found with one row of each kind, and must equal that of every link written out."""

import numpy as np
import pytest

from rackfabric import Job, load_cluster, simulate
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


@pytest.mark.parametrize(("hbm_rate", "time_s"), [("100 GB/s", 4 / 100), ("3 TB/s", 4 / 450)])
def test_hbm_limits_unequal_flows_only_if_it_is_slower_than_the_links(hbm_rate, time_s):
    job = Job(ranks=3)
    job.traffic([[0, 1e9, 3e9], [0, 0, 0], [0, 0, 0]])
    cluster = load_cluster("h100", ideal=True, settings={"gpu.hbm_rate": hbm_rate})
    assert simulate(cluster, job, sharing="fair").jobs[0].time_s == pytest.approx(time_s)
