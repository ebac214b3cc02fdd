"""A CSV of cables as a fabric, and the audit of the cables as built against those as planned."""

import csv
from pathlib import Path

import pytest
from pytest import approx

from fuzzing import fuzz
from rackfabric import InputError, acceptance, bench, describe, load_cluster
from rackfabric.cost.prices import read_prices
from rackfabric.cost.tables import cable_columns
from rackfabric.formats.fabrics import read_site

PLANNED = "from,from_port,to,to_port,speed\n" + "".join(
    [f"h{host},nic{nic},leaf{host // 2},swp{host}{nic},400G\n" for host in range(4) for nic in range(8)]
    + [f"leaf{leaf},up{n},spine{n % 2},p{leaf}-{n},400G\n" for leaf in range(2) for n in range(16)]
)


def written(folder, text, name="cables.csv"):
    (folder / name).write_text(text)
    return folder / name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("topology", "racks", "settings"),
    [
        ("helios", 2, {"scale_out.oversubscription": "3:1"}),
        ("h100", 12, {"scale_out.breakout": 2, "scale_out.gpus_per_nic": 2, "scale_out.switch_ports": 16}),
        ("helios", 2, {"scale_out.gpus_per_nic": 2}),
        ("vera-rubin-nvl72", 2, {"scale_out.gpus_per_nic": 2}),
    ],
)
def test_the_cable_list_of_a_design_is_that_design(tmp_path, topology, racks, settings):
    designed = load_cluster(topology, racks, settings=settings)
    columns = cable_columns(designed, read_prices(None))
    with (tmp_path / "cables.csv").open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    listed = load_cluster(topology, fabric=tmp_path / "cables.csv")
    assert (listed.racks, listed.gpus) == (designed.racks, designed.gpus)
    assert listed.settings.scale_out.gpus_per_nic == designed.settings.scale_out.gpus_per_nic
    found = describe(listed, planned=tmp_path / "cables.csv", all_plots=False)
    assert found.audit == []
    assert found.scale_out_bytes_per_s == approx(describe(designed, all_plots=False).scale_out_bytes_per_s)
    times_s = [bench(one, "all-to-all", "4GiB", all_plots=False)[0].time_s for one in (listed, designed)]
    assert times_s[0] == approx(times_s[1], rel=0.03)


@pytest.mark.parametrize(("adapters", "used"), [(9, 8), (10, 8), (12, 12), (16, 16)])
def test_every_gpu_gets_an_equal_share_of_its_hosts_adapters(tmp_path, adapters, used):
    rows = "".join(f"h{host},nic{nic},leaf0,400G\n" for host in range(2) for nic in range(adapters))
    path = written(tmp_path, "from,from_port,to,speed\n" + rows)
    cluster = load_cluster("h100", fabric=path, ideal=True)
    # A host sends 8 x 8 pieces of 1 GB to the other.
    [result] = bench(cluster, "all-to-all", "16 GB", all_plots=False)
    assert result.time_s == approx(64e9 / (used * 50e9))
    assert any("left out" in note for note in cluster.placed.notes) == (used < adapters)


def test_a_cable_may_be_listed_from_either_end_or_from_both(tmp_path):
    header, *rows = PLANNED.splitlines()
    turned = [",".join([*cells[2:4], *cells[:2], cells[4]]) for cells in (row.split(",") for row in rows)]
    for lines in (rows, turned, rows + turned):
        site = read_site(written(tmp_path, "\n".join([header, *lines])))
        assert (len(site.adapters), len(site.trunks), len(site.switches)) == (32, 32, 4)
        assert site.adapters[9][:3] == ("h1", "leaf0", 50e9)


def test_without_rates_the_cables_take_the_presets_or_the_users(tmp_path):
    path = written(tmp_path, "host,switch\na,x1\nb,x1\n")
    assert load_cluster("h100", fabric=path).settings.scale_out.nic_rate == 50e9
    slower = load_cluster("h100", fabric=path, settings={"scale_out.nic_rate": "100 Gb/s"})
    assert slower.settings.scale_out.nic_rate == 12.5e9


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("h1,nic1,", "h1,nic0,", "line 11: 'h1/nic0' has two cables"),
        ("swp11,400G", "swp11,400000", "line 11: rate"),
        ("swp11,400G", "swp11,", "line 11: rate"),
        ("h1,nic1,leaf0", ",nic1,leaf0", "line 11: a cable must join"),
    ],
)
def test_a_bad_cable_is_named(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        read_site(written(tmp_path, PLANNED.replace(old, new)))


def test_a_damaged_list_of_cables_is_read_or_refused(tmp_path):
    fuzz(read_site, PLANNED, tmp_path / "cables.csv", trials=60)


@pytest.mark.slow
def test_the_audit_holds_the_cables_as_built_against_the_plan(cli):
    built = PLANNED.replace("h0,nic3,leaf0", "h0,nic3,leaf1").replace("swp25,400G", "swp25,200G")
    written(Path(), built.replace("leaf1,up4,spine0,p1-4,400G\n", ""), "built.csv")
    flags = "-t", "h100", "--fabric", "built.csv", "--planned", written(Path(), PLANNED)
    *kinds, total = cli("describe", *flags, "--format", "json").json["audit"]
    assert {found["kind"]: found["where"] for found in kinds} == {
        "planned cables that are missing": ["leaf1->spine0"],
        "cables on the wrong switch": ["h0/nic3->leaf1 (planned: leaf0)"],
        "cables slower than planned": ["h2/nic5->leaf1 (200 Gb/s)"],
    }
    assert total["all_to_all_cost"] == approx(1, abs=0.1)  # One NIC has half its rate.
    # The sheet expects what was bought, and not what the slow cable allows.
    [test] = [test for test in acceptance("h100", fabric="built.csv").tests if test.name == "nics-1"]
    assert test.expected_busbw_bytes_per_s == approx(50e9, rel=0.05)
