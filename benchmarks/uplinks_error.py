"""How far aggregated flows are from `fair` sharing where jobs share some uplinks and not others.

    .venv/bin/python benchmarks/uplinks_error.py

In each trial two large all-to-alls and a small one lie under random leaves, whose uplinks they fill. In
half of the trials, the small job runs instead on GPUs of the first, under one leaf.
"""

import numpy as np
from paced_error import print_row

import rackfabric
from rackfabric.base.approximations import THRESHOLDS

TRIALS, LEAF_GPUS = 60, 128
CLUSTER = {
    "topology": "h100",
    "rack.gpus": 2,  # With few domains, each pair of them would have a class of its own.
    "scale_out": {"design": "fat-tree", "switch_ports": 144, "oversubscription": "8:1"},
}


def random_scenario(seed: int, shares_gpus: bool) -> dict:
    rng = np.random.default_rng(seed)
    leaves, jobs = int(rng.integers(4, 9)), []
    # A job takes the same places under each of its leaves.
    for first, count, fewest_leaves, size in ((0, 56, 3, 1e9), (56, 56, 3, 4e9), (112, 16, 2, 5e7)):
        own = np.sort(rng.choice(leaves, fewest_leaves + rng.integers(2), replace=False))
        gpus = LEAF_GPUS * own[:, None] + np.arange(count) + first
        step = {"collective": "all-to-all", "size": size * rng.uniform(0.5, 2), "algorithm": "direct"}
        jobs.append({"ranks": gpus.ravel().tolist(), "start": f"{rng.uniform(0, 5):.3f} ms", "steps": [step]})
    if shares_gpus:
        jobs[2]["ranks"] = jobs[0]["ranks"][:32]
    return {"cluster": CLUSTER | {"racks": leaves * LEAF_GPUS // 2}, "job": jobs}


def times_s(scenario: dict, sharing: str) -> np.ndarray:
    jobs = rackfabric.run(scenario, cluster={"sharing": sharing}, all_plots=False).jobs
    return np.array([job.time_s for job in jobs])


def main() -> None:
    print(
        "| The worst job's time, against fair | Median error | 90th percentile | Range |\n|---|---|---|---|"
    )
    most_routes = THRESHOLDS.aggregated_routes
    for case, shares_gpus in (("own GPUs", False), ("shared GPUs", True)):
        scenarios = [random_scenario(seed, shares_gpus) for seed in range(TRIALS // 2)]
        exact_s = [times_s(scenario, "fair") for scenario in scenarios]
        for name, THRESHOLDS.aggregated_routes in ((case, most_routes), (f"{case}, too many routes", 0)):
            errors = [
                times_s(one, "auto") / fair_s - 1 for one, fair_s in zip(scenarios, exact_s, strict=True)
            ]
            print_row(name, [max(of_jobs, key=abs) for of_jobs in errors])


if __name__ == "__main__":
    main()
