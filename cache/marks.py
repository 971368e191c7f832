"""The prefixes that clients have asked to keep, within a share of each tier."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

from cache.chunks import ChunkPlanner
from cache.eviction import Leases
from cache.hashing import BlockHash, count_shared
from cache.shares import NO_TEAM, Team, most_over_share
from cache.slots import Slot, SlotLeases

MAX_MARKS = 256  # in a tier


class Mark(NamedTuple):
    """A client's wish to keep the start of its prompt."""

    seconds: float
    num_tokens: int | None = None  # None is all of it, and the answer too


@dataclass(frozen=True, slots=True)
class Marked(Slot):
    """A lease that a client has asked for. Only one on a whole conversation has a `request_id`."""


class MarkTable:
    """One tier's marks. Over the budget, the team with the most loses its first to end."""

    def __init__(
        self, leases: Leases, planner: ChunkPlanner, budget: int, is_final: bool = False
    ) -> None:
        """`budget` is in blocks. A tier that `is_final` cannot end a lease early, so it refuses."""
        self.marked: dict[int, Marked] = {}
        self.listeners: list[Callable[[Marked], None]] = [SlotLeases(leases, planner).update]
        self._leases, self._planner = leases, planner
        self._budget, self._is_final = budget, is_final

    def keep(
        self,
        chain: Sequence[BlockHash],
        num_prompt_blocks: int,
        end: float,
        request_id: str,
        now: float,
        team: Team = NO_TEAM,
    ) -> None:
        """Lease a chain until `end`, or as much of its start as the budget has room for."""
        self._expire(now)
        chain = chain[: max(0, self._budget - self._planner.count_state_blocks(len(chain)))]
        if not chain:
            return
        number = next(number for number in count() if number not in self.marked)
        prompt = min(num_prompt_blocks, len(chain))
        new = Marked(number, chain, prompt, lease_end=end, request_id=request_id, team=team)
        if earlier := next(
            (each for each in self.marked.values() if self._renews(new, each)), None
        ):
            new = replace(new, number=earlier.number, lease_end=max(end, earlier.lease_end))
        self._set(new)
        if self._is_final and self._is_over_budget():
            self._remove(new)
            if earlier:
                self._set(earlier)
        while self._is_over_budget():
            self._remove(self._next_to_go())

    def count_blocks(self, now: float) -> int:
        self._expire(now)
        return len(self._leases.ends)

    def find(self, request_id: str) -> Marked | None:
        return next((each for each in self.marked.values() if each.request_id == request_id), None)

    def give_up(self, request_id: str) -> None:
        if not self._is_final and (marked := self.find(request_id)):
            self._remove(marked)

    def clear(self) -> None:
        for marked in list(self.marked.values()):
            self._remove(marked)

    def _expire(self, now: float) -> None:
        for expired in [each for each in self.marked.values() if each.lease_end <= now]:
            self._remove(expired)

    def _renews(self, new: Marked, earlier: Marked) -> bool:
        """Say whether it is the same prefix again, or the next turn of the same conversation."""
        if new.chain[-1] == earlier.chain[-1]:
            return True
        is_next = new.request_id and earlier.request_id and earlier.lease_end <= new.lease_end
        if not is_next or new.num_prompt_blocks <= earlier.num_prompt_blocks:
            return False
        # A template may rewrite the last tokens of a prompt, and the answer. But a final tier
        # would go on keeping those, so they must stay in its account.
        needed = len(earlier.chain) if self._is_final else max(1, earlier.num_prompt_blocks - 1)
        return count_shared(new.chain, earlier.chain) >= needed

    def _next_to_go(self) -> Marked:
        taken: Counter[Team] = Counter()
        for each in self.marked.values():
            taken[each.team] += 1 if len(self.marked) > MAX_MARKS else len(each.chain)
        team = most_over_share(taken)
        return min((m for m in self.marked.values() if m.team == team), key=lambda m: m.lease_end)

    def _is_over_budget(self) -> bool:
        states = (self._planner.count_state_blocks(len(m.chain)) for m in self.marked.values())
        return len(self.marked) > MAX_MARKS or len(self._leases.ends) + sum(states) > self._budget

    def _set(self, marked: Marked) -> None:
        self.marked[marked.number] = marked
        for listener in self.listeners:
            listener(marked)

    def _remove(self, marked: Marked) -> None:
        self._set(Marked(marked.number))
        del self.marked[marked.number]
