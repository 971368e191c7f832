"""Ingresses find each other and pass news on, over real connections."""

import asyncio

import pytest

from deployments.ingress import gossip
from tests.deployments.ingress.replicas import eventually


class Ingress:
    def __init__(self, everyone):
        self._everyone, self.heard = everyone, []
        self.gossip = gossip.Gossip(self, 3)
        self.task = asyncio.create_task(self.gossip.run("127.0.0.1", self.heard.append))

    async def ask_all(self, method, address):
        return [await each.gossip.meet(address) for each in self._everyone], True


@pytest.fixture
async def three(monkeypatch):
    monkeypatch.setattr(gossip, "_SEARCH_SECONDS", 0.01)
    everyone = []
    starting = [Ingress(everyone) for _ in range(3)]
    await asyncio.sleep(0.02)  # Serve lists none of them yet.
    everyone += starting
    await all_have_met(everyone)
    yield everyone
    for ingress in everyone:
        ingress.task.cancel()


async def all_have_met(everyone):
    await eventually(lambda: all(each.gossip.num_listeners == 2 for each in everyone))


async def test_each_hears_the_others_once_and_in_order_also_after_a_restart(three):
    gone = three.pop()
    gone.task.cancel()
    await eventually(lambda: [each.gossip.num_listeners for each in three] == [1, 1])
    three.append(Ingress(three))
    await all_have_met(three)
    for number in range(30):
        three[number % 3].gossip.tell(number)
    await eventually(lambda: all(len(each.heard) == 20 for each in three))
    for own, ingress in enumerate(three):
        heard = sorted(ingress.heard, key=lambda number: number % 3)
        assert heard == [n for other in range(3) if other != own for n in range(other, 30, 3)]


async def test_a_frozen_ingress_is_hung_up_on_before_its_news_fills_memory(three):
    wires = list(three[0].gossip._outgoing.values())
    for incoming in three[1].gossip._incoming:
        incoming._transport.pause_reading()
    for _ in range(100):
        three[0].gossip.tell(bytes(2**20))
        await asyncio.sleep(0.002)
        assert all(wire.unsent_bytes < 2**25 for wire in wires if wire.is_open)
    assert not all(wire.is_open for wire in wires)
