"""The options that mean the same in every command and function that has them."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypedDict

from rackfabric.base.options.declare import Option

SHARINGS = ("auto", "fair", "paced")
SOFTWARES = ("today", "tuned")
SOFTWARE_NAMES = {"today": "today's software", "tuned": "tuned software"}
PLACEMENTS = ("aligned", "packed", "scattered", "random")


class ClusterChanges(TypedDict, total=False):
    """How a cluster differs from its topology."""

    fabric: Annotated[
        str | Path | None,
        Option("A real scale-out network: the output of ibnetdiscover, or Slurm's topology.", metavar="FILE"),
    ]
    settings: Annotated[
        Mapping[str, Any] | None,
        Option(
            "Changes to any setting, such as scale_out.nics_per_gpu=2.", flags=("--set",), metavar="KEY=VALUE"
        ),
    ]
    software: Annotated[
        str | None,
        Option(
            "today is what NCCL or RCCL does now; tuned is a library written for the hardware.",
            left_out="the preset's, or today against measurements",
            choices=SOFTWARES,
        ),
    ]
    fail: Annotated[
        Iterable[str],
        Option(
            "Dead parts: rack0/gpu5/link7, 'rack*/switch3', or at random scale-out-links@0.5%.",
            default=(),
            metavar="NAME",
        ),
    ]
    degrade: Annotated[
        Mapping[str, float | str] | None,
        Option(
            "Slow parts, each with the share of its rate left: rack0/gpu5/nic1=0.5.", metavar="NAME=SHARE"
        ),
    ]
    seed: Annotated[int, Option("The seed of hashing and random choices.", default=0)]


class ClusterOptions(ClusterChanges, total=False):
    ideal: Annotated[
        bool, Option("No latency or launch cost, and every efficiency 1: checkable by hand.", default=False)
    ]


class RankOptions(TypedDict, total=False):
    ranks: Annotated[
        int | None,
        Option(
            "The number of ranks. `train` places them; otherwise they are spread evenly over the racks.",
            left_out="all",
        ),
    ]


class SharingOptions(TypedDict, total=False):
    sharing: Annotated[
        str,
        Option(
            "fair gives each pair its own max-min flow; paced moves all pairs in step; auto is fair when "
            "there are few pairs.",
            default="auto",
            choices=SHARINGS,
        ),
    ]


class EngineOptions(SharingOptions, total=False):
    tolerance: Annotated[
        float,
        Option("Trade exactness for speed in fair sharing, such as 0.01.", 0.0, "0, exact", metavar="X"),
    ]


class BenchOptions(RankOptions, EngineOptions):
    """The options of a job that runs alone on the cluster."""


class PlotOptions(TypedDict, total=False):
    """For Python only: a command works out the plots that `--plot` and `--out` ask for."""

    all_plots: Annotated[
        bool | None,
        Option(
            "Work out every plot, even those that need more simulation. False is quicker.",
            left_out="on, up to 10,000 GPUs",
        ),
    ]


class LogOptions(TypedDict, total=False):
    """Facts that a benchmark log may not state."""

    collective: Annotated[str | None, Option("The collective, if a log does not tell.", metavar="NAME")]
    ranks: Annotated[int | None, Option("The number of ranks, if a log does not tell.")]
    nodes: Annotated[int | None, Option("The number of hosts, if a log does not tell.")]
    racks: Annotated[
        int | None, Option("The number of scale-up domains.", left_out="one a server; trays fill racks")
    ]


class WorkerOptions(TypedDict, total=False):
    workers: Annotated[int | None, Option("The number of processes on this machine.", left_out="all cores")]
    scheduler: Annotated[
        str | None, Option("Run on a Dask cluster, such as tcp://127.0.0.1:8786.", metavar="ADDRESS")
    ]


class StudyOptions(WorkerOptions, total=False):
    cluster: Annotated[
        Any, Option('A `Cluster` to start from, or changes to keys of `[cluster]`, such as {"racks": 4}.')
    ]
    checkpoint: Annotated[
        str | Path | None, Option("A file in which each finished case is saved, so that it is not run again.")
    ]


class PriceOptions(TypedDict, total=False):
    prices: Annotated[
        str | Path | Mapping[str, Any] | None,
        Option("A file of your prices and watts; `rackfabric init prices` writes one.", metavar="FILE"),
    ]


class PricedStudyOptions(StudyOptions, PriceOptions):
    """The options of a study that reports cost."""
