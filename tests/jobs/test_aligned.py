"""The aligned placement."""

import numpy as np
import pytest
from pytest import approx

import rackfabric
from rackfabric import InputError, Job, Training, load_cluster, search_layouts, train
from rackfabric.jobs.aligned import aligned_gpus
from rackfabric.jobs.placement import choose_gpus


def placed(cluster, ranks, *sizes, before=()):
    job = Job(ranks=ranks, placement="aligned", groups={str(size): {"size": size} for size in sizes})
    return choose_gpus(cluster, [*before, job])[-1].tolist()


def in_each_rack(gpus, size=72):
    return np.bincount(np.array(gpus) // size).tolist()


def test_whole_groups_go_evenly_into_the_fewest_racks():
    assert in_each_rack(placed(load_cluster(racks=8), 256, 8)) == [64] * 4
    assert in_each_rack(placed(load_cluster(racks=8), 208, 8)) == [72, 72, 64]


def test_a_large_group_stays_whole_even_if_that_takes_more_racks():
    assert in_each_rack(placed(load_cluster(racks=4), 144, 48)) == [48] * 3


def test_a_group_larger_than_a_rack_is_cut_into_equal_parts():
    assert in_each_rack(placed(load_cluster(racks=4), 256, 128)) == [64] * 4


@pytest.mark.parametrize("fault", [{"fail": ["rack0/gpu13"]}, {"degrade": {"rack0/gpu13/nic0": 0.5}}])
def test_a_spare_takes_the_rank_of_a_damaged_gpu(fault):
    assert placed(load_cluster(**fault), 64, 8) == [*range(13), 64, *range(14, 64)]


def test_with_too_few_sound_gpus_the_least_damaged_are_used():
    cluster = load_cluster(degrade={"rack0/gpu0": 0.5, "rack0/gpu1/nic0": 0.5})
    assert sorted(placed(cluster, 71)) == list(range(1, 72))


def test_a_job_goes_under_one_leaf_if_one_has_room():
    # Four servers hang under each leaf, and another job has one of the first leaf's.
    cluster = load_cluster("h100", 12, settings={"scale_out.design": "fat-tree"})
    assert placed(cluster, 32, 8, before=[Job(ranks="0-7")]) == list(range(32, 64))


@pytest.mark.parametrize("seed", range(20))
def test_ranks_get_distinct_working_gpus_and_groups_stay_whole_where_they_fit(seed):
    rng = np.random.default_rng(seed)
    cluster = load_cluster("h100", 12, fail=[f"rack*/gpu*@{rng.integers(1, 20)}"], seed=seed)
    working, size = np.flatnonzero(cluster.compute_health.whole()), int(rng.choice([2, 4, 8]))
    ranks = size * int(rng.integers(1, len(working) // size + 1))
    gpus = np.array(placed(cluster, ranks, size))
    assert len(set(gpus) & set(working)) == ranks
    fits = (np.bincount(working // 8) // size).sum() * size >= ranks
    assert (np.ptp(gpus.reshape(-1, size) // 8, axis=1) == 0).all() == fits


@pytest.mark.slow
def test_a_dead_gpu_costs_training_nothing_if_there_are_spares():
    job = {"ranks": 256, "train": {"model": "llama-3.1-70b", "tp": 8, "pp": 2, "global_batch": 128}}
    whole, damaged = (
        rackfabric.run({"job": [job]}, cluster={"racks": 4, "fail": fail}).jobs[0]
        for fail in ([], ["rack1/gpu13"])
    )
    assert damaged.time_s == approx(whole.time_s, rel=0.03)
    assert (whole.figures["stranded_gpus"], damaged.figures["stranded_gpus"]) == (0, 7)


def test_the_default_for_a_model_is_at_least_as_fast_as_packed_or_scattered():
    cluster = load_cluster(racks=16, settings={"scale_out.nics_per_gpu": 1})
    work = Training("deepseek-v3", ep=64, precision="fp8", global_batch=4096)
    default, *others = (
        rackfabric.simulate(cluster, [Job(ranks=1024, workload=work, placement=placement)]).jobs[0]
        for placement in (None, "packed", "scattered")
    )
    assert default.time_s <= min(job.time_s for job in others)
    assert default.figures["stranded_gpus"] == 16 * 8


def test_train_with_ranks_and_the_search_use_spares(cli):
    whole, damaged = load_cluster(), load_cluster(fail=["rack0/gpu3"])
    times_s = [train(cluster, "llama-3.1-70b", tp=8, ranks=64).step_time_s for cluster in (whole, damaged)]
    assert times_s[1] == approx(times_s[0])
    assert (
        search_layouts(damaged, "llama-3.1-70b", tp=8, pp=1, cp=1, global_batch=576, top=1).layouts[0].gpus
        == 64
    )
    result = cli("train", "llama-3.1-70b", "--tp", 8, "--ranks", 64, "--fail", "rack0/gpu3")
    assert "strands 7 working GPUs" in result.out + result.err


def test_scattered_spreads_train_over_every_rack_and_needs_ranks():
    cluster = load_cluster(racks=16)
    aligned, scattered = (
        train(cluster, "llama-3.1-70b", tp=8, ranks=64, placement=p) for p in (None, "scattered")
    )
    assert not aligned.warnings and any("spans racks" in warning for warning in scattered.warnings)
    with pytest.raises(InputError, match="Give ranks too"):
        train(cluster, "llama-3.1-70b", placement="packed")


def test_a_stage_stays_whole_but_a_large_one_does_not_leave_racks_half_empty():
    cluster = load_cluster("helios", 10)
    free = np.arange(cluster.gpus)
    assert np.bincount(aligned_gpus(cluster, free, 192, (1, 1, 16, 48)) // 72).tolist() == [48] * 4
    assert len(np.unique(aligned_gpus(cluster, free, 400, (8, 8, 8, 400)) // 72)) == 6


def test_a_small_job_fills_the_fullest_rack_and_leaves_an_empty_one_for_the_next():
    jobs = [Job(ranks=ranks, placement="aligned") for ranks in (64, 64, 32, 16, 64)]
    racks = [np.unique(gpus // 72).tolist() for gpus in choose_gpus(load_cluster(racks=4), jobs)]
    assert racks == [[0], [1], [2], [2], [3]]
