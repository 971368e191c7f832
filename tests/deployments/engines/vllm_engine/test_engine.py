"""What only a vLLM replica can get wrong, on tiny random models."""

import asyncio
import threading
from dataclasses import replace

import psutil
import pytest

from cache.chunks import Peer
from deployments.engines.vllm_engine import start as vllm_start
from deployments.protocol import EngineError
from router.messages import Proposal
from tests.deployments.engines.vllm_engine.tiny import greedy, run, start, text
from tests.engines import HASHER, answer
from tests.tiny_hybrids import build_hybrid
from tests.tiny_models import build_tiny_model
from tests.toy import make_request

pytestmark = pytest.mark.vllm
LONG = {"max_position_embeddings": 4096}


@pytest.mark.thorough
async def test_windows_alone_turn_the_tiers_off_and_a_dead_engine_is_noticed(
    engines, tmp_path, caplog
):
    replica = start(engines, build_tiny_model(tmp_path, "mistral", sliding_window=64))
    engine = replica.engine
    assert "tiers are off for this model: none of its layers has full attention" in caplog.text
    assert [(await answer(engine, [5] * 140, 2))[1] for _ in range(2)] == [0, 128]
    assert len(replica.store.ram) == 0
    await engine.check_health()
    vllm = engine._llm.engine_core.resources.engine_manager.processes[0]
    psutil.Process(vllm.pid).kill()
    with pytest.raises(EngineError):
        await asyncio.wait_for(answer(engine, [5], 2), 60)
    with pytest.raises(EngineError, match="died"):
        await engine.check_health()


@pytest.mark.parametrize(
    ("name", "slots", "num_kept"),
    [
        ("llama", 256, 208),
        ("llama", 0, 0),
        ("qwen3.5", 256, 192),
        pytest.param("gemma3", 256, 208, marks=pytest.mark.thorough),
    ],
)
async def test_a_lease_outlives_a_flood_of_one_off_prompts(
    engines, tmp_path, name, slots, num_kept
):
    build = build_tiny_model if name == "llama" else build_hybrid
    sizes = {"kv_cache_tokens": 1024, "ram_cache": 0, "slots": slots}
    replica = start(engines, build(tmp_path, name, **LONG), **sizes)

    async def send(prompt, count):
        request = make_request(HASHER, prompt, count)
        deltas = [delta async for delta in replica.generate(request, Proposal())]
        return [token for delta in deltas for token in delta.tokens], deltas[0].start.cached_tokens

    chat = text("first turn", 100)
    chat += (await send(chat, 20))[0] + text("second turn", 60)
    chat += (await send(chat, 40))[0] + text("third turn", 10)
    for number in range(2 * replica.state.num_blocks * 16 // 300):
        await send(text(number, 300), 1)
    assert await send(chat, 8) == (greedy(tmp_path, chat), num_kept)
    assert replica.engine._llm.vllm_config.kv_transfer_config is None


async def test_an_urgent_prompt_passes_one_that_has_begun_and_waits_if_it_finds_no_room(
    engines, tmp_path
):
    sizes = {"kv_cache_tokens": 4096, "ram_cache": 0, "max_batch_tokens": 32}
    engine = start(engines, build_tiny_model(tmp_path, **LONG), **sizes).engine
    long = text("long", 3000)

    async def beside_long(prompt):
        await engine.clear()
        running = asyncio.create_task(answer(engine, long, 8))
        while not any(each.start for each in engine.load().queue):
            await asyncio.sleep(0.001)
        tokens, _ = await answer(engine, prompt, 1, is_urgent=True)
        num_left = engine.load().queued_tokens
        assert (tokens, (await running)[0]) == (
            greedy(tmp_path, prompt)[:1],
            greedy(tmp_path, long),
        )
        return num_left

    assert await beside_long(text("short", 100)) > 1000
    await asyncio.wait_for(beside_long(text("too large to fit beside it", 3000)), 120)


@pytest.mark.thorough
async def test_layers_of_two_sizes_in_one_group_are_stored_and_leak_no_block(engines, tmp_path):
    """vLLM shows its scheduler one of this group's layers, and its workers all of them."""
    arguments = {"disable_hybrid_kv_cache_manager": True, "async_scheduling": False}
    sizes = {"max_batch_tokens": 128, "stall_timeout_s": 5}
    replica = start(engines, build_hybrid(tmp_path, "gemma4"), arguments, **sizes)
    engine, mirror, queues = replica.engine, replica.engine._mirror, []
    assert engine.max_context == 768

    def apply(report, apply=mirror._apply):
        apply(report)
        queues.extend(report.prefill_left and engine.load().queue)

    mirror._apply = apply
    for number in range(4):
        await run(replica, text(number, 400), 1)
    assert queues[:3] == [
        range(n, 400) for n in (0, 128, 256)
    ]  # A prompt's price falls as it is computed.
    prompt = text(0, 400)
    assert await run(replica, prompt) == (greedy(tmp_path, prompt), {"ram": 384})

    # While a request waits for a copy, vLLM takes empty steps. Those must not pass for progress.
    released = threading.Event()
    replica.store.pull = lambda *_: released.wait(60) and None
    stuck = asyncio.create_task(run(replica, text("stuck", 700), 1, peer=Peer("other", 42)))
    with pytest.raises(EngineError, match="hung"):
        while not stuck.done():
            await asyncio.sleep(0.1)
            await engine.check_health()
    released.set()
    await stuck


@pytest.mark.parametrize("name", ["qwen3.5", pytest.param("gemma4", marks=pytest.mark.thorough)])
async def test_two_ranks_each_restore_their_own_half(engines, tmp_path, name):
    replica = start(engines, build_hybrid(tmp_path, name), {"tensor_parallel_size": 2})
    prompt = text(1, 300)
    expected = greedy(tmp_path, prompt)
    assert await run(replica, prompt) == (expected, {})
    await replica.engine.clear()
    assert await run(replica, prompt) == (expected, {"ram": 288})
    assert list(replica.store.frames.references.values()) == [1] * len(replica.store.ram)


@pytest.mark.thorough
async def test_ranks_with_the_same_kv_store_it_once_unless_the_disk_has_it_twice(
    engines, tmp_path, monkeypatch
):
    model = build_tiny_model(tmp_path / "model", "llama", num_key_value_heads=1, **LONG)
    prompt = text(1, 300)
    expected, worker = greedy(model, prompt), "vllm_torchcpu.worker.SameKVWorker"

    async def restore(folder):
        disk = {"ram_cache": 0, "disk_cache": "8MiB", "disk_cache_dir": str(tmp_path / folder)}
        replica = start(engines, model, {"tensor_parallel_size": 2, "worker_cls": worker}, **disk)
        _, at_first = await run(replica, prompt)
        replica.store.disk.flush()
        await replica.engine.clear()
        assert await run(replica, prompt) == (expected, {"disk": 288})
        engines.stop(replica)
        return at_first, replica.store.spec.bytes_per_token

    with monkeypatch.context() as patch:  # Release 32910ab gave every rank a shard.
        choose = vllm_start._choose_chunks
        patch.setattr(vllm_start, "_choose_chunks", lambda *args: choose(*args[:2], twice(args[2])))
        _, doubled = await restore("old")
    assert await restore("old") == ({"disk": 288}, doubled)
    assert await restore("new") == ({}, doubled // 2)


def twice(shape):
    return replace(shape, geometry=replace(shape.geometry, num_shards=2))
