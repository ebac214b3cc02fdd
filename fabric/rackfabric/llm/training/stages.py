"""Turn a model and a layout into the passes and transfers of a training step.

Replicas are folded: a stage is one line of work, and each of its collectives runs on all its groups.
"""

from dataclasses import dataclass
from functools import cached_property
from math import ceil

import numpy as np

from rackfabric.arrays import Ints
from rackfabric.jobs.tasks import Collective, Exchange
from rackfabric.llm.experts import Routes, busiest_share, extra_tensor_copies, forwarded_routes
from rackfabric.llm.layers import Kernels, Layers
from rackfabric.llm.passes import Beat, Part, Pass, collective, computing, in_turn, moving
from rackfabric.llm.roofline import BF16_BYTES, Roofline
from rackfabric.llm.shape import ModelShape
from rackfabric.llm.training.layout import Layout
from rackfabric.llm.training.memory import ChunkContents, held_chunks
from rackfabric.llm.training.pipeline import Buckets, Chunk, Pipeline
from rackfabric.traffic import Pairs

KINDS = ("tensor", "context", "expert", "pipeline", "data")
# Adam reads and writes 12 bytes of state, writes the weight, and reads the gradient twice and clears it.
_UPDATE_BYTES = 32
_BUCKET_BYTES_FOR_A_RANK = 32e6  # a ring's step then takes far longer than its latency


@dataclass(frozen=True)
class ChunkCompute:
    """A chunk's compute for one micro-batch. Backward includes what is recomputed.

    Context-parallel transfers run beside its attention, and tensor-parallel ones beside its `hiding` part.
    """

    forward_s: float
    backward_s: float
    forward_attention_s: float
    backward_attention_s: float
    forward_hiding_s: float
    backward_hiding_s: float


def chunk_compute(layers: Layers, layout: Layout, held: ChunkContents) -> ChunkCompute:
    attention = held.layers * layers.attention(layout.seq_len)
    body = layers.body(held.layers, held.sparse) + attention
    ends = layers.embedding() if held.first else Kernels()
    if held.last:
        ends += layers.logits(layers.tokens) + layers.loss()
    again = {"none": Kernels(), "selective": attention, "full": body}[layout.recompute].forward
    return ChunkCompute(
        forward_s=(body + ends).forward.time_s,
        backward_s=((body + ends).backward + again).time_s,
        forward_attention_s=attention.forward.time_s,
        backward_attention_s=attention.backward.time_s
        + attention.forward.time_s * (layout.recompute != "none"),
        forward_hiding_s=body.forward_products_s,
        backward_hiding_s=(
            body.backward_products_s + body.forward_products_s * (layout.recompute == "full")
            if layers.roofline.tensor_overlap and layout.sequence_parallel
            else body.opening_products_s
        ),
    )


def layers_of(shape: ModelShape, layout: Layout, roofline: Roofline) -> Layers:
    return Layers(shape, roofline, layout.tokens, layout.tp, layout.ep, layout.sequence_parallel)


def training_pipeline(shape: ModelShape, layout: Layout, roofline: Roofline, domain: Ints) -> Pipeline:
    """Return a step's work. `domain` gives each rank's scale-up domain."""
    layers, held = layers_of(shape, layout, roofline), held_chunks(shape, layout)
    stages = [Stage(layers, layout, number, domain) for number in range(layout.pp)]
    return Pipeline(
        chunks=[stages[number % layout.pp].chunk(part) for number, part in enumerate(held)],
        stages=layout.pp,
        micro_batches=layout.micro_batches,
        zero=layout.zero,
        closing=_tied_embeddings(shape, layout),
        updates=[stage.update(held[stage.number :: layout.pp]) for stage in stages],
    )


def _tied_embeddings(shape: ModelShape, layout: Layout) -> Pass:
    """The first and last stages each hold a copy of a tied table, and add up its gradients."""
    if not shape.tied or layout.pp == 1:
        return ()
    pairs = np.stack([layout.ranks_of(0), layout.ranks_of(layout.pp - 1)], axis=1)
    size_bytes = shape.vocabulary * shape.hidden / layout.tp * BF16_BYTES
    work = Collective("all-reduce", pairs, size_bytes, lockstep=True)
    return ((Part("pipeline", "tied embedding all-reduce", work),),)


class Stage:
    """Builds the chunks of one pipeline stage. Equal chunks are one object, and so are planned once."""

    def __init__(self, layers: Layers, layout: Layout, number: int, domain: Ints) -> None:
        self.number, self._layers, self._layout, self._domain = number, layers, layout, domain
        self._shape = layers.shape
        self._chunks: dict[ChunkContents, Chunk] = {}

    def chunk(self, held: ChunkContents) -> Chunk:
        if held not in self._chunks:
            self._chunks[held] = Chunk(*self.passes(held), self._sends[1], self._sends[-1], *self.syncs(held))
        return self._chunks[held]

    def passes(self, held: ChunkContents) -> tuple[Pass, Pass]:
        """Return a chunk's forward and backward pass."""
        compute = chunk_compute(self._layers, self._layout, held)
        return self._forward(held, compute), self._backward(held, compute)

    def syncs(self, held: ChunkContents) -> tuple[Buckets, Buckets]:
        """Return how a chunk's weights are gathered, and its gradients reduced."""
        if not self._layout.zero:
            return Buckets(), self._buckets("all-reduce", held)
        return self._buckets("all-gather", held), self._buckets("reduce-scatter", held)

    def update(self, held: tuple[ChunkContents, ...]) -> Pass:
        layout = self._layout
        owned = sum(part.shard(layout) if layout.zero else part.common + part.expert for part in held)
        return in_turn(computing("optimizer", self._layers.roofline.stream(owned * _UPDATE_BYTES).time_s))

    def _forward(self, held: ChunkContents, compute: ChunkCompute) -> Pass:
        """A block gathers its input and sums its output, in part beside its products if pipelined."""
        ahead = self._layers.roofline.tensor_overlap * self._layout.sequence_parallel
        context, hidden = self._context(held.layers), self._tensor(held, 2 * ahead)
        attention_s, hiding_s = (
            compute.forward_attention_s * bool(context),
            compute.forward_hiding_s * bool(hidden),
        )
        return in_turn(
            computing("forward", compute.forward_s - attention_s - hiding_s),
            computing("forward attention", attention_s) + context,
            computing("forward beside tensor-parallel traffic", hiding_s) + hidden,
            self._tensor(held, 2 * (1 - ahead), ends=held.first + held.last),
            *self._experts(held.sparse),
        )

    def _backward(self, held: ChunkContents, compute: ChunkCompute) -> Pass:
        """As in Megatron-LM, a block's input gradient is summed while its weights' gradients are computed.

        With sequence parallelism that is a reduce-scatter, and the saved input is gathered beside it too;
        the all-gather of the output's gradient is in the way, as the forward pass's transfers are.
        """
        layout, again = self._layout, self._layout.recompute == "full"
        ahead = self._layers.roofline.tensor_overlap * self._layout.sequence_parallel
        in_the_way = 2 * again + layout.sequence_parallel
        context, hidden = self._context(held.layers * (2 + again)), self._tensor(held, 2 + ahead * in_the_way)
        attention_s = compute.backward_attention_s * bool(context)
        hiding_s = compute.backward_hiding_s * bool(hidden)
        ends = held.first + held.last if layout.sequence_parallel else held.last
        return in_turn(
            self._tensor(held, (1 - ahead) * in_the_way, ends=ends),
            computing("backward", compute.backward_s - attention_s - hiding_s),
            computing("backward attention", attention_s) + context,
            computing("backward beside tensor-parallel traffic", hiding_s) + hidden,
            *self._experts(held.sparse * (1 + again)),
        )

    def _tensor(self, held: ChunkContents, halves: float, ends: int = 0) -> Beat:
        """Return `halves` halves of an all-reduce for each block, and one collective for each of `ends`.

        Sequence parallelism runs the halves apart. A reduce-scatter is an all-gather backwards over the same
        duplex links, so both are timed as one repeated all-gather.
        """
        layout = self._layout
        each = halves if layout.sequence_parallel else halves / 2
        blocks = 2 * held.layers * each + ends
        copies = blocks + held.sparse * each * extra_tensor_copies(self._shape.experts, layout.ep)
        repeat = ceil(blocks)
        size_bytes = copies / max(repeat, 1) * layout.tokens * self._shape.hidden * BF16_BYTES
        name = "all-gather" if layout.sequence_parallel else "all-reduce"
        return collective("tensor", name, layout.groups(self.number, "tensor"), size_bytes, repeat)

    def _context(self, repeat: int) -> Beat:
        """Keys and values go round beside attention; backward sends their gradients round as well."""
        layout = self._layout
        size_bytes = layout.micro_batch * layout.seq_len * self._shape.cached_values(layout.tp) * BF16_BYTES
        return collective("context", "all-gather", layout.groups(self.number, "context"), size_bytes, repeat)

    @cached_property
    def _routes(self) -> Routes:
        assert self._shape.experts
        return forwarded_routes(self._shape.experts, self._layout.groups(self.number, "expert"), self._domain)

    def _experts(self, repeat: int) -> list[Beat]:
        layout, shape = self._layout, self._shape
        if not (repeat and layout.ep > 1 and shape.experts):
            return []
        tokens = layout.tokens / layout.tp * busiest_share(shape.experts, layout.ep, layout.tokens)
        return self._routes.beats(tokens, shape.hidden, layout.precision, repeat)

    @cached_property
    def _sends(self) -> dict[int, Pass]:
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

    def _buckets(self, name: str, held: ChunkContents) -> Buckets:
        """One layer goes alone, as nothing hides it. The rest go in buckets that fill the links."""
        layout, count = self._layout, max(held.layers + held.first + held.last, 1)
        one, rest = [], []
        for kind, parameters in (("data", held.common), ("expert data", held.expert)):
            groups, layer_bytes = layout.groups(self.number, kind), parameters * BF16_BYTES / count
            rest_bytes = layer_bytes * (count - 1)
            # From ZeRO 2 on, there is no room to save up several layers.
            full = (
                ceil(rest_bytes / (groups.shape[1] * _BUCKET_BYTES_FOR_A_RANK)) if layout.zero < 2 else count
            )
            repeat = min(full, count - 1)
            one.append(collective("data", name, groups, layer_bytes))
            rest.append(collective("data", name, groups, rest_bytes / max(repeat, 1), repeat))
        return Buckets(in_turn(*one), in_turn(*rest))
