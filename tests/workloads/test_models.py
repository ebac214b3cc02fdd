import json
import pickle
from dataclasses import replace
from pathlib import Path

import pytest

from rackfabric import InputError
from rackfabric.workloads.llm.models import model_names, read_model

SAMPLES = Path(__file__).resolve().parents[3] / "shared" / "samples" / "models"
# Counted from the published dimensions, apart from this code.
COUNTS = {
    "llama-3.1-405b": ("Meta-Llama-3.1-405B", 405_853_388_800, 405_853_388_800),
    "llama-3.1-70b": ("Meta-Llama-3.1-70B", 70_553_706_496, 70_553_706_496),
    "deepseek-v3": ("DeepSeek-V3", 671_026_419_200, 37_552_297_472),
    "mixtral-8x7b": ("Mixtral-8x7B-v0.1", 46_702_792_704, 12_879_925_248),
    "qwen3-235b-a22b": ("Qwen3-235B-A22B", 235_093_634_560, 22_190_763_520),
}
GPT2 = {
    "model_type": "gpt2",
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
    "n_positions": 1024,
    "vocab_size": 50257,
}
LLAMA = {
    "model_type": "llama", "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "intermediate_size": 16, "vocab_size": 10,
}  # fmt: skip
QWEN = LLAMA | {
    "model_type": "qwen3_moe",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 4,
}


@pytest.mark.parametrize("name", model_names())
def test_shipped_models_have_their_exact_parameter_counts(name):
    shape = read_model(name)
    if name == "deepseek-v3-288":  # In 58 layers, 32 more experts each have a router row and a bias.
        _, parameters, active = COUNTS["deepseek-v3"]
        expected = parameters + 58 * 32 * (3 * 7168 * 2048 + 7169), active + 58 * 32 * 7169
    else:
        expected = COUNTS[name][1:]
    assert (shape.parameters, shape.active_parameters) == expected
    assert pickle.loads(pickle.dumps(shape)) == shape


@pytest.mark.parametrize("name", COUNTS)
def test_real_configs_give_the_shipped_shapes_and_counts(name):
    path = SAMPLES / f"{COUNTS[name][0]}.config.json"
    if not path.exists():
        pytest.skip("the sample configs are not beside this checkout")
    shape = read_model(path)
    assert (shape.parameters, shape.active_parameters) == COUNTS[name][1:]
    assert replace(shape, name=name) == read_model(name)


def test_gpt2_small_has_its_well_known_count():
    # 12 x (12 h^2 + 13 h) + (50,257 + 1,024 + 2) h
    assert read_model(GPT2).parameters == 124_439_808


def test_tied_embeddings_and_biases_change_the_count():
    # A layer: attention 2 x 8 x 2 x (4 + 2) = 192, feed-forward 3 x 8 x 16 = 384, norms 16.
    plain = 2 * 592 + 2 * 80 + 8
    assert read_model(LLAMA).parameters == plain
    assert read_model(LLAMA | {"tie_word_embeddings": True}).parameters == plain - 80
    assert read_model(LLAMA | {"attention_bias": True}).parameters == plain + 2 * (8 + 4 + 4 + 8)
    assert read_model(LLAMA | {"mlp_bias": True}).parameters == plain + 2 * (16 + 16 + 8)


def test_qwen_layers_can_stay_dense():
    dense, sparse = 192 + 16 + 4 + 384, 192 + 16 + 4 + 4 * (96 + 8)
    assert read_model(QWEN).parameters == 2 * sparse + 168
    assert read_model(QWEN | {"mlp_only_layers": [0]}).parameters == dense + sparse + 168
    assert read_model(QWEN | {"decoder_sparse_step": 2}).experts.layers == {1}


def test_qwen2_has_a_gated_shared_expert_and_biases():
    layer = 192 + 16 + (8 + 4 + 4) + 4 * (96 + 8) + 3 * 8 * 6 + 8
    config = QWEN | {"model_type": "qwen2_moe", "shared_expert_intermediate_size": 6}
    assert read_model(config).parameters == 2 * layer + 168


def test_model_flops_follow_megatrons_formula():
    h, layers, vocabulary, sequence = 768, 12, 50257, 1024
    # training.py counts half of attention's scores, those below the causal mask.
    formula = 72 * layers * h**2 * (1 + sequence / (12 * h) + vocabulary / (12 * layers * h))
    assert read_model(GPT2).training_flops(sequence) == pytest.approx(formula, rel=1e-3)  # biases aside


def test_a_folder_and_a_windows_file_are_read(tmp_path):
    (tmp_path / "tiny").mkdir()
    text = json.dumps(LLAMA | {"head_dim": None}, indent=1).replace("\n", "\r\n")
    (tmp_path / "tiny" / "config.json").write_bytes(b"\xef\xbb\xbf" + text.encode())
    assert read_model("tiny", tmp_path) == replace(read_model(LLAMA), name="tiny")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (LLAMA | {"model_type": "olmo"}, "'olmo' is not a family"),
        (GPT2 | {"model_type": "gptj"}, "'gptj' is not a family"),
        ({"text_config": LLAMA | {"model_type": None}}, "'model_type' is missing"),
        (LLAMA | {"hidden_size": None}, "'hidden_size' is missing"),
        (LLAMA | {"hidden_size": "8"}, "hidden_size must be a whole number"),
        (LLAMA | {"hidden_size": True}, "hidden_size must be a whole number"),
        (LLAMA | {"hidden_size": float("nan")}, "hidden_size must be a whole number"),
        (LLAMA | {"num_hidden_layers": 10**9}, "from 1 to 4,096"),
        (LLAMA | {"num_key_value_heads": 3}, "not a multiple of num_key_value_heads"),
        (QWEN | {"num_experts_per_tok": 5}, "num_experts_per_tok must be a whole number from 1 to 4"),
        ([1, 2], "one JSON object"),
        ("llama-405b", "Did you mean 'llama-3.1-405b'"),
        ("meta-llama/Llama-3.1-8B", "nothing is downloaded"),
    ],
)
def test_a_bad_model_is_refused_with_its_cause(model, message):
    with pytest.raises(InputError, match=message):
        read_model(model)


def test_a_folder_with_a_config_comes_before_the_shipped_model_of_its_name(tmp_path):
    (tmp_path / "DeepSeek-V3").mkdir()
    assert read_model("DeepSeek-V3", tmp_path).layers == 61
    (tmp_path / "DeepSeek-V3" / "config.json").write_text(json.dumps(LLAMA))
    assert read_model("DeepSeek-V3", tmp_path).layers == 2
