"""The transports of a scale-out network. transports.toml has the figures that each implies."""

from functools import cache
from pathlib import Path
from typing import Any

from rackfabric.base.files.toml import read_toml

TRANSPORT = "scale_out.transport"
TRANSPORTS = ("infiniband", "roce", "uec", "slingshot", "efa")
DEFAULT_TRANSPORT = "infiniband"
TRANSPORTS_FILE = Path(__file__).with_suffix(".toml")


@cache
def transport_tables() -> dict[str, dict[str, Any]]:
    """Return each transport's part of the `[library]` table, as a preset would write it."""
    return read_toml(TRANSPORTS_FILE)
