"""The kernels of a transformer's layers on one GPU, and what they cost."""

from dataclasses import dataclass
from functools import cached_property
from operator import add

from rackfabric.jobs.tasks import KernelTime
from rackfabric.llm.experts import busiest_share
from rackfabric.llm.roofline import BF16_BYTES, BYTES_OF, Roofline
from rackfabric.llm.shape import Experts, Matrix, ModelShape

# Bytes moved for each attention score that is kept in memory: by two products, softmax and dropout.
_SCORE_BYTES_FORWARD, _SCORE_BYTES_BACKWARD = 13, 19
# Bytes moved for each logit by a cross-entropy in FP32: convert, shift, exponentiate, sum, divide.
_LOGIT_BYTES_FORWARD, _LOGIT_BYTES_BACKWARD = 26, 14


NO_TIME = KernelTime()


@dataclass(frozen=True)
class LayerTime:
    """The time of some layers' kernels in each direction.

    The `products` are the parts that tensor-parallel transfers can run beside: all matrix products, and
    as `opening_products` the backward ones of each block's matrices but the last.
    """

    forward: KernelTime = NO_TIME
    backward: KernelTime = NO_TIME
    forward_products: KernelTime = NO_TIME
    backward_products: KernelTime = NO_TIME
    opening_products: KernelTime = NO_TIME

    def __add__(self, other: "LayerTime") -> "LayerTime":
        return LayerTime(*map(add, vars(self).values(), vars(other).values()))

    def __rmul__(self, times: float) -> "LayerTime":
        return LayerTime(*(times * value for value in vars(self).values()))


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

    def _product(self, matrix: Matrix, rows: float, copies: float = 1, wide: bool = False) -> LayerTime:
        matmul, (inputs, outputs, _) = self.roofline.matmul, matrix
        backward = matmul(rows, outputs, inputs, copies, wide) + matmul(inputs, rows, outputs, copies, wide)
        product = LayerTime(matmul(rows, inputs, outputs, copies, wide), backward)
        if wide or self.roofline.precision == "bf16":
            return product
        cast_bytes = copies * rows * (BF16_BYTES + BYTES_OF[self.roofline.precision])
        stream = self.roofline.stream
        return product + LayerTime(
            stream(cast_bytes * inputs, kernels=0), stream(cast_bytes * outputs, kernels=0)
        )

    def _block(self, matrices: list[Matrix], rows: float, copies: float = 1) -> LayerTime:
        products = [self._product(m, self.own_tokens if m.whole else rows, copies) for m in matrices]
        block = sum(products, LayerTime())
        opening = block.backward - products[-1].backward
        return LayerTime(block.forward, block.backward, block.forward, block.backward, opening)

    def _streamed(self, values: float, kernels: int) -> LayerTime:
        """Element-wise kernels move about twice as much backward: the gradient and the saved input."""
        stream = self.roofline.stream
        return LayerTime(stream(BF16_BYTES * values, kernels), stream(2 * BF16_BYTES * values, kernels))

    def _feed_forward(self, width: int, rows: float, copies: float = 1) -> LayerTime:
        up, down = self.shape.feed_forward_matrices(width, self.tp)
        return self._block([up, down], rows, copies) + self._streamed(
            copies * rows * (up.outputs + down.inputs), 1
        )

    @cached_property
    def _around_attention(self) -> LayerTime:
        """The projections, the rotary embedding, and a layer's two norms and two residual sums."""
        shape = self.shape
        between = self._streamed(self.own_tokens * shape.hidden * (10 + shape.dropout), 4)
        kernels = self._block(shape.attention_matrices(self.tp), self.tokens) + between
        if shape.positions:
            return kernels
        turned = shape.latent.rope_width if shape.latent else shape.key_width
        heads = shape.heads / self.tp + shape.kv_heads_on(self.tp)
        return kernels + self._streamed(2 * self.tokens * heads * turned, 1)

    def _mixture(self, experts: Experts) -> LayerTime:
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
    def _dense_layer(self) -> LayerTime:
        return self._around_attention + self._feed_forward(self.shape.feed_forward, self.tokens)

    @cached_property
    def _sparse_layer(self) -> LayerTime:
        return (
            self._around_attention + self._mixture(self.shape.experts) if self.shape.experts else LayerTime()
        )

    def body(self, layers: int, sparse: int) -> LayerTime:
        """Return `layers` layers, `sparse` of them with experts, without the attention between tokens."""
        return (layers - sparse) * self._dense_layer + sparse * self._sparse_layer

    def attention(self, sequence: int) -> LayerTime:
        """Return one layer's attention among tokens that belong to sequences of this length."""
        shape, roofline = self.shape, self.roofline
        queries, width = self.tokens * shape.heads / self.tp, shape.key_width + shape.value_width
        if not roofline.fused_attention:
            scores = queries * sequence
            return LayerTime(
                roofline.unfused_attention(2 * scores * width, scores * _SCORE_BYTES_FORWARD),
                roofline.unfused_attention(4 * scores * width, scores * _SCORE_BYTES_BACKWARD),
            )
        span = shape.span(sequence)
        flops = 2 * queries * width * span * (1 - span / sequence / 2)  # masked blocks are skipped
        moved_bytes = (queries + self.tokens * shape.kv_heads_on(self.tp)) * width * BF16_BYTES
        # Backward has four products, and works the scores out again with a fifth.
        return LayerTime(
            roofline.attention(flops, moved_bytes), roofline.attention(2.5 * flops, 2 * moved_bytes)
        )

    def cached_attention(self, context: int, value_bytes: float) -> KernelTime:
        """Return one layer's attention when each token is the next of its own cached sequence."""
        shape, cached = self.shape, self.tokens * self.shape.span(context)
        width = shape.key_width + shape.value_width
        if shape.latent:  # the heads work on the latent vector itself, so that it is never expanded
            width = 2 * shape.latent.kv_rank + shape.latent.rope_width
        flops = 2 * cached * shape.heads / self.tp * width
        return self.roofline.cached_attention(flops, cached * shape.cached_values(self.tp) * value_bytes)

    def embedding(self) -> LayerTime:
        return self._streamed(2 * self.tokens * self.shape.hidden, 1)

    def logits(self, tokens: float) -> LayerTime:
        return self._product(Matrix(self.shape.hidden, self.shape.vocabulary / self.tp), tokens, wide=True)

    def loss(self) -> LayerTime:
        logits, stream = self.tokens * self.shape.vocabulary / self.tp, self.roofline.stream
        return LayerTime(stream(logits * _LOGIT_BYTES_FORWARD, 5), stream(logits * _LOGIT_BYTES_BACKWARD, 2))
