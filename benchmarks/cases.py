"""The inputs that commands.py times. Each function writes its files here, and returns its command."""

import json
import random
from pathlib import Path


def scenario(**tables: object) -> str:
    import tomli_w

    Path("case.toml").write_text(tomli_w.dumps(tables))
    return "run case.toml"


def all_reduce(number: int, **more: object) -> dict:
    return {"collective": "all-reduce", "size": 100_000_000 + 99_991 * number, **more}


def crowd_tables(count: int, seed: int = 0) -> dict:
    """Return so many jobs of 72 ranks, scattered over as many racks, whose uplinks they fill."""
    rng, jobs = random.Random(seed), []
    for _ in range(count):
        job = {"ranks": 72, "placement": "random", "start": f"{rng.uniform(0, 10):.3f} ms", "repeat": 5}
        compute = {"compute": f"{rng.uniform(1, 3):.3f} ms"}
        jobs.append(
            job | {"steps": [compute, {"collective": "all-to-all", "size": f"{rng.randrange(200, 900)} MB"}]}
        )
    cluster = {"racks": count, "scale_out.design": "fat-tree", "scale_out.oversubscription": "3:1"}
    return {"cluster": cluster | {"software": "today"}, "job": jobs}


def crowd(count: int) -> str:
    return scenario(**crowd_tables(count))


def small_jobs(count: int) -> str:
    jobs = [{"ranks": 8, "placement": "random", "steps": [all_reduce(n)]} for n in range(count)]
    return scenario(cluster={"racks": count // 9 + 1}, job=jobs)


def steps_on_one_link(count: int) -> str:
    return scenario(cluster={"racks": 2}, job=[{"steps": [all_reduce(n, after=[]) for n in range(count)]}])


def steps_apart(count: int) -> str:
    steps = [all_reduce(n, after=[], ranks=[2 * n, 2 * n + 1]) for n in range(count)]
    return scenario(cluster={"racks": count // 36 + 1}, job=[{"steps": steps}])


def timed_faults(count: int) -> str:
    faults = [
        {"fail": f"rack{n % 4}/gpu{n // 4 % 72}/link{n % 36}", "at": f"{n + 1} ms", "repair": f"{n + 1.5} ms"}
        for n in range(count)
    ]
    step = {"collective": "all-reduce", "algorithm": "ring", "size": f"{count} GB"}
    return scenario(cluster={"racks": 4, "routing.relay": "needed"}, job=[{"steps": [step]}], fault=faults)


def traffic(header: str, rows: list[str], racks: int) -> str:
    Path("flows.csv").write_text("\n".join([header, *rows]))
    return scenario(cluster={"racks": racks}, job=[{"steps": [{"traffic": "flows.csv"}]}])


def flows(count: int) -> str:
    rng, gpus = random.Random(0), 72 * (racks := count // 10_000)
    rows = [f"{rng.randrange(gpus)},{rng.randrange(gpus)},{rng.randrange(10**6)}" for _ in range(count)]
    return traffic("src,dst,bytes", rows, racks)


def timed_flows(count: int) -> str:
    rng = random.Random(0)
    rows = [f"{rng.randrange(36)},{rng.randrange(36, 72)},1000000,{3 * n}" for n in range(count)]
    return traffic("src,dst,bytes,start_us", rows, 1)


def trials() -> str:
    table = {"trials": 200, "singles": [], "part": [{"name": "scale-out-links", "down": "0.02%"}]}
    job = {"steps": [{"collective": "all-to-all", "size": "1 GB"}]}
    return scenario(cluster={"racks": 64}, job=[job], resilience=table) + " --workers 1"


def torus(rows: int = 40, columns: int = 100) -> str:
    import networkx as nx

    graph = nx.convert_node_labels_to_integers(nx.grid_2d_graph(rows, columns, periodic=True))
    nx.set_node_attributes(graph, "gpu", "kind")
    nx.set_edge_attributes(graph, "400 Gb/s", "bandwidth")
    nx.write_graphml(graph, "torus.graphml")
    return "bench all-reduce --size 1GB -t torus.graphml"


def slurm_tree() -> str:
    leaves = [f"SwitchName=leaf{n} Nodes=n[{16 * n}-{min(16 * n + 15, 5883)}]" for n in range(368)]
    cells = [f"SwitchName=cell{n} Switches=leaf[{15 * n}-{min(15 * n + 14, 367)}]" for n in range(25)]
    Path("topology.conf").write_text("\n".join([*leaves, *cells, "SwitchName=top Switches=cell[0-24]"]))
    return "bench all-reduce --size 1GB -t gh200 --fabric topology.conf"


def large_trace(kernels: int = 670_000, operators: int = 5) -> str:
    """Write operators, launches and kernels in about a real trace's proportions: by default, 1 GB."""

    def event(category: str, name: str, number: int, **arguments: object) -> str:
        times = {"ts": 20.0 * number, "dur": 10.0, "pid": 1, "tid": 1}
        return json.dumps({"ph": "X", "cat": category, "name": name, **times, "args": arguments}) + ",\n"

    shapes = {"Input Dims": [[2048, 4, 6144], [6144, 2304]], "Input type": ["c10::Half"] * 2}
    transfer = {"Collective name": "allreduce", "In msg nelems": 2**20, "dtype": "Half"}
    with Path("trace.json").open("w") as file:
        file.write('{"distributedInfo": {"rank": 0, "world_size": 8}, "traceEvents": [\n')
        for number in range(kernels):
            more = transfer if number % 100 == 99 else {}
            file.write(
                event("cpu_op", "aten::linear", number, **shapes) * operators
                + event("cuda_runtime", "cudaLaunchKernel", number, correlation=number)
                + event("kernel", "gemm" * 50, number, correlation=number, stream=7, **more)
            )
        file.write("{}]}")
    return "replay trace.json -t a100"
