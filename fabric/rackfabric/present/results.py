"""From a result that a Python function returned to its answer, its plots and its form in a notebook."""

from importlib import import_module
from itertools import groupby
from typing import Any

from rackfabric.base.errors import InputError
from rackfabric.results import source_of

_PLAIN = {
    "Validation": "calibration.validation_answer",
    "ModelValidation": "model_runs.model_validation_answer",
    "Comparison": "calibration.comparison_answer",
    "Calibration": "calibration.calibration_answer",
}
_SOURCED = {
    "Acceptance": "calibration.acceptance_answer",
    "Description": "describe.describe_answer",
    "TrainResult": "llm_train.train_answer",
    "SearchResult": "llm_train.search_answer",
    "ServeResult": "llm_serve.serve_answer",
    "RequestsResult": "llm_requests.requests_answer",
    "ReplayResult": "replay.replay_answer",
}


def _call(name: str, *arguments: Any) -> Any:
    module, _, function = name.rpartition(".")
    return getattr(import_module(f"rackfabric.present.{module}"), function)(*arguments)


def figure_of(result: Any, kind: str | None) -> Any:
    answer = answer_of(result)
    if answer is None:
        raise InputError("this is a copy of a result, which keeps only the numbers. Plot the original.")
    return _call("plots.style.styled", answer.figure(kind), answer.caveats)


def html_of(result: Any) -> Any:
    answer = answer_of(result)
    return _call("report.page.notebook_html", answer) if answer else None


def answer_of(result: Any) -> Any:
    source, kind = source_of(result), type(result).__name__
    if kind == "BenchResults" and result and all(map(source_of, result)):
        return _call("bench.bench_answer", _curves(result))
    if kind in _PLAIN:
        return _call(_PLAIN[kind], result)
    if source is None:
        return None
    if kind in _SOURCED:
        return _call(_SOURCED[kind], result)
    if kind == "BenchResult":
        return _call("bench.bench_answer", _curves([result]))
    if kind == "RunResult":
        return _call("scenario.run_answer", result, _curves(r for s in result.benches.values() for r in s))
    if kind == "SweepRows":
        return _call("studies.sweep.sweep_answer", source, result)
    if kind == "PlanResult":
        return _call("studies.plan.plan_answer", source[0], result, source[1])
    from rackfabric.studies.grid import grid

    return _call("studies.resilience.resilience_answer", source, grid(source.axes), result)


def _curves(results: Any) -> Any:
    from rackfabric.engine.planner import Planner
    from rackfabric.questions.bench import Curve

    curves, planners = [], {}
    for source, own in groupby(results, source_of):
        if source.recipe not in planners:
            planners[source.recipe] = Planner(source.recipe.cluster(), source.sharing, source.tolerance)
        planner, sweep = planners[source.recipe], list(own)
        gpus = planner.cluster.spread_ranks(sweep[0].ranks)
        curves.append(Curve(source.label, planner, gpus, source.algorithm, sweep))
    return curves
