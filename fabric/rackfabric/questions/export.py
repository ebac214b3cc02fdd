"""Write one plane of a scenario's fabric, and the traffic between its domains, as htsim's files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from rackfabric.base import limits
from rackfabric.base.arrays import Ints
from rackfabric.base.errors import InputError, NoAnswerError, note
from rackfabric.base.files.write import write_text
from rackfabric.collectives.traffic import Pairs, ThroughSwitch
from rackfabric.engine.simulation import run_jobs
from rackfabric.engine.timeline import TaskRun
from rackfabric.formats.fabrics.htsim import Tier, fat_tree_text, no_htsim_form
from rackfabric.formats.traffic.htsim import connections_text
from rackfabric.questions.run import PreparedScenario, prepare
from rackfabric.questions.scenario.source import ClusterChoice, ScenarioSource, read_scenario
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.wiring import Stage, Wiring

_TOO_MANY_FLOWS = f"this is over the limit of {limits.MAX_EXPORTED_FLOWS:,} flows. Export a smaller case."
_Flows = list[tuple[int, int, int]]  # each a source host, a target host and bytes
_Phase = tuple[_Flows, list[int]]  # with the number of the phase that it waits for, if any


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
        raise no_htsim_form("it has timed faults")
    host, topo = _fabric(prepared.cluster)
    phases = _phases(prepared, host)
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


def _fabric(cluster: Cluster) -> tuple[Ints, str]:
    """Return each GPU's host, which htsim numbers leaf by leaf, and the text of the .topo file."""
    wiring, scale_out, stages = cluster.wiring, cluster.settings.scale_out, []
    stage = wiring.scale_out
    while isinstance(stage, Stage):
        stages.append(stage)
        stage = stage.above  # type: ignore[assignment]
    is_leaf_spine = stage is None and not cluster.placed and not wiring.rail.any()
    if scale_out is None or not is_leaf_spine or cluster.settings.halls.count > 1:
        raise no_htsim_form("it is no generated leaf-spine design in one hall")
    if cluster.faults:
        raise no_htsim_form("it has faults")
    if scale_out.ports_per_plane > 1:
        raise no_htsim_form("a NIC has several ports in a plane")
    nic_holder = wiring.nic_holder(np.arange(cluster.gpus))
    holders = np.unique(nic_holder)
    host = np.empty(cluster.gpus, np.int64)
    host[holders[np.argsort(stages[0].upper[holders, 0], kind="stable")]] = np.arange(len(holders))
    return host[nic_holder], fat_tree_text(len(holders), _tiers(wiring, stages, scale_out.port_rate))


def _tiers(wiring: Wiring, stages: Sequence[Stage], bytes_per_s: float) -> list[Tier]:
    """Return the tiers of switches from the leaves up. All switches of a tier must be cabled alike."""
    tiers, uplinks = [], 0
    for stage in reversed(stages):
        bundles = slice(stage.first_bundle, stage.first_bundle + stage.upper.size)
        cables = wiring.bundles.link_count[bundles].reshape(stage.upper.shape)
        downlinks = np.unique(np.bincount(stage.upper.ravel(), cables.ravel())[np.unique(stage.upper)])
        bundle_sizes = np.unique(cables[cables.any(axis=1)])
        if len(downlinks) > 1 or len(bundle_sizes) > 1:
            raise no_htsim_form(
                "its switches have unequal numbers of cables. Try a number of GPUs that is a power of two"
            )
        tiers.append(Tier(int(downlinks[0]), uplinks, int(bundle_sizes[0]), bytes_per_s, stage.latency_s))
        uplinks = int(cables.sum(axis=1).max())
    return tiers[::-1]


def _phases(prepared: PreparedScenario, host: Ints) -> list[_Phase]:
    """Run the jobs, and return their phases. Each waits for the last to end of the tasks before it."""
    phases: list[_Phase] = []
    flow_count = 0
    for run in run_jobs(prepared.planner, prepared.placed).jobs:
        ends_with: dict[int, list[int]] = {}  # for each task, the last phase sent by its end, if any
        for number in run.order:
            before = [n for n in run.tasks[number].task.after if ends_with[n]]
            last = ends_with[max(before, key=lambda n: run.tasks[n].end_s)] if before else []
            for flows in _flows(prepared.cluster, host, run.tasks[number]):
                phases.append((flows, last))
                last, flow_count = [len(phases) - 1], flow_count + len(flows)
            if flow_count > limits.MAX_EXPORTED_FLOWS:
                raise InputError(_TOO_MANY_FLOWS)
            ends_with[number] = last
    return phases


def _flows(cluster: Cluster, host: Ints, task: TaskRun) -> Iterator[_Flows]:
    """Yield the flows of each phase that leaves a domain."""
    assert cluster.settings.scale_out
    if task.plan:
        scale = task.plan.size_bytes / cluster.settings.scale_out.plane_count
        for phase in task.plan.phases:
            legs = [leg for leg in phase.load.phase.legs if not isinstance(leg.pattern, ThroughSwitch)]
            if sum(leg.pattern.count for leg in legs) > 2 * limits.MAX_EXPORTED_FLOWS:
                raise InputError(_TOO_MANY_FLOWS)
            listed = [part.scaled(leg.times) for leg in legs for part in leg.pattern.listed()]  # type: ignore[union-attr]
            pairs = Pairs.joined(listed or [Pairs.of(0, 0, 0.0)])
            crosses = cluster.domain[pairs.source] != cluster.domain[pairs.target]
            sent = Pairs.of(host[pairs.source], host[pairs.target], pairs.amount * crosses).merged()
            sizes = np.maximum(np.rint(sent.amount * scale), 1).astype(np.int64)
            if sent.count:
                yield list(zip(sent.source.tolist(), sent.target.tolist(), sizes.tolist(), strict=True))
