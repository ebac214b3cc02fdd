import networkx as nx
import pytest

from fuzzing import fuzz
from rackfabric.base.errors import InputError
from rackfabric.formats.graphml import read_graphml

GRAPH = """<?xml version="1.0" encoding="UTF-8"?>
<graphml xmlns="http://graphml.graphdrawing.org/xmlns">
<key id="k" for="node" attr.name="Kind"><default>gpu</default></key>
<key id="b" for="edge" attr.name="BANDWIDTH" attr.type="double"/>
<graph edgedefault="undirected">
<edge source="z" target="s"><data key="b"> 400 Gb/s </data></edge>
<node id="z"/>
<node id="s"><data key="k">switch</data><data key="shape"><y:Label>drawn</y:Label></data></node>
<node id="\u00e9"/>
<edge source="z" target="s"><data key="b">5</data></edge>
</graph>
</graphml>
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_order_defaults_and_parallel_edges_are_kept(saved, encoding):
    graph = read_graphml(saved(f"\r\n{GRAPH}".encode(encoding)))
    assert not graph.is_directed()
    assert list(graph.nodes(data=True)) == [
        ("z", {"kind": "gpu"}),
        ("s", {"kind": "switch"}),
        ("\u00e9", {"kind": "gpu"}),
    ]
    assert list(graph.edges(data="bandwidth")) == [("z", "s", "400 Gb/s"), ("z", "s", 5.0)]


def test_beside_a_directed_edge_an_undirected_one_goes_both_ways(saved):
    graph = read_graphml(saved(GRAPH.replace("<edge ", '<edge directed="True" ', 1)))
    assert list(graph.edges(data="bandwidth")) == [("z", "s", "400 Gb/s"), ("z", "s", 5.0), ("s", "z", 5.0)]


def test_parallel_edges_that_share_an_id_are_both_kept(saved):
    graph = read_graphml(saved(GRAPH.replace("<edge ", '<edge id="e0" ')))
    assert graph.number_of_edges() == 2


@pytest.mark.parametrize("directed", [False, True])
def test_it_agrees_with_networkx_on_a_file_from_networkx(tmp_path, directed):
    graph = nx.gnm_random_graph(20, 60, seed=1, directed=directed)
    nx.set_node_attributes(graph, {node: {"rack": node // 4, "up": node % 2 == 0} for node in graph})
    nx.set_edge_attributes(graph, {edge: {"latency": sum(edge) / 8, "name": "<&>"} for edge in graph.edges})
    nx.write_graphml(graph, tmp_path / "a.graphml")
    ours, theirs = read_graphml(tmp_path / "a.graphml"), nx.read_graphml(tmp_path / "a.graphml")
    assert ours.is_directed() == directed
    assert list(ours.nodes(data=True)) == list(theirs.nodes(data=True))
    assert list(ours.edges(data=True)) == list(theirs.edges(data=True))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("<graphml ", '<!DOCTYPE graphml [<!ENTITY a "gpu">]><graphml ', "line 2: a DOCTYPE"),
        ("switch", "&a;", "line 8: not valid XML: undefined entity"),
        ('<node id="z"/>', "", "line 6: the edge ends at 'z'"),
        ('id="s"', 'id="z"', "line 8: a second node has the id 'z'"),
        ('<node id="z"/>', "<node/>", "line 7: <node> has no id"),
        ('<node id="z"/>', "<hyperedge/>", "not supported"),
        ("switch", 'switch</data><data key="k">gpu', "given twice"),
        ("</graph>", "</graph><graph/>", "second graph"),
        ("undirected", "both", "unknown edgedefault"),
        ("<graphml ", "<svg ", "not GraphML"),
        ("</graphml>", "", "not valid XML"),
        pytest.param("switch", "<a>" * 10_000, "nested", id="deep"),
    ],
)
def test_a_fault_is_named_with_its_line(saved, old, new, cause):
    with pytest.raises(InputError, match=cause):
        read_graphml(saved(GRAPH.replace(old, new)))


def test_damaged_files_are_read_or_refused(tmp_path):
    graphs, _ = fuzz(read_graphml, GRAPH, tmp_path / "a.graphml")
    assert all(len(graph) for graph in graphs)


def test_a_drawing_from_yed_has_cables_and_its_labels_for_names(saved):
    def node(number, name):
        label = f"<y:NodeLabel>{name}<y:LabelModel><y:SmartNodeLabelModel/></y:LabelModel></y:NodeLabel>"
        return f'<node id="n{number}"><data key="d"><y:ShapeNode>{label}</y:ShapeNode></data></node>'

    text = f"""<graphml><key for="node" id="d" yfiles.type="nodegraphics"/><graph edgedefault="directed">
    {node(0, "a")}{node(1, "b")}<edge source="n0" target="n1"/></graph></graphml>"""
    graph = read_graphml(saved(text))
    assert (list(graph), graph.is_directed()) == (["a", "b"], False)
