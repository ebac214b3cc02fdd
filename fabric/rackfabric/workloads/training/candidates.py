"""The training layouts that a search tries, one choice at a time. Options that the user gave are held."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from math import gcd, lcm
from typing import NamedTuple

import numpy as np

from rackfabric.base.arrays import Ints
from rackfabric.topology.cluster import Cluster
from rackfabric.workloads.llm.parallelism import divisors, valid_tps
from rackfabric.workloads.llm.shape import ModelShape
from rackfabric.workloads.options import TrainOptions
from rackfabric.workloads.training.layout import (
    TrainLayout,
    check_divides_model,
    given_layout,
    is_valid,
    leaves_recompute_open,
)
from rackfabric.workloads.training.memory import fits_in_hbm
from rackfabric.workloads.training.recompute import with_least_recompute
from rackfabric.workloads.training.stages import training_roofline

_MOST_INTERLEAVE = 8
_MICRO_BATCHES = (1, 2, 4)
_MOST_STAGES = 32
_FEWEST_CONTEXT_TOKENS = 2048
# The time to simulate a step follows stages x stages x interleave. With the full limit, the short search for
# a default layout took three times as long, and found nothing faster.
_MOST_PASSES_A_ROUND, _MOST_PASSES_IF_SHORT = 2048, 576


def most_interleave(stages: int, is_short: bool = False) -> int:
    """Return the most chunks on a stage that are tried, unless the user gives `interleave`."""
    most_passes = _MOST_PASSES_IF_SHORT if is_short else _MOST_PASSES_A_ROUND
    return max(min(most_passes // stages**2, _MOST_INTERLEAVE), 1)


class Sizes(NamedTuple):
    """The pipelines that a group of GPUs can make: the stages, the GPUs and the global batch of each."""

    pp: Ints
    gpus: Ints
    global_batch: Ints


class Candidates:
    """The layouts on up to `most_gpus` of the `offered` GPUs.

    A global batch that is left out follows the GPUs in use. So what runs on fewer servers runs on more too.
    """

    def __init__(
        self, cluster: Cluster, shape: ModelShape, options: TrainOptions, offered: Ints, most_gpus: int
    ) -> None:
        self.shape, self.options, self.base = shape, options, given_layout(options, shape, most_gpus)
        check_divides_model(shape, replace(self.base, pp=options["pp"] or min(2, shape.layers)))
        self.roofline = training_roofline(cluster, shape, self.base)
        working = self.working_gpus = offered[cluster.compute_health[offered] > 0]
        self.most_gpus = min(most_gpus, len(working))
        self._in_domains = np.sort(np.bincount(cluster.domain[working], minlength=1))[::-1]
        self._in_halls = np.bincount(cluster.hall[working], minlength=1)
        self._batch_divisors = divisors(self.base.global_batch)
        fewest_stages, most_stages = 2 if self.base.interleave > 1 else 1, min(shape.layers, _MOST_STAGES)
        self._pps = [options["pp"]] if options["pp"] else range(fewest_stages, most_stages + 1)
        self.most_interleave = options["interleave"] or _MOST_INTERLEAVE
        self.zeros = [self.base.zero] if options["zero"] is not None or options["fsdp"] else [1, 2, 3]
        self._sizes, self._limits = cache(self._find_sizes), cache(self._find_limits)

    def groups(self) -> Iterator[TrainLayout]:
        """Yield each choice of TP, CP, EP and micro-batch, on just the GPUs that exchange in every layer."""
        shape, given, base = self.shape, self.options, self.base
        tps = [tp for tp in valid_tps(shape) if tp <= self._in_domains[0]]
        cps = [cp for cp in divisors(base.seq_len) if cp == 1 or base.seq_len // cp >= _FEWEST_CONTEXT_TOKENS]
        eps = divisors(shape.experts.count) if shape.experts else [1]
        one_stage = replace(base, pp=1, interleave=1, fsdp=0)
        choices = (given["tp"], tps), (given["cp"], cps), (given["ep"], eps)
        for tp, cp, ep, micro_batch in product(
            *([held] if held else free for held, free in (*choices, (given["micro_batch"], _MICRO_BATCHES)))
        ):
            may_fold = tp > 1 and ep > 1 and not given["expert_tp"]
            for expert_tp in (0, 1) if may_fold else (base.expert_tp,):
                if (gpus := lcm(tp * cp, (expert_tp or tp) * ep)) <= self.most_gpus:
                    yield replace(
                        one_stage,
                        gpus=gpus,
                        tp=tp,
                        cp=cp,
                        ep=ep,
                        expert_tp=expert_tp,
                        micro_batch=micro_batch,
                    )

    def sizes(self, group: TrainLayout) -> Sizes:
        """Return each number of stages with each number of GPUs that is worth trying."""
        return self._sizes(group.tp, group.cp, group.gpus, group.micro_batch)

    def sized(self, group: TrainLayout, pp: int, gpus: int) -> TrainLayout:
        batch, base = self._batch_on(gpus), self.base
        return replace(
            group, pp=pp, gpus=gpus, global_batch=batch, fsdp=base.fsdp, interleave=base.interleave
        )

    def interleavings(self, layout: TrainLayout, is_short: bool) -> Iterator[TrainLayout]:
        held, stages = self.options["interleave"], layout.pp
        most = most_interleave(stages, is_short and not self.options["pp"])
        # These differ little from their neighbours, so they are tried only if they make equal chunks.
        close = (3, 5, 6, 7) if is_short else (5, 7)
        for interleave in [held] if held else range(1, most + 1):
            if not is_valid(self.shape, interleaved := replace(layout, interleave=interleave)):
                break
            if held or interleave not in close or self.shape.layers % (stages * interleave) == 0:
                yield interleaved

    def fitted(self, layout: TrainLayout) -> TrainLayout | None:
        """Return the layout with the least recomputation that fits, or None."""
        fitted = with_least_recompute(self.shape, layout, self.roofline, self.options)
        return fitted if fits_in_hbm(self.shape, fitted, self.roofline) else None

    def more_sharded(self, layout: TrainLayout, fitted: TrainLayout | None) -> TrainLayout | None:
        """Return the layout at the next ZeRO stage, if that could make it fit or recompute less."""
        is_settled = fitted and (fitted.recompute == "none" or not leaves_recompute_open(self.options))
        if is_settled or layout.zero == self.zeros[-1]:
            return None
        sharded = replace(layout, zero=layout.zero + 1)
        return sharded if sharded.scheduled_zero == sharded.zero else None

    def is_dominated(self, group: TrainLayout) -> bool:
        """Tell whether another group does the same work on the same GPUs with less traffic."""
        given, experts = self.options, self.shape.experts
        # Two ranks that split two sequences could each take one.
        if group.cp % 2 == group.micro_batch % 2 == 0 and not (
            given["cp"] or given["micro_batch"] or given["fsdp"]
        ):
            return True
        # The ranks that split some experts could each hold a few of them whole.
        may_fold = (
            experts
            and experts.count % (group.ep * group.etp) == 0
            and not (given["ep"] or given["expert_tp"])
        )
        return bool(may_fold) and group.ep > 1 and group.etp > 1

    def _batch_on(self, gpus: int) -> int:
        return self.options["global_batch"] or gpus * self.base.micro_batch

    def _find_sizes(self, tp: int, cp: int, group_gpus: int, micro_batch: int) -> Sizes:
        sizes = []
        stage_unit = lcm(group_gpus, tp * cp * (self.base.fsdp or 1))
        for pp in self._pps:
            replica, unit = tp * cp * pp, stage_unit * pp
            if self.options["global_batch"]:
                worth_trying = {dp * replica for dp in self._batch_divisors}
            else:  # Stages in whole domains have the fastest rings.
                units = unit, pp * lcm(stage_unit, gcd(int(self._in_domains[0]), self.most_gpus))
                worth_trying = {limit // one * one for limit in self._limits(tp, group_gpus) for one in units}
            for gpus in sorted(worth_trying, reverse=True):
                is_whole = 0 < gpus <= self.most_gpus and gpus % unit == 0
                if is_whole and self._batch_on(gpus) % (gpus // replica * micro_batch) == 0:
                    sizes.append((pp, gpus, self._batch_on(gpus)))
        return Sizes(*np.array(sizes, np.int64).reshape(-1, 3).T)

    def _find_limits(self, tp: int, group_gpus: int) -> set[int]:
        """Return all GPUs, the most with which no group straddles domains or halls, and smaller clusters.

        A thin network can make those faster: one hall, or 1, 2, 4 and so on domains.
        """
        domains, halls = self._in_domains, self._in_halls
        limits = [self.most_gpus, halls.max()]
        limits += [
            (counts // unit).sum() * unit for counts, unit in product((domains, halls), (tp, group_gpus))
        ]
        limits += [domains[: 2**power].sum() for power in range(len(domains).bit_length())]
        return {min(int(limit), self.most_gpus) for limit in limits}
