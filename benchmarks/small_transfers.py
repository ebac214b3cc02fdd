"""What a two-rank transfer and a fault state cost on a small cluster and on a large one.

.venv/bin/python benchmarks/small_transfers.py
"""

import gc
import time
import tracemalloc

import numpy as np

import rackfabric

RACKS = (2, 700)
TRANSFERS, FAULTS, RUNS = 300, 40, 5


def transfers(cluster: rackfabric.Cluster, count: int) -> rackfabric.Job:
    """Return a job on all GPUs whose steps each join a random GPU of the first half to one of the second."""
    job, rng, half = rackfabric.Job(), np.random.default_rng(0), cluster.gpus // 2
    for first, second in rng.integers(half, size=(count, 2)).tolist():
        job.traffic([[0, 1e6], [0, 0]], ranks=[first, half + second])
    return job


def cpu_s(cluster: rackfabric.Cluster, jobs: list[rackfabric.Job]) -> float:
    """Return the least CPU time, of several runs, to simulate each of the jobs by itself."""
    times_s = []
    for _ in range(RUNS):
        start_s = time.process_time()
        for job in jobs:
            rackfabric.simulate(cluster, [job])
        times_s.append(time.process_time() - start_s)
    return min(times_s)


def one_job_each(cluster: rackfabric.Cluster) -> list[rackfabric.Job]:
    jobs = [rackfabric.Job(ranks=[gpu, cluster.gpus - 1 - gpu]) for gpu in range(50)]
    for job in jobs:
        job.collective("send-recv", "1 MB")
    return jobs


def fault_state_bytes(cluster: rackfabric.Cluster) -> float:
    """Return the memory that a run keeps for each timed fault, all of which a transfer lives through."""
    job = rackfabric.Job(ranks=[0, cluster.gpus - 1])
    job.collective("send-recv", "1 TB")
    faults = [
        {"fail": f"rack0/gpu{n}/nic0", "at": f"{2 * n + 1} ms", "repair": f"{2 * n + 2} ms"}
        for n in range(FAULTS)
    ]
    tracemalloc.start()
    result = rackfabric.simulate(cluster, [job], faults)
    gc.collect()
    kept_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert result.jobs[0].end_s > 2 * FAULTS / 1e3
    return kept_bytes / FAULTS


def main() -> None:
    rows = {}
    for racks in RACKS:
        cluster = rackfabric.load_cluster("helios", racks)
        start_s = time.process_time()
        rackfabric.simulate(cluster, one_job_each(cluster)[:1])
        first_s, jobs = time.process_time() - start_s, one_job_each(cluster)
        rows[racks] = {
            "A transfer among the steps of a job (ms)": cpu_s(cluster, [transfers(cluster, TRANSFERS)])
            / TRANSFERS
            * 1e3,
            "A transfer as a simulation of its own (ms)": cpu_s(cluster, jobs) / len(jobs) * 1e3,
            "A fault state (kB)": fault_state_bytes(cluster) / 1e3,
            "Once for a cluster: its routing tables, and on 2 racks the imports (ms)": first_s * 1e3,
        }
    small, large = (rows[racks] for racks in RACKS)
    print(f"| | {RACKS[0]} racks | {RACKS[1]} racks | Ratio |\n|---|---|---|---|")
    for name in small:
        print(f"| {name} | {small[name]:.3g} | {large[name]:.3g} | {large[name] / small[name]:.2f} |")


if __name__ == "__main__":
    main()
