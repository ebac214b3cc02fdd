import numpy as np
import pytest

from fuzzing import fuzz
from rackfabric.base.errors import InputError
from rackfabric.base.files.toml import dumps, parse_value, read_toml

SCENARIO = 'format_version = 1\n[cluster]\nracks = 2\n[[job]]\nsteps = [{ size = "7.2 GB", share = 0.5 }]\n'
DATA = {"cluster": {"racks": 2}, "job": [{"steps": [{"size": "7.2 GB", "share": 0.5}]}]}


def test_a_file_from_a_windows_shell_reads_without_its_version(saved):
    assert read_toml(saved(SCENARIO.replace("\n", "\r\n").encode("utf-16"))) == DATA


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ratio = 4:1", "line 2.*ratio in quotes"),
        ("name = \u201chelios\u201d", "line 2.*curly"),
        ('path = "C:\\users\\a.csv"', "line 2.*forward slashes"),
        ("size = 7.2 GB", "line 2.*unit in quotes"),
        ("ranks = 0-71", "line 2.*range in quotes"),
        ("name = helios", "line 2.*text in quotes"),
        ("on = True", "line 2.*small letters"),
        ("a = 2", "line 2.*once"),
        ("steps = [", "line 2"),
        ("format_version = 2", "newer"),
        ("format_version = true", "whole number"),
        pytest.param("b = " + "[" * 5000, "nested", id="lists"),
        pytest.param("b = " + "[" * 33 + "]" * 33, "nested", id="just past"),
        pytest.param("b." * 100_000 + "c = 1", "nested", id="dotted key"),
        pytest.param("b = " + "9" * 5000, "digits", id="digits"),
        pytest.param("#" * 2**20, "limit", id="size"),
    ],
)
def test_a_slip_is_explained(saved, line, cause):
    with pytest.raises(InputError, match=cause):
        read_toml(saved(f"a = 1\n{line}\n"))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("2", 2),
        ("0.5", 0.5),
        ("True", True),
        ('"2"', "2"),
        ("[1, 2]", [1, 2]),
        ("4:1", "4:1"),
        ("800 Gb/s", "800 Gb/s"),
        ("10:20:30", "10:20:30"),
        ("1 # 2", "1 # 2"),
        ("1\nb = 2", "1\nb = 2"),
    ],
)
def test_a_setting_is_a_toml_value_or_else_text(text, value):
    assert parse_value(text) == value
    assert type(parse_value(text)) is type(value)


def test_brackets_in_strings_and_comments_are_not_nesting(saved):
    deep = "[" * 40
    text = f"a = '{deep}' # {deep}\nb = \"\\\"{deep}\"\nc = '''\n'{deep}'''\nd = {'[' * 31}{']' * 31}\n"
    assert list(read_toml(saved(text)).values())[:3] == [deep, f'"{deep}', f"'{deep}"]


def test_what_is_written_reads_back(saved):
    assert read_toml(saved(dumps({**DATA, "x": np.float64(1.5), "none": None}))) == {**DATA, "x": 1.5}


def test_damaged_files_are_read_or_refused(tmp_path):
    results, _ = fuzz(read_toml, SCENARIO, tmp_path / "a.toml")
    assert all("format_version" not in result for result in results)
