"""What a training layout keeps in one GPU's memory."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from rackfabric.base.arrays import Floats, Ints
from rackfabric.workloads.llm.layers import ACTIVATIONS, FEED_FORWARD, NORMS, PROJECTIONS
from rackfabric.workloads.llm.roofline import BF16_BYTES, Roofline
from rackfabric.workloads.llm.shape import BlockCounts, ModelShape
from rackfabric.workloads.training.layout import TrainLayout, gathers_every_pass, split_layers
from rackfabric.workloads.training.pipeline import stage_order

_OPTIMIZER_BYTES = 12  # Adam: an FP32 copy of the weight and two moments
_SCORE_BYTES = 5  # the softmax, its dropout mask, and the dropout's output
_LOGIT_BYTES = 6  # in BF16, and in FP32 for the loss
_ROUNDS_TO_PEAK = 5  # The schedule repeats, so memory peaks within its first rounds.


@dataclass(frozen=True)
class Memory:
    """The bytes on one GPU at the peak of a step."""

    weights: float
    gradients: float
    optimizer: float
    activations: float

    @property
    def total(self) -> float:
        return float(self.weights + self.gradients + self.optimizer + self.activations)


class ChunkContents(NamedTuple):
    """What one GPU holds of a chunk of layers. The parameters are counted before ZeRO shards them."""

    layers: int
    blocks: BlockCounts
    has_embedding: bool
    has_output_layer: bool
    dense_parameters: float  # all but those of the routed experts
    expert_parameters: float

    @property
    def parameters(self) -> float:
        return self.dense_parameters + self.expert_parameters

    @property
    def end_layers(self) -> int:
        """How many of the embedding and the output layer the chunk has."""
        return self.has_embedding + self.has_output_layer

    def sharded_parameters(self, layout: TrainLayout) -> float:
        """Return the parameters that this GPU owns when state is sharded."""
        return self.dense_parameters / layout.shards + self.expert_parameters / layout.expert_shards


@cache
def _chunks(shape: ModelShape, count: int, tp: int, ep: int, etp: int) -> tuple[ChunkContents, ...]:
    per_moe_block = shape.experts.count // ep * shape.expert_parameters(etp) if shape.experts else 0.0
    chunks = []
    for number, (layers, blocks) in enumerate(_layers_and_blocks(shape, count)):
        first, last = number == 0, number == count - 1
        dense = _block_parameters(shape, blocks, tp) + shape.end_parameters(first, last, tp)
        chunks.append(ChunkContents(layers, blocks, first, last, dense, blocks.moe * per_moe_block))
    return tuple(chunks)


_block_parameters = cache(ModelShape.block_parameters)


@cache
def _layers_and_blocks(shape: ModelShape, chunks: int) -> list[tuple[int, BlockCounts]]:
    return [(len(layers), shape.blocks_among(layers)) for layers in split_layers(shape.layers, chunks)]


def chunk_contents(shape: ModelShape, layout: TrainLayout) -> tuple[ChunkContents, ...]:
    """Return every chunk, in the model's order."""
    return _chunks(shape, layout.pp * layout.interleave, layout.tp, layout.ep, layout.etp)


def whole_model(shape: ModelShape, layout: TrainLayout) -> ChunkContents:
    """Return the model as one chunk, as if the layout had no pipeline."""
    return _chunks(shape, 1, layout.tp, layout.ep, layout.etp)[0]


def checkpoint_bytes(parameters: int) -> float:
    """Return the size of the BF16 weights and of Adam's state. MLPerf Storage's sizes are the same."""
    return (BF16_BYTES + _OPTIMIZER_BYTES) * parameters


def gradient_bytes(layout: TrainLayout) -> float:
    return 4.0 if layout.gradient_precision == "fp32" else BF16_BYTES


def gathered_bytes(layout: TrainLayout) -> float:
    """FP8 has one scale for a whole matrix, so its weights can be cast before they are gathered."""
    return 1.0 if layout.precision == layout.gather_precision == "fp8" else BF16_BYTES


def _block_activation_bytes(
    shape: ModelShape, layout: TrainLayout, keeps_scores: bool, recomputed: Collection[str] = ()
) -> list[float]:
    """Return what a block of each kind keeps of a micro-batch, if some modules are `recomputed`.

    For GPT-2's layer with its attention scores, this is the 34 + 5 x heads x sequence / hidden bytes for each
    hidden value of Korthikanti et al., arXiv 2205.05198. A product's input has the product's precision.
    """
    tp, heads = layout.tp, shape.heads / layout.tp
    input_bytes = BF16_BYTES if layout.precision == "bf16" else 1.0
    normed_bytes = 0 if NORMS in recomputed else input_bytes
    activated_bytes = 0 if ACTIVATIONS in recomputed else input_bytes
    dropout_mask_bytes = 1 if shape.dropout else 0

    block_input = shape.hidden * (BF16_BYTES + normed_bytes + dropout_mask_bytes)
    if layout.sequence_parallel:
        block_input /= tp
    projected = state = 0.0
    if PROJECTIONS not in recomputed:
        projected = heads * shape.key_width + shape.kv_heads_on(tp) * (shape.key_width + shape.value_width)
        state = BF16_BYTES * shape.state_matrices(tp)[0].outputs if shape.state else 0.0
    attention = BF16_BYTES * (projected + heads * shape.value_width)
    if keeps_scores:
        attention += _SCORE_BYTES * heads * layout.seq_len
    dense = moe = 0.0
    if FEED_FORWARD not in recomputed:
        per_width = (BF16_BYTES * (2 if shape.gated else 1) + activated_bytes) / tp
        dense = per_width * shape.feed_forward
        if experts := shape.experts:
            moe = per_width * (experts.per_token * experts.width + experts.shared_width)
            moe += input_bytes * experts.per_token * shape.hidden / tp  # the dispatched tokens
    return [layout.tokens * (block_input + inside) for inside in (attention, attention, state, dense, moe)]


def kept_bytes(shape: ModelShape, layout: TrainLayout, fused_attention: bool) -> list[float]:
    """Return what a block of each kind keeps in a layer that is neither recomputed whole nor offloaded."""
    keeps_scores = not fused_attention and layout.recompute == "none"
    return _block_activation_bytes(shape, layout, keeps_scores, layout.recompute_modules)


def _activation_bytes(shape: ModelShape, layout: TrainLayout, fused_attention: bool) -> tuple[Floats, float]:
    """Return what each chunk keeps of a micro-batch, and the further bytes of the layer that is running."""
    recomputed_share = layout.recomputed_share(shape)
    kept_share = max(1 - recomputed_share - layout.offloaded_share(shape), 0)
    per_block = kept_bytes(shape, layout, fused_attention)
    layer_input = layout.tokens * shape.hidden * BF16_BYTES / (layout.tp if layout.sequence_parallel else 1)
    logits = layout.tokens * shape.vocabulary / layout.tp * _LOGIT_BYTES
    chunks = chunk_contents(shape, layout)
    kept = {
        chunk: kept_share * chunk.blocks.total(per_block)
        + recomputed_share * chunk.layers * layer_input
        + (logits if chunk.has_output_layer else 0)
        for chunk in set(chunks)
    }
    layer = BlockCounts(full=1, moe=1) if shape.experts else BlockCounts(full=1, dense=1)
    running = layer.total(_block_activation_bytes(shape, layout, keeps_scores=not fused_attention))
    if kept_share == 1:
        running -= layer.total(per_block)
    return np.array([kept[chunk] for chunk in chunks]), running


@lru_cache(4096)
def _first_passes(stage: int, stages: int, interleave: int, micro_batches: int) -> tuple[Ints, Ints]:
    """Return the chunk of each of a stage's first passes, and +1 if it keeps activations or else -1."""
    passes = stage_order(stage, stages, interleave, micro_batches, _ROUNDS_TO_PEAK)
    return np.array([one.chunk for one in passes]), np.array([-1 if one.backward else 1 for one in passes])


def peak_memory(shape: ModelShape, layout: TrainLayout, roofline: Roofline) -> Memory:
    """Return the memory of the fullest GPU. ZeRO shards the optimizer, then gradients, then weights."""
    chunk_bytes, running_bytes = _activation_bytes(shape, layout, roofline.fused_attention)
    shards, expert_shards, micro_batches = layout.shards, layout.expert_shards, layout.micro_batches

    def memory_of(stage: int, layers: int, dense: float, expert: float) -> Memory:
        parameters, owned = dense + expert, dense / shards + expert / expert_shards
        # Sharded weights or gradients are whole for two layers: one in use, and one in transfer.
        two_layers = 2 * parameters / max(layers, 2)
        sharded = min(owned + two_layers, parameters)
        chunk_of_pass, sign = _first_passes(stage, layout.pp, layout.interleave, micro_batches)
        return Memory(
            weights=BF16_BYTES * (sharded if layout.gathers_every_pass else parameters),
            gradients=gradient_bytes(layout) * (sharded if layout.zero >= 2 else parameters),
            optimizer=_OPTIMIZER_BYTES * (owned if layout.zero >= 1 else parameters),
            activations=running_bytes + float((sign * chunk_bytes[chunk_of_pass]).cumsum().max()),
        )

    stages = _distinct_stages(shape, layout.pp, layout.interleave, layout.tp, layout.ep, layout.etp)
    return max((memory_of(*stage) for stage in stages), key=lambda memory: memory.total)


@cache
def _distinct_stages(
    shape: ModelShape, pp: int, interleave: int, tp: int, ep: int, etp: int
) -> list[tuple[int, int, float, float]]:
    """Return each stage that may be the fullest, with its layers, and its dense and expert parameters."""
    all_chunks = _chunks(shape, pp * interleave, tp, ep, etp)
    # Among stages with equal chunks, the first has the most micro-batches under way.
    first_stages = {all_chunks[stage::pp]: stage for stage in reversed(range(pp))}
    return [
        (
            stage,
            sum(chunk.layers for chunk in chunks),
            sum(chunk.dense_parameters for chunk in chunks),
            sum(chunk.expert_parameters for chunk in chunks),
        )
        for chunks, stage in first_stages.items()
    ]


def fits_in_hbm(shape: ModelShape, layout: TrainLayout, roofline: Roofline) -> bool:
    return peak_memory(shape, layout, roofline).total <= roofline.hbm_bytes


def least_state_bytes(shape: ModelShape, group: TrainLayout, zero: int, pp: Ints, gpus: Ints) -> Floats:
    """Return the mean GPU's weights, gradients and optimizer state, for several pipelines of a group."""
    whole, owned = whole_model(shape, group).parameters / pp, shape.parameters / gpus
    return (
        BF16_BYTES * np.where(gathers_every_pass(zero, group.reshard, pp), owned, whole)
        + gradient_bytes(group) * (owned if zero >= 2 else whole)
        + _OPTIMIZER_BYTES * (owned if zero >= 1 else whole)
    )
