"""The commands, and how the program ends."""

import os
import sys
from typing import Annotated, NoReturn

import typer

from rackfabric import notes, progress
from rackfabric.cli import bench, calibration, catalog, describe, llm, replay, run
from rackfabric.cli.flags import with_flags
from rackfabric.cli.output import say
from rackfabric.cli.status import Status
from rackfabric.errors import InputError, NoAnswerError
from rackfabric.version import __version__

# Plain help: rich would double the time that it takes to appear.
app = typer.Typer(
    rich_markup_mode=None,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (
    *(
        bench.bench,
        run.run,
        describe.describe,
        run.sweep,
        run.plan,
        run.resilience,
        llm.train,
        llm.serve,
        replay.replay,
        replay.export,
    ),
    *(
        calibration.validate,
        calibration.acceptance,
        calibration.compare,
        calibration.calibrate,
        calibration.fit,
    ),
):
    app.command(command.__name__)(with_flags(command))
app.command("list")(with_flags(catalog.list_shipped))
app.command("init")(catalog.init)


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
    """Simulate GPU cluster networks: how fast collectives run, what limits them, and what to buy.

    \b
    Example: rackfabric bench all-reduce --racks 16 --sizes 1KiB:16GiB
    Exit status: 0 done; 2 bad input; 3 valid input with no answer.
    """


def _fail(message: str, status: int) -> NoReturn:
    say(f"Error: {message}")
    sys.exit(status)


def main() -> None:
    # BLAS threads only fight one another on arrays of these shapes, and starting them takes time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        with Status() as status, progress.watched_by(status.show), notes.collected():
            app(prog_name="rackfabric")
    except InputError as error:
        _fail(str(error), 2)
    except NoAnswerError as error:
        _fail(str(error), 3)
    except MemoryError:
        _fail("this run needs more memory than is free. Use fewer racks, or --sharing paced.", 2)
    except OSError as error:  # files report their own troubles, so this is standard output
        _fail(f"cannot write the output: {error.strerror or error}.", 2)
    except KeyboardInterrupt:
        sys.exit(130)
