"""Send an answer where the options say: data to standard output, everything else to standard error."""

import shlex
import sys
from collections.abc import Mapping
from dataclasses import replace
from io import TextIOWrapper
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypedDict

from rackfabric import notes
from rackfabric.cli import status
from rackfabric.errors import InputError
from rackfabric.options.declare import Option, checked, pick
from rackfabric.printable import printable

if TYPE_CHECKING:
    from rackfabric.present.answer import Answer


def say(message: str) -> None:
    """Print a line on standard error. It may quote users' text, so control characters are spelled out."""
    status.clear()
    print(printable(message), file=sys.stderr)


class FormatFlags(TypedDict, total=False):
    format: Annotated[
        str, Option("What goes to standard output.", default="table", choices=("table", "json", "csv"))
    ]


class OutputFlags(FormatFlags, total=False):
    plot: Annotated[Path | None, Option("Draw the main plot: .png, .svg or .pdf.", metavar="FILE")]
    plot_kind: Annotated[
        str | None, Option("Which plot --plot draws: any that --out writes, by its name.", metavar="NAME")
    ]
    out: Annotated[Path | None, Option("Write results, inputs, plots and report.html here.", metavar="DIR")]


def checked_output(given: Mapping[str, Any]) -> OutputFlags:
    output = checked(OutputFlags, given)
    plot, out = output["plot"], output["out"]
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--plot {plot}: end the name in .png, .svg or .pdf.")
    if output["plot_kind"] and not plot:
        raise InputError("--plot-kind chooses what --plot draws. Add --plot FILE.")
    if out and out.exists() and not out.is_dir():
        raise InputError(f"--out {out}: this is a file. Name a folder.")
    return output


def emit(answer: "Answer", flags: FormatFlags) -> None:
    from rackfabric.files.write import csv_text, json_text, write_bytes

    output = pick(OutputFlags, flags)
    plot, out = output["plot"], output["out"]
    answer = replace(answer, warnings=[*notes.so_far(), *answer.warnings])
    if output["plot_kind"]:
        answer.figure(output["plot_kind"])
    status.clear()
    if output["format"] == "table":
        from rackfabric.present.terminal import print_answer

        print_answer(answer)
    else:
        if isinstance(sys.stdout, TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # data, whatever the locale
        sys.stdout.write(json_text(answer.json()) if output["format"] == "json" else csv_text(answer.rows))
    sys.stdout.flush()
    for note in (*answer.warnings, *(answer.caveats if output["format"] != "table" else ())):
        say(f"Note: {note}")
    if plot or out:
        from rackfabric.present.folder import picture, write_folder

        if plot:
            write_bytes(plot, picture(answer, output["plot_kind"], plot.suffix[1:].lower()))
            say(f"Wrote {plot}")
        if out:
            write_folder(answer, out, _command())
            say(f"Wrote {out / 'report.html'}, with the data and plots beside it")


def _command() -> str:
    """Return the command that was typed, less where it wrote to, so that equal runs store equal bytes."""
    words, typed = ["rackfabric"], iter(sys.argv[1:])
    for word in typed:
        if word == "--out":
            next(typed, None)
        elif not word.startswith("--out="):
            words.append(word)
    return shlex.join([*words, "--out", "results"])
