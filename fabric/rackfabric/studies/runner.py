"""Run a study's cases. Identical cases run once, and each is saved to a checkpoint as it finishes."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from platformdirs import user_cache_path

from rackfabric.base import limits, progress
from rackfabric.base.errors import InputError
from rackfabric.base.files.write import write_text
from rackfabric.studies.cases import Case, Outcome, fingerprint
from rackfabric.studies.workers import DaskWorkers, LocalWorkers

# More batches may follow, so a batch of cases fills only this share of the rest of the progress bar.
_SHARE_OF_THE_BAR = 0.7
_MANY_CASES = 10  # A smaller batch fills less, in proportion.
FORMAT_VERSION = 1
_KIND = "rackfabric cases"


class Runner:
    """Runs batches of cases, inside a `with` block. None of its options changes a result.

    `computed` counts the cases run, and `reused` those found in the checkpoint.
    """

    def __init__(
        self,
        workers: int | None = None,
        scheduler: str | None = None,
        checkpoint: str | Path | None = None,
        fresh: bool = False,
    ) -> None:
        if workers is not None and (type(workers) is not int or not 1 <= workers <= limits.MAX_WORKERS):
            raise InputError(f"workers is {workers!r}. Give a whole number from 1 to {limits.MAX_WORKERS:,}.")
        if workers is not None and scheduler is not None:
            raise InputError("give --workers for this machine or --scheduler for Dask, not both.")
        if scheduler is not None and not scheduler.strip():
            raise InputError("--scheduler needs an address, such as tcp://127.0.0.1:8786.")
        self._workers = LocalWorkers(workers) if scheduler is None else DaskWorkers(scheduler)
        try:
            self._checkpoint = None if checkpoint is None else Checkpoint(Path(checkpoint), fresh)
        except BaseException:
            self._workers.close()
            raise
        self._outcomes: dict[str, Outcome] = {}
        self.computed = self.reused = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._workers.close()
        if self._checkpoint and error_type is None:
            self._checkpoint.rewrite()

    def run(self, cases: Sequence[Case], activity: str) -> list[Outcome]:
        """Return the outcomes in the order of the cases."""
        new = {case.key: case for case in cases if case.key not in self._outcomes}
        saved = self._checkpoint.outcomes if self._checkpoint else {}
        todo = [case for key, case in new.items() if key not in saved]
        self._outcomes |= {key: saved[key] for key in new if key in saved}
        self.reused += len(new) - len(todo)
        with progress.stage(_SHARE_OF_THE_BAR * min(len(todo) / _MANY_CASES, 1)):
            for done, (case, outcome) in enumerate(self._workers.run(todo), len(new) - len(todo) + 1):
                self._outcomes[case.key] = outcome
                if self._checkpoint:
                    self._checkpoint.save(case.key, outcome)
                self.computed += 1
                progress.report(f"{activity}, {done:,} of {len(new):,}", done, len(new))
        return [self._outcomes[case.key] for case in cases]


def cache_file(name: str) -> Path | None:
    """Return the default checkpoint file, in the user's cache, or None if that cannot be written."""
    try:
        folder = user_cache_path("rackfabric", appauthor=False) / "studies"
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None
    return folder / f"{name}.jsonl" if os.access(folder, os.W_OK) else None


class Checkpoint:
    """Finished cases on disk: a header line, then a line of JSON for each, appended as it finishes.

    A case's key hashes its inputs and the code's version, so a stale case never matches.
    """

    def __init__(self, path: Path, fresh: bool) -> None:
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
