"""Read a topology (a preset, a file that may extend one, or a graph), and lay changes over its settings."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from pydantic import BeforeValidator

from rackfabric.base import limits
from rackfabric.base.errors import InputError, located
from rackfabric.base.files import shipped
from rackfabric.base.files.schema import Model, fold_key, one_of, validate
from rackfabric.base.files.text import read_text
from rackfabric.base.files.toml import read_toml
from rackfabric.base.units import parse_number
from rackfabric.formats.fabrics import parse_network
from rackfabric.formats.fabrics.site import Site
from rackfabric.topology.graphs import ImportedGraph, grid, import_graph
from rackfabric.topology.settings import Settings
from rackfabric.topology.site import adapter_settings, completed, settings_fixed_by
from rackfabric.topology.software import LIBRARY_CHOICES, SOFTWARE, implied_by_choice
from rackfabric.topology.transports import DEFAULT_TRANSPORT, TRANSPORT, transport_tables
from rackfabric.topology.unused_settings import (
    TORUS_KEYS,
    is_wiring,
    refuse_unused_settings,
    refuse_wiring_settings,
    settings_unused_with,
)

if TYPE_CHECKING:
    import networkx as nx

_T = TypeVar("_T")
GRAPH_SUFFIXES = (".graphml", ".xml")
_LAUNCH = "library.launch"  # A topology without it has no library costs, so a transport adds none either.
_LABELS = ("name", "description", "caveat", "gpu.name")
_OTHER_SPELLINGS = {"nodes": "racks", "servers": "racks", "software": SOFTWARE}
_TOML_SIGNS = r"(?mi)^\s*(extends\s*=|format_version\s*=|\[(gpu|rack|scale_up|scale_out|library)\])"


def _end_of_range(given: Any) -> Any:
    """Reject NaN, dates and tables as ends of a range. TOML allows them, but settings and JSON do not."""
    for item in given if isinstance(given, list | tuple) else [given]:
        if not isinstance(item, str | bool):
            parse_number(item)
    return given


_End = Annotated[Any, BeforeValidator(_end_of_range)]


class Figure(Model):
    """One setting as it was written, with how far it can be trusted and the range it may lie in."""

    value: Any
    status: Annotated[str, one_of("status", "published", "derived", "fitted", "assumed", "user")] = "user"
    source: str = ""
    range: tuple[_End, _End] | None = None


@dataclass(frozen=True)
class Topology:
    """A topology with every file read, so that it can be sent to another machine."""

    origin: str
    figures: Mapping[str, Figure]
    sources: Mapping[str, str] = field(default_factory=dict)
    graph: ImportedGraph | None = None
    site: Site | None = None

    @property
    def is_torus(self) -> bool:
        return _is_torus(self.figures)

    def on_site(self, site: Site) -> "Topology":
        """Return these servers or racks on a real fabric, whose file decides the scale-out wiring."""
        decided = (*settings_fixed_by(site), "rack.populated", "advertised.scale_out")
        kept = _without(self.figures, lambda key: key in decided or key.startswith("halls."))
        of_servers = _without(kept, lambda key: key.startswith(("scale_out.", "routing.")))
        servers = replace(self, figures=of_servers)
        settings = servers.settings() if self.graph is None else None
        if settings is None or settings.rack is None or settings.scale_up.link_rate is None:
            raise InputError(
                f"{self.origin}: a fabric goes under servers or racks. Choose a preset that has them."
            )
        if not site.has_rates and "scale_out.nic_rate" not in kept:
            raise InputError(
                f"{site.origin} has no rates, and nor has {self.origin}. Set scale_out.nic_rate."
            )
        if site.has_rates:
            site = completed(site, self.settings() if site.takes_presets_rate else settings)
        adapters = adapter_settings(site, settings.rack.host_gpus) if site.has_rates else {}
        return replace(self, figures=kept | _derived(adapters, "the fabric's file"), site=site)

    def overridden(self, settings: Mapping[str, Any]) -> "Topology":
        """Return this topology with some settings changed; keys are dotted or nested."""
        with located("settings"):
            return replace(self, figures=_layered(self.figures, dict(flatten(settings))))

    def values(self) -> dict[str, Any]:
        """Return the figures' values as nested tables."""
        nested: dict[str, Any] = {}
        for key, figure in self.figures.items():
            *path, last = key.split(".")
            table = nested
            for name in path:
                table = table.setdefault(name, {})
                if not isinstance(table, dict):
                    raise InputError(f"{key}: {name} is one value and has no keys under it.")
            if isinstance(table.get(last), dict):
                raise InputError(
                    f"{key} is a table. Set a key in it, such as {key}.{next(iter(table[last]))}."
                )
            table[last] = figure.value
        return nested

    def settings(self) -> Settings:
        if self.graph is not None or self.is_torus:
            with located(self.origin):
                refuse_wiring_settings(_values(self.figures))
        checked = validate(Settings, self.values(), self.origin)
        with located(self.origin):
            refuse_unused_settings(checked, self.figures)
        return checked


def setting_key(key: str) -> str:
    """Return a dotted key in its canonical spelling. A vPod's name keeps the user's spelling."""
    written = key.strip().split(".")
    words = list(map(fold_key, written))
    end = words.index("vpods") + 1 if "vpods" in words else len(words)
    dotted = ".".join(words[:end] + written[end:])
    return _OTHER_SPELLINGS.get(dotted, dotted)


def flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Figure]]:
    """Yield the figures of nested tables under their dotted keys."""
    for name, value in table.items():
        if str(name).count(".") > 4:
            raise InputError(f"{str(name)[:60]!r} is nested too deeply to be a setting.")
        key = setting_key(f"{prefix}{name}")
        if not isinstance(value, Mapping):
            yield key, Figure(value=value)
        elif any(str(inner).lower() in ("value", "status") for inner in value):
            yield key, validate(Figure, dict(value), key)
        else:
            yield from flatten(value, f"{key}.")


def each_once(pairs: Iterable[tuple[str, _T]]) -> dict[str, _T]:
    """Return keys and values as a dict. Raise InputError if two spellings give the same key."""
    table: dict[str, _T] = {}
    for key, value in pairs:
        if key in table:
            raise InputError(f"{key} is given twice, in two spellings. Keep one.")
        table[key] = value
    return table


def read_topology(topology: "str | Path | nx.Graph[Any] | Topology", base: Path | None = None) -> Topology:
    """Read a preset's name, a TOML or GraphML file (relative to `base`), or a networkx graph."""
    if isinstance(topology, Topology):
        return topology
    if isinstance(topology, str | Path):
        return _read_file(shipped.find("topologies", str(topology), base), ())
    return Topology("graph", {"name": Figure(value="graph")}, graph=import_graph(topology))


def _read_file(path: Path, extended_by: tuple[Path, ...]) -> Topology:
    is_shipped = path.parent == shipped.folder("topologies")
    origin = path.stem if is_shipped else str(path)
    name = {"name": Figure(value=path.stem)}
    if path.suffix.lower() == ".xml" and "graphml" not in read_text(path):
        raise _not_a_topology(path)
    if path.suffix.lower() in GRAPH_SUFFIXES:
        return Topology(origin, name, graph=_read_graph(path))
    if path.suffix.lower() != ".toml" and (network := _read_simulator_network(path, name)):
        return network
    if path.resolve() in extended_by or len(extended_by) >= limits.MAX_EXTENDS:
        chain = " extends ".join(p.name for p in (*extended_by, path))
        is_cycle = path.resolve() in extended_by
        why = "extends itself" if is_cycle else f"is over {limits.MAX_EXTENDS} files deep"
        raise InputError(f"the topology {why}: {chain}. Extend a shipped preset or another file.")

    table = _read_topology_table(path)
    header_keys = [key for key in table if key.lower() in _FileHeader.model_fields]
    header = validate(_FileHeader, {key.lower(): table.pop(key) for key in header_keys}, origin)
    with located(origin):
        parent = Topology(origin, {})
        if header.extends is not None:
            parent_path = shipped.find("topologies", header.extends, path.parent)
            parent = _read_file(parent_path, (*extended_by, path.resolve()))
        own = _with_fitted_growth(each_once(flatten(table)))
        graph = _read_graph(shipped.resolve(header.graph, path.parent)) if header.graph else parent.graph
    inherited = _without(parent.figures, lambda key: key == "description")
    if header.graph:  # A graph replaces the parent's wiring and keeps its GPU and library.
        inherited = _without(inherited, is_wiring)
    sources = {**parent.sources, **header.sources}
    return Topology(origin, _layered(inherited, name | own), sources, graph, parent.site)


def _with_fitted_growth(own: dict[str, Figure]) -> dict[str, Figure]:
    """Give `network_ring_growth` = 1 to a stored calibration that was fitted without that setting.

    It would otherwise inherit its transport's growth, which slows its rings up to four times.
    """
    step = own.get("library.network_ring_step")
    if step is None or step.status != "fitted":
        return own
    return _derived({"library.network_ring_growth": 1}, "as network_ring_step was fitted") | own


def _read_topology_table(path: Path) -> dict[str, Any]:
    try:
        return read_toml(path)
    except InputError:
        if path.suffix.lower() == ".toml" or re.search(_TOML_SIGNS, read_text(path)):
            raise
    raise _not_a_topology(path)


def _not_a_topology(path: Path) -> InputError:
    return InputError(
        f"{path}: this is not a topology. -t takes a preset's name, a TOML or GraphML file, or the network "
        "of htsim, SimAI or ASTRA-sim. For a real fabric, give a preset with -t, and with --fabric the "
        "output of ibnetdiscover, Slurm's topology or a table of cables."
    )


def _read_simulator_network(path: Path, name: Mapping[str, Figure]) -> Topology | None:
    """Return another simulator's network, or None if the file is in no such format."""
    found = parse_network(read_text(path), path)
    if found is None:
        return None
    if isinstance(found, list):
        with located(path):
            return Topology(str(path), name, graph=grid(found))
    if not found.servers:
        raise InputError(f"{path}: this fabric has no GPUs. Give it with --fabric, and a preset with -t.")
    one_server = {"scale_up.design": "mesh", "scale_up.link_rate": "1 B/s"} if len(found.servers) == 1 else {}
    caveat = "Another simulator's network has no library costs unless they are set, only link latencies."
    plain = {**found.servers, **one_server, "routing.relay": "needed", "caveat": caveat}
    figures = {key: Figure(value=value) for key, value in plain.items()}
    return Topology(str(path), {**name, **figures}).on_site(found)


def _without(figures: Mapping[str, Figure], is_dropped: Callable[[str], bool]) -> dict[str, Figure]:
    return {key: figure for key, figure in figures.items() if not is_dropped(key)}


def _derived(values: Mapping[str, Any], source: str) -> dict[str, Figure]:
    return {key: Figure(value=value, status="derived", source=source) for key, value in values.items()}


def _values(figures: Mapping[str, Figure]) -> dict[str, Any]:
    return {key: figure.value for key, figure in figures.items()}


def _is_torus(figures: Mapping[str, Figure]) -> bool:
    return "scale_up.design" in figures and fold_key(figures["scale_up.design"].value) == "torus"


def _layered(earlier: Mapping[str, Figure], later: Mapping[str, Figure]) -> dict[str, Figure]:
    """Override `earlier` figures with `later` ones, dropping any that a later choice makes irrelevant."""
    if later.keys() & LIBRARY_CHOICES:
        implied = implied_by_choice(_values(earlier), _values(later))
        earlier = _without(earlier, lambda key: key in implied.outdated)
        later = _derived(implied.values, implied.source) | dict(later)
    if TRANSPORT in later and _LAUNCH in {**earlier, **later}:
        earlier = _on_transport(earlier, fold_key(later[TRANSPORT].value))
    if _is_torus(later):
        earlier = _without(earlier, lambda key: is_wiring(key) and key not in TORUS_KEYS)
    dropped = {key for choice, figure in later.items() for key in settings_unused_with(choice, figure.value)}
    # Unused keys in `later` are kept, to be reported as errors. Routing keys are the exception, because a
    # study that compares policies deliberately gives them all the same `routing.connections`.
    kept = {key for key in later if not key.startswith("routing.")}
    return _without({**earlier, **later}, lambda key: key in dropped and key not in kept)


def _on_transport(figures: Mapping[str, Figure], transport: str) -> dict[str, Figure]:
    """Add a transport's figures. They replace those of another transport, but none that a user wrote."""
    own = dict(flatten(transport_tables().get(transport, {}), "library."))
    before = fold_key(figures[TRANSPORT].value) if TRANSPORT in figures else DEFAULT_TRANSPORT
    return own | {
        key: figure
        for key, figure in figures.items()
        if key not in own or before == transport or figure.status == "user"
    }


def is_label(key: str) -> bool:
    """Tell whether a setting is only text about the cluster."""
    return key in _LABELS


class _FileHeader(Model):
    extends: str | None = None
    graph: str | None = None
    sources: dict[str, str] = {}  # noqa: RUF012 - pydantic copies defaults


def _read_graph(path: Path) -> ImportedGraph:
    from rackfabric.formats.graphml import read_graphml

    graph = read_graphml(path)
    with located(str(path)):
        return import_graph(graph)
