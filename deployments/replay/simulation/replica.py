"""A simulated replica: the real slots, scheduler and tables, and a clock in place of a model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from cache.bookkeeping import Bookkeeping
from cache.chunks import Chunk
from cache.events import Tier
from cache.hashing import BlockHash, BlockHasher
from cache.options import CacheOptions
from cache.profile import Work
from cache.tiers.chunk_table import ChunkTable
from cache.tiers.copying import Copied
from deployments.engines.lifecycle import ActiveRequest, RequestLifecycle
from deployments.engines.scheduling.scheduler import Scheduler
from deployments.engines.scheduling.step import Result, Step
from deployments.engines.scheduling.transfers import Restoring, Save
from deployments.engines.state import ReplicaState
from deployments.protocol import Delta, EngineError, Request
from deployments.replay.simulation.clock import Clock
from deployments.replay.simulation.scenario import Scenario
from router.messages import Load, Proposal

TOKEN = 0  # A trace has no tokens, so this stands for them all.


class SimulatedTiers:
    def __init__(self, scenario: Scenario, chunk_size: int, bookkeeping: Bookkeeping) -> None:
        sizes: dict[Tier, int] = {"ram": scenario.ram_tokens, "disk": scenario.disk_tokens}
        self.tables = {
            tier: ChunkTable(
                tier, tokens // chunk_size, bookkeeping.log, bookkeeping.tier_leases[tier]
            )
            for tier, tokens in sizes.items()
            if tokens >= chunk_size
        }
        self.capacities = {tier: table.capacity for tier, table in self.tables.items()}

    def locate(self, key: BlockHash) -> Tier | None:
        return next((tier for tier, table in self.tables.items() if key in table), None)

    def wants(self, chunk: Chunk) -> bool:
        return self.lacks(chunk.key)

    def lacks(self, key: BlockHash) -> bool:
        return any(key not in table for table in self.tables.values())

    def touch(self, keys: Sequence[BlockHash], until: float) -> None:
        for table in self.tables.values():
            table.touch(keys, until)


@dataclass(slots=True)
class _Run:
    """A step under way. It stands for several, if they would be alike."""

    step: Step
    work: Work
    began: float
    seconds_each: float
    repeats: int


class SimulatedReplica:
    def __init__(
        self,
        name: str,
        scenario: Scenario,
        hasher: BlockHasher,
        options: CacheOptions,
        scheduler: Callable[[ReplicaState], Scheduler],
        clock: Clock,
        peers: dict[str, "SimulatedReplica"],
        on_delta: Callable[[str, Delta], None],
        on_change: Callable[[], None],
    ) -> None:
        """`on_delta` hears each request's first and last delta."""
        bookkeeping, num_blocks = Bookkeeping(), scenario.cache_tokens // hasher.block_size
        self.tiers = SimulatedTiers(scenario, options.chunk_size, bookkeeping)
        self.state = ReplicaState(hasher, options, num_blocks, bookkeeping, self.tiers)
        self.scheduler = scheduler(self.state)
        # vLLM copies KV out of the device only for a request that it is running.
        self._exports = scenario.engine == "torch"
        spill = self.scheduler.transfers.spill if self._exports else lambda chain, until: None
        self._lifecycle = RequestLifecycle(name, self.state, spill)
        self._active: dict[str, ActiveRequest] = {}
        self._on_delta, self._on_change = on_delta, on_change
        self._scenario, self._clock, self._peers = scenario, clock, peers
        self._run: _Run | None = None
        self._profile = scenario.steps

    def load(self) -> Load:
        load = self.scheduler.load()
        return load if self._exports else replace(load, exports=False)

    def holds(self, chunk: Chunk) -> bool:
        is_on_device = self._exports and chunk.key in self.scheduler.pool.by_hash
        return is_on_device or self.tiers.locate(chunk.key) is not None

    def submit(self, request: Request, proposal: Proposal) -> None:
        now = self._clock.now
        self._active[request.id] = active = self._lifecycle.accept(request, proposal, now)
        self.scheduler.add(active.request, now)
        self._wake()

    def _wake(self) -> None:
        """Start a step, or cut a run of steps short to let new work in."""
        if run := self._run:
            needed = max(1, math.ceil((self._clock.now - run.began) / run.seconds_each))
            if needed < run.repeats:
                self._begin(replace(run, repeats=needed))
        else:
            step = self.scheduler.plan(self._clock.now)
            self._start_transfers()
            if step.spans:
                repeats = self._count_repeats(step)
                # Contexts grow during a run, so its middle step stands for all.
                work = Work.of(
                    (s.start + len(s.tokens) * (repeats - 1) // 2, len(s.tokens), s.decodes)
                    for s in step.spans
                )
                seconds = max(self._scenario.step_s, self._profile.step_seconds(work))
                self._begin(_Run(step, work, self._clock.now, seconds, repeats))
        self._on_change()

    def _count_repeats(self, step: Step) -> int:
        """Count the equal steps until some request ends or needs another block.

        A prompt takes a quarter of what it has left at most, so that the router sees it shrink.
        """
        size, repeats = self.state.hasher.block_size, math.inf
        for span in step.spans:
            num_left = len(span.request.prompt) - span.start
            if not span.samples:
                repeats = min(repeats, num_left // len(span.tokens) // 4)
            elif num_left > 0 or not span.decodes:
                return 1
            else:
                room = len(span.blocks) * size - span.start
                repeats = min(repeats, room, span.request.max_tokens + num_left - 1)
        return max(1, int(repeats))

    def _begin(self, run: _Run) -> None:
        self._run = run
        self._clock.at(run.began + run.repeats * run.seconds_each, partial(self._end, run))

    def _end(self, run: _Run) -> None:
        if run is not self._run:
            return
        self._run, spans = None, run.step.spans
        self.state.rates.stepped(run.work, run.seconds_each)
        sampled, nothing = Result([TOKEN] * run.repeats), Result()
        for span in spans:
            if not span.samples:
                span.tokens *= run.repeats
        results = [sampled if span.samples else nothing for span in spans]
        news = self.scheduler.commit(run.step, results, self._clock.now)
        self._start_transfers()
        for request_id, delta in news.items():
            if isinstance(delta, EngineError):
                raise delta
            delta = self._lifecycle.advance(self._active[request_id], delta, self._clock.now)
            if delta.finish_reason:
                del self._active[request_id]
            if delta.start or delta.finish_reason:
                self._on_delta(request_id, delta)
        self._wake()

    def _start_transfers(self) -> None:
        for transfer in self.scheduler.transfers.take():
            if isinstance(transfer, Save):
                for table in self.tiers.tables.values():
                    if table.takes(transfer.chunk):
                        table.add(transfer.chunk, transfer.until)
                self.scheduler.transfers.end_save(transfer)
            else:
                copies = self._copy(transfer)
                end = self._clock.now + sum(copy.seconds for copy in copies)
                self._clock.at(end, partial(self._end_restore, transfer, copies))

    def _copy(self, restoring: Restoring) -> list[Copied]:
        plan, copies = restoring.plan, []
        for chunk, source in plan.chunks:
            if source == "peer" and not self._peers[plan.peer or ""].holds(chunk):
                break
            num_blocks = min(chunk.stop, plan.stop) - max(chunk.start, plan.start)
            rate = self._scenario.copy_rates[source]
            copies.append(Copied(source, num_blocks, self.state.planner.chunk_size / rate))
        return copies

    def _end_restore(self, restoring: Restoring, copies: list[Copied]) -> None:
        self.scheduler.end_restore(restoring, copies, self._clock.now)
        self._start_transfers()
        self._wake()
