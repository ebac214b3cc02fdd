"""One training step of a language model in a given layout: its tasks, and its result."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from rackfabric.base.approximations import THRESHOLDS
from rackfabric.base.arrays import Ints
from rackfabric.base.options import declared_in
from rackfabric.engine.job_band import job_errors
from rackfabric.engine.timeline import JobRun
from rackfabric.jobs.aligned import stranded_gpus
from rackfabric.jobs.job import JobSite
from rackfabric.jobs.tasks import Extrapolation, PlacedJob
from rackfabric.library.band import Band, band_factors
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.settings import Gpu
from rackfabric.workloads.llm.band import ModelKernels, model_errors
from rackfabric.workloads.llm.passes import TaskWriter
from rackfabric.workloads.llm.roofline import Roofline
from rackfabric.workloads.llm.shape import ModelShape
from rackfabric.workloads.options import TrainOptions
from rackfabric.workloads.results import JobErrors, ModelResult, does_not_fit, model_warnings
from rackfabric.workloads.training.breakdown import pipeline_sends_s, step_breakdown
from rackfabric.workloads.training.layout import TrainLayout, TrainSettings, megatron_objection
from rackfabric.workloads.training.memory import Memory, peak_memory, whole_model
from rackfabric.workloads.training.pipeline import (
    Pipeline,
    PipelinePass,
    count_tasks,
    like_in_two_rounds,
    write_step,
)
from rackfabric.workloads.training.stages import (
    chunk_compute,
    layer_kernels,
    training_pipeline,
    training_roofline,
)

# The rounds of the two runs from which a step is extrapolated. A round has a micro-batch for each stage.
_USUAL_ROUNDS, _MORE_ROUNDS = (2, 3), (8, 16)


@dataclass(frozen=True, kw_only=True)
class TrainResult(TrainSettings, ModelResult):
    """One step. `step_time_s` is `compute_s + interference_s + exposed_communication_s + bubble_s`.

    `interference_s` is the compute lost to collectives on compute units. Four measured steps in five should
    lie between `step_time_low_s` and `step_time_high_s`. A step is `extrapolated` if only its first rounds of
    micro-batches were simulated. Memory is that of the fullest GPU.

    `mfu` and `tokens_per_s_per_gpu` count the `gpus` in the layout. `idle_gpus` are the rest of those on
    offer, and `mfu_with_idle` counts them too. `stranded_gpus` are free and working GPUs in the job's racks
    that are too few for another whole group.

    `train` also times the step with no faults (`healthy_time_s`), and with the other software.
    """

    recompute_modules: str
    dp: int
    micro_batches: int
    idle_gpus: int
    stranded_gpus: int
    parameters: int
    active_parameters: int
    data_mover: str
    extrapolated: bool
    step_time_s: float
    step_time_low_s: float
    step_time_high_s: float
    tokens_per_s: float
    tokens_per_s_per_gpu: float
    model_flops_per_step: float
    mfu: float
    mfu_with_idle: float
    mfu_convention: str
    compute_s: float
    interference_s: float
    bubble_s: float
    bubble_fraction: float
    exposed_communication_s: float
    exposed_by_parallelism_s: dict[str, float]
    memory_bytes_per_gpu: float
    memory_by_use_bytes: dict[str, float]
    hbm_bytes: float
    fits: bool
    healthy_time_s: float | None = None
    other_software_time_s: float | None = field(default=None, compare=False)

    @property
    def options(self) -> dict[str, Any]:
        """The options with which `train` repeats this step. Those that were left out are 0 or empty."""
        values = {name: getattr(self, name, None) for name in declared_in(TrainOptions)}
        return {
            name: value for name, value in values.items() if value or name in ("zero", "sequence_parallel")
        }


@dataclass(frozen=True)
class TrainingStep:
    """A model in a checked layout, with rank r on `gpus[r]`. The job could have used `offered_gpus`."""

    kind: ClassVar[str] = "train"
    cluster: Cluster
    gpus: Ints
    shape: ModelShape
    layout: TrainLayout
    offered_gpus: int

    @cached_property
    def roofline(self) -> Roofline:
        return training_roofline(self.cluster, self.shape, self.layout)

    @cached_property
    def pipeline(self) -> Pipeline:
        return training_pipeline(self.shape, self.layout, self.roofline)

    @cached_property
    def memory(self) -> Memory:
        return peak_memory(self.shape, self.layout, self.roofline)

    @property
    def usual_tasks(self) -> int:
        """About how many tasks are timed, if nothing disturbs the step."""
        tasks, layout = count_tasks(self.pipeline), self.layout
        if not layout.extrapolate or tasks <= THRESHOLDS.training_tasks:
            return tasks
        return min(tasks, tasks * sum(_USUAL_ROUNDS) * layout.pp // layout.micro_batches)

    def group_sizes(self, ranks: int) -> Sequence[int]:
        return self.layout.group_sizes

    def placed_on(self, site: JobSite) -> PlacedJob:
        """Return the step's tasks.

        Once the pipeline is full, every round of micro-batches takes as long as the one before, unless
        something disturbs it. So a long step is timed with two rounds and with three, and the engine
        repeats the difference.
        """
        if not self.layout.extrapolate or count_tasks(self.pipeline) <= THRESHOLDS.training_tasks:
            return self._job(site, self.layout.micro_batches)
        return self._extrapolated(site, _USUAL_ROUNDS, 0)

    def _extrapolated(self, site: JobSite, rounds: tuple[int, int], odd_micro_batches: int) -> PlacedJob:
        micro_batches, stages = self.layout.micro_batches, self.layout.pp
        whole = partial(self._job, site, micro_batches)
        if micro_batches <= sum(rounds) * stages + 2 * odd_micro_batches:
            return whole()
        fewer, more = (count * stages + odd_micro_batches for count in rounds)
        (shorter, its_tasks), (longer, longer_tasks) = (self._written(site, count) for count in (fewer, more))
        job, extrapolation = longer, Extrapolation(shorter, (micro_batches - more) / (more - fewer), whole)
        if rounds != _USUAL_ROUNDS:
            return replace(job, extrapolation=extrapolation)
        if self._repeats_passes:
            like = [task for one in longer_tasks for task in its_tasks[like_in_two_rounds(one, stages)]]
            like += range(len(shorter.tasks) - (len(longer.tasks) - len(like)), len(shorter.tasks))
            job, extrapolation = shorter, Extrapolation(longer, 2 - micro_batches / stages, whole, like=like)
        return replace(
            job, extrapolation=extrapolation._replace(longer=partial(self._with_more_rounds, site))
        )

    @property
    def _repeats_passes(self) -> bool:
        """Whether two rounds hold every pass of three, so that those need not be simulated."""
        return self.pipeline.zero <= 1 and self.layout.pp > 1

    def _with_more_rounds(self, site: JobSite, run: JobRun) -> PlacedJob | None:
        """Return a longer job if the pipeline waits much for its sends, since it then settles slowly.

        That job keeps the odd micro-batches. They make some interleaved rounds larger, which hides sends.
        """
        assert run.other_form
        odd_micro_batches = self.layout.micro_batches % self.layout.pp
        is_uneven = odd_micro_batches and self.layout.interleave > 1
        most_share = THRESHOLDS.uneven_rounds_sends if is_uneven else THRESHOLDS.even_rounds_sends
        round_s = run.last_task_end_s - run.other_form.end_s
        if (pipeline_sends_s(run) - pipeline_sends_s(run.other_form)) / round_s <= most_share:
            return None
        return self._extrapolated(site, _MORE_ROUNDS, odd_micro_batches)

    def _job(self, site: JobSite, micro_batches: int) -> PlacedJob:
        return self._written(site, micro_batches)[0]

    def _written(self, site: JobSite, micro_batches: int) -> tuple[PlacedJob, dict[PipelinePass, range]]:
        writer = TaskWriter([self.layout.ranks_of(stage) for stage in range(self.layout.pp)])
        tasks_of = write_step(writer, replace(self.pipeline, micro_batches=micro_batches))
        summarize = partial(self._result, site, len(writer.tasks))
        job = PlacedJob("", self.gpus, [*writer.tasks], summarize=summarize, memory_bytes=self.memory.total)
        return job, tasks_of

    def _result(self, site: JobSite, step_tasks: int, run: JobRun) -> TrainResult:
        parts = step_breakdown(run, repeats=len(run.tasks) // step_tasks)
        shape, layout, roofline, step_s = self.shape, self.layout, self.roofline, parts.step_s
        memory = self.memory
        fits = memory.total + run.others_memory_bytes <= roofline.hbm_bytes
        tokens = layout.global_batch * layout.seq_len
        flops = tokens * shape.training_flops(layout.seq_len)
        kind = "expert step" if shape.experts else "dense step"
        network_share = sum(parts.exposed_s.values()) / step_s
        kernels = ModelKernels(shape, layout, self._kernels_s)
        errors = model_errors(self.cluster, kind, kernels, network_share, job_errors(run, Band(self.cluster)))
        low, high = band_factors(errors)
        return TrainResult(
            errors=JobErrors(errors, errors),
            step_time_low_s=low * step_s,
            step_time_high_s=high * step_s,
            model=shape.name,
            topology=self.cluster.name,
            parameters=shape.parameters,
            active_parameters=shape.active_parameters,
            idle_gpus=self.offered_gpus - layout.gpus,
            stranded_gpus=stranded_gpus(site.cluster, site.gpus, site.other_jobs_gpus, layout.group_gpus),
            **{setting.name: getattr(layout, setting.name) for setting in fields(TrainSettings)},
            recompute_modules=",".join(layout.recompute_modules),
            extrapolated=run.other_form is not None,
            approximations=tuple(run.approximations),
            dp=layout.dp,
            micro_batches=layout.micro_batches,
            data_mover=self.cluster.settings.gpu.data_mover,
            software=self.cluster.settings.software,
            step_time_s=step_s,
            tokens_per_s=tokens / step_s,
            tokens_per_s_per_gpu=tokens / step_s / layout.gpus,
            model_flops_per_step=flops,
            mfu=flops / (step_s * layout.gpus * roofline.peak_flops),
            mfu_with_idle=flops / (step_s * self.offered_gpus * roofline.peak_flops),
            mfu_convention=(
                "6 FLOPs for each active weight and token, plus attention below the causal mask, and no "
                f"recomputation, over the dense {layout.precision.upper()} peak of the GPUs in use"
            ),
            compute_s=parts.compute_s,
            interference_s=parts.interference_s,
            bubble_s=parts.bubble_s,
            bubble_fraction=parts.bubble_s / step_s,
            exposed_communication_s=sum(parts.exposed_s.values()),
            exposed_by_parallelism_s=parts.exposed_s,
            memory_bytes_per_gpu=memory.total,
            memory_by_use_bytes=asdict(memory),
            hbm_bytes=roofline.hbm_bytes,
            fits=fits,
            warnings=tuple(self._warnings(run, fits)),
        )

    def _kernels_s(self, gpu: Gpu) -> float:
        layers = layer_kernels(self.shape, self.layout, Roofline(gpu, self.layout.precision))
        compute = chunk_compute(layers, self.layout, whole_model(self.shape, self.layout))
        return compute.forward.time_s + compute.backward.time_s

    def _warnings(self, run: JobRun, fits: bool) -> list[str]:
        warnings = []
        if not fits:
            advice = "Split the model further, recompute or offload, or raise the ZeRO stage."
            warnings.append(
                does_not_fit(self.memory.total, run.others_memory_bytes, self.roofline.hbm_bytes, advice)
            )
        if np.ptp(self.cluster.domain[self.gpus].reshape(-1, self.layout.tp), axis=1).any():
            domain = self.cluster.settings.domain_noun
            warnings.append(
                f"A tensor-parallel group of {self.layout.tp} GPUs spans {domain}s, so its stage waits for "
                f"the scale-out network in every layer. Use a tp that divides each {domain}'s ranks."
            )
        if np.ptp(self.cluster.hall[self.gpus].reshape(-1, self.layout.group_gpus), axis=1).any():
            warnings.append(
                f"A group of {self.layout.group_gpus:,} GPUs that exchanges in every layer spans halls. "
                "Give the job a number of ranks that leaves whole groups in each hall, or search for a "
                "layout."
            )
        if self.layout.reshard != "auto" and self.layout.zero != 3:
            warnings.append("reshard has no effect, since only ZeRO 3 gathers weights.")
        if objection := megatron_objection(self.layout):
            warnings.append(f"Megatron-LM would not interleave this layout by default: {objection}.")
        return warnings + model_warnings(self.shape, self.layout.seq_len, self.layout.expert_skew)
