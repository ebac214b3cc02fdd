"""What a scenario's `[queue]` names: its jobs, and the cluster on which their durations hold."""

from dataclasses import replace
from functools import partial

from rackfabric.base.errors import InputError, folded, located
from rackfabric.formats.jobs import read_jobs
from rackfabric.formats.jobs.trace import JobMix, JobTrace
from rackfabric.questions.scenario.source import ClusterChoice, Scenario
from rackfabric.questions.scenario.tables import ClusterSpec, ClusterTable
from rackfabric.topology.cluster import Cluster
from rackfabric.workloads.queue.mix import MIXES


def read_queue_jobs(scenario: Scenario) -> JobTrace | JobMix:
    table = scenario.queue
    assert table
    name, time_format = table.trace, dict(table)["time_format"]
    if folded(name) in MIXES:
        if time_format:
            raise InputError("time_format is for a file of jobs, and this is a mix. Leave it out.")
        return MIXES[folded(name)]
    return scenario.files.get(("jobs", name, time_format), partial(read_jobs, name, time_format=time_format))


def with_recorded_cluster(scenario: Scenario, changes: ClusterChoice | None = None) -> Scenario:
    """Write `recorded_on` into a queue that lacks it, so that every design does the same work.

    It is the scenario's own `[cluster]`, before the `changes` for this run. If there is none, as for a bare
    trace, the changes name it by their topology and racks, and their other settings change only the design.
    A `Cluster` takes the place of `[cluster]`, and so is no change to it.
    """
    queues = scenario.entries.get("queue")
    if not queues or "recorded_on" in queues[0].written or isinstance(changes, Cluster):
        return scenario
    own = scenario.cluster.written()
    if all(key.startswith("storage.") for key in own):  # `[storage]` is a table of its own in a file.
        given = scenario.parse_changes(changes).written()
        own |= {key: given[key] for key in given if key == "racks" or key in ClusterTable.model_fields}
    return scenario.with_value(("queue", 0, "recorded_on"), own)


def as_recorded(scenario: Scenario) -> Scenario:
    """Return the scenario on the healthy cluster for which its trace's durations hold."""
    assert scenario.queue
    given = scenario.queue.recorded_on
    with located("queue.recorded_on"):
        spec = scenario.cluster if given is None else ClusterSpec.parse(given)
    healthy = {key: value for key, value in spec.written().items() if key not in ("fail", "degrade")}
    return replace(scenario, cluster=ClusterSpec.parse(healthy))


def read_queue_files(scenario: Scenario) -> None:
    read_queue_jobs(scenario)
    as_recorded(scenario).topology()
    as_recorded(scenario).real_fabric()
