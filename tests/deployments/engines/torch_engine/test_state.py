"""Whole engines on each family: what is cached, and that the answers stay those of transformers."""

import asyncio
from functools import cache

import pytest
import torch

from cache.chunks import Peer
from deployments.config import Settings
from tests.deployments.engines.torch_engine.spans import random_prompts
from tests.deployments.engines.torch_engine.test_tiers import settle
from tests.engines import HASHER, answer, generate
from tests.tiny_families import CONFIGS, build_family
from tests.tiny_models import load_reference

CHUNK = 32


def settings(**changes):
    base = {"dtype": "float32", "chunk_size": CHUNK, "kv_cache_tokens": 2048, "threads": 1}
    return Settings(**base | changes)


@pytest.fixture(autouse=True)
def copies_pay(monkeypatch):
    """So tiny a model computes so fast that it would rightly restore nothing."""
    monkeypatch.setattr("cache.rates._MIN_MEASURED_TOKENS", 10**9)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return cache(lambda name: build_family(tmp_path_factory.mktemp(name), name))


@torch.inference_mode()
def assert_greedy(folder, prompt, tokens):
    logits = load_reference(folder)(torch.tensor([prompt + tokens[:-1]])).logits[0]
    assert tokens == logits[len(prompt) - 1 :].argmax(dim=1).tolist()


@pytest.mark.parametrize("name", CONFIGS)
async def test_answers_equal_transformers_cold_cached_and_from_every_tier(
    engines, folders, tmp_path, name
):
    folder, [prompt] = folders(name), random_prompts(150)
    disk = {"disk_cache": "64MiB", "disk_cache_dir": str(tmp_path)}
    first = engines.replica(settings(max_batch_tokens=23, **disk), folder)
    second = engines.replica(settings(ram_cache=0, **disk), folder)
    expected, _ = await answer(first.engine, prompt, 24)
    assert_greedy(folder, prompt, expected)
    assert await answer(first.engine, prompt, 24) == (expected, 144)
    assert await answer(first.engine, prompt + expected[:14], 10) == (expected[14:], 160)
    settle(first)
    settle(second)

    async def rerun(replica, **fields):
        await replica.engine.clear()
        tokens, prefill = await generate(replica.engine, prompt, 24, **fields)
        settle(replica)
        return tokens == expected, prefill.found

    assert await rerun(second) == (True, {"device": 0, "disk": 128})
    assert await rerun(first) == (True, {"device": 0, "ram": 128})
    second.store.clear()
    second.store.pull = lambda peer, chunk, seconds: first.store.read(chunk)
    assert await rerun(second, peer=Peer("first", 8)) == (True, {"device": 0, "peer": 128})

    if parts := first.state.planner.part_keys(
        HASHER.hash(prompt), 8
    ):  # The control: state matters.
        for key in parts:
            first.store.arena.frame(first.store._ram_frames[key])[:] = bytes(
                first.store.spec.num_bytes
            )
        assert await rerun(first) == (False, {"device": 0, "ram": 128})


@pytest.mark.parametrize("name", CONFIGS)
async def test_answers_equal_transformers_batched_and_preempted(engines, folders, name):
    engine = engines.configure(settings(kv_cache_tokens=256), folders(name))
    prompts = random_prompts(60, 5, 47, 33, 70)
    answers = await asyncio.gather(*(answer(engine, prompt, 50) for prompt in prompts))
    for prompt, (tokens, _) in zip(prompts, answers, strict=True):
        assert_greedy(folders(name), prompt, tokens)
    assert engine.stats.preemptions > 0


@pytest.mark.parametrize("name", ["qwen3.5", "gemma3"])
async def test_the_kernels_go_on_from_restored_state_as_from_their_own(engines, folders, name):
    replica, [prompt] = engines.replica(settings(dtype="auto"), folders(name)), random_prompts(140)
    await answer(replica.engine, prompt, 1)
    on_device = await answer(replica.engine, prompt, 24)
    settle(replica)
    await replica.engine.clear()
    await answer(replica.engine, prompt[::-1], 1)  # This overwrites the pages.
    assert await answer(replica.engine, prompt, 24) == on_device == (on_device[0], 128)


@pytest.mark.parametrize("name", ["qwen3.5", "gemma3"])
async def test_a_step_that_fails_after_its_forward_pass_corrupts_nothing(
    engines, folders, monkeypatch, name
):
    engine = engines.configure(settings(), folders(name))
    run, failures = engine._runner.run, []

    def run_and_fail(step):
        results = run(step)
        if len(step.spans) > 1:
            failures.append(step)
            raise RuntimeError("out of memory")
        return results

    monkeypatch.setattr(engine._runner, "run", run_and_fail)
    prompts = random_prompts(20, 41)
    answers = await asyncio.gather(*(answer(engine, prompt, 20) for prompt in prompts))
    for prompt, (tokens, _) in zip(prompts, answers, strict=True):
        assert_greedy(folders(name), prompt, tokens)
    assert failures


@pytest.mark.parametrize("name", ["qwen3.5", "gemma3"])
async def test_returns_compute_only_their_new_tokens(engines, folders, name):
    engine = engines.configure(settings(ram_cache=0, kv_cache_tokens=8192), folders(name))
    a, b, c, d, e, other = random_prompts(*[70] * 6)

    async def computed(prompt):
        tokens, cached = await answer(engine, prompt, 20)
        assert_greedy(folders(name), prompt, tokens)
        return len(prompt) - cached, tokens

    assert (await computed(a + b + c + d))[0] == 280
    assert (await computed(a + b))[0] <= CHUNK
    count, reply = await computed(a + b + c + d + e)
    assert count <= 70 + 16
    assert (await computed(a + b + c + d + e + reply + other))[0] <= 70 + 16  # an agent's turn
    assert (await computed(a + b + c[:60] + other + d))[0] <= 140 + CHUNK  # an edit
    assert (await computed(a + other))[0] <= 70 + CHUNK  # a second conversation


async def test_a_conversation_of_eight_windows_takes_a_third_of_the_kv(engines, tmp_path):
    folder = build_family(tmp_path, "gemma3", sliding_window=128, max_position_embeddings=2048)
    replica = engines.replica(settings(dtype="auto", kv_cache_tokens=8192, chunk_size=256), folder)
    full, window = (group.page_bytes for group in replica.state.layout.groups)
    all_full = (full + window) * 1024 // 16
    [prompt], shares = random_prompts(990), []
    plan = replica.engine.scheduler.plan

    def plan_and_measure(now):
        step, scheduler = plan(now), replica.engine.scheduler
        if step.spans and step.spans[0].decodes and not scheduler.transfers.num_saving:
            in_use = scheduler.pool.num_in_use, scheduler.states.groups[1].pool.num_in_use
            shares.append((in_use[0] * full + in_use[1] * window) / all_full)
        return step

    replica.engine.scheduler.plan = plan_and_measure
    await answer(replica.engine, prompt, 34)
    assert 0.25 < max(shares) <= 0.35
    # Nor does it need more to stay cached, or does the whole cache take more for its size.
    labels = ({"kind": "window", "state": state} for state in ("free", "cached", "in_use"))
    held = sum(replica.registry.get_sample_value("warmslot_kv_state_bytes", at) for at in labels)
    assert (held + 512 * full) / (8 * all_full) <= 0.35
