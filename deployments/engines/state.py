"""What a replica knows of its cache, whichever engine it runs: slots, tiers, speeds and events."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence

from cache.bookkeeping import Bookkeeping
from cache.chunks import ChunkPlanner, Peer, Restore
from cache.events import Event, Relisted, Removed, Source, Stored, Tier
from cache.groups import KVLayout
from cache.hashing import BlockHash, BlockHasher
from cache.keys import checksums, in_buckets, shorten
from cache.lease_shares import LeaseShares
from cache.marks import MarkTable
from cache.options import CacheOptions
from cache.rates import RateMeter, Rates
from cache.slots import Slot, SlotLeases, SlotSummary, SlotTable
from cache.tiers.copying import Copied
from cache.tiers.interface import NoTiers, Tiers
from deployments.protocol import Request
from router.messages import Load, Repair, Update

_REPAIRED: tuple[Tier, ...] = "device", "ram"


class ReplicaState:
    def __init__(
        self,
        hasher: BlockHasher,
        options: CacheOptions,
        num_blocks: int,
        bookkeeping: Bookkeeping,
        tiers: Tiers | None = None,
        layout: KVLayout | None = None,
    ) -> None:
        """`num_blocks` is the size of the device's cache, and `tiers` shares `bookkeeping`."""
        self.hasher, self.options, self.num_blocks = hasher, options, num_blocks
        self.lock, self.log = bookkeeping.lock, bookkeeping.log
        self.leases = bookkeeping.tier_leases["device"]
        self.tiers: Tiers = NoTiers() if tiers is None else tiers
        self.layout = layout or KVLayout.dense(hasher.block_size)
        self.planner = ChunkPlanner(self.layout, options.chunk_size)
        self.slots = SlotTable(
            options.slots,
            self.log,
            SlotLeases(bookkeeping.leases, self.planner),
            self.planner.width,
        )
        self.lease_shares = LeaseShares(self.slots)
        self.marks: dict[Tier, MarkTable] = {}
        sizes = {tier: size * self.planner.width for tier, size in self.tiers.capacities.items()}
        sizes["device"] = num_blocks
        for tier, size in sizes.items():
            # The disk's leases are written into a folder that replicas share, and cannot be cut.
            share = options.cache_control_share / (options.max_replicas if tier == "disk" else 1)
            leases = bookkeeping.tier_leases[tier]
            self.marks[tier] = MarkTable(leases, self.planner, int(share * size), tier == "disk")
        self.rates = RateMeter()

    def count_capacity(self, rates: Rates | None = None) -> int:
        """Count the blocks in the largest tier, which has all that the others do.

        With `rates`, a tier that has proved slower than computing does not count.
        """
        useful = (
            num_chunks * self.planner.width
            for tier, num_chunks in self.tiers.capacities.items()
            if not rates or rates.measured.get(tier, 0) < rates.compute
        )
        return max([self.num_blocks, *useful])

    def count_stored(self, hashes: Sequence[BlockHash], start: int = 0) -> int:
        """Count the leading blocks whose chunks are in the tiers, taking `start` as given."""
        keys, width = self.planner.keys(hashes), self.planner.width
        with self.lock:
            first = bisect_left(keys, True, start // width, key=lambda k: not self.tiers.locate(k))
        return first * width

    def count_available(self, hashes: Sequence[BlockHash], wanted: range) -> int:
        """Return how far the tiers could take a request through the blocks that it wants."""
        with self.lock:
            stop = min(wanted.stop, self.count_stored(hashes, wanted.start))
            return self.planner.last_checkpoint(hashes, wanted.start, stop, self.tiers.locate)

    def find_checkpoints(self, chain: Sequence[BlockHash], num_prompt_blocks: int) -> list[int]:
        """Return the stored checkpoints from which a conversation's next turn may go on."""
        if not (self.layout.stateful and self.tiers.capacities):
            return []
        # The last token of a prompt is computed again, and with it the whole of its block.
        ends = num_prompt_blocks - 1, num_prompt_blocks, len(chain)
        return sorted({self.count_available(chain, range(end)) for end in ends} - {0})

    def touch(self, chain: Sequence[BlockHash], num_prompt_blocks: int, until: float) -> None:
        """Have the tiers treat a conversation as last used at `until`."""
        planner = self.planner
        with self.lock:
            self.tiers.touch(planner.keys(chain), until)
            for point in self.find_checkpoints(chain, num_prompt_blocks):
                branch = [*planner.keys(chain[:point]), *planner.part_keys(chain, point)]
                self.tiers.touch(branch, until)

    def mark(self, request: Request, chain: Sequence[BlockHash], name: str, now: float) -> None:
        """Lease what a client has marked of a chain, for the request with this `name`."""
        with self.lock:
            for seconds, num_tokens in request.marks:
                stop = None if num_tokens is None else num_tokens // self.hasher.block_size
                owner = name if stop is None else ""  # Others may share a shorter prefix.
                for table in self.marks.values():
                    end = now + seconds
                    table.keep(chain[:stop], len(request.hashes), end, owner, now, request.team)

    def share_leases(self, now: float) -> None:
        with self.lock:
            num_marked = max(table.count_blocks(now) for table in self.marks.values())
            capacity = self.count_capacity(self.rates.read(now))
            self.lease_shares.rebalance(capacity - num_marked, now)

    def end_lease(self, request_id: str) -> None:
        """Give up the leases on a conversation that will not come back."""
        with self.lock:
            self.slots.move(request_id, ())
            for table in self.marks.values():
                table.give_up(request_id)

    def move_lease(self, request_id: str, ahead: Request, now: float) -> None:
        """Put a conversation's leases on the start of its next prompt."""
        with self.lock:
            if not self.slots.find(request_id):  # It has been compacted meanwhile.
                return
            self.slots.move(request_id, ahead.hashes)
            for table in self.marks.values():
                table.give_up(request_id)
            self.mark(ahead, ahead.hashes, request_id, now)
            self.touch(ahead.hashes, len(ahead.hashes), now)

    def clear_leases(self) -> None:
        with self.lock:
            self.slots.clear()
            for table in self.marks.values():
                table.clear()

    def estimate_prefill(self, request: Request, num_on_device: int, now: float) -> float:
        """Return the seconds that it will take to compute what will not come by copy."""
        wanted = range(num_on_device, len(request.hashes))
        if self.layout.stateful:  # A checkpoint after the prompt's last token is of no use to it.
            wanted = range(num_on_device, self.layout.last_point(len(request.prompt)))
        num_found = self.plan_restore(request.hashes, wanted, request.peer, now).stop
        start = num_found * self.hasher.block_size
        return self.rates.read(now).steps.prefill_seconds(start, len(request.prompt))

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
            for source, num_blocks, seconds, arrived in copies:
                # A failure is no measurement. But one that took longer than computing would have
                # shows that much, and without it a source that always times out is never learned.
                rates, size = self.rates.read(now), self.planner.chunk_size
                if arrived or seconds > size * max(rates.compute, rates.of(source)):
                    self.rates.copied(source, size, seconds, now)
                found[source] += num_blocks * self.planner.block_size
        return +found

    def update(
        self, since: int | None, load: Load, now: float, repair: Repair | None = None
    ) -> Update:
        """Return the news for a router that has seen `since` events."""
        with self.lock:
            events = None if since is None else self.log.since(since)
            seq, is_snapshot = self.log.seq, events is None
            present = self.log.snapshot() if is_snapshot or repair else []
            rates = self.rates.read(now)
            figures = rates, self.count_capacity(rates), self.slots.count_leases(now), now
            num_marked = max(table.count_blocks(now) for table in self.marks.values())
            cache = self.planner if is_snapshot else None, self.slots.count_warm(now), num_marked
        news = list(map(_for_router, present if events is None else events))
        sums = {}
        for tier in _REPAIRED if repair else ():
            listings = (each for each in present if isinstance(each, Stored) and each.tier == tier)
            held = [block for each in listings for block in each.hashes]
            sums[tier] = checksums(held)
            if repair and (buckets := repair.buckets.get(tier)):
                news.append(Relisted(tier, buckets, in_buckets(held, buckets)))
        return Update(seq, news, is_snapshot, load, *figures, *cache, sums)


def _for_router(event: Event) -> Event:
    match event:
        case Stored():
            return Stored(event.tier, shorten(event.hashes))
        case Removed():
            return Removed(event.tier, shorten(event.hashes), event.evicted)
        case Slot():
            return SlotSummary.of(event)
    return event
