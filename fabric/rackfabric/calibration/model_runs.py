"""Predict measured training and serving runs, and score the predictions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rackfabric.base import progress
from rackfabric.base.errors import InputError
from rackfabric.base.files.where import located
from rackfabric.base.options.declare import checked
from rackfabric.calibration.model_tables import TRAINING, Run, read_runs
from rackfabric.calibration.predict import PredictOptions, with_software
from rackfabric.jobs.job import Site
from rackfabric.questions.llm import train
from rackfabric.results import Result, Row
from rackfabric.topology.cluster import Cluster, load_cluster
from rackfabric.topology.presets import Topology
from rackfabric.workloads.llm.options import ServeJobOptions
from rackfabric.workloads.serving.deployment import first_token_band, token_band
from rackfabric.workloads.serving.load import Load, load_of
from rackfabric.workloads.serving.requests import Service, cache_room_bytes
from rackfabric.workloads.serving.servers import sequence_cache_bytes

# A closed benchmark sends about ten requests for each under way. Large ones settle in fewer.
_ROUNDS, _FEWEST_ROUNDS, _ENOUGH_REQUESTS = 10, 3, 4000
_FULL_BATCH, _FULL_PREFILL_TOKENS = 1024, 16_384  # of a replica, where a run was pushed to its most


@dataclass(frozen=True)
class ModelPoint:
    """One measured `figure`, by its column's name. `error` is predicted / measured - 1.

    `low` and `high` are the ends of the error band, or None for a figure that has none.
    """

    run_id: str
    system: str
    model: str
    has_experts: bool
    figure: str
    measured: float
    predicted: float
    error: float
    low: float | None
    high: float | None
    fits: bool


@dataclass(frozen=True)
class ModelScore:
    """The median and the 90th percentile of |error|, and the median error with its sign."""

    figure: str
    models: str
    runs: int
    median_error: float
    p90_error: float
    median_bias: float


@dataclass(frozen=True)
class ModelValidation(Result):
    """A table of training or serving runs. `points` are in its order."""

    kind: str
    points: list[ModelPoint]
    _clusters: list[Cluster]

    @property
    def scores(self) -> list[ModelScore]:
        errors: dict[tuple[str, str], list[float]] = {}
        for point in self.points:
            models = ("with experts" if point.has_experts else "dense") if self.kind == TRAINING else "all"
            errors.setdefault((point.figure, models), []).append(point.error)
        return [
            ModelScore(*key, len(own), *np.percentile(np.abs(own), [50, 90]).tolist(), float(np.median(own)))  # type: ignore[call-arg]
            for key, own in errors.items()
        ]

    @property
    def rows(self) -> list[Row]:
        return [dict(vars(point)) for point in self.points]


class _Predicted(NamedTuple):
    """Each figure by its column's name: its value, and then the ends of its band if it has one."""

    figures: Mapping[str, tuple[float, ...]]
    fits: bool


def validate_runs(
    path: Path, kind: str, topology_of: Callable[[str], Topology], options: PredictOptions
) -> ModelValidation:
    runs, points, clusters = read_runs(path, kind), [], dict[str, Cluster]()
    for done, run in enumerate(runs):
        progress.report("runs", done, len(runs))
        with located(run.where), progress.watched_by(None):
            cluster = cluster_for(run, topology_of(run.system), options)
            points += points_of(run, cluster, options["sharing"])
        clusters.setdefault(cluster.name, cluster)
    return ModelValidation(kind, points, list(clusters.values()))


def cluster_for(run: Run, topology: Topology, options: PredictOptions) -> Cluster:
    topology = with_software(topology, options["software"]).overridden(
        {**run.settings, **(options["settings"] or {})}
    )
    if (rack := topology.settings().rack) is None:
        raise InputError("a run's system needs equal racks or servers, not an imported graph.")
    used = rack.gpus
    if not run.load and run.gpus > rack.gpus and run.gpus % rack.gpus:
        used = 1 << (rack.gpus.bit_length() - 1)  # Such training runs take 64 GPUs of each rack of 72.
    pools = [run.options.get("prefill_gpus", 0), run.gpus - run.options.get("prefill_gpus", 0)]
    racks = 1 if run.gpus <= used else sum(-(-gpus // used) for gpus in pools)
    return load_cluster(
        topology,
        racks,
        fabric=options["fabric"],
        fail=options["fail"],
        degrade=options["degrade"],
        ideal=options["ideal"],
        seed=options["seed"],
    )


def points_of(run: Run, cluster: Cluster, sharing: str) -> list[ModelPoint]:
    predicted = (_served if run.load else _trained)(run, cluster, sharing)
    points = []
    for figure, measured in run.measured.items():
        if figure not in predicted.figures:
            raise InputError(f"a {run.load} run has no {figure}. Leave it empty, or change the load.")
        value, low, high = (*predicted.figures[figure], None, None)[:3]
        assert value is not None
        what = (run.run_id, cluster.name, run.shape.name, run.shape.experts is not None, figure)
        points.append(ModelPoint(*what, measured, value, value / measured - 1, low, high, predicted.fits))
    return points


def _trained(run: Run, cluster: Cluster, sharing: str) -> _Predicted:
    step = train(cluster, run.shape, ranks=run.gpus, sharing=sharing, **run.options)
    times_s = step.step_time_s, step.step_time_low_s, step.step_time_high_s
    figures = {
        "step_time_s": times_s,
        "tokens_per_s_per_gpu": _rates(step.tokens_per_s_per_gpu * step.step_time_s, *times_s),
        "peak_memory_bytes": (step.memory_bytes_per_gpu,),
    }
    return _Predicted(figures, step.fits)


def _rates(amount: float, time_s: float, low_s: float, high_s: float) -> tuple[float, ...]:
    return amount / time_s, amount / high_s, amount / low_s


def _served(run: Run, cluster: Cluster, sharing: str) -> _Predicted:
    # Each pool starts on a server of its own, unless both fit in one.
    prefill_gpus, size = run.options.get("prefill_gpus", 0), cluster.gpus // cluster.racks
    gpus = np.arange(run.gpus)
    gpus[prefill_gpus:] += -prefill_gpus % size * (cluster.racks > 1)

    def service_at(concurrency: int, **more: Any) -> tuple[Service, Load]:
        options = checked(ServeJobOptions, {**run.options, "concurrency": concurrency, **more})
        load = load_of(options)
        assert load
        return Service(Site(cluster, gpus, sharing=sharing), run.shape, options, load), load

    service, load = service_at(1)
    decode, inputs, outputs = service.decode, run.options["context"], run.options["output_tokens"] or 0
    layout, mean = decode.layout, 1 - run.options["length_spread"] / 2
    if run.load == "prefill-only":
        prompts = max(_FULL_PREFILL_TOKENS / inputs, 1)
        steps = service.prefill_steps
        time_s = steps.step_s(0, prompts * inputs, prompts * steps.prefill_attention_s(inputs, 0), True)
        ends_s = (time_s * end for end in first_token_band(cluster, decode, inputs))
        return _Predicted(
            {"input_tokens_per_s_per_gpu": _rates(prompts * inputs / layout.tp, time_s, *ends_s)},
            cache_room_bytes(decode) > 0,
        )
    context = mean * (inputs + outputs / 2)
    most = cache_room_bytes(decode) / sequence_cache_bytes(
        run.shape, layout, context if run.load == "decode-only" else inputs + outputs
    )
    concurrency = run.options["concurrency"] or len(decode.replicas) * int(np.clip(most, 1, _FULL_BATCH))
    if run.load == "decode-only":
        batch = max(concurrency / len(decode.replicas), 1)
        time_s = service.decode_steps.decode_s(0, batch, context) / layout.tokens_a_step
        low, high = token_band(cluster, decode, batch, context, time_s, "time per token")
        times_s = time_s, low * time_s, high * time_s
        return _Predicted(
            {"tpot_s": times_s, "output_tokens_per_s_per_gpu": _rates(concurrency / run.gpus, *times_s)},
            batch <= most,
        )
    rounds = (
        1 if run.load == "static" else int(np.clip(_ENOUGH_REQUESTS // concurrency, _FEWEST_ROUNDS, _ROUNDS))
    )
    service, load = service_at(concurrency, requests=rounds * concurrency, warm_up=run.load == "offline")
    r = service.serve(load)
    figures = {
        "ttft_s": (r.time_to_first_token_s, r.time_to_first_token_low_s, r.time_to_first_token_high_s),
        "tpot_s": (r.time_per_token_s, r.time_per_token_low_s, r.time_per_token_high_s),
        "output_tokens_per_s_per_gpu": tuple(
            rate / r.decode_gpus for rate in (r.tokens_per_s, r.tokens_per_s_low, r.tokens_per_s_high)
        ),
        "ttft_median_s": (r.time_to_first_token_median_s,),
        "e2e_s": (r.end_to_end_s,),
        "input_tokens_per_s_per_gpu": (
            r.requests_per_s * r.input_tokens / (r.prefill_gpus or r.decode_gpus),
        ),
    }
    return _Predicted(figures, r.fits)
