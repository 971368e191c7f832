"""Tells a client that reads slowly from one that has stopped reading.

The time that a write takes cannot: the kernel takes new data only once much of a buffer of
megabytes has gone. What shows progress is the number of bytes that the client has not yet received.
"""

import asyncio
import fcntl
import sys
import termios
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from starlette.types import Message, Receive, Scope, Send

_CONNECTION = "warmslot.connection"
_HAS_READ = "warmslot.has_read"
_LARGE_BYTES, _LARGE_WRITES = 64 * 2**10, 4
_LOOKS = 4  # in one timeout


def note_connection(scope: Scope, receive: Receive) -> None:
    """Call with the `receive` that uvicorn made. ASGI itself offers no way to the socket."""
    scope[_CONNECTION] = getattr(getattr(receive, "__self__", None), "transport", None)


def send_at_once(scope: Scope, body: bytes) -> bool:
    """Add to a chunked reply, if the connection is ours and nothing waits in it. Else return False.

    Through ASGI, with its middleware and the timers below, a token would cost three times as much.
    """
    connection = scope.get(_CONNECTION) if scope.get("http_version") == "1.1" else None
    if not connection or connection.is_closing() or connection.get_write_buffer_size():
        return False
    connection.write(b"%x\r\n%b\r\n" % (len(body), body))
    return True


async def send_while_read(scope: Scope, send: Send, message: Message, seconds: float) -> None:
    """Send a message, or raise `TimeoutError` once the client has read nothing for `seconds`.

    A client that has shown itself to be slow gets twice as long. Its kernel acknowledges up to
    128 KiB at a time, which at 2 kB a second takes just over the default minute.
    """
    loop, connection = asyncio.get_running_loop(), scope.get(_CONNECTION)
    timer: asyncio.TimerHandle

    def look(before: int | None, num_idle: int) -> None:
        nonlocal timer
        unsent = _count_unsent(connection)
        num_idle = num_idle + 1 if unsent == before else 0
        if before is not None and unsent != before:
            scope[_HAS_READ] = True
        if num_idle < _LOOKS * (2 if _HAS_READ in scope else 1):
            timer = loop.call_later(seconds / _LOOKS, look, unsent, num_idle)
        else:
            timeout.reschedule(loop.time())

    timer = loop.call_later(seconds / _LOOKS, look, None, 0)
    try:
        async with asyncio.timeout(None) as timeout:
            await send(message)
    except TimeoutError:
        if connection:
            connection.abort()  # Closing it would wait for the buffers to empty.
        raise
    finally:
        timer.cancel()


class SendWindow:
    """Holds back a reply's large writes while the ones before them still lie in a queue.

    Behind Serve's proxy a send never waits: it adds to a queue without a bound in this process.
    """

    def __init__(self) -> None:
        self._room = asyncio.Semaphore(_LARGE_WRITES)

    async def admit(self, message: Message) -> Message:
        if len(message.get("body", b"")) < _LARGE_BYTES:
            return message
        await self._room.acquire()
        return _Queued(message, asyncio.get_running_loop(), self._room.release)


class _Queued(dict[str, Any]):
    """A message that says when it leaves the queue, by being pickled for the proxy or freed."""

    def __init__(
        self, message: Message, loop: asyncio.AbstractEventLoop, on_leaving: Callable[[], None]
    ) -> None:
        super().__init__(message)
        self._leave = weakref.finalize(self, _call_on, loop, on_leaving)  # It runs once at most.

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        self._leave()
        return dict, (dict(self),)


def _call_on(loop: asyncio.AbstractEventLoop, function: Callable[[], None]) -> None:
    with suppress(RuntimeError):  # The loop has closed.
        loop.call_soon_threadsafe(function)


def _count_unsent(connection: asyncio.Transport | None) -> int | None:
    if connection is None:
        return None
    in_kernel = bytes(4)
    with suppress(OSError, ValueError, AttributeError):  # It is closed, or this is not Linux.
        descriptor = connection.get_extra_info("socket").fileno()
        in_kernel = fcntl.ioctl(descriptor, termios.TIOCOUTQ, in_kernel)
    return connection.get_write_buffer_size() + int.from_bytes(in_kernel, sys.byteorder)
