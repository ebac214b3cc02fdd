"""Turn a model and a layout into the passes and transfers of inference."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rackfabric.arrays import Ints
from rackfabric.jobs.tasks import Exchange, KernelTime
from rackfabric.llm import experts
from rackfabric.llm.layers import Layers
from rackfabric.llm.passes import Pass, Together, collective, computing, in_turn, moving
from rackfabric.llm.roofline import BF16_BYTES, BYTES_OF, Roofline
from rackfabric.llm.shape import ModelShape
from rackfabric.traffic import Pairs


@dataclass(frozen=True)
class ServeLayout:
    """`tp` GPUs make a replica, which decodes `batch` sequences; `ep` replicas share one set of experts.

    With `overlap`, the tokens go in two halves, so that one half's transfers run beside the other's compute.
    """

    tp: int
    ep: int
    batch: int
    context: int
    precision: str
    cache_precision: str
    overlap: bool

    @property
    def group(self) -> int:
        """The GPUs that work in step."""
        return self.tp * self.ep


def weight_bytes(shape: ModelShape, layout: ServeLayout) -> float:
    """Return the weights on a GPU. Where `ep` does not divide the experts, spare places hold copies."""
    sparse, tp = shape.sparse_among(range(shape.layers)), layout.tp
    held = -(-shape.experts.count // layout.ep) if shape.experts else 0
    in_layers = (shape.layers - sparse) * shape.layer_parameters(False, tp) + sparse * (
        shape.layer_parameters(True, tp) + held * shape.expert_parameters(tp)
    )
    return in_layers * BYTES_OF[layout.precision] + shape.end_parameters(True, True, tp) * BF16_BYTES


def sequence_cache_bytes(shape: ModelShape, layout: ServeLayout) -> float:
    """Return one sequence's KV cache on each GPU of its replica."""
    values = shape.span(layout.context) * shape.layers * shape.cached_values(layout.tp)
    return values * BYTES_OF[layout.cache_precision]


def most_sequences(shape: ModelShape, layout: ServeLayout, hbm_bytes: float) -> int:
    """Return the largest batch whose cache fits beside the weights."""
    return int(max(hbm_bytes - weight_bytes(shape, layout), 0) // sequence_cache_bytes(shape, layout))


@dataclass(frozen=True, eq=False)
class Servers:
    """Ranks, in whole groups, that prefill or decode in step. `domain` gives every rank's of the job."""

    shape: ModelShape
    layout: ServeLayout
    roofline: Roofline
    ranks: Ints
    domain: Ints

    @property
    def replicas(self) -> Ints:
        """A row of ranks for each replica."""
        return self.ranks.reshape(-1, self.layout.tp)

    @cached_property
    def _expert_groups(self) -> Ints:
        tp, ep = self.layout.tp, self.layout.ep
        return self.ranks.reshape(-1, ep, tp).swapaxes(1, 2).reshape(-1, ep)

    @cached_property
    def _direct_routes(self) -> experts.Routes | None:
        if not self.shape.experts or self.layout.ep == 1:
            return None
        return experts.direct_routes(self.shape.experts, self._expert_groups)

    def _halves(self, tokens: int) -> int:
        return 2 if self.layout.overlap and tokens > 1 and self.layout.group > 1 else 1

    def _layers(self, tokens: int) -> Layers:
        return Layers(
            self.shape, self.roofline, tokens / self._halves(tokens), self.layout.tp, self.layout.ep
        )

    def _kernels(self, layers: Layers, attention: KernelTime, outputs: float) -> KernelTime:
        count = self.shape.layers
        body = layers.body(count, self.shape.sparse_among(range(count)))
        return (layers.embedding() + body + layers.logits(outputs)).forward + count * attention

    def _decode_time(self, batch: int) -> KernelTime:
        """Return the kernels that give each of a replica's sequences one more token."""
        layers, layout = self._layers(batch), self.layout
        attention = layers.cached_attention(layout.context, BYTES_OF[layout.cache_precision])
        return self._halves(batch) * self._kernels(layers, attention, layers.tokens)

    def decode(self, batch: int) -> Pass:
        return self._pass("decode", batch, self._decode_time(batch), self._direct_routes)

    def prefill(self) -> Pass:
        """Return the pass in which every replica takes in one prompt."""
        tokens, routes = self.layout.context, None
        layers = self._layers(tokens)
        time = self._halves(tokens) * self._kernels(layers, layers.attention(tokens).forward, 1)
        if self.shape.experts and self.layout.ep > 1:
            routes = experts.forwarded_routes(self.shape.experts, self._expert_groups, self.domain)
        return self._pass("prefill", tokens, time, routes)

    def transfers(self, tokens: float, routes: experts.Routes | None, times: int = 1) -> Pass:
        """Return all layers' transfers for so many tokens of a replica, `times` over."""
        shape, layout = self.shape, self.layout
        sparse, sums = shape.sparse_among(range(shape.layers)), 2 * shape.layers + 1  # and the embedding
        copies = 1 + sparse * experts.extra_tensor_copies(shape.experts, layout.ep) / sums
        size_bytes = copies * tokens * shape.hidden * BF16_BYTES
        operations: list[Together] = [
            collective("tensor", "all-reduce", self.replicas, size_bytes, sums * times)
        ]
        if routes and shape.experts:
            sent = tokens / layout.tp * experts.busiest_share(shape.experts, layout.ep, tokens)
            operations += routes.operations(sent, shape.hidden, layout.precision, sparse * times)
        return in_turn(*operations)

    def _pass(self, name: str, tokens: int, time: KernelTime, routes: experts.Routes | None) -> Pass:
        halves = self._halves(tokens)
        return (computing(name, time), *self.transfers(tokens / halves, routes, halves))

    def overlaps(self, tokens: int) -> bool:
        return self._halves(tokens) > 1


def cache_transfer(prefill: Servers, decode: Servers) -> Pass:
    """Return the hand-over in which every prefill replica sends a prompt's cache to a decode replica."""
    senders, receivers = prefill.replicas, decode.replicas
    twins = receivers[np.arange(len(senders)) * len(receivers) // len(senders)]
    work = Exchange(
        Pairs.of(senders, twins, 1.0), sequence_cache_bytes(decode.shape, decode.layout), lockstep=True
    )
    return in_turn(moving("cache", "KV cache transfer", [work]))
