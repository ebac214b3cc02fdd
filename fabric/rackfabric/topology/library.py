"""The `[library]` table of a preset: what the collective library adds to the wires."""

from typing import Annotated

from pydantic import Field

from rackfabric.files.schema import Model, Share, Time


class Library(Model):
    """Software costs. `engine/timing.py` turns them into times."""

    launch: Time = 0.0
    scale_up_step: Time = 0.0
    scale_out_step: Time = 0.0
    scale_up_message: Time = 0.0
    scale_out_message: Time = 0.0
    in_switch_efficiency: Annotated[Share, Field(gt=0)] = 1.0
