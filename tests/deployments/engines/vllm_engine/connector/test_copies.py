"""The connector's copies, on tensors in vLLM's layouts and with several ranks."""

from itertools import product

import pytest
import torch

from benchmarks.server import wait_until
from cache.hashing import BlockHasher
from cache.tiers.interface import ChunkSpec
from deployments.config import Settings
from deployments.engines.sizing import open_store
from deployments.engines.state import CacheOptions, ReplicaState
from deployments.engines.vllm_engine.connector.blocks import KVBlocks
from deployments.engines.vllm_engine.connector.remote import Host, Remote
from deployments.engines.vllm_engine.connector.service import Geometry, TierService
from deployments.engines.vllm_engine.connector.worker import CopyWorker, Jobs, LoadJob
from deployments.replica.metrics import ReplicaMetrics

NUM_BLOCKS = 8


def make_layers(order=(0, 1, 2, 3, 4), dtype=torch.float32, split=1, seed=0):
    """Return three layers of [blocks, heads, tokens, content], in this order in memory."""
    shape = (3, NUM_BLOCKS * split, 2, 16 // split, 8)
    values = torch.randn([shape[axis] for axis in order], generator=torch.manual_seed(seed))
    return list(values.to(dtype).permute([order.index(axis) for axis in range(5)]))


def block(layers, number, split=1):
    return torch.stack([layer[number * split :][:split].float() for layer in layers])


@pytest.mark.vllm
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("split", [1, 2])
def test_copies_round_trip_between_all_of_vllms_layouts(dtype, split):
    from vllm.v1.kv_cache_layout import KVCacheLayout

    for first, second in product(KVCacheLayout, repeat=2):
        source = make_layers(first.stride_order, dtype, split)
        target, untouched = (make_layers(second.stride_order, dtype, split, 1) for _ in range(2))
        reader, writer = KVBlocks(source, NUM_BLOCKS, 0), KVBlocks(target, NUM_BLOCKS, 0)
        frame = memoryview(bytearray(3 * reader.block_bytes))
        assert reader.copy_out([5, 1, 6], frame) == len(frame)
        writer.copy_in([7, 2], frame, width=3, skip=1)
        for number in range(NUM_BLOCKS):
            layers, origin = {7: (source, 1), 2: (source, 6)}.get(number, (untouched, number))
            assert torch.equal(block(target, number, split), block(layers, origin, split))


@pytest.mark.parametrize("ram_cache", ["1MiB", 0])
def test_each_rank_gets_its_own_shard_back(tmp_path, ram_cache):
    settings = Settings(ram_cache=ram_cache, disk_cache="1MiB", disk_cache_dir=str(tmp_path))
    state = ReplicaState(BlockHasher(16), CacheOptions(chunk_size=32))
    metrics = ReplicaMetrics(state)
    layers = [make_layers(seed=rank) for rank in range(2)]
    shards = [KVBlocks(layers[rank], NUM_BLOCKS, rank) for rank in range(2)]
    spec = ChunkSpec(bytes(32), 32, 2 * shards[0].block_bytes // 16)
    service = TierService(state, lambda _: open_store(settings, state, metrics, spec))
    service.open(Geometry(None, 0, num_ranks=2))
    host = Host(service)
    workers = [CopyWorker(shards[rank], Remote(host.address), rank) for rank in range(2)]

    hashes = state.hasher.hash(range(64))
    first, second = state.planner.saves(hashes, 0, 64)
    for worker in workers:
        worker.start(Jobs(saves=[(first, [0, 1]), (second, [2, 3])], ended=["a"]))
    for worker in workers:
        wait_until(lambda worker=worker: worker.finished()[0] == {"a"})
    service.store.disk.flush()
    plan = service.plan_restore("b", hashes, range(4))
    for worker in workers:
        worker.start(Jobs(loads=[LoadJob("b", "b", plan, [7, 6, 5, 4])]))
    for worker in workers:
        wait_until(lambda worker=worker: worker.finished() == (set(), {"b"}, set()))

    for own, number in product(layers, range(4)):
        assert torch.equal(block(own, 7 - number), block(own, number))
    sample = metrics.registry.get_sample_value
    assert sample("warmslot_kv_save_tokens_sum", {"tier": "disk"}) == 64
    assert list(service.store.frames.references.values()) == [1] * len(service.store.ram)
    host.close()
    service.store.close()
