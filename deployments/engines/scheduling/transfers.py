"""Copies into and out of the pool, and the blocks that they keep in use until they end."""

from collections import abc
from dataclasses import dataclass

from cache.chunks import Chunk, Restore
from cache.hashing import BlockHash
from cache.pool import BlockPool
from deployments.engines.scheduling.sequence import Sequence
from deployments.engines.scheduling.state_cache import Page, StateCache
from deployments.engines.state import ReplicaState


@dataclass(eq=False, slots=True)
class Save:
    chunk: Chunk
    blocks: list[int]
    until: float
    held: list[int]  # the blocks that it keeps in use
    pages: abc.Sequence[Page]  # of the checkpoint that the chunk is a part of


@dataclass(eq=False, slots=True)
class Restoring:
    plan: Restore
    sequence: Sequence
    blocks: list[int]  # the sequence's block table when the plan was made
    pages: list[Page]  # of the checkpoint at the plan's end

    @property
    def is_wanted(self) -> bool:
        """Say whether the sequence still waits for this, and was not aborted or preempted."""
        return self.sequence.blocks is self.blocks


class Transfers:
    """Whoever takes a transfer from `pending` reports its end, even if it failed."""

    def __init__(self, pool: BlockPool, states: StateCache, state: ReplicaState) -> None:
        self.pending: list[Save | Restoring] = []
        self.num_saving = 0
        self._pool, self._states = pool, states
        self._state = state

    def take(self) -> list[Save | Restoring]:
        pending, self.pending = self.pending, []
        return pending

    def save(self, sequence: Sequence, now: float) -> None:
        """Save the chunks and checkpoints that a sequence has completed since the last call."""
        if not self._state.tiers.capacities:
            return
        planner = self._state.planner
        if not sequence.num_saved:  # Earlier turns have saved most of a long prompt.
            keys = planner.keys(sequence.hashes)
            lacking = (n for n, key in enumerate(keys) if self._state.tiers.lacks(key))
            sequence.num_saved = next(lacking, len(keys)) * planner.chunk_size
        chunks = planner.saves(sequence.hashes, sequence.num_saved, sequence.num_computed)
        sequence.num_saved = sequence.num_computed
        self._queue_saves(chunks, sequence.blocks, now)
        reached = sequence.num_computed // planner.block_size
        for point in sorted(point for point in sequence.unsaved_points if point <= reached):
            sequence.unsaved_points.remove(point)
            self.save_checkpoint(sequence, point, now)

    def save_checkpoint(self, sequence: Sequence, point: int, now: float) -> None:
        """Save the state at the end of a chunk, if the device has it."""
        if not (point and sequence.is_caching and self._state.tiers.capacities):
            return
        if pages := self._states.find(sequence.hashes, point):
            parts = self._state.planner.checkpoint(sequence.hashes, point)
            self._queue_saves(parts, sequence.blocks, now, pages)

    def spill(self, chain: abc.Sequence[BlockHash], until: float) -> None:
        """Save what the device still has of a chain that is losing its slot."""
        blocks, planner = self._pool.match(chain), self._state.planner
        self._queue_saves(planner.saves(chain, 0, len(blocks) * planner.block_size), blocks, until)

    def end_save(self, save: Save) -> None:
        self.num_saving -= 1
        self._pool.release(save.held)
        self._states.unpin(save.pages)

    def restore(self, sequence: Sequence, wanted: range, now: float) -> int:
        """Begin to fill a sequence's `wanted` blocks by copy, and return where that will end."""
        plan = self._state.plan_restore(sequence.hashes, wanted, sequence.request.peer, now)
        if plan.chunks:
            self._pool.acquire(sequence.blocks[plan.start : plan.stop])
            pages = self._states.prepare_restore(sequence, plan.start, plan.stop)
            self._states.pin(pages)
            self.pending.append(Restoring(plan, sequence, sequence.blocks, pages))
        return plan.stop

    def end_restore(self, restoring: Restoring) -> None:
        self._pool.release(restoring.blocks[restoring.plan.start : restoring.plan.stop])
        self._states.unpin(restoring.pages)

    def _queue_saves(
        self, chunks: list[Chunk], table: list[int], until: float, pages: abc.Sequence[Page] = ()
    ) -> None:
        """With `pages`, the chunks are the parts of that checkpoint."""
        wanted = list(filter(self._state.tiers.wants, chunks))
        for chunk in wanted:
            blocks = [] if pages else table[chunk.start : chunk.stop]
            # Saves end in order, and the last holds all that comes before it. Or, if its request
            # ended first, the chain's head could be evicted and leave this tail useless.
            held = table[: chunk.stop] if chunk is wanted[-1] else blocks
            self._pool.acquire(held)
            self._states.pin(pages)
            self.num_saving += 1
            self.pending.append(Save(chunk, blocks, until, held, pages))
