"""A library finds its rails from the hardware, so the order of a job's ranks does not move them."""

import numpy as np
import pytest
from pytest import approx

from rackfabric import Job, load_cluster, simulate
from rackfabric.collectives.catalog import in_hardware_order


def time_s(cluster, ranks, collective, **options):
    job = Job(ranks=list(map(int, ranks)))
    job.collective(collective, "1 GB", **options)
    return simulate(cluster, job, all_plots=False).jobs[0].time_s


def test_scrambled_rings_stay_on_their_rails():
    # A ring that changed rail would cross the few uplinks of a leaf. On its rail, each of the 8 rings takes
    # 31/32 of its eighth of the data through one NIC of 50 GB/s.
    settings = {"scale_out.switch_ports": 8, "scale_out.oversubscription": "4:1"}
    cluster = load_cluster("h100", 4, settings=settings, ideal=True)
    ranks = np.random.default_rng(0).permutation(32)
    assert time_s(cluster, ranks, "all-gather", algorithm="ring") == approx(31 / 32 * 1e9 / 8 / 50e9)


@pytest.mark.parametrize("collective", ["all-reduce", "reduce-scatter", "all-to-all", "broadcast", "gather"])
@pytest.mark.parametrize("topology", ["h100", "l40s"])
def test_only_the_root_of_a_list_of_ranks_matters(topology, collective):
    cluster = load_cluster(topology, 3, settings={"scale_out.design": "rail-only"})
    ranks = np.random.default_rng(1).permutation(cluster.gpus)
    ordered = [ranks[0], *np.sort(ranks[1:])]
    assert time_s(cluster, ranks, collective) == approx(time_s(cluster, ordered, collective))


def test_every_domain_starts_on_the_rail_of_the_root():
    groups, domain = np.array([[6, 1, 4, 3, 7, 0, 2, 5], [0, 7, 6, 5, 4, 3, 2, 1]]), np.arange(8) // 4
    scrambled, from_first = in_hardware_order("broadcast", groups, domain)
    assert scrambled[0] == 6 and from_first[0] == 0
    assert [scrambled[domain[scrambled] == n].tolist() for n in (0, 1)] == [[2, 3, 0, 1], [6, 7, 4, 5]]
    assert [from_first[domain[from_first] == n].tolist() for n in (0, 1)] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert in_hardware_order("send-recv", groups, domain).tolist() == groups.tolist()
