"""Where in a scenario a varied key goes."""

import re
from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import dataclass
from functools import cache
from typing import Any, get_args

from rackfabric.errors import InputError, unknown
from rackfabric.files.schema import Model, fold_key
from rackfabric.scenario.tables import STEP_KEYS, BenchTable, ClusterTable, JobTable, StepTable
from rackfabric.topology.presets import setting_key
from rackfabric.topology.settings import Settings

Place = tuple[str | int, ...]
_KINDS = ("collective", "compute", "traffic", "pattern")


@dataclass(frozen=True)
class Key:
    """A key of `[cluster]`, or else the `places` in the scenario that all take the value."""

    cluster: str | None = None
    places: tuple[Place, ...] = ()

    @property
    def word(self) -> str:
        return self.cluster or str(self.places[0][-1])

    def overlaps(self, other: "Key") -> bool:
        return self.cluster == other.cluster if self.cluster else bool(set(self.places) & set(other.places))


def tidied(table: Mapping[str, Any]) -> dict[str, Any]:
    """Return a scenario whose jobs, steps and benches are lists of tables with keys in one spelling."""

    def tidy(given: Any, lists: tuple[str, ...]) -> Any:
        if not isinstance(given, Mapping) or len(set(map(fold_key, given))) < len(given):
            return given  # The schema says what is wrong with it.
        own = {fold_key(key): value for key, value in given.items()}
        for key in own.keys() & lists:
            items = own[key] if isinstance(own[key], list | tuple) else [own[key]]
            own[key] = [tidy(item, ("steps",)) for item in items]
        return own | {kind: tidy(own[kind], ()) for kind in own.keys() & _inner_models(JobTable).keys()}

    return dict(tidy(table, ("job", "bench", "fault")))


def placed(table: Any, place: Place, value: Any) -> Any:
    """Return a copy of nested tables with one value set. All that is unchanged is shared."""
    changed = copy(table)
    changed[place[0]] = placed(_inner(table, place[0]), place[1:], value) if place[1:] else value
    return changed


def _inner(table: Any, key: str | int) -> Any:
    return table.get(key, {}) if isinstance(table, Mapping) else table[key]


def find_key(name: str, table: Mapping[str, Any]) -> Key:
    """Return where `name` goes in a tidied scenario."""
    setting = cluster_key(name)
    if setting in _cluster_keys() or setting.startswith("vpods."):
        return Key(cluster=setting)
    holders = list(_holders(table))
    word = fold_key(name.rpartition(".")[2])
    path = re.sub(r"\[(\d+)\]", r".\1", name.rpartition(".")[0].strip()).casefold()
    takers = [holder for holder in holders if word in holder.keys and path in holder.paths]
    # `ranks` and `repeat` are keys of a job and of its steps. Unless a step is named, the job is meant.
    outer = [holder for holder in takers if "steps" not in holder.place]
    jobs = {holder.place for holder in outer}
    takers = outer + [holder for holder in takers if "steps" in holder.place and holder.place[:2] not in jobs]
    if takers:
        return Key(places=tuple((*holder.place, word) for holder in takers))
    models: list[type[Model]] = [StepTable, *_inner_models(JobTable).values()]
    if not path and any(word in model.model_fields for model in models):
        raise InputError(f"no job, step or bench here takes `{word}`. Remove it, or add one that does.")
    own = [f"{holder.paths[1]}.{key}" if path else key for holder in holders for key in sorted(holder.keys)]
    own += [f"{start}.{word}" for holder in holders if word in holder.keys for start in holder.paths if start]
    raise unknown("key", name, dict.fromkeys(["racks", "topology", "seed", *_cluster_keys(), *own]))


def cluster_key(name: str) -> str:
    return setting_key(setting_key(name).removeprefix("cluster."))


@dataclass(frozen=True)
class _Holder:
    """A table that keys can go in, and the prefixes by which it can be named; the second is the clearest."""

    place: Place
    keys: frozenset[str]
    paths: tuple[str, ...]


def _holders(table: Mapping[str, Any]) -> Iterator[_Holder]:
    for number, job in _tables(table, "job"):
        paths = _paths("job", number, job.get("name", f"job{number}"))
        yield _Holder(("job", number), frozenset(JobTable.model_fields), ("", *paths))
        for kind, model in _inner_models(JobTable).items():
            if isinstance(job.get(kind), Mapping):
                inner = *(f"{path}.{kind}" for path in paths), *paths, kind
                yield _Holder(("job", number, kind), frozenset(model.model_fields), ("", *inner))
            elif not job.keys() & {
                "steps",
                *_inner_models(JobTable),
            }:  # The study says what kind of job it is.
                inner = *(f"{path}.{kind}" for path in paths), kind
                yield _Holder(("job", number, kind), frozenset(model.model_fields), inner)
        for index, step in _tables(job, "steps"):
            own = _paths("steps", index, step.get("name"))
            ends = [*own, *_paths("step", index, step.get("name")), str(step.get("name", index)).casefold()]
            inner = *(f"{path}.{end}" for path in paths for end in ends), *paths, *own
            yield _Holder(("job", number, "steps", index), _step_keys(step), ("", *inner))
    for number, bench in _tables(table, "bench"):
        keys = frozenset(BenchTable.model_fields) - {"cluster"}
        yield _Holder(("bench", number), keys, ("", *_paths("bench", number, bench.get("label"))))
    for number, fault in _tables(table, "fault"):
        keys = frozenset({"at", "repair", "reroute_delay"} | (fault.keys() & {"fail", "degrade", "to"}))
        yield _Holder(("fault", number), keys, ("", *_paths("fault", number, None)))


def _tables(table: Mapping[str, Any], key: str) -> list[tuple[int, Mapping[str, Any]]]:
    return [(number, item) for number, item in enumerate(table.get(key, ())) if isinstance(item, Mapping)]


def _paths(word: str, number: int, name: object) -> list[str]:
    return [f"{word}.{name}".casefold()] * (name is not None) + [f"{word}.{number}", word]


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
