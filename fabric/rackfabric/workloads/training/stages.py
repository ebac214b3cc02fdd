"""Turn a model and a layout into the passes and transfers of a training step.

Each pipeline stage is simulated once, for all its replicas: each of its collectives runs on all its groups.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil

import numpy as np

from rackfabric.base.arrays import Ints
from rackfabric.base.errors import InputError
from rackfabric.collectives.traffic import Pairs
from rackfabric.jobs.tasks import Collective, Exchange, KernelTime
from rackfabric.workloads.llm.experts import Routes, extra_tensor_copies, forwarded_routes
from rackfabric.workloads.llm.fitted import fitted
from rackfabric.workloads.llm.layers import FEED_FORWARD, NO_TIME, Layers, LayerTime
from rackfabric.workloads.llm.passes import Operation, Pass, Together, collective, computing, in_turn, moving
from rackfabric.workloads.llm.roofline import BF16_BYTES, BYTES_OF, Roofline
from rackfabric.workloads.llm.shape import ModelShape
from rackfabric.workloads.training.layout import Layout
from rackfabric.workloads.training.memory import ChunkContents, chunk_contents, gradient_bytes, kept_bytes
from rackfabric.workloads.training.pipeline import Buckets, Chunk, Pipeline

KINDS = ("tensor", "context", "expert", "pipeline", "data")
# Adam reads and writes 12 bytes of state, writes the weight, and reads the gradient twice and clears it.
_UPDATE_BYTES = 32
_BUCKET_BYTES_FOR_A_RANK = 32e6  # a ring's step then takes far longer than its latency


@dataclass(frozen=True)
class ChunkCompute:
    """A chunk's compute for one micro-batch. Backward includes what is recomputed.

    Context-parallel transfers run beside its attention, and tensor-parallel ones beside its `hiding` part.
    """

    forward: KernelTime
    backward: KernelTime
    forward_attention: KernelTime
    backward_attention: KernelTime
    forward_hiding: KernelTime
    backward_hiding: KernelTime


def chunk_compute(layers: Layers, layout: Layout, contents: ChunkContents) -> ChunkCompute:
    attention = layers.attention(layout.seq_len, contents.blocks)
    body = layers.body(contents.blocks) + attention
    ends = layers.embedding() if contents.first else LayerTime()
    if contents.last:
        ends += layers.logits(layers.tokens) + layers.loss()
    share = layout.recomputed_share(layers.shape)
    # Attention that keeps its scores is always recomputed, if anything is.
    scores_again = layout.recompute == "selective" or (
        layout.recompute != "none" and not layers.roofline.fused_attention
    )
    modules = sum((layers.module(name, contents.blocks) for name in layout.modules), scores_again * attention)
    again = share * body + (1 - share) * modules
    forward, backward = (body + ends).forward, (body + ends).backward + again.forward
    copying_s = _offloading_s(layers, layout, contents)
    pipelined = layers.roofline.tensor_overlap and layout.sequence_parallel
    return ChunkCompute(
        forward=forward + KernelTime(hbm_s=max(copying_s - forward.time_s, 0.0)),
        backward=backward + KernelTime(hbm_s=max(copying_s - backward.time_s, 0.0)),
        forward_attention=attention.forward,
        backward_attention=attention.backward + max(share, scores_again) * attention.forward,
        forward_hiding=body.forward_products,
        backward_hiding=body.backward_products + again.forward_products
        if pipelined
        else body.opening_products,
    )


def _offloading_s(layers: Layers, layout: Layout, contents: ChunkContents) -> float:
    """Return how long a chunk's offloaded activations take to the host, or back, beside its kernels."""
    if not layout.offload_layers:
        return 0.0
    shape, gpu = layers.shape, layers.roofline.gpu
    if not gpu.host_rate:
        raise InputError(
            "offload_layers needs the rate to the host. Add it, as in --set gpu.host_rate=50GB/s."
        )
    size_bytes = contents.blocks.times(kept_bytes(shape, layout, gpu.fused_attention))
    return layout.share_of_stage(layout.offload_layers, shape) * size_bytes / gpu.host_rate


def whole_model(shape: ModelShape, layout: Layout) -> ChunkContents:
    return chunk_contents(shape, replace(layout, pp=1, interleave=1))[0]


def layers_of(shape: ModelShape, layout: Layout, roofline: Roofline) -> Layers:
    cuts = layout.tp, layout.ep, layout.sequence_parallel, layout.etp
    # Each expert's number of tokens goes to the host, which then launches its products.
    routing_s = 0.0 if roofline.ideal else fitted()["training"]["routing_s"] * roofline.slowness
    return Layers(shape, roofline, layout.tokens, *cuts, layout.expert_skew, routing_s=routing_s)


def training_pipeline(shape: ModelShape, layout: Layout, roofline: Roofline, domain: Ints) -> Pipeline:
    """Return a step's work. `domain` gives each rank's scale-up domain."""
    layers, contents = layers_of(shape, layout, roofline), chunk_contents(shape, layout)
    stages = [Stage(layers, layout, number, domain) for number in range(layout.pp)]
    return Pipeline(
        chunks=[stages[number % layout.pp].chunk(part) for number, part in enumerate(contents)],
        stages=layout.pp,
        micro_batches=layout.micro_batches,
        zero=2 if layout.zero == 3 and not layout.gathers_every_pass else layout.zero,
        closing=_tied_embeddings(shape, layout),
        updates=[stage.update(contents[stage.number :: layout.pp]) for stage in stages],
    )


def _tied_embeddings(shape: ModelShape, layout: Layout) -> Pass:
    """The first and last stages each hold a copy of a tied table, and add up its gradients."""
    if not shape.tied or layout.pp == 1:
        return ()
    pairs = np.stack([layout.ranks_of(0), layout.ranks_of(layout.pp - 1)], axis=1)
    size_bytes = shape.vocabulary * shape.hidden / layout.tp * BF16_BYTES
    work = Collective("all-reduce", pairs, size_bytes, lockstep=True)
    return ((Operation("pipeline", "tied embedding all-reduce", work),),)


def _beside(operations: Pass, traffic: Pass) -> Pass:
    """Return a pass with each part of `traffic` beside an equal slice of its longest kernels."""
    kernels = [(n, t[0].work) for n, t in enumerate(operations) if isinstance(t[0].work, KernelTime)]
    if not traffic or not kernels:
        return (*operations, *traffic)
    at, time = max(kernels, key=lambda pair: pair[1].time_s)
    first, *beside = operations[at]
    slices = [(first._replace(work=1 / len(traffic) * time), *part) for part in traffic]
    slices[0] += tuple(beside)
    return (*operations[:at], *slices, *operations[at + 1 :])


class Stage:
    """Builds the chunks of one pipeline stage. Equal chunks are one object, and so are planned once."""

    def __init__(self, layers: Layers, layout: Layout, number: int, domain: Ints) -> None:
        self.number, self._layers, self._layout, self._domain = number, layers, layout, domain
        self._shape = layers.shape
        self._chunks: dict[ChunkContents, Chunk] = {}

    def chunk(self, contents: ChunkContents) -> Chunk:
        if contents not in self._chunks:
            self._chunks[contents] = Chunk(
                *self.passes(contents),
                self.sends[1],
                self.sends[-1],
                *self.syncs(contents),
                self._between_copies(contents),
            )
        return self._chunks[contents]

    def passes(self, contents: ChunkContents) -> tuple[Pass, Pass]:
        """Return a chunk's forward and backward pass."""
        compute = chunk_compute(self._layers, self._layout, contents)
        return self._forward(contents, compute), self._backward(contents, compute)

    def syncs(self, contents: ChunkContents) -> tuple[Buckets, Buckets]:
        """Return how a chunk's weights are gathered, and its gradients reduced."""
        layout, reduced_bytes = self._layout, gradient_bytes(self._layout)
        if not layout.zero:
            return Buckets(), self._buckets("all-reduce", contents, reduced_bytes)
        # With one scale for a whole matrix, weights are cast before they are gathered.
        gathered_bytes = BYTES_OF["fp8"] if layout.precision == "fp8" else BF16_BYTES
        return self._buckets("all-gather", contents, gathered_bytes), self._buckets(
            "reduce-scatter", contents, reduced_bytes
        )

    def _between_copies(self, contents: ChunkContents) -> Pass:
        """Where several sets of replicas each hold all the shards, they add up their shards' gradients."""
        layout, sums = self._layout, []
        for kind, parameters, of_experts in (
            ("copies", contents.common, False),
            ("expert copies", contents.expert, True),
        ):
            size_bytes = parameters / layout.shards(of_experts) * gradient_bytes(layout)
            sums.append(collective("data", "all-reduce", layout.groups(self.number, kind), size_bytes))
        return in_turn(*sums)

    def update(self, contents: tuple[ChunkContents, ...]) -> Pass:
        layout = self._layout
        owned = sum(part.shard(layout) if layout.zero else part.common + part.expert for part in contents)
        return in_turn(computing("optimizer", self._layers.roofline.stream(owned * _UPDATE_BYTES)))

    def _forward(self, contents: ChunkContents, compute: ChunkCompute) -> Pass:
        """A block gathers its input and sums its output. Part of that may run beside its products."""
        ahead = self._layers.roofline.tensor_overlap * self._layout.sequence_parallel
        context, hidden = self._context(contents.blocks.attending), self._tensor(contents, 2 * ahead)
        attention = compute.forward_attention if context else NO_TIME
        hiding = compute.forward_hiding if hidden else NO_TIME
        return self._with_experts(
            contents.blocks.sparse,
            computing("forward", compute.forward - attention - hiding),
            computing("forward attention", attention) + context,
            computing("forward beside tensor-parallel traffic", hiding) + hidden,
            self._tensor(contents, 2 * (1 - ahead), ends=contents.first + contents.last),
        )

    def _backward(self, contents: ChunkContents, compute: ChunkCompute) -> Pass:
        """As in Megatron-LM, a block's input gradient is summed while its weights' gradients are computed.

        With sequence parallelism that is a reduce-scatter, and the saved input is gathered beside it too;
        the all-gather of the output's gradient is in the way, as the forward pass's transfers are.
        """
        layout, again = self._layout, self._layout.recomputed_share(self._shape)
        ahead = self._layers.roofline.tensor_overlap * self._layout.sequence_parallel
        blocking = 2 * again + layout.sequence_parallel
        context, hidden = (
            self._context(round(contents.blocks.attending * (2 + again))),
            self._tensor(contents, 2 + ahead * blocking),
        )
        attention = compute.backward_attention if context else NO_TIME
        hiding = compute.backward_hiding if hidden else NO_TIME
        ends = contents.first + contents.last if layout.sequence_parallel else contents.last
        return self._with_experts(
            round(contents.blocks.sparse * (2 if FEED_FORWARD in layout.modules else 1 + again)),
            self._tensor(contents, (1 - ahead) * blocking, ends=ends),
            computing("backward", compute.backward - attention - hiding),
            computing("backward attention", attention) + context,
            computing("backward beside tensor-parallel traffic", hiding) + hidden,
        )

    def _tensor(self, contents: ChunkContents, halves: float, ends: int = 0) -> Together:
        """Return `halves` halves of an all-reduce for each block, and one collective for each of `ends`.

        Sequence parallelism runs the halves apart. A reduce-scatter is an all-gather backwards over the same
        duplex links, so both are timed as one repeated all-gather.
        """
        layout = self._layout
        each = halves if layout.sequence_parallel else halves / 2
        experts, sparse = self._shape.experts, contents.blocks.sparse
        if experts and layout.etp != layout.tp:  # Only a shared expert is then cut as the other blocks are.
            copies = blocks = (sum(contents.blocks) - sparse * (not experts.shared_width)) * each + ends
        else:
            blocks = sum(contents.blocks) * each + ends
            copies = blocks + sparse * each * extra_tensor_copies(experts, layout.ep)
        repeat = ceil(blocks)
        size_bytes = copies / max(repeat, 1) * layout.tokens * self._shape.hidden * BF16_BYTES
        name = "all-gather" if layout.sequence_parallel else "all-reduce"
        return collective("tensor", name, layout.groups(self.number, "tensor"), size_bytes, repeat)

    def _context(self, repeat: int) -> Together:
        """Keys and values go round beside attention; backward sends their gradients round as well."""
        layout = self._layout
        size_bytes = layout.micro_batch * layout.seq_len * self._shape.cached_values(layout.tp) * BF16_BYTES
        return collective("context", "all-gather", layout.groups(self.number, "context"), size_bytes, repeat)

    @cached_property
    def _routes(self) -> Routes:
        assert self._shape.experts
        return forwarded_routes(self._shape.experts, self._layout.groups(self.number, "expert"), self._domain)

    def _with_experts(self, repeat: int, *parts: Together) -> Pass:
        """Return a pass with the traffic of so many blocks of experts: after its parts, or beside them."""
        layout, shape, traffic = self._layout, self._shape, []
        if repeat and shape.experts:
            tokens = layout.tokens / layout.tp * self._layers.busiest_share
            if layout.ep > 1:
                traffic += self._routes.operations(tokens, shape.hidden, layout.precision, repeat)
            if layout.etp != layout.tp:  # An expert's GPUs gather its tokens, and sum its results.
                size_bytes = tokens * layout.etp * shape.experts.per_token * shape.hidden * BF16_BYTES
                groups = layout.groups(self.number, "expert tensor")
                traffic.append(collective("expert", "all-gather", groups, size_bytes, 2 * repeat))
        if layout.overlap_experts:
            return _beside(in_turn(*parts), in_turn(*traffic))
        return in_turn(*parts, *traffic)

    @cached_property
    def sends(self) -> dict[int, Pass]:
        """Each GPU of a tensor-parallel group sends its part of the activations to its twin."""
        layout = self._layout
        size_bytes = layout.tokens * self._shape.hidden * BF16_BYTES / layout.tp
        sends = {}
        for way, name in ((1, "send activations"), (-1, "send gradients")):
            pairs = Pairs.of(
                layout.ranks_of(self.number), layout.ranks_of((self.number + way) % layout.pp), 1.0
            )
            sends[way] = in_turn(moving("pipeline", name, [Exchange(pairs, size_bytes, lockstep=True)]))
        return sends

    def _buckets(self, name: str, contents: ChunkContents, each_bytes: float) -> Buckets:
        """No compute hides one layer's collective. The rest go in buckets that fill the links."""
        layout, count = self._layout, max(contents.layers + contents.first + contents.last, 1)
        one, rest = [], []
        for kind, parameters in (("shards", contents.common), ("expert shards", contents.expert)):
            groups, layer_bytes = layout.groups(self.number, kind), parameters * each_bytes / count
            rest_bytes = layer_bytes * (count - 1)
            # From ZeRO 2 on, there is no room to save up several layers.
            full = (
                ceil(rest_bytes / (groups.shape[1] * _BUCKET_BYTES_FOR_A_RANK)) if layout.zero < 2 else count
            )
            repeat = min(full, count - 1)
            one.append(collective("data", name, groups, layer_bytes))
            rest.append(collective("data", name, groups, rest_bytes / max(repeat, 1), repeat))
        return Buckets(in_turn(*one), in_turn(*rest))
