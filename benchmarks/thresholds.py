"""How far a time moves when its case crosses a threshold of size or count in base/approximations.py.

    .venv/bin/python benchmarks/thresholds.py                # all; about ten minutes
    .venv/bin/python benchmarks/thresholds.py zone_entries   # those whose line has one of these words

Each case runs with its threshold halved and doubled. "none" means that no time differed, perhaps because the
case is too far from the real threshold.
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
ALL_TO_ALL = {"collective": "all-to-all", "size": "1 GB", "algorithm": "direct"}
EXPERTS = {"pattern": "moe-dispatch", "tokens": 5000, "hidden": 7168, "experts": 256, "top_k": 8, "skew": 0.3}


def times_s(tables: dict) -> list[float]:
    return [job.time_s for job in rackfabric.run(tables, all_plots=False).jobs]


def steps(ranks: int, *each_job: dict, **settings: str) -> list[float]:
    """Run one job for each step, placed at random on a quarter more GPUs than they need."""
    jobs = [{"ranks": ranks, "placement": "random", "steps": [step]} for step in each_job]
    return times_s({"cluster": FAT_TREE | settings | {"racks": ranks * len(jobs) // 57 + 1}, "job": jobs})


def matrix(ranks: int, peers: int) -> list[float]:
    """Run flows of log-normal sizes from each rank to so many others."""
    rng, source = np.random.default_rng(0), np.repeat(np.arange(ranks), peers)
    shifts = np.concatenate([1 + rng.choice(ranks - 1, peers, replace=False) for _ in range(ranks)])
    job = rackfabric.Job(ranks=ranks)
    job.traffic(coo_array((rng.lognormal(16, 1, len(source)), (source, (source + shifts) % ranks))))
    cluster = rackfabric.load_cluster("helios", racks=ranks // 72 + 1, settings=FAT_TREE)
    return [rackfabric.simulate(cluster, [job], all_plots=False).jobs[0].time_s]


def crowd(jobs: int) -> list[float]:
    return times_s(crowd_tables(jobs))


def training(batch: int) -> list[float]:
    cluster = rackfabric.load_cluster("helios", racks=2, settings=FAT_TREE)
    layout = {"tp": 4, "pp": 4, "micro_batch": 1, "global_batch": batch}
    return [rackfabric.train(cluster, "llama-3.1-70b", all_plots=False, **layout).step_time_s]


CASES = [
    ("fair_flows", "skewed experts on 159 ranks", partial(steps, 159, EXPERTS)),
    ("fair_flows", "two all-to-alls of 159 ranks", partial(steps, 159, ALL_TO_ALL, ALL_TO_ALL)),
    ("fair_flows", "a dense matrix of 159 ranks", partial(matrix, 159, 158)),
    ("fair_flows", "2,000 ranks with 16 peers", partial(matrix, 2000, 16)),
    ("fair_entries", "skewed experts on 150 ranks", partial(steps, 150, EXPERTS)),
    ("stepped_flows", "a dense matrix of 1,024 ranks", partial(matrix, 1024, 1023)),
    ("stepped_flows", "12,000 ranks with 100 peers", partial(matrix, 12_000, 100)),
    ("stepped_flows", "70,000 ranks with 16 peers", partial(matrix, 70_000, 16)),
    ("contending_flows", "a crowd of 50 jobs", partial(crowd, 50)),
    ("contending_entries", "a crowd of 30 jobs", partial(crowd, 30)),
    ("class_entries", "two all-to-alls of 400 ranks", partial(steps, 400, ALL_TO_ALL, ALL_TO_ALL)),
    *(
        ("zone_entries", f"skewed experts on {ranks:,} ranks", partial(steps, ranks, EXPERTS))
        for ranks in (1024, 4096, 16_384)
    ),
    ("aggregated_links", "skewed experts on 65,536 ranks", partial(steps, 65_536, EXPERTS)),
    (
        "hashed_paths",
        "all-to-all on 2,000 ranks",
        partial(steps, 2000, ALL_TO_ALL, **{"routing.scale_out": "ecmp"}),
    ),
    ("training_tasks", "Llama 70B on 128 GPUs", partial(training, 256)),
]


def main() -> None:
    print("| Threshold | Value | Case | Largest change on crossing it |\n|---|---|---|---|")
    for name, title, case in CASES:
        if sys.argv[1:] and not any(word in f"{name} {title}" for word in sys.argv[1:]):
            continue
        value, sides_s = getattr(THRESHOLDS, name), []
        for limit in (value // 2, value * 2):
            with patch.object(THRESHOLDS, name, limit):
                sides_s.append(np.array(case()))
        change = max(sides_s[0] / sides_s[1] - 1, key=abs)
        print(f"| `{name}` | {value:,} | {title} | {f'{change:+.2%}' if change else 'none'} |", flush=True)


if __name__ == "__main__":
    main()
