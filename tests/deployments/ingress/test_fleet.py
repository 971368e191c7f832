"""The fleet, with toy replicas in place of Ray's."""

import asyncio
from contextlib import aclosing
from dataclasses import replace
from unittest.mock import Mock

import pytest

from cache.events import Accepted, Stored
from cache.hashing import BlockHasher
from cache.keys import shorten
from cache.shares import NO_TEAM, Team
from deployments.config import Settings
from deployments.ingress.deployment import _budget
from deployments.ingress.failover import Failover
from deployments.ingress.fleet import Fleet
from deployments.ingress.metrics import FleetMetrics
from deployments.protocol import (
    Delta,
    EngineError,
    OverloadedError,
    Request,
    SilentError,
    Start,
    UnavailableError,
)
from router.messages import Load
from tests.deployments.ingress.replicas import Control, eventually
from tests.toy import letters, make_request


def request(**fields):
    return make_request(BlockHasher(16), letters("ABCD"), 9, **fields)


async def collect(fleet):
    return [t async for d in Failover(fleet, lambda: None).generate(request()) for t in d.tokens]


async def test_health_waits_for_all_replicas_once_even_over_a_restart(new_fleet, controls):
    only_a = {"a": controls["a"]}
    first = await new_fleet(only_a)
    assert not first.is_healthy
    first.set_members(controls)
    await eventually(lambda: first.is_healthy and controls["a"].was_complete)
    first.close()
    assert (await new_fleet(only_a)).is_healthy


async def test_a_new_replica_that_answers_late_does_not_undo_what_another_knew(calls, controls):
    fleet = Fleet(Settings(replicas=3), FleetMetrics(), calls.wake)
    controls["a"].was_complete = True

    async def answer_late(method):
        await eventually(lambda: method != "note_complete" or fleet.is_healthy)

    controls["b"].before_answering = answer_late
    fleet.set_members(dict(reversed(controls.items())))
    await eventually(lambda: len(fleet.ready()) == 2)
    assert fleet.is_healthy
    fleet.close()


async def test_losing_a_replica_takes_no_memory_from_running_requests(new_fleet, controls, calls):
    fleet = await new_fleet(controls | {"c": Control("c", calls)})
    budget = _budget(Settings(), [Mock(fleet=fleet, settings=Settings())])
    memory, further_choices = budget.max_bytes, budget._max_further_choices
    assert (memory(), further_choices()) == (384 * 2**20, 384)
    fleet.set_members(controls)
    assert (memory(), further_choices()) == (384 * 2**20, 256)


async def test_a_stale_prediction_is_repaired_by_listing_only_what_is_wrong(
    new_fleet, controls, calls
):
    control, held = controls["a"], BlockHasher(1).hash(range(6400))
    control.state.log.sources.append(lambda: [Stored("disk", held), Stored("device", held)])
    fleet = await new_fleet({"a": control})
    index, right = fleet.router.replicas["a"], set(shorten(held))
    index.device.remove(held[7:8])
    for tier in index.device, index.ram:
        tier.update([b"invented"])
    calls.queues["a"].put_nowait(Delta([7], "length", Start({}, missed={"stale": 16})))
    await collect(fleet)
    await eventually(lambda: (set(index.device), set(index.ram)) == (right, set()))
    later = [event for update in control.updates[1:] for event in update.events]
    assert (set(index.disk), {event.tier for event in later}) == (right, {"device", "ram"})
    assert sum(len(event.hashes) for event in later) < 300


async def test_serves_own_number_of_replicas_is_the_one_to_wait_for(new_fleet, controls):
    fleet = await new_fleet({"a": controls["a"]})
    fleet.set_wanted(1)
    assert fleet.is_healthy


async def test_with_zero_replicas_wanted_a_request_starts_one(new_fleet, controls, calls):
    fleet = await new_fleet({})
    fleet.set_wanted(0)
    assert fleet.is_healthy
    waiting = asyncio.create_task(collect(fleet))
    await eventually(lambda: calls.num_wakes)
    assert not waiting.done()
    calls.queues["a"].put_nowait(Delta([7], "length", Start({})))
    fleet.set_members({"a": controls["a"]})
    assert await waiting == [7]


async def test_a_replica_that_sends_tokens_is_alive_though_its_polls_time_out(
    new_fleet, controls, calls, caplog
):
    control = controls["a"]
    fleet = await new_fleet({"a": control})
    async with aclosing(fleet.attempt(request(), frozenset())) as deltas:

        async def send_a_token():
            calls.queues["a"].put_nowait(Delta([1]))
            await anext(deltas)

        control.before_failing, control.error = send_a_token, SilentError("it is silent")
        num_polls = control.num_polls
        await eventually(lambda: control.num_polls > num_polls + 3 or not fleet.ready())
        assert (fleet.ready(), caplog.text) == ({"a"}, "")
        control.before_failing = lambda: asyncio.sleep(0)
        await eventually(lambda: not fleet.ready())
    assert "Replica a gets no more requests: it is silent" in caplog.text
    await eventually(lambda: calls.cut)
    control.error = None
    await eventually(fleet.ready)


@pytest.mark.parametrize(
    ("error", "is_killed"),
    [(SilentError("frozen"), True), (EngineError("its engine died"), False), (None, False)],
)
async def test_only_a_frozen_replica_is_killed_and_only_once_serve_has_given_it_up(
    new_fleet, controls, caplog, error, is_killed
):
    fleet = await new_fleet(controls)
    controls["b"].error = error
    await eventually(lambda: not error or fleet.ready() == {"a"})
    assert not controls["b"].is_killed
    fleet.set_members({"a": controls["a"]})
    await eventually(lambda: "b" not in fleet.members)
    assert controls["b"].is_killed == is_killed
    assert caplog.text.count(f"b gets no more requests: {error or 'Serve has stopped it'}") == 1


async def test_a_queued_request_whose_replica_dies_waits_at_a_full_one(new_fleet, controls, calls):
    controls["b"].load = Load(num_waiting=4)
    fleet = await new_fleet(controls)
    calls.queues["a"].put_nowait(UnavailableError())
    calls.queues["b"].put_nowait(Delta([7], "length", Start({})))
    assert await collect(fleet) == [7]
    assert [(name, sent.needs_room) for name, sent in calls.sent] == [("a", True), ("b", False)]


async def test_a_queued_requests_place_is_known_until_it_ends(new_fleet, controls, calls):
    fleet = await new_fleet({"a": controls["a"]})
    waiting = asyncio.create_task(collect(fleet))
    await eventually(lambda: calls.sent)
    assert [(place.replica, place.slot) for place in fleet.placed.values()] == [("a", 0)]
    calls.queues["a"].put_nowait(Delta([7], "length", Start({})))
    await waiting
    assert not fleet.placed


@pytest.mark.parametrize("heard", [None, Load(num_waiting=1), Load(num_running=1)])
async def test_a_turn_does_not_make_way_for_the_one_that_has_just_ended(
    new_fleet, controls, calls, heard
):
    control, fleet = controls["a"], await new_fleet({"a": controls["a"]})
    index, turn = fleet.router.replicas["a"], asyncio.create_task(collect(fleet))
    await eventually(lambda: calls.sent)
    if heard:
        control.load = replace(heard, context_tokens=len(request().prompt))
        control.state.log.emit(Accepted(calls.sent[0][1].id))
        await eventually(lambda: index.load == control.load)
    assert index.num_requests == 1
    updates = asyncio.Event()
    control.before_answering = lambda method: updates.wait()
    await asyncio.sleep(0.01)
    calls.queues["a"].put_nowait(Delta([7], "length", Start({})))
    await turn
    assert (index.num_requests, index.context_tokens) == (0, 0)
    control.load = Load(num_running=2, context_tokens=50)
    updates.set()
    await eventually(lambda: index.load == control.load)
    assert (index.num_requests, index.context_tokens) == (2, 50)


async def test_a_new_request_is_refused_when_every_queue_is_full(new_fleet, controls, calls):
    for control in controls.values():
        control.load = Load(num_waiting=4)
    fleet = await new_fleet(controls)
    assert not fleet.has_room(NO_TEAM)
    with pytest.raises(OverloadedError):
        await collect(fleet)
    assert not calls.sent


async def test_three_attempts_at_a_request_are_one_turn(new_fleet, controls, calls, monkeypatch):
    fleet, seen = await new_fleet(controls), []
    monkeypatch.setattr(
        fleet.router._learner,
        "observe",
        lambda access, *_: seen.append(access.turns),
    )
    calls.queues["a"].put_nowait(OverloadedError())
    for item in Delta([1, 2], start=Start({})), UnavailableError():
        calls.queues["b"].put_nowait(item)
    calls.queues["a"].put_nowait(Delta([3], "length", Start({})))
    assert await collect(fleet) == [1, 2, 3]
    assert (len(calls.sent), seen) == (3, [1])


@pytest.mark.parametrize("marker", [(2, 3), (3, 2)])
async def test_the_router_hears_of_a_tool_call_even_across_a_failover(
    new_fleet, controls, calls, marker
):
    fleet = await new_fleet(controls)
    for item in Delta([1, 2], start=Start({})), UnavailableError():
        calls.queues["a"].put_nowait(item)
    calls.queues["b"].put_nowait(Delta([3], "stop", Start({})))
    async for _ in Failover(fleet, lambda: None).generate(request(call_marker=marker)):
        pass
    assert fleet.router.traffic.has_agents == (marker == (2, 3))


@pytest.mark.parametrize(("team", "expected"), [(NO_TEAM, -1), (Team("t"), 0)])
async def test_a_team_cannot_jump_the_held_requests(new_fleet, controls, team, expected):
    request = Request("r", [1], [], 1, priority=-1, team=team)
    assert (await new_fleet(controls)).decide(request).prompt.priority == expected
