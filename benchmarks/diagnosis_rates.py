"""How often `diagnose` finds hidden faults in the acceptance sheet's logs, and how often it cries wolf.

    python benchmarks/diagnosis_rates.py [TRIALS]   # for each fleet and model; the 24 take 5 minutes
    python benchmarks/diagnosis_rates.py healthy    # 100 more healthy trials of each fleet
    python benchmarks/diagnosis_rates.py speed      # 5,000 logs of 2,000 hosts

A trial hides 0 to 3 faults, each of which costs its host, GPU or leaf 15 to 90% of its rate. The tests' rates
come from the engine, or from a rival model that shares no code with it, and then get 3% of Gaussian noise.
"""

import shlex
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

import rackfabric
from rackfabric.calibration.evidence import Evidence, read_evidence
from rackfabric.calibration.fleet import Fleet
from rackfabric.diagnosis.diagnose import diagnose_evidence
from rackfabric.diagnosis.inquiry import Inquiry
from rackfabric.diagnosis.observations import observe
from rackfabric.engine.planning.planner import Planner
from rackfabric.jobs.tasks import Collective
from rackfabric.view.detail import Detail

FLEETS = [
    ("h100", 64, {}),
    ("h100", 128, {"scale_out.design": "fat-tree"}),
    ("mi355x", 256, {}),
    ("b200", 512, {}),
    ("helios", 4, {}),
    ("helios", 16, {"scale_out.oversubscription": "3:1"}),
    ("gb200-nvl72", 8, {}),
]
KINDS = ("host", "nic", "gpu", "leaf", "uplinks")
NOISE = 0.03


class Run(NamedTuple):
    name: str
    collective: str
    size_bytes: int
    groups: np.ndarray  # groups x ranks of GPUs


class Fault(NamedTuple):
    kind: str
    gpu: int  # one that it touches
    left: float
    degrade: dict[str, float]
    names: set[str]  # Any of these is the true part.


def runs_of(script: str) -> list[Run]:
    """Return the runs that an acceptance script would start."""
    runs = []
    for words in (shlex.split(line) for line in script.splitlines() if line.startswith(("round ", "run "))):
        if words[0] == "round":
            collective = "all-to-all" if words[2] == "alltoall_perf" else "all-reduce"
            size_bytes = int(words[4].removesuffix("G")) * 2**30
        else:
            gpus = np.array(words[4].split(), np.int64)
            runs.append(Run(words[1], collective, size_bytes, gpus.reshape(-1, int(words[2])).T))
    return runs


def log_text(
    run: Run, time_s: float, racks: int, host_gpus: int, stamped: bool = True, rack_gpus: int = 0
) -> str:
    """`rack_gpus` is needed only if they do not fill whole hosts."""
    gpus, (split, ranks) = run.groups.T.ravel().tolist(), run.groups.shape
    program = "alltoall_perf" if run.collective == "all-to-all" else "all_reduce_perf"
    rack_gpus = rack_gpus or host_gpus
    per_rack = -(-rack_gpus // host_gpus)
    hosts = [f"node{gpu // rack_gpus * per_rack + gpu % rack_gpus // host_gpus:04d}" for gpu in gpus]
    stamp = (
        f"# rackfabric run: {program} racks={racks} gpus={','.join(map(str, gpus))} hosts={','.join(hosts)}"
    )
    lines = [stamp if stamped else "", f"# Collective test starting: {program}"]
    for rank, (gpu, host) in enumerate(zip(gpus, hosts, strict=True)):
        device = gpu % rack_gpus % host_gpus
        lines.append(f"#  Rank {rank} Group {rank % split} Pid 9 on {host} device {device} [0x{gpu}] GPU")
    lines.append("# size count type redop root time algbw busbw #wrong time algbw busbw #wrong")
    pieces, laps = (ranks, 1) if run.collective == "all-to-all" else (1, 2)
    count = run.size_bytes // 4 // pieces
    algbw = count * 4 * pieces / time_s / 1e9
    half = f"{time_s * 1e6:.1f} {algbw:.2f} {algbw * laps * (ranks - 1) / ranks:.2f} 0"
    lines.append(f"{count * 4 * pieces} {count} float {'sum' if laps == 2 else 'none'} -1 {half} {half}")
    return "\n".join([*lines, "# Out of bounds values : 0 OK", "# Avg bus bandwidth : 1", ""])


def time_of_s(planner: Planner, run: Run) -> float:
    ranks = np.arange(run.groups.size).reshape(run.groups.shape)
    return planner.plan(Collective(run.collective, ranks, float(run.size_bytes)), run.groups.ravel()).time_s


class Bench:
    """One fleet, its sheet's runs, and their healthy logs."""

    def __init__(self, system: str, racks: int, settings: dict[str, object], folder: Path) -> None:
        self.system, self.settings = system, settings
        self.cluster = rackfabric.load_cluster(system, racks, settings=settings)
        rack, self.wiring = self.cluster.settings.rack, self.cluster.wiring
        self.host_gpus = rack.gpus_per_tray or rack.gpus
        self.leaves = self.wiring.scale_out.upper
        sheet = rackfabric.acceptance(system, racks, settings=settings)
        self.runs, self.planner = runs_of(sheet.script), Planner(self.cluster, "paced")
        self.round = np.repeat(np.arange(len(sheet.tests)), [test.runs for test in sheet.tests])
        first_runs = np.unique(self.round, return_index=True)[1]
        self.healthy_s = np.array([time_of_s(self.planner, self.runs[n]) for n in first_runs])[self.round]
        paths = [folder / f"{run.name}.log" for run in self.runs]
        for path, run, time_s in zip(paths, self.runs, self.healthy_s, strict=True):
            path.write_text(log_text(run, time_s, racks, self.host_gpus))
        self.evidence = read_evidence(paths)
        self.fleet = Fleet(self.evidence, system, {"settings": settings})

    def fault(self, kind: str, rng: np.random.Generator) -> Fault:
        gpu, left = int(rng.integers(self.cluster.gpus)), float(rng.uniform(0.1, 0.85))
        rack, slot = divmod(gpu, self.cluster.settings.rack.gpus)
        host, first = f"node{gpu // self.host_gpus:04d}", slot - slot % self.host_gpus
        if kind == "host":
            return Fault(
                kind, gpu, left, {f"rack{rack}/gpu[{first}-{first + self.host_gpus - 1}]": left}, {host}
            )
        if kind == "gpu":
            return Fault(
                kind, gpu, left, {f"rack{rack}/gpu{slot}/link*": left}, {host, f"{host}/gpu{slot - first}"}
            )
        # Of several planes, one is hit, and so much that the whole loses at least 15%.
        planes = self.leaves.shape[1]
        plane, own = int(rng.integers(planes)), float(rng.uniform(0.1, 1 - 0.15 * planes))
        left, leaf = 1 - (1 - own) / planes, self.wiring.node_name(int(self.leaves[gpu, plane]))
        if kind == "nic":
            return Fault(
                kind,
                gpu,
                left,
                {f"rack{rack}/gpu{slot}/nic{plane}": own},
                {f"{host}/gpu{slot - first}/nic{plane}"},
            )
        if kind == "leaf":
            return Fault(kind, gpu, left, {leaf: own}, {leaf})
        left = float(rng.uniform(0.1, 0.85))  # Above the leaves, the worst plane sets the pace.
        return Fault(kind, gpu, left, {f"{leaf}/link*": left}, {f"{leaf}/link*"})

    def engine_times_s(self, faults: list[Fault]) -> np.ndarray:
        damaged = self.planner.under(
            self.cluster.damaged(degrade={k: v for f in faults for k, v in f.degrade.items()})
        )
        is_touched = np.zeros(self.cluster.gpus, np.bool_)
        for fault in faults:
            is_touched |= self._under(fault)
        return np.array(
            [
                time_of_s(damaged, run) if is_touched[run.groups].any() else time_s
                for run, time_s in zip(self.runs, self.healthy_s, strict=True)
            ]
        )

    def _under(self, fault: Fault) -> np.ndarray:
        gpus = np.arange(self.cluster.gpus)
        if fault.kind in ("leaf", "uplinks"):
            return self.leaves[:, 0] == self.leaves[fault.gpu, 0]
        return (
            gpus // self.host_gpus == fault.gpu // self.host_gpus
            if fault.kind == "host"
            else gpus == fault.gpu
        )

    def rival_times_s(self, faults: list[Fault], rng: np.random.Generator) -> np.ndarray:
        """Each round is up to 4% off our rate and feels a fault up to a fifth more or less, hosts differ by
        1%, and the faults that a test crosses multiply."""
        rounds = self.round.max() + 1
        bias, power = rng.uniform(0.96, 1.04, rounds), rng.uniform(0.8, 1.2, rounds)
        of_host = rng.normal(1, 0.01, self.cluster.gpus // self.host_gpus)
        shares, masks = np.ones(len(self.runs)), list(map(self._under, faults))
        for number, run in enumerate(self.runs):
            stays_in = run.name.startswith(("trays", "scale-up"))
            tiers = ["host", *(["gpu"] if stays_in or "whole-all-reduce" in run.name else [])]
            tiers += [] if stays_in else ["nic", "leaf"]
            tiers += ["uplinks"] if run.name.startswith(("spines", "cores", "whole-all-to-all")) else []
            lefts = [
                f.left
                for f, mask in zip(faults, masks, strict=True)
                if f.kind in tiers and mask[run.groups].any()
            ]
            own = self.round[number]
            shares[number] = (
                bias[own] * np.prod(lefts) ** power[own] * of_host[run.groups // self.host_gpus].mean()
            )
        return self.healthy_s / shares

    def trial(self, model: str, count: int, rng: np.random.Generator) -> tuple[list[Fault], list[bool], list]:
        """Return the faults, whether each is among as many first suspects, and the suspects."""
        faults = [self.fault(str(kind), rng) for kind in rng.choice(KINDS, count)]
        times_s = self.engine_times_s(faults) if model == "engine" else self.rival_times_s(faults, rng)
        times_s = times_s / rng.normal(1, NOISE, len(times_s))
        sweeps = [replace(sweep, time_s=times_s[n : n + 1]) for n, sweep in enumerate(self.evidence.sweeps)]
        diagnosis = diagnose_evidence(Evidence(sweeps), self.fleet, Detail(), simulates=False)
        named = {part for suspect in diagnosis.suspects[:count] for part in suspect.parts}
        return (
            faults,
            [bool(fault.names & named) for fault in faults] or [diagnosis.passed],
            diagnosis.suspects,
        )


def rates(fleets: list, trials: int, seed: int = 0) -> Counter:
    """Count, for each model: healthy and sick trials, false alarms, sick trials with every fault found."""
    counts = Counter()
    for number, (system, racks, settings) in enumerate(fleets):
        with tempfile.TemporaryDirectory() as folder:
            bench = Bench(system, racks, settings, Path(folder))
        for model in ("engine", "rival"):
            for trial in range(trials):
                rng = np.random.default_rng([seed, number, trial, model == "rival"])
                faults, found, suspects = bench.trial(model, trial % 4, rng)
                counts[model, "sick" if faults else "healthy"] += 1
                counts[model, "all found" if faults else "no alarm"] += all(found)
                first = set(suspects[0].parts) if suspects else set()
                counts[model, "first"] += any(fault.names & first for fault in faults)
                counts[model, "faults"] += len(faults)
                counts[model, "faults found"] += sum(found[: len(faults)])
    return counts


def false_alarms(trials: int = 100) -> None:
    """Half of the trials are the rival's. Only the rates change, so the tests are predicted once."""
    alarms = 0
    for number, fleet in enumerate(FLEETS):
        with tempfile.TemporaryDirectory() as folder:
            bench = Bench(*fleet, Path(folder))
        tests = observe(bench.evidence, bench.fleet, [])
        for trial in range(trials):
            rng = np.random.default_rng([1, number, trial])
            shares = bench.healthy_s / bench.rival_times_s([], rng) if trial % 2 else 1
            shares = shares * rng.normal(1, NOISE, len(tests))
            noisy = [replace(test, rate=test.rate * share) for test, share in zip(tests, shares, strict=True)]
            inquiry = Inquiry(noisy, bench.fleet)
            alarms += bool(inquiry.findings or inquiry.is_slow.any())
        print(f"{alarms} of {(number + 1) * trials} healthy trials raise an alarm", flush=True)


def speed() -> None:
    """Time 5,000 logs of 26 sizes each, from pairs of 2,000 hosts, of which 20 are slow."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        for number in range(5000):
            hosts = np.array([number % 2000, (number + 1 + number // 2000 * 333) % 2000])
            rate = 360e9 * rng.normal(1, NOISE) * (0.6 if (hosts % 100 == 7).any() else 1)
            gpus = (hosts[:, None] * 8 + np.arange(8)).reshape(1, -1)
            texts = [
                log_text(Run("", "all-reduce", size, gpus), 4e-5 + size * 1.875 / rate, 0, 8, stamped=False)
                for size in (2**power for power in range(8, 34))
            ]
            lines = texts[0].splitlines()
            rows = [text.splitlines()[-3] for text in texts]
            Path(folder, f"{number}.log").write_text(
                "\n".join(["export NCCL_ALGO=Ring", *lines[:-3], *rows, *lines[-2:]])
            )
        started_s = time.process_time()
        suspects = rackfabric.diagnose(folder, "h100").suspects
    print(f"5,000 logs: {time.process_time() - started_s:.1f} s of CPU, {len(suspects)} suspects")


if __name__ == "__main__":
    if sys.argv[1:] == ["speed"]:
        speed()
    elif sys.argv[1:] == ["healthy"]:
        false_alarms()
    else:
        found = rates(FLEETS, int(sys.argv[1]) if sys.argv[1:] else 24)
        for model in ("engine", "rival"):
            count = Counter({what: number for (own, what), number in found.items() if own == model})
            print(
                f"{model}: of {count['sick']} sick trials, a true part is first or tied in {count['first']}, "
                f"and all are found in {count['all found']}; {count['faults found']} of {count['faults']} "
                f"faults are found; {count['healthy'] - count['no alarm']} of {count['healthy']} healthy "
                "trials raise an alarm"
            )
