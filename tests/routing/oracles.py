"""Check a small design, damaged at random, against what its public graph allows."""

import numpy as np
import pytest

from rackfabric import Job, load_cluster, simulate
from rackfabric.collectives.traffic import AllPairs
from rackfabric.routing import loads
from rackfabric.routing.loads import all_listed, flow_loads, summed_loads
from rackfabric.routing.router import CutError, Router
from random_clusters import helios, random_routing, with_random_faults
from routing.least_time import least_time_s
from routing.ways import possible


def check_columns_and_sums(settings, rng, monkeypatch):
    """A pair is routed exactly if it has a way, over working links, and sums equal their columns."""
    cluster = with_random_faults(load_cluster(helios(), settings=settings | random_routing(rng)), rng)
    router, way, alive = Router(cluster), possible(cluster), np.flatnonzero(cluster.compute_health.whole())
    for source, target in alive[rng.permutation(np.argwhere(~way[alive][:, alive]))[:4]]:
        if source != target:
            with pytest.raises(CutError):
                flow_loads(router, source[None], target[None])
    joined = []
    for gpu in rng.permutation(alive):
        if way[gpu, joined].all() and way[joined, gpu].all():
            joined.append(gpu)
    pattern = AllPairs.of(0, np.array(joined), *rng.random((2, len(joined))))
    pairs = all_listed(pattern)
    if pairs.count:
        expected = flow_loads(router, pairs.source, pairs.target).columns() @ pairs.amount
        assert not expected[router.resources.capacity.whole() == 0].any()
        monkeypatch.setattr(loads, "FEW_PAIRS", 0)
        assert summed_loads(router, pattern).at(np.arange(len(expected))) == pytest.approx(expected, abs=1e-9)


def check_near_the_least_time(draw_settings, rng):
    """Balanced, adaptive routes for sparse random traffic take the linear program's time, to 2%."""
    least_s = None
    while not least_s:
        settings = {key: value for key, value in draw_settings().items() if key != "vpods.a"}
        settings |= {"routing.scale_out": "adaptive", "gpu.hbm_rate": "1000 TB/s"}
        cluster = with_random_faults(load_cluster(helios(), settings=settings, ideal=True), rng)
        gpus = np.flatnonzero(cluster.compute_health.whole())
        if 1 < len(gpus) <= 24 and not len(Router(cluster).domain.rows):
            shape = len(gpus), len(gpus)
            sent_bytes = 1e9 * (rng.random(shape) ** 4 * (rng.random(shape) < 0.3) + np.eye(len(gpus), k=1))
            np.fill_diagonal(sent_bytes, 0)
            least_s = least_time_s(cluster, sent_bytes, gpus)
    job = Job("job", gpus)
    job.traffic(sent_bytes)
    time_s = simulate(cluster, [job], sharing="paced").jobs[0].time_s
    assert time_s <= 1.02 * least_s
    # The program keeps a rack's traffic on scale-up. The router may send it over NICs where that is damaged.
    if not (cluster.wiring.link_tier[cluster.link_health.rows] == 0).any():
        assert time_s >= least_s * (1 - 1e-6)
