"""The options of `diagnose`. `--help` reads this file, so it must not import NumPy."""

from typing import Annotated

from rackfabric.base.options import ClusterChanges, Option


class DiagnoseOptions(ClusterChanges, total=False):
    racks: Annotated[
        int | None,
        Option(
            "The size of the whole cluster, if its hosts are wired in the order of their names.",
            left_out="no switch is blamed, unless --fabric or the acceptance script gives the wiring",
            flags=("--racks", "--nodes"),
        ),
    ]
    collective: Annotated[str | None, Option("The collective, if a log does not tell.", metavar="NAME")]
