"""Every setting of a cluster, as a preset file or `--set` gives it. Values are in bytes and seconds.

The docstrings of fields are the manual's table of settings, which `python3 do.py tables` writes.
Fields with no docstring share that of the next field that has one.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from rackfabric.base import limits
from rackfabric.base.errors import InputError
from rackfabric.base.files.schema import Flops, Length, Model, Rate, Share, Size, Time, one_of
from rackfabric.base.units import parse_rate, parse_ratio
from rackfabric.topology.figure_types import (
    COST,
    NETWORK_COST,
    Efficiency,
    FigureKind,
    FigureType,
    figure_types,
)
from rackfabric.topology.policies import SCALE_OUT_POLICIES, SCALE_UP_POLICIES
from rackfabric.topology.software import LibrarySettings, software_of
from rackfabric.topology.transports import DEFAULT_TRANSPORT, TRANSPORTS


class Gpu(Model):
    """One GPU. An imported graph may leave everything out.

    The efficiencies are shares of the peak rates; `workloads/llm/roofline.py` turns them into times.
    """

    name: str = "GPU"
    hbm_capacity: Size | None = None
    hbm_rate: Rate | None = None
    """The GPU's name, and its memory's size and peak rate."""
    bf16_flops: Flops | None = None
    fp8_flops: Flops | None = None
    fp4_flops: Flops | None = None
    """The dense peak at each precision."""
    fp4_block: Annotated[int, Field(ge=1)] = 16
    """The FP4 values that share a one-byte scale: 16 in NVFP4, or 32 in MXFP4. A checkpoint's own holds."""
    matmul_efficiency: Efficiency = 0.58
    narrow_matmul_efficiency: Efficiency = 0.5
    """The share of the BF16 peak, and of the FP8 and FP4 peaks, reached in matrix products."""
    attention_efficiency: Efficiency = 0.35
    """The share of the BF16 peak reached in fused attention."""
    hbm_efficiency: Efficiency = 0.8
    elementwise_efficiency: Efficiency = 0.65
    serving_hbm_efficiency: Efficiency = 0.8
    """The share of the memory's rate reached in training, in norms and activations, and in serving."""
    kernel_launch: Time = 4e-6
    graph_launch: Time = 4e-6
    """A kernel's fixed cost in training, and in serving. In a recorded graph, a collective's launch costs
    only the second."""
    host_rate: Rate | None = None
    """The rate of offloading. The host's capacity is not checked."""
    fused_attention: bool = True
    """If false, attention's scores pass through memory and are kept."""
    tensor_overlap: Share = 0.9
    """The share of sequence parallelism's blocking transfers that runs beside matrix products."""
    data_mover: Annotated[str, one_of("data mover", "dma", "compute-units")] = "compute-units"
    """`dma` is taken to cost compute nothing, even in a reduction."""
    collective_share: Annotated[Share, Field(lt=1)] = 0.12
    """With `compute-units`, the share of its speed that compute loses while a transfer runs."""

    @property
    def lost_to_collectives(self) -> float:
        """The share of their speed that kernels lose while a transfer runs beside them."""
        return self.collective_share if self.data_mover == "compute-units" else 0.0


Count = Annotated[int, Field(ge=1, le=limits.MAX_PORTS)]
_RackCount = Annotated[int, Field(ge=1, le=limits.MAX_RACKS)]
_MOST_SERVER_GPUS = 16  # as in a DGX-2


def _listed(value: Any) -> list[Any]:
    if isinstance(value, str):
        return value.split(",")
    return list(value) if isinstance(value, list | tuple) else [value]


def _sides(value: Any) -> list[Any]:
    """Read a torus's shape from a list, or from text such as `4x4x8`."""
    return _listed(value.lower().replace("x", ",") if isinstance(value, str) else value)


def _ratios(value: Any) -> tuple[float, ...]:
    several = not isinstance(value, str) or value.count(":") > 1
    ratios = tuple(parse_ratio(item) for item in (_listed(value) if several else [value]))
    if not 1 <= len(ratios) <= 2:
        raise InputError('give one ratio for the leaves, or two for leaves and spines: "1:1,4:1".')
    if min(ratios) < 1:
        raise InputError("write the ratio as downlinks:uplinks, the larger first, such as 4:1.")
    return ratios


def _hall_ratio(value: Any) -> float:
    if len(ratios := _ratios(value)) > 1:
        raise InputError("give one ratio, such as 8:1.")
    return ratios[0]


def _breakout(value: Any) -> Any:
    """Read `4x200` as 4 ports."""
    spelled = re.fullmatch(r"\s*(\d{1,4})\s*[xX]\s*\d{1,5}\s*[gG]?\s*", str(value))
    return int(spelled[1]) if spelled else value


_Counts = Annotated[tuple[Count, ...], BeforeValidator(_listed)]


class Rack(Model):
    """One scale-up domain: a rack, or a server."""

    gpus: Count
    gpus_per_tray: Count | None = None
    """The GPUs in a full rack or server, and in a tray."""
    populated: Annotated[_Counts, Field(min_length=1, max_length=limits.MAX_RACKS)] | None = None
    """The GPUs in each rack if they differ, as in `[72, 68]`. GPU numbers have no gaps."""

    @property
    def host_gpus(self) -> int:
        """The GPUs of one host, which is a tray of a rack, or else a whole server."""
        return min(self.gpus_per_tray or self.gpus, self.gpus)

    @property
    def host_count(self) -> int:
        """The hosts of a full rack. The last may have fewer GPUs than the others."""
        return -(-self.gpus // self.host_gpus)


class ScaleUp(Model):
    """The network inside a rack."""

    design: Annotated[str, one_of("scale-up design", "switched", "mesh", "pcie", "torus")] = "switched"
    """A mesh has one link for each pair of GPUs."""
    shape: Annotated[tuple[Count, ...], BeforeValidator(_sides), Field(max_length=8)] = ()
    wrap: bool = True
    """A torus's sides, as in `"4x4x8"`, and whether their ends are joined."""
    link_rate: Rate | None = None
    """A link's raw rate."""
    switches: Count | None = None
    switches_per_tray: Count | None = None
    """The switches in a rack, and in a tray."""
    links_per_switch: _Counts | None = None
    """A GPU's links to each switch, as one number or a list."""
    host_rate: Rate | None = None
    """The raw rate from each PCIe switch to the host, by default `link_rate`."""
    latency: Time = 0.0
    """The delay from GPU to GPU."""
    efficiency: Annotated[Efficiency, COST] = 1.0
    """The usable share of the raw rate."""
    in_switch_reduction: bool = False
    """Whether the switches can add up data and multicast it."""


class ScaleOut(Model):
    """The network between racks."""

    design: Annotated[
        str, one_of("scale-out design", "rail-optimized", "fat-tree", "rail-only", "dragonfly")
    ] = "rail-optimized"
    """The wiring of each plane."""
    transport: Annotated[str, one_of("transport", *TRANSPORTS)] = DEFAULT_TRANSPORT
    """It brings the library's costs between domains."""
    packet_effects: bool | None = None
    """Whether `uec` pays for packet effects. By default it does, unless a fitted `efficiency` holds them
    already."""
    nics_per_gpu: Annotated[int, Field(ge=1, le=16)] = 1
    """The NICs that a GPU has."""
    gpus_per_nic: Count = 1
    """How many neighbouring GPUs share their NICs. It must divide `rack.gpus`."""
    max_nics_per_gpu: Count | None = None
    """The most NICs that a GPU takes."""
    nic_rate: Rate
    """A NIC's raw rate."""
    breakout: Annotated[int, BeforeValidator(_breakout), Field(ge=1, le=8)] | None = None
    """A NIC's split into ports, from `1x800` to `8x100`, or only their number."""
    planes: Annotated[int, Field(ge=1, le=128)] | None = None
    """The number of separate networks, by default one for each port of a GPU."""
    switch_ports: Annotated[int, Field(ge=2, le=limits.MAX_PORTS)] = 64
    """A switch's ports at the NIC's full rate. They split as the NICs do."""
    tiers: Annotated[int, Field(ge=1, le=3)] | None = None
    pods: _RackCount | None = None
    """The number of tiers and of pods, by default the fewest."""
    oversubscription: Annotated[tuple[float, ...], BeforeValidator(_ratios)] = (1.0,)
    """Downlinks to uplinks: `"4:1"` at the leaves, or `["1:1", "7:1"]` at leaves and spines."""
    striping: Annotated[str, one_of("striping", "even", "packed")] = "even"
    """`packed` uses the fewest spines."""
    hosts: str = ""
    """The hosts of a real fabric that have GPUs, as a Slurm list or with `*`. By default all do."""
    built_for_racks: _RackCount | None = None
    """Build the spines and cores that this many racks would need."""
    efficiency: Annotated[Efficiency, NETWORK_COST] = 1.0
    """The usable share of the raw rate."""
    nic_latency: Time = 0.0
    switch_latency: Time = 0.0
    cable_latency_per_metre: Time = 4.9e-9
    """The delay of a NIC, a switch and a metre of cable."""
    nic_cable: Length = 0.0
    spine_cable: Length = 0.0
    core_cable: Length = 0.0
    """The length of cable up to a leaf, a spine and a core. In a dragonfly, the last two are the local and
    global cables."""
    in_switch_reduction: bool = False
    """Whether the switches can add up data."""

    @property
    def ports_per_nic(self) -> int:
        """The breakout that was set, or else the smallest that reaches every plane."""
        return self.breakout or -(-(self.planes or 1) // self.nics_per_gpu)

    @property
    def plane_count(self) -> int:
        return self.planes or self.nics_per_gpu * self.ports_per_nic

    @property
    def ports_per_plane(self) -> int:
        """How many of one GPU's ports go into each plane."""
        return self.nics_per_gpu * self.ports_per_nic // self.plane_count

    @property
    def port_rate(self) -> float:
        return self.nic_rate / self.ports_per_nic

    @property
    def radix(self) -> int:
        """A switch's number of ports after breakout. Switches break out as the NICs do."""
        return self.switch_ports * self.ports_per_nic

    @property
    def leaf_ratio(self) -> float:
        return self.oversubscription[0]

    @property
    def spine_ratio(self) -> float:
        return (*self.oversubscription, 1.0)[1]

    @model_validator(mode="before")
    @classmethod
    def _ports_add_up_to_the_nic(cls, data: Any) -> Any:
        spelled = isinstance(data, dict) and re.match(r"\s*(\d+)\s*[xX]\s*(\d+)", str(data.get("breakout")))
        if spelled and "nic_rate" in data:
            gigabits = parse_rate(data["nic_rate"]) * 8 / 1e9
            if abs(float(spelled[1]) * float(spelled[2]) - gigabits) > 1e-6:
                raise InputError(
                    f"breakout {data['breakout']} does not add up to the NIC's {gigabits:g} Gb/s. "
                    f"Write a split such as 2x{gigabits / 2:g}, or only the number of ports."
                )
        return data

    @model_validator(mode="after")
    def _can_be_cabled(self) -> Self:
        if self.max_nics_per_gpu and self.nics_per_gpu > self.max_nics_per_gpu:
            raise InputError(
                f"nics_per_gpu is {self.nics_per_gpu}, but this GPU takes 1 to {self.max_nics_per_gpu}. "
                "Use fewer, or raise scale_out.max_nics_per_gpu to study other hardware."
            )
        ports = self.nics_per_gpu * self.ports_per_nic
        if ports % self.plane_count or self.ports_per_nic > 8:
            fits = sorted({p for b in (1, 2, 4, 8) for p in (b, b * self.nics_per_gpu)})
            if self.breakout:
                fits = [p for p in range(1, ports + 1) if ports % p == 0]
            raise InputError(
                f"{self.nics_per_gpu} NICs with a breakout of {min(self.ports_per_nic, 8)} cannot be spread "
                f"evenly over {self.plane_count} planes. Change scale_out.breakout, or set planes to "
                f"one of {', '.join(str(p) for p in fits if self.breakout or p % self.nics_per_gpu == 0)}."
            )
        return self


class Halls(Model):
    """Equal halls, and their floor plan. Without `racks_per_row`, each tier's cables have one length."""

    count: Annotated[int, Field(ge=1, le=limits.MAX_HALLS)] = 1
    distance: Length = 500.0
    """The number of halls, and the fibre between any two, by default 500 m."""
    oversubscription: Annotated[float, BeforeValidator(_hall_ratio)] | None = None
    """The rate of a hall's NICs over its rate out of the hall."""
    racks_per_row: _RackCount | None = None
    """This turns on a floor plan, which decides each cable's kind and price but not its latency."""
    rack_pitch: Length = 1.2
    row_pitch: Length = 3.0
    """The distance between racks and between rows, by default 1.2 m and 3 m."""

    @property
    def ratio(self) -> float:
        """A hall's NIC rate divided by its rate out of the hall. Its own tiers may be more oversubscribed."""
        return self.oversubscription or 1.0


class Storage(Model):
    """One store that all jobs share."""

    rate: Rate
    """The shared store's whole rate, in each direction."""
    attach: Annotated[str, one_of("network", "front-end", "scale-out")] = "front-end"
    """The network that reaches the store."""


class Routing(Model):
    """How transfers are spread over links."""

    scale_up: Annotated[str, one_of("scale-up routing", *SCALE_UP_POLICIES)] = "topology-aware"
    """The policy inside a rack."""
    scale_out: Annotated[str, one_of("scale-out routing", *SCALE_OUT_POLICIES)] = "spray"
    """The policy between racks."""
    connections: Annotated[int, Field(ge=1, le=256)] = 1
    """The paths that a pair of ranks hashes onto."""
    relay: Annotated[str, one_of("relay policy", "balanced", "rails", "needed", "never")] | None = None
    """By default it follows the software."""
    reroute_delay: Time = 0.0
    """How long flows stall after a fault."""


class Advertised(Model):
    """The maker's two-way figures for one rack. They are shown beside the model's own, and never used."""

    scale_up: Rate | None = None
    scale_out: Rate | None = None


class Settings(Model):
    """A whole cluster. With an imported graph, `rack` and `scale_out` are absent."""

    name: str
    description: str = ""
    caveat: str = ""
    racks: _RackCount | None = None
    vpods: dict[str, str | list[int]] = Field(default_factory=dict)
    gpu: Gpu = Field(default_factory=Gpu)
    rack: Rack | None = None
    scale_up: ScaleUp = Field(default_factory=ScaleUp)
    scale_out: ScaleOut | None = None
    halls: Halls = Field(default_factory=Halls)
    storage: Storage | None = None
    routing: Routing = Field(default_factory=Routing)
    library: LibrarySettings = Field(default_factory=LibrarySettings)
    advertised: Advertised = Field(default_factory=Advertised)

    @property
    def domain_noun(self) -> str:
        """What answers call a scale-up domain: "server" if it is small and has no trays, or else "rack"."""
        is_server = self.rack and not self.rack.gpus_per_tray and self.rack.gpus <= _MOST_SERVER_GPUS
        return "server" if is_server else "rack"

    @property
    def software(self) -> str:
        """Either "today" or "tuned"."""
        return software_of(self.library.algorithms)

    @property
    def relay(self) -> str:
        """The relay policy in force. The nodes of an imported graph forward by themselves."""
        default = "needed" if self.rack is None else "balanced" if self.software == "tuned" else "rails"
        return self.routing.relay or default

    @model_validator(mode="before")
    @classmethod
    def _keys_are_in_their_tables(cls, data: Any) -> Any:
        given = data if isinstance(data, dict) else {}
        tables: dict[str, type[Model]] = {
            "rack": Rack,
            "scale_up": ScaleUp,
            "scale_out": ScaleOut,
            "halls": Halls,
            "routing": Routing,
            "library": LibrarySettings,
        }
        for key in (key for key in given if key not in cls.model_fields):
            if homes := [f"{name}.{key}" for name, table in tables.items() if key in table.model_fields]:
                raise InputError(f"unknown key {key!r}. Did you mean {' or '.join(homes)}?")
        if isinstance(given.get("racks"), list):
            raise InputError("racks is a count. For uneven racks, write rack.populated = [72, 68].")
        return data


def figure_type(key: str) -> FigureType:
    """Return what the field of a setting such as `library.launch` declares."""
    return figure_types(Settings).get(key, FigureType())


def figure_kind(key: str) -> FigureKind | None:
    """Return whether a setting is a time, an efficiency, another share or a rate, or else None."""
    return figure_type(key).kind


def transfer_figures(settings: Settings) -> dict[str, float]:
    """Return the library's costs and the networks' efficiencies, leaving out any that the cluster lacks."""
    figures = {}
    for table in ("library", "scale_up", "scale_out"):
        for name, value in getattr(settings, table) or ():
            if value is not None and figure_type(f"{table}.{name}").cost in (COST, NETWORK_COST):
                figures[f"{table}.{name}"] = value
    return figures


def with_figures(settings: Settings, figures: Mapping[str, float]) -> Settings:
    """Return settings with figures such as `library.launch` changed, without checking them again."""
    tables: dict[str, dict[str, float]] = {}
    for key, value in figures.items():
        table, _, name = key.partition(".")
        tables.setdefault(table, {})[name] = value
    changed = {table: getattr(settings, table).model_copy(update=new) for table, new in tables.items()}
    return settings.model_copy(update=changed)
