"""Write an answer to disk: one plot, or everything into a folder."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rackfabric.base import progress
from rackfabric.base.files.write import csv_text, json_text, write_bytes, write_columns, write_text
from rackfabric.base.progress import garbage_collection_paused
from rackfabric.view.answer import Answer, version_keys
from rackfabric.view.output_folder import PAGE, whole_run


def picture(answer: Answer, name: str | None, file_format: str) -> bytes:
    """Return one of the answer's charts, by default the main one, as a PNG, SVG or PDF file."""
    from rackfabric.view.plot import picture_of

    return picture_of(answer.chart(name), file_format, answer.caveats)


def write_folder(answer: Answer, folder: Path, command: str) -> Path:
    """Write all of an answer's files, in place of an earlier run's, and return the page's path."""
    with progress.stage(1, is_last=True), whole_run(folder) as (scratch, placed):
        _write_files(replace(answer, inputs=_as_text_where_needed(answer.inputs)), scratch, command)
    return placed[PAGE]


@garbage_collection_paused()
def _write_files(answer: Answer, folder: Path, command: str) -> None:
    from rackfabric.view.report.page import report_html

    listed = [cluster.inputs for cluster in answer.clusters]
    clusters = [own for number, own in enumerate(listed) if own not in listed[:number]]
    inputs = {**version_keys(), "command": command, **answer.inputs, "clusters": clusters}
    write_text(folder / "results.json", json_text(answer.json()))
    write_text(folder / "results.csv", csv_text(answer.rows))
    write_text(folder / "inputs.json", json_text(inputs))
    pictures, count = {}, len(answer.files) + len(answer.charts) + 1
    for done, (name, content) in enumerate(answer.files.items()):
        progress.report(f"writing, {name}", done, count)
        if isinstance(content, str):
            write_text(folder / name, content)
        else:
            write_columns(folder / name, content)
    for done, name in enumerate(answer.charts, len(answer.files)):
        progress.report(f"writing, {name}.png", done, count)
        pictures[name] = picture(answer, name, "png")
        write_bytes(folder / f"{name}.png", pictures[name])
    progress.report(f"writing, {PAGE}", count - 1, count)
    write_text(folder / PAGE, report_html(answer, pictures, command))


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
