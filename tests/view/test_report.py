"""What the terminal and report.html show of any answer."""

import re
from base64 import b64decode
from html import unescape
from pathlib import Path

import pytest

DESCRIBE = "describe --racks 2 --set rack.gpus=4"


def table(page, title):
    """Return the rows, headings first, of the page's first table whose title starts with `title`."""
    body = re.search(rf"<h3>{title}[^<]*</h3>\s*<div[^>]*><table>(.*?)</table>", page, re.S)[1]
    return [
        [
            unescape(cell)
            for cell in re.findall(r"<t[hd]\b[^>]*>(?:<button disabled>)?(.*?)(?:</button>)?</t[hd]>", row)
        ]
        for row in re.findall(r"<tr>(.*?)</tr>", body)
    ]


@pytest.fixture
def shown(cli):
    """Return the terminal's text and the report's page for one answer."""
    done = cli(*DESCRIBE.split(), "--details", "--out", "out")
    assert done.status == 0, done.err
    return done.out, Path("out/report.html").read_text(encoding="utf-8")


def test_the_terminal_prints_the_cells_that_the_report_holds(shown):
    terminal, page = shown
    printed = [re.split(r" {2,}", row.strip()) for row in terminal.splitlines()]
    for name in ("Raw rates", "Parts", "Bill of materials"):
        headings, *rows = ([cell for cell in row if cell] for row in table(page, name))
        first = printed.index(headings) + 2  # a rule lies under the headings
        assert printed[first : first + len(rows)] == rows


@pytest.mark.slow
def test_numbers_are_set_flush_right_and_words_flush_left(shown):
    terminal, page = shown
    assert '<tr><td>GPUs</td><td class="number">8</td></tr>' in page
    lines = [row.rstrip() for row in terminal.splitlines()]
    [gpus] = [row for row in lines if re.fullmatch("GPUs +8", row)]
    [cables] = [row for row in lines if re.fullmatch("scale-up cables +288", row)]
    assert len(gpus) == len(cables)


def test_the_report_holds_each_picture_and_lists_what_no_maker_has_published(shown):
    _, page = shown
    pictures = re.findall(r'base64,([^"]*)"></div>.*?<figcaption[^>]*>.*? (\S+\.png)', page, re.S)
    assert {name: b64decode(picture) for picture, name in pictures} == {
        name: Path("out", name).read_bytes() for name in ["cluster.png"]
    }

    def figures(title):
        headings, *rows = table(page, title)
        setting, value, status = map(headings.index, ("setting", "value", "status"))
        return {row[setting]: [row[value], row[status]] for row in rows}

    every, assumptions = figures("Where each figure comes from"), figures("helios")
    assert every["scale_up.link_rate"] == ["400 Gb/s", "published"]
    assert every["scale_up.in_switch_reduction"] == ["false", "assumed"]
    assert every["rack.gpus"] == ["4", "user"]
    assert assumptions == {setting: cells for setting, cells in every.items() if cells[1] != "published"}


@pytest.mark.slow
def test_a_report_lists_only_the_assumptions_that_its_answer_used(cli):
    def assumed(*tables):
        Path("small.toml").write_text("\n".join(["[cluster]", "rack.gpus = 4", *tables]))
        assert cli("run", "small.toml", "--out", "out").status == 0
        headings, *rows = table(Path("out/report.html").read_text(encoding="utf-8"), "helios")
        listed = {row[headings.index("setting")] for row in rows}
        return listed & {
            "library.launch",
            "scale_out.efficiency",
            "library.dispatch_floor",
            "gpu.kernel_launch",
        }

    job = '[[job]]\nsteps = [{ collective = "barrier" }]'
    bench = '[[bench]]\ncollective = "moe-dispatch"\ntokens = 8\ncluster = { racks = 2 }'
    assert assumed(job) == {"library.launch"}
    assert assumed(job, bench) == {"library.launch", "scale_out.efficiency", "library.dispatch_floor"}


def test_a_plot_carries_the_clusters_caveats(cli):
    assert cli(*DESCRIBE.split(), "--plot", "a.svg").status == 0
    assert "No Helios rack measurement is public" in Path("a.svg").read_text()


def test_list_prints_each_name_beside_its_description(cli):
    printed = [re.split(r" {2,}", row.strip()) for row in cli("list").out.splitlines()]
    topologies = printed[printed.index(["Topologies, for -t"]) : printed.index(["Scenarios, for run"])]
    assert ["h100", "NVIDIA H100: 8 GPUs a server, NVLink 4, 400G NICs"] in topologies


@pytest.mark.parametrize(
    "command",
    [
        "bench all-to-all --racks 2 --fail rack0/gpu1/nic1",
        "run starter",
        "describe --racks 2",
        "train llama-3.1-70b --tp 8",
        "serve deepseek-v3",
        "acceptance -t h100 --racks 2",
        "list",
        "--help",
        "train --help",
    ],
)
@pytest.mark.slow
def test_the_terminal_fits_100_columns_and_says_nothing_twice(cli, command):
    done = cli(*command.split())
    assert done.status == 0
    assert max(map(len, f"{done.out}\n{done.err}".splitlines())) <= 100
    assert done.prose.count("No Helios rack measurement") <= 1


def test_letters_that_the_font_lacks_get_a_note(cli):
    command = ["describe", "-t", "polaris", "--set", "name=\u96c6\u7fa4", "--plot"]
    assert "font lacks" in cli(*command, "a.png").prose
    assert "font lacks" not in cli(*command, "a.svg").prose
