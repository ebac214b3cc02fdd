import json
import sys
from dataclasses import dataclass

import pytest

from rackfabric.cli import main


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
