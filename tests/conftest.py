import json
import sys
from collections import Counter
from dataclasses import dataclass

import pytest

from rackfabric.cli import main

QUICK_CASES = 1


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help=f"skip slow tests, and run {QUICK_CASES} case of each other"
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--quick"):
        return
    cases, kept, left_out = Counter(), [], []
    for item in items:
        cases[test := item.nodeid.partition("[")[0]] += 1
        is_kept = cases[test] <= QUICK_CASES and not item.get_closest_marker("slow")
        (kept if is_kept else left_out).append(item)
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept


@pytest.fixture(autouse=True, scope="session")
def own_cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def prose(self):
        """All that was printed, without its line breaks."""
        return " ".join(f"{self.out} {self.err}".split())

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Run the command line in this process, from an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["rackfabric", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            main()
        return Outcome(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def saved(tmp_path):
    """Return a function that saves text or bytes, under a path with a space and an accent."""

    def save(content):
        path = tmp_path / "caf\u00e9 file"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save
