"""One HTTP request, from its first byte to its last."""

import asyncio
import uuid
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any, TypeVar

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from deployments.api.admission import AbandonedError, Ticket
from deployments.api.backends import Backend, Selection
from deployments.api.body import read_json
from deployments.api.credentials import read_caller, read_client
from deployments.api.errors import ApiError, explain
from deployments.api.followup import with_followup
from deployments.api.jobs import Endpoint, Incoming, Job, Outcome, Reply, Services
from deployments.api.refusals import refuse
from deployments.api.runner import JobRunner
from deployments.api.served_model import ServedModel
from deployments.api.slow_clients import SendWindow, send_at_once, send_while_read
from deployments.protocol import OverloadedError

T = TypeVar("T")

CLIENT_LEFT = 499
_WRITE_BYTES, _AT_ONCE_BYTES = 256 * 2**10, 4 * 2**10

_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # Or nginx holds the tokens back.
}


class BoundedResponse(Response, ABC):
    """Does all its work as it is sent: within the budget and the deadline, until the client leaves.

    Starlette's own responses notice a disconnect only once they stream, and leave the closing of
    their generator to the garbage collector.
    """

    def __init__(self, services: Services) -> None:
        super().__init__()
        self._services = services
        self._work_task: asyncio.Task[None] | None = None
        self._window = SendWindow()
        self._id = uuid.uuid4().hex
        self._reply_headers = {"x-request-id": self._id}
        self._raw = b""
        self._has_begun = self._is_mid_event = False
        self._stream: Reply | None = None  # once its headers have been sent
        self._outcome = CLIENT_LEFT  # until the last write begins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._send, deadlines = scope, send, self._services.deadlines
        self._caller = read_caller(scope)
        self._selection = Selection(self._services.backends, self._caller)
        cancel = partial(asyncio.get_running_loop().call_soon_threadsafe, self._give_way)
        self._ticket = Ticket(self._services.budget, cancel, self._caller.team)
        if "x-request-id" in Headers(scope=scope):  # Serve's proxy echoes it, or its own.
            del self._reply_headers["x-request-id"]
        try:
            with self._ticket:
                async with deadlines.limit():
                    await self._work_while_wanted(receive)
            return
        except ClientDisconnect:
            return
        except Exception as error:
            # Not the error itself, whose traceback would keep the body alive during the send.
            ending = self._ending(explain(error, self._id))
        with suppress(ClientDisconnect):
            await ending()

    @abstractmethod
    async def _answer(self) -> None: ...

    async def _work_while_wanted(self, receive: Receive) -> None:
        self._work_task = asyncio.create_task(self._read_and_answer(receive))
        try:
            await self._work_task
        except (asyncio.CancelledError, AbandonedError):
            task = asyncio.current_task()
            if task and task.cancelling():  # by the deadline, or by the server
                raise
            holder = "this slow client" if self._ticket.was_slow else "this team, beyond its share,"
            raise OverloadedError(f"The server needed the memory that {holder} held.") from None
        finally:
            self._work_task = None

    def _give_way(self) -> None:
        if self._work_task:
            self._work_task.cancel()

    async def _read_and_answer(self, receive: Receive) -> None:
        if self._scope["method"] == "POST":
            with self._ticket.awaiting_client():
                seconds = self._services.deadlines.send_s
                self._raw = await read_json(self._scope, receive, self._ticket.body, seconds)
        answering = asyncio.create_task(self._answer())
        listening = asyncio.create_task(_wait_for_disconnect(receive))
        try:
            await asyncio.wait([answering, listening], return_when=asyncio.FIRST_COMPLETED)
        finally:
            listening.cancel()
            answering.cancel()
            await asyncio.gather(answering, listening, return_exceptions=True)
        if not answering.cancelled():
            answering.result()

    async def _consume_body(self, work: Callable[[Incoming], Awaitable[T]]) -> T:
        """Let go of the body once `work` has ended."""
        raw, self._raw = self._raw, b""
        sender = self._id, self._caller.key, read_client(self._scope)
        result = await work(Incoming(*sender, raw, self._services, self._selection, self._ticket))
        self._ticket.body.close()
        return result

    def _ending(self, error: ApiError) -> Callable[[], Awaitable[None]]:
        """Return the write that tells the client of an error."""
        if not self._has_begun:
            self._reply_headers |= error.headers
            return partial(self._send_json, error.status, [refuse(error, self._scope)])
        if self._stream and not self._is_mid_event:
            return partial(self._write, self._stream.error_events(error), outcome=500)
        self._outcome = 500  # Half of some JSON has been sent, so only a broken connection tells.
        return partial(asyncio.sleep, 0)

    async def _send_json(self, status: int, pieces: list[str]) -> None:
        length = str(sum(map(len, pieces)))  # Our JSON is ASCII.
        await self._begin(status, {"content-type": "application/json", "content-length": length})
        await self._write(pieces, outcome=status)

    async def _begin(self, status: int, headers: dict[str, str]) -> None:
        self._has_begun, raw = True, Headers(self._reply_headers | headers).raw
        await self._transmit({"type": "http.response.start", "status": status, "headers": raw})

    async def _write(self, pieces: list[str], outcome: int | None = None) -> None:
        """With an `outcome`, this ends the reply."""
        for text, is_last in _batches(pieces):
            more = not (is_last and outcome)
            if not more:
                self._outcome = outcome or self._outcome
            if text or not more:
                body = text.encode()
                await self._transmit(
                    {"type": "http.response.body", "body": body, "more_body": more}
                )
                self._is_mid_event = not text.endswith("\n\n")
            if not is_last:
                await asyncio.sleep(0)  # A quick client never makes a write wait.

    async def _transmit(self, message: Message) -> None:
        try:
            with self._ticket.awaiting_client():
                message = await self._window.admit(message)
                await send_while_read(
                    self._scope, self._send, message, self._services.deadlines.send_s
                )
        except OSError:  # That timeout, or how servers of ASGI 2.4 report a closed connection.
            raise ClientDisconnect from None


class FetchedResponse(BoundedResponse):
    """The JSON that `fetch` returns, which may be large."""

    def __init__(self, services: Services, fetch: Callable[[Incoming], Awaitable[str]]) -> None:
        super().__init__(services)
        self._fetch = fetch

    async def _answer(self) -> None:
        text = await self._consume_body(self._fetch)
        self._ticket.reply.add(len(text))
        await self._send_json(200, [text])


class ComputedResponse(FetchedResponse):
    """JSON that is worked out from the body: on a worker thread, and then on the event loop."""

    def __init__(
        self,
        services: Services,
        work: Callable[[dict[str, Any], ServedModel], T],
        finish: Callable[[T, Backend], str] = lambda result, _: str(result),
    ) -> None:
        async def compute(incoming: Incoming) -> str:
            result = await incoming.work(lambda: work(*incoming.read()))
            return finish(result, incoming.selection.backend)

        super().__init__(services, compute)


class GenerationResponse(BoundedResponse):
    def __init__(self, services: Services, endpoint: Endpoint) -> None:
        super().__init__(services)
        self._endpoint = endpoint
        self._arrival = perf_counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            seconds, chosen = perf_counter() - self._arrival, self._selection.chosen
            whose = chosen.model.name if chosen else "", self._caller.team
            self._services.count(Outcome(self._endpoint.route, self._outcome, seconds, *whose))

    async def _answer(self) -> None:
        # First, since tokenising what will be refused takes CPU from the engines.
        self._selection.check_room()
        job = await self._consume_body(self._prepare)
        backend = self._selection.backend
        runner = JobRunner(job, backend, self._services, self._ticket, self._arrival)

        is_between_writes = False

        async def emit(pieces: list[str], is_last: bool) -> None:
            nonlocal is_between_writes
            is_between_writes = False
            if not self._stream:
                self._stream = job.reply
                await self._begin(200, _STREAM_HEADERS | runner.headers)
            await self._write(pieces, outcome=200 if is_last else None)
            is_between_writes = not is_last

        def emit_at_once(events: str) -> bool:
            is_short = len(events) < _AT_ONCE_BYTES  # It does not count against the budget.
            return is_between_writes and is_short and send_at_once(self._scope, events.encode())

        if job.stream:
            await runner.stream(emit, emit_at_once)
        else:
            pieces = await runner.whole()
            self._reply_headers |= runner.headers
            await self._send_json(200, pieces)

    async def _prepare(self, incoming: Incoming) -> Job:
        build, more_bytes = await self._endpoint.prepare(incoming)
        return await incoming.work(lambda: with_followup(build(), incoming), more_bytes)


def _batches(pieces: list[str]) -> Iterator[tuple[str, bool]]:
    """Join short pieces and cut long ones into writes, and say which write is the last."""
    batch, size = list[str](), 0
    for piece in pieces:
        for start in range(0, len(piece), _WRITE_BYTES):
            if size >= _WRITE_BYTES:
                yield "".join(batch), False
                batch, size = [], 0
            batch.append(piece[start : start + _WRITE_BYTES])
            size += len(batch[-1])
    yield "".join(batch), True


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
