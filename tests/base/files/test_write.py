import json

import numpy as np
import pytest

from rackfabric.base.errors import InputError
from rackfabric.base.files.write import csv_text, json_text, replacing, write_text


def test_a_file_gets_its_folders_and_ordinary_permissions(tmp_path):
    path = tmp_path / "a" / "b" / "c.txt"
    write_text(path, "\u00e9\n")
    (tmp_path / "plain").touch()
    assert path.read_bytes() == b"\xc3\xa9\n"
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    assert list(path.parent.iterdir()) == [path]


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "plot.png"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as partial:
        assert partial.suffix == ".png"
        partial.write_text("new")
        raise KeyboardInterrupt
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "old")]


@pytest.mark.parametrize(
    ("name", "cause"), [("", "folder"), ("file/a", "a file stands"), ("a" * 300, "cannot write")]
)
def test_a_path_that_cannot_be_written_is_bad_input(tmp_path, name, cause):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=cause):
        write_text(tmp_path / name, "text")


def test_json_takes_numpy_values_and_no_nan():
    assert json.loads(json_text({"a": np.int64(1), "b": np.array([0.5])})) == {"a": 1, "b": [0.5]}
    with pytest.raises(ValueError, match="Out of range"):
        json_text([np.float32("nan")])


def test_csv_keeps_text_as_text_and_numbers_as_numbers():
    rows = [{"name": "=1+1", "x": np.float64(-0.1)}, {"name": "a,b\x1b", "@y": True}]
    assert csv_text(rows) == "name,x,'@y\n'=1+1,-0.1,\n\"a,b\\x1b\",,true\n"
