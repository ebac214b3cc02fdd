"""Training and serving as kinds of job in a scenario: `train = {...}` and `serve = {...}`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from rackfabric.arrays import Ints
from rackfabric.engine.timeline import JobRun
from rackfabric.files.schema import Model
from rackfabric.jobs.tasks import Job
from rackfabric.llm.serving.deployment import Deployment, ServeResult
from rackfabric.llm.serving.layout import ServeOptions
from rackfabric.llm.shape import ModelShape
from rackfabric.llm.training.breakdown import blend, break_down
from rackfabric.llm.training.defaults import TrainOptions
from rackfabric.llm.training.step import TrainingStep, TrainResult
from rackfabric.topology.cluster import Cluster

Figures = dict[str, float | str | bool]
Built = tuple[Job, Callable[[JobRun], Figures]]


class TrainTable(Model):
    """The options of `train`. The job is one step; `repeat` runs more, and the figures are their mean."""

    model: str
    tp: int | None = None
    pp: int | None = None
    cp: int | None = None
    ep: int | None = None
    seq_len: int | None = None
    global_batch: int | None = None
    micro_batch: int | None = None
    interleave: int | None = None
    recompute: str | None = None
    zero: int | None = None
    precision: str = "bf16"
    sequence_parallel: bool = True

    def build(self, name: str, cluster: Cluster, gpus: Ints, shape: ModelShape) -> Built:
        step = TrainingStep.settled(cluster, gpus, shape, TrainOptions(**self.model_dump(exclude={"model"})))
        script = step.script(name)

        def figures(run: JobRun) -> Figures:
            each = [break_down(script, one) for one in _rounds(run, len(script.job.tasks))]
            return figures_of(step.result(blend(each, [1 / len(each)] * len(each))))

        return script.job, figures


class ServeTable(Model):
    """The options of `serve`. The job is one prefill, its cache's transfer, and `tokens` decode steps."""

    model: str
    tp: int | None = None
    ep: int | None = None
    batch: int | None = None
    context: int | None = None
    precision: str | None = None
    cache_precision: str = "bf16"
    prefill_racks: int = 0
    overlap: bool = False
    tokens: Annotated[int, Field(ge=1, le=100_000)] = 16

    def build(self, name: str, cluster: Cluster, gpus: Ints, shape: ModelShape) -> Built:
        options = ServeOptions(**self.model_dump(exclude={"model", "tokens"}))
        deployment = Deployment.settled(cluster, gpus, shape, options)
        request = deployment.request(name, self.tokens)
        return request.job, lambda run: figures_of(
            deployment.result(request, _rounds(run, len(request.job.tasks)))
        )


def _rounds(run: JobRun, tasks: int) -> list[JobRun]:
    """Cut a repeated job's run into its rounds, each of which starts when the one before has ended."""
    rounds: list[JobRun] = []
    for first in range(0, len(run.tasks), tasks):
        job = replace(run.job, start_s=rounds[-1].end_s) if rounds else run.job
        rounds.append(JobRun(job, run.tasks[first : first + tasks]))
    return rounds


def figures_of(result: TrainResult | ServeResult) -> Figures:
    """Return a result as one flat row: `exposed_by_parallelism_s["data"]` becomes `exposed_data_s`."""
    row: Figures = {}
    for key, value in vars(result).items():
        if isinstance(value, dict):
            words = key.split("_")
            row |= {f"{words[0]}_{part}_{words[-1]}": amount for part, amount in value.items()}
        elif not isinstance(value, tuple) and key != "topology":
            row[key] = value
    return row
