"""Find a model by its shipped name or by the path of its config.json."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rackfabric.base.errors import InputError, choose
from rackfabric.base.files.json import read_json
from rackfabric.base.files.shipped import resolve
from rackfabric.base.files.where import located
from rackfabric.workloads.llm.families import shape_of
from rackfabric.workloads.llm.shape import ModelShape
from rackfabric.workloads.llm.shape_file import read_shape_file

ModelSource = str | Path | Mapping[str, Any] | ModelShape
_SHIPPED = Path(__file__).parent / "shapes"


def model_names() -> list[str]:
    """Return the names of the shipped models, sorted."""
    return sorted(path.stem for path in _SHIPPED.glob("*.json"))


def read_model(model: ModelSource, base: Path | None = None) -> ModelShape:
    """Read a shipped name, a config.json, its folder or a shape file (in `base`), or a config's keys.

    >>> read_model("llama-3.1-70b").parameters
    70553706496
    """
    if isinstance(model, ModelShape):
        return model
    if not isinstance(model, str | Path):
        with located("model"):
            return shape_of(model, "model")
    path = _find(model, base)
    if path.suffix.lower() == ".toml":
        return read_shape_file(path)
    name = path.name.removesuffix(".json").removesuffix(".config")
    with located(path):
        return shape_of(read_json(path), path.resolve().parent.name if name == "config" else name)


def _find(model: str | Path, base: Path | None) -> Path:
    text, path = str(model).strip(), resolve(model, base)
    if text and os.path.isfile(path / "config.json"):  # noqa: PTH113
        return path / "config.json"  # a downloaded folder often has a shipped model's name
    try:
        return _SHIPPED / f"{choose('model', text, model_names())}.json"
    except InputError as error:
        if text and os.path.exists(path):  # noqa: PTH110 (pathlib's raises for a name that is too long)
            return path / "config.json" if path.is_dir() else path
        if "/" in text or "\\" in text or text.lower().endswith((".json", ".toml")):
            raise InputError(
                f"{path}: no such file. Give the path of a config.json; nothing is downloaded."
            ) from None
        raise InputError(f"{error} Or give the path of a config.json.") from None
