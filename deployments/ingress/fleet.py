"""The replicas as an ingress sees them: follows their events, and routes each request to one."""

import asyncio
import logging
import time
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from cache.shares import Team
from deployments.api.backends import Replicas
from deployments.config import Settings
from deployments.ingress.failover import ReplicaError
from deployments.ingress.holding import Holding
from deployments.ingress.listener import current_request_id
from deployments.ingress.metrics import FleetMetrics
from deployments.ingress.request_log import LogEntry
from deployments.protocol import (
    Delta,
    EngineError,
    GoneError,
    OverloadedError,
    Request,
    SilentError,
    Start,
    Tap,
    UnavailableError,
)
from deployments.rpc.mailbox import Mailbox
from deployments.rpc.remote import RemoteReplica
from router.index import ReplicaIndex
from router.messages import News, Repair, Update
from router.policy import Prompt, RoundRobin
from router.pricing import Warmslot
from router.router import Decision, Router

logger = logging.getLogger(__name__)

_POLL_PAUSE_SECONDS = 0.02  # Lets a burst of events travel together.
_POLL_TIMEOUT_SECONDS = 15
_RETRY_SECONDS = 0.2
_SILENT_SECONDS = 10
_DRAINING_SILENT_SECONDS = 30  # It may be in a long prefill.
_REPAIR_SECONDS = 5  # between two repairs of one replica, since each reads all its keys
_QUIET_REQUESTS = 8  # A replica with more is unlikely to be idle before a user has replied.


@dataclass(eq=False)
class Member:
    """One replica. Requests go to it while it answers, which is while the router has its index."""

    id: str
    remote: RemoteReplica
    description: dict[str, Any] = field(default_factory=dict)
    follower: asyncio.Task[None] | None = None  # polls it for as long as Ray lists it
    watchdog: asyncio.Task[None] | None = None  # ends its streams if it has stopped answering
    needs_repair: bool = False  # The index has predicted a hit that it did not have.
    is_silent: bool = False  # Its last poll got no answer at all.


class Fleet(Replicas):
    def __init__(
        self,
        settings: Settings,
        metrics: FleetMetrics,
        start_one: Callable[[], Awaitable[None]],  # returns once any replica runs
        tell: Callable[[News], None] | None = None,  # the other ingresses
    ) -> None:
        self.router = Router(
            settings.block_size,
            settings.slot_prompt_similarity,
            RoundRobin() if settings.routing == "round-robin" else Warmslot(),
            pulls=settings.routing == "warmslot",
            tell=tell,
        )
        self.holding = Holding(self.router, settings, metrics)
        self.members: dict[str, Member] = {}
        self.placed: dict[str, Start] = {}  # where each running request was sent, by its id
        self._streams: dict[str, Mailbox] = {}  # by the same
        self._model, self._records = settings.public_name, bool(settings.record_trace)
        self.first_contact = asyncio.Event()
        self.most_ready = 0  # at any one time
        self._num_wanted = settings.replicas or 1
        self._max_queued = settings.max_queued
        self._was_complete = False
        self._start_one, self._id = start_one, uuid.uuid4().hex
        self._metrics = metrics
        self._notices: set[asyncio.Task[None]] = set()  # The event loop would not keep them alive.
        metrics.replicas.labels("wanted").set(self._num_wanted)
        metrics.replicas.labels("ready").set_function(lambda: len(self.router.replicas))

    @property
    def listed(self) -> list[str]:
        """The replicas that Ray knows of, whether or not they answer."""
        return sorted(member.id for member in self.members.values() if member.follower)

    @property
    def is_healthy(self) -> bool:
        """With zero replicas wanted, a request starts one, so the server is ready without any."""
        return not self._num_wanted or (self._was_complete and bool(self.router.replicas))

    def set_wanted(self, num_replicas: int) -> None:
        self._num_wanted = num_replicas
        self._metrics.replicas.labels("wanted").set(num_replicas)
        self._was_complete |= len(self.router.replicas) >= num_replicas

    def set_members(self, remotes: Mapping[str, RemoteReplica]) -> None:
        for member in list(self.members.values()):
            if member.follower and member.id not in remotes:
                member.follower.cancel()
                member.follower = None
                self._drop(member, "Serve has stopped it, or found it dead")
        for name, remote in remotes.items():
            if name not in self.members:
                self.members[name] = Member(name, remote)
            member = self.members[name]
            member.follower = member.follower or asyncio.create_task(self._follow(member))

    def close(self) -> None:
        """Stop polling, so that the replicas' own end is not logged as a fault."""
        for member in self.members.values():
            if member.follower:
                member.follower.cancel()
        self.router.replicas.clear()

    async def wake(self) -> None:
        while not (self.router.replicas or self._num_wanted):
            await self._start_one()
            await asyncio.sleep(_RETRY_SECONDS)  # The index follows a moment later.

    def has_room(self, team: Team) -> bool:
        replicas = list(self.router.replicas.values())
        return not replicas or any(each.has_room(team, self._max_queued) for each in replicas)

    def decide(self, request: Request) -> Decision:
        return self.router.decide(self._prompt(request, frozenset()), time.monotonic())

    def _prompt(self, request: Request, avoid: frozenset[str]) -> Prompt:
        replicas = self.router.replicas
        may_wait = request.needs_room and not avoid  # A second attempt is not held again.
        if not replicas:
            raise UnavailableError("No replica is ready.")
        if request.needs_room:
            team, most = request.team, self._max_queued
            avoid |= {name for name, each in replicas.items() if not each.has_room(team, most)}
        if replicas.keys() <= avoid:
            raise OverloadedError("Every replica's queue is full.")
        # All teams' held requests are in one queue, which no team may jump.
        place = request.follows, avoid, 0 if request.team else request.priority, may_wait
        prompt = Prompt(request.id, request.hashes, len(request.prompt), *place, team=request.team)
        if adapter := request.adapter:
            return replace(prompt, adapter=adapter.digest, adapter_bytes=adapter.num_bytes)
        return prompt

    def ready(self) -> frozenset[str]:
        return frozenset(self.router.replicas)

    async def attempt(self, request: Request, avoid: frozenset[str]) -> AsyncGenerator[Delta, None]:
        model = request.adapter.name if request.adapter else self._model
        entry = LogEntry(current_request_id() or request.id, model, request.rewritten)
        decision, entry.held_s = await self.holding.place(self._prompt(request, avoid))
        entry.decision, entry.routing_s = decision, time.monotonic() - entry.began - entry.held_s
        if entry.held_s:  # It has had its place in a queue, and is not refused now.
            request = replace(request, was_admitted=True)
        replica = decision.chosen.replica
        self.placed[request.id] = Start({}, replica.id, decision.slot.number)
        may_return = False
        try:
            if not (member := self.members.get(replica.id)):
                raise GoneError(f"replica {replica.id} is gone")
            with member.remote.generate(request, decision.proposal) as deltas:
                self._streams[request.id] = deltas
                while True:
                    delta = await deltas.get()
                    if delta.start and "stale" in delta.start.missed:
                        member.needs_repair = True
                    entry.saw(delta)
                    yield delta
                    if delta.finish_reason:
                        return
        except EngineError as error:
            entry.outcome = "failed"
            if isinstance(error, UnavailableError | OverloadedError):
                may_return = True
                raise ReplicaError(replica.id, error) from None
            raise
        finally:
            del self.placed[request.id]
            if stream := self._streams.pop(request.id, None):
                entry.output += stream.unread
            if entry.start:
                replica.ended(request.id, len(request.prompt) + len(entry.output))
            else:  # It may never have arrived, and then no event will settle it.
                replica.settle(request.id)
            if may_return:
                self.router.interrupted(decision)
            else:
                output = [*request.output, *entry.output]
                self.router.ended(decision, len(output), request.ending(output), time.monotonic())
            entry.log()

    def find_place(self, request_id: str) -> Start | None:
        return self.placed.get(request_id)

    def tap(self, request_id: str, tap: Tap) -> None:
        # If its client left, a recording would lack the tokens that had not been read.
        if not self._records and (stream := self._streams.get(request_id)):
            stream.tap = tap

    def is_quiet(self, replica_id: str) -> bool:
        replica = self.router.replicas.get(replica_id)
        return replica is not None and replica.num_requests <= _QUIET_REQUESTS

    async def prefill_ahead(self, replica_id: str, request: Request, after: str) -> None:
        if replica_id in self.router.replicas:
            await self.members[replica_id].remote.call("prefill_ahead", request, after)

    def end_lease(self, replica_id: str, request_id: str) -> None:
        async def tell(remote: RemoteReplica) -> None:
            with suppress(EngineError):
                await remote.call("end_lease", request_id)

        if replica_id in self.router.replicas:
            self._notices.add(task := asyncio.create_task(tell(self.members[replica_id].remote)))
            task.add_done_callback(self._notices.discard)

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
                remote = self.members[replica_id].remote
                answers[replica_id] = await remote.call(method, *args, timeout=timeout)

        await asyncio.gather(*map(ask, self.router.replicas))
        return dict(sorted(answers.items()))

    async def _follow(self, member: Member) -> None:
        """Keep a replica's index current. While it does not answer, nothing is routed to it."""
        while True:
            try:
                await self._follow_while_it_answers(member)
            except EngineError as error:
                member.is_silent = isinstance(error, SilentError)
                self._drop(member, str(error))
            except Exception:
                logger.exception("The index of replica %s starts afresh", member.id)
                self._drop(member, "its events could not be applied")
            await asyncio.sleep(_RETRY_SECONDS)

    async def _follow_while_it_answers(self, member: Member) -> None:
        member.description = await member.remote.call("describe")
        knows_complete = await member.remote.call("note_complete", False)
        self._was_complete |= knows_complete
        index = self.router.new_index(member.id)
        await self._poll(member, index)
        self._admit(member, index)
        next_repair = 0.0
        while True:
            await asyncio.sleep(_POLL_PAUSE_SECONDS)
            if self._was_complete and not knows_complete:
                with suppress(SilentError):
                    knows_complete = await member.remote.call("note_complete", True)
            if member.needs_repair and time.monotonic() > next_repair:
                member.needs_repair, next_repair = False, time.monotonic() + _REPAIR_SECONDS
                self._metrics.repairs.inc()
                if wrong := index.compare(await self._poll(member, index, Repair())):
                    await self._poll(member, index, Repair(wrong))
            await self._poll(member, index)

    async def _poll(
        self, member: Member, index: ReplicaIndex, repair: Repair | None = None
    ) -> Update:
        while True:
            began = time.monotonic()
            try:
                held = self._id, len(self.holding) / max(1, len(self.router.replicas))
                update: Update = await member.remote.call(
                    "poll", index.seq, repair, held, timeout=_POLL_TIMEOUT_SECONDS
                )
            except SilentError:
                if member.remote.last_token < began:  # A replica that sends tokens is only busy.
                    raise
            else:
                index.apply(update, time.monotonic())
                self.holding.notice()
                return update

    def _admit(self, member: Member, index: ReplicaIndex) -> None:
        self.router.replicas[member.id] = index
        member.needs_repair = member.is_silent = False
        self._was_complete |= len(self.router.replicas) >= self._num_wanted
        self.most_ready = max(self.most_ready, len(self.router.replicas))
        self.first_contact.set()

    def _drop(self, member: Member, reason: str) -> None:
        """Stop routing to a replica. The streams that it has go on while it feeds them."""
        if member.id in self.router.replicas:
            logger.warning("Replica %s gets no more requests: %s", member.id, reason)
        self.router.remove(member.id)
        self.holding.notice()
        member.watchdog = member.watchdog or asyncio.create_task(self._watch_streams(member))

    async def _watch_streams(self, member: Member) -> None:
        """End a dropped replica's streams once they go silent, and forget it if Ray has.

        A replica that drains still sends tokens. One on a lost node never closes its streams.
        """
        seconds = _SILENT_SECONDS if member.follower else _DRAINING_SILENT_SECONDS
        while member.id not in self.router.replicas and member.remote.cut_silent(seconds):
            await asyncio.sleep(1)
        member.watchdog = None
        if member.id not in self.router.replicas:
            member.remote.close()  # The fault may be the connection's, and a new one may work.
        if not member.follower:
            del self.members[member.id]
            if member.is_silent:  # Serve would give it minutes to drain, while it keeps its GPU.
                logger.warning("Replica %s is frozen, and is killed", member.id)
                member.remote.kill()
