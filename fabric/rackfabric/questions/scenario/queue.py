"""What a scenario's `[queue]` names: its jobs, and the cluster on which their durations hold."""

from dataclasses import replace
from functools import partial

from rackfabric.base.errors import InputError, folded, located
from rackfabric.formats.jobs import read_jobs
from rackfabric.formats.jobs.trace import JobMix, JobTrace
from rackfabric.questions.scenario.source import Scenario
from rackfabric.questions.scenario.tables import ClusterSpec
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
