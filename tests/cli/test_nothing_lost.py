"""No command loses a file that a person wrote or edited, or that it has read."""

from pathlib import Path

import pytest

SMALL = ("-t", "h100", "--racks")


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("cluster.graphml", ("describe", "--graphml", "cluster.graphml", *SMALL)),
        pytest.param("a.svg", ("describe", "--plot", "a.svg", *SMALL), marks=pytest.mark.slow),
    ],
)
def test_our_own_file_is_replaced_and_an_edited_one_stays(cli, name, command):
    path, beside = Path(name), Path(name.replace(".", ".new."))
    assert cli(*command, 1).status == 0
    first = path.read_bytes()
    assert cli(*command, 2).status == 0 and path.read_bytes() != first and not beside.exists()
    second = path.read_bytes()
    path.write_text("mine")
    assert f"It stays, and this run's is {beside}" in cli(*command, 2).prose
    assert (path.read_text(), beside.read_bytes()) == ("mine", second)


def test_our_own_file_stays_if_the_command_reads_it(cli):
    cli("describe", "--graphml", "own.graphml", *SMALL, 2)
    before = Path("own.graphml").read_bytes()
    done = cli("describe", "-t", "own.graphml", "--fail", "rack0/gpu1", "--graphml", "own.graphml")
    assert "own.graphml is an input of this run" in done.prose and Path("own.graphml").read_bytes() == before


def test_init_keeps_what_force_replaces(cli):
    for text in ("first", "second"):
        Path("starter.toml").write_text(text)
        assert cli("init").status == 2 and cli("init", "--force").status == 0
    assert sorted(path.read_text() for path in Path().glob("starter.toml*old")) == ["first", "second"]


@pytest.mark.parametrize(
    "text",
    [
        '<system version="1">\n<cpu numaid="0"/>\n</system>\n',
        "Switch: 0x1 leaf:\n  1 1[  ] ==( 4X Active)==> 2\n",
    ],
)
def test_a_file_of_another_kind_is_told_what_a_topology_is(cli, saved, text):
    done = cli("describe", "-t", saved(text))
    assert done.status == 2 and "-t takes a preset's name" in done.prose
