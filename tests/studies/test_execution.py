"""The rows are the same wherever the cases run, and however a study is stopped."""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import pytest

from rackfabric import InputError, plan, resilience, sweep
from rackfabric.base import progress
from rackfabric.studies import cases

psutil = pytest.importorskip("psutil", reason="it comes with the dask extra")
posix = pytest.mark.skipif(os.name != "posix", reason="it sends POSIX signals")

STUDY = """
[cluster]
topology = "own.toml"
racks = 2
sharing = "paced"
rack.gpus = 16
scale_out.design = "fat-tree"
routing.scale_out = "ecmp"
[[job]]
steps = [{ traffic = "flows.csv" }, { collective = "all-to-all", size = "64 MB", algorithm = "direct" }]
[vary]
scale_out.nics_per_gpu = [1, 2, 3, 4]
seed = "0-9"
"""


@pytest.fixture
def study(tmp_path, monkeypatch):
    """A study of 40 rows, which names a topology and a traffic file of its own."""
    folder = tmp_path / "user"
    folder.mkdir()
    (folder / "own.toml").write_text('extends = "helios"\nscale_out.switch_ports = 16\n')
    (folder / "flows.csv").write_text("src,dst,bytes\n0,16,1e9\n1,17,2e9\n")
    (folder / "study.toml").write_text(STUDY)
    monkeypatch.chdir(folder)
    return folder / "study.toml"


def wait_until(condition, what):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.02)


@contextmanager
def started(*words, **options):
    with subprocess.Popen([sys.executable, *map(str, words)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_two_processes_give_the_rows_of_one_even_if_a_worker_is_killed(study, ran):
    alone, before = sweep(study, workers=1), set(psutil.Process().children())
    killed = []

    def kill_a_worker(activity, *_):
        if activity.startswith("cases, 4 "):
            killed.append((set(psutil.Process().children()) - before).pop())
            killed[0].kill()

    ran.clear()
    with progress.watched_by(kill_a_worker):
        assert sweep(study, workers=2) == alone
    assert killed and not ran and len({row["time_s"] for row in alone}) > 10
    assert set(psutil.Process().children()) <= before


@pytest.mark.slow
def test_workers_do_not_run_the_users_script_again(study):
    script = study.with_name("script.py")
    script.write_text(
        "import rackfabric\n"
        "print('started', file=open('log', 'a'), flush=True)\n"
        "rackfabric.sweep('study.toml', cluster={'seed': 0}, workers=2)\n"
    )
    subprocess.run([sys.executable, script], check=True, timeout=120)
    assert study.with_name("log").read_text() == "started\n"


# The command line, held still after its third case so that the signal finds it under way.
PAUSING = """
import signal, time
from rackfabric import cli
from rackfabric.studies import cases, runner
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
runner.progress.report = lambda activity, *_: activity.startswith("cases, 3 ") and time.sleep(600)
cases.code_version = lambda: "fixed"
cli.main()
"""


@posix
@pytest.mark.parametrize(("stop", "out"), [("SIGKILL", ["--out", "out"]), ("SIGINT", [])])
@pytest.mark.slow
def test_a_stopped_study_leaves_no_worker_and_resumes_with_no_case_repeated(
    study, cache, cli, ran, monkeypatch, stop, out
):
    monkeypatch.setattr(cases, "code_version", lambda: "fixed")
    command = [
        "sweep",
        study,
        "--format",
        "json",
        *[study.with_name(word) if word == "out" else word for word in out],
    ]

    def saved():
        files = study.parent.glob("out/cases.jsonl") if out else cache.glob("[!.]*.jsonl")
        return [json.loads(line)["case"] for file in files for line in file.read_text().split("\n")[1:-1]]

    with started("-c", PAUSING, *command, "--workers", 2, stderr=subprocess.PIPE) as process:
        wait_until(lambda: len(saved()) >= 3, "three cases are saved")
        workers = psutil.Process(process.pid).children()
        process.send_signal(getattr(signal, stop))
        assert b"Traceback" not in process.communicate(timeout=120)[1]
    assert len(workers) == 2 and process.returncode == {"SIGKILL": -9, "SIGINT": 130}[stop]
    wait_until(lambda: all(map(is_gone, workers)), "the workers have ended")

    finished = saved()
    resumed = cli(*command, "--workers", 1)
    assert len(finished) + len(ran) == 31 and ran and not set(finished) & set(ran)  # 4 NICs is one refusal
    assert f"Reused {len(finished)} finished cases" in resumed.err
    assert resumed.json["rows"] == sweep(study, workers=1)


@pytest.mark.slow
def test_only_cases_whose_inputs_and_version_are_unchanged_are_reused(study, ran, monkeypatch):
    def rerun(**options):
        ran.clear()
        sweep(study, cluster={"seed": 0}, workers=1, checkpoint="cases.jsonl", **options)
        return len(ran)

    def edit(name, old, new):
        path = study.with_name(name)
        path.write_text(path.read_text().replace(old, new))
        return rerun()

    assert (rerun(), rerun()) == (4, 0)
    assert edit("study.toml", "[cluster]", 'title = "Renamed"\n[cluster]') == 0
    assert edit("study.toml", "[1, 2, 3, 4]", "[3, 2, 1]") == 0
    assert edit("flows.csv", "2e9", "3e9") == 3
    assert edit("own.toml", "16", "24") == 3
    assert edit("study.toml", "64 MB", "65 MB") == 3
    monkeypatch.setattr(cases, "code_version", lambda: "another")
    assert (rerun(), rerun()) == (3, 0)


def test_a_torn_or_altered_record_is_run_again_and_no_other(exchange, tmp_path, ran):
    path = tmp_path / "cases.jsonl"
    rows = sweep(exchange, workers=1, checkpoint=path)
    whole = path.read_bytes()
    for damaged in (whole[:-40], whole[:-40] + b"\0\xff" * 9, whole.replace(b'"gpus": 8', b'"gpus": 9', 1)):
        path.write_bytes(damaged)
        ran.clear()
        assert sweep(exchange, workers=1, checkpoint=path) == rows
        assert len(ran) == 1 and path.read_bytes() == whole


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"kind": "rackfabric cases", "format_version": 2}\n', "newer"), ("my notes\n", "not a study's")],
)
def test_a_file_that_is_not_ours_to_read_is_left_alone(exchange, tmp_path, text, message):
    (tmp_path / "cases.jsonl").write_text(text)
    with pytest.raises(InputError, match=message):
        sweep(exchange, workers=1, checkpoint=tmp_path / "cases.jsonl")
    assert (tmp_path / "cases.jsonl").read_text() == text


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": True}, {"workers": 2, "scheduler": "x"}])
def test_senseless_workers_are_refused(exchange, options):
    with pytest.raises(InputError, match="workers"):
        sweep(exchange, **options)


# Dask would otherwise ask the routing table for this machine's outward address.
DASK = """
import dask.__main__, distributed.utils
distributed.utils._get_ip = lambda *_, **__: "127.0.0.1"
dask.__main__.main()
"""
LOOPBACK = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"


@pytest.fixture
def distributed(monkeypatch):
    module = pytest.importorskip("distributed")
    monkeypatch.setattr(module.utils, "_get_ip", lambda *_, **__: "127.0.0.1")
    return module


@pytest.mark.slow
def test_dask_gives_the_same_rows_without_the_users_files_and_with_a_worker_killed(
    study, tmp_path, ran, exchange, monkeypatch, distributed
):
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT", "3s")  # 30 s of calling the dead worker
    others = exchange | {"plan": {"time": "15 ms", "contenders": 0}, "resilience": {"trials": 50}}
    alone = sweep(study, workers=1), plan(others, workers=1), resilience(others, workers=1)
    file, quiet = tmp_path / "scheduler.json", {"cwd": tmp_path, "stderr": subprocess.DEVNULL}
    with ExitStack() as stack:
        stack.enter_context(
            started("-c", DASK, "scheduler", *LOOPBACK, "--port", 0, "--scheduler-file", file, **quiet)
        )
        wait_until(lambda: file.exists() and file.read_text().rstrip().endswith("}"), "the scheduler is up")
        address = json.loads(file.read_text())["address"]
        with monkeypatch.context() as patch, pytest.raises(InputError, match="has had no worker"):
            patch.setattr("rackfabric.studies.workers.WITHOUT_WORKERS_S", 0.2)
            sweep(exchange, scheduler=address)

        words = "worker", address, *LOOPBACK, "--no-nanny", "--nthreads", 2, "--local-directory", tmp_path
        workers = [stack.enter_context(started("-c", DASK, *words, **quiet)) for _ in range(2)]
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)

        def meddle(activity, *_):
            if activity.startswith("cases, 1 "):
                for name in ("own.toml", "flows.csv"):
                    study.with_name(name).unlink()
            if activity.startswith("cases, 5 "):
                workers[0].kill()

        ran.clear()
        with progress.watched_by(meddle):
            rows = sweep(study, scheduler=address)
        assert workers[0].poll() is not None and workers[1].poll() is None
        assert (rows, plan(others, scheduler=address), resilience(others, scheduler=address)) == alone
        assert not ran

        monkeypatch.setattr("rackfabric.studies.workers.__version__", "0.0.0")
        with pytest.raises(InputError, match="a Dask worker has rackfabric"):
            sweep(exchange, scheduler=address)


def test_a_scheduler_that_is_not_there_is_one_message(exchange, monkeypatch, distributed):
    monkeypatch.setattr("rackfabric.studies.workers.CONNECT_S", 0.3)
    with socket.socket() as held, pytest.raises(InputError, match="no Dask scheduler answers"):
        held.bind(("127.0.0.1", 0))  # ours, and not listening
        sweep(exchange, scheduler=f"tcp://127.0.0.1:{held.getsockname()[1]}")


def test_dask_logs_no_traceback_of_its_own_while_a_study_runs(exchange, monkeypatch, distributed):
    log, heard = logging.getLogger("distributed.client"), []

    def connect(*_, **__):
        heard.append(log.isEnabledFor(logging.ERROR))
        raise OSError("refused")

    monkeypatch.setattr(log, "level", logging.WARNING)
    monkeypatch.setattr(distributed, "Client", connect)
    with pytest.raises(InputError, match="no Dask scheduler"):
        sweep(exchange, scheduler="tcp://127.0.0.1:1")
    assert heard == [False] and log.level == logging.WARNING


def test_without_dask_the_message_says_what_to_install(exchange, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(InputError, match=r"rackfabric\[dask\]"):
        sweep(exchange, scheduler="unused")
