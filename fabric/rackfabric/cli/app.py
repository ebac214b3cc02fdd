"""The commands, and how the program ends."""

import atexit
import gc
import os
import sys
from collections.abc import Callable
from io import StringIO
from itertools import chain
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

from rackfabric.base import __version__, progress
from rackfabric.base.errors import TERMINAL_WIDTH, InputError, NoAnswerError, collecting_notes
from rackfabric.base.files.existing import keeping_inputs
from rackfabric.cli import calibration, llm, questions, run
from rackfabric.cli.flags import with_flags
from rackfabric.cli.output import say
from rackfabric.cli.status import Status

_COMMANDS_BY_QUESTION: dict[str, list[Any]] = {
    "Where do I start?": [questions.list_shipped, questions.init],
    "How fast will it run?": [questions.bench, llm.train, llm.serve, run.run, questions.replay],
    "What should we buy?": [questions.describe, run.sweep, run.plan, run.resilience, run.queue],
    "Is our cluster as fast as it should be?": [
        calibration.acceptance,
        calibration.compare,
        calibration.diagnose,
        calibration.calibrate,
    ],
    "How far can the model be trusted?": [calibration.validate, questions.export],
    "For maintainers": [calibration.fit],
}


def _name(command: Callable[..., None]) -> str:
    return command.__name__.removesuffix("_shipped")


class _ByQuestion(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for question, commands in _COMMANDS_BY_QUESTION.items():
            names = [_name(command) for command in commands]
            formatter.write(f"\n{question}\n")
            with formatter.indentation():
                formatter.write_dl(
                    [(f"{n:10}", self.commands[n].get_short_help_str(TERMINAL_WIDTH)) for n in names]
                )


# Plain help: rich would double the time that it takes to appear.
app = typer.Typer(
    cls=_ByQuestion,
    rich_markup_mode=None,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": TERMINAL_WIDTH},
)
for command in chain(*_COMMANDS_BY_QUESTION.values()):
    app.command(_name(command))(command if command is questions.init else with_flags(command))


def _show_version(asked: bool) -> None:
    if asked:
        print(f"rackfabric {__version__}")
        raise typer.Exit


@app.callback()
def _rackfabric(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """Simulate GPU cluster networks: their speed, their limits, and what to buy.

    \b
    Example: rackfabric bench all-reduce --racks 16 --sizes 1KiB:16GiB
    Exit status: 0 done; 1 failed --check; 2 bad input; 3 no answer exists.
    """


def _fail(message: str, status: int) -> NoReturn:
    say(f"Error: {message}")
    sys.exit(status)


def _was_interrupt(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, KeyboardInterrupt) or _was_interrupt(error.__cause__))


def main() -> None:
    # BLAS threads only contend on arrays of these shapes, and starting them takes time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    atexit.register(gc.freeze)  # The garbage collection at exit takes up to a third of a second.
    sys.stdout, sys.stderr = (stream or StringIO() for stream in (sys.stdout, sys.stderr))  # None, if closed
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        with Status() as status, progress.watched_by(status.show), collecting_notes(), keeping_inputs():
            app(prog_name="rackfabric")
    except InputError as error:
        _fail(str(error), 2)
    except NoAnswerError as error:
        _fail(str(error), 3)
    except MemoryError:
        _fail("this run needs more memory than is free. Use fewer GPUs, or --sharing paced.", 2)
    except OSError as error:  # Errors in files become InputError, so this is standard output.
        _fail(f"cannot write the output: {error.strerror or error}.", 2)
    except KeyboardInterrupt:
        sys.exit(130)
    except SystemError as error:  # This is how Ctrl-C arrives while compiled code hands back its arrays.
        if not _was_interrupt(error):
            raise
        sys.exit(130)
