"""Processors through the whole engine, on a tiny model."""

import asyncio

import pytest
import torch

from deployments.config import Settings, StartupError
from deployments.engines.loading import check_engine
from deployments.protocol import EngineError, Sampling
from tests.engines import answer, generate
from tests.tiny_models import build_tiny_model, load_reference

CALLS = {}


class Counting:
    def __init__(self, request):
        self.calls = CALLS[tuple(request.prompt)] = []
        self.is_faulty = request.prompt == [13]

    def apply(self, logits):
        self.calls.append("apply")
        return logits[10**6] if self.is_faulty else logits

    def advance(self, token):
        self.calls.append(token)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return build_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def start(engines, tiny):
    cramped = {"kv_cache_tokens": 96, "max_batch_tokens": 7, "threads": 1, "dtype": "float32"}
    return lambda **settings: engines.configure(Settings(**cramped | settings), tiny)


@pytest.mark.parametrize("batching", ["continuous", "static"])
async def test_a_processor_sees_each_token_once_through_spans_and_preemption(start, batching):
    engine = start(logits_processors=f"{__name__}:Counting", batching=batching)
    prompts = [[3] * 20, [4] * 9, [5], [6] * 30]
    answers = await asyncio.gather(*(answer(engine, p, 45 - len(p)) for p in prompts))
    assert engine.stats.preemptions > 0
    for prompt, (tokens, _) in zip(prompts, answers, strict=True):
        assert CALLS[tuple(prompt)] == [call for token in tokens for call in ("apply", token)]


async def test_min_tokens_ends_in_a_static_batch_that_never_changes(start):
    engine = start(batching="static")
    samplings = [Sampling(logit_bias={2: 100}, min_tokens=count) for count in (10, 10, 0)]
    streams = [answer(engine, [5], 20, sampling=s, stop_tokens={2}) for s in samplings]
    assert [len(tokens) for tokens, _ in await asyncio.gather(*streams)] == [11, 11, 1]


async def test_a_faulty_processor_fails_only_its_request(start):
    engine = start(logits_processors=f"{__name__}.Counting")
    good, bad = await asyncio.gather(
        answer(engine, [12], 3), answer(engine, [13], 3), return_exceptions=True
    )
    assert len(good[0]) == 3
    assert isinstance(bad, EngineError)


def test_a_processor_that_cannot_be_imported_stops_the_start(tiny):
    with pytest.raises(StartupError, match="cannot import 'nowhere:thing'"):
        check_engine(Settings(logits_processors="nowhere:thing"), tiny)


async def test_prompt_log_probabilities_survive_spans_and_preemption(start, tiny):
    engine, prompt = start(max_batch_tokens=3), list(range(3, 80))
    with engine._changed:  # Both are queued before the first step.
        crowd = asyncio.create_task(answer(engine, [5] * 4, 60))
        scoring = asyncio.create_task(generate(engine, prompt, 1, logprobs=0, prompt_logprobs=True))
        await asyncio.sleep(0)
    _, scored = await scoring
    await crowd
    truth = load_reference(tiny)(torch.tensor([prompt])).logits[0].detach().log_softmax(dim=1)
    expected = truth[range(76), prompt[1:]].tolist()
    assert engine.stats.preemptions > 0
    assert [row.value for row in scored.prompt_logprobs] == pytest.approx(expected, abs=1e-3)
