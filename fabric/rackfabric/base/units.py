"""Parse and format quantities with units. Inside rackfabric there are only bytes, seconds and metres."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from numbers import Integral, Real

from rackfabric.base import limits
from rackfabric.base.errors import InputError

_DECIMAL = {prefix: 1000**power for power, prefix in enumerate(["", *"kmgtpe"])}
_BINARY = {f"{prefix}i": 1024**power for power, prefix in enumerate("kmgtpe", start=1)}
_PREFIXES = _DECIMAL | _BINARY
_Units = Mapping[str, int | Decimal]
HOUR_S, DAY_S = 3600, 86_400


def _factors_by_name(*units: tuple[str, int | str]) -> _Units:
    return {name: Decimal(factor) for names, factor in units for name in names.split()}


TIME_UNITS = _factors_by_name(
    ("ps", "1e-12"),
    ("ns nsec nanosecond nanoseconds", "1e-9"),
    ("us μs usec μsec microsecond microseconds", "1e-6"),
    ("ms msec millisecond milliseconds", "1e-3"),
    ("s sec secs second seconds", 1),
    ("min mins minute minutes", 60),
    ("h hr hrs hour hours", HOUR_S),
    ("d day days", DAY_S),
    ("wk week weeks", 7 * DAY_S),
    ("y yr year years", 365 * DAY_S),
)
_LENGTHS = _factors_by_name(
    ("mm", "0.001"), ("cm", "0.01"), ("m metre metres meter meters", 1), ("km", 1000), ("ft feet", "0.3048")
)
_POWERS = _factors_by_name(("w watt watts", 1), ("kw", 10**3), ("mw", 10**6), ("gw", 10**9))
_FLOPS = {p + name: factor for p, factor in _DECIMAL.items() for name in ("flop/s", "flops", "flops/s")}

_QUANTITY = re.compile(r"([-+]?[.,]?[0-9](?:[0-9.,_' ]*[0-9.])?(?:[eE][-+]?[0-9]{1,3})?) *([^0-9]*)")
_PLAIN_NUMBER = re.compile(r"[0-9]*\.?[0-9]*")
_WITH_THOUSANDS = re.compile(r"([1-9][0-9]{0,2}([,._' ])[0-9]{3}(?:\2[0-9]{3})*)(?:(?!\2)[.,]([0-9]+))?")
_DATA_UNIT = re.compile(r"([kmgtpe]i?|)(b|bits?|bytes?|)(/s|/sec|ps|)", re.IGNORECASE | re.ASCII)
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18})(?::([0-9]{1,18}))?)?")
_MAX_QUANTITY_CHARACTERS = 80


def quoted(value: object) -> str:
    """Return a user's value for a message: short, and with control characters escaped."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Integral) and abs(int(value)) > 10**40:
        return "a number of over 40 digits"
    if isinstance(value, Mapping | list | tuple):
        return "a table" if isinstance(value, Mapping) else "a list"
    text = str(value)
    text = text if len(text) <= 60 else text[:57] + "..."
    return repr(text) if isinstance(value, str) else text


def quoted_list(values: Sequence[object], most: int = 12) -> str:
    """Return the first `most` of a user's values for a message, and dots for any more."""
    shown = ", ".join(map(quoted, values[:most]))
    return f"{shown}, ..." if len(values) > most else shown


def _parse_decimal(written: str, quantity: object) -> Decimal | None:
    """Return the number of a `quantity`. It may have a decimal comma, and separators of thousands."""
    body, _, exponent = written.lower().lstrip("+-").partition("e")
    grouped = None if _PLAIN_NUMBER.fullmatch(body) else _WITH_THOUSANDS.fullmatch(body)
    if grouped and not exponent:
        if grouped[2] == "," and body.count(",") == 1 and not grouped[3]:
            raise InputError(
                f"{quoted(quantity)} is ambiguous: the comma may be a decimal comma or separate thousands. "
                f"Write {body.replace(',', '')} or {body.replace(',', '.')}."
            )
        body = f"{grouped[1].replace(grouped[2], '')}.{grouped[3] or 0}"
    body = body.replace(",", ".")
    if not _PLAIN_NUMBER.fullmatch(body):
        return None
    return Decimal(f"{'-' if written[0] == '-' else ''}{body}e{exponent or 0}")


def _number_and_unit(value: object, what: str, example: str, *, signed: bool = False) -> tuple[Decimal, str]:
    """Return a quantity's number, as a Decimal so that "7.2 GB" is exact, and its unit without spaces."""
    number, unit = None, ""
    if isinstance(value, str) and len(value.strip()) <= _MAX_QUANTITY_CHARACTERS:
        match = _QUANTITY.fullmatch(" ".join(value.replace("\u2212", "-").replace("\u2019", "'").split()))
        if match:
            number, unit = _parse_decimal(match[1], value), match[2].replace(" ", "")
    elif isinstance(value, Integral) and not isinstance(value, bool):
        number = Decimal(max(-(10**99), min(int(value), 10**99)))
    elif isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value):
        number = Decimal(float(value))
    if number is None:
        raise InputError(f"{quoted(value)} is not a {what}. Write it like {example}.")
    if number < 0 and not signed:
        raise InputError(f"a {what} cannot be negative, but this one is {quoted(value)}.")
    return number, unit


def _checked_float(amount: Decimal, value: object, what: str, most: float = limits.MAX_QUANTITY) -> float:
    result = float(amount) + 0.0  # Adding zero turns -0.0 into 0.0.
    if abs(result) > most:
        raise InputError(f"{quoted(value)} is too large for a {what}: the limit is {most:g} in base units.")
    if amount and abs(result) < limits.MIN_QUANTITY:
        raise InputError(f"{quoted(value)} is too small for a {what}. Check its exponent.")
    return result


def _parse_with_unit(value: object, what: str, units: _Units, example: str) -> float:
    number, unit = _number_and_unit(value, what, example)
    if not unit and not number:
        return 0.0
    if unit.casefold() not in units:
        problem = "has an unknown unit" if unit else "has no unit"
        raise InputError(f"the {what} {quoted(value)} {problem}. Write it like {example}.")
    return _checked_float(number * units[unit.casefold()], value, what)


def parse_number(value: object) -> float:
    """Return a number of either sign that has no unit, such as "7,2" or "1 000 000"."""
    number, unit = _number_and_unit(value, "number", "7.2", signed=True)
    if unit:
        raise InputError(f"{quoted(value)} is not a number. Write it like 7.2, with no unit.")
    return _checked_float(number, value, "number")


def parse_size(value: object) -> float:
    """Return bytes. GB is 10^9 and GiB 2^30; a bare G is 2^30, as in nccl-tests; a bare number is bytes."""
    example = "'7.2 GB', '16 MiB' or a number of bytes"
    number, unit = _number_and_unit(value, "size", example)
    match = _DATA_UNIT.fullmatch(unit)
    if not match or match[3] or match[2].lower().startswith("bit"):
        raise InputError(f"the size {quoted(value)} has an unknown unit. Write it like {example}.")
    prefix, noun = match[1].lower(), match[2]
    if noun == "b" and not (prefix in _BINARY and unit.islower()):
        raise InputError(
            f"{quoted(value)} is ambiguous: a small b may mean bits or bytes. "
            f"For bytes write '{number:f} {prefix.capitalize()}B'."
        )
    if prefix == "e" and not noun:  # "1e" is more likely a truncated exponent than an exbibyte.
        raise InputError(f"{quoted(value)} is not a size. Write it like {example}.")
    factor = _PREFIXES[prefix] if noun or len(prefix) != 1 else _BINARY[prefix + "i"]
    return _checked_float(number * factor, value, "size", limits.MAX_SIZE_BYTES)


def parse_rate(value: object) -> float:
    """Return bytes per second, above zero. Gb/s and Gbps count bits, GB/s bytes."""
    example = "'800 Gb/s' (bits) or '100 GB/s' (bytes)"
    number, unit = _number_and_unit(value, "rate", example)
    match = _DATA_UNIT.fullmatch(unit)
    if not match or not unit:
        problem = "has an unknown unit" if unit else "has no unit"
        raise InputError(f"the rate {quoted(value)} {problem}. Write it like {example}.")
    prefix, noun, per = match.groups()
    # In "GBPS" or "gb/s" the letter case does not tell bits from bytes. By convention, "gbps" is bits.
    caseless = len(noun) == 1 and (unit.isupper() or (unit.islower() and per != "ps"))
    if not noun or not per or caseless:
        stem = f"{number:f} {prefix.capitalize()}"
        raise InputError(
            f"the rate {quoted(value)} is ambiguous: it must say whether it is bits or bytes a second. "
            f"Write '{stem}b/s' for bits or '{stem}B/s' for bytes."
        )
    if not number:
        raise InputError(f"a rate must be above zero, but this one is {quoted(value)}.")
    bits = noun == "b" or noun.lower().startswith("bit")
    return _checked_float(number * _PREFIXES[prefix.lower()] / (8 if bits else 1), value, "rate")


def parse_time(value: object) -> float:
    """Return seconds. Only zero needs no unit, and a year is 365 days."""
    return _parse_with_unit(value, "time", TIME_UNITS, "'5 ms' (ns, us, ms, s, min, h, d or y)")


def parse_length(value: object) -> float:
    """Return metres."""
    return _parse_with_unit(value, "length", _LENGTHS, "'30 m' (mm, cm, m, km or ft)")


def parse_flops(value: object) -> float:
    """Return floating-point operations per second, above zero."""
    flops = _parse_with_unit(value, "compute rate", _FLOPS, "'5.03 PFLOP/s' or '312 TFLOP/s'")
    if not flops:
        raise InputError(f"a compute rate must be above zero, but this one is {quoted(value)}.")
    return flops


def parse_power(value: object) -> float:
    """Return watts."""
    if isinstance(value, str) and value.rstrip().endswith("mW"):
        raise InputError(f"{quoted(value)} is ambiguous: milliwatts or megawatts? Write it in W or MW.")
    return _parse_with_unit(value, "power", _POWERS, "'15 W' (W, kW, MW or GW)")


def parse_ratio(value: object) -> float:
    """Return a ratio above zero: 4.0 for "4:1" or 4."""
    sides = value.split(":", 1) if isinstance(value, str) and ":" in value else [value, 1]
    (top, top_unit), (bottom, bottom_unit) = (_number_and_unit(side, "ratio", "'4:1' or 4") for side in sides)
    if top_unit or bottom_unit or not top or not bottom:
        raise InputError(f"{quoted(value)} is not a ratio of numbers above zero. Write it like '4:1' or 4.")
    return _checked_float(top / bottom, value, "ratio")


def parse_share(value: object) -> float:
    """Return a share from 0 to 1: 0.005 for "0.5%" or 0.005."""
    number, unit = _number_and_unit(value, "share", "'0.5%' or 0.005")
    share = number / 100 if unit == "%" else number
    if unit not in ("", "%") or share > 1:
        raise InputError(f"{quoted(value)} is not a share from 0 to 1. Write it like '0.5%' or 0.005.")
    return _checked_float(share, value, "share")


def parse_sizes(value: object) -> list[float]:
    """Return the sizes of "FIRST:LAST" (doubling), "FIRST:LAST:FACTOR" or a list such as "1 MB, 1 GB"."""
    if isinstance(value, str) and ":" in value:
        return _size_range(value)
    if isinstance(value, str):
        if re.search(r"(?:^|[,\s])[0-9]+,(?:0[0-9]|[0-9]+ *[a-zA-Z])", value) and ";" not in value:
            raise InputError(
                f"{quoted(value)} is ambiguous: a comma may be part of a number or separate two sizes. "
                "Use a decimal point, and put a space after each comma of a list."
            )
        value = [item for item in value.split(";" if ";" in value else ",") if item.strip()]
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, Mapping) else [value]
    if not 0 < len(items) <= limits.MAX_SIZES:
        raise InputError(f"give from 1 to {limits.MAX_SIZES:,} sizes, like '1KiB:16GiB' or '1 MB, 1 GB'.")
    return [parse_size(item) for item in items]


def _size_range(text: str) -> list[float]:
    fields = text.split(":")
    if len(fields) > 3:
        raise InputError(f"{quoted(text)} is not a range of sizes. Write FIRST:LAST or FIRST:LAST:FACTOR.")
    first, last = parse_size(fields[0]), parse_size(fields[1])
    factor = parse_number(fields[2]) if len(fields) == 3 else 2.0
    if not 0 < first <= last:
        raise InputError(f"the sizes {quoted(text)} must start above zero and rise, like '1KiB:16GiB'.")
    if factor <= 1:
        raise InputError(f"the factor in {quoted(text)} must be above 1.")
    count = math.floor(math.log(last / first) / math.log(factor) + 1e-9) + 1
    if count > limits.MAX_SIZES:
        raise InputError(
            f"{quoted(text)} is {count:,} sizes, and the limit is {limits.MAX_SIZES:,}. Use a larger factor."
        )
    return [first * factor**step for step in range(count)]


def parse_numbers(value: object, below: int = limits.MAX_LISTED_NUMBERS) -> list[int]:
    """Return the numbers of "0-71,80,96-127:2" (inclusive, with a stride) or of a list, in order.

    Each must be less than `below`, and none may come twice.
    """
    items = value if isinstance(value, list | tuple | range) else [value]
    numbers: dict[int, None] = {}
    for item in items:
        for span in _ranges(item):
            if span[-1] >= below:
                raise InputError(f"{span[-1]} is out of range: the numbers run from 0 to {below - 1}.")
            if not numbers.keys().isdisjoint(span):
                twice = next(number for number in span if number in numbers)
                raise InputError(f"{twice} is listed twice. List each number once.")
            numbers.update(dict.fromkeys(span))
    if not numbers:
        raise InputError("the list of numbers is empty. Write it like '0-71,80,96-127:2'.")
    return list(numbers)


def _ranges(item: object) -> Iterable[range]:
    text = item if isinstance(item, str) else quoted(item)
    text = re.sub(" ?([-:]) ?", r"\1", " ".join(text.replace("\u2013", "-").split()))
    for part in re.finditer("[^,; ]+", text):
        match = _RANGE.fullmatch(part[0])
        if not match:
            raise InputError(
                f"{quoted(item)} is not a list of whole numbers from 0 up. Write it like '0-71,80,96-127:2'."
            )
        first, last, stride = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
        if last < first or not stride:
            raise InputError(f"the range {quoted(part[0])} must rise, with a stride of 1 or more.")
        yield range(first, last + 1, stride)


def format_numbers(numbers: Iterable[int]) -> str:
    """Return the numbers in their order as `parse_numbers` reads them, such as "0-71,80,96-126:2"."""
    values = [int(number) for number in numbers]
    parts, start = [], 0
    while start < len(values):
        end = start
        stride = values[start + 1] - values[start] if start + 1 < len(values) else 0
        while stride > 0 and end + 1 < len(values) and values[end + 1] - values[end] == stride:
            end += 1
        if stride != 1 and end - start < 3:
            end = start
        span = f"{values[start]}-{values[end]}" + (f":{stride}" if stride > 1 else "")
        parts.append(span if end > start else str(values[start]))
        start = end + 1
    return ",".join(parts)


def _in_best_unit(amount: float, units: Sequence[tuple[str, float]]) -> str:
    """Return `amount` to four digits, in the largest of the ascending `units` in which it is at least 1."""
    name, scale = next((unit for unit in reversed(units) if abs(amount) >= unit[1] * 0.99995), units[0])
    return f"{amount / scale:.4g} {name}"


_BYTE_UNITS = [(name, 1000.0**power) for power, name in enumerate(["B", "kB", "MB", "GB", "TB", "PB", "EB"])]
_SHOWN_TIME_UNITS = [
    (name, float(TIME_UNITS[name])) for name in ("ns", "us", "ms", "s", "min", "h", "d", "y")
]


def format_size(size_bytes: float) -> str:
    """Return a size such as "7.2 GB", or "16 MiB" where a binary unit is exact and shorter."""
    for prefix, factor in reversed(_BINARY.items()):
        if 1 <= size_bytes / factor < 1024 and size_bytes % factor == 0 and size_bytes % 1000:
            return f"{size_bytes / factor:.0f} {prefix.capitalize()}B"
    return _in_best_unit(size_bytes, _BYTE_UNITS)


def format_rate(bytes_per_s: float) -> str:
    """Return a rate in bytes, such as "1.8 TB/s"."""
    return _in_best_unit(bytes_per_s, _BYTE_UNITS) + "/s"


def format_time(time_s: float) -> str:
    """Return a time such as "4.8 ms"."""
    if not time_s:
        return "0 s"
    is_few_minutes = 60 < time_s < 600 and time_s % 60  # "100.4 s" reads better than "1.673 min".
    return f"{time_s:.4g} s" if is_few_minutes else _in_best_unit(time_s, _SHOWN_TIME_UNITS)


def format_power(power_w: float) -> str:
    """Return a power such as "1.2 MW"."""
    return _in_best_unit(power_w, [("W", 1.0), ("kW", 1e3), ("MW", 1e6), ("GW", 1e9)])
