"""`rackfabric run`, and `sweep`, `plan` and `resilience`, which also take a scenario's file."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from rackfabric.base.errors import InputError, NoAnswerError
from rackfabric.base.options.common import PriceOptions, WorkerOptions
from rackfabric.cli.flags import ScenarioFlags, Topology, scenario_changes, shipped_scenarios
from rackfabric.cli.output import OutputFlags, emit, say

if TYPE_CHECKING:
    from rackfabric.cost.prices import PriceSource
    from rackfabric.questions.scenario.source import Scenario
    from rackfabric.studies.runner import Execution

_RESUMES = "A study that is stopped goes on from its finished cases when it is run again."
_Fresh = Annotated[
    bool, Option("--fresh", help="Run a study's every case again, whatever an earlier run saved.")
]


def run(
    scenario: Annotated[
        str, Argument(help="A scenario file, or the name of a shipped one.", autocompletion=shipped_scenarios)
    ],
    topology: Topology = None,
    *,
    cluster: ScenarioFlags,
    priced: PriceOptions,
    execution: WorkerOptions,
    fresh: _Fresh = False,
    output: OutputFlags,
) -> None:
    """Run a scenario (jobs, faults, benchmarks) or a study. Options override its [cluster].

    \b
    Examples:
      rackfabric run helios-collectives --out results
      rackfabric run mine.toml --racks 4 --fail rack0/switch-tray1 --format json
    """
    from rackfabric.present.run import answer_to, open_scenario

    opened = open_scenario(scenario, scenario_changes(topology, cluster))
    if opened.study:
        from rackfabric.studies.runner import Execution

        _run_study(opened, output, None, Execution(**execution, fresh=fresh), **priced)
        return
    if execution or fresh:
        raise InputError(
            f"--{next(iter(execution), 'fresh')} is for a study, and this scenario is one run. Leave it out."
        )
    if priced:
        opened = replace(opened, table={**opened.table, "prices": str(Path(str(priced["prices"])).resolve())})
    emit(answer_to(opened, detailed=bool(output["plot"] or output["out"]))[0], output)


def _study_command(kind: str, about: str, *examples: str) -> Callable[..., None]:
    def command(
        study: Annotated[
            str,
            Argument(help="A study file, or the name of a shipped one.", autocompletion=shipped_scenarios),
        ],
        topology: Topology = None,
        *,
        cluster: ScenarioFlags,
        priced: PriceOptions,
        execution: WorkerOptions,
        fresh: _Fresh = False,
        output: OutputFlags,
    ) -> None:
        from rackfabric.present.run import open_scenario
        from rackfabric.studies.runner import Execution

        where = Execution(**execution, fresh=fresh)
        _run_study(open_scenario(study, scenario_changes(topology, cluster)), output, kind, where, **priced)

    command.__name__ = kind
    command.__doc__ = f"{about}\n\n{_RESUMES}\n\n\b\nExamples:\n" + "\n".join(f"  {e}" for e in examples)
    return command


sweep = _study_command(
    "sweep",
    "Run a study at every combination in its [vary] table.",
    "rackfabric sweep oversubscription --out results",
    "rackfabric sweep mine.toml --racks 64 --format csv",
)
plan = _study_command(
    "plan",
    "Find the cheapest design that meets a study's targets.",
    "rackfabric plan cheapest-network --out results",
    "rackfabric plan mine.toml --prices quotes.toml",
)
resilience = _study_command(
    "resilience",
    "Find what random failures, and the worst single ones, cost.",
    "rackfabric resilience failures --out results",
    "rackfabric resilience starter --racks 4 --seed 1",
)


def _run_study(
    scenario: "Scenario",
    output: OutputFlags,
    kind: str | None = None,
    execution: "Execution | None" = None,
    prices: "PriceSource | None" = None,
) -> None:
    """Answer a study and emit the answer. With no `kind`, do what its tables ask."""
    from rackfabric.present.studies.answers import own_kind, study_answer
    from rackfabric.studies.cases import fingerprint
    from rackfabric.studies.checkpoint import cache_file
    from rackfabric.studies.failures.resilience import check_is_priced
    from rackfabric.studies.runner import Execution, running
    from rackfabric.studies.study import Study

    study = Study.of(scenario, prices)
    if prices and (kind or own_kind(study)) == "resilience":
        check_is_priced(study)
    if prices:  # The author's finding was at other prices.
        study = replace(study, heading=study.heading.model_copy(update={"finding": ""}))
    name = fingerprint((kind, str(scenario.files.base.resolve()), scenario.name))
    saved = output["out"] / "cases.jsonl" if output["out"] else cache_file(name)
    with running(replace(execution or Execution(), checkpoint=saved)) as runner:
        try:
            answer, shortfall = study_answer(study, runner, kind)
        except KeyboardInterrupt:
            say("Stopped. Finished cases are saved: run the study again to go on." if saved else "Stopped.")
            raise
    if runner.reused:
        say(f"Reused {runner.reused:,} finished cases from {saved}, and ran {runner.computed:,}.")
    if shortfall and not answer.figures:
        output["plot"] = output["plot_kind"] = None
    emit(answer, output)
    if saved and not output["out"]:
        saved.unlink(missing_ok=True)
    if shortfall:
        raise NoAnswerError(shortfall)
