"""What a user may leave unsaid about a training layout, and how it is filled in."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from math import gcd

import numpy as np

from rackfabric.arrays import Ints
from rackfabric.errors import InputError, choose
from rackfabric.llm.roofline import Roofline, read_precision
from rackfabric.llm.shape import ModelShape
from rackfabric.llm.training.layout import (
    RECOMPUTES,
    Layout,
    check_count,
    check_layout,
    divisors,
    tensor_sizes,
)
from rackfabric.llm.training.memory import peak_memory
from rackfabric.topology.cluster import Cluster

DEFAULT_SEQ_LEN = 4096
_USUAL_TP = 8


@dataclass(frozen=True)
class TrainOptions:
    """The options of `train`; None is one that was left out."""

    tp: int | None = None
    pp: int | None = None
    cp: int | None = None
    ep: int | None = None
    seq_len: int | None = None
    global_batch: int | None = None
    micro_batch: int | None = None
    interleave: int | None = None
    recompute: str | None = None
    zero: int | None = None
    precision: str = "bf16"
    sequence_parallel: bool = True

    def __post_init__(self) -> None:
        for name in ("tp", "pp", "cp", "ep", "seq_len", "global_batch", "micro_batch", "interleave"):
            check_count(name, getattr(self, name))
        check_count("zero", self.zero, least=0, most=3)
        if not isinstance(self.sequence_parallel, bool):
            raise InputError("sequence_parallel must be true or false.")

    def filled(self, shape: ModelShape, gpus: int) -> Layout:
        """Return the layout with the plain default for all that was left out. It is not yet checked."""
        micro_batch = int(self.micro_batch or 1)
        return Layout(
            gpus=gpus,
            tp=int(self.tp or 1),
            pp=int(self.pp or 1),
            cp=int(self.cp or 1),
            ep=int(self.ep or 1),
            seq_len=int(self.seq_len or shape.positions or DEFAULT_SEQ_LEN),
            global_batch=int(self.global_batch or gpus * micro_batch),
            micro_batch=micro_batch,
            interleave=int(self.interleave or 1),
            recompute="none"
            if self.recompute is None
            else choose("recompute", str(self.recompute), RECOMPUTES),
            zero=1 if self.zero is None else int(self.zero),
            precision=read_precision(self.precision),
            sequence_parallel=self.sequence_parallel,
        )


def divides(shape: ModelShape, layout: Layout) -> bool:
    try:
        check_layout(shape, layout)
    except InputError:
        return False
    return True


def smallest_domain(cluster: Cluster, gpus: Ints) -> int:
    """Return the largest group that tiles the job's part of every scale-up domain."""
    return gcd(*np.bincount(cluster.domain[gpus]).tolist())


def settle_layout(cluster: Cluster, gpus: Ints, shape: ModelShape, options: TrainOptions) -> Layout:
    """Return the checked layout. With no cut given, it is the least cut that fits, or else the smallest."""
    layout = options.filled(shape, len(gpus))
    if not (options.tp or options.pp or options.cp or options.ep):
        roofline = Roofline(cluster.settings.gpu, layout.precision)
        needs: dict[Layout, float] = {}
        for cut in _plain_cuts(shape, layout, smallest_domain(cluster, gpus)):
            needs[cut] = peak_memory(shape, cut, roofline.fused_attention).total
            if needs[cut] <= roofline.hbm_bytes:
                return cut
        layout = min(needs, key=needs.__getitem__, default=layout)
    check_layout(shape, layout)
    return layout


def _plain_cuts(shape: ModelShape, layout: Layout, domain: int) -> Iterator[Layout]:
    """Yield the layouts that divide, least cut first: experts in a domain, then tensors, then stages."""
    tps = [tp for tp in tensor_sizes(shape) if domain % tp == 0 and tp <= _USUAL_TP]
    eps = divisors(shape.experts.count) if shape.experts else [1]
    pps = [pp for pp in divisors(layout.gpus) if pp <= shape.layers]
    cuts = [(tp, pp, ep) for tp, pp, ep in product(tps, pps, eps) if domain % (tp * ep) == 0]
    for tp, pp, ep in sorted(cuts, key=lambda cut: (cut[1], cut[0], -cut[2])):
        if divides(shape, cut := replace(layout, tp=tp, pp=pp, ep=ep)):
            yield cut
