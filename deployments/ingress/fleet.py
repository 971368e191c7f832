"""The replicas as an ingress sees them: follows their events, and routes each request to one."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from cache.chunks import ChunkPlanner
from deployments.config import Settings
from deployments.ingress.failover import ReplicaError
from deployments.ingress.metrics import IngressMetrics
from deployments.ingress.request_log import Trip
from deployments.protocol import (
    Delta,
    EngineError,
    OverloadedError,
    Request,
    UnavailableError,
)
from deployments.rpc.calls import PinnedCalls, current_request_id
from deployments.rpc.relay import Relay
from router.index import ReplicaIndex
from router.policy import Prompt, RoundRobin
from router.pricing import Warmslot
from router.router import Decision, Router

logger = logging.getLogger(__name__)

_POLL_PAUSE_SECONDS = 0.02  # Lets a burst of events travel together.
_RETRY_SECONDS = 0.2
_SILENT_SECONDS = 10
_DRAINING_SILENT_SECONDS = 30  # It may be in a long prefill.
_REPAIR_SECONDS = 5  # A snapshot is large.


class Fleet:
    def __init__(self, settings: Settings, calls: PinnedCalls, metrics: IngressMetrics) -> None:
        self.router = Router(
            ChunkPlanner(settings.block_size, settings.chunk_size),
            settings.slot_prompt_similarity,
            RoundRobin() if settings.routing == "round-robin" else Warmslot(),
            pulls=settings.routing == "warmslot",
            share=1 / settings.ingresses,
        )
        self.descriptions: dict[str, dict[str, Any]] = {}
        self.first_contact = asyncio.Event()
        self._num_expected = settings.replicas or 1
        self._max_queued = settings.max_queued
        self._watchdogs: set[asyncio.Task[None]] = set()
        self._was_complete = False
        self._calls = calls
        self._metrics = metrics
        self._followers: dict[str, asyncio.Task[None]] = {}
        self._relays: dict[str, Relay] = {}
        self._suspects: set[str] = set()  # replicas of which the index has predicted too much
        metrics.replicas.labels("wanted").set(self._num_expected)
        metrics.replicas.labels("ready").set_function(lambda: len(self.router.replicas))

    @property
    def members(self) -> list[str]:
        """The replicas that Ray knows of, whether or not they answer."""
        return sorted(self._followers)

    @property
    def is_healthy(self) -> bool:
        return self._was_complete and bool(self.router.replicas)

    def set_members(self, replica_ids: frozenset[str]) -> None:
        for replica_id in self._followers.keys() - replica_ids:
            self._followers.pop(replica_id).cancel()
            self._forget(replica_id)
        for replica_id in replica_ids - self._followers.keys():
            self._followers[replica_id] = asyncio.create_task(self._follow(replica_id))

    def decide(self, request: Request, avoid: frozenset[str] = frozenset()) -> Decision:
        replicas = self.router.replicas
        if not replicas:
            raise UnavailableError("No replica is ready.")
        if request.is_new:
            avoid |= self._full()
        if replicas.keys() <= avoid:
            raise OverloadedError("Every replica's queue is full.")
        prompt = Prompt(request.id, request.hashes, len(request.prompt), request.follows, avoid)
        return self.router.decide(prompt, time.monotonic())

    def is_full(self) -> bool:
        return 0 < len(self._full()) == len(self.router.replicas)

    def _full(self) -> set[str]:
        return {r.id for r in self.router.replicas.values() if r.num_waiting >= self._max_queued}

    def ready(self) -> frozenset[str]:
        return frozenset(self.router.replicas)

    async def attempt(self, request: Request, avoid: frozenset[str]) -> AsyncGenerator[Delta, None]:
        trip = Trip(current_request_id() or request.id)
        trip.decision = decision = self.decide(request, avoid)
        self.router.commit(decision, trip.began)
        trip.routing_s = time.monotonic() - trip.began
        self._metrics.routing.observe(trip.routing_s)
        replica = decision.chosen.replica
        stream = self._relays[replica.id].generate(request, decision.proposal)
        try:
            async with aclosing(stream):
                async for delta in stream:
                    if delta.start and "stale" in delta.start.missed:
                        self._suspects.add(replica.id)
                    trip.saw(delta)
                    yield delta
        except EngineError as error:
            trip.outcome = "failed"
            if isinstance(error, UnavailableError | OverloadedError):
                raise ReplicaError(replica.id, error) from None
            raise
        finally:
            if not trip.start:  # It may never have arrived, and then no event will settle it.
                replica.settle(request.id)
            self.router.ended(decision, trip.num_generated, time.monotonic())
            trip.log()

    async def clear(self) -> list[str]:
        """Empty every replica's cache, and return those that did once the index has heard."""
        seqs = await self.ask_all("clear", timeout=120)
        for replica_id, seq in seqs.items():
            while (replica := self.router.replicas.get(replica_id)) and (replica.seq or 0) < seq:
                await asyncio.sleep(_POLL_PAUSE_SECONDS)
        self.router.forget_history()
        return list(seqs)

    async def ask_all(self, method: str, *args: object, timeout: float = 5) -> dict[str, Any]:
        """Call every replica, and return the answers of those that gave one."""
        answers = {}

        async def ask(replica_id: str) -> None:
            with suppress(EngineError):
                answers[replica_id] = await self._calls.call(
                    replica_id, method, *args, timeout=timeout
                )

        await asyncio.gather(*map(ask, self.router.replicas))
        return dict(sorted(answers.items()))

    async def _follow(self, replica_id: str) -> None:
        """Keep a replica's index current. While it does not answer, nothing is routed to it."""
        while True:
            try:
                await self._follow_while_it_answers(replica_id)
            except EngineError:
                pass
            except Exception:
                logger.exception("The index of replica %s starts afresh", replica_id)
            self._forget(replica_id)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _follow_while_it_answers(self, replica_id: str) -> None:
        description = await self._calls.call(replica_id, "describe")
        replica = self.router.new_index(replica_id)
        await self._poll(replica)
        self._admit(replica, description)
        next_repair = 0.0
        while True:
            await asyncio.sleep(_POLL_PAUSE_SECONDS)
            if replica_id in self._suspects and time.monotonic() > next_repair:
                self._suspects.discard(replica_id)
                self._metrics.repairs.inc()
                replica.seq, next_repair = None, time.monotonic() + _REPAIR_SECONDS
            await self._poll(replica)

    async def _poll(self, replica: ReplicaIndex) -> None:
        update = await self._calls.call(replica.id, "poll", replica.seq, timeout=15)
        replica.apply(update, time.monotonic())

    def _admit(self, replica: ReplicaIndex, description: dict[str, Any]) -> None:
        self.router.replicas[replica.id] = replica
        self.descriptions[replica.id] = description
        self._relays[replica.id] = Relay(self._calls, replica.id)
        self._was_complete |= len(self.router.replicas) >= self._num_expected
        self.first_contact.set()

    async def _cut_silent_streams(self, replica_id: str) -> None:
        """A replica that drains goes on talking. One on a lost node never closes its streams."""
        seconds = _SILENT_SECONDS if replica_id in self._followers else _DRAINING_SILENT_SECONDS
        while replica_id not in self.router.replicas:
            if not self._calls.cut_silent(replica_id, seconds):
                return
            await asyncio.sleep(1)

    def _forget(self, replica_id: str) -> None:
        if replica_id in self.router.replicas:
            self._watchdogs.add(task := asyncio.create_task(self._cut_silent_streams(replica_id)))
            task.add_done_callback(self._watchdogs.discard)
        self.router.remove(replica_id)
        self._suspects.discard(replica_id)
        self.descriptions.pop(replica_id, None)
        self._relays.pop(replica_id, None)
