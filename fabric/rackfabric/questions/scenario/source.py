"""`Scenario`: a scenario file, parsed once, which can be varied and sent to another process."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

from rackfabric.base.errors import InputError, located
from rackfabric.base.files import shipped
from rackfabric.base.files.schema import Model, fold_key, one_or_many, validate
from rackfabric.base.files.text import FileCache
from rackfabric.base.files.toml import read_toml
from rackfabric.base.units import quoted
from rackfabric.formats.fabrics import read_site
from rackfabric.formats.fabrics.site import Site
from rackfabric.jobs.tables import StepTable
from rackfabric.jobs.tasks import Totals
from rackfabric.questions.scenario.tables import (
    STUDY_TABLES,
    WORKLOAD_TABLES,
    BenchTable,
    ClusterSpec,
    FaultTable,
    Heading,
    JobTable,
    QueueTable,
    ScenarioFile,
)
from rackfabric.topology.cluster import Cluster, load_cluster
from rackfabric.topology.presets import Topology, each_once, read_topology
from rackfabric.workloads.queue.rates import QueueFailuresTable

ScenarioSource = str | Path | Mapping[str, Any]
ClusterChoice = Mapping[str, Any] | Cluster
KeyPath = tuple[str | int, ...]  # such as ("job", 0, "steps", 1, "size") or ("cluster", "scale_out.planes")
_Table = TypeVar("_Table", bound=Model)


@dataclass(frozen=True)
class Entry(Generic[_Table]):
    """One `[[job]]`, `[[bench]]` or `[[fault]]`, as `written` but with its keys in their standard spelling.

    It is validated on first use, because a study may leave out keys that its `[vary]` supplies. The cases of
    a study share the entries that they do not vary, so those are validated once.
    """

    schema: type[_Table]
    path: KeyPath
    written: Mapping[str, Any]

    @classmethod
    def of(cls, schema: type[_Table], path: KeyPath, table: Mapping[str, Any]) -> "Entry[_Table]":
        with located(f"{path[0]}[{path[1]}]"):
            return cls(schema, path, _respelled(table, schema))

    @cached_property
    def parsed(self) -> _Table:
        return validate(self.schema, self.written, "", self.path)

    def with_value(self, path: KeyPath, value: Any) -> "Entry[_Table]":
        written = _with_value(self.written, path, value)
        holds_tables = path[-1] in ("steps", *WORKLOAD_TABLES)
        return self.of(self.schema, self.path, written) if holds_tables else replace(self, written=written)


Entries = Mapping[str, Sequence[Entry[Any]]]  # under "job", "bench" and "fault", and those below
# A queue's two tables are entries too, so that a study can vary their keys.
QUEUE_TABLES: dict[str, type[Model]] = {"queue": QueueTable, "resilience": QueueFailuresTable}


@dataclass(frozen=True)
class Scenario:
    """A cluster, and what runs on it. `origin` names the file in messages.

    `study` has the tables `[vary]`, `[plan]` and `[resilience]` as they were written, for the package
    `studies` to parse.
    """

    origin: str = ""
    heading: Heading = field(default_factory=Heading)
    cluster: ClusterSpec = field(default_factory=ClusterSpec)
    entries: Entries = field(default_factory=dict)
    study: Mapping[str, Any] = field(default_factory=dict)
    files: FileCache = field(default_factory=FileCache)

    @property
    def name(self) -> str:
        return Path(self.origin).stem

    @property
    def jobs(self) -> list[JobTable]:
        return self._parsed("job")

    @property
    def benches(self) -> list[BenchTable]:
        return self._parsed("bench")

    @property
    def faults(self) -> list[FaultTable]:
        return self._parsed("fault")

    @property
    def queue(self) -> QueueTable | None:
        return next(iter(self._parsed("queue")), None)

    @property
    def failure_rates(self) -> QueueFailuresTable | None:
        """The `[resilience]` of a scenario with a queue."""
        return next(iter(self._parsed("resilience")), None)

    def _parsed(self, kind: str) -> list[Any]:
        with located(self.origin):
            return [entry.parsed for entry in self.entries.get(kind, ())]

    def check(self) -> None:
        """Raise InputError for any mistake that can be found without building the cluster."""
        faults, jobs, benches = self.faults, self.jobs, self.benches
        with located(self.origin):
            if self.queue and (benches or faults):
                raise InputError("a [queue] has no [[bench]] or [[fault]]. Give failures in [resilience].")
            if not jobs and not benches and not self.queue:
                raise InputError(
                    "there is nothing to run. Add a [[job]] or a [[bench]]; `rackfabric init` writes an "
                    "example."
                )
            if faults and not jobs:
                raise InputError(
                    "a [[fault]] acts on jobs, and there is none. For a [[bench]], use `fail` in [cluster]."
                )
            Totals().add(steps=sum(job.repeat * step.repeat for job in jobs for step in job.steps or ()))

    def written(self) -> dict[str, Any]:
        """Return the tables of a file that says the same. `read_scenario` reads them back."""
        heading = self.heading.model_dump(exclude_defaults=True)
        listed = {
            kind: entries[0].written if kind in QUEUE_TABLES else [entry.written for entry in entries]
            for kind, entries in self.entries.items()
            if entries
        }
        return {**heading, "cluster": self.cluster.written(), **listed, **self.study}

    def with_value(self, path: KeyPath, value: Any) -> "Scenario":
        """Return the scenario with one value set, as it would be written in a file.

        Only the table that holds the value is validated again. Outside `[cluster]`, None removes the key.
        """
        kind, key, *inner_path = path
        if kind == "cluster":
            return self.with_cluster({str(key): value})
        entries = list(self.entries[str(kind)])
        with located(self.origin):
            entries[int(key)] = entries[int(key)].with_value(tuple(inner_path), value)
        return replace(self, entries={**self.entries, str(kind): entries})

    def with_cluster(self, changes: ClusterChoice | None) -> "Scenario":
        """Return the scenario with keys of `[cluster]` changed. Faults add to those already there.

        A `Cluster` takes the place of all that describes the hardware, the faults included.
        """
        if isinstance(changes, Cluster):
            return replace(self, cluster=self.cluster.with_hardware_of(changes))
        return replace(self, cluster=self.cluster.changed_by(self.parse_changes(changes)))

    def parse_changes(self, changes: Mapping[str, Any] | None) -> ClusterSpec:
        with located(self.origin):
            if not isinstance(changes, Mapping | None):
                raise InputError(f"cluster must be a Cluster or a dict of changes, not {quoted(changes)}.")
            with located("cluster"):
                return ClusterSpec.parse(changes or {})

    def without_settings(self, keys: Iterable[str]) -> "Scenario":
        """Return the scenario with these settings left to the topology."""
        dropped = set(keys)
        settings = {key: value for key, value in self.cluster.settings.items() if key not in dropped}
        return replace(self, cluster=replace(self.cluster, settings=settings))

    def with_heading(self, **keys: Any) -> "Scenario":
        return replace(self, heading=self.heading.model_copy(update=keys))

    def marked_as_changed(self, changes: ClusterChoice | None) -> "Scenario":
        """Name the cluster's changes in the title, and drop the finding, which may no longer hold."""
        if not changes:
            return self
        if isinstance(changes, Cluster):
            words = "another cluster"
        else:
            words = ", ".join(
                f"{key}={value}" if isinstance(value, str | int | float) else key
                for key, value in self.parse_changes(changes).written().items()
            )
        title = f"{self.heading.title} (changed: {words})" if self.heading.title else ""
        return self.with_heading(title=title, finding="")

    def for_bench(self, bench: BenchTable) -> "Scenario":
        """Return the scenario on the cluster that one of its benches runs on."""
        return replace(self, cluster=self.cluster.changed_by(bench.cluster)) if bench.cluster else self

    def bench_cluster_keys(self) -> list[str]:
        """Return the keys that benches set in a `cluster` of their own. The benches need not be complete."""
        keys: list[str] = []
        for number, bench in enumerate(self.entries.get("bench", ())):
            with located(self.origin), located(f"bench[{number}].cluster"):
                keys += ClusterSpec.parse(bench.written.get("cluster") or {}).written()
        return keys

    def topology(self) -> Topology:
        given = self.cluster.options.topology
        if not isinstance(given, str | Path):
            return read_topology(given)
        return self.files.get(("topology", str(given)), lambda base: read_topology(given, base))

    def real_fabric(self) -> Site | None:
        if (given := self.cluster.options.fabric) is None:
            return None
        return self.files.get(("fabric", str(given)), lambda base: read_site(shipped.resolve(given, base)))

    def build_cluster(self) -> Cluster:
        options = self.cluster.options
        with located("cluster"):
            return load_cluster(
                self.topology(),
                fabric=self.real_fabric(),  # type: ignore[arg-type]
                settings=self.cluster.settings,
                fail=options.fail,
                degrade=options.degrade,
                ideal=options.ideal,
                seed=options.seed,
            )


def read_scenario(source: ScenarioSource) -> Scenario:
    """Read a shipped scenario's name, a TOML file, or the same tables as a dict."""
    if isinstance(source, Mapping):
        origin, folder, tables = "scenario", Path(), dict(source)
    else:
        path = shipped.find("scenarios", source)
        origin = path.stem if path.parent == shipped.folder("scenarios") else str(path)
        folder, tables = path.parent, read_toml(path)
    file = validate(ScenarioFile, tables, origin)
    schemas: dict[str, type[Model]] = {"job": JobTable, "bench": BenchTable, "fault": FaultTable}
    with located(origin):
        entries = {
            kind: [Entry.of(schema, (kind, number), table) for number, table in enumerate(listed)]
            for kind, schema in schemas.items()
            if (listed := getattr(file, kind))
        }
        with located("cluster"):
            if isinstance(file.cluster, Cluster):
                cluster = ClusterSpec().with_hardware_of(file.cluster)
            else:
                cluster = ClusterSpec.parse(file.cluster)
    scenario_storage = {f"storage.{key}": value for key, value in (file.storage or {}).items()}
    heading = Heading.model_construct(**{key: getattr(file, key) for key in Heading.model_fields})
    study = {key: getattr(file, key) for key in STUDY_TABLES if key in file.model_fields_set}
    for kind, schema in QUEUE_TABLES.items() if file.queue is not None else ():
        if (table := getattr(file, kind)) is not None:
            entries[kind] = [Entry(schema, (kind,), _respelled(table, schema))]
            study.pop(kind, None)
    scenario = Scenario(origin, heading, cluster, entries, study, FileCache(folder))
    if twice := scenario_storage.keys() & cluster.settings.keys():
        raise InputError(f"{origin}: {min(twice)} is in [storage] and in [cluster]. Give it once.")
    return scenario.with_cluster(scenario_storage)


def _respelled(table: Any, schema: type[Model]) -> Any:
    """Return a table with its known keys in their standard spelling, and a job's steps in a list."""
    if not isinstance(table, Mapping):
        return table  # Validation reports this mistake, with its place.
    known = schema.model_fields
    respelled = each_once(
        (key if key in known or fold_key(key) not in known else fold_key(key), value)
        for key, value in table.items()
    )
    if schema is JobTable:
        if respelled.get("steps") is not None:
            respelled["steps"] = [_respelled(step, StepTable) for step in one_or_many(respelled["steps"])]
        for kind in respelled.keys() & WORKLOAD_TABLES.keys():
            respelled[kind] = _respelled(respelled[kind], WORKLOAD_TABLES[kind])
    return respelled


def _with_value(table: Any, path: KeyPath, value: Any) -> Any:
    """Return a copy of nested tables and lists with one value set. Unchanged parts are shared."""
    key, changed = path[0], copy(table)
    fits = isinstance(table, list) and key < len(table) if isinstance(key, int) else isinstance(table, dict)
    if not fits:
        raise InputError(
            f"`{path[-1]}` cannot be set, because another varied key replaces the table that held it. "
            "Vary the two together, as one list of tables."
        )
    if len(path) > 1:
        inner = table[key] if isinstance(key, int) else table.get(key, {})
        changed[key] = _with_value(inner, path[1:], value)
    elif value is None:
        changed.pop(key, None)
    else:
        changed[key] = value
    return changed
