"""Users' text stays text in the report, a spreadsheet, a plot and the terminal."""

import csv
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

NAMES = ["<script>", "=1+1", "$x_$", "[red]"]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.scripts, self.text, self.addresses, self.in_script = [], "", [], False
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.in_script = tag == "script"
        self.scripts += [dict(attrs)] * self.in_script
        self.addresses += [value for key, value in attrs if key in ("src", "href")]

    def handle_data(self, data):
        self.text += "" if self.in_script else data


@pytest.mark.parametrize("command", ["sweep", "plan", "resilience"])
@pytest.mark.slow
def test_names_of_jobs_and_choices_stay_text(cli, written, exchange, tmp_path, command):
    study = exchange | {
        "job": [exchange["job"][0] | {"name": name} for name in NAMES],
        "vary": {
            "build": [{"label": name, "scale_out.nic_rate": f"{n}00 Gb/s"} for n, name in enumerate(NAMES, 1)]
        },
        "title": " ".join(NAMES),
        command: {"contenders": 0} if command == "plan" else {"trials": 2, "singles": ["plane0"]},
    }
    study.pop("sweep", None)
    outcome = cli(command, written(study), "--out", "out", "--plot", "plot.svg", "--details")
    assert outcome.status == 0, outcome.err

    page = Page((tmp_path / "out" / "report.html").read_text(encoding="utf-8"))
    # The page's own script is the only one that runs. The others hold data.
    assert [script for script in page.scripts if "type" not in script] == [{"id": "page"}]
    assert all(a.startswith(("data:", "#")) for a in page.addresses)
    drawn = "".join(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())
    for name in NAMES:
        assert all(text.count(name) >= 2 for text in (page.text, outcome.out, drawn))
        assert command == "resilience" or (f"{name} time" in page.text and f"{name} time" in outcome.out)
    order = [page.text.rindex(heading) for heading in ("Why", "How sure", "Details", "To reproduce")]
    assert order == sorted(order) and f"rackfabric {command} " in page.text

    with (tmp_path / "out" / "results.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.reader(file))
    assert not any(cell.startswith("=") for row in rows for cell in row)
    assert [row[rows[0].index("build")] for row in rows[1:]] == ["<script>", "'=1+1", "$x_$", "[red]"]
