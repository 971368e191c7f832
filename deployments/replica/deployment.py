"""The Serve replica: one engine, its slots, and the calls that an ingress makes to them."""

import asyncio
import os
import socket
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any

from prometheus_client.core import Metric
from ray import serve

from cache.chunks import Chunk
from cache.events import Event, Removed, Slot, Stored
from cache.tiers.copying import save_chunk
from deployments.config import Settings
from deployments.engines.loading import start_engine
from deployments.engines.state import ReplicaState
from deployments.protocol import (
    Delta,
    EngineError,
    GoneError,
    OverloadedError,
    Request,
    fit,
)
from deployments.replica.kv_exchange import Peers
from deployments.replica.metrics import ReplicaMetrics
from deployments.rpc.relay import Outboxes, Preview
from deployments.startup.machine import identify_folder
from deployments.startup.model_files import fetch_model
from router.messages import Load, Proposal, Update

# Blocks come and go on almost every step, so news of them waits this long for company.
_POLL_SECONDS = 1


class Replica:
    """Every call names the replica that it is meant for, and any other refuses it."""

    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        self._id = serve.get_replica_context().replica_id.unique_id
        self._settings = settings
        self._state = ReplicaState(settings.hasher, settings.cache_options)
        self._metrics = ReplicaMetrics(self._state)
        model_dir = fetch_model(settings, weights=True)
        self._engine = start_engine(settings, model_dir, self._state, self._metrics)
        self._store, load = self._engine.store, self._engine.load()
        on_device = load.free_blocks + load.cached_blocks + load.used_blocks
        self._state.capacity = max(on_device, self._store.capacity * self._state.planner.width)
        self._metrics.watch(self._engine)
        self._engine.stall_seconds = settings.stall_timeout_s
        self._peers = Peers(self._state, self._store.spec.fingerprint, self._read)
        self._store.pull = self._peers.pull
        self._folder = identify_folder(settings.tier_limits.disk_dir)
        self._loop = asyncio.get_running_loop()
        self._news = asyncio.Event()
        self._last_urgent = 0
        self._outboxes = Outboxes()
        self._state.log.listeners.append(self._on_event)

    async def generate(
        self, request: Request, proposal: Proposal, relay_id: str = "", *, replica_id: str
    ) -> AsyncGenerator[Delta, None]:
        self._confirm(replica_id)
        deltas = self._outboxes.divert(self._run(request, proposal), request.id, relay_id)
        async with aclosing(deltas):
            async for delta in deltas:
                yield delta

    async def relay(self, relay_id: str, *, replica_id: str) -> AsyncGenerator[list[Preview], None]:
        self._confirm(replica_id)
        async with aclosing(self._outboxes.drain(relay_id)) as messages:
            async for previews in messages:
                yield previews

    async def _run(self, request: Request, proposal: Proposal) -> AsyncGenerator[Delta, None]:
        if request.is_new and self._engine.num_waiting >= self._settings.max_queued:
            raise OverloadedError("The replica's queue is full.")
        request = replace(fit(request, self._engine.max_context), peer=proposal.peer)
        visit = self._state.accept(request, proposal, time.monotonic())
        self._metrics.on_accept(visit)
        output = list(request.output)
        try:
            async with aclosing(self._engine.generate(request)) as deltas:
                async for delta in deltas:
                    if delta.start:
                        delta.start.replica = self._id
                        self._state.begin(visit, delta.start)
                    self._metrics.on_delta(visit, delta)
                    output += delta.tokens
                    if delta.finish_reason:
                        break
                    yield delta
        finally:
            self._metrics.on_finish(self._state.finish(visit, output, time.monotonic()))
        yield delta  # Only now, so that the client's next turn finds its slot idle.

    async def poll(self, since: int | None, *, replica_id: str) -> Update:
        """Return the events after `since`, giving some a moment to happen if there are none."""
        self._confirm(replica_id)
        if since is not None and since >= self._last_urgent:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), _POLL_SECONDS)
        await self._engine.check_health()  # A failed poll stops the routing before Ray would.
        with self._state.lock:
            return self._state.update(since, self._engine.load(), time.monotonic())

    async def describe(self, *, replica_id: str) -> dict[str, Any]:
        self._confirm(replica_id)
        limit = self._engine.max_context
        return {
            "id": self._id,
            "engine": self._settings.engine,
            "node": socket.gethostname(),
            "pid": os.getpid(),
            "max_context": min(limit, self._settings.max_context or limit),
        }

    async def load(self, *, replica_id: str) -> Load:
        self._confirm(replica_id)
        return self._engine.load()

    async def slots(self, *, replica_id: str) -> list[dict[str, Any]]:
        self._confirm(replica_id)
        return self._state.describe_slots(time.monotonic())

    async def metrics(self, *, replica_id: str) -> tuple[object, list[Metric]]:
        """Return what identifies the disk tier's folder, and the metrics."""
        self._confirm(replica_id)
        return self._folder, list(self._metrics.registry.collect())

    async def read_chunk(
        self, fingerprint: bytes, chunk: Chunk, *, replica_id: str
    ) -> bytes | None:
        """Answer a peer's pull."""
        self._confirm(replica_id)
        if fingerprint != self._store.spec.fingerprint:
            return None
        return await self._read(chunk)

    async def adopt(
        self, fingerprint: bytes, slot: Slot, seconds_left: float, *, replica_id: str
    ) -> list[Chunk]:
        """Take over a conversation from a replica that leaves, and return the chunks to send."""
        self._confirm(replica_id)
        if fingerprint != self._store.spec.fingerprint:
            return []
        return self._state.adopt(slot, seconds_left, time.monotonic())

    async def write_chunk(self, chunk: Chunk, data: bytes, *, replica_id: str) -> None:
        self._confirm(replica_id)

        def copy(frame: memoryview) -> int:
            frame[:] = data
            return len(data)

        await asyncio.to_thread(save_chunk, self._store, chunk, time.monotonic(), copy)

    async def clear(self, *, replica_id: str) -> int:
        """Empty every tier, and return how many events a router must see to know it."""
        self._confirm(replica_id)
        await self._engine.clear()
        with self._state.lock:
            self._state.slots.clear()
        if not await asyncio.to_thread(self._store.clear):
            raise EngineError("the disk cache could not be emptied")
        return self._state.log.seq

    async def record_autoscaling_stats(self) -> dict[str, int]:
        load = self._engine.load()
        return {"requests": load.num_running + load.num_waiting}

    async def check_health(self) -> None:
        await self._engine.check_health()

    async def __del__(self) -> None:
        if hasattr(self, "_peers"):
            await self._peers.leave()
            self._engine.close()

    async def _read(self, chunk: Chunk) -> bytes | None:
        return await self._engine.export(chunk) or await asyncio.to_thread(self._store.read, chunk)

    def _confirm(self, replica_id: str) -> None:
        if replica_id != self._id:
            raise GoneError(f"replica {replica_id} is gone")

    def _on_event(self, event: Event) -> None:
        if not isinstance(event, Stored | Removed):
            self._last_urgent = self._state.log.seq
            self._loop.call_soon_threadsafe(self._wake_pollers)

    def _wake_pollers(self) -> None:
        self._news.set()
        self._news = asyncio.Event()
