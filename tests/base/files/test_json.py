import pytest

from fuzzing import fuzz
from rackfabric.base.errors import InputError
from rackfabric.base.files.json_yaml import read_json


def test_utf_16_reads(saved):
    assert read_json(saved('{"a": [1, 2.5]}'.encode("utf-16"))) == {"a": [1, 2.5]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ('{\n"a": 1,\n}', "line [23].*comma"),
        ('{\n// note\n"a": 1}', "line 2.*comments"),
        ("{'a': 1}", "double quotes"),
        ('{"a": "b', "cut short"),
        pytest.param("[" * 100_000, "nested", id="deep"),
        pytest.param("9" * 5000, "digits", id="digits"),
    ],
)
def test_a_slip_is_explained(saved, text, cause):
    with pytest.raises(InputError, match=cause):
        read_json(saved(text))


def test_no_message_about_a_damaged_file_quotes_it(tmp_path):
    _, messages = fuzz(read_json, '{"env": ["TOKEN=hunter2"],\n"a": 1.5}', tmp_path / "a.json")
    assert not any("hunter" in message for message in messages)
