"""Late ranks, on two ideal Helios racks, whose GPUs each have 300 GB/s of NICs and 1,800 of scale-up."""

import pytest
from pytest import approx

import rackfabric

ALL_TO_ALL = {"collective": "all-to-all", "size": "1.44 GB"}


def job(step, late, faults=(), **cluster):
    scenario = {"cluster": {"racks": 2, "ideal": True, **cluster}, "job": [{"steps": [step], "late": late}]}
    return rackfabric.run(scenario | {"fault": list(faults)}).jobs[0]


@pytest.mark.parametrize("part", ["rack0/gpu5/nic0", "rack0/gpu0/nic0", "rack0/gpu0/nic*"])
@pytest.mark.parametrize("at", ["0.1 ms", "50 ms", "101 ms"])
def test_a_fault_lets_no_late_rank_send_early(part, at):
    # Rank 0 sends 0.72 GB to the other rack, in 2.4 ms.
    assert job(ALL_TO_ALL, {"0": "100 ms"}, [{"fail": part, "at": at}], software="tuned").time_s >= 0.1024 * (
        1 - 1e-9
    )


def test_the_wait_for_a_late_rank_is_not_blamed_on_the_network():
    result = job(ALL_TO_ALL, {"0": "100 ms"})
    assert result.limited_by == "latency"
    assert result.time_split_s == approx({"nic": 0.0024, "latency": 0.1})


def test_balancing_does_not_make_the_others_wait():
    assert job({"pattern": "incast", "size": "30 MB"}, {"143": "30 ms"}).time_s == approx(0.03 + 30e6 / 300e9)
