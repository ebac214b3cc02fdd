"""Read GraphML files.

networkx's reader is not used, because it can change the network without a word: it keeps only one of two
parallel edges that share an id, and invents a node for a mistyped end of an edge. It also ignores a key's
default, and refuses a bandwidth with a unit under a numeric key.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any
from xml.parsers import expat

from rackfabric.base import limits
from rackfabric.base.errors import InputError, at_line, choose
from rackfabric.base.files.json_yaml import too_deep
from rackfabric.base.files.text import read_text
from rackfabric.base.units import quoted

if TYPE_CHECKING:
    import networkx as nx

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_Attributes = dict[str, Any]


@dataclass(frozen=True, slots=True)
class _GraphmlKey:
    """A <key>, which declares an attribute of the elements named by `owner`."""

    name: str
    type: str = "string"
    owner: str = "all"


@dataclass(frozen=True, slots=True)
class _GraphmlEdge:
    source: str
    target: str
    directed: bool
    line: int
    attributes: _Attributes


@dataclass(slots=True)
class _XmlElement:
    """An XML element that has not been closed yet. `text` is None if its text is not needed."""

    tag: str
    attributes: _Attributes = field(default_factory=dict)
    directed: bool = False
    key: _GraphmlKey | None = None
    text: list[str] | None = None


def read_graphml(path: str | Path) -> "nx.MultiGraph[str]":
    """Return the file's graph, with its nodes in the file's order and attribute names in small letters.

    It is a MultiDiGraph if any edge is directed, and each undirected edge is then one edge each way.
    """
    import networkx as nx

    document = _GraphmlDocument(path)
    document.parse(read_text(path, limits.MAX_GRAPHML_BYTES))
    if not document.nodes:
        raise InputError(f"{path}: the graph has no nodes.")
    for edge in document.edges:
        for end in (edge.source, edge.target):
            if end not in document.nodes:
                raise InputError(
                    f"{at_line(path, edge.line)}: the edge ends at {quoted(end)}, but no <node> has that id."
                )
    pairs = {(edge.source, edge.target) for edge in document.edges}
    # yEd calls every graph directed, so take a drawing with no reverse edge as undirected.
    is_drawing = document.is_from_yed and not any((target, source) in pairs for source, target in pairs)
    directed = any(edge.directed for edge in document.edges) and not is_drawing
    graph: nx.MultiGraph[str] = nx.MultiDiGraph() if directed else nx.MultiGraph()
    graph.graph.update(document.defaults["graph"] | document.attributes)
    graph.add_nodes_from((name, document.defaults["node"] | given) for name, given in document.nodes.items())
    for edge in document.edges:
        directions = [(edge.source, edge.target), (edge.target, edge.source)]
        for source, target in directions if directed and not edge.directed else directions[:1]:
            # Not keyword arguments, because an attribute may be called "key".
            key = graph.add_edge(source, target)
            graph.edges[source, target, key].update(document.defaults["edge"] | edge.attributes)
    graph.remove_nodes_from([name for name in document.groups if not graph.degree(name)])
    named: nx.MultiGraph[str] = nx.relabel_nodes(graph, _names_by_id(document.nodes, graph))
    return named


def _names_by_id(nodes: dict[str, _Attributes], kept: Iterable[str]) -> dict[str, str]:
    """Map ids such as n0, which editors make up, to the nodes' names or labels, if those are all distinct."""
    names = {node: str(nodes[node].get("name") or nodes[node].get("label") or "") for node in kept}
    are_numbered = all(re.fullmatch(r"(n[0-9]+::)*n[0-9]+", node) for node in names)
    return names if are_numbered and len(set(names.values()) - {""}) == len(names) else {}


class _GraphmlDocument:
    """What a GraphML file declares, gathered as the parser goes through it."""

    def __init__(self, path: str | Path) -> None:
        self.nodes: dict[str, _Attributes] = {}
        self.edges: list[_GraphmlEdge] = []
        self.attributes: _Attributes = {}
        self.defaults: dict[str, _Attributes] = {"graph": {}, "node": {}, "edge": {}}
        self.groups: list[str] = []  # yEd's nodes that only contain other nodes.
        self.is_from_yed = False
        self._path = path
        self._keys: dict[str, _GraphmlKey] = {}
        self._open = [_XmlElement("")]
        self._has_graph = False
        self._skipped_lines = 0
        self._parser = expat.ParserCreate()
        self._parser.buffer_text = True
        self._parser.StartDoctypeDeclHandler = self._refuse_doctype
        self._parser.StartElementHandler = self._start
        self._parser.EndElementHandler = self._end
        self._parser.CharacterDataHandler = self._text

    def parse(self, text: str) -> None:
        body = text.lstrip()  # XML allows nothing before its declaration, but editors leave empty lines.
        self._skipped_lines = text.count("\n", 0, len(text) - len(body))
        try:
            self._parser.Parse(body, True)
        except expat.ExpatError as error:
            where = at_line(self._path, error.lineno + self._skipped_lines)
            raise InputError(f"{where}: not valid XML: {expat.ErrorString(error.code)}.") from None
        except InputError as error:
            raise InputError(f"{at_line(self._path, self._line)}: {error}") from None

    def _refuse_doctype(self, *_: object) -> None:
        self._line = self._parser.CurrentLineNumber + self._skipped_lines
        raise InputError(
            "a DOCTYPE is refused, because it can define entities. GraphML needs none: remove it."
        )

    def _start(self, name: str, given: dict[str, str]) -> None:
        self._line = self._parser.CurrentLineNumber + self._skipped_lines
        if len(self._open) > limits.MAX_NESTING:
            raise too_deep()
        parent = self._open[-1]
        tag = name.rpartition(":")[2].lower()
        given = {key.lower(): value.strip() for key, value in given.items()}
        element = _XmlElement(tag, directed=parent.directed)
        if not parent.tag and tag != "graphml":
            raise InputError(f"this is not GraphML: it starts with {quoted(name)}, not <graphml>.")
        if parent.tag in ("data", "default", "drawing"):
            element.tag = "drawing"  # Editors keep their shapes and colours here.
            parent.text = parent.text if parent.tag == "drawing" else None
            if tag == "nodelabel":
                element.key, element.text = _GraphmlKey("label"), []
        elif tag == "key":
            self._start_key(element, given)
        elif tag == "graph":
            self._start_graph(element, given, parent)
        elif tag == "node":
            self._start_node(element, given)
        elif tag == "edge":
            self._start_edge(element, given)
        elif tag == "data":
            key = _required(given, "key", tag)
            element.key, element.text = self._keys.get(key) or _GraphmlKey(key.lower()), []
        elif tag == "default":
            element.key, element.text = parent.key, []
        elif tag in ("hyperedge", "locator"):
            raise InputError(f"<{tag}> is not supported. Give every link as an <edge> between two nodes.")
        self._open.append(element)

    def _start_key(self, element: _XmlElement, given: dict[str, str]) -> None:
        key = _required(given, "id", "key")
        if key in self._keys or self._has_graph:
            raise InputError(f"the key {quoted(key)} must be declared once, and before the <graph>.")
        self.is_from_yed |= "yfiles.type" in given
        name, kind = given.get("attr.name", key).lower(), given.get("attr.type", "string").lower()
        element.key = self._keys[key] = _GraphmlKey(name, kind, given.get("for", "all").lower())

    def _start_graph(self, element: _XmlElement, given: dict[str, str], parent: _XmlElement) -> None:
        if parent.tag == "graphml":
            if self._has_graph:
                raise InputError("the file holds a second graph. Keep one to a file.")
            self._has_graph, element.attributes = True, self.attributes
        if "edgedefault" in given:
            default = choose("edgedefault", given["edgedefault"], ["directed", "undirected"])
            element.directed = default == "directed"

    def _start_node(self, element: _XmlElement, given: dict[str, str]) -> None:
        name = _required(given, "id", "node")
        if name in self.nodes:
            raise InputError(f"a second node has the id {quoted(name)}. Give each node its own.")
        self.nodes[name] = element.attributes
        element.attributes.update(_inline_attributes(given))
        if "yfiles.foldertype" in given:
            self.groups.append(name)

    def _start_edge(self, element: _XmlElement, given: dict[str, str]) -> None:
        directed = element.directed
        if "directed" in given:
            directed = _BOOLEANS[choose("value of directed", given["directed"], _BOOLEANS)]
        source, target = _required(given, "source", "edge"), _required(given, "target", "edge")
        self.edges.append(_GraphmlEdge(source, target, directed, self._line, element.attributes))
        element.attributes.update(_inline_attributes(given))

    def _text(self, text: str) -> None:
        if self._open[-1].text is not None:
            self._open[-1].text.append(text)

    def _end(self, _: str) -> None:
        element = self._open.pop()
        text = "".join(element.text or ()).strip()
        if element.key is None or not text or (text.lower() == "nan" and element.key.type != "string"):
            return  # igraph writes NaN for a number that is not set.
        if element.tag == "drawing":
            node = next((outer for outer in reversed(self._open) if outer.tag == "node"), element)
            node.attributes.setdefault("label", text)
            return
        key, value = element.key, _typed(text, element.key.type)
        if element.tag == "data":
            if self._open[-1].attributes.setdefault(key.name, value) not in (value, text):
                raise InputError(f"{quoted(key.name)} is given twice, with different values. Keep one.")
            return
        for owner, defaults in self.defaults.items():
            if key.owner in (owner, "all"):
                defaults[key.name] = value
            if len(defaults) > limits.MAX_GRAPHML_DEFAULTS:
                raise InputError(f"more keys have a default than the limit of {limits.MAX_GRAPHML_DEFAULTS}.")


def _required(given: dict[str, str], name: str, tag: str) -> str:
    if not given.get(name):
        raise InputError(f'<{tag}> has no {name}. Add {name}="...".')
    return given[name]


def _inline_attributes(given: dict[str, str]) -> _Attributes:
    """Return attributes written in the tag itself, as in a file typed by hand: <node id="a" kind="gpu"/>."""
    structural = ("id", "source", "target", "directed", "sourceport", "targetport")
    return {name: value for name, value in given.items() if name not in structural}


def _typed(text: str, kind: str) -> Any:
    """Convert text to its key's type. Text that does not convert, like "400 Gb/s" for a double, is kept."""
    with suppress(ValueError, KeyError):
        if kind in ("int", "long", "integer"):
            return int(text)
        if kind in ("float", "double"):
            return float(text)
        if kind == "boolean":
            return _BOOLEANS[text.lower()]
    return text
