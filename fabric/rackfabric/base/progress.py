"""Support for long-running work: progress reports, and pausing the garbage collector.

The library reports progress, and only the command line shows it, as one bar that only moves forward.
A `stage` takes a share of the rest of the bar. Only the first activity to `report` within a stage moves the
bar. A stage that opens during that activity takes its share from the activity's current step.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

Watcher = Callable[[str, float, float], None]  # Called with the activity, the units done and their total.
_SHARE_BEFORE_WRITING = 0.8  # The rest of the bar is for files and plots.


@dataclass
class _BarSection:
    """The part of the bar that one stage fills, from `start` to `end`. The whole bar runs from 0 to 1."""

    end: float
    start: float = 0.0
    activity: str | None = None
    step_end: float = 0.0  # Where the bar will stand after the activity's current step.


@dataclass
class _ProgressBar:
    watcher: Watcher
    share: float = 0.0
    stages: list[_BarSection] = field(default_factory=lambda: [_BarSection(_SHARE_BEFORE_WRITING)])


_bar: ContextVar[_ProgressBar | None] = ContextVar("bar", default=None)


def report(activity: str, done: float, total: float, step: float = 1) -> None:
    """Report that `done` of `total` units of `activity` are finished, and that `step` more now begin.

    Only the text before a comma identifies the activity, so a count may follow one.
    """
    if (bar := _bar.get()) is None:
        return
    current, name = bar.stages[-1], activity.partition(",")[0]
    if current.activity is None:
        current.activity, current.start = name, bar.share
    if current.activity == name and total:
        bar.share = max(bar.share, current.start + (current.end - current.start) * min(done / total, 1))
        current.step_end = current.start + (current.end - current.start) * min((done + step) / total, 1)
    bar.watcher(activity, done, total)


def detail(activity: str, done: float, total: float) -> None:
    """Report an inner loop, which may run any number of times and so never moves the bar."""
    if (bar := _bar.get()) is not None:
        bar.watcher(activity, done, total)


def share_done() -> float:
    """Return how much of the bar is filled, from 0 to 1."""
    return bar.share if (bar := _bar.get()) else 0.0


@contextmanager
def stage(share: float, is_last: bool = False) -> Iterator[None]:
    """Give a block a `share` of the rest of the enclosing stage, or of the whole bar if `is_last`."""
    if (bar := _bar.get()) is None:
        yield
        return
    outer = bar.stages[-1]
    if is_last:
        end = 1.0
    elif outer.activity:
        end = max(bar.share, outer.step_end)
    else:
        end = outer.end
    bar.stages.append(_BarSection(bar.share + share * (end - bar.share)))
    try:
        yield
    finally:
        bar.share = max(bar.share, bar.stages.pop().end)


@contextmanager
def watched_by(watcher: Watcher | None) -> Iterator[None]:
    """Send every report made inside the block to `watcher`; None silences them."""
    token = _bar.set(_ProgressBar(watcher) if watcher else None)
    try:
        yield
    finally:
        _bar.reset(token)


@contextmanager
def garbage_collection_paused() -> Iterator[None]:
    """Pause the garbage collector, for work that makes many small objects and keeps them.

    Scanning those objects again and again took a third of a large run's time.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
