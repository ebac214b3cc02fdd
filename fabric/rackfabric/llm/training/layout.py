"""How a training job is cut over GPUs, and the checks that the cuts divide."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from rackfabric.arrays import Ints
from rackfabric.errors import InputError
from rackfabric.llm.shape import ModelShape


@dataclass(frozen=True)
class Layout:
    """Ranks are numbered with tensor parallelism fastest, then context, expert, data and pipeline.

    Data parallelism is what the others leave of `gpus`, and expert parallelism is carved out of it.
    """

    gpus: int
    seq_len: int
    global_batch: int
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    micro_batch: int = 1
    interleave: int = 1
    recompute: str = "none"
    zero: int = 1
    precision: str = "bf16"
    sequence_parallel: bool = True
    extrapolate: bool = True

    @property
    def dp(self) -> int:
        return self.gpus // (self.tp * self.pp * self.cp)

    @property
    def micro_batches(self) -> int:
        return self.global_batch // (self.dp * self.micro_batch)

    @property
    def tokens(self) -> float:
        """The tokens of a micro-batch that one tensor-parallel group holds."""
        return self.micro_batch * self.seq_len / self.cp

    @property
    def group_sizes(self) -> tuple[int, ...]:
        """The runs of consecutive ranks that hold whole tensor, context and expert groups, and stages."""
        return self.tp, self.tp * self.cp, self.tp * self.cp * self.ep, self.gpus // self.pp

    @cached_property
    def _ranks(self) -> Ints:
        return np.arange(self.gpus).reshape(self.pp, self.dp // self.ep, self.ep, self.cp, self.tp)

    def ranks_of(self, stage: int) -> Ints:
        return np.ravel(self._ranks[stage : stage + 1])

    def groups(self, stage: int, kind: str) -> Ints:
        """Return a row of ranks for each of a stage's groups of this kind."""
        axes = _AXES[kind]
        ranks: Ints = np.moveaxis(self._ranks[stage], axes, range(-len(axes), 0))
        return ranks.reshape(-1, int(np.prod(ranks.shape[-len(axes) :])))


# Context-parallel ranks hold the same weights, so gradients are summed over them too.
_AXES = {"tensor": (3,), "context": (2,), "expert": (1,), "data": (0, 1, 2), "expert data": (0, 2)}


def split_layers(layers: int, chunks: int) -> list[range]:
    """Return each chunk's layers. If they do not divide, the ends, which hold the embeddings, get fewer."""
    sizes = [-(-layers // chunks)] * chunks
    for chunk in [chunks - 1, 0, *range(chunks - 2, 0, -1)][: sum(sizes) - layers]:
        sizes[chunk] -= 1
    return [range(*edges) for edges in pairwise(accumulate(sizes, initial=0))]


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, int(number**0.5) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def tensor_sizes(shape: ModelShape) -> list[int]:
    """Return the numbers of GPUs over which the attention heads split evenly."""
    return [tp for tp in divisors(shape.heads) if shape.kv_heads % tp == 0 or tp % shape.kv_heads == 0]


def check_tensor_parallel(shape: ModelShape, tp: int) -> None:
    if tp not in tensor_sizes(shape):
        raise InputError(
            f"tp is {tp}, which does not divide the {shape.heads} attention heads and {shape.kv_heads} "
            f"key/value heads of {shape.name}. Use one of: {_listed(tensor_sizes(shape))}."
        )


def check_has_experts(shape: ModelShape, ep: int) -> None:
    if ep > 1 and shape.experts is None:
        raise InputError(f"ep is {ep}, but {shape.name} has no experts. Leave ep out.")


def check_layout(shape: ModelShape, layout: Layout) -> None:
    """Raise InputError for the first cut that does not divide."""
    check_model_cuts(shape, layout)
    replica = layout.tp * layout.pp * layout.cp
    if layout.gpus % replica:
        raise InputError(
            f"tp x pp x cp is {layout.tp} x {layout.pp} x {layout.cp} = {replica:,}, which does not divide "
            f"{layout.gpus:,} GPUs. {_fewer_ranks(layout)}"
        )
    if layout.dp % layout.ep:
        raise InputError(
            f"ep is {layout.ep}, which does not divide the {layout.dp:,} data-parallel replicas "
            f"({layout.gpus:,} GPUs / {replica:,}) that it is carved out of. {_fewer_ranks(layout)}"
        )
    if layout.global_batch % (step := layout.dp * layout.micro_batch):
        below = layout.global_batch // step * step
        raise InputError(
            f"the global batch of {layout.global_batch:,} does not divide into micro-batches of "
            f"{layout.micro_batch} on {layout.dp:,} data-parallel replicas. "
            f"Use a multiple of {step}, such as {f'{below} or ' if below else ''}{below + step}."
        )


def check_model_cuts(shape: ModelShape, layout: Layout) -> None:
    check_tensor_parallel(shape, layout.tp)
    check_has_experts(shape, layout.ep)
    if shape.experts and shape.experts.count % layout.ep:
        raise InputError(
            f"ep is {layout.ep}, which does not divide the {shape.experts.count} experts of {shape.name}. "
            f"Use one of: {_listed(divisors(shape.experts.count))}."
        )
    if layout.interleave > 1 and layout.pp == 1:
        raise InputError(
            f"interleave is {layout.interleave}, but pp is 1. Raise pp, or leave interleave out."
        )
    # When interleaved, the embedding and the output layer may each be a chunk of their own.
    if layout.pp > shape.layers or layout.pp * layout.interleave > shape.layers + 2:
        raise InputError(
            f"pp x interleave is {layout.pp} x {layout.interleave}, too many for the {shape.layers} layers "
            f"of {shape.name}. Lower one of them."
        )
    if layout.seq_len % layout.cp:
        raise InputError(
            f"cp is {layout.cp}, which does not divide the sequence length of {layout.seq_len:,}. Change one."
        )


def _fewer_ranks(layout: Layout) -> str:
    unit = layout.tp * layout.pp * layout.cp * layout.ep
    if unit > layout.gpus:
        return f"This layout needs a multiple of {unit:,} GPUs: add racks, or lower it."
    return (
        f"Change the layout, leave some GPUs idle with --ranks {layout.gpus // unit * unit}, or try --search."
    )


def _listed(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers[:16]))
