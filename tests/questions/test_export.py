"""Exports must run in htsim, so they are checked against its limits, and read back."""

import re

import numpy as np
import pytest
from pytest import approx

from rackfabric import Job, NoAnswerError, export_htsim, load_cluster, run, simulate
from rackfabric.formats.fabrics.htsim import fat_tree_text, hosts_under, parse_topo
from rackfabric.topology.regular_tree import regular_tree

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SMALL = {"topology": "h100", "racks": 4, "scale_out.switch_ports": 16, "ideal": True}


def export(folder, step, cluster):
    return export_htsim({"job": [{"steps": [step]}]}, folder, cluster=cluster)


def read_back_s(topo, flows):
    scenario = {"job": [{"steps": [{"traffic": str(flows)}]}]}
    return run(scenario, cluster={"topology": str(topo), "ideal": True}).jobs[0].time_s


def sizes_in(path):
    return [int(size) for size in re.findall(r"size (\d+)", path.read_text())]


@pytest.mark.parametrize(
    ("racks", "settings"),
    [
        *((racks, {}) for racks in range(2, 33)),
        (14, {"oversubscription": "7:1"}),
        (9, {"oversubscription": "3:2"}),
        (7, {"design": "fat-tree"}),
        (64, {"pods": 2}),
        (12, {"pods": 3, "oversubscription": "2:1,4:1"}),
    ],
)
def test_helios_becomes_a_tree_within_the_limits(racks, settings):
    cluster = load_cluster("helios", racks, settings={f"scale_out.{k}": v for k, v in settings.items()})
    host, tiers, _ = regular_tree(cluster)
    assert len(set(host)) == 72 * racks and host.max() < hosts_under(tiers)
    assert tiers[0].down <= 96 and all(tier.down % tier.up == 0 for tier in tiers[:-1])
    assert len(tiers) == 2 or max(tier.down + tier.up for tier in tiers[1:]) <= 64
    down, up = map(int, settings.get("oversubscription", "1:1")[:3].split(":"))
    assert np.bincount(host // tiers[0].down).max() / tiers[0].up == approx(down / up, rel=0.1)
    if racks in (4, 7, 12, 14):
        assert len(parse_topo(fat_tree_text(tiers), "x").adapters) == hosts_under(tiers)


def test_a_huge_flow_is_sent_in_pieces(tmp_path):
    (tmp_path / "one.csv").write_text("src,dst,bytes\n0,8,5000000000\n")
    topo, flows = export(tmp_path, {"traffic": str(tmp_path / "one.csv")}, SMALL)
    assert max(sizes_in(flows)) < 2**31 and sum(sizes_in(flows)) == 5e9
    assert flows.read_text().count("start 0") == 1
    assert read_back_s(topo, flows) == approx(5e9 / 50e9)


def test_a_ring_keeps_its_steps(tmp_path):
    # Two laps of 4 servers are 8 steps. Each of 32 NICs sends 2 x 31/32 of its ring's eighth.
    topo, flows = export(tmp_path, {"collective": "all-reduce", "size": "256 MB", "algorithm": "ring"}, SMALL)
    assert sizes_in(flows) == [62e6 / 8] * (8 * 32)
    assert flows.read_text().count("start 0") == 32 and flows.read_text().count("barrier count 32") == 7
    assert read_back_s(topo, flows) == approx(62e6 / 50e9)


def test_one_switch_exports_with_its_command(tmp_path):
    topo, flows = export(tmp_path, {"pattern": "incast", "size": "1 MB"}, {"topology": "h100", "racks": 2})
    assert read_back_s(topo, flows) == approx(8e6 / 50e9)
    command = (tmp_path / "run.sh").read_text().splitlines()[-1]
    assert "-topo fabric.topo -tm traffic.cm" in command and "-linkspeed 400000" in command
    assert int(re.search(r"-end (\d+)", command)[1]) > 1000


def test_the_traffic_that_was_read_stays(tmp_path):
    mine = "Nodes 32\nConnections 1\n0->12 id 1 start 0 size 1000 # mine\n"
    (tmp_path / "traffic.cm").write_text(mine)
    _, flows = export(tmp_path, {"traffic": str(tmp_path / "traffic.cm")}, SMALL)
    assert (tmp_path / "traffic.cm").read_text() == mine and flows.name == "traffic.new.cm"
    assert "-tm traffic.new.cm" in (tmp_path / "run.sh").read_text()


@pytest.mark.parametrize(("target", "expected_us"), [(1, 1 + 0.6), (2, 2 + 2 * 0.6 + 0.3)])
def test_a_path_pays_each_switch_once(tmp_path, target, expected_us):
    tier = "Tier {}\nDownlink_speed_Gbps 800\nDownlink_Latency_ns 500\nSwitch_Latency_ns {}\nRadix_Down 2\n"
    text = f"Nodes 4\nTiers 2\nPodsize 4\n{tier.format(0, 600)}Radix_Up 2\n{tier.format(1, 300)}"
    (tmp_path / "a.topo").write_text(text)
    flows, job = np.zeros((4, 4)), Job()
    flows[0, target] = 1e5
    job.traffic(flows)
    assert simulate(load_cluster(tmp_path / "a.topo"), [job]).jobs[0].time_s == approx(
        (expected_us + 1) * 1e-6
    )


def test_a_store_is_refused_on_the_fabric_and_said_to_be_left_out_beside_it(tmp_path):
    steps = [{"checkpoint": "1 GB"}, {"pattern": "permutation", "size": "1 MB"}]
    scenario, cluster = {"job": [{"steps": steps}]}, {**SMALL, "storage.rate": "100 GB/s"}
    with pytest.raises(NoAnswerError, match="a store on its top tier"):
        export_htsim(scenario, tmp_path, cluster={**cluster, "storage.attach": "scale-out"})
    assert not list(tmp_path.iterdir())
    with pytest.warns(UserWarning, match="storage, compute and start times are left out"):
        export_htsim(scenario, tmp_path, cluster=cluster)
