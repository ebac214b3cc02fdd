"""Work out which value in a scenario a name in `[vary]` refers to."""

import re
from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import dataclass
from functools import cache
from typing import Any, get_args

from rackfabric.base.errors import InputError, unknown
from rackfabric.base.files.schema import Model, fold_key
from rackfabric.jobs.tables import STEP_KEYS, StepTable
from rackfabric.questions.scenario.tables import BenchTable, ClusterTable, JobTable
from rackfabric.topology.presets import setting_key
from rackfabric.topology.settings import Settings

KeyPath = tuple[str | int, ...]
_KINDS = ("collective", "compute", "traffic", "pattern")


@dataclass(frozen=True)
class Key:
    """What a varied name sets: either one key of `[cluster]`, or the values at all the paths in `places`."""

    cluster: str | None = None
    places: tuple[KeyPath, ...] = ()

    @property
    def word(self) -> str:
        """The key's own name, without the job, step or bench that holds it."""
        return self.cluster or str(self.places[0][-1])

    def overlaps(self, other: "Key") -> bool:
        return self.cluster == other.cluster if self.cluster else bool(set(self.places) & set(other.places))


def normalize_scenario(table: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy in which keys have their standard spelling, and jobs, steps and benches are lists."""

    def normalize(given: Any, lists: tuple[str, ...]) -> Any:
        if not isinstance(given, Mapping) or len(set(map(fold_key, given))) < len(given):
            return given  # Schema validation reports this mistake later.
        own = {fold_key(key): value for key, value in given.items()}
        for key in own.keys() & lists:
            items = own[key] if isinstance(own[key], list | tuple) else [own[key]]
            own[key] = [normalize(item, ("steps",)) for item in items]
        return own | {kind: normalize(own[kind], ()) for kind in own.keys() & _inner_models(JobTable).keys()}

    return dict(normalize(table, ("job", "bench", "fault")))


def with_value_at(table: Any, place: KeyPath, value: Any) -> Any:
    """Return a copy of nested tables with one value set. Unchanged parts are shared with the original."""
    changed = copy(table)
    changed[place[0]] = with_value_at(_inner(table, place[0]), place[1:], value) if place[1:] else value
    return changed


def _inner(table: Any, key: str | int) -> Any:
    return table.get(key, {}) if isinstance(table, Mapping) else table[key]


def find_key(name: str, table: Mapping[str, Any]) -> Key:
    """Return what `name` refers to in a scenario that has been through `normalize_scenario`."""
    setting = cluster_key(name)
    if setting in _cluster_keys() or setting.startswith("vpods."):
        return Key(cluster=setting)
    sections = list(_sections(table))
    word = fold_key(name.rpartition(".")[2])
    path = re.sub(r"\[(\d+)\]", r".\1", name.rpartition(".")[0].strip()).casefold()
    matches = [section for section in sections if word in section.keys and path in section.paths]
    # `ranks` and `repeat` are keys of a job and of its steps. Unless a step is named, the job is meant.
    outer = [section for section in matches if "steps" not in section.place]
    jobs = {section.place for section in outer}
    steps = [section for section in matches if "steps" in section.place and section.place[:2] not in jobs]
    if outer or steps:
        return Key(places=tuple((*section.place, word) for section in outer + steps))
    models: list[type[Model]] = [StepTable, *_inner_models(JobTable).values()]
    if not path and any(word in model.model_fields for model in models):
        raise InputError(f"no job, step or bench here takes `{word}`. Remove it, or add one that does.")
    own = [f"{s.paths[1]}.{key}" if path else key for s in sections for key in sorted(s.keys)]
    own += [f"{start}.{word}" for s in sections if word in s.keys for start in s.paths if start]
    raise unknown("key", name, dict.fromkeys(["racks", "topology", "seed", *_cluster_keys(), *own]))


def cluster_key(name: str) -> str:
    return setting_key(setting_key(name).removeprefix("cluster."))


@dataclass(frozen=True)
class _Section:
    """A job, step, bench or fault table whose `keys` can be varied.

    `paths` are the prefixes by which a user may name it. Error messages suggest `paths[1]`, the clearest.
    """

    place: KeyPath
    keys: frozenset[str]
    paths: tuple[str, ...]


def _sections(table: Mapping[str, Any]) -> Iterator[_Section]:
    for number, job in _tables(table, "job"):
        paths = _paths("job", number, job.get("name", f"job{number}"))
        yield _Section(("job", number), frozenset(JobTable.model_fields), ("", *paths))
        for kind, model in _inner_models(JobTable).items():
            if isinstance(job.get(kind), Mapping):
                inner = *(f"{path}.{kind}" for path in paths), *paths, kind
                yield _Section(("job", number, kind), frozenset(model.model_fields), ("", *inner))
            elif not job.keys() & {"steps", *_inner_models(JobTable)}:
                # The job has no kind of its own, so the varied keys may give it one.
                inner = *(f"{path}.{kind}" for path in paths), kind
                yield _Section(("job", number, kind), frozenset(model.model_fields), inner)
        for index, step in _tables(job, "steps"):
            own = _paths("steps", index, step.get("name"))
            ends = [*own, *_paths("step", index, step.get("name")), str(step.get("name", index)).casefold()]
            inner = *(f"{path}.{end}" for path in paths for end in ends), *paths, *own
            yield _Section(("job", number, "steps", index), _step_keys(step), ("", *inner))
    for number, bench in _tables(table, "bench"):
        keys = frozenset(BenchTable.model_fields) - {"cluster"}
        yield _Section(("bench", number), keys, ("", *_paths("bench", number, bench.get("label"))))
    for number, fault in _tables(table, "fault"):
        keys = frozenset({"at", "repair", "reroute_delay"} | (fault.keys() & {"fail", "degrade", "to"}))
        yield _Section(("fault", number), keys, ("", *_paths("fault", number, None)))


def _tables(table: Mapping[str, Any], key: str) -> list[tuple[int, Mapping[str, Any]]]:
    return [(number, item) for number, item in enumerate(table.get(key, ())) if isinstance(item, Mapping)]


def _paths(word: str, number: int, name: object) -> list[str]:
    paths = [f"{word}.{number}", word]
    return paths if name is None else [f"{word}.{name}".casefold(), *paths]


def _step_keys(step: Mapping[str, Any]) -> frozenset[str]:
    given = [kind for kind in _KINDS if kind in step]
    if not given:
        return frozenset(StepTable.model_fields)
    named = fold_key(step[given[0]]).replace("_", "-")
    needed, allowed = STEP_KEYS.get(named) or STEP_KEYS.get(given[0], STEP_KEYS["collective"])
    return frozenset(needed | allowed | {given[0], "after", "repeat", "late"})


@cache
def _inner_models(model: type[Model]) -> dict[str, type[Model]]:
    return {
        name: inner
        for name, field in model.model_fields.items()
        for inner in (field.annotation, *get_args(field.annotation))
        if isinstance(inner, type) and issubclass(inner, Model)
    }


@cache
def _cluster_keys() -> tuple[str, ...]:
    def dotted(model: type[Model]) -> Iterator[str]:
        inner = _inner_models(model)
        for name in model.model_fields:
            yield from (f"{name}.{key}" for key in dotted(inner[name])) if name in inner else [name]

    settings = sorted(dotted(Settings), key=lambda key: not key.startswith(("scale_out", "routing")))
    return (*(key for key in settings if key != "vpods"), *ClusterTable.model_fields)
