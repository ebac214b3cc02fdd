"""Rank the training layouts that fit, by a best-first search that simulates only the promising ones.

A layout's *degrees* are its TP, PP, CP and EP, and the ranking has the best layout for each choice of them.
Layouts wait in a queue, ordered by a lower bound on their step time. The first in the queue gets a tighter
and slower bound, and is queued again. A layout is simulated once it comes first with the tightest bound.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from heapq import heappop, heappush
from itertools import count, product
from math import inf
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from rackfabric.base import progress
from rackfabric.base.approximations import Approximation, in_order
from rackfabric.base.arrays import Ints
from rackfabric.base.errors import InputError, NoAnswerError
from rackfabric.base.progress import garbage_collection_paused
from rackfabric.base.units import format_size
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.simulation import run_alone
from rackfabric.jobs.job import Job
from rackfabric.view.result import Result
from rackfabric.view.table import Row
from rackfabric.workloads.llm.shape import ModelShape
from rackfabric.workloads.options import TrainOptions
from rackfabric.workloads.training.bounds import Placer, StepBounds
from rackfabric.workloads.training.defaults import leaves_recompute_open, with_defaults, with_least_recompute
from rackfabric.workloads.training.layout import (
    TrainLayout,
    check_divides_model,
    divisors,
    is_valid,
    valid_tps,
)
from rackfabric.workloads.training.memory import fits_in_hbm, least_state_bytes
from rackfabric.workloads.training.step import TrainingStep, TrainResult


class _Refinement(IntEnum):
    """What happens to a layout when it next comes first in the queue."""

    CHOOSE_VARIANTS = 0
    BOUND_PASSES = 1
    BOUND_STEP = 2
    SIMULATE = 3


_MICRO_BATCHES = (1, 2, 4)
_INTERLEAVES = (1, 2, 3, 4, 5, 6, 7, 8)
_MOST_STAGES = 32
_FEWEST_CONTEXT_TOKENS = 2048
_MOST_PASSES_A_ROUND = 576  # stages x stages x interleave, which the time to simulate a step follows
# The budget of work is for each row of the ranking. It is in counts and not in seconds, so that the same
# input gives the same ranking.
_REFINEMENTS_FOR_A_ROW = dict(zip(_Refinement, (400, 150, 30, 6), strict=True))
_TASKS_FOR_A_ROW = 12_000
_GPUS_ROUTED_FREE = 2048  # Routing each further GPU costs about as much as simulating a task.
_LEAST_BUDGET_ROWS, _SHORT_BUDGET_ROWS = 10, 2
_degrees = attrgetter("tp", "pp", "cp", "ep")


@dataclass(frozen=True)
class SearchResult(Result):
    """The fastest `layouts`, best first, each with its own tp, pp, cp and ep and its best other settings.

    `considered` choices of those four divide the model and the batch, and `simulated` layouts were run. No
    layout that was not run could beat the first `certain` of the list. That is the whole list, unless the
    search used up its budget.
    """

    layouts: list[TrainResult]
    considered: int
    simulated: int
    certain: int
    approximations: list[Approximation]

    @property
    def rows(self) -> list[Row]:
        return [{"rank": rank, **layout.rows[0]} for rank, layout in enumerate(self.layouts, 1)]


def rank_layouts(
    planner: Planner, shape: ModelShape, options: TrainOptions, ranks: int | None, top: int, place: Placer
) -> SearchResult:
    cluster = planner.cluster
    most_gpus = len(cluster.spread_ranks(ranks))
    search = _LayoutSearch(planner, shape, options, np.arange(cluster.gpus), most_gpus, place)
    considered = search.fill_queue()
    untried_s = search.run(top, budget_rows=max(top, _LEAST_BUDGET_ROWS))
    results = [best.result for best in search.ranking()[:top]]
    certain = sum(result.step_time_s <= untried_s for result in results)
    approximations = in_order(name for result in results for name in result.approximations)
    simulated = search.refinements[_Refinement.SIMULATE]
    return SearchResult(results, considered, simulated, certain, approximations)


def best_layout(
    planner: Planner, shape: ModelShape, options: TrainOptions, offered: Ints, place: Placer
) -> TrainLayout:
    """Return the fastest layout that a short search finds. A study searches once for each of its designs."""
    search = _LayoutSearch(planner, shape, options, offered, len(offered), place)
    search.fill_queue()
    return search.run_short()


def _is_worth_trying(interleave: int, stages: int, layers: int) -> bool:
    if interleave in (5, 7) and layers % (stages * interleave):
        return False  # These differ little from 4, 6 and 8, unless they make equal chunks.
    return interleave == 1 or stages * stages * interleave <= _MOST_PASSES_A_ROUND


class _QueuedLayout(NamedTuple):
    bound_s: float
    order: int  # breaks ties
    refinement: _Refinement
    layout: TrainLayout


class _SimulatedLayout(NamedTuple):
    layout: TrainLayout
    result: TrainResult


class _LayoutSearch:
    """A search among the layouts that use up to `most_gpus` of the `offered` GPUs."""

    def __init__(
        self,
        planner: Planner,
        shape: ModelShape,
        options: TrainOptions,
        offered: Ints,
        most_gpus: int,
        place: Placer,
    ) -> None:
        base = with_defaults(options, shape, most_gpus)
        check_divides_model(shape, replace(base, pp=options["pp"] or min(2, shape.layers)))
        self._planner, self._shape, self._options, self._base = planner, shape, options, base
        self._working_gpus = offered[planner.cluster.compute_health[offered] > 0]
        self._bounds = StepBounds(planner, shape, base, place)
        self._queue: list[_QueuedLayout] = []
        self._order = count()
        self._best: dict[tuple[int, ...], _SimulatedLayout] = {}  # by degrees
        self.refinements: Counter[_Refinement] = Counter()
        self._tasks = 0

    def fill_queue(self) -> int:
        """Queue each valid layout whose state could fit. Return the number of valid choices of degrees."""
        degrees = set()
        most_interleave = self._options["interleave"] or _INTERLEAVES[-1]
        for layout in self._valid_layouts():
            degrees.add(_degrees(layout))
            if least_state_bytes(self._shape, layout.gpus) <= self._bounds.roofline.hbm_bytes:
                bound_s = self._bounds.of_model_s(replace(layout, interleave=most_interleave))
                self._enqueue(bound_s, _Refinement.CHOOSE_VARIANTS, layout)
        if not degrees:
            raise InputError(
                f"no layout with these options divides {self._base.gpus:,} GPUs or fewer and a global "
                f"batch of {self._base.global_batch:,}. Hold fewer options, or change the batch."
            )
        return len(degrees)

    def run(self, top: int, budget_rows: int) -> float:
        """Work through the queue. Return the lowest bound of the layouts that the budget left untried."""
        to_beat_s = min((best.result.step_time_s for best in self._best.values()), default=inf)
        untried_s = inf
        while self._queue and self._queue[0].bound_s < to_beat_s:
            bound_s, _, refinement, layout = heappop(self._queue)
            rival = self._best.get(_degrees(layout))
            if rival and bound_s >= rival.result.step_time_s:
                continue
            # Past its budget, the search goes on only to fill the ranking.
            is_over_budget = (
                self.refinements[refinement] >= _REFINEMENTS_FOR_A_ROW[refinement] * budget_rows
                or self._tasks >= _TASKS_FOR_A_ROW * budget_rows
            )
            if is_over_budget and (rival or len(self._best) >= top):
                untried_s = min(untried_s, bound_s)
                continue
            self.refinements[refinement] += 1
            if refinement >= _Refinement.BOUND_STEP:
                self._tasks += max(layout.gpus - _GPUS_ROUTED_FREE, 0)
            progress.report("layouts", min(len(self._best), top), top)
            with progress.watched_by(None):
                self._refine(refinement, layout)
            if refinement == _Refinement.SIMULATE and len(self._best) >= top:
                to_beat_s = self.ranking()[top - 1].result.step_time_s
        return untried_s

    def run_short(self) -> TrainLayout:
        """Search with a small budget. Pipelines would use it all, so layouts without one get their own."""
        if len(self._queue) == 1 and len(variants := list(self._variants(self._queue[0].layout))) == 1:
            return variants[0]  # The options leave just one layout, which needs no simulation.
        queued = sorted(self._queue)
        for has_pipeline in (False, True):
            self._queue = [entry for entry in queued if (entry.layout.pp > 1) == has_pipeline]
            self.refinements, self._tasks = Counter(), 0
            self.run(1, _SHORT_BUDGET_ROWS)
        return self.ranking()[0].layout

    def ranking(self) -> list[_SimulatedLayout]:
        if not self._best:
            raise NoAnswerError(
                f"no layout of {self._shape.name} with these options fits {self._base.gpus:,} GPUs with "
                f"{format_size(self._bounds.roofline.hbm_bytes)} of HBM each. "
                "Add racks, shorten the sequences, or hold fewer options."
            )
        # Rounded, so that layouts which take equally long keep the order in which they were found.
        return sorted(self._best.values(), key=lambda best: float(f"{best.result.step_time_s:.9e}"))

    def _enqueue(self, bound_s: float, refinement: _Refinement, layout: TrainLayout) -> None:
        heappush(self._queue, _QueuedLayout(bound_s, next(self._order), refinement, layout))

    def _valid_layouts(self) -> Iterator[TrainLayout]:
        """Yield each choice of degrees and micro-batch, on each number of GPUs that is worth trying."""
        shape, given, base, cluster = self._shape, self._options, self._base, self._planner.cluster
        in_racks = np.bincount(cluster.domain[self._working_gpus], minlength=1)
        in_halls = np.bincount(cluster.hall[self._working_gpus], minlength=1)
        most_gpus = min(base.gpus, len(self._working_gpus))
        tps = [tp for tp in valid_tps(shape) if tp <= in_racks.max()]
        pps = range(2 if base.interleave > 1 else 1, min(shape.layers, _MOST_STAGES) + 1)
        cps = [cp for cp in divisors(base.seq_len) if cp == 1 or base.seq_len // cp >= _FEWEST_CONTEXT_TOKENS]
        eps = divisors(shape.experts.count) if shape.experts else [1]
        choices = (
            (given["tp"], tps),
            (given["pp"], pps),
            (given["cp"], cps),
            (given["ep"], eps),
            (given["micro_batch"], _MICRO_BATCHES),
        )
        dps = divisors(base.global_batch)[::-1]
        for tp, pp, cp, ep, micro_batch in product(*([held] if held else free for held, free in choices)):
            layouts = [replace(base, tp=tp, pp=pp, cp=cp, ep=ep, micro_batch=micro_batch)]
            if tp > 1 and ep > 1 and not given["expert_tp"]:
                layouts.append(replace(layouts[0], expert_tp=1))
            for layout in layouts:
                group = layout.group_gpus
                sizes = [
                    gpus
                    for dp in dps
                    if (gpus := dp * tp * pp * cp) <= most_gpus
                    and gpus % (pp * group) == 0
                    and base.global_batch % (dp * micro_batch) == 0
                ]
                # The most GPUs, and the most with which no tensor or expert group straddles racks or halls.
                limits = [most_gpus]
                for counts, unit in ((in_racks, tp), (in_racks, group), (in_halls, group)):
                    limits.append(int((counts // unit).sum()) * unit)
                largest = {next((gpus for gpus in sizes if gpus <= limit), 0) for limit in limits}
                for gpus in sorted(largest - {0}):
                    if is_valid(shape, sized := replace(layout, gpus=gpus)):
                        yield sized

    def _variants(self, layout: TrainLayout) -> Iterator[TrainLayout]:
        """Yield each interleave with the least recomputation that fits.

        If that is any at all, yield higher ZeRO stages too, which need less of it.
        """
        shape, given, roofline = self._shape, self._options, self._bounds.roofline
        zeros = [layout.zero] if given["zero"] is not None or given["fsdp"] else [1, 2, 3]
        for interleave in [layout.interleave] if given["interleave"] else _INTERLEAVES:
            if not is_valid(shape, interleaved := replace(layout, interleave=interleave)):
                break
            if not given["interleave"] and not _is_worth_trying(interleave, layout.pp, shape.layers):
                continue
            for zero in zeros:
                variant = with_least_recompute(shape, replace(interleaved, zero=zero), roofline, given)
                if fits_in_hbm(shape, variant, roofline):
                    yield variant
                    if not leaves_recompute_open(given) or variant.recompute == "none":
                        break

    def _refine(self, refinement: _Refinement, layout: TrainLayout) -> None:
        if refinement == _Refinement.CHOOSE_VARIANTS:
            for variant in self._variants(layout):
                self._enqueue(self._bounds.of_chunks_s(variant), _Refinement.BOUND_PASSES, variant)
        elif refinement == _Refinement.BOUND_PASSES:
            self._enqueue(self._bounds.of_passes_s(layout), _Refinement.BOUND_STEP, layout)
        elif refinement == _Refinement.BOUND_STEP:
            self._enqueue(self._bounds.of_step_s(layout), _Refinement.SIMULATE, layout)
        else:
            self._simulate(layout)

    @garbage_collection_paused()
    def _simulate(self, layout: TrainLayout) -> None:
        cluster = self._planner.cluster
        step = TrainingStep(cluster, self._bounds.gpus_of(layout), self._shape, layout, cluster.gpus)
        [run] = run_alone(self._planner, Job("train", step.gpus, workload=step)).jobs
        result: TrainResult = run.summary()
        self._tasks += len(run.tasks) + (len(run.shorter.tasks) if run.shorter else 0)
        rival = self._best.get(_degrees(layout))
        if not rival or result.step_time_s < rival.result.step_time_s:
            self._best[_degrees(layout)] = _SimulatedLayout(layout, result)
