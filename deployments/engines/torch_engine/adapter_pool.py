"""Keeps a few adapters loaded, and has the requests for others wait for a place."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar

from deployments.protocol import Adapter, EngineError, UnavailableError

logger = logging.getLogger(__name__)

Loaded = TypeVar("Loaded")


@dataclass(eq=False)
class _User:
    adapter: Adapter
    # Its result is why the request cannot run, or None once it can.
    ready: asyncio.Future[EngineError | None] = field(default_factory=asyncio.Future)

    def wake(self, error: EngineError | None = None) -> None:
        if not self.ready.done():
            self.ready.set_result(error)


class AdapterPool(Generic[Loaded]):
    """Use it on the event loop. Other threads may read `loaded`, which is replaced when it changes.

    If every place is in use, the adapter that was least recently asked for takes no new requests.
    So it comes free however busy it is, and the others go on meanwhile.
    """

    def __init__(self, load: Callable[[Adapter], Loaded], capacity: int) -> None:
        self.loaded: Mapping[str, Loaded] = {}  # by digest, as are these two
        self._places: dict[str, set[_User]] = {}  # loaded or loading; the least recently used first
        self._queue: dict[str, list[_User]] = {}  # in the order of their first requests
        self._waiting: set[_User] = set()
        self._load, self._capacity = load, capacity
        self._loader = ThreadPoolExecutor(1, "adapter-load")
        self._closed = False

    @property
    def num_waiting(self) -> int:
        """Count the requests that wait for a place, or for their adapter to be loaded."""
        return len(self._waiting)

    @asynccontextmanager
    async def use(self, adapter: Adapter | None) -> AsyncIterator[None]:
        """Keep a request's adapter, if it has one, in `loaded` while the block runs."""
        if adapter is None:
            yield
            return
        if self._closed:
            raise UnavailableError("the engine has stopped")
        digest, user = adapter.digest, _User(adapter)
        self._queue.setdefault(digest, []).append(user)
        self._waiting.add(user)
        try:
            self._admit()
            if error := await user.ready:
                raise error
            self._waiting.remove(user)
            yield
        finally:
            self._leave(digest, user)

    def close(self) -> None:
        self._closed = True
        self._queue.clear()
        self._loader.shutdown(wait=False, cancel_futures=True)
        for user in self._waiting:
            user.wake(UnavailableError("the engine has stopped"))

    def _leave(self, digest: str, user: _User) -> None:
        self._waiting.discard(user)
        self._places.get(digest, set()).discard(user)
        if user in (queued := self._queue.get(digest, [])):
            queued.remove(user)
            if not queued:
                del self._queue[digest]
        self._admit()

    def _admit(self) -> None:
        draining: set[str] = set()  # one place for each adapter that has found none
        for digest, users in list(self._queue.items()):
            if digest in draining:
                continue
            if digest not in self._places:
                if not self._make_room():
                    draining.update([each for each in self._places if each not in draining][:1])
                    continue
                adapter = users[0].adapter
                loading = asyncio.wrap_future(self._loader.submit(self._load, adapter))
                loading.add_done_callback(partial(self._settle, adapter))
            self._places[digest] = self._places.pop(digest, set()).union(self._queue.pop(digest))
            if digest in self.loaded:
                for user in users:
                    user.wake()

    def _make_room(self) -> bool:
        if len(self._places) < self._capacity:
            return True
        for digest, users in self._places.items():
            if not users and digest in self.loaded:  # A load cannot be stopped.
                del self._places[digest]
                self.loaded = {key: each for key, each in self.loaded.items() if key != digest}
                return True
        return False

    def _settle(self, adapter: Adapter, loading: asyncio.Future[Loaded]) -> None:
        if loading.cancelled():
            return
        digest = adapter.digest
        if error := loading.exception():
            is_clear = isinstance(error, ValueError)
            unclear = f"adapter {adapter.name!r} failed to load with {type(error).__name__}"
            reason = str(error) if is_clear else unclear
            logger.warning("%s", reason, exc_info=None if is_clear else error)
            for user in self._places.pop(digest):
                user.wake(EngineError(reason))
        else:
            self.loaded = {**self.loaded, digest: loading.result()}
            for user in self._places[digest]:
                user.wake()
        self._admit()
