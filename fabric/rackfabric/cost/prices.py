"""The prices file: what each part costs and draws."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from rackfabric.base import limits
from rackfabric.base.errors import InputError, located
from rackfabric.base.files import shipped
from rackfabric.base.files.schema import Length, Model, Power, Rate, Time, fold_key, one_or_many, validate
from rackfabric.base.files.toml import read_toml
from rackfabric.base.units import DAY_S, parse_number, quoted

SHIPPED_PRICES = Path(__file__).with_name("data") / "prices.toml"
PriceSource = str | Path | Mapping[str, Any]
_MULTIPLES = {
    "k": 1e3,
    "m": 1e6,
    "million": 1e6,
    "b": 1e9,
    "bn": 1e9,
    "billion": 1e9,
    "t": 1e12,
    "trillion": 1e12,
}
_SYMBOLS = {"USD": "$", "EUR": "€", "GBP": "£", "JPY": "¥", "CNY": "¥"}
_ONE_GROUP = re.compile(r"[1-9]\d{0,2}([.,])(\d{3})")  # "700,000": thousands, or three decimals?
_MONEY_KEYS = ("price", "per_metre", "budget", "total_budget", "electricity_per_kwh", "cable_move")


def parse_amount(value: object) -> float:
    """Return a sum of money or a count, written as 2500000, "$700,000", "$2.5M" or "2.5 million"."""
    written, multiple = value, 1.0
    if isinstance(value, str):
        text = value.strip().strip("$€£¥").strip()
        suffix = next((s for s in _MULTIPLES if text.lower().endswith(s)), "")
        written, multiple = text[: len(text) - len(suffix)], _MULTIPLES.get(suffix, 1.0)
        if grouped := _ONE_GROUP.fullmatch(written.strip()):
            written = _without_thousands(grouped, value, has_multiple=bool(suffix))
    amount = parse_number(written) * multiple
    if amount < 0:
        raise InputError(f"{quoted(value)} is negative. Give 0 or more.")
    return amount


def _without_thousands(grouped: re.Match[str], value: str, has_multiple: bool) -> str:
    """Drop a separator that must be one of thousands. Sums in $, £ and ¥ have no decimal comma."""
    number, separator, is_round = grouped[0], grouped[1], grouped[2] == "000" and not has_multiple
    if separator == "," and (is_round or set(value) & set("$£¥")):
        return number.replace(",", "")
    if separator == "." and "€" in value and not has_multiple:
        raise InputError(
            f"{quoted(value)} is ambiguous: the point may be a decimal point or separate thousands. "
            f"Write {number.replace('.', '')} or {number}, with no sign."
        )
    return number


def check_currency(given: object, currency: str) -> None:
    """Raise if an amount of money anywhere in `given` has the symbol of a different currency."""
    if isinstance(given, Mapping):
        for key, value in given.items():
            if fold_key(key) in _MONEY_KEYS or not isinstance(value, str):
                with located(key):
                    check_currency(value, currency)
    elif isinstance(given, list | tuple):
        for item in given:
            check_currency(item, currency)
    elif isinstance(given, str):
        symbol = _SYMBOLS.get(currency.upper(), currency)
        if symbol in _SYMBOLS.values() and set(given) & (set(_SYMBOLS.values()) - {symbol}):
            raise InputError(
                f"{quoted(given)} is not in {currency}, as the prices are. Convert it, or set `currency` at "
                "the top of the prices file."
            )


Amount = Annotated[float, BeforeValidator(parse_amount)]


class Priced(Model):
    """One entry of the prices. `range` is the lowest and highest price that is plausible."""

    price: Amount
    range: tuple[Amount, Amount] | None = None
    source: str = ""

    @model_validator(mode="after")
    def _lies_in_its_range(self) -> Self:
        if self.range and not self.range[0] <= self.price <= self.range[1]:
            raise InputError("the price lies outside `range`, which is [low, high]. Widen or remove it.")
        return self


class Powered(Priced):
    power: Power


class Rated(Powered):
    """A NIC or an optic."""

    rate: Rate

    @property
    def bytes_per_s(self) -> float:
        return self.rate


class Switch(Rated):
    ports: Annotated[int, Field(ge=1, le=limits.MAX_PORTS)]

    @property
    def bytes_per_s(self) -> float:
        return self.ports * self.rate


class Optic(Rated):
    """One end of a fibre. With no `reach`, it is taken to drive any length."""

    name: str = ""
    reach: Length | None = None


class Fibre(Priced):
    per_metre: Amount = 0.0


class Copper(Powered):
    reach: Length
    power: Power = 0.0  # of the whole cable, if it is active


class Ownership(Model):
    """What it costs to run a cluster. `pue` is the site's power divided by the equipment's."""

    life: Annotated[Time, Field(gt=0)] = 5.0 * 365 * DAY_S
    electricity_per_kwh: Amount = 0.08
    pue: Annotated[float, Field(ge=1, le=10)] = 1.3
    cable_move: Amount = 30.0


def _one_for_each_speed(entries: list[Rated]) -> list[Rated]:
    parts = {(entry.rate, entry.bytes_per_s, getattr(entry, "reach", None)) for entry in entries}
    if len(parts) < len(entries):
        raise InputError("two entries are for the same part. Keep one.")
    return entries


_ENTRIES = BeforeValidator(one_or_many), Field(min_length=1), AfterValidator(_one_for_each_speed)


class Prices(Model):
    illustrative: bool = False
    currency: Annotated[str, Field(max_length=12)] = "USD"
    gpu: Powered
    systems: dict[str, Powered] = Field(default_factory=dict)
    switch: Annotated[list[Switch], *_ENTRIES]
    nic: Annotated[list[Rated], *_ENTRIES]
    optic: Annotated[list[Optic], *_ENTRIES]
    fibre: Fibre
    copper: Copper | None = None
    active_copper: Copper | None = None
    ownership: Ownership = Field(default_factory=Ownership)

    def money(self, amount: float) -> str:
        return format_money(amount, self.currency)


def format_money(amount: float, currency: str) -> str:
    """Return a sum such as "$12.44M" or "950 EUR"."""
    scale, suffix = (1e9, "B") if amount >= 999.95e6 else (1e6, "M") if amount >= 999_999.5 else (1, "")
    decimals = 3 if 0 < amount < 1 else 2 if 0 < amount < 10 else 0
    number = f"{amount / scale:.4g}{suffix}" if suffix else f"{amount:,.{decimals}f}"
    return f"${number}" if currency.upper() in ("USD", "$") else f"{number} {currency}"


def read_prices(source: PriceSource | None = None, base: Path | None = None) -> Prices:
    """Read a prices file relative to the folder `base`, or its tables as a dict. The default is shipped.

    If a required table is left out, every table that is left out comes from the shipped, illustrative file.
    """
    if isinstance(source, Mapping):
        origin = "prices"
        given = {key: value for key, value in source.items() if fold_key(key) != "format_version"}
    elif isinstance(source, str | Path | None):
        path = SHIPPED_PRICES if source is None else shipped.resolve(source, base)
        origin, given = str(path), read_toml(path)
    else:
        raise InputError(f"prices must be a file's name, or its tables, not {quoted(source)}.")
    tables = {fold_key(key): value for key, value in given.items()}
    missing = [key for key, field in Prices.model_fields.items() if field.is_required() and key not in tables]
    prices = validate(Prices, _with_shipped_tables(tables) if missing else given, origin)
    with located(origin):
        if missing and prices.currency.upper() != "USD":
            raise InputError(f"the shipped prices are in USD, so give {', '.join(missing)} too.")
        check_currency(given, prices.currency)
    return prices


def _with_shipped_tables(given: dict[str, Any]) -> dict[str, Any]:
    tables = read_toml(SHIPPED_PRICES)
    # The user's `gpu` applies to every system, so it replaces the shipped prices of single systems.
    systems, own = {} if "gpu" in given else tables["systems"], given.get("systems", {})
    return tables | given | {"systems": {**systems, **own} if isinstance(own, Mapping) else own}
