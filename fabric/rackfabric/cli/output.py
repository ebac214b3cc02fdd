"""Send an answer where the options say: data to standard output, everything else to standard error."""

import os
import shlex
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from io import TextIOWrapper
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO, TypedDict

from rackfabric.base.errors import TERMINAL_WIDTH, InputError, collected_notes, printable
from rackfabric.base.files.existing import write_output
from rackfabric.base.options import Option, checked, pick
from rackfabric.cli import status

if TYPE_CHECKING:
    from rackfabric.view.answer import Answer
    from rackfabric.view.detail import Detail


def say(message: str) -> None:
    """Print a line on standard error. It may quote users' text, so control characters are spelled out."""
    status.clear()
    try:
        print(printable(message), file=sys.stderr, flush=True)
    except BrokenPipeError:
        discard(sys.stderr)


def say_notes(texts: Iterable[str]) -> None:
    from rackfabric.view.words import note_lines

    for line in note_lines(texts, min(status.columns(), TERMINAL_WIDTH)):
        say(line)


class FormatFlags(TypedDict, total=False):
    format: Annotated[
        str, Option("What goes to standard output.", default="table", choices=("table", "json", "csv"))
    ]


class OutputFlags(FormatFlags, total=False):
    details: Annotated[bool, Option("Print every table, whole, and as wide as it needs.", default=False)]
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
    if output["details"] and output["format"] != "table":
        raise InputError("--details is for tables, and JSON and CSV always have everything. Leave it out.")
    if out and out.exists() and not out.is_dir():
        raise InputError(f"--out {out}: this is a file. Name a folder.")
    return output


def detail_for(flags: FormatFlags) -> "Detail":
    """Return how much of its answer a command must work out, for `emit` to show it as the flags say."""
    from rackfabric.view.detail import EVERYTHING, Detail

    output = pick(OutputFlags, flags)
    if output["out"]:
        return EVERYTHING
    if kind := output["plot_kind"]:
        return Detail(named_plots=frozenset([kind]))
    return Detail(main_plot=bool(output["plot"]))


def emit(answer: "Answer", flags: FormatFlags) -> None:
    from rackfabric.base.files.write import csv_text, json_text

    output = pick(OutputFlags, flags)
    plot, out = output["plot"], output["out"]
    answer = replace(answer, warnings=[*collected_notes(), *answer.warnings])
    if output["plot_kind"]:
        answer.chart(output["plot_kind"])  # A wrong name is refused before anything is printed.
    status.clear()
    if output["format"] == "table":
        from rackfabric.view.terminal import screen_text, screen_warnings, whole_text

        # A command without --details, such as `list`, could never show what a screen left out.
        if output["details"] or "details" not in flags:
            _print(whole_text(answer, may_be_wide=output["details"]))
            say_notes(dict.fromkeys(answer.warnings))
        else:
            _print(screen_text(answer, has_report=bool(out)))
            say_notes(screen_warnings(answer))
    else:
        if isinstance(sys.stdout, TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # data, whatever the locale
        _print(json_text(answer.json()) if output["format"] == "json" else csv_text(answer.rows))
        say_notes(dict.fromkeys([*answer.warnings, *answer.caveats]))
    if plot or out:
        from rackfabric.view.write import picture, write_folder

        if plot:
            drawn = picture(answer, output["plot_kind"], plot.suffix[1:].lower())
            say(f"Wrote {write_output(plot, drawn)}")
        if out:
            say(f"Wrote {write_folder(answer, out, _command())}, with the data and plots beside it")
        say_notes(note for note in collected_notes() if note not in answer.warnings)


def _print(text: str) -> None:
    """A reader such as `head` may stop early. The files that were asked for are still written."""
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except BrokenPipeError:
        discard(sys.stdout)


def discard(stream: TextIO) -> None:
    """Send all that is still written to a stream nowhere."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _command() -> str:
    """Return the command that was typed, less where it wrote to, so that equal runs store equal bytes."""
    words, typed = ["rackfabric"], iter(sys.argv[1:])
    for word in typed:
        if word == "--out":
            next(typed, None)
        elif not word.startswith("--out="):
            words.append(word)
    return shlex.join([*words, "--out", "results"])
