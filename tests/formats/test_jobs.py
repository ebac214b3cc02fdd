"""Traces of jobs, in each format."""

from pathlib import Path

import pytest
from pytest import approx

from fuzzing import fuzz
from rackfabric import InputError
from rackfabric.formats.jobs import read_jobs
from rackfabric.workloads.queue.mix import MIXES

SAMPLES = Path(__file__).resolve().parents[3] / "shared" / "samples" / "jobs"
needs_samples = pytest.mark.skipif(not SAMPLES.exists(), reason="the public traces are not here")
T0, T1, T2, T3 = (f"2025-03-01T00:0{minute}:00" for minute in range(4))
SACCT = f"""JobID|Submit|Start|End|TimelimitRaw|SubmitLine|AllocTRES
a|{T0}|{T1}|{T2}|10|sbatch --wrap 'x
z'|cpu=8,gres/gpu:h100=8,gres/gpu=8,node=1
a.batch|{T1}|{T1}|{T2}|||cpu=8,gres/gpu=8,node=1
b|{T1}|{T1}|{T3}|UNLIMITED|x | y|cpu=1,gres/gpu:a100=1,gres/gpu:h100=1,gres/gpumem=80G
pending|{T1}|Unknown|Unknown|10||
cpu|{T1}|{T1}|{T2}|10||cpu=1,node=1
"""
SAME_JOBS = {
    "sacct": SACCT,
    "sacct in columns": f"""JobID              Submit    Elapsed  Timelimit  AllocTRES
----- ------------------- ---------- ---------- ----------
a     {T0}   00:01:00      10:00 gres/gpu=8
b     {T1} 0-00:02:00  UNLIMITED gres/gpu=2
""",
    "plain": "id,submit_s,gpus,duration_s,limit_s\nb,60,2,120,\na,0,8,60,600\n",
    "units": "Job ID;Submit (min);GPUs;Duration (min);Time limit\na;0;8;1;00:10:00\nb;1;2;2;\n",
    "kalos": f"job_id,gpu_num,submit_time,start_time,end_time,duration,limit\na,8,{T0},{T1},{T2},120,600\n"
    f"b,2,{T1},{T1},{T3},120,\nc,1,{T1},,,5,\n",
    "alibaba": "job_name,gpu_request,worker_num,submit_time,duration,limit\n"
    "a,4,2,0,60,600\nb,0.5,2,60,120,\n",
    "swf": f"; Note: x\n 1  0 5 60 8 -1 -1 8 600{' -1' * 9}\n2 60 0 120 -1 -1 -1 2 -1{' -1' * 9}\n"
    f"3 70 0 -1 4 -1 -1 4 9{' -1' * 9}\n",
}


@pytest.mark.parametrize("name", SAME_JOBS)
def test_each_format_gives_the_same_two_jobs(saved, name):
    trace = read_jobs(saved(SAME_JOBS[name]))
    assert trace.ids == (["1", "2"] if name == "swf" else ["a", "b"])
    columns = [column.tolist() for column in (trace.submit_s, trace.gpus, trace.duration_s, trace.limit_s)]
    assert columns == [[0, 60], [8, 2], [60, 120], [600, 120]]


def test_a_limit_is_read_as_slurm_reads_it(saved):
    rows = [f"0,1,5,{limit}" for limit in ("12:30", "1-12:30", "1-00:12:30")]
    trace = read_jobs(saved("\n".join(["submit_s,gpus,duration_s,limit_s", *rows])))
    assert trace.limit_s.tolist() == [750, 36.5 * 3600, 86_400 + 750]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("submit_s,gpus\n0,1\n", "lacks duration_s"),
        ("submit_s,gpus,duration_s\n0,1,5\n1,-2,5\n", "line 3: the number of GPUs is negative"),
        ("submit_s,gpus,duration_s\n0,1,\n", "line 2: duration_s: give the time"),
        ("submit_s,gpus,duration_s\n0,0,5\n", "no job ran on a GPU"),
        (f"JobID|Submit|Elapsed\n1|{T0}|00:01:00\n", "lacks AllocTRES. Run sacct"),
        (f"1|{T0}|cpu=1,gres/gpu=1\n", "no header names its fields"),
        (f"JobID|Submit|Elapsed|AllocTRES\n1|{T0}|00:01:00|billing=4+\n", "cut the resources short"),
        (f"1 0 5 60 8 -1 -1 8 600{' -1' * 9}\n2 0 5\n", "line 2: the job has 3 fields"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(saved, text, message):
    with pytest.raises(InputError, match=message):
        read_jobs(saved(text))


@pytest.mark.parametrize("name", ["sacct", "plain", "swf"])
def test_a_damaged_file_is_read_or_refused(tmp_path, name):
    traces, _ = fuzz(read_jobs, SAME_JOBS[name], tmp_path / "jobs")
    assert all((trace.gpus > 0).all() and (trace.duration_s >= 0).all() for trace in traces)


@needs_samples
def test_both_real_outputs_of_sacct():
    sonar, meta = (read_jobs(SAMPLES / f"sacct-{name}.txt") for name in ("sonar", "meta-gcm"))
    first = sonar.ids.index("1879824")  # It lists its one GPU twice, and has run for 1,192,379 s so far.
    assert (sonar.gpus[first], sonar.duration_s[first], sonar.limit_s[first]) == (1, 1_192_379, 20_160 * 60)
    assert not any("." in name for name in sonar.ids)
    assert dict(zip(meta.ids, meta.gpus, strict=True)) == {"200131": 2048, "201729": 1024, "201844": 256}


@needs_samples
def test_the_shipped_mix_is_the_published_table():
    published = read_jobs(SAMPLES / "acme-kalos-sizes.csv")
    for name, column in vars(MIXES["kalos"]).items():
        assert column == approx(getattr(published, name))
