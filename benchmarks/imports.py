"""Time the reading of a large real fabric and of a large trace, as whole processes.

    python benchmarks/imports.py [FABRIC]

FABRIC is a Slurm topology. By default it is a tree of JUPITER's shape, with 5,884 nodes.
"""

import json
import sys
import tempfile
from pathlib import Path

from commands import measure

TRACE_BYTES = 10**9


def write_tree(path: Path) -> Path:
    leaves = [f"SwitchName=leaf{n} Nodes=n[{16 * n}-{min(16 * n + 15, 5883)}]" for n in range(368)]
    cells = [f"SwitchName=cell{n} Switches=leaf[{15 * n}-{min(15 * n + 14, 367)}]" for n in range(25)]
    path.write_text("\n".join([*leaves, *cells, "SwitchName=top Switches=cell[0-24]"]))
    return path


def write_trace(path: Path) -> Path:
    """Write operators, launches and kernels in about a real trace's proportions."""

    def event(category: str, name: str, number: int, **arguments: object) -> str:
        times = {"ts": 20.0 * number, "dur": 10.0, "pid": 1, "tid": 1}
        return json.dumps({"ph": "X", "cat": category, "name": name, **times, "args": arguments}) + ",\n"

    shapes = {"Input Dims": [[2048, 4, 6144], [6144, 2304]], "Input type": ["c10::Half"] * 2}
    transfer = {"Collective name": "allreduce", "In msg nelems": 2**20, "dtype": "Half"}
    with path.open("w") as file:
        file.write('{"distributedInfo": {"rank": 0, "world_size": 8}, "traceEvents": [\n')
        number = written = 0
        while written < TRACE_BYTES:
            more = transfer if number % 100 == 99 else {}
            written += file.write(
                event("cpu_op", "aten::linear", number, **shapes) * 5
                + event("cuda_runtime", "cudaLaunchKernel", number, correlation=number)
                + event("kernel", "gemm" * 50, number, correlation=number, stream=7, **more)
            )
            number += 1
        file.write("{}]}")
    return path


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        fabric = sys.argv[1] if sys.argv[1:] else write_tree(Path(folder, "topology.conf"))
        print("all-reduce on the fabric:", measure(f"bench all-reduce --size 1GB -t gh200 --fabric {fabric}"))
        print("a trace of 1 GB:", measure(f"replay {write_trace(Path(folder, 'trace.json'))} -t a100"))
