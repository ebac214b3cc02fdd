"""Predict measured training and serving runs."""

from collections.abc import Mapping
from math import ceil, floor, log2
from typing import Any, NamedTuple

import numpy as np

from rackfabric.base.errors import InputError
from rackfabric.base.options import checked
from rackfabric.calibration.model_table import MeasuredRun
from rackfabric.calibration.predict import PredictOptions, with_software
from rackfabric.calibration.run_scores import RunPoint
from rackfabric.jobs.job import JobSite
from rackfabric.library.band import band_factors
from rackfabric.questions.train import train_step
from rackfabric.topology.cluster import Cluster, load_cluster
from rackfabric.topology.presets import Topology
from rackfabric.workloads.options import ServeJobOptions
from rackfabric.workloads.serving.load import RequestLoad, load_of
from rackfabric.workloads.serving.service import Service

# A closed benchmark sends about ten times its concurrency in requests. Large ones settle in fewer rounds.
_MOST_ROUNDS, _FEWEST_ROUNDS, _ENOUGH_REQUESTS = 10, 3, 4000
# What a replica takes at once, in a run that was pushed to its highest throughput.
_FULL_BATCH, _FULL_PREFILL_TOKENS = 1024, 16_384


class _PredictedFigure(NamedTuple):
    """A value, and the ends of its error band if it has one."""

    value: float
    low: float | None = None
    high: float | None = None


class _PredictedRun(NamedTuple):
    figures: Mapping[str, _PredictedFigure]  # by the names of their columns
    fits: bool


def cluster_for(run: MeasuredRun, topology: Topology, options: PredictOptions) -> Cluster:
    """Return a cluster with as many racks as the run used."""
    settings = {**run.settings, **(options["settings"] or {})}
    topology = with_software(topology, options["software"]).overridden(settings)
    if (rack := topology.settings().rack) is None:
        raise InputError("a run's system needs equal racks or servers, not an imported graph.")
    used_a_rack = rack.gpus
    if not run.load and run.gpus > rack.gpus and run.gpus % rack.gpus:
        used_a_rack = 2 ** floor(log2(rack.gpus))  # Such training runs take 64 GPUs of each rack of 72.
    prefill_gpus = run.options.get("prefill_gpus", 0)
    racks = sum(ceil(pool_gpus / used_a_rack) for pool_gpus in (prefill_gpus, run.gpus - prefill_gpus))
    return load_cluster(
        topology,
        1 if run.gpus <= used_a_rack else racks,
        fabric=options["fabric"],
        fail=options["fail"],
        degrade=options["degrade"],
        ideal=options["ideal"],
        seed=options["seed"],
    )


def points_of(run: MeasuredRun, cluster: Cluster, sharing: str) -> list[RunPoint]:
    """Return a point for each figure that the run measured."""
    predicted = (_predict_serving if run.load else _predict_training)(run, cluster, sharing)
    points = []
    for figure, measured in run.measured.items():
        if figure not in predicted.figures:
            raise InputError(f"a {run.load} run has no {figure}. Leave it empty, or change the load.")
        value, low, high = predicted.figures[figure]
        point = RunPoint(
            run_id=run.run_id,
            system=cluster.name,
            model=run.shape.name,
            has_experts=run.shape.experts is not None,
            figure=figure,
            measured=measured,
            predicted=value,
            error=value / measured - 1,
            low=low,
            high=high,
            fits=predicted.fits,
        )
        points.append(point)
    return points


def _rate(amount: float, time_s: float, low_s: float, high_s: float) -> _PredictedFigure:
    """Return `amount` a second, with the error band that follows from that of the time."""
    return _PredictedFigure(amount / time_s, amount / high_s, amount / low_s)


def _predict_training(run: MeasuredRun, cluster: Cluster, sharing: str) -> _PredictedRun:
    step = train_step(cluster, run.shape, {"ranks": run.gpus, "sharing": sharing, **run.options})
    times_s = step.step_time_s, step.step_time_low_s, step.step_time_high_s
    figures = {
        "step_time_s": _PredictedFigure(*times_s),
        "tokens_per_s_per_gpu": _rate(step.tokens_per_s_per_gpu * step.step_time_s, *times_s),
        "peak_memory_bytes": _PredictedFigure(step.memory_bytes_per_gpu),
    }
    return _PredictedRun(figures, step.fits)


def _predict_serving(run: MeasuredRun, cluster: Cluster, sharing: str) -> _PredictedRun:
    gpus, prefill_gpus = np.arange(run.gpus), run.options.get("prefill_gpus", 0)
    if cluster.racks > 1:  # The decode pool starts on a server of its own.
        gpus[prefill_gpus:] += -prefill_gpus % (cluster.gpus // cluster.racks)

    def service_at(concurrency: int, **more: Any) -> tuple[Service, RequestLoad]:
        options = checked(ServeJobOptions, {**run.options, "concurrency": concurrency, **more})
        load = load_of(options)
        assert load
        return Service(JobSite(cluster, gpus, sharing=sharing), run.shape, options, load), load

    service, _ = service_at(1)
    input_tokens, output_tokens = run.options["context"], run.options["output_tokens"] or 0
    if run.load == "prefill-only":
        return _predict_prefill(service, input_tokens)

    decode = service.deployment.decode
    replicas = len(decode.replicas)
    mean_context = (1 - run.options["length_spread"] / 2) * (input_tokens + output_tokens / 2)
    cached_tokens = mean_context if run.load == "decode-only" else input_tokens + output_tokens
    largest_batch = decode.cache_room_bytes / decode.cache_bytes(cached_tokens)
    concurrency = run.options["concurrency"] or replicas * int(np.clip(largest_batch, 1, _FULL_BATCH))
    if run.load == "decode-only":
        batch = max(concurrency / replicas, 1)
        time_s = service.decode_steps.token_s(batch, mean_context)
        errors = service.deployment.token_errors(batch, mean_context, time_s, "time per token")
        low, high = band_factors(errors)
        times_s = time_s, low * time_s, high * time_s
        figures = {
            "tpot_s": _PredictedFigure(*times_s),
            "output_tokens_per_s_per_gpu": _rate(concurrency / run.gpus, *times_s),
        }
        return _PredictedRun(figures, batch <= largest_batch)

    rounds = int(np.clip(_ENOUGH_REQUESTS // concurrency, _FEWEST_ROUNDS, _MOST_ROUNDS))
    requests = concurrency if run.load == "static" else rounds * concurrency
    return _predict_requests(*service_at(concurrency, requests=requests, warm_up=run.load == "offline"))


def _predict_prefill(service: Service, input_tokens: int) -> _PredictedRun:
    steps = service.prefill_steps
    time_s = steps.prompt_s(input_tokens, max(_FULL_PREFILL_TOKENS, input_tokens))
    low, high = band_factors(service.deployment.first_token_errors(input_tokens))
    rate = _rate(input_tokens / steps.pool.layout.tp, time_s, time_s * low, time_s * high)
    return _PredictedRun({"input_tokens_per_s_per_gpu": rate}, steps.pool.cache_room_bytes > 0)


def _predict_requests(service: Service, load: RequestLoad) -> _PredictedRun:
    _, served = service.serve_alone(load)
    output_rates = served.tokens_per_s, served.tokens_per_s_low, served.tokens_per_s_high
    input_rate = served.requests_per_s * served.input_tokens
    figures = {
        "ttft_s": _PredictedFigure(
            served.time_to_first_token_s, served.time_to_first_token_low_s, served.time_to_first_token_high_s
        ),
        "tpot_s": _PredictedFigure(
            served.time_per_token_s, served.time_per_token_low_s, served.time_per_token_high_s
        ),
        "output_tokens_per_s_per_gpu": _PredictedFigure(
            *(rate / served.decode_gpus for rate in output_rates)
        ),
        "ttft_median_s": _PredictedFigure(served.time_to_first_token_median_s),
        "e2e_s": _PredictedFigure(served.end_to_end_s),
        "input_tokens_per_s_per_gpu": _PredictedFigure(
            input_rate / (served.prefill_gpus or served.decode_gpus)
        ),
    }
    return _PredictedRun(figures, served.fits)
