"""A TCP connection between two of our processes, which carries pickled messages in batches.

Unpickling runs code, so each end first shows a password. Passwords travel only through Ray.
"""

import asyncio
import hmac
import pickle
import secrets
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from ipaddress import ip_address
from typing import Any, cast

_PASSWORD_BYTES, _LENGTH_BYTES = 32, 8
_GREETING_SECONDS = 30  # The other end may be busy.


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    callers_password: bytes = field(repr=False)
    own_password: bytes = field(repr=False)


class Wire(asyncio.Protocol):
    """All that is sent in one turn of the event loop leaves in one write."""

    def __init__(self) -> None:
        self.is_open = False  # from the greeting until the connection is lost
        self._loop = asyncio.get_running_loop()
        self._outbox: list[object] = []
        self._buffer = bytearray()
        self._ours = self._theirs = b""
        self._is_caller = False
        self._greeted = asyncio.Event()  # also if it never will be

    def received(self, messages: list[Any]) -> None:
        pass

    def lost(self) -> None:
        pass

    def send(self, message: object) -> None:
        """The message is pickled a moment later, so it must not change."""
        if not self._outbox:
            self._loop.call_soon(self._flush)
        self._outbox.append(message)

    @property
    def unsent_bytes(self) -> int:
        return self._transport.get_write_buffer_size()

    async def connect(self, address: Address) -> None:
        """Raise `OSError` if the address is not, or no longer, that of one of our processes."""
        self._ours, self._theirs = address.callers_password, address.own_password
        self._is_caller = True
        await self._loop.create_connection(lambda: self, address.host, address.port)
        try:
            await self._greeted.wait()
        finally:
            if not self.is_open:
                self.abort()
        if not self.is_open:
            raise ConnectionRefusedError("the other end did not show its password")

    def close(self) -> None:
        """Let what has been sent arrive first."""
        if self.is_open:
            self._flush()
            self._transport.close()

    def abort(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._deadline = self._loop.call_later(_GREETING_SECONDS, self.abort)
        if self._is_caller:
            self._transport.write(self._ours)

    def connection_lost(self, error: Exception | None) -> None:
        self.is_open = False
        self._deadline.cancel()
        self._greeted.set()
        self.lost()

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        if not (self.is_open or self._greet()):
            return
        messages = []
        while len(buffer) >= (end := _LENGTH_BYTES + int.from_bytes(buffer[:_LENGTH_BYTES])):
            messages += pickle.loads(memoryview(buffer)[_LENGTH_BYTES:end])
            del buffer[:end]
        self.received(messages)

    def _greet(self) -> bool:
        if len(self._buffer) < _PASSWORD_BYTES:
            return False
        if not hmac.compare_digest(self._buffer[:_PASSWORD_BYTES], self._theirs):
            self.abort()
            return False
        del self._buffer[:_PASSWORD_BYTES]
        if not self._is_caller:
            self._transport.write(self._ours)
        self.is_open = True
        self._deadline.cancel()
        self._greeted.set()
        return True

    def _flush(self) -> None:
        messages, self._outbox = self._outbox, []
        if messages and self.is_open and not self._transport.is_closing():
            try:
                data = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
            except Exception:
                self.abort()  # Or the other end would wait for these for ever.
                raise
            self._transport.write(len(data).to_bytes(_LENGTH_BYTES) + data)


async def listen(host: str, new_wire: Callable[[], Wire]) -> tuple[asyncio.Server, Address]:
    """`host` is the address by which others know this machine."""
    passwords = secrets.token_bytes(_PASSWORD_BYTES), secrets.token_bytes(_PASSWORD_BYTES)

    def accept() -> Wire:
        wire = new_wire()
        wire._theirs, wire._ours = passwords
        return wire

    # Like Ray, it listens on all addresses unless it is on loopback: `host` may be a NAT's.
    family, *_, resolved = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    is_loopback = ip_address(resolved[0]).is_loopback
    listening = socket.create_server((host if is_loopback else "", 0), family=family)
    server = await asyncio.get_running_loop().create_server(accept, sock=listening)
    return server, Address(host, listening.getsockname()[1], *passwords)
