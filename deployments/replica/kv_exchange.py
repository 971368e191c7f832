"""A replica's calls to the others: to pull their chunks, and to leave them its conversations."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from ray import serve

from cache.chunks import Chunk
from cache.events import Slot
from deployments.engines.state import ReplicaState
from deployments.protocol import EngineError
from deployments.rpc.calls import PinnedCalls
from router import membership

HANDOVER_SECONDS = 30


class Peers:
    def __init__(
        self,
        state: ReplicaState,
        fingerprint: bytes,
        read: Callable[[Chunk], Awaitable[bytes | None]],
    ) -> None:
        context = serve.get_replica_context()
        self._calls = PinnedCalls(
            serve.get_deployment_handle(context.deployment, context.app_name, _check_exists=False)
        )
        self._id = context.replica_id.unique_id
        self._state, self._fingerprint, self._read = state, fingerprint, read
        self._members: frozenset[str] = frozenset()
        self._handed_over: dict[int, Slot] = {}
        self._handing_over: asyncio.Task[None] | None = None
        self._loop = asyncio.get_running_loop()
        membership.follow(lambda ids: self._loop.call_soon_threadsafe(self._set_members, ids))

    def pull(self, peer: str, chunk: Chunk, seconds: float) -> bytes | None:
        """Call from any thread but the event loop's."""
        call = self._calls.call(peer, "read_chunk", self._fingerprint, chunk, timeout=seconds)
        try:
            data: bytes | None = asyncio.run_coroutine_threadsafe(call, self._loop).result()
        except EngineError:
            return None
        return data

    async def leave(self) -> None:
        """Hand over what the last streams have added."""
        if self._handing_over:
            await self._handing_over
            await self._hand_over()

    def _set_members(self, members: frozenset[str]) -> None:
        is_leaving = self._id in self._members - members
        self._members = members
        if is_leaving:  # Next turns go elsewhere from now on, so it cannot wait for the drain.
            self._handing_over = asyncio.create_task(self._hand_over())

    async def _hand_over(self) -> None:
        now = time.monotonic()
        slots = [slot for slot in self._state.slots.slots if slot.lease_end > now and slot.chain]
        slots.sort(key=lambda slot: -slot.lease_end)
        with suppress(TimeoutError):
            async with asyncio.timeout(HANDOVER_SECONDS):
                for slot in slots:
                    heirs = sorted(self._members - {self._id})
                    if heirs and self._handed_over.get(slot.number) is not slot:
                        self._handed_over[slot.number] = slot
                        with suppress(EngineError):
                            await self._send(slot, heirs[slot.number % len(heirs)])

    async def _send(self, slot: Slot, heir: str) -> None:
        seconds_left = slot.lease_end - time.monotonic()
        wanted = await self._calls.call(heir, "adopt", self._fingerprint, slot, seconds_left)
        for chunk in wanted:
            if (data := await self._read(chunk)) is None:
                return
            await self._calls.call(heir, "write_chunk", chunk, data)
