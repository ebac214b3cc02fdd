"""Progress on standard error: one line in a terminal, an occasional one in a log, none for a quick run."""

import os
import sys
import time
from contextlib import suppress
from typing import Self

from rackfabric.base import progress
from rackfabric.base.errors import TERMINAL_WIDTH, printable

_QUIET_S = 1.5
_TERMINAL_EVERY_S = 0.1
_LOG_EVERY_S = 5.0
_showing = False


class Status:
    def __init__(self) -> None:
        self._terminal = sys.stderr.isatty()
        self._started_s = time.monotonic()
        self._next_s = self._started_s + (_QUIET_S if self._terminal else _LOG_EVERY_S)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        clear()

    def show(self, activity: str, done: float, total: float) -> None:
        global _showing
        now_s = time.monotonic()
        if now_s < self._next_s:
            return
        self._next_s = now_s + (_TERMINAL_EVERY_S if self._terminal else _LOG_EVERY_S)
        line = f"[{now_s - self._started_s:.0f} s] {progress.share_done():.0%}: {printable(activity)}"
        if self._terminal:  # A line that wraps could not be wiped.
            line = line[: columns() - 1]
        with suppress(BrokenPipeError):
            print(f"\r\x1b[K{line}" if self._terminal else f"{line}\n", end="", file=sys.stderr, flush=True)
        _showing = self._terminal


def columns() -> int:
    """Return the width of standard error, which may be a terminal while standard output is piped."""
    try:
        return os.get_terminal_size(sys.stderr.fileno()).columns or TERMINAL_WIDTH
    except (OSError, ValueError):  # It is a file or a pipe.
        return TERMINAL_WIDTH


def clear() -> None:
    """Wipe the progress line, before anything else is printed."""
    global _showing
    if _showing:
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)
        _showing = False
