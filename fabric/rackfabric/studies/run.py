"""Run a study of any kind, and write the report of any scenario or study."""

from collections.abc import Mapping
from pathlib import Path

from rackfabric.base.errors import NoAnswerError
from rackfabric.base.files.existing import keeping_inputs
from rackfabric.questions.queue import queue_with_answer
from rackfabric.questions.run import run_scenario
from rackfabric.questions.scenario.source import ClusterChoice, Scenario, ScenarioSource
from rackfabric.studies.answers import StudyRun
from rackfabric.studies.failures.resilience import run_resilience
from rackfabric.studies.planning.plan import run_plan
from rackfabric.studies.runner import Runner
from rackfabric.studies.study import Study, open_scenario
from rackfabric.studies.sweep import run_sweep
from rackfabric.view.detail import EVERYTHING, Detail
from rackfabric.view.result import Showable
from rackfabric.view.write import write_folder


def run_study(study: Study, runner: Runner, detail: Detail) -> StudyRun[Showable]:
    match study.kind:
        case "sweep":
            return run_sweep(study, runner, detail)
        case "plan":
            return run_plan(study, runner, detail)
        case "resilience":
            return run_resilience(study, runner, detail)


def run_any(scenario: Scenario, detail: Detail) -> StudyRun[Showable]:
    """Run a plain scenario, or all that a study's tables ask on this machine's cores."""
    if not scenario.study:
        ask = queue_with_answer if scenario.queue else run_scenario
        return StudyRun(ask(scenario, detail), None)
    study = Study(scenario)
    with Runner() as runner:
        return run_study(study, runner, detail)


@keeping_inputs()
def write_report(
    scenario: ScenarioSource, folder: str | Path, *, cluster: ClusterChoice | None = None
) -> Path:
    """Run a scenario or a study, write all that `--out` writes, and return the path of report.html.

    If no design meets a plan, the report shows the nearest, and NoAnswerError is raised once it is written.

    Parameters
    ----------
    scenario
        A shipped name, a TOML file, or the same tables as a dict.
    folder
        The folder to write into.
    cluster
        A `Cluster` to run it on, or changes to keys of its `[cluster]`, as `{"racks": 4}`.

    Examples
    --------
    >>> job = {"ranks": 2, "steps": [{"collective": "send-recv", "size": "1 GB"}]}
    >>> write_report({"job": [job]}, "results", cluster={"topology": "h100"}).name
    'report.html'
    """
    result, why_no_answer = run_any(open_scenario(scenario, cluster), EVERYTHING)
    given = "scenario" if isinstance(scenario, Mapping) else repr(str(scenario))
    changes = f", cluster={cluster!r}" if cluster else ""
    page = write_folder(result.answer, Path(folder), f"rackfabric.write_report({given}, 'results'{changes})")
    if why_no_answer:
        raise NoAnswerError(why_no_answer)
    return page
