"""What every engine must do, in float32: on the real model, and on tiny ones that have state."""

import asyncio
import json
import shutil
import threading
import time
from contextlib import aclosing

import pytest
import pytest_asyncio

from cache.chunks import Peer
from cache.rates import RateMeter
from deployments.config import Settings
from deployments.engines.loading import load_model
from deployments.protocol import EngineError, Sampling
from deployments.replica.core import ReplicaCore
from router.index import ReplicaIndex
from router.misses import Prediction, attribute
from tests.engines import HASHER, answer, generate
from tests.reference import TEXTS, greedy, logprobs, penalised, tokenizer
from tests.tiny_families import build_family
from tests.toy import make_request

pytestmark = pytest.mark.asyncio(loop_scope="module")
NUM_BLOCKS = 16
ENGINES = [
    pytest.param(("torch", "cpu", None), id="torch"),
    pytest.param(("torch", "cpu", "gemma3"), id="torch-windowed"),
    pytest.param(("torch", "cpu", "qwen3.5"), id="torch-recurrent"),
    pytest.param(("torch", "cuda", None), id="torch-cuda", marks=pytest.mark.gpu),
    pytest.param(("vllm", "cpu", None), id="vllm", marks=pytest.mark.vllm),
]


class Replica(ReplicaCore):
    def __init__(self, name, device, model_dir, tiny):
        self.tiny = tiny  # the folder of a model that stands in for the real one
        sizes = {"kv_cache_tokens": 16 * NUM_BLOCKS, "chunk_size": 16, "threads": 1}
        settings = Settings(engine=name, device=device, dtype="float32", **sizes)
        super().__init__("replica", settings, load_model(settings, tiny or model_dir))
        self._index = ReplicaIndex("replica")

    def index(self):
        self._index.apply(self.state.update(self._index.seq, self.engine.load(), 0), 0)
        return self._index

    def metric(self, name, **labels):
        return self.registry.get_sample_value(f"warmslot_{name}", labels)

    async def idle(self):
        await eventually(lambda: self.engine.load().used_blocks == 0)


async def eventually(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.01)


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=ENGINES)
async def started(request, model_dir, tmp_path_factory):
    name, device, family = request.param
    sizes = {"vocab_size": 49152} | ({"sliding_window": 17} if family == "gemma3" else {})
    tiny = family and build_family(tmp_path_factory.mktemp("tiny"), family, **sizes)
    for file in model_dir.glob("tokenizer*") if tiny else ():
        shutil.copy(file, tiny)
    replica = Replica(name, device, model_dir, tiny)
    yield replica
    replica.close()


@pytest_asyncio.fixture(loop_scope="module")
async def replica(started, monkeypatch):
    if started.tiny:  # It computes so fast that it would rightly restore nothing.
        monkeypatch.setattr("cache.rates._MIN_MEASURED_TOKENS", 10**9)
    await started.clear()
    yield started
    await started.idle()  # No test may leave a block in use.


async def test_greedy_output_equals_transformers_cold_and_cached(replica):
    engine, (prompt, expected) = replica.engine, greedy(TEXTS[0], 32, replica.tiny)
    assert await answer(engine, prompt, 32) == (expected, 0)
    assert await answer(engine, prompt, 8) == (expected[:8], 32)
    assert await answer(engine, prompt + expected[:20], 12) == (expected[20:], 48)


async def test_greedy_output_equals_transformers_when_requests_outgrow_the_cache(replica):
    cases, before = (
        [greedy(text, 32, replica.tiny) for text in TEXTS] * 2,
        replica.engine.stats.preemptions,
    )
    streams = [answer(replica.engine, case[0], 32, salt=str(n)) for n, case in enumerate(cases)]
    answers = await asyncio.gather(*streams)
    assert [tokens for tokens, _ in answers] == [expected for _, expected in cases]
    assert replica.engine.stats.preemptions > before


@pytest.mark.parametrize("length", [16, 32, 33])
async def test_the_last_token_is_always_computed(replica, length):
    prompt = greedy(TEXTS[0], 32, replica.tiny)[0][:length]
    cold, _ = await answer(replica.engine, prompt, 4)
    assert await answer(replica.engine, prompt, 4) == (cold, (length - 1) // 16 * 16)


async def test_an_answer_ends_at_a_stop_token_or_at_its_limit(replica):
    prompt, expected = greedy(TEXTS[2], 32, replica.tiny)
    for stops, count, reason in [
        ({expected[2]}, expected.index(expected[2]) + 1, "stop"),
        ((), 5, "length"),
    ]:
        request = make_request(HASHER, prompt, 5, stop_tokens=frozenset(stops))
        deltas = [delta async for delta in replica.engine.generate(request)]
        assert [token for delta in deltas for token in delta.tokens] == expected[:count]
        assert deltas[-1].finish_reason == reason


async def test_a_prompt_beyond_the_limit_fails_alone(replica):
    assert replica.engine.max_context == 16 * NUM_BLOCKS
    with pytest.raises(EngineError):
        await answer(replica.engine, [5] * 300, 1)
    assert len((await answer(replica.engine, [5] * 30, 1))[0]) == 1


async def test_closing_the_stream_aborts_and_releases_the_blocks(replica):
    async with aclosing(replica.engine.generate(make_request(HASHER, [1] * 40, 200))) as stream:
        await anext(stream)
        await anext(stream)
        assert replica.engine.load().used_blocks == 3
    await replica.idle()
    assert replica.engine.load().num_running == 0
    assert len(replica.index().device) < 10 * len(replica.state.layout.groups)


async def test_events_tell_exactly_what_is_cached_and_count_evictions(replica):
    prompts = [[token] * 81 for token in range(5)]
    before = replica.metric("kv_evictions_total", tier="device")
    for prompt in prompts:
        await answer(replica.engine, prompt, 1)
        await replica.idle()
    evictions = replica.metric("kv_evictions_total", tier="device") - before
    assert evictions == 25 * len(replica.state.layout.groups) - len(replica.index().device) > 0
    replica.store.clear()
    for prompt in reversed(prompts):
        expected = 16 * replica.index().match(HASHER.hash(prompt), len(prompt)).confirmed
        assert (await answer(replica.engine, prompt, 1))[1] == expected
        await replica.idle()
    before = replica.metric("kv_evictions_total", tier="device")
    await replica.engine.clear()
    assert not replica.index().device
    await answer(replica.engine, [9], 1)
    await replica.idle()
    assert replica.metric("kv_evictions_total", tier="device") == before


async def test_prefill_and_decode_save_whole_chunks_that_restore_exactly(replica):
    prompt, expected = greedy(TEXTS[0], 32, replica.tiny)
    before = replica.metric("kv_saves_total", tier="ram")
    await answer(replica.engine, prompt, 32)
    await replica.idle()
    num_chunks = (len(prompt) + 31) // 16
    planner, hashes = replica.state.planner, HASHER.hash(prompt + expected)
    parts = [key for point in range(1, num_chunks + 1) for key in planner.part_keys(hashes, point)]
    num_parts = sum(key in replica.store.ram for key in parts)
    assert replica.metric("kv_saves_total", tier="ram") - before == num_chunks + num_parts
    assert replica.metric("kv_single_token_saves_total", tier="ram") == 0
    await replica.engine.clear()
    tokens, prefill = await generate(replica.engine, prompt + expected[:31], 1)
    assert (tokens, prefill.found) == (expected[31:], {"device": 0, "ram": 16 * num_chunks})


@pytest.mark.parametrize("num_sent", [0, 1, 2])
async def test_what_a_peer_does_not_send_is_recomputed(replica, monkeypatch, num_sent):
    prompt, expected = greedy(TEXTS[0], 32, replica.tiny)
    await answer(replica.engine, prompt, 1)
    await replica.idle()
    planner, hashes = replica.state.planner, HASHER.hash(prompt)
    chunks = planner.saves(hashes, 0, 16 * num_sent) + planner.checkpoint(hashes, 2)
    # State serves only the point at which it was taken.
    num_used = 0 if planner.layout.stateful and num_sent < 2 else num_sent
    at_peer = {chunk.key: replica.store.read(chunk) for chunk in chunks}
    await replica.clear()
    monkeypatch.setattr(replica.store, "pull", lambda _, chunk, __: at_peer.get(chunk.key))
    before = replica.metric("kv_load_failures_total", tier="peer")
    tokens, prefill = await generate(replica.engine, prompt, 6, peer=Peer("other", 2))
    assert (tokens, prefill.found.get("peer", 0)) == (expected[:6], 16 * num_used)
    assert replica.metric("kv_load_failures_total", tier="peer") - before == (num_sent < 2)


async def test_an_abort_during_a_restore_leaves_nothing_pinned(replica, monkeypatch):
    asked, cancelled = threading.Event(), threading.Event()

    def pull(peer, chunk, seconds):
        asked.set()
        cancelled.wait(30)

    monkeypatch.setattr(replica.store, "pull", pull)
    waiting = asyncio.create_task(answer(replica.engine, [7] * 40, 4, peer=Peer("other", 2)))
    await eventually(asked.is_set)
    waiting.cancel()
    await answer(replica.engine, [8] * 4, 2)
    cancelled.set()
    await replica.idle()
    assert not replica.store.frames.references
    assert len((await answer(replica.engine, [9] * 250, 2))[0]) == 2


@pytest.mark.parametrize("company", [[], [3, 30]], ids=["alone", "in-a-changing-batch"])
async def test_min_tokens_holds_back_a_favoured_stop_token_and_then_lets_go(replica, company):
    eos = tokenizer().eos_token_id

    async def count(min_tokens):
        sampling = Sampling(logit_bias={eos: 100}, min_tokens=min_tokens)
        tokens, _ = await answer(replica.engine, [5, 6], 30, sampling=sampling, stop_tokens={eos})
        return len(tokens), tokens[-1]

    others = [answer(replica.engine, [7], length) for length in company]
    assert (await asyncio.gather(count(10), count(0), *others))[:2] == [(11, eos), (1, eos)]


@pytest.mark.parametrize(
    "penalties", [{"repetition_penalty": 1.5}, {"presence_penalty": 1.0, "frequency_penalty": 0.8}]
)
async def test_penalised_greedy_output_equals_the_reference(replica, penalties):
    if replica.tiny:
        pytest.skip("a random model does not repeat itself, so penalties would change nothing")
    prompt = tokenizer().encode("la la la, la la la, la la")
    expected = penalised(prompt, 10, **penalties)
    assert expected != penalised(prompt, 10)
    assert (await answer(replica.engine, prompt, 10, sampling=Sampling(**penalties)))[0] == expected


async def test_log_probabilities_equal_transformers_on_a_cache_hit_too(replica):
    prompt, output = greedy(TEXTS[0], 32, replica.tiny)
    tokens = prompt + output[:4]
    expected = logprobs(tokens, replica.tiny)
    for _ in range(2):
        request = make_request(HASHER, prompt, 4, logprobs=3, prompt_logprobs=True)
        deltas = [delta async for delta in replica.engine.generate(request)]
        rows = [*deltas[0].prefill.prompt_logprobs, *(row for d in deltas for row in d.logprobs)]
        for token, row, truth in zip(tokens[1:], rows, expected[:-1], strict=True):
            assert row.value == pytest.approx(float(truth[token]), abs=2e-3)
            assert [other for other, _ in row.top] == truth.topk(3).indices.tolist()
        await replica.idle()


async def test_a_grammar_shapes_the_answer_and_ends_it(replica):
    colour = {"properties": {"colour": {"enum": ["red", "blue"]}}, "required": ["colour"]}
    options = {"additionalProperties": False, "x-guidance": {"whitespace_flexible": False}}
    schema = {"type": "object", **colour, **options}
    sampling = Sampling(1.0, seed=3, grammar=f"start: %json {json.dumps(schema)}")
    eos = tokenizer().eos_token_id
    tokens, _ = await answer(replica.engine, [5, 6], 40, sampling=sampling, stop_tokens={eos})
    assert tokens[-1] == eos
    assert json.loads(tokenizer().decode(tokens[:-1])) in ({"colour": "red"}, {"colour": "blue"})


async def test_a_salt_separates_every_tier(replica):
    async def cached(salt):
        _, count = await answer(replica.engine, [5] * 40, 1, salt=salt)
        await replica.idle()
        return count

    assert [await cached(salt) for salt in ("a", "b", "", "a")] == [0, 0, 0, 32]
    index = replica.index()
    assert all(key in index.device and key in index.ram for key in HASHER.hash([5] * 40, "b"))
    await replica.engine.clear()
    assert [await cached(salt) for salt in ("c", "b")] == [0, 32]


async def test_a_seed_repeats_a_draw_and_the_filters_narrow_it(replica):
    prompt, expected = greedy(TEXTS[2], 32, replica.tiny)

    async def draw(**fields):
        return (await answer(replica.engine, prompt, 6, sampling=Sampling(1.5, **fields)))[0]

    draws = await asyncio.gather(draw(seed=1), draw(seed=2), draw(top_k=1), draw(min_p=1.0))
    assert await draw(seed=1) == draws[0] != draws[1]
    assert draws[2:] == [expected[:6]] * 2


async def test_each_cause_that_only_the_replica_can_know_is_counted_exactly(replica, monkeypatch):
    async def missed(prediction=Prediction(), **fields):  # noqa: B008
        _, prefill = await generate(replica.engine, [5] * 70, 1, **fields)
        await replica.idle()
        return attribute(
            70, prefill.cached_tokens, prefill.lookup, prediction, replica.state.layout
        )

    monkeypatch.setattr(replica.state, "rates", RateMeter())
    assert await missed(Prediction(1, 2, 3), salt="a") == {
        "partial": 6,
        "stale": 16,
        "misrouted": 16,
        "evicted": 16,
        "new": 16,
    }
    assert await missed(peer=Peer("gone", 3)) == {"partial": 6, "load_failed": 48, "new": 16}
    assert await missed(Prediction(4)) == {"partial": 6}
    assert await missed(Prediction(4), logprobs=0, prompt_logprobs=True) == {
        "partial": 6,
        "bypassed": 64,
    }
    await replica.engine.clear()
    replica.state.rates.copied("ram", 1, 100.0, time.monotonic())
    assert await missed(Prediction(4)) == {"partial": 6, "bypassed": 64}


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(),
        Sampling(1.0, seed=5, repetition_penalty=1.2),
        Sampling(1.0, seed=5, frequency_penalty=1.0),
        Sampling(logit_bias={2: 100}, min_tokens=7),
        Sampling(1.0, seed=5, grammar="start: /([a-z]{2} ){5}[0-9]/"),
    ],
    ids=["greedy", "seeded", "penalised", "min_tokens", "grammar"],
)
async def test_an_answer_goes_on_from_the_tokens_already_sent(replica, sampling):
    prompt, fields = (
        greedy(TEXTS[2], 32, replica.tiny)[0],
        {"sampling": sampling, "stop_tokens": {2}},
    )
    whole, _ = await answer(replica.engine, prompt, 10, **fields)
    rest, _ = await answer(replica.engine, prompt, 10, output=whole[:4], **fields)
    assert rest == whole[4:] != []
