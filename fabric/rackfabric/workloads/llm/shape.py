"""A model's shape, described by the parts of its layers, and the parameters that follow from it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from operator import mul
from typing import NamedTuple

# A layer's "mixer" is the block that lets tokens see each other: full attention, sliding-window attention,
# or a recurrent state. Some layers have none.
FULL, WINDOW, STATE, NO_MIXER = MIXERS = ("full", "window", "state", "none")


class WeightMatrix(NamedTuple):
    """One GPU's shard of a weight matrix. One that is too small for tensor parallelism `is_replicated`."""

    inputs: float
    outputs: float
    is_replicated: bool = False


class BlockCounts(NamedTuple):
    """The number of blocks of each kind in some layers.

    Most layers have two blocks: a mixer (`full`, `windowed` or `state`) and a feed-forward block (`dense`,
    or `moe` for a mixture of experts).
    """

    full: int = 0
    windowed: int = 0
    state: int = 0
    dense: int = 0
    moe: int = 0

    @property
    def attending(self) -> int:
        return self.full + self.windowed

    def total(self, per_block: Iterable[float]) -> float:
        """Add up a quantity over these blocks. `per_block` has its value for one block of each kind."""
        return float(sum(map(mul, self, per_block)))


@dataclass(frozen=True)
class LatentAttention:
    """DeepSeek's multi-head latent attention (MLA), which caches one short vector per token.

    A `query_rank` of 0 means that queries are not compressed.
    """

    query_rank: int
    kv_rank: int
    rope_width: int


@dataclass(frozen=True)
class Indexer:
    """Sparse attention: a few small heads score every token, and attention reads only the `top` ones.

    A `share` of the layers have one, and the others reuse its choice. Its cost is spread over all layers.
    """

    heads: int
    width: int
    top: int
    share: float = 1.0

    @property
    def mean_width(self) -> float:
        return self.width * self.share


@dataclass(frozen=True)
class RecurrentState:
    """Linear attention or a state-space layer, which keeps a key x value matrix for each value head."""

    key_heads: int
    key_width: int
    value_heads: int
    value_width: int

    @property
    def values(self) -> int:
        return self.value_heads * self.key_width * self.value_width


@dataclass(frozen=True)
class Experts:
    """A token picks `per_token` of `count` experts, from within `groups_per_token` of `groups` groups."""

    count: int
    per_token: int
    width: int
    layers: frozenset[int]
    shared_width: int = 0
    groups: int = 1
    groups_per_token: int = 1
    extra_parameters: int = 0  # of a layer: the router's biases, or the shared expert's gate


@dataclass(frozen=True)
class ModelShape:
    """A transformer's dimensions. `hidden`, `feed_forward` and each `_width` count values."""

    name: str
    layers: int
    hidden: int
    vocabulary: int
    heads: int
    kv_heads: int
    key_width: int
    value_width: int
    feed_forward: int
    gated: bool = True  # three feed-forward matrices, not two
    tied: bool = False  # the output layer shares the embedding's weights
    positions: int = 0  # rows of a learned position table; without one, positions are rotary
    dropout: bool = False
    biased_norms: bool = False
    attention_extras: int = 0  # the parameters of a layer's biases and per-head norms
    feed_forward_extras: int = 0
    window: int | None = None
    latent: LatentAttention | None = None
    experts: Experts | None = None
    stored_precision: str = "bf16"
    fp4_block: int | None = None  # the FP4 weights that share a scale, if the checkpoint tells
    unknown_quantization: bool = False
    # A pattern that repeats over the layers. If empty, every layer has attention, within `window` if any.
    mixers: tuple[str, ...] = ()
    mixer_only: frozenset[int] = frozenset()  # layers with no feed-forward block
    gated_attention: bool = False  # a gate for the output comes with each query
    state: RecurrentState | None = None
    indexer: Indexer | None = None
    narrow_experts_only: bool = False  # the checkpoint keeps all other weights in BF16

    def __hash__(self) -> int:
        # Shapes are keys of much-used caches, and hashing every field is slow.
        return hash((self.name, self.layers, self.hidden))

    def blocks_among(self, layers: range) -> BlockCounts:
        pattern = self.mixers or (WINDOW if self.window else FULL,)
        mixers = [pattern[layer % len(pattern)] for layer in layers]
        feed_forward = set(layers) - self.mixer_only
        moe = len(feed_forward & self.experts.layers) if self.experts else 0
        return BlockCounts(
            mixers.count(FULL), mixers.count(WINDOW), mixers.count(STATE), len(feed_forward) - moe, moe
        )

    @cached_property
    def blocks(self) -> BlockCounts:
        return self.blocks_among(range(self.layers))

    def kv_heads_on(self, tp: int) -> float:
        """Return one GPU's key/value heads; with more GPUs than heads, each keeps a copy of one."""
        return max(self.kv_heads / tp, 1)

    def attention_matrices(self, tp: int = 1) -> list[WeightMatrix]:
        """Return attention's weights on one of `tp` GPUs, the output projection last."""
        heads, hidden = self.heads / tp, self.hidden
        queries = heads * (self.key_width + self.gated_attention * self.value_width)
        output = WeightMatrix(heads * self.value_width, hidden)
        if self.latent is None:
            keys_and_values = self.kv_heads_on(tp) * (self.key_width + self.value_width)
            return [WeightMatrix(hidden, queries + keys_and_values), output]
        latent, index = self.latent, self.indexer or Indexer(0, 0, 0)
        compressed: float = latent.query_rank + latent.kv_rank + latent.rope_width
        compressed += index.share * (index.width + index.heads)
        return [
            WeightMatrix(hidden, compressed, is_replicated=True),
            WeightMatrix(latent.query_rank or hidden, queries + index.heads * index.mean_width / tp),
            WeightMatrix(latent.kv_rank, heads * (self.key_width - latent.rope_width + self.value_width)),
            output,
        ]

    def state_matrices(self, tp: int = 1) -> list[WeightMatrix]:
        """Return the projections to queries, keys, values and their gates, then the output projection."""
        if (state := self.state) is None:
            return []
        values = state.value_heads * state.value_width / tp
        keys = max(state.key_heads / tp, 1) * state.key_width
        return [
            WeightMatrix(self.hidden, 2 * (keys + values + state.value_heads / tp)),
            WeightMatrix(values, self.hidden),
        ]

    def feed_forward_matrices(self, width: int, tp: int = 1) -> list[WeightMatrix]:
        """Return the up and down projections of a feed-forward block or an expert."""
        up_width = 2 * width if self.gated else width
        return [WeightMatrix(self.hidden, up_width / tp), WeightMatrix(width / tp, self.hidden)]

    def cached_values(self, tp: int = 1) -> float:
        """Return how many KV cache values one of `tp` GPUs holds per token and attending layer."""
        if self.latent is not None:  # Every head needs the whole latent vector, so it is not split.
            return (
                self.latent.kv_rank
                + self.latent.rope_width
                + (self.indexer.mean_width if self.indexer else 0)
            )
        return self.kv_heads_on(tp) * (self.key_width + self.value_width)

    def expert_parameters(self, tp: int = 1) -> float:
        """Return one GPU's part of one routed expert."""
        return _size(self.feed_forward_matrices(self.experts.width, tp)) if self.experts else 0.0

    def block_parameters(self, blocks: BlockCounts, tp: int = 1) -> float:
        """Return one GPU's part of some blocks, each with its norm, but without the routed experts."""
        attention = _size(self.attention_matrices(tp)) + self.attention_extras
        dense = _size(self.feed_forward_matrices(self.feed_forward, tp)) + self.feed_forward_extras
        moe = 0.0
        if experts := self.experts:
            shared = _size(self.feed_forward_matrices(experts.shared_width, tp))
            moe = self.hidden * experts.count + experts.extra_parameters + shared
        each = (attention, attention, _size(self.state_matrices(tp)), dense, moe)
        return blocks.total(each) + sum(blocks) * self._norm_parameters

    def end_parameters(self, first: bool, last: bool, tp: int = 1) -> float:
        """Return a GPU's parameters outside the layers: embeddings if `first`, output head if `last`."""
        tables = 1 if first and last and self.tied else first + last
        positions = self.positions * self.hidden if first else 0
        final_norm = self._norm_parameters if last else 0
        return tables * self.vocabulary * self.hidden / tp + positions + final_norm

    @property
    def _norm_parameters(self) -> int:
        return 2 * self.hidden if self.biased_norms else self.hidden

    def _parameters_with(self, experts: int) -> int:
        routed = self.blocks.moe * experts * self.expert_parameters()
        return round(self.block_parameters(self.blocks) + routed + self.end_parameters(True, True))

    @cached_property
    def parameters(self) -> int:
        return self._parameters_with(self.experts.count if self.experts else 0)

    @property
    def active_parameters(self) -> int:
        """The parameters that one token uses, with both embedding tables."""
        return self._parameters_with(self.experts.per_token if self.experts else 0)

    def spans(self, tokens: float) -> tuple[float, float]:
        """Return how many tokens a sequence's last token attends to: in a full layer, and in a window."""
        return min(tokens, self.indexer.top if self.indexer else tokens), min(tokens, self.window or tokens)

    def training_flops(self, sequence: int) -> float:
        """Return the model FLOPs per token, as Megatron-LM counts: attention only below the causal mask."""
        looked_up = (self.positions + (0 if self.tied else self.vocabulary)) * self.hidden
        mean_spans = (span - span**2 / (2 * sequence) for span in self.spans(sequence))
        scores = self.heads * (self.key_width + self.value_width) * self.blocks.total(mean_spans)
        return 6.0 * (self.active_parameters - looked_up + scores)


def _size(matrices: list[WeightMatrix]) -> float:
    return sum(matrix.inputs * matrix.outputs for matrix in matrices)
