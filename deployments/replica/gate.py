"""Where teams' requests wait for the fair queue to let them into the engine."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from cache.shares import Team, is_below_share
from deployments.protocol import Delta, Request
from deployments.replica.fair_queue import FairQueue, Place
from router.messages import Load


class Gate:
    def __init__(self, queue: FairQueue) -> None:
        self._queue = queue
        self._openings: dict[Place, asyncio.Event] = {}

    def __len__(self) -> int:
        return len(self._openings)

    def count_waiting(self) -> dict[Team, int]:
        return {team: len(places) for team, places in self._queue.waiting().items()}

    def keeps_place_for(self, team: Team, max_queued: int) -> bool:
        """A full queue still takes a team that has less than its share, and throws nobody out."""
        return is_below_share(team, self.count_waiting(), max_queued)

    def show(self, load: Load) -> Load:
        waiting = self._queue.waiting().items()
        gated = {team: tuple(place.work for place in places) for team, places in waiting}
        return replace(load, num_waiting=load.num_waiting + len(self), gated=gated)

    @asynccontextmanager
    async def passing(self, request: Request, num_cached: int) -> AsyncIterator[Place]:
        """Wait for a request's turn, and count it as running until the block ends."""
        place = self._queue.add(request, num_cached, time.monotonic())
        opening = self._openings[place] = asyncio.Event()
        try:
            self._open()
            await opening.wait()
            yield place
        finally:
            self._openings.pop(place, None)
            self._queue.remove(place, time.monotonic())
            self._open()

    def advance(self, place: Place, delta: Delta) -> None:
        self._queue.advance(place, delta)
        if delta.prefill or time.monotonic() >= self._queue.next_turn:  # Tokens keep coming.
            self._open()

    def _open(self) -> None:
        for place in self._queue.release(time.monotonic()):
            self._openings.pop(place).set()
