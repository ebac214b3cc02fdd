from pathlib import Path

import pytest

from rackfabric.base.errors import InputError
from rackfabric.base.files import shipped


@pytest.fixture
def presets(tmp_path, monkeypatch):
    folder = tmp_path / "package" / "topologies"
    folder.mkdir(parents=True)
    for name in ("helios", "gb200-nvl72"):
        (folder / f"{name}.toml").touch()
    monkeypatch.setattr(shipped, "_PACKAGE", folder.parent)
    return folder


def test_a_checkout_keeps_its_folders_at_the_top(tmp_path, monkeypatch):
    monkeypatch.setattr(shipped, "_PACKAGE", tmp_path / "fabric" / "rackfabric")
    assert shipped.folder("scenarios") == tmp_path / "scenarios"


def test_a_bare_name_is_shipped_and_a_file_name_is_the_users(presets, tmp_path):
    (tmp_path / "helios.toml").touch()
    assert shipped.names("topologies") == ["gb200-nvl72", "helios"]
    assert shipped.find("topologies", "GB200_NVL72") == presets / "gb200-nvl72.toml"
    assert shipped.find("topologies", "helios", tmp_path) == presets / "helios.toml"
    assert shipped.find("topologies", "helios.toml", tmp_path) == tmp_path / "helios.toml"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("helois", "Did you mean 'helios'"),
        ("mine.toml", "no such file"),
        ("package", "folder"),
        ("a\tb", "backslash"),
    ],
)
def test_what_is_not_found_is_explained(presets, tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        shipped.find("topologies", name, tmp_path)


def test_paths_may_have_backslashes_and_a_tilde(tmp_path):
    assert shipped.resolve("data\\flows.csv", tmp_path) == tmp_path / "data" / "flows.csv"
    assert shipped.resolve("~/flows.csv", tmp_path) == Path.home() / "flows.csv"
