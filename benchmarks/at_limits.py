"""Inputs at or just under each documented limit. As in cases.py, each function returns its command."""

import random
from pathlib import Path

from cases import all_reduce, large_trace, scenario, small_jobs, timed_faults, timed_flows, torus, traffic

from rackfabric.base import limits


def largest_fabric() -> str:
    """Write a Slurm tree of 500,000 hosts, with one adapter each."""
    leaves = [
        f"SwitchName=leaf{n} Nodes=n[{64 * n}-{min(64 * n + 63, limits.MAX_HOSTS - 1)}]" for n in range(7813)
    ]
    Path("topology.conf").write_text("\n".join([*leaves, "SwitchName=top Switches=leaf[0-7812]"]))
    return "bench all-reduce --size 1GB -t gh200 --fabric topology.conf --set scale_out.gpus_per_nic=4"


def listed_flows(rows: int = limits.MAX_TABLE_ROWS - 1) -> str:
    rng = random.Random(0)
    return traffic(
        "src,dst,bytes", [f"{n % 1440},{n // 1440},{rng.randrange(10**6)}" for n in range(rows)], 20
    )


def matrix() -> str:
    rng, ranks = random.Random(0), int(limits.MAX_TABLE_CELLS**0.5)
    lines = [",".join(str(rng.randrange(1000)) for _ in range(ranks)) for _ in range(ranks)]
    return traffic(lines[0], lines[1:], ranks // 72 + 1)


def own_algorithm() -> str:
    Path("case.py").write_text(
        "import numpy, rackfabric\n"
        f"phases = [numpy.roll(numpy.eye(8), 1 + n % 7, 1) / (n + 1) for n in range({limits.MAX_PHASES})]\n"
        "cluster = rackfabric.load_cluster('h100')\n"
        "rackfabric.bench(cluster, 'all-to-all', '1 GB', algorithm=lambda _: phases)\n"
    )
    return "case.py"


def dependencies() -> str:
    Path("case.py").write_text(
        "import rackfabric\n"
        "job = rackfabric.Job('wide', ranks=2)\n"
        "first = [job.compute('1 ms', after=[]) for _ in range(4000)]\n"
        f"for _ in range({limits.MAX_DEPENDENCIES // 4000}):\n"
        "    job.compute('1 ms', after=first)\n"
        "rackfabric.simulate(rackfabric.load_cluster(), job)\n"
    )
    return "case.py"


def steps() -> str:
    job = {
        "ranks": 8,
        "repeat": limits.MAX_TASKS // 2,
        "steps": [{"compute": "1 ms"}, all_reduce(0, algorithm="ring")],
    }
    return scenario(job=[job])


def named_ranks() -> str:
    each = [
        all_reduce(n, ranks="0-4999", algorithm="hierarchical") for n in range(limits.MAX_NAMED_RANKS // 5000)
    ]
    return scenario(cluster={"racks": 70}, job=[{"steps": each}])


def fault_names() -> str:
    names = [f"rack{n // 72}/gpu{n % 72}/nic0" for n in range(limits.MAX_FAULT_NAMES)]
    return scenario(cluster={"racks": 140, "fail": names}, job=[{"steps": [all_reduce(0)]}])


def study_cases() -> str:
    vary = {
        "scale_up.latency": [f"{n + 1} ns" for n in range(400)],
        "library.launch": [f"{n + 1} us" for n in range(250)],
    }
    job = {"ranks": 2, "steps": [all_reduce(0, algorithm="ring")]}
    return scenario(cluster={"topology": "h100"}, job=[job], vary=vary) + " --workers 1"


AT_LIMITS = {
    "20,000 racks, of 8 GPUs": lambda: (
        f"bench all-to-all --size 1GB -t h100 --racks {limits.MAX_RACKS} --set scale_out.switch_ports=128"
    ),
    "119 million directed links": lambda: (
        "bench all-to-all --size 1GB --racks 15300 --set scale_out.breakout=2x400"
    ),
    "An imported torus of 9,216 nodes": lambda: torus(96, 96),
    "A real fabric of 500,000 hosts": largest_fabric,
    "5 million kernels and launches in a trace": lambda: large_trace(
        limits.MAX_TRACE_EVENTS // 2 - 1, operators=0
    ),
    "50,000 start times": lambda: timed_flows(limits.MAX_TIMED_PARTS),
    "2 million listed flows": listed_flows,
    "A matrix of 10 million flows": matrix,
    "20,000 phases of your own algorithm": own_algorithm,
    "`fair` sharing near 50 million entries": lambda: (
        "bench all-to-all --size 1GB --racks 13 --algorithm direct --sharing fair"
    ),
    "A million steps": steps,
    "20 million dependencies": dependencies,
    "5 million named ranks": named_ranks,
    "1,000 jobs": lambda: small_jobs(limits.MAX_JOBS),
    "1,000 timed faults": lambda: timed_faults(limits.MAX_TIMED_FAULTS),
    "10,000 names of dead parts": fault_names,
    "100,000 cases of a study": study_cases,
    "A million requests": lambda: (
        f"serve llama-3.1-70b --racks 16 --requests {limits.MAX_REQUESTS} --arrival-rate 200"
    ),
}
