"""A case: one piece of a study's work, which carries all its inputs and is known by their fingerprint."""

import json
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache, cached_property, partial
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel

from rackfabric import progress
from rackfabric.errors import InputError, NoAnswerError
from rackfabric.files.write import json_text
from rackfabric.llm.models import read_model
from rackfabric.questions.run import prepare
from rackfabric.scenario.source import FileCache, Scenario, cluster_options
from rackfabric.scenario.tables import ScenarioTable
from rackfabric.topology.presets import read_topology
from rackfabric.version import __version__

_T = TypeVar("_T")
Outcome = dict[str, Any]  # plain JSON, whether it comes from this process, a worker or a checkpoint
OK, UNBUILT, NO_ANSWER = "ok", "cannot be built", "no answer"


@dataclass(frozen=True)
class Packed:
    """A plain scenario with the contents of its files, or else the error that reading them gave."""

    scenario: Scenario
    fingerprint: str
    error: str | None = None

    def opened(self) -> Scenario:
        if self.error is not None:
            raise InputError(self.error)
        return self.scenario


@dataclass(frozen=True)
class Case:
    """`work(packed, *arguments)`. The work is a module's own function, so that it pickles by name."""

    work: Callable[..., Outcome]
    packed: Packed
    arguments: tuple[Any, ...] = ()

    @cached_property
    def key(self) -> str:
        return fingerprint((code_version(), self.work.__name__, self.packed.fingerprint, self.arguments))

    def run(self) -> Outcome:
        try:
            with progress.watched_by(None):
                found = {"status": OK, **self.work(self.packed, *self.arguments)}
        except (InputError, NoAnswerError) as error:
            found = failed(error)
        return dict(json.loads(json_text(found)))


@cache
def code_version() -> str:
    """Return the version with a digest of the source, which in a checkout changes without it."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return f"{__version__}+{sha256(b''.join(file.read_bytes() for file in files)).hexdigest()[:16]}"


def failed(error: InputError | NoAnswerError) -> Outcome:
    return {"status": UNBUILT if isinstance(error, InputError) else NO_ANSWER, "reason": str(error)}


@dataclass
class _CaseFiles(FileCache):
    """Holds the files of one case. Once it has no `library` to draw on, it reads no file at all."""

    library: FileCache | None = None

    def get(self, key: Hashable, read: Callable[[Path], _T]) -> _T:
        if self.library is not None:
            self.read[key] = self.library.get(key, read)
        if key not in self.read:
            raise RuntimeError(f"{key} was not packed with its case")
        return super().get(key, read)


@dataclass
class Packer:
    """Packs the cases of a study, reading and hashing each file once."""

    library: FileCache
    _fingerprints: dict[Hashable, str] = field(default_factory=dict)

    def pack(self, scenario: Scenario) -> Packed:
        files = _CaseFiles(Path(), library=self.library)
        table = {key: value for key, value in scenario.table.items() if key not in _NOT_SIMULATED}
        if hasattr(graph := table.get("cluster", {}).get("topology"), "edges"):
            table["cluster"] = {**table["cluster"], "topology": read_topology(graph)}
        plain = Scenario("", table, {}, files)
        try:
            _read_files(plain, plain.checked())
        except InputError as error:
            return Packed(Scenario("", {}, {}, FileCache(Path())), fingerprint(str(error)), str(error))
        files.library = None
        for key in files.read.keys() - self._fingerprints.keys():
            self._fingerprints[key] = fingerprint(files.read[key])
        return Packed(plain, fingerprint((table, sorted(self._fingerprints[key] for key in files.read))))


_NOT_SIMULATED = ("title", "finding", "plots", "prices")


def _read_files(scenario: Scenario, table: ScenarioTable) -> None:
    files = scenario.files
    for cluster in (table.cluster, *({**table.cluster, **bench.cluster} for bench in table.bench)):
        files.topology(cluster_options(cluster).topology)
    for job in table.job:
        if llm := job.train or job.serve:
            files.get(("model", llm.model), partial(read_model, llm.model))
    if any(step.traffic is not None for job in table.job for step in job.steps or ()):
        prepare(scenario)  # How a traffic file reads depends on the ranks that its job is given.


def fingerprint(value: Any) -> str:
    """Return a digest that is the same for equal data in any process."""
    digest = sha256()
    for piece in _pieces(value):
        digest.update(b"%d:" % len(piece) + piece)
    return digest.hexdigest()[:32]


def _pieces(value: Any) -> Iterator[bytes]:
    if isinstance(value, BaseModel):
        value = dict(value)
    elif is_dataclass(value):
        value = {own.name: getattr(value, own.name) for own in fields(value)}
    if isinstance(value, np.ndarray):
        yield f"array {value.dtype} {value.shape}".encode()
        yield value.tobytes()
    elif isinstance(value, Mapping | list | tuple):
        yield b"%d %s" % (len(value), b"keys" if isinstance(value, Mapping) else b"items")
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _pieces(item)
    else:
        yield ascii(value).encode()
