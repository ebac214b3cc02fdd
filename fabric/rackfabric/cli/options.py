"""Options that mean the same in every command, and the cluster that they describe."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from rackfabric.errors import InputError

if TYPE_CHECKING:
    from rackfabric.engine.planner import Planner
    from rackfabric.topology.cluster import Cluster


def shipped_topologies() -> list[str]:
    from rackfabric.files import shipped

    return shipped.names("topologies")


def shipped_scenarios() -> list[str]:
    from rackfabric.files import shipped

    return shipped.names("scenarios")


_TOPOLOGY = "A preset, a TOML file or a GraphML file.  [default: helios]"
Topology = Annotated[
    str | None, Option("-t", "--topology", metavar="NAME", help=_TOPOLOGY, autocompletion=shipped_topologies)
]
Topologies = Annotated[
    list[str] | None,
    Option(
        "-t",
        "--topology",
        metavar="NAME",
        help=f"{_TOPOLOGY} Repeat it to compare.",
        autocompletion=shipped_topologies,
    ),
]
Racks = Annotated[
    int | None,
    Option(
        "--racks", "--nodes", metavar="N", help="Number of scale-up domains: racks, or servers.  [default: 1]"
    ),
]
Ranks = Annotated[
    int | None,
    Option(
        "--ranks", metavar="N", help="Ranks, spread evenly over the racks, first GPUs first.  [default: all]"
    ),
]
Settings = Annotated[
    list[str] | None,
    Option(
        "--set", metavar="KEY=VALUE", help="Change any setting, such as scale_out.nics_per_gpu=2. Repeatable."
    ),
]
Fail = Annotated[
    list[str] | None,
    Option(
        "--fail",
        metavar="NAME",
        help="A dead part: rack0/gpu5/link7, 'rack*/switch3', or at random scale-out-links@0.5%. Repeatable.",
    ),
]
Degrade = Annotated[
    list[str] | None,
    Option(
        "--degrade",
        metavar="NAME=SHARE",
        help="A slow part and the share of its rate left: rack0/gpu5/nic1=0.5. Repeatable.",
    ),
]
Ideal = Annotated[
    bool, Option("--ideal", help="No latency or launch cost, every efficiency 1: checkable by hand.")
]
Sharing = Annotated[
    str | None,
    Option(
        "--sharing",
        metavar="auto|fair|paced",
        help="fair: a max-min flow for each pair. paced: all pairs in step.  [default: auto, by size]",
        autocompletion=lambda: ["auto", "fair", "paced"],
    ),
]
Tolerance = Annotated[
    float | None,
    Option(
        "--tolerance",
        metavar="X",
        help="Trade exactness for speed in fair sharing, such as 0.01.  [default: 0, exact]",
    ),
]
Seed = Annotated[
    int | None, Option("--seed", metavar="N", help="Seed of hashing and random choices.  [default: 0]")
]
Format = Annotated[
    str,
    Option(
        "--format",
        metavar="table|json|csv",
        help="What goes to standard output.",
        autocompletion=lambda: ["table", "json", "csv"],
    ),
]
Plot = Annotated[
    Path | None, Option("--plot", metavar="FILE", help="Draw the main plot: .png, .svg or .pdf.")
]
PlotKind = Annotated[
    str | None,
    Option(
        "--plot-kind", metavar="NAME", help="Which plot --plot draws: any that --out writes, by its name."
    ),
]
Out = Annotated[
    Path | None, Option("--out", metavar="DIR", help="Write results, inputs, plots and report.html here.")
]


@dataclass(frozen=True)
class ClusterFlags:
    """The cluster options as they were typed. None is an option that was left out."""

    topology: str | None = None
    racks: int | None = None
    settings: list[str] | None = None
    fail: list[str] | None = None
    degrade: list[str] | None = None
    ideal: bool = False
    seed: int | None = None
    sharing: str | None = None
    tolerance: float | None = None

    def _settings(self) -> dict[str, Any]:
        from rackfabric.files.toml import parse_value

        settings = {}
        for text in self.settings or []:
            key, equals, value = text.partition("=")
            if not (equals and key.strip() and value.strip()):
                raise InputError(
                    f"--set {text[:80]!r} needs a key, = and a value, as in scale_out.nics_per_gpu=2."
                )
            settings[key.strip()] = parse_value(value)
        return settings

    def _degrade(self) -> dict[str, str]:
        from rackfabric.files.where import located
        from rackfabric.topology.cluster import shares_by_name

        with located("--degrade"):
            return dict(shares_by_name(self.degrade or []))

    def cluster(self) -> "Cluster":
        from rackfabric.topology.cluster import load_cluster

        return load_cluster(
            "helios" if self.topology is None else self.topology,
            self.racks,
            settings=self._settings(),
            fail=self.fail or (),
            degrade=dict(self._degrade()),
            ideal=self.ideal,
            seed=self.seed or 0,
        )

    def planner(self) -> "Planner":
        from rackfabric.engine.planner import Planner

        return Planner(self.cluster(), self.sharing or "auto", self.tolerance or 0.0)

    def changes(self) -> dict[str, Any]:
        """Return the options that were given, as changes to a scenario's `[cluster]`."""
        from rackfabric.files import shipped

        given = vars(self) | {
            "degrade": self._degrade() or None,
            "ideal": self.ideal or None,
            "settings": None,
        }
        if self.topology is not None:
            # A path on the command line is relative to here, not to the scenario.
            path = shipped.find("topologies", self.topology)
            given["topology"] = (
                path.stem if path.parent == shipped.folder("topologies") else str(path.resolve())
            )
        return self._settings() | {key: value for key, value in given.items() if value is not None}
