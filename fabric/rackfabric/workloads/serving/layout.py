"""Fill in the options of serving that were left out, and choose which GPUs do what."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rackfabric.base.arrays import Ints, distinct_pairs, expand
from rackfabric.base.errors import InputError
from rackfabric.base.files.where import located
from rackfabric.jobs.job import Site
from rackfabric.topology.cluster import Cluster
from rackfabric.workloads.llm.fitted import fitted
from rackfabric.workloads.llm.options import DEFAULT_ACCEPTANCE, DEFAULT_BATCH, DEFAULT_CONTEXT, ServeOptions
from rackfabric.workloads.llm.roofline import as_timed
from rackfabric.workloads.llm.shape import ModelShape
from rackfabric.workloads.serving.servers import (
    ServeLayout,
    Servers,
    most_sequences,
    sequence_cache_bytes,
    serving_roofline,
    weight_bytes,
)
from rackfabric.workloads.training.layout import check_has_experts, check_tensor_parallel, tensor_sizes

_ABOUT_AS_MANY = 0.9


class Pools(NamedTuple):
    """Ranks of the job. Without racks of its own, prefill has the decode ranks."""

    prefill: Ints
    decode: Ints


def split_pools(domain: Ints, options: ServeOptions) -> Pools:
    """Give the first racks, or GPUs, to prefill. `domain` is each rank's scale-up domain."""
    racks, ranks = np.unique(domain), np.argsort(domain, kind="stable")
    prefill_racks, gpus = options["prefill_racks"], options["prefill_gpus"]
    if prefill_racks and gpus:
        raise InputError("prefill_racks and prefill_gpus both give the prefill pool. Keep one.")
    if not (prefill_racks or gpus):
        if options["prefill_tp"] or options["prefill_ep"]:
            raise InputError(
                "prefill_tp and prefill_ep are for a pool. Give prefill_racks or prefill_gpus too."
            )
        return Pools(ranks, ranks)
    if prefill_racks >= len(racks):
        raise InputError(
            f"prefill_racks is {prefill_racks:,}, which leaves none of the {len(racks):,} for decoding. "
            f"Use {prefill_racks + 1:,} racks or more, or fewer for prefill."
        )
    gpus = gpus or int(np.count_nonzero(domain < racks[prefill_racks]))
    if gpus >= len(ranks):
        raise InputError(
            f"prefill_gpus is {gpus:,}, which leaves none of the {len(ranks):,} for decoding. Lower it."
        )
    return Pools(ranks[:gpus], ranks[gpus:])


def whole_groups(ranks: Ints, domain: Ints, group: int) -> Ints:
    """Return the ranks in use: whole groups in each domain if they fit one, or else spread out."""
    sizes = np.unique(domain[ranks], return_counts=True)[1]
    rack, place = expand(sizes)
    if group <= sizes.max():
        return ranks[place < (sizes // group * group)[rack]]
    if group > len(ranks):
        raise InputError(
            f"tp x ep x pp is {group:,} GPUs, and only {len(ranks):,} are there. Lower it, or add racks."
        )
    # As many whole racks as a group needs, so that one group's traffic stays off another's NICs.
    span = -(-group // int(sizes.max()))
    blocks = [np.flatnonzero(rack // span == block) for block in range(len(sizes) // span)]
    used = [block[np.argsort(place[block], kind="stable")[:group]] for block in blocks if len(block) >= group]
    if len(used) < len(ranks) // group:
        used = [np.argsort(place, kind="stable")[: len(ranks) // group * group]]
    return ranks[np.sort(np.concatenate(used))]


def given_layout(cluster: Cluster, shape: ModelShape, options: ServeOptions) -> ServeLayout:
    """Return the checked layout with the plain default for each option left out."""
    has_it = shape.stored_precision != "fp8" or cluster.settings.gpu.fp8_flops
    if options["acceptance"] is not None and not options["draft_tokens"]:
        raise InputError("acceptance is that of speculative decoding. Give draft_tokens too.")
    acceptance = DEFAULT_ACCEPTANCE if options["acceptance"] is None else options["acceptance"]
    usual_skew = fitted()["serving"]["expert_skew"] if shape.experts and not cluster.ideal else 0.0
    layout = ServeLayout(
        tp=options["tp"] or 1,
        ep=options["ep"] or 1,
        batch=options["batch"] or DEFAULT_BATCH,
        context=options["context"] or shape.positions or DEFAULT_CONTEXT,
        precision=as_timed(options["precision"] or (shape.stored_precision if has_it else "bf16")),
        cache_precision=as_timed(options["cache_precision"]),
        overlap=options["overlap"],
        expert_tp=options["expert_tp"] or 0,
        pp=options["pp"] or 1,
        draft_tokens=options["draft_tokens"],
        acceptance=acceptance if options["draft_tokens"] else 0.0,
        expert_skew=usual_skew if options["expert_skew"] is None else options["expert_skew"],
        graphs=options["graphs"],
        engine=options["engine"] or "",
    )
    _check(shape, layout)
    return layout


def choose_servers(
    cluster: Cluster, domain: Ints, shape: ModelShape, options: ServeOptions
) -> tuple[Servers, Servers]:
    """Return the prefill and the decode pool, which may be one. The default cut is the least that fits."""
    pools, layout = split_pools(domain, options), given_layout(cluster, shape, options)
    roofline = serving_roofline(cluster.settings.gpu, layout, cluster.ideal)
    has_own = options["prefill_tp"] or options["prefill_ep"]
    gpus = len(pools.decode) if has_own else min(map(len, pools))
    cuts = list(_cuts(shape, layout, options, gpus // layout.pp, int(np.bincount(domain).max()))) or [layout]
    layout = _least_cut(shape, cuts, roofline.hbm_bytes, options["batch"] is not None)
    if layout.expert_tp and layout.tp % layout.expert_tp:
        raise InputError(
            f"expert_tp is {layout.expert_tp}, which does not divide tp, {layout.tp}. Change one."
        )
    if options["batch"] is None:
        layout = replace(
            layout, batch=max(min(layout.batch, most_sequences(shape, layout, roofline.hbm_bytes)), 1)
        )

    def servers(own: ServeLayout, ranks: Ints) -> Servers:
        _check(shape, own)
        return Servers(shape, own, roofline, whole_groups(ranks, domain, own.group * own.pp), domain)

    decode = servers(layout, pools.decode)
    if pools.prefill is pools.decode:
        return decode, decode
    with located("the prefill pool") if has_own else nullcontext():
        tp, ep = options["prefill_tp"] or layout.tp, options["prefill_ep"] or layout.ep
        return servers(replace(layout, tp=tp, ep=ep, draft_tokens=0), pools.prefill), decode


def alike_sets(servers: Servers, site: Site) -> list[Servers]:
    """Split groups, which do not wait for each other, by what may slow them.

    Groups that the same faults and the same other jobs touch are simulated once, together.
    """
    groups = servers.ranks.reshape(-1, servers.layout.group * servers.layout.pp)
    touched = [fault.parts.gpus_touched for fault in (*site.cluster.faults, *site.faults)]
    kind = np.zeros(len(groups), np.int64)
    for gpus in (*touched, *site.other_jobs_gpus):
        is_touched = np.isin(site.gpus[groups], gpus).any(axis=1)
        kind = distinct_pairs(kind, np.asarray(is_touched, np.int64))[2]
    if not kind.any():
        return [servers]  # which keeps its routes from one batch to the next
    return [replace(servers, ranks=groups[kind == number].ravel()) for number in range(kind.max() + 1)]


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
    check_has_experts(shape, layout.ep, expert_tp=layout.expert_tp, expert_skew=layout.expert_skew)
    if shape.experts and layout.expert_parts > shape.experts.count:
        parts = "ep" if layout.expert_parts == layout.ep else "ep x tp / expert_tp"
        raise InputError(
            f"{parts} is {layout.expert_parts:,}, more than the {shape.experts.count} experts of "
            f"{shape.name}. Lower it."
        )
    if layout.pp > shape.layers:
        raise InputError(
            f"pp is {layout.pp:,}, more than the {shape.layers} layers of {shape.name}. Lower it."
        )


def _cuts(
    shape: ModelShape, layout: ServeLayout, options: ServeOptions, gpus: int, rack: int
) -> Iterator[ServeLayout]:
    """Yield the layouts to try, in order: experts over a rack, then over more racks, then larger replicas."""
    for tp in [layout.tp] if options["tp"] else tensor_sizes(shape):
        if tp % (layout.expert_tp or 1):
            continue
        parts = tp // (layout.expert_tp or tp)
        most = min(shape.experts.count // parts if shape.experts else 1, gpus // tp)
        wider = (min(max(rack // tp, 1) << doublings, most) for doublings in range(most.bit_length()))
        for ep in [layout.ep] if options["ep"] else dict.fromkeys(wider):
            if tp * ep <= gpus:
                yield replace(layout, tp=tp, ep=ep)
