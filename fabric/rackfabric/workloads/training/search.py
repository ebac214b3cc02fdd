"""Rank the training layouts that fit, by simulating those that could be among the fastest.

A cut is a choice of tp, pp, cp and ep. Layouts wait in a queue, ordered by a lower bound on their step time.
The first is checked with a tighter and slower bound, and queued again: first by its chunks, then by the
transfers within a pass, then by its gradients. Only one that is still first after all these is simulated.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from heapq import heappop, heappush
from itertools import count, product

import numpy as np

from rackfabric.base import progress
from rackfabric.base.arrays import Ints
from rackfabric.base.errors import InputError, NoAnswerError
from rackfabric.base.units import format_size
from rackfabric.engine.planner import Planner
from rackfabric.engine.simulation import run_alone
from rackfabric.jobs.job import Job
from rackfabric.results import Result, Row, flat_row
from rackfabric.workloads.llm.options import TrainOptions
from rackfabric.workloads.llm.shape import ModelShape
from rackfabric.workloads.training.bounds import Placer, StepBounds
from rackfabric.workloads.training.defaults import divides, is_chosen_by_hand, with_defaults
from rackfabric.workloads.training.layout import (
    Layout,
    check_model_cuts,
    divisors,
    tensor_sizes,
)
from rackfabric.workloads.training.memory import least_state_bytes, peak_memory
from rackfabric.workloads.training.recompute import least_that_fits
from rackfabric.workloads.training.result import TrainResult
from rackfabric.workloads.training.step import TrainingStep

_MICRO_BATCHES, _INTERLEAVES = (1, 2, 4), (1, 2, 3, 4, 5, 6, 7, 8)
_MOST_STAGES, _FEWEST_CONTEXT_TOKENS = 32, 2048
_MOST_PASSES_A_ROUND = 576  # stages x chunks, which a simulation's cost follows
# Work is bounded by counts and not by the clock, so that the same input gives the same ranking.
_CUT, _CHUNKS, _PASSES, _STEP = range(4)
_CHECKS_FOR_A_ROW = {_CUT: 400, _CHUNKS: 150, _PASSES: 30, _STEP: 6}
_TASKS_FOR_A_ROW = 12_000
_SHORT_EFFORT = 2  # in rows
_GPUS_ROUTED_FREE = 2048  # routing each further GPU costs about as much as simulating a task


@dataclass(frozen=True)
class SearchResult(Result):
    """The fastest `layouts`, best first, each with its own tp, pp, cp and ep and its best other settings.

    `considered` cuts divide the model and the batch, and `simulated` layouts were run. No layout that was
    not run could beat the first `certain` of the list, which is all of it unless the search met its limit.
    """

    layouts: list[TrainResult]
    considered: int
    simulated: int
    certain: int

    @property
    def rows(self) -> list[Row]:
        return [{"rank": rank, **flat_row(layout)} for rank, layout in enumerate(self.layouts, 1)]


def rank_layouts(
    planner: Planner, shape: ModelShape, options: TrainOptions, ranks: int | None, top: int, place: Placer
) -> SearchResult:
    cluster = planner.cluster
    search = _Search(
        planner, shape, options, np.arange(cluster.gpus), len(cluster.spread_ranks(ranks)), place
    )
    considered = search.fill()
    untried_s = search.run(top, effort=max(top, 10))
    layouts = search.ranking()[:top]
    certain = sum(result.step_time_s <= untried_s for result in layouts)
    return SearchResult(layouts, considered, search.checks[_STEP], certain)


def best_layout(
    planner: Planner, shape: ModelShape, options: TrainOptions, offered: Ints, place: Placer
) -> Layout:
    """Return the fastest layout that a short search finds. A study makes one for each of its designs."""
    search = _Search(planner, shape, options, offered, len(offered), place)
    search.fill()
    if only := search.only_layout():
        return only
    return search.run_short()


def _cut_of(layout: Layout) -> tuple[int, ...]:
    return layout.tp, layout.pp, layout.cp, layout.ep


def _worth_trying(interleave: int, stages: int, layers: int) -> bool:
    if interleave in (5, 7) and layers % (stages * interleave):
        return False  # too like their neighbours, unless they make equal chunks
    return interleave == 1 or stages * stages * interleave <= _MOST_PASSES_A_ROUND


class _Search:
    """A search among layouts of at `most` so many of the `offered` GPUs."""

    def __init__(
        self,
        planner: Planner,
        shape: ModelShape,
        options: TrainOptions,
        offered: Ints,
        most: int,
        place: Placer,
    ) -> None:
        cluster = planner.cluster
        base = with_defaults(options, shape, most)
        check_model_cuts(shape, replace(base, pp=options["pp"] or min(2, shape.layers)))
        self._working = offered[cluster.compute_health[offered] > 0]
        self._planner, self._shape, self._options, self._base = planner, shape, options, base
        self._place = place
        self.bounds = StepBounds(planner, shape, base, place)
        self.best: dict[tuple[int, ...], TrainResult] = {}
        self._layouts: dict[int, Layout] = {}  # by the id of their results in `best`
        self.checks: Counter[int] = Counter()
        self._queue: list[tuple[float, int, int, Layout]] = []
        self._order = count()
        self._tasks = 0

    def _enqueue(self, bound_s: float, check: int, layout: Layout) -> None:
        heappush(self._queue, (bound_s, next(self._order), check, layout))

    def ranking(self) -> list[TrainResult]:
        if not self.best:
            raise NoAnswerError(
                f"no layout of {self._shape.name} with these options fits {self._base.gpus:,} GPUs with "
                f"{format_size(self.bounds.roofline.hbm_bytes)} of HBM each. "
                "Add racks, shorten the sequences, or hold fewer options."
            )
        # Rounded, so that layouts which take equally long keep the order in which they were found.
        return sorted(self.best.values(), key=lambda result: float(f"{result.step_time_s:.9e}"))

    def fill(self) -> int:
        """Queue every cut that divides and whose state could fit, and return how many divide."""
        cuts = set()
        deepest = self._options["interleave"] or _INTERLEAVES[-1]
        for layout in self._cuts():
            cuts.add(_cut_of(layout))
            if least_state_bytes(self._shape, layout.gpus) <= self.bounds.roofline.hbm_bytes:
                self._enqueue(self.bounds.of_model_s(replace(layout, interleave=deepest)), _CUT, layout)
        if not cuts:
            raise InputError(
                f"no layout with these options divides {self._base.gpus:,} GPUs or fewer and a global "
                "batch of "
                f"{self._base.global_batch:,}. Hold fewer options, or change the batch."
            )
        return len(cuts)

    def only_layout(self) -> Layout | None:
        """Return the layout, if the options that are held leave just one, which needs no simulation."""
        variants = list(self._variants(self._queue[0][3])) if len(self._queue) == 1 else []
        return variants[0] if len(variants) == 1 else None

    def _cuts(self) -> Iterator[Layout]:
        shape, given, base, cluster = self._shape, self._options, self._base, self._planner.cluster
        working, in_halls = (
            np.bincount(of[self._working], minlength=1) for of in (cluster.domain, cluster.hall)
        )
        rack, most = int(working.max()), min(base.gpus, int(working.sum()))
        tps = [tp for tp in tensor_sizes(shape) if tp <= rack]
        pps = range(1 + (base.interleave > 1), min(shape.layers, _MOST_STAGES) + 1)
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
        for tp, pp, cp, ep, micro in product(*([held] if held else free for held, free in choices)):
            plain = replace(base, tp=tp, pp=pp, cp=cp, ep=ep, micro_batch=micro)
            whole_experts = (
                [replace(plain, expert_tp=1)] if tp > 1 and ep > 1 and not given["expert_tp"] else []
            )
            for cut in (plain, *whole_experts):
                sizes = [
                    gpus
                    for dp in dps
                    if (gpus := dp * tp * pp * cp) <= most
                    and gpus % (pp * cut.block) == 0
                    and base.global_batch % (dp * micro) == 0
                ]
                # The most GPUs, and the most with which no tensor or expert group straddles racks or halls.
                room = [int((working // unit).sum()) * unit for unit in (tp, cut.block)]
                room.append(int((in_halls // cut.block).sum()) * cut.block)
                aligned = [next((n for n in sizes if n <= gpus), 0) for gpus in room]
                for gpus in sorted({*sizes[:1], *aligned} - {0}):
                    if divides(shape, layout := replace(cut, gpus=gpus)):
                        yield layout

    def _variants(self, cut: Layout) -> Iterator[Layout]:
        """Yield each interleave with the least recomputation that fits, then with more sharding for less."""
        given, roofline = self._options, self.bounds.roofline
        is_free = given["recompute"] in (None, "auto", "partial") and not is_chosen_by_hand(given)
        for interleave in [cut.interleave] if given["interleave"] else _INTERLEAVES:
            if not divides(self._shape, replace(cut, interleave=interleave)):
                break
            if not given["interleave"] and not _worth_trying(interleave, cut.pp, self._shape.layers):
                continue
            for zero in [cut.zero] if given["zero"] is not None or given["fsdp"] else [1, 2, 3]:
                layout = replace(cut, interleave=interleave, zero=zero)
                if is_free:
                    layout = least_that_fits(self._shape, layout, roofline, given["recompute"] == "partial")
                if peak_memory(self._shape, layout, roofline.fused_attention).total <= roofline.hbm_bytes:
                    yield layout
                    if not is_free or layout.recompute == "none":
                        break

    def run_short(self) -> Layout:
        """Spend the effort twice: without a pipeline, then with one. Pipelines alone would use it up."""
        queued = sorted(self._queue)
        for has_pipeline in (False, True):
            self._queue = [entry for entry in queued if (entry[3].pp > 1) == has_pipeline]
            self.checks, self._tasks = Counter(), 0
            self.run(1, _SHORT_EFFORT)
        return self._layouts[id(self.ranking()[0])]

    def run(self, top: int, effort: int) -> float:
        """Work through the queue, and return the lowest bound of the layouts that a limit left untried."""
        to_beat_s, untried_s = (
            min((result.step_time_s for result in self.best.values()), default=np.inf),
            np.inf,
        )
        while self._queue and self._queue[0][0] < to_beat_s:
            bound_s, _, check, layout = heappop(self._queue)
            rival = self.best.get(_cut_of(layout))
            if rival and bound_s >= rival.step_time_s:
                continue
            # Past a limit, the search only fills the list.
            if self._is_at_limit(check, effort) and (rival or len(self.best) >= top):
                untried_s = min(untried_s, bound_s)
                continue
            self.checks[check] += 1
            self._tasks += max(layout.gpus - _GPUS_ROUTED_FREE, 0) * (check >= _PASSES)
            progress.report("layouts", min(len(self.best), top), top)
            with progress.watched_by(None):
                self._check(check, layout)
            if check == _STEP and len(self.best) >= top:
                to_beat_s = self.ranking()[top - 1].step_time_s
        return untried_s

    def _is_at_limit(self, check: int, rows: int) -> bool:
        return self.checks[check] >= _CHECKS_FOR_A_ROW[check] * rows or self._tasks >= _TASKS_FOR_A_ROW * rows

    def _check(self, check: int, layout: Layout) -> None:
        if check == _CUT:
            for variant in self._variants(layout):
                self._enqueue(self.bounds.of_chunks_s(variant), _CHUNKS, variant)
        elif check == _CHUNKS:
            self._enqueue(self.bounds.of_passes_s(layout), _PASSES, layout)
        elif check == _PASSES:
            self._enqueue(self.bounds.of_step_s(layout), _STEP, layout)
        else:
            cluster, cut = self._planner.cluster, _cut_of(layout)
            step = TrainingStep(cluster, self._place(layout), self._shape, layout, cluster.gpus)
            [run] = run_alone(self._planner, Job("train", step.gpus, workload=step)).jobs
            result: TrainResult = run.summary()
            self._tasks += len(run.tasks) + (len(run.shorter.tasks) if run.shorter else 0)
            if cut not in self.best or result.step_time_s < self.best[cut].step_time_s:
                self.best[cut], self._layouts[id(result)] = result, layout
