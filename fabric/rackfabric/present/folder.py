"""Write an answer to disk: one plot, or everything into a folder."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rackfabric import progress
from rackfabric.files.write import csv_text, json_text, write_bytes, write_text
from rackfabric.present.answer import Answer, stamp
from rackfabric.present.assumptions import resolved
from rackfabric.present.report import report_html


def picture(answer: Answer, name: str | None, file_format: str) -> bytes:
    """Return one of the answer's figures, by default its first, as a PNG, SVG or PDF file."""
    from rackfabric.present.plots.style import rendered

    return rendered(answer.figure(name), file_format, answer.caveats)


def write_folder(answer: Answer, folder: Path, command: str) -> None:
    answer = replace(answer, inputs=_as_text_where_needed(answer.inputs))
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


def _as_text_where_needed(given: Any) -> Any:
    """Return a run's inputs with what only Python can give, such as a matrix or a graph, named in words."""
    if isinstance(given, Mapping):
        return {str(key): _as_text_where_needed(value) for key, value in given.items()}
    if isinstance(given, list | tuple | range):
        return list(map(_as_text_where_needed, given))
    if isinstance(given, str | int | float | None):
        return given
    if hasattr(given, "tolist") and given.ndim < 2:
        return given.tolist()
    return str(given) if isinstance(given, Path) else f"({type(given).__name__} given from Python)"
