"""Finish times from SimGrid 4.1, as an independent answer and a speed to beat.

SimGrid's bindings allow one simulation for each process, so `simgrid_finish_times` runs this same file in a
subprocess, with the Python that SIMGRID_PYTHON names. That side needs no NumPy.
"""

import json
import math
import os
import signal
import subprocess
import sys
import time

PYTHON = os.environ.get("SIMGRID_PYTHON", sys.executable)
# Plain max-min sharing: no TCP window, acknowledgements or correction factors. Full is the faster mode here.
SETTINGS = {
    "network/model": "CM02",
    "network/crosstraffic": 0,
    "network/TCP-gamma": 0,
    "network/latency-factor": 1,
    "network/bandwidth-factor": 1,
    "network/weight-S": 0,
    "network/optim": "Full",
    "precision/work-amount": 1e-12,
    "precision/timing": 1e-15,
}


def simgrid_version() -> str | None:
    """Return the version of SimGrid that `PYTHON` imports, or None."""
    command = [PYTHON, "-c", "import simgrid; print(simgrid.simgrid_version)"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError:
        return None
    return done.stdout.strip() if done.returncode == 0 else None


def simgrid_finish_times(usage, capacity, size, limit_s: int) -> tuple[list[float], float] | None:
    """Return the finish times and the CPU seconds of the simulation alone, or None past `limit_s` of them."""
    if (usage.data != 1).any() or (size % 1).any():
        raise ValueError("SimGrid takes whole paths and whole bytes only.")
    links, ends = usage.indices.tolist(), usage.indptr.tolist()
    case = {
        "paths": [links[ends[flow] : ends[flow + 1]] for flow in range(len(size))],
        "capacity": capacity.tolist(),
        "size": [int(each) for each in size],
        "limit_s": limit_s,
    }
    done = subprocess.run(
        [PYTHON, __file__], input=json.dumps(case), capture_output=True, text=True, check=False
    )
    if done.returncode == -signal.SIGPROF:
        return None
    if done.returncode:
        raise RuntimeError(f"SimGrid failed with status {done.returncode}:\n{done.stderr[-2000:]}")
    finish_s, cpu_s = json.loads(done.stdout)
    return finish_s, cpu_s


def _simulate(paths: list[list[int]], capacity: list[float], size: list[int], limit_s: int) -> None:
    import simgrid

    engine = simgrid.Engine(["peer", *(f"--cfg={name}:{value}" for name, value in SETTINGS.items())])
    zone = engine.netzone_root.add_netzone_full("zone")
    # Any latency would make SimGrid weight the flows.
    links = [zone.add_link(f"link{at}", rate).set_latency(0).seal() for at, rate in enumerate(capacity)]
    # A route belongs to a pair of hosts, so each flow gets its own pair from a square grid.
    side = math.isqrt(len(paths)) + 1
    hosts = [zone.add_host(f"host{at}", 1e9).seal() for at in range(2 * side)]
    pairs = [(hosts[flow // side], hosts[side + flow % side]) for flow in range(len(paths))]
    for (source, target), path in zip(pairs, paths, strict=True):
        route = [simgrid.LinkInRoute(links[link]) for link in path]
        zone.add_route(source, target, route, False)
    zone.seal()

    def send_all() -> None:
        sends = [simgrid.Comm.sendto_async(*pair, each) for pair, each in zip(pairs, size, strict=True)]
        # The clock starts once the flows exist, and this actor sleeps through the whole simulation,
        # so that none of the time measured is Python's.
        signal.setitimer(signal.ITIMER_PROF, limit_s)
        began = time.process_time()
        simgrid.this_actor.sleep_for(1 + sum(size) / min(capacity))
        cpu_s = time.process_time() - began
        signal.setitimer(signal.ITIMER_PROF, 0)
        for send in sends:
            send.wait()
        print(json.dumps([[send.finish_time for send in sends], cpu_s]), flush=True)
        os._exit(0)  # Taking the platform apart is slow, and proves nothing.

    hosts[0].add_actor("sender", send_all)
    engine.run()


if __name__ == "__main__":
    _simulate(**json.load(sys.stdin))
