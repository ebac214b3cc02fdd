"""Real fabrics and other simulators' networks: small files written here, and the public samples."""

from collections import Counter, defaultdict
from pathlib import Path

import pytest
from pytest import approx

from fuzzing import fuzz
from rackfabric import InputError, NoAnswerError, bench, describe, export_htsim, load_cluster, run
from rackfabric.base.files.text import read_text
from rackfabric.formats.fabrics import parse_network, read_site
from rackfabric.formats.hostlist import expand_hosts
from rackfabric.formats.traffic import read_flows
from rackfabric.topology.wiring import NIC

SAMPLES = Path(__file__).resolve().parents[3] / "shared" / "samples" / "fabrics"
needs_samples = pytest.mark.skipif(
    not SAMPLES.is_dir(), reason="the public samples are not beside the checkout"
)
TREE = """# two leaves
SwitchName=s0 Nodes=n[01-02]
SwitchName=s1 Nodes=n[03-04]
SwitchName=top Switches=s[0-1]
"""
YAML = """- topology: mine
  cluster_default: true
  tree:
    switches:
      - {switch: top, children: "s[0-1]"}
      - {switch: s0, nodes: "n[01-02]"}
      - {switch: s1, nodes: "n[03-04]"}
"""
ASTRA = "topology: [Switch, Ring]\nnpus_count: [2, 4]\nbandwidth: [100, 10]\nlatency: [0, 0]\n"
HPCC = "3 1 2\n2\n0 2 100Gbps 1us 0\n1 2 100Gbps 1us 0\n"
TOPO = """Nodes 4
Tiers 2
Podsize 4
Tier 0
Downlink_speed_Gbps 80
Radix_Down 2
Radix_Up 1
Tier 1
Downlink_speed_Gbps 80
Radix_Down 2
"""
CONNECTIONS = """Nodes 4
Connections 3
Triggers 1
0->2 id 1 start 0 size 10000000 send_done_trigger 1
1->3 id 2 start 0 size 20000000 send_done_trigger 1
2->0 id 3 trigger 1 size 10000000
trigger id 1 barrier count 2
"""


def generated(design="fat-tree", servers=4):
    settings = {"scale_out.design": design, "scale_out.switch_ports": 16}
    return load_cluster("h100", servers, settings=settings, ideal=True)


def cables_of(cluster):
    """Return the ends of each cable. An adapter is (host, slot), and a switch is a name."""
    bundles, cables = cluster.wiring.bundles, []
    for low, high, tier, count in zip(
        bundles.source, bundles.target, bundles.tier, bundles.link_count, strict=True
    ):
        if tier >= NIC and low < high:
            name = [cluster.wiring.node_name(node).replace("plane0/", "") for node in (low, high)]
            cables += [((f"node{low // 8}", low % 8) if tier == NIC else name[0], name[1])] * count
    return cables


def as_ibnetdiscover(cables, narrow=()):
    ports = defaultdict(list)
    for number, (first, second) in enumerate(cables):
        speed = "2xNDR" if number in narrow else "4xNDR"
        own, far = len(ports[first]) + 1, len(ports[second]) + 1
        ports[first].append((own, second, far, speed))
        ports[second].append((far, first, own, speed))
    guid = {node: f"{'SH'[isinstance(node, tuple)]}-{n:016x}" for n, node in enumerate(ports)}
    called = {n: f"{n[0]} mlx5_{n[1]}" if isinstance(n, tuple) else f"MF0;{n}:MQM9700/U1" for n in ports}
    lines = []
    for node, own in ports.items():
        lines += [
            "",
            f'{"Ca" if isinstance(node, tuple) else "Switch"}\t65 "{guid[node]}"\t\t# "{called[node]}"',
        ]
        lines += [
            f'[{a}]\t"{guid[peer]}"[{b}]\t\t# "{called[peer]}" lid 1 {speed}' for a, peer, b, speed in own
        ]
    return "\n".join(lines)


def time_s(cluster, collective, algorithm="auto", **options):
    return bench(cluster, collective, "1 GB", algorithm=algorithm, **options)[0].time_s


@pytest.mark.parametrize("design", ["fat-tree", "rail-optimized"])
def test_a_generated_cluster_read_back_gives_the_same_times_and_bill(design, saved):
    cluster = generated(design)
    back = load_cluster(
        "h100",
        fabric=saved(as_ibnetdiscover(cables_of(cluster))),
        ideal=True,
        settings={"scale_out.switch_ports": 16},
    )
    for collective in ("all-reduce", "all-to-all", "all-gather"):
        assert time_s(back, collective) == approx(time_s(cluster, collective), rel=1e-9)
    assert describe(back).audit == []
    assert describe(back).materials.total_cost == approx(describe(cluster).materials.total_cost)


def test_a_cable_at_half_width_halves_its_nic_and_is_found(saved):
    cables = cables_of(generated())
    path = saved(as_ibnetdiscover(cables, narrow=[cables.index((("node1", 0), "leaf1"))]))
    cluster = load_cluster("h100", fabric=path, ideal=True, settings={"routing.relay": "never"})
    # Each GPU sends 24/32 GB out of its server, and this one has 25 GB/s.
    assert time_s(cluster, "all-to-all", "direct") == approx(0.75 / 25)
    [slow] = describe(cluster).audit
    assert (slow.kind, slow.where) == ("slow or narrow links", ["node1->leaf1 (200 Gb/s, 2x)"])
    assert slow.all_to_all_cost == approx(1.0, rel=0.01)


def test_the_audit_finds_missing_cables_and_adapters_and_swapped_rails(saved):
    cables = cables_of(generated("rail-optimized", 8))
    first, second = (next(n for n, c in enumerate(cables) if c[0] == ("node2", slot)) for slot in (0, 7))
    cables[first], cables[second] = (
        (cables[first][0], cables[second][1]),
        (cables[second][0], cables[first][1]),
    )
    cables = [cable for cable in cables if cable[0] != ("node5", 3)]
    cables.remove(("leaf1", "spine0"))
    found = {
        f.kind: f.where for f in describe(load_cluster("h100", fabric=saved(as_ibnetdiscover(cables)))).audit
    }
    assert found["missing cables"] == ["leaf1->spine0"]
    assert found["hosts short of adapters"] == ["node5 (7 of 8)"]
    assert found["adapters on the wrong rail"] == ["node2/mlx5_0", "node2/mlx5_7"]
    assert found["leaves with fewer uplinks"] == ["leaf1 (1 fewer)"]


def test_parts_and_jobs_go_by_the_sites_names(saved):
    def exchange_s(hosts, **cluster):
        job = {"hosts": hosts, "steps": [{"collective": "all-to-all", "size": "1 GB", "algorithm": "direct"}]}
        own = {"topology": "h100", "fabric": str(saved(TREE)), "scale_out.oversubscription": "4:1"}
        return run({"job": [job]}, cluster=own | {"ideal": True} | cluster).jobs[0].time_s

    # 8 GPUs each send half a gigabyte: over 400 GB/s of NICs, or over 200 GB/s of uplinks.
    assert exchange_s("n[01-02]") == approx(4 / 400)
    assert exchange_s("n01,n03") == approx(4 / 200)
    assert exchange_s("n[01-02]", fail=["top"]) == approx(4 / 400)
    with pytest.raises(NoAnswerError, match="cut"):
        exchange_s("n01,n03", fail=["top"])
    with pytest.raises(InputError, match="n09"):
        exchange_s("n09")


def test_slurms_two_formats_agree(saved):
    sites = [read_site(saved(text)) for text in (TREE, YAML)]
    assert len({(site.adapters, site.trunks) for site in sites}) == 1
    assert expand_hosts("a[08-10]b[1,3],c") == ["a08b1", "a08b3", "a09b1", "a09b3", "a10b1", "a10b3", "c"]
    with pytest.raises(InputError, match="limit"):
        expand_hosts("a[1-99999][1-99999]")


@pytest.mark.parametrize(
    ("text", "ranks", "rate"), [(ASTRA, "0,1", 100 * 2**30), (HPCC, "0,1", 12.5e9), (TOPO, "0,2", 10e9)]
)
def test_other_simulators_networks_have_their_stated_rates(text, ranks, rate, saved):
    job = {"ranks": ranks, "steps": [{"collective": "send-recv", "size": "1 GB"}]}
    cluster = {"topology": str(saved(text)), "ideal": True}
    assert run({"job": [job]}, cluster=cluster).jobs[0].time_s == approx(1e9 / rate)


def test_a_torus_uses_all_six_links_of_each_chip():
    [result] = bench(load_cluster("tpu-v5p", ideal=True), "all-reduce", "1 GB", algorithm="ring")
    assert result.busbw_bytes_per_s == approx(6 * 90e9)


def test_a_flow_waits_for_its_trigger(tmp_path):
    for name, text in (("net", TOPO), ("flows", CONNECTIONS)):
        (tmp_path / name).write_text(text)
    job = {"steps": [{"traffic": str(tmp_path / "flows")}]}
    # The first two share one uplink of 10 GB/s for 3 ms, and the third takes 1 ms.
    [result] = run({"job": [job]}, cluster={"topology": str(tmp_path / "net"), "ideal": True}).jobs
    assert result.time_s == approx(0.004)


@pytest.mark.filterwarnings("ignore::rackfabric.base.errors.InputNote")
def test_an_export_read_back_takes_the_same_time(tmp_path):
    cluster = {"topology": "h100", "racks": 4, "ideal": True, "routing.relay": "never"}
    cluster |= {"scale_out.design": "fat-tree", "scale_out.switch_ports": 16}
    steps = [{"collective": "all-to-all", "size": "32 MB", "algorithm": "direct"}] * 2
    topo, flows = export_htsim({"job": [{"steps": steps}]}, tmp_path, cluster=cluster)
    back = run(
        {"job": [{"steps": [{"traffic": str(flows)}]}]}, cluster={"topology": str(topo), "ideal": True}
    )
    assert back.jobs[0].time_s == approx(2 * 24e6 / 50e9)
    with pytest.raises(NoAnswerError, match="htsim has no form"):
        export_htsim({"job": [{"steps": steps}]}, tmp_path, cluster=cluster | {"fail": ["plane0/spine0"]})


SMALL_DUMP = as_ibnetdiscover([(("a", 0), "leaf"), (("b", 0), "leaf"), ("leaf", "spine")])
NETWORKS = {"ib": SMALL_DUMP, "tree": TREE, "yaml": YAML, "astra": ASTRA, "hpcc": HPCC, "topo": TOPO}


def read_network(path):
    if (found := parse_network(read_text(path), path)) is None:
        raise InputError(f"{path}: of no known format.")
    return found


@pytest.mark.parametrize("name", NETWORKS)
def test_networks_read_the_same_however_they_are_saved(name, saved):
    text = NETWORKS[name]
    clean = read_network(saved(text))
    for other in (
        b"\xef\xbb\xbf" + text.encode(),
        text.replace("\n", "\r\n"),
        text.encode("utf-16"),
        f"\n\n{text}\n\n",
    ):
        assert read_network(saved(other)) == clean


@pytest.mark.filterwarnings("ignore::rackfabric.base.errors.InputNote")
@pytest.mark.parametrize("name", [*NETWORKS, "cm"])
def test_damaged_files_give_a_result_or_a_clear_error(name, tmp_path):
    if name == "cm":
        fuzz(lambda path: read_flows(path, 4, "us"), CONNECTIONS, tmp_path / name, 400)
    else:
        fuzz(read_network, NETWORKS[name], tmp_path / name, 400)


@needs_samples
@pytest.mark.parametrize(
    ("name", "switches", "hosts", "trunks"),
    [
        ("ibnetdiscover/ndr_dgx.txt", 40, 122, 532),
        ("slurm/tree_oci_three_level.conf", 19, 96, 18),
        ("slurm/tree_azure_sharp.conf", 49, 128, 56 - 8),  # Eight pairs list each other.
        ("slurm/scontrol_jupiter.txt", 394, 5884, 393),
        ("slurm/block_topograph.conf", 12, 96, 0),
        ("slurm/block_azure_nvl72.conf", 4, 72, 0),
        ("slurm/topology_slinky.yaml", 3, 4, 2),
        ("simai_hpcc/Rail_Opti_SingleToR_16g_8gps_200Gbps_H20", 16, 2, 64),
        ("simai_hpcc/Rail_Opti_SingleToR_128gpu_8gps_200Gbps_H20", 72, 2, 512),
        ("simai_hpcc/hpcc_fat.txt", 56, 320, 160),
        ("simai_hpcc/hpcc_topology.txt", 1, 65, 0),
        ("htsim/leaf_spine_8192_800g_4_to_1.topo", 144, 8192, 2048),
        ("htsim/test.topo", 12, 8, 24),
    ],
)
def test_samples_give_the_counts_of_their_index(name, switches, hosts, trunks):
    site = read_network(SAMPLES / name)
    assert (len(site.switches), len({c.start for c in site.adapters}), len(site.trunks)) == (
        switches,
        hosts,
        trunks,
    )


@needs_samples
def test_the_other_samples():
    with pytest.raises(InputError, match="only an excerpt"):
        read_site(SAMPLES / "ibnetdiscover/ports_form_excerpt.txt")
    for name, gpus in (("HGX-H100-validated", 8), ("hgx_h100_32gpu", 32), ("tpu_v3_32_2dtorus", 32)):
        assert load_cluster(SAMPLES / f"astra_yaml/{name}.yml").gpus == gpus
    for name, counts in (
        ("incast", (15, 30e6, 0)),
        ("perm_16n_16c_2MB", (16, 32e6, 0)),
        ("alltoall_serial_16n", (240, 480e6, 224)),
    ):
        flows = read_flows(SAMPLES / f"htsim/{name}.cm", 16)
        assert (len(flows.src), flows.size_bytes.sum(), len(flows.after)) == counts


@needs_samples
@pytest.mark.slow
def test_the_audit_of_the_real_dump():
    cluster = load_cluster("h100", fabric=SAMPLES / "ibnetdiscover/ndr_dgx.txt")
    counts = Counter({finding.kind: finding.count for finding in describe(cluster).audit})
    assert (counts["missing cables"], counts["adapters with no host name"]) == (26, 69)
    assert (counts["hosts short of adapters"], counts["slow or narrow links"]) == (13, 0)


def test_hosts_that_lost_a_whole_leaf_are_priced_against_one_put_back(saved):
    cables = cables_of(generated("rail-optimized", 16))
    path = saved(as_ibnetdiscover([cable for cable in cables if "leaf0" not in cable]))
    found = {
        f.kind: f for f in describe(load_cluster("h100", fabric=path, ideal=True, software="tuned")).audit
    }
    assert found["hosts short of adapters"].all_to_all_cost == approx(8 / 7 - 1, abs=0.01)


def test_racks_are_told_by_name_and_other_hosts_can_be_left_out(saved):
    path = saved("SwitchName=s Nodes=admin1,a-[01-17], b-[01-18] Switches=(null)")
    assert load_cluster("gb200-nvl72", fabric=path).racks == 3
    cluster = load_cluster("gb200-nvl72", fabric=path, settings={"scale_out.hosts": "?-*"})
    assert (cluster.racks, cluster.gpus) == (2, 35 * 4)
    with pytest.raises(InputError, match="a-77"):
        load_cluster("gb200-nvl72", fabric=path, fail=["a-[01,77]"])


def test_an_export_chains_only_steps_that_wait(tmp_path):
    steps = [{"pattern": "incast", "size": "1 MB", "after": []}] * 2
    cluster = {"topology": "h100", "racks": 4, "scale_out.switch_ports": 16}
    assert (
        "trigger" not in export_htsim({"job": [{"steps": steps}]}, tmp_path, cluster=cluster)[1].read_text()
    )


def test_the_aggregated_blocks_that_scontrol_prints_are_passed_over(tmp_path):
    (tmp_path / "blocks.txt").write_text(
        "BlockName=b1 BlockIndex=0 Nodes=n[01-18] BlockSize=18\n"
        "BlockName=b2 BlockIndex=1 Nodes=n[19-36] BlockSize=18\n"
        "AggregatedBlock=b[1-2] BlockIndex=2 Nodes=n[01-36] BlockSize=36\n"
    )
    cluster = load_cluster("gb200-nvl72", fabric=tmp_path / "blocks.txt")
    assert (cluster.racks, cluster.gpus) == (2, 144)


def test_a_host_under_two_leaves_gets_a_note(tmp_path):
    (tmp_path / "one.conf").write_text(TREE)
    (tmp_path / "two.conf").write_text(TREE.replace("n[03-04]", "n[02-04]"))
    assert not read_site(tmp_path / "one.conf").notes
    [note] = read_site(tmp_path / "two.conf").notes
    assert "'n02' under more than one leaf" in note
