"""One request's run on the engine, read as text."""

import asyncio
from time import perf_counter

from deployments.api.observer import Observer
from deployments.api.text import Answer
from deployments.engine.interface import Engine, EngineError, Request, Start


class Generation:
    """Call `read` until `answer.finish_reason` is set, and `close` whatever happens."""

    def __init__(
        self, engine: Engine, request: Request, answer: Answer, observer: Observer, arrival: float
    ) -> None:
        self.answer = answer
        self.start = Start({})  # The first `read` brings the real one.
        self._deltas = engine.generate(request)
        self._num_prompt_tokens = len(request.prompt)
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

    def headers(self) -> dict[str, str]:
        slot = "none" if self.start.slot is None else str(self.start.slot)
        return {"x-warmslot-replica": self.start.replica, "x-warmslot-slot": slot}

    def usage(self) -> dict[str, object]:
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self.answer.num_tokens,
            "total_tokens": self._num_prompt_tokens + self.answer.num_tokens,
            "prompt_tokens_details": {"cached_tokens": self.start.cached_tokens},
        }
