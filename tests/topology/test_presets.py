"""Topology files and settings."""

import pytest

from rackfabric import bench
from rackfabric.base import limits
from rackfabric.base.errors import InputError
from rackfabric.topology.cluster import load_cluster
from random_clusters import helios

BARE = '[rack]\ngpus = 4\n[scale_up]\nlink_rate = "1 GB/s"\nswitches = 2\nlinks_per_switch = 1\n'


@pytest.fixture
def write(tmp_path):
    def written(name, text):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return written


def test_a_file_keeps_what_it_does_not_change_with_its_status(write):
    write("base.toml", 'extends = "helios"\n[scale_out]\nnics_per_gpu = { value = 2, status = "Assumed" }')
    cluster = load_cluster(write("mine.toml", 'extends = "base.toml"\nracks = 2\n[Rack]\nGPUs = 8'))
    assert (cluster.name, cluster.gpus, cluster.settings.scale_out.nics_per_gpu) == ("mine", 16, 2)
    statuses = [
        cluster.topology.figures[key].status
        for key in ("rack.gpus", "scale_out.nics_per_gpu", "scale_up.switches")
    ]
    assert statuses == ["user", "assumed", "published"]


def test_a_copy_named_like_a_preset_can_extend_that_preset(write):
    assert load_cluster(write("helios.toml", 'extends = "helios"\nracks = 2')).gpus == 144


def test_files_that_extend_in_a_circle_or_too_deep_are_refused(write):
    with pytest.raises(InputError, match=r"extends itself: a\.toml extends a\.toml"):
        load_cluster(write("a.toml", 'extends = "a.toml"'))
    write("c.toml", 'extends = "b.toml"')
    with pytest.raises(InputError, match=r"b\.toml extends c\.toml extends b\.toml"):
        load_cluster(write("b.toml", 'extends = "c.toml"'))
    chain = [write(f"{i}.toml", f'extends = "{i + 1}.toml"') for i in range(limits.MAX_EXTENDS)]
    write(f"{limits.MAX_EXTENDS}.toml", 'rack.gpus = 2\nscale_up = { design = "mesh", link_rate = "1 GB/s" }')
    assert load_cluster(chain[1]).gpus == 2
    with pytest.raises(InputError, match="files deep"):
        load_cluster(chain[0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scale_up.design": "mesh", "scale_up.switches": 4}, "scale_up.switches has no meaning"),
        ({"scale_up.design": "mesh", "scale_up.links_per_switch": 2}, "links_per_switch has no meaning"),
        ({"scale_up.design": "mesh", "scale_up.in_switch_reduction": True}, "no switch to reduce in"),
        ({"scale_out.design": "dragonfly", "scale_out.tiers": 2}, "not tiers.*unset"),
        ({"scale_out.tiers": 2, "scale_out.pods": 2, "racks": 4}, "need 3 tiers"),
        ({"scale_out.tiers": 1, "scale_out.oversubscription": "4:1"}, "need 2 tiers"),
        ({"routing.connections": 4}, "routing.connections has no meaning when routing.scale_out is spray"),
        ({"scale_out.nics_per_gpu": 4}, "takes 1 to 3"),
        ({"scale_out.breakout": "4x100"}, "does not add up"),
        ({"scale_out.planes": 2}, "evenly over 2 planes"),
        ({"scale_out.oversubscription": "1:4"}, "the larger first"),
        ({"scale_up.links_per_switch": [3, 3]}, "one for each switch"),
        ({"racks": 3, "rack.populated": [72, 68]}, "each of the 3 racks"),
        ({"rack.populated": []}, "populated"),
        ({"vpods.a": "0-7", "vpods.b": "7-9"}, "GPU 7 is in another vPod"),
        ({"vpods.a": "70-72"}, "vpods.a"),
        ({"scale_out": 3}, "is a table"),
        ({"racks": True}, "racks"),
        ({"rack.gpus": {"value": 8, "status": "guessed"}}, "unknown status"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        load_cluster(helios(), settings=settings)


def test_a_lone_server_refuses_what_needs_a_network(write):
    path = write("bare.toml", BARE)
    with pytest.raises(InputError, match="no scale-out network"):
        load_cluster(path, 2)
    with pytest.raises(InputError, match=r"routing\.scale_out has no meaning"):
        load_cluster(path, settings={"routing.scale_out": "ecmp"})


def test_another_design_drops_the_inherited_settings_that_it_has_no_use_for(write):
    mesh = load_cluster(write("bare.toml", BARE), settings={"scale_up.design": "Mesh"})
    assert "scale_up.switches" not in mesh.topology.figures
    assert mesh.graph.number_of_edges() == 4 * 3
    ecmp = helios().overridden({"routing.scale_out": "ecmp", "routing.connections": 4})
    assert load_cluster(ecmp, settings={"routing.scale_out": "spray"}).settings.routing.connections == 1
    side_by_side = {"routing.scale_out": "spray", "routing.connections": 4}
    assert "routing.connections" not in load_cluster(helios(), settings=side_by_side).topology.figures


@pytest.mark.parametrize("nics", [1, 2, 3])
@pytest.mark.parametrize("breakout", [None, 1, 4])
def test_the_plane_counts_that_an_error_offers_can_be_built(nics, breakout):
    settings = {"scale_out.nics_per_gpu": nics} | ({"scale_out.breakout": breakout} if breakout else {})
    with pytest.raises(InputError, match="set planes to one of") as error:
        load_cluster(helios(), settings=settings | {"scale_out.planes": 29})
    for planes in str(error.value).rpartition("one of ")[2].rstrip(".").split(", "):
        wiring = load_cluster(helios(), settings=settings | {"scale_out.planes": planes}).wiring
        assert wiring.role("leaf").owners.max() + 1 == int(planes)


def test_ranks_are_spread_evenly_over_uneven_racks():
    cluster = load_cluster(helios(), settings={"rack.populated": "4,1,3"})
    assert cluster.spread_ranks(5).tolist() == [0, 1, 4, 5, 6]


@pytest.mark.parametrize("end", ["nan", "inf", "1979-05-27", "[nan]", "{ a = 1 }"])
def test_a_range_holds_only_what_a_setting_could_be(tmp_path, end):
    path = tmp_path / "mine.toml"
    path.write_text(f'extends = "h100"\nscale_up.efficiency = {{ value = 0.9, range = [0.8, {end}] }}')
    with pytest.raises(InputError, match=r"mine.toml: scale_up.efficiency: range\[1\]: .* is not a number"):
        load_cluster(path)


@pytest.mark.parametrize("description", ["h100, fitted to my logs", "h100 fitted to my logs"])
def test_a_description_never_changes_a_time(description, tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text(f'extends = "h100"\ndescription = "{description}"\n')
    [described], [plain] = (bench(load_cluster(t, 2), "all-reduce", "1MiB") for t in (path, "h100"))
    assert described.time_s == plain.time_s
