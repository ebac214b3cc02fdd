"""Turn a model and a layout into the passes and transfers of a training step.

Each pipeline stage is simulated once, for all its replicas: each of its collectives runs on all its groups.
"""

from dataclasses import dataclass
from functools import cache, lru_cache, partial
from math import ceil

import numpy as np

from rackfabric.base.errors import InputError
from rackfabric.collectives.experts import Dispatcher
from rackfabric.collectives.traffic import Pairs
from rackfabric.jobs.tasks import Collective, Exchange, KernelTime
from rackfabric.topology.cluster import Cluster
from rackfabric.workloads.llm.experts import expert_ops, extra_tensor_copies, gating_of
from rackfabric.workloads.llm.fitted import UNNAMED, fitted, slowness_of
from rackfabric.workloads.llm.layers import FEED_FORWARD, NO_TIME, LayerKernels, LayerTime
from rackfabric.workloads.llm.passes import (
    ConcurrentOps,
    Operation,
    Pass,
    collective_ops,
    compute_ops,
    in_sequence,
)
from rackfabric.workloads.llm.roofline import BF16_BYTES, Roofline
from rackfabric.workloads.llm.shape import BlockCounts, ModelShape
from rackfabric.workloads.training.layout import TrainLayout
from rackfabric.workloads.training.memory import (
    ChunkContents,
    chunk_contents,
    gathered_bytes,
    gradient_bytes,
    kept_bytes,
)
from rackfabric.workloads.training.pipeline import Buckets, Chunk, Pipeline

PARALLELISMS = ("tensor", "context", "expert", "pipeline", "data")
# For each parameter, Adam reads and writes 12 bytes of state, writes the weight, and reads the gradient twice
# and clears it.
_UPDATE_BYTES = 32
_BUCKET_BYTES_FOR_A_RANK = 32e6  # so that a ring's step takes far longer than its latency


@dataclass(frozen=True)
class ChunkCompute:
    """A chunk's compute for one micro-batch. Backward includes what is recomputed.

    Context-parallel transfers overlap its `_attention`, and tensor-parallel transfers its `_products`.
    """

    forward: KernelTime
    backward: KernelTime
    forward_attention: KernelTime
    backward_attention: KernelTime
    forward_products: KernelTime
    backward_products: KernelTime


# A search asks for the same few blocks and ends under every kind of recomputation.
@lru_cache(4096)
def _attention_and_body(
    layers: LayerKernels, seq_len: int, blocks: BlockCounts
) -> tuple[LayerTime, LayerTime]:
    attention = layers.attention(seq_len, blocks)
    return attention, layers.body(blocks) + attention


@lru_cache(1024)
def _ends(layers: LayerKernels, has_embedding: bool, has_output_layer: bool) -> LayerTime:
    ends = layers.embedding() if has_embedding else LayerTime()
    return ends + (layers.logits(layers.tokens) + layers.loss()) if has_output_layer else ends


def chunk_compute(layers: LayerKernels, layout: TrainLayout, contents: ChunkContents) -> ChunkCompute:
    attention, body = _attention_and_body(layers, layout.seq_len, contents.blocks)
    ends = _ends(layers, contents.has_embedding, contents.has_output_layer)
    share = layout.recomputed_share(layers.shape)
    # Unfused attention keeps its scores, which are so large that they are the first thing to recompute.
    recomputes_attention = layout.recompute == "selective" or (
        layout.recompute != "none" and not layers.roofline.fused_attention
    )
    modules = sum(
        (layers.module(name, contents.blocks) for name in layout.recompute_modules),
        attention if recomputes_attention else LayerTime(),
    )
    recomputed = share * body.forward + (1 - share) * modules.forward
    forward, backward = body.forward + ends.forward, body.backward + ends.backward + recomputed
    offloading_s = _offloading_s(layers, layout, contents)
    if _tensor_overlap(layers, layout):
        backward_products = body.backward_products + (
            share * body.forward_products + (1 - share) * modules.forward_products
        )
    else:
        backward_products = body.backward_input_products
    return ChunkCompute(
        forward=forward + KernelTime(hbm_s=max(offloading_s - forward.time_s, 0.0)),
        backward=backward + KernelTime(hbm_s=max(offloading_s - backward.time_s, 0.0)),
        forward_attention=attention.forward,
        backward_attention=attention.backward + (1 if recomputes_attention else share) * attention.forward,
        forward_products=body.forward_products,
        backward_products=backward_products,
    )


def _tensor_overlap(layers: LayerKernels, layout: TrainLayout) -> float:
    """Return the share of the blocking tensor-parallel transfers that runs beside the matrix products."""
    return layers.roofline.tensor_overlap if layout.sequence_parallel else 0.0


def _offloading_s(layers: LayerKernels, layout: TrainLayout, contents: ChunkContents) -> float:
    """Return how long a chunk's offloaded activations take to copy to the host, or back."""
    if not layout.offload_layers:
        return 0.0
    shape, gpu = layers.shape, layers.roofline.gpu
    if not gpu.host_rate:
        raise InputError(
            "offload_layers needs the rate to the host. Add it, as in --set gpu.host_rate=50GB/s."
        )
    size_bytes = contents.blocks.total(kept_bytes(shape, layout, gpu.fused_attention))
    return layout.offloaded_share(shape) * size_bytes / gpu.host_rate


def training_roofline(cluster: Cluster, shape: ModelShape, layout: TrainLayout) -> Roofline:
    slowness = slowness_of(layout.framework or UNNAMED, trains_experts=shape.experts is not None)
    return Roofline(cluster.settings.gpu, layout.precision, cluster.ideal, slowness)


def layer_kernels(shape: ModelShape, layout: TrainLayout, roofline: Roofline) -> LayerKernels:
    # The host must learn each expert's number of tokens before it can launch the experts' products.
    routing_s = 0.0 if roofline.ideal else fitted()["training"]["routing_s"] * roofline.slowness
    return LayerKernels(
        shape,
        roofline,
        layout.tokens,
        tp=layout.tp,
        ep=layout.ep,
        sequence_parallel=layout.sequence_parallel,
        expert_tp=layout.etp,
        skew=layout.expert_skew,
        routing_s=routing_s,
    )


def training_pipeline(shape: ModelShape, layout: TrainLayout, roofline: Roofline) -> Pipeline:
    """Return a step's work."""
    layers, contents = layer_kernels(shape, layout, roofline), chunk_contents(shape, layout)
    stages = [StageBuilder(layers, layout, number) for number in range(layout.pp)]
    return Pipeline(
        chunks=[stages[number % layout.pp].chunk(part) for number, part in enumerate(contents)],
        stages=layout.pp,
        micro_batches=layout.micro_batches,
        zero=layout.scheduled_zero,
        tied_embeddings=_tied_embeddings(shape, layout),
        optimizer_steps=[stage.optimizer_step(contents[stage.number :: layout.pp]) for stage in stages],
    )


def _tied_embeddings(shape: ModelShape, layout: TrainLayout) -> Pass:
    """The first and last stages each hold a copy of a tied table, and add up its gradients."""
    if not shape.tied or layout.pp == 1:
        return ()
    pairs = np.stack([layout.ranks_of(0), layout.ranks_of(layout.pp - 1)], axis=1)
    size_bytes = shape.vocabulary * shape.hidden / layout.tp * BF16_BYTES
    work = Collective("all-reduce", pairs, size_bytes, lockstep=True)
    return ((Operation("pipeline", "tied embedding all-reduce", work),),)


def _overlapped(operations: Pass, traffic: Pass) -> Pass:
    """Return the pass with its longest kernels in equal slices, each beside one part of `traffic`."""
    kernels = {at: work for at, ((_, _, work), *_) in enumerate(operations) if isinstance(work, KernelTime)}
    if not traffic or not kernels:
        return (*operations, *traffic)
    at = max(kernels, key=lambda at: kernels[at].time_s)
    longest, *its_transfers = operations[at]
    slices = [(longest._replace(work=1 / len(traffic) * kernels[at]), *part) for part in traffic]
    slices[0] += tuple(its_transfers)
    return (*operations[:at], *slices, *operations[at + 1 :])


class StageBuilder:
    """Builds the chunks of one pipeline stage. Equal chunks are one object, and so are planned once."""

    def __init__(self, layers: LayerKernels, layout: TrainLayout, number: int) -> None:
        self.number, self._layers, self._layout = number, layers, layout
        self._shape, self._groups = layers.shape, cache(partial(layout.groups, number))
        self._sends = cache(self.send)
        self.chunk = cache(self._chunk)

    def _chunk(self, contents: ChunkContents) -> Chunk:
        sends = self._sends(1), self._sends(-1)
        return Chunk(
            *self.passes(contents), *sends, *self.data_parallel(contents), self._between_copies(contents)
        )

    def passes(self, contents: ChunkContents) -> tuple[Pass, Pass]:
        """Return a chunk's forward and backward pass."""
        compute = chunk_compute(self._layers, self._layout, contents)
        return self._forward(contents, compute), self._backward(contents, compute)

    def data_parallel(self, contents: ChunkContents) -> tuple[Buckets, Buckets]:
        """Return how a chunk's weights are gathered, and its gradients reduced."""
        layout, reduced_bytes = self._layout, gradient_bytes(self._layout)
        if not layout.zero:
            return Buckets(), self._buckets("all-reduce", contents, reduced_bytes)
        gather = self._buckets("all-gather", contents, gathered_bytes(layout))
        return gather, self._buckets("reduce-scatter", contents, reduced_bytes)

    def _between_copies(self, contents: ChunkContents) -> Pass:
        """With `fsdp`, several sets of replicas each hold all the shards, and must add up their gradients."""
        layout, sums = self._layout, []
        for kind, parameters in (
            ("copies", contents.dense_parameters / layout.shards),
            ("expert copies", contents.expert_parameters / layout.expert_shards),
        ):
            size_bytes = parameters * gradient_bytes(layout)
            sums.append(collective_ops("data", "all-reduce", self._groups(kind), size_bytes))
        return in_sequence(*sums)

    def optimizer_step(self, contents: tuple[ChunkContents, ...]) -> Pass:
        layout = self._layout
        owned = sum(part.sharded_parameters(layout) if layout.zero else part.parameters for part in contents)
        return in_sequence(compute_ops("optimizer", self._layers.roofline.elementwise(owned * _UPDATE_BYTES)))

    def _forward(self, contents: ChunkContents, compute: ChunkCompute) -> Pass:
        """A block gathers its input and sums its output. Part of that may run beside its products."""
        overlap = _tensor_overlap(self._layers, self._layout)
        context, tensor = self._context(contents.blocks.attending), self._tensor(contents, 2 * overlap)
        attention = compute.forward_attention if context else NO_TIME
        products = compute.forward_products if tensor else NO_TIME
        return self._with_experts(
            contents.blocks.moe,
            compute_ops("forward", compute.forward - attention - products),
            compute_ops("forward attention", attention) + context,
            compute_ops("forward beside tensor-parallel traffic", products) + tensor,
            self._tensor(contents, 2 * (1 - overlap), ends=contents.end_layers),
        )

    def _backward(self, contents: ChunkContents, compute: ChunkCompute) -> Pass:
        """As in Megatron-LM, a block's input gradient is summed while its weights' gradients are computed.

        With sequence parallelism that sum is a reduce-scatter, and the saved input is gathered beside it.
        The all-gather of the output's gradient blocks the compute, as do a recomputed layer's transfers.
        """
        layout, recomputed = self._layout, self._layout.recomputed_share(self._shape)
        overlap = _tensor_overlap(self._layers, layout)
        blocking = 2 * recomputed + (1 if layout.sequence_parallel else 0)
        context = self._context(round(contents.blocks.attending * (2 + recomputed)))
        tensor = self._tensor(contents, 2 + overlap * blocking)
        attention = compute.backward_attention if context else NO_TIME
        products = compute.backward_products if tensor else NO_TIME
        ends = contents.end_layers if layout.sequence_parallel else int(contents.has_output_layer)
        return self._with_experts(
            round(contents.blocks.moe * (2 if FEED_FORWARD in layout.recompute_modules else 1 + recomputed)),
            self._tensor(contents, (1 - overlap) * blocking, ends=ends),
            compute_ops("backward", compute.backward - attention - products),
            compute_ops("backward attention", attention) + context,
            compute_ops("backward beside tensor-parallel traffic", products) + tensor,
        )

    def _tensor(self, contents: ChunkContents, halves: float, ends: int = 0) -> ConcurrentOps:
        """Return the tensor-parallel traffic: `halves` for each block, and a collective for each of `ends`.

        A half is an all-gather or a reduce-scatter, and two make an all-reduce. A reduce-scatter is an
        all-gather in reverse over the same duplex links, so both are timed as one repeated all-gather.
        """
        layout = self._layout
        per_block = halves if layout.sequence_parallel else halves / 2
        experts, blocks = self._shape.experts, contents.blocks
        if experts and layout.etp != layout.tp:  # In an MoE block, only a shared expert is split by `tp`.
            split_blocks = sum(blocks) if experts.shared_width else sum(blocks) - blocks.moe
            copies = collectives = split_blocks * per_block + ends
        else:
            collectives = sum(blocks) * per_block + ends
            copies = collectives + blocks.moe * per_block * extra_tensor_copies(experts, layout.ep)
        repeat = ceil(collectives)
        size_bytes = copies / max(repeat, 1) * layout.tokens * self._shape.hidden * BF16_BYTES
        name = "all-gather" if layout.sequence_parallel else "all-reduce"
        return collective_ops("tensor", name, self._groups("tensor"), size_bytes, repeat)

    def _context(self, repeat: int) -> ConcurrentOps:
        """Return the all-gathers of keys and values. The backward pass also sends their gradients."""
        layout = self._layout
        size_bytes = layout.micro_batch * layout.seq_len * self._shape.cached_values(layout.tp) * BF16_BYTES
        return collective_ops("context", "all-gather", self._groups("context"), size_bytes, repeat)

    def _with_experts(self, repeat: int, *parts: ConcurrentOps) -> Pass:
        """Return the pass of `parts`, with the traffic of `repeat` MoE blocks after it or overlapped."""
        layout, shape, traffic = self._layout, self._shape, []
        if repeat and shape.experts:
            values = layout.tokens / layout.tp * shape.hidden
            if layout.ep > 1:
                gating = gating_of(shape.experts, layout.expert_skew, layout.domain_limit)
                dispatcher = Dispatcher(layout.dispatcher, gating)
                traffic += expert_ops(dispatcher, self._groups("expert"), values, layout.precision, repeat)
            if layout.etp != layout.tp:  # An expert's GPUs gather its tokens, and sum its results.
                copies = layout.etp * shape.experts.per_token * self._layers.busiest_load_ratio
                size_bytes = copies * values * BF16_BYTES
                groups = self._groups("expert tensor")
                traffic.append(collective_ops("expert", "all-gather", groups, size_bytes, 2 * repeat))
        if layout.overlap_experts:
            return _overlapped(in_sequence(*parts), in_sequence(*traffic))
        return in_sequence(*parts, *traffic)

    def send(self, direction: int) -> Pass:
        """Return the send to the next stage (1) or the one before (-1). Each GPU sends 1/TP of it."""
        layout, name = self._layout, "send activations" if direction == 1 else "send gradients"
        size_bytes = layout.tokens * self._shape.hidden * BF16_BYTES / layout.tp
        targets = layout.ranks_of((self.number + direction) % layout.pp)
        work = Exchange(Pairs.of(layout.ranks_of(self.number), targets, 1.0), size_bytes, lockstep=True)
        return ((Operation("pipeline", name, work),),)

    def _buckets(self, name: str, contents: ChunkContents, parameter_bytes: float) -> Buckets:
        """Return one layer's collective, and the other layers' in buckets large enough to fill the links."""
        layout, layers = self._layout, max(contents.layers + contents.end_layers, 1)
        one_layer, other_layers = [], []
        for kind, parameters in (
            ("shards", contents.dense_parameters),
            ("expert shards", contents.expert_parameters),
        ):
            groups, layer_bytes = self._groups(kind), parameters * parameter_bytes / layers
            others_bytes, buckets = layer_bytes * (layers - 1), layers - 1
            if layout.zero < 2:  # From ZeRO 2 on, memory has no room to collect several layers.
                buckets = min(ceil(others_bytes / (groups.shape[1] * _BUCKET_BYTES_FOR_A_RANK)), buckets)
            one_layer.append(collective_ops("data", name, groups, layer_bytes))
            other_layers.append(collective_ops("data", name, groups, others_bytes / max(buckets, 1), buckets))
        return Buckets(in_sequence(*one_layer), in_sequence(*other_layers))
