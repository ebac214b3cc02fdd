"""The `[library]` table of a preset: what the collective library adds to the wires."""

from functools import cache
from typing import Annotated

from pydantic import AfterValidator, Field

from rackfabric.base.errors import choose
from rackfabric.base.files.schema import Model, Rate, Share, Size, Time, one_of
from rackfabric.base.options.common import SOFTWARES

_Efficiency = Annotated[Share, Field(gt=0)]
NCCL_ALGORITHMS = ("ring", "tree", "nvls", "nvlstree", "pat", "collnetdirect", "collnetchain")
NCCL_PROTOCOLS = ("ll", "ll128", "simple")
_NCCL_COLLECTIVES = ("allreduce", "allgather", "reducescatter", "broadcast", "reduce")


@cache
def allowed_by(text: str, collective: str, names: tuple[str, ...]) -> frozenset[str]:
    """Return the `names` that a list such as NCCL_ALGO="ring;allreduce:^tree" leaves for a collective."""
    allowed = frozenset(names)
    for part in filter(None, text.lower().replace(" ", "").split(";")):
        scope, _, listed = part.rpartition(":")
        chosen = {choose("name", name, names) for name in listed.removeprefix("^").split(",")}
        if not scope or choose("collective", scope, _NCCL_COLLECTIVES) == collective.replace("-", ""):
            allowed = frozenset(set(names) - chosen if listed.startswith("^") else chosen)
    return allowed


def _list_of(names: tuple[str, ...]) -> AfterValidator:
    def checked(text: str) -> str:
        allowed_by(text, "", names)
        return text

    return AfterValidator(checked)


class Library(Model):
    """Software costs. `engine/timing.py` turns them into times, and docs/calibration.md explains each.

    A figure that is left out costs nothing, and a protocol whose efficiency is left out does not exist.
    """

    # Giving `software` sets `algorithms` and more: see `topology/software.py`.
    software: Annotated[str, one_of("software", *SOFTWARES)] | None = None
    algorithms: Annotated[str, one_of("set of algorithms", "all", "nccl", "rccl")] = "all"
    today: Annotated[str, one_of("library", "nccl", "rccl")] = "nccl"
    launch: Time = 0.0
    # Connections that a ring or tree opens on each hop. NCCL, and RCCL over a network, open up to 64.
    channels: Annotated[int, Field(ge=1, le=1024)] = 64

    # The bulk protocol.
    scale_up_step: Time = 0.0
    scale_out_step: Time = 0.0
    ramp: Time = 0.0

    # The low-latency protocol, which spends bandwidth on flags to save on every step.
    low_latency_efficiency: _Efficiency | None = None
    low_latency_scale_up_step: Time = 0.0
    low_latency_scale_out_step: Time = 0.0

    network_ring_step: Time = 0.0
    two_network_efficiency: _Efficiency = 1.0
    scale_up_message: Time = 0.0
    scale_out_message: Time = 0.0

    own_piece_cost: Share = 0.0
    tree_efficiency: _Efficiency = 1.0
    exchange_efficiency: _Efficiency = 1.0

    in_switch_step: Time = 0.0
    in_switch_efficiency: _Efficiency = 1.0
    in_switch_scaling: _Efficiency = 1.0
    in_network_efficiency: _Efficiency = 1.0

    # The rest holds only for today's software.
    tuner: Annotated[str, one_of("tuner", "none", "ampere", "hopper", "blackwell")] = "none"
    nccl_algo: Annotated[str, _list_of(NCCL_ALGORITHMS)] = ""
    nccl_proto: Annotated[str, _list_of(NCCL_PROTOCOLS)] = ""
    ll128_efficiency: _Efficiency | None = None
    bulk_network_ring_step: Time = 0.0
    network_exchange_efficiency: _Efficiency | None = None
    peer_channel_rate: Rate | None = None
    pxn_from_ranks: Annotated[int, Field(ge=0)] = 0
    direct_all_reduce_limit: Size | None = None
    direct_all_gather_limit: Size | None = None
    direct_reduce_scatter_limit: Size | None = None
    retry_interval: Annotated[Time, Field(gt=0)] = 4.3
    retries: Annotated[int, Field(ge=1, le=1000)] = 7

    # What `calibrate` learnt of the error: the share of the usual band that held its logs, and their scale.
    band_share: Annotated[Share, Field(gt=0)] = 1.0
    calibrated_ranks: Annotated[int, Field(ge=0)] = 0
