"""The kernels of a transformer's layers on one GPU, and what they cost."""

from dataclasses import dataclass
from functools import cached_property, partial
from operator import add

from rackfabric.jobs.tasks import KernelTime
from rackfabric.workloads.llm.experts import busiest_load_ratio, gating_of, unpicked_share
from rackfabric.workloads.llm.roofline import BF16_BYTES, Roofline
from rackfabric.workloads.llm.shape import BlockCounts, Experts, ModelShape, WeightMatrix
from rackfabric.workloads.options import MODULES

# Bytes moved for each attention score that is kept in memory: by two products, softmax and dropout.
_SCORE_BYTES_FORWARD, _SCORE_BYTES_BACKWARD = 13, 19
# Bytes moved for each logit by a cross-entropy in FP32: convert, shift, exponentiate, sum, divide.
_LOGIT_BYTES_FORWARD, _LOGIT_BYTES_BACKWARD = 26, 14
STATE_BYTES = 4  # A recurrent state is kept in FP32.
NORMS, ACTIVATIONS, PROJECTIONS, FEED_FORWARD = MODULES

NO_TIME = KernelTime()


@dataclass
class LayerTime:
    """The time of some layers' kernels in each direction.

    The other three fields are the parts that tensor-parallel transfers can overlap: all matrix products in
    each direction, and the backward products of the input projections, which are all but a block's last.
    """

    forward: KernelTime = NO_TIME
    backward: KernelTime = NO_TIME
    forward_products: KernelTime = NO_TIME
    backward_products: KernelTime = NO_TIME
    backward_input_products: KernelTime = NO_TIME

    def __add__(self, other: "LayerTime") -> "LayerTime":
        return LayerTime(*map(add, vars(self).values(), vars(other).values()))

    def __rmul__(self, times: float) -> "LayerTime":
        return LayerTime(*[times * value for value in vars(self).values()]) if times else LayerTime()


@dataclass(frozen=True, eq=False)
class LayerKernels:
    """The work of one GPU when its `tp` GPUs take `tokens` tokens through a model together.

    The experts are divided into `ep` parts, and each expert is split over `expert_tp` GPUs, by default `tp`.
    `mean_token_ratio` is the mean number of tokens of the replicas that share the experts, over `tokens`.
    """

    shape: ModelShape
    roofline: Roofline
    tokens: float
    tp: int = 1
    ep: int = 1
    sequence_parallel: bool = False
    expert_tp: int = 0
    skew: float = 0.0
    mean_token_ratio: float = 1.0
    narrow_experts_only: bool = False
    routing_s: float = 0.0  # how long an MoE block waits for the host in each pass

    @property
    def local_tokens(self) -> float:
        """The tokens that this GPU handles between blocks."""
        return self.tokens / self.tp if self.sequence_parallel else self.tokens

    @property
    def busiest_load_ratio(self) -> float:
        """The tokens that the busiest experts' GPU gets, over the mean."""
        if not (experts := self.shape.experts):
            return 1.0
        return busiest_load_ratio(gating_of(experts, self.skew), self.ep, self._tokens_for_experts)

    @property
    def _tokens_for_experts(self) -> float:
        return self.tokens * self.mean_token_ratio * (self.expert_tp or self.tp) / self.tp

    def _product(
        self, matrix: WeightMatrix, rows: float, experts: float = 0, in_bf16: bool = False
    ) -> LayerTime:
        """Return the product with one matrix, or with one matrix of each of a number of `experts`."""
        (inputs, outputs, _), copies = matrix, experts or 1
        in_bf16 = in_bf16 or (self.narrow_experts_only and not experts)
        matmul = partial(self.roofline.matmul, copies=copies, in_bf16=in_bf16)
        product = LayerTime(
            matmul(rows, inputs, outputs), matmul(rows, outputs, inputs) + matmul(inputs, rows, outputs)
        )
        precision = self.roofline.precision
        if in_bf16 or precision == "bf16":
            return product
        # MXFP8 scales blocks along one direction, so it writes a second copy for the other.
        written = 2 if precision == "mxfp8" else 1
        cast_bytes = copies * rows * (BF16_BYTES + self.roofline.input_bytes * written)
        elementwise = self.roofline.elementwise
        return product + LayerTime(
            elementwise(cast_bytes * inputs, kernels=0), elementwise(cast_bytes * outputs, kernels=0)
        )

    def _block(self, matrices: list[WeightMatrix], rows: float, experts: float = 0) -> LayerTime:
        products = [
            self._product(matrix, self.local_tokens if matrix.is_replicated else rows, experts)
            for matrix in matrices
        ]
        block = sum(products, LayerTime())
        input_products = block.backward - products[-1].backward
        return LayerTime(block.forward, block.backward, block.forward, block.backward, input_products)

    def _elementwise(self, values: float, kernels: int) -> LayerTime:
        """Element-wise kernels move about twice as much backward: the gradient and the saved input."""
        elementwise = self.roofline.elementwise
        return LayerTime(
            elementwise(BF16_BYTES * values, kernels), elementwise(2 * BF16_BYTES * values, kernels)
        )

    def _feed_forward(self, width: int, rows: float, experts: float = 0) -> tuple[LayerTime, LayerTime]:
        """Return the products, and the activation function between them."""
        tp = self.expert_tp if experts and self.expert_tp else self.tp
        up, down = self.shape.feed_forward_matrices(width, tp)
        values = (experts or 1) * rows * (up.outputs + down.inputs)
        return self._block([up, down], rows, experts), self._elementwise(values, 1)

    @cached_property
    def _norm_and_residual(self) -> LayerTime:
        """The norm before a block and the residual sum after it. A dropout mask is half a BF16 value."""
        values = 5.5 if self.shape.dropout else 5
        return self._elementwise(self.local_tokens * self.shape.hidden * values, 2)

    @cached_property
    def _attention_projections(self) -> LayerTime:
        """The projections and the rotary embedding."""
        shape = self.shape
        kernels = self._block(shape.attention_matrices(self.tp), self.tokens)
        if shape.positions:
            return kernels
        rotated = shape.latent.rope_width if shape.latent else shape.key_width
        heads = shape.heads / self.tp + shape.kv_heads_on(self.tp)
        return kernels + self._elementwise(2 * self.tokens * heads * rotated, 1)

    @cached_property
    def _state_projections(self) -> LayerTime:
        """The projections, the short convolution and the gated norm."""
        if not (matrices := self.shape.state_matrices(self.tp)):
            return LayerTime()
        values = 2 * self.tokens * matrices[0].outputs
        return self._block(matrices, self.tokens) + self._elementwise(values, 2)

    @cached_property
    def _dense(self) -> tuple[LayerTime, LayerTime]:
        return self._feed_forward(self.shape.feed_forward, self.tokens)

    @cached_property
    def _moe(self) -> tuple[LayerTime, LayerTime]:
        return self._moe_block(self.shape.experts) if self.shape.experts else (LayerTime(), LayerTime())

    def _moe_block(self, experts: Experts) -> tuple[LayerTime, LayerTime]:
        """Return an MoE block's products and activation function, on the GPU whose experts are busiest.

        An expert that no token picks is not read.
        """
        hidden, held = self.shape.hidden, -(-experts.count // self.ep)
        rows = self._tokens_for_experts * experts.per_token * self.busiest_load_ratio
        missed = unpicked_share(gating_of(experts, self.skew), held, rows)
        picked = max(held * (1 - missed), min(rows, 1))
        products, activation = self._feed_forward(experts.width, rows / picked, picked)
        products += self._product(WeightMatrix(hidden, experts.count), self.local_tokens, in_bf16=True)
        sorted_values = rows / (self.expert_tp or self.tp) + self.tokens / self.tp
        products += self._elementwise(2 * sorted_values * hidden, 3)  # top-k, sorting and the weighted sum
        products += LayerTime(KernelTime(launch_s=self.routing_s), KernelTime(launch_s=self.routing_s))
        if not experts.shared_width:
            return products, activation
        shared = self._feed_forward(experts.shared_width, self.tokens)
        return products + shared[0], activation + shared[1]

    def module(self, name: str, blocks: BlockCounts) -> LayerTime:
        """Return the kernels of one of `MODULES` in some blocks, without the attention between tokens."""
        if name == NORMS:
            return sum(blocks) * self._norm_and_residual
        if name == PROJECTIONS:
            return blocks.attending * self._attention_projections + blocks.state * self._state_projections
        part = 1 if name == ACTIVATIONS else 0
        return blocks.dense * self._dense[part] + blocks.moe * self._moe[part]

    def body(self, blocks: BlockCounts) -> LayerTime:
        """Return some blocks, without the attention between tokens."""
        return sum((self.module(name, blocks) for name in MODULES), LayerTime())

    def attention(self, sequence: float, blocks: BlockCounts, done: float = 0.0) -> LayerTime:
        """Return the attention over sequences of this length, whose first `done` tokens are cached."""
        shape, roofline, times = self.shape, self.roofline, LayerTime()
        queries, width = self.tokens * shape.heads / self.tp, shape.key_width + shape.value_width
        moved_bytes = (queries + self.tokens * shape.kv_heads_on(self.tp)) * width * BF16_BYTES
        for count, span in zip(blocks, shape.spans(sequence), strict=False):
            if count and not roofline.fused_attention:
                scores = queries * sequence
                times += count * LayerTime(
                    roofline.unfused_attention(2 * scores * width, scores * _SCORE_BYTES_FORWARD),
                    roofline.unfused_attention(4 * scores * width, scores * _SCORE_BYTES_BACKWARD),
                )
            elif count:  # Masked blocks are skipped.
                mean_span = span - max(span - done, 0) ** 2 / (2 * (sequence - done))
                flops = 2 * queries * width * mean_span + self._indexing_flops((sequence + done) / 2)
                times += count * self._fused(flops, moved_bytes)
        if shape.state and blocks.state:  # Each token updates the state and reads it, in chunks.
            values = self.tokens * shape.state.value_heads * shape.state.value_width / self.tp
            times += blocks.state * self._fused(8 * values * shape.state.key_width, 4 * values * BF16_BYTES)
        return times

    def _fused(self, flops: float, moved_bytes: float) -> LayerTime:
        """Forward has two products. Backward has four, and a fifth that recomputes the scores."""
        attention = self.roofline.attention
        return LayerTime(attention(flops, moved_bytes), attention(2.5 * flops, 2 * moved_bytes))

    def _indexing_flops(self, context: float) -> float:
        index = self.shape.indexer
        return 2 * self.tokens * index.heads * index.mean_width * context / self.tp if index else 0.0

    def cached_attention(self, context: float, value_bytes: float, queries: int = 1) -> KernelTime:
        """Return all layers' attention in a decode step. A sequence has one query, and one for each draft."""
        shape, blocks, time = self.shape, self.shape.blocks, NO_TIME
        width, index_width = (
            shape.key_width + shape.value_width,
            shape.indexer.mean_width if shape.indexer else 0,
        )
        if shape.latent:  # the heads work on the latent vector itself, so that it is never expanded
            width = 2 * shape.latent.kv_rank + shape.latent.rope_width
        for count, span in zip(blocks, shape.spans(context), strict=False):
            if count:
                flops = 2 * self.tokens * span * shape.heads / self.tp * width + self._indexing_flops(context)
                values = span * (shape.cached_values(self.tp) - index_width) + context * index_width
                time += count * self.roofline.cached_attention(
                    queries * flops, self.tokens * values * value_bytes
                )
        if shape.state:
            values = self.tokens * shape.state.values / self.tp
            time += blocks.state * self.roofline.cached_attention(
                8 * queries * values, 2 * values * STATE_BYTES
            )
        return time

    def embedding(self) -> LayerTime:
        return self._elementwise(2 * self.tokens * self.shape.hidden, 1)

    def logits(self, tokens: float) -> LayerTime:
        return self._product(
            WeightMatrix(self.shape.hidden, self.shape.vocabulary / self.tp), tokens, in_bf16=True
        )

    def loss(self) -> LayerTime:
        logits, elementwise = self.tokens * self.shape.vocabulary / self.tp, self.roofline.elementwise
        return LayerTime(
            elementwise(logits * _LOGIT_BYTES_FORWARD, 5), elementwise(logits * _LOGIT_BYTES_BACKWARD, 2)
        )
