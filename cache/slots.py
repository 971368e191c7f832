"""One replica's slots and their leases."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf, log2
from typing import NamedTuple, Self

from cache.chunks import ChunkPlanner
from cache.events import Event, EventLog
from cache.eviction import Leases
from cache.hashing import BlockHash, count_shared
from cache.keys import KEY_BYTES, pack_keys
from cache.shares import NO_TEAM, Team

# The length of an answer says something about whether its conversation goes on.
_OUTPUT_EDGES = (32, 128, 256, 512)
TOOL_CALL = len(_OUTPUT_EDGES) + 1  # the last kind of ending, whatever the length
NUM_ENDINGS = TOOL_CALL + 1
DUE_SECONDS = 20  # within which most tools return
# A running request holds its blocks. This first, short lease protects them while it is queued.
_WAITING_SECONDS = 10
_SPREAD_POINTS = 16  # of a summary, at most


@dataclass(frozen=True, slots=True)
class Slot(Event):
    """An expiring lease on one conversation's blocks. Each new state is announced as an event."""

    number: int
    chain: Sequence[BlockHash] = ()  # the last prompt, then its answer
    num_prompt_blocks: int = 0
    turns: int = 0
    num_requests: int = 0
    last_used: float = 0.0
    lease_end: float = -inf
    due: float = -inf  # until when its next turn is expected at any moment
    request_id: str = ""  # of the last one that took it
    team: Team = NO_TEAM

    def is_free(self, now: float) -> bool:
        return not self.num_requests and self.lease_end <= now

    def count_shared(self, prompt: Sequence[BlockHash], start: int) -> int:
        """Count the leading blocks that it shares with a longer prompt, if more than `start`."""
        if len(self.chain) > start and self.chain[start] == prompt[start]:
            return count_shared(prompt, self.chain)
        return 0


@dataclass(frozen=True, slots=True)
class SlotSummary(Slot):
    """What a router hears of a slot: in place of the chain, the keys of a few of its blocks."""

    points: Sequence[int] = ()  # the blocks up to and including each of those, in order
    keys: bytes = b""

    @classmethod
    def of(cls, slot: Slot) -> Self:
        """The points lie closest at the start, and at the prompt's end, where a turn goes on."""
        length, prompt = len(slot.chain), slot.num_prompt_blocks
        stride = 1 + length // _SPREAD_POINTS
        near = {1 << power for power in range(stride.bit_length())}
        near |= {length, prompt, *(prompt - (1 << power) for power in range(5))}
        points = sorted({*range(stride, length, stride), *(n for n in near if 0 < n <= length)})
        keys = pack_keys([slot.chain[point - 1] for point in points])
        state = slot.turns, slot.num_requests, slot.last_used, slot.lease_end
        return cls(slot.number, (), prompt, *state, points=tuple(points), keys=keys)

    def count_shared(self, prompt: Sequence[BlockHash], start: int) -> int:
        """Count up to the last point that agrees, or all of a prompt that ends before the next."""
        shared, index = 0, bisect_right(self.points, start)
        while index < len(self.points):
            if (point := self.points[index]) > len(prompt):
                return shared and len(prompt)
            if not self.keys.startswith(prompt[point - 1][:KEY_BYTES], index * KEY_BYTES):
                break
            shared, index = point, index + 1
        return shared


class Lease(NamedTuple):
    """How long a conversation is protected after an answer."""

    seconds: float  # from eviction, while there is anything else to evict
    due_s: float = 0  # from cold requests, which wait instead


def ending_of(num_output: int, calls_tool: bool) -> int:
    return TOOL_CALL if calls_tool else bisect_right(_OUTPUT_EDGES, num_output)


def choose_lease(turns: int, ending: int, learned: Sequence[Lease]) -> Lease:
    """Until the router has learned better, a first use earns a short lease and a return more."""
    if learned:
        return learned[ending]
    is_due = turns > 1 or ending == TOOL_CALL
    return Lease(30 + 200 * log2(min(turns, 16)), DUE_SECONDS * is_due)


def taken(slot: Slot, prompt: Sequence[BlockHash], continues: bool, now: float) -> Slot:
    """Return the state of a slot once a request with this prompt holds it."""
    # A request that joins a busy slot, such as another choice, is not a further turn.
    turns = slot.turns + (not slot.num_requests) if continues else 1
    slot = replace(slot, turns=turns, num_requests=slot.num_requests + 1, last_used=now)
    lease_end = now + _WAITING_SECONDS
    if continues:
        lease_end = max(lease_end, slot.lease_end)
    if continues and len(prompt) < slot.num_prompt_blocks:
        # The prompt is a prefix of the slot's last one, so the slot keeps the longer chain.
        return replace(slot, lease_end=lease_end)
    return replace(slot, chain=prompt, num_prompt_blocks=len(prompt), lease_end=lease_end)


class SlotLeases:
    """Turns the states of slots into leases: on each chain, and on the state to resume it."""

    def __init__(self, leases: Leases, planner: ChunkPlanner) -> None:
        self._leases, self._planner = leases, planner
        self._held: dict[int, tuple[Sequence[BlockHash], set[int], list[BlockHash]]] = {}

    def update(self, slot: Slot) -> None:
        old_chain, old_points, old_keys = self._held.get(slot.number, ((), set(), []))
        kept, prompt = count_shared(old_chain, slot.chain), slot.num_prompt_blocks
        # The next turn goes on from the answer or, if a template rewrites that, from the prompt.
        points = {len(slot.chain), prompt, max(0, prompt - 1)}
        if slot.num_requests:  # A request in the queue has yet to use the last turn's state.
            points |= {point for point in old_points if point <= kept}
        keys = self._state_keys(slot.chain, points)
        self._leases.hold([*slot.chain[kept:], *keys])
        self._leases.extend_chain(slot.chain, slot.lease_end)
        self._leases.extend(keys, slot.lease_end)
        self._leases.drop([*old_chain[kept:], *old_keys])
        self._held[slot.number] = slot.chain, points, keys

    def _state_keys(self, chain: Sequence[BlockHash], points: set[int]) -> list[BlockHash]:
        planner, layout = self._planner, self._planner.layout
        keys: set[BlockHash] = set()
        for point in points if layout.stateful else ():
            keys.update(layout.state_keys(chain, layout.floor(point)))
            keys.update(planner.part_keys(chain, planner.floor(point)))
        return list(keys)


class SlotTable:
    def __init__(self, num_slots: int, log: EventLog, leases: SlotLeases, width: int = 1) -> None:
        """`width` is the blocks in a chunk."""
        self.slots = [Slot(number) for number in range(num_slots)]
        self._ends = [slot.lease_end for slot in self.slots]  # sorted
        self._width, self._num_warm, self._recount_at = width, 0, inf
        self._log = log
        self._leases = leases
        log.sources.append(self._snapshot)

    def take(
        self,
        number: int,
        prompt: Sequence[BlockHash],
        continues: bool,
        now: float,
        request_id: str = "",
        team: Team = NO_TEAM,
    ) -> None:
        slot = taken(self.slots[number], prompt, continues, now)
        self._set(replace(slot, request_id=request_id, team=team))

    def release(
        self,
        number: int,
        chain: Sequence[BlockHash],
        num_prompt_blocks: int,
        lease: Lease,
        now: float,
    ) -> None:
        """End a request, whose `chain` is its prompt and its answer, and restart the lease."""
        slot, end = self.slots[number], now + lease.seconds
        shared = count_shared(chain, slot.chain)
        answers_last_prompt = shared >= num_prompt_blocks == slot.num_prompt_blocks
        self._set(
            replace(
                slot,
                chain=chain if answers_last_prompt else slot.chain,
                num_requests=slot.num_requests - 1,
                last_used=now,
                lease_end=end if answers_last_prompt else max(slot.lease_end, end),
                due=now + lease.due_s,
            )
        )

    def adopt(self, slot: Slot, lease_end: float, now: float) -> None:
        """Lease a chain from elsewhere, in the slot that has its start or else in a free one."""
        start = slot.chain[: slot.num_prompt_blocks]
        idle = [own for own in self.slots if not own.num_requests]
        same = [own for own in idle if start and own.chain[: own.num_prompt_blocks] == start]
        for own in (same or [own for own in idle if own.is_free(now)])[:1]:
            state = slot.chain, slot.num_prompt_blocks, slot.turns, 0, now, lease_end
            self._set(Slot(own.number, *state, team=slot.team))

    def find(self, request_id: str) -> Slot | None:
        """Return the slot that a request has left, if nothing has taken it since."""
        return next(
            (s for s in self.slots if s.request_id == request_id and not s.num_requests), None
        )

    def move(self, request_id: str, chain: Sequence[BlockHash]) -> None:
        """Put the rest of a request's lease on another chain. An empty one ends it."""
        if slot := self.find(request_id):
            moved = replace(slot, chain=chain, num_prompt_blocks=len(chain))
            self._set(moved if chain else Slot(slot.number))

    def vacate(self, number: int) -> None:
        self._set(Slot(number))

    def count_leases(self, now: float) -> int:
        return len(self._ends) - bisect_right(self._ends, now)

    def count_warm(self, now: float) -> int:
        """Count the blocks of the conversations that are running or due, shared ones once."""
        if now >= self._recount_at:
            warm = [slot for slot in self.slots if slot.num_requests or slot.due > now]
            width = self._width  # Counting chunks is close enough.
            chunks = set().union(*(slot.chain[width - 1 :: width] for slot in warm))
            self._num_warm = len(chunks) * width
            self._recount_at = min((s.due for s in warm if not s.num_requests), default=inf)
        return self._num_warm

    def clear(self) -> None:
        for slot in self.slots:
            if slot.turns:
                turns = min(slot.num_requests, 1)
                self._set(Slot(slot.number, (), 0, turns, slot.num_requests, team=slot.team))

    def _set(self, slot: Slot) -> None:
        self._leases.update(slot)
        del self._ends[bisect_left(self._ends, self.slots[slot.number].lease_end)]
        insort(self._ends, slot.lease_end)
        self._recount_at = -inf
        self.slots[slot.number] = slot
        self._log.emit(slot)

    def _snapshot(self) -> list[Event]:
        return list(self.slots)
