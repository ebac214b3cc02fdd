"""Fill in the options of serving that were left out, and choose which GPUs do what."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rackfabric.arrays import Ints, expand
from rackfabric.errors import InputError
from rackfabric.llm.options import DEFAULT_BATCH, DEFAULT_CONTEXT, ServeOptions
from rackfabric.llm.roofline import Roofline, as_timed
from rackfabric.llm.serving.servers import ServeLayout, most_sequences, sequence_cache_bytes, weight_bytes
from rackfabric.llm.shape import ModelShape
from rackfabric.llm.training.layout import check_has_experts, check_tensor_parallel, tensor_sizes
from rackfabric.topology.cluster import Cluster

_ABOUT_AS_MANY = 0.9


class Pools(NamedTuple):
    """Ranks of the job. Without racks of its own, prefill has the decode ranks."""

    prefill: Ints
    decode: Ints


def split_racks(domain: Ints, prefill_racks: int) -> Pools:
    """Give the first racks to prefill. `domain` is each rank's scale-up domain."""
    racks, ranks = np.unique(domain), np.argsort(domain, kind="stable")
    if not prefill_racks:
        return Pools(ranks, ranks)
    if prefill_racks >= len(racks):
        raise InputError(
            f"prefill_racks is {prefill_racks:,}, which leaves none of the {len(racks):,} for decoding. "
            f"Use {prefill_racks + 1:,} racks or more, or fewer for prefill."
        )
    first = domain[ranks] < racks[prefill_racks]
    return Pools(ranks[first], ranks[~first])


def whole_groups(ranks: Ints, domain: Ints, group: int) -> Ints:
    """Return the ranks in use: whole groups in each domain if they fit one, or else spread out."""
    sizes = np.unique(domain[ranks], return_counts=True)[1]
    rack, place = expand(sizes)
    if group <= sizes.max():
        return ranks[place < (sizes // group * group)[rack]]
    if group > len(ranks):
        raise InputError(
            f"tp x ep is {group:,} GPUs, and only {len(ranks):,} are there. Lower it, or add racks."
        )
    # As many whole racks as a group needs, so that one group's traffic stays off another's NICs.
    span = -(-group // int(sizes.max()))
    blocks = [np.flatnonzero(rack // span == block) for block in range(len(sizes) // span)]
    used = [block[np.argsort(place[block], kind="stable")[:group]] for block in blocks if len(block) >= group]
    if len(used) < len(ranks) // group:
        used = [np.argsort(place, kind="stable")[: len(ranks) // group * group]]
    return ranks[np.sort(np.concatenate(used))]


def choose_layout(
    cluster: Cluster, domain: Ints, shape: ModelShape, options: ServeOptions
) -> tuple[ServeLayout, Pools]:
    """Return the checked layout and its ranks. `tp` and `ep` that were left out are the least that fit."""
    gpu, pools = cluster.settings.gpu, split_racks(domain, options["prefill_racks"])
    stored = shape.stored_precision if gpu.fp8_flops else "bf16"
    layout = ServeLayout(
        tp=options["tp"] or 1,
        ep=options["ep"] or 1,
        batch=options["batch"] or DEFAULT_BATCH,
        context=options["context"] or shape.positions or DEFAULT_CONTEXT,
        precision=as_timed(options["precision"] or stored),
        cache_precision=as_timed(options["cache_precision"]),
        overlap=options["overlap"],
    )
    _check(shape, layout)
    hbm_bytes = Roofline(gpu, layout.precision).hbm_bytes
    cuts = list(_cuts(shape, layout, options, min(map(len, pools)), int(np.bincount(domain).max()))) or [
        layout
    ]
    layout = _least_cut(shape, cuts, hbm_bytes, options["batch"] is not None)
    if options["batch"] is None:
        layout = replace(layout, batch=max(min(layout.batch, most_sequences(shape, layout, hbm_bytes)), 1))
    return layout, Pools(*(whole_groups(ranks, domain, layout.group) for ranks in pools))


def _least_cut(shape: ModelShape, cuts: list[ServeLayout], hbm_bytes: float, held_batch: bool) -> ServeLayout:
    """Return the first layout that fits its batch, or else the first with about the most sequences a GPU.

    Beyond that one, more GPUs only hold copies of the cache. That is worth it only for a batch that the
    user asked for.
    """
    room = {cut: most_sequences(shape, cut, hbm_bytes) for cut in cuts}
    most = max(room[cut] / cut.tp for cut in cuts)
    if not most:
        return min(cuts, key=lambda cut: weight_bytes(shape, cut) + sequence_cache_bytes(shape, cut))
    densest = next(cut for cut in cuts if room[cut] / cut.tp >= _ABOUT_AS_MANY * most)
    return next(
        (cut for cut in cuts if room[cut] >= cut.batch and (held_batch or cut.tp <= densest.tp)), densest
    )


def _check(shape: ModelShape, layout: ServeLayout) -> None:
    check_tensor_parallel(shape, layout.tp)
    check_has_experts(shape, layout.ep)
    if shape.experts and layout.ep > shape.experts.count:
        raise InputError(
            f"ep is {layout.ep:,}, more than the {shape.experts.count} experts of {shape.name}. Lower it."
        )


def _cuts(
    shape: ModelShape, layout: ServeLayout, options: ServeOptions, gpus: int, rack: int
) -> Iterator[ServeLayout]:
    """Yield the layouts to try, in order: experts over a rack, then over more racks, then larger replicas."""
    for tp in [layout.tp] if options["tp"] else tensor_sizes(shape):
        most = min(shape.experts.count if shape.experts else 1, gpus // tp)
        wider = (min(max(rack // tp, 1) << doublings, most) for doublings in range(most.bit_length()))
        for ep in [layout.ep] if options["ep"] else dict.fromkeys(wider):
            if tp * ep <= gpus:
                yield replace(layout, tp=tp, ep=ep)
