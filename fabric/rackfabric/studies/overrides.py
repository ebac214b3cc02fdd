"""Apply a user's options to a study. One that names a varied key holds it at that value."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rackfabric.base.errors import InputError, choose, located
from rackfabric.questions.scenario.queue import with_recorded_cluster
from rackfabric.questions.scenario.source import ClusterChoice, Scenario
from rackfabric.studies.grid import flatten_keys, read_axes, varied_settings
from rackfabric.studies.varied_keys import cluster_keys
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.presets import setting_key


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
    vary = dict(flatten_keys(vary))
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
    vary = dict(flatten_keys(vary))
    axes = {setting_key(axis.name): axis for axis in read_axes(scenario)}
    for name, value in changes.items():
        axis = axes.get(key := setting_key(str(name)))
        if axis is None or key in cluster_keys() or isinstance(value, Mapping):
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
