"""A scenario as it was written, with the files that it names, ready to be varied or sent elsewhere."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rackfabric.base.errors import InputError
from rackfabric.base.files import shipped
from rackfabric.base.files.cache import FileCache
from rackfabric.base.files.schema import fold_key, validate
from rackfabric.base.files.toml import read_toml
from rackfabric.base.files.where import located
from rackfabric.base.options.common import EngineOptions
from rackfabric.base.options.declare import declared_in
from rackfabric.base.units import quoted
from rackfabric.formats.fabrics.read import read_site
from rackfabric.formats.fabrics.site import Site
from rackfabric.questions.scenario.tables import ClusterTable, ScenarioTable
from rackfabric.topology.cluster import Cluster, ClusterRecipe, load_cluster
from rackfabric.topology.presets import Topology, each_once, flatten, read_topology
from rackfabric.topology.software import SOFTWARE

ScenarioSource = str | Path | Mapping[str, Any]
ClusterChoice = Mapping[str, Any] | Cluster
STUDY_TABLES = ("vary", "plan", "resilience")


@dataclass(frozen=True)
class Scenario:
    """`table` is the file less its `study` tables. Both have their top-level keys in small letters."""

    origin: str
    table: Mapping[str, Any]
    study: Mapping[str, Any]
    files: FileCache

    @property
    def name(self) -> str:
        return Path(self.origin).stem

    def checked(self) -> ScenarioTable:
        return validate(ScenarioTable, dict(self.table), self.origin)

    def with_cluster(self, changes: ClusterChoice | None) -> "Scenario":
        """Return the scenario with keys of `[cluster]` changed. Faults add to those already there.

        A `Cluster` takes the place of all that describes the hardware, the faults included.
        """
        with located(self.origin):
            cluster = self.table.get("cluster", {})
            if isinstance(changes, Cluster):
                cluster = {
                    key: v for key, v in _split(cluster)[0].items() if key in declared_in(EngineOptions)
                }
                changes = ClusterRecipe(changes).arguments
            elif not isinstance(changes, Mapping | None):
                raise InputError(f"cluster must be a Cluster or a dict of changes, not {quoted(changes)}.")
            return replace(self, table={**self.table, "cluster": merged(cluster, changes or {})})


def read_scenario(scenario: ScenarioSource) -> Scenario:
    """Read a shipped scenario's name, a TOML file, or the same tables as a dict."""
    if isinstance(scenario, Mapping):
        origin, base, given = "scenario", Path(), dict(scenario)
    else:
        path = shipped.find("scenarios", scenario)
        origin = path.stem if path.parent == shipped.folder("scenarios") else str(path)
        base, given = path.parent, read_toml(path)
    table = {fold_key(key): value for key, value in given.items()}
    if len(table) < len(given):
        raise InputError(f"{origin}: a table is given twice, in two spellings. Keep one.")
    if isinstance(table.get("cluster"), Cluster):
        table["cluster"] = ClusterRecipe(table["cluster"]).arguments
    study = {key: table.pop(key) for key in STUDY_TABLES if key in table}
    return Scenario(origin, table, study, FileCache(base))


def _split(cluster: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the keys of a cluster table that say how to run, and its settings under dotted keys."""
    if not isinstance(cluster, Mapping):
        raise InputError("cluster must be a table, written [cluster].")
    own, settings = [], []
    for key, value in cluster.items():
        if fold_key(key) in ClusterTable.model_fields:
            own.append((fold_key(key), value))
        else:
            # `set` mirrors --set, for those who look for it.
            given = value if fold_key(key) == "set" and isinstance(value, Mapping) else {key: value}
            settings += [(name, figure.value) for name, figure in flatten(given)]
    return each_once(own), each_once(settings)


def merged(cluster: Any, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return a cluster table with changes made, and their faults added to its own."""
    (own, settings), (new, new_settings) = _split(cluster), _split(changes)
    before, after = (validate(ClusterTable, keys, "cluster") for keys in (own, new))
    faults = {"fail": before.fail + after.fail, "degrade": before.degrade | after.degrade}
    return own | new | {key: value for key, value in faults.items() if value} | settings | new_settings


def cluster_options(cluster: Mapping[str, Any]) -> ClusterTable:
    return validate(ClusterTable, _split(cluster)[0], "cluster")


def cached_topology(given: Any, files: FileCache) -> Topology:
    if not isinstance(given, str | Path):
        return read_topology(given)
    return files.get(("topology", str(given)), lambda base: read_topology(given, base))


def cached_site(given: str | Path | None, files: FileCache) -> Site | None:
    if given is None:
        return None
    return files.get(("fabric", str(given)), lambda base: read_site(shipped.resolve(given, base)))


def build_cluster(cluster: Mapping[str, Any], files: FileCache) -> Cluster:
    """Return the cluster that a `[cluster]` table describes."""
    options = cluster_options(cluster)
    with located("cluster"):
        return load_cluster(
            cached_topology(options.topology, files),
            fabric=cached_site(options.fabric, files),  # type: ignore[arg-type]
            settings=_split(cluster)[1],
            fail=options.fail,
            degrade=options.degrade,
            ideal=options.ideal,
            seed=options.seed,
        )


def with_the_same_software(
    scenario: Scenario, compared: Sequence[Topology], also_set: Iterable[str | None]
) -> Scenario:
    """Give systems that are compared today's software, if theirs differ and the scenario does not choose."""
    chosen = {*_split(scenario.table.get("cluster", {}))[1], *also_set} & {SOFTWARE, "library.algorithms"}
    algorithms = (topology.figures.get("library.algorithms") for topology in compared)
    differ = len({figure is None or figure.value == "all" for figure in algorithms}) > 1
    return scenario.with_cluster({SOFTWARE: "today"}) if differ and not chosen else scenario


def with_benches_alike(scenario: Scenario) -> Scenario:
    """Apply `with_the_same_software` to the clusters of a scenario's benches."""
    table = scenario.checked()
    with located(scenario.origin):
        clusters = [merged(table.cluster, bench.cluster) for bench in table.bench]
        compared = [
            cached_topology(cluster_options(cluster).topology, scenario.files) for cluster in clusters
        ]
        return with_the_same_software(
            scenario, compared, [key for cluster in clusters for key in _split(cluster)[1]]
        )
