"""The keys of a Hugging Face config.json. No code is run: `auto_map` is ignored."""

from collections.abc import Mapping
from typing import Any

from rackfabric.base import limits
from rackfabric.base.errors import InputError
from rackfabric.base.files.schema import fold_key

# Libraries rename these from one version to the next.
_SAME_KEYS = (
    ("num_experts", "num_local_experts", "n_routed_experts"),
    ("num_experts_per_tok", "experts_per_token"),
    ("head_dim", "attention_head_dim"),
)
_FOUR_BITS = ("fp4", "mxfp4", "nvfp4")


class Config:
    """A config's keys, checked as they are asked for. A key set to null counts as absent."""

    def __init__(self, table: Mapping[str, Any]) -> None:
        self.values: dict[str, Any] = {}
        for key, value in table.items():
            if value is not None and self.values.setdefault(fold_key(key), value) not in [value]:
                raise InputError(f"{fold_key(key)[:60]!r} is given twice, in two spellings. Keep one.")
        for names in _SAME_KEYS:
            for value in [self.values[name] for name in names if name in self.values][:1]:
                self.values = dict.fromkeys(names, value) | self.values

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

    def with_defaults(self, **defaults: Any) -> "Config":
        """Return it with the values that a family's library assumes, and so leaves out of its files."""
        return Config(defaults | self.values)

    @property
    def stored_precision(self) -> str | None:
        """The precision of the checkpoint's weights, or None if their quantization is not known."""
        stored = self.values.get("quantization_config")
        if not isinstance(stored, Mapping):
            return None if stored else "bf16"
        named = " ".join(str(stored.get(key)) for key in ("quant_method", "quant_algo", "format")).lower()
        if any(name in named for name in _FOUR_BITS):
            return "fp4"
        return "fp8" if "fp8" in named or "float-quantized" in named else None if stored else "bf16"
