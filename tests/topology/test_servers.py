import re

import pytest

from rackfabric import InputError, load_cluster


@pytest.mark.parametrize(
    ("preset", "settings", "words"),
    [
        ("h100", {}, "2 servers"),
        ("gh200", {}, "2 servers"),
        ("helios", {}, "2 racks"),
        ("helios", {"rack.gpus": 8}, "2 racks"),  # It has trays.
        ("h100", {"rack.gpus": 32}, "2 racks"),
    ],
)
def test_a_small_domain_without_trays_is_a_server(preset, settings, words):
    assert load_cluster(preset, 2, settings=settings).racks_in_words == words


@pytest.mark.parametrize("word", ["rack", "server", "node"])
def test_a_server_has_three_spellings(word):
    cluster = load_cluster("h100", settings={f"{word}s": 8})
    assert cluster.find_parts(f"{word}5").gpus.tolist() == list(range(40, 48))
    with pytest.raises(InputError, match=f"{word} numbers run from 0 to 7"):
        cluster.find_parts(f"{word}8/gpu0")


def test_messages_count_servers():
    with pytest.raises(
        InputError, match=r"16 GPUs of 2 servers of h100\. Use 16 ranks or fewer, or 3 servers"
    ):
        load_cluster("h100", 2).spread_ranks(17)
    with pytest.raises(InputError, match=r"for 9 servers on 64-port .* up to 8 servers"):
        load_cluster("h100", 9, settings={"scale_out.tiers": 1})


def test_only_generated_parts_of_servers_get_another_label(saved):
    assert load_cluster("h100", 2).part_label("rack1/gpu0/nic0") == "server1/gpu0/nic0"
    assert load_cluster("helios").part_label("rack0/gpu0") == "rack0/gpu0"
    real = load_cluster("h100", fabric=saved("from,to,rate\nrack1a,leaf0,400\nrack1b,leaf0,400\n"))
    assert real.part_label("rack1a/gpu0") == "rack1a/gpu0"


def test_an_answer_speaks_of_servers_and_its_data_keeps_the_parts_names(cli):
    words = [
        "bench",
        "all-to-all",
        "--size",
        "1GB",
        "-t",
        "h100",
        "--nodes",
        "2",
        "--degrade",
        "server1/gpu0/nic0=0.5",
    ]
    text = cli(*words).out
    assert "on 2 servers of h100" in text and "rack" not in text.replace("rackfabric", "")
    assert "nic: rack1/gpu0/nic0" in cli(*words, "--format", "json").out


def test_a_host_has_no_more_gpus_than_its_rack(saved):
    fabric = saved("from,to,rate\na,leaf0,400\nb,leaf0,400\n")
    cluster = load_cluster("helios", fabric=fabric, settings={"rack.gpus": 2})  # Its trays take 4.
    assert (cluster.racks, cluster.gpus) == (2, 4)


JOB = '[[job]]\nsteps = [{ collective = "all-to-all", size = "1 GB" }]\n'
SLOW = ["--degrade", "server1/gpu0/nic0=0.5"]


@pytest.mark.parametrize(
    ("command", "tables", "flags", "words"),
    [
        ("run", "", ["--fail", "server1/gpu0"], "server1/gpu0 is dead"),
        ("run", "", ["--fail", "server1/gpu*/nic*"], "(server0/gpu0) cannot reach rank 8 (server1/gpu0)"),
        ("sweep", "[vary]\nseed = [1, 2]", SLOW, "nic: server1/gpu0/nic0"),
        ("plan", '[plan]\ntime = "1 ms"\nphases = [2]', SLOW, "servers 2"),
        ("plan", '[plan]\ntime = "1 ms"', SLOW, "bottleneck nic: server1/gpu0/nic0"),
        ("resilience", '[resilience]\ntrials = 1\nsingles = "server*/gpu*/nic*"', [], "server0/gpu0/nic0"),
    ],
)
def test_errors_and_studies_speak_of_servers(cli, tmp_path, command, tables, flags, words):
    (tmp_path / "s.toml").write_text(f'cluster = {{ topology = "h100", servers = 2 }}\n{JOB}{tables}')
    found = cli(command, "s.toml", "--details", *flags, *(["--workers", 1] if tables else []))
    text = " ".join((found.out + found.err).split())
    assert words in text and not re.search(r"\brack(?!fabric)", text)


def test_the_bill_and_the_faults_speak_of_servers(cli):
    text = cli("describe", "-t", "h100", "--nodes", 2, "--details", *SLOW).out
    assert "GPUs, with their servers" in text and "rack1" not in text
