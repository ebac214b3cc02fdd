"""The plain data that the readers of fabrics return."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rackfabric.base import limits
from rackfabric.base.errors import InputError


class Cable(NamedTuple):
    """A cable from a host's `adapter`, or from another switch, to a switch. A figure of 0 means unknown."""

    start: str
    switch: str
    rate_bytes_per_s: float = 0.0
    latency_s: float = 0.0
    adapter: str = ""
    lanes: int = 0


@dataclass(frozen=True)
class Site:
    """A real or imported network between hosts."""

    origin: str  # The file's path.
    switches: tuple[str, ...]
    adapters: tuple[Cable, ...]  # The cables from hosts.
    trunks: tuple[Cable, ...]  # The cables between switches.
    has_rates: bool = True  # If not, the file only says what is connected, and one cable stands for many.
    blocks: tuple[tuple[str, ...], ...] = ()  # The hosts of each Slurm block.
    unnamed: tuple[Cable, ...] = ()  # Cables from adapters whose host is not known.
    servers: Mapping[str, Any] = field(default_factory=dict)  # Settings, if the file describes its hosts too.
    notes: tuple[str, ...] = ()
    takes_presets_rate: bool = False  # The file lists every cable, but not how fast they are.

    def __post_init__(self) -> None:
        if not self.adapters:
            raise InputError("no host with a name is joined to a switch. Give the whole fabric's file.")
        check_size(len(self.switches), len(self.adapters) + len(self.trunks))


def check_size(switches: float, cables: float) -> None:
    """Refuse a fabric that is past the limits."""
    if switches > limits.MAX_IMPORTED_NODES or cables > limits.MAX_SITE_CABLES:
        raise InputError(
            f"the fabric has {switches:,.0f} switches and {cables:,.0f} cables, over the limits of "
            f"{limits.MAX_IMPORTED_NODES:,} and {limits.MAX_SITE_CABLES:,}. Describe it with scale_out "
            "settings."
        )
