import csv
import io
import json

import pytest

TINY = {
    "model_type": "gpt2",
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
    "n_positions": 1024,
    "vocab_size": 50257,
}


def test_train_reports_the_promised_keys_for_a_config_file(cli, tmp_path):
    (tmp_path / "gpt.json").write_text(json.dumps(TINY))
    flags = "--tp 2 --pp 3 --cp 2 --seq-len 512 --global-batch 72 --micro-batch 2 --interleave 2 --zero 2"
    found = cli(
        "train",
        "gpt.json",
        *flags.split(),
        "--recompute",
        "full",
        "--no-sequence-parallel",
        "--format",
        "json",
    ).json
    assert (found["parameters"], found["dp"], found["micro_batches"]) == (124_439_808, 6, 6)
    assert (found["zero"], found["recompute"], found["sequence_parallel"]) == (2, "full", False)
    assert found["tokens_per_s"] == pytest.approx(72 * 512 / found["step_time_s"])
    assert 0 < found["exposed_communication_s"] < found["step_time_s"]
    assert found["memory_bytes_per_gpu"] == pytest.approx(sum(found["memory_by_use_bytes"].values()))


def test_a_layout_that_does_not_fit_warns_and_one_that_does_not_divide_fails(cli):
    full = cli("train", "llama-3.1-405b", "--tp", 1)
    assert full.status == 0 and "A step takes" in full.out and "does not fit" in full.err
    uneven = cli("train", "deepseek-v3", "--ep", 72)
    assert (uneven.status, uneven.out, uneven.err.count("\n")) == (2, "", 1)
    assert cli("train", "deepseek-v3", "--top", 3).status == 2


def test_a_search_is_ranked_and_plotted(cli, tmp_path):
    found = cli(
        "train", "llama-3.1-70b", "--search", "--cp", 1, "--top", 3, "--format", "csv", "--plot", "a.svg"
    )
    speeds = [float(row["tokens_per_s"]) for row in csv.DictReader(io.StringIO(found.out))]
    assert len(speeds) == 3 and speeds == sorted(speeds, reverse=True)
    assert "step time" in (tmp_path / "a.svg").read_text()


@pytest.mark.parametrize(("command", "drawn"), [("train", "fullest GPU"), ("serve", "tokens/s a GPU")])
@pytest.mark.slow
def test_the_defaults_work_and_plot(cli, tmp_path, command, drawn):
    found = cli(command, "deepseek-v3", "--format", "json", "--plot", "a.svg").json
    assert found["fits"] and found["tokens_per_s"] > 0
    assert any("assumed" in note for note in found["notes"])
    assert drawn in (tmp_path / "a.svg").read_text()
