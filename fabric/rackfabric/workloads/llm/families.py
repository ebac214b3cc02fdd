"""Read a model's shape from its Hugging Face config.json. Most families add a few parts to Llama's."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from rackfabric.base import limits
from rackfabric.base.errors import InputError, choose
from rackfabric.base.files.schema import fold_key
from rackfabric.workloads.llm.quantization import fp4_block, leaves_attention_out, stored_precision
from rackfabric.workloads.llm.shape import (
    FULL,
    NO_MIXER,
    STATE,
    WINDOW,
    Experts,
    Indexer,
    LatentAttention,
    ModelShape,
    RecurrentState,
)

# The keys in each row mean the same. Libraries rename them from one version to the next.
_SYNONYMS = (
    ("num_experts", "num_local_experts", "n_routed_experts"),
    ("num_experts_per_tok", "experts_per_token"),
    ("head_dim", "attention_head_dim"),
)


class ModelConfig:
    """A config's keys, each checked when it is read. A null counts as absent, and `auto_map` is never run."""

    def __init__(self, table: Mapping[str, Any]) -> None:
        self.values: dict[str, Any] = {}
        for key, value in table.items():
            if value is not None and self.values.setdefault(fold_key(key), value) not in [value]:
                raise InputError(f"{fold_key(key)[:60]!r} is given twice, in two spellings. Keep one.")
        for names in _SYNONYMS:
            if given := [self.values[name] for name in names if name in self.values]:
                self.values = dict.fromkeys(names, given[0]) | self.values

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

    def with_defaults(self, **defaults: Any) -> "ModelConfig":
        """Return the config with a family's default values, which its files leave out."""
        return ModelConfig(defaults | self.values)


_GPT2_KEYS = {"n_embd", "n_layer", "n_head"}
_LAYER_TYPES = {
    "full_attention": FULL,
    "sliding_attention": WINDOW,
    "chunked_attention": WINDOW,
    "linear_attention": STATE,
}
_NEMOTRON_BLOCKS = {
    **dict.fromkeys(("linear_attention", "mamba", "M"), STATE),
    **dict.fromkeys(("full_attention", "attention", "*"), FULL),
    **dict.fromkeys(("mlp", "-"), "dense"),
    **dict.fromkeys(("moe", "E"), "moe"),
}
_WRITE_A_SHAPE_FILE = 'For any other, write its shape in a .toml file: see "Shape files" in docs/llm.md.'


def _llama_like(config: ModelConfig, name: str) -> ModelShape:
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


def _llama(config: ModelConfig, name: str) -> ModelShape:
    shape = _llama_like(config, name)
    biases = 2 * shape.feed_forward + shape.hidden
    return replace(shape, feed_forward_extras=biases if config.flag("mlp_bias") else 0)


def _experts(config: ModelConfig, count_key: str, width_key: str, layers: Iterable[int]) -> Experts:
    count = config.count(count_key, most=limits.MAX_EXPERTS)
    per_token = config.count("num_experts_per_tok", most=count)
    return Experts(count, per_token, config.count(width_key), frozenset(layers))


def _mixers(config: ModelConfig, usual: tuple[str, ...]) -> tuple[str, ...]:
    """Return each layer's mixer where the config lists them, and else the family's usual pattern."""
    listed = config.values.get("layer_types")
    if listed is None:
        return usual
    if not isinstance(listed, list) or len(listed) != config.count("num_hidden_layers"):
        raise InputError("layer_types must list one type for each of num_hidden_layers.")
    return tuple(_LAYER_TYPES[choose("layer type", str(kind), _LAYER_TYPES)] for kind in listed)


def _periodic_mixers(config: ModelConfig, key: str, default: int, others: str) -> tuple[str, ...]:
    """Return the mixers of a model in which every n-th layer has full attention. `key` gives n."""
    return _mixers(
        config, (others,) * (config.count(key, default, most=limits.MAX_MODEL_LAYERS) - 1) + (FULL,)
    )


def _mistral(config: ModelConfig, name: str) -> ModelShape:
    return replace(_llama_like(config, name), window=config.count("sliding_window", 0) or None)


def _mixtral(config: ModelConfig, name: str) -> ModelShape:
    shape = _mistral(config, name)
    return replace(
        shape, experts=_experts(config, "num_local_experts", "intermediate_size", range(shape.layers))
    )


def _gpt_oss(config: ModelConfig, name: str) -> ModelShape:
    shape = _mixtral(config.with_defaults(sliding_window=128), name)
    return replace(shape, mixers=_mixers(config, (WINDOW, FULL)))


def _gemma(config: ModelConfig, name: str, period: int = 6) -> ModelShape:
    config = config.with_defaults(
        vocab_size=262_208, head_dim=256, sliding_window=4096, tie_word_embeddings=True
    )
    config = config.with_defaults(num_attention_heads=8, num_key_value_heads=4)
    return replace(
        _mistral(config, name), mixers=_periodic_mixers(config, "sliding_window_pattern", period, WINDOW)
    )


def _llama4(config: ModelConfig, name: str) -> ModelShape:
    shape, step = _llama_like(config, name), config.count("interleave_moe_layer_step", 1)
    experts = _experts(config, "num_local_experts", "intermediate_size", range(step - 1, shape.layers, step))
    return replace(
        shape,
        feed_forward=config.count("intermediate_size_mlp", 16_384),
        experts=replace(experts, shared_width=experts.width),
        window=config.count("attention_chunk_size", 8192),
        mixers=_periodic_mixers(config, "no_rope_layer_interval", 4, WINDOW),
    )


def _qwen(config: ModelConfig, name: str) -> ModelShape:
    shape = _llama_like(config, name)
    if not config.flag("use_sliding_window"):
        return shape
    full = config.count("max_window_layers", 28, least=0)
    mixers = _mixers(config, tuple(FULL if layer < full else WINDOW for layer in range(shape.layers)))
    return replace(shape, window=config.count("sliding_window"), mixers=mixers)


def _qwen2(config: ModelConfig, name: str) -> ModelShape:
    shape = _qwen(config, name)
    biases = round(shape.attention_matrices()[0].outputs) if config.flag("qkv_bias", True) else 0
    return replace(shape, attention_extras=biases)


def _qwen3(config: ModelConfig, name: str) -> ModelShape:
    shape = _qwen(config, name)
    return replace(shape, attention_extras=shape.attention_extras + 2 * shape.key_width)  # two small norms


def _with_qwen_experts(
    dense_family: Callable[[ModelConfig, str], ModelShape],
) -> Callable[[ModelConfig, str], ModelShape]:
    def family(config: ModelConfig, name: str) -> ModelShape:
        shape = dense_family(
            config.with_defaults(intermediate_size=config.count("moe_intermediate_size")), name
        )
        dense, step = config.values.get("mlp_only_layers", []), config.count("decoder_sparse_step", 1)
        if not isinstance(dense, list) or any(type(layer) is not int for layer in dense):
            raise InputError("mlp_only_layers must be a list of layer numbers, such as [0, 1].")
        moe = set(range(step - 1, shape.layers, step)) - set(dense)
        experts = _experts(config, "num_experts", "moe_intermediate_size", moe)
        shared = config.count("shared_expert_intermediate_size", 0, least=0)
        gate = shape.hidden if shared else 0
        return replace(shape, experts=replace(experts, shared_width=shared, extra_parameters=gate))

    return family


def _qwen_hybrid(config: ModelConfig, name: str) -> ModelShape:
    keys = ("num_key_heads", "key_head_dim", "num_value_heads", "value_head_dim")
    return replace(
        _qwen3(config, name),
        state=RecurrentState(*(config.count(f"linear_{key}") for key in keys)),
        mixers=_periodic_mixers(config, "full_attention_interval", 4, STATE),
        gated_attention=config.flag("attn_output_gate", True),
    )


def _nemotron_h(config: ModelConfig, name: str) -> ModelShape:
    """Each layer is one block. Files list the blocks by name, and older ones as a string of letters."""
    key = "layers_block_type" if "layers_block_type" in config.values else "hybrid_override_pattern"
    listed = config.values.get(key)
    blocks = [_NEMOTRON_BLOCKS.get(str(one)) for one in listed] if isinstance(listed, str | list) else []
    if not blocks or None in blocks or len(blocks) != config.count("num_hidden_layers", len(blocks)):
        raise InputError(
            f"{key} must have one of these for each layer: {', '.join(_NEMOTRON_BLOCKS)}. "
            f"{_WRITE_A_SHAPE_FILE}"
        )
    shape, experts = _llama_like(config.with_defaults(num_hidden_layers=len(blocks)), name), None
    if moe := [layer for layer, block in enumerate(blocks) if block == "moe"]:
        if "moe_latent_size" in config.values:
            raise InputError(f"experts that work on a latent vector are not modelled. {_WRITE_A_SHAPE_FILE}")
        experts = _experts(config, "n_routed_experts", "moe_intermediate_size", moe)
        experts = replace(
            experts, shared_width=config.count("moe_shared_expert_intermediate_size", 0, least=0)
        )
    return replace(
        shape,
        gated=False,
        experts=experts,
        state=RecurrentState(
            *map(config.count, ("n_groups", "ssm_state_size", "mamba_num_heads", "mamba_head_dim"))
        ),
        mixers=tuple(block if block in (STATE, FULL) else NO_MIXER for block in blocks),
        mixer_only=frozenset(layer for layer, block in enumerate(blocks) if block in (STATE, FULL)),
    )


def _glm4_moe(config: ModelConfig, name: str) -> ModelShape:
    shape = _llama_like(config, name)
    return replace(shape, experts=_deepseek_experts(config, shape.layers))


def _deepseek_experts(config: ModelConfig, layers: int) -> Experts:
    dense, step = config.count("first_k_dense_replace", 0, least=0), config.count("moe_layer_freq", 1)
    moe = {layer for layer in range(dense, layers) if layer % step == 0}
    experts = _experts(config, "n_routed_experts", "moe_intermediate_size", moe)
    groups = config.count("n_group", 1)
    chosen = config.count("topk_group", groups, most=groups)
    reachable = chosen * (config.quotient("n_routed_experts", "n_group") if groups > 1 else experts.count)
    if experts.per_token > reachable:
        raise InputError(
            f"num_experts_per_tok is over the {reachable} experts of topk_group groups. Lower it."
        )
    shared_width = config.count("n_shared_experts", 0, least=0, most=limits.MAX_EXPERTS) * experts.width
    return replace(
        experts,
        shared_width=shared_width,
        groups=groups,
        groups_per_token=chosen,
        extra_parameters=experts.count,
    )


def _deepseek_v3(config: ModelConfig, name: str) -> ModelShape:
    layers = config.count("num_hidden_layers", most=limits.MAX_MODEL_LAYERS)
    heads = config.count("num_attention_heads")
    latent = LatentAttention(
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


def _deepseek_sparse(config: ModelConfig, name: str) -> ModelShape:
    shape = _deepseek_v3(config, name)
    heads, width, top = map(config.count, ("index_n_heads", "index_head_dim", "index_topk"))
    return replace(
        shape, indexer=Indexer(heads, width, top, _indexing_layers(config, shape.layers) / shape.layers)
    )


def _indexing_layers(config: ModelConfig, layers: int) -> int:
    """Count the layers with an indexer of their own. The others reuse the tokens that the last one picked."""
    listed = config.values.get("indexer_types", config.values.get("index_topk_pattern"))
    if listed is None:
        period, first = config.count("index_topk_freq", 1), config.count("index_skip_topk_offset", 2, least=0)
        return sum(max(layer - first + 1, 0) % period == 0 for layer in range(layers))
    kinds = list(listed) if isinstance(listed, str | list) else []
    own = kinds.count("full") + kinds.count("F")
    if not own or len(kinds) != layers or own + kinds.count("shared") + kinds.count("S") != layers:
        raise InputError('indexer_types must list "full" or "shared" for each of num_hidden_layers.')
    return own


def _gpt2(config: ModelConfig, name: str) -> ModelShape:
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


_FAMILIES: dict[str, Callable[[ModelConfig, str], ModelShape]] = {
    "llama": _llama,
    "llama4": _llama4,
    "mistral": _mistral,
    "mixtral": _mixtral,
    "phi3": _mistral,
    "gemma2": lambda config, name: _gemma(config, name, period=2),
    "gemma3": _gemma,
    "gpt_oss": _gpt_oss,
    "minimax_m2": _mixtral,
    "qwen2": _qwen2,
    "qwen2_moe": _with_qwen_experts(_qwen2),
    "qwen3": _qwen3,
    "qwen3_moe": _with_qwen_experts(_qwen3),
    "qwen3_next": _with_qwen_experts(_qwen_hybrid),
    "qwen3_5": _qwen_hybrid,
    "qwen3_5_moe": _with_qwen_experts(_qwen_hybrid),
    "deepseek_v3": _deepseek_v3,
    "deepseek_v32": _deepseek_sparse,
    "kimi_k2": _deepseek_v3,
    "glm4_moe": _glm4_moe,
    "glm_moe_dsa": _deepseek_sparse,
    "nemotron_h": _nemotron_h,
    "gpt2": _gpt2,
}


def shape_of(table: object, name: str, quantization: object = None) -> ModelShape:
    """Return the shape that a parsed config.json describes. A multimodal model gives its text part.

    `quantization` holds where the config tells of none.
    """
    if not isinstance(table, Mapping):
        raise InputError("this is not a model's config.json: it must be one JSON object, in {braces}.")
    config = ModelConfig(table)
    if isinstance(text := config.values.get("text_config"), Mapping):
        config = ModelConfig(text).with_defaults(**config.values)
    shape = _FAMILIES[_family(config)](config, name)
    if shape.experts and not shape.experts.layers:
        shape = replace(shape, experts=None)
    if (shape.blocks.state and not shape.state) or (shape.blocks.windowed and not shape.window):
        raise InputError(f"layer_types has a type that this family lacks. {_WRITE_A_SHAPE_FILE}")
    in_config = config.values.get("quantization_config") or config.values.get("compression_config")
    quantization = in_config or quantization
    stored = stored_precision(quantization)
    # Some four-bit checkpoints of mixtures quantize only the experts, and list attention as left out.
    has_narrow_experts = stored in ("fp4", "int4") and bool(shape.experts)
    return replace(
        shape,
        narrow_experts_only=has_narrow_experts and leaves_attention_out(quantization),
        stored_precision=stored or "bf16",
        fp4_block=fp4_block(quantization) if stored == "fp4" else None,
        unknown_quantization=stored is None,
    )


def _family(config: ModelConfig) -> str:
    known = ", ".join(_FAMILIES)
    # GPT-2's first files have no model_type; every later family with its keys has one.
    family = config.values.get("model_type", "gpt2" if config.values.keys() >= _GPT2_KEYS else None)
    if not isinstance(family, str):
        raise InputError(
            f"the key 'model_type' is missing, or is not text. Give one of: {known}. {_WRITE_A_SHAPE_FILE}"
        )
    try:
        return choose("model_type", family.removesuffix("_text"), _FAMILIES)
    except InputError:
        # No "did you mean": relabelling a model as a similarly named family would give wrong counts.
        raise InputError(
            f"model_type {family[:40]!r} is not a family whose layers rackfabric knows. Use one of: {known}. "
            f"{_WRITE_A_SHAPE_FILE}"
        ) from None
