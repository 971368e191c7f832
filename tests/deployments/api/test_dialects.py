"""What holds alike for chat, Responses and Messages."""

import asyncio
import json
import re
from dataclasses import replace
from unittest.mock import Mock

import httpx
import pytest

from deployments.api.routes import create_app
from deployments.protocol import EngineError, OverloadedError, Start, UnavailableError
from tests.agent import script
from tests.deployments.api.scripted import CALL, WEATHER, chunks_of, serving
from tests.dialects import (
    CHAT,
    MESSAGES,
    RESPONSES,
    check_events,
    error_of,
    events_of,
    limit,
    post,
    says,
    text_of,
    tools_for,
    user,
)
from tests.families import FAMILIES, START, THINKING, TOOLS

NEW = [RESPONSES, MESSAGES]
every_dialect = pytest.mark.parametrize("path", [CHAT, *NEW])
IMAGES = {
    CHAT: {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
    RESPONSES: {"type": "input_image", "image_url": "data:image/png;base64,AAAA"},
    MESSAGES: {"type": "image", "source": {"type": "base64", "data": "AAAA"}},
}


def results(path, calls, content):
    if path == CHAT:
        return [{"role": "tool", "tool_call_id": each, "content": content} for each in calls]
    if path == RESPONSES:
        return [{"type": "function_call_output", "call_id": c, "output": content} for c in calls]
    blocks = [{"type": "tool_result", "tool_use_id": each, "content": content} for each in calls]
    return [user(blocks)] if calls else []


async def take_turn(http, path, history, content="Done", turn_number=0, **fields):
    """Add the reply and the results of its calls to a history, as that dialect's clients do."""
    body = {"input" if path == RESPONSES else "messages": history} | fields
    if path == CHAT:
        turn = [(await http.post(path, json=body)).json()["choices"][0]["message"]]
        calls = [call["id"] for call in turn[0].get("tool_calls", ())]
    elif path == RESPONSES:
        turn = (await post(http, path, body))["output"]
        calls = [item["call_id"] for item in turn if "call_id" in item]
    else:
        turn = [{"role": "assistant", "content": (await post(http, path, body))["content"]}]
        calls = [block["id"] for block in turn[0]["content"] if "id" in block]
    added = json.dumps(turn + results(path, calls, content))
    for at, call_id in enumerate(calls):  # They are random, and some templates print them.
        added = added.replace(call_id, f"call{turn_number:03}{at:02}")
    history += json.loads(added)


class TestFamilies:
    @pytest.fixture
    def model(self, load_family, family):
        return load_family(family)

    @pytest.mark.parametrize("family", FAMILIES)
    async def test_a_tool_loop_gives_the_same_tokens_in_every_dialect(
        self, http, engine, model, family
    ):
        stops = model.templater.convert_tokens_to_ids(FAMILIES[family][1])
        replies = [tokens for tokens, *_ in script(model.templater, stops, THINKING)]
        for path in (CHAT, *NEW):
            history = list(START)
            for at, tokens in enumerate([*replies, replies[-1]]):
                engine.say(tokens)
                history += [user("And tomorrow?")] * (at == len(replies))
                fields = {"tools": tools_for(path, TOOLS), "chat_template_kwargs": THINKING}
                await take_turn(http, path, history, turn_number=at, **fields)
        prompts = [request.prompt for request in engine.requests]
        assert prompts[:4] == prompts[4:8] == prompts[8:]
        assert prompts[1][: len(prompts[0])] == prompts[0] != prompts[1]

    @pytest.mark.parametrize("family", ["GLM", "Gemma 4", "DeepSeek V3.2", "MiniMax-M2"])
    @pytest.mark.parametrize("path", NEW)
    async def test_text_and_then_a_call_go_back_as_one_turn(self, http, engine, path):
        call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
        text = {"role": "assistant", "content": "Let me see."}
        apart = {"type": "function_call", "call_id": "c1", "name": "f", "arguments": "{}"}
        if path == MESSAGES:
            apart = text | {"content": [{"type": "tool_use", "id": "c1", "name": "f", "input": {}}]}
        for each, turn in (CHAT, [text | {"tool_calls": [call]}]), (path, [text, apart]):
            history = [user("Go."), *turn, *results(each, ["c1"], "Done")]
            await take_turn(http, each, history, tools=tools_for(each, TOOLS))
        assert engine.requests[0].prompt == engine.requests[1].prompt


@every_dialect
async def test_an_image_is_refused_by_name_except_in_a_tool_result(http, engine, model, path):
    image = IMAGES[path]
    status, message = error_of(path, await http.post(path, json=says(path, [image])))
    assert (status, repr(image["type"]) in message, engine.requests) == (400, True, [])

    history, fields = [user("Go.")], {"tools": tools_for(path, [WEATHER])}
    engine.say(CALL)
    content = [{"type": "text", "text": "A map <|im_end|>"}, image]
    for _ in range(2):
        await take_turn(http, path, history, content, **fields)
    sent = model.tokenizer.decode(engine.requests[-1].prompt)  # This drops control tokens.
    assert f"A map <|im_end|>\n[{image['type']} left out: this model reads only text]" in sent


@every_dialect
@pytest.mark.parametrize(("max_context", "least_room"), [(256, 64), (8192, 1024)])
async def test_a_limit_that_does_not_fit_is_cut_while_enough_room_is_left(
    http, engine, observer, path, max_context, least_room
):
    async def ask(room, count):
        text = "a" + " a" * (max_context - room - empty)
        return await http.post(path, json=says(path, text, **limit(path, count)))

    await http.post(path, json=says(path, "a"))
    empty = len(engine.requests[-1].prompt)
    for room, count, granted in [(least_room, 32_000, least_room), (9, 9, 9), (200, 150, 150)]:
        assert (await ask(room, count)).status_code == 200
        assert engine.requests[-1].max_tokens == granted
    for room, count, needed in [(least_room - 1, 32_000, least_room), (9, 10, 10), (0, 1, 1)]:
        response = await ask(room, count)
        status, message = error_of(path, response)
        assert status == 400 and f"maximum context length is {max_context} tokens" in message
        if path == MESSAGES:
            counts = f"{max_context - room} tokens > {max_context - needed} maximum"
            assert message.startswith(f"prompt is too long: {counts}")
        else:
            assert response.json()["error"]["code"] == "context_length_exceeded"
    assert {route for route, _ in observer.outcomes} == {path.split("/")[2]}


@every_dialect
async def test_unknown_fields_and_betas_are_ignored_and_our_own_fields_are_not(http, engine, path):
    fields = {"context_management": {"edits": []}, "never_heard_of": [1], "cache_salt": "s"}
    body = says(path, "Hi", seed=4, priority=-1, top_k=7, **fields)
    response = await http.post(f"{path}?beta=true", json=body, headers={"anthropic-beta": "x"})
    assert (response.status_code, response.headers["x-warmslot-replica"]) == (200, "r1")
    [sent] = engine.requests
    assert (sent.salt, sent.priority, sent.sampling.seed, sent.sampling.top_k) == ("s", -1, 4, 7)


@every_dialect
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("error", "status"), [(OverloadedError, 429), (UnavailableError, 503), (EngineError, 500)]
)
async def test_a_failure_before_the_first_token_has_its_status_and_the_dialects_shape(
    http, engine, path, stream, error, status
):
    engine.say([], then=error("No."))
    response = await http.post(path, json=says(path, "Hi", stream=stream))
    assert error_of(path, response) == (status, "No.")
    assert response.headers.get("retry-after") == ("1" if status == 429 else None)


@pytest.mark.parametrize("path", [*NEW, f"{MESSAGES}/count_tokens"])
async def test_the_refusals_of_every_route_have_the_dialects_shape(http, path):
    as_json = {"content-type": "application/json"}
    for status, response in [
        (415, await http.post(path, content=b"{}")),
        (400, await http.post(path, content=b"[", headers=as_json)),
        (413, await http.post(path, content=b" " * (2**25 + 1), headers=as_json)),
        (404, await http.post(path, json=says(path, "Hi", model="other"))),
        (405, await http.put(path)),
        (400, await http.post(path, content=json.dumps(says(path, "\ud800")), headers=as_json)),
    ]:
        assert error_of(path, response)[0] == status


@pytest.mark.parametrize("path", NEW)
async def test_a_stream_that_breaks_ends_in_its_dialects_error(http, engine, observer, path):
    engine.say("Half an", then=UnavailableError("Both failed."))
    events = await post(http, path, says(path, "Hi", stream=True))
    assert text_of(events) == "Half an"
    if path == RESPONSES:
        failed = events.pop()
        assert (failed["type"], failed["response"]["status"]) == ("response.failed", "failed")
    assert (events[-1]["type"], events[-1]["error"]["message"]) == ("error", "Both failed.")
    assert observer.outcomes[0][1] == 500


@pytest.mark.parametrize(
    ("aliases", "listed", "other"), [(("a", "b"), ["a", "b"], 404), (("*", "a"), ["a"], 200)]
)
@every_dialect
async def test_a_model_answers_to_its_aliases(
    engine, model, observer, path, aliases, listed, other
):
    app = create_app(serving(engine, replace(model, aliases=aliases), observer))
    async with client(app) as http:
        assert (await http.post(path, json=says(path, "Hi", model="a"))).json()[
            "model"
        ] == model.name
        assert (await http.post(path, json=says(path, "Hi", model="c"))).status_code == other
        cards = (await http.get("/v1/models")).json()["data"]
    assert [card["id"] for card in cards] == [model.name, *listed]


def client(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1")


KEEP_ALIVES = {CHAT: ": keep-alive\n\n", RESPONSES: "response.in_progress\n", MESSAGES: "ping\n"}


async def stream_with_waits(engine, model, observer, deadlines, path, waits):
    """Hold the engine before each of these deltas, until three more keep-alives have been sent."""
    sent, deadlines.keep_alive_s = [], 0.01

    def count():
        return sum(m.get("body", b"").decode().count(KEEP_ALIVES[path]) for m in sent)

    async def hold():
        before = count()
        while count() < before + 3:
            await asyncio.sleep(0.005)

    class Slow:
        async def generate(self, request):
            deltas = engine.generate(request)
            for at in range(99):
                if at in waits:
                    await hold()
                yield await anext(deltas)

    place = Start({}, "queued-here", 5)
    replicas = Mock(find_place=lambda _: place)
    app = create_app(serving(Slow(), model, observer, replicas, deadlines=deadlines))

    async def watched(scope, receive, send):
        await app(scope, receive, lambda message: sent.append(message) or send(message))

    async with client(watched) as http, asyncio.timeout(30):
        return await http.post(path, json=says(path, "Hi", stream=True))


@every_dialect
async def test_a_silent_stream_is_kept_alive_and_then_goes_on(
    engine, model, observer, deadlines, path
):
    assert deadlines.keep_alive_s <= 15
    engine.start = Start({"device": 8})
    response = await stream_with_waits(engine, model, observer, deadlines, path, {0, 1})
    headers = response.headers
    assert (headers["x-warmslot-replica"], headers["x-warmslot-slot"]) == ("queued-here", "5")
    if path == CHAT:
        chunks = chunks_of(httpx.Response(200, text=response.text.replace(KEEP_ALIVES[CHAT], "")))
        assert "".join(c["choices"][0]["delta"].get("content", "") for c in chunks) == "Hi there."
        return
    events = check_events(path, events_of(response.text))
    assert events[0]["type"] in ("response.created", "message_start")
    assert text_of(events) == "Hi there."
    assert re.search(r'"(cached_tokens|cache_read_input_tokens)": 8', json.dumps(events[-2:]))


@every_dialect
async def test_a_refusal_that_comes_after_a_keep_alive_is_an_error_event(
    engine, model, observer, deadlines, path
):
    engine.say([], then=OverloadedError("Full."))
    response = await stream_with_waits(engine, model, observer, deadlines, path, {0})
    assert response.status_code == 200
    assert '"message":"Full."' in response.text and "rate_limit_error" in response.text
