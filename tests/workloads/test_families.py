"""Current families and shape files, against published totals and hand arithmetic."""

import csv
from pathlib import Path

import pytest
from pytest import approx

from rackfabric import InputError, load_cluster, serve, train
from rackfabric.workloads.llm.models import read_model

SAMPLES = Path(__file__).resolve().parents[3] / "shared" / "samples" / "more-models"
INDEX = list(csv.DictReader((SAMPLES / "INDEX.csv").read_text().splitlines())) if SAMPLES.is_dir() else []
SMALL = {
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 100,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHAPE = "layers = 4\nhidden = 64\nvocabulary = 100\nheads = 4\nkv_heads = 2\nfeed_forward = 128\n"
HELIOS = load_cluster()


@pytest.mark.skipif(not INDEX, reason="the sample configs are not beside the checkout")
@pytest.mark.slow
def test_every_sample_is_read_runs_and_has_its_published_size():
    for row in INDEX:
        shape = read_model(SAMPLES / row["file"])
        if total := row["total_parameters"]:
            # A name rounds its size: Llama 3.1 8B has 8.03, and a Qwen of 32B has 32.8.
            assert shape.parameters == approx(
                float(total[:-1]) * {"B": 1e9, "T": 1e12}[total[-1]], rel=0.03
            ), row["file"]
        assert (
            train(HELIOS, shape, tp=1, ranks=8, global_batch=8, all_plots=False).step_time_s
            > serve(HELIOS, shape, ranks=8, batch=1).time_per_token_s
            > 0
        )


def test_a_renamed_key_and_a_nested_config_read_the_same():
    usual = SMALL | EXPERTS | {"model_type": "qwen3_moe", "num_experts": 8}
    renamed = SMALL | EXPERTS | {"model_type": "qwen3_moe_text", "num_local_experts": 8}
    assert read_model({"model_type": "anything", "text_config": renamed}) == read_model(usual)


@pytest.mark.parametrize(
    ("stored", "bits"),  # A block of 32 or 16 weights shares an 8-bit scale.
    [({"quant_method": "mxfp4"}, 4.25), ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, 4.5)],
)
def test_an_fp4_checkpoint_has_narrow_experts_and_wide_attention(stored, bits):
    config = SMALL | EXPERTS | {"model_type": "qwen3_moe", "num_experts": 8}
    narrow = serve(HELIOS, config | {"quantization_config": stored | {"ignore": ["*.self_attn"]}}, tp=1, ep=1)
    saved = serve(HELIOS, config, tp=1, ep=1).weight_bytes_per_gpu - narrow.weight_bytes_per_gpu
    assert narrow.precision == "fp4" and saved == (2 - bits / 8) * 4 * 8 * 3 * 64 * 32


def test_windows_and_states_cache_less_than_full_attention():
    def cache_bytes(config):
        return serve(HELIOS, SMALL | config, tp=1, ep=1, batch=1, context=1000).kv_cache_bytes_per_gpu

    token_bytes = 2 * 2 * 16 * 2
    assert cache_bytes({"model_type": "gemma2", "sliding_window": 10}) == (2 * 1000 + 2 * 10) * token_bytes
    linear = {
        f"linear_{key}": 8 for key in ("num_key_heads", "key_head_dim", "num_value_heads", "value_head_dim")
    }
    assert cache_bytes({"model_type": "qwen3_5", **linear}) == 1000 * token_bytes + 3 * 8**3 * 4


def test_a_shape_file_gives_what_the_config_gives_and_the_refusal_points_to_it(tmp_path):
    (tmp_path / "model.toml").write_text(SHAPE)
    assert read_model(tmp_path / "model.toml") == read_model(SMALL | {"model_type": "llama"})
    with pytest.raises(InputError, match=r"write its shape in a \.toml file"):
        read_model(SMALL | {"model_type": "new"})


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ('mixers = ["window"]', "give a window"),
        ('mixers = ["state", "full"]', r"\[state\] table"),
        ("experts = { count = 2, per_token = 3, width = 8 }", "per_token"),
        ("layer = 3", "layer"),
    ],
)
def test_a_bad_shape_file_says_what_is_wrong(tmp_path, more, message):
    (tmp_path / "model.toml").write_text(SHAPE + more)
    with pytest.raises(InputError, match=message):
        read_model(tmp_path / "model.toml")
