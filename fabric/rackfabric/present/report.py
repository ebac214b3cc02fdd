"""One self-contained HTML page: the finding, plots, tables, assumptions and the command."""

from base64 import b64encode
from collections.abc import Iterable, Mapping
from html import escape

from rackfabric.files.toml import dumps
from rackfabric.present.answer import Answer, Table
from rackfabric.present.assumptions import figures_table
from rackfabric.printable import printable
from rackfabric.topology.cluster import Cluster
from rackfabric.version import __version__

_MOST_ROWS, _MOST_NOTEBOOK_ROWS = 500, 60
_MOST_INPUT_LINES = 400
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1d2329; background: #fff; }
body { max-width: 72rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word; }
h1 { font-size: 1.6rem; line-height: 1.25; margin-bottom: .5rem; }
h2 { font-size: 1.25rem; margin-top: 2.2rem; border-bottom: 1px solid #d9dee3; }
h3 { font-size: 1rem; margin: 1.5rem 0 .3rem; }
.finding { font-size: 1.15rem; border-left: 4px solid #0072b2; background: #eef6fb; padding: .8rem 1rem; }
.notes, .note, footer, figcaption { color: #59636e; font-size: .9rem; }
nav a { margin-right: 1.2rem; color: #005a8c; }
figure { margin: 1.2rem 0; } img { max-width: 100%; display: block; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-size: .85rem; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: .25rem .6rem; border-bottom: 1px solid #d9dee3; vertical-align: top; }
th { background: #f3f5f7; vertical-align: bottom; }
.number { text-align: right; } td.number { white-space: nowrap; }
pre { background: #f3f5f7; padding: .8rem; white-space: pre-wrap; overflow-wrap: anywhere; }
@media print {
  body { font-size: 11px; margin: 0; } table { font-size: 9px; } nav { display: none; }
  figure, tr { break-inside: avoid; } h2, h3 { break-after: avoid; } .scroll { overflow: visible; }
}
"""


def report_html(answer: Answer, pictures: Mapping[str, bytes], command: str) -> str:
    """Return the page. `pictures` are PNG files by name."""
    sections = {
        "Plots": [_figure(name, png) for name, png in pictures.items()],
        "Tables": [_table(table) for table in answer.tables],
        "Assumptions": list(_assumptions(answer)),
        "To reproduce": list(_reproduction(answer, command)),
    }
    anchors = {name: name.lower().replace(" ", "-") for name, body in sections.items() if body}
    notes = "".join(f"<li>{_text(note)}</li>" for note in (*answer.warnings, *answer.footnotes))
    parts = [
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f"<title>{_text(answer.title)}</title>\n<style>{_STYLE}</style>\n</head>\n<body>",
        f"<h1>{_text(answer.title)}</h1>",
        f'<p class="finding">{_text(answer.finding)}</p>' if answer.finding else "",
        f'<ul class="notes">{notes}</ul>' if notes else "",
        "<nav>" + " ".join(f'<a href="#{anchor}">{name}</a>' for name, anchor in anchors.items()) + "</nav>",
        *("\n".join([f'<h2 id="{anchor}">{name}</h2>', *sections[name]]) for name, anchor in anchors.items()),
        f"<footer>Made with rackfabric {__version__}.</footer>\n</body>\n</html>\n",
    ]
    return "\n".join(filter(None, parts))


def notebook_html(answer: Answer) -> str:
    """Return the title, the finding, the tables and the notes as a piece of a page."""
    finding = [f"<p>{_text(answer.finding)}</p>"] if answer.finding else []
    notes = [f"<p><small>{_text(note)}</small></p>" for note in (*answer.warnings, *answer.footnotes)]
    tables = [_table(table, _MOST_NOTEBOOK_ROWS, "in `rows`") for table in answer.tables]
    return "\n".join([f"<h3>{_text(answer.title)}</h3>", *finding, *tables, *notes])


def _text(text: str) -> str:
    return escape(printable(text))


def _figure(name: str, png: bytes) -> str:
    image = f'<img alt="The {_text(name)} plot" src="data:image/png;base64,{b64encode(png).decode()}">'
    return f"<figure>{image}<figcaption>{_text(name)}.png</figcaption></figure>"


def _table(
    table: Table, most_rows: int = _MOST_ROWS, others_are: str = "in the files beside this page"
) -> str:
    classes = [' class="number"' if table.is_numeric(number) else "" for number in range(len(table.columns))]

    def line(tag: str, cells: Iterable[str]) -> str:
        pairs = zip(classes, cells, strict=True)
        return (
            "<tr>"
            + "".join(f"<{tag}{css_class}>{_text(cell)}</{tag}>" for css_class, cell in pairs)
            + "</tr>"
        )

    body = "\n".join(line("td", row) for row in table.rows[:most_rows])
    lines = f"<thead>{line('th', table.columns)}</thead>\n<tbody>\n{body}\n</tbody>"
    title = f"<h3>{_text(table.title)}</h3>\n" if table.title else ""
    more = len(table.rows) - most_rows
    rest = f'\n<p class="note">{more:,} more rows are {others_are}.</p>' if more > 0 else ""
    return f'{title}<div class="scroll"><table>\n{lines}\n</table></div>{rest}'


def _assumptions(answer: Answer) -> Iterable[str]:
    """Yield the HTML that lists each topology's unpublished figures, and the sources that they cite."""
    yield (
        "<p>This is a flow model. It sizes bandwidth well and is somewhat optimistic: it has no packets, "
        "queues or congestion control. The figures below are those that no maker has published.</p>"
    )
    cluster_by_name: dict[str, Cluster] = {}
    for cluster in answer.clusters:
        cluster_by_name.setdefault(cluster.name, cluster)
    for name, cluster in cluster_by_name.items():
        table = figures_table(cluster, name, leave_out=["published"])
        if table.rows:
            yield _table(table)
            cited = " ".join(row[-1] for row in table.rows)
            sources = [f"{key}: {text}" for key, text in cluster.topology.sources.items() if key in cited]
            yield from (f'<p class="note">{_text(source)}</p>' for source in sources)
    yield from map(_table, answer.assumed)


def _reproduction(answer: Answer, command: str) -> Iterable[str]:
    """Yield the HTML that shows the command, and the scenario if it is short enough."""
    yield f"<pre>{_text(command)}</pre>"
    if scenario := answer.inputs.get("scenario"):
        lines = dumps(scenario).splitlines()
        if len(lines) <= _MOST_INPUT_LINES:
            yield "<p>The scenario, with the options applied:</p>"
            yield "<pre>" + "\n".join(map(_text, lines)) + "</pre>"
        else:
            yield "<p>The scenario is in inputs.json, beside this page.</p>"
