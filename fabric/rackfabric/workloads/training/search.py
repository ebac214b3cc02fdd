"""Find the fastest training layouts, by a best-first search that simulates only the promising ones.

A layout's *degrees* are its TP, PP, CP and EP, and a ranking has the best layout for each choice of them.
Candidates wait in a queue, ordered by a lower bound on their *cost*, the seconds for each sequence. The first
is refined: one more of its choices is made, or its bound is tightened, or at last it is simulated.

Within its budget the search is exact. Past it, it allows itself a *slack* that grows with its work: it
ignores what could gain no more than that.
"""

from dataclasses import dataclass
from enum import IntEnum
from heapq import heappop, heappush
from itertools import count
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
from rackfabric.workloads.training.candidates import Candidates
from rackfabric.workloads.training.layout import TrainLayout
from rackfabric.workloads.training.step import TrainingStep, TrainResult
from rackfabric.workloads.training.unhindered import followed_micro_batches


class _Refinement(IntEnum):
    """What happens to a candidate when it next comes first in the queue."""

    BOUND_GROUP = 0
    CHOOSE_STAGES = 1
    CHOOSE_INTERLEAVE = 2
    FIT_IN_MEMORY = 3
    BOUND_SCHEDULE = 4
    SIMULATE = 5


# Work is counted in simulated tasks and not in seconds, so that the same input gives the same ranking.
_TASKS_OF_REFINEMENT = dict(zip(_Refinement, (100, 20, 20, 40, 50, 0), strict=True))
_TASKS_FOR_A_STAGE = 700  # Planning its transfers, and solving their first meetings, costs as much.
_PASSES_FOR_A_TASK = 6  # when a bound follows a schedule
_GPUS_ROUTED_FREE = 2048  # Routing each further GPU costs about as much as simulating a task.
# The budget for each row of a ranking: for bounds, and as much for simulations. A short search has one row.
_TASKS_FOR_A_ROW = 12_000
_LEAST_BUDGET_ROWS = 10
_SLACK_FOR_A_ROW = 0.15  # what each row's worth of work beyond the budget adds
# The share of the slack that applies before each refinement. A tighter bound gets less.
_LOOSENESS = dict(zip(_Refinement, (1, 1, 1, 0.6, 0.5, 0), strict=True))
_LOOSEST_BOUND = 1.2  # Few steps take longer than this times their last bound.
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
    """All layouts take the same batch. If it is left out, a short search chooses it."""
    cluster = planner.cluster
    offered, most_gpus = np.arange(cluster.gpus), len(cluster.spread_ranks(ranks))
    candidates = Candidates(cluster, shape, options, offered, most_gpus)
    bounds = StepBounds(planner, candidates, place)
    if not options["global_batch"]:
        batch = _LayoutSearch(planner, candidates, bounds).best().global_batch
        candidates = Candidates(cluster, shape, {**options, "global_batch": batch}, offered, most_gpus)
    search = _LayoutSearch(planner, candidates, bounds, top)
    ranking = search.ranking()
    results = [best.result for best in ranking if best.result]
    considered = {
        (group.tp, pp, group.cp, group.ep)
        for group in candidates.groups()
        for pp in candidates.sizes(group).pp
    }
    certain = sum(best.cost_s <= search.least_untried_s for best in ranking)
    approximations = in_order(name for result in results for name in result.approximations)
    return SearchResult(results, len(considered), search.simulated, certain, approximations)


def best_layout(
    planner: Planner, shape: ModelShape, options: TrainOptions, offered: Ints, place: Placer
) -> TrainLayout:
    """Return the layout with the most tokens a second that a short search finds."""
    candidates = Candidates(planner.cluster, shape, options, offered, len(offered))
    bounds = StepBounds(planner, candidates, place)
    return _LayoutSearch(planner, candidates, bounds).best()


class _QueuedLayout(NamedTuple):
    bound_s: float
    order: int  # breaks ties
    layout: TrainLayout


class _SimulatedLayout(NamedTuple):
    cost_s: float
    layout: TrainLayout
    result: TrainResult | None  # A short search needs none.


class _LayoutSearch:
    """A search for a `ranking` of the `top` layouts or, without `top`, a short one for the `best`."""

    def __init__(self, planner: Planner, candidates: Candidates, bounds: StepBounds, top: int = 0) -> None:
        self._planner, self._candidates, self._bounds = planner, candidates, bounds
        self._top, self._is_short = top or 1, not top
        self._budget_rows = max(top, _LEAST_BUDGET_ROWS) if top else 1
        self._queues: dict[_Refinement, list[_QueuedLayout]] = {refinement: [] for refinement in _Refinement}
        self._order = count()
        self._best: dict[tuple[int, ...], _SimulatedLayout] = {}  # by degrees
        self._to_beat_s = inf  # the cost of the last row, once there are enough
        self._bound_tasks = self._simulated_tasks = 0
        self._has_valid_layouts = False
        self.simulated, self.least_untried_s = 0, inf

    def best(self) -> TrainLayout:
        return self._run() or self._ranked()[0].layout

    def ranking(self) -> list[_SimulatedLayout]:
        self._run()
        return self._ranked()

    def _run(self) -> TrainLayout | None:
        """Work through the queue. A short search may return a layout that has won without a run."""
        for group in self._candidates.groups():
            if not (self._is_short and self._candidates.is_dominated(group)):
                self._enqueue_group(_Refinement.BOUND_GROUP, group)
        while (refinement := self._next_refinement()) is not None:
            bound_s, _, layout = heappop(self._queues[refinement])
            rival = self._best.get(_degrees(layout)) if refinement > _Refinement.CHOOSE_STAGES else None
            to_beat_s = min(self._to_beat_s, rival.cost_s if rival else inf)
            slack = max(
                self._slack(self._simulated_tasks),
                self._slack(self._bound_tasks) * _LOOSENESS[refinement],
            )
            if bound_s * (1 + slack) >= to_beat_s:
                if bound_s < to_beat_s:
                    self.least_untried_s = min(self.least_untried_s, bound_s)
                continue
            is_first_run = refinement == _Refinement.SIMULATE and not self._best
            if is_first_run and self._is_short and self._wins_anyway(layout, bound_s):
                return layout
            progress.report("layouts", min(len(self._best), self._top), self._top)
            with progress.watched_by(None):
                self._refine(refinement, layout, bound_s)
        return None

    def _wins_anyway(self, layout: TrainLayout, bound_s: float) -> bool:
        """Tell whether a layout leads clearly, even after the slack that simulating it would add."""
        slack = self._slack(_tasks_to_simulate(self._step(layout)))
        return bound_s * _LOOSEST_BOUND < self._least_bound_s() * (1 + slack)

    def _slack(self, tasks: int) -> float:
        return _SLACK_FOR_A_ROW * max(tasks / _TASKS_FOR_A_ROW - self._budget_rows, 0)

    def _least_bound_s(self) -> float:
        return min((queue[0].bound_s for queue in self._queues.values() if queue), default=inf)

    def _next_refinement(self) -> _Refinement | None:
        """Return the refinement with the least bound. With slack, looser bounds count as higher."""
        if self._least_bound_s() >= self._to_beat_s:
            return None
        slack = self._slack(self._bound_tasks)
        return min(
            (kind for kind in reversed(_Refinement) if self._queues[kind]),
            key=lambda kind: self._queues[kind][0].bound_s * (1 + slack * _LOOSENESS[kind]),
        )

    def _ranked(self) -> list[_SimulatedLayout]:
        if self._best:
            # Rounded, so that layouts which take equally long keep the order in which they were found.
            return sorted(self._best.values(), key=lambda best: float(f"{best.cost_s:.9e}"))[: self._top]
        candidates, base = self._candidates, self._candidates.base
        if not self._has_valid_layouts:
            raise InputError(
                f"no layout with these options divides {base.gpus:,} GPUs or fewer and a global "
                f"batch of {base.global_batch:,}. Hold fewer options, or change the batch."
            )
        raise NoAnswerError(
            f"no layout of {candidates.shape.name} with these options fits {base.gpus:,} GPUs with "
            f"{format_size(candidates.roofline.hbm_bytes)} of HBM each. "
            "Add GPUs, shorten the sequences, or hold fewer options."
        )

    def _enqueue(self, bound_s: float, refinement: _Refinement, layout: TrainLayout) -> None:
        heappush(self._queues[refinement], _QueuedLayout(bound_s, next(self._order), layout))

    def _enqueue_group(self, refinement: _Refinement, group: TrainLayout) -> None:
        """Queue a group by the least bound of its pipelines."""
        if len((sizes := self._candidates.sizes(group)).pp):
            self._has_valid_layouts = True
            is_new = refinement == _Refinement.BOUND_GROUP
            steps_s = (self._bounds.of_kernels_s if is_new else self._bounds.of_model_s)(group, sizes)
            self._enqueue(float((steps_s / sizes.global_batch).min()), refinement, group)

    def _refine(self, refinement: _Refinement, layout: TrainLayout, bound_s: float) -> None:
        bounds, candidates = self._bounds, self._candidates

        def enqueue(step_s: float, refinement: _Refinement, refined: TrainLayout) -> None:
            self._enqueue(max(float(step_s) / refined.global_batch, bound_s), refinement, refined)

        self._bound_tasks += _TASKS_OF_REFINEMENT[refinement]
        match refinement:
            case _Refinement.BOUND_GROUP:
                self._enqueue_group(_Refinement.CHOOSE_STAGES, layout)
            case _Refinement.CHOOSE_STAGES:
                sizes = candidates.sizes(layout)
                for step_s, pp, gpus, batch in zip(bounds.of_model_s(layout, sizes), *sizes, strict=True):
                    if step_s / batch < self._to_beat_s:
                        enqueue(
                            step_s,
                            _Refinement.CHOOSE_INTERLEAVE,
                            candidates.sized(layout, int(pp), int(gpus)),
                        )
            case _Refinement.CHOOSE_INTERLEAVE:
                for interleaved in candidates.interleavings(layout, self._is_short):
                    enqueue(bounds.of_chunks_s(interleaved), _Refinement.FIT_IN_MEMORY, interleaved)
            case _Refinement.FIT_IN_MEMORY:
                if fitted := candidates.fitted(layout):
                    enqueue(bounds.of_chunks_s(fitted), _Refinement.BOUND_SCHEDULE, fitted)
                if sharded := candidates.more_sharded(layout, fitted):
                    enqueue(bounds.of_chunks_s(sharded), _Refinement.FIT_IN_MEMORY, sharded)
            case _Refinement.BOUND_SCHEDULE:
                passes = (
                    2
                    * layout.pp
                    * layout.interleave
                    * followed_micro_batches(layout.pp, layout.micro_batches)
                )
                self._bound_tasks += passes // _PASSES_FOR_A_TASK + _tasks_to_route(layout) // layout.pp
                enqueue(bounds.of_schedule_s(layout, estimates=self._is_short), _Refinement.SIMULATE, layout)
            case _Refinement.SIMULATE:
                self._simulate(self._step(layout))

    def _step(self, layout: TrainLayout) -> TrainingStep:
        cluster = self._planner.cluster
        return TrainingStep(
            cluster, self._bounds.gpus_of(layout), self._candidates.shape, layout, cluster.gpus
        )

    @garbage_collection_paused()
    def _simulate(self, step: TrainingStep) -> None:
        layout = step.layout
        [run] = run_alone(self._planner, Job("train", step.gpus, workload=step)).jobs
        self.simulated += 1
        self._simulated_tasks += max(_tasks_to_simulate(step), len(run.tasks))
        cost_s, rival = run.time_s / layout.global_batch, self._best.get(_degrees(layout))
        if not rival or cost_s < rival.cost_s:
            self._best[_degrees(layout)] = _SimulatedLayout(
                cost_s, layout, None if self._is_short else run.summary()
            )
            if len(self._best) >= self._top:
                self._to_beat_s = self._ranked()[-1].cost_s


def _tasks_to_route(layout: TrainLayout) -> int:
    return max(layout.gpus - _GPUS_ROUTED_FREE, 0)


def _tasks_to_simulate(step: TrainingStep) -> int:
    return step.usual_tasks + _TASKS_FOR_A_STAGE * step.layout.pp + _tasks_to_route(step.layout)
