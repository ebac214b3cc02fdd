"""A study's `[vary]` table: its axes, and the scenario at each point of the grid."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, time
from itertools import combinations, product
from math import prod
from typing import Any

from rackfabric.base import limits
from rackfabric.base.errors import InputError, located
from rackfabric.base.files.schema import fold_key
from rackfabric.base.units import format_size, parse_numbers, parse_sizes, quoted
from rackfabric.questions.scenario.source import ClusterChoice, Scenario
from rackfabric.studies.keys import VariedKey, cluster_key, find_key
from rackfabric.topology.applies import settings_unused_with
from rackfabric.topology.cluster import Cluster

_EXAMPLE = '"scale_out.nics_per_gpu" = [1, 2, 3]'
_KEYS_THAT_TAKE_A_TABLE = ("degrade", "late", "groups")
_OTHER_SIZE_KEY = {"size": "sizes", "sizes": "size"}  # A bench may have only one of the two.


@dataclass(frozen=True, eq=False)
class Choice:
    """One value of an axis.

    `shown` is how it appears in result rows. `sets` maps each name that the user wrote to the key which that
    name means and the value to give it.
    """

    shown: Any
    sets: Mapping[str, tuple[VariedKey, Any]]

    @property
    def changes_entries(self) -> bool:
        """Whether it sets a key of a job, bench or fault."""
        return not all(key.cluster for key, _ in self.sets.values())


@dataclass(frozen=True, eq=False)
class GridAxis:
    """One dimension of the grid: a single varied key, or a named group of keys that vary together."""

    name: str
    choices: Sequence[Choice]

    @property
    def keys(self) -> list[VariedKey]:
        return list(dict.fromkeys(key for key, _ in assignments(self.choices)))

    @property
    def is_group(self) -> bool:
        """Whether the name is the user's own, for keys that vary together."""
        return self.name not in self.choices[0].sets


Point = Mapping[GridAxis, Choice]


def read_axes(scenario: Scenario) -> list[GridAxis]:
    vary, set_by_benches = scenario.study.get("vary", {}), scenario.bench_cluster_keys()
    with located(scenario.origin), located("vary"):
        if not isinstance(vary, Mapping):
            raise InputError(f"this must be a table, written [vary], with lines such as {_EXAMPLE}.")
        axes = [_read_axis(name, values, scenario) for name, values in _flatten_keys(vary)]
        for first, second in combinations(axes, 2):
            if any(a.overlaps(b) for a in first.keys for b in second.keys):
                raise InputError(f"{first.name} and {second.name} vary the same thing. Keep one.")
        for key in set_by_benches:
            if any(varied.cluster == key for axis in axes for varied in axis.keys):
                raise InputError(f"a bench sets {key} in its own `cluster`, so it would not vary. Keep one.")
        check_case_count(prod(len(axis.choices) for axis in axes))
    return axes


def check_case_count(cases: int) -> None:
    if cases > limits.MAX_CASES:
        raise InputError(
            f"this makes {cases:,} cases, over the limit of {limits.MAX_CASES:,}. Split the study."
        )


def cluster_axis(name: str, choices: Mapping[Any, Mapping[str, Any]]) -> GridAxis:
    """Return an axis that a study adds itself, from the keys of `[cluster]` that each choice sets."""
    return GridAxis(
        name,
        [
            Choice(shown, {key: (VariedKey.of_cluster(key), value) for key, value in sets.items()})
            for shown, sets in choices.items()
        ],
    )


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
        key = find_key(name, scenario)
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
        return [format_size(size) if _formats_exactly(size) else round(size) for size in parse_sizes(value)]
    if isinstance(value, str) and key.word in ("racks", "seed"):
        return parse_numbers(value, below=limits.MAX_CASES)
    raise InputError(f"give a list of values in [brackets], not {quoted(value)}.")


def _formats_exactly(size_bytes: float) -> bool:
    """Return whether `format_size` writes this size without rounding it."""
    return parse_sizes(format_size(size_bytes)) == [size_bytes]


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
    sets = {name: (find_key(name, scenario), value) for name, value in values.items()}
    unlabelled = _as_cell(values, 0)
    return Choice(_as_cell(labels[0], 0) if labels else unlabelled, sets)


def assignments(choices: Iterable[Choice]) -> list[tuple[VariedKey, Any]]:
    """Return every key that these choices set, each with its value."""
    return [pair for choice in choices for pair in choice.sets.values()]


def grid(axes: Sequence[GridAxis]) -> list[Point]:
    """Return every combination, the last axis changing fastest."""
    return [dict(zip(axes, choices, strict=True)) for choices in product(*(axis.choices for axis in axes))]


def columns(point: Point) -> dict[str, Any]:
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
    for key, value in assignments(point.values()):
        for path in key.paths:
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

    A `Cluster` is only the starting point, whose settings the study still varies.
    """
    changed = scenario.with_cluster(changes)
    if isinstance(changes, Cluster):
        if any(key.cluster == "topology" for axis in read_axes(scenario) for key in axis.keys):
            raise InputError(f"{scenario.origin}: this study varies the topology, so it takes no Cluster.")
        return changed
    given = scenario.parse_changes(changes).written()
    held = {key: value for key, value in given.items() if key not in ("fail", "degrade")}
    if not held or not isinstance(vary := scenario.study.get("vary"), Mapping):
        return changed
    for axis in read_axes(scenario):
        for key in axis.keys:
            if key.cluster in held and key.cluster != cluster_key(axis.name):
                raise InputError(
                    f"{scenario.origin}: {key.cluster} varies with {axis.name}, so an option cannot set it. "
                    "Leave the option out, or edit the study."
                )
    vary = {
        name: [held[cluster_key(name)]] if cluster_key(name) in held else values
        for name, values in _flatten_keys(vary)
    }
    return replace(changed, study={**scenario.study, "vary": vary})
