"""Time one training step of a language model."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property

import numpy as np

from rackfabric.arrays import Ints
from rackfabric.engine.planner import Planner
from rackfabric.engine.simulation import simulate
from rackfabric.jobs.tasks import Job
from rackfabric.llm.models import ModelSource, read_model
from rackfabric.llm.passes import Script, slowest
from rackfabric.llm.roofline import Roofline
from rackfabric.llm.shape import ModelShape
from rackfabric.llm.training.breakdown import Breakdown, blend, break_down
from rackfabric.llm.training.defaults import TrainOptions, settle_layout
from rackfabric.llm.training.layout import Layout
from rackfabric.llm.training.memory import Memory, peak_memory
from rackfabric.llm.training.pipeline import Pipeline, count_tasks, write_step
from rackfabric.llm.training.stages import training_pipeline
from rackfabric.topology.cluster import Cluster
from rackfabric.units import format_size

_MOST_TASKS_UNFOLDED = 5_000  # under half a second
_FOLDED_ROUNDS = 2 + 3


@dataclass(frozen=True)
class TrainResult:
    """One step. `step_time_s` is `compute_s + interference_s + exposed_communication_s + bubble_s`.

    `interference_s` is the compute lost to collectives on compute units. `mfu` and
    `tokens_per_s_per_gpu` count the `gpus` in the layout; `idle_gpus` are the rest of those on offer, and
    `mfu_with_idle` counts them too. Memory is that of the fullest GPU.
    """

    model: str
    topology: str
    parameters: int
    active_parameters: int
    gpus: int
    idle_gpus: int
    tp: int
    pp: int
    cp: int
    ep: int
    dp: int
    seq_len: int
    global_batch: int
    micro_batch: int
    micro_batches: int
    interleave: int
    recompute: str
    zero: int
    precision: str
    sequence_parallel: bool
    data_mover: str
    step_time_s: float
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
    warnings: tuple[str, ...]


def train(
    cluster: Cluster,
    model: ModelSource,
    *,
    tp: int | None = None,
    pp: int | None = None,
    cp: int | None = None,
    ep: int | None = None,
    seq_len: int | None = None,
    global_batch: int | None = None,
    micro_batch: int | None = None,
    interleave: int | None = None,
    recompute: str | None = None,
    zero: int | None = None,
    precision: str = "bf16",
    sequence_parallel: bool = True,
    ranks: int | None = None,
    sharing: str = "auto",
) -> TrainResult:
    """Simulate one step of `model`: a shipped name, a config.json, or a config's keys.

    If none of `tp`, `pp`, `cp` and `ep` is given, the model is cut just enough to fit; otherwise those
    left out are 1. The other defaults are sequences of 4,096 tokens, micro-batches of 1, a micro-batch
    for each GPU in a step, no interleaving, no recomputation and ZeRO stage 1.

    >>> from rackfabric import load_cluster
    >>> train(load_cluster("helios"), "llama-3.1-70b", tp=4, pp=2).dp
    9
    """
    options = TrainOptions(
        tp=tp, pp=pp, cp=cp, ep=ep, seq_len=seq_len, global_batch=global_batch, micro_batch=micro_batch,
        interleave=interleave, recompute=recompute, zero=zero, precision=precision,
        sequence_parallel=sequence_parallel,
    )  # fmt: skip
    step = TrainingStep.settled(cluster, cluster.spread_ranks(ranks), read_model(model), options)
    return replace(step, offered_gpus=cluster.gpus).alone(Planner(cluster, sharing))


@dataclass(frozen=True)
class TrainingStep:
    """A model in a checked layout, rank r on `gpus[r]`, out of `offered_gpus`."""

    cluster: Cluster
    gpus: Ints
    shape: ModelShape
    layout: Layout
    offered_gpus: int

    @classmethod
    def settled(
        cls, cluster: Cluster, gpus: Ints, shape: ModelShape, options: TrainOptions
    ) -> "TrainingStep":
        layout = settle_layout(cluster, gpus, shape, options)
        return cls(cluster, gpus, shape, layout, len(gpus))

    @cached_property
    def roofline(self) -> Roofline:
        return Roofline(self.cluster.settings.gpu, self.layout.precision, self.cluster.ideal)

    @cached_property
    def pipeline(self) -> Pipeline:
        return training_pipeline(self.shape, self.layout, self.roofline, self.cluster.domain[self.gpus])

    def script(self, name: str, micro_batches: int | None = None) -> Script:
        speeds = slowest(list(self.cluster.compute_health[self.gpus].reshape(self.layout.pp, -1)))
        script = Script(Job(name, self.gpus), self.roofline.collective_share, speeds)
        write_step(script, replace(self.pipeline, micro_batches=micro_batches or self.layout.micro_batches))
        return script

    def simulated(self, planner: Planner, micro_batches: int | None = None) -> Breakdown:
        script = self.script("train", micro_batches)
        return break_down(script, simulate(planner, [script.job]).jobs[0])

    def alone(self, planner: Planner) -> TrainResult:
        """Simulate the step with the cluster to itself.

        Once the pipeline is full, every round of micro-batches takes as long as the one before. So a long
        step is simulated with two rounds and with three, and the difference is repeated.
        """
        if not self._is_folded:
            return self.result(self.simulated(planner))
        rounds = self.layout.micro_batches / self.layout.pp
        two, three = (self.simulated(planner, n * self.layout.pp) for n in (2, 3))
        return self.result(blend([two, three], [3 - rounds, rounds - 2]))

    @property
    def _is_folded(self) -> bool:
        long = self.layout.micro_batches > _FOLDED_ROUNDS * self.layout.pp
        return long and count_tasks(self.pipeline) > _MOST_TASKS_UNFOLDED

    @property
    def tasks_alone(self) -> int:
        """About how many tasks `alone` simulates."""
        folded = replace(self.pipeline, micro_batches=_FOLDED_ROUNDS * self.layout.pp)
        return count_tasks(folded if self._is_folded else self.pipeline)

    def result(self, parts: Breakdown) -> TrainResult:
        shape, layout, roofline, step_s = self.shape, self.layout, self.roofline, parts.step_s
        memory = peak_memory(shape, layout, roofline.fused_attention)
        tokens = layout.global_batch * layout.seq_len
        flops = tokens * shape.training_flops(layout.seq_len)
        return TrainResult(
            model=shape.name,
            topology=self.cluster.name,
            parameters=shape.parameters,
            active_parameters=shape.active_parameters,
            idle_gpus=self.offered_gpus - layout.gpus,
            **asdict(layout),
            dp=layout.dp,
            micro_batches=layout.micro_batches,
            data_mover=self.cluster.settings.gpu.data_mover,
            step_time_s=step_s,
            tokens_per_s=tokens / step_s,
            tokens_per_s_per_gpu=tokens / step_s / layout.gpus,
            model_flops_per_step=flops,
            mfu=flops / (step_s * layout.gpus * roofline.peak_flops),
            mfu_with_idle=flops / (step_s * self.offered_gpus * roofline.peak_flops),
            mfu_convention=(
                "6 FLOPs for each active weight and token, plus attention with its masked half, and no "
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
            fits=memory.total <= roofline.hbm_bytes,
            warnings=tuple(self._warnings(memory)),
        )

    def _warnings(self, memory: Memory) -> list[str]:
        warnings = []
        if memory.total > self.roofline.hbm_bytes:
            warnings.append(
                f"This layout does not fit: it needs {memory.total / 1e9:,.1f} GB on a GPU with "
                f"{format_size(self.roofline.hbm_bytes)} of HBM, and is timed as if it did. "
                "Cut the model further, recompute, or raise the ZeRO stage."
            )
        if np.ptp(self.cluster.domain[self.gpus].reshape(-1, self.layout.tp), axis=1).any():
            warnings.append(
                f"A tensor-parallel group of {self.layout.tp} GPUs spans racks, so its stage waits for the "
                "scale-out network in every layer. Use a tp that divides each rack's ranks."
            )
        if 0 < self.shape.positions < self.layout.seq_len:
            warnings.append(
                f"Sequences of {self.layout.seq_len:,} tokens are longer than the model's "
                f"{self.shape.positions:,} learned positions."
            )
        return warnings
