"""The calls that ingresses make to a replica, and the port on which it takes them."""

import asyncio
import os
import socket
import time
from collections.abc import AsyncGenerator, Sequence

from prometheus_client.core import Metric

from cache.hashing import BlockHash
from deployments.config import Settings
from deployments.protocol import Delta, Request
from deployments.replica.core import ReplicaCore
from deployments.rpc.link import Session
from deployments.rpc.wire import Address, listen
from deployments.startup.machine import identify_folder
from router.messages import Load, Proposal, Repair, Update

_HELD_SECONDS = 20  # An ingress that has not polled for so long is gone, with all that it held.


class ReplicaService:
    def __init__(self, replica_id: str, settings: Settings, core: ReplicaCore) -> None:
        self._id, self._settings, self._core = replica_id, settings, core
        self._folder = identify_folder(settings.tier_limits.disk_dir)
        self._was_complete = False
        self._held: dict[str, tuple[float, float]] = {}  # by ingress, and when it said so
        self._sessions: set[Session] = set()

    async def listen(self, host: str) -> Address:
        self._server, address = await listen(host, lambda: Session(self, self._sessions))
        return address

    async def drain(self) -> None:
        """Finish every answer, and then hang up. Serve does not know of these requests."""
        while running := [task for session in self._sessions for task in session.generations]:
            await asyncio.wait(running)
        self._server.close()
        for session in list(self._sessions):
            session.close()

    def count_requests(self) -> float:
        """Count those that it has, and its share of those that ingresses hold back."""
        load, oldest = self._core.load(), time.monotonic() - _HELD_SECONDS
        self._held = {name: said for name, said in self._held.items() if said[1] > oldest}
        return load.num_running + load.num_waiting + sum(held for held, _ in self._held.values())

    def generate(self, request: Request, proposal: Proposal) -> AsyncGenerator[Delta, None]:
        return self._core.generate(request, proposal)

    def chain_of(self, proposal: Proposal) -> Sequence[BlockHash]:
        return () if proposal.slot is None else self._core.state.slots.slots[proposal.slot].chain

    async def prefill_ahead(self, request: Request, after: str) -> None:
        """`after` is the id of the conversation's last turn."""
        self._core.ahead.offer(request, after)

    async def end_lease(self, request_id: str) -> None:
        self._core.state.end_lease(request_id)

    async def poll(
        self, since: int | None, repair: Repair | None, held: tuple[str, float]
    ) -> Update:
        """`held` names the ingress, and this replica's share of the requests that it holds back."""
        self._held[held[0]] = held[1], time.monotonic()
        return await self._core.poll(since, repair)

    async def describe(self) -> dict[str, object]:
        place = {"id": self._id, "node": socket.gethostname(), "pid": os.getpid()}
        return {
            **place,
            "model": self._settings.public_name,
            "engine": self._settings.engine,
            **self._core.sizes,
        }

    async def note_complete(self, is_complete: bool) -> bool:
        """Remember for a restarted ingress whether all replicas have once been ready together."""
        self._was_complete |= is_complete
        return self._was_complete

    async def load(self) -> tuple[Load, int]:
        """Return the load, and the number of events so far."""
        return self._core.load(), self._core.state.log.seq

    async def slots(self) -> list[dict[str, object]]:
        return self._core.describe_slots()

    async def metrics(self) -> tuple[object, list[Metric]]:
        """Return what identifies the disk tier's folder, and the metrics."""
        return self._folder, list(self._core.registry.collect())

    async def clear(self) -> int:
        return await self._core.clear()
