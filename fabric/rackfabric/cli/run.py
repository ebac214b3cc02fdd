"""The commands that take a scenario's file: `run`, `queue`, `sweep`, `plan` and `resilience`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from rackfabric.base.errors import InputError, NoAnswerError
from rackfabric.base.options import PriceOptions, WorkerOptions
from rackfabric.cli.flags import ScenarioFlags, Topology, scenario_changes, shipped_scenarios
from rackfabric.cli.output import OutputFlags, detail_for, emit, say
from rackfabric.workloads.queue.options import QueueOptions

if TYPE_CHECKING:
    from rackfabric.questions.scenario.source import Scenario
    from rackfabric.studies.study import StudyKind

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
    from rackfabric.questions.run import run_scenario
    from rackfabric.studies.study import open_scenario

    prices = str(priced["prices"]) if priced else None
    opened = open_scenario(scenario, scenario_changes(topology, cluster), prices)
    if opened.study:
        _run_study(opened, None, priced, execution, fresh, output)
    elif execution or fresh:
        raise InputError(
            f"--{next(iter(execution), 'fresh')} is for a study, and this scenario is one run. Leave it out."
        )
    elif opened.queue:  # `studies.run.run_any` would import every kind of study first.
        from rackfabric.questions.queue import queue_with_answer

        emit(queue_with_answer(opened, detail_for(output)).answer, output)
    else:
        emit(run_scenario(opened, detail_for(output)).answer, output)


def queue(
    trace: Annotated[
        str,
        Argument(
            metavar="TRACE",
            help="sacct's output, a CSV or SWF file of jobs, the mix kalos, or a scenario with a [queue].",
        ),
    ],
    *,
    options: QueueOptions,
    topology: Topology = None,
    cluster: ScenarioFlags,
    priced: PriceOptions,
    output: OutputFlags,
) -> None:
    """Run many tenants' jobs for weeks: waits, slowdowns and cost.

    A plain trace is a CSV with submit_s, gpus and duration_s, and perhaps id, limit_s and segment. A duration
    is the job's time alone and well placed, on the cluster as it is before --set.

    \b
    Examples:
      rackfabric queue kalos --racks 32 --load 80% --segment 64 --plot racks.png
      rackfabric queue sacct.txt -t h100 --nodes 256 --policy easy --traffic none
    """
    from rackfabric.questions.queue import queue_scenario, queue_with_answer, with_queue_options

    changes = scenario_changes(topology, cluster)
    scenario = with_queue_options(queue_scenario(trace).marked_as_changed(changes), changes, options)
    if scenario.study:
        table = next(iter(scenario.study))
        raise InputError(
            f"{scenario.origin}: this is a study, with a [{table}] table. Use `rackfabric run`. To see one "
            "design, give it --set NAME=VALUE for each name in [vary]."
        )
    emit(queue_with_answer(scenario, detail_for(output), priced.get("prices")).answer, output)


def _study_command(kind: "StudyKind", about: str, *examples: str) -> Callable[..., None]:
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
        from rackfabric.studies.study import open_scenario

        opened = open_scenario(study, scenario_changes(topology, cluster))
        _run_study(opened, kind, priced, execution, fresh, output)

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
    kind: "StudyKind | None",
    priced: PriceOptions,
    execution: WorkerOptions,
    fresh: bool,
    output: OutputFlags,
) -> None:
    """Run a study, saving its cases so that it can resume, and emit its answer."""
    from rackfabric.studies.cases import fingerprint
    from rackfabric.studies.run import run_study
    from rackfabric.studies.runner import Runner, cache_file
    from rackfabric.studies.study import Study

    study = Study(scenario, kind, priced.get("prices"))
    name = fingerprint((kind, str(scenario.files.base.resolve()), scenario.name))
    saved = output["out"] / "cases.jsonl" if output["out"] else cache_file(name)
    with Runner(**execution, checkpoint=saved, fresh=fresh) as runner:
        try:
            result, why_no_answer = run_study(study, runner, detail_for(output))
        except KeyboardInterrupt:
            say("Stopped. Finished cases are saved: run the study again to go on." if saved else "Stopped.")
            raise
    if runner.reused:
        say(f"Reused {runner.reused:,} finished cases from {saved}, and ran {runner.computed:,}.")
    if why_no_answer and not result.answer.charts:  # The reason matters more than the missing plot.
        output["plot"] = output["plot_kind"] = None
    emit(result.answer, output)
    if saved and not output["out"]:
        saved.unlink(missing_ok=True)
    if why_no_answer:
        verdict, _, reason = why_no_answer.partition(". ")
        is_printed = output["format"] == "table" and reason in result.answer.headline
        raise NoAnswerError(f"{verdict}." if is_printed else why_no_answer)
