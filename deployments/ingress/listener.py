"""Given a port, the ingresses answer HTTP themselves: a proxy would multiply a token's cost."""

import asyncio
import fcntl
import os
import socket
import tempfile
import uuid
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path

import uvicorn
from ray.serve.context import _get_serve_request_context
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deployments.api.slow_clients import note_connection
from deployments.config import StartupError

_request_id: ContextVar[str] = ContextVar("request_id", default="")

_KEEP_ALIVE_SECONDS = 90  # Longer than clients keep a connection, so that they close it first.


def current_request_id() -> str:
    """Return the `x-request-id` of the HTTP request that is being served."""
    return _request_id.get() or _get_serve_request_context().request_id


def bind_port(host: str, port: int, is_shared: bool = False) -> socket.socket:
    """Linux spreads the connections to a port that `is_shared` over those who listen on it."""
    family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
    listening = socket.create_server((host, port), family=family, reuse_port=is_shared)
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listening


def claim_port(port: int, application: str) -> int:
    """Refuse to share a port with another application. The claim lasts while its file is open."""
    path = Path(tempfile.gettempdir(), f"warmslot-{os.getuid()}-port-{port}")
    file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    with suppress(BlockingIOError):  # Some ingress already listens.
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.ftruncate(file, os.write(file, application.encode()))
    fcntl.flock(file, fcntl.LOCK_SH)
    if (owner := os.pread(file, 4096, 0).decode()) != application:
        os.close(file)
        raise StartupError(f"port={port} is in use by the application {owner}")
    return file


class Listener:
    """Serves `app` on the running loop."""

    def __init__(self, app: ASGIApp, listening: socket.socket, linger_s: float) -> None:
        """The end of a reply that its client never reads is thrown away after `linger_s`."""
        if option := getattr(socket, "TCP_USER_TIMEOUT", None):
            listening.setsockopt(socket.IPPROTO_TCP, option, min(int(1000 * linger_s), 2**31 - 1))
        self._server = uvicorn.Server(_configure(app))
        self.task = asyncio.create_task(self._server.serve([listening]))

    def stop_accepting(self) -> None:
        """Leave new requests to other ingresses. A connection is closed once it has its reply."""
        for server in self._server.servers if self._server.started else ():
            server.close()
        for connection in list(self._server.server_state.connections):
            connection.shutdown()


def _configure(app: ASGIApp) -> uvicorn.Config:
    return uvicorn.Config(
        _WithRequestId(app),
        lifespan="off",
        ws="none",
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        log_config=None,
        log_level="error",
        access_log=False,
    )


class _WithRequestId:
    """Like Serve's proxy, echoes the client's `x-request-id` or makes one."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        name = MutableHeaders(scope=scope).setdefault("x-request-id", str(uuid.uuid4()))
        _request_id.set(name)
        note_connection(scope, receive)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["x-request-id"] = name
            await send(message)

        await self._app(scope, receive, send_with_id)
