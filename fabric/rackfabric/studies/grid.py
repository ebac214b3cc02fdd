"""A study's `[vary]` table: the keys that its names mean, its axes, and the scenario at each point."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, time
from functools import cache
from itertools import combinations, product
from math import prod
from typing import Any, NamedTuple, get_args

from rackfabric.base import limits
from rackfabric.base.errors import InputError, choose, located, unknown
from rackfabric.base.files.schema import Model, fold_key
from rackfabric.base.units import format_size, parse_numbers, parse_size, parse_sizes, quoted
from rackfabric.jobs.tables import KEYS_OF_STEP_KIND, STEP_KIND_KEYS, StepTable
from rackfabric.questions.scenario.queue import with_recorded_cluster
from rackfabric.questions.scenario.source import QUEUE_TABLES, ClusterChoice, KeyPath, Scenario
from rackfabric.questions.scenario.tables import WORKLOAD_TABLES, BenchTable, ClusterTable, JobTable
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.presets import setting_key
from rackfabric.topology.settings import Settings
from rackfabric.topology.unused_settings import settings_unused_with

_EXAMPLE = '"scale_out.nics_per_gpu" = [1, 2, 3]'
_KEYS_THAT_TAKE_A_TABLE = ("degrade", "late", "groups")
_OTHER_SIZE_KEY = {"size": "sizes", "sizes": "size"}  # A bench may have only one of the two.
# Keys that a buyer does not choose. A design must meet its targets at every value of these. If they were
# treated as design choices, the smallest job or the luckiest seed would always win.
_CONDITION_KEYS = {
    *("seed", "fail", "degrade", "ideal", "sharing", "tolerance", "at", "repair"),
    *("size", "sizes", "collective", "pattern", "traffic", "compute", "steps", "repeat", "late", "start"),
    *("model", "tokens", "hidden", "experts", "top_k", "skew", "seq_len", "context"),
    *("ranks", "global_batch", "bytes_per_value", "domain_limit", "reroute_delay"),
    *("trace", "load", "duration", "failures"),
}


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


@dataclass(frozen=True, eq=False)
class Choice:
    """One value of an axis.

    `shown` is how it appears in result rows. `sets` maps each name that the user wrote to the key which that
    name means and the value to give it. A group with `plot = false` is left out of a sweep's charts.
    """

    shown: Any
    sets: Mapping[str, tuple[VariedKey, Any]]
    is_plotted: bool = True

    @property
    def changes_entries(self) -> bool:
        """Whether it sets a key of a job, bench or fault."""
        return not all(key.cluster for key, _ in self.sets.values())


@dataclass(frozen=True, eq=False)
class GridAxis:
    """One dimension of the grid: a single varied key, or a named group of keys that vary together.

    `heading` is what a reader sees, if that does not follow from the `name`.
    """

    name: str
    choices: Sequence[Choice]
    heading: str = ""

    @property
    def keys(self) -> list[VariedKey]:
        return list(dict.fromkeys(key for key, _ in assignments(self.choices)))

    @property
    def paths(self) -> set[KeyPath]:
        return {path for key in self.keys for path in key.paths}

    @property
    def is_group(self) -> bool:
        """Whether the name is the user's own, for keys that vary together."""
        return self.name not in self.choices[0].sets

    @property
    def is_seed(self) -> bool:
        return [key.cluster for key in self.keys] == ["seed"]

    @property
    def is_condition(self) -> bool:
        """Whether it varies the workload or the faults, and nothing of the cluster that is bought."""
        choices = [key for key in self.keys if key.word not in _CONDITION_KEYS]
        return len(choices) < len(self.keys) and not any(key.cluster for key in choices)


Point = Mapping[GridAxis, Choice]


def read_axes(scenario: Scenario) -> list[GridAxis]:
    vary, set_by_benches = scenario.study.get("vary", {}), scenario.bench_cluster_keys()
    with located(scenario.origin), located("vary"):
        if not isinstance(vary, Mapping):
            raise InputError(f"this must be a table, written [vary], with lines such as {_EXAMPLE}.")
        axes = [_read_axis(name, values, scenario) for name, values in _flatten_keys(vary)]
        for first, second in combinations(axes, 2):
            if first.paths & second.paths:
                raise InputError(f"{first.name} and {second.name} vary the same thing. Keep one.")
        for key in set_by_benches:
            if key in varied_settings(axes):
                raise InputError(f"a bench sets {key} in its own `cluster`, so it would not vary. Keep one.")
        check_case_count(prod(len(axis.choices) for axis in axes))
    return axes


def varied_settings(axes: Iterable[GridAxis]) -> list[str]:
    """Return the keys of `[cluster]` that these axes vary."""
    return [key.cluster for axis in axes for key in axis.keys if key.cluster]


def check_case_count(cases: int) -> None:
    if cases > limits.MAX_CASES:
        raise InputError(
            f"this makes {cases:,} cases, over the limit of {limits.MAX_CASES:,}. Split the study."
        )


def cluster_axis(name: str, choices: Mapping[Any, Mapping[str, Any]]) -> GridAxis:
    """Return an axis that a study adds itself, from the keys of `[cluster]` that each choice sets."""
    listed = [
        Choice(shown, {key: (VariedKey((("cluster", key),)), value) for key, value in sets.items()})
        for shown, sets in choices.items()
    ]
    return GridAxis(name, listed)


def _flatten_keys(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (dotted name, value) pairs. This undoes TOML's reading of a dotted key as nested tables."""
    for name, value in table.items():
        if isinstance(value, Mapping) and value and fold_key(name) not in _KEYS_THAT_TAKE_A_TABLE:
            yield from _flatten_keys(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _read_axis(name: str, values: Any, scenario: Scenario) -> GridAxis:
    listed = list(values) if isinstance(values, Iterable) and not isinstance(values, str | Mapping) else None
    are_tables = listed and all(isinstance(value, Mapping) for value in listed)
    if listed and are_tables and fold_key(name.rpartition(".")[2]) not in _KEYS_THAT_TAKE_A_TABLE:
        with located(name):
            choices = [_group_choice(value, scenario) for value in listed]
    else:
        key = _find_key(name, scenario)
        with located(name):
            listed = _expand_range(key, values) if listed is None else listed
            plain = [value.item() if hasattr(value, "item") else value for value in listed]
            choices = [Choice(_as_cell(value, n), {name: (key, value)}) for n, value in enumerate(plain)]
    seen = set()
    for choice in choices:
        if repr(choice.shown) in seen:
            raise InputError(f"{name}: {quoted(choice.shown)} is listed twice. List each value once.")
        seen.add(repr(choice.shown))
    if not choices:
        raise InputError(f"{name}: the list is empty. Give it a value or more.")
    return GridAxis(name, choices)


def _expand_range(key: VariedKey, value: Any) -> list[Any]:
    """Return the values of a range such as "1MiB:1GiB" or "16-64:16"."""
    if isinstance(value, str) and key.word == "size":
        sizes = [(size, format_size(size)) for size in parse_sizes(value)]
        # A size that its short form would round is given in bytes.
        return [short if parse_size(short) == size else round(size) for size, short in sizes]
    if isinstance(value, str) and key.word in ("racks", "seed"):
        return parse_numbers(value, below=limits.MAX_CASES)
    raise InputError(f"give a list of values in [brackets], not {quoted(value)}.")


def _as_cell(value: Any, number: int) -> Any:
    """Return a value as one cell of a table. A graph has no name, so it goes by its `number` in the list."""
    if isinstance(value, float) and not abs(value) < float("inf"):
        raise InputError(f"{value} is not a finite number.")
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return ", ".join(str(_as_cell(item, number)) for item in value) or "none"
    if isinstance(value, Mapping):
        return ", ".join(f"{key}={_as_cell(item, number)}" for key, item in value.items()) or "none"
    if isinstance(value, date | time):
        raise InputError(f"TOML reads {value} as a date or a time of day. Put it in quotes.")
    return f"graph {number}" if hasattr(value, "edges") else str(value)


def _group_choice(given: Mapping[str, Any], scenario: Scenario) -> Choice:
    """Return the choice for one table of keys that vary together."""
    values = dict(_flatten_keys(given))
    labels = [values.pop(name) for name in list(values) if fold_key(name) in ("label", "name")]
    if not isinstance(is_plotted := values.pop("plot", True), bool):
        raise InputError(f"plot is true or false, not {quoted(is_plotted)}.")
    sets = {name: (_find_key(name, scenario), value) for name, value in values.items()}
    unlabelled = _as_cell(values, 0)
    return Choice(_as_cell(labels[0], 0) if labels else unlabelled, sets, is_plotted)


def assignments(choices: Iterable[Choice]) -> list[tuple[VariedKey, Any]]:
    """Return every key that these choices set, each with its value."""
    return [pair for choice in choices for pair in choice.sets.values()]


def grid(axes: Sequence[GridAxis]) -> list[Point]:
    """Return every combination, the last axis changing fastest."""
    return [dict(zip(axes, choices, strict=True)) for choices in product(*(axis.choices for axis in axes))]


def point_columns(point: Point) -> dict[str, Any]:
    """Return the columns that identify a point in a result row: its value of each axis and varied key."""
    of_axes = {axis.name: choice.shown for axis, choice in point.items()}
    in_groups = {
        name: _as_cell(value, 0)
        for choice in point.values()
        for name, (key, value) in choice.sets.items()
        if key.word != "steps" and name not in of_axes
    }
    return of_axes | in_groups


def scenario_at(scenario: Scenario, point: Point) -> Scenario:
    """Return the ordinary scenario, with no study tables, that one point of the grid stands for."""
    scenario, unused = replace(scenario, study={}), []
    for key, value in sorted(assignments(point.values()), key=lambda pair: pair[0].is_of_several_kinds):
        for path in key.paths_in(scenario):
            scenario = scenario.with_value(path, value)
            if path[0] == "bench" and key.word in _OTHER_SIZE_KEY:
                scenario = scenario.with_value((*path[:-1], _OTHER_SIZE_KEY[key.word]), None)
        if key.cluster:
            unused += settings_unused_with(key.cluster, value)
    # Drop settings that a choice makes irrelevant, so that equivalent points become one case. For example,
    # the number of connections matters to ECMP but not to spraying.
    return scenario.without_settings(unused)


def overridden(scenario: Scenario, changes: ClusterChoice | None) -> Scenario:
    """Return a scenario with keys of `[cluster]` changed. If such a key was varied, it no longer varies.

    The changes may also hold any other name in `[vary]` at one value, or a group at one of its labels.
    A `Cluster` is only the starting point, whose settings the study still varies.
    """
    if isinstance(changes, Mapping):
        scenario, changes = _with_names_held(scenario, changes)
    scenario = with_recorded_cluster(scenario, changes)
    changed = scenario.with_cluster(changes)
    if isinstance(changes, Cluster):
        if "topology" in varied_settings(read_axes(scenario)):
            raise InputError(f"{scenario.origin}: this study varies the topology, so it takes no Cluster.")
        return changed
    given = scenario.parse_changes(changes).written()
    held = {key: value for key, value in given.items() if key not in ("fail", "degrade")}
    if not held or not isinstance(vary := scenario.study.get("vary"), Mapping):
        return changed
    vary = dict(_flatten_keys(vary))
    for axis in read_axes(scenario):
        for key in (key for key in varied_settings([axis]) if key in held):
            if axis.is_group or axis.choices[0].sets[axis.name][0].cluster != key:
                raise InputError(
                    f"{scenario.origin}: {key} varies with {axis.name}, so an option cannot set it. "
                    "Leave the option out, or edit the study."
                )
            vary[axis.name] = [held[key]]
    return replace(changed, study={**scenario.study, "vary": vary})


def _with_names_held(scenario: Scenario, changes: Mapping[str, Any]) -> tuple[Scenario, dict[str, Any]]:
    """Hold the varied names that are no keys of `[cluster]`. Return the scenario and the other changes."""
    others = dict(changes)
    if not changes or not isinstance(vary := scenario.study.get("vary"), Mapping):
        return scenario, others
    vary = dict(_flatten_keys(vary))
    axes = {setting_key(axis.name): axis for axis in read_axes(scenario)}
    for name, value in changes.items():
        axis = axes.get(key := setting_key(str(name)))
        if axis is None or key in _cluster_keys() or isinstance(value, Mapping):
            continue
        if axis.is_group:
            labels = [str(choice.shown) for choice in axis.choices]
            with located(scenario.origin):
                label = str(value) if str(value) in labels else choose(axis.name, str(value), labels)
            vary[axis.name] = [list(vary[axis.name])[labels.index(label)]]
        elif axis.keys[0].cluster:
            continue
        else:
            vary[axis.name] = [value]
        del others[name]
    return replace(scenario, study={**scenario.study, "vary": vary}), others


def _find_key(name: str, scenario: Scenario) -> VariedKey:
    """Return the values of a scenario that a name in `[vary]` refers to."""
    setting = setting_key(setting_key(name).removeprefix("cluster."))
    if setting in _cluster_keys() or setting.startswith("vpods."):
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
    names = ["racks", "topology", "seed", *_cluster_keys()]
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
def _cluster_keys() -> tuple[str, ...]:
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
