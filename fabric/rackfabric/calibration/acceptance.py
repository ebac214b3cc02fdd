"""The sheet for signing off a delivered cluster: the tests to run, and what each must reach."""

import shlex
from collections.abc import Collection
from dataclasses import asdict, dataclass
from math import ceil
from pathlib import Path
from typing import Unpack

import numpy as np

from rackfabric.base import progress
from rackfabric.base.errors import InputError
from rackfabric.base.options import ClusterChanges, pick, takes_options
from rackfabric.base.units import format_size
from rackfabric.calibration.predict import Predictor, predict_options
from rackfabric.calibration.sweeps import Setup
from rackfabric.questions.cluster_summary import summary_of, where
from rackfabric.topology.cluster import Cluster, load_cluster
from rackfabric.topology.presets import flatten, read_topology
from rackfabric.view.answer import Answer
from rackfabric.view.chart import Axis, Bars, Chart, Panel, Points
from rackfabric.view.detail import Detail
from rackfabric.view.result import Result, with_answer
from rackfabric.view.style import ORANGE
from rackfabric.view.table import Row, Table
from rackfabric.view.words import counted

_PROGRAMS = {"all-reduce": "all_reduce_perf", "all-gather": "all_gather_perf", "all-to-all": "alltoall_perf"}
# At this size the bandwidth has levelled off, and the buffers still fit every preset's HBM.
_SIZE_GIB = 4
_SIZE_BYTES = _SIZE_GIB * 2**30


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
    return acceptance_sheet(topology, racks, options, Detail())


def acceptance_sheet(
    topology: str | Path, racks: int | None, given: ClusterChanges, detail: Detail
) -> Acceptance:
    """Do what `acceptance` does, with the `detail` that a command asks for."""
    options = predict_options(given)
    whole = load_cluster(topology, racks, **pick(ClusterChanges, options))
    rack = whole.settings.rack
    if rack is None or rack.populated or whole.vpods:
        raise InputError(
            "acceptance needs equal racks or servers: no imported graph, rack.populated or vPods."
        )
    # Each test has its own number of racks.
    settings = {key: figure.value for key, figure in flatten(options["settings"] or {}) if key != "racks"}
    options["settings"] = settings
    predictor = Predictor(read_topology, **options)
    gpus_per_host, exports = rack.gpus_per_tray or rack.gpus, _exported_variables(whole, settings)

    scales, tests = _scales(whole), []
    for done, (domains, scale) in enumerate(scales.items()):
        progress.report("scales", done, len(scales))
        if (ranks := domains * rack.gpus) > 1:
            setups = (Setup(str(topology), domains, ranks, collective) for collective in _PROGRAMS)
            tests += [_test(scale, setup, predictor, gpus_per_host, exports) for setup in setups]
    if not tests:
        raise InputError("one GPU has no network to test. Give more racks.")
    sheet, software = Acceptance(tests), predictor.topology(str(topology)).settings().software
    return with_answer(sheet, _answer(sheet, whole.with_software(software), detail))


def _scales(cluster: Cluster) -> dict[int, str]:
    """Return the name of each scale by its number of domains. Of equal scales, only one is kept."""
    domains_under_a_leaf = 1
    if nic_cables := cluster.wiring.scale_out:
        is_on_first_leaf = nic_cables.upper[:, 0] == nic_cables.upper[0, 0]
        domains_under_a_leaf = len(np.unique(cluster.wiring.gpus.owners[is_on_first_leaf]))
    scales: dict[int, str] = {}
    domains_of_scale = {"one domain": 1, "all": cluster.racks, "a pair": 2, "a leaf": domains_under_a_leaf}
    for name, domains in domains_of_scale.items():
        scales.setdefault(min(domains, cluster.racks), name)
    return dict(sorted(scales.items()))


def _exported_variables(cluster: Cluster, changed_keys: Collection[str]) -> str:
    """Return the options of mpirun that make the library run as the prediction assumes."""
    library, scale_out = cluster.settings.library, cluster.settings.scale_out
    variables = {"NCCL_COLLNET_ENABLE": "1"} if scale_out and scale_out.in_switch_reduction else {}
    if "library.nccl_algo" in changed_keys:
        variables["NCCL_ALGO"] = library.nccl_algo
    if "library.nccl_proto" in changed_keys:
        variables["NCCL_PROTO"] = library.nccl_proto
    return "".join(f" -x {name}={shlex.quote(value)}" for name, value in variables.items())


def _test(scale: str, setup: Setup, predictor: Predictor, gpus_per_host: int, exports: str) -> AcceptanceTest:
    [result] = predictor.results(setup, np.array([float(_SIZE_BYTES)]))
    ranks, collective = setup.ranks, setup.collective
    launcher = f"mpirun -np {ranks} -N {min(gpus_per_host, ranks)} --hostfile hosts{exports}"
    program = f"{_PROGRAMS[collective]} -b {_SIZE_GIB}G -e {_SIZE_GIB}G -g 1"
    return AcceptanceTest(
        scale=scale,
        racks=setup.domains,
        hosts=ceil(ranks / gpus_per_host),
        ranks=ranks,
        collective=collective,
        size_bytes=_SIZE_BYTES,
        expected_busbw_bytes_per_s=result.busbw_bytes_per_s,
        least_busbw_bytes_per_s=result.busbw_bytes_per_s * result.time_s / result.time_high_s,
        command=f"{launcher} {program} > {collective}-{ranks}.log",
    )


def _answer(sheet: Acceptance, cluster: Cluster, detail: Detail) -> Answer:
    title, tests = f"Acceptance tests for {where(cluster)}", sheet.tests
    scales = counted(len({test.scale for test in tests}), "scale")
    finding = [
        f"Run {counted(len(tests), 'test')} at {scales}, the smaller ones on every part of the cluster in "
        "turn.",
        "Each must reach its least bus bandwidth, the slow end of the error band.",
        "`rackfabric compare *.log`, with the same -t and --set, judges the logs by the same figures.",
        "The commands are in the report, and --details prints them.",
    ]
    if any(test.least_busbw_bytes_per_s < test.expected_busbw_bytes_per_s / 2 for test in tests):
        finding += [
            "Where the least is under half of the expected, published runs differ that much.",
            "There, also hold the parts of the cluster against one another, or calibrate on one that you "
            "trust.",
        ]
    bandwidths = []
    for test in tests:
        run = test.scale, f"{test.ranks:,}", test.collective, format_size(test.size_bytes)
        rates = test.expected_busbw_bytes_per_s, test.least_busbw_bytes_per_s
        bandwidths.append([*run, *(f"{bytes_per_s / 1e9:.1f}" for bytes_per_s in rates)])
    columns = ["scale", "ranks", "collective", "size", "expected (GB/s)", "least (GB/s)"]
    commands = [[test.command] for test in tests]
    return Answer(
        title=title,
        finding=finding,
        data={"tests": sheet.rows},
        rows=sheet.rows,
        tables=[
            Table("Bus bandwidth", columns, bandwidths),
            Table("Commands, with the hosts to test in the file `hosts`", ["command"], commands),
        ],
        charts={"acceptance": _chart(tests, title)},
        clusters=[summary_of(cluster, detail)],
    )


def _chart(tests: list[AcceptanceTest], title: str) -> Chart:
    """Return each test's expected bus bandwidth as a bar, and its least as a marker."""
    positions = list(range(len(tests)))
    expected = [test.expected_busbw_bytes_per_s / 1e9 for test in tests]
    least = [test.least_busbw_bytes_per_s / 1e9 for test in tests]
    bars = Bars("expected", positions, expected, thickness=0.8)
    markers = Points("least", least, positions, colour=ORANGE, marker="diamond")
    names = [f"{test.scale}, {test.collective}" for test in tests]
    panel = Panel("", Axis("bus bandwidth (GB/s)"), Axis(categories=names), [bars, markers])
    return Chart(title, [panel], size_inches=(9, 1.6 + 0.3 * len(tests)))
