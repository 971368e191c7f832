"""Decides what each step computes: one token budget, admission and preemption. No tensors."""

from array import array
from bisect import insort
from collections import abc
from dataclasses import dataclass
from itertools import count
from math import inf
from operator import attrgetter

from cache.hashing import BlockHash, count_held, count_shared
from cache.pool import BlockPool
from cache.shares import NO_TEAM
from cache.tiers.copying import Copied
from deployments.engines.interface import EngineStats
from deployments.engines.scheduling.order import split_queue, virtual_arrival
from deployments.engines.scheduling.sequence import Sequence
from deployments.engines.scheduling.speculation.speculator import Speculator
from deployments.engines.scheduling.speculation.trees import MoveRows
from deployments.engines.scheduling.state_cache import StateCache
from deployments.engines.scheduling.step import Result, Span, Step
from deployments.engines.scheduling.transfers import Restoring, Transfers
from deployments.engines.state import ReplicaState
from deployments.protocol import Delta, EngineError, PrefillReport, Request
from router.messages import Load
from router.misses import Lookup

_rank = attrgetter("rank")
_REESTIMATED = 16  # Further back in the queue, the first estimate of a request's work will do.
_SHARED_SECONDS = 60  # for which steps stay short after two teams have met


@dataclass(frozen=True)
class Limits:
    max_running: int
    max_batch_tokens: int
    static_batching: bool = False
    short_first: bool = True
    speculation: bool = False
    overtakes: bool = True  # False lets a prompt that has begun finish first, as vLLM does.
    state_pages: tuple[int, ...] = ()  # for each of the layout's groups that has state


class Scheduler:
    def __init__(self, state: ReplicaState, limits: Limits, move: MoveRows | None = None) -> None:
        """Speculation needs `move`, which copies rows of the KV, and a model without state."""
        self.pool = BlockPool(state.num_blocks, state.log, state.leases)
        self.states = StateCache(state, limits.state_pages)
        self.transfers = Transfers(self.pool, self.states, state)
        self.waiting: list[Sequence] = []  # both in order of rank
        self.running: list[Sequence] = []
        self.stats = EngineStats()
        self._state = state
        self._block_size = state.hasher.block_size
        self._limits = limits
        self._sequences: dict[str, Sequence] = {}
        self._arrivals = count()
        self._last_team, self._shared_until = NO_TEAM, -inf
        self._speculator = None
        if limits.speculation and move and not state.layout.stateful:
            self._speculator = Speculator(self._sequences, self.pool, state, self.stats, move)

    def add(self, request: Request, now: float) -> None:
        """Queue a request, unless it could never finish and would block the queue."""
        needed = len(request.prompt) + request.max_tokens - 1  # The last token gets no KV.
        capacity = self.pool.num_blocks * self._block_size
        if not request.prompt or needed > capacity:
            raise EngineError(f"a request needs a prompt, and room in a cache of {capacity} tokens")
        if request.id in self._sequences:
            raise EngineError(f"request {request.id} is already here")
        if self._last_team and request.team != self._last_team:
            self._shared_until = now + _SHARED_SECONDS
        self._last_team = request.team
        rank = self._queue_time(request, now), next(self._arrivals)
        tokens, hashes = array("I", request.prompt), list(request.hashes)
        tokens.extend(request.output)
        if request.output:
            self._state.hasher.extend(hashes, tokens, request.salt)
        sequence = Sequence(request, rank, tokens, hashes)
        self._sequences[request.id] = sequence
        insort(self.waiting, sequence, key=_rank)

    def remove(self, request_id: str, now: float) -> None:
        """End a request. Safe while a step runs, because only `plan` hands blocks out again."""
        if sequence := self._sequences.pop(request_id, None):
            (self.running if sequence.blocks else self.waiting).remove(sequence)
            if self._speculator:
                self._speculator.forget(sequence)
            self._release(sequence, now)

    def plan(self, now: float) -> Step:
        step, budget = Step(), self._limits.max_batch_tokens
        if not self._grow(now):
            return step
        # One-token spans go first, so that a long prefill never stalls a stream.
        single = [sequence for sequence in self.running if sequence.num_pending == 1]
        longer = [sequence for sequence in self.running if sequence.num_pending > 1]
        next_up = self.waiting[: self._limits.max_running]
        prompts = (
            sorted(longer + next_up, key=_rank) if self._limits.overtakes else longer + next_up
        )
        if not self._limits.static_batching:
            urgent = [s for s in prompts if s.request.is_urgent and not s.num_generated]
            self._fill(step, urgent, max(budget - len(single), budget // 2), now)
        if step.spans:  # Whatever else is in the step delays their first tokens.
            budget -= sum(len(span.tokens) for span in step.spans)
            single, prompts = [] if step.spans[-1].samples else single, []
        elif now < self._shared_until:  # An urgent prompt may come, and must wait for this step.
            budget = min(budget, max(budget // 2, len(single) + budget // 4, 1))
        budget = self._fill(step, single + prompts, budget, now)
        if self._speculator:
            self._speculator.extend(step, budget, now)
        return step

    def commit(
        self, step: Step, results: list[Result], now: float
    ) -> dict[str, Delta | EngineError]:
        """Record what a step computed, and return what each request's client is to hear."""
        news: dict[str, Delta | EngineError] = {}
        outcomes = []
        for span, result in zip(step.spans, results, strict=True):
            sequence = self._sequences.get(span.request.id)
            if sequence is None or sequence.blocks is not span.blocks:
                continue  # It was aborted while the step ran.
            if result.error is None:
                outcomes.append((span, result))
            else:
                news[span.request.id] = EngineError(result.error)
                self.remove(span.request.id, now)
        if self._speculator:
            self._speculator.commit(outcomes, now)
        for span, result in outcomes:
            sequence = self._sequences[span.request.id]
            end = span.start + len(span.tokens)
            if span.start < sequence.num_ever_computed:
                self.stats.recomputed_tokens += min(end, sequence.num_ever_computed) - span.start
            if span.targets:  # After a preemption, the first rows may be there already.
                num_known = len(sequence.prompt_logprobs) - span.start
                sequence.prompt_logprobs.extend(result.prompt_logprobs[num_known:])
            if not span.samples:
                self._advance(sequence, end, now)
                continue
            news[span.request.id] = delta = self._emit(sequence, result)
            self._advance(sequence, len(sequence.tokens) - 1, now)  # The newest has no KV yet.
            if delta.finish_reason:
                self.remove(span.request.id, now)
        return news

    def end_restore(self, restoring: Restoring, copies: list[Copied], now: float) -> None:
        """Let a sequence go on from as far as its restore came."""
        self.transfers.end_restore(restoring)
        found = self._state.record_copies(copies, now)
        plan = restoring.plan
        if restoring.pages and sum(found.values()) < (plan.stop - plan.start) * self._block_size:
            found = {}  # The state serves only the point at the plan's end.
        if restoring.is_wanted:
            sequence = restoring.sequence
            sequence.num_restoring = 0
            sequence.found = sequence.found or {"device": sequence.num_computed, **found}
            self._advance(sequence, sequence.num_computed + sum(found.values()), now)

    def clear(self) -> None:
        """Empty the cache. Running requests go on, and add nothing to it."""
        self.pool.clear()
        self.states.clear()
        if self._speculator:
            self._speculator.clear()
        for sequence in self.running:
            sequence.is_caching = False

    def load(self) -> Load:
        prompts, prefilling = [], self._prefilling()
        for sequence in self.running:
            num_coming = max(sequence.num_computed, sequence.num_restoring)
            if len(sequence.tokens) - num_coming > 1:
                prompts.append((sequence.request, range(num_coming, len(sequence.tokens))))
        for place, sequence in enumerate(self.waiting):
            if place < _REESTIMATED or not sequence.work:
                coming = self._count_coming(sequence, prefilling)
                cached = self._count_on_device(sequence.hashes, coming)
                sequence.work = range(cached * self._block_size, len(sequence.tokens))
            prompts.append((sequence.request, sequence.work))
        queue, deferred = split_queue(prompts)
        pool, counts = self.pool, (len(self.running), len(self.waiting))
        blocks = pool.num_free, pool.num_cached, pool.num_in_use
        context = sum(len(sequence.tokens) for sequence in self._sequences.values())
        return Load(*counts, queue, *blocks, context_tokens=context, deferred=deferred)

    def _fill(self, step: Step, sequences: list[Sequence], budget: int, now: float) -> int:
        """Add their spans in turn, admitting those that wait, and return what budget is left."""
        static = self._limits.static_batching
        admitting = not (static and self.running)
        for sequence in sequences:
            if not budget and not (static and admitting):
                break
            if not sequence.blocks:
                if not (admitting or (static and sequence.awaited_prefix)):
                    continue
                if self._count_coming(sequence, self._prefilling()):
                    sequence.awaited_prefix = True  # It still belongs to this static batch.
                    continue
                admitting &= self._admit(sequence, now)  # Nobody overtakes one that does not fit.
            is_ready = sequence.blocks and not sequence.num_restoring
            if is_ready and (room := self.states.count_room(sequence, budget)):
                step.spans.append(self._span(sequence, room))
                budget -= len(step.spans[-1].tokens)
        return budget

    def _count_on_device(self, hashes: abc.Sequence[BlockHash], start: int = 0) -> int:
        """Count the leading blocks that a prompt need not compute, taking `start` as given."""
        held = count_held(hashes, self.pool.by_hash, start)
        return max(start, self.states.resume_point(hashes, held))

    def _queue_time(self, request: Request, now: float) -> float:
        seconds = 0.0
        if self._limits.short_first:
            num_on_device = self._count_on_device(request.hashes)
            seconds = self._state.estimate_prefill(request, num_on_device, now)
        return virtual_arrival(request, now, seconds)

    def _grow(self, now: float) -> bool:
        """Give each running sequence room for its newest token, at the cost of the last ones."""
        for sequence in self.running:
            if len(sequence.tokens) <= len(sequence.blocks) * self._block_size:
                continue
            if self.transfers.num_saving and not self.pool.can_allocate(1):
                return False  # A save is about to let go of its blocks.
            while sequence.blocks and not self.pool.can_allocate(1):
                self._preempt(self.running.pop(), now)
            if sequence.blocks:
                sequence.blocks += self.pool.allocate(1)
        return True

    def _preempt(self, sequence: Sequence, now: float) -> None:
        sequence.num_ever_computed = max(sequence.num_ever_computed, sequence.num_computed)
        self._release(sequence, now)
        insort(self.waiting, sequence, key=_rank)
        self.stats.preemptions += 1

    def _release(self, sequence: Sequence, now: float) -> None:
        self.states.release(sequence, now)
        last_point = self._state.planner.floor(sequence.num_computed // self._block_size)
        self.transfers.save_checkpoint(sequence, last_point, now)
        self.pool.release(sequence.blocks, now)
        sequence.blocks, sequence.num_computed = [], 0
        sequence.num_restoring, sequence.is_caching = 0, True
        sequence.awaited_prefix = False

    def _num_reusable(self, sequence: Sequence) -> int:
        """Count the blocks that may come from a cache. The last token is run for its logits."""
        if sequence.is_scoring:
            return len(sequence.prompt_logprobs) // self._block_size
        return (len(sequence.tokens) - 1) // self._block_size

    def _prefilling(self) -> list[Sequence]:
        """Return the running sequences that have whole blocks still to cache."""
        size = self._block_size
        return [s for s in self.running if s.is_caching and s.num_computed // size < len(s.hashes)]

    def _count_coming(self, sequence: Sequence, prefilling: list[Sequence]) -> int:
        """Count the blocks of `sequence` that will be cached once others have run their prompts."""
        coming, limit = 0, self._num_reusable(sequence)
        for other in prefilling:
            shared = min(count_shared(sequence.hashes, other.hashes), limit)
            if shared > other.num_computed // self._block_size:
                coming = max(coming, shared)
        return coming

    def _admit(self, sequence: Sequence, now: float) -> bool:
        """Reserve blocks for the whole prompt, so that only a growing output forces preemption."""
        if len(self.running) >= self._limits.max_running:
            return False
        matched = self.pool.match(sequence.hashes[: self._num_reusable(sequence)])
        cached = matched[: self.states.resume_point(sequence.hashes, len(matched))]
        num_new = -(-len(sequence.tokens) // self._block_size) - len(cached)
        if not self.pool.can_allocate(num_new, keeping=cached):
            return False
        if not self.states.can_admit(sequence, len(cached)):
            return False
        self.states.admit(sequence, len(cached))
        self.pool.acquire(cached)
        sequence.blocks = cached + self.pool.allocate(num_new)
        sequence.num_computed = len(cached) * self._block_size
        wanted = range(len(cached), self._num_reusable(sequence))
        planned = self.transfers.restore(sequence, wanted, now)
        sequence.num_restoring = planned * self._block_size if planned > len(cached) else 0
        if self.states.groups:
            self._choose_points(sequence, len(matched), {len(cached), planned})
        if not sequence.found:
            on_device = self._count_on_device(sequence.hashes, len(cached))
            beyond = range(on_device, len(sequence.hashes))
            available = self._state.count_available(sequence.hashes, beyond)
            sequence.lookup = Lookup(available, planned)
        if not sequence.num_restoring:
            sequence.found = sequence.found or {"device": sequence.num_computed}
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_rank)
        return True

    def _choose_points(self, sequence: Sequence, num_matched: int, resumed: set[int]) -> None:
        """Choose where to keep state. The end of the answer joins these when it is known."""
        request, size, floor = sequence.request, self._block_size, self._state.planner.floor
        last = self._state.layout.last_point(len(request.prompt))
        # Others may branch off where it does. A template may rewrite its last block.
        junction = min(last, max(num_matched, self._state.count_stored(sequence.hashes)))
        marked = {num_tokens // size for _, num_tokens in request.marks if num_tokens}
        points = {junction, last, max(0, len(request.hashes) - 1), *marked}
        sequence.unsaved_points = set(map(floor, points | resumed))
        sequence.points |= points | resumed | sequence.unsaved_points

    def _span(self, sequence: Sequence, budget: int) -> Span:
        start = sequence.num_computed
        tokens = sequence.tokens[start : start + budget].tolist()
        samples = budget >= sequence.num_pending
        span = Span(sequence.request, tokens, start, sequence.blocks, samples)
        if sequence.is_scoring:
            span.targets = sequence.tokens[start + 1 : start + 1 + budget].tolist()
        if self.states.groups and len(tokens) > 1:
            # Others may be waiting for a part of its prompt, and will need the state there.
            for other in self.waiting[: self._limits.max_running]:
                shared = count_shared(sequence.hashes, other.hashes)
                sequence.points.add(min(shared, self._num_reusable(other)))
        self.states.prepare(sequence, span)
        return span

    def _advance(self, sequence: Sequence, num_computed: int, now: float) -> None:
        filled = range(sequence.num_computed // self._block_size, num_computed // self._block_size)
        before, sequence.num_computed = sequence.num_computed, num_computed
        if filled and sequence.is_caching:
            if filled.stop > len(sequence.hashes):
                self._state.hasher.extend(sequence.hashes, sequence.tokens, sequence.request.salt)
            named = range(filled.start, min(filled.stop, len(sequence.hashes)))
            self.pool.publish(sequence.blocks, sequence.hashes, named)
        self.states.advance(sequence, before, now)
        if sequence.is_caching:
            self.transfers.save(sequence, now)

    def _emit(self, sequence: Sequence, result: Result) -> Delta:
        is_first = sequence.num_generated == len(sequence.request.output)
        delta = sequence.append(result.tokens)
        delta.logprobs = result.logprobs[: len(delta.tokens)]
        if is_first:
            scores = sequence.prompt_logprobs if sequence.request.prompt_logprobs else None
            delta.prefill = PrefillReport(sequence.found, sequence.lookup, scores)
        return delta
