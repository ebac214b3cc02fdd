"""Time whole `rackfabric` processes, and print the tables of docs/performance.md. It takes about 5 minutes.

    .venv/bin/python benchmarks/commands.py [WORD ...]    # only the cases whose names hold a word
    .venv/bin/python benchmarks/commands.py --limits [WORD ...]    # input at each limit, which takes longer
    .venv/bin/python benchmarks/commands.py --beside CHECKOUT [WORD ...]    # also time another version

It needs a POSIX system, for the processes' peak memory.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cases
from at_limits import AT_LIMITS

LONG_S = 3
LARGE = "bench all-to-all --size 1GB --racks 1400"
MILLION = "--size 1GB --racks 13900 --set scale_out.breakout=2x400 --fail rack7/gpu5/nic1"
COMMANDS = {
    "`--help`": lambda: "--help",
    "A size sweep of all-reduce on 16 racks": lambda: "bench all-reduce --racks 16",
    "The README's first command": lambda: "run helios-collectives --out results",
    "All-reduce on 1,400 racks": lambda: "bench all-reduce --size 1GB --racks 1400",
    "All-to-all on 1,400 racks": lambda: LARGE,
    "The same, `direct`, with 0.5% of scale-out links dead": lambda: (
        f"{LARGE} --algorithm direct --fail scale-out-links@0.5%"
    ),
    "A crowd of 30 jobs on 30 racks, `--sharing fair`": lambda: f"{cases.crowd(30)} --sharing fair",
    "A crowd of 100 jobs on 100 racks": lambda: cases.crowd(100),
    "A crowd of 1,000 jobs on 1,000 racks": lambda: cases.crowd(1000),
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
    command = [sys.executable, *([] if words.endswith(".py") else ["-m", "rackfabric"]), *words.split()]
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", help="time only the cases whose names hold one of these")
    parser.add_argument("--limits", action="store_true", help="time input at each limit instead")
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT", help="also time this other version")
    options = parser.parse_args()
    versions = [{}, {"PYTHONPATH": str(options.beside.resolve() / "fabric")}] if options.beside else [{}]

    def is_wanted(name: str) -> bool:
        return not options.words or any(word.lower() in name.lower() for word in options.words)

    def print_table(title: str, commands: dict[str, Callable[[], str]]) -> None:
        columns = [title, *["CPU time", "Peak memory"] * len(versions)]
        print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
        for name in filter(is_wanted, commands):
            words = commands[name]()
            runs = (typical(words, **variables) for variables in versions)
            print(
                f"| {name} |",
                *(f"{time_s:.1f} s | {size_gb:.2f} GB |" for time_s, size_gb in runs),
                flush=True,
            )

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for variables in versions:
            measure("run starter --out results", **variables)  # so that bytecode is cached
        if options.limits:
            print_table("Input", AT_LIMITS)
            return
        print_table("Case", COMMANDS)
        sizes = ((name, case, count) for name, (case, few) in GROWTH.items() for count in (few, 10 * few))
        print_table("Growth", {f"{name}: {count:,}": partial(case, count) for name, case, count in sizes})


if __name__ == "__main__":
    main()
