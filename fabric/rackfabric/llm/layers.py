"""The kernels of a transformer's layers on one GPU, and what they cost."""

from dataclasses import dataclass
from functools import cached_property
from operator import add

from rackfabric.llm.experts import busiest_share
from rackfabric.llm.roofline import BF16_BYTES, BYTES_OF, Cost, Roofline
from rackfabric.llm.shape import Experts, Matrix, ModelShape

# Bytes moved for each attention score that is kept in memory: by two products, softmax and dropout.
_SCORE_BYTES_FORWARD, _SCORE_BYTES_BACKWARD = 13, 19
# Bytes moved for each logit by a cross-entropy in FP32: convert, shift, exponentiate, sum, divide.
_LOGIT_BYTES_FORWARD, _LOGIT_BYTES_BACKWARD = 26, 14


_FREE = Cost()


@dataclass(frozen=True)
class Kernels:
    """Some kernels' cost in each direction, and the parts that tensor-parallel transfers can run beside.

    Those are the blocks' matrix products, and of them the backward ones of the matrices that open a block.
    """

    forward: Cost = _FREE
    backward: Cost = _FREE
    forward_products_s: float = 0.0
    backward_products_s: float = 0.0
    opening_products_s: float = 0.0

    def __add__(self, other: "Kernels") -> "Kernels":
        return Kernels(*map(add, vars(self).values(), vars(other).values()))

    def __rmul__(self, times: float) -> "Kernels":
        return Kernels(*(times * value for value in vars(self).values()))


@dataclass(frozen=True, eq=False)
class Layers:
    """The work of one GPU when its `tp` GPUs take `tokens` tokens through a model together."""

    shape: ModelShape
    roofline: Roofline
    tokens: float
    tp: int = 1
    ep: int = 1
    sequence_parallel: bool = False

    @property
    def own_tokens(self) -> float:
        """The tokens that this GPU handles between blocks."""
        return self.tokens / self.tp if self.sequence_parallel else self.tokens

    def _product(self, matrix: Matrix, rows: float, copies: float = 1, wide: bool = False) -> Kernels:
        matmul, (inputs, outputs, _) = self.roofline.matmul, matrix
        backward = matmul(rows, outputs, inputs, copies, wide) + matmul(inputs, rows, outputs, copies, wide)
        product = Kernels(matmul(rows, inputs, outputs, copies, wide), backward)
        if wide or self.roofline.precision == "bf16":
            return product
        cast_bytes = copies * rows * (BF16_BYTES + BYTES_OF[self.roofline.precision])
        stream = self.roofline.stream
        return product + Kernels(
            stream(cast_bytes * inputs, kernels=0), stream(cast_bytes * outputs, kernels=0)
        )

    def _block(self, matrices: list[Matrix], rows: float, copies: float = 1) -> Kernels:
        products = [self._product(m, self.own_tokens if m.whole else rows, copies) for m in matrices]
        block = sum(products, Kernels())
        forward_s, backward_s = block.forward.time_s, block.backward.time_s
        opening_s = backward_s - products[-1].backward.time_s
        return Kernels(block.forward, block.backward, forward_s, backward_s, opening_s)

    def _streamed(self, values: float, kernels: int) -> Kernels:
        """Element-wise kernels move about twice as much backward: the gradient and the saved input."""
        stream = self.roofline.stream
        return Kernels(stream(BF16_BYTES * values, kernels), stream(2 * BF16_BYTES * values, kernels))

    def _feed_forward(self, width: int, rows: float, copies: float = 1) -> Kernels:
        up, down = self.shape.feed_forward_matrices(width, self.tp)
        return self._block([up, down], rows, copies) + self._streamed(
            copies * rows * (up.outputs + down.inputs), 1
        )

    @cached_property
    def _around_attention(self) -> Kernels:
        """The projections, the rotary embedding, and a layer's two norms and two residual sums."""
        shape = self.shape
        between = self._streamed(self.own_tokens * shape.hidden * (10 + shape.dropout), 4)
        kernels = self._block(shape.attention_matrices(self.tp), self.tokens) + between
        if shape.positions:
            return kernels
        turned = shape.latent.rope_width if shape.latent else shape.key_width
        heads = shape.heads / self.tp + shape.kv_heads_on(self.tp)
        return kernels + self._streamed(2 * self.tokens * heads * turned, 1)

    def _mixture(self, experts: Experts) -> Kernels:
        """Every GPU waits for the busiest, and an expert that no token picks is not read."""
        hidden, held = self.shape.hidden, -(-experts.count // self.ep)
        rows = self.tokens * experts.per_token * busiest_share(experts, self.ep, self.tokens)
        picked = max(held * (1 - (1 - 1 / held) ** rows), 1)
        kernels = (
            self._product(Matrix(hidden, experts.count), self.own_tokens, wide=True)
            + self._streamed(2 * (rows + self.tokens) * hidden / self.tp, 3)  # choose, sort and sum
            + self._feed_forward(experts.width, rows / picked, picked)
        )
        return (
            kernels + self._feed_forward(experts.shared_width, self.tokens)
            if experts.shared_width
            else kernels
        )

    @cached_property
    def _dense_layer(self) -> Kernels:
        return self._around_attention + self._feed_forward(self.shape.feed_forward, self.tokens)

    @cached_property
    def _sparse_layer(self) -> Kernels:
        return self._around_attention + self._mixture(self.shape.experts) if self.shape.experts else Kernels()

    def body(self, layers: int, sparse: int) -> Kernels:
        """Return `layers` layers, `sparse` of them with experts, without the attention between tokens."""
        return (layers - sparse) * self._dense_layer + sparse * self._sparse_layer

    def attention(self, sequence: int) -> Kernels:
        """Return one layer's attention among tokens that belong to sequences of this length."""
        shape, roofline = self.shape, self.roofline
        queries, width = self.tokens * shape.heads / self.tp, shape.key_width + shape.value_width
        if not roofline.fused_attention:
            scores = queries * sequence
            return Kernels(
                roofline.unfused_attention(2 * scores * width, scores * _SCORE_BYTES_FORWARD),
                roofline.unfused_attention(4 * scores * width, scores * _SCORE_BYTES_BACKWARD),
            )
        span = shape.span(sequence)
        flops = 2 * queries * width * span * (1 - span / sequence / 2)  # masked blocks are skipped
        moved_bytes = (queries + self.tokens * shape.kv_heads_on(self.tp)) * width * BF16_BYTES
        # Backward has four products, and works the scores out again with a fifth.
        return Kernels(
            roofline.attention(flops, moved_bytes), roofline.attention(2.5 * flops, 2 * moved_bytes)
        )

    def cached_attention(self, context: int, value_bytes: float) -> Cost:
        """Return one layer's attention when each token is the next of its own cached sequence."""
        shape, cached = self.shape, self.tokens * self.shape.span(context)
        width = shape.key_width + shape.value_width
        if shape.latent:  # the heads work on the latent vector itself, so that it is never expanded
            width = 2 * shape.latent.kv_rank + shape.latent.rope_width
        flops = 2 * cached * shape.heads / self.tp * width
        return self.roofline.cached_attention(flops, cached * shape.cached_values(self.tp) * value_bytes)

    def embedding(self) -> Kernels:
        return self._streamed(2 * self.tokens * self.shape.hidden, 1)

    def logits(self, tokens: float) -> Kernels:
        return self._product(Matrix(self.shape.hidden, self.shape.vocabulary / self.tp), tokens, wide=True)

    def loss(self) -> Kernels:
        logits, stream = self.tokens * self.shape.vocabulary / self.tp, self.roofline.stream
        return Kernels(stream(logits * _LOGIT_BYTES_FORWARD, 5), stream(logits * _LOGIT_BYTES_BACKWARD, 2))
