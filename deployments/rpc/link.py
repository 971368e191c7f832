"""The one connection between an ingress and a replica, which all their calls and streams share.

The ingress numbers its calls. It sends `(number, method, arguments)` to begin one, and the same
with no method to cancel it. The replica sends `(number, result)` once for a call, and once for each
delta of a generation. A result may be an `EngineError`. When the connection ends, all is cancelled.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncGenerator, Coroutine, Sequence
from contextlib import aclosing
from dataclasses import replace
from itertools import count
from typing import Any, Protocol

from cache.hashing import BlockHash, pack_hashes, unpack_hashes
from deployments.protocol import Delta, EngineError, Request, UnavailableError
from deployments.rpc.mailbox import Mailbox
from deployments.rpc.wire import Wire
from router.messages import Proposal

logger = logging.getLogger(__name__)

_Packed = tuple[Sequence[int], bytes, int]  # a prompt, its hashes in one piece, and their number


class Link(Wire):
    """The ingress's end."""

    def __init__(self, replica_id: str) -> None:
        super().__init__()
        self.streams: dict[int, Mailbox] = {}
        self.last_token = self.last_begun = -math.inf  # of any stream
        self._id, self._numbers = replica_id, count()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._shared: Sequence[int] | None = None  # the prompt that the replica keeps for choices

    async def call(self, method: str, *args: object) -> Any:
        number = self._begin(method, args)
        answer = self._calls[number] = self._loop.create_future()
        try:
            result = await answer
        except asyncio.CancelledError:
            self.send((number, None, ()))
            raise
        finally:
            del self._calls[number]
        if isinstance(result, EngineError):
            raise result
        return result

    def open(self, request: Request, proposal: Proposal) -> tuple[int, Mailbox]:
        """Begin a generation. Give its number to `end`, whatever happens."""
        packed = None
        if request.prompt is not self._shared:
            packed = request.prompt, pack_hashes(request.hashes), len(request.hashes)
        number = self._begin("generate", (replace(request, prompt=(), hashes=[]), packed, proposal))
        if request.follows:
            self._shared = request.prompt
        self.streams[number], self.last_begun = Mailbox(), time.monotonic()
        return number, self.streams[number]

    def end(self, number: int) -> None:
        if not self.streams.pop(number).has_ended:
            self.send((number, None, ()))

    def received(self, messages: list[tuple[int, Any]]) -> None:
        streams, now = self.streams, time.monotonic()
        for number, result in _merged(messages):
            if mailbox := streams.get(number):
                mailbox.put(result)
                self.last_token = now
            elif (answer := self._calls.get(number)) and not answer.done():
                answer.set_result(result)

    def lost(self) -> None:
        self.received([(number, self._error()) for number in [*self.streams, *self._calls]])

    def _begin(self, method: str, args: tuple[object, ...]) -> int:
        if not self.is_open:
            raise self._error()
        self.send((number := next(self._numbers), method, args))
        return number

    def _error(self) -> UnavailableError:
        return UnavailableError(f"the connection to replica {self._id} is lost")


def _merged(messages: list[tuple[int, Any]]) -> list[tuple[int, Any]]:
    """Join each stream's deltas, so that an ingress which has fallen behind writes fewer events."""
    merged, firsts = [], dict[int, Delta]()
    for message in messages:
        number, result = message
        if isinstance(result, Delta) and (first := firsts.setdefault(number, result)) is not result:
            first.absorb(result)
        else:
            merged.append(message)
    return merged


class Served(Protocol):
    """Any other method that it has can be called too."""

    def generate(self, request: Request, proposal: Proposal) -> AsyncGenerator[Delta, None]: ...

    def chain_of(self, proposal: Proposal) -> Sequence[BlockHash]:
        """Return the hashes with which a request that has this proposal is likely to begin."""
        ...


class Session(Wire):
    """The replica's end."""

    def __init__(self, served: Served, sessions: set["Session"]) -> None:
        """It is among the `sessions` from its first call until the connection is lost."""
        super().__init__()
        self.generations: set[asyncio.Task[None]] = set()
        self._served, self._sessions = served, sessions
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._shared: tuple[Sequence[int], list[BlockHash]] = (), []

    def received(self, messages: list[tuple[int, str | None, Any]]) -> None:
        self._sessions.add(self)
        for number, method, args in messages:
            if method == "generate":
                request, packed, proposal = args
                work = self._generate(
                    number, self._with_prompt(request, packed, proposal), proposal
                )
                self.generations.add(self._start(number, work))
            elif method:
                self._start(number, self._call(number, method, args))
            elif task := self._tasks.get(number):
                task.cancel()

    def lost(self) -> None:
        self._sessions.discard(self)
        for task in self._tasks.values():
            if not task.cancelling():  # A second time would break its clean-up.
                task.cancel()

    def _with_prompt(self, request: Request, packed: _Packed | None, proposal: Proposal) -> Request:
        prompt, hashes = self._shared
        if packed:
            prompt, hashes = packed[0], unpack_hashes(*packed[1:], self._served.chain_of(proposal))
        if request.follows:
            self._shared = prompt, hashes
        return replace(request, prompt=prompt, hashes=hashes)

    def _start(self, number: int, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def finish(task: asyncio.Task[None]) -> None:
            del self._tasks[number]
            self.generations.discard(task)
            if task.cancelled():
                if not task.cancelling():  # Nobody asked for that, so the ingress still waits.
                    self.send((number, UnavailableError("the replica gave the call up")))
            elif error := task.exception():
                if not isinstance(error, EngineError):
                    logger.error("A call from an ingress failed", exc_info=error)
                    error = EngineError(f"the replica failed with {type(error).__name__}")
                self.send((number, error))

        task = self._tasks[number] = self._loop.create_task(work)
        task.add_done_callback(finish)
        return task

    async def _call(self, number: int, method: str, args: tuple[object, ...]) -> None:
        self.send((number, await getattr(self._served, method)(*args)))

    async def _generate(self, number: int, request: Request, proposal: Proposal) -> None:
        async with aclosing(self._served.generate(request, proposal)) as deltas:
            async for delta in deltas:
                self.send((number, delta))
                if delta.finish_reason:
                    return
        raise EngineError("The replica ended the answer without finishing it.")
