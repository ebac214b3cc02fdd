"""The inputs of a plan that are not known for sure: each system's own figures, and the prices."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rackfabric.base import units
from rackfabric.base.errors import InputError
from rackfabric.base.units import format_time, parse_share, parse_time
from rackfabric.cost.materials import Bill, Item
from rackfabric.questions.scenario.source import cached_topology, cluster_options
from rackfabric.studies.planning.space import DesignSpace
from rackfabric.topology.presets import Figure, Topology

_PRICES = {"switch": "switch", "optic": "optic", "nic": "NIC", "cable": "cable", "gpu": "GPU"}
_QUANTITIES = (
    (units.parse_number, lambda number: float(f"{number:.3g}")),
    (units.parse_time, units.format_time),
    (units.parse_size, units.format_size),
    (units.parse_rate, units.format_rate),
)


@dataclass(frozen=True, eq=False)
class Uncertain:
    """A setting of one `system`, which `affects` "time", or a `kind` of price, which affects "cost".

    Network prices are no system's. A position runs from -1 at the low end, through 0, to 1 at the high end.
    """

    figure: str
    system: str
    affects: str
    ends: tuple[Any, Any] = ("low", "high")
    value: Any = None
    kind: str = ""

    def value_at(self, position: float) -> Any:
        """Return a setting's value, or for what is no quantity the share of the way to that end."""
        share, end = abs(position), self.ends[position > 0]
        for parse, written in _QUANTITIES:
            with suppress(InputError):
                start, stop = parse(self.value), parse(end)
                # A delay adds to a time, while a rate or an efficiency divides it.
                if parse is units.parse_time or min(start, stop) <= 0:
                    return written(float(f"{start + share * (stop - start):.2g}"))
                return written(float(f"{start * (stop / start) ** share:.3g}"))
        return f"{share:.0%} of the way to {end}"

    def prices(self, item: Item, system: str) -> bool:
        return item.kind == self.kind and self.system in ("", system)


def _topology(space: DesignSpace, design: int) -> Topology:
    scenario = space.study.at(space.point(design))
    return cached_topology(cluster_options(scenario.table["cluster"]).topology, scenario.files)


def system_of(space: DesignSpace, design: int) -> str:
    return str(_topology(space, design).figures["name"].value)


def uncertain_figures(space: DesignSpace, design: int) -> list[Uncertain]:
    """Return the uncertain figures of a design's topology, less those that the study sets itself."""
    table, system = space.study.at(space.point(design)).table, system_of(space, design)
    cluster, computes = table["cluster"], any(job.keys() & {"train", "serve"} for job in table.get("job", ()))
    is_ideal = cluster_options(cluster).ideal
    return [
        Uncertain(key, system, "time", ends, figure.value)
        for key, figure in _topology(space, design).figures.items()
        if key not in cluster and (computes or not key.startswith("gpu.") or "hbm" in key)
        if (ends := figure.range or (None if is_ideal else _default_range(key, figure)))
    ]


def _default_range(key: str, figure: Figure) -> tuple[Any, Any] | None:
    """An assumed efficiency with no range of its own moves by 15%, and a time by a factor of two."""
    with suppress(InputError):
        if figure.status == "assumed" and key.endswith("efficiency"):
            share = parse_share(figure.value)
            return round(share * 0.85, 3), round(min(share * 1.15, 1.0), 3)
        if figure.status == "assumed" and (time_s := parse_time(figure.value)):
            return format_time(time_s / 2), format_time(time_s * 2)
    return None


def uncertain_prices(bills: Iterable[tuple[str, Bill]]) -> list[Uncertain]:
    """Return each kind of price that has a range in some system's bill."""
    kinds = dict.fromkeys(
        (item.kind, system if item.kind == "gpu" else "")
        for system, bill in bills
        for item in bill.items
        if item.price_range
    )
    return [Uncertain(f"{_PRICES[kind]} prices", system, "cost", kind=kind) for kind, system in kinds]
