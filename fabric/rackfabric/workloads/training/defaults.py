"""Fill in the options of a training layout that were left out."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import gcd
from typing import Any

import numpy as np

from rackfabric.base.arrays import Ints
from rackfabric.base.errors import InputError, choose
from rackfabric.topology.cluster import Cluster
from rackfabric.workloads.llm.fitted import UNNAMED, slowness_of
from rackfabric.workloads.llm.options import DEFAULT_SEQ_LEN, MODULES, TrainOptions
from rackfabric.workloads.llm.roofline import Roofline, as_timed
from rackfabric.workloads.llm.shape import ModelShape
from rackfabric.workloads.training.layout import (
    Layout,
    check_layout,
    divisors,
    megatron_objection,
    tensor_sizes,
)
from rackfabric.workloads.training.memory import peak_memory
from rackfabric.workloads.training.recompute import least_that_fits

USUAL_TP = 8
_MOST_CHUNKS, _MOST_PASSES_A_ROUND = 8, 2048


def with_defaults(options: TrainOptions, shape: ModelShape, gpus: int) -> Layout:
    """Return the layout with the plain default for each option left out. It is not yet checked."""
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    given.setdefault("seq_len", shape.positions or DEFAULT_SEQ_LEN)
    given.setdefault("global_batch", gpus * given.get("micro_batch", 1))
    given.setdefault("zero", 3 if "fsdp" in given else 1)
    given["precision"] = as_timed(options["precision"])
    if modules := given.get("recompute_modules"):
        chosen = {choose("module", name.strip(), MODULES) for name in str(modules).split(",")}
        given["recompute_modules"] = ",".join(name for name in MODULES if name in chosen)
    if is_chosen_by_hand(options):
        if given.setdefault("recompute", "partial") != "partial":
            raise InputError(
                "recompute_modules and recompute_layers are kinds of partial. Leave recompute out."
            )
    elif given.get("recompute") in ("auto", "partial"):
        del given["recompute"]
    return Layout(gpus, **given)


def is_chosen_by_hand(options: TrainOptions) -> bool:
    return bool(options["recompute_modules"] or options["recompute_layers"])


def roofline_of(cluster: Cluster, shape: ModelShape, layout: Layout) -> Roofline:
    return Roofline(
        cluster.settings.gpu,
        layout.precision,
        cluster.ideal,
        slowness_of(layout.framework or UNNAMED, shape.experts is not None),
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


def choose_layout(cluster: Cluster, gpus: Ints, shape: ModelShape, options: TrainOptions) -> Layout:
    """Return the checked layout.

    With no parallelism given, it has the least that fits in HBM, or else needs the least memory.
    """
    layout = with_defaults(options, shape, len(gpus))
    roofline = roofline_of(cluster, shape, layout)
    if not (options["tp"] or options["pp"] or options["cp"] or options["ep"]):
        needs: dict[Layout, float] = {}
        for cut in _plain_cuts(shape, layout, smallest_domain(cluster, gpus)):
            needs[cut] = peak_memory(shape, cut, roofline.fused_attention).total
            if needs[cut] <= roofline.hbm_bytes:
                break
        layout = min(needs, key=needs.__getitem__, default=layout)
    check_layout(shape, layout)
    choices = [layout] if options["interleave"] else [_interleaved(shape, layout), layout]
    if options["recompute"] in (None, "auto", "partial") and not is_chosen_by_hand(options):
        choices = [
            least_that_fits(shape, one, roofline, options["recompute"] == "partial") for one in choices
        ]
    # Interleaving keeps more activations, and is given up where only that makes the layout fit.
    fitting = (
        one
        for one in choices
        if peak_memory(shape, one, roofline.fused_attention).total <= roofline.hbm_bytes
    )
    return next(fitting, choices[0])


def _interleaved(shape: ModelShape, layout: Layout) -> Layout:
    """Return the layout with the most chunks that Megatron-LM runs, and that leave no stage the larger."""
    stage_layers = -(-shape.layers // layout.pp)
    for chunks in range(min(_MOST_CHUNKS, _MOST_PASSES_A_ROUND // layout.pp**2), 1, -1):
        candidate = replace(layout, interleave=chunks)
        if stage_layers % chunks == 0 and divides(shape, candidate) and not megatron_objection(candidate):
            return candidate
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
