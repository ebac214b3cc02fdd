"""The one clock."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from math import inf

Action = Callable[[], None]


class EventQueue:
    """Runs actions in order of time; those due together run in the order they were added."""

    def __init__(self) -> None:
        self.now_s = 0.0
        self._due: list[tuple[float, int, Action]] = []
        self._order = count()

    @property
    def next_s(self) -> float:
        """When the next action is due; inf if there is none."""
        return self._due[0][0] if self._due else inf

    def at(self, time_s: float, action: Action) -> None:
        if time_s < inf:
            heappush(self._due, (time_s, next(self._order), action))

    def run_next(self) -> bool:
        """Run the next action, and tell whether there was one."""
        if not self._due:
            return False
        self.now_s, _, action = heappop(self._due)
        action()
        return True
