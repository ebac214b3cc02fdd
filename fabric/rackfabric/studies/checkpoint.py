"""Finished cases on disk: a header line, then a line of JSON for each, appended as it finishes."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

from rackfabric.base.errors import InputError
from rackfabric.base.files.write import write_text
from rackfabric.studies.cases import Outcome, fingerprint

FORMAT_VERSION = 1
_KIND = "rackfabric cases"


def cache_file(name: str) -> Path | None:
    """Return the default checkpoint file, in the user's cache, or None if that cannot be written."""
    try:
        folder = user_cache_path("rackfabric", appauthor=False) / "studies"
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None
    return folder / f"{name}.jsonl" if os.access(folder, os.W_OK) else None


class Checkpoint:
    """Finished cases by key. A key hashes the inputs and code version, so stale cases never match."""

    def __init__(self, path: Path, fresh: bool = False) -> None:
        self.path = path
        found = self._read()
        self.outcomes = {} if fresh else found
        self.rewrite()  # This drops a half-written last line, which would corrupt the next one appended.

    def save(self, key: str, outcome: Outcome) -> None:
        self.outcomes[key] = outcome
        with self._os_errors_as_input_errors():
            try:
                with open(self.path, "ab", opener=lambda p, flags: os.open(p, flags & ~os.O_CREAT)) as file:
                    file.write(_line(key, outcome).encode())
            except FileNotFoundError:  # Another run of the same study finished and deleted the file.
                self.rewrite()

    def rewrite(self) -> None:
        """Write the whole file with its cases sorted, so that equal studies leave identical files."""
        header = json.dumps({"kind": _KIND, "format_version": FORMAT_VERSION}) + "\n"
        write_text(
            self.path, header + "".join(_line(key, self.outcomes[key]) for key in sorted(self.outcomes))
        )

    def _read(self) -> dict[str, Outcome]:
        outcomes: dict[str, Outcome] = {}
        with self._os_errors_as_input_errors():
            if not self.path.is_file():
                return outcomes
            with self.path.open("rb") as file:
                if first := file.readline(1000):
                    self._check_header(first)
                for line in file:
                    with suppress(ValueError, KeyError, TypeError, RecursionError):
                        record = json.loads(line)
                        if record["check"] == _checksum(record["case"], record["outcome"]):
                            outcomes[record["case"]] = record["outcome"]
        return outcomes

    def _check_header(self, line: bytes) -> None:
        try:
            header = json.loads(line)
            version = header["format_version"] if header["kind"] == _KIND else None
        except (ValueError, KeyError, TypeError, RecursionError):
            version = None
        if not isinstance(version, int):
            raise InputError(f"{self.path}: this is not a study's saved cases. Move it, or write elsewhere.")
        if version > FORMAT_VERSION:
            raise InputError(
                f"{self.path}: format_version is {version}, which is newer than this rackfabric reads "
                f"({FORMAT_VERSION}). Upgrade rackfabric, or delete the file."
            )

    @contextmanager
    def _os_errors_as_input_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"{self.path}: cannot keep finished cases here: {error.strerror}.") from None


def _checksum(key: str, outcome: Outcome) -> str:
    return fingerprint(json.dumps([key, outcome]))[:8]


def _line(key: str, outcome: Outcome) -> str:
    return json.dumps({"case": key, "check": _checksum(key, outcome), "outcome": outcome}) + "\n"
