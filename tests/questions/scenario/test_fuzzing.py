"""Seeded damage to scenarios, topologies, part names and --set. Each is answered, or refused in words."""

import copy
import json
import random
import tomllib
from dataclasses import asdict
from pathlib import Path

import pytest

import rackfabric
from fuzzing import damaged
from rackfabric.base import limits
from rackfabric.base.files.toml import dumps
from rackfabric.base.files.write import json_text
from rackfabric.cli.flags import read_settings
from rackfabric.questions.cluster_summary import summary_of
from rackfabric.view.detail import EVERYTHING

pytestmark = pytest.mark.filterwarnings("error")

TOPOLOGY = """
racks = 2
vpods = { all = "0-7" }
gpu = { hbm_rate = "2 TB/s", hbm_capacity = "80 GB", data_mover = "dma" }
rack = { gpus = 4, gpus_per_tray = 2, populated = [4, 4] }
routing = { scale_up = "even", scale_out = "ecmp", connections = 2, relay = "needed" }
library = { algorithms = "all", launch = "5 us", ramp = "1 us", low_latency_efficiency = 0.5 }
sources = { A = "a data sheet" }
[scale_up]
design = "switched"
switches = 2
switches_per_tray = 1
links_per_switch = [1, 2]
link_rate = "400 Gb/s"
latency = "1 us"
in_switch_reduction = true
efficiency = { value = 0.9, status = "assumed", source = "A", range = [0.8, 1] }
[scale_out]
design = "fat-tree"
nics_per_gpu = 2
nic_rate = "800 Gb/s"
breakout = "2x400"
planes = 2
switch_ports = 8
tiers = 3
pods = 2
oversubscription = "2:1"
nic_cable = "3 m"
"""
SCENARIO = """
title = "all of it"
[cluster]
topology = "small.toml"
seed = 1
sharing = "fair"
tolerance = 0.01
fail = ["rack0/gpu1/link0"]
degrade = { "rack1/gpu0/nic1" = 0.5 }
scale_out.oversubscription = "1:1"
[[job]]
name = "a"
ranks = "0-1,4-5"
repeat = 2
late = { "0-1" = "1 ms" }
groups = { pairs = { size = 2, stride = 2 }, ends = [[0, 3], "1-2"] }
steps = [
  { name = "x", compute = "1 ms" },
  { collective = "all-reduce", size = "1 GB", algorithm = "ring", group = "pairs", after = ["x"] },
  { traffic = "flows.csv", group = "ends", late = { 0 = "1 us" } },
]
[[job]]
ranks = 3
vpod = "all"
placement = "random"
start = "1 ms"
steps = [
  { pattern = "incast", size = "1 GB", target = 1, ranks = [0, 2] },
  { pattern = "moe-dispatch", tokens = 64, hidden = 128, experts = 8, top_k = 2, skew = 1.0 },
]
[[fault]]
fail = "rack0/switch1"
degrade = "plane0=0.5"
at = "2 ms"
repair = "4 ms"
reroute_delay = "1 ms"
[[bench]]
collective = "all-gather"
sizes = "1MB:4MB"
algorithm = ["direct"]
ranks = 4
"""
PARTS = [
    *("rack1", "rack0/tray1", "rack*/switch1", "rack[0-1]/gpu[0,2]/nic*", "rack0/gpu3/nic1/port0"),
    *("plane0/leaf1/link0", "plane1/core0", "scale-out-links@5%", "rack*/gpu*/link*@3", "rack0/switch-tray1"),
]
ODD = [
    *(0, 1, 2, 3, 7, -1, 0.5, 1e-30, 1e30, 2**63, 10**30, float("nan"), float("inf"), True),
    *("", " ", "*", "é\x1b", "0", "0-1", "1e30 s", "1e-30 s", "1 EB", "1e-30 B", "1e30 B/s", "1e-30 B/s"),
    *(
        "1e30:1",
        "mesh",
        "dragonfly",
        "rail-only",
        "hashed",
        "never",
        "barrier",
        "tree",
        "all",
        "x",
        *PARTS[:3],
    ),
    *([], [[]], [0], [1, 1], ["x"], [True], [{}], {}, {"value": 1}, {"status": 1}, {"": ""}, {"0": 1}),
]


@pytest.fixture(autouse=True)
def small_files(tmp_path, monkeypatch):
    """Lower the limits too, so that no damage can ask for a long run."""
    for name, most in {"MAX_LINKS": 3_000, "MAX_TASKS": 100, "MAX_SIZES": 8}.items():
        monkeypatch.setattr(limits, name, most)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "small.toml").write_text(TOPOLOGY)
    (tmp_path / "flows.csv").write_text("src,dst,bytes\n0,1,1000000\n")


def places(tree):
    """Yield every table or list in `tree`, once with each of its keys."""
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(value, dict | list):
            yield from places(value)


def damaged_text(text, rng):
    return damaged(text.encode(), rng).decode(errors="replace")


def damaged_tables(text, rng):
    tables = tomllib.loads(text)
    for _ in range(rng.choice([1, 1, 2, 3])):
        found = list(places(tables))
        (holder, key), (other, other_key), kind = rng.choice(found), rng.choice(found), rng.randrange(10)
        if kind < 5:
            holder[key] = copy.deepcopy(rng.choice(ODD))
        elif kind < 7 and isinstance(holder[key], str):
            holder[key] = damaged_text(holder[key], rng)
        elif kind == 7 and isinstance(holder, dict):
            holder[str(other_key)] = copy.deepcopy(other[other_key])
        elif kind == 8 and isinstance(holder, dict):
            holder[damaged_text(key, rng)] = holder.pop(key)
        else:
            del holder[key]
    return tables


def timed(cluster, rng):
    collective = rng.choice(["all-reduce", "all-to-all", "broadcast"])
    json_text(summary_of(cluster, EVERYTHING).inputs)
    return [rackfabric.describe(cluster), *rackfabric.bench(cluster, collective)]


def scenario(rng):
    return [rackfabric.run(damaged_tables(SCENARIO, rng))]


def topology(rng):
    Path("damaged.toml").write_text(dumps(damaged_tables(TOPOLOGY, rng)), encoding="utf-8")
    return timed(rackfabric.load_cluster("damaged.toml"), rng)


def part_name(rng):
    name = rng.choice(PARTS)
    fail, degrade = rng.choice([([damaged_text(name, rng)], []), ([], [damaged_text(f"{name}=0.5", rng)])])
    return timed(rackfabric.load_cluster("small.toml", fail=fail, degrade=degrade), rng)


def setting(rng):
    key, figure = rng.choice(list(rackfabric.load_cluster("small.toml").topology.figures.items()))
    text = f"{key}={json.dumps(rng.choice([figure.value, rng.choice(ODD)]))}"
    return timed(
        rackfabric.load_cluster(
            "small.toml", settings=read_settings([rng.choice([text, damaged_text(text, rng)])])
        ),
        rng,
    )


@pytest.mark.parametrize("attempt", [scenario, topology, part_name, setting])
@pytest.mark.slow
def test_damaged_input_gets_finite_numbers_or_a_message(attempt):
    answers, messages = [], []
    for seed in range(80):
        try:
            answers += attempt(random.Random(seed))
        except rackfabric.RackfabricError as error:
            messages.append(str(error))
    assert answers
    assert messages
    json.dumps([asdict(answer) for answer in answers], allow_nan=False)
    assert max(map(len, messages)) < 900
