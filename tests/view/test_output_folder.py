"""A folder holds one run, whole, and the user's own files stay as they are."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from rackfabric.base.errors import InputNote
from rackfabric.view.output_folder import whole_run


def write(folder, **files):
    with whole_run(folder) as (scratch, _):
        for name, text in files.items():
            (scratch / f"{name}.csv").write_text(text)


def contents(folder):
    return {
        path.name: path.read_text() for path in folder.iterdir() if not path.name.startswith(".rackfabric.")
    }


def test_an_earlier_runs_files_go_and_the_users_stay(tmp_path):
    write(tmp_path, a="1", b="1", c="1", d="1")
    for name in ("mine", "c", "d", "e"):
        (tmp_path / f"{name}.csv").write_text("mine")
    with pytest.warns(InputNote, match="is your own"):
        write(tmp_path, a="2", d="2", e="2")
    mine = dict.fromkeys(("mine.csv", "c.csv", "d.csv", "e.csv"), "mine")
    assert contents(tmp_path) == mine | {"a.csv": "2", "d.new.csv": "2", "e.new.csv": "2"}
    write(tmp_path, a="3")
    assert contents(tmp_path) == mine | {"a.csv": "3"}


def test_a_run_that_is_stopped_changes_nothing(tmp_path):
    write(tmp_path, a="1")
    with pytest.raises(KeyboardInterrupt), whole_run(tmp_path) as (scratch, _):
        (scratch / "a.csv").write_text("2")
        assert contents(tmp_path) == {"a.csv": "1"}  # So a kill leaves nothing either.
        raise KeyboardInterrupt
    assert contents(tmp_path) == {"a.csv": "1"}


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM handlers")
def test_sigterm_leaves_no_scratch_folder(tmp_path):
    program = """
import pathlib, signal
from rackfabric.view.output_folder import whole_run
with whole_run(pathlib.Path("out")) as (scratch, _):
    (scratch / "results.json").write_text("half")
    signal.raise_signal(signal.SIGTERM)
"""
    ended = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)}
    )
    assert (ended.returncode, list(tmp_path.iterdir())) == (-15, [])


def test_runs_at_once_do_not_mix(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: write(tmp_path, **{f"file{k}": str(n) for k in range(n, n + 20)}), range(24)))
    assert len(found := contents(tmp_path)) == 20 and len(set(found.values())) == 1


@pytest.mark.parametrize("is_closed", [False, True])
@pytest.mark.slow
def test_the_folder_is_written_though_nobody_reads_the_output(tmp_path, is_closed):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "rackfabric", "describe", "-t", "polaris", "--out", tmp_path]
    close = (lambda: os.close(1)) if is_closed else None
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True, preexec_fn=close)
    os.close(writer)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False)
    assert (tmp_path / "report.html").exists()


@pytest.mark.slow
def test_a_file_that_the_run_read_stays(cli, tmp_path):
    cli("describe", "-t", "polaris", "--out", "out")
    assert (
        cli("bench", "all-reduce", "--size", "1GB", "-t", "out/cluster.graphml", "--out", "out").status == 0
    )
    assert (tmp_path / "out/cluster.graphml").exists() and not (tmp_path / "out/cables.csv").exists()
