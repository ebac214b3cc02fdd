"""Turn a model and a layout into the passes and transfers of inference."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from rackfabric.base.arrays import Ints
from rackfabric.collectives.experts import Dispatcher
from rackfabric.collectives.names import ALL_TO_ALL
from rackfabric.collectives.traffic import Pairs
from rackfabric.jobs.tasks import Exchange, KernelTime
from rackfabric.topology.settings import Gpu
from rackfabric.workloads.llm import experts
from rackfabric.workloads.llm.fitted import fitted, slowness_of
from rackfabric.workloads.llm.layers import NO_TIME, STATE_BYTES, LayerKernels
from rackfabric.workloads.llm.passes import (
    Dependencies,
    Operation,
    Pass,
    TaskWriter,
    collective_ops,
    compute_ops,
    in_sequence,
    transfer_ops,
)
from rackfabric.workloads.llm.roofline import BF16_BYTES, Roofline, value_bytes
from rackfabric.workloads.llm.shape import ModelShape

_CACHE_SHARE = 0.9  # of the HBM that the weights leave. Activations and buffers take the rest.


@dataclass(frozen=True, kw_only=True)
class ServeLayout:
    """`tp` GPUs make a replica, which decodes `batch` sequences. A group of `ep` replicas shares the experts.

    With `overlap`, the tokens go in two halves, so that one half's transfers run beside the other's compute.
    `pp` groups make a pipeline. A pipeline has `pp` batches under way, so it is timed as `pp` groups that
    each hold a share of the weights and pass their tokens on.
    """

    tp: int
    ep: int
    batch: int
    context: int
    precision: str
    cache_precision: str
    overlap: bool
    expert_tp: int = 0  # 0 stands for `tp`
    pp: int = 1
    draft_tokens: int = 0
    acceptance: float = 0.0
    expert_skew: float = 0.0
    dispatcher: str = ""  # of decoding
    prefill_dispatcher: str = ""
    domain_limit: int = 0
    graphs: bool = True
    engine: str = ""

    @property
    def group_gpus(self) -> int:
        """The GPUs that work in lockstep."""
        return self.tp * self.ep

    @property
    def pipeline_gpus(self) -> int:
        """The GPUs that serve a request together."""
        return self.group_gpus * self.pp

    @property
    def etp(self) -> int:
        """The tensor parallelism within an expert."""
        return min(self.expert_tp or self.tp, self.tp)

    @property
    def expert_parts(self) -> int:
        """The parts into which a layer's experts are divided."""
        return self.group_gpus // self.etp

    @property
    def tokens_a_step(self) -> float:
        """The mean tokens that a step adds to a sequence. A draft is accepted only if all before it are."""
        return sum(self.acceptance**accepted for accepted in range(self.draft_tokens + 1))


def serving_roofline(gpu: Gpu, shape: ModelShape, layout: ServeLayout, ideal: bool = False) -> Roofline:
    """Return a GPU's roofline under an inference engine. A GPU without FP4 converts such weights to BF16."""
    changes = {"hbm_efficiency": gpu.serving_hbm_efficiency, "kernel_launch": gpu.graph_launch}
    if layout.precision == "fp4" and gpu.bf16_flops and not gpu.fp4_flops:
        changes |= {"fp4_flops": gpu.bf16_flops, "narrow_matmul_efficiency": gpu.matmul_efficiency}
    changes["fp4_block"] = shape.fp4_block or gpu.fp4_block
    # Every engine has a fused attention kernel, even on a GPU whose published training runs had none.
    served = gpu.model_copy(update={**changes, "fused_attention": True})
    return Roofline(served, layout.precision, ideal, slowness_of(layout.engine))


@dataclass(frozen=True, eq=False)
class ReplicaGroups:
    """The groups of replicas of a pool, or some of them. `domain[rank]` is any rank's scale-up domain."""

    shape: ModelShape
    layout: ServeLayout
    roofline: Roofline
    ranks: Ints
    domain: Ints

    @property
    def replicas(self) -> Ints:
        """A row of ranks for each replica."""
        return self.ranks.reshape(-1, self.layout.tp)

    def first_group(self) -> "ReplicaGroups":
        """Return the pool cut down to its first group, or to its first pipeline of groups."""
        return replace(self, ranks=self.ranks[: self.layout.pipeline_gpus])

    @cached_property
    def crosses_domains(self) -> bool:
        """Whether some group, or pipeline, needs the scale-out network."""
        domains = self.domain[self.ranks].reshape(-1, self.layout.pipeline_gpus)
        return bool(np.ptp(domains, axis=1).any())

    @cached_property
    def _expert_groups(self) -> Ints:
        """A row of ranks for each set of GPUs that exchange tokens."""
        parts = self.layout.expert_parts
        return self.ranks.reshape(-1, parts, self.layout.etp).swapaxes(1, 2).reshape(-1, parts)

    @cached_property
    def _to_next_stage(self) -> Pairs:
        stages = self.ranks.reshape(-1, self.layout.pp, self.layout.group_gpus)
        return Pairs.of(stages, np.roll(stages, -1, axis=1), 1.0)

    # The memory of one GPU.

    @property
    def _has_narrow_experts_only(self) -> bool:
        return self.shape.narrow_experts_only and self.layout.precision == self.shape.stored_precision

    @cached_property
    def _cache_value_bytes(self) -> float:
        return value_bytes(self.layout.cache_precision, self.roofline.gpu.fp4_block)

    @cached_property
    def weight_bytes(self) -> float:
        """If the experts do not divide evenly, spare slots hold copies."""
        shape, layout, narrow_bytes = self.shape, self.layout, self.roofline.weight_bytes
        held = -(-shape.experts.count // layout.expert_parts) if shape.experts else 0
        routed = shape.blocks.moe * held * shape.expert_parameters(layout.etp) * narrow_bytes
        common = shape.block_parameters(shape.blocks, layout.tp) * (
            BF16_BYTES if self._has_narrow_experts_only else narrow_bytes
        )
        ends = shape.end_parameters(layout.pp == 1, True, layout.tp) * BF16_BYTES
        return (common + routed) * -(-shape.layers // layout.pp) / shape.layers + ends

    def cache_bytes(self, tokens: float | None = None) -> float:
        """Return one sequence's KV cache and recurrent state, by default at the layout's context."""
        shape, tp = self.shape, self.layout.tp
        blocks, tokens = shape.blocks, self.layout.context if tokens is None else tokens
        cached = blocks.full * tokens + blocks.windowed * shape.spans(tokens)[1]
        state_bytes = blocks.state * shape.state.values / tp * STATE_BYTES if shape.state else 0.0
        return cached * shape.cached_values(tp) * self._cache_value_bytes + state_bytes

    def memory_bytes(self, batch: int) -> float:
        return self.weight_bytes + self.cache_bytes() * batch

    @property
    def max_batch(self) -> int:
        """The largest fixed batch whose cache fits beside the weights."""
        return int(max(self.roofline.hbm_bytes - self.weight_bytes, 0) // max(self.cache_bytes(), 1))

    @property
    def cache_room_bytes(self) -> float:
        """The room for the caches of requests. It is negative if the weights do not fit."""
        return _CACHE_SHARE * (self.roofline.hbm_bytes - self.weight_bytes)

    # The kernels and transfers of a step.

    def _sub_batches(self, tokens: float) -> int:
        return 2 if self.layout.overlap and tokens > 1 and self.layout.group_gpus > 1 else 1

    def _layers(self, tokens: float, mean_token_ratio: float = 1.0) -> LayerKernels:
        shape, layout = self.shape, self.layout
        return LayerKernels(
            shape,
            self.roofline,
            tokens,
            layout.tp,
            layout.expert_parts,
            expert_tp=layout.etp,
            skew=layout.expert_skew,
            mean_token_ratio=mean_token_ratio,
            narrow_experts_only=self._has_narrow_experts_only,
        )

    @cached_property
    def _layer_ratio(self) -> float:
        """A step's layers over the model's. Every stage counts as the largest, and each draft adds one."""
        layers, layout = self.shape.layers, self.layout
        return (-(-layers // layout.pp) * layout.pp + layout.draft_tokens) / layers

    def body_time(self, tokens: float, prefills: bool, mean_token_ratio: float = 1.0) -> KernelTime:
        """Return a step's kernels without attention, when the busiest replica has `tokens`."""
        sub_batches, layout = self._sub_batches(tokens), self.layout
        layers = self._layers(tokens / sub_batches, mean_token_ratio)
        time = (layers.embedding() + self._layer_ratio * layers.body(self.shape.blocks)).forward
        logits = layers.logits(1 if prefills else layers.tokens).forward
        time = sub_batches * (time + (1 + layout.draft_tokens) * logits)
        if (layout.graphs and not prefills) or not self.roofline.launch_s:
            return time
        # Without a graph, the GPU cannot run ahead of the host, which launches kernel after kernel.
        host_s = time.launch_s / self.roofline.launch_s * fitted()["serving"]["eager_kernel_s"]
        return time + KernelTime(launch_s=max(host_s - time.time_s, 0.0))

    def decode_attention(self, sequences: float, context: float) -> KernelTime:
        """Return the cost that grows with the sequences: attention, and the host's work on their tokens."""
        if not sequences:
            return NO_TIME
        sub_batches, layout = self._sub_batches(sequences), self.layout
        layers = self._layers(sequences / sub_batches)
        attention = layers.cached_attention(context, self._cache_value_bytes, 1 + layout.draft_tokens)
        host_s = 0.0 if self.roofline.ideal else sequences * fitted()["serving"]["sequence_s"]
        return sub_batches * self._layer_ratio * attention + KernelTime(launch_s=host_s)

    def prefill_attention(self, tokens: float, done: float = 0.0) -> KernelTime:
        """Return the attention of a prompt's next `tokens`, after the `done` that are cached."""
        sub_batches = self._sub_batches(tokens)
        attention = self._layers(tokens / sub_batches).attention(done + tokens, self.shape.blocks, done)
        return sub_batches * self._layer_ratio * attention.forward

    @cached_property
    def transfers(self) -> Callable[[float, bool, int], Pass]:
        """Gives a step's transfers. Equal ones are one object, so that the engine plans them once."""
        return cache(self._new_transfers)

    def _new_transfers(self, tokens: float, prefills: bool, repeats: int) -> Pass:
        shape, layout, sub_batches = self.shape, self.layout, self._sub_batches(tokens)
        tokens, times = tokens / sub_batches, repeats * sub_batches * self._layer_ratio
        moe, all_reduces = shape.blocks.moe, sum(shape.blocks) + 1  # and the embedding
        extra_copies = 0.0
        if layout.etp > 1:
            extra_copies = experts.extra_tensor_copies(shape.experts, layout.ep) * layout.etp / layout.tp
        size_bytes = tokens * shape.hidden * BF16_BYTES
        summed_bytes = (1 + moe * extra_copies / all_reduces) * size_bytes
        operations = [
            collective_ops("tensor", "all-reduce", self.replicas, summed_bytes, round(all_reduces * times))
        ]
        if shape.experts and layout.ep > 1:  # In a lone replica, every GPU already has all the tokens.
            operations += experts.expert_ops(
                Dispatcher(
                    layout.prefill_dispatcher if prefills else layout.dispatcher,
                    experts.gating_of(shape.experts, layout.expert_skew, layout.domain_limit),
                ),
                self._expert_groups,
                tokens / layout.tp * shape.hidden,
                self.roofline.precision,
                round(moe * times),
            )
        if layout.pp > 1:
            send = Exchange(
                self._to_next_stage, size_bytes / layout.tp, repeats * sub_batches * layout.pp, lockstep=True
            )
            operations.append(transfer_ops("pipeline", "send activations", [send]))
        in_graph = layout.graphs and not prefills

        def launched(operation: Operation) -> Operation:
            # The host must learn the sizes of an all-to-all's pieces, so no graph can hold it.
            needs_host = operation.kind == "expert" and layout.dispatcher == ALL_TO_ALL
            return operation._replace(work=replace(operation.work, in_graph=in_graph and not needs_host))  # type: ignore[arg-type]

        return tuple(tuple(map(launched, concurrent)) for concurrent in in_sequence(*operations))

    def decode_time(self, batch: float, context: float) -> KernelTime:
        """Return the kernels of a step for a replica's sequences."""
        tokens = batch * (1 + self.layout.draft_tokens)
        return self.body_time(tokens, prefills=False) + self.decode_attention(batch, context)

    def prefill_time(self, tokens: float) -> KernelTime:
        return self.body_time(tokens, prefills=True) + self.prefill_attention(tokens)

    def write_step(
        self,
        writer: TaskWriter,
        lane: int,
        kernels: KernelTime,
        tokens: float,
        prefills: bool,
        after: Dependencies = (),
        repeats: int = 1,
    ) -> Dependencies:
        """Append a step in which a replica has `tokens`, or several such steps as one. Return its last tasks.

        The transfers follow the kernels or, with two sub-batches, run beside them.
        """
        computed = writer.add(
            (compute_ops("prefill" if prefills else "decode", repeats * kernels),), after, lane
        )
        transfers = self.transfers(tokens, prefills, repeats)
        if self._sub_batches(tokens) == 1:
            return writer.add(transfers, computed, lane)
        return computed + writer.add(transfers, after, lane, in_background=True)

    def on(self, gpu: Gpu) -> "ReplicaGroups":
        return replace(self, roofline=serving_roofline(gpu, self.shape, self.layout))


def write_decoding(
    writer: TaskWriter,
    sets: Sequence[ReplicaGroups],
    batch: int,
    steps: int = 1,
    after: Dependencies = (),
    first_lane: int = 0,
) -> None:
    """Append some steps of a batch at the layout's context. Each set of a pool's groups has its own lane."""
    layout = sets[0].layout
    kernels, tokens = sets[0].decode_time(batch, layout.context), batch * (1 + layout.draft_tokens)
    for lane, groups in enumerate(sets, first_lane):
        ended = after
        for _ in range(steps):
            ended = groups.write_step(writer, lane, kernels, tokens, False, ended)
