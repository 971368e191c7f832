import asyncio
import random
from contextlib import aclosing

import pytest

from deployments.protocol import Delta, EngineError, Request, Start, UnavailableError
from deployments.rpc.relay import MIN_STREAMS, Inbox, Outboxes, Relay

LENGTH = 40


class Wire:
    """A replica that counts to `LENGTH`, behind a transport with random delays."""

    def __init__(self, seed=None, breaks=None):
        self.outboxes, self.running = Outboxes(), set()
        self.messages = {"generate": 0, "relay": 0}
        self.seed, self.random, self.breaks = seed, random.Random(seed), breaks

    async def count(self, request):
        self.running.add(request.id)
        try:
            for token in range(LENGTH):
                for _ in range(5):
                    await asyncio.sleep(0)
                last = "length" if token == LENGTH - 1 else None
                yield Delta([token], last, None if token else Start({}))
        finally:
            self.running.remove(request.id)

    async def stream(self, replica_id, method, *args):
        if method == "relay":
            source = self.outboxes.drain(*args)
        else:
            source = self.outboxes.divert(self.count(args[0]), args[0].id, args[2])
        async with aclosing(source):
            async for message in source:
                self.messages[method] += 1
                if method == self.breaks and self.messages[method] > 2:
                    raise UnavailableError("gone")
                for _ in range(0 if self.seed is None else self.random.randrange(30)):
                    await asyncio.sleep(0)
                yield message


def ask(relay, number):
    return relay.generate(Request(str(number), [1], [], LENGTH), None)


def answers(wire, streams):
    async def read(deltas):
        return [delta async for delta in deltas]

    async def run():
        relay = Relay(wire, "replica")
        return await asyncio.gather(*(read(ask(relay, n)) for n in range(streams)))

    return asyncio.run(run())


@pytest.mark.parametrize("breaks", [None, "relay"])
@pytest.mark.parametrize("seed", range(10))
def test_every_token_arrives_once_and_in_order(seed, breaks):
    for deltas in answers(Wire(seed, breaks), 8):
        assert [token for delta in deltas for token in delta.tokens] == list(range(LENGTH))
        assert deltas[0].start
        assert deltas[-1].finish_reason == "length"


def test_many_streams_share_a_message_and_no_token_waits():
    wire = Wire()
    assert all(len(deltas) == LENGTH for deltas in answers(wire, 16))
    assert wire.messages == {"generate": 2 * 16, "relay": LENGTH - 2}


def test_a_few_streams_need_no_relay():
    wire = Wire()
    answers(wire, MIN_STREAMS - 1)
    assert wire.messages["relay"] == 0


def test_a_failure_of_the_own_stream_reaches_the_reader():
    with pytest.raises(EngineError, match="gone"):
        answers(Wire(breaks="generate"), 8)


def test_a_preview_that_overtakes_the_first_delta_waits_for_it():
    inbox = Inbox()
    inbox.preview(1, [8])
    inbox.receive(Delta([7], start=Start({})))
    assert asyncio.run(inbox.mailbox.get()) == Delta([7, 8], start=Start({}))


def test_closing_the_streams_aborts_the_requests_and_ends_the_relay():
    async def run():
        wire = Wire()
        relay = Relay(wire, "replica")
        streams = [ask(relay, n) for n in range(8)]
        await asyncio.gather(*map(anext, streams))
        assert len(wire.running) == 8
        for stream in streams:
            await stream.aclose()
        for _ in range(5):
            await asyncio.sleep(0)
        assert not wire.running
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(run())
