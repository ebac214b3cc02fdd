"""The options of a replay."""

from typing import Annotated, TypedDict

from rackfabric.base import limits
from rackfabric.base.options.declare import Option


class ReplayOptions(TypedDict, total=False):
    compute_scale: Annotated[
        float,
        Option(
            "The factor on the kernels' recorded time: 0.5 for a GPU twice as fast.",
            1.0,
            between=(0, 1000),
            metavar="X",
        ),
    ]
    host_scale: Annotated[
        float,
        Option("The same for the host's time between launches.", default=1.0, between=(0, 1000), metavar="X"),
    ]
    replicas: Annotated[
        int,
        Option(
            "Run this many copies of the job. Its outermost groups take in all of them.",
            1,
            between=(1, 1_000_000),
        ),
    ]
    join_replicas: Annotated[
        bool,
        Option(
            "Off, the copies share no group, as is right for a trace of tensor parallelism alone.",
            default=True,
        ),
    ]
    recorded_ranks: Annotated[
        int | None,
        Option(
            "The ranks of the recorded job, if the trace does not tell.",
            left_out="all",
            between=(1, limits.MAX_NAMED_RANKS),
        ),
    ]
