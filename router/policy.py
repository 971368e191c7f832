"""What a routing policy is given, and what it must answer."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from cache.hashing import BlockHash
from cache.shares import NO_TEAM, Team
from router.history import Ancestry
from router.index import Match, ReplicaIndex
from router.traffic import RecentTraffic

AGING = 2.0  # In every queue, these seconds of waiting outweigh one second of work.


@dataclass(frozen=True, slots=True)
class Prompt:
    request_id: str
    hashes: Sequence[BlockHash]
    num_tokens: int
    follows: str | None = None  # the replica to use, while it lasts
    avoid: frozenset[str] = frozenset()  # replicas that are full, or have failed it
    priority: int = 0  # lower goes first
    may_wait: bool = True  # False once some replica has begun on it
    yield_s: float = 0  # If it was held to its limit, it queues as if it had come this late.
    team: Team = NO_TEAM
    adapter: str = ""  # the digest of a LoRA adapter
    adapter_bytes: int = 0


@dataclass(frozen=True, slots=True)
class Situation:
    prompt: Prompt
    ancestry: Ancestry
    matches: Sequence[tuple[ReplicaIndex, Match]]
    num_pullable: int  # leading blocks that some replica can send to the others
    block_size: int
    traffic: RecentTraffic = field(default_factory=RecentTraffic)


class Policy:
    """The cheapest replica wins. A policy that keeps its own accounts overrides the hooks."""

    def costs(self, situation: Situation) -> Sequence[float]:
        """Return a cost for each of `situation.matches`, and change nothing."""
        raise NotImplementedError

    def placed(self, prompt: Prompt, replica_id: str, num_uncached: int) -> None:
        pass

    def prefilled(self, prompt: Prompt, replica_id: str) -> None:
        pass

    def ended(self, prompt: Prompt, replica_id: str) -> None:
        pass


class RoundRobin(Policy):
    def __init__(self) -> None:
        self._turn = 0

    def costs(self, situation: Situation) -> Sequence[float]:
        count = len(situation.matches)
        return [(position - self._turn) % count for position in range(count)]

    def placed(self, prompt: Prompt, replica_id: str, num_uncached: int) -> None:
        self._turn += not prompt.follows
