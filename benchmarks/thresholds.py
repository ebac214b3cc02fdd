"""How far a time moves when its case crosses a threshold of size or count in base/approximations.py.

    .venv/bin/python benchmarks/thresholds.py                # all; about two minutes
    .venv/bin/python benchmarks/thresholds.py zone_entries   # those whose line has one of these words

Each case runs with its threshold halved and doubled. Where that is too dear, a smaller case runs with the
approximation forced on and off. "none" means that no time differed.
"""

import sys
from functools import partial
from unittest.mock import patch

import numpy as np
from cases import crowd_tables
from scipy.sparse import coo_array

import rackfabric
from rackfabric.base.approximations import THRESHOLDS

FAT_TREE = {"scale_out.design": "fat-tree", "scale_out.oversubscription": "3:1"}
ECMP = {"routing.scale_out": "ecmp"}
ALL_TO_ALL = {"collective": "all-to-all", "size": "1 GB", "algorithm": "direct"}
EXPERTS = {"pattern": "moe-dispatch", "tokens": 5000, "hidden": 7168, "experts": 256, "top_k": 8, "skew": 0.3}


def times_s(tables: dict) -> list[float]:
    return [job.time_s for job in rackfabric.run(tables, all_plots=False).jobs]


def steps(ranks: int, *each_job: dict, **settings: str) -> list[float]:
    """Run one job for each step, placed at random on a quarter more GPUs than they need."""
    jobs = [{"ranks": ranks, "placement": "random", "steps": [step]} for step in each_job]
    return times_s({"cluster": FAT_TREE | settings | {"racks": ranks * len(jobs) // 57 + 1}, "job": jobs})


def matrix(ranks: int, peers: int, sigma: float = 1.0) -> list[float]:
    """Run flows of log-normal sizes from each rank to so many others."""
    rng, source = np.random.default_rng(0), np.repeat(np.arange(ranks), peers)
    shifts = np.concatenate([1 + rng.choice(ranks - 1, peers, replace=False) for _ in range(ranks)])
    job = rackfabric.Job(ranks=ranks)
    job.traffic(coo_array((rng.lognormal(16, sigma, len(source)), (source, (source + shifts) % ranks))))
    cluster = rackfabric.load_cluster("helios", racks=ranks // 72 + 1, settings=FAT_TREE)
    return [rackfabric.simulate(cluster, [job], all_plots=False).jobs[0].time_s]


def crowd(jobs: int) -> list[float]:
    return times_s(crowd_tables(jobs))


def training(batch: int) -> list[float]:
    cluster = rackfabric.load_cluster("helios", racks=2, settings=FAT_TREE)
    layout = {"tp": 4, "pp": 4, "micro_batch": 1, "global_batch": batch}
    return [rackfabric.train(cluster, "llama-3.1-70b", all_plots=False, **layout).step_time_s]


# Each has a threshold, a title, a case and, if the case is smaller than the threshold, other values to set.
ALWAYS, NEVER = 0, 10**12
DENSE = {"stepped_peers": ALWAYS}
PER_EXPERT = EXPERTS | {"dispatcher": "per-expert"}
CASES = [
    ("fair_flows", "skewed experts on 159 ranks", partial(steps, 159, PER_EXPERT), None),
    ("fair_flows", "two all-to-alls of 159 ranks", partial(steps, 159, ALL_TO_ALL, ALL_TO_ALL), None),
    ("fair_flows", "a dense matrix of 159 ranks", partial(matrix, 159, 158), None),
    ("fair_flows", "2,000 ranks with 16 peers", partial(matrix, 2000, 16), None),
    ("fair_entries", "skewed experts on 150 ranks", partial(steps, 150, PER_EXPERT), {}),
    ("stepped_flows", "2,000 ranks with 1,024 peers", partial(matrix, 2000, 1024), None),
    ("stepped_flows", "a dense matrix of 320 ranks", partial(matrix, 320, 319), DENSE),
    ("stepped_flows", "1,500 ranks with 256 peers", partial(matrix, 1500, 256), DENSE),
    ("stepped_flows", "600 ranks with 256 peers, sigma 2", partial(matrix, 600, 256, 2.0), DENSE),
    ("contending_flows", "a crowd of 12 jobs", partial(crowd, 12), {"contending_entries": NEVER}),
    ("contending_entries", "a crowd of 8 jobs", partial(crowd, 8), {"contending_flows": NEVER}),
    ("class_entries", "two all-to-alls of 400 ranks", partial(steps, 400, ALL_TO_ALL, ALL_TO_ALL), None),
    *(
        ("zone_entries", f"skewed experts on {ranks:,} ranks", partial(steps, ranks, PER_EXPERT), None)
        for ranks in (1024, 4096, 8192)
    ),
    *(
        ("hashed_paths", f"all-to-all on {ranks:,} ranks", partial(steps, ranks, ALL_TO_ALL, **ECMP), {})
        for ranks in (500, 1500)
    ),
    ("training_tasks", "Llama 70B on 144 GPUs", partial(training, 288), {}),
]


def main() -> None:
    print("| Threshold | Value | Case | Largest change on crossing it |\n|---|---|---|---|")
    for name, title, case, scaled_down in CASES:
        if sys.argv[1:] and not any(word in f"{name} {title}" for word in sys.argv[1:]):
            continue
        value, sides_s = getattr(THRESHOLDS, name), []
        for limit in (value // 2, value * 2) if scaled_down is None else (ALWAYS, NEVER):
            with patch.multiple(THRESHOLDS, **{name: limit}, **scaled_down or {}):
                sides_s.append(np.array(case()))
        change = max(sides_s[0] / sides_s[1] - 1, key=abs)
        print(f"| `{name}` | {value:,} | {title} | {f'{change:+.2%}' if change else 'none'} |", flush=True)


if __name__ == "__main__":
    main()
