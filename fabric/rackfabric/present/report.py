"""One self-contained HTML page: the finding, plots, tables, assumptions and the command."""

from base64 import b64encode
from collections.abc import Iterable, Mapping
from html import escape

from rackfabric.present.answer import Answer, Table, printable
from rackfabric.present.assumptions import figures_table
from rackfabric.version import __version__

_MOST_ROWS = 500
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1d2329; max-width: 68rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.6rem; margin-bottom: .5rem; } h2 { font-size: 1.25rem; margin-top: 2.2rem; } h3 { font-size: 1rem; }
.finding { font-size: 1.15rem; border-left: 4px solid #0072b2; background: #eef6fb; padding: .8rem 1rem; }
.note, footer { color: #59636e; font-size: .9rem; }
img { max-width: 100%; display: block; margin: 1rem 0; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-size: .85rem; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: .25rem .6rem; border-bottom: 1px solid #d9dee3; vertical-align: top; }
.number { text-align: right; } td.number { white-space: nowrap; }
pre { background: #f3f5f7; padding: .8rem; white-space: pre-wrap; overflow-wrap: anywhere; }
"""


def report_html(answer: Answer, pictures: Mapping[str, bytes], command: str) -> str:
    """Return the page. `pictures` are PNG files by name."""
    parts = [
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">",
        f"<title>{_text(answer.title)}</title>\n<style>{_STYLE}</style>\n</head>\n<body>",
        f"<h1>{_text(answer.title)}</h1>",
        f'<p class="finding">{_text(answer.finding)}</p>' if answer.finding else "",
        *(f'<p class="note">{_text(note)}</p>' for note in (*answer.warnings, *answer.caveats)),
        "<h2>Plots</h2>" if pictures else "",
        *(
            f'<img alt="{_text(name)}" src="data:image/png;base64,{b64encode(png).decode()}">'
            for name, png in pictures.items()
        ),
        "<h2>Tables</h2>",
        *map(_table, answer.tables),
        *_assumptions(answer),
        f"<h2>To reproduce</h2>\n<pre>{_text(command)}</pre>",
        f"<footer>Made with rackfabric {__version__}.</footer>\n</body>\n</html>\n",
    ]
    return "\n".join(filter(None, parts))


def _text(text: str) -> str:
    return escape(printable(text))


def _table(table: Table) -> str:
    kinds = [' class="number"' * table.is_numeric(number) for number in range(len(table.columns))]

    def line(tag: str, cells: Iterable[str]) -> str:
        return (
            "<tr>"
            + "".join(f"<{tag}{kind}>{_text(cell)}</{tag}>" for kind, cell in zip(kinds, cells, strict=True))
            + "</tr>"
        )

    lines = "\n".join([line("th", table.columns), *(line("td", row) for row in table.rows[:_MOST_ROWS])])
    title = f"<h3>{_text(table.title)}</h3>\n" if table.title else ""
    more = len(table.rows) - _MOST_ROWS
    rest = f'\n<p class="note">{more:,} more rows are in the files beside this page.</p>' if more > 0 else ""
    return f'{title}<div class="scroll"><table>\n{lines}\n</table></div>{rest}'


def _assumptions(answer: Answer) -> Iterable[str]:
    yield "<h2>Assumptions</h2>"
    yield (
        "<p>This is a flow model. It sizes bandwidth well and is somewhat optimistic: it has no packets, "
        "queues or congestion control. The figures below are not published ones.</p>"
    )
    for cluster in {cluster.name: cluster for cluster in reversed(answer.clusters)}.values():
        table = figures_table(cluster, cluster.name, leave_out=["published"])
        if table.rows:
            yield _table(table)
