"""How long work tells whoever is watching. The library reports; only the command line shows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Watcher = Callable[[str, float, float], None]
_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


def report(activity: str, done: float, total: float) -> None:
    """Say that `done` of `total` units of `activity` are behind us."""
    watcher = _watcher.get()
    if watcher is not None:
        watcher(activity, done, total)


@contextmanager
def watched_by(watcher: Watcher | None) -> Iterator[None]:
    """Send every report made inside the block to `watcher`; None silences them."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)
