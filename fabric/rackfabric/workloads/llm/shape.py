"""A model's shape, described by the parts of its layers, and the parameters that follow from it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from operator import mul
from typing import NamedTuple

# What mixes the tokens in a layer: attention to all, attention within a window, a recurrent state, or
# nothing.
FULL, WINDOW, STATE, NO_MIXER = MIXERS = ("full", "window", "state", "none")


class Matrix(NamedTuple):
    """One GPU's shard of a weight matrix. It is `whole` if too narrow for tensor parallelism to split."""

    inputs: float
    outputs: float
    whole: bool = False

    @property
    def size(self) -> float:
        return self.inputs * self.outputs


class Blocks(NamedTuple):
    """How many blocks of each kind some layers have. Most are a mixer and a feed-forward block."""

    full: int = 0
    windowed: int = 0
    state: int = 0
    dense: int = 0
    sparse: int = 0

    @property
    def attending(self) -> int:
        return self.full + self.windowed

    def times(self, each: Iterable[float]) -> float:
        """Return the sum over these blocks of a figure, given for one block of each kind."""
        return float(sum(map(mul, self, each)))


@dataclass(frozen=True)
class Latent:
    """DeepSeek's multi-head latent attention (MLA), which caches one short vector per token.

    A `query_rank` of 0 means that queries are not compressed.
    """

    query_rank: int
    kv_rank: int
    rope_width: int


@dataclass(frozen=True)
class Indexer:
    """Sparse attention: a few narrow heads score every token, and attention reads only the `top` ones."""

    heads: int
    width: int
    top: int


@dataclass(frozen=True)
class State:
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
    """What `read_model` returns. `name`, `parameters` and `active_parameters` are public."""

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
    tied: bool = False
    positions: int = 0  # rows of a learned position table; without one, positions are rotary
    dropout: bool = False
    biased_norms: bool = False
    attention_extras: int = 0  # biases and small norms, of a layer
    feed_forward_extras: int = 0
    window: int | None = None
    latent: Latent | None = None
    experts: Experts | None = None
    stored_precision: str = "bf16"
    unknown_quantization: bool = False
    mixers: tuple[
        str, ...
    ] = ()  # a pattern that repeats; if empty, all attend, within `window` if there is one
    mixer_only: frozenset[int] = frozenset()  # layers with no feed-forward block
    gated_attention: bool = False  # a gate for the output comes with each query
    state: State | None = None
    indexer: Indexer | None = None
    narrow_experts_only: bool = False  # the checkpoint keeps all other weights in BF16

    def __hash__(self) -> int:
        return hash((self.name, self.layers, self.hidden))  # Shapes key hot caches, and all fields take long.

    def blocks_among(self, layers: range) -> Blocks:
        pattern = self.mixers or (WINDOW if self.window else FULL,)
        mixers = [pattern[layer % len(pattern)] for layer in layers]
        fed = set(layers) - self.mixer_only
        sparse = len(fed & self.experts.layers) if self.experts else 0
        return Blocks(
            mixers.count(FULL), mixers.count(WINDOW), mixers.count(STATE), len(fed) - sparse, sparse
        )

    @cached_property
    def blocks(self) -> Blocks:
        return self.blocks_among(range(self.layers))

    def kv_heads_on(self, tp: int) -> float:
        """Return one GPU's key/value heads; with more GPUs than heads, each keeps a copy of one."""
        return max(self.kv_heads / tp, 1)

    def attention_matrices(self, tp: int = 1) -> list[Matrix]:
        """Return attention's weights on one of `tp` GPUs, the output projection last."""
        heads, hidden = self.heads / tp, self.hidden
        queries = heads * (self.key_width + self.gated_attention * self.value_width)
        output = Matrix(heads * self.value_width, hidden)
        if self.latent is None:
            keys_and_values = self.kv_heads_on(tp) * (self.key_width + self.value_width)
            return [Matrix(hidden, queries + keys_and_values), output]
        latent, index = self.latent, self.indexer or Indexer(0, 0, 0)
        compressed = latent.query_rank + latent.kv_rank + latent.rope_width + index.width + index.heads
        return [
            Matrix(hidden, compressed, whole=True),
            Matrix(latent.query_rank or hidden, queries + index.heads * index.width / tp),
            Matrix(latent.kv_rank, heads * (self.key_width - latent.rope_width + self.value_width)),
            output,
        ]

    def state_matrices(self, tp: int = 1) -> list[Matrix]:
        """Return the projections to queries, keys, values and their gates, and the one back."""
        if (state := self.state) is None:
            return []
        values = state.value_heads * state.value_width / tp
        keys = max(state.key_heads / tp, 1) * state.key_width
        return [
            Matrix(self.hidden, 2 * (keys + values + state.value_heads / tp)),
            Matrix(values, self.hidden),
        ]

    def feed_forward_matrices(self, width: int, tp: int = 1) -> list[Matrix]:
        """Return the up and down projections of a feed-forward block or an expert."""
        up_width = 2 * width if self.gated else width
        return [Matrix(self.hidden, up_width / tp), Matrix(width / tp, self.hidden)]

    def cached_values(self, tp: int = 1) -> float:
        """Return how many KV cache values one of `tp` GPUs holds per token and attending layer."""
        if self.latent is not None:  # Every head needs all of it.
            return self.latent.kv_rank + self.latent.rope_width + (self.indexer.width if self.indexer else 0)
        return self.kv_heads_on(tp) * (self.key_width + self.value_width)

    def expert_parameters(self, tp: int = 1) -> float:
        """Return one GPU's part of one routed expert."""
        return _size(self.feed_forward_matrices(self.experts.width, tp)) if self.experts else 0.0

    def block_parameters(self, blocks: Blocks, tp: int = 1) -> float:
        """Return one GPU's part of some blocks, each with its norm, but without the routed experts."""
        attention = _size(self.attention_matrices(tp)) + self.attention_extras
        dense = _size(self.feed_forward_matrices(self.feed_forward, tp)) + self.feed_forward_extras
        sparse = 0.0
        if experts := self.experts:
            shared = _size(self.feed_forward_matrices(experts.shared_width, tp))
            sparse = self.hidden * experts.count + experts.extra_parameters + shared
        each = (attention, attention, _size(self.state_matrices(tp)), dense, sparse)
        return blocks.times(each) + sum(blocks) * self._norm_parameters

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
        routed = self.blocks.sparse * experts * self.expert_parameters()
        return round(self.block_parameters(self.blocks) + routed + self.end_parameters(True, True))

    @property
    def parameters(self) -> int:
        return self._parameters_with(self.experts.count if self.experts else 0)

    @property
    def active_parameters(self) -> int:
        """The parameters that one token uses, with both embedding tables."""
        return self._parameters_with(self.experts.per_token if self.experts else 0)

    def spans(self, tokens: float) -> tuple[float, float]:
        """Return how many of a sequence's tokens its last attends to, in a full layer and in a window."""
        return min(tokens, self.indexer.top if self.indexer else tokens), min(tokens, self.window or tokens)

    def training_flops(self, sequence: int) -> float:
        """Return the model FLOPs per token: 6 per weight multiplied, plus attention without a causal mask."""
        looked_up = (self.positions + (0 if self.tied else self.vocabulary)) * self.hidden
        scores = self.heads * (self.key_width + self.value_width) * self.blocks.times(self.spans(sequence))
        return 6.0 * (self.active_parameters - looked_up + scores)


def _size(matrices: list[Matrix]) -> float:
    return sum(matrix.size for matrix in matrices)
