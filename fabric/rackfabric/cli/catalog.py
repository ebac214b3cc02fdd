"""`rackfabric list` and `rackfabric init`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rackfabric.cli.flags import shipped_scenarios, shipped_topologies
from rackfabric.cli.output import FormatFlags, emit, say


def list_shipped(output: FormatFlags) -> None:
    """List the shipped topologies, scenarios and models, and the algorithms.

    \b
    Example:
      rackfabric list --format json
    """
    from rackfabric.questions.catalog import catalog_answer

    emit(catalog_answer(), output)


def init(
    name: Annotated[
        str | None,
        Argument(
            help="A shipped scenario or topology to copy, or `prices`.  [default: starter]",
            autocompletion=lambda: shipped_scenarios() + shipped_topologies(),
        ),
    ] = None,
    file: Annotated[Path | None, Argument(help="Where to write it.  [default: NAME.toml]")] = None,
    output: Annotated[Path | None, Option("-o", "--output", metavar="FILE", help="The same as FILE.")] = None,
    force: Annotated[bool, Option("--force", help="Replace a file that is already there.")] = False,
) -> None:
    """Write a commented copy of a shipped scenario or topology, to edit.

    \b
    Examples:
      rackfabric init
      rackfabric init helios my-rack.toml
    """
    from rackfabric.base.errors import InputError
    from rackfabric.questions.catalog import init

    if file and output:
        raise InputError("give FILE or --output, not both.")
    if name and name.lower().endswith(".toml") and not (file or output):
        file, name = Path(name), None  # `init mine.toml` asks for the starter under that name
    for path in init(name or "starter", file or output, force=force):
        say(f"Wrote {path}")
