"""Adds draft trees to a step where they should pay, and commits what was accepted."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from cache.pool import BlockPool
from deployments.engines.interface import EngineStats
from deployments.engines.scheduling.sequence import Sequence
from deployments.engines.scheduling.speculation.drafts import Draft, Drafter
from deployments.engines.scheduling.speculation.suffixes import RecentOutputs, SuffixIndex
from deployments.engines.scheduling.speculation.trees import MoveRows, TreeStore
from deployments.engines.scheduling.step import MAX_DRAFTS, Result, Span, Step
from deployments.engines.state import ReplicaState

_MEMORY = 0.9  # the weight that earlier steps keep in the measured pace
_LOGITS_COST = 1.25  # A draft costs a token of prefill, and its logits.
_MIN_CHANCE = 0.1


@dataclass
class _Notes:
    index: SuffixIndex = field(default_factory=SuffixIndex)
    draft: Draft = field(default_factory=Draft)


class Speculator:
    def __init__(
        self,
        sequences: Mapping[str, Sequence],
        pool: BlockPool,
        state: ReplicaState,
        stats: EngineStats,
        move: MoveRows,
    ) -> None:
        self._sequences, self._pool, self._state, self._stats = sequences, pool, state, stats
        self._block_size = state.hasher.block_size
        self._trees = TreeStore(sequences, pool, self._block_size, move)
        self._recent = RecentOutputs()
        self._notes: dict[str, _Notes] = {}
        self._drafters = {True: Drafter(), False: Drafter()}  # Greedy answers are easier to guess.
        self._planned_at: float | None = None
        self._seconds = self._tokens = 0.0

    def extend(self, step: Step, budget: int, now: float) -> None:
        """Draft for a step that only decodes. One with a prefill has no time to spare."""
        self._planned_at = None
        if not step.spans or any(
            len(s.tokens) > 1 or s.targets or not s.samples for s in step.spans
        ):
            return
        self._planned_at, min_chance = now, self._min_chance(now)
        for span in step.spans:
            draft = self._draft(span, min_chance, min(MAX_DRAFTS, budget // len(step.spans)))
            num_missing = (
                (span.start + len(draft.tokens)) // self._block_size + 1 - len(span.blocks)
            )
            if num_missing > 0:
                # One block stays free for each request, so that drafts never cause a preemption.
                if self._pool.can_allocate(num_missing + len(step.spans)):
                    span.blocks += self._pool.allocate(num_missing)
                else:
                    room = len(span.blocks) * self._block_size - span.start - 1
                    del draft.tokens[room:], draft.parents[room:]
            span.drafts, span.parents = draft.tokens, draft.parents

    def commit(self, outcomes: list[tuple[Span, Result]], now: float) -> None:
        """Call before anything of the step is hashed or saved."""
        if self._planned_at is None:
            return
        trees = [(span.request.id, span.parents, r.leaf) for span, r in outcomes if span.drafts]
        if trees:
            self._trees.commit(*zip(*trees, strict=True))
        for span, result in outcomes:
            draft = self._notes[span.request.id].draft
            self._drafter(span).learn(draft, result.leaf, result.tokens)
            num_accepted = len(result.tokens) - 1
            self._stats.accepted_drafts += num_accepted
            self._stats.rejected_drafts += len(span.drafts) - num_accepted
        self._seconds = self._seconds * _MEMORY + now - self._planned_at
        self._tokens = self._tokens * _MEMORY + sum(len(result.tokens) for _, result in outcomes)

    def forget(self, sequence: Sequence) -> None:
        self._notes.pop(sequence.request.id, None)
        if sequence.num_generated > 2 and sequence.is_caching:
            self._recent.add(sequence.request.salt, sequence.tokens[-sequence.num_generated - 2 :])

    def clear(self) -> None:
        self._recent = RecentOutputs()

    def _min_chance(self, now: float) -> float:
        """A draft pays if its chance of saving a token's time is worth the time that it takes."""
        prefill = self._state.rates.read(now).prefill
        if not (prefill and self._seconds and self._tokens):
            return 0.4
        return max(_MIN_CHANCE, _LOGITS_COST * prefill * self._tokens / self._seconds)

    def _drafter(self, span: Span) -> Drafter:
        return self._drafters[not span.request.sampling.temperature]

    def _draft(self, span: Span, min_chance: float, max_nodes: int) -> Draft:
        request, sequence = span.request, self._sequences[span.request.id]
        notes = self._notes.setdefault(request.id, _Notes())
        notes.index.extend(sequence.tokens[len(notes.index) :])
        context = notes.index.text
        occurrences = notes.index.find(context) + self._recent.find(request.salt, context)
        max_depth = request.max_tokens - sequence.num_generated - 1
        notes.draft = self._drafter(span).draft(occurrences, min_chance, max_nodes, max_depth)
        return notes.draft
