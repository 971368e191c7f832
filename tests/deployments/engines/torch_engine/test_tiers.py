"""Real KV through the tiers."""

import asyncio
import threading

import pytest

from cache.chunks import Peer
from deployments.config import Settings
from tests.engines import generate
from tests.reference import TEXTS, greedy
from tests.tiny_models import build_tiny_model

PROMPT = list(range(3, 43))


def settings(folder=None, **changes):
    disk = {"disk_cache": "64MiB", "disk_cache_dir": str(folder)} if folder else {}
    base = {"dtype": "float32", "chunk_size": 16, "kv_cache_tokens": 256, "threads": 1}
    return Settings(**base | disk | changes)


def settle(replica):
    replica.engine.copier.flush()
    if replica.store.disk:
        replica.store.disk.flush()


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return build_tiny_model(tmp_path_factory.mktemp("tiny"))


async def test_text_after_any_restore_equals_the_cold_text(engines, model_dir, tmp_path):
    prompt, expected = greedy(TEXTS[0], 32)
    first = engines.replica(settings(tmp_path), model_dir)
    second = engines.replica(settings(tmp_path, ram_cache=0), model_dir)
    await generate(first.engine, prompt, 1)
    settle(first)
    settle(second)

    async def rerun(replica, **fields):
        await replica.engine.clear()
        tokens, prefill = await generate(replica.engine, prompt, 12, **fields)
        return tokens == expected[:12], prefill.found

    assert await rerun(second) == (True, {"device": 0, "disk": 32})
    assert await rerun(first) == (True, {"device": 0, "ram": 32})
    settle(first)
    settle(second)
    second.store.clear()
    second.store.pull = lambda peer, chunk, seconds: first.engine.copier.export(chunk)
    assert await rerun(second, peer=Peer("first", 2)) == (True, {"device": 0, "peer": 32})

    for frame in first.store.frames.references:  # The control: the stored bytes do matter.
        first.store.arena.frame(frame)[:] = bytes(first.store.spec.num_bytes)
    assert await rerun(first) == (False, {"device": 0, "ram": 32})


@pytest.mark.parametrize(
    ("model", "changes", "cached"),
    [
        ({}, {}, 32),
        ({"seed": 1}, {}, 0),
        ({"rope_theta": 500.0}, {}, 0),
        ({}, {"dtype": "float16"}, 0),
        ({}, {"dtype": "bfloat16"}, 0),
        ({}, {"block_size": 8}, 0),
        ({}, {"chunk_size": 32}, 0),
    ],
)
async def test_a_folder_serves_only_the_model_that_filled_it(
    engines, tiny, tmp_path, model, changes, cached
):
    first = engines.replica(settings(tmp_path / "kv"), tiny)
    await generate(first.engine, PROMPT, 1)
    first.close()
    other = settings(tmp_path / "kv", **changes)
    second = engines.replica(other, build_tiny_model(tmp_path / "model", **model))
    assert (await generate(second.engine, PROMPT, 1, other.hasher))[1].cached_tokens == cached


@pytest.fixture
async def silent_peer(engines, tiny):
    """An engine whose pulls hang until `answered` is set."""
    replica = engines.replica(settings(), tiny)
    asked, answered = threading.Event(), threading.Event()

    def pull(peer, chunk, seconds):
        asked.set()
        answered.wait()

    replica.store.pull = pull
    yield replica.engine, asked, answered
    answered.set()


async def test_a_request_that_waits_for_a_load_holds_up_nobody(silent_peer, monkeypatch):
    monkeypatch.setattr("cache.chunks._MIN_PATIENCE", 3600)
    engine, asked, answered = silent_peer
    waiting = asyncio.create_task(generate(engine, PROMPT, 4, peer=Peer("silent", 2)))
    await asyncio.to_thread(asked.wait)
    await generate(engine, [5, 6], 4)
    assert not waiting.done()
    answered.set()
    await waiting


async def test_pulls_that_hang_hold_up_no_restore_from_ram(silent_peer, monkeypatch):
    monkeypatch.setattr("cache.chunks._MIN_PATIENCE", 3600)
    engine, asked, answered = silent_peer
    await generate(engine, PROMPT[:17], 1)
    await engine.clear()
    pulling = [generate(engine, [n] * 17, 1, peer=Peer("silent", 1)) for n in range(6)]
    waiting = asyncio.gather(*pulling)
    await asyncio.to_thread(asked.wait)
    _, prefill = await asyncio.wait_for(generate(engine, PROMPT[:17], 1), 120)
    assert (prefill.found, waiting.done()) == ({"device": 0, "ram": 16}, False)
    answered.set()
    await waiting


async def test_a_load_that_never_ends_is_given_up_for_computing(silent_peer, monkeypatch):
    monkeypatch.setattr("cache.chunks._MIN_PATIENCE", 0.05)
    engine, _, _ = silent_peer
    tokens, prefill = await generate(engine, PROMPT, 4, peer=Peer("silent", 2))
    assert (tokens, prefill.cached_tokens) == ((await generate(engine, PROMPT, 4))[0], 0)
