"""Whole torch engines for tests, without Ray."""

import time

from cache.bookkeeping import Bookkeeping
from cache.hashing import BlockHasher
from cache.options import CacheOptions
from cache.tiers.interface import ChunkSpec
from cache.tiers.store import ChunkStore, TierLimits
from deployments.engines.loading import load_model
from deployments.engines.scheduling.scheduler import Limits
from deployments.engines.state import ReplicaState
from deployments.engines.torch_engine.engine import TorchEngine
from deployments.replica.core import ReplicaCore
from tests.toy import make_request

HASHER = BlockHasher(16)


class Engines:
    def __init__(self):
        self._started = []

    def start(self, runner, kv_cache_tokens=1024, max_batch_tokens=256, **options):
        """Start an engine without tiers on a model that is already loaded."""
        bookkeeping = Bookkeeping()
        spec = ChunkSpec(bytes(32), 256, runner.kv_bytes_per_token)
        store = ChunkStore(spec, TierLimits(), bookkeeping, None)
        state = ReplicaState(HASHER, CacheOptions(), kv_cache_tokens // 16, bookkeeping, store)
        limits = Limits(8, max_batch_tokens)
        self._started += [engine := TorchEngine(runner, state, store, limits, **options), store]
        return engine

    def replica(self, settings, model_dir):
        """Start an engine with its tiers, as the server does."""
        self._started.append(ReplicaCore("replica", settings, load_model(settings, model_dir)))
        return self._started[-1]

    def configure(self, settings, model_dir):
        return self.replica(settings, model_dir).engine

    def close(self):
        try:
            for started in self._started:
                if isinstance(started, ReplicaCore):
                    assert_no_block_in_use(started)
        finally:
            while self._started:
                self._started.pop(0).close()

    def stop(self, replica):
        """Close a replica early, or one whose engine can no longer free its blocks."""
        self._started.remove(replica)
        replica.close()


def assert_no_block_in_use(replica):
    """Give the copies that are under way some time to end."""
    deadline = time.monotonic() + 60
    states = getattr(getattr(replica.engine, "scheduler", None), "states", None)
    pools = [group.pool for group in states.groups.values()] if states else []
    while count := replica.engine.load().used_blocks + sum(pool.num_in_use for pool in pools):
        assert time.monotonic() < deadline, f"{count} blocks are still in use"
        time.sleep(0.01)


async def generate(engine, prompt, count, hasher=HASHER, **fields):
    request = make_request(hasher, prompt, count, **fields)
    deltas = [delta async for delta in engine.generate(request)]
    return [token for delta in deltas for token in delta.tokens], deltas[0].prefill


async def answer(engine, prompt, count, **fields):
    tokens, prefill = await generate(engine, prompt, count, **fields)
    return tokens, prefill.cached_tokens
