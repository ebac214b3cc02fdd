"""Where compiled code is kept. A file in a folder's place makes it unwritable, even for root."""

import importlib.util
import sys

import numba
import pytest

from rackfabric.base import progress

STEP = "from rackfabric.base.compiled import inlined\n@inlined\ndef step(x):\n    return x + {}\n"
LOOP = """
import step
from rackfabric.base.compiled import compiled, compiled_with

@compiled
def double(x):
    return 2 * x

@compiled_with(step)
def stepped(x):
    return step.step(x)
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cache folders differ on other systems")


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Return a function that imports a small install afresh."""
    for folder in ("install", "home", "runtime"):
        (tmp_path / folder).mkdir(mode=0o700)
    (tmp_path / "install/loop.py").write_text(LOOP)
    (tmp_path / "install/step.py").write_text(STEP.format(1))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home/cache"))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path / "runtime"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load():
        for name in ("step", "loop"):
            spec = importlib.util.spec_from_file_location(name, tmp_path / f"install/{name}.py")
            monkeypatch.setitem(sys.modules, name, importlib.util.module_from_spec(spec))
            spec.loader.exec_module(sys.modules[name])
        return sys.modules["loop"]

    return load


@pytest.mark.parametrize(("blocked", "used"), [(0, {"install"}), (1, {"home"}), (2, {"runtime"}), (3, set())])
def test_the_cache_goes_to_the_first_writable_place(load, tmp_path, blocked, used):
    for place in ["install/__pycache__", "home/cache", "runtime/rackfabric"][:blocked]:
        (tmp_path / place).touch()
    assert load().double(21) == 42
    assert {file.relative_to(tmp_path).parts[0] for file in tmp_path.rglob("*.nbi")} == used
    again = load().double
    assert again(4) == 8
    assert bool(again.stats.cache_hits) == bool(used)
    assert numba.config.CACHE_DIR == ""


def test_a_folder_that_others_can_write_is_not_trusted(load, tmp_path):
    (tmp_path / "install/__pycache__").touch()
    (tmp_path / "home/cache").touch()
    folder = tmp_path / "runtime/rackfabric"
    folder.mkdir()
    folder.chmod(0o777)
    assert load().double(21) == 42
    assert not list(folder.iterdir())


def test_an_edit_to_a_step_in_another_file_is_compiled_again(load, tmp_path):
    assert load().stepped(1) == 2
    (tmp_path / "install/step.py").write_text(STEP.format(10))
    assert load().stepped(1) == 11


def test_compiling_is_reported_and_loading_is_not(load):
    for expected in (["Compiling, on first use only"], []):
        seen = []
        with progress.watched_by(lambda activity, done, total, seen=seen: seen.append(activity)):
            load().stepped(1)
        assert seen == expected
