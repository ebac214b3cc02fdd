"""Fill in the options of a training layout that were left out."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import gcd
from typing import Any

import numpy as np

from rackfabric.arrays import Ints
from rackfabric.errors import InputError
from rackfabric.llm.options import DEFAULT_SEQ_LEN, TrainOptions
from rackfabric.llm.roofline import Roofline, as_timed
from rackfabric.llm.shape import ModelShape
from rackfabric.llm.training.layout import (
    Layout,
    check_layout,
    divisors,
    tensor_sizes,
)
from rackfabric.llm.training.memory import peak_memory
from rackfabric.topology.cluster import Cluster

USUAL_TP = 8


def with_defaults(options: TrainOptions, shape: ModelShape, gpus: int) -> Layout:
    """Return the layout with the plain default for each option left out. It is not yet checked."""
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    given.setdefault("seq_len", shape.positions or DEFAULT_SEQ_LEN)
    given.setdefault("global_batch", gpus * given.get("micro_batch", 1))
    given["precision"] = as_timed(options["precision"])
    return Layout(gpus, **given)


def divides(shape: ModelShape, layout: Layout) -> bool:
    try:
        check_layout(shape, layout)
    except InputError:
        return False
    return True


def smallest_domain(cluster: Cluster, gpus: Ints) -> int:
    """Return the largest group that tiles the job's part of every scale-up domain."""
    return gcd(*np.bincount(cluster.domain[gpus]).tolist())


def choose_layout(cluster: Cluster, gpus: Ints, shape: ModelShape, options: TrainOptions) -> Layout:
    """Return the checked layout.

    With no parallelism given, it has the least that fits in HBM, or else needs the least memory.
    """
    layout = with_defaults(options, shape, len(gpus))
    if not (options["tp"] or options["pp"] or options["cp"] or options["ep"]):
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
    tps = [tp for tp in tensor_sizes(shape) if domain % tp == 0 and tp <= USUAL_TP]
    eps = divisors(shape.experts.count) if shape.experts else [1]
    pps = [pp for pp in divisors(layout.gpus) if pp <= shape.layers]
    cuts = [(tp, pp, ep) for tp, pp, ep in product(tps, pps, eps) if domain % (tp * ep) == 0]
    for tp, pp, ep in sorted(cuts, key=lambda cut: (cut[1], cut[0], -cut[2])):
        if divides(shape, cut := replace(layout, tp=tp, pp=pp, ep=ep)):
            yield cut
