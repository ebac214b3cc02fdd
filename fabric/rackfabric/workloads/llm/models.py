"""Read a model's shape: by its shipped name, from its config.json, or from a shape file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from rackfabric.base import limits
from rackfabric.base.errors import InputError, choose, located
from rackfabric.base.files.json_yaml import read_json
from rackfabric.base.files.schema import Model, one_of, validate
from rackfabric.base.files.shipped import resolve
from rackfabric.base.files.toml import read_toml
from rackfabric.workloads.llm.families import shape_of
from rackfabric.workloads.llm.quantization import quantization_beside
from rackfabric.workloads.llm.shape import (
    MIXERS,
    STATE,
    WINDOW,
    Experts,
    LatentAttention,
    ModelShape,
    RecurrentState,
)

ModelSource = str | Path | Mapping[str, Any] | ModelShape
_SHIPPED = Path(__file__).parent / "shapes"


def model_names() -> list[str]:
    """Return the names of the shipped models, sorted."""
    return sorted(path.stem for path in _SHIPPED.glob("*.json"))


def read_model(model: ModelSource, base: Path | None = None) -> ModelShape:
    """Read a shipped name, a config.json or its folder, a shape file, or a dict of a config's keys.

    A relative path starts from `base`.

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
        return _read_shape_file(path)
    name = path.name.removesuffix(".json").removesuffix(".config")
    beside = quantization_beside(path) if name == "config" else None
    with located(path):
        return shape_of(read_json(path), path.resolve().parent.name if name == "config" else name, beside)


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


_Count = Annotated[int, Field(ge=1, le=limits.MAX_MODEL_WIDTH)]
_CountOrZero = Annotated[int, Field(ge=0, le=limits.MAX_MODEL_WIDTH)]


class _ExpertsTable(Model):
    count: Annotated[int, Field(ge=1, le=limits.MAX_EXPERTS)]
    per_token: _Count
    width: _Count
    shared_width: _CountOrZero = 0
    first_layer: _CountOrZero = 0
    every: _Count = 1


class _LatentTable(Model):
    query_rank: _CountOrZero = 0
    kv_rank: _Count
    rope_width: _CountOrZero


class _StateTable(Model):
    key_heads: _Count
    key_width: _Count
    value_heads: _Count
    value_width: _Count


class _ShapeFile(Model):
    """A shape that a user writes by hand, for a model of a family whose config.json is not read."""

    layers: Annotated[int, Field(ge=1, le=limits.MAX_MODEL_LAYERS)]
    hidden: _Count
    vocabulary: _Count
    heads: _Count
    feed_forward: _Count
    kv_heads: _Count | None = None
    key_width: _Count | None = None
    value_width: _Count | None = None
    gated: bool = True
    tied: bool = False
    window: _Count | None = None
    mixers: tuple[Annotated[str, one_of("mixer", *MIXERS)], ...] = ()
    precision: Annotated[str, one_of("precision", "bf16", "fp8", "fp4", "int8", "int4")] = "bf16"
    fp4_block: _Count | None = None
    narrow_experts_only: bool = False
    experts: _ExpertsTable | None = None
    latent: _LatentTable | None = None
    state: _StateTable | None = None


def _read_shape_file(path: Path) -> ModelShape:
    given = validate(_ShapeFile, read_toml(path), str(path))
    key_width = given.key_width or max(given.hidden // given.heads, 1)
    with located(path):
        _check_shape_file(given, key_width)
    experts, tables = None, ("experts", "latent", "state")
    if table := given.experts:
        moe = frozenset(range(table.first_layer, given.layers, table.every))
        experts = Experts(table.count, table.per_token, table.width, moe, table.shared_width)
    return ModelShape(
        **given.model_dump(exclude={"kv_heads", "key_width", "value_width", "precision", *tables}),
        name=path.stem,
        kv_heads=given.kv_heads or given.heads,
        key_width=key_width,
        value_width=given.value_width or key_width,
        stored_precision=given.precision,
        experts=experts,
        latent=LatentAttention(**given.latent.model_dump()) if given.latent else None,
        state=RecurrentState(**given.state.model_dump()) if given.state else None,
    )


def _check_shape_file(given: _ShapeFile, key_width: int) -> None:
    experts, latent = given.experts, given.latent
    if given.heads % (given.kv_heads or 1):
        raise InputError("heads must be a multiple of kv_heads.")
    if not given.key_width and given.hidden % given.heads:
        raise InputError("heads does not divide hidden, so give key_width.")
    if WINDOW in given.mixers and not given.window:
        raise InputError('mixers has "window", so give a window.')
    if given.window and given.mixers and WINDOW not in given.mixers:
        raise InputError('window is given, so mixers needs a "window".')
    if (STATE in given.mixers) != bool(given.state):
        raise InputError('give both a "state" in mixers and a [state] table, or neither.')
    if experts and experts.per_token > experts.count:
        raise InputError("experts.per_token must not be over experts.count.")
    if experts and experts.first_layer >= given.layers:
        raise InputError("experts.first_layer must be below layers.")
    if latent and latent.rope_width >= key_width:
        raise InputError("key_width includes latent.rope_width, so it must be the larger.")
