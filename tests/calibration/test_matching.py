"""From logs to set-ups. The expected values are read off the logs."""

from pathlib import Path

import pytest

from rackfabric.base.errors import InputError
from rackfabric.calibration.evidence import read_evidence
from rackfabric.calibration.fleet import Fleet
from rackfabric.calibration.sweeps import Setup

CASES = Path(__file__).parents[1] / "formats" / "logs" / "cases"


def matched(path, system=None, ranks=None):
    evidence = read_evidence(path, ranks=ranks)
    return list(map(Fleet(evidence, system, {}).measured, evidence.sweeps))


def changed(tmp_path, name, old, new):
    (tmp_path / name).write_text((CASES / name).read_text().replace(old, new))
    return tmp_path / name


def test_runs_that_list_no_hosts_fill_servers():
    first, second = matched(CASES / "two-rank-counts.log", "h100")
    assert (first.setup, second.setup) == (
        Setup("h100", 2, 16, "all-reduce"),
        Setup("h100", 4, 32, "all-reduce"),
    )
    assert all("taken to fill" in one.notes[-1] for one in (first, second))


def send_recv(tmp_path):
    text = "# Collective test starting: sendrecv_perf\n1000000 250000 float sum -1 100.0 10.00 10.00 0\n"
    (tmp_path / "a.log").write_text(text)
    return tmp_path / "a.log"


def test_ranks_that_cannot_fill_servers_need_their_hosts(tmp_path):
    with pytest.raises(InputError, match=r"a\.log, line 2: .*Give --nodes"):
        matched(send_recv(tmp_path), "h100", ranks=20)


def test_an_unknown_gpu_asks_for_a_preset_and_nothing_else(tmp_path):
    for (one,) in (matched(CASES / "unknown-gpu.log"), matched(send_recv(tmp_path), ranks=128)):
        (note,) = one.notes
        assert one.by_default
        assert "no verdict" in note and "Give -t" in note
    assert not matched(CASES / "unknown-gpu.log", "mi300x")[0].by_default


@pytest.mark.parametrize(
    ("gpu", "preset"),
    [
        ("NVIDIA GH200 120GB", "gh200"),
        ("NVIDIA H200", "h200"),
        ("NVIDIA B300 SXM6 AC", "b300"),
        ("NVIDIA GB300", "gb300-nvl72"),
        ("AMD Instinct MI325X", "mi325x"),
        ("NVIDIA L40S", "l40s"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtx-pro-6000"),
        ("NVIDIA RTX 6000 Ada Generation", None),
        ("NVIDIA L40", None),
    ],
)
def test_the_gpus_name_chooses_the_preset(tmp_path, gpu, preset):
    (one,) = matched(changed(tmp_path, "unknown-gpu.log", "AMD Radeon RX 7900 XTX", gpu))
    assert (None if one.by_default else one.setup.system) == preset


def test_a_split_run_counts_the_ranks_and_domains_of_all_its_groups():
    groups = ((0, 8), (1, 9), (2, 10), (3, 11), (4, 12), (5, 13), (6, 14), (7, 15))
    assert matched(CASES / "split-groups.log")[0].setup == Setup("h100", 2, 16, "all-reduce", groups=groups)


def test_aggregated_calls_and_forced_choices_reach_the_setup(tmp_path):
    path = changed(tmp_path, "per-iteration.log", "agg iters: 1", "agg iters: 4")
    path.write_text("export NCCL_PROTO=Simple NCCL_ALGO=Ring\n" + path.read_text())
    forced = (("NCCL_ALGO", "Ring"), ("NCCL_PROTO", "Simple"))
    assert matched(path)[0].setup == Setup("h100", 2, 16, "all-reduce", aggregated=4, forced=forced)
