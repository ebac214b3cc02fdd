"""The base of every input file's schema, its field types, and pydantic's errors in plain words."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeVar

import pydantic
from pydantic import BeforeValidator

from rackfabric.base import units
from rackfabric.base.errors import InputError, choose, located, unknown
from rackfabric.base.options import declared_in
from rackfabric.base.units import quoted

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

Size = Annotated[float, BeforeValidator(units.parse_size)]
Rate = Annotated[float, BeforeValidator(units.parse_rate)]
Time = Annotated[float, BeforeValidator(units.parse_time)]
Length = Annotated[float, BeforeValidator(units.parse_length)]
Flops = Annotated[float, BeforeValidator(units.parse_flops)]
Power = Annotated[float, BeforeValidator(units.parse_power)]
Share = Annotated[float, BeforeValidator(units.parse_share)]
Sizes = str | float | Iterable[str | float]

_M = TypeVar("_M", bound=pydantic.BaseModel)
_EXPECTED = {
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "string": "text in quotes",
    "list": "a list in [brackets]",
    "tuple": "a list in [brackets]",
    "dict": "a table of keys",
    "model": "a table of keys",
}


def one_of(what: str, *choices: str) -> BeforeValidator:
    """Return a validator that accepts any spelling of one of `choices`, for `Annotated[str, ...]`."""
    return BeforeValidator(
        lambda given: choose(what, given if isinstance(given, str) else quoted(given), choices)
    )


def read_sizes(sizes: Sizes) -> list[float]:
    """Return sizes in bytes, from one size, a range such as "1KiB:16GiB", or a list."""
    with located("size"):
        return units.parse_sizes(sizes)


def one_or_many(value: Any) -> Any:
    """Let a key that takes a list be given a single item."""
    return value if isinstance(value, list | tuple) else [value]


Names = Annotated[list[str], BeforeValidator(one_or_many)]


def fold_key(key: object) -> str:
    """Return a key in small letters, with `_` between its words."""
    return re.sub(r"[-\s_]+", "_", str(key).strip().lower())


class _BadKeyError(InputError):
    """An error that a model finds in one of its own keys."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class Model(pydantic.BaseModel):
    """A table of an input file. Its keys match in any letter case, and with `-` or a space for `_`."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False)

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _read_table(cls, data: Any, handler: pydantic.ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(data, Mapping):
            return handler(data)
        fields = _fields_by_key(cls)
        table = _with_standard_keys(data, fields)
        try:
            model = handler(table)
        except pydantic.ValidationError as error:
            # Only here is it known which keys the table could have had.
            for detail in error.errors(include_url=False):
                if detail["type"] == "extra_forbidden" and len(detail["loc"]) == 1:
                    raise unknown("key", str(detail["loc"][0]), fields) from None
            raise
        for key, given in table.items():
            if key in fields and _bool_became_number(given, getattr(model, fields[key])):
                raise _BadKeyError(key, "expected a number, not true or false.")
        return model


def table_of(definition: type, base: type[_M]) -> type[_M]:
    """Return a model with the keys of `base`, and one more key for each option of a definition."""
    keys: dict[str, Any] = {name: (kind, o.default) for name, (kind, o) in declared_in(definition).items()}
    return pydantic.create_model(f"{definition.__name__}Table", __base__=base, **keys)


def advice_for(guesses: dict[tuple[str, ...], str]) -> Any:
    """Return a validator that refuses keys which people often guess, with advice on what to write."""

    def check(data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            for keys, advice in guesses.items():
                if fold_key(key) in keys:
                    raise InputError(f"unknown key {key!r}: {advice}.")
        return data

    return pydantic.model_validator(mode="before")(check)


def exactly_one(table: Model, *keys: str) -> str:
    """Return which of `keys` the table gives."""
    given = [key for key in keys if getattr(table, key) is not None]
    if len(given) != 1:
        found = f"it has {' and '.join(given)}" if given else "it has none"
        raise InputError(f"give exactly one of {', '.join(keys)}; {found}.")
    return given[0]


@cache
def _fields_by_key(model: type[Model]) -> dict[str, str]:
    return {
        field.validation_alias if isinstance(field.validation_alias, str) else name: name
        for name, field in model.model_fields.items()
    }


def _with_standard_keys(data: Mapping[Any, Any], fields: Mapping[str, str]) -> dict[Any, Any]:
    """Return `data` with each key spelled as the model spells it."""
    if data.keys() <= fields.keys():
        return dict(data)
    keys = {fold_key(key): key for key in fields}
    spelling: dict[Any, Any] = {}
    for given in data:
        key = keys.get(fold_key(given), given)
        if key in spelling:
            raise InputError(f"{quoted(spelling[key])} and {quoted(given)} are the same key. Keep one.")
        spelling[key] = given
    return {key: data[given] for key, given in spelling.items()}


def _bool_became_number(given: object, read: object) -> bool:
    """Return whether pydantic has silently read true or false as 1 or 0."""
    if isinstance(given, list | tuple) and isinstance(read, list | tuple):
        return any(map(_bool_became_number, given, read))
    if isinstance(given, dict) and isinstance(read, dict):
        return any(map(_bool_became_number, given.values(), read.values()))
    return isinstance(given, bool) and type(read) in (int, float)


def validate(model_cls: type[_M], data: object, where: str, path: Sequence[str | int] = ()) -> _M:
    """Return `data` as a model, or raise one InputError that names `where`, the key and the problem.

    `path` leads to `data` if that is only a part of its file, as ("job", 0) does.
    """
    try:
        return model_cls.model_validate(data)
    except pydantic.ValidationError as error:
        details = error.errors(include_url=False)
    # Each branch of a union fails in its own way. Report the branch that got furthest into the data.
    first = _error_path(details[0], data)
    branches = [
        (keys, detail)
        for detail in details[:50]
        if (keys := _error_path(detail, data))[: len(first)] == first
    ]
    keys, detail = max(branches, key=lambda branch: (len(branch[0]), not branch[1]["type"].endswith("_type")))
    parts = str(where), _path_text([*path, *keys]), _problem(detail)
    raise InputError(": ".join(part for part in parts if part))


def _error_path(detail: "ErrorDetails", data: Any) -> list[str | int]:
    """Return the keys that lead to the error in `data`, without pydantic's labels for union branches."""
    keys: list[str | int] = []
    for step in detail["loc"]:
        if isinstance(data, Mapping):
            found = [step] if step in data else [key for key in data if fold_key(key) == fold_key(step)]
            if found:
                keys.append(str(found[0]))
                data = data[found[0]]
        elif isinstance(data, list | tuple) and isinstance(step, int) and step < len(data):
            keys.append(step)
            data = data[step]
    cause = detail.get("ctx", {}).get("error")
    return [*keys, cause.key] if isinstance(cause, _BadKeyError) else keys


def _path_text(keys: Sequence[str | int]) -> str:
    def written(key: str | int) -> str:
        if isinstance(key, int):
            return f"[{key}]"
        return "." + (key if re.fullmatch(r"[\w -]{1,60}", key) else quoted(key))

    return "".join(map(written, keys)).removeprefix(".")


def _problem(detail: "ErrorDetails") -> str:
    kind, given = detail["type"], quoted(detail["input"])
    if kind in ("value_error", "assertion_error"):
        return str(detail["ctx"]["error"])
    if kind == "missing":
        last = detail["loc"][-1]
        return f"the key '{last}' is missing. Add it." if isinstance(last, str) else "the list is too short."
    expected = _EXPECTED.get(kind.partition("_")[0])
    if expected and kind.endswith(("_type", "_parsing", "_from_float", "_number")):
        return f"expected {expected}, not {given}."
    message = detail["msg"].replace(" after validation", "")
    if message.startswith("Input should"):
        return f"{message.replace('Input should', 'must', 1)}, not {given}."
    return f"{message[:1].lower()}{message[1:]}."
