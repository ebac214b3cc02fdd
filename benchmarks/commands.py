"""Time whole `rackfabric` processes, from `--help` to 100,800 GPUs, against their budgets.

    .venv/bin/python benchmarks/commands.py [--quick] [--plot docs/scaling.png]

It needs a POSIX system, for the processes' peak memory. Run it on an otherwise idle machine.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

COLLECTIVES = ("all-reduce", "all-to-all")
RACKS = (14, 44, 140, 440, 1400)
FAULTS = {"healthy": "", "0.5% of scale-out links dead": "--fail scale-out-links@0.5%"}
BUDGETS = {"healthy": (30, 4), "0.5% of scale-out links dead": (60, 6)}  # seconds and GB at 1,400 racks
Figures = tuple[float, float]


def measure(words: str, repeats: int) -> Figures:
    """Return the median wall seconds and peak GB of a command."""
    runs = []
    for _ in range(repeats):
        started = time.perf_counter()
        command = [sys.executable, "-m", "rackfabric", *words.split()]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, used = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"rackfabric {words} failed")
        runs.append(
            (time.perf_counter() - started, used.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9)
        )
    return sorted(runs)[len(runs) // 2]


def show(words: str, budget_s: float, budget_gb: float | None = None, repeats: int = 1) -> Figures:
    time_s, memory_gb = measure(words, repeats)
    within = time_s <= budget_s and memory_gb <= (budget_gb or memory_gb)
    budget = f"{budget_s:g} s" + (f", {budget_gb:g} GB" if budget_gb else "")
    print(
        f"| `{words}` | {time_s:.2f} s | {memory_gb:.2f} GB | {budget}{'' if within else ': OVER'} |",
        flush=True,
    )
    return time_s, memory_gb


def plot(scaling: dict[str, list[Figures]], path: Path) -> None:
    from rackfabric.files.write import write_bytes
    from rackfabric.present.plots import style

    def draw():
        figure, panels = style.new_figure("One collective of 1 GB on Helios, as a whole process", columns=2)
        for column, (axes, name) in enumerate(
            zip(panels, ("wall time (s)", "peak memory (GB)"), strict=True)
        ):
            for number, (label, figures) in enumerate(scaling.items()):
                axes.plot(
                    [72 * n for n in RACKS],
                    [f[column] for f in figures],
                    label=label,
                    **style.line_style(number),
                )
            axes.set(xlabel="GPUs", ylabel=name, ylim=(0, None), xlim=(0, None))
            axes.xaxis.set_major_formatter("{x:,.0f}")
        panels[0].legend()
        return figure

    write_bytes(path, style.rendered(draw, path.suffix[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="stop at 16 racks")
    parser.add_argument("--plot", type=Path, help="draw time and memory against size")
    options = parser.parse_args()

    measure("bench all-to-all", 1)  # so that compiled code and bytecode are cached
    print("| Command | Wall time | Peak memory | Budget |\n|---|---|---|---|")
    show("--help", 0.3, repeats=5)
    for racks, budget_s in ((1, 2), (16, 3)):
        for collective in COLLECTIVES:
            show(f"bench {collective} --racks {racks} --sizes 1KiB:16GiB", budget_s, repeats=3)
    if options.quick:
        return
    scaling = {}
    for state, flags in FAULTS.items():
        for collective in COLLECTIVES:
            words = f"bench {collective} --size 1GB --racks {{}} {flags}".strip()
            figures = [measure(words.format(racks), 1) for racks in RACKS[:-1]]
            scaling[f"{collective}, {state}"] = [*figures, show(words.format(RACKS[-1]), *BUDGETS[state])]
        show(f"bench all-to-all --size 1GB --racks 1400 --algorithm direct {flags}".strip(), *BUDGETS[state])
    print("\n| From 140 racks to 1,400 (budget: 15 times) | Time | Memory |\n|---|---|---|")
    for label, figures in scaling.items():
        small, large = figures[RACKS.index(140)], figures[-1]
        print(f"| {label} | {large[0] / small[0]:.1f} times | {large[1] / small[1]:.1f} times |")
    if options.plot:
        plot(scaling, options.plot)


if __name__ == "__main__":
    main()
