"""Hands deltas from an engine to the stream that awaits them."""

import asyncio

from deployments.protocol import Delta, EngineError, Tap


class Mailbox:
    """Holds one delta at most: tokens that are ready together leave in one message."""

    def __init__(self) -> None:
        self.has_ended = False  # Its last delta, or an error, has been put in.
        self.tap: Tap | None = None
        self._delta: Delta | None = None
        self._error: EngineError | None = None
        self._reader: asyncio.Future[None] | None = None

    @property
    def unread(self) -> list[int]:
        return self._delta.tokens if self._delta else []

    def put(self, news: Delta | EngineError) -> None:
        reader = self._reader if self._reader and not self._reader.done() else None
        if isinstance(news, EngineError):
            self._error, self.has_ended = news, True
        else:
            self.has_ended = news.finish_reason is not None
            is_plain = not (self.has_ended or news.start or news.logprobs)
            if reader and is_plain and self.tap and self.tap(news.tokens):
                reader = None
            if self._delta:
                self._delta.absorb(news)
            else:
                self._delta = news
        if reader:
            reader.set_result(None)

    async def get(self) -> Delta:
        while self._delta is None:
            if self._error:
                raise self._error
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        delta, self._delta = self._delta, None
        return delta
