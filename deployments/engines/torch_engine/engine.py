"""The step loop, on a thread of its own."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from prometheus_client.core import GaugeMetricFamily, Metric

from cache.chunks import Chunk
from cache.hashing import BlockHash
from cache.tiers.store import ChunkStore
from deployments.engines.scheduling.scheduler import Limits, Scheduler
from deployments.engines.scheduling.step import Result, Step
from deployments.engines.state import ReplicaState
from deployments.engines.torch_engine.adapter_pool import AdapterPool
from deployments.engines.torch_engine.copier import Copier
from deployments.engines.torch_engine.runner import ModelRunner
from deployments.engines.torch_engine.sampling.processors import (
    LogitsProcessor,
    ProcessorFactory,
    built_in,
)
from deployments.protocol import Adapter, Delta, EngineError, Request, UnavailableError
from deployments.rpc.mailbox import Mailbox
from router.messages import Load

logger = logging.getLogger(__name__)


def _no_adapter(adapter: Adapter) -> None:
    raise ValueError(f"adapter {adapter.name!r}: the engine has no adapters")


class TorchEngine:
    """Create it on the event loop that will read its streams."""

    def __init__(
        self,
        runner: ModelRunner,
        state: ReplicaState,
        store: ChunkStore,
        limits: Limits,
        num_threads: int = 1,
        grammars: ProcessorFactory = lambda request: None,
        custom: Sequence[ProcessorFactory] = (),
        stall_seconds: float = math.inf,
        adapters: AdapterPool[Any] | None = None,
    ) -> None:
        num_blocks, block_size = state.num_blocks, state.hasher.block_size
        runner.allocate(num_blocks, block_size, limits.state_pages)
        self.max_context = min(runner.architecture.max_context, num_blocks * block_size)
        self.max_running, self.max_batch_tokens = limits.max_running, limits.max_batch_tokens
        self.scheduler = Scheduler(state, limits, runner.kv.move)
        self.stats = self.scheduler.stats
        self._runner = runner
        self._adapters = adapters or AdapterPool(_no_adapter, 1)
        self._factories = [*custom, grammars]  # The grammar has the last word.
        self._has_custom = bool(custom)
        self._compilers = ThreadPoolExecutor(2, "grammars")  # Slow grammars delay only each other.
        self._rates, self._layout = state.rates, state.layout
        self._changed = threading.Condition(state.lock)
        self.copier = Copier(runner.cache, store, self.scheduler, self._changed)
        self._mailboxes: dict[str, Mailbox] = {}
        self._loop = asyncio.get_running_loop()
        self._closed = False
        self._stall_seconds, self._step_began = stall_seconds, math.inf
        self._thread = threading.Thread(
            target=self._run, args=(num_threads,), name="step-loop", daemon=True
        )
        self._thread.start()

    @property
    def num_waiting(self) -> int:
        return len(self.scheduler.waiting) + self._adapters.num_waiting

    async def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        if request.sampling.grammar is not None:
            make = partial(self._make_processors, request)
            processors = await self._loop.run_in_executor(self._compilers, make)
        elif self._has_custom or request.output:  # These can be slow too, though far less so.
            processors = await asyncio.to_thread(self._make_processors, request)
        else:
            processors = built_in(request)
        async with self._adapters.use(request.adapter):
            with self._changed:
                if self._closed:
                    raise UnavailableError("the engine has stopped")
                self.scheduler.add(request, time.monotonic())
                self._runner.processors[request.id] = processors
                self._changed.notify()
            mailbox = self._mailboxes[request.id] = Mailbox()
            try:
                while True:
                    delta = await mailbox.get()
                    yield delta
                    if delta.finish_reason:
                        return
            finally:
                del self._mailboxes[request.id], self._runner.processors[request.id]
                with self._changed:
                    self.scheduler.remove(request.id, time.monotonic())
                    self._changed.notify()

    def load(self) -> Load:
        with self._changed:
            load = self.scheduler.load()
        num_waiting = load.num_waiting + self._adapters.num_waiting
        return replace(load, num_waiting=num_waiting, adapters=frozenset(self._adapters.loaded))

    def own_metrics(self) -> list[Metric]:
        if not self._layout.stateful:
            return []
        meaning = "Memory of the windowed or recurrent layers on the device, by its use."
        gauge = GaugeMetricFamily("warmslot_kv_state_bytes", meaning, labels=["kind", "state"])
        with self._changed:
            for number, group in self.scheduler.states.groups.items():
                pool, spec = group.pool, self._layout.groups[number]
                counts = {
                    "free": pool.num_free,
                    "cached": pool.num_cached,
                    "in_use": pool.num_in_use,
                }
                for name, count in counts.items():
                    gauge.add_metric([spec.kind, name], count * spec.page_bytes)
        return [gauge]

    def spill(self, chain: Sequence[BlockHash], until: float) -> None:
        with self._changed:
            self.scheduler.transfers.spill(chain, until)

    async def export(self, chunk: Chunk) -> bytes | None:
        return await asyncio.to_thread(self.copier.export, chunk)

    async def clear(self) -> None:
        with self._changed:
            self.scheduler.clear()
            self.copier.start_pending()
        await asyncio.to_thread(self.copier.flush)  # Or a late save would refill a tier.

    async def check_health(self) -> None:
        if self._closed:
            raise EngineError("the step loop has stopped")
        if time.monotonic() - self._step_began > self._stall_seconds:
            raise EngineError(f"a step has hung for over {self._stall_seconds:g} s")

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join(timeout=10)  # It may hang.
        self.copier.close()
        self._compilers.shutdown(wait=False, cancel_futures=True)

    def _make_processors(self, request: Request) -> list[LogitsProcessor]:
        if self._has_custom:  # They have been promised a list.
            request = replace(request, prompt=list(request.prompt))
        made = [factory(request) for factory in self._factories]
        processors = built_in(request) + [processor for processor in made if processor is not None]
        for token in request.output:
            for processor in processors:
                processor.advance(token)
        return processors

    def _run(self, num_threads: int) -> None:
        torch.set_num_threads(num_threads)
        try:
            while step := self._next_step():
                self._step_began = began = time.monotonic()
                results = self._compute(step)
                self._step_began = math.inf
                with self._changed:
                    now = time.monotonic()
                    self._rates.stepped(step.work, now - began)
                    news = self.scheduler.commit(step, results, now)
                    self.copier.start_pending()
                if news:
                    self._loop.call_soon_threadsafe(self._deliver, news)
        finally:
            self._closed = True
            if not self._loop.is_closed():
                self._loop.call_soon_threadsafe(self._fail_all)

    def _next_step(self) -> Step | None:
        with self._changed:
            while not self._closed:
                step = self.scheduler.plan(time.monotonic())
                self.copier.start_pending()
                if step.spans:
                    # Under the lock, since a request that leaves lets its adapter be evicted.
                    self._runner.adapters = self._adapters.loaded
                    return step
                self._changed.wait()
        return None

    def _compute(self, step: Step) -> list[Result]:
        """Run a step. If it fails, run its spans singly, so that only the culprit suffers."""
        try:
            return self._runner.run(step)
        except Exception as error:
            if len(step.spans) > 1:
                return [self._compute(Step([span]))[0] for span in step.spans]
            logger.exception("Request %s failed in the engine", step.spans[0].request.id)
            return [Result(error=f"the engine failed with {type(error).__name__}")]

    def _deliver(self, news: dict[str, Delta | EngineError]) -> None:
        for request_id, item in news.items():
            if mailbox := self._mailboxes.get(request_id):
                mailbox.put(item)

    def _fail_all(self) -> None:
        self._adapters.close()
        self._deliver(dict.fromkeys(self._mailboxes, UnavailableError("the engine has stopped")))
