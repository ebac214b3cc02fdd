"""Time whole `rackfabric` processes, and print the tables of docs/performance.md. It takes about 5 minutes.

    .venv/bin/python benchmarks/commands.py [WORD ...]    # only the cases whose names hold a word
    .venv/bin/python benchmarks/commands.py --limits [WORD ...]    # input at each limit, which takes longer

It needs git, for the first release, and a POSIX system, for the processes' peak memory.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import cases
from at_limits import AT_LIMITS

ROOT = Path(__file__).resolve().parents[1]
LONG_S = 10
FIRST_RELEASE = "7bebc36"
UNIT = "bench all-to-all --size 1GB --racks 1400"
MILLION = "--size 1GB --racks 13900 --set scale_out.breakout=2x400 --fail rack7/gpu5/nic1"
COMMANDS = {
    "`--help`": lambda: "--help",
    "A size sweep of all-reduce on 16 racks": lambda: "bench all-reduce --racks 16",
    "The README's first command": lambda: "run helios-collectives --out results",
    "All-reduce on 1,400 racks": lambda: "bench all-reduce --size 1GB --racks 1400",
    "All-to-all on 1,400 racks": lambda: UNIT,
    "The same, `direct`, with 0.5% of scale-out links dead": lambda: (
        f"{UNIT} --algorithm direct --fail scale-out-links@0.5%"
    ),
    "A crowd: 100 jobs scattered over 100 racks": cases.crowd,
    "200 jobs of 8 ranks": lambda: cases.small_jobs(200),
    "300 all-reduces at once on 2 racks": lambda: cases.steps_on_one_link(300),
    "200 failure trials on 64 racks, one worker": cases.trials,
    "All-reduce on a GraphML torus of 40 x 100": cases.torus,
    "All-reduce on a Slurm tree of JUPITER's shape, 5,884 nodes": cases.slurm_tree,
    "All-reduce on 1,000,800 GPUs, one NIC dead": lambda: f"bench all-reduce {MILLION}",
    "All-to-all on 1,000,800 GPUs, one NIC dead": lambda: f"bench all-to-all {MILLION}",
    "Replaying a profiler trace of 1 GB": cases.large_trace,
}
GROWTH = {
    "Jobs": (cases.small_jobs, 100),
    "Steps at once, on links of their own": (cases.steps_apart, 300),
    "Timed faults": (cases.timed_faults, 100),
    "Flows of one step": (cases.flows, 100_000),
    "Flows with their own start times": (cases.timed_flows, 300),
    "Steps at once, all on the same links": (cases.steps_on_one_link, 100),
}


def measure(words: str, **variables: str) -> tuple[float, float]:
    """Return the CPU seconds and the peak GB of a command."""
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    command = [sys.executable, *(["-m", "rackfabric"] * (not words.endswith(".py"))), *words.split()]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    _, status, used = os.wait4(subprocess.Popen(command, env=environment | variables, **quiet).pid, 0)
    if status:
        sys.exit(f"rackfabric {words} failed")
    return used.ru_utime + used.ru_stime, used.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def typical(words: str, **variables: str) -> tuple[float, float]:
    """Return the median of three runs, or one run if that is long."""
    first = measure(words, **variables)
    return (
        first if first[0] > LONG_S else sorted([first, *(measure(words, **variables) for _ in range(2))])[1]
    )


def unit_s() -> float:
    archive = subprocess.run(["git", "archive", FIRST_RELEASE], cwd=ROOT, check=True, capture_output=True)
    subprocess.run(["tar", "x"], input=archive.stdout, check=True)
    return sorted(measure(UNIT, PYTHONPATH="fabric")[0] for _ in range(5))[2]


def main(words: list[str]) -> None:
    def wanted(name: str) -> bool:
        return not words or any(word.lower() in name.lower() for word in words)

    if "--limits" in words:
        words.remove("--limits")
        print("| Input | CPU time | Peak memory |\n|---|---|---|")
        for name in filter(wanted, AT_LIMITS):
            time_s, memory_gb = measure(AT_LIMITS[name]())
            print(f"| {name} | {time_s:.0f} s | {memory_gb:.1f} GB |", flush=True)
        return
    print(f"U is {(unit := unit_s()):.2f} s.\n\n| Case | CPU time | In U | Peak memory |\n|---|---|---|---|")
    measure("run starter --out results")  # so that bytecode is cached
    for name in filter(wanted, COMMANDS):
        time_s, memory_gb = typical(COMMANDS[name]())
        print(f"| {name} | {time_s:.1f} s | {time_s / unit:.1f} | {memory_gb:.2f} GB |", flush=True)
    print("\n| Ten times the | From, to | CPU time | Memory |\n|---|---|---|---|")
    for name in filter(wanted, GROWTH):
        case, count = GROWTH[name]
        (few_s, few_gb), (many_s, many_gb) = measure(case(count)), measure(case(10 * count))
        growth = f"{many_s / few_s:.1f} times, to {many_s:.0f} s | {many_gb / few_gb:.1f} times"
        print(f"| {name} | {count:,} to {10 * count:,} | {growth} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(sys.argv[1:])
