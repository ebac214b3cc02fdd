"""`acceptance`: the tests for signing off a delivered cluster, and what each must reach."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import floor
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from rackfabric.base import progress
from rackfabric.base.errors import InputError
from rackfabric.base.options import ClusterChanges, pick, takes_options
from rackfabric.base.units import format_numbers
from rackfabric.calibration.fleet import as_designed
from rackfabric.calibration.pass_marks import fills_links, loads_one_tier, slowest_allowed_s
from rackfabric.calibration.predict import Predictor, predict_options
from rackfabric.calibration.sweeps import Setup
from rackfabric.calibration.tiers import ON_POD_UPLINKS, ON_UPLINKS, Tiers, busy_shares
from rackfabric.diagnosis.commands import mpirun_command, variables_of
from rackfabric.diagnosis.rounds import Round, rounds_of
from rackfabric.diagnosis.script import script_text
from rackfabric.diagnosis.sheet import Acceptance, AcceptanceTest, sheet_answer
from rackfabric.engine.planning.planner import Planner
from rackfabric.questions.curves import BenchResult, sweep_sizes
from rackfabric.topology.cluster import Cluster, load_cluster, shares_by_name
from rackfabric.topology.presets import flatten, read_topology
from rackfabric.view.detail import Detail
from rackfabric.view.result import with_answer
from rackfabric.view.words import counted

_BUFFERS = 4  # The tests take three, and the library some room.
_MOST_PARTS = 64
_LEAST_CONTENTION = 1.02


@takes_options
def acceptance(
    topology: str | Path = "helios", racks: int | None = None, **options: Unpack[ClusterChanges]
) -> Acceptance:
    """Return the rccl-tests or nccl-tests runs for signing off a cluster, with the bandwidth that each needs.

    The figures are those by which `compare` and `diagnose` judge the logs.

    Parameters
    ----------
    topology
        A preset's name or a file.
    racks
        The number of scale-up domains that were delivered.
    **options
        `fabric`, `settings`, `software`, `fail`, `degrade` and `seed`.

    Examples
    --------
    >>> list(dict.fromkeys(test.tier for test in acceptance("h100", racks=64).tests))
    ['scale-up', 'nic', 'rail', 'spine', 'all']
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
    if whole.gpus == 1:
        raise InputError("one GPU has no network to test. Use more GPUs.")
    options["settings"] = {key: f.value for key, f in flatten(options["settings"] or {}) if key != "racks"}
    flags = _flags(topology, options)
    predictor = Predictor(read_topology, **as_designed(whole, options))
    planner = predictor.planner(Setup(str(topology), whole.racks, whole.gpus, "all-reduce"))
    tiers, healthy = Tiers(planner.cluster), planner.under(planner.cluster.without_faults())

    rounds, tests, whole_rounds = list[Round](), [], list(rounds_of(tiers))
    for done, one in enumerate(whole_rounds):
        progress.report("tests", done, len(whole_rounds))
        with progress.watched_by(None):
            rounds += (parts := list(_in_parts(healthy, _large_enough(healthy, one))))
            tests += [_test(planner, tiers, part) for part in parts]
    sheet = Acceptance(tests, script_text(rounds, tiers, variables_of(planner.cluster.settings), flags))
    return with_answer(sheet, sheet_answer(sheet, rounds, planner.cluster, detail))


def _flags(topology: str | Path, options: Mapping[str, Any]) -> list[str]:
    """Return the flags with which another command predicts the same cluster."""
    flags = ["-t", str(topology)]
    for name in ("fabric", "software"):
        flags += [f"--{name}", str(options[name])] if options[name] else []
    for key, value in options["settings"].items():
        flags += ["--set", f"{key}={str(value).lower() if isinstance(value, bool) else value}"]
    for part in [options["fail"]] if isinstance(options["fail"], str) else options["fail"]:
        flags += ["--fail", part]
    for part, share in shares_by_name(options["degrade"] or {}).items():
        flags += ["--degrade", f"{part}={share}"]
    return flags


def _predicted(planner: Planner, one: Round) -> BenchResult:
    [result] = sweep_sizes(planner, one.collective, [one.size_bytes], "auto", one.members.ravel(), one.groups)
    return result


def _in_parts(planner: Planner, whole: Round) -> Iterator[Round]:
    """Yield a round in as many parts as keep its runs from slowing one another, as on a thin spine tier."""
    parts, runs = 1, sorted(whole.runs, key=lambda run: run[0])
    # Under ECMP, flows collide by their hashes, however few run at once.
    is_hashed = whole.tier == "spine" and planner.cluster.settings.routing.scale_out == "ecmp"
    if whole.tier != "scale-up" and len(runs) > 1 and not is_hashed:
        alone_s = max(_predicted(planner, replace(whole, runs=[run])).time_s for run in (runs[0], runs[-1]))
        while parts < _MOST_PARTS:
            if _predicted(planner, replace(whole, runs=runs[::parts])).time_s < alone_s * _LEAST_CONTENTION:
                break
            parts *= 2
    for part in range(min(parts, len(runs))):
        yield replace(whole, part=part + 1 if parts > 1 else 0, runs=runs[part::parts])


def _large_enough(planner: Planner, one: Round) -> Round:
    """On thousands of ranks latency still counts at the usual size, so take a larger one if it fits."""
    larger, hbm_bytes = replace(one, size_bytes=4 * one.size_bytes), planner.cluster.settings.gpu.hbm_capacity
    fits = _BUFFERS * larger.size_bytes <= (hbm_bytes or 0)
    return larger if one.tier == "all" and fits and not fills_links(_predicted(planner, one)) else one


def _test(planner: Planner, tiers: Tiers, one: Round) -> AcceptanceTest:
    cluster, first, gpus = planner.cluster, one.runs[0], one.members.ravel()
    result, variables = _predicted(planner, one), variables_of(cluster.settings)
    is_one_tier = loads_one_tier(cluster, one.collective, gpus, one.groups)
    least_share = result.time_s / slowest_allowed_s(result, is_one_tier)
    hosts, devices = tiers.hosts.of_gpu[first].tolist(), tiers.hosts.slot[first].tolist()
    command = mpirun_command(
        one.collective,
        list(map(str, hosts)),
        devices,
        variables,
        split=one.split,
        size_bytes=one.size_bytes,
        hostfile="hosts",
    )
    ranks = one.members.shape[1]
    return AcceptanceTest(
        name=one.name,
        tier=one.tier,
        scale=one.scale,
        runs=len(one.runs),
        racks=len(np.unique(cluster.domain[first])),
        hosts=len(set(hosts)),
        groups=one.split,
        ranks=ranks,
        collective=one.collective,
        size_bytes=one.size_bytes,
        expected_busbw_bytes_per_s=result.busbw_bytes_per_s,
        least_busbw_bytes_per_s=result.busbw_bytes_per_s * least_share,
        detects=f"whatever costs the whole cluster {1 - least_share:.0%} of its rate"
        if one.tier == "all"
        else _detects(planner, tiers, one, 1 - (1 - least_share) * result.time_s / result.transfer_s),
        assumes="; ".join([*_assumed(cluster, one.tier), *map("=".join, variables.items())]),
        command=f"{command} > {one.name}.log",
        job={
            "name": one.name,
            "ranks": format_numbers(gpus.tolist()),
            "groups": {"runs": {"size": ranks}},
            "steps": [{"collective": one.collective, "size": one.size_bytes, "group": "runs"}],
        },
    )


def _detects(planner: Planner, tiers: Tiers, one: Round, least_share: float) -> str:
    """Return the smallest faults that leave a test's busiest links less than `least_share` of their rate."""
    settings, gpus = planner.cluster.settings, one.members.ravel()

    def dead(count: int, busy_share: float = 1.0) -> str:
        return f"{min(floor(count * (1 - least_share * busy_share)) + 1, count)} of"

    if one.tier == "scale-up":
        if (switches := settings.scale_up.switches) is None or settings.scale_up.design != "switched":
            return f"a scale-up link below {least_share:.0%} of its rate"
        links = int(tiers.wiring.bundles.link_count[tiers.wiring.scale_up_bundles(gpus[:1])].sum())
        return (
            f"{dead(links)} a GPU's {links} scale-up links dead, or {dead(switches)} the {switches} switches"
        )
    assert settings.scale_out
    if one.tier in ("nic", "rail"):
        nics, planes = settings.scale_out.nics_per_gpu, tiers.leaves.shape[1]
        count, part = (
            (nics, "NIC") if one.tier == "nic" else (planes, "leaf or plane" if planes > 1 else "leaf")
        )
        left = 1 - count * (1 - least_share)
        return (
            f"one {part} below {left:.0%} of its rate" if left > 0 else f"{dead(count)} {count} {part}s dead"
        )
    busy = busy_shares(planner, tiers, one.collective, one.size_bytes, gpus, one.groups)
    if one.tier == "core" and (tiers.pod == tiers.leaf).all():  # a dragonfly
        return f"the links between switches below {least_share * busy[ON_UPLINKS].max():.0%} of their rate"
    if one.tier == "core":
        return (
            f"the tiers above the spines below {least_share * busy[ON_POD_UPLINKS].max():.0%} of their rate"
        )
    busiest = int(busy[ON_UPLINKS].argmax())
    uplinks = int(tiers.uplinks[tiers.leaf[gpus[busiest]]])
    return f"{dead(uplinks, busy[ON_UPLINKS, busiest])} a leaf's {uplinks} uplinks dead"


def _assumed(cluster: Cluster, tier: str) -> Iterator[str]:
    settings, out = cluster.settings, cluster.settings.scale_out
    if tier in ("scale-up", "all") and settings.scale_up.link_rate:
        reduces = ", with reduction in the switches" if settings.scale_up.in_switch_reduction else ""
        yield f"scale-up links of {settings.scale_up.link_rate / 1e9:g} GB/s{reduces}"
    if out and tier != "scale-up":
        users = "a GPU" if out.gpus_per_nic == 1 else f"for {out.gpus_per_nic} GPUs"
        nics = counted(out.nics_per_gpu, "NIC")
        yield f"{nics} of {out.nic_rate * 8 / 1e9:g} Gb/s {users}, with GPUDirect RDMA"
        if tier in ("spine", "core", "all"):
            ratios = " and ".join(f"{ratio:g}:1" for ratio in out.oversubscription)
            wiring = "the fabric's wiring" if cluster.placed else f"{out.design} at {ratios}"
            yield f"{wiring}, with {settings.routing.scale_out} routing"
    if settings.software != "today":
        yield "a tuned library"
    elif settings.library.version:
        yield f"library version {settings.library.version}"
