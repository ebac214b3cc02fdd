"""Answer a study in the way that a command, or the study's own tables, ask."""

from collections.abc import Sequence

from rackfabric.files.where import located
from rackfabric.present.answer import Answer
from rackfabric.present.scenario import as_authored
from rackfabric.present.studies.sweep import sweep_answer
from rackfabric.studies.cases import OK
from rackfabric.studies.runner import Runner
from rackfabric.studies.study import Study
from rackfabric.studies.sweep import sweep_rows


def study_answer(study: Study, runner: Runner, kinds: Sequence[str] = ()) -> tuple[Answer, str | None]:
    """Return the answer, and why it falls short of one if it does."""
    rows = sweep_rows(study, runner)
    answer = sweep_answer(study, rows)
    if not any(row["status"] == OK for row in rows):
        return answer, f"no case has a result. The first: {rows[0]['reason']}"
    with located(study.scenario.origin):
        return as_authored(answer, study.heading.finding, study.heading.plots), None
