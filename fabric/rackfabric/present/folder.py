"""Write an answer to disk: one plot, or everything into a folder."""

from pathlib import Path

from rackfabric import progress
from rackfabric.errors import InputError, choose
from rackfabric.files.write import csv_text, json_text, write_bytes, write_text
from rackfabric.present.answer import Answer, stamp
from rackfabric.present.assumptions import resolved
from rackfabric.present.report import report_html


def picture(answer: Answer, name: str | None, file_format: str) -> bytes:
    """Return one of the answer's figures, by default its first, as a PNG, SVG or PDF file."""
    from rackfabric.present.plots.style import rendered

    if not answer.figures:
        raise InputError("there is nothing to plot in this result. Leave out --plot.")
    chosen = choose("plot", name, answer.figures) if name else next(iter(answer.figures))
    return rendered(answer.figures[chosen], file_format, answer.caveats)


def write_folder(answer: Answer, folder: Path, command: str) -> None:
    inputs = {
        **stamp(),
        "command": command,
        **answer.inputs,
        "clusters": [resolved(c) for c in answer.clusters],
    }
    write_text(folder / "results.json", json_text(answer.json()))
    write_text(folder / "results.csv", csv_text(answer.rows))
    write_text(folder / "inputs.json", json_text(inputs))
    for done, (name, write) in enumerate(answer.files.items()):
        progress.report("writing files", done, len(answer.files))
        write(folder / name)
    pictures = {}
    for done, name in enumerate(answer.figures):
        progress.report("drawing", done, len(answer.figures))
        pictures[name] = picture(answer, name, "png")
        write_bytes(folder / f"{name}.png", pictures[name])
    write_text(folder / "report.html", report_html(answer, pictures, command))
