import asyncio
import threading

import pytest

from deployments.engines.torch_engine.adapter_pool import AdapterPool
from deployments.protocol import Adapter, EngineError


class Rig:
    """A pool of adapters that are named by a letter. "x" cannot be loaded."""

    def __init__(self, capacity):
        self.pool, self.loads, self.may_load = (
            AdapterPool(self._load, capacity),
            "",
            threading.Event(),
        )
        self.running = set()
        self.may_load.set()

    def _load(self, adapter):
        assert threading.current_thread() is not threading.main_thread()
        self.may_load.wait(60)
        self.loads += adapter.name
        if adapter.name == "x":
            raise MemoryError
        return adapter.name

    async def _use(self, name):
        async with self.pool.use(Adapter(name, name, 1)):
            self.running.add(asyncio.current_task())
            await asyncio.Future()

    async def ask(self, name):
        """Start a request, which runs until it is ended."""
        task = asyncio.create_task(self._use(name))
        await self.settle()
        return task

    async def end(self, *tasks):
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await self.settle()

    async def settle(self):
        for _ in range(5):
            await asyncio.sleep(0)
            if self.may_load.is_set():
                await asyncio.wrap_future(self.pool._loader.submit(int))


async def test_the_least_recently_used_adapter_goes():
    rig = Rig(2)
    for name in "abacab":
        await rig.end(await rig.ask(name))
    assert rig.loads == "abcb" and rig.pool.loaded == {"a": "a", "b": "b"}


async def test_a_waiting_adapter_drains_one_place_and_the_others_go_on():
    rig = Rig(2)
    a, b, c, later_a, later_b, later_c = [await rig.ask(name) for name in "abcabc"]
    assert rig.running == {a, b, later_b} and rig.pool.num_waiting == 3
    await rig.end(a)
    assert rig.running >= {c, later_c} and later_a not in rig.running
    await rig.end(b, later_b)
    assert later_a in rig.running and rig.loads == "abca" and rig.pool.num_waiting == 0
    await rig.end(c, later_c, later_a)


async def test_a_request_that_leaves_the_queue_holds_up_nobody():
    rig = Rig(1)
    a, b, later_a = [await rig.ask(name) for name in "aba"]
    await rig.end(b)
    assert rig.running == {a, later_a} and rig.loads == "a" and rig.pool.num_waiting == 0
    await rig.end(a, later_a)


async def test_a_load_that_nobody_waits_for_keeps_its_place_until_it_ends():
    rig = Rig(1)
    rig.may_load.clear()
    a, b = [await rig.ask(name) for name in "ab"]
    await rig.end(a)
    assert rig.pool.num_waiting == 1
    rig.may_load.set()
    await rig.settle()
    assert rig.running == {b} and rig.pool.loaded == {"b": "b"}
    await rig.end(b)


async def test_a_failed_load_fails_its_own_requests_and_frees_its_place():
    rig = Rig(1)
    rig.may_load.clear()
    *failing, a = [await rig.ask(name) for name in "xxa"]
    rig.may_load.set()
    for task in failing:
        with pytest.raises(EngineError, match="adapter 'x' failed to load with MemoryError"):
            await task
    await rig.settle()
    assert rig.running == {a} and rig.loads == "xa" and rig.pool.num_waiting == 0
    await rig.end(a)
