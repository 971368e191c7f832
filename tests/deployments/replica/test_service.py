"""A replica's calls, over a real link."""

import asyncio
import pickle
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from deployments.config import Settings
from deployments.protocol import UnavailableError
from deployments.replica import service
from deployments.replica.service import ReplicaService
from deployments.rpc.link import Link
from router.index import ReplicaIndex
from router.messages import Load, Proposal
from tests.toy import ToyReplica, make_request


async def test_autoscaling_counts_what_each_ingress_holds_until_it_falls_silent(monkeypatch):
    clock, core = SimpleNamespace(), Mock(poll=AsyncMock())
    monkeypatch.setattr(service, "time", clock)
    core.load.return_value = Load(num_running=2, num_waiting=1)
    replica = ReplicaService("r", Settings(), core)

    async def count_after(now, held):
        clock.monotonic = lambda: now
        await replica.poll(None, None, held)
        return replica.count_requests()

    assert await count_after(0, ("first", 4.5)) == 7.5
    assert await count_after(1, ("second", 10)) == 17.5
    assert await count_after(2, ("first", 1)) == 14
    assert await count_after(60, ("first", 1)) == 4


async def test_a_replica_that_leaves_finishes_its_answers_before_it_hangs_up(start):
    core, link = start(), Link("r")
    replica = ReplicaService("r", Settings(), core)
    await link.connect(await replica.listen("127.0.0.1"))
    _, deltas = link.open(make_request(core.state.hasher, [5, 6], 200), Proposal())
    tokens = (await deltas.get()).tokens
    await replica.drain()
    while len(tokens) < 200:
        tokens += (await deltas.get()).tokens
    with pytest.raises(UnavailableError):
        await asyncio.wait_for(link.call("describe"), 30)


def test_a_turn_sends_a_router_only_what_is_new_in_it():
    replica = ToyReplica(num_blocks=6290, ram_chunks=400, max_batch_tokens=10**6)
    replica._compute = lambda span: SimpleNamespace(tokens=[1], error=None, logprobs=[])
    index = ReplicaIndex("r")

    def count_news():
        update = replica.state.update(index.seq, replica.scheduler.load(), 0)
        index.apply(update, 0)
        return len(pickle.dumps(update))

    def count_turn(num_tokens):
        replica.add(range(num_tokens))
        accepted = count_news()
        replica.step()
        return accepted + count_news()

    replica.copies_at_once = False
    assert 12 * 6250 > count_turn(100_000) > 8 * 6250
    assert count_turn(100_500) < 4000
    assert index.match(replica.hasher.hash(range(100_500)), 100_500).confirmed == 6281
