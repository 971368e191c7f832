"""Hands deltas from an engine to the stream that awaits them."""

import asyncio

from deployments.protocol import Delta, EngineError


class Mailbox:
    """Holds one delta at most: tokens that are ready together leave in one message."""

    def __init__(self) -> None:
        self.has_ended = False  # Its last delta, or an error, has been put in.
        self._delta: Delta | None = None
        self._error: EngineError | None = None
        self._reader: asyncio.Future[None] | None = None

    def put(self, news: Delta | EngineError) -> None:
        if isinstance(news, EngineError):
            self._error, self.has_ended = news, True
        else:
            self.has_ended = news.finish_reason is not None
            if self._delta:
                self._delta.absorb(news)
            else:
                self._delta = news
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    async def get(self) -> Delta:
        while self._delta is None:
            if self._error:
                raise self._error
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        delta, self._delta = self._delta, None
        return delta
