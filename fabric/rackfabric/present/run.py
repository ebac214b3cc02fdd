"""From a scenario or a study to its whole answer: what `rackfabric run` does."""

from collections.abc import Mapping
from pathlib import Path

from rackfabric.base.errors import NoAnswerError
from rackfabric.present.answer import Answer
from rackfabric.present.folder import write_folder
from rackfabric.present.scenario import run_answer
from rackfabric.questions.run import prepare, run_prepared
from rackfabric.questions.scenario.source import (
    ClusterChoice,
    Scenario,
    ScenarioSource,
)
from rackfabric.studies.study import open_scenario


def answer_to(scenario: Scenario, detailed: bool) -> tuple[Answer, str | None]:
    """Return the answer, and for a study that has none to give, why it falls short."""
    if not scenario.study:
        prepared = prepare(scenario)
        return run_answer(*run_prepared(prepared, keep_timeline=detailed)), None
    from rackfabric.present.studies.answers import study_answer
    from rackfabric.studies.runner import Execution, running
    from rackfabric.studies.study import Study

    with running(Execution()) as runner:
        return study_answer(Study.of(scenario), runner)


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
    source = open_scenario(scenario, cluster)
    answer, shortfall = answer_to(source, detailed=True)
    given = "scenario" if isinstance(scenario, Mapping) else repr(str(scenario))
    changes = f", cluster={cluster!r}" if cluster else ""
    page = write_folder(answer, Path(folder), f"rackfabric.write_report({given}, 'results'{changes})")
    if shortfall:
        raise NoAnswerError(shortfall)
    return page
