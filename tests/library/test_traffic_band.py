"""Listed traffic has the error band of a collective that sends the same bytes."""

import numpy as np
import pytest
from pytest import approx

from rackfabric import Job, load_cluster, simulate
from rackfabric.library.band import usual_factors


def high_factor(job, racks):
    [result] = simulate(load_cluster("h100", racks), job).jobs
    return result.time_high_s / result.time_s


@pytest.mark.parametrize(
    ("racks", "size_bytes", "kind"),
    [
        (1, 2**30, "one domain, sends, large"),
        (2, 2**30, "infiniband, a few domains, sends, large"),
        (2, 2**23, "infiniband, a few domains, sends, medium"),
        (12, 2**30, "infiniband, at scale, sends, large"),
    ],
)
def test_a_matrix_has_the_band_of_its_scale_and_size(racks, size_bytes, kind):
    ranks, job = 8 * racks, Job()
    job.traffic((1 - np.eye(ranks)) * size_bytes / ranks)
    assert high_factor(job, racks) == approx(usual_factors()[kind][1])


def test_traffic_that_stays_inside_each_domain_has_the_band_of_one_domain():
    job = Job()
    job.traffic(np.kron(np.eye(2), 1 - np.eye(8)) * 2**27)
    assert high_factor(job, 2) == approx(usual_factors()["one domain, sends, large"][1])
