"""A case is one unit of work in a study. It carries all its inputs, and a hash of them identifies it."""

import json
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache, cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel

from rackfabric.base import __version__, progress
from rackfabric.base.errors import InputError, NoAnswerError
from rackfabric.base.files.text import FileCache
from rackfabric.base.files.write import json_text
from rackfabric.questions.run import prepare
from rackfabric.questions.scenario.jobs import read_workload_files
from rackfabric.questions.scenario.queue import read_queue_files
from rackfabric.questions.scenario.source import Scenario

_T = TypeVar("_T")
Outcome = dict[str, Any]  # plain JSON, whether it comes from this process, a worker or a checkpoint
OK, CANNOT_BUILD, NO_ANSWER = "ok", "cannot be built", "no answer"
DOES_NOT_FIT = "does not fit"  # the status of a sweep's row whose model is timed as if it did


@dataclass(frozen=True)
class ScenarioSnapshot:
    """A scenario together with the contents of the files it names, so that it can run on any machine.

    If the scenario or one of its files could not be read, `error` holds the message instead.
    """

    scenario: Scenario
    fingerprint: str
    error: str | None = None

    def scenario_or_raise(self) -> Scenario:
        if self.error is not None:
            raise InputError(self.error)
        return self.scenario


@dataclass(frozen=True)
class Case:
    """The call `work(snapshot, *arguments)`. `work` must be a module-level function, so that it pickles."""

    work: Callable[..., Outcome]
    snapshot: ScenarioSnapshot
    arguments: tuple[Any, ...] = ()

    @cached_property
    def key(self) -> str:
        return fingerprint((code_version(), self.work.__name__, self.snapshot.fingerprint, self.arguments))

    def run(self) -> Outcome:
        try:
            with progress.watched_by(None):
                found = {"status": OK, **self.work(self.snapshot, *self.arguments)}
        except (InputError, NoAnswerError) as error:
            found = failed(error)
        return dict(json.loads(json_text(found)))


@cache
def code_version() -> str:
    """Return the version plus a hash of the source code, which can change while the version stays."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return f"{__version__}+{sha256(b''.join(file.read_bytes() for file in files)).hexdigest()[:16]}"


def failed(error: InputError | NoAnswerError) -> Outcome:
    return {"status": CANNOT_BUILD if isinstance(error, InputError) else NO_ANSWER, "reason": str(error)}


@dataclass
class _CaseFiles(FileCache):
    """The files of one case, taken from the study's `shared_files`. Once that is None, no more are read."""

    shared_files: FileCache | None = None

    def get(self, key: Hashable, read: Callable[[Path], _T]) -> _T:
        if self.shared_files is not None:
            self.read[key] = self.shared_files.get(key, read)
        if key not in self.read:
            raise RuntimeError(f"{key} was not packed with its case")
        return super().get(key, read)


@dataclass
class SnapshotBuilder:
    """Makes the snapshots for all cases of a study, reading and hashing each file only once."""

    shared_files: FileCache
    _fingerprints: dict[Hashable, str] = field(default_factory=dict)

    def build(self, scenario: Scenario) -> ScenarioSnapshot:
        files = _CaseFiles(Path(), shared_files=self.shared_files)
        # The origin and the heading change no result, so a case does not depend on them.
        packed = Scenario(cluster=scenario.cluster, entries=scenario.entries, files=files)
        if hasattr(scenario.cluster.options.topology, "edges"):  # `fingerprint` cannot hash a networkx graph.
            packed = packed.with_cluster({"topology": scenario.topology()})
        try:
            _read_files(packed)
        except InputError as error:
            return ScenarioSnapshot(Scenario(), fingerprint(str(error)), str(error))
        files.shared_files = None
        for key in files.read.keys() - self._fingerprints.keys():
            self._fingerprints[key] = fingerprint(files.read[key])
        file_hashes = sorted(self._fingerprints[key] for key in files.read)
        return ScenarioSnapshot(packed, fingerprint((packed.written(), file_hashes)))


def _read_files(scenario: Scenario) -> None:
    """Check a scenario, and load every file that it names into its file cache."""
    scenario.check()
    for on_cluster in (scenario, *map(scenario.for_bench, scenario.benches)):
        on_cluster.topology()
        on_cluster.real_fabric()
    read_workload_files(scenario)
    if scenario.queue:
        read_queue_files(scenario)
    elif any(isinstance(step.traffic, str) for job in scenario.jobs for step in job.steps or ()):
        prepare(scenario)  # A traffic file can be read only once its job has been given its ranks.


def fingerprint(value: Any) -> str:
    """Return a digest that is the same for equal data in any process."""
    digest = sha256()
    for piece in _pieces(value):
        digest.update(b"%d:" % len(piece) + piece)
    return digest.hexdigest()[:32]


def _pieces(value: Any) -> Iterator[bytes]:
    """Yield the bytes to hash. Saved checkpoints hold checksums made from them, so they must not change."""
    if isinstance(value, BaseModel):
        value = dict(value)
    elif is_dataclass(value):
        value = {member.name: getattr(value, member.name) for member in fields(value)}
    elif isinstance(value, Path):
        value = str(value)
    elif hasattr(value, "tocoo"):
        value = [value.shape, *(getattr(value.tocoo(), part) for part in ("row", "col", "data"))]
    elif hasattr(value, "__array__") and np.ndim(value):
        value = np.asarray(value)
    elif callable(value):
        raise InputError(
            "a study cannot hold a function, since its cases are saved and run in other processes. "
            "Call `run` or `bench` for each case."
        )
    if isinstance(value, np.ndarray):
        yield f"array {value.dtype} {value.shape}".encode()
        yield value.tobytes()
    elif isinstance(value, Mapping | list | tuple):
        yield b"%d %s" % (len(value), b"keys" if isinstance(value, Mapping) else b"items")
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _pieces(item)
    else:
        yield ascii(value).encode()
