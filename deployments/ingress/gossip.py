"""Tells the other ingresses of each request, since a conversation's next turn may go to any.

Nothing is acknowledged or sent again. What an ingress has not heard costs a miss at worst.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakSet

from deployments.ingress.siblings import Siblings
from deployments.rpc.wire import Address, Wire, listen

_BACKLOG_BYTES = 16 * 2**20  # An ingress that is further behind is frozen, and is hung up on.
_DIAL_SECONDS = 2
_SEARCH_SECONDS = 1  # between roll calls while some are missing
_CHECK_EVERY = 30  # times as long, while none is


class _Incoming(Wire):
    def __init__(self, hear: Callable[[Any], None]) -> None:
        super().__init__()
        self._hear = hear

    def received(self, messages: list[Any]) -> None:
        for message in messages:
            self._hear(message)


class Gossip:
    def __init__(self, siblings: Siblings, num_ingresses: int) -> None:
        self._siblings, self._num_others = siblings, num_ingresses - 1
        self._outgoing: dict[Address, Wire] = {}
        self._incoming: WeakSet[Wire] = WeakSet()
        self._dialling = asyncio.Lock()
        self.address: Address | None = None

    @property
    def num_listeners(self) -> int:
        return sum(wire.is_open for wire in self._outgoing.values())

    def tell(self, message: object) -> None:
        for wire in self._outgoing.values():
            if wire.is_open and wire.unsent_bytes > _BACKLOG_BYTES:
                wire.abort()
            elif wire.is_open:
                wire.send(message)

    async def run(self, host: str, hear: Callable[[Any], None]) -> None:
        def accept() -> Wire:
            self._incoming.add(wire := _Incoming(hear))
            return wire

        server, self.address = await listen(host, accept)
        try:
            while True:
                addresses, _ = await self._siblings.ask_all("meet", self.address)
                await asyncio.gather(*map(self.meet, addresses))
                for _ in range(_CHECK_EVERY):
                    await asyncio.sleep(_SEARCH_SECONDS)
                    if self.num_listeners < self._num_others:
                        break
        finally:
            server.close()
            for wire in [*self._outgoing.values(), *self._incoming]:
                wire.close()

    async def meet(self, other: Address | None) -> Address | None:
        """Begin to tell another ingress, and return where it can tell this one."""
        async with self._dialling:
            self._outgoing = {key: wire for key, wire in self._outgoing.items() if wire.is_open}
            if other and other != self.address and other not in self._outgoing:
                with suppress(OSError):  # A timeout is one too.
                    async with asyncio.timeout(_DIAL_SECONDS):
                        await (wire := Wire()).connect(other)
                    self._outgoing[other] = wire
        return self.address
