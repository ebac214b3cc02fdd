"""Write an answer to disk: one plot, or everything into a folder."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rackfabric.base import progress
from rackfabric.base.files.write import csv_text, json_text, write_bytes, write_text
from rackfabric.base.garbage import collection_paused
from rackfabric.present.answer import Answer, stamp
from rackfabric.present.assumptions import resolved
from rackfabric.view.output_folder import PAGE, whole_run

if TYPE_CHECKING:
    from rackfabric.present.report.page import Plot


def picture(answer: Answer, name: str | None, file_format: str) -> bytes:
    """Return one of the answer's figures, by default its first, as a PNG, SVG or PDF file."""
    from rackfabric.present.plots.style import rendered

    return rendered(answer.figure(name), file_format, answer.caveats)


def write_folder(answer: Answer, folder: Path, command: str) -> Path:
    """Write all of an answer's files, in place of an earlier run's, and return the page's path."""
    with progress.stage(1, is_last=True), whole_run(folder) as (scratch, placed):
        _write_files(replace(answer, inputs=_as_text_where_needed(answer.inputs)), scratch, command)
    return placed[PAGE]


@collection_paused()
def _write_files(answer: Answer, folder: Path, command: str) -> None:
    from rackfabric.present.report.page import report_html

    inputs = {
        **stamp(),
        "command": command,
        **answer.inputs,
        "clusters": [resolved(c) for c in answer.clusters],
    }
    write_text(folder / "results.json", json_text(answer.json()))
    write_text(folder / "results.csv", csv_text(answer.rows))
    write_text(folder / "inputs.json", json_text(inputs))
    plots, count = [], len(answer.files) + len(answer.figures) + 1
    for done, (name, write) in enumerate(answer.files.items()):
        progress.report(f"writing, {name}", done, count)
        write(folder / name)
    for done, name in enumerate(answer.figures, len(answer.files)):
        progress.report(f"writing, {name}.png", done, count)
        plots.append(_plot(answer, name))
        write_bytes(folder / f"{name}.png", plots[-1].png)
    progress.report(f"writing, {PAGE}", count - 1, count)
    write_text(folder / PAGE, report_html(answer, plots, command))


def _plot(answer: Answer, name: str) -> "Plot":
    from rackfabric.present.plots.style import saved, shared_style, with_caveats
    from rackfabric.present.report.charts import charts_of
    from rackfabric.present.report.page import Plot

    with shared_style():
        figure = with_caveats(answer.figure(name)(), answer.caveats)
        png = saved(figure, "png")
        return Plot(name, figure.get_suptitle().replace("\n", " "), charts_of(figure), png)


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
