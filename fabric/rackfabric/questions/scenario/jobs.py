"""Build a scenario's `[[job]]` and `[[fault]]` tables into what `simulate` takes."""

from collections.abc import Sequence
from functools import partial
from math import inf

from rackfabric.base.files.cache import FileCache
from rackfabric.base.files.where import located
from rackfabric.jobs.job import Job, Step, Workload
from rackfabric.questions.scenario.tables import FaultTable, JobTable
from rackfabric.topology.cluster import Cluster, Fault


def build_job(table: JobTable, files: FileCache) -> Job:
    job = Job(workload=_workload(table, files))
    job.settings, job.files = table, files
    job.steps = [Step(step, None if step.after is None else tuple(step.after)) for step in table.steps or ()]
    return job


def _workload(table: JobTable, files: FileCache) -> Workload | None:
    # Models and traces take a tenth of a second to import, which a job of plain steps is spared.
    if table.replay:
        from rackfabric.formats.traces.read import read_recording
        from rackfabric.workloads.replay.workload import Replay

        with located("replay"):
            recording = files.get(
                ("recording", table.replay.trace), partial(read_recording, table.replay.trace)
            )
            return Replay(recording, **table.replay.model_dump(exclude={"trace"}))
    given = table.train or table.serve
    if given is None:
        return None
    from rackfabric.formats.requests import read_trace
    from rackfabric.workloads.llm.models import read_model
    from rackfabric.workloads.serving.workload import Serving
    from rackfabric.workloads.training.workload import Training

    with located("train" if table.train else "serve"):
        shape = files.get(("model", given.model), partial(read_model, given.model))
        options = given.model_dump(exclude={"model"})
        if trace := options.get("trace"):
            options["trace"] = files.get(("trace", trace), partial(read_trace, trace))
        return (Training if table.train else Serving)(shape, **options)


def build_faults(tables: Sequence[FaultTable], cluster: Cluster) -> list[Fault]:
    faults = []
    for number, table in enumerate(tables):
        delay_s = (
            cluster.settings.routing.reroute_delay if table.reroute_delay is None else table.reroute_delay
        )
        with located(f"fault[{number}]"):
            # Today's libraries reroute nothing, unless a delay says that this site's does.
            is_retried = cluster.settings.relay == "rails" and table.reroute_delay is None and not delay_s
            faults += [
                Fault(
                    name, cluster.find_parts(name), share, table.at, table.repair or inf, delay_s, is_retried
                )
                for name, share in [*((name, 0.0) for name in table.fail), *table.degrade.items()]
            ]
    return faults
