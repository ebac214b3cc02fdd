"""The limit on how deeply a file's tables and lists may nest."""

import re
from typing import Any

from rackfabric.base import limits
from rackfabric.base.errors import InputError

# Strings and comments, of JSON and of TOML. An unclosed one matches too, so none is scanned twice.
_NOT_STRUCTURE = re.compile(
    r'"""(?:[^"\\]++|\\.|"(?!""))*+"{0,5}|"(?:[^"\\\n]++|\\.)*+"?'
    r"|'''(?:[^']++|'(?!''))*+'{0,5}|'[^'\n]*+'?|#[^\n]*+",
    re.DOTALL,
)
_ONE_KIND = bytes.maketrans(b"{}", b"[]")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def too_deep() -> InputError:
    """Return the error for input past the limit."""
    return InputError(f"tables and lists are nested deeper than the limit of {limits.MAX_NESTING} levels.")


def check_brackets(text: str) -> None:
    """Refuse JSON or TOML whose brackets nest past the limit, in far less time than parsing it would take."""
    brackets = _NOT_STRUCTURE.sub("", text).encode(errors="replace").translate(_ONE_KIND, _NOT_BRACKETS)
    for _ in range(limits.MAX_NESTING):
        brackets = brackets.replace(b"[]", b"")  # Each pass removes the innermost level.
    if b"[]" in brackets or b"[" * (limits.MAX_NESTING + 1) in brackets:
        raise too_deep()


def check_nesting(data: Any) -> None:
    """Raise if parsed data is nested past the limit, so that later code can safely recurse over it."""
    level = [data] if isinstance(data, dict | list) else []
    for _ in range(limits.MAX_NESTING):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
    if level:
        raise too_deep()
