"""Logs in JSON and CSV. On 4 ranks, 1 MB in 100 us is 10 GB/s, and an all-reduce's bus bandwidth 15."""

import json

import pytest

from formats.logs.reading import read_log
from fuzzing import fuzz
from rackfabric.base.errors import InputError


def result(size, time_us):
    timing = {
        "time": time_us,
        "alg_bw": size / time_us / 1e3,
        "bus_bw": 1.5 * size / time_us / 1e3,
        "nwrong": 0,
    }
    about = {"size": size, "count": size // 4, "type": "float", "redop": "sum", "root": "  -1"}
    return {**about, "out_of_place": timing, "in_place": {**timing, "time": 1}}


DEVICES = [{"rank": rank, "hostname": f"host{rank // 2}", "device": rank % 2} for rank in range(4)]
DOCUMENT = json.dumps(
    {
        "args": ["/home/hunter2/all_reduce_perf", "--token", "hunter2"],
        "env": ["TOKEN=hunter2", "hunter2 8 2 float sum -1 5.0 0.00 0.00 0"],
        "config": {"devices": DEVICES},
        "results": [result(10**6, 100), result(10**7, 500)],
        "out_of_bounds": {"count": 0},
    },
    indent=1,
)
CSV = """numCycle,collective,ranks,rankspernode,gpusperrank,size,type,redop,inplace,time,algbw,busbw,#wrong
0,"AllReduce",2,4,2,1,1000000,"float","sum",0,100.0,10.00,15.00,"0"
0,"AllReduce",2,4,2,1,1000000,"float","sum",1,200.0,5.00,7.50,"0"
0,"AllReduce",2,4,2,1,10000000,"float","sum",0,500.0,20.00,30.00,"0"
"""
KEYS = ["name", "nodes", "ranks", "ranksPerNode", "gpusPerRank", "size", "type", "redop", "inPlace", "time"]
RECORDS = [
    dict(zip([*KEYS, "algBw", "busBw", "wrong"], json.loads(f"[{line}]")[1:], strict=True))
    for line in CSV.splitlines()[1:]
]
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.log"


@pytest.mark.parametrize(
    "text",
    [
        DOCUMENT,
        DOCUMENT.replace("all_reduce_perf", "a.out"),
        CSV,
        CSV.replace("collective,", "collective,nodes,"),
        "Results\n" + CSV.replace(",", ";").replace(".", ",").upper(),
        CSV.replace(",2,4,2,1,", ",2,2,1,2,"),
        CSV + '0,"AllReduce",2,4,2,1,100000000,"float","sum",0,40',
        JSON_LINES.replace("AllReduce", "allreduce", 1),
        JSON_LINES + '{"name": "AllReduce", "si',
        json.dumps(RECORDS, indent=2),
    ],
    ids=range(10),
)
def test_every_form_gives_the_out_of_place_rows(path, text):
    path.write_text(text)
    (sweep,) = read_log(path)
    assert (sweep.collective, sweep.ranks, sweep.nodes) == ("all-reduce", 4, 2)
    assert (sweep.size_bytes.tolist(), sweep.time_s.tolist()) == ([1e6, 1e7], [1e-4, 5e-4])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (DOCUMENT.replace('"count": 0', '"count": 2'), "wrong values"),
        (DOCUMENT[:-40], "cut short"),
        (DOCUMENT.replace('"time": 500', '"time": NaN'), r"results\[1\]: time"),
        (CSV.replace('7.50,"0"', '7.50,"9"'), "wrong values"),
        (CSV.replace("100.0", "fast"), "line 2: time"),
    ],
    ids=range(5),
)
def test_a_log_that_cannot_be_used_says_why(path, text, cause):
    path.write_text(text)
    with pytest.raises(InputError, match=cause):
        read_log(path)


@pytest.mark.parametrize("text", [DOCUMENT, CSV, JSON_LINES], ids=["document", "csv", "lines"])
def test_damaged_logs_are_read_or_refused_and_never_show_the_environment(path, text):
    results, messages = fuzz(read_log, text, path)
    assert "hunter" not in repr(results) + repr(messages)


def assert_is_the_all_reduce(sweep):
    assert (sweep.collective, sweep.ranks, sweep.nodes) == ("all-reduce", 4, 2)
    assert (sweep.size_bytes.tolist(), sweep.time_s.tolist()) == ([1e6, 1e7], [1e-4, 5e-4])


DEBUG = "host0:25:25 [0] NCCL INFO Connected all rings\n"
LABELS = ["", "[0] ", " 0: ", "[1,0]<stdout>:", "2026-01-05T10:00:{:02}Z ", "\x1b[36m(w, pid=7)\x1b[0m "]


def labelled(label, text):
    return "".join(label.format(n % 60) + line for n, line in enumerate(text.splitlines(keepends=True)))


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize(
    "text",
    [
        DOCUMENT,
        JSON_LINES,
        json.dumps(json.loads(DOCUMENT)),
        json.dumps(RECORDS, indent=2),
        DEBUG * 1000 + DOCUMENT,
        DOCUMENT.replace(' "results"', DEBUG + ' "results"'),
        f"Starting\n{DOCUMENT}\nDone\nExit status 0\n",
        JSON_LINES.replace("\n", "\n[1767607200.5] [host0:7] UCX WARN no such device\n"),
        DOCUMENT.replace("\n", "\n  \n" + DEBUG, 1),
        CSV,
    ],
    ids=range(10),
)
def test_a_launchers_labels_and_other_output_are_passed_over(path, label, text):
    path.write_text(labelled(label, text))
    (sweep,) = read_log(path)
    assert_is_the_all_reduce(sweep)
    assert sweep.notes == ()


@pytest.mark.parametrize("label", ["[0] ", "[1,0]<stdout>:"])
def test_a_label_may_fall_inside_a_number(path, label):
    path.write_text(labelled(label, DOCUMENT).replace('"time": 500', f'"time": 5{label}00'))
    assert_is_the_all_reduce(*read_log(path))


def test_a_record_that_lost_its_start_is_noted(path):
    path.write_text(JSON_LINES.replace('\n{"name"', '\nme"', 1))
    (sweep,) = read_log(path)
    assert sweep.notes == ("The row at line 2 is incomplete, and is left out.",)


@pytest.mark.parametrize("label", ["", "launcher: "])
def test_a_line_of_json_does_not_hide_a_printed_table(path, label):
    header = "# size count type redop root time algbw busbw #wrong"
    path.write_text(
        f'{label}{{"env": [], "args": []}}\n{header}\n1000000 250000 float sum -1 100 10.00 15.00 0'
    )
    assert read_log(path)[0].time_s.tolist() == [1e-4]


def test_the_times_of_single_iterations_are_passed_over(path):
    document = json.loads(DOCUMENT)
    for one in document["results"]:
        one["out_of_place_per_iter"] = one["in_place_per_iter"] = {"min": 3, "cv": 1.37, "times": [3, 4]}
    path.write_text(labelled("0: ", json.dumps(document, indent=1)))
    assert_is_the_all_reduce(*read_log(path))


def test_a_document_tells_its_groups_its_aggregated_calls_and_what_was_forced(path):
    document = json.loads(DOCUMENT)
    devices = [{"rank": r, "group": r % 2, "hostname": f"host{r // 4}", "device": r % 4} for r in range(8)]
    document["config"] = {"aggregated_iterations": 4, "devices": devices}
    document["env"] = ["NCCL_PROTO=LL", "NCCL_ALGO=Ring", "LAST_COMMAND=NCCL_ALGO=Tree NCCL_NVLS_ENABLE=0"]
    path.write_text(json.dumps(document))
    (sweep,) = read_log(path)
    assert (sweep.groups, sweep.aggregated) == (((0, 2, 4, 6), (1, 3, 5, 7)), 4)
    assert sweep.forced == (("NCCL_ALGO", "Ring"), ("NCCL_PROTO", "LL"))


@pytest.mark.parametrize("label", ["", "0: "])
@pytest.mark.parametrize("text", [JSON_LINES, CSV], ids=["lines", "csv"])
def test_a_command_before_the_records_tells_what_was_forced(path, label, text):
    path.write_text("+ export NCCL_ALGO=Tree\n" + labelled(label, text))
    assert read_log(path)[0].forced == (("NCCL_ALGO", "Tree"),)


def test_damaged_labelled_logs_never_show_the_environment(path):
    results, messages = fuzz(read_log, labelled("[0] ", DOCUMENT), path)
    assert "hunter" not in repr(results) + repr(messages)
