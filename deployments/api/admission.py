"""One budget for all that requests make an ingress hold: memory, and choices on the engines.

Memory has one rule: nobody may take more for one purpose than it leaves free. With 256 MiB, a lone
request can take 128 MiB, and three large ones 64 MiB each, which leaves room for smaller ones. When
memory is short, requests that are only waiting for a slow client give way first, and then the
queued requests of a team that has more than its share.
"""

import asyncio
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Self

from cache.shares import NO_TEAM, Team, most_over_share
from deployments.api.errors import ApiError
from deployments.protocol import OverloadedError, Request

MEMORY_PER_REPLICA = 128 * 2**20
# Estimates, in bytes.
BYTES_PER_REQUEST = 32 * 2**10
BYTES_PER_CHOICE = 4 * 2**10
BYTES_PER_TOKEN = 48  # of a prompt: an int in a list at worst, and its share of a hash
_BYTES_PER_PACKED_LOGPROB = 12
_ORDINARY_REPLY_BYTES = 64 * 2**10  # An admitted request is never ended for this much.
SLOW_CLIENT_SECONDS = 5.0


class AbandonedError(Exception):
    """The request has ended, so the work that a thread still does for it is of no use."""


class Budget:
    def __init__(
        self,
        max_bytes: Callable[[], int] = lambda: 2 * MEMORY_PER_REPLICA,
        max_further_choices: Callable[[], int] = lambda: 256,
    ) -> None:
        """Every request may run one choice. Beyond that, all share `max_further_choices`."""
        self.max_bytes, self._max_further_choices = max_bytes, max_further_choices
        self.num_bytes = 0
        self.lock = threading.RLock()  # Worker threads take memory too.
        self.awaiting_client: dict[Ticket, float] = {}  # since when
        self.of_teams: dict[Ticket, None] = {}  # in order of arrival
        self._running: dict[Ticket, int] = {}
        self._num_choices = 0
        self._waiting: dict[Ticket, tuple[asyncio.Future[None], int]] = {}

    def drop_a_slow_client(self, sparing: "Ticket") -> bool:
        """End the largest request that has long been waiting for its client, if there is one."""
        long_ago = time.monotonic() - SLOW_CLIENT_SECONDS
        waiting = self.awaiting_client.copy()
        slow = [t for t in waiting if waiting[t] <= long_ago and t.size and t is not sparing]
        if slow:
            max(slow, key=lambda ticket: ticket.size).give_way(was_slow=True)
        return bool(slow)

    def drop_over_share(self, team: Team, num_bytes: int) -> bool:
        """For a team that wants more, end the last queued request of one that has more still."""
        if not team:
            return False
        taken = Counter({team: num_bytes})
        for ticket in self.of_teams:
            taken[ticket.team] += ticket.size
        if (greediest := most_over_share(taken)) != team:
            for ticket in reversed(self.of_teams):
                if ticket.team == greediest and not ticket.is_answering:
                    ticket.give_way()
                    return True
        return False

    async def begin_choice(self, ticket: "Ticket", most: int) -> None:
        """Wait until a request may run another choice, of which it wants `most` at once.

        A request waits for one at a time, so requests take turns however many each has.
        """
        granted: asyncio.Future[None] = asyncio.Future()
        self._waiting[ticket] = granted, most
        self._grant()
        await granted

    def end_choice(self, ticket: "Ticket") -> None:
        if ticket in self._running:
            self._running[ticket] -= 1
            self._num_choices -= 1
            if not self._running[ticket]:
                del self._running[ticket]
            self._grant()

    def end_request(self, ticket: "Ticket") -> None:
        self._waiting.pop(ticket, None)
        self._num_choices -= self._running.pop(ticket, 0)
        self._grant()

    def _grant(self) -> None:
        limit = self._max_further_choices()
        for ticket, (granted, most) in list(self._waiting.items()):
            own, further = self._running.get(ticket, 0), self._num_choices - len(self._running)
            if not granted.cancelled() and (own == 0 or (own < most and further < limit)):
                del self._waiting[ticket]
                self._running[ticket] = own + 1
                self._num_choices += 1
                granted.set_result(None)


class Hold:
    """Memory that a request holds for one purpose. Safe to use from any thread."""

    def __init__(self, ticket: "Ticket", purpose: str, advice: str, granted: int = 0) -> None:
        self.size, self._granted = 0, granted
        self._ticket, self._budget = ticket, ticket.budget
        self._purpose, self._advice = purpose, advice
        self._is_closed = False

    def check(self, num_bytes: int) -> None:
        """Refuse a size that would not fit even if this request were the only one."""
        beside = self._ticket.size - self.size
        if num_bytes > (most := (self._budget.max_bytes() - beside) // 2):
            message = f"{self._purpose} would take more than {most / 2**20:.3g} MiB. {self._advice}"
            raise ApiError(message, status=413, code="too_large")

    def add(self, num_bytes: int) -> None:
        """Take more, or give some back."""
        budget = self._budget
        with budget.lock:
            if self._is_closed:
                raise AbandonedError
            size = self.size + num_bytes
            needed = size + num_bytes if num_bytes > 0 and size > self._granted else -math.inf
            while needed > budget.max_bytes() - budget.num_bytes:
                self.check(size)
                if not (
                    budget.drop_a_slow_client(sparing=self._ticket)
                    or budget.drop_over_share(self._ticket.team, num_bytes)
                ):
                    raise OverloadedError("The server has no memory for a request this large.")
            self.size = size
            budget.num_bytes += num_bytes

    def close(self) -> None:
        with self._budget.lock:
            self._budget.num_bytes -= self.size
            self.size, self._is_closed = 0, True


class Ticket:
    """One request's share of the budget, all of which is given back at the end of a `with`.

    The holds are apart so that a large prompt, once admitted, is not ended for its small reply.
    """

    def __init__(
        self, budget: Budget, cancel: Callable[[], object] = lambda: None, team: Team = NO_TEAM
    ) -> None:
        """`cancel` ends the request, and may be called from any thread."""
        self.budget, self._cancel, self.team = budget, cancel, team
        self.body = Hold(self, "The body", "Send less.")
        self.prompts = Hold(self, "The prompts and choices", "Send fewer at a time.")
        self.reply = Hold(
            self, "The unsent reply", "Ask for less, or read it as a stream.", _ORDINARY_REPLY_BYTES
        )
        self.holds = self.body, self.prompts, self.reply
        self.is_closed = self.is_answering = self.was_slow = False

    @property
    def size(self) -> int:
        return sum(hold.size for hold in self.holds)

    @contextmanager
    def awaiting_client(self) -> Iterator[None]:
        self.budget.awaiting_client[self] = time.monotonic()
        try:
            yield
        finally:
            del self.budget.awaiting_client[self]

    def give_way(self, was_slow: bool = False) -> None:
        self.was_slow = was_slow
        self._close()
        self._cancel()

    def __enter__(self) -> Self:
        self.prompts.add(BYTES_PER_REQUEST)
        if self.team:
            with self.budget.lock:
                self.budget.of_teams[self] = None
        return self

    def __exit__(self, *_: object) -> None:
        self._close()
        self.budget.end_request(self)

    def _close(self) -> None:
        self.is_closed = True
        with self.budget.lock:
            self.budget.of_teams.pop(self, None)
        for hold in self.holds:
            hold.close()


# Set on a worker thread while it works for a request. Elsewhere the functions below do nothing.
current_ticket: ContextVar[Ticket | None] = ContextVar("current_ticket", default=None)


def checkpoint() -> None:
    """Call between the parts of long work, so that it ends when its client has left."""
    if (ticket := current_ticket.get()) and ticket.is_closed:
        raise AbandonedError


def charge(num_bytes: int) -> None:
    """Count memory that the request will keep, before taking much more of it."""
    if ticket := current_ticket.get():
        ticket.prompts.add(num_bytes)


def prompt_logprob_bytes(request: Request) -> int:
    """Return the size in which a replica will send the log-probabilities of a request's prompt."""
    num_values = len(request.prompt) * ((request.logprobs or 0) + 1)
    return _BYTES_PER_PACKED_LOGPROB * num_values if request.prompt_logprobs else 0
