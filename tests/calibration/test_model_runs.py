"""`validate` on tables of training and serving runs."""

from pathlib import Path

import pytest
from pytest import approx

import rackfabric
from rackfabric import InputError, load_cluster

MEASURED = Path(__file__).resolve().parents[2] / "benchmarks" / "measured"
TRAINING = (
    "run_id,system,gpus,model,seq_len,global_batch,tp,tokens_per_s_per_gpu,notes\n"
    "a,h100,16,llama-3.1-70b,4096,32,8,1024,it took a day\n"
)
SERVING = (
    "run_id,system,gpus,model,tp,input_tokens,output_tokens,concurrency,load,tpot_s,e2e_s\n"
    "s,h100,8,llama-3.1-70b,8,512,64,4,static,0.02,2\n"
)


@pytest.fixture
def validated(tmp_path):
    def run(text):
        (tmp_path / "t.csv").write_text(text, encoding="utf-8")
        return rackfabric.validate(tmp_path / "t.csv")

    return run


def test_a_training_row_has_a_step_time_and_is_what_train_gives(validated):
    step, rate = validated(TRAINING).points
    assert (step.figure, step.measured, rate.figure) == ("step_time_s", 8, "tokens_per_s_per_gpu")
    direct = rackfabric.train(load_cluster("h100", 2), "llama-3.1-70b", tp=8, global_batch=32)
    assert (step.predicted, step.fits, rate.predicted) == approx(
        (direct.step_time_s, direct.fits, direct.tokens_per_s_per_gpu)
    )


def test_a_serving_row_is_what_serve_gives(validated):
    load = {"context": 512, "output_tokens": 64, "concurrency": 4, "requests": 4, "warm_up": False}
    direct = rackfabric.serve(load_cluster("h100"), "llama-3.1-70b", tp=8, **load)
    assert [point.predicted for point in validated(SERVING).points] == [
        direct.time_per_token_s,
        direct.end_to_end_s,
    ]


@pytest.mark.parametrize("text", [TRAINING, SERVING])
def test_a_table_reads_the_same_as_a_spreadsheet_saves_it_whatever_it_measured(validated, text):
    header, row = text.splitlines()
    saved = (
        f"\ufeffRuns\r\n{header.upper()}\r\n\r\n{row.replace('1024', '7').replace('0.02', '3')}\r\n".replace(
            ",", ";"
        )
    )
    assert [p.predicted for p in validated(saved).points] == [p.predicted for p in validated(text).points]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TRAINING.replace("1024", ""), "line 2: give step_time_s"),
        (TRAINING.replace("1024", "0"), "line 2: tokens_per_s_per_gpu must be above zero"),
        (TRAINING.replace(",8,", ",7,"), "line 2: tp is 7"),
        (SERVING.replace("static", "busy"), "line 2: unknown load"),
        (SERVING.replace("llama-3.1-70b", ""), "line 2: model is empty"),
        (SERVING.replace("e2e_s", "prefill_gpus,decode_gpus").replace(",2\n", ",4,8\n"), "must add up"),
    ],
)
def test_a_bad_row_is_named(validated, text, message):
    with pytest.raises(InputError, match=message):
        validated(text)


def test_the_command_gives_the_points_and_draws_them(cli):
    Path("t.csv").write_text(TRAINING)
    [point, _] = cli("validate", "t.csv", "--format", "json", "--plot", "p.svg").json["points"]
    assert {"run_id", "figure", "measured", "predicted", "fits"} <= point.keys()
    drawn = rackfabric.validate("t.csv").plot().axes[0].lines[-1]
    assert drawn.get_xydata().tolist() == [[8, approx(point["predicted"] / 8)]]


def medians(validation):
    return {(score.figure, score.models): score.median_error for score in validation.scores}


@pytest.mark.slow
def test_the_published_training_runs_meet_their_targets():
    validation = rackfabric.validate(MEASURED / "training.csv")
    found, steps = medians(validation), [p for p in validation.points if p.figure == "step_time_s"]
    assert found["step_time_s", "dense"] <= 0.09 and found["step_time_s", "with experts"] <= 0.14
    assert len(steps) == 93 and sum(not point.fits for point in steps) <= 9


@pytest.mark.slow
def test_the_published_serving_runs_meet_their_targets():
    found = medians(rackfabric.validate(MEASURED / "serving.csv"))
    assert found["tpot_s", "all"] <= 0.13 and found["output_tokens_per_s_per_gpu", "all"] <= 0.16
    assert found["ttft_s", "all"] <= 0.5
