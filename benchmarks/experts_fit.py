"""Fit the expert kernels' figures to the published runs, and score them on each source left out in turn.

    .venv/bin/python benchmarks/experts_fit.py [--write]   # about 10 seconds

Each figure has a typical value, and a factor on it for each family of GPUs or each transport. A factor stays
near 1 unless runs say otherwise. The fit is robust least squares on logarithms. Sources weigh equally.
"""

import argparse
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
from scipy.optimize import least_squares

from rackfabric.calibration.expert_runs import PUBLISHED_EXPERT_RUNS, predicted_point, read_expert_runs
from rackfabric.calibration.predict import Predictor
from rackfabric.calibration.refit import preset_texts
from rackfabric.calibration.run_scores import EXPERTS, RunValidation
from rackfabric.jobs.tasks import Collective
from rackfabric.library.experts import LARGE_SHARE, SMALL_SHARE, expert_kernel_cost, floor_share
from rackfabric.library.timing import call_time_s
from rackfabric.topology.presets import read_topology
from rackfabric.topology.settings import with_figures

RUNS = read_expert_runs(PUBLISHED_EXPERT_RUNS)
PREDICTOR = Predictor(read_topology)
# Each family's figures stand in its first preset.
FAMILIES = {"h800": "h100", "h200": "h100", "gb200-nvl72": "b200", "mi355x": "mi300x"}
GPUS, TRANSPORTS = ("h100", "b200", "mi300x", "helios"), ("infiniband", "roce", "efa")
# Each figure's prior, the spread of its logarithm, who has a factor on it, and the spread of such a factor.
FIGURES = {
    "dispatch_floor": (20e-6, 0.7, GPUS, 0.3),
    "combine_floor": (20e-6, 0.7, GPUS, 0.3),
    "expert_efficiency": (0.85, 0.2, GPUS, 0.07),
    "expert_chunk": (3e-6, 1.0, (), 0),
    "expert_network_floor": (15e-6, 0.7, TRANSPORTS, 1.0),
    "expert_network_efficiency": (0.9, 0.2, TRANSPORTS, 0.05),
}
PARAMETERS = [(name, owner) for name, (_, _, owners, _) in FIGURES.items() for owner in ("", *owners)]
PRIOR = np.log([1.0 if owner else FIGURES[name][0] for name, owner in PARAMETERS])
SPREAD = np.array([FIGURES[name][3 if owner else 1] for name, owner in PARAMETERS])
SCATTER, RUNS_OF_A_SOURCE = (
    0.08,
    20,
)  # how far software alone moves a time, and how many runs a source counts as


def figures(logs, *owners):
    """Return the figures of a family of GPUs on a transport. With no owners, they are the typical ones."""
    values = defaultdict(float)
    for (name, owner), log in zip(PARAMETERS, logs, strict=True):
        values[f"library.{name}"] += log if owner in ("", *owners) else 0.0
    return {key: min(float(np.exp(log)), 1.0) for key, log in values.items()}


def owners_of(setup):
    return FAMILIES.get(setup.system, setup.system), setup.transport


def routed():
    """Route each distinct exchange once. Routes do not depend on the figures, and time is linear in size."""
    numbers = defaultdict(list)
    for number, run in enumerate(RUNS):
        numbers[run.setup, run.exchange.dispatcher].append(number)
    for (setup, dispatcher), own in numbers.items():
        planner = PREDICTOR.planner(setup)
        work = Collective(setup.collective, np.arange(setup.ranks)[None, :], 1e6, dispatcher)
        loads = planner.plan(work, planner.cluster.spread_ranks(setup.ranks)).loads
        sizes = np.array(
            [RUNS[n].tokens * RUNS[n].exchange.hidden * RUNS[n].exchange.bytes_per_value for n in own]
        )
        yield setup, planner.cluster.settings, loads, own, sizes


def log_errors(logs, exchanges):
    times_s, known = np.zeros(len(RUNS)), {}
    for setup, settings, loads, numbers, sizes in exchanges:
        if (key := (setup.system, setup.transport)) not in known:
            known[key] = with_figures(settings, figures(logs, *owners_of(setup)))
        times_s[numbers] = call_time_s(expert_kernel_cost(known[key], setup.collective), loads, sizes)
    return np.log(times_s * 1e6 / [run.time_us for run in RUNS])


def fit(exchanges, left_out=None, start=PRIOR):
    runs = Counter(run.source for run in RUNS)
    weights = np.array([(run.source != left_out) * RUNS_OF_A_SOURCE / runs[run.source] for run in RUNS])

    def residuals(logs):
        scaled = log_errors(logs, exchanges) / SCATTER
        return np.concatenate(
            [scaled * np.sqrt(2 * weights / (1 + np.hypot(1, scaled))), (logs - PRIOR) / SPREAD]
        )

    return least_squares(residuals, start, ftol=1e-4).x


def points(logs_without):
    """Return the engine's own prediction of every run, under the figures for the run's source."""
    predictors, found = {}, []
    for run in RUNS:
        if (key := (run.source, *owners_of(run.setup))) not in predictors:
            own = figures(logs_without[run.source], *key[1:])
            predictors[key] = Predictor(read_topology, settings={k: written(k, v) for k, v in own.items()})
        found.append(predicted_point(run, predictors[key]))
    return found


def usual_factors(left_out):
    """Yield the range that holds four runs in five where the floors are a small share, and a large one."""
    runs = Counter(run.source for run in RUNS)
    found = []
    for run, point in zip(RUNS, left_out, strict=True):
        mode = expert_kernel_cost(PREDICTOR.planner(run.setup).cluster.settings, run.setup.collective)
        share = floor_share(mode, run.setup.domains > 1, point.predicted / 1e6)
        found.append((point.measured / point.predicted, share, 1 / runs[run.source]))
    ratios, shares, weights = np.array(sorted(found)).T
    for own in (shares <= SMALL_SHARE, shares >= LARGE_SHARE):
        yield np.interp([0.1, 0.9], weights[own].cumsum() / weights[own].sum(), ratios[own]).round(2)


def written(key, value):
    return float(f"{value:.3g}") if key.endswith("efficiency") else f"{value * 1e6:.3g} us"


def main(write):
    exchanges, sources = list(routed()), Counter(run.source for run in RUNS)
    logs = fit(exchanges)
    left_out = points({source: fit(exchanges, source, logs) for source in sources})
    errors = np.expm1(log_errors(logs, exchanges))
    fitted = [replace(point, error=error) for point, error in zip(left_out, errors, strict=True)]
    print("| Source | Runs | Left out: median (90th percentile) | Bias | Fitted |\n|---|---|---|---|---|")
    for out, inside in zip(
        *(RunValidation(EXPERTS, each).scores for each in (left_out, fitted)), strict=True
    ):
        print(
            f"| {out.models} | {out.runs} | {out.median_error:.1%} ({out.p90_error:.0%}) | "
            f"{out.median_bias:+.0%} | {inside.median_error:.1%} |"
        )
    print("\nThe factors of library/experts.py:", *usual_factors(left_out))
    print("Typical, for topology/software.py:", {k: written(k, v) for k, v in figures(logs).items()})
    presets = defaultdict(dict)
    for name, owner in PARAMETERS:
        if owner:
            presets[owner][f"library.{name}"] = written(name, figures(logs, owner)[f"library.{name}"])
    for owner, own in presets.items():
        print(owner, own)
    # Only one source here ran on EFA, where libraries differ threefold. transports.toml uses three.
    del presets["efa"]["library.expert_network_floor"]
    if write:
        for path, text in preset_texts(presets).items():
            path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--write", action="store_true", help="update the presets and the transports")
    main(parser.parse_args().write)
