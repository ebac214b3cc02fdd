"""Write one plane of a scenario's fabric, and the traffic between its domains, as htsim's files."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from math import ceil, prod
from pathlib import Path

import numpy as np

from rackfabric.base import limits
from rackfabric.base.arrays import Ints
from rackfabric.base.errors import InputError, NoAnswerError, note
from rackfabric.base.files.existing import keeping_inputs, write_output
from rackfabric.collectives.traffic import AllPairs, Pairs
from rackfabric.engine.simulation import run_jobs
from rackfabric.engine.timeline import TaskRun
from rackfabric.formats.fabrics.htsim import Tier, fat_tree_text, hosts_under, no_htsim_form
from rackfabric.formats.traffic.htsim import MOST_FLOW_BYTES, FlowStep, connections_text
from rackfabric.library.timing import STORAGE
from rackfabric.questions.run import PreparedScenario, prepare
from rackfabric.questions.scenario.source import ClusterChoice, ScenarioSource, read_scenario
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.regular_tree import regular_tree

_TOO_MANY_FLOWS = f"this is over the limit of {limits.MAX_EXPORTED_FLOWS:,} flows. Export a smaller case."
_Flows = list[tuple[int, int, int]]  # each a source host, a target host and bytes
_BALANCING = {"ecmp": "oblivious -paths 1", "even": "oblivious -paths 256"}  # REPS for the other policies
_TIME_MARGIN = 10
_LEAST_END_US, _MOST_END_US = 100_000, 2**31 - 1


@keeping_inputs()
def export_htsim(
    scenario: ScenarioSource, folder: str | Path, *, cluster: ClusterChoice | None = None
) -> list[Path]:
    """Write fabric.topo and traffic.cm, for htsim to check packet by packet, and return their paths.

    run.sh, beside them, has htsim's command line.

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
    host, tiers, notes = regular_tree(prepared.cluster)
    steps = _steps(prepared, host)
    if not steps:
        raise NoAnswerError("no traffic leaves a domain, so htsim has nothing to run. Use more GPUs.")
    hosts = hosts_under(tiers)
    topo = write_output(Path(folder) / "fabric.topo", fat_tree_text(tiers))
    flows = write_output(Path(folder) / "traffic.cm", connections_text(hosts, steps))
    policy = prepared.cluster.settings.routing.scale_out
    script = write_output(Path(folder) / "run.sh", _script(topo.name, flows.name, tiers, steps, policy))
    if idle := hosts - len(np.unique(host)):
        notes.append(f"{idle:,} of the {hosts:,} hosts are idle: they only make the tree regular.")
    note(
        f"{script} has htsim's command line. The files hold one plane and its share of the bytes. Scale-up, "
        "relays, storage, compute and start times are left out."
    )
    for text in notes:
        note(text)
    return [topo, flows]


def _script(topo: str, flows: str, tiers: Sequence[Tier], steps: Sequence[FlowStep], policy: str) -> str:
    """Return the command. Without its flags htsim's NICs are slower than the links, and it stops at 1 ms."""
    end_us = min(max(ceil(_TIME_MARGIN * _serial_time_s(tiers, steps) * 1e6), _LEAST_END_US), _MOST_END_US)
    return (
        "#!/bin/sh\n# Needs htsim_uec, from ultraethernet/uet-htsim, on the PATH.\n"
        'cd "$(dirname "$0")" || exit\n'
        f"htsim_uec -topo {shlex.quote(topo)} -tm {shlex.quote(flows)} -nodes {hosts_under(tiers)} "
        f"-linkspeed {round(tiers[0].rate_bytes_per_s * 8 / 1e6)} -strat ecmp_host "
        f'-load_balancing_algo {_BALANCING.get(policy, "reps -paths 256")} -end {end_us} "$@"\n'
    )


def _serial_time_s(tiers: Sequence[Tier], steps: Sequence[FlowStep]) -> float:
    """Return the time of the steps in turn, if each one's busiest host had only its share of the uplinks."""
    rate = tiers[0].rate_bytes_per_s / prod(tier.down // tier.up for tier in tiers[:-1])
    total_s = len(steps) * 4 * sum(tier.latency_s for tier in tiers)
    for step in steps:
        moved = Counter[int]()
        for source, target, size_bytes in step.flows:
            moved[source] += size_bytes
            moved[target] += size_bytes
        total_s += max(moved.values()) / rate
    return total_s


def _steps(prepared: PreparedScenario, host: Ints) -> list[FlowStep]:
    """Run the jobs, and return their steps. Each waits for the last to end of the tasks before it."""
    steps: list[FlowStep] = []
    flow_count = 0
    for run in run_jobs(prepared.planner, prepared.placed).jobs:
        ends_with: dict[int, int | None] = {}  # for each task, the last step sent by its end, if any
        for number in run.order:
            before = [n for n in run.tasks[number].task.after if ends_with[n] is not None]
            last = ends_with[max(before, key=lambda n: run.tasks[n].end_s)] if before else None
            for flows in _flows(prepared.cluster, host, run.tasks[number]):
                steps.append(FlowStep(flows, last))
                last = len(steps) - 1
                flow_count += sum(ceil(size_bytes / MOST_FLOW_BYTES) for _, _, size_bytes in flows)
                if flow_count > limits.MAX_EXPORTED_FLOWS:
                    raise InputError(_TOO_MANY_FLOWS)
            ends_with[number] = last
    return steps


def _flows(cluster: Cluster, host: Ints, task: TaskRun) -> Iterator[_Flows]:
    """Yield the flows of each step between domains. A ring or a tree sends an equal part in each step."""
    assert cluster.settings.scale_out
    if not (plan := task.plan) or not plan.size_bytes:
        return
    if plan.mode.protocol == STORAGE and (store := cluster.settings.storage) and store.attach == "scale-out":
        raise no_htsim_form("a store on its top tier takes a checkpoint or a restore")
    for phase in (planned.load.phase for planned in plan.phases):
        legs = [(leg.pattern, leg.times) for leg in phase.legs if isinstance(leg.pattern, Pairs | AllPairs)]
        if sum(pattern.count for pattern, _ in legs) > 2 * limits.MAX_EXPORTED_FLOWS:
            raise InputError(_TOO_MANY_FLOWS)
        pairs = Pairs.joined([part.scaled(times) for pattern, times in legs for part in pattern.listed()])
        crosses = cluster.domain[pairs.source] != cluster.domain[pairs.target]
        sent = Pairs.of(host[pairs.source], host[pairs.target], pairs.amount * crosses).merged()
        steps = max(round(phase.steps.across), 1) if phase.pipelined else 1
        scale = plan.size_bytes / cluster.settings.scale_out.plane_count / steps
        sizes = np.maximum(np.rint(sent.amount * scale), 1).astype(np.int64)
        if sent.count:
            flows = list(zip(sent.source.tolist(), sent.target.tolist(), sizes.tolist(), strict=True))
            yield from [flows] * steps
