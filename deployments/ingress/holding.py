"""Where requests wait while the router's admission holds them back."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

from cache.shares import Team, is_below_share
from deployments.config import Settings
from deployments.ingress.failover import ReplicaError
from deployments.ingress.metrics import FleetMetrics
from deployments.protocol import GoneError, OverloadedError
from router.admission import Admission
from router.messages import News
from router.policy import Prompt
from router.router import Decision, Router

_REVIEW_SECONDS = 0.01  # News from all replicas within this time shares one review.
_TIMEOUT_SHARE = 1 / 8  # An overdue request waits on at its replica, and must still end in time.


@dataclass(slots=True)
class _Waiter:
    decision: Decision | None = None
    woken: asyncio.Event = field(default_factory=asyncio.Event)


class Holding:
    def __init__(self, router: Router, settings: Settings, metrics: FleetMetrics) -> None:
        self._router, self._metrics, self._max_queued = router, metrics, settings.max_queued
        longest = min(settings.max_hold_s, _TIMEOUT_SHARE * settings.request_timeout_s)
        self._max_hold_s = longest if settings.routing == "warmslot" else 0
        self._admission = Admission(router, self._max_hold_s)
        self._waiters: dict[str, _Waiter] = {}
        self._next_review: asyncio.TimerHandle | None = None
        metrics.held.set_function(lambda: len(self))

    def __len__(self) -> int:
        return len(self._admission.held)

    async def place(self, prompt: Prompt) -> tuple[Decision, float]:
        """Return where a request is to go once it may, and how long it was held for that."""
        began = time.monotonic()
        waiter = self._waiters[prompt.request_id] = _Waiter()
        try:
            self._wake(self._admission.offer(prompt, began))
            self._metrics.routing.observe(time.monotonic() - began)
            if waiter.decision:
                return waiter.decision, 0.0
            if not self._has_place(prompt.team):
                raise OverloadedError("Too many requests are waiting for room in the cache.")
            try:
                decision = await self._wait(waiter, began + self._max_hold_s)
            finally:
                self._metrics.hold.observe(held_s := time.monotonic() - began)
            return decision, held_s
        except BaseException:
            self._admission.withdraw(prompt.request_id)
            if waiter.decision:  # Its client left just as it was placed.
                waiter.decision.chosen.replica.settle(prompt.request_id)
                self._router.interrupted(waiter.decision)
            raise
        finally:
            del self._waiters[prompt.request_id]

    def hear(self, news: News) -> None:
        self._admission.hear(news, time.monotonic())
        self.notice()

    def notice(self) -> None:
        """Call this when anything about the replicas has changed."""
        if self._admission.held and not self._next_review:
            self._next_review = asyncio.get_running_loop().call_later(_REVIEW_SECONDS, self._review)

    def stop(self) -> None:
        """Let all go, now and from now on."""
        self._wake(self._admission.stop_holding(time.monotonic()))

    def _has_place(self, team: Team) -> bool:
        num_places = self._max_queued * len(self._router.replicas)
        num_places -= len(self._admission.held_elsewhere)
        if len(self) <= num_places:
            return True
        taken = Counter(held.first.prompt.team for held in self._admission.held)
        return is_below_share(team, taken, num_places + 1)

    async def _wait(self, waiter: _Waiter, deadline: float) -> Decision:
        while not waiter.decision:
            if not self._router.replicas:  # Failover waits for one to come back.
                raise ReplicaError("", GoneError("No replica is ready."))
            waiter.woken.clear()
            with suppress(TimeoutError):
                # Before Python 3.12, `wait_for` loses a cancellation that comes with the event.
                async with asyncio.timeout(deadline - time.monotonic()):
                    await waiter.woken.wait()
            if not waiter.decision:
                self._wake(self._admission.review(time.monotonic()))
        return waiter.decision

    def _review(self) -> None:
        self._next_review = None
        self._wake(self._admission.review(time.monotonic()))
        for waiter in () if self._router.replicas else self._waiters.values():
            waiter.woken.set()

    def _wake(self, decisions: list[Decision]) -> None:
        for decision in decisions:
            waiter = self._waiters[decision.prompt.request_id]
            waiter.decision = decision
            waiter.woken.set()
