"""How long work tells whoever is watching. The library reports; only the command line shows.

A run has one bar, which only moves forward. A `stage` takes a share of what is left of it. Within a stage,
the first activity to `report` moves the bar. A stage inside that activity moves it through the present step.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

Watcher = Callable[[str, float, float], None]
_BEFORE_WRITING = 0.8  # The rest of the bar is for files and plots.


@dataclass
class _Stage:
    end: float
    start: float = 0.0
    activity: str | None = None
    step_end: float = 0.0  # where the bar will stand after the activity's present step


@dataclass
class _Bar:
    watcher: Watcher
    share: float = 0.0
    stages: list[_Stage] = field(default_factory=lambda: [_Stage(_BEFORE_WRITING)])


_bar: ContextVar[_Bar | None] = ContextVar("bar", default=None)


def report(activity: str, done: float, total: float, step: float = 1) -> None:
    """Say that `done` of `total` units of `activity` are behind us, and that a `step` of more begins.

    What follows a comma in `activity` may vary.
    """
    if (bar := _bar.get()) is None:
        return
    own, name = bar.stages[-1], activity.partition(",")[0]
    if own.activity is None:
        own.activity, own.start = name, bar.share
    if own.activity == name and total:
        bar.share = max(bar.share, own.start + (own.end - own.start) * min(done / total, 1))
        own.step_end = own.start + (own.end - own.start) * min((done + step) / total, 1)
    bar.watcher(activity, done, total)


def detail(activity: str, done: float, total: float) -> None:
    """Report an inner loop, which may run any number of times and so never moves the bar."""
    if (bar := _bar.get()) is not None:
        bar.watcher(activity, done, total)


def share_done() -> float:
    return bar.share if (bar := _bar.get()) else 0.0


@contextmanager
def stage(share: float, is_last: bool = False) -> Iterator[None]:
    """Give a block a `share` of what is left of the stage around it or, if it `is_last`, of the whole bar."""
    if (bar := _bar.get()) is None:
        yield
        return
    outer = bar.stages[-1]
    end = 1.0 if is_last else max(bar.share, outer.step_end) if outer.activity else outer.end
    bar.stages.append(_Stage(bar.share + share * (end - bar.share)))
    try:
        yield
    finally:
        bar.share = max(bar.share, bar.stages.pop().end)


@contextmanager
def watched_by(watcher: Watcher | None) -> Iterator[None]:
    """Send every report made inside the block to `watcher`; None silences them."""
    token = _bar.set(_Bar(watcher) if watcher else None)
    try:
        yield
    finally:
        _bar.reset(token)
