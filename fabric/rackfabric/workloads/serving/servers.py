"""Turn a model and a layout into the passes and transfers of inference."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rackfabric.base.arrays import Ints
from rackfabric.collectives.traffic import Pairs
from rackfabric.jobs.tasks import Exchange, KernelTime
from rackfabric.topology.gpu import Gpu
from rackfabric.workloads.llm import experts
from rackfabric.workloads.llm.fitted import fitted, slowness_of
from rackfabric.workloads.llm.layers import NO_TIME, STATE_BYTES, Layers
from rackfabric.workloads.llm.passes import Pass, collective, computing, in_turn, moving
from rackfabric.workloads.llm.roofline import BF16_BYTES, BYTES_OF, Roofline
from rackfabric.workloads.llm.shape import ModelShape


@dataclass(frozen=True)
class ServeLayout:
    """`tp` GPUs make a replica, which decodes `batch` sequences; `ep` replicas share one set of experts.

    With `overlap`, the tokens go in two halves, so that one half's transfers run beside the other's compute.
    `pp` groups make a pipeline. It has `pp` batches under way, so it works as `pp` groups that each hold a
    share of the weights, and hand their tokens on.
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
    graphs: bool = True
    engine: str = ""

    @property
    def group(self) -> int:
        """The GPUs that work in step."""
        return self.tp * self.ep

    @property
    def etp(self) -> int:
        return min(self.expert_tp or self.tp, self.tp)

    @property
    def expert_parts(self) -> int:
        return self.group // self.etp

    @property
    def tokens_a_step(self) -> float:
        """The mean tokens that a step adds to a sequence. A draft counts only if all before it do."""
        return sum(self.acceptance**accepted for accepted in range(self.draft_tokens + 1))


def _has_wide_attention(shape: ModelShape, layout: ServeLayout) -> bool:
    return shape.narrow_experts_only and layout.precision == shape.stored_precision


def weight_bytes(shape: ModelShape, layout: ServeLayout) -> float:
    """Return the weights on a GPU. Where the experts do not divide, spare places hold copies."""
    held, narrow = (
        -(-shape.experts.count // layout.expert_parts) if shape.experts else 0,
        BYTES_OF[layout.precision],
    )
    routed = shape.blocks.sparse * held * shape.expert_parameters(layout.etp) * narrow
    common = shape.block_parameters(shape.blocks, layout.tp) * (
        BF16_BYTES if _has_wide_attention(shape, layout) else narrow
    )
    ends = shape.end_parameters(layout.pp == 1, True, layout.tp) * BF16_BYTES
    return (common + routed) * -(-shape.layers // layout.pp) / shape.layers + ends


def sequence_cache_bytes(shape: ModelShape, layout: ServeLayout, tokens: float | None = None) -> float:
    """Return one sequence's KV cache and state on each GPU of its replica, by default at its context."""
    blocks, tokens = shape.blocks, layout.context if tokens is None else tokens
    cached = blocks.full * tokens + blocks.windowed * shape.spans(tokens)[1]
    state_bytes = blocks.state * shape.state.values / layout.tp * STATE_BYTES if shape.state else 0.0
    return cached * shape.cached_values(layout.tp) * BYTES_OF[layout.cache_precision] + state_bytes


def most_sequences(shape: ModelShape, layout: ServeLayout, hbm_bytes: float) -> int:
    """Return the largest batch whose cache fits beside the weights."""
    return int(max(hbm_bytes - weight_bytes(shape, layout), 0) // max(sequence_cache_bytes(shape, layout), 1))


def serving_roofline(gpu: Gpu, layout: ServeLayout, ideal: bool = False) -> Roofline:
    """Return a GPU as an inference engine drives it. One without FP4 widens such weights as it reads them."""
    changes = {"hbm_efficiency": gpu.serving_hbm_efficiency, "kernel_launch": gpu.graph_launch}
    if layout.precision == "fp4" and gpu.bf16_flops and not gpu.fp4_flops:
        changes |= {"fp4_flops": gpu.bf16_flops, "narrow_matmul_efficiency": gpu.matmul_efficiency}
    # Every engine has a fused attention kernel, even on a GPU whose published training runs had none.
    served = gpu.model_copy(update={**changes, "fused_attention": True})
    return Roofline(served, layout.precision, ideal, slowness_of(layout.engine))


@dataclass(frozen=True, eq=False)
class Servers:
    """Ranks, in whole groups, that prefill or decode in step. `domain` gives every rank's of the job."""

    shape: ModelShape
    layout: ServeLayout
    roofline: Roofline
    ranks: Ints
    domain: Ints

    @property
    def replicas(self) -> Ints:
        """A row of ranks for each replica."""
        return self.ranks.reshape(-1, self.layout.tp)

    @cached_property
    def _routes(self) -> tuple[experts.Routes, experts.Routes] | None:
        """For decoding, and for prefill. One replica's GPUs all have its tokens, and need send none."""
        layout, mixture = self.layout, self.shape.experts
        if not mixture or layout.ep == 1:
            return None
        parts = layout.expert_parts
        groups = self.ranks.reshape(-1, parts, layout.etp).swapaxes(1, 2).reshape(-1, parts)
        return experts.direct_routes(mixture, groups), experts.forwarded_routes(mixture, groups, self.domain)

    @cached_property
    def _to_next_stage(self) -> Pairs:
        stages = self.ranks.reshape(-1, self.layout.pp, self.layout.group)
        return Pairs.of(stages, np.roll(stages, -1, axis=1), 1.0)

    def overlaps(self, tokens: float) -> bool:
        return self.layout.overlap and tokens > 1 and self.layout.group > 1

    def _layers(self, tokens: float, others_share: float = 1.0) -> Layers:
        shape, layout = self.shape, self.layout
        return Layers(
            shape,
            self.roofline,
            tokens,
            layout.tp,
            layout.expert_parts,
            expert_tp=layout.etp,
            skew=layout.expert_skew,
            others_share=others_share,
            wide_but_experts=_has_wide_attention(shape, layout),
        )

    @cached_property
    def _depth(self) -> float:
        """A step's layers over the model's. Every stage is as slow as the largest, and drafts add more."""
        layers, layout = self.shape.layers, self.layout
        return (-(-layers // layout.pp) * layout.pp + layout.draft_tokens) / layers

    def body_time(self, tokens: float, prefills: bool, others_share: float = 1.0) -> KernelTime:
        """Return a step's kernels for so many tokens of the busiest replica, without attention."""
        halves, layout = 1 + self.overlaps(tokens), self.layout
        layers = self._layers(tokens / halves, others_share)
        time = (layers.embedding() + self._depth * layers.body(self.shape.blocks)).forward
        logits = layers.logits(1 if prefills else layers.tokens).forward
        time = halves * (time + (1 + layout.draft_tokens) * logits)
        if (layout.graphs and not prefills) or not self.roofline.launch_s:
            return time
        # Without a graph, the GPU cannot run ahead of the host, which launches kernel after kernel.
        host_s = time.launch_s / self.roofline.launch_s * fitted()["serving"]["eager_kernel_s"]
        return time + KernelTime(launch_s=max(host_s - time.time_s, 0.0))

    def decode_attention(self, sequences: float, context: float) -> KernelTime:
        """Return what follows the sequences: their attention, and sampling and handing out their tokens."""
        if not sequences:
            return NO_TIME
        halves, layout = 1 + self.overlaps(sequences), self.layout
        layers, value_bytes = self._layers(sequences / halves), BYTES_OF[layout.cache_precision]
        attention = layers.cached_attention(context, value_bytes, 1 + layout.draft_tokens)
        host_s = 0.0 if self.roofline.ideal else sequences * fitted()["serving"]["sequence_s"]
        return halves * self._depth * attention + KernelTime(launch_s=host_s)

    def prefill_attention(self, tokens: float, done: float = 0.0) -> KernelTime:
        """Return the attention of a prompt's next `tokens`, after the `done` that are cached."""
        halves = 1 + self.overlaps(tokens)
        attention = self._layers(tokens / halves).attention(done + tokens, self.shape.blocks, done)
        return halves * self._depth * attention.forward

    def transfers(self, tokens: float, prefills: bool) -> Pass:
        """Return all layers' transfers for so many tokens of a replica."""
        shape, layout, halves = self.shape, self.layout, 1 + self.overlaps(tokens)
        tokens, times = tokens / halves, halves * self._depth
        sparse, sums = shape.blocks.sparse, sum(shape.blocks) + 1  # and the embedding
        extra_copies = (
            experts.extra_tensor_copies(shape.experts, layout.ep) * (layout.etp > 1) * layout.etp / layout.tp
        )
        size_bytes = tokens * shape.hidden * BF16_BYTES
        summed_bytes = (1 + sparse * extra_copies / sums) * size_bytes
        operations = [collective("tensor", "all-reduce", self.replicas, summed_bytes, round(sums * times))]
        if self._routes:
            sent = tokens / layout.tp * self._layers(tokens).busiest_share
            operations += self._routes[prefills].operations(
                sent, shape.hidden, layout.precision, round(sparse * times)
            )
        if layout.pp > 1:
            send = Exchange(self._to_next_stage, size_bytes / layout.tp, halves * layout.pp, lockstep=True)
            operations.append(moving("pipeline", "send activations", [send]))
        in_graph = layout.graphs and not prefills
        return tuple(
            tuple(one._replace(work=replace(one.work, in_graph=in_graph)) for one in together)  # type: ignore[arg-type]
            for together in in_turn(*operations)
        )

    def decode_time(self, batch: float, context: float) -> KernelTime:
        """Return the kernels of a step for a replica's sequences."""
        tokens = batch * (1 + self.layout.draft_tokens)
        return self.body_time(tokens, prefills=False) + self.decode_attention(batch, context)

    def prefill_time(self, tokens: float) -> KernelTime:
        return self.body_time(tokens, prefills=True) + self.prefill_attention(tokens)

    def decode(self, batch: int) -> Pass:
        tokens = batch * (1 + self.layout.draft_tokens)
        return (
            computing("decode", self.decode_time(batch, self.layout.context)),
            *self.transfers(tokens, False),
        )

    def prefill(self) -> Pass:
        """Return the pass in which every replica takes in one prompt."""
        tokens = self.layout.context
        return (computing("prefill", self.prefill_time(tokens)), *self.transfers(tokens, True))

    def on(self, gpu: Gpu) -> "Servers":
        return replace(self, roofline=serving_roofline(gpu, self.layout))


def cache_transfer(prefill: Servers, decode: Servers, size_bytes: float, sending: int | None = None) -> Pass:
    """Return the hand-over in which so many prefill replicas, or all, each fill a decode replica's GPUs."""
    senders, receivers = prefill.replicas, decode.replicas
    count = sending or len(senders)
    senders, twins = (pool[np.arange(count) * len(pool) // count] for pool in (senders, receivers))
    lanes = max(prefill.layout.tp, decode.layout.tp)
    source, target = (pool[:, np.arange(lanes) * pool.shape[1] // lanes] for pool in (senders, twins))
    work = Exchange(Pairs.of(source, target, decode.layout.tp / lanes), size_bytes, lockstep=True)
    return in_turn(moving("cache", "KV cache transfer", [work]))
