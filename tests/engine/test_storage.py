"""The shared store, and weights sent to replicas, against hand arithmetic."""

import numpy as np
import pytest
from pytest import approx

from rackfabric import InputError, Job, NoAnswerError, load_cluster, run, simulate, sweep
from rackfabric.collectives.weights import weight_sync
from rackfabric.workloads.training.memory import checkpoint_bytes

STORE = {"rate": "100 GB/s"}
ON_SCALE_OUT = {"rate": "10 TB/s", "attach": "scale-out"}
THIN = {
    "topology": "h100",
    "racks": 8,
    "ideal": True,
    "scale_out.design": "fat-tree",
    "scale_out.switch_ports": 20,
    "scale_out.oversubscription": "4:1",
}


def job(ranks, start=0, **step):
    return {"ranks": ranks, "start": f"{start} s", "steps": [step]}


def ends_s(*jobs, storage=STORE, faults=(), **cluster):
    scenario = {"storage": storage, "cluster": cluster, "job": list(jobs), "fault": list(faults)}
    return [result.end_s for result in run(scenario, all_plots=False).jobs]


@pytest.mark.parametrize(
    "cluster", [{}, {"topology": "h100", "racks": 2}, {"sharing": "fair", "software": "tuned"}]
)
def test_two_writers_share_the_store_and_a_reader_has_its_own_rate(cluster):
    # The first writes 200 GB alone. Its other 400 take 8 s at half the rate, and leave the second 200.
    first, second = job(4, checkpoint="600 GB"), job(4, 2, checkpoint="600 GB")
    assert ends_s(first, second, job(4, restore="600 GB"), **cluster) == approx([10, 12, 6])


def test_the_store_is_named_as_the_limit_and_a_write_can_overlap_compute():
    mine = Job("mine", ranks=8)
    mine.checkpoint("600 GB")
    mine.compute("4 s", after=[])
    [result] = simulate(load_cluster(settings={"storage.rate": "100 GB/s"}), [mine]).jobs
    assert (result.time_s, result.time_high_s, result.limited_by) == (approx(6), approx(6), "storage")
    assert result.bottleneck == "storage: the store's rate of writing"


def test_on_scale_out_it_crosses_the_nics_and_the_uplinks():
    # A server's 8 NICs carry 400 GB/s. A leaf with 16 NICs has 4 uplinks, which carry 200 GB/s.
    assert ends_s(job(8, restore="400 GB"), storage=ON_SCALE_OUT, topology="h100", ideal=True) == approx([1])
    assert ends_s(job(16, checkpoint="400 GB"), storage=ON_SCALE_OUT, **THIN) == approx([2])


@pytest.mark.parametrize("step", ["checkpoint", "restore"])
def test_on_pcie_it_crosses_the_gpus_link_to_its_nic(step):
    # The NIC carries 25 GB/s, and the GPU's PCIe link only 10.
    server = {"topology": "l40s", "ideal": True, "scale_up.link_rate": "10 GB/s"}
    assert ends_s(job("0", **{step: "50 GB"}), storage=ON_SCALE_OUT, **server) == approx([5])


@pytest.mark.parametrize(("storage", "send_s"), [(ON_SCALE_OUT, 2), ({"rate": "10 TB/s"}, 1)])
def test_only_a_store_on_scale_out_slows_other_traffic(storage, send_s):
    send = job("0,8", collective="send-recv", size="50 GB")
    found = ends_s(send, job("0", checkpoint="1 TB"), storage=storage, topology="h100", racks=2, ideal=True)
    assert found[0] == approx(send_s)


def test_a_write_is_rerouted_around_a_nic_that_dies():
    # 300 GB in the first second, and the other 400 over the two NICs that are left.
    fault = {"fail": "rack0/gpu0/nic0", "at": "1 s"}
    found = ends_s(
        job("0", checkpoint="700 GB"),
        storage=ON_SCALE_OUT,
        faults=[fault],
        racks=2,
        ideal=True,
        software="tuned",
    )
    assert found == approx([3])


def test_a_study_varies_the_rate():
    study = {
        "storage": STORE,
        "job": [job(2, checkpoint="600 GB")],
        "vary": {"storage.rate": ["50 GB/s", "200 GB/s"]},
    }
    assert [row["time_s"] for row in sweep(study, workers=1)] == approx([12, 3])


def test_what_cannot_be_stored_is_refused():
    with pytest.raises(InputError, match=r"Add \[storage\]"):
        run({"job": [job(2, checkpoint="1 GB")]})
    with pytest.raises(NoAnswerError, match="cannot reach the store"):
        ends_s(job(2, checkpoint="1 GB"), storage=ON_SCALE_OUT, topology="h100", fail=["rack0/gpu0/nic0"])


def test_a_checkpoint_has_mlperfs_size():
    assert checkpoint_bytes(8_030_000_000) / 2**30 == approx(105, rel=0.01)


@pytest.mark.parametrize(("trainers", "replicas", "each"), [(8, 3, 4), (6, 2, 4), (1, 1, 5), (3, 5, 7)])
def test_each_replica_gets_the_model_once_in_equal_shards(trainers, replicas, each):
    pairs = weight_sync(trainers + replicas * each, 840.0, trainers, replicas)
    assert np.bincount(pairs.source, pairs.amount) == approx([840 * replicas / trainers] * trainers)
    assert np.bincount(pairs.target, pairs.amount)[trainers:] == approx([840 / each] * replicas * each)


def test_trainers_send_three_copies_through_their_nics():
    step = {"pattern": "weight-sync", "size": "400 GB", "trainers": 8, "replicas": 3}
    assert ends_s(job(32, **step), topology="h100", racks=4, ideal=True) == approx([3])
    with pytest.raises(InputError, match="equal replicas"):
        ends_s(job(31, **step), topology="h100", racks=4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["checkpoint", "restore"])
def test_on_a_real_fabric_it_crosses_the_uplinks_too(saved, kind):
    # A leaf's two servers have 800 GB/s of NICs, and its uplinks carry 200 GB/s.
    fabric = saved("SwitchName=a Nodes=n[0-1]\nSwitchName=b Nodes=n[2-3]\nSwitchName=top Switches=a,b\n")
    site = {"topology": "h100", "fabric": str(fabric), "ideal": True, "scale_out.oversubscription": "4:1"}
    assert ends_s(job(16, **{kind: "400 GB"}), storage=ON_SCALE_OUT, **site) == approx([2])


@pytest.mark.parametrize("kind", ["checkpoint", "restore"])
def test_it_goes_around_a_plane_whose_spines_are_dead(kind):
    # Of a GPU's two NICs of 50 GB/s, one leads only to a leaf.
    cluster = THIN | {"scale_out.max_nics_per_gpu": 2, "scale_out.nics_per_gpu": 2}
    step = job("0", **{kind: "100 GB"})
    assert ends_s(step, storage=ON_SCALE_OUT, **cluster) == approx([1])
    assert ends_s(step, storage=ON_SCALE_OUT, **cluster, fail=["plane0/spine*"]) == approx([2])
    with pytest.raises(NoAnswerError, match="server0/gpu0 cannot reach the store"):
        ends_s(step, storage=ON_SCALE_OUT, **cluster, fail=["plane*/spine*"])


@pytest.mark.parametrize("kind", ["checkpoint", "restore"])
def test_on_a_real_fabric_it_goes_around_a_spine_that_has_lost_its_core(saved, kind):
    # Each leaf has 100 Gb/s to each of two spines.
    cables = [f"n{n},leaf{n},400" for n in (0, 1) for _ in range(8)]
    cables += [f"leaf{n},spine{k},100" for n in (0, 1) for k in (0, 1)]
    cables += ["spine0,core0,400", "spine1,core1,400"]
    site = {"topology": "h100", "fabric": str(saved("\n".join(["from,to,rate", *cables]))), "ideal": True}
    step = job(8, **{kind: "25 GB"})
    assert ends_s(step, storage=ON_SCALE_OUT, **site) == approx([1])
    assert ends_s(step, storage=ON_SCALE_OUT, **site, fail=["core0"]) == approx([2])
