"""The sheet for signing off a delivered cluster: the tests to run, and what each must reach."""

import shlex
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Unpack

import numpy as np

from rackfabric.base import progress
from rackfabric.base.errors import InputError
from rackfabric.base.options.common import ClusterChanges
from rackfabric.base.options.declare import pick, takes_options
from rackfabric.calibration.predict import PredictOptions, Predictor
from rackfabric.calibration.table import Setup
from rackfabric.results import Result, Row, with_source
from rackfabric.topology.cluster import Cluster, ClusterRecipe, load_cluster
from rackfabric.topology.presets import flatten, read_topology

_PROGRAMS = {"all-reduce": "all_reduce_perf", "all-gather": "all_gather_perf", "all-to-all": "alltoall_perf"}
_SIZE_GIB = 4  # on the plateau, and its buffers fit every preset's HBM


@dataclass(frozen=True)
class AcceptanceTest:
    """One run on `racks` scale-up domains. It passes if it reaches the least bus bandwidth."""

    scale: str
    racks: int
    hosts: int
    ranks: int
    collective: str
    size_bytes: int
    expected_busbw_bytes_per_s: float
    least_busbw_bytes_per_s: float
    command: str


@dataclass(frozen=True)
class Acceptance(Result):
    """The tests, from one domain up to the whole cluster."""

    tests: list[AcceptanceTest]

    @property
    def rows(self) -> list[Row]:
        return list(map(asdict, self.tests))


@takes_options
def acceptance(
    topology: str | Path = "helios", racks: int | None = None, **options: Unpack[ClusterChanges]
) -> Acceptance:
    """Return the rccl-tests or nccl-tests runs for signing off a cluster, with the bandwidth that each needs.

    The figures are for today's software, and are those by which `compare` judges the logs.

    Parameters
    ----------
    topology
        A preset's name or a file.
    racks
        The number of scale-up domains that were delivered.
    **options
        `settings`, `software`, `fail`, `degrade` and `seed`.

    Examples
    --------
    >>> [(test.scale, test.ranks) for test in acceptance("h100", racks=64).tests[::3]]
    [('one domain', 8), ('a pair', 16), ('a leaf', 256), ('all', 512)]
    """
    given = pick(PredictOptions, options)
    whole = load_cluster(topology, racks, **pick(ClusterChanges, options))
    rack = whole.settings.rack
    if rack is None or rack.populated or whole.vpods:
        raise InputError(
            "acceptance needs equal racks or servers: no imported graph, rack.populated or vPods."
        )
    given["settings"] = {
        key: figure.value for key, figure in flatten(given["settings"] or {}) if key != "racks"
    }
    predictor, scales, tests = Predictor(read_topology, **given), _scales(whole), []
    for done, (domains, scale) in enumerate(scales.items()):
        progress.report("scales", done, len(scales))
        ranks, each = domains * rack.gpus, rack.gpus_per_tray or rack.gpus
        for collective, program in _PROGRAMS.items() if ranks > 1 else ():
            size_bytes = _SIZE_GIB * 2**30
            [result] = predictor.results(
                Setup(str(topology), domains, ranks, collective), np.array([float(size_bytes)])
            )
            launch = f"mpirun -np {ranks} -N {min(each, ranks)} --hostfile hosts"
            launch += _environment(whole, given["settings"])
            command = f"{launch} {program} -b {_SIZE_GIB}G -e {_SIZE_GIB}G -g 1 > {collective}-{ranks}.log"
            expected = result.busbw_bytes_per_s
            least = expected * result.time_s / result.time_high_s
            tests.append(
                AcceptanceTest(
                    scale, domains, -(-ranks // each), ranks, collective, size_bytes, expected, least, command
                )
            )
    if not tests:
        raise InputError("one GPU has no network to test. Give more racks.")
    software = predictor.topology(str(topology)).settings().software
    return with_source(Acceptance(tests), ClusterRecipe(whole.with_software(software)))


def _environment(cluster: Cluster, changed: Mapping[str, object] | None) -> str:
    """Return the variables with which the library runs as the prediction does."""
    library, out = cluster.settings.library, cluster.settings.scale_out
    variables = {"NCCL_COLLNET_ENABLE": "1"} if out and out.in_switch_reduction else {}
    for name in ("nccl_algo", "nccl_proto"):
        if f"library.{name}" in (changed or {}):
            variables[name.upper()] = getattr(library, name)
    return "".join(f" -x {name}={shlex.quote(value)}" for name, value in variables.items())


def _scales(cluster: Cluster) -> dict[int, str]:
    """Return the number of domains at each scale. A scale that equals a smaller one is left out."""
    nics, owner = cluster.wiring.scale_out, cluster.wiring.gpus.owners
    under_a_leaf = len(np.unique(owner[nics.upper[:, 0] == nics.upper[0, 0]])) if nics else 1
    scales: dict[int, str] = {}
    for domains, name in ((1, "one domain"), (cluster.racks, "all"), (2, "a pair"), (under_a_leaf, "a leaf")):
        scales.setdefault(min(domains, cluster.racks), name)
    return dict(sorted(scales.items()))
