"""A fleet that holds cold requests back, before two busy replicas whose caches are all warm."""

import asyncio
import time
from unittest.mock import AsyncMock, Mock

import pytest

from cache.hashing import BlockHasher
from cache.profile import Work
from cache.shares import NO_TEAM
from cache.slots import Lease
from deployments.ingress.deployment import Ingress
from deployments.ingress.failover import Failover
from deployments.protocol import Delta, GoneError, OverloadedError, Start, UnavailableError
from router.messages import Load
from tests.deployments.ingress.replicas import Calls, eventually
from tests.toy import letters, make_request

HASHER = BlockHasher(16)


class Answering(Calls):
    """Each generation ends at once, the first with `error` if there is one."""

    error = None

    async def next_delta(self, replica_id):
        if self.error and len(self.sent) == 1:
            raise self.error
        return Delta([7], "length", Start({}))


@pytest.fixture
def calls():
    return Answering()


@pytest.fixture
async def crowded(new_fleet, controls):
    async def start(**changes):
        for control in controls.values():
            control.load = Load(num_running=1)
            control.state.rates.stepped(Work(1000), 1e6)  # However slowly the requests come.
            control.state.slots.take(0, HASHER.hash(letters("W" * 64)), False, 0)
        fleet = await new_fleet(controls, **{"max_hold_s": 3600} | changes)
        fleet.router.traffic.arrived(0, 0, time.monotonic())
        fleet.router.traffic.ended(1000, 1, is_due=True)
        return fleet

    before = asyncio.all_tasks()
    yield start
    for task in asyncio.all_tasks() - before - {asyncio.current_task()}:
        task.cancel()  # A request that is left would wait minutes for a replica.


async def send(fleet, letter="A", **fields):
    """Return a cold request's task, once it is held or has gone."""

    async def collect():
        request = make_request(HASHER, letters(letter * 4), 9, **fields)
        return [t async for d in Failover(fleet, lambda: None).generate(request) for t in d.tokens]

    task = asyncio.create_task(collect())
    await asyncio.sleep(0)
    return task


def make_room(control):
    control.state.slots.release(0, [], 0, Lease(0), 0)


def metric(fleet, name):
    return fleet._metrics.registry.get_sample_value(f"warmslot_{name}")


async def test_a_held_request_goes_where_room_appears_and_its_wait_is_counted_and_logged(
    crowded, controls, calls, logged
):
    fleet = await crowded()
    held = await send(fleet)
    num_polls = controls["b"].num_polls
    await eventually(lambda: controls["b"].num_polls > num_polls + 20)
    assert (metric(fleet, "requests_held"), calls.sent) == (1, [])
    make_room(controls["b"])
    assert await held == await (await send(fleet, "B")) == [7]
    assert [(name, sent.needs_room) for name, sent in calls.sent] == [("b", False), ("b", True)]
    assert (metric(fleet, "requests_held"), metric(fleet, "hold_seconds_count")) == (0, 1)
    waited, at_once = logged
    assert waited["held_s"] == pytest.approx(metric(fleet, "hold_seconds_sum"), abs=1e-4)
    assert waited["held_s"] > at_once["held_s"] == 0
    assert waited["routing_s"] + waited["held_s"] <= waited["total_s"] + 2e-4  # They are rounded.


@pytest.mark.parametrize("is_placed", [False, True], ids=["while held", "just as it is placed"])
async def test_nothing_is_left_of_a_request_whose_client_leaves(crowded, calls, is_placed):
    fleet = await crowded()
    held, replicas = await send(fleet), fleet.router.replicas.values()
    if is_placed:
        fleet.holding.stop()
    assert sum(replica.num_waiting for replica in replicas) == is_placed
    held.cancel()
    await asyncio.wait([held])
    assert held.cancelled()
    assert not (len(fleet.holding) or fleet.holding._waiters or fleet.placed or calls.sent)
    again = make_request(HASHER, letters("AAAA"))
    assert not any(r.num_waiting or r.expects(again.hashes[0]) for r in replicas)
    assert fleet.decide(again).access.turns == 1


async def test_a_held_request_outlives_all_replicas_and_is_not_held_again(crowded, controls):
    fleet = await crowded()
    held = await send(fleet)
    fleet.set_members({})
    await eventually(lambda: not len(fleet.holding))
    assert not held.done()
    fleet.set_members({"b": controls["b"]})
    assert await held == [7]
    assert metric(fleet, "hold_seconds_count") == 1


async def test_the_limit_is_kept_with_no_news_from_any_replica(crowded, controls):
    fleet, silent = await crowded(max_hold_s=0.05), []

    async def hang(method):
        silent.append(method)
        await asyncio.Event().wait()

    for control in controls.values():
        control.before_answering = hang
    await eventually(lambda: len(silent) == 2)
    assert await (await send(fleet)) == [7]
    assert metric(fleet, "hold_seconds_sum") >= 0.05


async def test_a_drain_lets_all_go_before_it_waits_for_them(crowded, calls):
    fleet = await crowded()
    held = [await send(fleet, letter) for letter in "AB"]
    assert len(fleet.holding) == 2

    async def finish(seconds):
        held.append(await send(fleet, "C"))
        assert not len(fleet.holding)
        assert await asyncio.gather(*held) == [[7]] * 3

    await Ingress.drain(
        Mock(_pools={"m": Mock(fleet=fleet)}, _deadlines=Mock(drain=AsyncMock(wraps=finish))), 5
    )
    assert len(calls.sent) == 3


async def test_only_so_many_are_held_and_each_replica_is_told_its_share(crowded, controls):
    fleet, held = await crowded(), []
    for letter in "ABCDEFGH":
        held.append(await send(fleet, letter))
    assert fleet.has_room(NO_TEAM)  # Warm requests still get in.
    with pytest.raises(OverloadedError):
        await (await send(fleet, "I"))
    for control in controls.values():
        control.told_held = None
    await eventually(lambda: all(control.told_held for control in controls.values()))
    assert [control.told_held[1] for control in controls.values()] == [4, 4]
    for task in held:
        task.cancel()
    await asyncio.wait(held)
    assert not len(fleet.holding)


async def test_a_hold_leaves_a_request_most_of_its_timeout(crowded):
    fleet = await crowded(request_timeout_s=0.4)
    assert await asyncio.wait_for(await send(fleet), 30) == [7]
    assert metric(fleet, "hold_seconds_count") == 1


@pytest.mark.parametrize("error", [UnavailableError, GoneError, OverloadedError])
async def test_a_second_attempt_is_not_held_again(crowded, calls, error):
    fleet = await crowded(max_hold_s=0.01)
    calls.error = error()
    assert await (await send(fleet)) == [7]
    assert ([name for name, _ in calls.sent], metric(fleet, "hold_seconds_count")) == (
        ["a", "b"],
        1,
    )


async def test_round_robin_holds_nothing(crowded):
    fleet = await crowded(routing="round-robin")
    task = await send(fleet)
    assert not len(fleet.holding)
    assert await task == [7]
