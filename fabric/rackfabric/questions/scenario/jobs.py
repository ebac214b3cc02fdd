"""Build a scenario's `[[job]]` and `[[fault]]` tables into what the engine takes."""

from collections.abc import Sequence
from functools import partial
from math import inf
from typing import Any

from rackfabric.base import limits
from rackfabric.base.errors import InputError, located
from rackfabric.base.files.schema import Model
from rackfabric.base.files.text import FileCache
from rackfabric.jobs.job import Job, Step, Workload
from rackfabric.library.interface import library_of
from rackfabric.questions.scenario.source import Scenario
from rackfabric.questions.scenario.tables import FaultTable, JobTable
from rackfabric.topology.cluster import Cluster, Fault


def build_jobs(scenario: Scenario) -> list[Job]:
    jobs = []
    for number, table in enumerate(scenario.jobs):
        with located(f"job[{number}]"):
            job = Job(workload=_workload(table, scenario.files))
        job.settings, job.files = table, scenario.files
        job.steps = [
            Step(step, None if step.after is None else tuple(step.after)) for step in table.steps or ()
        ]
        jobs.append(job)
    return jobs


def read_workload_files(scenario: Scenario) -> None:
    """Read the models and traces that the jobs and benches name into the scenario's `files`."""
    for table in scenario.jobs:
        _workload_arguments(table, scenario.files)
    for bench in scenario.benches:
        with_model_read(bench, scenario.files)


def with_model_read(table: Model, files: FileCache) -> dict[str, Any]:
    """Return a table's keys, with the shape of its `model`, if it has one, in place of the name."""
    from rackfabric.workloads.llm.models import read_model

    options = dict(table)
    if (name := options["model"]) is not None:
        options["model"] = files.get(("model", name), partial(read_model, name))
    return options


def _workload(table: JobTable, files: FileCache) -> Workload | None:
    # The imports are local because they take a tenth of a second, which a job of plain steps does not need.
    if table.replay:
        from rackfabric.workloads.replay import Replay

        with located("replay"):
            options = _workload_arguments(table, files)
            return Replay(options.pop("trace"), **options)
    if table.train or table.serve:
        from rackfabric.workloads.serving.workload import Serving
        from rackfabric.workloads.training.workload import Training

        with located("train" if table.train else "serve"):
            options = _workload_arguments(table, files)
            return (Training if table.train else Serving)(options.pop("model"), **options)
    return None


def _workload_arguments(table: JobTable, files: FileCache) -> dict[str, Any]:
    """Return the keys of a job's `train`, `serve` or `replay`, with files read in place of their names."""
    if table.replay:
        from rackfabric.formats.traces import read_recording

        trace = table.replay.trace
        return dict(table.replay) | {"trace": files.get(("recording", trace), partial(read_recording, trace))}
    if model_job := table.train or table.serve:
        from rackfabric.formats.requests import read_requests

        options = with_model_read(model_job, files)
        if requests := options.get("trace"):
            told = options["time_format"]
            options["trace"] = files.get(
                ("trace", requests, told), partial(read_requests, requests, time_format=told)
            )
        return options
    return {}


def build_faults(tables: Sequence[FaultTable], cluster: Cluster) -> list[Fault]:
    """Return a fault for each name in the tables."""
    names = sum(len(table.fail) + len(table.degrade) for table in tables)
    if names > limits.MAX_TIMED_FAULTS:
        raise InputError(
            f"the faults have {names:,} names, over the limit of {limits.MAX_TIMED_FAULTS:,}. "
            'Name many parts at once with a pattern, such as "rack[0-15]/switch3".'
        )
    retries_dead_nics = library_of(cluster).retries_dead_nics
    default_delay_s, faults = cluster.settings.routing.reroute_delay, []
    for number, table in enumerate(tables):
        delay_s = default_delay_s if table.reroute_delay is None else table.reroute_delay
        # A reroute delay says that this site's library does reroute, whatever it would do by default.
        is_retried = retries_dead_nics and table.reroute_delay is None and not delay_s
        with located(f"fault[{number}]"):
            for name, share in [*((name, 0.0) for name in table.fail), *table.degrade.items()]:
                parts = cluster.find_parts(name)
                faults.append(Fault(name, parts, share, table.at, table.repair or inf, delay_s, is_retried))
    return faults
