"""Full queues, large bodies, deadlines and clients that stop reading."""

import asyncio
import json
from contextlib import aclosing

import httpx
import pytest

from deployments.api.backends import Replicas
from deployments.api.body import MAX_BODY_BYTES
from deployments.api.routes import create_app
from deployments.protocol import OverloadedError
from deployments.proxy import Bounded
from tests.deployments.api.scripted import BODIES, CHAT, COMPLETIONS, choices_of, chunks_of, serving

JSON = {"content-type": "application/json"}


@pytest.mark.parametrize("prompt", ["a", ["a"] * 100])
async def test_full_queues_are_a_429_and_no_fault(http, engine, observer, caplog, prompt):
    engine.say("", then=OverloadedError())
    response = await http.post(COMPLETIONS, json={"prompt": prompt, "stream": True, "priority": -2})
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    assert (observer.outcomes, engine.requests[0].priority) == ([("completions", 429)], -2)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


async def test_a_batch_runs_64_prompts_at_once_and_waits_for_room(http, engine):
    generate, refused, in_flight = engine.generate, set(), []

    async def refuse_once(request):
        if request.prompt[0] % 50 == 1 and request.id not in refused:
            refused.add(request.id)
            raise OverloadedError
        async with aclosing(generate(request)) as deltas:
            async for delta in deltas:
                in_flight.append(engine.running)
                while len(engine.requests) + len(refused) < 64:
                    await asyncio.sleep(0)
                for _ in range(100):  # Time enough for any more to start.
                    await asyncio.sleep(0)
                yield delta

    engine.generate = refuse_once
    choices, usage = await choices_of(http, COMPLETIONS, prompt=[[t] for t in range(200)])
    assert (len(choices), usage["completion_tokens"], len(refused)) == (200, 600, 4)
    assert 60 <= max(in_flight) <= 64


@pytest.mark.parametrize(("declared", "read"), [({"content-length": str(2**30)}, 0), ({}, 33)])
async def test_a_large_body_is_read_no_further_than_needed(http, declared, read):
    pieces = []

    async def body():
        for piece in range(1024):
            pieces.append(piece)
            yield b" " * 2**20

    response = await http.post(CHAT, content=body(), headers=JSON | declared)
    assert (response.status_code, len(pieces)) == (413, read)


@pytest.mark.parametrize(("value", "count"), [(b"[],", 500_000), (b"1,", 2**22 + 1)])
async def test_a_body_of_tiny_values_is_refused_unparsed(http, value, count):
    response = await http.post(CHAT, content=b"[" + value * count, headers=JSON)
    assert response.status_code == 413


@pytest.mark.parametrize("stream", [False, True])
async def test_a_request_ends_at_its_timeout(http, engine, deadlines, stream):
    engine.say("one", then="hang")
    asking = asyncio.create_task(http.post(COMPLETIONS, json={"prompt": [5], "stream": stream}))
    await engine.hung.wait()
    [timeout], now = deadlines._running, asyncio.get_running_loop().time()
    assert timeout.when() <= now + deadlines.request_s
    timeout.reschedule(now)
    response = await asking
    last = chunks_of(response)[-1] if stream else response.json()
    assert (response.status_code, last["error"]["code"]) == (200 if stream else 504, "timeout")
    assert engine.running == 0


async def test_a_drain_cuts_what_outlasts_it(http, engine, deadlines):
    engine.say("one", then="hang")
    asking = asyncio.create_task(http.post(CHAT, json=BODIES[CHAT] | {"stream": True}))
    await engine.hung.wait()
    await deadlines.drain(0.05)
    assert engine.running == 0
    assert chunks_of(await asking)[-1]["error"]["code"] == "shutting_down"


async def never(*_):
    await asyncio.Event().wait()


async def test_a_client_that_stops_reading_is_dropped(app, engine, observer, deadlines):
    deadlines.send_s = 0.01
    engine.say("one two", then="hang")
    inbox = asyncio.Queue()
    body = json.dumps(BODIES[CHAT] | {"stream": True}).encode()
    inbox.put_nowait({"type": "http.request", "body": body})
    scope = {"type": "http", "method": "POST", "path": CHAT, "query_string": b""}
    scope["headers"] = [(b"content-type", b"application/json")]
    await asyncio.wait_for(app(scope, inbox.get, never), 20)
    assert (observer.outcomes, engine.running) == ([("chat", 499)], 0)


@pytest.mark.parametrize("is_uploading", [False, True])
async def test_the_proxy_stops_reading_at_the_limit_and_drops_a_stalled_client(is_uploading):
    heard = []

    async def upload():
        return {"type": "http.request", "body": bytes(MAX_BODY_BYTES // 2), "more_body": True}

    async def proxy(scope, receive, send):
        async def read_all():
            while "http.disconnect" not in heard:
                heard.append((await receive())["type"])

        reading = asyncio.create_task(read_all())
        while len(heard) < 3 * is_uploading:
            await asyncio.sleep(0)
        await asyncio.gather(reading, send({"type": "http.response.start"}))

    await asyncio.wait_for(Bounded(proxy, 0.05)({}, upload if is_uploading else never, never), 20)
    assert heard == ["http.request"] * 3 * is_uploading + ["http.disconnect"]


async def test_a_full_server_refuses_before_it_parses_or_tokenises(engine, model, observer):
    class Full(Replicas):
        def has_room(self, team):
            return False

    app = create_app(serving(engine, model, observer, Full()))
    transport = httpx.ASGITransport(app)
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
        response = await http.post(COMPLETIONS, content=b"not even JSON", headers=JSON)
    assert (response.status_code, observer.outcomes) == (429, [("completions", 429)])
