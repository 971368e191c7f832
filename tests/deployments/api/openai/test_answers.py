from dataclasses import replace

import httpx
import pytest

from deployments.api.openai.endpoints import engine_request
from deployments.api.openai.schemas import ChatBody
from deployments.protocol import EngineError, Sampling, Start, UnavailableError
from tests.deployments.api.scripted import BODIES, CHAT, COMPLETIONS, HELLO, ask, chunks_of

both_routes = pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
both_modes = pytest.mark.parametrize("stream", [False, True])
PENALTIES = {"presence_penalty": 1, "frequency_penalty": -1, "repetition_penalty": 1.5}
PENALTIES["min_tokens"] = 10


@both_routes
@both_modes
@pytest.mark.parametrize("group", [1, 3])
async def test_text_arrives_whole_however_its_bytes_are_split(http, engine, path, stream, group):
    said = ' Привет 👩‍👩‍👧 "TEXT" 世界\n\n\u2028\\ 🦙'
    engine.say(said, group)
    text, reason, usage = await ask(http, path, stream=stream)
    assert (text, reason, usage["completion_tokens"]) == (said, "stop", len(engine.tokens))


@both_modes
@pytest.mark.parametrize("group", [1, 100])
async def test_a_stop_string_ends_text_usage_and_generation(http, engine, model, stream, group):
    engine.say("one two three four five six", group, then="hang")
    text, reason, usage = await ask(http, CHAT, stream=stream, stop=["wo thr", "nine"])
    assert (text, reason, usage["completion_tokens"]) == ("one t", "stop", 3)
    assert engine.closed.is_set()


@both_modes
async def test_the_start_of_a_stop_string_is_released_at_the_end(http, engine, stream):
    engine.say("one two", then="length")
    assert (await ask(http, CHAT, stream=stream, stop="two three"))[:2] == ("one two", "length")


@both_modes
async def test_a_stop_token_counts_but_is_not_shown(http, engine, stream):
    engine.say("Hi<|im_end|>")
    text, _, usage = await ask(http, CHAT, stream=stream)
    assert (text, usage["completion_tokens"]) == ("Hi", 2)


@both_routes
@both_modes
@pytest.mark.parametrize(("slot", "shown"), [(0, "0"), (None, "none")])
async def test_headers_and_usage_say_where_it_ran(http, engine, path, stream, slot, shown):
    engine.start = Start({"device": 4}, replica="abc", slot=slot)
    headers = (await http.post(path, json=BODIES[path] | {"stream": stream})).headers
    assert (headers["x-warmslot-replica"], headers["x-warmslot-slot"]) == ("abc", shown)
    _, _, usage = await ask(http, path, stream=stream)
    first, second = engine.requests
    assert headers["x-request-id"] == first.id != second.id
    assert usage["prompt_tokens_details"] == {"cached_tokens": 4}
    assert usage["total_tokens"] == len(second.prompt) + len(engine.tokens)


async def test_chat_is_templated_and_hashed_and_may_fill_the_context(http, engine, model):
    await ask(http, CHAT)
    [request] = engine.requests
    expected = model.templater.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert request.prompt == expected
    assert request.hashes == model.hasher.hash(expected)
    assert request.max_tokens == model.max_context - len(expected)
    assert request.stop_tokens == {model.tokenizer.token_to_id("<|im_end|>")}


async def test_parts_nulls_and_neutral_values_are_as_the_plain_request(http, engine):
    await ask(http, CHAT, seed=1, messages=[{"role": "system", "content": "a\nb"}, *HELLO])
    parts = [{"type": "text", "text": text} for text in "ab"]
    nulls = dict.fromkeys(["model", "max_tokens", "temperature", "top_p", "stop", "stream", "n"])
    neutral = {"tools": [], "logprobs": False, "presence_penalty": 0.0, "user": "x", "novel": 1}
    messages = [{"role": "developer", "content": parts, "name": None}, *HELLO]
    await ask(http, CHAT, seed=1, messages=messages, stream_options=None, **nulls, **neutral)
    plain, dressed = ((r.prompt, r.sampling, r.max_tokens) for r in engine.requests)
    assert plain == dressed


@pytest.mark.parametrize(
    ("fields", "attribute", "expected"),
    [
        ({}, "max_tokens", 16),
        ({"prompt": [5] * 255}, "max_tokens", 1),
        ({"max_tokens": 255}, "max_tokens", 255),
        ({"max_tokens": 9, "max_completion_tokens": 3}, "max_tokens", 3),
        ({"prompt": [0, 49151]}, "prompt", [0, 49151]),
        ({"prompt": [[7, 8]]}, "prompt", [7, 8]),
        ({"ignore_eos": True}, "stop_tokens", frozenset()),
        ({"seed": 0}, "sampling", Sampling(1.0, 1.0, 0)),
        ({"seed": -1, "temperature": 2, "top_p": 0.5}, "sampling", Sampling(2, 0.5, 2**63 - 1)),
        ({"seed": 1, "temperature": 1e-300}, "sampling", Sampling(0, 1, 1)),
        ({"seed": 1, "top_p": 0}, "sampling", Sampling(0, 1, 1)),
        ({"seed": 1, "top_k": 5, "min_p": 0.1}, "sampling", Sampling(1, 1, 1, 5, 0.1)),
        ({"seed": 1, "top_k": -1}, "sampling", Sampling(1, 1, 1)),
        ({"seed": 1, "top_k": 10**30, "priority": -3}, "sampling", Sampling(1, 1, 1)),
        (
            {"seed": 1, "temperature": 0, "top_k": 5, "logit_bias": {"2": 100}} | PENALTIES,
            "sampling",
            Sampling(seed=1, logit_bias={2: 100}, **PENALTIES),
        ),
        ({"min_tokens": 40}, "max_tokens", 40),
        ({"stop_token_ids": [7]}, "stop_tokens", {2, 7}),
        ({"stop_token_ids": [7], "ignore_eos": True}, "stop_tokens", {7}),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "stop_tokens", {2}),
        ({"logprobs": 0}, "logprobs", 0),
    ],
)
async def test_fields_reach_the_engine(http, engine, fields, attribute, expected):
    await ask(http, COMPLETIONS, **fields)
    assert getattr(engine.requests[0], attribute) == expected


@both_modes
@pytest.mark.parametrize(
    ("min_tokens", "stop", "expected"),
    [(1, " b", "a"), (2, " b", "a b c"), (2, " b c", "a"), (2, [" b x", "b"], "a b c ")],
)
async def test_a_stop_string_waits_for_min_tokens(http, engine, stream, min_tokens, stop, expected):
    engine.say("a b c b d")
    assert (await ask(http, CHAT, stream=stream, stop=stop, min_tokens=min_tokens))[0] == expected


@both_routes
async def test_null_for_any_optional_field_is_as_the_plain_request(http, engine, path):
    names = {*ChatBody.model_fields, *ChatBody.unsupported, "suffix"} - {"messages", "seed"}
    await ask(http, path, seed=1)
    await ask(http, path, seed=1, **dict.fromkeys(names))
    plain, dressed = (replace(request, id="") for request in engine.requests)
    assert plain == dressed


@both_routes
async def test_a_salt_roots_the_hashes(http, engine, model, path):
    await ask(http, path, cache_salt="mine", prompt=[5] * 9)
    [request] = engine.requests
    assert request.salt == "mine"
    assert request.hashes == model.hasher.hash(request.prompt, "mine")
    assert not set(request.hashes) & set(model.hasher.hash(request.prompt))


@both_routes
async def test_a_body_can_be_turned_into_its_request_without_running(http, engine, model, path):
    fields = {"seed": 3, "cache_salt": "s", "response_format": {"type": "json_object"}}
    await ask(http, path, **fields)
    [ran] = engine.requests
    assert ran.sampling.grammar
    made = engine_request(BODIES[path] | fields, model, ran.id)
    assert replace(made, prompt=list(made.prompt)) == ran


async def test_requests_without_a_seed_get_different_ones(http, engine):
    await ask(http, CHAT)
    await ask(http, CHAT)
    assert len({request.sampling.seed for request in engine.requests}) == 2


async def test_a_stream_makes_one_write_for_each_delta(app, engine, observer):
    writes = []

    async def counting(scope, receive, send):
        async def record(message):
            writes.append(message["type"])
            await send(message)

        await app(scope, receive, record)

    engine.say("one two three four five", group=2)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(counting)) as http:
        response = await http.post(
            f"http://127.0.0.1{CHAT}", json={"messages": HELLO, "stream": True}
        )
    assert writes.count("http.response.body") == 3
    assert not any("usage" in chunk for chunk in chunks_of(response))
    assert (len(observer.firsts), observer.counts) == (1, [2, 1])
    assert observer.outcomes == [("chat", 200)]


@both_modes
@pytest.mark.parametrize(
    ("then", "status"),
    [(UnavailableError("busy"), 503), (EngineError("no"), 500), (OSError("x"), 500), (None, 500)],
)
async def test_an_early_failure_has_its_own_status(http, engine, observer, stream, then, status):
    engine.say([], then=then)
    response = await http.post(CHAT, json={"messages": HELLO, "stream": stream})
    assert (response.status_code, response.json()["error"]["type"]) == (status, "server_error")
    assert observer.outcomes == [("chat", status)]


@both_modes
async def test_a_late_failure_is_never_taken_for_an_answer(http, engine, observer, stream):
    engine.say("one two", then=EngineError("replica died"))
    response = await http.post(COMPLETIONS, json={"prompt": "a", "stream": stream})
    last = chunks_of(response)[-1] if stream else response.json()
    assert last["error"]["message"] == "replica died"
    assert response.status_code == (200 if stream else 500)
    assert observer.outcomes == [("completions", 500)]
