import pytest
from pytest import approx

from rackfabric import InputError, validate
from rackfabric.calibration.expert_runs import PUBLISHED_EXPERT_RUNS

HEADER = "run_id,source,system,ranks,domains,scale_out_gbps_per_gpu,phase,"
HEADER += "dispatcher,tokens,hidden,top_k,experts,time_us"
ROW = "a,mine,h100,16,2,200,dispatch,per-expert,1000,1000,8,256,320"  # 4 copies of 2 MB, at 25 GB/s


def validated(tmp_path, *rows, header=HEADER):
    (tmp_path / "runs.csv").write_text("\n".join([header, *rows]))
    return validate(tmp_path / "runs.csv", ideal=True)


def test_sources_weigh_equally_however_many_runs_they_have(tmp_path):
    others = [ROW.replace("mine", name).replace("320", time) for name, time in (("b", "400"), ("c", "640"))]
    result = validated(tmp_path, *[ROW] * 9, *others)
    assert [point.error for point in result.points] == approx([0] * 9 + [-0.2, -0.5])
    assert (result.points[0].figure, result.points[0].predicted) == ("time_us", approx(320))
    assert [score.median_error for score in result.scores] == approx([0.2, 0, 0.2, 0.5])


def test_an_even_router_never_picks_two_experts_of_one_gpu(tmp_path):
    [point] = validated(
        tmp_path, ROW.replace("per-expert", "per-gpu") + ",even", header=HEADER + ",router"
    ).points
    assert point.predicted == approx(320)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (",320", ",0", "time_us must be above zero"),
        (",320", ",", "time_us is empty"),
        ("dispatch", "gather", "phase"),
        (",8,256", ",300,256", "only 256 experts"),
        ("16,2", "1,2", "cannot lie in 2 domains"),
        ("16,2", "32,2", "do not fit"),
    ],
)
def test_a_bad_row_is_named(tmp_path, old, new, message):
    with pytest.raises(InputError, match=f"line 3.*{message}"):
        validated(tmp_path, ROW, ROW.replace(old, new))


@pytest.mark.slow
def test_the_published_runs_are_predicted():
    overall, *sources = validate(PUBLISHED_EXPERT_RUNS).scores
    assert overall.runs == 413 and overall.p90_error < 0.3
    assert len(sources) == 6 and all(score.median_error < 0.1 for score in sources)
