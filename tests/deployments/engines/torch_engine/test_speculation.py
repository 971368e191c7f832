"""In float32, speculation changes no answer."""

import json
import shutil

import pytest

from deployments.config import Settings
from deployments.engines.scheduling.speculation.speculator import Speculator
from deployments.protocol import Sampling
from tests.deployments.engines.torch_engine.sampling.test_processors import CALLS, Counting
from tests.engines import HASHER, answer
from tests.tiny_models import build_tiny_model
from tests.toy import make_request

PROMPT = list(range(300, 320))
SCHEMA = {"type": "array", "items": {"enum": ["north", "south"]}, "minItems": 6, "maxItems": 6}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory, model_dir):
    folder = build_tiny_model(
        tmp_path_factory.mktemp("tiny"), vocab_size=49152, num_hidden_layers=2
    )
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(model_dir / name, folder)
    return folder


@pytest.fixture
def start(engines, tiny, monkeypatch):
    monkeypatch.setattr(Speculator, "_min_chance", lambda *_: 0.01)  # At any machine's speed.
    options = {"dtype": "float32", "threads": 1, "kv_cache_tokens": 1024, "block_size": 16}
    return lambda **settings: engines.configure(Settings(**options | settings), tiny)


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(),
        Sampling(1.0, 0.9, seed=4),
        Sampling(repetition_penalty=1.3, presence_penalty=0.5, frequency_penalty=0.5),
        Sampling(logit_bias={2: 100}, min_tokens=17),
        Sampling(0.8, seed=1, grammar=f"start: %json {json.dumps(SCHEMA)}"),
    ],
    ids=["greedy", "seeded", "penalties", "min_tokens", "schema"],
)
async def test_the_answer_is_the_same_and_processors_advance_once_a_token(start, sampling):
    plain = start(speculation=False)
    speculating = start(logits_processors=f"{Counting.__module__}:Counting")
    fields = {"sampling": sampling, "stop_tokens": frozenset({2})}
    expected, _ = await answer(plain, PROMPT, 40, **fields)
    await answer(speculating, PROMPT, 40, sampling=Sampling(0.5, seed=9))  # For wrong drafts.
    for _ in range(2):  # The first answer is the source of the second's drafts.
        assert (await answer(speculating, PROMPT, 40, **fields))[0] == expected
        assert CALLS[tuple(PROMPT)] == [call for token in expected for call in ("apply", token)]
    assert speculating.stats.accepted_drafts > len(expected) / 2
    assert plain.stats.accepted_drafts == plain.stats.rejected_drafts == 0


async def test_a_banned_token_never_appears_though_drafts_propose_it(start):
    engine = start()
    first, _ = await answer(engine, PROMPT, 20)
    tokens, _ = await answer(engine, PROMPT, 20, sampling=Sampling(logit_bias={first[6]: -100}))
    assert first[6] not in tokens
    assert engine.stats.rejected_drafts > 0


@pytest.mark.parametrize("max_tokens", [8, 9, 20])
async def test_a_stop_among_accepted_drafts_ends_the_answer_there(start, max_tokens):
    engine = start()
    first, _ = await answer(engine, PROMPT, 20)
    request = make_request(HASHER, PROMPT, max_tokens, stop_tokens=frozenset({first[7]}))
    deltas = [delta async for delta in engine.generate(request)]
    assert [token for delta in deltas for token in delta.tokens] == first[:8]
    assert deltas[-1].finish_reason == "stop"
    assert engine.stats.accepted_drafts >= 4
