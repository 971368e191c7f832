"""Real KV through the tiers."""

import asyncio
import shutil
import threading
from pathlib import Path

import pytest

from cache.chunks import Peer
from deployments.config import Settings
from tests.deployments.engines.torch_engine.engines import generate
from tests.reference import TEXTS, greedy
from tests.tiny_models import build_tiny_model

PROMPT = list(range(3, 43))
VERSION_1 = Path(__file__).parent / "version_1"


def settings(folder=None, **changes):
    disk = {"disk_cache": "64MiB", "disk_cache_dir": str(folder)} if folder else {}
    base = {"dtype": "float32", "chunk_size": 16, "kv_cache_tokens": 256, "threads": 1}
    return Settings(**base | disk | changes)


def settle(engine):
    engine.copier.flush()
    if engine.store.disk:
        engine.store.disk.flush()


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return build_tiny_model(tmp_path_factory.mktemp("tiny"))


async def test_text_after_any_restore_equals_the_cold_text(engines, model_dir, tmp_path):
    prompt, expected = greedy(TEXTS[0], 32)
    first = engines.configure(settings(tmp_path), model_dir)
    second = engines.configure(settings(tmp_path, ram_cache=0), model_dir)
    await generate(first, prompt, 1)
    settle(first)
    settle(second)

    async def rerun(engine, **fields):
        await engine.clear()
        tokens, start = await generate(engine, prompt, 12, **fields)
        return tokens == expected[:12], start.found

    assert await rerun(second) == (True, {"device": 0, "disk": 32})
    assert await rerun(first) == (True, {"device": 0, "ram": 32})
    settle(first)
    settle(second)
    second.store.clear()
    second.store.pull = lambda peer, chunk, seconds: first.copier.export(chunk)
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
    first = engines.configure(settings(tmp_path / "kv"), tiny)
    await generate(first, PROMPT, 1)
    first.close()
    other = settings(tmp_path / "kv", **changes)
    second = engines.configure(other, build_tiny_model(tmp_path / "model", **model))
    assert (await generate(second, PROMPT, 1, other.hasher))[1].cached_tokens == cached


async def test_a_request_that_waits_for_a_load_holds_up_nobody(engines, tiny):
    engine, asked, answered = (
        engines.configure(settings(), tiny),
        threading.Event(),
        threading.Event(),
    )

    def pull(peer, chunk, seconds):
        asked.set()
        answered.wait(60)

    engine.store.pull = pull
    waiting = asyncio.create_task(generate(engine, PROMPT, 4, peer=Peer("silent", 2)))
    await asyncio.to_thread(asked.wait)
    await generate(engine, [5, 6], 4)
    assert not waiting.done()
    tokens, start = await waiting  # The deadline passes, and it computes.
    answered.set()
    assert (tokens, start.cached_tokens) == ((await generate(engine, PROMPT, 4))[0], 0)


async def test_a_chunk_of_format_version_1_is_still_served(engines, tmp_path):
    shutil.copytree(VERSION_1 / "cache", tmp_path, dirs_exist_ok=True)
    warm = engines.configure(settings(tmp_path), VERSION_1 / "model")
    cold = engines.configure(settings(), VERSION_1 / "model")
    tokens, start = await generate(warm, PROMPT[:20], 16)
    assert start.found == {"device": 0, "disk": 16}
    assert tokens == (await generate(cold, PROMPT[:20], 16))[0]
