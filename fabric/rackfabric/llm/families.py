"""Read a Hugging Face config.json of a known model family. No code is run: `auto_map` is ignored."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from rackfabric import limits
from rackfabric.errors import InputError, choose
from rackfabric.files.schema import fold_key
from rackfabric.llm.shape import Experts, Latent, ModelShape

_GPT2_KEYS = {"n_embd", "n_layer", "n_head"}


class _Config:
    """A config's keys, checked as they are asked for. A key set to null counts as absent."""

    def __init__(self, table: Mapping[str, Any]) -> None:
        self.values: dict[str, Any] = {}
        for key, value in table.items():
            if value is not None and self.values.setdefault(fold_key(key), value) not in [value]:
                raise InputError(f"{fold_key(key)[:60]!r} is given twice, in two spellings. Keep one.")

    def count(
        self, key: str, default: int | None = None, least: int = 1, most: int = limits.MAX_MODEL_WIDTH
    ) -> int:
        if key not in self.values:
            if default is None:
                raise InputError(f"the key '{key}' is missing. Add it.")
            return default
        value = self.values[key]
        if type(value) not in (int, float) or not least <= value <= most or value != int(value):
            raise InputError(f"{key} must be a whole number from {least} to {most:,}, without quotes.")
        return int(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.values.get(key, default)
        if not isinstance(value, bool):
            raise InputError(f"{key} must be true or false, without quotes.")
        return value

    def quotient(self, whole: str, parts: str) -> int:
        each, rest = divmod(self.count(whole), self.count(parts))
        if rest:
            raise InputError(
                f"{whole} ({self.count(whole):,}) is not a multiple of {parts} ({self.count(parts):,}). "
                "Correct one of them."
            )
        return each


def _llama_like(config: _Config, name: str) -> ModelShape:
    """Return what Llama and its descendants have in common."""
    heads = config.count("num_attention_heads")
    if "num_key_value_heads" in config.values:
        config.quotient("num_attention_heads", "num_key_value_heads")
    width = config.count("head_dim", 0) or config.quotient("hidden_size", "num_attention_heads")
    shape = ModelShape(
        name=name,
        layers=config.count("num_hidden_layers", most=limits.MAX_MODEL_LAYERS),
        hidden=config.count("hidden_size"),
        vocabulary=config.count("vocab_size"),
        heads=heads,
        kv_heads=config.count("num_key_value_heads", heads),
        key_width=width,
        value_width=width,
        feed_forward=config.count("intermediate_size"),
        tied=config.flag("tie_word_embeddings"),
    )
    biases = sum(matrix.outputs for matrix in shape.attention_matrices())
    return replace(shape, attention_extras=round(biases) if config.flag("attention_bias") else 0)


def _llama(config: _Config, name: str) -> ModelShape:
    shape = _llama_like(config, name)
    biases = 2 * shape.feed_forward + shape.hidden
    return replace(shape, feed_forward_extras=biases if config.flag("mlp_bias") else 0)


def _experts(config: _Config, count_key: str, width_key: str, layers: set[int]) -> Experts:
    count = config.count(count_key, most=limits.MAX_EXPERTS)
    per_token = config.count("num_experts_per_tok", most=count)
    return Experts(count, per_token, config.count(width_key), frozenset(layers))


def _mixtral(config: _Config, name: str) -> ModelShape:
    shape = _llama_like(config, name)
    experts = _experts(config, "num_local_experts", "intermediate_size", set(range(shape.layers)))
    return replace(shape, experts=experts, window=config.count("sliding_window", 0) or None)


def _qwen_experts(config: _Config, layers: int) -> Experts:
    if config.flag("use_sliding_window"):
        raise InputError("use_sliding_window is not modelled for Qwen. Set it to false.")
    dense, step = config.values.get("mlp_only_layers", []), config.count("decoder_sparse_step", 1)
    if not isinstance(dense, list) or any(type(layer) is not int for layer in dense):
        raise InputError("mlp_only_layers must be a list of layer numbers, such as [0, 1].")
    sparse = set(range(step - 1, layers, step)) - set(dense)
    return _experts(config, "num_experts", "moe_intermediate_size", sparse)


def _qwen2_moe(config: _Config, name: str) -> ModelShape:
    shape = _llama_like(config, name)
    experts = replace(
        _qwen_experts(config, shape.layers),
        shared_width=config.count("shared_expert_intermediate_size", least=0),
        extra_parameters=shape.hidden,
    )
    biases = round(shape.attention_matrices()[0].outputs) if config.flag("qkv_bias", True) else 0
    return replace(shape, experts=experts, attention_extras=biases)


def _qwen3_moe(config: _Config, name: str) -> ModelShape:
    shape = _llama_like(config, name)
    extras = shape.attention_extras + 2 * shape.key_width  # norms on queries and keys
    return replace(shape, experts=_qwen_experts(config, shape.layers), attention_extras=extras)


def _deepseek_experts(config: _Config, layers: int) -> Experts:
    dense, step = config.count("first_k_dense_replace", 0, least=0), config.count("moe_layer_freq", 1)
    sparse = {layer for layer in range(dense, layers) if layer % step == 0}
    experts = _experts(config, "n_routed_experts", "moe_intermediate_size", sparse)
    groups = config.count("n_group", 1)
    chosen = config.count("topk_group", groups, most=groups)
    in_reach = chosen * (config.quotient("n_routed_experts", "n_group") if groups > 1 else experts.count)
    if experts.per_token > in_reach:
        raise InputError(
            f"num_experts_per_tok is over the {in_reach} experts of topk_group groups. Lower it."
        )
    shared_width = config.count("n_shared_experts", 0, least=0, most=limits.MAX_EXPERTS) * experts.width
    return replace(
        experts,
        shared_width=shared_width,
        groups=groups,
        groups_per_token=chosen,
        extra_parameters=experts.count,
    )


def _deepseek_v3(config: _Config, name: str) -> ModelShape:
    layers = config.count("num_hidden_layers", most=limits.MAX_MODEL_LAYERS)
    heads = config.count("num_attention_heads")
    latent = Latent(
        config.count("q_lora_rank", 0), config.count("kv_lora_rank"), config.count("qk_rope_head_dim")
    )
    return ModelShape(
        name=name,
        layers=layers,
        hidden=config.count("hidden_size"),
        vocabulary=config.count("vocab_size"),
        heads=heads,
        kv_heads=heads,
        key_width=config.count("qk_nope_head_dim") + latent.rope_width,
        value_width=config.count("v_head_dim"),
        feed_forward=config.count("intermediate_size"),
        tied=config.flag("tie_word_embeddings"),
        attention_extras=latent.query_rank + latent.kv_rank,
        latent=latent,
        experts=_deepseek_experts(config, layers),
    )


def _gpt2(config: _Config, name: str) -> ModelShape:
    hidden, heads, width = config.count("n_embd"), config.count("n_head"), config.quotient("n_embd", "n_head")
    feed_forward = config.count("n_inner", 4 * hidden)
    return ModelShape(
        name=name,
        layers=config.count("n_layer", most=limits.MAX_MODEL_LAYERS),
        hidden=hidden,
        vocabulary=config.count("vocab_size"),
        heads=heads,
        kv_heads=heads,
        key_width=width,
        value_width=width,
        feed_forward=feed_forward,
        gated=False,
        tied=config.flag("tie_word_embeddings", True),
        positions=config.count("n_positions", config.count("n_ctx", 0) or None),
        dropout=config.values.get("resid_pdrop") != 0,
        biased_norms=True,
        attention_extras=4 * hidden,
        feed_forward_extras=feed_forward + hidden,
    )


_FAMILIES: dict[str, Callable[[_Config, str], ModelShape]] = {
    "llama": _llama,
    "mixtral": _mixtral,
    "qwen2_moe": _qwen2_moe,
    "qwen3_moe": _qwen3_moe,
    "deepseek_v3": _deepseek_v3,
    "gpt2": _gpt2,
}


def shape_of(table: object, name: str) -> ModelShape:
    """Return the shape that a parsed config.json describes."""
    if not isinstance(table, Mapping):
        raise InputError("this is not a model's config.json: it must be one JSON object, in {braces}.")
    config = _Config(table)
    shape = _FAMILIES[_family(config)](config, name)
    if shape.experts and not shape.experts.layers:
        shape = replace(shape, experts=None)
    quantization = config.values.get("quantization_config")
    if isinstance(quantization, Mapping) and quantization.get("quant_method") in ("fp8", "fbgemm_fp8"):
        return replace(shape, stored_precision="fp8")
    return replace(shape, unknown_quantization=bool(quantization))


def _family(config: _Config) -> str:
    known = ", ".join(_FAMILIES)
    # GPT-2's first files have no model_type; every later family with its keys has one.
    family = config.values.get("model_type", "gpt2" if config.values.keys() >= _GPT2_KEYS else None)
    if not isinstance(family, str):
        raise InputError(f"the key 'model_type' is missing, or is not text. Give one of: {known}.")
    try:
        return choose("model_type", family, _FAMILIES)
    except InputError:
        # No "did you mean": relabelling a model as a similarly named family would give wrong counts.
        raise InputError(
            f"model_type {family[:40]!r} is not a family whose layers rackfabric knows. Use one of: {known}."
        ) from None
