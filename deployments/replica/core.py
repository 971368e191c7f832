"""A replica without Ray: an engine, and the tiers, slots and metrics that the replica owns."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, aclosing, suppress
from dataclasses import replace

from cache.bookkeeping import Bookkeeping
from cache.chunks import Chunk
from cache.events import Accepted, Event, Removed, Stored
from cache.shares import Team
from cache.slots import Slot
from cache.tiers.copying import save_chunk
from cache.tiers.store import ChunkStore, Pull, TierLimits, pull_nothing
from deployments.config import Settings
from deployments.engines.interface import LoadedModel
from deployments.engines.lifecycle import RequestLifecycle
from deployments.engines.state import ReplicaState
from deployments.prometheus import Metrics
from deployments.protocol import Delta, EngineError, InvalidRequestError, OverloadedError, Request
from deployments.replica.ahead import PrefillAhead
from deployments.replica.fair_queue import FairQueue
from deployments.replica.gate import Gate
from deployments.replica.metrics import ReplicaMetrics
from deployments.replica.team_metrics import TeamMetrics
from deployments.replica.tier_metrics import TierMetrics
from router.messages import Load, Proposal, Repair, Update

logger = logging.getLogger(__name__)

# Blocks come and go on almost every step, so a poll collects news of them for this long.
# Any other event answers it at once.
_POLL_SECONDS = 1


class ReplicaCore:
    """Create it on the event loop that will call it."""

    def __init__(
        self, replica_id: str, settings: Settings, model: LoadedModel, pull: Pull = pull_nothing
    ) -> None:
        bookkeeping, metrics = Bookkeeping(), Metrics()
        self.registry = metrics.registry
        # The engine may have fitted the size of a chunk to its pages.
        options = replace(settings.cache_options, chunk_size=model.chunk_spec.chunk_size)
        tier_metrics = TierMetrics(metrics, bookkeeping, options.chunk_size // settings.block_size)
        limits = _tier_limits(settings, model)
        with ExitStack() as on_failure:
            on_failure.callback(model.close)
            self.store = ChunkStore(model.chunk_spec, limits, bookkeeping, tier_metrics, pull)
            on_failure.callback(self.store.close)
            self.state = ReplicaState(
                settings.hasher, options, model.num_blocks, bookkeeping, self.store, model.layout
            )
            self.engine = model.start(self.state, self.store)
            on_failure.pop_all()
        sizes, teams = (self.engine.max_running, self.engine.max_batch_tokens), TeamMetrics(metrics)
        queue = FairQueue(
            self.state, *sizes, teams.count_seconds, lambda: self.engine.load().adapters
        )
        self._gate = Gate(queue)
        observer = ReplicaMetrics(
            metrics, self.state, self.store, self.engine, tier_metrics, teams, self._gate
        )
        self._lifecycle = RequestLifecycle(replica_id, self.state, self.engine.spill, observer)
        self.ahead = PrefillAhead(self.engine, self.state, observer.ahead.inc)
        self._max_queued = settings.max_queued
        limit = self.engine.max_context
        self.sizes = {
            "max_context": min(limit, settings.max_context or limit),
            "kv_cache_tokens": model.num_blocks * settings.block_size,
            "max_running": self.engine.max_running,
            "max_batch_tokens": self.engine.max_batch_tokens,
            "dtype": model.dtype,
            "ram_cache_bytes": int(limits.ram_bytes),
            "disk_cache_bytes": int(limits.disk_bytes),
        }
        self._loop = asyncio.get_running_loop()
        # Apart, so that a stalled disk does not hold up the chunks that peers ask of RAM.
        self._disk_readers = ThreadPoolExecutor(4, "disk-export")
        self._news = asyncio.Event()
        self._last_urgent = 0  # the number of the last event that a poll does not wait after
        with bookkeeping.lock:
            bookkeeping.log.listeners.append(self._on_event)

    async def generate(self, request: Request, proposal: Proposal) -> AsyncGenerator[Delta, None]:
        request = _fit(request, self.engine.max_context)
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self.ahead.standing_aside())
            if request.needs_room and not self._has_room(request.team):
                raise OverloadedError("The replica's queue is full.")
            place = None
            if request.team:
                with self.state.lock:  # Routers now find it in the load. It takes no slot yet.
                    self.state.log.emit(Accepted(request.id))
                num_cached = proposal.prediction.here * self.state.hasher.block_size
                passing = self._gate.passing(replace(request, yield_s=proposal.yield_s), num_cached)
                place = await stack.enter_async_context(passing)
                request = place.request
            active = self._lifecycle.accept(request, proposal, time.monotonic())
            stack.callback(lambda: self._lifecycle.finish(active, time.monotonic()))
            deltas = await stack.enter_async_context(aclosing(self.engine.generate(active.request)))
            async for delta in deltas:
                if place:
                    self._gate.advance(place, delta)
                yield self._lifecycle.advance(active, delta, time.monotonic())

    def load(self) -> Load:
        load = self._gate.show(self.ahead.hide(self.engine.load()))
        return replace(load, team_blocks=self.state.lease_shares.num_blocks)

    async def poll(self, since: int | None, repair: Repair | None = None) -> Update:
        """Return the events after `since`, giving some a moment to happen if there are none."""
        if since is not None and since >= self._last_urgent and not repair:
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self._news.wait()
        await self.engine.check_health()  # A failed poll stops the routing before Ray would.
        # Requests are accepted on this thread, so the load has all that the events announce.
        return self.state.update(since, self.load(), time.monotonic(), repair)

    def describe_slots(self) -> list[dict[str, object]]:
        now, asked = time.monotonic(), dict[str, float]()
        for table in self.state.marks.values():
            asked |= {m.request_id: m.lease_end for m in table.marked.values() if m.request_id}
        return [
            {
                "slot": slot.number,
                "state": "busy" if slot.num_requests else "free" if slot.is_free(now) else "idle",
                "tokens": len(slot.chain) * self.state.hasher.block_size,
                "turns": slot.turns,
                "team": slot.team.name or None,
                "lease_s": round(
                    max(now, slot.lease_end, asked.get(slot.request_id, now)) - now, 1
                ),
            }
            for slot in self.state.slots.slots
        ]

    async def read_chunk(self, chunk: Chunk) -> bytes | None:
        """Return a chunk from the device, or else from a tier."""
        if data := await self.engine.export(chunk):
            return data
        pool = self._disk_readers if self.store.locate(chunk.key) == "disk" else None
        return await self._loop.run_in_executor(pool, self.store.read, chunk)

    async def write_chunk(self, chunk: Chunk, data: bytes) -> None:
        def copy(frame: memoryview) -> int:
            frame[:] = data
            return len(data)

        await asyncio.to_thread(save_chunk, self.store, chunk, time.monotonic(), copy)

    def adopt(self, slot: Slot, checkpoints: list[int], seconds_left: float) -> list[Chunk]:
        """Give a peer's conversation a free slot, and return the chunks that the tiers lack.

        `checkpoints` are the points at which the peer has stored the conversation's state.
        """
        state, now = self.state, time.monotonic()
        with state.lock:
            state.slots.adopt(slot, now + seconds_left, now)
            chunks = state.planner.saves(slot.chain, 0, len(slot.chain) * state.hasher.block_size)
            for point in checkpoints:
                chunks += state.planner.checkpoint(slot.chain, point)
            return [chunk for chunk in chunks if self.store.wants(chunk)]

    async def clear(self) -> int:
        """Empty every tier, and return how many events a router must see to know it."""
        self.ahead.clear()
        await self.engine.clear()
        self.state.clear_leases()
        if not await asyncio.to_thread(self.store.clear):
            raise EngineError("the disk cache could not be emptied")
        return self.state.log.seq

    def close(self) -> None:
        self.ahead.clear()
        self.engine.close()  # First, since its last saves still go to the store.
        self.store.close()
        self._disk_readers.shutdown(wait=False, cancel_futures=True)

    def _has_room(self, team: Team) -> bool:
        is_full = self.engine.num_waiting + len(self._gate) >= self._max_queued
        return not is_full or self._gate.keeps_place_for(team, self._max_queued)

    def _on_event(self, event: Event) -> None:
        if not isinstance(event, Stored | Removed):
            self._last_urgent = self.state.log.seq
            self._loop.call_soon_threadsafe(self._wake_pollers)

    def _wake_pollers(self) -> None:
        self._news.set()
        self._news = asyncio.Event()


def _tier_limits(settings: Settings, model: LoadedModel) -> TierLimits:
    if model.tiers_problem:
        logger.warning("The RAM and disk tiers are off for this model: %s", model.tiers_problem)
        return TierLimits()
    spec, on_device = model.chunk_spec, model.num_blocks * settings.block_size
    for name in ("ram_cache", "disk_cache"):
        num_bytes = getattr(settings, name)
        num_tokens = num_bytes // spec.num_bytes * spec.chunk_size
        # On a CPU the device is RAM too, and its default size is the larger one on purpose.
        is_deliberate = settings.device == "cuda" or name in settings.model_fields_set
        if num_bytes and not num_tokens:
            logger.warning("%s holds nothing: one chunk takes %d bytes", name, spec.num_bytes)
        elif 0 < num_tokens < on_device and is_deliberate:
            logger.warning(
                "%s holds %d tokens, fewer than the device's %d. A tier keeps copies of what is "
                "on the device, so it adds room only above %.1fGiB.",
                *(name, num_tokens, on_device, on_device * spec.bytes_per_token / 2**30),
            )
    return replace(settings.tier_limits, max_burst=model.max_burst)


def _fit(request: Request, max_context: int) -> Request:
    """Cut the answer short on a replica that has less room than the ingress assumed."""
    room = max_context - len(request.prompt)
    if room < 1:
        raise InvalidRequestError(f"This replica's maximum context length is {max_context} tokens.")
    if room <= len(request.output):
        raise EngineError(f"The answer has outgrown this replica's {max_context} tokens.")
    return replace(request, max_tokens=room) if room < request.max_tokens else request
