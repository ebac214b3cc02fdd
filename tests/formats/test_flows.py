import numpy as np
import pytest

from fuzzing import fuzz
from rackfabric import run
from rackfabric.base.errors import InputError, InputNote
from rackfabric.formats import traffic
from rackfabric.formats.traffic import read_flows

FLOWS = [(0, 1, 1500), (0, 2, 20), (1, 0, 30.5), (2, 1, 40)]
FORMS = [
    "src,dst,bytes\n0,1,1.5 kB\n0,2,20\n1,0,30.5\n2,1,40\n",
    "Traffic, run 3\nSize;From;To\n1500;0;1\n20;0;2\n30,5;1;0\n40;2;1\n",
    "0,1500,20\n30.5,0,0\n0,40,0\n",
    "Bytes from row to column\n\n0;1,5 kB;20;\n30,5;0;0;\n0;40;0;\n",
    "# saved by NumPy\n0.0e+00 1.5e+03 2.0e+01\n3.05e+01 0.0e+00 0.0e+00\n0.0e+00 4.0e+01 0.0e+00\n",
    ",1500,20\n30.5,,0\n0,40,\n",
    ",0,1,2\n0,0,1500,20\n1,30.5,0,0\n2,0,40,0\n",
    ",0,1,2\n0,,1500,20\n1,30.5,,\n2,,40,\n",
    "src\\dst,GPU 2,GPU 0,GPU 1\nGPU 1,0,30.5,-\nGPU 0,20,-,1500\nGPU 2,-,0,40\n",
    ",c,a,b\na,20,0,1500\nb,0,30.5,0\nc,0,0,40\n",
    "0,1,2\n0,1500,20\n30.5,0,0\n0,40,0\n",
    "rank0,rank1,rank2\n0,1500,20\n30.5,0,0\n0,40,0\n",
    "gpu0,0,1500,20\ngpu1,30.5,0,0\ngpu2,0,40,0\n",
]


def flows(path, ranks=4):
    return list(zip(*(column.tolist() for column in read_flows(path, ranks)[:3]), strict=True))


@pytest.mark.parametrize("text", FORMS)
def test_lists_and_matrices_give_the_same_flows(saved, text):
    assert sorted(flows(saved(text))) == FLOWS


def test_repeats_and_the_diagonal_are_kept_in_order(saved):
    assert flows(saved("src,dst,bytes\n1,1,5\n0,1,2\n0,1,2\n")) == [(1, 1, 5), (0, 1, 2), (0, 1, 2)]
    assert flows(saved("5,6\n7,8\n")) == [(0, 0, 5), (0, 1, 6), (1, 0, 7), (1, 1, 8)]


def test_random_matrices_read_back(saved):
    rng = np.random.default_rng(0)
    for _ in range(40):
        ranks = int(rng.integers(2, 40))
        matrix = rng.integers(100, 10**12, (ranks, ranks)) * (rng.random((ranks, ranks)) < 0.7)
        matrix[0, 1] = 100
        rows = [[str(cell) for cell in row] for row in matrix]
        if rng.random() < 0.5:
            rows = [["", *map(str, range(ranks))], *([str(rank), *row] for rank, row in enumerate(rows))]
        src, dst, size, *_ = read_flows(saved("\n".join(map(str(rng.choice([*",;\t|"])).join, rows))), ranks)
        read = np.zeros((ranks, ranks))
        read[src, dst] = size
        assert (read == matrix).all()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no flows"),
        ("src,dst,bytes\n", "no rows"),
        ("src,dst,bytes\n0,1,0\n", "no flows"),
        ("0,0\n0,0\n", "no flows"),
        ("src,dst\n0,1\n", "lacks bytes"),
        ("src,dst,bytes\n0,1,5\n0,4,5\n", "line 3: dst: there is no rank 4"),
        ("src,dst,bytes\n-1,1,5\n", "line 2: src: there is no rank -1"),
        ("src,dst,bytes\n0.5,1,5\n", "line 2: src: '0.5' is not a whole number"),
        ("src,dst,bytes\n0,1,5\n0,1,-5\n", "line 3: bytes: .*negative"),
        ("src,dst,bytes\n0,1,NaN\n", "line 2: bytes: 'NaN'"),
        ("src,dst,bytes\n0,1,1e30\n", "line 2: bytes: .*limit"),
        ("0,5\nnan,0\n", "line 2: to rank 0: 'nan'"),
        ("0,x,5\n5,0,5\n5,5,0\n", "line 1: to rank 1: 'x'"),
        ("0,5,5\n5,0\n5,5,0\n", "line 2: the row has 2 cells"),
        ("0,5\n5,0,5\n5,5,0\n", "line 1: the row has 2 cells"),
        ("0,1,500\n1,0,500\n", "no header"),
        ("0,1,500\n1,2,500\n2,0,500\n", "matrix or a list"),
        ("9,9,9,9,9\n" * 5, "5 ranks, but the job has only 4"),
        (",3,4\n3,0,50\n4,50,0\n", "line 3: there is no rank 4"),
        ("x,1,2\n3,0,50\n0,50,0\n", "every rank once"),
        (",a,b\na,0,5\nc,5,0\n", "every rank once"),
    ],
)
def test_a_fault_is_named_with_its_line(saved, text, cause):
    with pytest.raises(InputError, match=cause):
        flows(saved(text))


@pytest.mark.parametrize("text", FORMS)
def test_damaged_files_give_valid_flows_or_are_refused(tmp_path, text):
    results, _ = fuzz(flows, text, tmp_path / "a.csv", trials=40)
    assert all(0 <= src < 4 and 0 <= dst < 4 and 0 <= size <= 1e18 for r in results for src, dst, size in r)


@pytest.mark.parametrize(
    "text",
    [
        ",0,1,2,Summe\n0,0,1500,20,1520\n1,30.5,0,0,30.5\n2,0,40,0,40\nSumme,30.5,1540,20,1590.5\n",
        "0,1500,20,1520\n30.5,0,0,30.5\n0,40,0,40\n30.5,1540,20,1590.5\n",
        "0,1500,20,1520\n30.5,0,0,30.5\n0,40,0,40\n30.5,1540,20,\n",
        ",a,b,c,d\na,0,1500,20,1520\nb,30.5,0,0,30.5\nc,0,40,0,40\nd,30.5,1540,20,\n",
        ",all,0,1,2\nall,1590.5,30.5,1540,20\n0,1520,0,1500,20\n1,30.5,30.5,0,0\n2,40,0,40,0\n",
        "0,1500,20,1.5 kB\n30.5,0,0,30.5\n0,40,0,40\n30.5,1.5 kB,20,1.6 kB\n",
        ",0,1,2,合计\n0,0,1500,20,1520\n1,30.5,0,0,30.5\n2,0,40,0,40\n",
        "src,dst,bytes\n0,1,1500\n0,2,20\n1,0,30.5\n2,1,40\nTotaal,,1590.5\n",
    ],
)
def test_totals_are_known_by_their_sums(text, saved):
    with pytest.warns(InputNote, match="totals"):
        assert flows(saved(text)) == FLOWS


def test_a_column_that_is_not_used_gets_a_note(saved):
    with pytest.warns(InputNote, match="priority"):
        assert flows(saved("src,dst,bytes,priority\n0,1,5,high\n")) == [(0, 1, 5)]


@pytest.mark.parametrize(
    ("column", "late"), [("start_ms", "500"), ("Start (us)", "500000"), ("start", "0.5 s")]
)
def test_flows_start_at_their_times(column, late, saved):
    path = saved(f"src,dst,bytes,{column}\n0,1,18 GB,\n0,1,36 GB,{late}\n")
    [job] = run({"job": [{"steps": [{"traffic": str(path)}]}]}, cluster={"ideal": True}).jobs
    assert job.time_s == pytest.approx(0.5 + 36 / 1800)


@pytest.mark.parametrize("text", ["0,5,5\n5,0,5\n5,5,0\n", ",1,2,3\n1,0,5,5\n2,5,0,5\n3,5,5,0\n"])
def test_three_ranks_with_even_traffic_have_no_totals(text, saved):
    assert len(flows(saved(text))) == 6


def test_a_rank_that_a_reader_let_through_is_refused(saved, monkeypatch):
    careless = traffic.Flows(np.array([0]), np.array([99]), np.array([1.0]))
    monkeypatch.setattr(traffic, "_READERS", (lambda *_: careless,))
    with pytest.raises(InputError, match="no rank 99"):
        traffic.read_flows(saved("anything"), 4)
