"""Public logs, held against the index that describes them."""

import csv
from pathlib import Path

import pytest

from formats.logs.reading import read_log
from rackfabric.base.errors import InputError

SAMPLES = Path(__file__).resolve().parents[4] / "shared" / "samples" / "logs"
pytestmark = pytest.mark.skipif(
    not SAMPLES.is_dir(), reason="the public sample logs are not beside the checkout"
)

FIVE = ["all-reduce", "all-gather", "reduce-scatter", "all-to-all", "send-recv"]
COLLECTIVES_AND_NODES = {
    "a100_old_allgather.log": (["all-gather"], 1),
    "a100_old_allreduce.log": (["all-reduce"], 1),
    "a100_old_alltoall.log": (["all-to-all"], 1),
    "a100_old_mpirun_tags_info.log": (["all-reduce"], 2),
    "a100_srun_label_info.log": (["scatter"], 2),
    "gb300_ranks_elided.log": (["all-to-all"], 16),
    "h100_five_collectives_one_file.log": (FIVE, 10),
    "h100_markdown_hashes_stripped.txt": (["all-reduce"], None),
    "h100_mpirun_tags_inside_rows.log": (["all-reduce"], 2),
    "mi355x_rccl_alltoall_2node.log": (["all-to-all"], 2),
    "mi355x_rccl_blank_gpu_name.log": (["all-gather"], 1),
    "nccl_json_allreduce.json": (["all-reduce"], 1),
    "rccl_csv_allgather.csv": (["all-gather"], None),
    "rccl_json_lines_alltoall.json": (["all-to-all"], 1),
    "v100_old_error_column.log": (["all-reduce"], 2),
}
SAVED_AS = {
    "is": str.encode,
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "collapsed": lambda text: "\n".join(" ".join(line.split()) for line in text.split("\n")).encode(),
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("name", COLLECTIVES_AND_NODES)
def test_a_log_gives_the_rows_in_the_index(tmp_path, name, saved_as):
    index = csv.DictReader((SAMPLES / "INDEX.csv").read_text().splitlines())
    listed = next(row for row in index if row["file"] == name)
    path = tmp_path / "broadcast_4_gpus.log"
    path.write_bytes(SAVED_AS[saved_as]((SAMPLES / name).read_text()))
    collectives, nodes = COLLECTIVES_AND_NODES[name]
    sweeps = read_log(path, collective="scatter" if collectives == ["scatter"] else None)
    assert [sweep.collective for sweep in sweeps] == collectives
    assert {(sweep.ranks, sweep.nodes) for sweep in sweeps} == {(int(listed["ranks"]), nodes)}
    assert sum(len(sweep.time_s) for sweep in sweeps) == int(listed["data_rows"])
    assert sweeps[-1].size_bytes[-1] == int(listed["last_size_bytes"])
    assert sweeps[-1].time_s[-1] == pytest.approx(float(listed["last_out_of_place_time"]) * 1e-6, rel=1e-12)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("b200_failed_hypercube.log", "FAILED"),
        ("mi355x_two_runs_interleaved.log", "interleaved"),
        ("a100_srun_label_info.log", "gather or scatter. Give --collective"),
    ],
)
def test_a_log_that_cannot_be_used_says_why(name, cause):
    with pytest.raises(InputError, match=cause):
        read_log(SAMPLES / name)
