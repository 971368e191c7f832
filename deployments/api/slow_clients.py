"""Tells a client that reads slowly from one that has stopped reading.

The time that a write takes cannot: the kernel takes new data only once much of a buffer of
megabytes has gone. What shows progress is the number of bytes that the client has not yet received.
"""

import asyncio
import fcntl
import sys
import termios
from contextlib import suppress

from starlette.types import Message, Receive, Scope, Send

_CONNECTION = "warmslot.connection"
_LOOKS = 4  # in one timeout


def note_connection(scope: Scope, receive: Receive) -> None:
    """Call with the `receive` that uvicorn made. ASGI itself offers no way to the socket."""
    scope[_CONNECTION] = getattr(getattr(receive, "__self__", None), "transport", None)


async def send_while_read(scope: Scope, send: Send, message: Message, seconds: float) -> None:
    """Send a message, or raise `TimeoutError` once the client has read nothing for `seconds`."""
    loop, connection = asyncio.get_running_loop(), scope.get(_CONNECTION)
    timer: asyncio.TimerHandle

    def look(before: int | None, num_idle: int) -> None:
        nonlocal timer
        unsent = _count_unsent(connection)
        num_idle = num_idle + 1 if unsent == before else 0
        if num_idle < _LOOKS:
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


def _count_unsent(connection: asyncio.Transport | None) -> int | None:
    if connection is None:
        return None
    in_kernel = bytes(4)
    with suppress(OSError, ValueError, AttributeError):  # It is closed, or this is not Linux.
        descriptor = connection.get_extra_info("socket").fileno()
        in_kernel = fcntl.ioctl(descriptor, termios.TIOCOUTQ, in_kernel)
    return connection.get_write_buffer_size() + int.from_bytes(in_kernel, sys.byteorder)
