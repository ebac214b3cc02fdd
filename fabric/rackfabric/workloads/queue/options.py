"""The options of a queue, which are also the keys of a scenario's `[queue]`."""

from typing import Annotated, TypedDict

from rackfabric.base import limits
from rackfabric.base.options import TIME_FORMATS, Option

MIX_LOAD, MIX_DURATION = "80%", "7 days"
# An option that is left out is None, so that it does not replace a scenario's key.
DEFAULTS = {"policy": "backfill", "placement": "block", "traffic": "templates"}


class QueueOptions(TypedDict, total=False):
    policy: Annotated[
        str | None,
        Option(
            "Which later jobs may start early: none (fcfs), those that do not delay the first in the queue "
            "(easy), or those that delay nobody, as in Slurm (backfill).",
            left_out=DEFAULTS["policy"],
            choices=("fcfs", "easy", "backfill"),
        ),
    ]
    placement: Annotated[
        str | None,
        Option(
            "block waits for room in the fewest racks, as Slurm does. any takes the lowest free GPUs.",
            left_out=DEFAULTS["placement"],
            choices=("block", "any", "whole-racks"),
        ),
    ]
    segment: Annotated[
        int | None,
        Option(
            "Place jobs in pieces of this many GPUs, each inside one rack.",
            left_out="the trace's own, or none",
            between=(0, limits.MAX_PORTS),
        ),
    ]
    load: Annotated[
        str | float | None,
        Option(
            "Scale the arrivals, so that the jobs ask for this share of the GPUs' time.",
            left_out=f"as in the trace, or {MIX_LOAD} for a mix",
            metavar="SHARE",
        ),
    ]
    duration: Annotated[
        str | None,
        Option(
            "How long jobs arrive.", left_out=f"the whole trace, or {MIX_DURATION} for a mix", metavar="TIME"
        ),
    ]
    traffic: Annotated[
        str | None,
        Option(
            "Each job runs a template's steps, which placement and neighbours slow. With none, it only holds "
            "its GPUs.",
            left_out=DEFAULTS["traffic"],
            choices=("templates", "none"),
        ),
    ]
    failures: Annotated[
        str | None,
        Option(
            "Let parts fail at the rates of [resilience], or at the default ones.",
            left_out="random with [resilience], or for a mix with traffic",
            choices=("random", "none"),
        ),
    ]
    time_format: Annotated[
        str | None,
        Option(
            "The unit of a trace's times of submission, or the order of its dates.",
            left_out="as the file shows",
            choices=TIME_FORMATS,
        ),
    ]
