"""Time the flow solver against SimGrid on identical flows, and check every finish time.

    python benchmarks/solver/run.py                  # everything: about 6 minutes
    python benchmarks/solver/run.py AB               # some workloads
    python benchmarks/solver/run.py --no-simgrid
    python benchmarks/solver/run.py --tolerances     # what each tolerance gains and costs

Exits 1 if a finish time disagrees or a target is missed.
"""

import argparse
import statistics
import sys
import time

import numpy as np
from exchanges import WORKLOADS, Workload
from simgrid_peer import PYTHON, simgrid_finish_times, simgrid_version

from rackfabric.solver import finish_times
from rackfabric.solver.reference import max_min_rates

AGREEMENT = 1e-9
TARGET_RATIO = dict.fromkeys("ABCD", 100)
TARGET_S = {"E": 4.0}
SIMGRID_LIMIT_S = {"A": 900, "B": 900, "C": 900, "D": 900, "E": 120}
TOLERANCES = (1e-4, 1e-3, 1e-2, 1e-1)


def timed(workload: Workload, tolerance: float = 0.0) -> tuple[np.ndarray, float]:
    """Return the finish times and the median CPU seconds of five whole calls, input checks included."""
    seconds = []
    for _ in range(5):
        began = time.process_time()
        finish_s = finish_times(*workload, tolerance=tolerance)
        seconds.append(time.process_time() - began)
    return finish_s, statistics.median(seconds)


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print("|" + "---|" * len(cells))


def against_simgrid(names: str, version: str | None, limit_s: int | None) -> list[str]:
    """Print a row for each workload, and return what went wrong."""
    faults = []
    peer_name = f"SimGrid {version}, s" if version else "SimGrid (not run)"
    print_header("Workload", "Flows", "rackfabric, s", peer_name, "Ratio", "Largest difference")
    for name in names:
        title, build = WORKLOADS[name]
        workload = build()
        ours, ours_s = timed(workload)
        if ours_s > TARGET_S.get(name, np.inf):
            faults.append(f"{name} took {ours_s:.2f} s; the target is {TARGET_S[name]} s.")
        cells = ["-", "-", "-"]
        if version and name in SIMGRID_LIMIT_S:
            limit = limit_s or SIMGRID_LIMIT_S[name]
            peer = simgrid_finish_times(*workload, limit)
            if peer is None:
                cells = [f"over {limit}", f"over {limit / ours_s:.0f}", "-"]
            else:
                ratio, difference = peer[1] / ours_s, np.abs(ours / peer[0] - 1).max()
                cells = [f"{peer[1]:.1f}", f"{ratio:.0f}", f"{difference:.0e}"]
                if not difference <= AGREEMENT:
                    faults.append(f"{name} differs from SimGrid by {difference:.1e}.")
                if ratio < TARGET_RATIO.get(name, 0):
                    faults.append(f"{name} is {ratio:.0f} times faster; the target is {TARGET_RATIO[name]}.")
        if cells[2] == "-" and np.ptp(workload.size) == 0:
            # With equal sizes the fastest flows end first, which speeds up no other: rates never change.
            rates = max_min_rates(workload.usage, workload.capacity)
            difference = np.abs(ours * rates / workload.size - 1).max()
            cells[2] = f"{difference:.0e} (from NumPy)"
            if not difference <= AGREEMENT:
                faults.append(f"{name} differs from the NumPy reference by {difference:.1e}.")
        print_row(f"{name}: {title}", f"{len(ours):,}", f"{ours_s:.3f}", *cells)
    return faults


def against_exact(names: str) -> None:
    print_header("Workload", "Tolerance", "Speed-up", "Error of last finish", "Mean error", "Worst flow")
    for name in names:
        workload = WORKLOADS[name][1]()
        exact, exact_s = timed(workload)
        for tolerance in TOLERANCES:
            rough, rough_s = timed(workload, tolerance)
            error = np.abs(rough / exact - 1)
            errors = (f"{rough.max() / exact.max() - 1:+.3%}", f"{error.mean():.3%}", f"{error.max():.3%}")
            print_row(name, f"{tolerance:g}", f"{exact_s / rough_s:.1f}", *errors)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "workloads", nargs="?", default="".join(WORKLOADS), help="letters; default %(default)s"
    )
    parser.add_argument("--no-simgrid", action="store_true", help="time rackfabric alone")
    parser.add_argument("--limit", type=int, metavar="S", help="stop SimGrid after so many CPU seconds")
    parser.add_argument("--tolerances", action="store_true", help="compare with the exact answer instead")
    options = parser.parse_args()
    names = options.workloads.upper()
    if not names or set(names) - set(WORKLOADS):
        parser.error(f"workloads are letters from {''.join(WORKLOADS)}, such as AB")
    if options.limit is not None and options.limit < 1:
        parser.error("--limit is 1 second or more")
    version = None
    if not (options.no_simgrid or options.tolerances) and not (version := simgrid_version()):
        parser.error(f"{PYTHON} has no SimGrid: set SIMGRID_PYTHON to one that has, or pass --no-simgrid")
    finish_times(*WORKLOADS["A"][1]())  # Compiling and loading are not what is measured.
    if options.tolerances:
        against_exact(names)
        return 0
    faults = against_simgrid(names, version, options.limit)
    for fault in faults:
        print(fault, file=sys.stderr)
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
