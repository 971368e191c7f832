"""Sends a step's tokens for all of an ingress's requests in one message, not one each.

A request still has its own stream, which starts it, aborts it and carries its whole answer. While
a relay is open that stream is silent between the first delta and the last, and the relay shows
the tokens in the meantime. So a relay that fails loses nothing.
"""

import asyncio
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import replace

from deployments.protocol import Delta, EngineError, Request, UnavailableError
from deployments.rpc.calls import PinnedCalls
from deployments.rpc.mailbox import Mailbox
from router.messages import Proposal

Preview = tuple[str, int, list[int]]  # a request's id, a position in its answer, the tokens there

MIN_STREAMS = 3  # Fewer would hardly repay the relay's own call.


class Outboxes:
    """The replica's end of every relay."""

    def __init__(self) -> None:
        self._open: dict[str, asyncio.Queue[Preview]] = {}

    async def drain(self, relay_id: str) -> AsyncGenerator[list[Preview], None]:
        queue = self._open[relay_id] = asyncio.Queue()
        try:
            while True:
                first = await queue.get()
                yield [first, *(queue.get_nowait() for _ in range(queue.qsize()))]
        finally:
            del self._open[relay_id]

    async def divert(
        self, deltas: AsyncGenerator[Delta, None], request_id: str, relay_id: str
    ) -> AsyncGenerator[Delta, None]:
        """Yield what the request's own stream must carry."""
        position = 0
        owed: list[int] = []
        async with aclosing(deltas):
            async for delta in deltas:
                queue = self._open.get(relay_id)
                if queue is None or delta.start or delta.finish_reason or delta.logprobs:
                    yield replace(delta, tokens=owed + delta.tokens)
                    owed = []
                elif delta.tokens:
                    queue.put_nowait((request_id, position, delta.tokens))
                    owed += delta.tokens
                position += len(delta.tokens)


class Inbox:
    """Merges a request's own stream and its previews, so that each token comes once, in order."""

    def __init__(self) -> None:
        self.mailbox = Mailbox()
        self._delivered = 0
        self._own = 0  # tokens that have come on the own stream
        self._has_started = False
        self._early: dict[int, list[int]] = {}  # previews that overtook it, by position

    def receive(self, delta: Delta) -> None:
        fresh = delta.tokens[self._delivered - self._own :]
        self._own += len(delta.tokens)
        self._delivered += len(fresh)
        self._has_started = True
        if fresh or delta.start or delta.finish_reason:
            self.mailbox.put(replace(delta, tokens=fresh))
        self._catch_up()

    def preview(self, position: int, tokens: list[int]) -> None:
        self._early[position] = tokens
        self._catch_up()

    def _catch_up(self) -> None:
        while self._has_started and (tokens := self._early.pop(self._delivered, None)):
            self._delivered += len(tokens)
            self.mailbox.put(Delta(tokens))


class Relay:
    """The ingress's end, for one replica. It closes when idle, or the replica could not drain."""

    def __init__(self, calls: PinnedCalls, replica_id: str) -> None:
        self._calls = calls
        self._replica_id = replica_id
        self._inboxes: dict[str, Inbox] = {}
        self._id = uuid.uuid4().hex
        self._follower: asyncio.Task[None] | None = None

    async def generate(self, request: Request, proposal: Proposal) -> AsyncGenerator[Delta, None]:
        inbox = self._inboxes[request.id] = Inbox()
        if self._follower and self._follower.done():
            self._close()
        if not self._follower and len(self._inboxes) >= MIN_STREAMS:
            self._follower = asyncio.create_task(self._follow(self._id))
        stream = self._calls.stream(self._replica_id, "generate", request, proposal, self._id)
        reader = asyncio.create_task(_read(stream, inbox))
        try:
            while True:
                delta = await inbox.mailbox.get()
                yield delta
                if delta.finish_reason:
                    return
        finally:
            reader.cancel()
            del self._inboxes[request.id]
            if not self._inboxes:
                self._close()

    async def _follow(self, relay_id: str) -> None:
        with suppress(EngineError):
            async with aclosing(self._calls.stream(self._replica_id, "relay", relay_id)) as stream:
                async for previews in stream:
                    for request_id, position, tokens in previews:
                        if inbox := self._inboxes.get(request_id):
                            inbox.preview(position, tokens)

    def _close(self) -> None:
        if self._follower:
            self._follower.cancel()
            # The replica may not have heard yet, and must not send new requests' tokens there.
            self._follower, self._id = None, uuid.uuid4().hex


async def _read(stream: AsyncGenerator[Delta, None], inbox: Inbox) -> None:
    failure: EngineError = UnavailableError("the replica's stream broke off")
    try:
        async with aclosing(stream):
            async for delta in stream:
                inbox.receive(delta)
    except EngineError as error:
        failure = error
    finally:
        inbox.mailbox.put(failure)  # After a last delta, nobody reads it.
