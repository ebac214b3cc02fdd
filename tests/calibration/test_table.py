"""Tables of measured times, read into set-ups."""

import pytest

from rackfabric.calibration.table import read_sweeps

HEADER = "sweep_id,system,domains,ranks,collective,bytes,time_us"


@pytest.mark.parametrize("time_us", [0, 4.5])
def test_a_row_on_one_rank_is_read(tmp_path, time_us):
    path = tmp_path / "a.csv"
    path.write_text(f"{HEADER}\na,h100,1,1,all-reduce,1024,{time_us}\nb,h100,1,8,all-reduce,1024,20\n")
    assert [(series.setup.ranks, series.setup.forced) for series in read_sweeps(path)] == [(1, ()), (8, ())]


@pytest.mark.parametrize(
    "cell",
    [
        "NCCL_ALGO=Ring NCCL_NVLS_ENABLE=0",
        "NCCL_NVLS_ENABLE=0;NCCL_ALGO=Ring",
        "\x1b[1mNCCL_ALGO=Ring NCCL_NVLS_ENABLE=0\x1b[0m",
        "NCCL_ALGO=Ring,NCCL_NVLS_ENABLE=0",
        "NCCL_ALGO = Ring, NCCL_NVLS_ENABLE = 0",
        "SHARP off (NCCL_NVLS_ENABLE=0), NCCL_MIN_NCHANNELS=32 and NCCL_ALGO=Ring.",
    ],
)
def test_forced_variables_are_picked_out_of_their_cell(tmp_path, cell):
    path = tmp_path / "a.csv"
    row = "a,h100,1,8,all-reduce,1024,20"
    path.write_text(f'{HEADER},forced_env\n{row},"{cell}"\n{row},\n')
    forced = (("NCCL_ALGO", "Ring"), ("NCCL_NVLS_ENABLE", "0"))
    assert [series.setup.forced for series in read_sweeps(path)] == [forced, ()]
