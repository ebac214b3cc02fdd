"""Read the precision of a checkpoint's weights from its `quantization_config`, whichever tool wrote it."""

import re
from collections.abc import Mapping
from typing import Any

_LEFT_OUT_KEYS = ("ignore", "ignored_layers", "exclude", "exclude_modules", "modules_to_not_convert")


def stored_precision(config: object) -> str | None:
    """Return the precision in which a checkpoint is served, or None if its quantization is not known.

    int4 and int8 stand for all weights of that size that are multiplied in BF16, as those of AWQ and GPTQ.
    """
    if not config:
        return "bf16"
    if not isinstance(config, Mapping):
        return None
    # compressed-tensors has a scheme for each group of layers, and Quark one for all.
    groups = _table(config.get("config_groups")).values()
    scheme = _table(next(iter(groups), config.get("global_quant_config")))
    weights = _table(scheme.get("weights", scheme.get("weight")))
    words = [config.get(key) for key in ("quant_method", "quant_algo", "format")]
    words += [weights.get(key) for key in ("dtype", "mx_element_dtype")]
    named = " ".join(str(word) for word in words if word).lower()
    bits = weights.get("num_bits", config.get("bits", config.get("w_bit")))
    if bits is None and (found := re.search(r"(?:fp|int|\bw)(\d+)", named)):
        bits = int(found[1])
    elif bits is None and (config.get("load_in_4bit") or config.get("load_in_8bit")):
        bits = 4 if config.get("load_in_4bit") else 8
    elif bits is None:
        bits = 4 if "awq" in named else 8 if "float-quantized" in named else None
    if bits not in (4, 8):
        return None
    keeps_wide_inputs = "a16" in named or not scheme.get(
        "input_activations", scheme.get("input_tensors", True)
    )
    is_float = "fp" in named or "float" in named or weights.get("type") == "float"
    # INT8 inputs with INT8 weights run at the rate of FP8.
    has_int8_inputs = bits == 8 and (bool(scheme) or "w8a8" in named or "_sq" in named)
    return f"{'fp' if (is_float or has_int8_inputs) and not keeps_wide_inputs else 'int'}{int(bits)}"


def leaves_attention_out(config: object) -> bool:
    return any("self_attn" in str(_table(config).get(key)) for key in _LEFT_OUT_KEYS)


def _table(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}
