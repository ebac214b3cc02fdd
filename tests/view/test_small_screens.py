"""Answers stay readable in a terminal's one screen, and in a report whose panels lie above each other."""

from pathlib import Path

import rackfabric
from rackfabric.view.answer import Answer
from rackfabric.view.plot import figure_of
from rackfabric.view.report.charts import panels_of
from rackfabric.view.table import Table
from rackfabric.view.terminal import answer_text

STUDY = """
[queue]
trace = "jobs.csv"
traffic = "none"

[vary]
scale_out.nics_per_gpu = [1, 3]

[plan]
slowdown_p99 = 1.1
"""


def test_rows_that_wrap_count_by_their_lines_and_hidden_rows_are_summed():
    rows = [[f"row{number}", "word " * 50] for number in range(40)]  # three lines each
    tables = [Table(title, ["name", "text"], rows) for title in ("First", "Second")]
    answer = Answer(title="Title", finding=[], data={}, rows=[], tables=tables, short_tables=tables)
    text = answer_text(answer, details=False)
    assert text.count("row0 ") == text.count("row10 ") == 2 and "row11" not in text
    assert "--details adds 58 more rows, and" in text
    assert answer_text(answer, details=True).count("row39") == 2


def test_each_panel_of_a_queues_plan_names_its_designs_in_the_report_and_the_picture_does_once(tmp_path):
    Path(tmp_path, "jobs.csv").write_text("submit_s,gpus,duration_s\n0,8,3600\n")
    Path(tmp_path, "cloud.toml").write_text(STUDY)
    chart = rackfabric.plan(tmp_path / "cloud.toml", workers=1).answer.charts["tenants"]
    names = [[name for _, name in panel["y"]["ticks"]] for panel in panels_of(chart)]
    assert names == [["1 NIC per GPU", "3 NICs per GPU"]] * 3
    assert [len(axes.get_yticks()) for axes in figure_of(chart).axes] == [2, 0, 0]
