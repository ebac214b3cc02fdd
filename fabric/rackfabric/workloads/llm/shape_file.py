"""A shape that a user writes by hand, for a model whose config.json is not read."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from rackfabric.base import limits
from rackfabric.base.errors import InputError
from rackfabric.base.files.schema import Model, one_of, validate
from rackfabric.base.files.toml import read_toml
from rackfabric.base.files.where import located
from rackfabric.workloads.llm.shape import MIXERS, STATE, WINDOW, Experts, Latent, ModelShape, State

_Count = Annotated[int, Field(ge=1, le=limits.MAX_MODEL_WIDTH)]
_CountOrNone = Annotated[int, Field(ge=0, le=limits.MAX_MODEL_WIDTH)]


class _Experts(Model):
    count: Annotated[int, Field(ge=1, le=limits.MAX_EXPERTS)]
    per_token: _Count
    width: _Count
    shared_width: _CountOrNone = 0
    first_layer: _CountOrNone = 0
    every: _Count = 1


class _Latent(Model):
    query_rank: _CountOrNone = 0
    kv_rank: _Count
    rope_width: _CountOrNone


class _State(Model):
    key_heads: _Count
    key_width: _Count
    value_heads: _Count
    value_width: _Count


class _ShapeFile(Model):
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
    precision: Annotated[str, one_of("precision", "bf16", "fp8", "fp4")] = "bf16"
    narrow_experts_only: bool = False
    experts: _Experts | None = None
    latent: _Latent | None = None
    state: _State | None = None


def read_shape_file(path: Path) -> ModelShape:
    given = validate(_ShapeFile, read_toml(path), str(path))
    key_width = given.key_width or max(given.hidden // given.heads, 1)
    with located(path):
        _check(given, key_width)
    experts = None
    if table := given.experts:
        sparse = frozenset(range(table.first_layer, given.layers, table.every))
        experts = Experts(table.count, table.per_token, table.width, sparse, table.shared_width)
    as_given = {
        "layers",
        "hidden",
        "vocabulary",
        "heads",
        "feed_forward",
        "gated",
        "tied",
        "window",
        "mixers",
    }
    return ModelShape(
        **given.model_dump(include={*as_given, "narrow_experts_only"}),
        name=path.stem,
        kv_heads=given.kv_heads or given.heads,
        key_width=key_width,
        value_width=given.value_width or key_width,
        stored_precision=given.precision,
        experts=experts,
        latent=Latent(**given.latent.model_dump()) if given.latent else None,
        state=State(**given.state.model_dump()) if given.state else None,
    )


def _check(given: _ShapeFile, key_width: int) -> None:
    experts, latent = given.experts, given.latent
    problems = {
        "heads must be a multiple of kv_heads": given.heads % (given.kv_heads or 1),
        "heads does not divide hidden, so give key_width": not given.key_width and given.hidden % given.heads,
        'mixers has "window", so give a window': WINDOW in given.mixers and not given.window,
        'window is given, so mixers needs a "window"': given.window
        and given.mixers
        and WINDOW not in given.mixers,
        'give both a "state" in mixers and a [state] table, or neither': (STATE in given.mixers)
        != bool(given.state),
        "experts.per_token must not be over experts.count": experts and experts.per_token > experts.count,
        "experts.first_layer must be below layers": experts and experts.first_layer >= given.layers,
        "key_width includes latent.rope_width, so it must be the larger": latent
        and latent.rope_width >= key_width,
    }
    for problem, is_found in problems.items():
        if is_found:
            raise InputError(f"{problem}.")
