"""Read the precision of a checkpoint's weights from its `quantization_config`, whichever tool wrote it."""

import re
from collections.abc import Mapping
from math import inf
from pathlib import Path
from typing import Any

from rackfabric.base.files.json_yaml import read_json

_LEFT_OUT_KEYS = ("ignore", "ignored_layers", "exclude", "exclude_modules", "modules_to_not_convert")
_OWN_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}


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
    # Where groups differ, the narrowest is that of the feed-forward layers, which hold most of the weights.
    scheme = _table(min(groups, key=_weight_bits, default=config.get("global_quant_config")))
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
    is_float = bool(re.search(r"(?<!w4a)fp", named)) or "float" in named or weights.get("type") == "float"
    # INT8 inputs with INT8 weights run at the rate of FP8.
    has_int8_inputs = bits == 8 and (bool(scheme) or "w8a8" in named or "_sq" in named)
    return f"{'fp' if (is_float or has_int8_inputs) and not keeps_wide_inputs else 'int'}{int(bits)}"


def fp4_block(config: object) -> int | None:
    """Return how many FP4 weights share a scale: 16 in NVFP4, and 32 in MXFP4, whose scales are E8M0."""
    text = str(config).lower()
    if re.search(r"nvfp4|group_size': 16\b", text):
        return 16
    return 32 if re.search(r"mxfp4|e8m0|group_size': 32\b", text) else None


def leaves_attention_out(config: object) -> bool:
    """Tell whether the language model's attention keeps its width. A vision tower's nearly always does."""
    left_out = (re.findall(r"[^\s'\"]*self_attn", str(_table(config).get(key))) for key in _LEFT_OUT_KEYS)
    return any(not re.search("vis(ion|ual)|audio|mtp", name) for names in left_out for name in names)


def quantization_beside(config_path: Path) -> object:
    """Return what a tool wrote to a file of its own, in the folder of a config.json."""
    for name, method in _OWN_FILES.items():
        if (path := config_path.with_name(name)).is_file():
            written = _table(read_json(path))
            return {"quant_method": method, **_table(written.get("quantization", written))}
    return None


def _weight_bits(scheme: object) -> float:
    bits = _table(_table(scheme).get("weights")).get("num_bits")
    return bits if isinstance(bits, int) else inf


def _table(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}
