"""Time studies against their targets, on two cores: python benchmarks/studies.py [NAME ...]

Each runs as the command line does, from the start of the interpreter to the written report. CPU time is
that of all its processes; on a machine that is otherwise busy, trust it and not the wall time.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import rackfabric

CORES = 2
JOB = """
[cluster]
racks = 16
[[job]]
steps = [{ collective = "all-reduce", size = "4 GB" }, { collective = "all-to-all", size = "1 GB" }]
"""
DESIGNS = """
[vary]
scale_out.design = ["rail-optimized", "fat-tree"]
scale_out.nics_per_gpu = [2, 3]
scale_out.oversubscription = ["1:1", "2:1", "3:1", "4:1", "7:1"]
scale_out.switch_ports = [64, 96, 128, 256, 512]
routing.scale_out = ["spray", "even"]
"""
# At the default rates half the trials have nothing down, and cost nothing. Here each has about five parts.
HARSH = """
[resilience]
part = [{ name = "scale-out-links", down = "0.05%" }, { name = "scale-up-links", down = "0.004%" }]
"""
OWN = {
    "200-designs": JOB + DESIGNS,
    "1000-trials": JOB + "[resilience]\ntrials = 1000",
    "1000-trials-all-damaged": JOB + HARSH,
}


def timed(study: str, folder: Path) -> tuple[float, float, int]:
    """Return wall time, CPU time and the number of distinct cases."""
    before, started_s = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    command = [sys.executable, "-m", "rackfabric", "run", study, "--out", str(folder)]
    done = subprocess.run(command, capture_output=True, text=True)
    wall_s, after = time.perf_counter() - started_s, resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode:
        sys.exit(f"{study}: {done.stderr}")
    if Path(study).stem == "200-designs":
        rows = json.loads((folder / "results.json").read_text())["rows"]
        assert sum(row["status"] == "ok" for row in rows) == 200
    cpu_s = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return wall_s, cpu_s, len((folder / "cases.jsonl").read_text().splitlines()) - 1


def main() -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    missed = False
    print(f"{'study':<26}{'cases':>6}{'wall s':>8}{'CPU s':>8}{'target s':>10}")
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or [*OWN, *rackfabric.list_shipped()["studies"]]:
            study, target_s = name, 120
            if name in OWN:
                study, target_s = f"{scratch}/{name}.toml", 60
                Path(study).write_text(OWN[name])
            wall_s, cpu_s, cases = timed(study, Path(scratch, name))
            missed |= wall_s > target_s
            verdict = "  MISSED" if wall_s > target_s else ""
            print(f"{name:<26}{cases:>6}{wall_s:>8.1f}{cpu_s:>8.1f}{target_s:>10}{verdict}", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
