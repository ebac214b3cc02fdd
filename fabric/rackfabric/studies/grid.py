"""A study's `[vary]` table: its axes, and the scenario at each point."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, time
from itertools import combinations, product
from math import prod
from typing import Any

from rackfabric.base import limits
from rackfabric.base.errors import InputError, located
from rackfabric.base.files.schema import fold_key
from rackfabric.base.units import format_size, parse_numbers, parse_size, parse_sizes, quoted
from rackfabric.questions.scenario.source import KeyPath, Scenario
from rackfabric.studies.varied_keys import VariedKey, find_key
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
        axes = [_read_axis(name, values, scenario) for name, values in flatten_keys(vary)]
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


def flatten_keys(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (dotted name, value) pairs. This undoes TOML's reading of a dotted key as nested tables."""
    for name, value in table.items():
        if isinstance(value, Mapping) and value and fold_key(name) not in _KEYS_THAT_TAKE_A_TABLE:
            yield from flatten_keys(value, f"{prefix}{name}.")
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
    values = dict(flatten_keys(given))
    labels = [values.pop(name) for name in list(values) if fold_key(name) in ("label", "name")]
    if not isinstance(is_plotted := values.pop("plot", True), bool):
        raise InputError(f"plot is true or false, not {quoted(is_plotted)}.")
    sets = {name: (find_key(name, scenario), value) for name, value in values.items()}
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
