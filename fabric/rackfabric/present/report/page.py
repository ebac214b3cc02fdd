"""Fill the page's template. It escapes all text, and the page's script never treats data as markup."""

import gzip
from base64 import b64encode
from collections.abc import Iterator, Sequence
from functools import cache
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from rackfabric.base.files.toml import dumps
from rackfabric.base.printable import printable
from rackfabric.base.version import __version__
from rackfabric.present.answer import Answer, Table
from rackfabric.present.assumptions import figures_table
from rackfabric.present.report.charts import Chart
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.words import setting_in_words

_HERE = Path(__file__).parent
_MOST_ROWS, _MOST_NOTEBOOK_ROWS = 500, 60
_MOST_ROWS_UNFOLDED = 16
_MOST_INPUT_LINES = 400
_SCRIPTS = ("tables.js", "charts.js", "map.js")
_ABOUT_CERTAINTY = ("sensitivity",)
_ABOUT_THE_CLUSTER = ("cluster", "pairs")


class Plot(NamedTuple):
    """One of an answer's figures: its panels as charts or, for a drawing, which has none, the picture."""

    name: str
    title: str
    charts: Sequence[Chart]
    png: bytes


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
    return gzip.compress(script, compresslevel=1, mtime=0), _allowed(script)


def _allowed(script: bytes) -> str:
    return f"'sha256-{b64encode(sha256(script).digest()).decode()}'"


def report_html(answer: Answer, plots: Sequence[Plot], command: str) -> str:
    plots = list(_each_chart_once(plots))
    charts = [chart for plot in plots for chart in plot.charts]
    library, library_hash = _chart_library() if charts else (b"", "")
    script = "\n".join((_HERE / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    load_map, others = answer.load_map and answer.load_map(), plots[1:]
    scenario = dumps(answer.inputs["scenario"]) if answer.inputs.get("scenario") else ""
    main_tables = [table for table in answer.main_tables[:1] if len(table.rows) <= _MOST_ROWS_UNFOLDED]
    return (
        _templates()
        .get_template("page.html")
        .render(
            answer=answer,
            main_plots=plots[:1],
            plots=[p for p in others if p.name not in _ABOUT_CERTAINTY + _ABOUT_THE_CLUSTER],
            certainty_plots=[p for p in others if p.name in _ABOUT_CERTAINTY],
            cluster_plots=[p for p in others if p.name in _ABOUT_THE_CLUSTER],
            main_tables=main_tables,
            tables=[table for table in answer.tables if table not in main_tables],
            assumptions=list(_assumptions(answer)),
            load_map=load_map,
            command=command,
            scenario=scenario if scenario.count("\n") <= _MOST_INPUT_LINES else None,
            most_rows=_MOST_ROWS,
            library=library,
            scripts_allowed=f"{_allowed(script.encode())} {library_hash}",
            script=Markup(script),
            style=Markup((_HERE / "page.css").read_text(encoding="utf-8")),
            version=__version__,
        )
    )


def notebook_html(answer: Answer) -> str:
    """Return the title, the finding, the tables and the notes as a piece of a page."""
    return _templates().get_template("notebook.html").render(answer=answer, most_rows=_MOST_NOTEBOOK_ROWS)


def _each_chart_once(plots: Sequence[Plot]) -> Iterator[Plot]:
    """Leave out a figure that only repeats a panel of an earlier one."""
    seen: list[list[dict[str, Any]]] = []
    for plot in plots:
        if not plot.charts or not all(chart["series"] in seen for chart in plot.charts):
            yield plot
        seen += [chart["series"] for chart in plot.charts]


def _assumptions(answer: Answer) -> Iterator[tuple[Table, list[str]]]:
    """Yield each topology's unpublished figures, with the sources that they cite."""
    cluster_by_name: dict[str, Cluster] = {}
    for cluster in answer.clusters:
        cluster_by_name.setdefault(cluster.name, cluster)
    for name, cluster in cluster_by_name.items():
        table = figures_table(cluster, name, leave_out=["published"])
        rows = [[setting_in_words(row[0]), *row] for row in table.rows]
        table = Table(table.title, ["figure", *table.columns], rows)
        cited = " ".join(row[-1] for row in table.rows)
        if table.rows:
            yield table, [f"{key}: {text}" for key, text in cluster.topology.sources.items() if key in cited]
    yield from ((table, []) for table in answer.assumed)
