"""`rackfabric sweep`, `plan` and `resilience`, which take the same options."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from rackfabric.cli import options
from rackfabric.cli.output import Output, emit, say
from rackfabric.errors import InputError, NoAnswerError

if TYPE_CHECKING:
    from rackfabric.scenario.source import Scenario
    from rackfabric.studies.runner import Execution

Prices = Annotated[
    Path | None,
    Option("--prices", metavar="FILE", help="Your prices and watts; `rackfabric init prices` writes one."),
]
_Study = Annotated[
    str,
    Argument(help="A study file, or the name of a shipped one.", autocompletion=options.shipped_scenarios),
]
_Workers = Annotated[
    int | None, Option("--workers", metavar="N", help="Processes on this machine.  [default: all cores]")
]
_Scheduler = Annotated[
    str | None,
    Option("--scheduler", metavar="ADDRESS", help="Run on a Dask cluster, such as tcp://127.0.0.1:8786."),
]
_Fresh = Annotated[bool, Option("--fresh", help="Run every case again, whatever an earlier run saved.")]
_RESUMES = "A study that is stopped goes on from its finished cases when it is run again."


def _command(kind: str, about: str, *examples: str) -> Callable[..., None]:
    def command(
        study: _Study,
        topology: options.Topology = None,
        racks: options.Racks = None,
        settings: options.Settings = None,
        fail: options.Fail = None,
        degrade: options.Degrade = None,
        ideal: options.Ideal = False,
        sharing: options.Sharing = None,
        tolerance: options.Tolerance = None,
        seed: options.Seed = None,
        prices: Prices = None,
        workers: _Workers = None,
        scheduler: _Scheduler = None,
        fresh: _Fresh = False,
        format: options.Format = "table",
        plot: options.Plot = None,
        plot_kind: options.PlotKind = None,
        out: options.Out = None,
    ) -> None:
        output = Output(format, plot, out, plot_kind)

        from rackfabric.cli.run import open_scenario
        from rackfabric.studies.runner import Execution

        if prices and kind == "resilience":
            raise InputError("resilience prices nothing. Leave out --prices.")
        execution = Execution(workers, scheduler, fresh=fresh)
        flags = options.ClusterFlags(
            topology, racks, settings, fail, degrade, ideal, seed, sharing, tolerance
        )
        run_study(open_scenario(study, flags), output, kind, execution, prices)

    command.__doc__ = f"{about}\n\n{_RESUMES}\n\n\b\nExamples:\n" + "\n".join(f"  {e}" for e in examples)
    return command


sweep = _command(
    "sweep",
    "Run a study at every combination in its [vary] table.",
    "rackfabric sweep oversubscription --out results",
    "rackfabric sweep mine.toml --racks 64 --format csv",
)
plan = _command(
    "plan",
    "Find the cheapest design that meets a study's targets.",
    "rackfabric plan cheapest-network --out results",
    "rackfabric plan mine.toml --prices quotes.toml",
)
resilience = _command(
    "resilience",
    "Find what random failures, and the worst single ones, cost.",
    "rackfabric resilience failures --out results",
    "rackfabric resilience starter --racks 4 --seed 1",
)


def run_study(
    scenario: "Scenario",
    output: Output,
    kind: str | None = None,
    execution: "Execution | None" = None,
    prices: Path | None = None,
) -> None:
    """Answer a study and emit the answer. With no `kind`, do what its tables ask."""
    from dataclasses import replace

    from rackfabric.present.studies.answers import study_answer
    from rackfabric.studies.cases import fingerprint
    from rackfabric.studies.checkpoint import cache_file
    from rackfabric.studies.runner import Execution, running
    from rackfabric.studies.study import Study

    study = Study.of(scenario, prices)
    if prices:  # The author's finding was at other prices.
        study = replace(study, heading=study.heading.model_copy(update={"finding": ""}))
    name = fingerprint((kind, str(scenario.files.base.resolve()), scenario.name))
    saved = output.out / "cases.jsonl" if output.out else cache_file(name)
    with running(replace(execution or Execution(), checkpoint=saved)) as runner:
        try:
            answer, shortfall = study_answer(study, runner, kind)
        except KeyboardInterrupt:
            say("Stopped." + " Finished cases are saved: run the study again to go on." * bool(saved))
            raise
    if runner.reused:
        say(f"Reused {runner.reused:,} finished cases from {saved}, and ran {runner.computed:,}.")
    emit(answer, output if answer.figures or not shortfall else replace(output, plot=None, plot_kind=None))
    if saved and not output.out:
        saved.unlink(missing_ok=True)
    if shortfall:
        raise NoAnswerError(shortfall)
