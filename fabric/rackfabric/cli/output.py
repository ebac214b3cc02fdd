"""Send an answer where the options say: data to standard output, everything else to standard error."""

import shlex
import sys
from dataclasses import dataclass
from io import TextIOWrapper
from pathlib import Path
from typing import TYPE_CHECKING

from rackfabric.cli import status
from rackfabric.errors import InputError, choose
from rackfabric.printable import printable

if TYPE_CHECKING:
    from rackfabric.present.answer import Answer


def say(message: str) -> None:
    """Print a line on standard error. It may quote users' text, so control characters are spelled out."""
    status.clear()
    print(printable(message), file=sys.stderr)


@dataclass(frozen=True)
class Output:
    """The output options. Make this before any long work: it checks them at once."""

    format: str = "table"
    plot: Path | None = None
    out: Path | None = None
    plot_kind: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "format", choose("format", self.format, ("table", "json", "csv")))
        if self.plot and self.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise InputError(f"--plot {self.plot}: end the name in .png, .svg or .pdf.")
        if self.plot_kind and not self.plot:
            raise InputError("--plot-kind chooses what --plot draws. Add --plot FILE.")
        if self.out and self.out.exists() and not self.out.is_dir():
            raise InputError(f"--out {self.out}: this is a file. Name a folder.")

    @property
    def writes_files(self) -> bool:
        return bool(self.plot or self.out)


def emit(answer: "Answer", output: Output) -> None:
    from rackfabric.files.write import csv_text, json_text, write_bytes

    if output.plot_kind:
        choose("plot", output.plot_kind, answer.figures)
    status.clear()
    if output.format == "table":
        from rackfabric.present.terminal import print_answer

        print_answer(answer)
    else:
        if isinstance(sys.stdout, TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # data, whatever the locale
        sys.stdout.write(json_text(answer.json()) if output.format == "json" else csv_text(answer.rows))
    sys.stdout.flush()
    for note in (*answer.warnings, *(answer.caveats if output.format != "table" else ())):
        say(f"Note: {note}")
    if output.writes_files:
        from rackfabric.present.folder import picture, write_folder

        if output.plot:
            write_bytes(output.plot, picture(answer, output.plot_kind, output.plot.suffix[1:].lower()))
            say(f"Wrote {output.plot}")
        if output.out:
            write_folder(answer, output.out, _command())
            say(f"Wrote {output.out / 'report.html'}, with the data and plots beside it")


def _command() -> str:
    """Return the command that was typed, less where it wrote to, so that equal runs store equal bytes."""
    words, typed = ["rackfabric"], iter(sys.argv[1:])
    for word in typed:
        if word == "--out":
            next(typed, None)
        elif not word.startswith("--out="):
            words.append(word)
    return shlex.join([*words, "--out", "results"])
