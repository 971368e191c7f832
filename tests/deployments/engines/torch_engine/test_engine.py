"""The whole torch engine on the real model, against transformers."""

import asyncio
import threading
from functools import partial

import pytest

from deployments.engines.scheduling.step import Result
from deployments.engines.torch_engine.runner import ModelRunner
from deployments.protocol import EngineError
from tests.engines import answer
from tests.reference import TEXTS, greedy


@pytest.fixture(scope="module")
def runner(model_dir):
    return ModelRunner(model_dir, dtype="float32")


@pytest.fixture
def start(runner, engines):
    return partial(engines.start, runner)


@pytest.mark.parametrize(
    ("options", "preempts"),
    [({}, False), ({"max_batch_tokens": 7}, False), ({"kv_cache_tokens": 112}, True)],
    ids=["batched", "small-spans", "preempted"],
)
async def test_greedy_output_equals_transformers_in_company(start, options, preempts):
    engine, cases = start(**options), [greedy(text, 32) for text in TEXTS]
    answers = await asyncio.gather(*(answer(engine, prompt, 32) for prompt, _ in cases))
    assert [tokens for tokens, _ in answers] == [expected for _, expected in cases]
    assert (engine.stats.preemptions > 0) == preempts


async def test_a_request_that_breaks_a_step_fails_alone(start):
    engine, (prompt, expected) = start(), greedy(TEXTS[2], 32)
    good, bad = await asyncio.gather(
        answer(engine, prompt, 4), answer(engine, [10**6], 4), return_exceptions=True
    )
    assert good == (expected[:4], 0)
    assert isinstance(bad, EngineError)


async def test_a_stopped_engine_ends_its_streams_and_fails_its_health_check(start):
    engine = start()
    running = asyncio.create_task(answer(engine, [1], 900))
    await asyncio.sleep(0)
    engine.close()
    for waiting in (running, engine.check_health()):
        with pytest.raises(EngineError, match="stopped"):
            await waiting


async def test_a_hung_step_fails_the_health_check(start, runner, monkeypatch):
    engine, released = start(stall_seconds=0.05), threading.Event()
    await asyncio.sleep(0.1)
    await engine.check_health()  # Idling is no hang.
    monkeypatch.setattr(runner, "run", lambda step: released.wait() and [Result([1])])
    waiting = asyncio.create_task(answer(engine, [1], 1))
    with pytest.raises(EngineError, match="hung"):
        while True:
            await asyncio.sleep(0.02)
            await engine.check_health()
    released.set()
    await waiting
