"""TOML files: presets, scenarios and studies."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rackfabric.base import limits
from rackfabric.base.errors import InputError, at_line, located
from rackfabric.base.files.json_yaml import check_brackets, check_nesting, too_deep
from rackfabric.base.files.text import read_text
from rackfabric.base.units import quoted

FORMAT_VERSION = 1

# The parser takes quadratic time and memory over a long dotted key, so such a key must not reach it.
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_LONG_KEY = re.compile(
    rf"(?:^|[\[{{,])[ \t]*+(?:{_KEY_PART}[ \t]*+\.[ \t]*+){{{limits.MAX_NESTING}}}", re.MULTILINE
)
# Common mistakes: a pattern for the line that does not parse, and the advice to give.
_HINTS = (
    ("[\u201c\u201d\u2018\u2019]", 'Replace the curly quotes with straight ones (").'),
    ("[\u00a0\u200b\u202f]", "Replace the non-breaking or invisible space with a plain one."),
    (r'"[^"]*\\', "In a path, use forward slashes, or put it in single quotes: 'C:\\data\\flows.csv'."),
    (r"=\s*\d+:\d", 'Put a ratio in quotes, like "4:1".'),
    (r"=\s*\d+-\d", 'Put a range in quotes, like "0-71".'),
    (r"=\s*\d+,\d", "Write a number with a decimal point and no separator of thousands."),
    (r"=\s*[\d.]+\s*[^\W\d_]|=\s*[\d.]+\s*%", 'Put a value with a unit in quotes, like "7.2 GB".'),
    (r"=\s*(True|False|TRUE|FALSE)\b", "Write true and false in small letters."),
    (r"=\s*(?!true|false)[^\W\d]", 'Put text in quotes, like "helios".'),
    (r"^\s*[\w.-]+\s*:", "Write key = value, not key: value."),
    (r"^\s*(//|;)", "Start a comment with #."),
)


def read_toml(path: str | Path) -> dict[str, Any]:
    """Return a TOML file's tables, having checked and removed its `format_version`."""
    text = read_text(path, limits.MAX_TOML_BYTES)
    with located(path):
        try:
            data = _loads(text)
        except tomllib.TOMLDecodeError as error:
            raise _syntax_error(error, text, path) from None
        for key in [key for key in data if re.fullmatch("format[-_ ]?version", key.lower())]:
            _check_version(data.pop(key))
    return data


def parse_value(text: str) -> Any:
    """Return the VALUE of `--set KEY=VALUE`: a TOML value if it is one, or else the text itself."""
    text = text.strip()
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if "\n" in text or ("#" in text and not text.startswith(("'", '"', "[", "{"))):
        return text
    try:
        value = _loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text
    # No setting is a date, and "10:20:30" is a range of sizes rather than a time of day.
    return value if isinstance(value, str | int | float | list | dict) else text


def _loads(text: str) -> dict[str, Any]:
    if _LONG_KEY.search(text):
        raise too_deep()
    check_brackets(text)
    try:
        data = tomllib.loads(text)
    except RecursionError:
        raise too_deep() from None
    except tomllib.TOMLDecodeError:
        raise
    except ValueError:
        raise InputError("a number has thousands of digits. Shorten it.") from None
    check_nesting(data)
    return data


def _syntax_error(error: tomllib.TOMLDecodeError, text: str, path: str | Path) -> InputError:
    lines = text.rstrip("\n").split("\n")
    position = re.search(r"\(at line (\d+), column \d+\)$", str(error))
    number = min(int(position[1]), len(lines)) if position else len(lines)
    line = lines[number - 1][:300]
    problem = str(error).rpartition(" (at ")[0][:200]
    hint = next((hint for pattern, hint in _HINTS if re.search(pattern, line)), "")
    if re.search("twice|overwrite|Duplicate", problem):
        hint = "Give each key and each [table] once; a table that repeats takes double brackets."
    return InputError(
        f"{at_line(path, number)}: not valid TOML in {quoted(line.strip())}: {problem}. {hint}".rstrip()
    )


def _check_version(version: object) -> None:
    if isinstance(version, bool) or not isinstance(version, int) or version < 1:
        raise InputError(f"format_version is {quoted(version)}. It must be a whole number from 1 up.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"format_version is {quoted(version)}, which is newer than this rackfabric reads "
            f"({FORMAT_VERSION}). Upgrade rackfabric."
        )


def dumps(data: Mapping[str, Any]) -> str:
    """Return `data` as TOML. Keys whose value is None are left out, since TOML has no such value."""
    import tomli_w

    return tomli_w.dumps(_toml_value(data))


def _toml_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _toml_value(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_toml_value(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
