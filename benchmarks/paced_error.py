"""How far `paced` sharing is from `fair`, for a job alone and beside another.

    .venv/bin/python benchmarks/paced_error.py
    .venv/bin/python benchmarks/paced_error.py 30 60 100    # crowds of so many jobs; 100 take some minutes

Each trial places two jobs at random on two Helios racks behind 4:1 top-of-rack leaves. In every
other trial the jobs share GPUs.
"""

import sys

import numpy as np
from cases import crowd_tables

import rackfabric

TRIALS = 200
CLUSTER = {"racks": 2, "ideal": True, "scale_out": {"design": "fat-tree", "oversubscription": "4:1"}}


def random_step(rng: np.random.Generator) -> dict:
    size = float(rng.uniform(0.5e9, 2e9))
    moe = {"pattern": "moe-dispatch", "tokens": int(size / 1e5), "hidden": 7168, "experts": 256, "top_k": 8}
    moe["dispatcher"] = "per-expert"
    steps = [
        {"collective": "all-to-all", "size": size, "algorithm": "direct"},
        {"collective": "all-reduce", "size": size * 8, "algorithm": "ring"},
        {"pattern": "permutation", "size": size},
        {"pattern": "incast", "size": size / 10},
        {"collective": "gather", "size": size * 4},
        moe | {"skew": float(rng.uniform(0, 1))},
    ]
    return steps[rng.integers(len(steps))]


def errors_of(relay: str) -> dict[str, list[float]]:
    errors = {"alone": [], "beside another job": []}
    for seed in range(TRIALS):
        rng = np.random.default_rng(seed)
        jobs = [
            {"ranks": int(rng.integers(16, 65)), "placement": "random", "steps": [random_step(rng)]}
            for _ in "ab"
        ]
        for job in jobs if seed % 2 else ():
            job["ranks"] = sorted(rng.choice(144, job["ranks"], replace=False).tolist())
            del job["placement"]
        fair, paced = (
            rackfabric.run(
                {"job": jobs},
                cluster=CLUSTER | {"sharing": sharing, "seed": seed, "routing.relay": relay},
                all_plots=False,
            ).jobs
            for sharing in ("fair", "paced")
        )
        for exact, rough in zip(fair, paced, strict=True):
            errors["alone"].append(rough.time_s / rough.slowdown / (exact.time_s / exact.slowdown) - 1)
            errors["beside another job"].append(rough.time_s / exact.time_s - 1)
    return errors


def crowd_errors(count: int) -> dict[str, list[float]]:
    times_s = {
        sharing: np.array(
            [
                job.time_s
                for job in rackfabric.run(
                    crowd_tables(count), cluster={"sharing": sharing}, all_plots=False
                ).jobs
            ]
        )
        for sharing in ("fair", "auto", "paced")
    }
    return {sharing: list(times_s[sharing] / times_s["fair"] - 1) for sharing in ("auto", "paced")}


def print_row(case: str, errors: list[float]) -> None:
    median, high = np.quantile(np.abs(errors), [0.5, 0.9])
    print(f"| {case} | {median:.1%} | {high:.1%} | {min(errors):+.1%} to {max(errors):+.1%} |")


def main() -> None:
    print("| A job's time, paced against fair | Median error | 90th percentile | Range |\n|---|---|---|---|")
    if sys.argv[1:]:
        for count in map(int, sys.argv[1:]):
            for sharing, errors in crowd_errors(count).items():
                print_row(f"in a crowd of {count}, `{sharing}`", errors)
        return
    for relay in ("balanced", "needed"):
        for case, errors in errors_of(relay).items():
            print_row(f"{case}, relay `{relay}`", errors)


if __name__ == "__main__":
    main()
