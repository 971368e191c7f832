"""The cost of each replica, in seconds, from the rates that the replicas measure."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from cache.chunks import ChunkPlanner
from cache.hashing import BlockHash
from cache.rates import UNMEASURED_COMPUTE
from router.history import Ancestry, Fork
from router.index import Match, ReplicaIndex

# Computing a token delays this request and also those that queue behind it.
UNCACHED_WEIGHT = 4
# The next three are in tokens' worth of computing.
REQUEST_COST = 160  # sharing the steps with one more request, over the length of an answer
LEASE_COST = 40  # a conversation under lease, which will probably be back
COPY_COST = 0.1  # the cache space that a second copy of a token takes


@dataclass(frozen=True, slots=True)
class Prompt:
    request_id: str
    hashes: Sequence[BlockHash]
    num_tokens: int
    follows: str | None = None  # the replica to use, while it lasts


class Pricing:
    """Prices one prompt on any replica."""

    def __init__(
        self,
        prompt: Prompt,
        ancestry: Ancestry,
        replicas: Sequence[ReplicaIndex],
        num_pullable: int,
        planner: ChunkPlanner,
    ) -> None:
        self._prompt, self._ancestry, self._num_pullable = prompt, ancestry, num_pullable
        self._block_size = planner.block_size
        self._forks = list(ancestry.forks)
        if ancestry.num_seen == len(prompt.hashes):  # Prompts can also part within a last block.
            self._forks.append(Fork(ancestry.num_seen, ancestry.num_ended_here))
        measured = [replica.rates.prefill for replica in replicas if replica.rates.prefill]
        self._typical = median(measured) if measured else UNMEASURED_COMPUTE

    def cost(self, replica: ReplicaIndex, match: Match, now: float) -> float:
        rates = replica.rates
        compute = rates.prefill or self._typical
        if 0.5 < compute / self._typical < 2:  # Equal replicas differ this much by their prompts.
            compute = self._typical
        total, start = self._crowding(replica, match, now) * compute, match.expected
        for stop, seconds in (
            (match.with_ram, rates.ram),
            (match.with_disk, rates.disk),
            (self._num_pullable, rates.peer + COPY_COST * compute),
        ):
            if stop > start and seconds < compute:
                total += seconds * (self._tokens_from(start) - self._tokens_from(stop))
                start = stop
        return total + UNCACHED_WEIGHT * compute * self._tokens_from(start)

    def _crowding(self, replica: ReplicaIndex, match: Match, now: float) -> float:
        # Work on the prompt's own prefix is no reason to leave: it would be waited for anywhere.
        own_prefix = (match.expected - match.confirmed) * self._block_size
        tokens = max(0, replica.queued_tokens - own_prefix) + REQUEST_COST * replica.num_requests
        ancestry = self._ancestry
        if ancestry.forks and ancestry.num_seen == ancestry.num_common:  # A conversation begins.
            replica_now = now + replica.clock_offset
            tokens += LEASE_COST * sum(slot.lease_end > replica_now for slot in replica.slots)
        return tokens

    def _tokens_from(self, start: int) -> float:
        """Count the tokens from a block on, a popular prefix divided among those who share it."""
        total, end, sharers = 0.0, self._prompt.num_tokens, 1
        for fork in reversed(self._forks):
            if fork.num_blocks <= start:
                break
            total += (end - fork.num_blocks * self._block_size) / sharers
            end = fork.num_blocks * self._block_size
            sharers = max(sharers, fork.num_branches - 1)  # Two branches may be one edited chat.
        return total + (end - start * self._block_size) / sharers
