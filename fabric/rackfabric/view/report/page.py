"""Fill the page's template. It escapes all text, and the page's script never treats data as markup."""

import gzip
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from rackfabric.base import __version__
from rackfabric.base.errors import printable
from rackfabric.base.files.toml import dumps
from rackfabric.view.answer import Answer
from rackfabric.view.report.chart_tables import table_of_panel
from rackfabric.view.report.charts import Json, panels_of
from rackfabric.view.scale import scales_of
from rackfabric.view.table import Table

_HERE = Path(__file__).parent
_MOST_ROWS, _MOST_NOTEBOOK_ROWS = 500, 60
_MOST_ROWS_UNFOLDED = 32
_MOST_INPUT_LINES = 400
_SCRIPTS = ("tables.js", "charts.js", "map.js")


class _PagePlot(NamedTuple):
    """A chart on the page: its interactive `panels` or, where it has none, its picture."""

    name: str
    title: str
    section: str
    panels: Sequence[Json]
    png: bytes
    tables: Sequence[tuple[Table, bool]]  # each panel's data, and whether that is all of it
    is_stacked: bool


@cache
def _templates() -> Environment:
    def shown(value: Any) -> Any:
        return printable(value, keep="\n") if type(value) is str else value

    loader = FileSystemLoader(_HERE)
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, finalize=shown, trim_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters["base64"] = lambda data: Markup(b64encode(data).decode())
    return environment


@cache
def _chart_library() -> tuple[bytes, str]:
    """Return plotly.js zipped, and its hash. It comes with the plotly package, which need not be imported."""
    spec = find_spec("plotly")
    assert spec and spec.origin, "plotly is a dependency"
    script = (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_bytes()
    return gzip.compress(script, compresslevel=1, mtime=0), _policy_hash(script)


def _policy_hash(script: bytes) -> str:
    """Return the entry in the page's content security policy that allows this script to run."""
    return f"'sha256-{b64encode(sha256(script).digest()).decode()}'"


def report_html(answer: Answer, pictures: Mapping[str, bytes], command: str) -> str:
    """Return the page. `pictures` are the answer's charts as PNG files, by name, the main one first."""
    plots = list(_plots(answer, pictures))
    library, library_hash = _chart_library() if any(plot.panels for plot in plots) else (b"", "")
    script = "\n".join((_HERE / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    scenario = dumps(answer.inputs["scenario"]) if answer.inputs.get("scenario") else ""
    # A page has room for the table of which a terminal shows an excerpt, such as that of all designs.
    leading = [*(table for table in answer.tables[:1] if not table.is_series), *answer.main_tables[:1]]
    main_tables = [table for table in leading if len(table.rows) <= _MOST_ROWS_UNFOLDED][:1]
    return (
        _templates()
        .get_template("page.html")
        .render(
            answer=answer,
            main_plots=plots[:1],
            plots=[plot for plot in plots[1:] if plot.section == "why"],
            certainty_plots=[plot for plot in plots[1:] if plot.section == "certainty"],
            cluster_plots=[plot for plot in plots[1:] if plot.section == "cluster"],
            main_tables=main_tables,
            tables=[table for table in answer.all_tables if table not in main_tables],
            assumptions=list(_assumptions(answer)),
            load_maps=list(answer.load_maps),
            command=command,
            scenario=scenario if scenario.count("\n") <= _MOST_INPUT_LINES else None,
            most_rows=_MOST_ROWS,
            library=library,
            scripts_allowed=f"{_policy_hash(script.encode())} {library_hash}",
            script=Markup(script),
            style=Markup((_HERE / "page.css").read_text(encoding="utf-8")),
            version=__version__,
        )
    )


def notebook_html(answer: Answer) -> str:
    """Return the title, the finding, the tables and the notes as a piece of a page."""
    return _templates().get_template("notebook.html").render(answer=answer, most_rows=_MOST_NOTEBOOK_ROWS)


def _plots(answer: Answer, pictures: Mapping[str, bytes]) -> Iterator[_PagePlot]:
    """Yield the answer's charts, less any that only repeats panels of earlier ones."""
    seen: list[list[Json]] = []
    for name, png in pictures.items():
        chart = answer.chart(name)
        panels = panels_of(chart)
        if not panels or not all(panel["series"] in seen for panel in panels):
            scales = zip(chart.panels, scales_of(chart), strict=True)
            tables = [table_of_panel(panel, x, y) for panel, (x, y) in scales]
            yield _PagePlot(name, chart.title, chart.section, panels, png, tables, chart.is_stacked)
        seen += [panel["series"] for panel in panels]


def _assumptions(answer: Answer) -> Iterator[tuple[Table, Sequence[str]]]:
    """Yield each topology's unpublished figures with the sources that they cite, and then the rest."""
    for name in dict.fromkeys(cluster.name for cluster in answer.clusters):
        # Jobs and benches may each use other figures of one topology.
        own = [cluster for cluster in answer.clusters if cluster.name == name]
        if tables := [cluster.assumptions for cluster in own if cluster.assumptions]:
            rows: dict[str, Sequence[str]] = {}
            for row in (row for table in tables for row in table.rows):
                rows.setdefault(row[0], row)
            sources = dict.fromkeys(source for cluster in own for source in cluster.sources)
            yield replace(tables[0], rows=list(rows.values())), list(sources)
    yield from ((table, []) for table in answer.assumptions)
