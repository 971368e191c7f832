"""One HTTP request to a generation route, from its first byte to its last."""

import asyncio
import uuid
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from deployments.api.body import read_json
from deployments.api.deadlines import Deadlines
from deployments.api.errors import ApiError, explain
from deployments.api.jobs import Endpoint, JobRunner, Observer
from deployments.api.openai.writers import DONE, event
from deployments.api.served_model import ServedModel
from deployments.protocol import Engine, OverloadedError

CLIENT_LEFT = 499

_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # Or nginx holds the tokens back.
}


class GenerationResponse(Response):
    """A response that does all the work as it is sent, and stops when the client leaves.

    Starlette's own responses notice a disconnect only once they stream, and leave the closing of
    their generator to the garbage collector.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        engine: Engine,
        model: ServedModel,
        observer: Observer,
        deadlines: Deadlines,
        is_full: Callable[[], bool],
    ) -> None:
        super().__init__()
        self._endpoint = endpoint
        self._engine = engine
        self._model = model
        self._observer = observer
        self._deadlines = deadlines
        self._is_full = is_full
        self._id = uuid.uuid4().hex
        self._arrival = perf_counter()
        self._reply_headers = {"x-request-id": self._id}
        self._streaming = False
        self._outcome = CLIENT_LEFT  # until the last write begins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        if "x-request-id" in Headers(scope=scope):  # Serve's proxy echoes it, or its own.
            del self._reply_headers["x-request-id"]
        try:
            async with self._deadlines.limit():
                raw = await read_json(scope, receive)
                if self._is_full():  # Tokenising what will be refused takes CPU from the engines.
                    raise OverloadedError("Every replica's queue is full.")
                await self._answer_while_connected(raw, receive)
        except ClientDisconnect:
            pass
        except Exception as error:
            await self._fail(explain(error, self._id))
        finally:
            seconds = perf_counter() - self._arrival
            self._observer.finished(self._endpoint.route, self._outcome, seconds)

    async def _answer_while_connected(self, raw: bytes, receive: Receive) -> None:
        answering = asyncio.create_task(self._answer(raw))
        listening = asyncio.create_task(_wait_for_disconnect(receive))
        try:
            await asyncio.wait([answering, listening], return_when=asyncio.FIRST_COMPLETED)
        finally:
            listening.cancel()
            answering.cancel()
            await asyncio.gather(answering, listening, return_exceptions=True)
        if not answering.cancelled():
            answering.result()

    async def _answer(self, raw: bytes) -> None:
        job = await asyncio.to_thread(self._endpoint.prepare, raw, self._model, self._id)
        self._runner = JobRunner(job, self._engine, self._observer, self._arrival)
        if job.stream:
            await self._runner.stream(self._emit)
        else:
            body = await self._runner.whole()
            self._reply_headers |= self._runner.headers()
            await self._send_json(200, body)

    async def _emit(self, events: str, last: bool) -> None:
        if not self._streaming:
            await self._begin(200, _STREAM_HEADERS | self._runner.headers())
            self._streaming = True
        if last:
            await self._end(200, events)
        elif events:
            await self._write(events, more=True)

    async def _fail(self, error: ApiError) -> None:
        with suppress(ClientDisconnect):
            if self._streaming:
                await self._end(500, event(error.to_json()) + DONE)
            else:
                self._reply_headers |= error.headers
                await self._send_json(error.status, error.to_json())

    async def _send_json(self, status: int, body: str) -> None:
        length = str(len(body))  # Our JSON is ASCII.
        await self._begin(status, {"content-type": "application/json", "content-length": length})
        await self._end(status, body)

    async def _begin(self, status: int, headers: dict[str, str]) -> None:
        raw = Headers(self._reply_headers | headers).raw
        await self._transmit({"type": "http.response.start", "status": status, "headers": raw})

    async def _end(self, outcome: int, text: str) -> None:
        self._outcome = outcome
        await self._write(text, more=False)

    async def _write(self, text: str, more: bool) -> None:
        message = {"type": "http.response.body", "body": text.encode(), "more_body": more}
        await self._transmit(message)

    async def _transmit(self, message: dict[str, Any]) -> None:
        try:
            async with asyncio.timeout(self._deadlines.send_s):
                await self._send(message)
        except OSError:  # That timeout, or how servers of ASGI 2.4 report a closed connection.
            raise ClientDisconnect from None


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
