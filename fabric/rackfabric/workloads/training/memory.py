"""What a training layout keeps in one GPU's memory."""

from collections.abc import Collection
from dataclasses import astuple, dataclass
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from rackfabric.workloads.llm.layers import ACTIVATIONS, FEED_FORWARD, NORMS, PROJECTIONS
from rackfabric.workloads.llm.roofline import BF16_BYTES, BYTES_OF
from rackfabric.workloads.llm.shape import Blocks, ModelShape
from rackfabric.workloads.training.layout import Layout, split_layers
from rackfabric.workloads.training.pipeline import stage_order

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
    """A chunk on one GPU: its layers, their blocks, and its parameters before any ZeRO sharding."""

    layers: int
    blocks: Blocks
    first: bool
    last: bool
    common: float
    expert: float

    def shard(self, layout: Layout) -> float:
        """Return the parameters that this GPU owns when state is sharded."""
        return self.common / layout.shards(False) + self.expert / layout.shards(True)


@cache
def _chunks(shape: ModelShape, chunks: int, tp: int, ep: int, etp: int) -> tuple[ChunkContents, ...]:
    experts = shape.experts.count // ep * shape.expert_parameters(etp) if shape.experts else 0.0
    held = []
    for number, layers in enumerate(split_layers(shape.layers, chunks)):
        blocks, first, last = shape.blocks_among(layers), number == 0, number == chunks - 1
        common = shape.block_parameters(blocks, tp) + shape.end_parameters(first, last, tp)
        held.append(ChunkContents(len(layers), blocks, first, last, common, blocks.sparse * experts))
    return tuple(held)


def chunk_contents(shape: ModelShape, layout: Layout) -> tuple[ChunkContents, ...]:
    """Return every chunk, in the model's order."""
    return _chunks(shape, layout.pp * layout.interleave, layout.tp, layout.ep, layout.etp)


def gradient_bytes(layout: Layout) -> float:
    return 4.0 if layout.gradient_precision == "fp32" else BF16_BYTES


def block_activation_bytes(
    shape: ModelShape, layout: Layout, scores: bool, without: Collection[str] = ()
) -> list[float]:
    """Return what a block of each kind keeps of a micro-batch, `without` the modules that are recomputed.

    For GPT-2's layer, with its `scores`, this is the 34 + 5 x heads x sequence / hidden bytes for each hidden
    value of Korthikanti et al., arXiv 2205.05198. A product's input is kept in the product's precision.
    """
    tp, heads, narrow = (
        layout.tp,
        shape.heads / layout.tp,
        min(BF16_BYTES, max(BYTES_OF[layout.precision], 1)),
    )
    entry = shape.hidden * (BF16_BYTES + narrow * (NORMS not in without) + shape.dropout)
    entry /= tp if layout.sequence_parallel else 1
    projected = heads * shape.key_width + shape.kv_heads_on(tp) * (shape.key_width + shape.value_width)
    attention = BF16_BYTES * (projected * (PROJECTIONS not in without) + heads * shape.value_width)
    attention += scores * _SCORE_BYTES * heads * layout.seq_len
    state = sum(BF16_BYTES * m.outputs * (PROJECTIONS not in without) for m in shape.state_matrices(tp)[:1])
    inner = (BF16_BYTES * (1 + shape.gated) + narrow * (ACTIVATIONS not in without)) / tp
    dense, sparse = inner * shape.feed_forward, 0.0
    if experts := shape.experts:
        sparse = inner * (experts.per_token * experts.width + experts.shared_width)
        sparse += narrow * experts.per_token * shape.hidden / tp  # the tokens as the experts get them
    fed = FEED_FORWARD not in without
    return [layout.tokens * (entry + own) for own in (attention, attention, state, dense * fed, sparse * fed)]


def kept_bytes(shape: ModelShape, layout: Layout, fused_attention: bool) -> list[float]:
    """Return what a block of each kind keeps in a layer that is neither recomputed whole nor offloaded."""
    return block_activation_bytes(
        shape, layout, not fused_attention and layout.recompute == "none", layout.modules
    )


def _activation_bytes(shape: ModelShape, layout: Layout, stage: int, fused_attention: bool) -> float:
    again = layout.recomputed_share(shape)
    whole = max(1 - again - layout.share_of_stage(layout.offload_layers, shape), 0)
    each = kept_bytes(shape, layout, fused_attention)
    an_input = layout.tokens * shape.hidden * BF16_BYTES / (layout.tp if layout.sequence_parallel else 1)
    a_layer = Blocks(full=1, sparse=1) if shape.experts else Blocks(full=1, dense=1)
    being_worked_on = a_layer.times(block_activation_bytes(shape, layout, not fused_attention))
    being_worked_on -= a_layer.times(each) if whole == 1 else 0.0
    logits = layout.tokens * shape.vocabulary / layout.tp * _LOGIT_BYTES
    chunks = chunk_contents(shape, layout)
    kept = {
        c: whole * c.blocks.times(each) + again * c.layers * an_input + c.last * logits for c in set(chunks)
    }
    sizes = [kept[chunk] for chunk in chunks]
    # The schedule repeats, so its first rounds hold the peak.
    passes = stage_order(stage, layout.pp, layout.interleave, layout.micro_batches, most_rounds=5)
    return being_worked_on + max(
        accumulate(-sizes[t.chunk] if t.backward else sizes[t.chunk] for t in passes)
    )


def stage_memory(shape: ModelShape, layout: Layout, stage: int, fused_attention: bool) -> Memory:
    """Return the memory of a GPU of one stage. ZeRO shards the optimizer, then gradients, then weights."""
    chunks = chunk_contents(shape, layout)[stage :: layout.pp]
    whole, shard = sum(c.common + c.expert for c in chunks), sum(c.shard(layout) for c in chunks)
    two_layers = 2 * whole / max(sum(c.layers for c in chunks), 2)  # one in use and one in transfer
    sharded = min(shard + two_layers, whole)
    return Memory(
        weights=BF16_BYTES * (sharded if layout.gathers_every_pass else whole),
        gradients=gradient_bytes(layout) * (sharded if layout.zero >= 2 else whole),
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
