"""The environment variables that force NCCL's or RCCL's choices, as commands and debug lines show them."""

import re

_FORCED = re.compile(
    r"(?<![A-Z_])(NCCL_(?:ALGO|PROTO|NVLS_ENABLE|COLLNET_ENABLE|PXN_DISABLE))"
    r"(?:=| set by environment to )[\"']?([\w^,:;]*\w)"
)


def forced_in(text: str) -> tuple[tuple[str, str], ...]:
    """Return the variables that some text sets, in order of their names. The last value of each counts."""
    return tuple(sorted(dict(_FORCED.findall(text)).items()))
