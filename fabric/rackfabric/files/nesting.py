"""The limit on how deeply a file's tables and lists may nest."""

from typing import Any

from rackfabric import limits
from rackfabric.errors import InputError


def too_deep() -> InputError:
    """Return the error for input past the limit."""
    return InputError(f"tables and lists are nested deeper than the limit of {limits.MAX_NESTING} levels.")


def check_nesting(data: Any) -> None:
    """Refuse parsed data past the limit, so that code which walks it may recurse."""
    level = [data] if isinstance(data, dict | list) else []
    for _ in range(limits.MAX_NESTING):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
    if level:
        raise too_deep()
