"""What the readers of fabrics return."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rackfabric.base import limits
from rackfabric.base.errors import InputError


class Cable(NamedTuple):
    """A cable from a host's `adapter`, or from another switch, to a switch. A figure of 0 is not known."""

    start: str
    switch: str
    rate_bytes_per_s: float = 0.0
    latency_s: float = 0.0
    adapter: str = ""
    lanes: int = 0


@dataclass(frozen=True)
class Site:
    """A network between hosts.

    A file that has no `rates` only says who is joined to whom, and one cable stands for any number. `blocks`
    are hosts that belong together. `unnamed` adapters are of no known host. `servers` are the settings of a
    file that describes its hosts too.
    """

    origin: str
    switches: tuple[str, ...]
    adapters: tuple[Cable, ...]
    trunks: tuple[Cable, ...]
    has_rates: bool = True
    blocks: tuple[tuple[str, ...], ...] = ()
    unnamed: tuple[Cable, ...] = ()
    servers: Mapping[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.adapters:
            raise InputError("no host with a name is joined to a switch. Give the whole fabric's file.")
        check_size(len(self.switches), len(self.adapters) + len(self.trunks))


def check_size(switches: float, cables: float) -> None:
    if switches > limits.MAX_IMPORTED_NODES or cables > limits.MAX_SITE_CABLES:
        raise InputError(
            f"the fabric has {switches:,.0f} switches and {cables:,.0f} cables, over the limits of "
            f"{limits.MAX_IMPORTED_NODES:,} and {limits.MAX_SITE_CABLES:,}. Describe it with scale_out "
            "settings."
        )
