"""Whole torch engines for tests, without Ray."""

from cache.hashing import BlockHasher
from cache.tiers.interface import ChunkSpec
from cache.tiers.store import ChunkStore, TierLimits
from deployments.engines.loading import start_engine
from deployments.engines.scheduling.scheduler import Limits
from deployments.engines.state import CacheOptions, ReplicaState
from deployments.engines.torch_engine.engine import TorchEngine
from deployments.replica.metrics import ReplicaMetrics
from tests.toy import make_request

HASHER = BlockHasher(16)


class Engines:
    def __init__(self):
        self._started = []

    def start(self, runner, kv_cache_tokens=1024, max_batch_tokens=256, **limits):
        """Start an engine without tiers on a model that is already loaded."""
        state = ReplicaState(HASHER, CacheOptions())
        spec = ChunkSpec(bytes(32), 256, runner.kv_bytes_per_token)
        store = ChunkStore(spec, TierLimits(), state.lock, state.log, state.leases, None)
        limits = Limits(8, max_batch_tokens, **limits)
        self._started.append(TorchEngine(runner, state, store, limits, kv_cache_tokens))
        return self._started[-1]

    def configure(self, settings, model_dir):
        """Start an engine as a replica does."""
        state = ReplicaState(settings.hasher, settings.cache_options)
        self._started.append(start_engine(settings, model_dir, state, ReplicaMetrics(state)))
        return self._started[-1]

    def close(self):
        for engine in self._started:
            engine.close()


async def generate(engine, prompt, count, hasher=HASHER, **fields):
    request = make_request(hasher, prompt, count, **fields)
    deltas = [delta async for delta in engine.generate(request)]
    return [token for delta in deltas for token in delta.tokens], deltas[0].start


async def answer(engine, prompt, count, **fields):
    tokens, start = await generate(engine, prompt, count, **fields)
    return tokens, start.cached_tokens
