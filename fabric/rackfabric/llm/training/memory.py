"""What a training layout keeps in one GPU's memory."""

from dataclasses import astuple, dataclass
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from rackfabric.llm.roofline import BF16_BYTES
from rackfabric.llm.shape import ModelShape
from rackfabric.llm.training.layout import Layout, split_layers
from rackfabric.llm.training.pipeline import stage_order

_OPTIMIZER_BYTES = 12  # Adam: an FP32 copy of the weight and two moments
_SCORE_BYTES = 5  # the softmax, its dropout mask, and what dropout leaves
_LOGIT_BYTES = 6  # in BF16, and in FP32 for the loss


@dataclass(frozen=True)
class Memory:
    """The bytes on one GPU at the peak of a step."""

    weights: float
    gradients: float
    optimizer: float
    activations: float

    @property
    def total(self) -> float:
        return float(sum(astuple(self)))


class ChunkContents(NamedTuple):
    """A chunk on one GPU: its layers, how many have experts, and its parameters before any ZeRO sharding."""

    layers: int
    sparse: int
    first: bool
    last: bool
    common: float
    expert: float

    def shard(self, layout: Layout) -> float:
        """Return the parameters that this GPU owns when state is sharded over the GPUs that hold a copy."""
        return (self.common + self.expert * layout.ep) / (layout.dp * layout.cp)


@cache
def _chunks(shape: ModelShape, chunks: int, tp: int, ep: int) -> tuple[ChunkContents, ...]:
    dense, mixed = shape.layer_parameters(False, tp), shape.layer_parameters(True, tp)
    experts = shape.experts.count // ep * shape.expert_parameters(tp) if shape.experts else 0.0
    held = []
    for number, layers in enumerate(split_layers(shape.layers, chunks)):
        sparse, first, last = shape.sparse_among(layers), number == 0, number == chunks - 1
        common = (len(layers) - sparse) * dense + sparse * mixed + shape.end_parameters(first, last, tp)
        held.append(ChunkContents(len(layers), sparse, first, last, common, sparse * experts))
    return tuple(held)


def chunk_contents(shape: ModelShape, layout: Layout) -> tuple[ChunkContents, ...]:
    """Return every chunk, in the model's order."""
    return _chunks(shape, layout.pp * layout.interleave, layout.tp, layout.ep)


def layer_activation_bytes(shape: ModelShape, layout: Layout, sparse: bool, scores: bool) -> float:
    """Return what a layer keeps of a micro-batch for its backward pass, with its `scores` or without.

    For GPT-2's layer this is the 34 + 5 x heads x sequence / hidden bytes for each hidden value of
    Korthikanti et al., arXiv 2205.05198.
    """
    tp, heads = layout.tp, shape.heads / layout.tp
    between = shape.hidden * (4 + shape.dropout) / (tp if layout.sequence_parallel else 1)
    attention = (heads + shape.kv_heads_on(tp)) * (shape.key_width + shape.value_width)
    width, routed = shape.feed_forward, 0
    if sparse and shape.experts:
        width = shape.experts.per_token * shape.experts.width + shape.experts.shared_width
        routed = 2 * shape.experts.per_token * shape.hidden
    values = between + attention + ((2 + shape.gated) * width + routed) / tp
    return layout.tokens * (BF16_BYTES * values + scores * _SCORE_BYTES * heads * layout.seq_len)


def _activation_bytes(shape: ModelShape, layout: Layout, stage: int, fused_attention: bool) -> float:
    chunks = chunk_contents(shape, layout)
    scores = not fused_attention and layout.recompute == "none"
    dense, mixed = (layer_activation_bytes(shape, layout, sparse, scores) for sparse in (False, True))
    being_worked_on = layer_activation_bytes(shape, layout, shape.experts is not None, not fused_attention)
    if layout.recompute == "full":
        dense = mixed = (
            layout.tokens * shape.hidden * BF16_BYTES / (layout.tp if layout.sequence_parallel else 1)
        )
    else:
        being_worked_on -= mixed
    logits = layout.tokens * shape.vocabulary / layout.tp * _LOGIT_BYTES
    kept = [(c.layers - c.sparse) * dense + c.sparse * mixed + c.last * logits for c in chunks]
    # The schedule repeats, so its first rounds hold the peak.
    passes = stage_order(stage, layout.pp, layout.interleave, layout.micro_batches, most_rounds=5)
    return being_worked_on + max(accumulate(-kept[t.chunk] if t.backward else kept[t.chunk] for t in passes))


def stage_memory(shape: ModelShape, layout: Layout, stage: int, fused_attention: bool) -> Memory:
    """Return the memory of a GPU of one stage. ZeRO shards the optimizer, then gradients, then weights."""
    chunks = chunk_contents(shape, layout)[stage :: layout.pp]
    whole, shard = sum(c.common + c.expert for c in chunks), sum(c.shard(layout) for c in chunks)
    two_layers = 2 * whole / max(sum(c.layers for c in chunks), 2)  # one in use and one in transfer
    sharded = min(shard + two_layers, whole)
    return Memory(
        weights=BF16_BYTES * (sharded if layout.zero >= 3 else whole),
        gradients=BF16_BYTES * (sharded if layout.zero >= 2 else whole),
        optimizer=_OPTIMIZER_BYTES * (shard if layout.zero >= 1 else whole),
        activations=_activation_bytes(shape, layout, stage, fused_attention),
    )


def peak_memory(shape: ModelShape, layout: Layout, fused_attention: bool) -> Memory:
    """Return the memory of the fullest GPU."""
    chunks = chunk_contents(shape, layout)
    # Of stages with the same chunks, the first has the most micro-batches under way.
    distinct = {chunks[stage :: layout.pp]: stage for stage in reversed(range(layout.pp))}
    stages = (stage_memory(shape, layout, stage, fused_attention) for stage in distinct.values())
    return max(stages, key=lambda memory: memory.total)


def least_state_bytes(shape: ModelShape, gpus: int) -> float:
    """Return a GPU's weights, gradients and optimizer state if nothing were held twice."""
    return shape.parameters * (2 * BF16_BYTES + _OPTIMIZER_BYTES) / gpus
