"""Calls and streams over real connections on loopback."""

import asyncio
import pickle
from array import array
from dataclasses import replace

import pytest

from cache.hashing import BlockHasher
from deployments.protocol import (
    Delta,
    EngineError,
    GoneError,
    OverloadedError,
    Request,
    SilentError,
    Start,
    UnavailableError,
)
from deployments.rpc import wire
from deployments.rpc.link import Link, Session
from deployments.rpc.remote import RemoteReplica
from tests.deployments.ingress.replicas import eventually


class Counting:
    """Counts from its prompt's first token, and waits for ever at 0."""

    def __init__(self):
        self.running, self.requests, self.sessions, self.num_bytes = set(), [], set(), 0

    async def generate(self, request, proposal):
        self.running.add(request.id)
        self.requests.append(request)
        try:
            for count in range(request.max_tokens):
                last = "length" if count == request.max_tokens - 1 else None
                yield Delta([request.prompt[0] + count], last, None if count else Start({}))
                await asyncio.sleep(0 if request.prompt[0] else 3600)
        finally:
            await asyncio.sleep(0)
            self.running.remove(request.id)

    def chain_of(self, proposal):
        return BlockHasher(16).hash([*range(1, 5000), *range(500)])

    async def echo(self, value):
        if isinstance(value, BaseException):
            raise value
        return value

    async def hang(self):
        self.running.add("hang")
        try:
            await asyncio.sleep(3600)
        finally:
            self.running.remove("hang")


@pytest.fixture
async def served():
    class Counted(Session):
        def data_received(self, data):
            served.num_bytes += len(data)
            super().data_received(data)

    served = Counting()
    server, served.address = await wire.listen(
        "localhost", lambda: Counted(served, served.sessions)
    )
    yield served
    server.close()


@pytest.fixture
async def remote(served):
    remote = RemoteReplica("r", None)
    remote._ask_address = lambda: served.echo(served.address)
    assert await remote.call("echo", 1) == 1
    yield remote
    remote.close()


def counting_from(first, count=40):
    return Request(f"from {first}", array("I", [first]), [], count)


async def read(remote, request):
    tokens = []
    with remote.generate(request, None) as deltas:
        while not (delta := await deltas.get()).finish_reason:
            tokens += delta.tokens
    return tokens + delta.tokens


async def test_many_streams_and_a_large_call_each_arrive_whole(remote):
    large, firsts = bytes(range(256)) * 40_000, range(1, 5000, 50)
    streams = (read(remote, counting_from(first)) for first in firsts)
    echoed, *answers = await asyncio.gather(remote.call("echo", large), *streams)
    assert (echoed, answers) == (large, [list(range(first, first + 40)) for first in firsts])
    assert not (remote._link.streams or remote._link._calls)


async def test_leaving_a_stream_or_a_call_cancels_only_that(remote, served):
    with remote.generate(counting_from(0), None):
        pass  # before the replica has begun it
    with remote.generate(replace(counting_from(0), id="stays"), None):
        with remote.generate(counting_from(0), None) as deltas:
            await deltas.get()
        with pytest.raises(SilentError):
            await remote.call("hang", timeout=0.05)
        await eventually(lambda: served.running == {"stays"})
    await eventually(lambda: not served.running)


async def test_an_engines_error_keeps_its_kind_and_another_does_not_leak_its_text(remote, caplog):
    with pytest.raises(OverloadedError, match="full"):
        await remote.call("echo", OverloadedError("full"))
    with pytest.raises(EngineError, match=r"failed with KeyError$"):
        await remote.call("echo", KeyError("secret"))
    with pytest.raises(EngineError, match="without finishing"):
        await read(remote, counting_from(1, count=0))
    with pytest.raises(UnavailableError, match="gave the call up"):
        await remote.call("echo", asyncio.CancelledError())
    assert await remote.call("echo", 2) == 2


@pytest.mark.parametrize("who", ["ingress", "replica"])
async def test_a_lost_connection_ends_all_at_both_ends_and_a_call_mends_it(remote, served, who):
    waiting = [read(remote, counting_from(0)), remote.call("hang")]
    waiting = asyncio.gather(*waiting, return_exceptions=True)
    await eventually(lambda: len(served.running) == 2)
    assert remote.cut_silent(3600)
    remote.cut_silent(0) if who == "ingress" else next(iter(served.sessions)).abort()
    assert [type(error) for error in await waiting] == [UnavailableError] * 2
    await eventually(lambda: not (served.running or served.sessions))
    with pytest.raises(GoneError):
        await read(remote, counting_from(1))
    assert (await remote.call("echo", 3), await read(remote, counting_from(1, 2))) == (3, [1, 2])


async def test_choices_share_their_prompt(remote, served):
    def choices(first):
        prompt = array("I", range(first, first + 10_000))
        leader = Request("0", prompt, BlockHasher(16).hash(prompt), 1)
        return [leader, *(replace(leader, id=str(n), follows="r") for n in range(1, 20))]

    sent = [*choices(1), *choices(2)]
    sent.insert(10, sent.pop(20))  # Another request comes between them.
    for request in sent:
        await read(remote, request)
    assert served.requests == sent
    assert served.num_bytes < 5 * 60_000


async def test_nothing_is_unpickled_from_anyone_without_the_password(served, monkeypatch):
    loaded, address = [], served.address
    monkeypatch.setattr(pickle, "loads", loaded.append)
    monkeypatch.setattr(wire, "_GREETING_SECONDS", 0.05)
    for greeting in b"", b"short", bytes(32), address.own_password:
        reader, writer = await asyncio.open_connection(address.host, address.port)
        writer.write(greeting and greeting + (1).to_bytes(4) + b".")
        assert await asyncio.gather(reader.read(), return_exceptions=True) != [address.own_password]
        writer.close()
    with pytest.raises(ConnectionRefusedError):  # as when another process has taken the port
        await Link("r").connect(replace(address, own_password=bytes(32)))
    assert not loaded
    assert "password" not in repr(address)


async def test_an_ingress_that_has_fallen_behind_gets_each_streams_tokens_together(remote, served):
    tapped, transport = [], remote._link._transport
    with remote.generate(counting_from(0), None) as deltas:
        await deltas.get()
        [number], [session] = remote._link.streams, served.sessions
        deltas.tap = lambda tokens: tapped.append(list(tokens))
        transport.pause_reading()
        for token in range(5):
            session.send((number, Delta([token])))
            await asyncio.sleep(0.001)
        transport.resume_reading()
        await deltas.get()
    assert tapped == [[0, 1, 2, 3, 4]]
