import re

import pytest
from pytest import approx

from rackfabric import InputError, describe, load_cluster
from rackfabric.cost.materials import count_parts
from rackfabric.cost.prices import SHIPPED_PRICES, parse_amount, read_prices
from rackfabric.cost.tables import prices_table

PRICES = """
currency = "EUR"
gpu = { price = 10_000, power = "1 kW" }
systems.H100 = { price = 7, power = "2 W" }
switch = [{ ports = 8, rate = "800 Gb/s", price = 1000, power = "100 W" }]
nic = [{ rate = "800 Gb/s", price = 100, power = "10 W" }]
optic = [{ rate = "800 Gb/s", price = 10, power = "1 W" }]
fibre = { price = 1, per_metre = 0.5 }
copper = { price = 3, reach = "2 m" }
"""
# 32 endpoints on 8-port switches: the largest two-tier fabric, of 8 leaves and 4 spines.
FULL = {"racks": 8, "rack.gpus": 4, "scale_out.nics_per_gpu": 1, "scale_out.switch_ports": 8}


@pytest.fixture
def prices(tmp_path):
    (tmp_path / "prices.toml").write_text(PRICES)
    return tmp_path / "prices.toml"


def bill(prices, **scale_out):
    settings = FULL | {f"scale_out.{key}": value for key, value in scale_out.items()}
    return describe(load_cluster(settings=settings), prices).materials


def test_a_two_tier_fabric_by_hand(prices):
    found = bill(prices)
    assert [item.count for item in found.items] == [8, 4, 32, 32, 32, 128, 32]
    assert found.cost == 12 * 1000 + 32 * 100 + 32 * (1 + 5) + 32 * (1 + 15) + 128 * 10
    assert found.power_w == 12 * 100 + 32 * 10 + 128
    assert (found.total_cost, found.total_power_w) == (found.cost + 320_000, found.power_w + 32_000)
    assert (found.currency, found.illustrative) == ("EUR", False)


def test_a_short_cable_is_copper_and_needs_no_optics(prices):
    assert bill(prices).cost - bill(prices, nic_cable="2 m").cost == 32 * (6 + 2 * 10 - 3)


def test_a_part_with_no_entry_is_scaled_by_speed_and_marked(prices):
    nics = next(item for item in bill(prices, nic_rate="400 Gb/s").items if item.kind == "nic")
    assert (nics.unit_price, nics.power_w, nics.scaled) == (50, 32 * 5, True)


def test_a_system_with_its_own_price(prices):
    assert describe(load_cluster("h100"), prices).materials.items[-1].cost == 8 * 7


@pytest.mark.parametrize("design", ["rail-optimized", "fat-tree", "rail-only", "dragonfly"])
@pytest.mark.parametrize("racks", [1, 5, 20])
def test_every_switch_port_is_cabled_or_spare(design, racks):
    settings = {"rack.gpus": 8, "scale_out.switch_ports": 16, "scale_out.design": design}
    cluster = load_cluster(racks=racks, settings=settings)
    parts, graph = count_parts(cluster), cluster.graph
    switches = [node for node in graph if node.startswith("plane")]
    assert sum(parts.switches.values()) == len(switches)
    assert sum(parts.spare_ports.values()) == sum(16 - graph.out_degree(node) for node in switches)
    assert 2 * sum(parts.cables.values()) == parts.nics + sum(graph.out_degree(node) for node in switches)


def test_a_split_port_is_still_one_port_and_one_optic():
    # 32 NICs as 64 ports of 400G in two planes, each of 4 leaves and 2 spines of 16 such ports.
    parts = count_parts(load_cluster(settings=FULL | {"scale_out.breakout": 2}))
    assert (parts.nics, parts.cables) == (32, {"nic": 32, "leaf-spine": 32})
    assert (parts.switches, parts.spare_ports) == ({"leaf": 8, "spine": 4}, {"leaf": 0, "spine": 0})


@pytest.mark.parametrize(
    "written", [2_500_000, 2.5e6, "$2.5M", "2.5 million", "2,500,000", "€2 500 000", "2500k"]
)
def test_sums_as_people_write_them(written):
    assert parse_amount(written) == approx(2.5e6)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("price = 100,", "price = -100,", "nic[0].price"),
        ("price = 100,", "price = 100, range = [1, 2],", "outside `range`"),
        ('power = "10 W"', "power = 10", "has no unit"),
        ("fibre =", "fiber =", "Did you mean 'fibre'"),
        ("nic = [", 'nic = [{ rate = "100 GB/s", price = 1, power = "1 W" },', "the same part"),
    ],
)
def test_a_slip_in_the_prices_is_refused(prices, old, new, message):
    prices.write_text(PRICES.replace(old, new))
    with pytest.raises(InputError, match=re.escape(message)):
        read_prices(prices)


def test_a_file_keeps_the_shipped_prices_of_the_tables_that_it_leaves_out(prices):
    prices.write_text('nic = [{ rate = "800 Gb/s", price = 100, power = "10 W" }]')
    own, shipped = read_prices(prices), read_prices()
    assert [entry.price for entry in own.nic] == [100]
    assert (own.gpu, own.systems, own.switch) == (shipped.gpu, shipped.systems, shipped.switch)
    assert own.illustrative


def test_shipped_dollars_do_not_fill_a_file_in_another_currency(prices):
    prices.write_text(PRICES.replace("gpu =", "# gpu ="))
    with pytest.raises(InputError, match="in USD, so give gpu too"):
        read_prices(prices)


def test_the_users_copy_of_the_prices_reaches_describe_and_a_study(cli, tmp_path):
    assert cli("init", "prices").status == 0
    copy = tmp_path / "prices.toml"
    assert copy.read_bytes() == SHIPPED_PRICES.read_bytes()
    copy.write_text(
        copy.read_text().replace("price = 2_000", "price = 3_000").replace("tive = true", "tive = false")
    )
    shipped, own = (cli("describe", *more, "--format", "json").json for more in ([], ["--prices", copy]))
    assert own["materials"]["cost"] - shipped["materials"]["cost"] == 216 * 1000
    assert ["illustrative" in " ".join(found["notes"]) for found in (shipped, own)] == [True, False]
    (tmp_path / "s.toml").write_text(
        'prices = "prices.toml"\n[[job]]\nsteps = [{ compute = "1 ms" }]\n[vary]\nseed = [0]'
    )
    assert cli("sweep", "s.toml", "--format", "json").json["rows"][0]["cost"] == own["materials"]["cost"]


def test_a_price_in_another_currency_is_refused(tmp_path):
    text = SHIPPED_PRICES.read_text(encoding="utf-8").replace("price = 73_000", 'price = "€73k"')
    (tmp_path / "mine.toml").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match="'€73k' is not in USD"):
        read_prices(tmp_path / "mine.toml")
    (tmp_path / "mine.toml").write_text(text.replace('"USD"', '"EUR"'), encoding="utf-8")
    assert read_prices(tmp_path / "mine.toml").gpu.price == 73_000


def test_the_table_of_prices_has_the_power_that_an_active_cable_is_billed():
    power = {row[0]: row[3] for row in prices_table(read_prices()).rows}
    assert (power["active copper cable"], power["copper cable"]) == ("20 W", "")
