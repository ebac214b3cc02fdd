"""Configs as tools save them: quantized, with shared indexers, or with lists of blocks."""

import json

import pytest
from pytest import approx

from rackfabric import InputError, load_cluster, serve, train
from rackfabric.base.errors import InputNote
from rackfabric.workloads.llm.models import read_model
from rackfabric.workloads.llm.roofline import Roofline

LLAMA = {"model_type": "llama", "num_hidden_layers": 4, "hidden_size": 64, "intermediate_size": 128}
LLAMA |= {"num_attention_heads": 4, "vocab_size": 100}
IDEAL = load_cluster("helios", ideal=True)


def compressed(bits, kind, inputs, **more):
    weights = {"num_bits": bits, "type": kind, **more}
    group = {"weights": weights, "input_activations": weights if inputs else None}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


def quark(dtype, **more):
    return {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": dtype}, **more}}


@pytest.mark.parametrize(
    ("quantization", "precision"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, "int4"),
        ({"quant_method": "gptq", "bits": 8}, "int8"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "int4"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "int4"),
        ({"quant_method": "fbgemm_fp8"}, "fp8"),
        ({"quant_method": "w4afp8"}, "int4"),
        ({"config_groups": {str(n): {"weights": {"num_bits": n, "type": "float"}} for n in (8, 4)}}, "fp4"),
        (quark("fp4"), "fp4"),
        (quark("fp8_e4m3"), "fp8"),
        (quark("uint4", input_tensors=None), "int4"),
        (compressed(4, "int", inputs=False), "int4"),
        (compressed(4, "float", inputs=True), "fp4"),
        (compressed(8, "float", inputs=False), "int8"),
        (compressed(8, "int", inputs=True), "fp8"),
        ({"quant_method": "gptq", "bits": 3}, None),
        ({"bits": [4], "config_groups": 1}, None),
    ],
)
def test_a_quantized_checkpoint_sets_its_precision(quantization, precision):
    shape = read_model(LLAMA | {"quantization_config": quantization})
    assert (shape.stored_precision, shape.unknown_quantization) == (precision or "bf16", precision is None)


@pytest.mark.parametrize(
    ("name", "written", "precision"),
    [
        (
            "hf_quant_config.json",
            {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}},
            "fp4",
        ),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}, "fp8"),
        ("quantize_config.json", {"bits": 8}, "int8"),
        ("quant_config.json", {"w_bit": 4}, "int4"),
        ("config.json", LLAMA | {"compression_config": compressed(8, "float", inputs=True)}, "fp8"),
    ],
)
def test_quantization_is_found_wherever_its_tool_writes_it(tmp_path, name, written, precision):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / name).write_text(json.dumps(written))
    assert read_model(tmp_path).stored_precision == precision


@pytest.mark.parametrize(("part", "only_experts"), [("vision_model", False), ("language_model", True)])
def test_only_the_language_models_attention_counts_as_left_out(part, only_experts):
    config = LLAMA | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
    stored = compressed(4, "int", inputs=False) | {"ignore": [f"{part}.layers.0.self_attn.q_proj"]}
    assert read_model(config | {"quantization_config": stored}).narrow_experts_only == only_experts


def test_awq_weights_take_half_a_byte_and_their_scales_and_are_multiplied_in_bf16():
    awq = LLAMA | {"quantization_config": {"quant_method": "awq", "bits": 4}}
    wide, narrow = (serve(IDEAL, model, tp=1, all_plots=False) for model in (LLAMA, awq))
    layer = 4 * 64 * 64 + 3 * 64 * 128 + 2 * 64
    stored = (128 * 4 + 16 + 4) / 128 / 8  # a group's weights, its scale and its zero
    assert wide.weight_bytes_per_gpu - narrow.weight_bytes_per_gpu == (2 - stored) * 4 * layer
    gpu, n = IDEAL.settings.gpu, 16_384
    int4 = Roofline(gpu, "int4", ideal=True)
    assert int4.matmul(1, n, n).time_s == approx(stored * n * n / gpu.hbm_rate, rel=1e-3)
    assert int4.matmul(n, n, n).time_s == approx(2 * n**3 / gpu.bf16_flops + 2 * n * n / gpu.hbm_rate)


@pytest.mark.parametrize(
    ("system", "stored", "bits"),
    [
        ("b200", None, 4.5),
        ("mi355x", None, 4.25),
        ("b200", quark("fp4", input_tensors={"scale_format": "e8m0"}), 4.25),
        ("mi355x", compressed(4, "float", inputs=True, group_size=16), 4.5),
    ],
)
def test_fp4_counts_a_scale_for_each_block_of_the_checkpoint_or_else_of_the_gpu(system, stored, bits):
    cluster, model = load_cluster(system, ideal=True), LLAMA | {"quantization_config": stored}
    wide, narrow = (
        serve(cluster, model, tp=1, precision=one, cache_precision=one, all_plots=False)
        for one in ("bf16", "fp4")
    )
    layer = 4 * 64 * 64 + 3 * 64 * 128 + 2 * 64
    assert wide.weight_bytes_per_gpu - narrow.weight_bytes_per_gpu == (2 - bits / 8) * 4 * layer
    assert narrow.kv_cache_bytes_per_gpu == wide.kv_cache_bytes_per_gpu * bits / 16


def test_a_product_reads_fp4_weights_with_their_scales():
    gpu, n = load_cluster("b200").settings.gpu, 16_384
    read_s = Roofline(gpu, "fp4", ideal=True).matmul(1, n, n).time_s
    assert read_s == approx(4.5 / 8 * n * n / gpu.hbm_rate, rel=1e-3)


GLM = LLAMA | {"model_type": "glm_moe_dsa", "num_hidden_layers": 8, "moe_intermediate_size": 32}
GLM |= {"kv_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8}
GLM |= {"n_routed_experts": 4, "num_experts_per_tok": 2}
GLM |= {"index_n_heads": 2, "index_head_dim": 32, "index_topk": 64}


@pytest.mark.parametrize(
    ("sharing", "indexers"),
    [
        ({}, 8),
        ({"indexer_types": ["full", "shared", "shared", "shared"] * 2}, 2),
        ({"index_topk_freq": 4, "index_skip_topk_offset": 3}, 4),  # layers 0, 1, 2 and 6
    ],
)
def test_layers_that_share_an_indexer_keep_no_keys_or_weights_of_it(sharing, indexers):
    shape = read_model(GLM | sharing)
    assert 8 * shape.cached_values() == 8 * (16 + 4) + indexers * 32
    assert read_model(GLM).parameters - shape.parameters == (8 - indexers) * 64 * (32 + 2 + 2 * 32)


def test_nemotron_h_reads_the_same_with_its_blocks_listed_by_name():
    config = LLAMA | {"model_type": "nemotron_h", "n_groups": 2, "ssm_state_size": 8}
    config |= {"mamba_num_heads": 4, "mamba_head_dim": 8}
    blocks = ["linear_attention", "mlp", "full_attention", "mlp"]
    listed = config | {"num_hidden_layers": None, "layers_block_type": blocks}
    assert read_model(listed) == read_model(config | {"hybrid_override_pattern": "M-*-"})
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    assert read_model(listed | experts | {"layers_block_type": ["mamba", "moe"]}).blocks == (0, 0, 1, 0, 1)
    with pytest.raises(InputError, match="layers_block_type must have"):
        read_model(listed | {"layers_block_type": ["conv"]})


def test_a_bf16_run_says_that_it_does_not_gather_fp8():
    with pytest.warns(InputNote, match="gather_precision is for fp8 runs"):
        result = train(IDEAL, LLAMA, tp=1, ranks=2, gather_precision="fp8", all_plots=False)
    assert result.gather_precision == "bf16"


def test_megatron_keeps_fp32_gradients_and_gathers_bf16_weights():
    wires = load_cluster("helios", ideal=True, settings={"scale_up.link_rate": "1 kB/s"})

    def bytes_a_parameter(**options):
        result = train(wires, LLAMA, tp=1, ranks=2, precision="fp8", all_plots=False, **options)
        return result.step_time_s * 36e3 * 2 / result.parameters  # Each sends half, over 36 links.

    assert bytes_a_parameter() == approx(1 + 2, rel=1e-3)
    assert bytes_a_parameter(framework="megatron") == approx(2 + 4, rel=1e-3)
    own = {"gradient_precision": "bf16", "gather_precision": "fp8"}
    assert bytes_a_parameter(framework="megatron", **own) == approx(1 + 2, rel=1e-3)
