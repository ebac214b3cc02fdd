"""The `[library]` table of a preset: what the collective library adds to the wires."""

from typing import Annotated

from pydantic import Field

from rackfabric.files.schema import Model, Share, Time, one_of

_Efficiency = Annotated[Share, Field(gt=0)]


class Library(Model):
    """Software costs. `engine/timing.py` turns them into times, and docs/calibration.md explains each.

    A figure that is left out costs nothing, and a protocol whose efficiency is left out does not exist.
    """

    algorithms: Annotated[str, one_of("set of algorithms", "all", "nccl", "rccl")] = "all"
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
