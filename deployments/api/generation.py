"""One choice's run on the engine, read as text."""

import asyncio
from dataclasses import dataclass
from time import perf_counter

from deployments.api.observer import Observer
from deployments.api.openai.writers import Writer
from deployments.api.text import Answer
from deployments.protocol import Engine, EngineError, Request, Start


@dataclass(frozen=True)
class Choice:
    request: Request
    answer: Answer
    writer: Writer


class Generation:
    """Call `read` until `answer.finish_reason` is set, and `close` whatever happens."""

    def __init__(
        self, engine: Engine, request: Request, answer: Answer, observer: Observer, arrival: float
    ) -> None:
        self.answer = answer
        self.start = Start({})  # The first `read` brings the real one.
        self._deltas = engine.generate(request)
        self._observer = observer
        self._last_time = arrival
        self._closed = False

    async def read(self) -> str:
        """Wait for the next delta and return its text, which may be empty."""
        delta = await anext(self._deltas, None)
        if delta is None:
            raise EngineError("The engine ended the answer without finishing it.")
        if delta.start:
            self.start = delta.start
        is_first = self.answer.num_tokens == 0
        if count := len(delta.tokens):
            now = perf_counter()
            seconds, self._last_time = now - self._last_time, now
            if is_first:
                self._observer.first_token(seconds)
            else:
                self._observer.next_tokens(seconds / count, count)
        text = self.answer.advance(delta)
        if self.answer.finish_reason:
            await self.close()  # Before the last write, which a slow client can hold up.
        return text

    async def close(self) -> None:
        """Abort the request if it still runs."""
        if not self._closed:
            self._closed = True
            # A client that leaves just now must not interrupt the engine's clean-up.
            await asyncio.shield(self._deltas.aclose())
