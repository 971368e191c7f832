"""Bounds what Serve's proxy holds for one client, which the ingress behind it cannot do.

The proxy reads a body as fast as it comes, and hides a client that has stopped reading. It loads
this where the environment's `VARIABLE` is `deployments.proxy.middlewares`.
"""

import asyncio

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deployments.api.body import MAX_BODY_BYTES
from deployments.api.deadlines import SEND_TIMEOUT_SECONDS
from deployments.api.slow_clients import note_connection, send_while_read

VARIABLE = "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH"


def middlewares() -> list[Middleware]:
    return [Middleware(Bounded)]


class Bounded:
    def __init__(self, app: ASGIApp, send_timeout_s: float = SEND_TIMEOUT_SECONDS) -> None:
        self._app, self._send_timeout_s = app, send_timeout_s

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        note_connection(own := dict(scope), receive)  # Serve pickles the scope that it gets.
        client = _Client(own, receive, send, self._send_timeout_s)
        await self._app(scope, client.receive, client.send)


class _Client:
    def __init__(self, scope: Scope, receive: Receive, send: Send, send_timeout_s: float) -> None:
        self._scope = scope
        self._receive, self._send, self._send_timeout_s = receive, send, send_timeout_s
        self._num_bytes = 0
        self._dropped: asyncio.Future[Message] = asyncio.Future()

    async def receive(self) -> Message:
        if self._num_bytes > MAX_BODY_BYTES:  # The ingress has enough to refuse it.
            return await asyncio.shield(self._dropped)
        reading = asyncio.ensure_future(self._receive())
        try:
            await asyncio.wait([reading, self._dropped], return_when=asyncio.FIRST_COMPLETED)
        finally:
            reading.cancel()
        message = (self._dropped if self._dropped.done() else reading).result()
        self._num_bytes += len(message.get("body", b""))
        return message

    async def send(self, message: Message) -> None:
        if self._dropped.done():
            return
        try:
            await send_while_read(self._scope, self._send, message, self._send_timeout_s)
        except TimeoutError:  # Told that the client has left, the proxy cancels the request.
            self._dropped.set_result({"type": "http.disconnect"})
