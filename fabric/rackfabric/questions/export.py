"""Write one plane of a scenario's fabric, and the traffic between its domains, as htsim's files."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rackfabric.base import limits
from rackfabric.base.arrays import Ints
from rackfabric.base.errors import InputError, NoAnswerError
from rackfabric.base.files.write import write_text
from rackfabric.base.notes import note
from rackfabric.collectives.traffic import Pairs, ThroughSwitch
from rackfabric.engine.simulation import run_jobs
from rackfabric.engine.timeline import TaskRun
from rackfabric.formats.fabrics.htsim import Tier, topo_text
from rackfabric.formats.htsim_traffic import connections_text
from rackfabric.questions.run import prepare
from rackfabric.questions.scenario.source import ClusterChoice, ScenarioSource, read_scenario
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.wiring import Stage

_Phase = tuple[list[tuple[int, int, int]], list[int]]


def export_htsim(
    scenario: ScenarioSource, folder: str | Path, *, cluster: ClusterChoice | None = None
) -> list[Path]:
    """Write fabric.topo and traffic.cm, for htsim to check packet by packet, and return their paths.

    The hosts are the NIC ports of one plane. Transfers between domains keep their dependencies, and have
    that plane's share of the bytes. NoAnswerError is raised if htsim has no form for the fabric.

    Parameters
    ----------
    scenario
        A shipped scenario's name, a TOML file, or the same tables as a dict.
    folder
        The folder to write into.
    cluster
        A `Cluster` to run it on, or changes to keys of its `[cluster]`.

    Examples
    --------
    >>> job = {"steps": [{"pattern": "permutation", "size": "16 MiB"}]}
    >>> small = {"topology": "h100", "racks": 16}
    >>> [path.name for path in export_htsim({"job": [job]}, "htsim", cluster=small)]
    ['fabric.topo', 'traffic.cm']
    """
    source = read_scenario(scenario).with_cluster(cluster)
    if source.study or not source.jobs:
        raise InputError(f"{source.origin}: only a scenario's jobs can be exported, and no study or bench.")
    prepared = prepare(source)
    if prepared.faults:
        raise _no_form("it has timed faults")
    host, topo = _fabric(prepared.cluster)
    phases: list[_Phase] = []
    count = 0
    for run in run_jobs(prepared.planner, prepared.placed).jobs:
        ends_with: dict[int, list[int]] = {}  # for each task, the last phase up to its end, if any
        for number in run.order:
            before = [n for n in run.tasks[number].task.after if ends_with[n]]
            last = ends_with[max(before, key=lambda n: run.tasks[n].end_s)] if before else []
            for flows in _flows(prepared.cluster, host, run.tasks[number]):
                phases.append((flows, last))
                last, count = [len(phases) - 1], count + len(flows)
            if count > limits.MAX_EXPORTED_FLOWS:
                raise _too_many()
            ends_with[number] = last
    if not phases:
        raise NoAnswerError("no traffic leaves a domain, so htsim has nothing to run. Add racks.")
    note(
        "The files hold one plane and its share of the bytes. Scale-up, relays, compute and start "
        "times are left out."
    )
    files = {"fabric.topo": topo, "traffic.cm": connections_text(int(host.max()) + 1, phases)}
    for name, text in files.items():
        write_text(Path(folder) / name, text)
    return [Path(folder) / name for name in files]


def _no_form(why: str) -> NoAnswerError:
    return NoAnswerError(
        f"htsim has no form for this fabric: {why}. It takes a whole, regular fat tree of two or three tiers."
    )


def _too_many() -> InputError:
    return InputError(
        f"this is over the limit of {limits.MAX_EXPORTED_FLOWS:,} flows. Export a smaller case."
    )


def _fabric(cluster: Cluster) -> tuple[Ints, str]:
    """Return each GPU's host, which htsim numbers leaf by leaf, and the .topo file."""
    wiring, out, stages = cluster.wiring, cluster.settings.scale_out, []
    stage = wiring.scale_out
    while isinstance(stage, Stage):
        stages.append(stage)
        stage = stage.above  # type: ignore[assignment]
    if (
        out is None
        or stage is not None
        or cluster.placed
        or wiring.rail.any()
        or cluster.settings.halls.count > 1
    ):
        raise _no_form("it is no generated leaf-spine design in one hall")
    if cluster.faults or len(stages) == 1 or out.ports_per_plane > 1:
        raise _no_form(
            "it has faults"
            if cluster.faults
            else "it has one tier"
            if len(stages) == 1
            else "a NIC has several ports in a plane"
        )
    rate, cables = out.nic_rate / out.ports_per_nic, []
    for own in stages:
        counts = wiring.bundles.link_count[own.first_bundle : own.first_bundle + own.upper.size].reshape(
            own.upper.shape
        )
        down = np.unique(np.bincount(own.upper.ravel(), counts.ravel())[np.unique(own.upper)])
        bundles = np.unique(counts[counts.any(axis=1)])
        if len(down) > 1 or len(bundles) > 1:
            raise _no_form(
                "its switches have unequal numbers of cables. Try a number of GPUs that is a power of two"
            )
        cables.append((int(down[0]), int(bundles[0]), int(counts.sum(axis=1).max())))
    ups = [up for _, _, up in cables[1:]] + [0]
    tiers = [
        Tier(down, up, bundle, rate, own.latency_s)
        for (down, bundle, _), up, own in zip(cables, ups, stages, strict=True)
    ]
    if any(tier.up and tier.down % tier.up for tier in tiers):
        raise _no_form("its oversubscription is no whole number")
    holders = np.unique(wiring.nic_holder(np.arange(cluster.gpus)))
    host = np.empty(cluster.gpus, np.int64)
    host[holders[np.argsort(stages[0].upper[holders, 0], kind="stable")]] = np.arange(len(holders))
    pod = tiers[0].down * tiers[1].down // tiers[1].bundle
    return host[wiring.nic_holder(np.arange(cluster.gpus))], topo_text(len(holders), pod, tiers)


def _flows(cluster: Cluster, host: Ints, task: TaskRun) -> Iterator[list[tuple[int, int, int]]]:
    """Yield the flows of each phase that leaves a domain."""
    assert cluster.settings.scale_out
    if task.plan:
        scale = task.plan.size_bytes / cluster.settings.scale_out.plane_count
        for phase in task.plan.phases:
            legs = [leg for leg in phase.load.phase.legs if not isinstance(leg.pattern, ThroughSwitch)]
            if sum(leg.pattern.count for leg in legs) > 2 * limits.MAX_EXPORTED_FLOWS:
                raise _too_many()
            listed = [part.scaled(leg.times) for leg in legs for part in leg.pattern.listed()]  # type: ignore[union-attr]
            pairs = Pairs.joined(listed or [Pairs.of(0, 0, 0.0)])
            crosses = cluster.domain[pairs.source] != cluster.domain[pairs.target]
            sent = Pairs.of(host[pairs.source], host[pairs.target], pairs.amount * crosses).merged()
            sizes = np.maximum(np.rint(sent.amount * scale), 1).astype(np.int64)
            if sent.count:
                yield list(zip(sent.source.tolist(), sent.target.tolist(), sizes.tolist(), strict=True))
