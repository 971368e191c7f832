"""Stored responses, in this ingress's memory. What it lacks, it asks of the other ingresses.

A response is stored in parts, which are forgotten apart. A client that refers to old items then
keeps their small `output` alive, and not the large `history` of each.
"""

import asyncio
import hashlib
import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Awaitable, Callable, Collection
from typing import Any, Literal, get_args

from cache.shares import NO_TEAM, Team, most_over_share
from deployments.protocol import UnavailableError

KEPT_SECONDS = 6 * 3600  # after a part's last use
_REMOTE_READS = 4  # at once. Their text counts against a request's memory only once it has come.
_BYTES_PER_PART = 300  # beside its text

Part = Literal["response", "history", "output"]
PARTS: tuple[Part, ...] = get_args(Part)
# Calls a method of the store on every ingress, and returns the answers, and whether all gave one.
AskAll = Callable[[str, list[bytes]], Awaitable[tuple[list[Any], bool]]]


async def _ask_nobody(method: str, keys: list[bytes]) -> tuple[list[Any], bool]:
    return [], True


class Owner:
    """Names what one client has stored. Without its API key and its salt, no name can be made."""

    def __init__(self, api_key: str, salt: str) -> None:
        self._secret = hashlib.sha256(repr((api_key, salt)).encode()).digest()

    def key(self, response_id: str, part: Part) -> bytes:
        return hashlib.sha256(self._secret + repr((response_id, part)).encode()).digest()


class ResponseStore:
    """Use it on the event loop."""

    def __init__(
        self, max_bytes: int = 2**28, ask_all: AskAll = _ask_nobody, seconds: float = KEPT_SECONDS
    ) -> None:
        self.max_bytes, self._ask_all, self._seconds = max_bytes, ask_all, seconds
        # Both have the least recently used first.
        self._parts: OrderedDict[bytes, tuple[str, float, Team]] = OrderedDict()
        self._keys: defaultdict[Team, OrderedDict[bytes, None]] = defaultdict(OrderedDict)
        self._taken: Counter[Team] = Counter()
        self._remote_reads = asyncio.Semaphore(_REMOTE_READS)
        self._expiry: asyncio.TimerHandle | None = None

    @property
    def num_bytes(self) -> int:
        return self._taken.total()

    def write(self, parts: dict[bytes, str], team: Team = NO_TEAM) -> None:
        """The texts are ASCII, so a character takes a byte."""
        for key, text in parts.items():
            if _size(text) <= self.max_bytes:
                self._parts[key] = text, time.monotonic(), team
                self._keys[team][key] = None
                # Put in afresh, or the counter would keep the weight that the team had at first.
                self._taken[team] = self._taken.pop(team, 0) + _size(text)
        while self.num_bytes > self.max_bytes:
            self.delete_own([next(iter(self._keys[most_over_share(self._taken)]))])
        if not self._expiry:
            self._expire()

    async def read(self, keys: Collection[bytes]) -> dict[bytes, str]:
        """Return the parts that exist."""
        found = self.read_own(keys)
        if missing := [key for key in keys if key not in found]:
            async with self._remote_reads:
                answers, is_complete = await self._ask_all("read_own", missing)
            for answer in answers:
                found |= answer
            if not (is_complete or found.keys() >= set(missing)):
                raise UnavailableError("An ingress that may hold the response did not answer.")
        return found

    async def delete(self, keys: list[bytes]) -> bool:
        """Say whether there was anything to delete."""
        if self.delete_own(keys):
            return True
        answers, is_complete = await self._ask_all("delete_own", keys)
        if not (is_complete or any(answers)):
            raise UnavailableError("An ingress that may hold the response did not answer.")
        return any(answers)

    def read_own(self, keys: Collection[bytes]) -> dict[bytes, str]:
        found = {key: self._parts[key][0] for key in keys if key in self._parts}
        for key, text in found.items():
            team = self._parts.pop(key)[2]
            self._parts[key] = text, time.monotonic(), team
            self._keys[team].move_to_end(key)
        return found

    def delete_own(self, keys: Collection[bytes]) -> bool:
        found = {key: self._parts.pop(key) for key in keys if key in self._parts}
        for key, (text, _, team) in found.items():
            del self._keys[team][key]
            self._taken[team] -= _size(text)
        return bool(found)

    def _expire(self) -> None:
        """A timer does this, so that text leaves an idle server's memory too."""
        self._expiry = None
        while self._parts:
            key, (_, last_use, _) = next(iter(self._parts.items()))
            if (left := last_use + self._seconds - time.monotonic()) > 0:
                self._expiry = asyncio.get_running_loop().call_later(left, self._expire)
                return
            self.delete_own([key])


def _size(text: str) -> int:
    return _BYTES_PER_PART + len(text)
