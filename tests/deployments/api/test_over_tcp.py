"""What needs a real server: clients that leave, and the `openai` client."""

import asyncio
import json
import socket

import openai
import pytest
import uvicorn
from openai.lib.streaming.chat import ChatCompletionStreamState

from deployments.protocol import EngineError
from tests.deployments.api.scripted import CALL, CHAT, HELLO, WEATHER


@pytest.fixture
async def port(app):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        while not (server.started or serving.done()):
            await asyncio.sleep(0.01)
        yield listener.getsockname()[1]
        server.should_exit = True
        await serving


@pytest.fixture
async def client(port):
    async with openai.AsyncOpenAI(
        base_url=f"http://127.0.0.1:{port}/v1",
        api_key="none",
        max_retries=0,
        _strict_response_validation=True,
        http_client=openai.DefaultAsyncHttpxClient(trust_env=False),
    ) as client:
        yield client


async def post(port, body, missing=0):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"POST {CHAT} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    writer.write(f"{head}content-length: {len(body) + missing}\r\n\r\n{body}".encode())
    await writer.drain()
    return reader, writer


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("said", ["", "one two"])
async def test_a_client_that_leaves_stops_its_generation(port, engine, observer, stream, said):
    engine.say(said, then="hang")
    async with asyncio.timeout(20):
        reader, writer = await post(port, json.dumps({"messages": HELLO, "stream": stream}))
        await engine.started.wait()
        if stream and said:
            await reader.readuntil(b" two")
        assert not engine.closed.is_set()
        writer.close()
        await observer.done.wait()
    assert engine.closed.is_set()
    assert observer.outcomes == [("chat", 499)]


async def test_a_client_that_leaves_mid_body_starts_nothing(port, engine, observer):
    _, writer = await post(port, "{", missing=10)
    writer.close()
    await asyncio.wait_for(observer.done.wait(), 20)
    assert (observer.outcomes, engine.requests) == ([("chat", 499)], [])


async def test_the_openai_client_reads_every_route(client, observer):
    [card] = (await client.models.list()).data
    assert await client.models.retrieve(card.id) == card
    chat = await client.chat.completions.create(model=card.id, messages=HELLO)
    assert chat.choices[0].message.content == "Hi there."
    assert chat.usage.prompt_tokens_details.cached_tokens == 0
    async with client.chat.completions.stream(
        model=card.id, messages=HELLO, stream_options={"include_usage": True}
    ) as stream:
        streamed = await stream.get_final_completion()
    assert (streamed.choices[0].message.content, streamed.usage) == ("Hi there.", chat.usage)
    whole = await client.completions.create(model=card.id, prompt=["a", "b"], n=2, logprobs=2)
    assert [choice.logprobs.tokens for choice in whole.choices] == [["Hi", " there", "."]] * 4
    # The client's own type has no form for a completion that is not finished yet.
    lenient = client.copy(_extra_kwargs={"_strict_response_validation": False})
    chunks = await lenient.completions.create(model=card.id, prompt=[1, 2], stream=True)
    assert [chunk.choices[0].text async for chunk in chunks] == ["Hi", " there", ".", ""]
    with pytest.raises(openai.BadRequestError) as refusal:
        await client.completions.create(model=card.id, prompt="a", n=0)
    assert refusal.value.param == "n"
    assert [status for _, status in observer.outcomes[:3]] == [200] * 3


@pytest.mark.parametrize("max_context", [2048])
async def test_the_openai_client_gathers_calls_and_logprobs_of_each_choice(client, engine):
    engine.say(CALL)
    fields = {"model": "org/smol", "messages": HELLO, "tools": [WEATHER], "n": 2}
    fields |= {"logprobs": True, "top_logprobs": 2}
    whole = await client.chat.completions.create(**fields)
    state = ChatCompletionStreamState()
    async for chunk in await client.chat.completions.create(**fields, stream=True):
        state.handle_chunk(chunk)
    for choice in (*whole.choices, *state.get_final_completion().choices):
        [call] = choice.message.tool_calls
        assert (call.function.name, choice.finish_reason) == ("weather", "tool_calls")
        assert json.loads(call.function.arguments) == {"city": "Oslo"}
        assert len(choice.logprobs.content) == len(engine.tokens)


async def test_a_client_that_leaves_stops_every_choice(port, engine, observer):
    engine.say("one two", then="hang")
    async with asyncio.timeout(20):
        reader, writer = await post(port, json.dumps({"messages": HELLO, "stream": True, "n": 3}))
        for _ in range(3):
            await reader.readuntil(b" two")
        writer.close()
        await observer.done.wait()
    assert (len(engine.requests), engine.running) == (3, 0)


async def test_the_openai_client_raises_on_a_broken_stream(client, engine):
    engine.say("one two", then=EngineError("replica died"))
    chunks = await client.chat.completions.create(model="org/smol", messages=HELLO, stream=True)
    with pytest.raises(openai.APIError, match="replica died"):
        async for _ in chunks:
            pass
