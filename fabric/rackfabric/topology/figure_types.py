"""What a setting's type declares about its figure: its kind, and whether a transfer's time depends on it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Literal, get_args, get_type_hints

from pydantic import Field

from rackfabric.base.files.schema import Length, Model, Rate, Share, Time

# An efficiency is the share of a peak rate that is reached. "share" is any other fraction.
FigureKind = Literal["time", "efficiency", "share", "rate", "length"]


@dataclass(frozen=True)
class _IsEfficiency:
    """Marks a share as an efficiency."""


@dataclass(frozen=True)
class TransferCost:
    """Marks a figure that calibration fits, and whose range widens the error band.

    A cost `of_network` shows only in transfers between domains. A cost `of_experts` shows in no benchmark of
    a collective, so calibration leaves it alone.
    """

    of_network: bool = False
    of_experts: bool = False


PositiveShare = Annotated[Share, Field(gt=0)]
Efficiency = Annotated[PositiveShare, _IsEfficiency()]
COST, NETWORK_COST = TransferCost(), TransferCost(of_network=True)
EXPERT_COST = TransferCost(of_experts=True)

# Each type is recognized by its last annotation. An efficiency is also a share, so it is tried first.
_TYPES: dict[FigureKind, object] = {
    "efficiency": Efficiency,
    "share": Share,
    "time": Time,
    "rate": Rate,
    "length": Length,
}


@dataclass(frozen=True)
class FigureType:
    """One setting's declaration. `kind` is None for counts, sizes, names and the like."""

    kind: FigureKind | None = None
    cost: TransferCost | None = None


@cache
def figure_types(table: type[Model]) -> dict[str, FigureType]:
    """Return the type of each field of a table, in order. The fields of nested tables have dotted keys."""
    found: dict[str, FigureType] = {}
    hints = get_type_hints(table, include_extras=True)
    for name in table.model_fields:
        parts = list(_parts(hints[name]))
        if nested := [part for part in parts if isinstance(part, type) and issubclass(part, Model)]:
            found |= {f"{name}.{key}": inner for key, inner in figure_types(nested[0]).items()}
        else:
            kind = next((kind for kind, alias in _TYPES.items() if get_args(alias)[-1] in parts), None)
            cost = next((part for part in parts if isinstance(part, TransferCost)), None)
            found[name] = FigureType(kind, cost)
    return found


def _parts(hint: object) -> Iterator[object]:
    """Yield a type hint, and all the types and annotations inside it."""
    yield hint
    for argument in get_args(hint):
        yield from _parts(argument)
