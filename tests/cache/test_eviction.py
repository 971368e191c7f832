"""Sorting blocks late, and leasing only the end of a chain, change nothing that can be seen."""

import random

import pytest

from cache.events import EventLog
from cache.eviction import Leases
from cache.hashing import BlockHasher
from cache.pool import BlockPool


def evictions(seed):
    rng, log, leases = random.Random(seed), EventLog(10**6), Leases()
    pool, running, leased = BlockPool(150, log, leases), [], []
    for now in range(300):
        chain = BlockHasher(1).hash([n for _ in range(4) for n in [rng.randrange(3)] * 9])
        chain = chain[: rng.randrange(1, 37)]
        pool.acquire(blocks := pool.match(chain))
        new = range(len(blocks), len(chain))
        running.append(blocks := blocks + pool.allocate(len(new)))
        pool.publish(blocks, chain, new)
        while len(running) > rng.randrange(4):
            pool.release(running.pop(rng.randrange(len(running))), rng.choice([now // 3, None]))
        if rng.random() < 0.3:
            leases.hold(chain)
            leases.extend_chain(chain, now // 3 + rng.randrange(20))
            leased.append(chain)
        if len(leased) > 3:
            leases.drop(leased.pop(rng.randrange(4)))
    return log.since(0)


@pytest.mark.parametrize("seed", range(5))
def test_the_order_is_that_of_treating_every_block_alone(monkeypatch, seed):
    monkeypatch.setattr("cache.eviction._MOST_LISTED", 2 + 20 * (seed % 2))
    quick = evictions(seed)
    monkeypatch.setattr("cache.eviction._LEAST_BATCH", 10**6)
    monkeypatch.setattr(Leases, "extend_chain", Leases.extend)
    assert quick == evictions(seed)
    assert sum(type(event).__name__ == "Removed" for event in quick) > 30
