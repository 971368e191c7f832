import pytest

from cache.events import EventLog, Removed
from cache.eviction import Leases
from cache.hashing import BlockHasher
from cache.pool import BlockPool


class Cache:
    def __init__(self, algorithm="sha256"):
        self.log, self.leases = EventLog(), Leases()
        self.pool = BlockPool(12, self.log, self.leases)
        self.hasher = BlockHasher(1, algorithm)
        self.names = {}

    def fill(self, word, released_at=None):
        hashes = self.hasher.hash(list(word.encode()))
        self.names |= dict(zip(hashes, word, strict=True))
        blocks = self.pool.allocate(len(word))
        self.pool.publish(blocks, hashes, range(len(word)))
        if released_at is not None:
            self.pool.release(blocks, released_at)
        return hashes

    def lease(self, hashes, end):
        self.leases.hold(hashes)
        self.leases.extend(hashes, end)

    def evicted(self):
        removals = [event for event in self.log.since(0) if isinstance(event, Removed)]
        return "".join(self.names[block] for event in removals for block in event.hashes)


@pytest.mark.parametrize("algorithm", ["sha256", "murmur3"])
@pytest.mark.parametrize(("count", "evicted"), [(0, ""), (3, "bad"), (5, "badce"), (9, "badce")])
def test_evict_skips_blocks_in_use_and_counts_truly(algorithm, count, evicted):
    cache = Cache(algorithm)
    for word, released_at in [("ab", 1), ("XY", None), ("cd", 2), ("Z", None), ("e", 3)]:
        cache.fill(word, released_at)
    assert cache.pool.evict(count) == len(evicted)
    assert cache.evicted() == evicted
    assert (cache.pool.num_free, cache.pool.num_in_use) == (4 + len(evicted), 3)


def test_unleased_blocks_go_first_and_then_the_lease_that_ends_first():
    cache = Cache()
    cache.lease(cache.fill("ab", 1), end=200)
    cache.lease(cache.fill("cd", 2), end=100)
    cache.fill("ef", 3)
    cache.pool.evict(6)
    assert cache.evicted() == "fedcba"


def test_a_dropped_lease_protects_no_longer():
    cache = Cache()
    hashes = cache.fill("abc")
    cache.lease(hashes, end=200)
    cache.pool.release(cache.pool.match(hashes), 1)
    cache.fill("d", 2)
    cache.leases.drop(hashes[1:])
    cache.pool.evict(4)
    assert cache.evicted() == "cbda"


def test_a_prefix_computed_twice_is_kept_once():
    cache = Cache()
    cache.fill("ab")
    cache.fill("abc")
    assert cache.pool.num_in_use == 3


def test_a_second_release_is_an_error():
    pool = Cache().pool
    blocks = pool.allocate(1)
    pool.release(blocks)
    with pytest.raises(ValueError, match="twice"):
        pool.release(blocks)


def test_a_reader_who_fell_behind_is_told_so():
    log = EventLog(capacity=2)
    for event in "abc":
        log.emit(event)
    assert [log.since(seq) for seq in range(5)] == [None, ["b", "c"], ["c"], [], None]
