"""Tokens that go straight from a replica's link to a client's socket, with no task woken."""

import asyncio
from unittest.mock import Mock

import httpx
import pytest

from deployments.api import transport
from deployments.api.openai.writers import ChatWriter
from deployments.api.routes import create_app
from deployments.ingress.failover import Failover
from deployments.ingress.listener import Listener, bind_port
from deployments.protocol import Delta, OverloadedError, Start
from deployments.rpc import wire
from deployments.rpc.link import Session
from deployments.rpc.remote import RemoteReplica
from tests.deployments.api.scripted import CHAT, HELLO, ask, with_backend
from tests.deployments.ingress.replicas import eventually

TEXT = "One, two, three: Grüße 🦙 and then the END of it, which is some words later."


class Speaker:
    """Both replicas. Once, after `breaks_at` tokens, it breaks the connection or falls silent."""

    def __init__(self, tokens):
        self.tokens, self.sessions, self.requests = tokens, set(), []
        self.num_running, self.breaks_at, self.hangs = 0, None, False

    def chain_of(self, proposal):
        return ()

    async def ping(self):
        pass

    async def generate(self, request, proposal):
        self.num_running += 1
        self.requests.append(request)
        try:
            for at in range(first := len(request.output), len(self.tokens)):
                await asyncio.sleep(0.003)
                if at == self.breaks_at and not first:
                    for session in [s for s in self.sessions if s.generations and not self.hangs]:
                        session.abort()
                    await asyncio.sleep(3600)
                last = "length" if at == len(self.tokens) - 1 else None
                yield Delta([self.tokens[at]], last, Start({}) if at == first else None)
        finally:
            self.num_running -= 1


@pytest.fixture
def speaker(model):
    return Speaker(model.tokenizer.encode(TEXT).ids)


@pytest.fixture
def at_once(monkeypatch):
    monkeypatch.setattr(transport, "send_at_once", spy := Mock(wraps=transport.send_at_once))
    return spy


@pytest.fixture
async def http(new_fleet, controls, services, speaker):
    server, address = await wire.listen("127.0.0.1", lambda: Session(speaker, speaker.sessions))
    remotes = [RemoteReplica(name, None) for name in controls]
    for remote, control in zip(remotes, controls.values(), strict=True):
        await remote._link.connect(address)
        await remote.call("ping")
        control.generate = remote.generate
    fleet, listening = await new_fleet(controls), bind_port("127.0.0.1", 0)
    app = create_app(with_backend(services, engine=Failover(fleet, lambda: None), replicas=fleet))
    listener, url = Listener(app, listening, 60), f"http://127.0.0.1:{listening.getsockname()[1]}"
    async with httpx.AsyncClient(base_url=url, trust_env=False) as client:
        yield client
    listener.stop_accepting()
    listener.task.cancel()
    server.close()
    for remote in remotes:
        remote.close()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("breaks_at", [None, 12])
async def test_each_token_comes_once_also_across_a_failover(
    http, speaker, observer, at_once, stream, breaks_at
):
    speaker.breaks_at = breaks_at
    text, reason, usage = await ask(http, CHAT, stream=stream)
    assert (text, reason, usage["completion_tokens"]) == (TEXT, "length", len(speaker.tokens))
    assert sum(observer.counts) == len(speaker.tokens) - 1
    assert list(speaker.requests[-1].output) == speaker.tokens[: breaks_at or 0]
    assert at_once.called == stream


async def test_a_stop_string_ends_the_answer_and_aborts_it(http, speaker):
    speaker.breaks_at, speaker.hangs = len(speaker.tokens) - 1, True
    text, reason, _ = await ask(http, CHAT, stream=True, stop="END")
    assert (text, reason) == (TEXT.partition("END")[0], "stop")
    await eventually(lambda: not speaker.num_running)


async def test_the_log_counts_every_token_of_a_client_that_left(http, speaker, logged):
    speaker.breaks_at, speaker.hangs = 5, True
    async with http.stream("POST", CHAT, json={"messages": HELLO, "stream": True}) as response:
        async for line in response.aiter_lines():
            if "three" in line:
                break
    await eventually(lambda: not speaker.num_running)
    [line] = logged
    assert (line["outcome"], line["generated_tokens"]) == ("closed", 5)


async def test_a_failure_in_writing_ends_that_reply_and_no_connection(http, speaker, monkeypatch):
    def write(writer, text, scores, write=ChatWriter.events):
        if "three" in text:
            raise OverloadedError("No memory is left.")
        return write(writer, text, scores)

    monkeypatch.setattr(ChatWriter, "events", write)
    response = await http.post(CHAT, json={"messages": HELLO, "stream": True})
    assert "two" in response.text and "No memory is left." in response.text
    await eventually(lambda: not speaker.num_running)
    assert (len(speaker.requests), len(speaker.sessions)) == (1, 2)
