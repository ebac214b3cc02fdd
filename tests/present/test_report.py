"""What the terminal and report.html show of any answer."""

import re
from base64 import b64decode

import pytest

from present.reading import texts

DESCRIBE = "describe --racks 2 --set rack.gpus=4"


def test_the_terminal_prints_the_cells_that_the_report_holds(results):
    found = results(DESCRIBE)
    printed = [re.split(r" {2,}", row.strip()) for row in found.terminal.splitlines()]
    for name in ("Raw rates", "Parts", "Bill of materials"):
        headings, *rows = ([cell for cell in row if cell] for row in found.table(name))
        first = printed.index(headings) + 2  # a rule lies under the headings
        assert printed[first : first + len(rows)] == rows


def test_numbers_are_set_flush_right_and_words_flush_left(results):
    found = results(DESCRIBE)
    assert '<tr><td>GPUs</td><td class="number">8</td></tr>' in found.page
    lines = [row.rstrip() for row in found.terminal.splitlines()]
    [gpus] = [row for row in lines if re.fullmatch("GPUs +8", row)]
    [cables] = [row for row in lines if re.fullmatch("scale-up cables +288", row)]
    assert len(gpus) == len(cables)


def test_the_report_holds_each_picture_and_lists_what_no_maker_has_published(results):
    found = results(DESCRIBE)
    pictures = re.findall(r'base64,([^"]*)"></div>\s*<figcaption[^>]*>.*? (\S+\.png)', found.page)
    assert {name: b64decode(picture) for picture, name in pictures} == {
        name: (found.folder / name).read_bytes() for name in ("cluster.png", "pairs.png")
    }
    assert any("No Helios rack measurement is public" in text for text in texts(found.figures["pairs"]))

    def figures(table):
        return {setting: cells for setting, *cells in found.columns(table, "setting", "value", "status")}

    every, assumptions = figures("Where each figure comes from"), figures("helios")
    assert every["scale_up.link_rate"] == ["400 Gb/s", "published"]
    assert every["scale_up.in_switch_reduction"] == ["false", "assumed"]
    assert every["rack.gpus"] == ["4", "user"]
    assert assumptions == {setting: cells for setting, cells in every.items() if cells[1] != "published"}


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
def test_the_terminal_fits_100_columns_and_says_nothing_twice(cli, command):
    done = cli(*command.split())
    assert done.status == 0
    assert max(map(len, f"{done.out}\n{done.err}".splitlines())) <= 100
    assert done.prose.count("No Helios rack measurement") <= 1


def test_letters_that_the_font_lacks_get_a_note(cli):
    command = ["describe", "-t", "polaris", "--set", "name=\u96c6\u7fa4", "--plot"]
    assert "font lacks" in cli(*command, "a.png").prose
    assert "font lacks" not in cli(*command, "a.svg").prose


def test_each_cable_of_the_drawing_runs_from_its_own_gpu_to_its_own_switch(results):
    rack = results("describe").figures["cluster"].axes[0]
    middles = [round(box.get_center()[0], 9) for box in rack.patches]
    drawn = {(round(low[0], 9), round(high[0], 9)) for low, high in rack.collections[0].get_segments()}
    assert (
        drawn == {(gpu, switch) for gpu in middles[:72] for switch in middles[72:]} and len(drawn) == 72 * 12
    )
