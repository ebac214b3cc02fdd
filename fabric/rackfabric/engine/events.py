"""The one clock, and processors whose compute slows while transfers take a share of them."""

from collections.abc import Callable
from functools import partial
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


class Processor:
    """Compute runs at full speed less the largest share that any running transfer takes."""

    def __init__(self, events: EventQueue) -> None:
        self._events = events
        self._taken: list[float] = []
        self._left_s: dict[Action, float] = {}
        self._since_s = 0.0
        self._version = 0

    def compute(self, time_s: float, then: Action) -> None:
        self._settle()
        self._left_s[then] = time_s
        self._expect()

    def take(self, share: float) -> None:
        self._settle()
        self._taken.append(share)
        self._expect()

    def give_back(self, share: float) -> None:
        self._settle()
        self._taken.remove(share)
        self._expect()

    def _speed(self) -> float:
        return 1 - max(self._taken, default=0.0)

    def _settle(self) -> None:
        done_s = (self._events.now_s - self._since_s) * self._speed()
        self._left_s = {then: max(left_s - done_s, 0.0) for then, left_s in self._left_s.items()}
        self._since_s = self._events.now_s

    def _expect(self) -> None:
        self._version += 1
        if self._left_s and self._speed() > 0:
            first = min(self._left_s, key=self._left_s.__getitem__)
            self._events.at(
                self._since_s + self._left_s[first] / self._speed(), partial(self._end, first, self._version)
            )

    def _end(self, then: Action, version: int) -> None:
        if version == self._version:
            self._settle()
            del self._left_s[then]
            self._expect()
            then()
