"""Fit the figures for training and serving to the published runs, and score them on set-ups left out.

    .venv/bin/python benchmarks/llm_fit.py [--write]   # about 11 minutes of CPU time

A set-up is a GPU and a model. They are dealt into ten folds, and each fold is predicted by a fit to the rest.
The fit is robust least squares on logarithms, with a prior on each figure. A pass over the runs takes a
minute, so their slopes are taken once, and the fit steps along them. Every score is from a real prediction.
"""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from llm_accuracy import h100_runs
from scipy.optimize import least_squares

from rackfabric.base.options import pick
from rackfabric.calibration.model_runs import cluster_for, points_of
from rackfabric.calibration.model_table import MeasuredRun, read_runs
from rackfabric.calibration.predict import PredictOptions
from rackfabric.calibration.refit import preset_texts
from rackfabric.calibration.run_scores import SERVING, TRAINING
from rackfabric.library.band import HELD_SHARE
from rackfabric.topology.presets import read_topology
from rackfabric.workloads.llm.fitted import FITTED_FILE, UNNAMED, fitted
from rackfabric.workloads.llm.models import read_model
from rackfabric.workloads.options import ENGINES, FRAMEWORKS

HERE = Path(__file__).resolve().parent
RUNS = [run for kind in (TRAINING, SERVING) for run in read_runs(HERE / "measured" / f"{kind}.csv", kind)]
# These name no framework that has a factor, and so tell what a typical one is.
RUNS += [
    MeasuredRun(
        run.name,
        "",
        run.topology,
        run.gpus,
        read_model(run.model),
        run.options,
        run.settings,
        {"step_time_s": run.measured_s},
    )
    for run in h100_runs()
]
FOLDS, STEPS, NUDGE = 10, 3, 0.15
# Each family's figures stand in its first preset. The GB300 has its own arithmetic: more power, faster
# softmax.
FAMILIES = (
    ("h100", "h200", "h800"),
    ("b200", "gb200-nvl72", "gb300-nvl72"),
    ("mi300x", "mi325x"),
    ("mi355x",),
)
ARITHMETIC = (FAMILIES[0], FAMILIES[1][:2], FAMILIES[1][2:], *FAMILIES[2:])
BORROWERS = {"helios": "mi355x", "vera-rubin-nvl72": "b200", "a100": "h100"}  # of the figures for serving
# How far runs differ by their software's release alone.
SCATTER = {
    "dense step": 0.05,
    "expert step": 0.12,
    "time per token": 0.1,
    "tokens a second": 0.12,
    "time to first token": 0.5,
}


class Figure(NamedTuple):
    """A setting of some presets, or an entry of fitted.json. It is within e^`spread` of `prior`."""

    table: str
    name: str
    prior: float
    spread: float
    systems: tuple[str, ...] = ()
    only_serving: bool = False

    def applies_to(self, run):
        software, experts = (
            run.options.get("engine") if run.load else run.options.get("framework") or UNNAMED,
            run.shape.experts and not run.load,
        )
        if self.table == "request":
            return self.name == software
        if self.table == "training" or self.name == "expert_skew":
            return run.shape.experts and bool(run.load) == self.only_serving
        if self.table.startswith("slowness"):
            return self.name in ("typical", software) and bool(experts) == self.table.endswith("experts")
        return (not self.systems or run.system in self.systems) and (run.load or not self.only_serving)

    @property
    def kind(self):
        """No run has two figures of one kind, so one pass gives the slopes of them all."""
        return self.table.split()[0] if self.table.startswith(("slowness", "request")) else self.name

    def written(self, value):
        return f"{value * 1e6:.3g} us" if self.name == "graph_launch" else float(f"{value:.3g}")


FIGURES = [
    *(
        Figure("gpu", f"{name}_efficiency", prior, 0.15, systems)
        for name, prior in (("matmul", 0.62), ("narrow_matmul", 0.53), ("attention", 0.38))
        for systems in ARITHMETIC
    ),
    *(Figure("gpu", "serving_hbm_efficiency", 0.72, 0.15, systems, True) for systems in FAMILIES),
    *(Figure("gpu", "graph_launch", 4e-6, 0.4, systems, True) for systems in FAMILIES),
    *(Figure("slowness", name, 1.0, 0.2) for name in (*FRAMEWORKS, *ENGINES) if name != "primus"),
    *(
        Figure("slowness with experts", name, 1.0, 0.2)
        for name in ("megatron", "megatron-26.06", "maxtext", "primus")
    ),
    Figure("slowness with experts", "typical", 1.1, 0.3),
    Figure("slowness", UNNAMED, 1.0, 0.1),
    *(Figure("request", name, 1.0, 0.7) for name in ENGINES),
    Figure("training", "routing_s", 4e-4, 0.7),
    Figure("serving", "expert_skew", 0.4, 0.5, only_serving=True),
    *(
        Figure("serving", name, prior, 0.7, only_serving=True)
        for name, prior in (("request_s", 0.05), ("eager_kernel_s", 5e-5), ("sequence_s", 1e-5))
    ),
]
PRIOR, SPREAD = np.log([f.prior for f in FIGURES]), np.array([f.spread for f in FIGURES])


def kind_of(point):
    if point.figure == "step_time_s":
        return "expert step" if point.has_experts else "dense step"
    return {
        "tpot_s": "time per token",
        "ttft_s": "time to first token",
        "output_tokens_per_s_per_gpu": "tokens a second",
        "input_tokens_per_s_per_gpu": "tokens a second",
    }.get(point.figure)


def predicted(number, logs):
    """Return the points of one run that are fitted to, under these figures."""
    run, settings = RUNS[number], {}
    for figure, value in zip(FIGURES, np.exp(logs).tolist(), strict=True):
        if figure.table != "gpu":
            fitted()[figure.table][figure.name] = value
        elif run.system in figure.systems:
            settings[f"gpu.{figure.name}"] = figure.written(value)
    cluster = cluster_for(run, read_topology(run.system), pick(PredictOptions, {"settings": settings}))
    return [point for point in points_of(run, cluster, "auto") if kind_of(point)]


def log_errors(points):
    return np.log([point.predicted / point.measured for point in points])


def fit(slopes, errors, scatter, at):
    """Return the best figures, if the errors change along their slopes from those `at` some figures."""

    def residuals(logs):
        scaled = (errors + slopes @ (logs - at)) / scatter
        return np.concatenate([scaled * np.sqrt(2 / (1 + np.hypot(1, 2 * scaled))), (logs - PRIOR) / SPREAD])

    return least_squares(residuals, at).x


def main(pool, write):
    everyone = range(len(RUNS))

    def predict(logs_of_each, numbers=everyone):
        return list(pool.map(predicted, numbers, logs_of_each))

    logs, each = PRIOR, predict([PRIOR] * len(RUNS))
    owner = np.repeat(everyone, list(map(len, each)))
    scatter = np.array([SCATTER[kind_of(point)] for points in each for point in points])
    applies = np.array([[bool(figure.applies_to(run)) for figure in FIGURES] for run in RUNS])
    slopes = np.zeros((len(owner), len(FIGURES)))
    for kind in dict.fromkeys(figure.kind for figure in FIGURES):
        columns = np.array([figure.kind == kind for figure in FIGURES])
        nudged = logs + NUDGE * (columns & [figure.name != "typical" for figure in FIGURES])
        numbers = np.flatnonzero(applies[:, columns].any(axis=1)).tolist()
        for number, points in zip(numbers, predict([nudged] * len(numbers), numbers), strict=True):
            slope = (log_errors(points) - log_errors(each[number])) / NUDGE
            slopes[np.ix_(owner == number, columns & applies[number])] = slope[:, None]
    for _ in range(STEPS):
        logs = fit(slopes, np.concatenate(list(map(log_errors, each))), scatter, logs)
        each = predict([logs] * len(RUNS))
    errors = np.concatenate(list(map(log_errors, each)))
    setups = sorted({(run.shape.name, run.system) for run in RUNS})
    fold = np.array([setups.index((run.shape.name, run.system)) % FOLDS for run in RUNS])
    fits = [fit(*(x[fold[owner] != n] for x in (slopes, errors, scatter)), logs) for n in range(FOLDS)]
    held_out = predict([fits[n] for n in fold])
    print("| Figure | Runs | Left out: median (90th percentile) | Bias | Fitted |\n|---|---|---|---|---|")
    bands = {}
    for kind in SCATTER:
        out, inside = (
            np.array([p.error for points in x for p in points if kind_of(p) == kind])
            for x in (held_out, each)
        )
        left_out, fitted_to = (
            "{:.1%} ({:.0%})".format(*np.percentile(np.abs(x), [50, 90])) for x in (out, inside)
        )
        print(f"| {kind} | {len(out)} | {left_out} | {np.median(out):+.0%} | {fitted_to} |")
        time_ratios = 1 + out if kind == "tokens a second" else 1 / (1 + out)
        bands[kind] = np.round(
            np.quantile(time_ratios, [0.5 - HELD_SHARE / 2, 0.5 + HELD_SHARE / 2]), 2
        ).tolist()
    presets = {}
    for figure, value in zip(FIGURES, np.exp(logs).tolist(), strict=True):
        print(figure.table, figure.name, *figure.systems[:1], figure.written(value))
        if figure.table != "gpu":
            fitted()[figure.table][figure.name] = figure.written(value)
            continue
        borrowers = [
            name for name, lender in BORROWERS.items() if lender in figure.systems and figure.only_serving
        ]
        for name in (figure.systems[0], *borrowers):
            presets.setdefault(name, {})[f"gpu.{figure.name}"] = figure.written(value)
    if write:
        for path, text in preset_texts(presets).items():
            path.write_text(text, encoding="utf-8")
        FITTED_FILE.write_text(json.dumps(fitted() | {"bands": bands}, indent=2) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--write", action="store_true", help="update the presets and fitted.json")
    with ProcessPoolExecutor() as workers:
        main(workers, parser.parse_args().write)
