"""A transformer's shape, and the parameters that follow from it."""

from dataclasses import dataclass
from typing import NamedTuple


class Matrix(NamedTuple):
    """One GPU's shard of a weight matrix. It is `whole` if too narrow for tensor parallelism to split."""

    inputs: float
    outputs: float
    whole: bool = False

    @property
    def size(self) -> float:
        return self.inputs * self.outputs


@dataclass(frozen=True)
class Latent:
    """DeepSeek's multi-head latent attention (MLA), which caches one short vector per token.

    A `query_rank` of 0 means that queries are not compressed.
    """

    query_rank: int
    kv_rank: int
    rope_width: int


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

    def is_sparse(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers

    def sparse_among(self, layers: range) -> int:
        return sum(map(self.is_sparse, layers))

    def kv_heads_on(self, tp: int) -> float:
        """Return one GPU's key/value heads; with more GPUs than heads, each keeps a copy of one."""
        return max(self.kv_heads / tp, 1)

    def attention_matrices(self, tp: int = 1) -> list[Matrix]:
        """Return attention's weights on one of `tp` GPUs, the output projection last."""
        heads, hidden = self.heads / tp, self.hidden
        queries, output = heads * self.key_width, Matrix(heads * self.value_width, hidden)
        if self.latent is None:
            keys_and_values = self.kv_heads_on(tp) * (self.key_width + self.value_width)
            return [Matrix(hidden, queries + keys_and_values), output]
        latent = self.latent
        return [
            Matrix(hidden, latent.query_rank + latent.kv_rank + latent.rope_width, whole=True),
            Matrix(latent.query_rank or hidden, queries),
            Matrix(latent.kv_rank, heads * (self.key_width - latent.rope_width + self.value_width)),
            output,
        ]

    def feed_forward_matrices(self, width: int, tp: int = 1) -> list[Matrix]:
        """Return the up and down projections of a feed-forward block or an expert."""
        up_width = 2 * width if self.gated else width
        return [Matrix(self.hidden, up_width / tp), Matrix(width / tp, self.hidden)]

    def cached_values(self, tp: int = 1) -> float:
        """Return how many KV cache values one of `tp` GPUs holds per token and layer."""
        if self.latent is not None:
            return self.latent.kv_rank + self.latent.rope_width  # every head needs all of it
        return self.kv_heads_on(tp) * (self.key_width + self.value_width)

    def expert_parameters(self, tp: int = 1) -> float:
        """Return one GPU's part of one routed expert."""
        return _size(self.feed_forward_matrices(self.experts.width, tp)) if self.experts else 0.0

    def layer_parameters(self, sparse: bool, tp: int = 1) -> float:
        """Return one GPU's part of a layer, routed experts aside."""
        common = _size(self.attention_matrices(tp)) + self.attention_extras + 2 * self._norm_parameters
        if not (sparse and self.experts):
            dense = _size(self.feed_forward_matrices(self.feed_forward, tp))
            return common + dense + self.feed_forward_extras
        router = self.hidden * self.experts.count + self.experts.extra_parameters
        return common + router + _size(self.feed_forward_matrices(self.experts.shared_width, tp))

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
        sparse = len(self.experts.layers) if self.experts else 0
        return (
            (self.layers - sparse) * round(self.layer_parameters(False))
            + sparse * round(self.layer_parameters(True) + experts * self.expert_parameters())
            + round(self.end_parameters(True, True))
        )

    @property
    def parameters(self) -> int:
        return self._parameters_with(self.experts.count if self.experts else 0)

    @property
    def active_parameters(self) -> int:
        """The parameters that one token uses, with both embedding tables."""
        return self._parameters_with(self.experts.per_token if self.experts else 0)

    def span(self, tokens: int) -> int:
        """Return how many of a sequence's tokens its last one attends to."""
        return min(tokens, self.window or tokens)

    def training_flops(self, sequence: int) -> float:
        """Return the model FLOPs per token: 6 per weight multiplied, plus attention without a causal mask."""
        looked_up = (self.positions + (0 if self.tied else self.vocabulary)) * self.hidden
        scores = self.layers * self.heads * (self.key_width + self.value_width) * self.span(sequence)
        return 6.0 * (self.active_parameters - looked_up + scores)


def _size(matrices: list[Matrix]) -> float:
    return sum(matrix.size for matrix in matrices)
