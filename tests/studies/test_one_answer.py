"""One job has one time, band, cost and limit, whichever function is asked. The jobs are seeded and random."""

from pathlib import Path

import numpy as np
import pytest
from pytest import approx

from rackfabric import Job, Training, bench, load_cluster, plan, run, serve, simulate, sweep, train
from rackfabric.cost.prices import SHIPPED_PRICES
from random_clusters import pick

LLAMA_8B = str(Path(__file__).with_name("llama-8b.json"))
TIMES = ("time_s", "time_low_s", "time_high_s")
COSTS = ("cost_per_million_tokens", "tokens_per_joule")
TOPOLOGIES = ("helios", "gb300-nvl72", "h100", "b200", "mi300x", "a100")


def random_cluster(rng):
    topology = pick(rng, *TOPOLOGIES)
    settings = {
        "racks": pick(rng, 2, 3, 4),
        "rack.gpus": 8,
        "library.software": pick(rng, "today", "today", "tuned"),
    }
    degrade = pick(rng, [], [], ["rack1/gpu1/nic0=0.5"])
    table = {"topology": topology, **settings, "degrade": degrade}
    return load_cluster(topology, settings=settings, degrade=degrade), table


def asked_everywhere(scenario):
    """Return the only job's figures from `run`, `sweep` and `plan`, or the only bench's from the last two."""
    scenario = scenario | {"prices": str(SHIPPED_PRICES)}
    [swept] = sweep(scenario, workers=1)
    [planned] = plan(scenario | {"plan": {"contenders": 0}}, workers=1).designs
    return [run(scenario).rows[0], swept, planned]


def values(row, keys):
    return [row[key] for key in keys]


@pytest.mark.parametrize("seed", range(12))
def test_a_collective(seed):
    rng = np.random.default_rng(seed)
    cluster, table = random_cluster(rng)
    collective = pick(rng, "all-reduce", "all-gather", "all-to-all", "broadcast", "send-recv")
    size, ranks = int(2 ** rng.uniform(10, 33)), pick(rng, 2 * cluster.racks, cluster.gpus)
    [alone] = bench(cluster, collective, size, ranks=ranks)
    expected = approx(values(vars(alone), TIMES), rel=1e-9)
    assert alone.time_low_s < alone.time_s < alone.time_high_s

    as_bench = {"collective": collective, "size": size, "ranks": ranks}
    for row in asked_everywhere({"cluster": table, "bench": [as_bench]}):
        assert values(row, TIMES) == expected
        assert (row["limited_by"], row["bottleneck"]) == (alone.limited_by, alone.bottleneck)

    ranks = cluster.spread_ranks(ranks).tolist()  # A bench spreads a count of ranks; a job packs it.
    job = Job("mine", ranks=ranks)
    job.collective(collective, size)
    as_job = {"ranks": ranks, "steps": [{"collective": collective, "size": size}]}
    rows = [*simulate(cluster, job).rows, *asked_everywhere({"cluster": table, "job": [as_job]})]
    for row in rows:
        assert values(row, TIMES) == expected
        if alone.limited_by != "bandwidth":
            assert row["limited_by"] == "latency"
        else:
            assert row["limited_by"] in ("network", "hbm")
            assert row["bottleneck"] in (alone.bottleneck, "hbm")
    assert len({row["bottleneck"] for row in rows}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_training_step(seed):
    rng = np.random.default_rng(100 + seed)
    cluster, table = random_cluster(rng)
    ranks = pick(rng, 8, 16)
    layout = {"tp": pick(rng, 1, 2, 4), "pp": pick(rng, 1, 2), "zero": 1, "global_batch": 16, "seq_len": 2048}
    alone = train(cluster, LLAMA_8B, ranks=ranks, **layout)
    job = Job("mine", ranks=ranks, workload=Training(LLAMA_8B, **layout))
    written = {"ranks": ranks, "train": {"model": LLAMA_8B, **layout}}
    ran, *studied = asked_everywhere({"cluster": table, "job": [written]})
    for row in (*simulate(cluster, job).rows, ran, *studied):
        times_s = alone.step_time_s, alone.step_time_low_s, alone.step_time_high_s
        assert values(row, TIMES) == approx(times_s, rel=1e-9)
        assert (row["limited_by"], row["bottleneck"]) == (ran["limited_by"], ran["bottleneck"])
    assert all(values(row, COSTS) == approx(values(ran, COSTS)) for row in studied)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_served_model(seed):
    rng = np.random.default_rng(200 + seed)
    cluster, table = random_cluster(rng)
    load = {"batch": 8} if seed % 2 else {"concurrency": 16, "requests": 64, "output_tokens": 8}
    options = {"tp": pick(rng, 2, 4), "context": 512, **load}
    alone = serve(cluster, LLAMA_8B, **options)
    options |= {"tokens": 3} if "batch" in load else {}
    ran, swept, planned = asked_everywhere(
        {"cluster": table, "job": [{"serve": {"model": LLAMA_8B, **options}}]}
    )
    for suffix in ("_s", "_low_s", "_high_s"):
        first_s, token_s = (getattr(alone, f"time_{of}{suffix}") for of in ("to_first_token", "per_token"))
        for row in (ran, swept):
            assert values(row, [f"time_to_first_token{suffix}", f"time_per_token{suffix}"]) == approx(
                [first_s, token_s]
            )
        if "batch" in load:  # The job is a prompt and three tokens.
            assert ran[f"time{suffix}"] == swept[f"time{suffix}"] == approx(first_s + 3 * token_s)
    assert values(planned, (*TIMES, *COSTS)) == approx(values(swept, (*TIMES, *COSTS)))
    assert values(ran, COSTS) == approx(values(swept, COSTS))
    assert ran["limited_by"] == swept["limited_by"] == planned["limited_by"]
