"""What a replica knows of its cache, whichever engine it runs: slots, tiers, speeds and events."""

from collections import Counter
from collections.abc import Sequence
from itertools import takewhile

from cache.bookkeeping import Bookkeeping
from cache.chunks import ChunkPlanner, Peer, Restore
from cache.events import Cleared, Source, Stored
from cache.hashing import BlockHash, BlockHasher
from cache.options import CacheOptions
from cache.rates import RateMeter
from cache.slots import SlotTable
from cache.tiers.copying import Copied
from cache.tiers.interface import NoTiers, Tiers
from deployments.protocol import Request
from router.messages import Load, Update


class ReplicaState:
    def __init__(
        self,
        hasher: BlockHasher,
        options: CacheOptions,
        num_blocks: int,
        bookkeeping: Bookkeeping,
        tiers: Tiers | None = None,
    ) -> None:
        """`num_blocks` is the size of the device's cache, and `tiers` shares `bookkeeping`."""
        self.hasher, self.options, self.num_blocks = hasher, options, num_blocks
        self.lock, self.log, self.leases = bookkeeping.lock, bookkeeping.log, bookkeeping.leases
        self.tiers: Tiers = NoTiers() if tiers is None else tiers
        self.slots = SlotTable(options.slots, self.log, self.leases)
        self.planner = ChunkPlanner(hasher.block_size, options.chunk_size)
        self.rates = RateMeter()
        # In blocks. The tiers do not add up, since the largest has all that the others do.
        self.capacity = max(num_blocks, self.tiers.capacity * self.planner.width)

    def count_available(self, hashes: Sequence[BlockHash], num_on_device: int) -> int:
        """Count the leading blocks that the device and then the tiers have."""
        width = self.planner.width
        with self.lock:
            keys = self.planner.keys(hashes)[num_on_device // width :]
            num_chunks = sum(1 for _ in takewhile(self.tiers.locate, keys))
        return max(num_on_device, (num_on_device // width + num_chunks) * width)

    def estimate_prefill(self, request: Request, num_on_device: int, now: float) -> float:
        """Return the seconds that it will take to compute what will not come by copy."""
        wanted = range(num_on_device, len(request.hashes))
        num_found = self.plan_restore(request.hashes, wanted, request.peer, now).stop
        num_tokens = len(request.prompt) - num_found * self.hasher.block_size
        return num_tokens * self.rates.read(now).compute

    def plan_restore(
        self, hashes: Sequence[BlockHash], wanted: range, peer: Peer | None, now: float
    ) -> Restore:
        with self.lock:
            return self.planner.restore(
                hashes, wanted, self.tiers.locate, peer, self.rates.read(now)
            )

    def record_copies(self, copies: Sequence[Copied], now: float) -> dict[Source, int]:
        """Learn from a restore how quick each source is, and return the tokens that each gave."""
        found: Counter[Source] = Counter()
        with self.lock:
            for source, num_blocks, seconds in copies:
                # A failure is no measurement. But one that took longer than computing would have
                # shows that much, and without it a source that always times out is never learned.
                rates, size = self.rates.read(now), self.planner.chunk_size
                if num_blocks or seconds > size * max(rates.compute, rates.of(source)):
                    self.rates.copied(source, size, seconds, now)
                found[source] += num_blocks * self.planner.block_size
        return +found

    def update(self, since: int | None, load: Load, now: float, repairs: bool = False) -> Update:
        """Return the news for a router that has seen `since` events.

        `repairs` also lists the device and RAM afresh. The disk may hold millions, and is left out.
        """
        with self.lock:
            events = None if since is None else self.log.since(since)
            news = self.log.snapshot() if events is None else events
            for listing in self.log.snapshot() if repairs and events is not None else ():
                if isinstance(listing, Stored) and listing.tier != "disk":
                    news += [Cleared(listing.tier), listing]
            figures = self.rates.read(now), self.capacity, self.slots.count_leases(now)
            return Update(self.log.seq, news, events is None, load, *figures, now)
