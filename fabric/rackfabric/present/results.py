"""From a result that a Python function returned to its answer, its plots and its form in a notebook."""

from collections.abc import Iterable
from itertools import groupby
from typing import TYPE_CHECKING

from rackfabric.calibration.acceptance import Acceptance
from rackfabric.calibration.calibrate import Calibration
from rackfabric.calibration.compare import Comparison
from rackfabric.calibration.model_runs import ModelValidation
from rackfabric.calibration.validate import Validation
from rackfabric.engine.planner import Planner
from rackfabric.errors import InputError
from rackfabric.llm.serving.requests import RequestsResult
from rackfabric.llm.serving.result import ServeResult
from rackfabric.llm.training.result import TrainResult
from rackfabric.llm.training.search import SearchResult
from rackfabric.present.answer import Answer
from rackfabric.present.bench import bench_answer
from rackfabric.present.calibration import (
    acceptance_answer,
    calibration_answer,
    comparison_answer,
    validation_answer,
)
from rackfabric.present.describe import describe_answer
from rackfabric.present.llm_requests import requests_answer
from rackfabric.present.llm_serve import serve_answer
from rackfabric.present.llm_train import search_answer, train_answer
from rackfabric.present.model_runs import model_validation_answer
from rackfabric.present.replay import replay_answer
from rackfabric.present.report.page import notebook_html
from rackfabric.present.scenario import run_answer
from rackfabric.present.studies.plan import plan_answer
from rackfabric.present.studies.resilience import resilience_answer
from rackfabric.present.studies.sweep import sweep_answer
from rackfabric.questions.bench import BenchResult, BenchResults, Curve
from rackfabric.questions.describe import Description
from rackfabric.questions.job_results import RunResult
from rackfabric.results import Showable, source_of
from rackfabric.studies.failures.resilience import ResilienceResult
from rackfabric.studies.grid import grid
from rackfabric.studies.planning.plan import PlanResult
from rackfabric.studies.sweep import SweepRows
from rackfabric.traces.workload import ReplayResult

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def figure_of(result: Showable, kind: str | None) -> "Figure":
    from rackfabric.present.plots.style import styled

    answer = answer_of(result)
    if answer is None:
        raise InputError("this is a copy of a result, which keeps only the numbers. Plot the original.")
    return styled(answer.figure(kind), answer.caveats)


def html_of(result: Showable) -> str | None:
    answer = answer_of(result)
    return notebook_html(answer) if answer else None


def answer_of(result: Showable) -> Answer | None:
    """Return a result's answer, or None if it is a copy that has lost the source which that needs."""
    source = source_of(result)
    match result:
        case BenchResults() if result and all(map(source_of, result)):
            return bench_answer(_curves(result))
        case Validation():
            return validation_answer(result)
        case ModelValidation():
            return model_validation_answer(result)
        case Comparison():
            return comparison_answer(result)
        case Calibration():
            return calibration_answer(result)
        case _ if source is None:
            return None
        case BenchResult():
            return bench_answer(_curves([result]))
        case RunResult():
            return run_answer(result, _curves(one for sweep in result.benches.values() for one in sweep))
        case Acceptance():
            return acceptance_answer(result)
        case Description():
            return describe_answer(result)
        case TrainResult():
            return train_answer(result)
        case SearchResult():
            return search_answer(result)
        case ServeResult():
            return serve_answer(result)
        case RequestsResult():
            return requests_answer(result)
        case ReplayResult():
            return replay_answer(result)
        case SweepRows():
            return sweep_answer(source, result)
        case PlanResult():
            return plan_answer(source[0], result, source[1])
        case ResilienceResult():
            return resilience_answer(source, grid(source.axes), result)
    raise TypeError(f"{type(result).__name__} has no answer")


def _curves(results: Iterable[BenchResult]) -> list[Curve]:
    curves, planners = [], {}
    for source, own in groupby(results, source_of):
        if source.recipe not in planners:
            planners[source.recipe] = Planner(source.recipe.cluster(), source.sharing, source.tolerance)
        planner, sweep = planners[source.recipe], list(own)
        gpus = planner.cluster.spread_ranks(sweep[0].ranks)
        curves.append(Curve(source.label, planner, gpus, source.algorithm, sweep))
    return curves
