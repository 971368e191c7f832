"""What one client can make the ingress hold, and whom it can delay."""

import asyncio
import json
import pickle
import threading
import tracemalloc
from collections import Counter
from unittest.mock import Mock

import pytest

from deployments.api import windows
from deployments.api.admission import Budget, Ticket
from deployments.api.chat.grammars import writer
from deployments.api.errors import ApiError
from deployments.api.token_cache import TokenCache
from deployments.protocol import Delta, OverloadedError
from tests.deployments.api.scripted import CHAT, COMPLETIONS, HELLO, ask, chunks_of
from tests.dialects import MESSAGES

MIB = 2**20


async def eventually(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.001)


async def call(app, path, body, send, more_body=False):
    """Make a request as a server would, with a client whose reading the test controls."""
    inbox = asyncio.Queue()
    message = {"type": "http.request", "body": json.dumps(body).encode(), "more_body": more_body}
    inbox.put_nowait(message)
    scope = {"type": "http", "method": "POST", "path": path, "query_string": b""}
    await app(scope | {"headers": [(b"content-type", b"application/json")]}, inbox.get, send)


def test_large_requests_leave_room_for_smaller_ones():
    budget = Budget(lambda: 256 * MIB)
    holds = [Ticket(budget).prompts for _ in range(5)]
    with pytest.raises(ApiError, match="more than 128 MiB"):
        holds[0].add(129 * MIB)
    for hold in holds[:3]:
        hold.add(64 * MIB)
    with pytest.raises(OverloadedError):
        holds[3].add(64 * MIB)
    holds[4].add(30 * MIB)
    for hold in holds:
        hold.close()
    assert budget.num_bytes == 0


@pytest.mark.parametrize("budget", [Budget(max_further_choices=lambda: 32)])
async def test_many_requests_with_many_choices_queue_and_take_turns(http, engine, budget):
    running, most, is_open, order = Counter(), [0], asyncio.Event(), []

    async def generate(request):
        running[request.prompt[0]] += 1
        most[0] = max(most[0], running.total())
        try:
            yield Delta([100], start=engine.start)
            if request.prompt[0] < 16:
                await is_open.wait()
                order.append(request.prompt[0])
            yield Delta([100], "length")
        finally:
            running[request.prompt[0]] -= 1

    engine.generate = generate
    crowd = [asyncio.create_task(ask(http, COMPLETIONS, prompt=[n], n=128)) for n in range(16)]
    await eventually(lambda: running.total() == 16 + 32)
    *_, usage = await ask(http, COMPLETIONS, prompt=[99], n=3)  # It needs no shared place.
    assert usage["completion_tokens"] == 6
    is_open.set()
    assert {usage["completion_tokens"] for *_, usage in await asyncio.gather(*crowd)} == {256}
    assert most[0] <= 17 + 32
    assert max(Counter(order[:1024]).values()) < 128  # None has had all its turns first.
    assert budget.num_bytes == 0


@pytest.mark.parametrize("text", [" " * 2_500_000, "-" * 30_000_000], ids=["spaces", "dashes"])
@pytest.mark.parametrize("path", ["/tokenize", COMPLETIONS, CHAT, "/tokenize?chat"])
async def test_a_huge_text_is_refused_unread(http, monkeypatch, budget, path, text):
    monkeypatch.setattr(TokenCache, "encode", tokenise := Mock())
    is_chat = "chat" in path
    body = {"messages": [{"role": "user", "content": text}]} if is_chat else {"prompt": text}
    response = await http.post(path, json=body)
    assert (response.status_code, tokenise.called, budget.num_bytes) == (400, False, 0)
    assert response.json()["error"]["param"] == ("messages" if is_chat else "prompt")


async def test_long_texts_hold_up_no_short_one_and_end_with_their_clients(
    http, monkeypatch, budget
):
    begun, go_on = [], threading.Event()

    class SlowWindow(windows._Window):
        def __init__(self, *args):
            super().__init__(*args)
            begun.append(self.start)
            go_on.wait()

    monkeypatch.setattr(windows, "_Window", SlowWindow)
    body = {"prompt": "word " * 240_000}
    crowd = [asyncio.create_task(http.post("/tokenize", json=body)) for _ in range(8)]
    try:
        await eventually(lambda: begun)
        assert (await ask(http, CHAT))[0] == "Hi there."
        for asking in crowd:
            asking.cancel()
        await asyncio.wait(crowd)
    finally:
        go_on.set()
    # This queues behind whatever is left of them.
    assert (await http.post("/tokenize", json={"prompt": "a", "pad": " " * 2 * MIB})).is_success
    assert (begun, budget.num_bytes) == ([0], 0)


async def test_slow_grammars_hold_up_no_other_request(http, monkeypatch):
    compiling, go_on, matcher = [], threading.Event(), writer.LLMatcher

    def compile_slowly(*args, **options):
        compiling.append(go_on)
        go_on.wait()
        return matcher(*args, **options)

    monkeypatch.setattr(writer, "LLMatcher", compile_slowly)
    schemas = [{"schema": {"const": f"slow {number}"}} for number in range(8)]
    formats = [{"type": "json_schema", "json_schema": schema} for schema in schemas]
    crowd = [asyncio.create_task(ask(http, CHAT, response_format=each)) for each in formats]
    try:
        await eventually(lambda: compiling)
        assert (await ask(http, CHAT))[0] == "Hi there."
    finally:
        go_on.set()
    assert len(await asyncio.gather(*crowd)) == 8


@pytest.mark.parametrize("max_context", [2048])
@pytest.mark.parametrize("stream", [False, True])
async def test_an_echo_for_many_choices_is_held_once(app, stream):
    sizes = []

    async def send(message):
        sizes.append(len(message.get("body", b"")))

    body = {"prompt": "word " * 1500, "n": 128, "echo": True, "logprobs": 20, "stream": stream}
    tracemalloc.start()
    await call(app, COMPLETIONS, body, send)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sum(sizes) > 10 * MIB
    assert peak < sum(sizes) / 4
    assert max(sizes) <= MIB / 2


@pytest.mark.parametrize("budget", [Budget(lambda: MIB)])
class TestWithLittleMemory:
    SCORED = {"messages": HELLO, "n": 32, "logprobs": True, "top_logprobs": 20}  # noqa: RUF012

    async def test_a_reply_that_is_sure_to_be_too_large_is_refused_unstarted(self, http, engine):
        response = await http.post(CHAT, json=self.SCORED | {"ignore_eos": True})
        assert (response.status_code, engine.requests) == (413, [])

    async def test_a_reply_that_grows_too_large_ends_and_frees_all(self, http, engine, budget):
        engine.say([500] * 200)
        response = await http.post(CHAT, json=self.SCORED)
        assert (response.status_code, response.json()["error"]["code"]) == (413, "too_large")
        assert (engine.running, budget.num_bytes) == (0, 0)

    async def test_the_same_reply_can_be_streamed(self, http, engine):
        engine.say([500] * 200)
        response = await http.post(CHAT, json=self.SCORED | {"stream": True})
        assert len(response.content) > MIB
        assert "error" not in chunks_of(response)[-1]

    async def test_a_stream_that_nobody_reads_is_bounded_too(self, app, engine, budget):
        engine.say([500] * 200, then="hang")
        sent = []

        async def send(message):
            await eventually(lambda: len(engine.requests) == 32 and not engine.running)
            sent.append(message.get("body", b""))

        await call(app, CHAT, self.SCORED | {"stream": True}, send)
        assert b"too_large" in sent[-1]
        assert sum(map(len, sent)) < MIB

    async def test_prompts_and_choices_count_together(self, http, engine):
        for fields in {"prompt": ["word " * 200] * 64}, {"prompt": "a", "n": 128}:
            assert (await http.post(COMPLETIONS, json=fields)).status_code == 413
        assert not engine.requests


def test_a_full_budget_ends_no_running_request_for_an_ordinary_reply():
    limit = [256 * MIB]
    budget = Budget(lambda: limit[0])
    with Ticket(budget) as running:
        limit[0] = 0
        running.reply.add(10_000)
        assert running.reply.size == 10_000


@pytest.mark.parametrize("budget", [Budget(lambda: 4 * MIB)])
async def test_slow_uploads_give_way_when_memory_is_short(app, http, budget, monkeypatch):
    statuses = []

    async def send(message):
        statuses.extend(filter(None, [message.get("status")]))

    sizes = [1900, 1000, 450, 200]
    uploads = []
    for size in sizes:
        body = {"pad": " " * 1024 * size}
        uploads.append(asyncio.create_task(call(app, CHAT, body, send, more_body=True)))
        await eventually(lambda: len(budget.awaiting_client) == len(uploads))
    body = {"messages": HELLO, "pad": " " * 100_000}
    monkeypatch.setattr("deployments.api.admission.SLOW_CLIENT_SECONDS", 3600)
    assert (await http.post(CHAT, json=body)).status_code == 429
    monkeypatch.setattr("deployments.api.admission.SLOW_CLIENT_SECONDS", 0)
    assert (await http.post(CHAT, json=body)).status_code == 200
    await uploads[0]
    assert (statuses, [upload.done() for upload in uploads]) == ([429], [True, False, False, False])
    for upload in uploads[1:]:
        upload.cancel()
    await asyncio.wait(uploads)
    assert budget.num_bytes == 0


ECHO = {"prompt": "word " * 1500, "n": 128, "echo": True, "logprobs": 20}


@pytest.mark.parametrize("max_context", [2048])
async def test_behind_a_proxy_a_large_reply_waits_for_the_queue_to_empty(app):
    queue, num_bytes = [], 0

    async def enqueue(message):  # As Serve's send does, it never waits.
        queue.append(message)

    replying = asyncio.create_task(call(app, COMPLETIONS, ECHO, enqueue))
    while not replying.done() or queue:
        await asyncio.wait([replying], timeout=0.01)
        assert len(queue) <= 6
        taken, queue[:] = list(queue), []  # `taken` lives on, as Serve's last batch does.
        num_bytes += sum(len(m.get("body", b"")) for m in pickle.loads(pickle.dumps(taken)))
    assert num_bytes > 10 * MIB


@pytest.mark.parametrize("max_context", [2048])
async def test_an_error_is_never_written_into_the_middle_of_an_event(app, deadlines, monkeypatch):
    monkeypatch.setattr("deployments.api.transport._WRITE_BYTES", 1024)
    sent = []

    async def send(message):
        if deadlines._running and sent and sent[-1] and not sent[-1].endswith(b"\n\n"):
            next(iter(deadlines._running)).reschedule(0)
            await asyncio.Future()  # The client is slow, and the deadline comes.
        sent.append(message.get("body", b""))

    await call(app, COMPLETIONS, ECHO | {"stream": True}, send)
    assert not any(b'"error"' in body or b"[DONE]" in body for body in sent)


async def test_a_huge_body_with_a_new_grammar_is_not_tokenised_among_the_grammars(
    http, monkeypatch
):
    threads, encode = [], TokenCache.encode
    name = lambda: threading.current_thread().name.partition("_")[0]  # noqa: E731
    monkeypatch.setattr(TokenCache, "encode", lambda *args: threads.append(name()) or encode(*args))
    schema = {"type": "json_schema", "json_schema": {"schema": {"const": "new"}}}
    await ask(http, CHAT, response_format=schema, pad=" " * 2 * MIB)
    assert threads == ["large-work"]


async def test_an_upload_that_stalls_gives_its_memory_back(app, deadlines, budget):
    deadlines.send_s, sent = 0.05, []

    async def send(message):
        sent.append(message)

    await call(app, CHAT, {"pad": " " * MIB}, send, more_body=True)
    assert (sent[0]["status"], budget.num_bytes) == (408, 0)


async def test_a_429_fits_our_own_description(http, engine, app):
    import jsonschema

    engine.say("", then=OverloadedError())
    description = app.openapi()
    for path, methods in description["paths"].items():
        response = await http.post(MESSAGES if MESSAGES in path else CHAT, json={"messages": HELLO})
        assert response.status_code == 429
        for operation in methods.values():
            schema = operation["responses"]["4XX"]["content"]["application/json"]["schema"]
            jsonschema.validate(response.json(), description | schema)
