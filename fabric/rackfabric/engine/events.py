"""The one clock."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import TypeVarTuple

Arguments = TypeVarTuple("Arguments")


class EventQueue:
    """Runs actions in order of time; those due together run in the order they were added."""

    def __init__(self) -> None:
        self.now_s = 0.0
        self.next_s = inf  # when the next action is due
        self._due: list[tuple[float, int, Callable[..., None], tuple[object, ...]]] = []
        self._order = count()

    def at(self, time_s: float, action: Callable[[*Arguments], None], *arguments: *Arguments) -> None:
        if time_s < inf:
            heappush(self._due, (time_s, next(self._order), action, arguments))
            if time_s < self.next_s:
                self.next_s = time_s

    def clear(self) -> None:
        self._due.clear()
        self.next_s = inf

    def run_next(self) -> bool:
        """Run the next action, and tell whether there was one."""
        if not (due := self._due):
            return False
        self.now_s, _, action, arguments = heappop(due)
        self.next_s = due[0][0] if due else inf
        action(*arguments)
        return True
