"""Calls to an object in another process of this machine, with the arena shared between the two."""

import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Client, Connection, Listener
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

from cache.tiers.frames import Arena


class Host:
    """Serves the methods of `target` on a socket that only this user can reach."""

    def __init__(self, target: Any) -> None:
        self._target = target
        self._folder = tempfile.TemporaryDirectory(prefix="warmslot-")
        self.address = f"{self._folder.name}/tiers"
        self._listener = Listener(self.address, backlog=64)
        threading.Thread(target=self._accept, name="tier-host", daemon=True).start()

    def close(self) -> None:
        self._listener.close()
        self._folder.cleanup()

    def _accept(self) -> None:
        with suppress(OSError):  # It was closed.
            while True:
                with suppress(ConnectionError):
                    connection = self._listener.accept()
                    threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: Connection) -> None:
        with connection, suppress(EOFError, ConnectionError):
            while True:
                name, args = connection.recv()
                if name == "arena":
                    connection.send(self._target.arena.frame_bytes)
                    send_handle(connection, self._target.arena.fileno(), 0)
                    continue
                try:
                    result = getattr(self._target, name)(*args)
                except Exception as error:
                    connection.send((None, error))
                else:
                    connection.send((result, None))


class Remote:
    """Stands in for a host's target. Each thread has its own connection, and waits for no other."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._local = threading.local()
        self._arena: Arena | None = None

    @property
    def arena(self) -> Arena:
        if self._arena is None:
            connection = self._connection()
            connection.send(("arena", ()))
            frame_bytes = connection.recv()
            self._arena = Arena(recv_handle(connection), frame_bytes)
        return self._arena

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._call, name)

    def _call(self, name: str, *args: object) -> Any:
        connection = self._connection()
        connection.send((name, args))
        result, error = connection.recv()
        if error is not None:
            raise error
        return result

    def _connection(self) -> Connection:
        if not hasattr(self._local, "connection"):
            self._local.connection = Client(self._address)
        connection: Connection = self._local.connection
        return connection
