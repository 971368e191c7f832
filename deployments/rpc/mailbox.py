"""Hands deltas from an engine to the stream that awaits them."""

import asyncio

from deployments.protocol import Delta, EngineError


class Mailbox:
    """Holds one delta at most: tokens that are ready together leave in one message."""

    def __init__(self) -> None:
        self._delta: Delta | None = None
        self._error: EngineError | None = None
        self._filled = asyncio.Event()

    def put(self, news: Delta | EngineError) -> None:
        if isinstance(news, EngineError):
            self._error = news
        elif self._delta:
            self._delta.absorb(news)
        else:
            self._delta = news
        self._filled.set()

    async def get(self) -> Delta:
        while self._delta is None:
            if self._error:
                raise self._error
            self._filled.clear()
            await self._filled.wait()
        delta, self._delta = self._delta, None
        return delta
