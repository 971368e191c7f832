"""Virtual time."""

import heapq
from collections.abc import Callable
from itertools import count


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()

    def at(self, moment: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (moment, next(self._order), action))

    def run(self) -> None:
        while self._agenda:
            moment, _, action = heapq.heappop(self._agenda)
            self.now = max(self.now, moment)
            action()
