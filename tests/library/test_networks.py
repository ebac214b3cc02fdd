"""Versions, transports and forced choices. Expected values are hand arithmetic, or published measurements."""

import pytest
from pytest import approx

import rackfabric
from calibration.made_logs import write_log
from formats.logs.reading import read_log
from rackfabric import InputError, load_cluster
from rackfabric.base.files import shipped
from rackfabric.calibration.table import read_sweeps

MIB = 2**20


def one(name, racks, collective, size="1 GiB", ranks=None, **library):
    settings = {key if "." in key else f"library.{key}": value for key, value in library.items()}
    return rackfabric.bench(load_cluster(name, racks, settings=settings), collective, size, ranks=ranks)[0]


@pytest.mark.parametrize(
    ("given", "version"),
    [("2.27", "2.27"), (2.27, "2.27"), (2.30, "2.30"), (22902, "2.29.2"), ("NCCL 2.9.9+cuda11.2", "2.9.9")],
)
def test_a_version_is_read_as_people_write_it(given, version):
    assert load_cluster("h100", settings={"library.version": given}).settings.library.version == version


@pytest.mark.parametrize(("key", "value"), [("library.version", "newest"), ("scale_out.transport", "tcp")])
def test_an_unknown_version_or_transport_is_refused(key, value):
    with pytest.raises(InputError, match=f"{key}.*{value}"):
        load_cluster("h100", settings={key: value})


@pytest.mark.parametrize(
    ("name", "racks", "ranks", "library", "gbytes_per_s"),
    [
        ("h100", 16, None, {}, 48),
        ("h100", 16, None, {"version": "2.27"}, 14),  # 16 channels hold 8 peers each, so a peer has one.
        ("h100", 16, None, {"version": "2.9"}, 14),
        ("h100", 16, None, {"version": "2.27", "peer_channels": 2}, 28),
        ("h100", 10, 10, {"version": "2.29"}, 28),  # One NIC has 4 channels, for 10 peers.
        ("gb200-nvl72", 2, None, {"version": "2.27"}, 28),  # 64 channels, for 144 peers
        ("helios", 2, None, {}, 0.95 * 300),
    ],
)
def test_send_recv_gets_the_channels_of_its_version(name, racks, ranks, library, gbytes_per_s):
    result = one(name, racks, "send-recv", "8 GiB", ranks, **library)
    assert result.busbw_bytes_per_s == approx(gbytes_per_s * 1e9, rel=0.03)


@pytest.mark.parametrize("name", ["h100", "mi355x", "helios"])
@pytest.mark.parametrize("algorithm", ["ring", "tree"])
def test_a_forced_algorithm_is_used_in_one_domain(name, algorithm):
    assert one(name, 1, "all-reduce", "4 MiB", nccl_algo=algorithm).algorithm == algorithm


def test_a_tree_in_a_mesh_uses_all_its_links_and_nccl_takes_none_unasked():
    ring, tree = (one("mi300x", 1, "all-reduce", "8 GiB", nccl_algo=name).time_s for name in ("ring", "tree"))
    assert ring < tree < 1.25 * ring
    assert one("a100", 1, "all-reduce", "1 KiB").algorithm == "ring"


def test_rccl_has_direct_kernels_by_the_ranks_and_between_a_few_servers():
    scatters = [one("helios", 1, "reduce-scatter", size * MIB, ranks=8).algorithm for size in (60, 64)]
    gathers = [one("mi355x", 4, "all-gather", size * MIB).algorithm for size in (8, 16)]
    assert scatters == gathers == ["direct", "ring"]


@pytest.mark.parametrize(
    ("protocol", "size", "gap_us"),
    [("ll", 64 * 4096, 50), ("ll", 64 * 8192, 100), ("ll", 8 * MIB, 200), ("simple", 64 * MIB, 300)],
)
def test_a_ring_between_domains_keeps_to_the_pace_of_its_messages(protocol, size, gap_us):
    costs = {
        "launch": "0 us",
        "ramp": "0 us",
        "network_ring_step": "50 us",
        "bulk_network_ring_step": "300 us",
    }
    result = one("h100", 8, "all-gather", size, nccl_proto=protocol, **costs)
    assert result.time_s == approx(63 * gap_us * 1e-6 + result.transfer_s / 63)


@pytest.mark.slow
def test_a_forced_ring_on_512_ranks_is_as_slow_as_measured():
    [sweep] = [s for s in read_sweeps() if s.name == "b200_64x8_all_reduce_together0409_ring"]
    for size, measured_s in zip(sweep.size_bytes, sweep.time_s, strict=True):
        if 64 * MIB <= size <= 512 * MIB:
            result = one("b200", 64, "all-reduce", size, nccl_algo="ring")
            assert result.time_low_s <= measured_s <= result.time_high_s


def test_every_preset_with_a_network_names_its_transport():
    clusters = {name: load_cluster(name) for name in shipped.names("topologies")}
    named = {
        n: c.topology.figures["scale_out.transport"].value
        for n, c in clusters.items()
        if c.settings.scale_out
    }
    assert [named[n] for n in ("h100", "mi355x", "helios", "gh200")] == [
        "infiniband",
        "roce",
        "uec",
        "slingshot",
    ]


def test_a_transport_brings_its_figures_but_replaces_none_of_the_users(tmp_path):
    (tmp_path / "mine.toml").write_text('extends = "h100"\n[library]\nscale_out_step = "1 us"\n')
    library = load_cluster(
        tmp_path / "mine.toml", settings={"scale_out.transport": "Slingshot"}
    ).settings.library
    assert library.scale_out_step == 1e-6
    assert library.scale_out_message == load_cluster("gh200").settings.library.scale_out_message
    # Hugging Face measured 132 us for an all-to-all of 1 KiB on 4 servers with EFA.
    assert one("h100", 4, "all-to-all", 1024, **{"scale_out.transport": "efa"}).time_s == approx(
        132e-6, rel=0.2
    )


def log_with(tmp_path, *lines, collective="send-recv", ranks=128, time_s=0.03):
    path = write_log(tmp_path / "a.log", collective, ranks, ranks // 8, [time_s], [2**30])
    path.write_text("\n".join([*lines, path.read_text()]))
    return path


@pytest.mark.parametrize(
    ("line", "version", "transport"),
    [
        ("# nccl-tests version 2.17.8 nccl-headers=22800 nccl-library=22902", "22902", ""),
        (" 0: NCCL version 2.18.3+cuda12.2", "2.18.3", ""),
        ("RCCL version : 2.27.7-HEAD:96a25b5", "2.27.7", ""),
        ("a:1:1 [0] NCCL INFO NET/OFI Selected Provider is efa (found 32 nics)", "", "efa"),
        ("a:1:1 [0] NCCL INFO NET/OFI Selected provider is cxi", "", "slingshot"),
        (
            "a:1:1 [0] NCCL INFO NET/IB : Using [0]mlx5_0:1/RoCE [1]mlx5_1:1/IB [2]mlx5_2:1/IB",
            "",
            "infiniband",
        ),
        ("a:1:1 [0] NCCL INFO NET/IB : Using [0]ionic_0:1/RoCE [RO]; OOB eth0", "", "roce"),
    ],
)
def test_a_log_tells_its_version_and_transport(tmp_path, line, version, transport):
    [sweep] = read_log(log_with(tmp_path, line))
    assert (sweep.library_version, sweep.transport, sweep.forced) == (version, transport, ())


def test_a_logs_version_and_channels_are_predicted_and_its_other_settings_named(tmp_path):
    def predicted(*lines):
        comparison = rackfabric.compare(log_with(tmp_path, *lines), "h100")
        return 2**30 / comparison.points[0].predicted_s / 1e9, " ".join(comparison.answer.warnings)

    old = "NCCL version 2.27.3+cuda12.8"
    assert predicted(old)[0] == approx(14, rel=0.03)
    assert predicted(old, "export NCCL_NCHANNELS_PER_NET_PEER=2")[0] == approx(28, rel=0.03)
    notes = predicted("export NCCL_DEBUG=INFO NCCL_TOPO_FILE=/secret NCCL_BUFFSIZE=1", "unset NCCL_BUFFSIZE")[
        1
    ]
    assert "default: NCCL_TOPO_FILE." in notes and "secret" not in notes


def test_a_calibrated_file_keeps_the_logs_transport_and_version_and_its_own_fit(tmp_path):
    lines = "NCCL version 2.27.3", "a:1:1 [0] NCCL INFO NET/OFI Selected Provider is efa"
    log = log_with(tmp_path, *lines, collective="all-to-all", ranks=16, time_s=0.02)
    rackfabric.calibrate(log, "h100", output=tmp_path / "mine.toml")
    settings = load_cluster(tmp_path / "mine.toml").settings
    assert (settings.scale_out.transport, settings.library.version) == ("efa", "2.27.3")
    assert rackfabric.compare(log, tmp_path / "mine.toml").points[0].predicted_s == approx(0.02, rel=0.01)


def test_a_table_may_name_its_transport_and_version(tmp_path):
    header = "sweep_id,system,domains,ranks,collective,bytes,time_us,transport,library_version\n"
    (table := tmp_path / "a.csv").write_text(
        header + "a,h100,16,128,send-recv,14000000000,1e6,EFA,NCCL 2.27\n"
    )
    assert read_sweeps(table)[0].setup.transport == "efa"
    assert rackfabric.validate(table).points[0].error == approx(0, abs=0.01)
    table.write_text(header + "a,h100,2,16,send-recv,1,1,myrinet,\n")
    with pytest.raises(InputError, match=r"line 2.*myrinet"):
        read_sweeps(table)


@pytest.mark.parametrize(("version", "at_line_rate"), [("2.30", True), ("2.27", False)])
def test_the_band_of_a_send_promises_no_more_than_its_nic_carries(version, at_line_rate):
    result = one("h100", 16, "send-recv", 2**30, version=version)
    wire_s = 2**30 / 50e9
    assert wire_s * (1 - 1e-9) <= result.time_low_s < result.time_s
    assert (result.time_low_s == approx(wire_s)) is at_line_rate
