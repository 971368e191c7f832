"""Divides a replica's slots and its leased cache among the teams, once they run short."""

from collections import defaultdict

from cache.shares import Footprint, Team, most_over_share
from cache.slots import Lease, Slot, SlotTable

# Leases are learned from all teams' traffic, so a flood of one-off prompts shortens everyone's.
# Where teams meet, all are lengthened by this, and the shares decide which of them last.
_EXTRA_SECONDS = 300
_LEASABLE = 0.9  # of the cache. The rest is for what these counts miss.


class LeaseShares:
    def __init__(self, table: SlotTable) -> None:
        self._table = table
        self.num_blocks: dict[Team, int] = {}  # that each has leased or in use, at the last count

    def lengthen(self, lease: Lease) -> Lease:
        return lease._replace(seconds=lease.seconds + _EXTRA_SECONDS * (len(self.num_blocks) > 1))

    def rebalance(self, capacity: int, now: float) -> None:
        """End leases of whoever is furthest over its share, until all fit and a slot is free."""
        held: defaultdict[Team, list[Slot]] = defaultdict(list)
        # The last in each list is the first to go.
        taken = (slot for slot in self._table.slots if not slot.is_free(now))
        for slot in sorted(taken, key=lambda slot: _spent(slot, now)):
            held[slot.team].append(slot)
        blocks = {team: Footprint(slot.chain for slot in slots) for team, slots in held.items()}
        growth = {team: _count_growth(slots) for team, slots in held.items()}
        while len(held) > 1:
            needed = {team: len(blocks[team]) + growth[team] for team in held}
            if sum(needed.values()) > _LEASABLE * capacity:
                team = most_over_share(needed)
            elif sum(map(len, held.values())) == len(self._table.slots):
                team = most_over_share({team: len(each) for team, each in held.items()})
            else:
                break
            if not held[team] or held[team][-1].num_requests:
                break  # It has only running requests left.
            slot = held[team].pop()
            blocks[team].remove(slot.chain)
            self._table.vacate(slot.number)
        self.num_blocks = {team: len(each) for team, each in blocks.items()}


def _spent(slot: Slot, now: float) -> float:
    """Return how much of its lease has passed. A long one is no reason to keep it for ever."""
    return -1 if slot.num_requests else (now - slot.last_used) / (slot.lease_end - slot.last_used)


def _count_growth(slots: list[Slot]) -> int:
    """Estimate the blocks that a team's running answers will fill, going by its finished ones."""
    answers = [len(slot.chain) - slot.num_prompt_blocks for slot in slots if not slot.num_requests]
    return (1 + sum(answers) // max(1, len(answers))) * sum(slot.num_requests for slot in slots)
