"""Logs in JSON and CSV. On 4 ranks, 1 MB in 100 us is 10 GB/s, and an all-reduce's bus bandwidth 15."""

import json

import pytest

from fuzzing import fuzz
from rackfabric.errors import InputError
from rackfabric.formats.logs import read_log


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
        (DOCUMENT.replace('"count": 0', '"count": 2'), "FAILED"),
        (DOCUMENT[:-40], "cut short"),
        (DOCUMENT.replace('"time": 500', '"time": NaN'), r"results\[1\]: time"),
        (CSV.replace('7.50,"0"', '7.50,"9"'), "FAILED"),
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
