import gzip
import os
import threading

import pytest

from rackfabric.base.errors import InputError, located
from rackfabric.base.files.text import read_text

TEXT = "caf\u00e9 = 5 \u00b5s\nsecond line\n"


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_every_encoding_and_line_ending_reads_the_same(saved, encoding, newline):
    assert read_text(saved(TEXT.replace("\n", newline).encode(encoding))) == TEXT


@pytest.mark.parametrize(
    "text",
    [
        "a ~{<:~} b\n",  # valid in the Chinese encoding HZ too
        '<?xml version="1.0" encoding="ISO-8859-1"?><a>\u00e9</a>\n',
        "\x1b[32m 5 \u00b5s\x1b[0m \u00b1\u00a7\u00b6\n",
        "1\u202f000;2\u00a0000;\u5408\u8ba1\n",
    ],
)
def test_utf_8_is_never_taken_for_another_encoding(saved, text):
    assert read_text(saved(text.encode())) == text


@pytest.mark.parametrize(
    "text", ['latency = "5 \u00b5s"\n', "part,price\nswitch,5 \u20ac\nranks,0\u201371\n"]
)
def test_one_windows_character_among_ascii_is_read(saved, text):
    assert read_text(saved(text.encode("cp1252"))) == text


def test_the_numbers_of_a_file_in_an_unknown_encoding_are_kept(saved):
    text = "0,1500,20\n30.5,0,0\n# \u5408\u8a08\n"
    assert read_text(saved(text.encode("shift_jis"))).startswith("0,1500,20\n30.5,0,0\n# ")


def test_other_letters_in_utf_16_with_no_mark_are_refused_and_never_garbled(saved):
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read_text(saved("name,\u96c6\u7fa4\n".encode("utf-16-le")))


def test_a_log_may_have_runs_of_nuls(saved):
    assert read_text(saved(b"\0" * 100 + TEXT.encode() + b"\0" * 7), drop_nuls=True) == TEXT


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (bytes(range(256)), "binary"),
        (b"\0" * 64, "binary"),
        (gzip.compress(b"a", mtime=0), "gzip"),
        (b"a" * 301, "limit"),
    ],
)
def test_what_is_not_a_small_text_file_is_refused(saved, content, cause):
    with pytest.raises(InputError, match=cause):
        read_text(saved(content), max_bytes=300)


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    with pytest.raises(InputError, match="absent: no such file"):
        read_text(tmp_path / "absent")
    with pytest.raises(InputError, match="folder"):
        read_text(tmp_path)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="this system has no named pipes")
def test_a_pipe_is_read_up_to_the_limit(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    writer = threading.Thread(target=pipe.write_text, args=["a" * 20])
    writer.start()
    with pytest.raises(InputError, match="limit"):
        read_text(pipe, max_bytes=10)
    writer.join()


def test_places_nest_and_are_not_repeated():
    with (
        pytest.raises(InputError, match=r"^file: key: wrong$"),
        located("file"),
        located("file"),
        located("key"),
    ):
        raise InputError("wrong")
