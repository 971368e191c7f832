"""Toy replicas in place of Ray's, as a fleet calls them."""

import asyncio
import time
from contextlib import contextmanager
from types import SimpleNamespace

from deployments.protocol import Delta
from router.messages import Load
from tests.toy import ToyReplica


async def eventually(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.001)


class Control:
    """Stands for a `RemoteReplica`. A test decides what goes wrong with its calls."""

    def __init__(self, name, calls):
        self._name, self._calls, self.last_token = name, calls, 0
        self.state, self.load, self.updates = ToyReplica().state, Load(), []
        self.error = None
        self.before_failing = lambda: asyncio.sleep(0)
        self.before_answering = lambda method: asyncio.sleep(0)
        self.num_polls, self.told_held = 0, None
        self.was_complete = self.is_killed = False

    async def call(self, method, *args, timeout=5):
        self.num_polls += method == "poll"
        await self.before_answering(method)
        if self.error:
            await self.before_failing()
            raise self.error
        if method == "note_complete":
            self.was_complete |= args[0]
            return self.was_complete
        if method == "poll":
            self.told_held = args[2]
            self.updates.append(self.state.update(args[0], self.load, 0, args[1]))
            return self.updates[-1]
        return {"max_context": 99, "engine": "torch", "max_running": 8, "max_batch_tokens": 256}

    @contextmanager
    def generate(self, request, proposal):
        self._calls.sent.append((self._name, request))
        yield SimpleNamespace(get=self._next_delta, unread=[])

    async def _next_delta(self):
        delta, self.last_token = await self._calls.next_delta(self._name), time.monotonic()
        return delta

    def cut_silent(self, seconds):
        self._calls.cut.append(self._name)
        return False

    def close(self):
        pass

    def kill(self):
        self.is_killed = True


class Calls:
    """Each generation sends what the test puts in its replica's queue."""

    def __init__(self):
        self.queues = {name: asyncio.Queue() for name in "ab"}
        self.sent, self.cut, self.num_wakes = [], [], 0

    async def next_delta(self, replica_id):
        if isinstance(item := await self.queues[replica_id].get(), Delta):
            return item
        raise item

    async def wake(self):
        self.num_wakes += 1
