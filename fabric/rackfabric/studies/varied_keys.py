"""What a name in `[vary]` refers to: a setting, or a key of jobs, steps, benches or faults."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, get_args

from rackfabric.base.errors import InputError, unknown
from rackfabric.base.files.schema import Model, fold_key
from rackfabric.jobs.tables import KEYS_OF_STEP_KIND, STEP_KIND_KEYS, StepTable
from rackfabric.questions.scenario.source import QUEUE_TABLES, KeyPath, Scenario
from rackfabric.questions.scenario.tables import WORKLOAD_TABLES, BenchTable, ClusterTable, JobTable
from rackfabric.topology.presets import setting_key
from rackfabric.topology.settings import Settings


@dataclass(frozen=True)
class VariedKey:
    """What a name in `[vary]` sets: one key of `[cluster]`, or a key of jobs, steps, benches or faults."""

    paths: tuple[KeyPath, ...]

    @property
    def word(self) -> str:
        """The key's own name, without the table that holds it."""
        return str(self.paths[0][-1])

    @property
    def cluster(self) -> str | None:
        """The key of `[cluster]`, if this is one."""
        return self.word if self.paths[0][0] == "cluster" else None

    @property
    def is_of_several_kinds(self) -> bool:
        """Whether it is a key such as `ep`, of a job that other varied keys make train or serve."""
        tables = [path[:2] for path in self.paths if len(path) > 3 and path[2] in WORKLOAD_TABLES]
        return len(set(tables)) < len(tables)

    def paths_in(self, scenario: Scenario) -> list[KeyPath]:
        """Return the paths to set. A key of several kinds goes only to the kind that its job has."""
        if not self.is_of_several_kinds:
            return list(self.paths)
        jobs = scenario.entries["job"]
        paths = [path for path in self.paths if path[0] != "job" or path[2] in jobs[int(path[1])].written]
        if not paths:
            raise InputError(f"`{self.word}` varies, but in some cases no job trains or serves. Remove it.")
        return paths


def find_key(name: str, scenario: Scenario) -> VariedKey:
    """Return the values of a scenario that a name in `[vary]` refers to."""
    setting = setting_key(setting_key(name).removeprefix("cluster."))
    if setting in cluster_keys() or setting.startswith("vpods."):
        return VariedKey((("cluster", setting),))
    prefix, _, word = name.rpartition(".")
    prefix, word = re.sub(r"\[(\d+)\]", r".\1", prefix.strip()).casefold(), fold_key(word)
    sections = list(_sections(scenario))
    matches = [section for section in sections if word in section.keys and prefix in section.prefixes]
    # `placement` and `trace` are keys of a queue, and of the jobs that are its templates.
    matches = [section for section in matches if section.path[0] == "queue"] or matches
    # `ranks` and `repeat` are keys of a job and of its steps. Unless a step is named, the job is meant.
    outer = [section.path for section in matches if "steps" not in section.path]
    steps = [section.path for section in matches if "steps" in section.path and section.path[:2] not in outer]
    if outer or steps:
        return VariedKey(tuple((*path, word) for path in outer + steps))
    schemas: list[type[Model]] = [StepTable, *WORKLOAD_TABLES.values()]
    if not prefix and any(word in schema.model_fields for schema in schemas):
        raise InputError(f"no job, step or bench here takes `{word}`. Remove it, or add one that does.")
    names = ["racks", "topology", "seed", *cluster_keys()]
    for section in sections:
        names += [f"{section.prefixes[1]}.{key}" if prefix else key for key in sorted(section.keys)]
    for section in sections:
        names += [f"{start}.{word}" for start in section.prefixes if start and word in section.keys]
    raise unknown("key", name, dict.fromkeys(names))


class _Section(NamedTuple):
    """A job, step, bench or fault table whose `keys` can be varied.

    `prefixes` are the ways in which a user may name it. Error messages suggest `prefixes[1]`, the clearest.
    """

    path: KeyPath
    keys: frozenset[str]
    prefixes: tuple[str, ...]


def _sections(scenario: Scenario) -> Iterator[_Section]:
    for kind, schema in QUEUE_TABLES.items():
        if kind in scenario.entries:
            yield _Section((kind, 0), frozenset(schema.model_fields), ("", kind))
    for number, job in enumerate(scenario.entries.get("job", ())):
        yield from _job_sections(number, job.written)
    for number, bench in enumerate(scenario.entries.get("bench", ())):
        keys = frozenset(BenchTable.model_fields) - {"cluster"}
        yield _Section(bench.path, keys, ("", *_prefixes("bench", number, bench.written.get("label"))))
    for number, fault in enumerate(scenario.entries.get("fault", ())):
        keys = frozenset({"at", "repair", "reroute_delay"} | (fault.written.keys() & {"fail", "degrade"}))
        yield _Section(fault.path, keys, ("", *_prefixes("fault", number, None)))


def _job_sections(number: int, job: Mapping[str, Any]) -> Iterator[_Section]:
    of_job = _prefixes("job", number, job.get("name", f"job{number}"))
    yield _Section(("job", number), frozenset(JobTable.model_fields), ("", *of_job))
    for kind, schema in WORKLOAD_TABLES.items():
        path, keys = ("job", number, kind), frozenset(schema.model_fields)
        in_job = [f"{prefix}.{kind}" for prefix in of_job]
        if isinstance(job.get(kind), Mapping):
            yield _Section(path, keys, ("", *in_job, *of_job, kind))
        elif not job.keys() & {"steps", *WORKLOAD_TABLES}:
            # The job has no kind of its own, so the varied keys may give it one.
            yield _Section(path, keys, ("", *in_job, kind))
    for index, step in enumerate(job.get("steps") or ()):
        if isinstance(step, Mapping):
            name = step.get("name")
            of_step = _prefixes("steps", index, name)
            endings = [*of_step, *_prefixes("step", index, name), str(step.get("name", index)).casefold()]
            in_job = [f"{prefix}.{ending}" for prefix in of_job for ending in endings]
            yield _Section(
                ("job", number, "steps", index), _step_keys(step), ("", *in_job, *of_job, *of_step)
            )


def _prefixes(kind: str, number: int, name: object) -> list[str]:
    """Return the ways to name a table of some kind: by its name, by its number, or with all its kind."""
    prefixes = [f"{kind}.{number}", kind]
    return prefixes if name is None else [f"{kind}.{name}".casefold(), *prefixes]


def _step_keys(step: Mapping[str, Any]) -> frozenset[str]:
    """Return the keys that a step of this kind may have, or all keys if the step has no kind yet."""
    kind_key = next((key for key in STEP_KIND_KEYS if key in step), None)
    if kind_key is None:
        return frozenset(StepTable.model_fields)
    kind = fold_key(step[kind_key]).replace("_", "-")
    keys = KEYS_OF_STEP_KIND.get(kind) or KEYS_OF_STEP_KIND.get(kind_key, KEYS_OF_STEP_KIND["collective"])
    return frozenset(keys.needed | keys.optional | {kind_key, "after", "repeat", "late"})


@cache
def cluster_keys() -> tuple[str, ...]:
    """Return every key of `[cluster]`. Those that are most often varied come first, for error messages."""
    settings = sorted(_dotted_keys(Settings), key=lambda key: not key.startswith(("scale_out", "routing")))
    return (*(key for key in settings if key != "vpods"), *ClusterTable.model_fields)


def _dotted_keys(schema: type[Model]) -> Iterator[str]:
    for name, field in schema.model_fields.items():
        types = (field.annotation, *get_args(field.annotation))
        if inner := next((one for one in types if isinstance(one, type) and issubclass(one, Model)), None):
            yield from (f"{name}.{key}" for key in _dotted_keys(inner))
        else:
            yield name
