"""Choose the options of a training layout that were left out."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from math import gcd
from typing import Any

import numpy as np

from rackfabric.base.arrays import Ints
from rackfabric.base.errors import InputError, choose
from rackfabric.topology.cluster import Cluster
from rackfabric.workloads.llm.layers import ACTIVATIONS, NORMS, PROJECTIONS
from rackfabric.workloads.llm.roofline import Roofline, timed_precision
from rackfabric.workloads.llm.shape import ModelShape
from rackfabric.workloads.options import DEFAULT_SEQ_LEN, MODULES, TrainOptions
from rackfabric.workloads.training.layout import (
    TrainLayout,
    check_layout,
    divisors,
    is_valid,
    megatron_objection,
    valid_tps,
)
from rackfabric.workloads.training.memory import fits_in_hbm, peak_memory, whole_model
from rackfabric.workloads.training.stages import chunk_compute, layer_kernels, training_roofline

USUAL_TP = 8
_MOST_INTERLEAVE = 8
_MOST_PASSES_A_ROUND = 2048  # stages x stages x interleave, which the time to simulate a step follows
_FAST_HOST_BYTES_PER_S = 100e9  # Over a slower link, such as PCIe, offloading must be asked for.


def with_defaults(options: TrainOptions, shape: ModelShape, gpus: int) -> TrainLayout:
    """Return the layout with the simplest default for each option left out. It is not yet checked."""
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    given.setdefault("seq_len", shape.positions or DEFAULT_SEQ_LEN)
    given.setdefault("global_batch", gpus * given.get("micro_batch", 1))
    given.setdefault("zero", 3 if "fsdp" in given else 1)
    given["precision"] = timed_precision(options["precision"])
    if modules := given.pop("recompute_modules", None):
        chosen = {choose("module", name.strip(), MODULES) for name in str(modules).split(",")}
        given["recompute_modules"] = tuple(name for name in MODULES if name in chosen)
    if leaves_recompute_open(options):
        given["recompute"] = "none"
    elif given.setdefault("recompute", "partial") != "partial" and (modules or options["recompute_layers"]):
        raise InputError("recompute_modules and recompute_layers are kinds of partial. Leave recompute out.")
    return TrainLayout(gpus=gpus, **given)


def gives_parallelism(options: TrainOptions) -> bool:
    return bool(options["tp"] or options["pp"] or options["cp"] or options["ep"])


def leaves_recompute_open(options: TrainOptions) -> bool:
    is_listed = options["recompute_modules"] or options["recompute_layers"]
    return options["recompute"] in (None, "auto", "partial") and not is_listed


def choose_layout(cluster: Cluster, gpus: Ints, shape: ModelShape, options: TrainOptions) -> TrainLayout:
    """Return the checked layout.

    If no parallelism is given, it has the least that fits in HBM. If none fits, it needs the least memory.
    """
    layout = with_defaults(options, shape, len(gpus))
    roofline = training_roofline(cluster, shape, layout)
    if not gives_parallelism(options):
        needed_bytes: dict[TrainLayout, float] = {}
        for candidate in _least_parallel_first(shape, layout, cluster.domain[gpus]):
            needed_bytes[candidate] = peak_memory(shape, candidate, roofline).total
            if needed_bytes[candidate] <= roofline.hbm_bytes:
                break
        layout = min(needed_bytes, key=needed_bytes.__getitem__, default=layout)
    check_layout(shape, layout)
    # Interleaving keeps more activations, so it is dropped if the layout fits only without it.
    candidates = [layout] if options["interleave"] else [_interleaved(shape, layout), layout]
    candidates = [with_least_recompute(shape, candidate, roofline, options) for candidate in candidates]
    return next((one for one in candidates if fits_in_hbm(shape, one, roofline)), candidates[0])


def _interleaved(shape: ModelShape, layout: TrainLayout) -> TrainLayout:
    """Return the layout with the most chunks that divide a stage's layers, and that Megatron-LM accepts."""
    for interleave in range(min(_MOST_INTERLEAVE, _MOST_PASSES_A_ROUND // layout.pp**2), 1, -1):
        candidate = replace(layout, interleave=interleave)
        is_even = layout.stage_layers(shape) % interleave == 0
        if is_even and is_valid(shape, candidate) and not megatron_objection(candidate):
            return candidate
    return layout


def _least_parallel_first(shape: ModelShape, layout: TrainLayout, domain: Ints) -> Iterator[TrainLayout]:
    """Yield the valid layouts. Experts spread over a domain first, then TP grows, and then PP."""
    largest_group = gcd(*np.bincount(domain).tolist())  # that divides the job's GPUs in every domain
    tps = [tp for tp in valid_tps(shape) if tp <= USUAL_TP]
    eps = divisors(shape.experts.count) if shape.experts else [1]
    pps = [pp for pp in divisors(layout.gpus) if pp <= shape.layers]
    for pp, tp, ep in product(pps, tps, reversed(eps)):
        if largest_group % (tp * ep) == 0 and is_valid(shape, valid := replace(layout, tp=tp, pp=pp, ep=ep)):
            yield valid


def with_least_recompute(
    shape: ModelShape, layout: TrainLayout, roofline: Roofline, options: TrainOptions
) -> TrainLayout:
    """Return the layout with the cheapest recomputation or offloading that makes it fit.

    Recomputation that the options fix is kept. If nothing fits, it saves no more than the options ask for.
    """
    if not leaves_recompute_open(options):
        return layout
    fits = partial(fits_in_hbm, shape, roofline=roofline)
    stage_layers, must_recompute = layout.stage_layers(shape), options["recompute"] == "partial"

    def fewest_layers(with_layers: Callable[[int], TrainLayout]) -> TrainLayout:
        return with_layers(1 + bisect_left(range(1, stage_layers), True, key=lambda n: fits(with_layers(n))))

    if not must_recompute:
        if fits(layout):
            return layout
        if not roofline.fused_attention and fits(selective := replace(layout, recompute="selective")):
            return selective
        has_fast_host = (roofline.gpu.host_rate or 0) >= _FAST_HOST_BYTES_PER_S
        if has_fast_host and layout.pp == 1 and not layout.offload_layers:
            offloading = fewest_layers(lambda layers: replace(layout, offload_layers=layers))
            if fits(offloading) and _hides_offloading(shape, layout, offloading, roofline):
                return offloading
    cheapest = most_modules = replace(layout, recompute="partial", recompute_modules=(NORMS, ACTIVATIONS))
    if fits(cheapest):
        return cheapest
    if shape.latent:  # Its queries, keys and values are many times as large as the vectors they come from.
        most_modules = replace(cheapest, recompute_modules=(NORMS, ACTIVATIONS, PROJECTIONS))
        if fits(most_modules):
            return most_modules
    if not fits(full := replace(layout, recompute="full")):
        return cheapest if must_recompute else layout
    some_layers = fewest_layers(lambda layers: replace(most_modules, recompute_layers=layers))
    return full if some_layers.recompute_layers == stage_layers else some_layers


def _hides_offloading(
    shape: ModelShape, layout: TrainLayout, offloading: TrainLayout, roofline: Roofline
) -> bool:
    """Tell whether the copies to the host take no longer than the forward pass."""
    layers, model = layer_kernels(shape, layout, roofline), whole_model(shape, layout)
    return chunk_compute(layers, offloading, model).forward == chunk_compute(layers, layout, model).forward
