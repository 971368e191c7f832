"""The cost of each replica, in prompt tokens' worth of computing."""

from collections.abc import Sequence
from dataclasses import dataclass

from cache.hashing import BlockHash
from router.history import Ancestry
from router.index import Match, ReplicaIndex

# Computing a token delays this request and also those that queue behind it.
UNCACHED_WEIGHT = 4
# What sharing the steps with one more request costs over the length of an answer.
REQUEST_COST = 160
# A conversation under lease will probably be back.
LEASE_COST = 40


@dataclass(frozen=True, slots=True)
class Prompt:
    request_id: str
    hashes: Sequence[BlockHash]
    num_tokens: int


def amortised_tokens(prompt: Prompt, ancestry: Ancestry, start: int, block_size: int) -> float:
    """Count the tokens from block `start` on, a popular prefix divided among those who share it."""
    total, end, sharers = 0.0, prompt.num_tokens, 1
    for fork in reversed(ancestry.forks):
        if fork.num_blocks <= start:
            break
        total += (end - fork.num_blocks * block_size) / sharers
        end = fork.num_blocks * block_size
        sharers = max(sharers, fork.num_branches - 1)  # Two branches may be one edited chat.
    return total + (end - start * block_size) / sharers


def cost(
    prompt: Prompt,
    ancestry: Ancestry,
    replica: ReplicaIndex,
    match: Match,
    block_size: int,
    now: float,
) -> float:
    # Work on the prompt's own prefix is no reason to leave: it would be waited for anywhere.
    own_prefix = (match.expected - match.confirmed) * block_size
    total = max(0, replica.queued_tokens - own_prefix) + REQUEST_COST * replica.num_requests
    if ancestry.forks and ancestry.num_seen == ancestry.num_common:  # A conversation begins.
        replica_now = now + replica.clock_offset
        total += LEASE_COST * sum(slot.lease_end > replica_now for slot in replica.slots)
    return total + UNCACHED_WEIGHT * amortised_tokens(prompt, ancestry, match.expected, block_size)
