"""Fill in the options of serving that were left out, and choose which GPUs do what."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from rackfabric.base import progress
from rackfabric.base.arrays import Ints, expand
from rackfabric.base.errors import InputError, located
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.simulation import run_jobs
from rackfabric.jobs.job import JobSite
from rackfabric.jobs.tasks import PlacedJob
from rackfabric.topology.cluster import Cluster
from rackfabric.workloads.llm.experts import usual_dispatcher
from rackfabric.workloads.llm.fitted import fitted
from rackfabric.workloads.llm.parallelism import check_has_experts, check_tensor_parallel, valid_tps
from rackfabric.workloads.llm.passes import TaskWriter
from rackfabric.workloads.llm.roofline import timed_precision
from rackfabric.workloads.llm.shape import ModelShape
from rackfabric.workloads.options import DEFAULT_ACCEPTANCE, DEFAULT_BATCH, DEFAULT_CONTEXT, ServeOptions
from rackfabric.workloads.serving.replicas import ReplicaGroups, ServeLayout, serving_roofline, write_decoding


class PoolRanks(NamedTuple):
    """The job's ranks in each pool. If prefill has no pool of its own, both are the same array."""

    prefill: Ints
    decode: Ints


def split_pools(domain: Ints, options: ServeOptions) -> PoolRanks:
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
        return PoolRanks(ranks, ranks)
    if prefill_racks >= len(racks):
        raise InputError(
            f"prefill_racks is {prefill_racks:,}, which leaves none of the {len(racks):,} for decoding. "
            "Lower it, or add GPUs."
        )
    gpus = gpus or int(np.count_nonzero(domain < racks[prefill_racks]))
    if gpus >= len(ranks):
        raise InputError(
            f"prefill_gpus is {gpus:,}, which leaves none of the {len(ranks):,} for decoding. Lower it."
        )
    return PoolRanks(ranks[:gpus], ranks[gpus:])


def whole_groups(ranks: Ints, domain: Ints, group: int) -> Ints:
    """Return the ranks that make whole groups of `group` GPUs. A group stays in one domain if it fits."""
    sizes = np.unique(domain[ranks], return_counts=True)[1]
    rack, place = expand(sizes)
    if group <= sizes.max():
        return ranks[place < (sizes // group * group)[rack]]
    if group > len(ranks):
        raise InputError(
            f"tp x ep x pp is {group:,} GPUs, and only {len(ranks):,} are there. Lower it, or add GPUs."
        )
    # Each group gets whole racks if it can, so that its traffic stays off other groups' NICs.
    span = -(-group // int(sizes.max()))
    blocks = [np.flatnonzero(rack // span == block) for block in range(len(sizes) // span)]
    used = [block[np.argsort(place[block], kind="stable")[:group]] for block in blocks if len(block) >= group]
    if len(used) < len(ranks) // group:
        used = [np.argsort(place, kind="stable")[: len(ranks) // group * group]]
    return ranks[np.sort(np.concatenate(used))]


def given_layout(cluster: Cluster, shape: ModelShape, options: ServeOptions) -> ServeLayout:
    """Return the checked layout with the simplest default for each option left out."""
    lacks_fp8 = shape.stored_precision == "fp8" and not cluster.settings.gpu.fp8_flops
    if options["acceptance"] is not None and not options["draft_tokens"]:
        raise InputError("acceptance is that of speculative decoding. Give draft_tokens too.")
    acceptance = DEFAULT_ACCEPTANCE if options["acceptance"] is None else options["acceptance"]
    usual_skew = fitted()["serving"]["expert_skew"] if shape.experts and not cluster.ideal else 0.0
    layout = ServeLayout(
        tp=options["tp"] or 1,
        ep=options["ep"] or 1,
        batch=options["batch"] or DEFAULT_BATCH,
        context=options["context"] or shape.positions or DEFAULT_CONTEXT,
        precision=timed_precision(options["precision"] or ("int8" if lacks_fp8 else shape.stored_precision)),
        cache_precision=timed_precision(options["cache_precision"]),
        overlap=options["overlap"],
        expert_tp=options["expert_tp"] or 0,
        pp=options["pp"] or 1,
        draft_tokens=options["draft_tokens"],
        acceptance=acceptance if options["draft_tokens"] else 0.0,
        expert_skew=usual_skew if options["expert_skew"] is None else options["expert_skew"],
        dispatcher=options["dispatcher"] or "",
        prefill_dispatcher=options["prefill_dispatcher"] or "",
        domain_limit=options["domain_limit"] or 0,
        graphs=options["graphs"],
        engine=options["engine"] or "",
    )
    _check_layout(shape, layout)
    if not shape.experts:
        return layout
    return replace(
        layout,
        dispatcher=layout.dispatcher or usual_dispatcher(layout.engine, decodes=True),
        prefill_dispatcher=layout.prefill_dispatcher or layout.dispatcher or usual_dispatcher(layout.engine),
    )


def pool_of(site: JobSite, shape: ModelShape, layout: ServeLayout, ranks: Ints) -> ReplicaGroups:
    """Return as many groups in a layout as some of a site's ranks make."""
    _check_layout(shape, layout)
    cluster, domain = site.cluster, site.cluster.domain[site.gpus]
    roofline = serving_roofline(cluster.settings.gpu, shape, layout, cluster.ideal)
    return ReplicaGroups(shape, layout, roofline, whole_groups(ranks, domain, layout.pipeline_gpus), domain)


def choose_pools(
    site: JobSite, shape: ModelShape, options: ServeOptions
) -> tuple[ReplicaGroups, ReplicaGroups]:
    """Return the prefill and the decode pool, which may be the same. TP and EP default to the fastest."""
    cluster, domain = site.cluster, site.cluster.domain[site.gpus]
    pools, layout = split_pools(domain, options), given_layout(cluster, shape, options)

    def with_batch(own: ServeLayout) -> ReplicaGroups:
        pool = pool_of(site, shape, own, pools.decode)
        return replace(
            pool, layout=replace(own, batch=options["batch"] or max(min(own.batch, pool.max_batch), 1))
        )

    has_prefill_layout = options["prefill_tp"] or options["prefill_ep"]
    gpus = len(pools.decode) if has_prefill_layout else min(map(len, pools))
    tried = _layouts_to_try(shape, layout, options, gpus // layout.pp, int(np.bincount(domain).max()))
    offered = [with_batch(one) for one in list(tried) or [layout]]
    if fitting := [pool for pool in offered if pool.layout.batch <= pool.max_batch]:
        decode = _most_tokens(site, fitting)
    else:
        decode = min(offered, key=lambda pool: pool.memory_bytes(pool.layout.batch))
    layout = decode.layout
    if layout.expert_tp and layout.tp % layout.expert_tp:
        raise InputError(
            f"expert_tp is {layout.expert_tp}, which does not divide tp, {layout.tp}. Change one."
        )
    if pools.prefill is pools.decode:
        return decode, decode
    with located("the prefill pool") if has_prefill_layout else nullcontext():
        tp, ep = options["prefill_tp"] or layout.tp, options["prefill_ep"] or layout.ep
        return pool_of(site, shape, replace(layout, tp=tp, ep=ep, draft_tokens=0), pools.prefill), decode


def _most_tokens(site: JobSite, pools: list[ReplicaGroups]) -> ReplicaGroups:
    """Return the pool that decodes the most tokens a second on the healthy cluster, judged by one group.

    More memory or more racks only add to the pools that are offered, so neither is ever a loss.
    """
    planner = Planner(site.cluster.without_faults(), site.sharing)

    def step_s(pool: ReplicaGroups) -> float:
        group = pool.first_group()
        write_decoding(writer := TaskWriter([group.ranks]), [group], pool.layout.batch)
        with progress.watched_by(None):
            return run_jobs(planner, [PlacedJob("", site.gpus, [*writer.tasks])]).jobs[0].time_s

    # Transfers only add to a step, so its kernels bound the rate.
    sequences = {pool: len(pool.replicas) * pool.layout.batch for pool in pools}
    bounds = {
        pool: count / pool.decode_time(pool.layout.batch, pool.layout.context).time_s
        for pool, count in sequences.items()
    }
    rate = cache(lambda pool: sequences[pool] / step_s(pool))
    best, *others = sorted(pools, key=lambda pool: -bounds[pool])
    for pool in others:
        if bounds[pool] > rate(best) and rate(pool) > rate(best):
            best = pool
    return best


def _check_layout(shape: ModelShape, layout: ServeLayout) -> None:
    check_tensor_parallel(shape, layout.tp)
    of_experts = ("expert_tp", "expert_skew", "dispatcher", "prefill_dispatcher", "domain_limit")
    check_has_experts(shape, layout.ep, **{name: getattr(layout, name) for name in of_experts})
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


def _layouts_to_try(
    shape: ModelShape, layout: ServeLayout, options: ServeOptions, gpus: int, rack: int
) -> Iterator[ServeLayout]:
    """Yield each TP, with the experts over a rack, and over more racks wherever a GPU then holds fewer."""
    experts = shape.experts.count if shape.experts else 1
    for tp in [layout.tp] if options["tp"] else valid_tps(shape):
        if tp % (layout.expert_tp or 1):
            continue
        parts = tp // (layout.expert_tp or tp)
        most, in_rack = min(experts // parts, gpus // tp), max(rack // tp, 1)
        fewest_for_held = {
            -(-experts // (ep * parts)): ep for ep in [most, *reversed(range(in_rack, most, in_rack))] if ep
        }
        for ep in [layout.ep] if options["ep"] else sorted(fewest_for_held.values()):
            if ep <= most:
                yield replace(layout, tp=tp, ep=ep)
