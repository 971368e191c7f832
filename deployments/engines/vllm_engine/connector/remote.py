"""Carries the connector's calls from vLLM's processes to the replica, and shares the arena."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Client, Connection, Listener
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any, Protocol, cast

from cache.chunks import Chunk, Restore
from cache.events import Source
from cache.hashing import BlockHash
from cache.tiers.copying import Copied, FrameSink
from cache.tiers.frames import Arena


class TierCalls(FrameSink, Protocol):
    """What `TierService` offers to other processes. mypy checks both ends against it."""

    def plan_restore(
        self, request_id: str, hashes: Sequence[BlockHash], wanted: range
    ) -> Restore: ...

    def restored(self, request_id: str, blocks: range, copies: list[Copied]) -> None: ...

    def recomputed(self, num_tokens: int) -> None: ...

    def begin_load(
        self, job: str, chunk: Chunk, expected: Source, peer: str | None, seconds: float
    ) -> tuple[int, Source] | None: ...

    def release(self, frame: int) -> None: ...


def connect(address: str) -> TierCalls:
    """Return a stand-in for a host's target. Nothing is opened until the first call."""
    return cast(TierCalls, _Stub(address))


class Host:
    """Serves `target` on a socket file. Calls are pickled, so its folder must be private."""

    def __init__(self, target: TierCalls, address: str) -> None:
        self._target = target
        self._listener = Listener(address, backlog=64)
        threading.Thread(target=self._accept, name="tier-host", daemon=True).start()

    def close(self) -> None:
        with suppress(FileNotFoundError):  # The folder may have gone first.
            self._listener.close()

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


class _Stub:
    """Each thread has its own connection, and waits for no other."""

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
